"""Gather what the batches found into one result."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.auditing.planner import Step
from sapper.auditing.result import AuditResult, PlanEntry
from sapper.errors import listing
from sapper.problem.batch import Batch, Proof
from sapper.problem.problem import Problem
from sapper.problem.task_goals import NearValue
from sapper.threat.objects import Objects

_EXTRA = "extra "
#: How a result says that its model is not a classifier.
TASK_NOTES = {
    "anomalies": "The model is an anomaly detector. Its first label, usually -1, is an anomaly; its second is normal.",
    "clusters": "The model is a clustering. Its labels stand for its clusters.",
    "actions": "The model's outputs were read as the values of actions, and the highest as its choice.",
}


@dataclass(frozen=True)
class Findings:
    """A finished batch, with its witnesses as one `Domain.record`, which `assemble` takes away."""

    rows: Array
    columns: dict[str, Array]
    witnesses: list[Any]

    @classmethod
    def of(cls, batch: Batch) -> "Findings":
        problem = batch.problem
        kept = (batch.upper <= problem.limit) & np.isfinite(batch.upper)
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
        } | {_EXTRA + name: values for name, values in batch.extras.items()}
        return cls(
            batch.rows, columns, [problem.domain.record(batch.rows[kept], batch.x[kept], batch.witness[kept])]
        )


def assemble(
    problem: Problem, steps: list[Step], findings: list[Findings], seed: int, seconds: float
) -> AuditResult:
    n_rows, attacked = len(problem.truth), problem.attacked
    wrong = problem.goal.wrong(problem.predicted, problem.truth)

    def gathered(name: str, default: Any, dtype: Any = None) -> Array:
        values = np.full(n_rows, default, dtype=dtype)
        for found in findings:
            values[found.rows] = found.columns.get(name, values[found.rows])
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
    domain, nobody = problem.domain, np.arange(0)
    records = [found.witnesses.pop() for found in findings] or [
        domain.record(nobody, *[domain.encode(nobody)] * 2)
    ]
    adversarial, describe_changes = domain.present(records)
    extras = sorted({name for found in findings for name in found.columns if name.startswith(_EXTRA)})
    classes = problem.oracle.classes
    names = None if classes is None else pd.Series(classes).to_numpy()
    labels = (problem.label, problem.predicted, gathered("outcome", problem.predicted))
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
        adversarial=adversarial,
        extras={name.removeprefix(_EXTRA): gathered(name, np.nan) for name in extras},
        plan=[PlanEntry(step.name, step.skipped) for step in steps],
        notes=_notes(problem, unruly),
        time_limit=problem.time_limit,
        seed=seed,
        seconds=seconds,
        describe_changes=describe_changes,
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
    if isinstance(problem.goal, NearValue) and problem.goal.wrong(problem.predicted, problem.truth).any():
        notes.append(
            "Rows whose prediction is on the adversary's target as they stand count as misclassified."
        )
    if unruly.any():
        rows = np.flatnonzero(unruly)
        notes.append(
            f"Rows that break a relation as they stand: {len(rows)} ({listing(rows)}). Their witnesses obey every "
            "relation, and their lower bounds assume none."
        )
    if isinstance(problem.domain, Objects):
        notes += problem.domain.notes
    if problem.oracle.task:
        notes.append(TASK_NOTES[problem.oracle.task])
    return notes
