"""Anomaly detection by distance from the principal subspace."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import stats
from sklearn.utils.validation import check_is_fitted, validate_data

from sapper._types import Array
from sapper.detectors.base import DistanceDetector
from sapper.threat.space import EPS64


class PCADetector(DistanceDetector):
    """Flags rows whose residual, outside the leading principal components, is `radius_` long or longer.

    This is the subspace method of Lakhina, Crovella and Diot (2004), on centred rows.

    Args:
        n_components: How many components are normal, or as a float the share of variance that they explain.
            At least one direction is always left for the residual.
        radius: None takes the root of `q_statistic`, at which Gaussian data raise `false_alarm_rate` alarms.
        false_alarm_rate: See `radius`.

    Attributes:
        mean_: The mean of the training rows.
        components_, residual_components_: Orthonormal rows that span the normal subspace, and the rest.
        variances_: The variance along each of those directions, in that order.
    """

    def __init__(
        self, n_components: float = 0.9, *, radius: float | None = None, false_alarm_rate: float = 0.05
    ) -> None:
        self.n_components, self.radius, self.false_alarm_rate = n_components, radius, false_alarm_rate

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the subspace and the radius from normal rows."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        self.mean_ = X.mean(axis=0)
        variances, directions = _principal_axes(X)
        # Data that lie in a subspace still leave a residual of rounding errors, which must not raise alarms.
        noise = EPS64 * variances[0] + (8 * EPS64 * np.abs(X).max()) ** 2 + np.finfo(float).tiny
        self.variances_ = np.maximum(variances, noise)
        kept = self._count_components()
        self.components_, self.residual_components_ = np.split(directions, [kept])
        self._set_radius(lambda: q_statistic(self.variances_[kept:], self.false_alarm_rate))
        return self

    def squared_distance(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return np.square((X - self.mean_) @ self.residual_components_.T).sum(axis=1)

    def _count_components(self) -> int:
        most = len(self.variances_) - 1
        expected = f"a share between 0 and 1, or a count below n_features = {most + 1}"
        if isinstance(self.n_components, Integral):
            self._require("n_components", expected, lambda count: 0 <= count <= most)
            return int(self.n_components)
        self._require("n_components", expected, lambda share: 0 < share < 1)
        explained = np.cumsum(self.variances_) / self.variances_.sum()
        return min(int(np.searchsorted(explained, self.n_components)) + 1, most)


def _principal_axes(X: Array) -> tuple[Array, Array]:
    """The variances, greatest first, and a whole orthonormal basis of their directions, as rows."""
    if len(X) < X.shape[1]:  # the covariance's eigenvectors would take time cubic in the columns
        _, lengths, directions = np.linalg.svd(X - X.mean(axis=0))
        return np.pad(lengths**2 / (len(X) - 1), (0, X.shape[1] - len(X))), directions
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(X, rowvar=False)))
    return variances[::-1], directions.T[::-1].copy()


def q_statistic(variances: Array, false_alarm_rate: float) -> float:
    """The squared length that a Gaussian residual with these principal variances exceeds at this rate.

    Jackson and Mudholkar (1979) take a power `h` of the squared length to be normal. That fails as `h` nears or
    passes 0, where one variance stands out from very many small ones, and at high rates. There this takes the
    shifted chi-squared distribution with the same three moments.
    """
    unit = variances.max()
    first, second, third = (((variances / unit) ** power).sum() for power in (1, 2, 3))
    h = 1 - 2 * first * third / (3 * second**2)
    base = (
        1
        + stats.norm.isf(false_alarm_rate) * h * np.sqrt(2 * second) / first
        + second * h * (h - 1) / first**2
    )
    if h > 0.01 and base > 0:
        return float(unit * first * base ** (1 / h))
    freedom = second**3 / third**2
    return float(unit * (first + third / second * (stats.chi2.isf(false_alarm_rate, freedom) - freedom)))
