"""Drop the rows that an outlier detector flags, or that most of many small ones do."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.utils import get_tags

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError, first_line
from sapper.sanitizing.base import Sanitizer, lowest, removable
from sapper.sanitizing.points import groups, labelled_points, without_flagged
from sapper.sanitizing.rare import genuine_rows
from sapper.sanitizing.training import Training
from sapper.threat.threat import is_number

_FEWEST = 5  # rows to fit a detector on


class OutlierFilter(Sanitizer):
    """Fits a detector on each class, and drops the rows that it flags (Algorithm 7.8 of Vorobeychik and Kantarcioglu).

    In regression there is one detector, which sees the label as a column. A class of under five rows is left alone.
    Poison that is plentiful enough to look normal to the detector stays.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        detector: One that follows scikit-learn, as those of `sapper.detectors` do. Default: an isolation forest. A
            detector of strings is given the texts themselves.
        contamination: The most to drop, as a share of the rows, and of a rare class besides its strays (see
            `sapper.sanitizing.rare`).
        random_state: A whole number that seeds the estimator and the detector if they have no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: Minus the detector's `decision_function`.
    """

    def __init__(
        self, estimator: Any, detector: Any = None, contamination: float = 0.1, *, random_state: int = 0
    ) -> None:
        self.estimator, self.detector = estimator, detector
        self.contamination, self.random_state = contamination, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        most = removable(self.contamination, len(training))
        detector = IsolationForest() if self.detector is None else self.detector
        detection, scores = _detection(training, detector), np.zeros(len(training))
        for rows in groups(training):
            if len(rows) >= _FEWEST:
                scores[rows] = _abnormality(detection, rows, rows)
        flagged = scores > 0
        for rows in genuine_rows(training):
            flagged[rows] &= ~lowest(scores[rows], len(rows) - removable(self.contamination, len(rows)))
        return scores, without_flagged(scores, flagged, most)


class Micromodels(Sanitizer):
    """Fits a detector on each stretch of the rows, and drops the rows that most of those detectors flag.

    From Cretu, Stavrou, Locasto, Stolfo and Keromytis (2008); Algorithm 7.10 of Vorobeychik and Kantarcioglu (2018).
    Give the rows in the order of their arrival: an attack that lasts a short time spoils few detectors, while one
    that is spread evenly spoils all. Each class has its own stretches, of equal length and so with equal votes.

    Args:
        estimator, random_state: As in `OutlierFilter`.
        detector: Likewise. Default: a small isolation forest that flags 2% of the rows that it was fitted on.
        n_models: The stretches of each class, or as many as have five rows each.
        threshold: A row stays if at most this share of the detectors flag it.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: The share of the detectors that flag the row.
    """

    def __init__(
        self,
        estimator: Any,
        detector: Any = None,
        *,
        n_models: int = 10,
        threshold: float = 0.5,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.detector, self.n_models = estimator, detector, n_models
        self.threshold, self.random_state = threshold, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_count(self.n_models, "n_models")
        if not (is_number(self.threshold) and 0 <= self.threshold <= 1):
            raise InputError(f"threshold: expected a share from 0 to 1, got {self.threshold!r}")
        small = IsolationForest(n_estimators=25, contamination=0.02)
        detection = _detection(training, small if self.detector is None else self.detector)
        scores = np.zeros(len(training))
        for rows in groups(training):
            if count := min(self.n_models, len(rows) // _FEWEST):
                votes = (_abnormality(detection, part, rows) > 0 for part in np.array_split(rows, count))
                scores[rows] = sum(votes) / count
        if scores.min() > self.threshold:
            raise InputError(f"threshold: {self.threshold} drops every row; raise it, or lower n_models")
        return scores, scores <= self.threshold


def _detection(training: Training, detector: Any) -> Training:
    """The detector in the estimator's place, with the rows as it takes them."""
    if isinstance(detector, LocalOutlierFactor):
        detector = clone(detector).set_params(novelty=True)  # only then can it be asked about rows
    if isinstance(detector, type) or not all(
        hasattr(detector, name) for name in ("__sklearn_tags__", "fit", "predict", "decision_function")
    ):
        raise InputError(
            f"detector: expected an outlier detector with decision_function, got {detector!r:.60}"
        )
    X = training.X if get_tags(detector).input_tags.string else labelled_points(training)
    return replace(training, estimator=detector, X=X)


def _abnormality(detection: Training, seen: Array, asked: Array) -> Array:
    """Above 0 for those of the rows `asked` that a detector fitted on the rows `seen` flags."""
    try:
        model, first = detection.plain_fit(seen), detection.rows(asked[:_FEWEST])
        scores, said = -model.decision_function(detection.rows(asked)), model.predict(first)
    except (TypeError, ValueError) as error:
        raise InputError(f"detector: it failed on {len(seen)} rows ({first_line(error)})") from error
    if hasattr(model, "classes_") or not np.isin(said, (-1, 1)).all():
        raise InputError(
            "detector: expected one that learns without labels, and predicts -1 for outliers or else 1"
        )
    return scores
