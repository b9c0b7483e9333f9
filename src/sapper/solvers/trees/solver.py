"""The tree solver, as a method of the audit."""

import ctypes
import time
from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.models.forest import Forest
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.problem.repair import repair

# Compiled code cannot read a clock by itself, and this one runs no Python code that Ctrl-C could interrupt.
_CLOCK = ctypes.CFUNCTYPE(ctypes.c_double)(time.perf_counter)
_SHAVE = 1 - 1e-11  # the kernels add costs in another order than the referee
_FREEZING_ROUNDS = 3


@dataclass(frozen=True)
class TreeSolver:
    """The cheapest evasion of a tree ensemble, in any norm: exact, and anytime.

    It solves the problem of Kantchelian, Tygar and Joseph, "Evasion and hardening of tree ensemble
    classifiers" (2016), but not with their integer program. A local search finds a witness, and branch and
    bound over boxes, pruned by a Lagrangian relaxation of that program, finds the cheapest and proves it.

    Bounds ignore relations. When the cheapest point breaks one, the solver looks for a witness that leaves the
    features of that relation alone, and the row stays open for `Milp`.
    """

    def unsupported(self, problem: Problem) -> str | None:
        if problem.threat.access != "white-box":
            return "it needs white-box access"
        return None if isinstance(problem.core, Forest) else "the model is not a tree ensemble"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        problem, rows = batch.problem, batch.open_rows()
        rows = rows[batch.seconds_left(rows) > 0]
        if not rows.size:
            return
        frozen = np.zeros((len(rows), problem.space.size), dtype=bool)
        lower, owner, cost, z = solve(
            batch, rows, frozen, share=0.5 if problem.rules or problem.goal.loose else 1.0
        )
        answer = batch.ask(rows[owner], z, scores=False)
        # A candidate that the model itself turned down was a tie that rounding decided against.
        standing = answer.evades | answer.refused | ~answer.asked
        np.minimum.at(lower, owner[standing], cost[standing])
        batch.prove(rows, lower * _SHAVE)
        if problem.goal.loose and (again := np.intersect1d(rows, batch.open_rows())).size:
            _, which, _, far = solve(batch, again, frozen[: len(again)], share=0.25, sure=True)
            batch.offer(again[which], far)
        for _ in range(_FREEZING_ROUNDS if problem.rules else 0):
            broken = problem.rules.broken(z)
            faulty = broken.any(axis=1)
            batch.offer(rows[owner[faulty]], repair(problem.rules, batch.x[rows[owner[faulty]]], z[faulty]))
            np.logical_or.at(frozen, owner, broken @ problem.rules.features)
            again = np.intersect1d(owner[faulty], np.flatnonzero(np.isin(rows, batch.open_rows())))
            if not again.size:
                return
            rows, frozen = rows[again], frozen[again]
            _, owner, _, z = solve(batch, rows, frozen, share=0.1)
            batch.offer(rows[owner], z)


def solve(
    batch: Batch,
    rows: Array,
    frozen: Array,
    share: float,
    *,
    sure: bool = False,
    beyond: Array | float = 0.0,
    least: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """Run the kernel, with `frozen` features kept as they are, for a share of each row's remaining time.

    With `sure`, it aims at the goal's sure routes, and with `beyond`, at margins of that much; neither proves anything
    about evasions. With `least`, it looks for the cheapest point even where any within the budget would do.

    Returns for each row the cost below which every evasion is as good as one of its candidates; and for each
    candidate its row's position, its cost and its point.
    """
    from sapper.solvers.trees.moves import starts_of, terrain_of
    from sapper.solvers.trees.rows import Goals, Orders, Report, solve_rows
    from sapper.solvers.trees.state import MAX_TIES, trees_of, workspace

    problem, forest, x = batch.problem, batch.problem.core, batch.x[rows]
    assert isinstance(forest, Forest)
    (trees, roots), terrain, starts = trees_of(forest), terrain_of(forest), starts_of(forest, x)
    for end in (starts.low, starts.high):
        np.copyto(end, starts.x, where=frozen[:, forest.features])
    goals = Goals(
        roots,
        forest.affects,
        forest.values,
        forest.value_error,
        *_routes(problem, forest, x, batch.truth[rows], sure, beyond),
    )
    space = workspace(trees, len(roots), goals.plus.shape[2], problem.space.norm == "linf")
    power = 2 if problem.space.norm == "l2" else 1
    limit = (
        max(float(np.float64(min(problem.limit, 1e150)) * (1 + 1e-9)) ** power, 1e-280)
        if problem.limit < np.inf
        else np.inf
    )
    orders = Orders(
        power == 2,
        limit,
        limit < np.inf and not least,
        bool(problem.certify),
        share * batch.seconds_left(rows),
    )
    room = len(rows) + 2 * MAX_TIES
    lower, seconds = np.zeros((2, len(rows)))
    report = Report(
        lower, seconds, np.zeros(room, np.int64), np.zeros(room), np.zeros((room, len(forest.features)))
    )
    found, done, value = [], 0, np.zeros(len(forest.top))
    while done < len(rows):
        done, count = solve_rows(trees, terrain, starts, goals, space, orders, report, value, done, _CLOCK)
        found.append([part[:count].copy() for part in (report.owner, report.cost, report.values)])
    batch.spent[rows] += seconds
    owner, cost, values = map(np.concatenate, zip(*found))
    z = x[owner]
    z[:, forest.features] = values
    lower, cost = (np.where(squares < 1e-290, 0, squares) ** (1 / power) for squares in (lower, cost))
    return lower, owner, cost, z


def _routes(
    problem: Problem, forest: Forest, x: Array, truth: Array, sure: bool, beyond: Array | float
) -> tuple[Array, Array, Array, Array]:
    """Each row's number of routes; and, nearest route first, the scores to compare and what the leaves must add."""
    routes, shape = problem.goal.routes(forest.rule, truth, sure=sure), (len(x), len(forest.bias))
    bias, bias_error = np.broadcast_to(forest.bias, shape), np.broadcast_to(forest.bias_error, shape)
    need = np.array([-r.margins(bias)[..., None] + r.error(bias_error)[..., None] * [-1, 1] for r in routes])
    need = need + np.reshape(beyond, (-1, 1, 1))
    need = np.where(np.array([r.strict for r in routes])[..., None], np.nextafter(need, np.inf), need)
    valid = np.array([r.valid for r in routes])
    scores = forest.scores(x) if len(routes) > 1 else bias
    order = np.argsort(np.where(valid, [-r.margins(scores).min(axis=1) for r in routes], np.inf), axis=0).T
    plus, minus = np.array([r.plus for r in routes]), np.array([r.minus for r in routes])
    plus, minus, need = (
        np.ascontiguousarray(a[order, np.arange(len(x))[:, None]]) for a in (plus, minus, need)
    )
    return valid.sum(axis=0), plus, minus, need
