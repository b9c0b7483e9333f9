"""A threat in plain words, short even for thousands of columns."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapper.report.words import count, number, series, text
from sapper.threat import Threat

_COSTS = {
    "l0": "The number of features changed, each counted at its price; the size of a change is free (L0).",
    "l1": "The size of each change times its price, added up over the features (L1).",
    "l2": "The straight-line length of the change, with each feature scaled by its price (L2).",
    "linf": "The largest single change times its price; every feature may move that far at once (L∞).",
}
_ACCESS = {
    "white-box": "Everything about the model.",
    "scores": "Only the scores that the model returns",
    "labels": "Only the model's decisions",
}
_MOST_GROUPS = 5


def describe(threat: Threat) -> dict[str, list[str]]:
    """Lines of text under a heading for each aspect that the threat sets."""
    budget = "No limit: the audit looks for the cheapest evasion of each row."
    relations = [text(relation, 160) for relation in threat.relations]
    groups = threat.one_hot or ()
    aspects = {
        "Goal": [_goal(threat)],
        "Knows": [_access(threat)],
        "Budget": [budget if threat.budget is None else f"{number(threat.budget, 6)} for each row."],
        "Cost": [_COSTS[threat.norm]],
        "Prices": _by_column(threat.weights, _price, "1") or ["1 for every feature"],
        "Cannot change": _columns(threat.immutable),
        "Can only rise": _columns(threat.increase_only),
        "Can only fall": _columns(threat.decrease_only),
        "Whole numbers": _columns(threat.integer),
        "Limits": _by_column(_bounds(threat.bounds), _interval) or ["None: any value is allowed"],
        "Steps": _by_column(threat.step, lambda step: f"multiples of {text(step)}" if step else "any size"),
        "Categories": _categories(threat.categorical),
        "One-hot groups": [f"{count(len(groups), 'group')} of columns, each one category"] * bool(groups),
        "Rules it obeys": _first(relations, "rule"),
    }
    return {heading: lines for heading, lines in aspects.items() if lines}


def _goal(threat: Threat) -> str:
    if threat.deviation is not None:
        return f"Move the prediction more than {number(threat.deviation, 6)} away from the true value."
    rows = "any row" if threat.source is None else f"a row labelled {_labels(threat.source)}"
    return (
        f"Get {rows} {'misclassified' if threat.target is None else f'taken for {_labels(threat.target)}'}."
    )


def _access(threat: Threat) -> str:
    if threat.access == "white-box":
        return _ACCESS[threat.access]
    limit = "any number of queries" if threat.queries is None else count(threat.queries, "query", "queries")
    return f"{_ACCESS[threat.access]}, from {limit} for each row."


def _labels(labels: Iterable[Any]) -> str:
    return series([f"“{text(label)}”" for label in labels], last="or")


def _columns(keys: Iterable[Any], most: int = 8) -> list[str]:
    names = [f"column {key}" if str(key).removeprefix("-").isdigit() else text(key) for key in keys]
    return [series(names, most)] if names else []


def _by_column(setting: Any, phrase: Callable[[Any], str], default: str = "") -> list[str]:
    """A line for each value of a setting, with the columns that share it; the commonest values first."""
    if setting is None:
        return []
    if isinstance(setting, tuple) and len(setting) == 2 and phrase is _price:
        # Whether this is (down, up) or one price for each of two columns depends on the table.
        return [series([phrase(entry) for entry in setting])]
    if isinstance(setting, tuple) and phrase is not _interval:
        setting = dict(enumerate(setting))
    if not isinstance(setting, Mapping):
        return [f"Every feature: {phrase(setting)}"]
    shared: dict[str, list[Any]] = {}
    for key, entry in setting.items():
        shared.setdefault(phrase(entry), []).append(key)
    ranked = sorted(shared.items(), key=lambda group: -len(group[1]))
    lines = [f"{_columns(keys, 4)[0]}: {value}" for value, keys in ranked[:_MOST_GROUPS]]
    if rest := sum(len(keys) for _, keys in ranked[_MOST_GROUPS:]):
        lines.append(f"… and other values for {count(rest, 'more column')}")
    return lines + [f"Columns for which none is set: {default}"] * bool(default and lines)


def _price(entry: Any) -> str:
    if isinstance(entry, tuple):
        return f"{text(entry[0])} down, {text(entry[1])} up"
    spread = {"std": "standard deviation of the column", "range": "full range of the column"}
    return f"1 per {spread[entry]}" if entry in spread else text(entry)


def _bounds(setting: Any) -> Any:
    """The ``(lows, highs)`` form as a mapping by position; other forms as they are."""
    lengths = [len(side) for side in setting if isinstance(side, tuple)] if isinstance(setting, tuple) else []
    if not lengths:
        return setting
    return dict(enumerate(zip(*(s if isinstance(s, tuple) else (s,) * lengths[0] for s in setting))))


def _interval(pair: Any) -> str:
    low, high = (None if end is None or math.isinf(end) else number(end, 6) for end in pair)
    if low and high:
        return f"{low} to {high}"
    return f"{low} or more" if low else f"{high} or less" if high else "any value"


def _categories(setting: Any) -> list[str]:
    if not isinstance(setting, Mapping):
        return _columns(() if setting is None else setting if isinstance(setting, tuple) else (setting,))
    return _by_column(setting, lambda choices: _labels(choices) if choices else "any known category")


def _first(lines: list[str], noun: str) -> list[str]:
    rest = len(lines) - _MOST_GROUPS
    return lines if rest <= 1 else [*lines[:_MOST_GROUPS], f"… and {rest:,} more {noun}s"]
