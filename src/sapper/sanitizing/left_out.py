"""Weighted linear fits that give each row the prediction that they would make without it."""

import numpy as np
from scipy.special import expit

from sapper._types import Array

_PENALTIES = np.geomspace(1e-4, 1e3, 8)


def ridge(X: Array, target: Array, weights: Array, penalty: float | None = None) -> Array:
    """Ridge regression of each column of `target`, left out exactly. Default: the penalty with the least such error."""
    share = weights / weights.sum()
    X, mean = X - share @ X, share @ target
    strengths, directions = np.linalg.eigh((X.T * weights) @ X)
    X = X @ directions
    pull, squares = (X.T * weights) @ (target - mean), X * X

    def left_out(penalty: float) -> Array:
        inverse = 1 / (np.maximum(strengths, 0) + penalty)
        leverage = share + weights * (squares @ inverse)
        misses = target - mean - X @ (inverse[:, None] * pull)
        return target - misses / np.maximum(1 - leverage, 1e-9)[:, None]

    fits = map(left_out, _PENALTIES if penalty is None else [penalty])
    return min(fits, key=lambda said: (weights @ np.abs(said - target)).sum())


def penalty_for(X: Array) -> float:
    """That of a `Logistic` which judges the labels of these rows."""
    return min(X.shape[1] / 4, len(X) / 100, 10)


class Logistic:
    """Logistic regression on targets from 0 to 1. Each call starts from the fit of the last.

    A row is left out by one Newton step (Rad and Maleki, 2020).
    """

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty
        self.w: Array | None = None

    def __call__(self, X: Array, target: Array, weights: Array) -> Array:
        """The log-odds of each row."""
        X, used = np.column_stack([X, np.ones(len(X))]), weights > 0
        A, wanted, weight = X[used], target[used], weights[used]
        penalty = np.append(np.full(X.shape[1] - 1, self.penalty), 1e-2)
        w = np.zeros(X.shape[1]) if self.w is None else self.w

        def loss(w: Array) -> float:
            return weight @ (np.logaddexp(0, said := A @ w) - wanted * said) + penalty @ w**2 / 2

        for _ in range(30):
            p = expit(A @ w)
            inverse = np.linalg.inv((A.T * (weight * p * (1 - p))) @ A + np.diag(penalty))
            downhill = A.T @ (weight * (wanted - p)) - penalty * w
            step, before = inverse @ downhill, loss(w)
            while loss(w + step) > before + 1e-6:
                step /= 2
            w = w + step
            if step @ downhill < 0.5:
                break
        self.w, said = w, X @ w
        p, reach = expit(said[used]), np.einsum("ij,ij->i", A @ inverse, A)
        said[used] -= weight * (wanted - p) * reach / np.maximum(1 - weight * p * (1 - p) * reach, 0.05)
        return said
