"""The default learner of a copy: a blend of four, weighed by how well each foresees the model's answers."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

from sapper._types import Array
from sapper.attacks.surrogate import encoder
from sapper.threat.space import Space
from sapper.threat.table import is_numeric, row_blocks

_POOL_ROWS, _MOST_STEPPED = 10_000, 1000
#: Steps are left out beyond this many weights, and a row teaches only its likeliest labels. Time grows with both.
_MOST_WEIGHTS, _MOST_LABELS = 4000, 5
_QUANTILES = np.arange(0.5, 6) / 6
_FOLDS, _ENOUGH = 3, 300
#: The variance of a logistic member's log-odds, before any answer. Scores are cleaner than labels, and earn more trust.
_SPREAD, _TRUST = 50.0, 10.0
#: The pull of the members' weights towards even ones, in rows.
_SHRINK = 30.0


def copier(space: Space, pool: Array, queries: int, seed: int) -> Pipeline:
    """An unfitted `Blend`, behind the scaling and the steps that the pool suggests. Those need no answers."""
    table, rows = space.codec.table, space.decode(pool[:_POOL_ROWS])
    front = StandardScaler(with_mean=not table.is_sparse)
    if space.gaps.any() or not table.dtype_is(is_numeric).all():
        front = encoder(space, np.arange(table.n_columns), [front])
        # Categories too rare to be asked about, such as names and times, share one column.
        front.set_params(text__min_frequency=max(min(len(pool), _POOL_ROWS) // (2 * queries), 2))
    seen = _tamed(front.fit_transform(rows))
    steps = None
    if not issparse(seen) and seen.shape[1] <= _MOST_STEPPED:
        cuts = np.vstack([seen.min(axis=0), np.quantile(seen, _QUANTILES, axis=0, method="lower")])
        used = (np.diff(cuts, axis=0, append=np.inf) > 0) & (cuts < seen.max(axis=0))
        steps = (np.nonzero(used)[1], cuts[used]) if used.any() else None
    return make_pipeline(FrozenEstimator(front), Blend(steps, seed))


class Blend(ClassifierMixin, BaseEstimator):
    """A plane, a sum of steps, a small network and a forest, stacked on rows that each has not seen (Breiman, 1996).

    A few hundred labels pin down a plane or steps far better than they do a network or a forest, where those fit.

    Args:
        steps: The column and the level of each step, or None for no such member.
    """

    #: `fit` takes for `y` a frame of each label's probability too.
    takes_shares = True

    def __init__(self, steps: tuple[Array, Array] | None = None, seed: int = 0) -> None:
        self.steps, self.seed = steps, seed

    def fit(self, X: Any, y: Any) -> "Blend":
        X, answers = _tamed(X), y if isinstance(y, pd.DataFrame) else pd.get_dummies(y, dtype=float)
        self.classes_, shares = np.array(answers.columns.tolist()), answers.to_numpy()
        fold = np.argsort(np.argsort(shares.argmax(axis=1), kind="stable")) % _FOLDS
        self.forest_ = RandomForestRegressor(
            40, max_features="sqrt", oob_score=True, random_state=self.seed
        ).fit(X, shares)
        held, said = [], []
        for k in range(min(_FOLDS, len(fold), -(-_ENOUGH * _FOLDS // len(fold)))):
            held.append(rows := np.flatnonzero(fold == k))
            said.append([m.fit(X[fold != k], shares[fold != k]).shares(X[rows]) for m in self._members()])
        rows = np.concatenate(held)
        self.weights_ = _weights(
            np.array([*np.hstack(said), self.forest_.oob_prediction_[rows]]), shares[rows]
        )
        self.members_ = [member.fit(X, shares) for member in self._members()]
        return self

    def predict_proba(self, X: Any) -> Array:
        X, width = _tamed(X), len(self.classes_) + (0 if issparse(X) else X.shape[1])
        return np.vstack([self._shares(X[rows]) for rows in row_blocks(X.shape[0], width)])

    def predict(self, X: Any) -> Array:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _shares(self, X: Any) -> Array:
        said = [*(member.shares(X) for member in self.members_), self.forest_.predict(X)]
        return np.average(said, axis=0, weights=self.weights_)

    def _members(self) -> list["_Plane"]:
        members = [_Plane(), _Network(self.seed)]
        if self.steps and len(self.steps[0]) * (len(self.classes_) - 1) <= _MOST_WEIGHTS:
            members.append(_Steps(*self.steps))
        return members


def _weights(said: Array, shares: Array) -> Array:
    """The mix of members with the least squared error. It stays near an even one while the evidence is thin."""
    errors = (said - shares).reshape(len(said), -1).T
    pull = np.sqrt(_SHRINK * np.square(errors).sum(axis=0).min() / len(shares) + 1e-12) * np.eye(len(said))
    # The weights that add up to 1 are those of this fit, scaled.
    lines = np.vstack([errors, pull, np.ones(len(said))])
    weights = nnls(lines, np.arange(len(lines)) == len(lines) - 1)[0]
    return weights / weights.sum()


class _Plane:
    """Logistic regression, from and to each class's probability."""

    def fit(self, X: Any, shares: Array) -> "_Plane":
        self.mean, self.model = shares.mean(axis=0), None
        if np.count_nonzero(self.mean) < 2:
            return self
        soft = shares.max(axis=1).min() < 1
        model = self.learner(X, _TRUST if soft else 1.0)
        if soft and has_fit_parameter(model, "sample_weight"):
            likeliest = np.argsort(np.argsort(-shares, axis=1), axis=1) < _MOST_LABELS
            rows, label = np.nonzero(likeliest & (shares > 1e-4 * self.mean))
            self.model = model.fit(X[rows], label, sample_weight=shares[rows, label])
        else:
            self.model = model.fit(X, shares.argmax(axis=1))
        return self

    def learner(self, X: Any, trust: float) -> Any:
        variance = StandardScaler(with_mean=False).fit(X).var_.sum()
        return LogisticRegression(C=trust * _SPREAD / (variance or 1.0), max_iter=300)

    def shares(self, X: Any) -> Array:
        if self.model is None:
            return np.tile(self.mean, (X.shape[0], 1))
        return self.model.predict_proba(X) @ np.eye(len(self.mean))[self.model.classes_]


class _Network(_Plane):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def learner(self, X: Any, trust: float) -> Any:
        return MLPClassifier((32,), solver="lbfgs", alpha=1 / trust, max_iter=100, random_state=self.seed)


class _Steps(_Plane):
    """A sum of steps and slopes in single columns. A second fit gives more room to those that the first relied on."""

    def __init__(self, columns: Array, levels: Array) -> None:
        self.stepped, self.levels, self.sloped = columns, levels, np.flatnonzero(np.bincount(columns) > 1)
        self.room = np.ones(len(columns) + len(self.sloped))

    def fit(self, X: Any, shares: Array) -> "_Plane":
        super().fit(self._terms(X), shares)
        if self.model is not None and (size := np.square(self.model.coef_).sum(axis=0)).any():
            column = np.append(self.stepped, self.sloped)
            own = np.bincount(column, size)[column] / np.sqrt(np.bincount(column))[column]
            self.room = np.sqrt(own / own.mean() + 0.5)
        return super().fit(self._terms(X), shares)

    def shares(self, X: Any) -> Array:
        shares, blocks = super().shares, row_blocks(len(X), 8 * len(self.room))  # that stay in cache
        return np.vstack([shares(self._terms(X[rows])) for rows in blocks])

    def _terms(self, X: Array) -> Array:
        return np.hstack([X[:, self.stepped] > self.levels, X[:, self.sloped] / 2]) * self.room


def _tamed(X: Any) -> Any:
    """Standardised cells, within five deviations. A few far beyond that would steer a fit to so few rows."""
    return X if issparse(X) else np.asarray(X).clip(-5, 5)
