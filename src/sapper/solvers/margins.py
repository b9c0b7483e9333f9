"""One margin of a linear core, as a function of what rows become."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sapper._types import Array
from sapper.models.linear import Linear, binary_grain
from sapper.problem.goal import Route
from sapper.threat.space import EPS32


class Terms(NamedTuple):
    """A margin at `x`, and what a change adds to it, in the terms of `cheapest_move`."""

    start: Array
    gain: Array
    curvature: Array | None
    bonus: Array | None


def with_step_rounding(core: Linear) -> Linear:
    """The core, with its error widened for float32 columns, whose values miss their steps by a little."""
    space = core.space
    blur = np.zeros((len(core.weights), 1))
    blur[: space.size, 0] = EPS32 * (space.single & (space.step > 0))
    if not blur.any():
        return core
    core = replace(core, rounding=core.rounding + blur * np.abs(core.weights))
    if core.curvature is None or core.curvature_rounding is None:
        return core
    return replace(core, curvature_rounding=core.curvature_rounding + 2 * blur * np.abs(core.curvature))


@dataclass(frozen=True)
class Margin:
    """A route of a single margin, for the rows `x`."""

    core: Linear
    x: Array
    route: Route

    @classmethod
    def of(cls, core: Linear, x: Array, route: Route, which: Array | int) -> "Margin":
        """One of a route's margins, which may differ by row."""
        place = np.arange(len(x)), which
        parts = (part[place][:, None] for part in (route.plus, route.minus, route.offset, route.strict))
        return cls(core, x, Route(*parts, route.valid))  # type: ignore[call-arg]

    def take(self, rows: Array) -> "Margin":
        return Margin(self.core, self.x[rows], self.route.take(rows))

    def value(self, z: Array) -> Array:
        return self.route.margins(self.core.scores(z))[:, 0]

    def error(self, z: Array) -> Array:
        return self.route.error(self.core.error(z))[:, 0]

    def terms(self, errors: float = 0.0) -> Terms:
        """At least the margin plus this many times its rounding error, wherever the rows move."""
        core, size = self.core, self.core.space.size
        start, gain, bonus = self.value(self.x), self._between(core.weights, -1), None
        curvature = None if core.curvature is None else self._between(core.curvature[:size], -1)
        if errors:
            rounding = self._between(errors * core.rounding, 1)
            start, bonus = start + errors * self.error(self.x), rounding[:, :size]
            gain[:, size:] += rounding[:, size:]
            if curvature is not None and core.curvature_rounding is not None:
                curvature += self._between(errors * core.curvature_rounding[:size], 1)
        return Terms(start, gain, curvature, bonus)

    @cached_property
    def sliding(self) -> Array:
        """Rows by features: the continuous ones that can change either score."""
        space = self.core.space
        return self._weighted & (space.step == 0) & space.mutable & ~np.isnan(self.x)

    def clearance(self) -> Array:
        """For each row, a number that an evasion's margin plus twice its error reaches; 0 if none is known.

        This tells a tie from an evasion when the coefficients are round. The margin is then a multiple of a
        power of two and computed exactly, or else its error exceeds that power. The claim is for the evasion
        with its `sliding` features taken as far as helps (under L0, only those that it changes), which still
        evades since rounding is monotone.
        """
        core, space, x = self.core, self.core.space, self.x
        if not core.grain:
            return np.zeros(len(x))
        (low, high), slope = space.limits(x), self._between(core.weights[: space.size], -1)
        on_steps = np.minimum.reduce([binary_grain(a) for a in np.broadcast_arrays(x, low, high, space.step)])
        at_corner = binary_grain(np.where(slope > 0, high, low))
        at_corner = np.minimum(at_corner, binary_grain(x)) if space.norm == "l0" else at_corner
        inputs = np.where(self.sliding, at_corner, np.where(space.mutable, on_steps, binary_grain(x)))
        grain = core.grain * inputs.min(axis=1, where=self._weighted, initial=1.0)
        grain = np.minimum(
            grain, np.minimum(binary_grain(core.bias).min(), binary_grain(self.route.offset[:, 0]))
        )
        varies: Array = np.any(core.weights, axis=0)  # a difference of two rounded sums need not be monotone
        monotone = ~(varies[self.route.plus] & varies[self.route.minus])[:, 0]
        return np.where(self.route.strict[:, 0] & (monotone | ~self.sliding.any(axis=1)), grain, 0.0)

    @cached_property
    def _weighted(self) -> Array:
        return self._between(self.core.rounding[: self.core.space.size], 1) > 0

    def _between(self, by_score: Array, sign: int) -> Array:
        """Rows by slots: the entry for the margin's first score, plus `sign` times that for its second."""
        columns = np.ascontiguousarray(by_score.T)
        return columns[self.route.plus[:, 0]] + (sign * columns)[self.route.minus[:, 0]]
