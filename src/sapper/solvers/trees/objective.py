"""The tree solver, for the objectives that want more than the cheapest evasion."""

import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sapper._types import Array
from sapper.models.forest import Forest
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.solvers.frontier import Frontier, Reached, penalty_of, why_no_frontier
from sapper.solvers.trees.solver import solve

_SHARE = 0.7  # of the time; the rest is left to later methods
_SHARE_OF_A_PROBE = 0.15


@dataclass(frozen=True)
class TreeObjective:
    """The best evasion of a tree ensemble for the least-score and trade-off objectives.

    It searches the margin, and asks `TreeSolver` for the cheapest point that reaches each. That is exact unless 200
    margins or the time do not suffice. For a forest of three or more classes it finds the greatest lead in votes, which
    need not be the greatest in log-probability. It proves nothing about the least cost.
    """

    optimises: ClassVar[bool] = True

    def unsupported(self, problem: Problem) -> str | None:
        return (
            why_no_frontier(problem)
            if isinstance(problem.core, Forest)
            else "the model is not a tree ensemble"
        )

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        problem, rows = batch.problem, batch.hopeful_rows()
        forest, rows = problem.core, rows[batch.seconds_left(rows) > 0]
        assert isinstance(forest, Forest)
        if not rows.size:
            return
        x, routes = batch.x[rows], problem.goal.routes(forest.rule, batch.truth[rows])

        def cheapest(which: Array, wanted: Array) -> Reached:
            frozen, trades = np.zeros(x[which].shape, dtype=bool), bool(problem.threat.trade_off)
            lower, owner, cost, z = solve(
                batch, rows[which], frozen, _SHARE_OF_A_PROBE, beyond=wanted, least=trades
            )
            found = Reached(x[which], np.full(len(which), -np.inf), np.full(len(which), np.inf), lower)
            if owner.size:
                batch.offer(rows[which[owner]], z)
                scores, own = forest.scores(z), [route.take(which[owner]) for route in routes]
                margin = np.max(
                    [np.where(r.valid, r.margins(scores).min(axis=1), -np.inf) for r in own], axis=0
                )
                order = np.lexsort((cost, -margin))
                reached, first = np.unique(owner[order], return_index=True)
                for kept, new in zip(found, (z, margin, cost)):
                    kept[reached] = new[order[first]]
            return found

        swing = 2 * (len(forest.roots) * np.abs(forest.values).max() + np.abs(forest.bias).max())
        high = swing + np.max([np.abs(route.offset).max(axis=1) for route in routes], axis=0)
        grain = 8 * forest.error(x).max(axis=1) + 1e-9 * high
        deadline = time.perf_counter() + _SHARE * batch.seconds_left(rows).sum()
        Frontier(
            cheapest, penalty_of(problem, exact_budget=False), grain, high, grain, x.copy(), deadline
        ).branch()
