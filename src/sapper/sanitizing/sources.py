"""Score whole data sources, and drop those that disagree with the rest."""

from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError
from sapper.sanitizing.base import Sanitizer, removable
from sapper.sanitizing.rare import genuine_rows, rare_rows
from sapper.sanitizing.training import Training
from sapper.sanitizing.trimmed import trim

_FAR = 3.0  # standard errors
_STEPS = 3
#: A source of so few rows stays if their total is under this log loss, or this multiple of the median squared error.
_FEW, _UNLIKELY, _WILD = 3, np.log(4), 16.0
_WORST = 10.0  # the most log loss that one row is charged


class SourceFilter(Sanitizer):
    """Drops each source whose rows the other sources predict badly (section 9.1 of Vorobeychik and Kantarcioglu).

    The trimming loop runs over sources, each with one vote whatever its size. A source's loss is the mean over its
    rows under a fit on other sources that are kept, so none can vouch for itself. A trimmed source is let back in
    unless its loss is over three standard errors above the median of those kept. Honest sources that differ from the
    rest look the same as malicious ones, and a few bad rows in a large source go unseen. The losses of a rare class,
    bar its strays (see `sapper.sanitizing.rare`), are scaled down to those of the common ones.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The most to drop, as a share of the sources.
        n_splits: The folds of sources in each step.
        n_init: The starts: all the sources, and then a random half of those to keep.
        random_state: A whole number that seeds the starts, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        sources_: A frame with each source's `rows`, `loss`, `score` in standard errors, and whether it is `kept`. The
            most suspect is first.
        scores_: For each row, the score of its source.
    """

    def __init__(
        self,
        estimator: Any,
        contamination: float = 0.4,
        *,
        n_splits: int = 5,
        n_init: int = 3,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.contamination = estimator, contamination
        self.n_splits, self.n_init, self.random_state = n_splits, n_init, random_state

    def fit(self, X: Any, y: Any, sources: Any = None) -> Self:
        """`sources` names the source of each row, in their order. Without it each row is its own."""
        return self._fit(self._training(X, y), partial(self._sift, sources=sources))

    def _sift(self, training: Training, rng: np.random.Generator, sources: Any = None) -> tuple[Array, Array]:
        require_count(self.n_splits, "n_splits", least=2)
        require_count(self.n_init, "n_init")
        source, names = _coded(sources, len(training))
        count, sizes = len(names), np.bincount(source)
        keep, order = count - removable(self.contamination, count), rng.permutation(count)
        genuine, common = genuine_rows(training), ~rare_rows(training)

        def usual(losses: Array, rows: Array) -> float:
            return pd.Series(losses[rows]).groupby(source[rows]).mean().median() + 1e-12

        def row_losses(kept: Array) -> Array:
            fold, losses = np.empty(count, dtype=int), np.empty(len(source))
            fold[order[np.argsort(~kept[order], kind="stable")]] = np.arange(count) % self.n_splits
            for held in (fold == f for f in np.unique(fold)):
                losses[held[source]] = training.losses(training.fit((kept & ~held)[source]), held[source])
            for rows in genuine:  # a source is not blamed for holding more of a rare class
                losses[rows] *= min(usual(losses, common) / usual(losses, rows), 1)
            return losses if training.regression else np.minimum(losses, _WORST)

        halves = (rng.permutation(count) < max(keep // 2, 2) for _ in range(self.n_init - 1))
        starts = chain([np.ones(count, dtype=bool)], halves)
        core = trim(lambda kept: np.bincount(source, row_losses(kept)) / sizes, starts, keep, _STEPS)
        typical = np.median(core.losses[core.kept])
        between = 1.4826 * np.median(np.abs(core.losses - typical))
        losses = row_losses(core.kept)
        variance = losses[core.kept[source]].var()
        if not training.regression:  # a rare mistake is no evidence; a rare wild value, which has no cap, is
            variance = np.maximum(variance, np.bincount(source, (losses - core.losses[source]) ** 2) / sizes)
        error = np.sqrt(between**2 + variance / sizes)
        rounding = 1e-12 * training.label.var() + np.finfo(float).eps ** 2
        scores = (core.losses - typical) / (error + rounding)
        kept = core.kept | (scores <= _FAR)
        # The core lacks the hard rows of tiny sources, so its spread is too small, and its classifier too sure.
        if (tiny := sizes <= _FEW).any() and training.regression:
            kept |= tiny & (core.losses * sizes <= _WILD * np.median(core.losses))
        elif tiny.any():
            kept |= tiny & (np.bincount(source, row_losses(np.ones(count, dtype=bool))) <= _UNLIKELY)
        table = pd.DataFrame({"rows": sizes, "loss": core.losses, "score": scores, "kept": kept}, index=names)
        self.sources_ = table.rename_axis("source").sort_values("score", ascending=False, kind="stable")
        return scores[source], kept[source]


def _coded(sources: Any, n: int) -> tuple[Array, Array]:
    """Each row's position among the sources, and their names."""
    given = np.arange(n) if sources is None else np.asarray(sources, dtype=object)
    if given.shape != (n,):
        raise InputError(f"sources: expected a name for each of {n} rows, got shape {given.shape}")
    source, names = pd.factorize(given)
    for row in np.flatnonzero(source < 0)[:1]:
        raise InputError(f"sources: row {row} has none")
    if len(names) < 3:
        raise InputError(f"sources: it takes 3 to outvote one, got {len(names)} over n_samples={n}")
    return source, names
