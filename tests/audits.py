"""Small audits whose answers are known, for the tests of results and reports."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import sapper


@dataclass(frozen=True)
class Scripted:
    """Offers each row with `edit(points)` applied, and proves `floor` times the cost of what worked."""

    edit: object
    floor: float = 1.0

    def unsupported(self, problem):
        return None

    def run(self, batch, rng):
        rows = batch.open_rows()
        batch.offer(rows, self.edit(batch.x[rows].copy()))
        found = rows[np.isfinite(batch.upper[rows])]
        batch.prove(found, self.floor * batch.upper[found])


def clear_first(points):
    points[:, 0] = 0
    return points


def first_is_positive(rows):
    first = rows.iloc[:, 0] if isinstance(rows, pd.DataFrame) else rows[:, [0]]
    first = first.toarray() if hasattr(first, "toarray") else np.asarray(first)
    return np.where(first.ravel().astype(float) > 0, "spam", "ham")


def audited(X, edit=clear_first, **threat):
    """Rows are spam while their first column is positive, so the cheapest evasion costs just that."""
    threat = sapper.Threat(**{"target": ["ham"], **threat})
    return sapper.audit(first_is_positive, X, None, threat, methods=[Scripted(edit)], n_jobs=1)


def bracketed(lower, upper, **threat):
    """A result with these brackets, under any threat: 0 for a misclassified row, NaN for a skipped one."""
    lower, upper, threat = np.array(lower, float), np.array(upper, float), sapper.Threat(**threat)
    evaded = np.isfinite(upper) & (upper > 0)
    safe = np.isinf(lower) | (lower > (np.inf if threat.budget is None else threat.budget))
    status = np.select(
        [np.isnan(upper), upper == 0, evaded, safe],
        ["skipped", "misclassified", "evaded", "certified"],
        "unknown",
    )
    still_open = (status == "unknown") | (evaded & (lower < upper) & (threat.budget is None))
    return replace(
        audited(np.where(evaded, upper, 1)[:, None]),
        threat=threat,
        labelled=True,
        lower=lower,
        upper=upper,
        status=status,
        exact=lower == upper,
        reason=np.where(still_open, "the time limit was reached", "").astype(object),
    )


def regression():
    X = np.arange(1.0, 5)[:, None]
    threat = sapper.Threat(deviation=3)
    return sapper.audit(
        lambda rows: 2 * rows[:, 0], X, 2 * X[:, 0], threat, methods=[Scripted(clear_first, 0)]
    )


EDGE_CASES = {
    "all safe": lambda: bracketed([np.inf] * 2, [np.inf] * 2),
    "all misclassified": lambda: bracketed([0, 0], [0, 0], budget=1),
    "all unknown": lambda: bracketed([5e-324] * 2, [np.inf] * 2),
    "budget 0": lambda: bracketed([1, 0], [np.inf, 0], budget=0),
    "one row": lambda: audited(np.array([[2.0]]), bounds=(-np.inf, np.inf)),
    "free evasion": lambda: audited(np.array([[2.0], [-1.0]]), weights=0),
    "extreme costs": lambda: audited(np.array([[1e-300], [1e-35], [1.0], [1e150]])),
    "regression": regression,
}
