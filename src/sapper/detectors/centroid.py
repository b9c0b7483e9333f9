"""Anomaly detection by distance from the mean."""

from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils.validation import check_is_fitted, validate_data

from sapper._types import Array
from sapper.detectors.base import DistanceDetector
from sapper.errors import InputError
from sapper.threat.table import row_blocks

_FORGOTTEN = 1e-20  # a row with less weight than this in a kernel centroid is dropped


class CentroidDetector(DistanceDetector):
    """Flags rows at a Euclidean distance of `radius_` or more from the mean of the normal data.

    This is the detector that Kloft and Laskov (2012) analyse, plain or in a kernel's feature space. `partial_fit`
    moves the mean towards each new row by ``mean += rate * (row - mean)`` and leaves the radius as it is.

    Args:
        radius: None takes the distance that a share `false_alarm_rate` of the first training rows exceed.
        false_alarm_rate: See `radius`.
        kernel: ``"linear"``, or ``"rbf"`` for ``exp(-gamma * |a - b|**2)``.
        gamma: None takes one over the summed variance of the columns.
        learning_rate: The rate of `partial_fit`. None keeps the mean of all rows taken so far.
        skip_anomalies: Whether `partial_fit` ignores each row that is flagged when it arrives.

    Attributes:
        centroid_: The mean, for the linear kernel.
        vectors_, weights_: The rows whose weighted sum in feature space is the mean, for the RBF kernel...
        squared_norm_: ...and the squared length of that mean.
        n_samples_seen_: How many rows have entered the mean.
    """

    def __init__(
        self,
        radius: float | None = None,
        *,
        false_alarm_rate: float = 0.05,
        kernel: str = "linear",
        gamma: float | None = None,
        learning_rate: float | None = None,
        skip_anomalies: bool = True,
    ) -> None:
        self.radius, self.false_alarm_rate, self.kernel, self.gamma = radius, false_alarm_rate, kernel, gamma
        self.learning_rate, self.skip_anomalies = learning_rate, skip_anomalies

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the mean and the radius from normal rows."""
        if self.kernel not in ("linear", "rbf"):
            raise InputError(f'kernel: expected "linear" or "rbf", got {self.kernel!r}')
        if self.gamma is not None:
            self._require("gamma", "a number above 0, or None", lambda gamma: 0 < gamma < np.inf)
        if self.learning_rate is not None:
            self._require("learning_rate", "a share from 0 to 1, or None", lambda rate: 0 <= rate <= 1)
        X = validate_data(self, X, dtype=np.float64)
        self.n_samples_seen_ = len(X)
        if self.kernel == "linear":
            self.centroid_ = X.mean(axis=0)
        else:
            self.gamma_ = float(self.gamma or 1 / (X.var(axis=0).sum() or 1))
            self.vectors_, self.weights_ = X.copy(), np.full(len(X), 1 / len(X))
            self.squared_norm_ = float(self._similarity(X).mean())
        self._set_radius(lambda: float(np.quantile(self._squares(X), 1 - self.false_alarm_rate)))
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Update the mean with these rows, one after another. The first call is a `fit`."""
        if not hasattr(self, "radius_"):
            return self.fit(X)
        for row in validate_data(self, X, dtype=np.float64, reset=False):
            if not self.skip_anomalies or np.sqrt(max(self._squares(row[None])[0], 0)) < self.radius_:
                self.n_samples_seen_ += 1
                self._move(
                    row, 1 / self.n_samples_seen_ if self.learning_rate is None else self.learning_rate
                )
        return self

    def squared_distance(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._squares(validate_data(self, X, dtype=np.float64, reset=False))

    def _squares(self, X: Array) -> Array:
        if self.kernel == "linear":
            return cdist(X, self.centroid_[None], "sqeuclidean")[:, 0]
        return 1 - 2 * self._similarity(X) + self.squared_norm_

    def _similarity(self, X: Array) -> Array:
        """Each row's inner product with the mean, in feature space."""
        squares = (
            cdist(X[rows], self.vectors_, "sqeuclidean") for rows in row_blocks(len(X), len(self.vectors_))
        )
        return np.concatenate(
            [(np.exp(-self.gamma_ * block) * self.weights_).sum(axis=1) for block in squares]
        )

    def _move(self, row: Array, rate: float) -> None:
        if self.kernel == "linear":
            self.centroid_ = self.centroid_ + rate * (row - self.centroid_)
            return
        rest, similarity = 1 - rate, float(self._similarity(row[None])[0])
        self.squared_norm_ = rest**2 * self.squared_norm_ + 2 * rest * rate * similarity + rate**2
        weights = np.append(rest * self.weights_, rate)
        kept = weights > _FORGOTTEN
        self.vectors_, self.weights_ = np.vstack([self.vectors_, row])[kept], weights[kept]
