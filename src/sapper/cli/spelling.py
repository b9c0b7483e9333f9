"""Match names that people pad, recase or type on another keyboard."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any


def folded(name: object) -> str:
    """A name without case or padding. Spaces equal underscores, as LightGBM stores the one for the other."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def speller(choices: Iterable[Any]) -> Callable[[Any], Any]:
    """A function that gives the one choice that a text must mean, or else the text itself."""
    exact = {choice for choice in choices if isinstance(choice, str)}
    counts = Counter(map(folded, exact))
    meanings = {folded(choice): choice for choice in exact if counts[folded(choice)] == 1}
    return lambda text: (
        text if not isinstance(text, str) or text in exact else meanings.get(folded(text), text)
    )
