"""Reject on negative impact."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import ElasticNet, HuberRegressor, Lasso, LogisticRegression

from sapper._arguments import require_count
from sapper._spread import require_jobs, spread
from sapper._types import Array
from sapper.errors import InputError
from sapper.models.encoder import dense
from sapper.poisoning.learner import Fitted, guarded, where_to_fit
from sapper.sanitizing.base import TrustingSanitizer
from sapper.sanitizing.rare import genuine_rows
from sapper.sanitizing.training import Training
from sapper.sanitizing.updates import updater, with_ones
from sapper.threat.threat import is_number

#: Learners with one optimum, which a warm start therefore does not change.
_WARM = (LogisticRegression, ElasticNet, Lasso, HuberRegressor)
_WIDEST = 2000  # columns, for an update
_BLOCK = 256  # rows updated together, which then stay in the cache
_REFITS = 32  # in one chunk of work


class RONI(TrustingSanitizer):
    """Drops each row that, added to small clean training sets, harms the learner more than clean rows do.

    From Barreno, Nelson, Joseph and Tygar (2010); Algorithms 7.11 and 7.12 of Vorobeychik and Kantarcioglu (2018).
    Rows are tried one at a time, so poison that harms only in bulk gets through. Departures: the pairs of training
    and quiz rows may overlap one another, harm is by default measured in loss, which small quizzes show far better
    than errors, and the transformers of a pipeline are fitted once, on all the rows. A row of a rare class, unless
    it is a stray (see `sapper.sanitizing.rare`), must also pass a threshold that is calibrated on its own class.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        false_alarms: The share of the calibration rows that the threshold would drop. Without `trusted` rows all are
            taken to be clean, and about this share of them is dropped.
        n_splits: How many pairs of training and quiz rows are drawn.
        train_size, quiz_size: The most rows in each. They come from the trusted rows, bar a third that calibrate.
        measure: ``"loss"``, or ``"error"`` for the share of wrong classes, as in the book.
        fast: Update least squares and two-class logistic regression for all rows at once, and start other convex
            learners from their earlier fit. The result is that of refitting, within the solver's tolerance.
        n_jobs: Workers for the refits, as in `sapper.audit`.
        random_state: A whole number that seeds the draws, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The mean rise in the quizzes' loss when the row is added. It is the book's shift, negated.
        threshold_: The score above which a row is dropped. It is never below 0.
    """

    def __init__(
        self,
        estimator: Any,
        false_alarms: float = 0.05,
        *,
        n_splits: int = 5,
        train_size: int = 100,
        quiz_size: int = 200,
        measure: str = "loss",
        fast: bool = True,
        n_jobs: int | None = -1,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.false_alarms, self.n_splits = estimator, false_alarms, n_splits
        self.train_size, self.quiz_size, self.measure = train_size, quiz_size, measure
        self.fast, self.n_jobs, self.random_state = fast, n_jobs, random_state

    def _judge(self, training: Training, trusted: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        for name in ("n_splits", "train_size", "quiz_size"):
            require_count(getattr(self, name), name)
        require_jobs(self.n_jobs)
        if not (is_number(self.false_alarms) and 0 <= self.false_alarms < 1):
            raise InputError(f"false_alarms: expected a share from 0 to below 1, got {self.false_alarms!r}")
        if self.measure not in ("loss", "error"):
            raise InputError(f"measure: expected 'loss' or 'error', got {self.measure!r}")
        clean = rng.permutation(np.flatnonzero(trusted) if trusted.any() else len(training))
        if len(clean) < 3:
            argument = "trusted" if trusted.any() else "X"
            raise InputError(f"{argument}: RONI needs 3 rows or more, got n_samples={len(clean)}")
        calibration, rest = np.split(clean, [len(clean) // 3])
        size = min(self.train_size, len(rest) // 2)
        pairs = [np.split(rng.permutation(rest), [size, size + self.quiz_size]) for _ in range(self.n_splits)]
        splits = [(training.last.fit(train), train, quiz) for train, quiz, _ in pairs]
        scores = self._harms(training.last, splits).mean(axis=0)
        self.threshold_ = max(float(np.quantile(scores[calibration], 1 - self.false_alarms)), 0.0)
        kept = trusted | (scores <= self.threshold_)
        for rows in genuine_rows(training):
            vouched = np.intersect1d(rows, calibration[trusted[calibration]])
            own = vouched if vouched.size * self.false_alarms >= 1 else rows  # too few cannot calibrate
            kept[rows] |= scores[rows] <= np.quantile(scores[own], 1 - self.false_alarms, method="higher")
        return scores, kept

    def _harms(self, training: Training, splits: list[tuple[Fitted, Array, Array]]) -> Array:
        """For each split (a fit, its training rows and its quiz) and each row, the rise in loss when the row joins."""
        harms, chunks = np.empty((len(splits), len(training))), []
        blocks = np.array_split(np.arange(len(training)), len(training) // _REFITS + 1)
        for k, (before, train, quiz) in enumerate(splits):
            if self.fast and (updated := self._updated(training, before.model, train, quiz)) is not None:
                harms[k] = updated
            else:
                chunks += [(k, rows) for rows in blocks]
        work, where = partial(self._refitted, training, splits), where_to_fit(training.estimator, training.X)
        for (k, rows), found in zip(chunks, spread(work, chunks, self.n_jobs, where), strict=True):
            harms[k, rows] = found
        return harms

    def _refitted(
        self, training: Training, splits: list[tuple[Fitted, Array, Array]], chunk: tuple[int, Array]
    ) -> Array:
        before, train, quiz = splits[chunk[0]]
        measure = training.losses if self.measure == "loss" else training.errors
        every_class = training.classes is None or len(set(training.label[train])) == len(training.classes)

        def refit(rows: Array) -> Fitted:
            if not (self.fast and every_class and type(before.model) in _WARM):
                return training.fit(rows)
            model = deepcopy(before.model).set_params(warm_start=True)
            return replace(before, model=guarded(model.fit, training.rows(rows), training.y[rows]))

        after = [measure(refit(np.append(train, row)), quiz).mean() for row in chunk[1]]
        return np.array(after) - measure(before, quiz).mean()

    def _updated(self, training: Training, model: Any, train: Array, quiz: Array) -> Array | None:
        if not hasattr(model, "coef_") or np.shape(model.coef_)[-1] > _WIDEST:
            return None

        targets = training.label[None]
        if training.classes is not None:  # each against the rest; of two, the second alone
            if len(set(training.label[train])) < (n_classes := len(training.classes)):
                return None
            targets = np.where(targets == np.arange(int(n_classes == 2), n_classes)[:, None], 1.0, -1.0)
        seen = dense(training.rows(train))
        updates = [update for target in targets if (update := updater(model, seen, target[train]))]
        if not updates:
            return None
        asked, truth = with_ones(dense(training.rows(quiz)), model), training.label[quiz]

        def loss(Z: Array, wanted: Array) -> Array:
            said = np.stack([update(Z, target) @ asked.T for update, target in zip(updates, wanted)])
            if training.regression:
                return ((said[0] - truth) ** 2).mean(axis=1)
            said = np.concatenate([0 * said, said]) if len(said) == 1 else said
            if self.measure == "error":
                return (said.argmax(axis=0) != truth).mean(axis=1)
            said -= said.max(axis=0)
            return (np.log(np.exp(said).sum(axis=0)) - said[truth, :, np.arange(len(truth))].T).mean(axis=1)

        blocks = np.array_split(np.arange(len(training)), len(training) // _BLOCK + 1)
        added = (with_ones(dense(training.rows(rows)), model) for rows in blocks)
        after = np.concatenate([loss(Z, targets[:, rows]) for Z, rows in zip(added, blocks)])
        return after - loss(np.zeros((1, asked.shape[1])), targets[:, :1])  # a row of zeros changes nothing
