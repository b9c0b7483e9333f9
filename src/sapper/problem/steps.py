"""The cheapest change that a space allows and that gains enough, for a gain with one term per feature."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sapper._types import Array
from sapper.problem.projection import Moves, cheapest_step
from sapper.threat.space import Space

#: Bounds are lowered by this factor, so that rounding cannot lift one above the cost of its own point.
SHAVE = 1 - 1e-12
_POWER = {"l0": 0.0, "l1": 1.0, "l2": 2.0, "linf": np.inf}


class Move(NamedTuple):
    """For each row: a point, its cost, and a cost below which no point meets the need.

    Where the need is out of reach, both are infinite and the point gains all there is.
    """

    z: Array
    cost: Array
    lower: Array


def moves_of(space: Space, x: Array) -> Moves:
    """What rows may do, with steps and categories relaxed to continuous changes."""
    return Moves(space.norm, space.price_down, space.price_up, *space.room(x))


def cheapest_move(
    space: Space,
    x: Array,
    gain: Array,
    need: Array,
    *,
    curvature: Array | None = None,
    bonus: Array | None = None,
    budget: float = np.inf,
    nodes: int = 2000,
) -> Move:
    """The cheapest allowed `z` with ``sum(gain * (lift(z) - lift(x))) >= need``. Relations are not considered.

    Exact up to rounding, and for discrete spaces to a relative 1e-5, unless `nodes` or `budget` ends the search.

    Args:
        gain: Rows by slots (see `Space.lift`).
        curvature: Rows by features: adds ``curvature * (z**2 - x**2)`` for numeric features.
        bonus: Rows by features, 0 or more: adds ``bonus * abs(z - x)`` for numeric features.
        budget: If finite, the search ends as soon as it is clear whether this much suffices.
        nodes: The most branch-and-bound nodes per row. 1 gives a greedy point and the Lagrangian bound.
    """
    slope = gain[:, : space.size]
    prices = np.concatenate([space.price_down[space.falls], space.price_up[space.rises]])
    if (
        space.continuous
        and curvature is None
        and (space.norm != "l0" or (prices == prices[:1]).all())
        and (bonus is None or (bonus <= np.abs(slope)).all())  # so that only one direction gains
    ):
        slope = slope if bonus is None else slope + np.copysign(bonus, slope)
        delta, lower = cheapest_step(moves_of(space, x), slope, need)
        z = x + delta
    else:
        z, lower = _Knapsack(space, x, gain, curvature, bonus).solve(need, budget, nodes)
    z = space.snap(x, z, "out")
    return Move(z, np.where(np.isfinite(lower), space.cost(x, z), np.inf), lower * SHAVE)


@dataclass(frozen=True)
class _Knapsack:
    space: Space
    x: Array
    gain: Array
    curvature: Array | None
    bonus: Array | None

    def solve(self, need: Array, budget: float, nodes: int) -> tuple[Array, Array]:
        from sapper.problem.knapsack import solve

        space, x = self.space, self.x
        stepped, (low, high) = space.step > 0, space.limits(x)
        unit = np.where(stepped, space.step, 1.0)
        room = np.fmax(np.stack([x - low, high - x]), 0) / unit
        np.rint(room, out=room, where=stepped)
        slope, curve = self.gain[:, : space.size], np.zeros(x.shape)
        if self.curvature is not None:
            slope, curve = slope + 2 * self.curvature * np.nan_to_num(x), self.curvature * unit**2
        slope = (np.stack([-slope, slope]) + (0 if self.bonus is None else self.bonus)) * unit
        price = np.stack([space.price_down, space.price_up]) * (1.0 if space.norm == "l0" else unit)

        coded = np.flatnonzero(space.categorical)
        codes = np.empty((2, len(x), len(coded)))
        for c, j in enumerate(coded.tolist()):
            codes[:, :, c], slope[:, :, j] = self._best_categories(j, low[:, j], high[:, j])
        room[:, :, coded], curve[:, coded] = slope[:, :, coded] > 0, 0

        parts = (np.ascontiguousarray(part, dtype=np.float64) for part in (slope, curve, price, room))
        u, lower = solve(
            *parts, stepped, np.array(need, np.float64), _POWER[space.norm], float(budget), nodes
        )
        z = x + u * unit
        z[:, coded] = np.where(u[:, coded] == 0, x[:, coded], np.where(u[:, coded] < 0, *codes))
        return z, lower

    def _best_categories(self, j: int, low: Array, high: Array) -> tuple[Array, Array]:
        """The best category below each row's own and the best above, and their gains. No other is of use."""
        codes, own = np.arange(self.space.n_categories[j]), self.x[:, j, None].astype(np.intp)
        gains = self.gain[:, self.space.first_slot[j] + codes]
        gains = gains - np.take_along_axis(gains, own, axis=1)
        allowed = (low[:, None] <= codes) & (codes <= high[:, None])
        sides = np.where(np.stack([allowed & (codes < own), allowed & (codes > own)]), gains, 0)
        return sides.argmax(axis=2), sides.max(axis=2)
