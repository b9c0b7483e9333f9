"""Weigh the evidence against each training row. `Screen` describes the method."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from sapper._types import Array
from sapper.problem.batch import occurrence
from sapper.sanitizing.evidence import has_wrong_labels, is_curve, is_noise, shortfall, surprise
from sapper.sanitizing.left_out import Logistic, penalty_for, ridge
from sapper.sanitizing.rare import rare_rows, stray_odds
from sapper.sanitizing.training import Training
from sapper.sanitizing.views import WIDEST, View, standardised

#: What can tell against a row: its label alone, other suspects near it, lying far out, or lying in a clump.
KINDS = ("label", "group", "far", "clump")

_ODD, _TRIMMED = 0.22, 0.25  # the shares that each oddity, and then the loss, keep out of the start
_PATH = (10, 10, 3, 3, 1, 0.3, 0.1)  # ridge penalties, for each row
_EARLY, _ROUNDS = 2, 13  # odd rows stay out of the early rounds of a classifier
_DOUBT = 0.8  # the log-odds that a suspect must earn anew in each round
_FOLDS, _REFRESH = 4, 4  # the user's learner is cross-fitted in every fourth round
_SAMPLE, _BLOCK = 20_000, 100_000
_MOST_CLASSES, _RIVALS, _BACKGROUND = 12, 16, 200


@dataclass(frozen=True)
class Findings:
    """For each row: the log-odds that it is poison, the label `expected` of it, and a position in `KINDS`."""

    scores: Array
    expected: Array
    kind: Array


def investigate(training: Training, trusted: Array, rng: np.random.Generator) -> Findings:
    """The rounds run on a sample. Further rows are judged a block at a time, beside it and with no weight."""
    order = rng.permutation(len(training))
    scarce = trusted[order] & (trusted[order].cumsum() <= _SAMPLE // 4)
    if not training.regression:
        scarce |= occurrence(training.label[order]) < 50
    order = order[np.argsort(~scarce, kind="stable")]
    rng.shuffle(sample := order[:_SAMPLE])
    first = _Inquiry(training, sample, trusted[sample])
    clean, poison, said = first.settle()
    noisy = training.regression or has_wrong_labels(shortfall(said, first.label))
    parts = [first.weigh(said, clean, poison, noisy=noisy)]
    for start in range(_SAMPLE, len(order), _BLOCK):
        rows = np.append(sample, order[start : start + _BLOCK])
        block = _Inquiry(training, rows, trusted[rows])
        clean, poison = (np.pad(weights[:_SAMPLE], (0, len(rows) - _SAMPLE)) for weights in (clean, poison))
        found = block.weigh(block.said(clean), clean, poison, noisy=noisy)
        parts.append(Findings(*(column[_SAMPLE:] for column in vars(found).values())))
    back = np.argsort(order)
    return Findings(*(np.concatenate(columns)[back] for columns in zip(*(vars(p).values() for p in parts))))


class _Inquiry:
    """Some `rows`, in random order. `clean` and `poison` are their weights in the models of each kind."""

    def __init__(self, training: Training, rows: Array, trusted: Array) -> None:
        self.training, self.rows, self.trusted = training, rows, trusted
        self.label, self.view = training.label[rows], View.of(training.features[rows])
        self.n_classes = 0 if training.classes is None else len(training.classes)
        self.linear = hasattr(training.last.estimator, "coef_")
        # Our linear model stands in for the user's, unless it would see less. Otherwise it is stacked on theirs.
        self.stacked = (
            not self.linear or training.features.shape[1] > WIDEST or self.n_classes > _MOST_CLASSES
        )
        self.rare = rare_rows(training)[rows]
        self.rivals: Array | None = None
        self.judges = [Logistic(penalty_for(self.view.X)) for _ in range(self.n_classes)]
        self.gates = [Logistic(100) for _ in range(self.n_classes or 2)]

    def settle(self) -> tuple[Array, Array, Array]:
        """The weights `clean` and `poison` after the last round, and what is then `said` of the rows."""
        usual = np.ones(len(self.rows), dtype=bool)
        poison: Array = np.zeros(len(self.rows))
        if self.linear:  # a flexible learner could not win back a region that it lost
            usual = self._usual()
            poison = 1.0 - (
                np.where(self.rare, usual & (self._strays < 0), self._trimmed(usual)) | self.trusted
            )
        for turn in range(_ROUNDS):
            clean = self._clean(poison)
            if not (self.stacked and turn % _REFRESH):
                said = self.said(clean)
            if turn == _ROUNDS - 1:
                break
            if self.n_classes and turn < _EARLY:
                odds = np.where(usual, self._alone(self._short(said, clean)), np.inf)
            elif not (self.linear or turn):
                odds = surprise(self.label, said[:, 0], clean, poison) - 1
            else:
                odds = self.weigh(said, clean, poison, final=False).scores
            poison = np.where(self.trusted, 0, expit(odds).round(4))
        return clean, poison, said

    def said(self, clean: Array) -> Array:
        """Values, or each class's log-odds against the rest, from a model of the clean rows that leaves each out."""
        inputs = self._inputs(clean)
        if not self.n_classes:
            return ridge(inputs(0), self.label[:, None], clean)
        if self.n_classes == 2:
            return self.judges[0](inputs(1), self.label, clean)[:, None] * [-1, 1]
        return np.column_stack(
            [judge(inputs(k), self.label == k, clean) for k, judge in enumerate(self.judges)]
        )

    def weigh(
        self, said: Array, clean: Array, poison: Array, *, noisy: bool = True, final: bool = True
    ) -> Findings:
        """The case against each row. `noisy` is as in `_alone`."""
        if self.n_classes:
            short, side, expected = self._short(said, clean), self.label, said.argmax(axis=1)
            misfit, alone = np.logaddexp(0, short), self._alone(short, noisy=noisy)
        else:
            expected = said[:, 0]
            misfit, side = surprise(self.label, expected, clean, poison), self.label > expected
            alone = misfit - np.log(_SAMPLE)
        # The log of how many suspects with a row's label, or on its side, there are about it for each clean row.
        # With many classes, a sample of the other rows stands for them all.
        sample = min(len(side), _SAMPLE)
        thinning = max(min(self.n_classes / _MOST_CLASSES, sample / _BACKGROUND), 1)
        company, background = np.zeros(len(side)), np.arange(len(side)) < sample / thinning
        for k, gate in enumerate(self.gates):
            if (members := side == k).any():
                rows = members | background
                suspects = (poison * members)[rows]
                weights = np.minimum(clean[rows], 1) * np.where(members[rows], 1, thinning) + suspects
                found = gate(self._whereabouts[rows], suspects / np.maximum(weights, 1e-12), weights)
                company[members] = found[members[rows]]
        far, crowded = self.view.oddities[:, :2].max(axis=1), self.view.oddities[:, 2]
        kind = np.select([company < -_DOUBT, far > 1.2, crowded > 1.2], [0, 2, 3], 1)
        scores = np.maximum(alone, company + misfit - _DOUBT)
        if final and not self.n_classes:
            scores[is_curve(self.label, expected, scores > 0, *self.view.neighbours)] = -1
            scores[is_noise(self.label, expected, scores > 0, self.view.ranks)] = -1
        return Findings(scores, expected, kind)

    def _inputs(self, clean: Array) -> Callable[[int], Array]:
        """From a class to the columns of its model. Of many classes' scores, it sees those highest on its rows."""
        X = self.view.extended if self.rare.any() else self.view.smooth if self.n_classes else self.view.X
        if not self.stacked:
            return lambda k: X
        scores = 5 * standardised(self._out_of_fold(clean))
        if self.n_classes <= _RIVALS:
            return lambda k: np.hstack([X, scores])
        if self.rivals is None:  # chosen once, as each judge starts from its last fit
            totals = np.array([scores[self.label == k].sum(axis=0) for k in range(self.n_classes)])
            np.fill_diagonal(totals, np.inf)
            self.rivals = np.argsort(-totals, axis=1)[:, :_RIVALS]
        rivals = self.rivals
        return lambda k: np.hstack([X, scores[:, rivals[k]]])

    def _alone(self, short: Array, *, noisy: bool = True) -> Array:
        """The log-odds from a row's label alone. They turn positive where another class is about three times as likely.

        Unless the classes are `noisy`, it takes a glaring mistake. A rare class loses only its strays.
        """
        return np.where(self.rare, self._strays, 2 * (short - 1) if noisy else short - 3)

    @cached_property
    def _strays(self) -> Array:
        if not self.rare.any():
            return np.zeros(len(self.rows))
        inputs = self._inputs(1.0 * (np.arange(len(self.rows)) < _SAMPLE))
        return stray_odds(inputs, self.label, self.rare, penalty_for(self.view.X))

    def _short(self, said: Array, clean: Array) -> Array:
        """The `shortfall`, less what a class owes to being rare. Otherwise it would be worn away round by round."""
        counts = np.bincount(self.training.label)
        left = np.bincount(self.label, clean)[self.label] + 0.5
        owed = np.where(self.rare, left.max() / left, counts.max() / counts[self.label])
        return shortfall(said, self.label) - np.log(owed)

    def _clean(self, poison: Array) -> Array:
        """Trusted rows count for more, up to a quarter of the number of rows between them."""
        boost = np.clip(len(poison) / (4 * max(self.trusted.sum(), 1)), 1, 10)
        return np.where(self.trusted, boost, 1 - poison * (poison.min() < 0.5))

    def _usual(self) -> Array:
        """The rows that are neither far out nor crowded, and all of a class or a table that would have too few.

        A rare class may lie far out by nature.
        """
        plain = self.view.oddities <= np.quantile(self.view.oddities, 1 - _ODD, axis=0)
        usual = np.where(self.rare, plain[:, 2], plain.all(axis=1))
        group = self.label if self.n_classes else np.zeros(len(self.rows), dtype=np.intp)
        return usual | self.trusted | (np.bincount(group, usual) < 8)[group]

    def _trimmed(self, usual: Array) -> Array:
        """Those of the usual rows that fit ever less rigid models. A rigid one cannot bend to take the poison in."""
        target = np.eye(self.n_classes)[self.label] if self.n_classes else View.of(self.label[:, None]).tamed
        kept = usual
        for penalty in _PATH:
            weights = self._clean(1.0 - kept)
            said = ridge(self.view.smooth, target, weights, penalty * weights.sum())
            if self.n_classes:  # by the nearest class mean, as shrunken scores all favour the largest class
                means = (target.T * weights) @ said / np.maximum(weights @ target, 1e-9)[:, None]
                losses = shortfall(said @ means.T - (means**2).sum(axis=1) / 2, self.label)
            else:
                losses = np.abs(said - target)[:, 0]
            kept = usual & (losses <= max(np.quantile(losses[usual], 1 - _TRIMMED), 0))
        return kept

    def _out_of_fold(self, clean: Array) -> Array:
        # Copies share a fold, so that they cannot vouch for each other.
        key = (self.view.X * np.log(np.arange(self.view.X.shape[1]) + np.pi)).sum(axis=1)
        _, first, copy = np.unique(key, return_index=True, return_inverse=True)
        training, kept, folds = self.training.last, clean >= 0.5, first[copy] % _FOLDS
        said = np.zeros((len(kept), self.n_classes or 1))
        for fold in (folds == k for k in np.unique(folds)):
            fitted = training.fit(self.rows[kept & ~fold if (kept & ~fold).any() else kept])
            X = training.rows(self.rows[fold])
            said[fold] = fitted.scores(X) if self.n_classes else fitted.predict(X)[:, None]
        return said

    @cached_property
    def _whereabouts(self) -> Array:
        oddities = self.view.oddities
        return np.hstack([self.view.smooth[:, :40], 3 * oddities, 3 * np.maximum(np.abs(oddities) - 0.7, 0)])
