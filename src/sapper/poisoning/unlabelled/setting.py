"""A table without labels as a `PoisonProblem`, whose space, prices and checks then apply as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Protocol

import numpy as np

from sapper._spread import Share
from sapper._types import Array
from sapper.errors import InputError
from sapper.models.encoder import dense
from sapper.models.model import known_categories
from sapper.models.parts import dismantle
from sapper.poisoning.baseline import DRAWS
from sapper.poisoning.compile import clean_fit, poison_space, row_prices
from sapper.poisoning.goal import Goal
from sapper.poisoning.learner import Learner, Refused, where_to_fit
from sapper.poisoning.problem import Poison, PoisonProblem
from sapper.poisoning.referee import require_sound
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.rows import Rows
from sapper.poisoning.threat import FEATURES
from sapper.poisoning.unlabelled.measure import Run
from sapper.threat.table import Table

#: The settings of a threat that apply to any table.
SETTINGS = (*FEATURES, "costs", "radius")


def unlabelled(X: Any) -> Rows:
    return Rows(X, np.zeros(X.shape[0]))


class Attack(Protocol):
    """An attack on a table without labels. Its `share` is that of `Run.team`, whose workers hold the attack."""

    @property
    def setting(self) -> "Setting": ...

    def search(self, rng: np.random.Generator, share: Share) -> Poison: ...

    def judge(self, poison: Poison) -> dict[str, float]: ...


@dataclass(frozen=True)
class Setting:
    """The adversary knows every row, so nothing is held out."""

    run: Run
    problem: PoisonProblem

    @staticmethod
    def compile(run: Run, estimator: Any, table: Table, others: Sequence[Rows | None] = ()) -> "Setting":
        if isinstance(estimator, type) or not hasattr(estimator, "fit"):
            raise InputError(f"learner: expected an estimator, got {estimator!r}")
        learner, rows = Learner(estimator, None, run.seed), unlabelled(table.like_original(table.data))
        costs, budget = row_prices(run.threat, rows, learner)
        clean = clean_fit(learner, rows)
        space = poison_space(run.threat, table, known_categories(clean.model, table), list(others))
        problem = PoisonProblem(
            *(run.threat, learner, space, Goal("reliability", True), rows, rows, rows, costs, budget, clean),
            covers=lambda some: np.ones(len(some), dtype=bool),
        )
        return Setting(run, problem)

    def transform(self, z: Array) -> Any:
        """Points as the last step of the clean pipeline is given them."""
        rows = self.problem.decode(z)
        for step in dismantle(self.problem.clean.model).steps:
            rows = step.transform(rows)
        return rows

    def embed(self, z: Array) -> Array:
        return dense(self.transform(z))

    @cached_property
    def seen(self) -> Array:
        """The training rows, embedded."""
        return self.embed(self.problem.x)

    @cached_property
    def cheapest(self) -> Array:
        """The training rows that cost least as a base."""
        return np.flatnonzero(self.problem.costs == self.problem.costs.min())

    def along(self, start: Array, end: Array, share: Array | float) -> Array:
        """Points a share of the way from `start` to `end`, with the categories of the nearer of the two."""
        share = np.asarray(share)[..., None]
        nearer = np.where(share <= 0.5, start, end)
        return np.where(self.problem.space.categorical, nearer, (1 - share) * start + share * end)

    def poison(self, base: Array, z: Array) -> Poison:
        """These bases, as near to `z` as the threat allows."""
        return Poison(base, np.zeros(len(base)), self.problem.project(base, z))

    @property
    def nothing(self) -> Poison:
        return self.poison(np.arange(0), self.problem.x[:0])

    def random(self, rng: np.random.Generator) -> Poison:
        """Rows drawn evenly from the bounds, or where those are open from the range of the training rows."""
        base, (low, high) = self.problem.spread(rng.permutation(self.problem.reachable)), self.problem.box
        return self.poison(base, rng.uniform(low, high, (len(base), len(low))))

    def refit(self, poison: Poison) -> Any:
        """A copy of the learner, fitted with the poison. Raises `Refused`."""
        problem = self.problem
        return (problem.learner.fit(problem.poisoned(poison)) if len(poison) else problem.clean).model

    def result(
        self, attack: Attack, draw: Callable[[np.random.Generator], Poison], **fields: Any
    ) -> PoisonResult:
        """Run an attack's search, check its poison against the threat, and measure it beside random draws."""
        run, problem, rng = self.run, self.problem, np.random.default_rng(self.run.seed)
        sizes = run.sizes(problem.budget if problem.count else 0)
        try:
            with run.team(attack, where_to_fit(problem.learner.estimator, problem.train.X)) as share:
                chosen = attack.search(rng, share) if problem.count else self.nothing
                run.note_time(reached=run.expired)
                draws = [draw(rng) for _ in range(DRAWS if problem.count else 0)]
                cuts = [*product(sizes, [chosen]), *product(sizes[1:], draws)]
                judged = list(share([(_checked, p[problem.affordable(p.base, size)]) for size, p in cuts]))
        except Refused as why:
            raise InputError(f"learner: it failed in a refit ({why})") from why
        points = run.points(sizes, judged[: len(sizes)], judged[len(sizes) :])
        rows, n = problem.poisoned(chosen), len(problem.train)
        base = np.full(len(rows), -1)
        base[np.arange(n, len(rows)) if problem.action == "insert" else chosen.base] = chosen.base
        name = dismantle(problem.clean.model).name
        return run.result(points, X=rows.X.copy(), base=base, learner=name, **fields)


def _checked(attack: Attack, poison: Poison) -> dict[str, float]:
    require_sound(attack.setting.problem, poison)
    return {"rows": len(poison), **attack.judge(poison)}


def joined(first: Poison, second: Poison) -> Poison:
    assert first.z is not None
    assert second.z is not None
    base = np.concatenate([first.base, second.base])
    return Poison(base, np.zeros(len(base)), np.vstack([first.z, second.z]))
