"""Model, threat and rows, checked and compiled once."""

from dataclasses import dataclass, replace
from functools import cached_property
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
from sapper.threat.compile import row_blocks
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
    rules: Rules
    goal: Goal
    truth: Array
    predicted: Array
    attacked: Array
    time_limit: float
    certify: bool

    @property
    def space(self) -> Space:
        return self.model.space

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
        return self.space.codec.encode(rows) if rows.size else np.empty((0, self.space.size))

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
    table = Table(X)
    given = None if y is None else _checked_labels(y, table)
    labels = (
        [] if given is None or threat.deviation is not None else [plain(label) for label in pd.unique(given)]
    )
    opened = open_model(
        model, table, threat, labels, None if classes is None else [plain(c) for c in classes]
    )
    rules, oracle = compile_rules(threat.relations, opened.space), opened.oracle
    blocks = row_blocks(table.n_rows, 16 if table.is_sparse else max(table.n_columns // 4, 16))
    predicted = np.concatenate([oracle.predict(_own_rows(table, rows)) for rows in blocks])
    goal: Goal
    if oracle.classes is None:
        if threat.source is not None or threat.target is not None:
            raise InputError("source and target name classes, and a regression model has none")
        truth = predicted if given is None else _values(given)
        goal, attacked = WrongValue(float(threat.deviation or 0)), np.ones(table.n_rows, dtype=bool)
    else:
        if len(oracle.classes) == 1:  # a function that has given one label so far
            oracle.classes += [label for label in threat.target or () if label not in oracle.classes]
        truth = predicted if given is None else _positions(given, oracle.classes)
        goal, attacked = _class_goal(threat, oracle.classes, truth)
    return Problem(threat, opened, rules, goal, truth, predicted, attacked, time_limit, certify)


def _own_rows(table: Table, rows: slice) -> Any:
    """A copy, since a pipeline with ``copy=False`` writes into what it is given."""
    return table.rows(rows).copy()


def _checked_labels(y: Any, table: Table) -> Array:
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.shape != (table.n_rows,):
        raise InputError(f"y: expected one label for each of {table.n_rows} rows, got shape {labels.shape}")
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
    return WrongClass(targets), attacked
