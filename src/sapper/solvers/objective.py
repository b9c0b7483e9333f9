"""The linear solver, for the objectives that want more than the cheapest evasion."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sapper._types import Array
from sapper.errors import InputError
from sapper.models.linear import Linear
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.problem.steps import cheapest_move
from sapper.solvers.frontier import Frontier, Reached, penalty_of, why_no_frontier
from sapper.solvers.margins import Margin

#: A margin this many times what the rows' ranges can add counts as one that grows without end.
_ENDLESS = 1e6


@dataclass(frozen=True)
class LinearObjective:
    """The best evasion of a linear or naive Bayes model for the least-score and trade-off objectives.

    It solves problems 4.6 and 4.10 of Vorobeychik and Kantarcioglu, "Adversarial Machine Learning" (2018), over the
    points that evade, under every norm and every constraint but relations. It searches the margin, and asks the
    least-cost solver for each. That is exact for continuous features, and for discrete ones unless 200 margins or
    the time do not suffice. It proves nothing about the least cost.
    """

    optimises: ClassVar[bool] = True

    def unsupported(self, problem: Problem) -> str | None:
        core = problem.core
        if not isinstance(core, Linear) or core.rule.kind == "duels":
            return "the model's scores are not linear or naive Bayes"
        routes = problem.goal.routes(core.rule, np.unique(problem.truth[problem.attacked]))
        several = "an evasion needs several margins at once" if routes[0].plus.shape[1] > 1 else None
        return why_no_frontier(problem) or several

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        problem, rows = batch.problem, batch.hopeful_rows()
        core, deadline = problem.core, time.perf_counter() + batch.seconds_left(rows).sum()
        assert isinstance(core, Linear)
        # The budget's tolerance is for sums of steps and prices, and no licence for a continuous move to overspend.
        penalty = penalty_of(problem, exact_budget=problem.space.continuous and problem.space.norm != "l0")
        for route in problem.goal.routes(core.rule, batch.truth[rows]):
            own = np.flatnonzero(route.valid)
            margin = Margin.of(core, batch.x[rows[own]], route.take(own), 0)
            frontier = _searched(problem, margin, penalty, deadline)
            for row in batch.rows[rows[own]][frontier.margin > frontier.high / 2]:
                raise InputError(
                    f"objective: for row {row} it falls without end; give the features bounds"
                    + (", set a budget or raise trade_off" if problem.threat.budget is None else "")
                )
            found = np.isfinite(frontier.value)
            batch.offer(rows[own[found]], frontier.z[found])


def _searched(
    problem: Problem, margin: Margin, penalty: Callable[[Array], Array], deadline: float
) -> Frontier:
    space, x, terms = problem.space, margin.x, margin.terms()
    budget = np.inf if problem.threat.trade_off else problem.limit

    def cheapest(rows: Array, wanted: Array) -> Reached:
        curvature = None if terms.curvature is None else terms.curvature[rows]
        need = wanted - terms.start[rows]
        move = cheapest_move(space, x[rows], terms.gain[rows], need, curvature=curvature, budget=budget)
        return Reached(move.z, margin.take(rows).value(move.z), move.cost, move.lower)

    width = np.where(space.most > space.least, space.most - space.least, 1)[space.slot_feature]
    scale = np.abs(terms.start) + np.abs(terms.gain) @ width
    grain = 4 * margin.error(x) + 1e-9 * scale
    frontier = Frontier(cheapest, penalty, grain, _ENDLESS * scale, grain, x.copy(), deadline)
    convex = space.continuous and space.norm != "l0" and terms.curvature is None
    (frontier.section if convex else frontier.branch)()
    return frontier
