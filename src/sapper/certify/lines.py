"""Enclose an activation between two lines."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.certify.ball import dot
from sapper.models.activations import Activation
from sapper.threat.space import EPS64

#: The slope of the lower line, from the range of the input. The default is the chord's, as for the upper line.
_LOWER_SLOPE: dict[str, Callable[[Array, Array], Array]] = {
    "relu": lambda low, high: (high > -low).astype(float),
    "exp": lambda low, high: np.exp((low + high) / 2),
}


@dataclass(frozen=True)
class Lines:
    """Rows by units: ``lower_slope * t + lower <= activation(t) <= upper_slope * t + upper``."""

    lower_slope: Array
    lower: Array
    upper_slope: Array
    upper: Array

    def above(self, weights: Array) -> tuple[Array, Array]:
        """A constant, and weights of the inputs, that bound weighted sums of outputs (rows by sums by units)."""
        plus, minus = np.maximum(weights, 0), np.minimum(weights, 0)
        constant = dot(plus, self.upper) + dot(minus, self.lower)
        return constant, plus * self.upper_slope[:, None] + minus * self.lower_slope[:, None]


def enclose(activation: Activation, low: Array, high: Array) -> Lines:
    """Lines for inputs from `low` to `high`. Each is shifted until it touches, so any slope would be sound."""
    at_low, at_high = activation.value(low), activation.value(high)
    chord = np.where(high > low, (at_high - at_low) / (high - low), 0)
    lower, upper = activation.band(low, high, chord)
    slope = chord
    if activation.name in _LOWER_SLOPE:
        slope = _LOWER_SLOPE[activation.name](low, high)
        lower = activation.band(low, high, slope)[0]
    size = np.abs(at_low) + np.abs(at_high) + (np.abs(chord) + np.abs(slope)) * (np.abs(low) + np.abs(high))
    return Lines(slope, lower - 32 * EPS64 * size, chord, upper + 32 * EPS64 * size)
