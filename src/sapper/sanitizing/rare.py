"""Tell a rare class's own hard rows from strays: rows of other classes that were given its label.

Every row of a rare class fits worse than a common one, so a filter that ranks all rows together takes the class first.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from sapper._types import Array
from sapper.sanitizing.base import lowest, removable
from sapper.sanitizing.evidence import SIGNIFICANT
from sapper.sanitizing.left_out import Logistic, penalty_for
from sapper.sanitizing.training import Training
from sapper.sanitizing.views import View

_RARE = 5  # a class is rare if most rows are in classes over this many times as large
_SHARES = (0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)  # of a class, that may be strays
_GLARING = 1e-3  # a row whose place makes its label this much less likely needs no others like it
_OTHERS = 20_000


def rare_rows(training: Training) -> Array:
    """A mask of the rows in rare classes."""
    if training.regression:
        return np.zeros(len(training), dtype=bool)
    sizes = np.bincount(training.label)[training.label]
    return _RARE * sizes < np.median(sizes)


def stray_odds(inputs: Callable[[int], Array], label: Array, rare: Array, penalty: float) -> Array:
    """Roughly the log-odds that each `rare` row is a stray. `inputs` gives the columns by which a class is told.

    Flipped labels fall on the other rows wherever those lie, so they put a floor under the class's frequency, while
    its own rows thin out with distance. A floor is believed if it is significant, or those of all the classes are.
    """
    odds, classes, rows = np.zeros(len(label)), np.unique(label[rare]), _compared(rare)
    fits = [_floor(inputs(k)[rows], label[rows] == k, penalty) for k in classes]
    widespread = sum(min(gain, SIGNIFICANT) - 0.2 for gain, _, _ in fits) > SIGNIFICANT
    for k, (gain, without, with_floor) in zip(classes, fits):
        odds[label == k] = with_floor if widespread or gain > SIGNIFICANT else without
    return odds


def _compared(rare: Array) -> Array:
    """Of rows in random order, the rare ones and enough of the others."""
    return rare | ((~rare).cumsum() <= max(_OTHERS, 3 * np.count_nonzero(rare)))


def _floor(X: Array, member: Array, penalty: float) -> tuple[float, Array, Array]:
    """A logistic model's gain in left-out likelihood from its best floor, and the members' odds without and with it."""
    judge, rate, ones = Logistic(penalty), member.mean(), np.ones(len(X))
    said = judge(X, member, ones)
    without, likelihoods = np.log(_GLARING * rate) - said, []
    for share in _SHARES:
        floor = share * rate
        for _ in range(2):
            said = judge(X, member * expit(said - np.log(floor)), ones)
        chance = floor + (1 - floor) * expit(said.clip(max=30))
        likelihoods.append(np.log(np.where(member, chance, 1 - chance)).sum())
        if likelihoods[-1] == max(likelihoods):
            odds = (
                np.log(floor) - said - max(logit(share), 0)
            )  # a class that is swamped keeps its own rows too
        elif likelihoods[-1] < max(likelihoods) - 2 * SIGNIFICANT:
            break
    if (
        member & (suspect := odds > 0)
    ).any():  # suspects that gather in one place are a second kind of the class
        said = Logistic(penalty)(X, member, 1.0 * suspect)
        away = suspect & (said <= np.median(said[suspect]))
        few, total = (member & away).sum(), (member & suspect).sum()
        if total - 2 * few > 2 * np.sqrt(total):
            odds = np.minimum(odds, np.log(2 * max(few - 1, 0.01) / away.sum()) - said)
            without = np.minimum(without, odds)
    return max(likelihoods) - likelihoods[0], without[member], odds[member]


def genuine_rows(training: Training) -> list[Array]:
    """The positions of each rare class's rows, less its strays."""
    if not (rare := rare_rows(training)).any():
        return []
    rows = np.random.default_rng(training.seed).permutation(len(training))
    rows = rows[_compared(rare[rows])]
    view, label, rare = View.of(training.features[rows]), training.label[rows], rare[rows]
    genuine = rare & (stray_odds(lambda k: view.extended, label, rare, penalty_for(view.X)) <= 0)
    return [rows[genuine & (label == k)] for k in np.unique(label[genuine])]


class Quotas:
    """Chooses the rows with the lowest scores, for a filter that drops a share of all rows.

    A rare class loses its strays and at most that share of its other rows. A class that dwarfs all the others loses at
    most that share of their number, since its worst rows are the few that show where they end.
    """

    def __init__(self, training: Training) -> None:
        self.n_rows, self.parts = len(training), [(rows, len(rows)) for rows in genuine_rows(training)]
        if self.parts:
            largest = np.flatnonzero(training.label == np.bincount(training.label).argmax())
            if _RARE * (others := self.n_rows - len(largest)) < len(largest):
                self.parts.append((largest, others))

    def keep(self, share: float) -> int:
        """How many rows stay."""
        spared = sum(len(rows) - removable(share, size) for rows, size in self.parts)
        return max(self.n_rows - removable(share, self.n_rows), spared)

    def choose(self, scores: Array, share: float) -> Array:
        """A mask of them."""
        scores = scores.astype(float)
        for rows, size in self.parts:
            scores[rows[lowest(scores[rows], len(rows) - removable(share, size))]] = -np.inf
        return lowest(scores, self.keep(share))
