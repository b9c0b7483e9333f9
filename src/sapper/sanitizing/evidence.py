"""How badly each label fits a model of the clean rows that has not seen it."""

import numpy as np
from scipy import stats
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from sapper._types import Array
from sapper.sanitizing.left_out import ridge
from sapper.sanitizing.views import typical

_BINS = 256
_FREEDOM = 4  # of the residuals' t distribution
SIGNIFICANT = 3.0  # a gain in log-likelihood that chance gives to one clean table in a hundred


def shortfall(scores: Array, label: Array) -> Array:
    """By how much another class outscores each row's own. Scores are against the rest, so the gap is halved."""
    own = np.arange(scores.shape[1]) == label[:, None]
    return (np.where(own, -np.inf, scores).max(axis=1) - scores[own]) / 2


def has_wrong_labels(short: Array) -> bool:
    """Whether mistakes stay common where the scores are sure, and do not die away as those of overlapping classes do.

    It is a likelihood ratio test for a floor under the logistic curve of mistakes against the size of the `shortfall`.
    """
    chance, wrong = expit(-np.geomspace(0.05, 20, 40)[:, None] * np.abs(short) / typical(short)), short > 0

    def likelihood(floor: float) -> float:
        p = floor + (1 - 2 * floor) * chance
        return np.log(np.where(wrong, p, 1 - p)).sum(axis=1).max()

    return max(map(likelihood, (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3))) - likelihood(1e-3) > SIGNIFICANT


def surprise(y: Array, said: Array, clean: Array, poison: Array) -> Array:
    """The log of how much likelier each value is as poison than as a clean row's, given the weights of each kind.

    Clean residuals have heavy tails, and a spread that depends on their sign and on the prediction, as those of prices
    do. The poison's values are distributed as those of the suspects on the same side of the prediction.
    """
    unit = typical(y - np.median(y))
    common = y == np.median(y)
    floor = unit * max(common.mean() ** 2, 1e-3)  # a value that most rows have is no sign of precision
    misses, above = y - said, y > said
    sizes = np.log(np.abs(misses) + 0.1 * np.median(np.abs(misses)) + floor)
    causes = np.column_stack([stats.rankdata(said) / len(y), above])
    spread = 1.35 * np.exp(np.minimum(ridge(causes, sizes[:, None], clean, 0.3)[:, 0], sizes.max()))

    scaled = (y - np.median(y)) / (4 * unit)
    tamed = np.arcsinh(scaled)
    width = (np.ptp(tamed) or 1.0) / (_BINS - 1)
    bins, blur = np.rint((tamed - tamed.min()) / width).astype(int), np.median(spread) / (8 * unit * width)
    density = np.empty(len(y))
    for side in (above, ~above):
        counts = np.bincount(bins[side], poison[side], _BINS).astype(float)
        counts = gaussian_filter1d(counts, np.clip(blur, 0.1, _BINS)) + 5 / _BINS
        density[side] = counts[bins[side]] / counts.sum()
    density /= width * 4 * unit * np.hypot(1, scaled)
    ratio = np.log(density * spread) - stats.t.logpdf(misses / spread, _FREEDOM)
    _, value, holders = np.unique(y, return_inverse=True, return_counts=True)
    nothing = (y == 0) & (y.min() == 0)  # of an amount, as in "no claim"
    natural = holders[value] > np.where(nothing, 0.02, 0.3) * len(y)  # any other is too common to be poison
    return np.where(natural, np.minimum(ratio, 0), ratio)


def is_curve(y: Array, said: Array, suspect: Array, distances: Array, neighbours: Array) -> Array:
    """Which suspects only follow a bend in the pattern that the model lacks.

    Neighbours must predict the other rows about as well as the model does, and nearly all the suspects on one side far
    better. Those must also be spaced like the other rows, adjoin them, and not be piled on an end of the range.
    """
    curve = np.zeros(len(y), dtype=bool)
    local, misses = np.abs(y - y[neighbours].mean(axis=1)), np.abs(y - said)
    if suspect.all() or np.median(local[~suspect]) > 1.3 * np.median(misses[~suspect]):
        return curve
    room = np.median(distances[~suspect, -1])
    for side in (suspect & (y > said), suspect & (y <= said)):
        agreed = side & (local < misses / 2) & (y.min() < y) & (y < y.max())
        if agreed.sum() > 0.75 * side.sum() and 0.7 * room <= np.median(distances[agreed, -1]) <= 1.5 * room:
            curve |= side & ((~suspect[neighbours[agreed]]).mean() > 0.02)
    return curve


def is_noise(y: Array, said: Array, suspect: Array, ranks: Array) -> Array:
    """Which suspects lie where all the rows miss by more, as when a column makes the noise larger.

    The rows are cut into bands by the size of miss that their columns predict. Poison pulls a band one way, or leaves a
    gap about 0, so a band must miss on both sides, and often by little. Values on an end of the range, where poison
    piles up, are not excused. Spreads are scaled to be the standard deviations of normal noise.
    """
    noise, misses, sizes = np.zeros(len(y), dtype=bool), y - said, np.abs(y - said)
    if not suspect.any() or suspect.all():
        return noise
    causes = np.hstack([ranks, np.abs(ranks), ranks - ranks.clip(-0.35, 0.35)])
    expected = ridge(causes, np.log(sizes + typical(misses))[:, None], np.ones(len(misses)))[:, 0]
    usual = np.median(sizes[~suspect]) / 0.675
    for band in np.array_split(np.argsort(expected), np.clip(len(misses) // 30, 1, 40)):
        (low, high), (small, large) = (np.quantile(v[band], [0.2, 0.8]) for v in (misses, sizes))
        if (spread := min(-low / 0.84, high / 0.84, small / 0.25)) > 1.5 * usual and small < 0.4 * large:
            noise[band] = sizes[band] < 6 * spread
    return noise & suspect & (y.min() < y) & (y < y.max())
