"""The word edits that a threat allows, and their prices."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from sapper._types import Array
from sapper.errors import InputError
from sapper.threat.threat import Threat, is_number

#: What a word is: a run of letters and digits or, for a model that splits at spaces, a run of anything else.
LETTERS, UNSPACED = re.compile(r"\w+"), re.compile(r"\S+")
OPERATIONS = ("insert", "delete", "replace")

_TOKEN = re.compile(r"\w\w+")
_SETTINGS = (
    "norm", "budget", "weights", "immutable", "insert", "delete", "synonyms", "source", "target", "row_targets",
    "deviation", "margin", "access", "queries",
)  # fmt: skip


class Edits:
    """A threat over words. Words are matched in any case, and inserted as they are spelt.

    Attributes:
        pattern: Finds the words of a text.
        insertable: The price of each word that may be added.
    """

    def __init__(self, threat: Threat, pattern: re.Pattern[str], known: Iterable[str]) -> None:
        _check_applies(threat)
        self.pattern = pattern
        self._operations, self._factors = _prices(threat.weights)
        self._synonyms = self._read_synonyms(threat.synonyms)
        insert, delete = _chosen("insert", threat.insert), _chosen("delete", threat.delete)
        self._deletable = None if delete is None else {self._key("delete", word) for word in delete}
        self.insertable = {
            word: self._operations["insert"] * self._factor(word, 1) * self._length(word)
            for word in (known if insert is None else insert)
        }
        fixed = {word.lower() for word in _words("immutable", threat.immutable)}
        self._fixed = {word for word in fixed if LETTERS.fullmatch(word)}
        phrases = "|".join(
            r"\s+".join(map(re.escape, p.split()))
            for p in sorted(fixed - self._fixed, key=lambda p: (-len(p), p))
        )
        self._phrases = re.compile(rf"(?<!\w)(?:{phrases})(?!\w)", re.IGNORECASE) if phrases else None

    def protected(self, text: str) -> list[tuple[int, int]]:
        """Where a text holds the immutable words and phrases."""
        words = [m for m in LETTERS.finditer(text) if m[0].lower() in self._fixed] if self._fixed else []
        return [m.span() for m in (*words, *(self._phrases.finditer(text) if self._phrases else ()))]

    def choices(self, word: str) -> dict[str, float]:
        """What a word that is not protected may become, with the price. The empty string deletes it."""
        key, factor, prices = word.lower(), self._factor(word, 0), self._operations
        found = {
            other: prices["replace"] * factor + prices["insert"] * (self._length(other) - 1)
            for other in self._synonyms.get(key, ())
            if other != word
        }
        if self._deletable is None or key in self._deletable:
            found[""] = prices["delete"] * factor
        return found

    @cached_property
    def insert_words(self) -> Array:
        return np.array(list(self.insertable), dtype=object)

    @cached_property
    def insert_prices(self) -> Array:
        return np.array(list(self.insertable.values()), dtype=float)

    @cached_property
    def cheapest_insertion(self) -> float:
        return float(self.insert_prices.min(initial=np.inf))

    def rounded_up(self, bound: float) -> float:
        """The least cost, from `bound` up, that a sum of prices can have; never above such a sum in floats."""
        if not math.isfinite(bound):
            return bound
        if self._unit:
            bound = math.ceil(bound / self._unit * (1 - 1e-9) - 1e-6) * self._unit
        return bound if self._unit and self._unit * 64 % 1 == 0 else bound * (1 - 1e-12)

    @cached_property
    def _unit(self) -> float:
        """A number of which every price is a multiple, or 0."""
        factors = {1.0, *(factor for pair in self._factors.values() for factor in pair)}
        millionths = np.outer(list(self._operations.values()), list(factors)).ravel() * 1e6
        if millionths.max() > 1e15 or not np.allclose(millionths, millionths.round(), rtol=1e-14, atol=0):
            return 0.0
        return float(np.gcd.reduce(millionths.round().astype(np.int64))) / 1e6

    def _factor(self, word: str, side: int) -> float:
        return self._factors.get(word.lower(), (1.0, 1.0))[side]

    def _length(self, entry: str) -> int:
        """How many words an entry counts as, so that a phrase is never priced as one."""
        if self.pattern.fullmatch(entry):
            return 1
        return max(len(entry.split()), len(_TOKEN.findall(entry)) if self.pattern == LETTERS else 1)

    def _key(self, argument: str, word: str) -> str:
        if not self.pattern.fullmatch(word):
            raise InputError(
                f"{argument}: {word!r} is not one word; the model reads it as {self.pattern.findall(word)}"
            )
        return word.lower()

    def _read_synonyms(self, setting: Any) -> dict[str, dict[str, None]]:
        if isinstance(setting, Mapping):
            pairs = [(word, _words("synonyms", setting[word])) for word in _words("synonyms", tuple(setting))]
        elif setting is None or (isinstance(setting, tuple) and all(isinstance(g, tuple) for g in setting)):
            groups = [_words("synonyms", group) for group in setting or ()]
            pairs = [(word, group) for group in groups for word in group if self.pattern.fullmatch(word)]
        else:
            raise InputError(
                "synonyms: expected a mapping from a word to its replacements, or lists of equal words"
            )
        synonyms: dict[str, dict[str, None]] = {}
        for word, others in pairs:
            synonyms.setdefault(self._key("synonyms", word), {}).update(
                dict.fromkeys(other for other in others if other != word)
            )
        return synonyms


def _check_applies(threat: Threat) -> None:
    if threat.norm not in ("l0", "l1"):
        raise InputError(
            f'norm: the cost of changing a text is a count of words; use "l0", not "{threat.norm}"'
        )
    for name, setting in threat.to_dict().items():
        if name not in _SETTINGS and setting not in ([], {}):
            raise InputError(
                f"{name}: this is for tables, and X is text; "
                "use insert, delete, synonyms, immutable and weights"
            )


def _chosen(argument: str, setting: Any) -> list[str] | None:
    """The listed words, or None for any."""
    if setting is None or setting is True:
        return None
    return [] if setting is False else _words(argument, setting)


def _words(argument: str, setting: Any) -> list[str]:
    listed = setting if isinstance(setting, tuple) else (setting,)
    for word in listed:
        if not (isinstance(word, str) and word.strip()):
            raise InputError(f"{argument}: X is text, so expected words, got {word!r}")
    return [word.strip() for word in listed]


def _prices(setting: Any) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """The price of each operation, and each word's factors for going out and for coming in."""
    if not isinstance(setting, Mapping):
        return dict.fromkeys(OPERATIONS, _price("every edit", 1 if setting is None else setting)), {}
    factors = {}
    for word in _words("weights", tuple(key for key in setting if key not in OPERATIONS)):
        entry = setting.get(word)
        down, up = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, entry)
        factors[word.lower()] = _price(repr(word), down), _price(repr(word), up)
    return {name: _price(name, setting.get(name, 1)) for name in OPERATIONS}, factors


def _price(subject: str, value: Any) -> float:
    if not (is_number(value) and 0 < value < math.inf):
        raise InputError(
            f"weights: X is text, so expected a finite price above 0 for {subject}, got {value!r}; "
            "a mapping may price insert, delete, replace and single words"
        )
    return float(value)
