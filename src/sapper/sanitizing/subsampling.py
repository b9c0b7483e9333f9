"""Robust learning by sub-sampling."""

import math
from typing import Any

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError
from sapper.sanitizing.base import Sanitizer, lowest, removable
from sapper.sanitizing.rare import Quotas, rare_rows
from sapper.sanitizing.training import Training


class Subsampled(Sanitizer):
    """Fits `estimator` on many small samples, one of which is likely free of poison, and takes the best fit.

    From Kearns and Li (1993); Algorithm 7.7 of Vorobeychik and Kantarcioglu (2018). Departures: a fit is judged on the
    rows outside its sample, since its error on its own rewards overfitting. In regression, where one row's error has
    no bound, the share `contamination` of those errors is left out. A rare class counts as much as the largest, in the
    draws and the errors, and the classes then have `Quotas`. Theorem 7.1 needs far more samples.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The most that is poison, as a share of the rows.
        n_draws: How many samples are tried.
        sample_size: Default: the size at which three samples are expected to be clean, up to half the rows.
        refit: Keep the share ``1 - contamination`` of all rows on which the best fit has least loss. If False, keep
            only its sample, as in the book.
        random_state: A whole number that seeds the samples, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: Each row's loss under the best fit.
        errors_: Each sample's error on the other rows.
    """

    def __init__(
        self,
        estimator: Any,
        contamination: float = 0.1,
        *,
        n_draws: int = 100,
        sample_size: int | None = None,
        refit: bool = True,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.contamination, self.n_draws = estimator, contamination, n_draws
        self.sample_size, self.refit, self.random_state = sample_size, refit, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_count(self.n_draws, "n_draws")
        n = len(training)
        keep = n - removable(self.contamination, n)
        size, errors = self._size(n), np.empty(self.n_draws)
        counted = max(keep - size, 1) if training.regression else n - size
        weights = np.ones(n)
        if (rare := rare_rows(training)).any():
            counts = np.bincount(training.label)
            weights[rare] = counts.max() / counts[training.label[rare]]
        for draw in range(self.n_draws):
            sample = lowest(-np.log1p(-rng.permutation(n) / n) / weights, size)
            fitted = training.fit(sample)
            errors[draw] = (
                np.sort((weights * training.errors(fitted))[~sample])[:counted].mean()
                / weights[~sample].mean()
            )
            if errors[: draw + 1].argmin() == draw:
                best, chosen = fitted, sample
        self.errors_, scores = errors, training.losses(best)
        if self.refit:
            chosen = Quotas(training).choose(scores, self.contamination)
        return scores, chosen

    def _size(self, n: int) -> int:
        if self.sample_size is not None:
            require_count(self.sample_size, "sample_size")
            size = self.sample_size
        else:
            clean = math.log(max(self.n_draws / 3, 2)) / -math.log1p(-max(self.contamination, 1 / (n + 1)))
            size = max(min(int(clean), n // 2), 1)
        if size >= n:
            raise InputError(f"sample_size: a sample of {size} leaves none of n_samples={n} to judge it on")
        return size
