"""What an audit found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.errors import InputError
from sapper.threat import Threat
from sapper.threat.compile import row_blocks
from sapper.threat.threat import is_number, spending_limit

STATUSES = ("misclassified", "evaded", "certified", "unknown", "skipped")


@dataclass(frozen=True)
class PlanEntry:
    """A method that was considered. `skipped` says why it did not run, if it did not."""

    method: str
    skipped: str | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class AuditResult:
    """For every row, ``lower <= cost of the cheapest evasion <= upper``. Arrays have one entry per row of `X`.

    Attributes:
        status: ``"misclassified"``, ``"evaded"``, ``"certified"``, ``"unknown"``, or ``"skipped"`` outside the
            threat's source. No budget counts as an infinite one.
        lower: Proved. 0 if misclassified, NaN if skipped.
        upper: The cost of the witness; infinite without one. 0 if misclassified, NaN if skipped.
        exact: Whether the bracket is closed: to a relative 1e-4, or the precision of the model's input.
        adversarial: The witnesses, shaped like `X`. A row without one is unchanged.
        queries: Model evaluations under black-box access.
        label, predicted, outcome: The true label, and the predictions for the row and for its witness.
        proof: ``"exact"``, ``"solver"`` (within a solver's tolerance), ``"statistical"``, or empty.
        found_by, proved_by: The methods behind `upper` and `lower`.
        reason: Why a row is unknown or, without a budget, why its bracket is open.
        plan: The methods considered, in order.
        notes: Whatever else a reader of the figures should know.
        seconds: How long the audit took.
    """

    threat: Threat
    model: str
    status: Array
    lower: Array
    upper: Array
    exact: Array
    adversarial: Any
    queries: Array
    label: Array
    predicted: Array
    outcome: Array
    proof: Array
    found_by: Array
    proved_by: Array
    reason: Array
    plan: list[PlanEntry]
    notes: list[str]
    time_limit: float
    seed: int
    seconds: float
    describe_changes: Callable[[Array], pd.DataFrame]

    @property
    def attacked(self) -> Array:
        """The rows that the threat covers."""
        return self.status != "skipped"

    @property
    def counts(self) -> dict[str, int]:
        """How many rows have each status."""
        return {status: int(np.count_nonzero(self.status == status)) for status in STATUSES}

    @property
    def clean_accuracy(self) -> float:
        """The share of the attacked rows that the model gets right as they are."""
        return float(np.mean(self.status[self.attacked] != "misclassified"))

    def robust_accuracy(self, budget: float | None = None) -> tuple[float, float]:
        """``(proved, at most)``: the share of the attacked rows that no evasion within the budget breaks.

        The default is the threat's budget; no budget counts as an infinite one.
        """
        if budget is not None and not (is_number(budget) and budget >= 0):
            raise InputError(f"budget: expected a number that is 0 or more, got {budget!r}")
        proved, at_most = self._standing(
            np.array([spending_limit(self.threat.budget if budget is None else budget)])
        )
        return float(proved[0]), float(at_most[0])

    def curve(self, budgets: Any = None) -> pd.DataFrame:
        """The security curve: columns ``budget``, ``proved`` and ``at_most``.

        By default it has every budget at which either changes, up to the threat's own.
        """
        if budgets is None:
            ends = np.concatenate([[0.0, self.threat.budget or 0.0], self.lower, self.upper])
            budgets = np.unique(ends[np.isfinite(ends) & (ends <= spending_limit(self.threat.budget))])
        budgets = np.atleast_1d(np.asarray(budgets, dtype=float))
        proved, at_most = self._standing(budgets * spending_limit(1.0))
        return pd.DataFrame({"budget": budgets, "proved": proved, "at_most": at_most})

    def to_frame(self) -> pd.DataFrame:
        """One line per row of `X`, under its index."""
        names = [
            "status",
            "label",
            "predicted",
            "outcome",
            "lower",
            "upper",
            "exact",
            "proof",
            "found_by",
            "proved_by",
            "queries",
            "reason",
        ]
        index = self.adversarial.index if isinstance(self.adversarial, pd.DataFrame) else None
        return pd.DataFrame({name: getattr(self, name) for name in names}, index=index)

    def changes(self, rows: Any = None) -> pd.DataFrame:
        """One line per cell that a witness changed, for these row positions or for all.

        The columns are ``row``, ``feature``, ``before``, ``after``, ``change`` (NaN for a category) and
        ``cost`` (of that change by itself).
        """
        evaded = np.flatnonzero(self.status == "evaded")
        wanted = evaded if rows is None else np.intersect1d(evaded, rows).astype(np.intp)
        blocks = list(row_blocks(len(wanted), self.adversarial.shape[1])) or [slice(0)]
        return pd.concat([self.describe_changes(wanted[block]) for block in blocks], ignore_index=True)

    def explain(self) -> str:
        """The plan in words: what ran, what it settled, and why the rest did not run."""
        lines = []
        for entry in self.plan:
            found, proved = (np.count_nonzero(by == entry.method) for by in (self.found_by, self.proved_by))
            outcome = (
                f"skipped, as {entry.skipped}" if entry.skipped else f"{found} witnesses, {proved} bounds"
            )
            lines.append(f"{entry.method}: {outcome}")
        return "\n".join([*lines, *self.notes])

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)
        proved, at_most = self.robust_accuracy()
        return f"<AuditResult: {counts}; robust accuracy {proved:.1%} proved, {at_most:.1%} at most>"

    def _standing(self, limits: Array) -> list[Array]:
        limits = np.minimum(limits, np.finfo(float).max)
        ends = (np.sort(end[self.attacked]) for end in (self.lower, self.upper))
        return [(len(end) - np.searchsorted(end, limits, side="right")) / len(end) for end in ends]
