"""`sapper compare`: two saved audits side by side, and a gate on the loss between them."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from sapper._reading import why_too_large
from sapper.auditing import AuditResult
from sapper.auditing.remarks import INTERRUPTED
from sapper.cli.audit import GATES
from sapper.cli.terminal import Exit, say, show, show_json
from sapper.errors import InputError
from sapper.report import store
from sapper.report.folders import RESULT
from sapper.report.verdict import typical_cost
from sapper.report.words import number, percent, text
from sapper.threat.threat import spending_limit


def run_compare(
    paths: tuple[Path, Path], budget: float | None, fail_over: float | None, as_json: bool
) -> Exit:
    if fail_over is not None and not 0 <= fail_over <= 1:
        raise InputError(f"--fail-over: expected a share from 0 to 1, such as 0.02, got {fail_over:g}")
    if budget is not None and not budget >= 0:
        raise InputError(f"--budget: expected a number that is 0 or more, got {budget:g}")
    before, after = (_load(path.parent if path.name == RESULT else path) for path in paths)
    pair, unlike = [before, after], _unlike(before, after, budget)
    budgets = [result.threat.budget if budget is None else budget for result in pair]
    if fail_over is not None and unlike:
        raise InputError(f"--fail-over: the audits differ in {unlike}, so their figures cannot be gated")
    if fail_over is not None and budget is None and before.threat.budget is None:
        raise InputError("--fail-over: these audits have no budget; give the one to compare at as --budget")
    sides = [_side(result, own) for result, own in zip(pair, budgets)]
    found: dict[str, Any] = {"before": sides[0], "after": sides[1], "differ_in": unlike, "drop": None}
    status = Exit.DONE
    if not unlike:
        limit, total = spending_limit(budgets[0]), int(before.attacked.sum())
        (was_safe, was_broken), (safe, broken) = (_decided(result, limit) for result in pair)
        # From whole rows, so that a drop of exactly the allowance passes.
        least = (int(was_safe.sum()) + int(broken.sum()) - total) / total
        most = (total - int(was_broken.sum()) - int(safe.sum())) / total
        found |= {
            "drop": [least, most],
            "newly_broken": np.flatnonzero(was_safe & broken).tolist(),
            "newly_safe": np.flatnonzero(was_broken & safe).tolist(),
        }
        if fail_over is not None:
            undecided = Exit.GATE_FAILED if least > fail_over else Exit.GATE_UNDECIDED
            status = Exit.DONE if most <= fail_over else undecided
            found["gate"] = {"fail_over": fail_over, "outcome": GATES[status]}
    if as_json:
        show_json(found)
    else:
        show(*_table(sides), "")
        say(*_sentences(found, pair))
    return status


def _load(folder: Path) -> AuditResult:
    """Only the document is read, so the size of the witnesses does not matter."""
    if os.path.isfile(path := folder / RESULT) and (why := why_too_large(path)):
        raise InputError(f"{path}: {why}")
    return store.load_figures(folder)


def _unlike(before: AuditResult, after: AuditResult, budget: float | None) -> str:
    """What keeps the two from answering one question, as far as saved audits show."""
    if not np.array_equal(before.attacked, after.attacked) or before.labelled != after.labelled:
        return "their rows"
    if before.labelled and list(map(str, before.label)) != list(map(str, after.label)):
        return "their labels"
    one, other = (result.threat.to_dict() for result in (before, after))
    names = [name for name in one | other if one.get(name) != other.get(name)]
    names = [name for name in names if name != "budget" or budget is None]
    return f"the threat's {', '.join(names)}" if names else ""


def _decided(result: AuditResult, limit: float) -> tuple[Any, Any]:
    """The rows that are proved safe within the limit, and those that are broken or wrong."""
    limit = min(limit, np.finfo(float).max)
    return result.lower > limit, result.upper <= limit


def _side(result: AuditResult, budget: float | None) -> dict[str, Any]:
    typical = typical_cost(result)
    return {
        "model": result.model,
        "attacked": int(result.attacked.sum()),
        "clean_accuracy": result.clean_accuracy,
        "typical_cost": None if typical is None else [typical.lower, typical.upper],
        "budget": None if budget is None or np.isinf(budget) else float(budget),
        "robust_accuracy": list(result.robust_accuracy(budget)),
    }


def _table(sides: list[dict[str, Any]]) -> list[str]:
    names = ["", "Model", "Rows attacked", "Budget", "Clean accuracy", "Robust accuracy, proved"]
    columns = [[*names, "Robust accuracy, at most", "Typical evasion cost"]]
    for head, side in zip(("Before", "After"), sides):
        budget, cost = side["budget"], side["typical_cost"]
        shares = map(percent, (side["clean_accuracy"], *side["robust_accuracy"]))
        column = [head, text(side["model"], 36), f"{side['attacked']:,}"]
        column += ["none" if budget is None else number(budget, 6), *shares]
        columns.append([*column, "none found" if cost is None else _range(*map(number, cost))])
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns)]


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _sentences(found: dict[str, Any], pair: list[AuditResult]) -> list[str]:
    lines = [
        f"The {which} audit was interrupted, and its unfinished rows count as unknown."
        for which, result in zip(("first", "second"), pair)
        if (result.reason == INTERRUPTED).any()
    ]
    if found["differ_in"]:
        return [*lines, f"The audits differ in {found['differ_in']}, so their figures are not like for like."]
    change = _range(*(f"{-100 * drop + 0.0:+.4g}" for drop in reversed(found["drop"])))
    lines += [
        f"Robust accuracy changed by {change} percentage points.",
        f"Rows proved safe before and broken now: {len(found['newly_broken']):,}. "
        f"The other way: {len(found['newly_safe']):,}.",
    ]
    if gate := found.get("gate"):
        lines.append(f"Gate {gate['outcome']}: it may fall by {number(100 * gate['fail_over'], 10)} points.")
    return lines
