"""Outlier removal along the top principal direction, and the classifier that goes with it."""

from typing import Any, Self

import numpy as np
from sklearn.utils.extmath import row_norms

from sapper._arguments import require_positive
from sapper._types import Array
from sapper.hardening.linear import LinearClassifier
from sapper.sanitizing.base import Sanitizer, removable
from sapper.sanitizing.points import top_directions, without_flagged
from sapper.sanitizing.rare import genuine_rows
from sapper.sanitizing.training import Training


class AveragingClassifier(LinearClassifier):
    """A plane through the origin whose weights are the mean of label times row, with labels of 1 and -1.

    From Servedio (2002); equation 7.1 of Vorobeychik and Kantarcioglu (2018). It suits rows that are spread evenly
    about the origin. With three classes or more, each is learned against the rest.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, labels = self._validated(X, y)
        positive = np.array([1]) if len(self.classes_) == 2 else np.arange(len(self.classes_))
        self.coef_ = (X.T @ np.where(labels[:, None] == positive, 1.0, -1.0)).T / len(labels)
        self.intercept_ = np.zeros(len(positive))
        return self


class KlivansFilter(Sanitizer):
    """Drops the rows that lie far out along the top direction, again and again until none does.

    From Klivans, Long and Servedio (2009); Algorithm 7.9 of Vorobeychik and Kantarcioglu (2018), with each round taking
    up what the last one left. Of n rows on the unit sphere in m dimensions, one goes if its squared projection is
    ``factor * log(n) / m`` or more. Theorem 7.2 is for that case, with `AveragingClassifier`.

    Departures, for other rows: ``1 / m`` becomes the median squared length over m, or the median squared projection
    if that is more, and no more than the share `contamination` is dropped. A rare class may lie far out as a whole,
    so its rows, bar strays (see `sapper.sanitizing.rare`), have their own median squared projection if that is more.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The most to drop, as a share of the rows.
        factor: See above.
        random_state: A whole number that seeds the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The squared projection over its limit, in the last round that the row took part in.
    """

    def __init__(
        self, estimator: Any, contamination: float = 0.2, *, factor: float = 10.0, random_state: int = 0
    ) -> None:
        self.estimator, self.contamination = estimator, contamination
        self.factor, self.random_state = factor, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_positive(self.factor, "factor")
        X, n = training.features, len(training)
        keep, unit = n - removable(self.contamination, n), np.median(row_norms(X, squared=True)) / X.shape[1]
        scores, kept = np.zeros(n), np.ones(n, dtype=bool)
        rare = [np.isin(np.arange(n), rows) for rows in genuine_rows(training)]
        while True:
            left = X[kept]
            along = (left @ top_directions(left)[0]) ** 2
            usual = np.full(len(along), max(unit, np.median(along)) or along.mean() or np.inf)
            for members in filter(np.any, (members[kept] for members in rare)):
                usual[members] = np.maximum(usual[members], np.median(along[members]))
            scores[kept] = along / (self.factor * np.log(n) * usual)
            staying = without_flagged(along, scores[kept] >= 1, len(along) - keep)
            if staying.all():
                return scores, kept
            kept[kept.copy()] = staying
