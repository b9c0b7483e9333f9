"""Lowd and Meek's searches against linear classifiers, from labels alone."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.attacks.query.plane import Plane
from sapper.attacks.query.search import Front, QueryAttack, Search, ToleranceAttack, differs
from sapper.attacks.query.shrink import bisect, revert
from sapper.attacks.query.start import find_start
from sapper.problem.problem import Problem

#: A crossing is sought down to this share of a feature's reach.
_SHORTEST = 1e-18


@dataclass(frozen=True, kw_only=True)
class LowdMeek(QueryAttack):
    """For binary features: from any evasion, undo single changes, and trade two changes for one, until neither works.

    Lowd and Meek, "Adversarial Learning" (2005); Algorithm 4.1 in Vorobeychik and Kantarcioglu (2018). The
    trades for one pair are asked in one call, and one is tried only if it lowers the cost.

    Against a two-class linear model, with equal prices and no relations, the evasion changes at most twice as
    many features as the best, provided that one is found to start from and the queries last.
    """

    effort: int = 100_000

    def unsupported(self, problem: Problem) -> str | None:
        space = problem.space
        binary = (space.step > 0) & (space.high - space.low < 1.5 * space.step)
        return None if (binary | ~space.mutable).all() else "it needs features that have two values each"

    def attack(self, search: Search, rows: Array) -> None:
        front = Front(search, rows, witnessed=True)
        find_start(front)
        flipped = np.where(search.low[rows] < front.x, search.low[rows], search.high[rows])
        turn = np.zeros(len(rows), dtype=int)  # how many pairs have been tried since the last saving
        lines = front.evading()
        while lines.size:
            fresh = lines[turn[lines] == 0]
            while fresh.size:  # undoing a harmful change can free one that was needed
                before = front.cost[fresh]
                revert(front, fresh)
                fresh = fresh[front.cost[fresh] < before]
            count = differs(front.z[lines], front.x[lines]).sum(axis=1)
            lines = front.evading(lines[turn[lines] < count * (count - 1) // 2])
            before = front.cost[lines]
            _trade(front, lines, turn[lines], flipped[lines])
            turn[lines] = np.where(front.cost[lines] < before, 0, turn[lines] + 1)


def _trade(front: Front, lines: Array, turn: Array, flipped: Array) -> None:
    """Undo each line's `turn`-th pair of changes, and try every other change in their place."""
    space, x, z = front.search.space, front.x[lines], front.z[lines]
    changed = differs(z, x)
    second = ((1 + np.sqrt(1 + 8 * turn)) // 2).astype(int)
    number = changed.cumsum(axis=1) - 1
    pair = changed & ((number == second[:, None]) | (number == (turn - second * (second - 1) // 2)[:, None]))
    saved = space.cost(x, np.where(pair, z, x))
    wanted = ~changed & differs(flipped, x) & (space.feature_costs(x, flipped) < saved[:, None])
    front.vary(lines, np.where(pair, x, z), flipped, wanted)


@dataclass(frozen=True, kw_only=True)
class LowdMeekLine(ToleranceAttack):
    """For continuous features: learn a linear classifier's weights by line searches, then take its cheapest step.

    Lowd and Meek, "Adversarial Learning" (2005). From a point just short of the boundary, the distance to it
    along each axis is inversely proportional to that feature's weight. The paper then moves the one feature with
    the most weight for its price; here the step also serves bounds and the other norms. Categories stay as they are
    in the first evasion or in the row.

    Against a two-class linear model under weighted L1, with unbounded continuous features, the cost is within
    ``1 + epsilon`` of the least, in about ``2 + log2(170 / epsilon)`` queries per feature.
    """

    def attack(self, search: Search, rows: Array) -> None:
        space, front = search.space, Front(search, rows)
        find_start(front)
        lines = front.evading()
        x, start = front.x[lines], front.z[lines]
        # The gap to the boundary: so small that a feature which cannot close it does not matter.
        gap = max(self.epsilon / (16 * space.size), 1e-3 if space.single.any() else 1e-9)

        def straight(places: Array, t: Array) -> Array:
            z = x[places] + t[:, None] * (start[places] - x[places])
            return np.where(space.categorical, start[places], z)

        edge = bisect(front, lines, straight, gap / 2)
        inside = search.legal(rows[lines], np.where(space.categorical, edge, edge - gap * (edge - x)))
        plane = Plane(search, rows[lines], _weights(front, lines, inside, self.epsilon / 4))
        radius = 2 * front.cost[lines]
        bisect(front, lines, lambda places, t: plane.best(places, t * radius[places]), self.epsilon / 4)


def _weights(front: Front, lines: Array, inside: Array, tolerance: float) -> Array:
    """Weights, up to a factor for each line, from how far each feature must move from `inside` to evade."""
    search, space, x = front.search, front.search.space, front.x[lines]
    reach = np.maximum(*search.reach(front.rows[lines], front.cost[lines], 2.0))
    longest = np.zeros(x.shape)
    for sign in (1, -1):
        values = space.snap(x, inside + sign * reach)
        wanted = (longest == 0) & differs(values, inside) & ~space.categorical
        longest = np.where(front.vary(lines, inside, values, wanted).evades, values - inside, longest)
    crosses = longest != 0
    low, high = np.full(x.shape, np.log(_SHORTEST)), np.zeros(x.shape)
    for _ in range(int(np.log2(-np.log(_SHORTEST) / tolerance)) + 1):
        middle = (low + high) / 2
        values = space.snap(x, inside + longest * np.exp(middle))
        evades = front.vary(lines, inside, values, crosses & differs(values, inside)).evades
        low, high = np.where(evades, low, middle), np.where(evades, middle, high)
    weights = np.zeros((len(lines), len(space.slot_feature)))
    weights[:, : space.size] = np.divide(1, longest * np.exp(high), out=np.zeros(x.shape), where=crosses)
    return weights
