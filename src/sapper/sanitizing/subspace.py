"""Recover a low-rank subspace from poisoned rows, and regress within it."""

import math
from collections.abc import Iterator
from itertools import chain, combinations
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import TruncatedSVD
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted, validate_data

from sapper._arguments import require_count, require_positive
from sapper._types import Array
from sapper.errors import InputError
from sapper.hardening.linear import as_input_errors, with_weights
from sapper.hardening.wrapper import MetaTrainer
from sapper.sanitizing.base import lowest, removable
from sapper.sanitizing.points import centroid, shifted, squared_distances, top_directions, with_column
from sapper.sanitizing.trimmed import Trimmed, random_starts, trim

#: Without such a stop, more rows take more steps, each of which swaps a few rows and gains next to nothing.
_SETTLED = 1e-3


class RobustSubspace(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The subspace of dimension `rank` that best fits the share ``1 - contamination`` of the rows nearest to it.

    From Liu, Li, Vorobeychik and Oprea (2017); section 7.4 of Vorobeychik and Kantarcioglu (2018). With noise this is
    a local search, with restarts, for the least trimmed sum of squared distances (Algorithm 7.16), and the basis is
    that of the best low-rank fit. Each step solves for it exactly, where the book alternates between two factors.

    Without noise it seeks that many rows of exactly this rank (Algorithm 7.15), and raises `InputError` rather than
    return anything less. By Theorem 7.5 the result is the true subspace, whatever the poison, if the rows sought
    outnumber the poison plus the most clean rows that lie in any smaller subspace.

    Args:
        rank: The dimension.
        contamination: The most that is poison, as a share of the rows.
        noise: False if the clean rows lie in the subspace exactly.
        center: Let the subspace miss the origin, as PCA does.
        n_init: The starts of the trimming loop, besides the shortest half of the rows.
        max_trials: Without noise, how many sets of `rank` rows are tried after those: all, if there are no more.
        tol: Without noise, a row is in the subspace if its distance is at most this times its length.
        random_state: A whole number that seeds the starts.

    Attributes:
        components_: An orthonormal basis, as rows.
        mean_: A point of the subspace: the origin, or with `center` the mean of the inliers.
        inlier_mask_: The rows that were fitted. Without noise, all that lie in the subspace.
        scores_: Each row's squared distance from it.
    """

    def __init__(
        self,
        rank: int,
        contamination: float = 0.2,
        *,
        noise: bool = True,
        center: bool = False,
        n_init: int = 10,
        max_trials: int = 5000,
        tol: float = 1e-6,
        random_state: int = 0,
    ) -> None:
        self.rank, self.contamination, self.noise, self.center = rank, contamination, noise, center
        self.n_init, self.max_trials, self.tol, self.random_state = n_init, max_trials, tol, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        for name, least in (("rank", 1), ("n_init", 1), ("max_trials", 0), ("random_state", 0)):
            require_count(getattr(self, name), name, least)
        require_positive(self.tol, "tol")
        with as_input_errors():
            X = validate_data(self, X, accept_sparse="csr", dtype=np.float64)
        (n, width), rng = X.shape, np.random.default_rng(self.random_state)
        keep = n - removable(self.contamination, n)
        if self.rank > min(keep - self.center, width):
            raise InputError(
                f"rank: {self.rank} is too high for n_samples={keep} kept and n_features={width}"
            )
        self.inlier_mask_ = self._trimmed(X, keep, rng) if self.noise else self._exact(X, keep, rng)
        inliers = X[self.inlier_mask_]
        inliers = inliers if self.noise or self.center else normalize(inliers)
        self.mean_, self.components_ = _subspace(inliers, self.rank, self.center)
        self.scores_, self._n_features_out = _residuals(X, self.mean_, self.components_), self.rank
        return self

    def transform(self, X: Any) -> Array:
        """The rows' coordinates in the subspace."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        return shifted(X, self.mean_) @ self.components_.T

    def _trimmed(self, X: Any, keep: int, rng: np.random.Generator) -> Array:
        n, least = X.shape[0], self.rank + self.center
        lengths = squared_distances(X, centroid(X) * self.center)
        starts = chain([lowest(lengths, max(n // 2, least))], random_starts(n, least, self.n_init, rng))

        def misses(rows: Array) -> Array:
            return _residuals(X, *_subspace(X[rows], self.rank, self.center))

        return trim(misses, starts, keep, tol=_SETTLED).kept

    def _exact(self, X: Any, keep: int, rng: np.random.Generator) -> Array:
        """Rows are given length 1, which keeps their span, so that neither huge nor tiny poison gains anything."""
        n, rank = X.shape[0], self.rank + self.center
        if self.center:
            X = with_column(X, np.full(n, np.median(row_norms(X)) or 1.0))
        X = normalize(X)

        def misses(rows: Array) -> Array:
            return np.maximum(_residuals(X, *_subspace(X[rows], rank, False)) - self.tol**2, 0)

        trimmed = (trim(misses, [start], keep, 10).kept for start in random_starts(n, rank, self.n_init, rng))
        for rows in chain(trimmed, self._trials(n, rank, rng)):
            if (inside := misses(rows) == 0).sum() >= keep:
                return inside
        raise InputError(
            f"X: found no {keep} rows of rank {self.rank}; "
            "pass noise=True, or raise rank, contamination, tol or max_trials"
        )

    def _trials(self, n: int, size: int, rng: np.random.Generator) -> Iterator[Array]:
        if math.comb(n, size) <= self.max_trials:
            return map(np.array, combinations(range(n), size))
        return (rng.choice(n, size, replace=False) for _ in range(self.max_trials))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class TrimmedPCR(MetaTrainer):
    """Trimmed principal component regression: `Trimmed`, on the rows' coordinates in a `RobustSubspace`.

    From Liu, Li, Vorobeychik and Oprea (2017); Algorithms 7.13 and 7.14 of Vorobeychik and Kantarcioglu (2018), whose
    learner is ``LinearRegression(fit_intercept=False)``. Both steps trim on their own, from all the rows. The rows must
    be numbers, so put encoders in a pipeline before it.

    Args:
        estimator: A regressor, a classifier or a pipeline. It is cloned.
        rank, contamination, noise, center, n_init, random_state: As in `RobustSubspace`.

    Attributes:
        estimator_: A pipeline of scikit-learn's own steps: the projection, and the fit.
        subspace_: The fitted `RobustSubspace`.
        inlier_mask_, scores_: As in `Trimmed`.
        coef_, intercept_: Those of a linear estimator, over the original columns.
    """

    def __init__(
        self,
        estimator: Any,
        rank: int,
        contamination: float = 0.2,
        *,
        noise: bool = True,
        center: bool = False,
        n_init: int = 10,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.rank, self.contamination = estimator, rank, contamination
        self.noise, self.center, self.n_init, self.random_state = noise, center, n_init, random_state

    def fit(self, X: Any, y: Any) -> Self:
        shared: dict[str, Any] = {
            name: getattr(self, name) for name in ("contamination", "n_init", "random_state")
        }
        self.subspace_ = RobustSubspace(self.rank, noise=self.noise, center=self.center, **shared).fit(X)
        projection = with_weights(TruncatedSVD(self.rank), self.subspace_)
        projection.components_ = self.subspace_.components_
        trimmed = Trimmed(self.estimator, **shared).fit(projection.transform(X), y)
        self.estimator_ = Pipeline([("project", projection), ("learn", trimmed.estimator_)])
        self.inlier_mask_, self.scores_ = trimmed.inlier_mask_, trimmed.scores_
        return self

    @property
    def coef_(self) -> Array:
        return self.estimator_[-1].coef_ @ self.subspace_.components_

    @property
    def intercept_(self) -> Any:
        return self.estimator_[-1].intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = RobustSubspace(self.rank).__sklearn_tags__().input_tags
        if task := tags.regressor_tags or tags.classifier_tags:
            task.poor_score = True  # on rows that are not of low rank
        return tags


def _subspace(X: Any, rank: int, center: bool) -> tuple[Array, Array]:
    mean = centroid(X) if center else np.zeros(X.shape[1])
    return mean, top_directions(shifted(X, mean) if center else X, rank)


def _residuals(X: Any, mean: Array, basis: Array) -> Array:
    """Squared distances from a subspace."""
    if mean.any():
        return np.maximum(squared_distances(X, mean) - row_norms(shifted(X, mean) @ basis.T, squared=True), 0)
    return np.maximum(row_norms(X, squared=True) - row_norms(X @ basis.T, squared=True), 0)
