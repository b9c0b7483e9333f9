"""Fit copies of the user's learner, and read their answers in one form."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from sapper._spread import Where
from sapper._types import Array
from sapper.errors import first_line
from sapper.models.core import padded
from sapper.models.feed import library_class
from sapper.models.parts import dismantle, seeded_clone
from sapper.poisoning.rows import Rows
from sapper.problem.problem import class_positions
from sapper.threat.tensors import is_tensor, on_host

_LEAST_PROBABILITY = 1e-4
_THREADED = ("xgboost", "lightgbm", "catboost", "sklearn.ensemble._hist", "sapper.poisoning.deep")


class Refused(Exception):
    """The learner raised an error on some rows, as when poison has left it with one class."""


@dataclass(frozen=True)
class Learner:
    """The user's estimator, or a function ``(X, y) -> model`` whose result has `predict` or is a function of rows.

    Attributes:
        classes: The labels, in the order of their positions; None for regression.
        seed: Takes the place of each `random_state` that is None, so that two fits differ only by their rows.
        tensors: Whether labels are handed over as a tensor, as the user's were.
    """

    estimator: Any
    classes: Array | None
    seed: int = 0
    tensors: bool = False

    def fit(self, rows: Rows) -> "Fitted":
        """Raises `Refused`."""
        classes, last = self.classes, dismantle(self.estimator).estimator
        if classes is not None and library_class(last, "xgboost", "XGBClassifier"):
            classes = np.arange(len(classes))  # it takes no other names
        X = rows.X.clone() if is_tensor(rows.X) else rows.X.copy()
        y: Any = rows.label.copy() if classes is None else classes[rows.label]
        if self.tensors:
            y = X.new_tensor(y, dtype=None if classes is None else sys.modules["torch"].int64)
        if not hasattr(self.estimator, "fit"):
            return Fitted(guarded(self.estimator, X, y), classes)
        model = guarded(seeded_clone, self.estimator, self.seed)
        guarded(model.fit, X, y)
        return Fitted(model, classes)


@dataclass(frozen=True)
class Fitted:
    """A fitted copy, `model`. Its methods raise `Refused`."""

    model: Any
    classes: Array | None

    @property
    def last(self) -> Any:
        """The final estimator, out of its pipelines and searches."""
        return dismantle(self.model).estimator

    def predict(self, X: Any) -> Array:
        """Positions among the classes, or values."""
        said = self._ask("predict", X)
        if self.classes is None:
            return said.astype(np.float64).reshape(len(said))
        if said.ndim == 2 and said.dtype.kind == "f":
            return padded(said).argmax(axis=1)
        return class_positions(said.ravel(), self.classes.tolist(), "learner")

    def scores(self, X: Any) -> Array:
        """Rows by classes: decision values, or else log-probabilities, or else 1 for the predicted class."""
        assert self.classes is not None
        if hasattr(self.model, "decision_function"):
            found = padded(self._ask("decision_function", X))
        elif hasattr(self.model, "predict_proba"):
            found = np.log(self._ask("predict_proba", X).astype(np.float64) + _LEAST_PROBABILITY)
        else:
            found = self._ask("predict", X)
            found = padded(found) if found.ndim == 2 and found.dtype.kind == "f" else np.empty((0, 0))
        known = np.asarray(getattr(self.model, "classes_", self.classes))
        if found.shape[1] != len(known):  # labels alone, or a score for each pair of classes
            return np.eye(len(self.classes))[self.predict(X)]
        scores = np.full((len(found), len(self.classes)), found.min() - 1)  # for a class that it never saw
        scores[:, class_positions(known, self.classes.tolist(), "learner")] = found
        return scores

    def _ask(self, method: str, X: Any) -> Array:
        rows = X.clone() if is_tensor(X) else X.copy()
        return np.asarray(on_host(guarded(getattr(self.model, method, self.model), rows)))


def where_to_fit(estimator: Any, X: Any) -> Where:
    """Never in threads, as liblinear and libsvm have one generator for the process. Boosters and networks fill the
    cores by themselves.
    """
    threaded = is_tensor(X) or type(dismantle(estimator).estimator).__module__.startswith(_THREADED)
    return "cluster" if threaded else "processes"


def guarded(call: Any, *arguments: Any) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # poison is meant to make fits go badly
            return call(*arguments)
    except Exception as error:  # each library has its own kinds
        raise Refused(first_line(error)) from error
