"""Gather what the batches found into one result."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.auditing.planner import Step
from sapper.auditing.result import AuditResult, PlanEntry
from sapper.errors import listing
from sapper.problem.batch import Batch, Proof
from sapper.problem.problem import Problem
from sapper.threat.codec import Changes
from sapper.threat.space import Space


@dataclass(frozen=True)
class Findings:
    """A finished batch, with its witnesses reduced to their changed cells."""

    rows: Array
    columns: dict[str, Array]
    changes: Changes

    @classmethod
    def of(cls, batch: Batch) -> "Findings":
        problem = batch.problem
        kept = (batch.upper <= problem.limit) & np.isfinite(batch.upper)
        row, feature = np.nonzero(kept[:, None] & (batch.witness != batch.x) & ~np.isnan(batch.x))
        columns = {
            "lower": batch.lower,
            "upper": np.where(kept, batch.upper, np.inf),
            "exact": batch.closed & (kept | np.isinf(batch.lower)),
            "outcome": np.where(kept, batch.outcome, problem.predicted[batch.rows]),
            "found_by": np.where(kept, batch.found_by, ""),
            "proved_by": batch.proved_by,
            "proof": batch.proof,
            "queries": batch.queries,
            "spent": batch.spent,
            "unruly": batch.unruly,
        }
        changes = Changes(
            batch.rows[row].astype(np.int32), feature.astype(np.int32), batch.witness[row, feature]
        )
        return cls(batch.rows, columns, changes)


def assemble(
    problem: Problem, steps: list[Step], findings: list[Findings], seed: int, seconds: float
) -> AuditResult:
    n_rows, attacked = len(problem.truth), problem.attacked
    wrong = problem.goal.wrong(problem.predicted, problem.truth)

    def gathered(name: str, default: Any, dtype: Any = None) -> Array:
        values = np.full(n_rows, default, dtype=dtype)
        for found in findings:
            values[found.rows] = found.columns[name]
        return values

    lower, upper = (gathered(end, np.where(attacked, 0.0, np.nan)) for end in ("lower", "upper"))
    certified = (lower > problem.limit) | np.isinf(lower)
    status = np.select(
        [~attacked, wrong, np.isfinite(upper), certified],
        ["skipped", "misclassified", "evaded", "certified"],
        "unknown",
    )
    exact, queries, unruly = gathered("exact", attacked), gathered("queries", 0), gathered("unruly", False)
    unsettled = (status == "unknown") | ((status == "evaded") & ~exact & (problem.threat.budget is None))
    reason = np.where(unsettled, _reasons(problem, gathered("spent", 0.0), queries, unruly), "").astype(
        object
    )
    empty = Changes(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0))
    parts = [empty, *(found.changes for found in findings)]
    changes = Changes(
        *(np.concatenate([getattr(part, name) for part in parts]) for name in ("row", "feature", "value"))
    )
    classes = problem.oracle.classes
    names = None if classes is None else pd.Series(classes).to_numpy()
    labels = (problem.truth, problem.predicted, gathered("outcome", problem.predicted))
    label, predicted, outcome = (values if names is None else names[values] for values in labels)
    return AuditResult(
        threat=problem.threat,
        model=problem.model.name,
        status=status,
        lower=lower,
        upper=upper,
        exact=exact,
        queries=queries,
        label=label,
        predicted=predicted,
        outcome=outcome,
        proof=np.array(["" if kind == Proof.NONE else kind.name.lower() for kind in Proof], object)[
            gathered("proof", 0)
        ],
        found_by=gathered("found_by", "", object),
        proved_by=gathered("proved_by", "", object),
        reason=reason,
        adversarial=problem.space.codec.apply(changes),
        plan=[PlanEntry(step.name, step.skipped) for step in steps],
        notes=_notes(problem, unruly),
        time_limit=problem.time_limit,
        seed=seed,
        seconds=seconds,
        describe_changes=partial(_describe, problem.space, changes),
    )


def _reasons(problem: Problem, spent: Array, queries: Array, unruly: Array) -> Array:
    """Why each row's bracket would have stayed open."""
    causes = {
        "the query limit was reached": queries >= (problem.threat.queries or np.inf),
        "the time limit was reached": spent >= 0.9 * problem.time_limit,
        "the model is opaque, so little can be proved": np.full(len(spent), problem.core is None),
        "the row breaks a relation as it stands, so its proof ignores the relations": unruly,
        "proofs were switched off": np.full(len(spent), not problem.certify),
    }
    otherwise = "the attacks found nothing cheaper, and the proofs reach no higher"
    return np.array([*causes, otherwise], dtype=object)[
        np.argmax([*causes.values(), np.ones(len(spent))], axis=0)
    ]


def _notes(problem: Problem, unruly: Array) -> list[str]:
    notes = []
    if problem.core is None:
        notes.append(f"The model was attacked by queries alone, because {problem.model.obstacle}.")
    if unruly.any():
        rows = np.flatnonzero(unruly)
        notes.append(
            f"Rows that break a relation as they stand: {len(rows)} ({listing(rows)}). Their witnesses obey every "
            "relation, and their lower bounds assume none."
        )
    return notes


def _describe(space: Space, changes: Changes, rows: Array) -> pd.DataFrame:
    """The changed cells of some rows, in the user's terms. `rows` ascend."""
    starts, ends = np.searchsorted(changes.row, [rows, rows + 1])
    owner = np.repeat(np.arange(len(rows)), ends - starts)
    cells = np.arange(len(owner)) + (starts - (np.cumsum(ends - starts) - (ends - starts)))[owner]
    feature = changes.feature[cells]
    x = space.codec.encode(rows) if rows.size else np.zeros((0, space.size))
    z = x.copy()
    z[owner, feature] = changes.value[cells]
    before, after = x[owner, feature], z[owner, feature]
    change = np.where(space.categorical[feature], np.nan, space.change(x, z)[owner, feature])
    if space.codec.categories:
        before, after = before.astype(object), after.astype(object)
        for j, categories in space.codec.categories.items():
            for codes in (before, after):
                codes[feature == j] = np.array(categories.values, dtype=object)[
                    codes[feature == j].astype(int)
                ]
    used, which = np.unique(feature, return_inverse=True)
    names = np.array([str(space.names[j]) for j in used], dtype=object)[which]
    columns = {
        "row": rows[owner],
        "feature": pd.Series(names, dtype=object),
        "before": before,
        "after": after,
    }
    return pd.DataFrame(columns | {"change": change, "cost": space.feature_costs(x, z)[owner, feature]})
