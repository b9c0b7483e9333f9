"""Linear learners that move first, against an adversary who pays for the squared length of its change.

The adversary's best reply moves a row along the weights, so the score after the attack is a smooth function of the
score before it and of ``|w|^2``. Both learners minimise their loss at that score with L-BFGS. The problems are not
convex, so the result is a local optimum.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.linear_model._base import LinearModel
from sklearn.utils.validation import validate_data

from sapper._arguments import require_count, require_positive
from sapper._types import Array
from sapper.errors import InputError
from sapper.hardening.linear import OneAgainstRest, as_input_errors, row_weights, with_weights
from sapper.tasks.arguments import spread

#: From some rows, their scores and ``|w|^2`` to each one's loss after the attack, and its slopes in those two.
Loss: TypeAlias = Callable[[slice, Array, float], tuple[Array, Array, Array]]
_BLOCK = 2**13  # so many rows stay in the cache from one pass to the next


class StackelbergClassifier(OneAgainstRest):
    """Logistic regression that anticipates the reply of an adversary who trades evasion against change.

    From Brückner and Scheffer, "Stackelberg games for adversarial prediction problems" (2011). An attacked row `x`
    becomes the `z` that minimises the logistic loss of the wrong label plus ``penalty * |z - x|^2``. The learner
    minimises the sum of its logistic losses at those points plus ``alpha * |w|^2``, starting from the plain logistic
    model. The program printed in section 5.2.4 of Vorobeychik and Kantarcioglu (2018) is garbled, and where the paper
    uses sequential quadratic programming, each reply here is the root of one scalar equation.

    Args:
        penalty: The price of change: the lower, the stronger the adversary.
        source: The labels whose rows move. Default: all but the first of `classes_`.
        max_iter: The most L-BFGS iterations from each start.
    """

    def __init__(
        self, penalty: float = 1.0, alpha: float = 0.5, *, source: Any = None, max_iter: int = 5000
    ) -> None:
        self.penalty, self.alpha, self.source, self.max_iter = penalty, alpha, source, max_iter

    def _logistic(self) -> bool:
        return True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, labels, weight, _ = self._weighted(X, y, sample_weight)
        game, vectors, self.objective_ = _Game(self, X, weight), [], 0.0
        for sign, attacked in self._problems(labels, self._malicious(self.source)):
            power = attacked / (2 * self.penalty)
            plain, _ = game.descend(partial(_logistic_loss, sign, 0 * power), np.zeros(X.shape[1] + 1))
            v, value = game.descend(partial(_logistic_loss, sign, power), plain)
            vectors.append(game.uncentred(v))
            self.objective_ += value
        self.coef_, self.intercept_ = np.array(vectors)[:, :-1], np.array(vectors)[:, -1]
        self.n_iter_ = game.iterations
        return self


class StackelbergRegressor(RegressorMixin, LinearModel):
    """Ridge regression that anticipates an adversary who pulls each prediction towards a target.

    From Großhans, Sawade, Brückner and Scheffer (2013), as in section 5.6 of Vorobeychik and Kantarcioglu (2018), with
    an intercept. Every row is replaced by `sapper.tasks.steer_regression`'s reply, and the learner minimises the sum
    of squared errors at the replies plus ``alpha * |w|^2``. Weights of lengths `r` and ``penalty / r`` pass on the same
    share of a row, so the search starts from the ridge model and from its mirror image, and keeps the better end.

    Args:
        target: The prediction that the adversary wants. `fit` also takes one for each row.
        penalty: The price of change: the lower, the stronger the adversary.
        max_iter: The most L-BFGS iterations from each start.
    """

    def __init__(
        self, target: float = 0.0, penalty: float = 10.0, alpha: float = 1.0, *, max_iter: int = 5000
    ) -> None:
        self.target, self.penalty, self.alpha, self.max_iter = target, penalty, alpha, max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None, targets: Any = None) -> Self:
        with as_input_errors():
            X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True)
        wanted = (
            spread(self.target, "target", y.shape) if targets is None else spread(targets, "targets", y.shape)
        )
        game = _Game(self, X, row_weights(sample_weight, X))
        start = np.append(np.zeros(X.shape[1]), np.average(y, weights=game.weight))
        ridge, _ = game.descend(partial(_plain_loss, y), start)
        starts, length = [ridge], ridge[:-1] @ ridge[:-1]
        if length > 0:
            starts.append(np.append(ridge[:-1] * self.penalty / length, ridge[-1]))
        loss = partial(_squared_loss, y, wanted, self.penalty)
        v, self.objective_ = min((game.descend(loss, start) for start in starts), key=lambda end: end[1])
        self.coef_, self.intercept_, self.n_iter_ = v[:-1], game.uncentred(v)[-1], game.iterations
        return self

    def to_sklearn(self) -> LinearRegression:
        """An ordinary scikit-learn model that predicts the same, and loads without sapper."""
        return with_weights(LinearRegression(), self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _logistic_loss(
    sign: Array, power: Array, rows: slice, scores: Array, length: float
) -> tuple[Array, Array, Array]:
    """The margin `m` after the attack solves ``m + power * length * expit(m) = sign * score``."""
    sign, power = sign[rows], power[rows]
    before, push = sign * scores, power * length
    # The left side is convex below 0 and concave above, so Newton's method from 0 never overshoots.
    margin = np.zeros(len(scores))
    for _ in range(100):
        chance = expit(margin)
        slope = 1 + push * chance * (1 - chance)
        step = (before - margin - push * chance) / slope
        margin += step
        if (abs(step) <= 1e-9 * (1 + abs(margin))).all():
            break
    pull = expit(-margin) / slope
    return np.logaddexp(0, -margin), -sign * pull, power * expit(margin) * pull


def _plain_loss(y: Array, rows: slice, scores: Array, length: float) -> tuple[Array, Array, Array]:
    error = scores - y[rows]
    return error**2, 2 * error, 0 * error


def _squared_loss(
    y: Array, wanted: Array, penalty: float, rows: slice, scores: Array, length: float
) -> tuple[Array, Array, Array]:
    y, wanted, kept = y[rows], wanted[rows], penalty / (penalty + length)
    error = wanted + kept * (scores - wanted) - y
    return error**2, 2 * error * kept, -2 * error * (scores - wanted) * kept / (penalty + length)


class _Game:
    """The learner's problem over centred and scaled columns, whose units then do not slow the search."""

    def __init__(self, learner: StackelbergClassifier | StackelbergRegressor, X: Any, weight: Array) -> None:
        require_positive(learner.penalty, "penalty")
        require_positive(learner.alpha, "alpha")
        require_count(learner.max_iter, "max_iter")
        if not weight.any():
            raise InputError("sample_weight: every weight is zero")
        self.alpha, self.max_iter, self.weight, self.iterations = learner.alpha, learner.max_iter, weight, 0
        self.mean = weight @ X / weight.sum()
        # Sparse rows are centred in each product instead.
        X, self.rest = (sparse.csr_array(X), self.mean) if sparse.issparse(X) else (X, 0 * self.mean)
        blocks = [slice(start, start + _BLOCK) for start in range(0, len(weight), _BLOCK)]
        self.blocks = [(rows, X[rows] if sparse.issparse(X) else X[rows] - self.mean) for rows in blocks]
        squares = sum(weight[rows] @ (block * block) for rows, block in self.blocks)
        scatter = np.maximum(squares - weight.sum() * self.rest**2, 0)
        self.scale = np.sqrt(np.append(scatter + self.alpha, weight.sum()))

    def uncentred(self, v: Array) -> Array:
        return np.append(v[:-1], v[-1] - v[:-1] @ self.mean)

    def descend(self, loss: Loss, start: Array) -> tuple[Array, float]:
        """A local minimum, as the weights and the score of the mean row, and its objective."""

        def objective(scaled: Array) -> tuple[float, Array]:
            v = scaled / self.scale
            w, length = v[:-1], v[:-1] @ v[:-1]
            value, gradient = self.alpha * length, np.append(2 * self.alpha * w, 0.0)
            for rows, X in self.blocks:
                losses, by_score, by_length = loss(rows, X @ w + (v[-1] - self.rest @ w), length)
                weight = self.weight[rows]
                pull, value = weight * by_score, value + weight @ losses
                gradient[:-1] += pull @ X - pull.sum() * self.rest + 2 * (weight @ by_length) * w
                gradient[-1] += pull.sum()
            return value, gradient / self.scale

        options = {
            "maxiter": self.max_iter,
            "maxfun": 10 * self.max_iter,
            "ftol": 1e-16 * max(len(self.weight), 100) ** 0.5,  # below this, a line search chases rounding
            "gtol": 0,
            "maxcor": 30,
        }
        end = optimize.minimize(objective, start * self.scale, jac=True, method="L-BFGS-B", options=options)
        self.iterations = max(self.iterations, end.nit)
        if end.status == 1:
            warnings.warn("the search had not settled; raise max_iter", ConvergenceWarning, stacklevel=3)
        return end.x / self.scale, float(end.fun)
