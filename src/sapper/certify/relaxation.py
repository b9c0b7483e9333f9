"""Turn linear bounds that hold on a ball into a proved cost, by a search on the ball's radius."""

import time
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from sapper._types import Array
from sapper.certify.ball import SAFE, Ball
from sapper.certify.region import Differences
from sapper.problem.batch import Batch
from sapper.problem.goal import Route, WrongClass
from sapper.threat.space import EPS64, Space
from sapper.threat.table import row_blocks

#: Given some rows' positions, a ball around them and a deadline, pairs `(value, slopes)` for their margins. Each says
#: that on the ball the user's own model keeps a margin, or a positive multiple of it, at most
#: ``value + slopes @ change``. Slopes of None are all 0.
Bounds: TypeAlias = Callable[[Array, Ball, float], list[tuple[Array, Array | None]]]
#: Prepares `Bounds`, given lifted rows and their margins, as differences of scores and an offset for each row.
Relaxation: TypeAlias = Callable[[Array, Differences, Array], Bounds]

_ROUNDS = 12
_NARROW = 1.03  # the search ends when the best radius is known to this factor
_MANY_CLASSES = 32


def prove_by_relaxation(batch: Batch, relax: Relaxation, cells: int, *, searches: bool = True) -> None:
    """Raise the lower bounds of a batch's open rows. `relax` holds about `cells` numbers per row and margin.

    Unless it `searches`, only the widest radius that matters is tried.
    """
    rows = batch.open_rows()
    started, seconds = time.perf_counter(), batch.seconds_left(rows)
    rows = rows[seconds > 0]
    if not rows.size:
        return
    routes = routes_of(batch, rows)
    (sums, offset), valid = margins_of(routes), np.column_stack([route.valid for route in routes])
    for block in row_blocks(len(rows), cells * sums.shape[1]):
        part, deadline = rows[block], started + seconds.sum() * block.stop / len(rows)
        with np.errstate(all="ignore"):  # an overflow ends in NaN or infinity, which proves nothing
            search = _Search(batch, part, valid[block], relax, sums[block], offset[block])
            batch.prove(part, search.run(deadline, _ROUNDS if searches else 1))


def routes_of(batch: Batch, rows: Array) -> list[Route]:
    """Routes that every evasion of these rows completes one of. With many classes, it only has to beat the true one."""
    goal, core, truth = batch.problem.goal, batch.problem.core, batch.truth[rows]
    assert core is not None
    if not isinstance(goal, WrongClass) or core.rule.kind != "argmax" or core.rule.n_classes <= _MANY_CLASSES:
        return goal.routes(core.rule, truth)
    wanted, own = goal.wanted(core.rule.n_classes, truth), batch.problem.label[batch.rows[rows], None]
    winners = np.argsort(~wanted, axis=1, kind="stable")[:, : wanted.sum(axis=1).max()]
    valid, offset = np.take_along_axis(wanted, winners, axis=1), np.full(own.shape, 0.0 - goal.needed)
    return [
        Route(plus[:, None], own, offset, np.zeros(own.shape, bool), ok)
        for plus, ok in zip(winners.T, valid.T)
    ]


def margins_of(routes: list[Route]) -> tuple[Differences, Array]:
    """The margins of all routes, as rows by margins: differences of scores, and offsets that are rounded up."""
    plus, minus, offset = (
        np.hstack([getattr(r, name) for r in routes]) for name in ("plus", "minus", "offset")
    )
    return Differences(plus, minus), offset + 4 * EPS64 * np.abs(offset)


class _Search:
    """If bounds that hold within radius `r` make an evasion cost `c`, none costs less than ``min(r, c)``.

    A wider ball has looser bounds, so `c` falls as `r` grows, and the best radius lies between the two.
    """

    def __init__(
        self, batch: Batch, rows: Array, valid: Array, relax: Relaxation, sums: Differences, offset: Array
    ) -> None:
        problem = batch.problem
        self.limit = problem.limit
        self.everything = Ball.around(problem.space, batch.x[rows])
        self.lower, self.upper = batch.lower[rows], batch.upper[rows]
        self.bounds, self.valid = relax(self.everything.lifted, sums, offset), valid

    def run(self, deadline: float, rounds: int) -> Array:
        low, high = self.lower.copy(), self.upper.copy()
        radius = np.minimum(high, self.limit * (1 + 1e-9))
        todo = np.arange(len(low))
        for _ in range(rounds):
            if not todo.size or time.perf_counter() > deadline:
                break
            cost = self._cost(todo, radius[todo], deadline)
            low[todo] = np.maximum(
                low[todo], next_cost(self.everything.space, np.minimum(radius[todo], cost))
            )
            high[todo] = np.minimum(high[todo], np.maximum(radius[todo], cost))
            radius = self._between(low, high)
            todo = np.flatnonzero((high > _NARROW * low) & (low <= self.limit))
        return low

    def _between(self, low: Array, high: Array) -> Array:
        """The geometric middle of a bracket. An open end is taken to lie a fixed factor from the other."""
        high = np.where(high < np.inf, high, np.maximum(16 * low, 1))
        return np.sqrt(np.maximum(low, high / 16) * high)

    def _cost(self, rows: Array, radius: Array, deadline: float) -> Array:
        """The least cost at which the bounds let all margins of some route reach zero."""
        ball = self.everything.take(rows, radius)
        costs = [
            np.where(value < 0, np.inf, 0) if slopes is None else ball.least_cost(slopes, -value)
            for value, slopes in self.bounds(rows, ball, deadline)
        ]
        by_route = np.max(costs, axis=0).reshape(len(rows), self.valid.shape[1], -1).max(axis=2)
        return np.where(self.valid[rows], by_route, np.inf).min(axis=1)


def next_cost(space: Space, bound: Array) -> Array:
    """Round a bound up to a cost that some change could have, where costs come in whole units."""
    sizes = np.ones(space.size) if space.norm == "l0" else space.step
    prices = np.concatenate([space.price_down[space.falls], space.price_up[space.rises]])
    units = np.unique(
        np.concatenate([sizes[space.falls], sizes[space.rises]])[prices > 0] * prices[prices > 0]
    )
    if not units.size or units[0] == 0:
        return bound
    if space.norm == "linf":
        return np.fmax(bound, (np.ceil(bound[:, None] / units / SAFE) * units).min(axis=1) / SAFE)
    order = 2 if space.norm == "l2" else 1
    ratios = (units / units[0]) ** order * np.arange(1, 101)[:, None]
    whole = (np.abs(ratios - np.rint(ratios)) <= 1e-13 * ratios).all(axis=1)
    if not whole.any():
        return bound
    unit = units[0] ** order / (whole.argmax() + 1)
    return np.fmax(bound, (np.ceil(bound**order / unit / SAFE) * unit) ** (1 / order) / SAFE)
