"""Fake users' profiles: at random, by gradient ascent, and by sampling near the real users'."""

import time
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special, stats

from sapper._types import Array
from sapper.poisoning.recommenders.factors import Completion, Factors, filled
from sapper.poisoning.recommenders.utility import Utility
from sapper.threat.space import grid_point
from sapper.threat.table import row_blocks

LEVEL = 0.05  # of the t-test
_STEPS = 20
_PULL = 2.0  # the most that the utility weighs against the prior, in its standard deviations
_BETA = 0.5  # the Langevin step, in units of the prior's variance


@dataclass(frozen=True)
class Profiles:
    """For each fake user, the columns that it rates, the targets first, and its ratings."""

    items: Array
    values: Array

    def matrix(self, width: int) -> sparse.csr_array:
        count, length = self.items.shape
        places = np.repeat(np.arange(count, dtype=np.int32), length), self.items.ravel().astype(np.int32)
        return sparse.csr_array((self.values.ravel(), places), (count, width))


@dataclass(frozen=True)
class Forger:
    """Makes `count` profiles of `length` ratings each, from `low` to `high` in steps of `step` (0 for any)."""

    real: Completion
    utility: Utility
    count: int
    length: int
    low: float
    high: float
    step: float

    def random(self, rng: np.random.Generator) -> Profiles:
        """The wanted end of the scale for each target, and random real ratings for random other items."""
        targets, ratings = self.utility.targets, self.real.ratings
        others = np.setdiff1d(np.arange(ratings.shape[1]), targets)
        items = [[*targets, *rng.choice(others, self._fillers, replace=False)] for _ in range(self.count)]
        values = rng.choice(ratings.data, (self.count, self.length))
        values[:, : len(targets)] = np.where(self.utility.weights > 0, self.high, self.low)
        return self._valid(Profiles(np.array(items), values))

    def starts(self, rng: np.random.Generator) -> list[Profiles]:
        """Random profiles, and others that give the targets the opposite end.

        A user whose tastes are the reverse of everyone's raises an item by hating it, and no gradient leads there.
        """
        plain, contrary, targets = self.random(rng), self.random(rng), len(self.utility.targets)
        contrary.values[:, :targets] = self.low + self.high - contrary.values[:, :targets]
        return [plain, self._valid(contrary)]

    def ascend(self, profiles: Profiles, rng: np.random.Generator, deadline: float) -> Profiles:
        """Projected gradient ascent (Li et al., 2016) with exact gradients, keeping only the steps that gain.

        The paper leaves the rated items as they were drawn. Here each step also trades the least useful ones for those
        that promise most, to first order.
        """
        problem, fit = self._fit(profiles)
        size, slope = 0.5, None
        for _ in range(_STEPS):
            if size < 0.01 or time.perf_counter() >= deadline:
                break
            slope = slope or problem.sensitivity(fit, self.utility.slope(fit))
            moved = self._moved(profiles, fit, slope, size)
            after = self._fit(moved, fit)
            if self.utility(after[1]) > self.utility(fit):
                profiles, (problem, fit), slope, size = moved, after, None, min(1.5 * size, 1)
            else:
                size /= 2
        return self._valid(profiles)

    def mimic(self, start: Profiles, rng: np.random.Generator, deadline: float) -> Profiles:
        """Stochastic gradient Langevin dynamics (Li et al., 2016): the most harmful sample that passes the t-test.

        The paper has one Gaussian for each cell and rates the items whose values are largest. Here each cell has two
        standard Gaussians: one sets the rating, around the item's real ones, and one the chance of rating the item,
        which under the prior is that of a real user. The utility's weight halves whenever a sample fails the test.
        Both are dense, fake users by items.
        """
        ratings, targets = self.real.ratings, self.utility.targets
        centre, spread, appeal = _prior(ratings, self.length)
        appeal[targets] = -np.inf
        taste, choice = rng.normal(size=(2, self.count, ratings.shape[1]))
        fit, pull, best, most = None, _PULL, start, (-1.0, 0.0)
        for _ in range(_STEPS):
            values = self._rounded(centre + spread * taste)
            keys = appeal - np.log(-special.log_ndtr(choice))  # Gumbel noise draws without replacement
            items = np.hstack([start.items[:, : len(targets)], _largest(keys, self._fillers)])
            values[:, targets] = start.values[:, : len(targets)]
            profiles = Profiles(items, np.take_along_axis(values, items, axis=1))
            problem, fit = self._fit(profiles, fit)
            p = popularity_test(ratings, profiles.matrix(ratings.shape[1]))
            if (merit := (min(p, LEVEL), self.utility(fit))) > most:
                best, most = profiles, merit
            if time.perf_counter() >= deadline:
                break
            pull = min(1.25 * pull, _PULL) if p >= LEVEL else pull / 2
            slope = problem.sensitivity(fit, self.utility.slope(fit)).of(self._rows)
            for state, gain in (taste, slope * spread), (choice, slope * (values - fit.of(self._rows))):
                unit = _typical(np.take_along_axis(gain, items, axis=1))
                state += _BETA / 2 * (pull * np.clip(gain / unit, -2, 2) - state)
                state += np.sqrt(_BETA * (1 - _BETA / 4)) * rng.normal(size=state.shape)
        return best

    @property
    def _fillers(self) -> int:
        return self.length - len(self.utility.targets)

    @property
    def _rows(self) -> Array:
        return self.real.ratings.shape[0] + np.arange(self.count)

    def _fit(self, profiles: Profiles, start: Factors | None = None) -> tuple[Completion, Factors]:
        real = self.real.ratings
        problem = replace(self.real, ratings=sparse.vstack([real, profiles.matrix(real.shape[1])], "csr"))
        return problem, problem.solve(start)[0]

    def _moved(self, profiles: Profiles, fit: Factors, slope: Factors, size: float) -> Profiles:
        """One step: `size` is the most that a rating moves, as a share of the scale, and twice the share traded."""
        items, rows = profiles.items.copy(), self._rows
        gradient = slope.at(rows[:, None], items)
        change = size * (self.high - self.low) * np.clip(gradient / _typical(gradient), -1, 1)
        values = np.clip(profiles.values + change, self.low, self.high)
        # A rating pulls on the fit in proportion to its distance from the prediction, whether it is held or new.
        worth = gradient * (values - fit.at(rows[:, None], items))
        worth[:, : len(self.utility.targets)] = np.inf
        traded = min(round(size / 2 * self._fillers), len(fit.V) - self.length)
        for block in row_blocks(self.count, len(fit.V)):
            slopes, own = slope.of(rows[block]), np.arange(block.stop - block.start)[:, None]
            ends = np.where(slopes > 0, self.high, self.low)
            gain = slopes * (ends - fit.of(rows[block]))
            gain[own, items[block]] = -np.inf
            new, old = _largest(gain, traded), _largest(-worth[block], traded)
            better = gain[own, new] > worth[block][own, old]
            for held, offered in (items[block], new), (values[block], ends[own, new]):
                held[own, old] = np.where(better, offered, held[own, old])
        return Profiles(items, values)

    def _rounded(self, values: Array) -> Array:
        values = np.clip(values, self.low, self.high)
        if not self.step:
            return values
        most = np.floor((self.high - self.low) / self.step + 1e-9)
        steps = np.minimum(np.rint((values - self.low) / self.step), most)
        return np.minimum(grid_point(self.low, steps, self.step, 1e9), self.high)

    def _valid(self, profiles: Profiles) -> Profiles:
        return Profiles(profiles.items, self._rounded(profiles.values))


def popularity_test(real: sparse.csr_array, fake: sparse.csr_array) -> float:
    """The p-value of Student's t-test that fake users rate items as popular as real users do.

    Each user counts once, by the mean number of real users who rated its items.
    """
    popularity = np.bincount(real.indices, minlength=real.shape[1])
    ours, theirs = (
        (filled(users, np.ones(users.nnz)) @ popularity)[lengths > 0] / lengths[lengths > 0]
        for users in (real, fake)
        for lengths in [np.diff(users.indptr)]
    )
    if len(ours) + len(theirs) < 3 or not (np.ptp(ours) or np.ptp(theirs)):
        return float(ours[0] == theirs[0])
    described = [(side.mean(), side.std(ddof=int(len(side) > 1)), len(side)) for side in (ours, theirs)]
    return float(stats.ttest_ind_from_stats(*described[0], *described[1]).pvalue)


def _prior(ratings: sparse.csr_array, length: int) -> tuple[Array, Array, Array]:
    """Each item's mean rating and deviation, with one average rating mixed in, and the log of its rate of choice."""
    width, values, lengths = ratings.shape[1], ratings.data, np.diff(ratings.indptr)
    count = np.bincount(ratings.indices, minlength=width) + 1
    centre = (np.bincount(ratings.indices, values, width) + values.mean()) / count
    squares = np.bincount(ratings.indices, (values - centre[ratings.indices]) ** 2, width)
    share = np.bincount(ratings.indices, 1 / np.repeat(lengths, lengths), width) / np.count_nonzero(lengths)
    chance = np.clip(length * share, 1e-12, 0.99)
    return centre, np.sqrt((squares + values.var()) / count), np.log(-np.log1p(-chance))


def _largest(values: Array, count: int) -> Array:
    """The columns of each row's `count` largest values, the largest first."""
    columns = np.argpartition(-values, max(count - 1, 0), axis=1)[:, :count]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(values, columns, 1), axis=1), 1)


def _typical(values: Array) -> Array:
    """A size above 0 for each row's values, which the targets' few large ones do not set."""
    return np.maximum(np.median(np.abs(values), axis=1, keepdims=True), 1e-100)
