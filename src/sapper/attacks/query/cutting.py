"""Minimise the cost over a convex set of evasions, by cutting planes through the centre of random walkers."""

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Front, Search

#: The most cells of walkers that are held at once.
_MEMORY = 2**20
#: The length of the segment on which a walker seeks its next point, in standard deviations of the body.
_CHORD = 8.0
#: A step is given up after so many misses, as a random model can refuse the walker's own point.
_MOST_MISSES = 40
#: How many times as thick a body may be as its few walkers make it seem.
_DOUBT = 4


def cut_down(search: Search, rows: Array, epsilon: float) -> None:
    """Improve each row's witness until its body seems to hold nothing cheaper by a factor of ``1 + epsilon``."""
    columns = np.flatnonzero(search.space.mutable & ~search.space.categorical)
    if not columns.size:
        return
    count = 4 * len(columns) + 24
    for group in search.groups(rows, max(_MEMORY // (count * search.space.size), 1)):
        front = Front(search, group, witnessed=True)
        bodies, lines = _Bodies(front, columns, count), front.evading()
        while (lines := front.evading(lines)).size:
            bodies.walk(lines)
            lines = lines[~bodies.measure(lines) | (front.cost[lines] > (1 + epsilon) * bodies.floor[lines])]


class _Bodies:
    """For each line, the evasions that lie in a box, under a cost and behind the cuts, and walkers among them.

    Walkers have coordinates from 0 to 1 across the box, which spans the numeric `columns`.

    Attributes:
        shape: A square root of the walkers' covariance.
        volume: The logarithm of its determinant.
        floor: An estimate from below of the least cost in the body.
    """

    def __init__(self, front: Front, columns: Array, count: int) -> None:
        n_lines, size = len(front.rows), len(columns)
        self.front, self.columns, self.start, self.ceiling = front, columns, front.z.copy(), 2 * front.cost
        down, up = (side[:, columns] for side in front.search.reach(front.rows, self.ceiling, 2.0))
        self.corner, self.width = front.x[:, columns] - down, down + up
        first = np.divide(
            front.z[:, columns] - self.corner, self.width, out=np.full(up.shape, 0.5), where=self.width > 0
        )
        self.walkers = np.repeat(first.clip(0, 1)[:, None], count, axis=1)
        self.shape = np.tile(np.eye(size) / _CHORD, (n_lines, 1, 1))
        self.normals, self.offsets = np.zeros((n_lines, size, 0)), np.zeros((n_lines, 1, 0))
        self.volume, self.floor = np.full(n_lines, -np.inf), np.zeros(n_lines)

    def points(self, lines: Array, places: Array) -> Array:
        z = self.start[lines]
        z[:, self.columns] = self.corner[lines] + places * self.width[lines]
        return z

    def walk(self, lines: Array) -> None:
        """Hit-and-run: each step draws from a segment in a random direction, which shrinks at every miss."""
        rng, shape, now = self.front.search.rng, self.shape[lines], self.walkers[lines]
        steps = np.full(now.shape[:2], 3 + now.shape[2] // 2)
        direction = np.zeros(now.shape)
        low, high, misses = (np.zeros(steps.shape) for _ in range(3))
        fresh = steps > 0
        while (going := (steps > 0) & self.front.search.live(self.front.rows[lines])[:, None]).any():
            draws = rng.standard_normal(now.shape)
            direction[fresh] = (draws @ shape / np.linalg.norm(draws, axis=2, keepdims=True))[fresh]
            high[fresh] = _CHORD * rng.random(fresh.sum())
            low[fresh], misses[fresh] = high[fresh] - _CHORD, 0
            t = rng.uniform(low, high)
            tried = now + t[..., None] * direction
            hit = self._holds(lines, tried, going)
            now[hit], misses = tried[hit], misses + 1
            low, high = np.where(t < 0, t, low), np.where(t < 0, high, t)
            fresh = hit | (misses >= _MOST_MISSES)
            steps -= fresh
        self.walkers[lines] = now

    def _holds(self, lines: Array, places: Array, wanted: Array) -> Array:
        """Which of the wanted places are in the body. Only those that pass the free tests cost a query."""
        front, search = self.front, self.front.search
        inside = wanted & ((places >= 0) & (places <= 1)).all(axis=2)
        inside &= (places @ self.normals[lines] <= self.offsets[lines]).all(axis=2)
        own = lines[np.nonzero(inside)[0]]
        z = self.points(own, places[inside])
        good = search.space.cost(front.x[own], z) <= self.ceiling[own]
        good[good] = front.ask(own[good], search.legal(front.rows[own[good]], z[good])).evades
        inside[inside] = good
        return inside

    def measure(self, lines: Array) -> Array:
        """Take the bodies' shapes from their walkers, and cut those that they have filled. Returns which."""
        walkers = self.walkers[lines]
        centre = walkers.mean(axis=1)
        self.shape[lines] = np.linalg.qr(walkers - centre[:, None], mode="r") / np.sqrt(walkers.shape[1])
        volume = np.log(np.abs(self.shape[lines].diagonal(axis1=1, axis2=2)) + 1e-300).sum(axis=1)
        filled = volume <= self.volume[lines]
        self.volume[lines] = volume
        self._cut(lines[filled], centre[filled])
        return filled

    def _cut(self, lines: Array, centre: Array) -> None:
        """Cut off what the cost's tangent plane at the centre shows to be dearer, and move its walkers back in."""
        cost, normal = self._tangent(lines, centre)
        heights = np.einsum("ijk,ik->ij", self.walkers[lines], normal)
        # A convex body in n dimensions ends within n + 1 standard deviations of its centre.
        self.floor[lines] = cost - _DOUBT * (len(self.columns) + 1) * heights.std(axis=1)
        self.normals, self.offsets = (
            np.pad(a, ((0, 0), (0, 0), (0, 1))) for a in (self.normals, self.offsets)
        )
        offset = np.maximum(heights.mean(axis=1), heights.min(axis=1))[:, None]
        self.normals[lines, :, -1], self.offsets[lines, :, -1] = normal, offset
        self._regroup(lines, heights <= offset)

    def _regroup(self, lines: Array, inside: Array) -> None:
        """Lower the ceiling to the dearest walker that is `inside`, and put copies of those in place of the rest."""
        count = inside.shape[1]
        turn = np.arange(count) % inside.sum(axis=1, keepdims=True)
        kept = np.take_along_axis(np.argsort(~inside, axis=1, kind="stable"), turn, 1)
        self.walkers[lines] = self.walkers[lines[:, None], kept]
        own = np.repeat(lines, count)
        z = self.points(own, self.walkers[lines].reshape(-1, len(self.columns)))
        self.ceiling[lines] = (
            self.front.search.space.cost(self.front.x[own], z).reshape(-1, count).max(axis=1)
        )

    def _tangent(self, lines: Array, places: Array) -> tuple[Array, Array]:
        """The cost at each line's place, and a subgradient of it."""
        space, x, z = self.front.search.space, self.front.x[lines], self.points(lines, places)
        costs = space.feature_costs(x, z)
        cost, slope = space.total(costs), np.where(z > x, space.price_up, -space.price_down)
        if space.norm == "l2":
            slope *= costs / np.maximum(cost, 1e-300)[:, None]
        elif space.norm == "linf":
            slope *= np.arange(space.size) == costs.argmax(axis=1)[:, None]
        return cost, slope[:, self.columns] * self.width[lines]
