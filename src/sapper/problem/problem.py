"""Model, threat and rows, checked and compiled once."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.errors import InputError, hint, plain
from sapper.models.core import Core
from sapper.models.model import Model, open_model
from sapper.models.oracle import Oracle
from sapper.problem.goal import Goal, WrongClass, WrongValue
from sapper.threat import Threat
from sapper.threat.domain import Domain
from sapper.threat.rules import Rules, compile_rules
from sapper.threat.space import Space
from sapper.threat.table import Table
from sapper.threat.threat import spending_limit


@dataclass(frozen=True)
class Problem:
    """Everything that is the same for all methods and all batches.

    Attributes:
        truth: Each row's true class, as a position in the oracle's classes, or its true value.
        predicted: The model's prediction for each unchanged row, in the same terms.
        attacked: The rows that the threat covers.
        time_limit: Seconds per row; may be infinite.
        certify: Whether work that only raises lower bounds is wanted.
    """

    threat: Threat
    model: Model
    goal: Goal
    truth: Array
    predicted: Array
    attacked: Array
    time_limit: float
    certify: bool

    @property
    def domain(self) -> Domain:
        return self.model.domain

    @property
    def space(self) -> Space:
        """The domain, for methods that work on tables."""
        assert isinstance(self.domain, Space)
        return self.domain

    @cached_property
    def rules(self) -> Rules:
        return compile_rules(self.threat.relations, self.space)

    def related(self, z: Array) -> Array:
        """Whether points obey the threat's relations."""
        return self.rules.hold(z) if self.threat.relations else np.ones(len(z), dtype=bool)

    @property
    def core(self) -> Core | None:
        return self.model.core

    @property
    def oracle(self) -> Oracle:
        return self.model.oracle

    @property
    def limit(self) -> float:
        """The highest cost that is within the budget; infinite without one."""
        return spending_limit(self.threat.budget)

    @cached_property
    def as_owner(self) -> "Problem":
        """The problem with white-box access. Its lower bounds hold for any access; its witnesses do not."""
        return replace(self, threat=self.threat.replace(access="white-box", queries=None))

    def examples(self, truth: Any, most: int) -> Array:
        """Up to `most` of the user's rows, as points, that the model predicts as a row with this truth wants."""
        rows = self._shuffled[self.goal.met(self.predicted[self._shuffled], np.asarray(truth))][:most]
        return self.domain.encode(rows)

    @cached_property
    def _shuffled(self) -> Array:
        return np.random.default_rng(0).permutation(len(self.truth))


def compile_problem(
    model: Any,
    X: Any,
    y: Any,
    threat: Threat,
    *,
    classes: Any = None,
    time_limit: float = np.inf,
    certify: bool = True,
) -> Problem:
    given = None if y is None else _checked_labels(y)
    labels = (
        [] if given is None or threat.deviation is not None else [plain(label) for label in pd.unique(given)]
    )
    opened = _open(model, X, threat, labels, None if classes is None else [plain(c) for c in classes])
    oracle, n_rows = opened.oracle, opened.domain.n_rows
    if given is not None and len(given) != n_rows:
        raise InputError(f"y: expected one label for each of {n_rows} rows, got {len(given)}")
    predicted = np.concatenate([oracle.predict(rows) for rows in opened.domain.originals()])
    goal: Goal
    if oracle.classes is None:
        if threat.source is not None or threat.target is not None:
            raise InputError("source and target name classes, and a regression model has none")
        truth = predicted if given is None else _values(given)
        goal, attacked = WrongValue(float(threat.deviation or 0)), np.ones(n_rows, dtype=bool)
    else:
        if len(oracle.classes) == 1:  # a function that has given one label so far
            oracle.classes += [label for label in threat.target or () if label not in oracle.classes]
        truth = predicted if given is None else _positions(given, oracle.classes)
        goal, attacked = _class_goal(threat, oracle.classes, truth)
    problem = Problem(threat, opened, goal, truth, predicted, attacked, time_limit, certify)
    problem.related(opened.domain.encode(np.arange(1)))  # refuses a faulty relation before any work is done
    return problem


def _open(model: Any, X: Any, threat: Threat, labels: list[Any], classes: list[Any] | None) -> Model:
    if threat.mutations:
        from sapper.models.objects import open_object_model

        return open_object_model(model, X, threat, labels, classes)
    if _is_text(X):
        from sapper.models.text import open_text_model

        return open_text_model(model, X, threat, labels, classes)
    if threat.insert is not None or threat.delete is not None or threat.synonyms is not None:
        raise InputError("insert, delete and synonyms apply to raw text, and X is a table")
    return open_model(model, Table(X), threat, labels, classes)


def _is_text(X: Any) -> bool:
    flat = isinstance(X, list | tuple | pd.Series) or (isinstance(X, np.ndarray) and X.ndim == 1)
    return flat and any(isinstance(item, str) for item in islice(X, 100))


def _checked_labels(y: Any) -> Array:
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"y: expected one label for each row, got shape {labels.shape}")
    if pd.isna(labels).any():
        raise InputError(f"y: row {int(pd.isna(labels).argmax())} has no label")
    return labels


def _values(y: Array) -> Array:
    values = pd.to_numeric(y, errors="coerce").astype(np.float64)
    if not np.isfinite(values).all():
        row = int(np.isfinite(values).argmin())
        raise InputError(f"y: row {row} holds {plain(y[row])!r}, and regression needs a finite number")
    return values


def _positions(y: Array, classes: list[Any]) -> Array:
    codes, distinct = pd.factorize(y)
    places = [
        _position(label, classes, f"y: row {int((codes == k).argmax())}") for k, label in enumerate(distinct)
    ]
    return np.array(places)[codes]


def _position(label: Any, classes: list[Any], argument: str) -> int:
    """A label's class. Files hold labels as text, so "1" finds 1."""
    for candidates, wanted in ((classes, label), ([str(c) for c in classes], str(label))):
        if wanted in candidates:
            return candidates.index(wanted)
    raise InputError(f"{argument}: the model has no class {plain(label)!r}; {hint(label, classes)}")


def _class_goal(threat: Threat, classes: list[Any], truth: Array) -> tuple[Goal, Array]:
    source, targets = (
        None if labels is None else tuple(_position(label, classes, name) for label in labels)
        for name, labels in (("source", threat.source), ("target", threat.target))
    )
    attacked = np.ones(len(truth), dtype=bool) if source is None else np.isin(truth, source)
    if targets is not None and len(set(targets)) == 1:  # such a row has nowhere to go
        attacked &= truth != targets[0]
    if not attacked.any():
        raise InputError("source: no row has one of these labels and a target other than its own")
    return WrongClass(targets, threat.margin), attacked
