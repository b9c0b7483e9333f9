"""Byte n-gram blending: encode a payload so that its n-grams look like those of normal traffic.

A packet is data only. It holds, in order: sixteen distinct bytes that serve as hexadecimal digits; the format's
version (1 digit), the size of the table (3) and the payload's length (8); for each entry of the table, a
payload byte (2 digits) and the byte that stands for it; the substituted payload; and any padding.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from sapper._types import Array
from sapper.errors import InputError
from sapper.threat import Threat

FORMAT_VERSION = 1
_HEX = b"0123456789abcdef"
_TABLE_START = 28
_LONGEST_GRAM = 7  # fits in an int64
_FITTED_BYTES = 4096  # how much of a payload the search for a table looks at


class Blending:
    """The polymorphic blending attack of Fogla, Sharif, Perdisci, Kolesnikov and Lee (2006).

    A substitution table maps the payload's bytes to normal ones, and padding makes up for the n-grams that
    are still too rare. `decode` recovers the payload exactly, from the packet alone.

    For ``n=1`` the table is the one-to-one map that brings the payload's byte frequencies nearest to the
    profile, and the padding is the best of its length, both in L1 and in L2. For longer n-grams both are
    greedy. Unlike the paper's, the table is never one-to-many, and a packet carries no code to decode it.

    Args:
        normal: Samples of normal traffic, as bytes.
        n: The length of the n-grams to imitate, from 1 to 7.
        block: How many bytes one `pad` mutation adds.
    """

    def __init__(self, normal: Iterable[bytes], n: int = 1, block: int = 256) -> None:
        if not (isinstance(n, int | np.integer) and 1 <= n <= _LONGEST_GRAM):
            raise InputError(f"n: expected a whole number from 1 to {_LONGEST_GRAM}, got {n!r}")
        if not (isinstance(block, int | np.integer) and block >= 1):
            raise InputError(f"block: expected a number of bytes that is 1 or more, got {block!r}")
        samples = [_codes(sample, f"normal: row {row}") for row, sample in enumerate(normal)]
        if not any(len(sample) >= n for sample in samples):
            raise InputError(f"normal: there is no sample of {n} bytes or more")
        self.n, self.block = int(n), int(block)
        self._grams, self._shares = _frequencies(np.concatenate([_keys(_windows(s, n)) for s in samples]))
        counts = np.bincount(np.concatenate(samples), minlength=256)
        self._byte_shares, self._ranked = counts / counts.sum(), np.argsort(-counts, kind="stable")
        self._cached_encode = lru_cache(maxsize=128)(self.encode)
        self._cached_padding = lru_cache(maxsize=128)(self.padding)

    def threat(self, **settings: Any) -> Threat:
        """A threat whose mutations are `substitute` and `pad`, and whose check is that the packet decodes."""
        return Threat(mutations=[self.substitute, self.pad], still_works=_decodes_back, **settings)

    def blend(self, payload: bytes, size: int = 0) -> bytes:
        """The payload as a packet, padded to `size` bytes if it is shorter."""
        packet = self.encode(payload)
        return packet + self.padding(packet, size - len(packet))

    def substitute(self, payload: bytes, rng: np.random.Generator | None = None) -> bytes:
        """The mutation that encodes a payload. It leaves a packet as it is."""
        return payload if _parsed(payload) is not None else self._cached_encode(bytes(payload))

    def pad(self, packet: bytes, rng: np.random.Generator | None = None) -> bytes:
        """The mutation that adds one block of padding. It leaves a payload that is not yet encoded as it is."""
        return packet if _parsed(packet) is None else packet + self._cached_padding(bytes(packet), self.block)

    def encode(self, payload: bytes) -> bytes:
        """The packet without padding."""
        table, digits = self.table(payload), bytes(self._ranked[:16].tolist())
        spelling = bytes.maketrans(_HEX, digits)
        sizes = (b"%x%03x%08x" % (FORMAT_VERSION, len(table), len(payload))).translate(spelling)
        entries = b"".join((b"%02x" % old).translate(spelling) + bytes([new]) for old, new in table.items())
        return (
            digits + sizes + entries + payload.translate(bytes.maketrans(bytes(table), bytes(table.values())))
        )

    def table(self, payload: bytes) -> dict[int, int]:
        """The byte that stands for each of the payload's bytes."""
        codes = _codes(payload, "payload")
        counts = np.bincount(codes, minlength=256)
        image = np.empty(256, dtype=np.int64)
        image[np.argsort(-counts, kind="stable")] = self._ranked  # rank for rank is best for any convex cost
        if 1 < self.n <= len(codes):
            image = self._exchanged(image, codes[:_FITTED_BYTES])
        return {old: int(image[old]) for old in np.flatnonzero(counts).tolist()}

    def padding(self, packet: bytes, size: int) -> bytes:
        """`size` bytes to append, which bring the packet's n-gram frequencies towards the profile."""
        codes = _codes(packet, "packet")
        if size <= 0:
            return b""
        return self._filled(codes, size) if self.n == 1 else self._walked(bytes(packet), size)

    def _exchanged(self, image: Array, codes: Array) -> Array:
        """Swap entries of the table for as long as the payload's n-grams overlap the profile more."""
        grams, counts = np.unique(_windows(codes, self.n), axis=0, return_counts=True)
        shares, improved = counts / counts.sum(), True
        while improved:
            improved = False
            for old in np.unique(codes):
                partners = np.union1d(np.flatnonzero(self._byte_shares[image]), [old])
                trials = np.tile(image, (len(partners), 1))
                trials[np.arange(len(partners)), partners] = image[old]
                trials[:, old] = image[partners]
                overlap = np.minimum(self._share_of(_keys(trials[:, grams])), shares).sum(axis=1)
                if overlap.max() > overlap[partners == old][0] + 1e-12:
                    image, improved = trials[overlap.argmax()], True
        return image

    def _share_of(self, keys: Array) -> Array:
        places = np.minimum(np.searchsorted(self._grams, keys), len(self._grams) - 1)
        return np.where(self._grams[places] == keys, self._shares[places], 0)

    def _filled(self, codes: Array, size: int) -> bytes:
        """Each byte in turn is the one that falls furthest short of its share of the final length."""
        shortfall = (len(codes) + size) * self._byte_shares - np.bincount(codes, minlength=256)
        room = np.ceil(np.maximum(shortfall, 0)).astype(int)
        byte = np.repeat(np.arange(256), room)
        gain = shortfall[byte] - (np.arange(len(byte)) - (np.cumsum(room) - room)[byte])
        return byte[np.argsort(-gain, kind="stable")[:size]].astype(np.uint8).tobytes()

    def _walked(self, packet: bytes, size: int) -> bytes:
        """Go on with whichever normal n-gram is rarest for its share; at a dead end, start a new one."""
        n, text = self.n, bytearray(packet)
        counts = Counter(packet[i : i + n] for i in range(len(packet) - n + 1))
        while len(text) < len(packet) + size:
            following = self._successors.get(bytes(text[1 - n :]))
            gram = min(following or self._openings, key=lambda pair: (counts[pair[0]] + 0.5) / pair[1])[0]
            counts[gram] += 1
            text += gram[-1:] if following else gram
        return bytes(text[len(packet) : len(packet) + size])

    @cached_property
    def _successors(self) -> dict[bytes, list[tuple[bytes, float]]]:
        """The normal n-grams and their shares, by all but their last byte."""
        successors = defaultdict(list)
        for key, share in zip(self._grams.tolist(), self._shares.tolist()):
            gram = key.to_bytes(self.n)
            successors[gram[:-1]].append((gram, share))
        return dict(successors)

    @cached_property
    def _openings(self) -> list[tuple[bytes, float]]:
        commonest = np.argsort(-self._shares, kind="stable")[:256]
        return [(int(self._grams[k]).to_bytes(self.n), float(self._shares[k])) for k in commonest]


def decode(packet: bytes) -> bytes:
    """The payload in a packet that `Blending` made, with or without padding."""
    payload = _parsed(packet)
    if payload is None:
        raise InputError(f"packet: this is not a whole blended packet of format {FORMAT_VERSION}")
    return payload


def _decodes_back(original: bytes, changed: bytes) -> bool:
    return _parsed(changed) == original


def _parsed(packet: bytes) -> bytes | None:
    _codes(packet, "packet")
    digits, sizes = packet[:16], packet[16:_TABLE_START]
    if len(set(digits)) < 16 or len(packet) < _TABLE_START or set(sizes) - set(digits):
        return None
    reading = bytes.maketrans(digits, _HEX)
    version, count, length = (int(part.translate(reading), 16) for part in (sizes[:1], sizes[1:4], sizes[4:]))
    start = _TABLE_START + 3 * count
    entries, body = packet[_TABLE_START:start], packet[start : start + length]
    spelt, new = bytes(byte for k, byte in enumerate(entries) if k % 3 < 2), entries[2::3]
    if (
        version != FORMAT_VERSION
        or len(packet) < start + length
        or set(spelt) - set(digits)
        or set(body) - set(new)
    ):
        return None
    return bytes(body).translate(bytes.maketrans(new, bytes.fromhex(spelt.translate(reading).decode())))


def _codes(data: bytes, argument: str) -> Array:
    if not isinstance(data, bytes | bytearray):
        raise InputError(f"{argument}: expected bytes, got {type(data).__name__}")
    return np.frombuffer(data, dtype=np.uint8)


def _windows(codes: Array, n: int) -> Array:
    return codes[np.arange(max(len(codes) - n + 1, 0))[:, None] + np.arange(n)]


def _keys(grams: Array) -> Array:
    """Each n-gram along the last axis as one number."""
    return grams @ 256 ** np.arange(grams.shape[-1], dtype=np.int64)[::-1]


def _frequencies(keys: Array) -> tuple[Array, Array]:
    distinct, counts = np.unique(keys, return_counts=True)
    return distinct, counts / counts.sum()
