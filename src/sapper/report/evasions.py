"""What the witnesses of an audit have in common, and a few of them in full."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.auditing import AuditResult
from sapper.report.words import distinct, number, text


@dataclass(frozen=True)
class FeatureUse:
    """How evasions use one feature. The shares are of all evasions; `swapped` is for a category."""

    name: str
    raised: float
    lowered: float
    swapped: float
    direction: str
    typical: str

    @property
    def share(self) -> float:
        return self.raised + self.lowered + self.swapped


@dataclass(frozen=True)
class Example:
    """One witness. `cells` holds (feature, before, after, change), dearest first; `more` were left out."""

    row: int
    index: str | None
    before: str
    after: str
    cost: str
    cheapest: bool
    cells: list[tuple[str, str, str, str]]
    more: int


def by_cost(result: AuditResult) -> Array:
    """The evaded rows, cheapest first."""
    evaded = np.flatnonzero(result.status == "evaded")
    return evaded[np.argsort(result.upper[evaded], kind="stable")]


def sample(result: AuditResult, cells: int = 2**20) -> Array:
    """The evaded rows or, if their cells are too many to tally quickly, some spread evenly over the costs."""
    rows = by_cost(result)
    most = max(cells // result.adversarial.shape[1], 50)
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(np.intp)]


def vanishing_share(changes: pd.DataFrame) -> float:
    """The share of these evasions that only nudge numbers: off zero, or by float32's last digits."""
    numeric = changes["change"].notna()
    before = changes["before"].where(numeric, 0.0).to_numpy(dtype=float)
    tiny = changes["change"].abs() < np.clip(3e-7 * np.abs(before), 1e-20, 1e-3)
    return float(tiny.groupby(changes["row"]).all().mean()) if len(changes) else 0.0


def feature_uses(result: AuditResult, changes: pd.DataFrame, most: int = 12) -> list[FeatureUse]:
    """The features that the most evasions change; among equals, those on which they spend the most."""
    groups, n = changes.groupby("feature", sort=False), changes["row"].nunique()
    ranked = groups["cost"].agg(["size", "sum"]).sort_values(["size", "sum"], ascending=False)
    uses = []
    for name in ranked.index[:most]:
        cells = groups.get_group(name)
        change = cells["change"]
        up, down, swapped = int((change > 0).sum()), int((change < 0).sum()), int(change.isna().sum())
        if swapped:
            targets = cells["after"].value_counts()
            direction = "swapped"
            typical = f"{'to' if len(targets) == 1 else 'most often to'} “{text(targets.index[0])}”"
        else:
            direction = _direction(up, down)
            typical = f"by {number(change.abs().quantile(0.5, interpolation='lower'))}"
        uses.append(FeatureUse(_feature(result, name), up / n, down / n, swapped / n, direction, typical))
    return uses


def examples(result: AuditResult, each: int = 2) -> dict[str, list[Example]]:
    """The cheapest witnesses, and those around the median cost, under a title for each kind."""
    rows = by_cost(result)
    start = max((len(rows) - 1) // 2, each)
    chosen = {"Typical": rows[start : start + each], "Cheapest": rows[:each]}
    return {
        title: [_example(result, int(row)) for row in group] for title, group in chosen.items() if len(group)
    }


def _example(result: AuditResult, row: int, most: int = 6) -> Example:
    changes = result.changes([row]).sort_values("cost", ascending=False, kind="stable")
    shown = changes[["feature", "before", "after", "change"]].head(most)
    cells = [
        (_feature(result, name), *distinct(before, after), _signed(change))
        for name, before, after, change in shown.itertuples(index=False)
    ]
    index = text(result.adversarial.index[row]) if isinstance(result.adversarial, pd.DataFrame) else str(row)
    before, after = distinct(result.predicted[row], result.outcome[row])
    return Example(
        row=row,
        index=None if index == str(row) else index,
        before=before,
        after=after,
        cost=number(result.upper[row]),
        cheapest=bool(result.exact[row]),
        cells=cells,
        more=len(changes) - len(cells),
    )


def _direction(up: int, down: int) -> str:
    word = "raised" if up > down else "lowered"
    if not min(up, down):
        return word
    return f"mostly {word}" if max(up, down) >= 3 * min(up, down) else "either way"


def _signed(change: float) -> str:
    return "" if np.isnan(change) else "+" * (change > 0) + number(change)


def _feature(result: AuditResult, name: Any) -> str:
    unnamed = not isinstance(result.adversarial, pd.DataFrame) and name.isdigit()
    return f"column {name}" if unnamed else text(name)
