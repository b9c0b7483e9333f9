"""Adversaries whose limits depend on the row: free-range, restrained and feature deletion.

The first two are those of Zhou, Kantarcioglu, Thuraisingham and Xi, "Adversarial support vector machine learning"
(2012), and the third is that of Globerson and Roweis, "Nightmare at test time" (2006). Each function gives the lowest
and highest value that each feature of `x` can be changed to.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from sapper._types import Array

Reach: TypeAlias = Callable[[Array], tuple[Array, Array]]


def free_range(x: Array, least: Array, most: Array, strength: float) -> tuple[Array, Array]:
    """Each feature moves at most the share `strength` (C_f) of its way to `least` or to `most`."""
    return _part_way(x, np.minimum(least, x), strength), _part_way(x, np.maximum(most, x), strength)


def restrained(x: Array, target: Array, c_delta: float, c_xi: float) -> tuple[Array, Array]:
    """Each feature moves only towards `target`, and by at most this share of the way, with 0/0 taken as 0:

    ``c_xi * (1 - c_delta * |target - x| / (|x| + |target|))``
    """
    size = np.abs(x) + np.abs(target)
    apart = np.minimum(np.abs(target - x) / np.where(size > 0, size, 1), 1)
    end = _part_way(x, target, c_xi * (1 - c_delta * apart))
    return np.minimum(x, end), np.maximum(x, end)


def deletion(x: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Each feature stays, or becomes 0 if that lies between `low` and `high`. No value between the two is allowed."""
    end = np.where((low <= 0) & (high >= 0), 0, x)
    return np.minimum(x, end), np.maximum(x, end)


def _part_way(x: Array, end: Array, share: Array | float) -> Array:
    return np.where(share == 1, end, x + share * (end - x))
