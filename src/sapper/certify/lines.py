"""Enclose an activation between two lines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from array_api_compat import array_namespace

from sapper._types import Tensor
from sapper.certify.region import Differences, dot, roundings
from sapper.models.activations import Activation, positive

#: By activation, the slope of the lower line from the range of the input. Others get the chord's, as above.
Slopes: TypeAlias = Mapping[str, Callable[[Tensor, Tensor], Tensor]]
#: The lines that leave the least area.
NEAREST: Slopes = {
    "relu": lambda low, high: array_namespace(low).astype(high > -low, low.dtype),
    "exp": lambda low, high: array_namespace(low).exp((low + high) / 2),
}


@dataclass(frozen=True)
class Lines:
    """Rows by units: ``lower_slope * t + lower <= activation(t) <= upper_slope * t + upper``.

    The slopes are None where all of them are 1.
    """

    lower_slope: Tensor
    lower: Tensor
    upper_slope: Tensor
    upper: Tensor

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Lines":
        return Lines(*(None if part is None else change(part) for part in vars(self).values()))

    def sloped(self) -> "Lines":
        """The same lines with their slopes spelt out."""
        ones = array_namespace(self.lower).ones_like(self.lower)
        return Lines(ones, self.lower, ones, self.upper) if self.lower_slope is None else self

    def above(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A constant, and weights of the inputs, that bound weighted sums of outputs (rows by sums by units)."""
        if isinstance(weights, Differences):  # only a last layer gets these, and that is linear
            return weights.of(self.upper, self.lower), weights
        plus = positive(weights)
        constant = dot(weights, self.lower) + dot(plus, self.upper - self.lower)
        if self.lower_slope is None:
            return constant, weights
        inner = weights * self.lower_slope[:, None]
        inner += plus * (self.upper_slope - self.lower_slope)[:, None]
        return constant, inner

    def around(self, inner: Tensor, outer: Tensor, noise: Tensor) -> "Lines":
        """The lines from a change of the input `inner`, give or take `noise`, to that of the output `outer`."""
        below, above = self.lower_slope * inner - outer, self.upper_slope * inner - outer
        lower = self.lower + below - abs(self.lower_slope) * noise
        return Lines(
            self.lower_slope, lower, self.upper_slope, self.upper + above + abs(self.upper_slope) * noise
        )

    def widened(self, depth: int) -> "Lines":
        """With room for the rounding of `above`, and of adding up its constants over `depth` layers."""
        slack = roundings(self.lower, self.lower.shape[1] + 2 * depth) * (
            2 * abs(self.lower) + abs(self.upper)
        )
        return Lines(self.lower_slope, self.lower - slack, self.upper_slope, self.upper + slack)


def enclose(activation: Activation, low: Tensor, high: Tensor, slopes: Slopes = NEAREST) -> Lines:
    """Lines for inputs from `low` to `high`. Each is shifted until it touches, so any slope would be sound."""
    xp = array_namespace(low)
    at_low, at_high = activation.value(low), activation.value(high)
    chord = (at_high - at_low) / xp.where(high > low, high - low, 1.0)
    slope = slopes[activation.name](low, high) if activation.name in slopes else chord
    if activation.name == "relu":  # a line through 0 is below it, and the range may be a single point
        chord, slope = (xp.where(low >= 0, 1.0, part) for part in (chord, slope))
        lower, upper = xp.zeros_like(low), chord * positive(-low)
    else:
        lower, upper = activation.band(low, high, chord)
        lower = lower if slope is chord else activation.band(low, high, slope)[0]
    size = abs(at_low) + abs(at_high) + (abs(chord) + abs(slope)) * (abs(low) + abs(high))
    slack = roundings(low, 0 if activation.name == "relu" else 48) * size
    return Lines(slope, lower - slack, chord, upper + slack)
