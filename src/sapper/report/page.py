"""Fill the templates. `base.html`, `parts.html` and `style.css` serve every kind of report."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sapper.report import words

COLOURS = {
    "certified": "#0f766e",
    "unknown": "#e9a820",
    "evaded": "#c2410c",
    "misclassified": "#8a94a3",
    "skipped": "#c5ccd6",
    "ink": "#17202c",
    "muted": "#566172",
    "line": "#e3e7ed",
}

_TEMPLATES = Environment(
    loader=PackageLoader("sapper.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["colours"] = COLOURS
_TEMPLATES.filters.update(
    percent=words.percent, number=words.number, text=words.text, counted=words.count, series=words.series
)


def render(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(context)
