"""What every command reads: a threat, the names of classes, and rows in the form that a model takes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapper._reading import reading
from sapper.cli.image_files import holds_images, read_images
from sapper.cli.images import prepare_images
from sapper.cli.rows import opened, prepare
from sapper.cli.source import Rows, Source
from sapper.errors import InputError
from sapper.threat import Threat


def read_threat(path: Path | None, norm: str | None, budget: str | None, source: Source) -> Threat:
    """The threat in a file, or else the usual one for this data, with the options' settings in place."""
    usual = Threat("linf") if path is None and holds_images(source.path) else Threat()
    return threat_from(path, usual, budget, norm=norm)


def threat_from(path: Path | None, usual: Any, budget: str | None, **options: Any) -> Any:
    """A file's threat of the same kind as `usual`, or else that one, with the options that were given in place."""
    threat = usual if path is None else type(usual).load(path)
    if (
        path is not None and path.is_file() and not path.stat().st_size
    ):  # as a failed `sapper init >` leaves it
        raise InputError(f"{path}: the file is empty")
    options["budget"] = None if budget is None else read_amount(budget, "--budget")
    try:
        return threat.replace(**{key: value for key, value in options.items() if value is not None})
    except InputError as error:
        raise InputError(f"--{error}") from None


def read_amount(text: str, option: str) -> float:
    above, line, below = text.partition("/")
    try:
        return float(above) / float(below if line else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{option}: expected a number such as 0.1 or 8/255, got {text!r}") from None


def read_classes(option: str | None) -> list[str] | None:
    """Names parted by commas, a range such as ``0..999``, or the lines of a file."""
    if option is None:
        return None
    if span := re.fullmatch(r"(\d{1,6})\.\.(\d{1,6})", option):
        return [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
    if not (os.path.isfile(option) or ("," not in option and option.lower().endswith(".txt"))):
        return [name.strip() for name in option.split(",")]
    with reading(Path(option), "UTF-8 text with the name of a class on each line"):
        return [name for line in Path(option).read_text("utf-8-sig").splitlines() if (name := line.strip())]


@contextmanager
def rows_for(
    model: Any,
    source: Source,
    threat: Threat,
    classes: list[str] | None = None,
    names: Sequence[str] = (),
    like: Rows | None = None,
) -> Iterator[Rows]:
    """The data as a model takes it. Errors about `X` and `y` that are raised meanwhile name its files and lines.

    `names` and `like` are as for `prepare`.
    """
    if holds_images(source.path):
        images = read_images(source)
        with source.blamed(lambda row: repr(images.files[row]) if images.files else f"row {row}"):
            yield prepare_images(images, model, threat, classes, source.channels)
        return
    with opened(source) as (sheet, label):
        rows = prepare(sheet, label, model, threat, classes, source.decimal, source.text, names, like)
        sheet.columns.clear()  # the text of a large file outweighs its numbers
        yield replace(rows, notes=sheet.notes)
