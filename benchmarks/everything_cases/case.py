"""A case, and the check that it runs what it names."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import sapper

_SOURCE = str(Path(sapper.__file__).parent)
_NO_WORK = ("__init__", "__post_init__", "unsupported")


@dataclass(frozen=True)
class Size:
    """Every dimension of a case. Those that it does not give have these values."""

    rows: int = 100
    columns: int = 10
    categories: int = 0  # in each of a frame's text columns
    classes: int = 2
    relations: int = 1
    training: int = 500  # rows, for a model that the case takes as fitted
    trees: int = 10
    units: int = 16
    layers: int = 1
    pixels: int = 64
    words: int = 10  # in a message
    vocabulary: int = 200
    items: int = 40
    clients: int = 5
    steps: int = 3  # of a forecast or an episode


class Case:
    """`prepare` takes a `Size` and returns the call to time. The first dimension that is given grows.

    The title has in backticks the public names and the commands that the call exercises.
    """

    def __init__(self, title, prepare, **size):
        self.title, self.prepare, self.size = title, prepare, size

    @property
    def names(self):
        return re.findall(r"`(.*?)`", self.title)

    @property
    def shown(self):
        parts = [f"{name} {count:,}" for name, count in self.size.items()]
        return ", ".join([f"**{part}**" for part in parts[:1]] + parts[1:])

    def prepared(self, factor):
        grown = {name: factor * count for name, count in list(self.size.items())[:1]}
        return self.prepare(Size(**self.size | grown))


def not_run(names, call):
    """Make the call, and return the names of those functions and classes of sapper that did no work in it."""
    idle = {name for name in names if not name.startswith("sapper ")}

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(_SOURCE) and code.co_name not in _NO_WORK:
            idle.difference_update([code.co_qualname, type(frame.f_locals.get("self")).__name__])
        if not idle:
            sys.setprofile(None)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sorted(idle)
