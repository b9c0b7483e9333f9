"""What every core offers, and what a reader hands over."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Literal

import numpy as np

from sapper._types import Array
from sapper.threat.space import Space


class Unreadable(Exception):
    """The model has no core. The message says which part of it is in the way."""


@dataclass(frozen=True)
class Rule:
    """How a core's scores become a prediction.

    - ``"argmax"``: one score per class; a single logit `s` is held as ``(0, s)``. A tie goes to the first
      class, or with `last_wins` to the last.
    - ``"duels"``: 0, then one score for each pair of classes, which votes for the first of the pair if it is
      positive and else for the second. The first class with the most votes wins.
    - ``"value"``: 0, then the regression's output.
    """

    kind: Literal["argmax", "duels", "value"]
    n_classes: int = 0
    last_wins: bool = False

    @cached_property
    def pairs(self) -> Array:
        """The two classes of each duel."""
        return np.array(list(combinations(range(self.n_classes), 2)))

    def decide(self, scores: Array) -> Array:
        if self.kind == "value":
            return scores[:, 1]
        if self.kind == "duels":
            winners = np.where(scores[:, 1:] > 0, self.pairs[:, 0], self.pairs[:, 1])
            return (winners[:, :, None] == np.arange(self.n_classes)).sum(axis=1).argmax(axis=1)
        return (
            self.n_classes - 1 - scores[:, ::-1].argmax(axis=1) if self.last_wins else scores.argmax(axis=1)
        )


@dataclass(frozen=True, kw_only=True)
class Core(ABC):
    """A model with its encoder folded in, as a function from points to scores.

    Attributes:
        bias: A constant term of each score.
        bias_error: A constant term of `error`.
    """

    space: Space
    rule: Rule
    bias: Array
    bias_error: Array

    @abstractmethod
    def scores(self, z: Array) -> Array:
        """The scores of some points, as points by scores."""

    @abstractmethod
    def error(self, z: Array) -> Array:
        """How far rounding may take the user's own model from `scores`."""

    def hard_points(self, x: Array) -> Array:
        """Points, derived from the row `x`, at which a misread model would show."""
        return np.empty((0, len(x)))


@dataclass(frozen=True)
class Reading:
    """What a reader makes of a final estimator.

    Attributes:
        raw: The estimator's own scores for encoded rows, in the core's layout once `padded`.
        slope: For two classes: the probability is the logistic function of this times the margin...
        voters: ...or, if this is not 0, the score divided by this.
        vouched: Encoded columns whose categories the model does not name, but has none of beyond the space's.
    """

    core: Core
    raw: Callable[[Any], Any]
    slope: float = 1.0
    voters: int = 0
    vouched: tuple[int, ...] = ()


def padded(scores: Any) -> Array:
    """Scores as a float64 matrix, with a column of zeros before a single score."""
    matrix = np.asarray(scores, dtype=np.float64)
    matrix = matrix.reshape(len(matrix), -1)
    return np.hstack([np.zeros_like(matrix), matrix]) if matrix.shape[1] == 1 else matrix


def rule_of(estimator: Any, *, last_wins: bool = False, n_outputs: int = 1) -> Rule:
    """The usual rule of a scikit-learn classifier or regressor. A regressor's several outputs value actions."""
    if hasattr(estimator, "classes_"):
        return Rule("argmax", len(estimator.classes_), last_wins)
    return Rule("argmax", n_outputs) if n_outputs > 1 else Rule("value")


def is_stock(estimator: Any, *kinds: type) -> bool:
    """Whether an object is of one of these library classes, with none of their behaviour overridden."""
    if not isinstance(estimator, kinds):
        return False
    library = kinds[0].__module__.partition(".")[0]
    own = [
        vars(c) for c in type(estimator).__mro__ if c.__module__.partition(".")[0] not in (library, "sklearn")
    ]
    return not any(name in attributes for attributes in [*own, vars(estimator)] for name in _BEHAVIOUR)


_BEHAVIOUR = (
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "inplace_predict",
    "score_samples",
    "squared_distance",
)
