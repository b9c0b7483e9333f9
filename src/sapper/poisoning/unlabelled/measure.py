"""What the attacks without labels share: their options, their workers, their curve and their result."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sapper._arguments import require_count
from sapper._spread import Share, Where, require_jobs, team
from sapper._types import Array
from sapper.errors import InputError
from sapper.poisoning.baseline import DRAWS
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.threat import PoisonThreat
from sapper.threat.threat import is_number

_UNMEASURED = {"standard_error": 0.0, "error": np.nan, "collateral": np.nan}
_Figures = dict[str, float]


def check_options(threat: PoisonThreat, seed: int, time_limit: float | None, curve: int) -> None:
    """Refuse faulty arguments of `poison` or its like."""
    if not isinstance(threat, PoisonThreat):
        raise InputError(f"threat: expected a sapper.PoisonThreat, got {type(threat).__name__}")
    if time_limit is not None and not (is_number(time_limit) and time_limit >= 0):
        raise InputError(f"time_limit: expected seconds or None, got {time_limit!r}")
    require_count(seed, "seed", 0)
    require_count(curve, "curve")


@dataclass
class Run:
    """One call, from its options to its result."""

    threat: PoisonThreat
    seed: int
    time_limit: float | None
    curve: int
    n_jobs: int | None = -1
    notes: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        check_options(self.threat, self.seed, self.time_limit, self.curve)
        require_jobs(self.n_jobs)

    def admit(self, learner: str, actions: Sequence[str], settings: Sequence[str]) -> None:
        """Refuse a threat with another action, or with a setting that would be ignored."""
        if self.threat.action not in actions:
            raise InputError(f"action: for {learner}, expected {' or '.join(map(repr, actions))}")
        for name in self.threat.to_dict():
            if name not in ("action", "budget", "labels", *settings):
                raise InputError(f"{name}: it does not apply to {learner}")

    @property
    def deadline(self) -> float:
        return np.inf if self.time_limit is None else self.started + self.time_limit

    @property
    def expired(self) -> bool:
        return time.perf_counter() >= self.deadline

    def note_time(self, *, reached: bool) -> None:
        if reached:
            self.notes.append("The search reached the time limit, so a rerun may differ.")

    def team(self, attack: Any, where: Where) -> AbstractContextManager[Share]:
        """Workers that each hold `attack`. A chunk ``(function, *rest)`` gives ``function(attack, *rest)``."""
        return team(partial(_applied, attack), self.n_jobs, where)

    def sizes(self, budget: float) -> Array:
        """The curve's budgets, from 0 up. A smaller one buys the first rows of the poison, and of each random draw."""
        budgets = budget * np.arange(self.curve + 1 if budget else 1) / self.curve
        return np.unique(np.ceil(budgets - 1e-9).clip(0)) if self.threat.costs is None else budgets

    def points(self, sizes: Array, own: Sequence[_Figures], by_chance: Sequence[_Figures]) -> list[_Figures]:
        """The curve, from the poison's figures at each size, and those of the `DRAWS` at each size above 0.

        They hold `rows`, `damage` and any others. No rows are sampled, so there is no standard error.
        """
        damages = np.reshape([figures["damage"] for figures in by_chance], (-1, DRAWS)).mean(axis=1)
        points = []
        for size, figures, random in zip(sizes, own, [own[0]["damage"], *damages], strict=True):
            point = {"budget": float(size), **figures, "random": float(random)}
            points.append(point | {name: value for name, value in _UNMEASURED.items() if name not in point})
        if self.threat.budget and not by_chance:
            self.notes.append("The budget buys no row, so nothing was changed.")
        return points

    def result(self, points: list[dict[str, float]], *, method: str, **fields: Any) -> PoisonResult:
        ran = len(points) > 1
        return PoisonResult(
            y=None,
            threat=self.threat,
            regression=False,
            points=points,
            method=method if ran else "",
            plan=[{"method": method, "skipped": None, "merit": points[-1]["damage"] if ran else None}],
            examples=[],
            notes=self.notes,
            seed=int(self.seed),
            seconds=time.perf_counter() - self.started,
            **fields,
        )


def _applied(attack: Any, chunk: tuple[Any, ...]) -> Any:
    return chunk[0](attack, *chunk[1:])
