"""A random search of the Square kind, for tables."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.attacks.query.plane import within
from sapper.attacks.query.search import Front, QueryAttack, Reply, Search, why_no_scores
from sapper.attacks.query.shrink import FINE, retreat, shrink
from sapper.attacks.query.start import far_points, find_start
from sapper.attacks.query.swap import refit
from sapper.problem.problem import Problem

#: Without a budget, the search runs at this share of the cheapest cost so far.
_UNDERCUT = 0.95


@dataclass(frozen=True, kw_only=True)
class SquareSearch(QueryAttack):
    """Redraw a random block of features at the edge of the budget, and keep the change unless the margin falls.

    After Andriushchenko, Croce, Flammarion and Hein, "Square Attack" (2020). A table has no neighbouring
    pixels, so a block is any subset of features; it gets smaller as the search goes on. Several blocks are tried
    per call, and a search that stalls starts again. Without a budget, each evasion is bisected and the search
    goes on just below its cost.

    It needs no slope, so it suits tree models. It proves nothing.
    """

    effort: int = 2000

    def unsupported(self, problem: Problem) -> str | None:
        return why_no_scores(problem)

    def attack(self, search: Search, rows: Array) -> None:
        if search.limit == np.inf:
            first = Front(search, rows, witnessed=True)
            find_start(first)
            retreat(first, first.evading())
        walk = _Walk(search)
        with search.sparing(0.1 if search.limit == np.inf else 0, 200):
            while (todo := rows[search.live(rows)]).size:
                walk.step(todo)
        shrink(Front(search, rows, witnessed=True), tolerance=FINE)


class _Walk:
    """Each row's point, its margin, the cost that it may have, and the steps since it started and last rose."""

    def __init__(self, search: Search) -> None:
        self.search, self.z = search, search.batch.witness.copy()
        self.margin, self.radius = np.full((2, len(self.z)), -np.inf)
        self.age, self.idle = np.zeros((2, len(self.z)))
        self.count = search.movable.sum(axis=1)
        self.width = int(np.clip(search.left.max() // 100, 2, 16))
        rows = np.arange(len(self.z))
        down, up = search.reach(rows, np.inf, 4.0)
        self.widest = np.maximum(*(search.space.cost(search.x, search.x + move) for move in (-down, up)))

    def step(self, rows: Array) -> None:
        search, upper = self.search, self.search.batch.upper[rows]
        if search.limit < np.inf:
            self._rescale(rows, np.full(len(rows), search.limit))
        else:
            self._rescale(rows, np.where(np.isfinite(upper), _UNDERCUT * upper, self.widest[rows]))
        lines = np.repeat(np.arange(len(rows)), self.width)
        z = search.mended(rows[lines], self._proposals(rows[lines]))
        front = Front(search, rows)
        reply = front.ask(lines, z, scores=True)
        margins = self._merit(rows[lines], reply).reshape(len(rows), -1)
        best, top = np.arange(len(rows)) * self.width + margins.argmax(axis=1), margins.max(axis=1)
        self.idle[rows] = np.where(top > self.margin[rows], 0, self.idle[rows] + self.width)
        self.age[rows] += self.width
        kept = top >= self.margin[rows]
        self.z[rows[kept]], self.margin[rows[kept]] = z[best[kept]], top[kept]
        retreat(front, np.flatnonzero(front.cost < upper))

    def _merit(self, rows: Array, reply: Reply) -> Array:
        """The margins, except for points that mending a relation has made too dear."""
        return np.where(reply.cost <= self.radius[rows] * (1 + 1e-9), reply.margin, -np.inf)

    def _rescale(self, rows: Array, radius: Array) -> None:
        """Start again where the search has stalled, and fit the points to a new radius."""
        stalled = self.idle[rows] > 50 + 6 * self.count[rows]
        again = rows[stalled]
        self.z[again], self.age[again] = far_points(self.search, again, 1.0), 0
        moved = stalled | (radius != self.radius[rows])
        rows, radius = rows[moved], radius[moved]
        if rows.size:
            self.z[rows] = self.search.mended(rows, refit(self.search, rows, self.z[rows], radius))
            self.radius[rows], self.idle[rows] = radius, 0
            self.margin[rows] = self._merit(rows, self.search.ask(rows, self.z[rows], scores=True))

    def _proposals(self, rows: Array) -> Array:
        search, space, rng = self.search, self.search.space, self.search.rng
        x, now, radius = search.x[rows], self.z[rows], self.radius[rows]
        most = np.maximum(self.count[rows] * 0.2 / np.sqrt(1 + self.age[rows] / 20), 2)
        if space.norm == "l0":
            most = np.minimum(most, radius / max(np.median(space.price_up), 1e-300))
        size = np.ceil(most * rng.random(len(rows))).clip(1)[:, None]
        draws = np.where(search.movable[rows], rng.random(x.shape), np.inf)
        block = draws.argsort(axis=1).argsort(axis=1) < size
        down, up = search.reach(rows, radius, 2.0)
        if space.norm in ("l1", "l2"):
            part = rng.random(x.shape) / size ** (1 if space.norm == "l1" else 0.5)
            down, up = (
                np.minimum(whole, np.maximum(some, space.step))
                for whole, some in zip((down, up), search.reach(rows, radius * part.mean(axis=1), 2.0))
            )
        low, high = x - down, x + up
        rises = np.where(now <= low, True, np.where(now >= high, False, rng.random(x.shape) < 0.5))
        value = np.where(
            space.categorical & (down + up > 0), search.other_category(rows), np.where(rises, high, low)
        )
        value = np.where((now != x) & (rng.random(x.shape) < 0.2), x, value)
        z = refit(search, rows, space.snap(x, np.where(block, value, now), "in"), radius, block)
        return within(search, rows, z, radius)
