"""Steps against a linear guess at the model, for features of every type."""

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Search
from sapper.attacks.query.swap import refit
from sapper.problem.projection import Moves, best_step, cheapest_step


class Plane:
    """For each row, a guess that the margin is `weights @ lift(z)` plus a constant.

    A categorical feature counts as a switch from the row's category to the one with the most weight.
    """

    def __init__(self, search: Search, rows: Array, weights: Array, zoom: Array | float = 2.0) -> None:
        space, x = search.space, search.x[rows]
        self.search, self.rows, self.x, self.codes = search, rows, x, x.copy()
        self.slope = weights[:, : space.size].copy()
        for j in np.flatnonzero(space.categorical).tolist():
            own = weights[:, space.first_slot[j] :][:, : space.n_categories[j]]
            gains = own - np.take_along_axis(own, x[:, [j]].astype(int), 1)
            codes = np.arange(own.shape[1])
            gains[(codes < search.low[rows, j, None]) | (codes > search.high[rows, j, None])] = 0
            self.codes[:, j], self.slope[:, j] = gains.argmax(axis=1), gains.max(axis=1).clip(0)
        far_down, far_up = search.reach(rows, np.inf, zoom)
        down = np.where((space.price_down == 0) | (space.norm == "l0"), far_down, search.down[rows])
        up = np.where((space.price_up == 0) | (space.norm == "l0"), far_up, search.up[rows])
        up = np.where(space.categorical, search.movable[rows], up)
        self.moves = Moves(space.norm, space.price_down, space.price_up, down, up)
        # The part of a step at which a feature makes all of it.
        self.tipping = np.ones(x.shape) if space.norm == "linf" else search.rng.uniform(0.1, 0.9, x.shape)

    def cost_of(self, gain: Array) -> Array:
        """The least cost at which each row gains this much; infinite if it cannot."""
        return np.asarray(cheapest_step(self.moves, self.slope, gain)[1])

    def best(self, places: Array, radius: Array) -> Array:
        """For the rows at `places`, the snapped point that gains most at a cost of about `radius`."""
        space, x = self.search.space, self.x[places]
        delta = best_step(self.moves.take(places), self.slope[places], radius)
        z = x + delta + np.sign(delta) * space.step * (1 - self.tipping[places])
        switched = np.where(delta >= self.tipping[places], self.codes[places], x)
        return space.snap(x, np.where(space.categorical, switched, z), "in")


def within(search: Search, rows: Array, z: Array, radius: Array) -> Array:
    """Snapped points cut back, where they cost more, to `radius`."""
    over = np.flatnonzero(search.space.cost(search.x[rows], z) > radius)
    z = z.copy()
    z[over] = refit(search, rows[over], z[over], radius[over] * (1 - 1e-12))
    return z


def blend(search: Search, start: Array, end: Array, share: Array) -> Array:
    """Points a `share` of the way between two others. What cannot move by degrees moves with that chance."""
    whole = (search.space.step > 0) | (search.space.norm == "l0")
    share = share[:, None]
    return np.where(
        whole, np.where(search.rng.random(start.shape) < share, end, start), start + share * (end - start)
    )


def jitter(search: Search, rows: Array, centre: Array, noise: Array) -> Array:
    """Snapped points that lie `noise` from `centre` on average. For a category, noise is the chance of a change."""
    space, rng, x = search.space, search.rng, search.x[rows]
    z = centre + noise
    if not space.continuous:
        z += space.step * (rng.random(z.shape) - 0.5)
    if space.categorical.any():
        other = np.where((centre != x) & (rng.random(z.shape) < 0.5), x, search.other_category(rows))
        z = np.where(space.categorical, np.where(rng.random(z.shape) < np.abs(noise), other, centre), z)
    return space.snap(x, z)
