"""The cheapest evasions found so far, by the core's account."""

import time
from collections.abc import Callable

import numpy as np

from sapper._types import Array
from sapper.attacks.gradient_aims import Aims, rank_within, within
from sapper.models.smooth import Smooth
from sapper.problem.batch import CLOSED, Batch
from sapper.problem.repair import repair
from sapper.threat.table import row_blocks

_OVERSHOOTS = 1 + np.logspace(-6, -1, 6)


class Hunt:
    """Some rows of a batch under attack, addressed by their position here.

    Attributes:
        best, cost: Each row's cheapest valid point that evades the core, and its cost.
    """

    def __init__(self, batch: Batch, rows: Array, core: Smooth, deadline: float) -> None:
        self.batch, self.rows, self.core, self.deadline = batch, rows, core, deadline
        self.problem, self.space = batch.problem, core.space
        self.x, self.truth = batch.x[rows], batch.truth[rows]
        self.best, self.cost = batch.witness[rows], batch.upper[rows]
        self.aims = Aims.of(core, self.problem.goal, self.truth)
        self._former: list[tuple[Array, Array]] = []

    @property
    def late(self) -> bool:
        return time.perf_counter() > self.deadline

    @property
    def open(self) -> Array:
        """Which rows could gain from a cheaper evasion."""
        if self.problem.limit < np.inf:
            return self.cost > self.problem.limit
        return self.cost * (1 - CLOSED) > self.batch.lower[self.rows]

    def leads(self) -> tuple[Aims, Array]:
        """The best points of the open rows that have one, and the aims that they serve."""
        rows = np.flatnonzero(self.open & np.isfinite(self.cost))
        return self.aims.take(self.aims.likeliest(rows, self.scores(self.best[rows]))), self.best[rows]

    def valid(self, rows: Array, z: Array) -> tuple[Array, Array]:
        """Valid points near `z`, and their costs: infinite where a relation cannot be mended."""
        x, rules = self.x[rows], self.problem.rules
        z = repair(rules, x, self.space.snap(x, z))
        return z, np.where(rules.hold(z), self.space.cost(x, z), np.inf)

    def scores(self, z: Array) -> Array:
        blocks = [self.core.scores(z[block]) for block in row_blocks(len(z), self.core.width)]
        return np.concatenate([np.empty((0, len(self.core.bias))), *blocks])

    def evades(self, rows: Array, scores: Array) -> Array:
        met = self.problem.goal.leads(self.core.rule, scores, self.truth[rows])
        return met & np.isfinite(scores).all(axis=1)

    def keep(self, rows: Array, z: Array, cost: Array) -> None:
        """Take note of valid points that evade. Rows may repeat."""
        better = np.flatnonzero(cost < self.cost[rows])
        better = better[rank_within(rows[better], cost[better]) == 0]
        self.best[rows[better]], self.cost[rows[better]] = z[better], cost[better]
        self._former.append((rows[better], z[better]))

    def consider(self, rows: Array, z: Array) -> None:
        """Make points valid, and keep those that evade for less."""
        if not rows.size:
            return
        z, cost = self.valid(rows, z)
        found = np.flatnonzero(cost < self.cost[rows])
        found = found[self.evades(rows[found], self.scores(z[found]))]
        self.keep(rows[found], z[found], cost[found])

    def along(self, rows: Array, z: Array, share: Array | float) -> Array:
        """The points at a share of the way from the rows to `z`, with the categories of `z`."""
        x = self.x[rows]
        return np.where(self.space.categorical, z, x + np.reshape(share, (-1, 1)) * (z - x))

    def boundary(self, rows: Array, way: Callable[[Array], Array], halvings: int) -> Array:
        """Bisect a way, which gives a point per row for a share of it, and which evades at its end."""
        low, high = np.zeros(len(rows)), np.ones(len(rows))
        for _ in range(halvings):
            if self.late or not rows.size:
                break
            middle = (low + high) / 2
            evades = self.evades(rows, self.scores(way(middle)))
            low, high = np.where(evades, low, middle), np.where(evades, middle, high)
        return way(high)

    def tighten(self, rows: Array, halvings: int) -> None:
        """Move these rows' best points back towards them, as far as they evade."""
        space, rows = self.space, rows[self.open[rows] & np.isfinite(self.cost[rows])]
        x, z, cost = self.x[rows], self.best[rows], self.cost[rows]

        def way(share: Array) -> Array:
            if space.continuous and not self.problem.rules:
                return self.along(rows, z, share)
            # Under L-infinity only the dearest features have to give way, and a step back can lose much.
            points = within(space, x, z, share * cost) if space.norm == "linf" else self.along(rows, z, share)
            return self.valid(rows, points)[0]

        if space.norm != "l0" and rows.size:
            self.consider(rows, self.boundary(rows, way, halvings))

    def offer(self) -> None:
        """Put the best points before the referee. Where the model rounds otherwise, go a little further."""
        batch = self.batch
        rows = np.flatnonzero(self.cost < batch.upper[self.rows])
        if rows.size:
            rows = rows[~batch.offer(self.rows[rows], self.best[rows])]
        if rows.size:
            spare = [
                (rows, self.valid(rows, self.along(rows, self.best[rows], far))[0]) for far in _OVERSHOOTS
            ]
            spare += [(some[np.isin(some, rows)], z[np.isin(some, rows)]) for some, z in self._former]
            which, points = (np.concatenate(parts) for parts in zip(*spare))
            batch.offer(self.rows[which], points)
