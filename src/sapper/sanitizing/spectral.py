"""Drop the rows that stand out along the top singular direction of their gradients or their features."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from scipy.special import softmax

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError
from sapper.sanitizing.base import Sanitizer, removable
from sapper.sanitizing.points import (
    groups,
    points,
    require_classes,
    top_directions,
    with_column,
    without_worst,
)
from sapper.sanitizing.rare import Quotas
from sapper.sanitizing.training import Training, numbers
from sapper.threat.tensors import on_host, table_of


class Sever(Sanitizer):
    """Fits, drops the rows whose gradients stand out along their top singular direction, and repeats.

    From Diakonikolas, Kamath, Kane, Li, Steinhardt and Stewart (2019), as in their experiments: fixed rounds, and
    gradients centred within each class. Their theorem is for a randomised filter, and does not cover this form.
    Departure: where a class is rare, the classes have `Quotas`, and less than the share may go.

    The gradient is that of the squared error, or the log loss of the class scores, in the weights and intercept of a
    linear layer on the features. It is the true one for least squares and logistic regression, and that of the last
    layer for a learner with `embed`. For other learners it is that of a linear correction to their scores.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned; its transformers are fitted once.
        contamination: The share of the rows to drop, in equal parts over the rounds.
        n_rounds: How many fits are filtered.
        random_state: A whole number that seeds the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The squared projection over the largest in the row's last round, plus for a row that was dropped
            the rounds that were left, that one included.
    """

    def __init__(
        self, estimator: Any, contamination: float = 0.1, *, n_rounds: int = 4, random_state: int = 0
    ) -> None:
        self.estimator, self.contamination = estimator, contamination
        self.n_rounds, self.random_state = n_rounds, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_count(self.n_rounds, "n_rounds")
        n, last = len(training), training.last
        removable(self.contamination, n)  # checks the whole share, of which a round takes only a part
        quotas, scores, kept = Quotas(training), np.zeros(n), np.ones(n, dtype=bool)
        for done in range(self.n_rounds):
            fitted = last.fit(kept)
            X = with_column(_embedded(fitted.model, training), np.ones(n))
            if training.classes is None:
                slopes = (fitted.predict(last.X) - last.label)[:, None]
            else:
                slopes = softmax(fitted.scores(last.X), axis=1)
                slopes[np.arange(n), last.label] -= 1
            for rows in groups(training):
                if (rows := rows[kept[rows]]).size:
                    scores[rows] = spectral_scores(X[rows], slopes[rows])
            left = np.flatnonzero(kept)
            scores[left] /= scores[left].max() or 1.0
            share = self.contamination * ((done + 1) / self.n_rounds)
            dropped = kept & ~quotas.choose(np.where(kept, scores, np.inf), share)
            kept[dropped] = False
            scores[dropped] += self.n_rounds - done
        return scores, kept


class SpectralSignatures(Sanitizer):
    """Drops, from each class, the rows that stand out along the top direction of its learned features.

    From Tran, Li and Madry (2018). A backdoor must move its rows far in the features of a network that has learned
    it, and so it takes over that direction. A trigger that moves them less than the class's own spread is missed.

    Args:
        estimator: A classifier or a pipeline. It is cloned.
        contamination: The share of each class to drop. The paper takes 1.5 times the most that could be poison.
        features: A function from the rows, as `fit` gets them, to their features, or a torch module. Default: the
            `embed` of the estimator fitted on all rows, as `NetworkClassifier` has, or else its last step's inputs.
        random_state: A whole number that seeds the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The squared projection of the centred features.
    """

    def __init__(
        self,
        estimator: Any,
        contamination: float = 0.15,
        *,
        features: Callable[[Any], Any] | None = None,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.contamination = estimator, contamination
        self.features, self.random_state = features, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_classes(training, self)
        X, parts, scores = self._features(training), groups(training), np.zeros(len(training))
        for rows in parts:
            scores[rows] = spectral_scores(X[rows], np.ones((len(rows), 1)))
        return scores, without_worst(scores, parts, self.contamination)

    def _features(self, training: Training) -> Any:
        if self.features is None:
            return _embedded(training.last.estimator, training)
        if not callable(self.features):
            raise InputError(
                f"features: expected a function of the rows or a module, got {self.features!r:.60}"
            )
        if "torch" in sys.modules and isinstance(self.features, sys.modules["torch"].nn.Module):
            from sapper.models.deep.net import Net

            table = table_of(training.X)
            return numbers(Net(self.features, table, None).predict(table.data))
        found = on_host(self.features(training.rows(np.arange(len(training)))))
        if (shape := found.shape if sparse.issparse(found) else np.shape(found))[:1] != (len(training),):
            raise InputError(
                f"features: expected features for each of {len(training)} rows, got shape {shape}"
            )
        return numbers(found)


def spectral_scores(X: Any, slopes: Array) -> Array:
    """Squared projections of the centred rows ``outer(X[i], slopes[i])``, never formed, on their top direction."""
    shape = (X.shape[1], slopes.shape[1])

    def forward(direction: Array) -> Array:
        along = np.einsum("ij,ij->i", X @ direction.reshape(shape), slopes)
        return along - along.mean()

    def backward(weights: Array) -> Array:
        return (X.T @ (slopes * (weights - weights.mean()).reshape(-1, 1))).ravel()

    rows = LinearOperator((len(slopes), shape[0] * shape[1]), forward, backward, dtype=float)
    return forward(top_directions(rows)[0]) ** 2


def _embedded(last_step: Any, training: Training) -> Any:
    return numbers(last_step.embed(training.last.X)) if hasattr(last_step, "embed") else points(training)
