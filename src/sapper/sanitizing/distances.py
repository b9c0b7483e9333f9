"""Drop the rows that lie far from their class's centroid, or whose neighbours have other labels."""

from abc import abstractmethod
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError
from sapper.sanitizing.base import Sanitizer, TrustingSanitizer, removable
from sapper.sanitizing.points import (
    centroid,
    groups,
    labelled_points,
    points,
    require_classes,
    squared_distances,
    without_flagged,
    without_worst,
)
from sapper.sanitizing.rare import genuine_rows
from sapper.sanitizing.training import Training
from sapper.threat.threat import is_number

_FAR = 3 * 1.4826  # three standard deviations of a normal variable, in medians of its size


class _CentroidFilter(TrustingSanitizer):
    def __init__(self, estimator: Any, contamination: float = 0.1, *, random_state: int = 0) -> None:
        self.estimator, self.contamination, self.random_state = estimator, contamination, random_state

    @abstractmethod
    def _distances(self, X: Any, own: Array, others: Array) -> Array:
        """The score of each row of a class, from its centroid and those of the other classes."""

    def _judge(self, training: Training, trusted: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        X, parts, scores = labelled_points(training), groups(training), np.zeros(len(training))
        centres = np.array(
            [centroid(X[rows[trusted[rows]] if trusted[rows].any() else rows]) for rows in parts]
        )
        for c, rows in enumerate(parts):
            scores[rows] = self._distances(X[rows], centres[c], np.delete(centres, c, axis=0))
        return scores, without_worst(scores, [rows[~trusted[rows]] for rows in parts], self.contamination)


class SphereFilter(_CentroidFilter):
    """Drops, from each class, the rows that lie furthest from its centroid (Steinhardt, Koh and Liang, 2017).

    A class with `trusted` rows takes its centroid from them, which is the paper's oracle defence. Otherwise poison
    moves the centroid. In regression there is one sphere, with the label as a column.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The share of each class to drop, trusted rows aside.
        random_state: A whole number that seeds the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The distance from the centroid.
    """

    def _distances(self, X: Any, own: Array, others: Array) -> Array:
        return np.sqrt(squared_distances(X, own))


class SlabFilter(_CentroidFilter):
    """As `SphereFilter`, with distance taken only along the line between two classes' centroids.

    From Steinhardt, Koh and Liang (2017). With three classes or more, a row's score is the most over the lines from
    its class to the others. Their two filters together are ``SphereFilter(SlabFilter(estimator))``.
    """

    def _judge(self, training: Training, trusted: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        require_classes(training, self)
        return super()._judge(training, trusted, rng)

    def _distances(self, X: Any, own: Array, others: Array) -> Array:
        lines = others - own
        lines /= np.maximum(np.linalg.norm(lines, axis=1, keepdims=True), np.finfo(float).tiny)
        return np.abs(X @ lines.T - lines @ own).max(axis=1, initial=0)


class NeighborFilter(Sanitizer):
    """Drops the rows whose nearest neighbours agree on another label (Paudice, Muñoz-González and Lupu, 2018).

    The paper relabels them, and repeats; this makes one pass. In regression a row is dropped if its label lies over
    three robust standard deviations from the median of its neighbours'. Poison in a tight cluster vouches for itself.
    A rare class is outvoted wherever it overlaps another, so it loses only strays (see `sapper.sanitizing.rare`).

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The most to drop, as a share of the rows.
        n_neighbors: How many are asked. A row is never its own neighbour.
        agreement: The share of them that must have one and the same other class.
        max_references: Neighbours are sought among this many rows, drawn at random, so that time grows linearly.
        random_state: A whole number that seeds that draw, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The largest share of the neighbours in one other class, or the distance from their median label.
    """

    def __init__(
        self,
        estimator: Any,
        contamination: float = 0.2,
        *,
        n_neighbors: int = 10,
        agreement: float = 0.6,
        max_references: int = 10_000,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.contamination, self.n_neighbors = estimator, contamination, n_neighbors
        self.agreement, self.max_references, self.random_state = agreement, max_references, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_count(self.n_neighbors, "n_neighbors")
        require_count(self.max_references, "max_references", least=self.n_neighbors + 1)
        if not (is_number(self.agreement) and 0.5 <= self.agreement <= 1):
            raise InputError(f"agreement: expected a share from 0.5 to 1, got {self.agreement!r}")
        most, label = removable(self.contamination, len(training)), training.label
        near = label[self._neighbors(points(training), rng)]
        if training.regression:
            scores = np.abs(label - np.median(near, axis=1))
            return scores, without_flagged(scores, scores > _FAR * np.median(scores), most)
        scores = np.zeros(len(label))
        for other in near.T:
            scores = np.maximum(scores, (near == other[:, None]).mean(axis=1) * (other != label))
        flagged = scores >= self.agreement
        for rows in genuine_rows(training):
            flagged[rows] = False
        return scores, without_flagged(scores, flagged, most)

    def _neighbors(self, X: Any, rng: np.random.Generator) -> Array:
        n = X.shape[0]
        if n < 2:
            raise InputError(f"X: a row needs neighbours, got n_samples={n}")
        references = np.sort(rng.permutation(n)[: self.max_references])
        search = NearestNeighbors(n_neighbors=min(self.n_neighbors + 1, n), algorithm="brute")
        with config_context(working_memory=64):
            found = references[search.fit(X[references]).kneighbors(X, return_distance=False)]
        spare = found == np.arange(n)[:, None]
        spare[:, -1] |= ~spare.any(axis=1)
        return found[~spare].reshape(n, -1)
