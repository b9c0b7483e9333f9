"""Anomaly detection by the byte n-grams of a payload."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from sapper._types import Array
from sapper.detectors.base import Detector
from sapper.errors import InputError

_BLOCK_BYTES = 2**18


class NGramDetector(Detector):
    """Flags payloads in which too many byte n-grams never occurred in training.

    This is Anagram, by Wang, Parekh and Stolfo (2006), without its filter of known bad content and its random
    partitions. A Bloom filter holds the n-grams, so a known one is never taken for new. After `m` distinct
    n-grams, a new one passes as known with a chance of about ``(1 - exp(-hashes * m / bits)) ** hashes``.

    `X` is a sequence of `bytes`, or of `str`, which is read as UTF-8. A payload shorter than `n` has no
    n-grams and is normal.

    Args:
        n: The length of an n-gram, in bytes.
        threshold: The highest share of new n-grams in a normal payload.
        bits: The size of the filter.
        hashes: How many bits each n-gram sets.

    Attributes:
        filter_: The filter, eight bits to a byte.
    """

    def __init__(self, n: int = 5, *, threshold: float = 0.1, bits: int = 2**24, hashes: int = 3) -> None:
        self.n, self.threshold, self.bits, self.hashes = n, threshold, bits, hashes

    def fit(self, X: Iterable[bytes | str], y: Any = None) -> Self:
        """Learn the n-grams of normal payloads."""
        for name in ("n", "bits", "hashes"):
            self._require(name, "a whole number that is 1 or more", lambda value: value >= 1, whole=True)
        self._require("threshold", "a share from 0 to 1", lambda share: 0 <= share <= 1)
        self.filter_, self.offset_ = np.zeros(-(-self.bits // 8), dtype=np.uint8), -float(self.threshold)
        return self.partial_fit(X)

    def partial_fit(self, X: Iterable[bytes | str], y: Any = None) -> Self:
        """Add the n-grams of more normal payloads."""
        if not hasattr(self, "filter_"):
            return self.fit(X)
        for block in _blocks(X):
            for byte, mask in self._places(self._fingerprints(block)[0]):
                np.bitwise_or.at(self.filter_, byte, mask)
        return self

    def score_samples(self, X: Iterable[bytes | str]) -> Array:
        """Minus the share of each payload's n-grams that are new."""
        check_is_fitted(self)
        shares = [np.empty(0)]
        for block in _blocks(X):
            prints, owner = self._fingerprints(block)
            new, total = (np.bincount(own, minlength=len(block)) for own in (owner[self._new(prints)], owner))
            shares.append(new / np.maximum(total, 1))
        return -np.concatenate(shares)

    def novel(self, payload: bytes | str) -> Array:
        """Whether the n-gram at each position of one payload is new."""
        check_is_fitted(self)
        return self._new(self._fingerprints([_as_bytes(payload, 0)])[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _fingerprints(self, payloads: list[bytes]) -> tuple[Array, Array]:
        """64 bits for each n-gram, and the payload that it is from."""
        data = np.frombuffer(b"".join(payloads), dtype=np.uint8)
        owner = np.repeat(np.arange(len(payloads)), [len(payload) for payload in payloads])
        count = max(len(data) - self.n + 1, 0)
        prints = np.ones(count, dtype=np.uint64)
        for k in range(self.n):
            prints = _scrambled(prints) if k % 8 == 0 else prints
            prints ^= data[k : k + count].astype(np.uint64) << np.uint64(8 * (k % 8))
        inside = owner[:count] == owner[self.n - 1 :]
        return prints[inside], owner[:count][inside]

    def _places(self, prints: Array) -> Iterator[tuple[Array, Array]]:
        for _ in range(self.hashes):
            prints = _scrambled(prints)
            bit = (prints % np.uint64(self.bits)).astype(np.intp)
            yield bit >> 3, (1 << (bit & 7)).astype(np.uint8)

    def _new(self, prints: Array) -> Array:
        return np.logical_or.reduce([self.filter_[byte] & mask == 0 for byte, mask in self._places(prints)])


def _scrambled(words: Array) -> Array:
    """One step of SplitMix64: a bijection of 64-bit words in which each bit depends on all."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _blocks(X: Iterable[bytes | str]) -> Iterator[list[bytes]]:
    if isinstance(X, str | bytes) or not isinstance(X, Iterable) or getattr(X, "ndim", 1) != 1:
        raise InputError(f"X: expected a flat sequence of payloads, got {type(X).__name__}")
    block, size = [], 0
    for row, payload in enumerate(X):
        block.append(_as_bytes(payload, row))
        size += len(block[-1])
        if size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    yield block


def _as_bytes(payload: Any, row: int) -> bytes:
    if isinstance(payload, str):
        return payload.encode("utf-8", "surrogatepass")
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise InputError(f"X: row {row} holds a {type(payload).__name__}, and a payload is bytes or text")
    return bytes(payload)
