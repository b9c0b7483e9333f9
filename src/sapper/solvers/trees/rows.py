"""The compiled loop over rows: set each one up, share out its time, and hand back what was found."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import int64

from sapper._jit import cached
from sapper._types import Array
from sapper.solvers.trees.greedy import improve
from sapper.solvers.trees.moves import Starts, Terrain, fill_moves
from sapper.solvers.trees.search import FINISHED, IMPROVED, ceiling, search
from sapper.solvers.trees.state import DEAD, MAX_TIES, Row, Trees, Workspace, kernel

_PAUSE = 0.2  # seconds between returns to Python, where Ctrl-C is heard
_MAIN_SHARE = 0.9  # of a row's time, before it settles for raising the lower bound


class Goals(NamedTuple):
    """The forest's scores, and by row, route and margin what they must do. Routes that are not open come last."""

    roots: Array
    affects: Array
    values: Array
    value_error: Array
    n_routes: Array
    plus: Array
    minus: Array
    need: Array


class Orders(NamedTuple):
    squared: bool
    limit: float  # only cheaper points matter
    first_will_do: bool
    certify: bool
    seconds: Array


class Report(NamedTuple):
    """By row: the cost below which every evasion is among its candidates, and the time taken. Then the candidates."""

    lower: Array
    seconds: Array
    owner: Array
    cost: Array
    values: Array


@kernel
def _set_row(trees: Trees, row: Row, home: Array, squared: bool) -> None:
    for f in range(len(home)):
        row.home[f] = home[f]
        for way in range(2):
            reachable = -1
            for i in range(
                home[f] - trees.first_cell[f]
                if way
                else trees.first_cell[f + 1] - 1 - max(home[f], trees.first_cell[f])
            ):
                c = trees.first_cell[f] + i if way else trees.first_cell[f + 1] - 1 - i
                row.cost[c] *= row.cost[c] if squared else 1.0
                reachable = row.outward[c] = c if row.cost[c] < np.inf else reachable


@kernel
def _set_route(goals: Goals, row: Row, i: int, r: int) -> None:
    plus, minus, count = goals.plus[i, r], goals.minus[i, r], 0
    for t in range(len(goals.roots)):
        matters = False
        for m in range(len(plus)):
            matters = matters or goals.affects[t, plus[m]] or goals.affects[t, minus[m]]
        row.roots[count] = goals.roots[t]
        count += matters
    row.roots[-1] = count
    for m in range(len(plus)):
        row.need[m, 0], row.need[m, 1] = goals.need[i, r, m, 0], goals.need[i, r, m, 1]
        for v in range(len(goals.values)):
            margin = goals.values[v, plus[m]] - goals.values[v, minus[m]]
            error = goals.value_error[v, plus[m]] + goals.value_error[v, minus[m]]
            row.hoped[m, v], row.feared[m, v] = margin + error, margin - error
        row.hoped[m, len(goals.values)] = DEAD


@kernel
def _solve_row(
    trees: Trees,
    goals: Goals,
    space: Workspace,
    orders: Orders,
    i: int,
    clock: Callable[[], float],
    started: float,
) -> float:
    """Search all the row's routes. Returns the cost below which nothing was left unseen."""
    row, found, n_routes = space.row, space.found, goals.n_routes[i]
    for f in range(len(row.home)):
        space.greedy.point[f] = row.home[f]
    current = int64(0)
    _set_route(goals, row, i, current)
    improve(trees, row, found, space.greedy, orders.limit, np.inf, np.bool_(False))
    # First go for the whole answer. If time runs short, climb towards it from below instead.
    lower, budget, end = 0.0, orders.limit, started + orders.seconds[i]
    deadline = started + orders.seconds[i] * (_MAIN_SHARE if orders.certify else 1.0)
    while not (orders.first_will_do and found.costs[0] < orders.limit):
        r, outcome = int64(0), FINISHED
        while r < n_routes and outcome == FINISHED:
            if r != current:
                _set_route(goals, row, i, r)
            current, budget = r, ceiling(found, budget)
            # A much cheaper evasion is worth a fresh start, with branching chosen for the smaller budget.
            outcome = search(
                trees, space, budget, budget * (1.0 if orders.first_will_do else 0.9), clock, deadline
            )
            r += outcome == FINISHED
            if outcome == IMPROVED and not orders.first_will_do:
                outcome = FINISHED
        top = ceiling(found, orders.limit)
        lower = min(budget, top) if outcome == FINISHED else min(lower, top)
        if lower >= top or not orders.certify or (outcome != FINISHED and deadline == end):
            break
        deadline, cheapest = end, np.inf
        for cost in row.cost:
            cheapest = cost if lower < cost < cheapest else cheapest
        budget = min(
            max(lower * 1.3, top / 4) if top < np.inf else max(2 * lower, cheapest * 1.001), (lower + top) / 2
        )
        budget = top if budget > 0.95 * top else budget
        if clock() > end:
            break
    return lower


@cached("solvers/trees/*.py", "models/forest_kernels.py", "threat/space.py", _nrt=False)
def solve_rows(
    trees: Trees,
    terrain: Terrain,
    starts: Starts,
    goals: Goals,
    space: Workspace,
    orders: Orders,
    report: Report,
    value: Array,
    first: int,
    clock: Callable[[], float],
) -> tuple[int, int]:
    """Solve rows from `first` on, until it is time to pause. Returns the next row and the number of candidates."""
    row, found, count = space.row, space.found, 0
    began = now = clock()
    for i in range(int64(first), len(starts.x)):
        if now > began + _PAUSE or count + MAX_TIES >= len(report.owner):
            return i, count
        fill_moves(terrain, starts, i, row.cost, value)
        _set_row(trees, row, starts.home[i], orders.squared)
        for k in range(len(found.costs)):
            found.costs[k] = np.inf
        report.lower[i] = _solve_row(trees, goals, space, orders, i, clock, now)
        for k in range(MAX_TIES + 1):
            if found.costs[k] < (found.costs[0] if k else np.inf):
                report.owner[count], report.cost[count] = i, found.costs[k]
                for f in range(len(row.home)):
                    cell = found.points[k, f]
                    report.values[count, f] = starts.x[i, f] if cell == row.home[f] else value[cell]
                count += 1
        before, now = now, clock()
        report.seconds[i] = now - before
    return len(starts.x), count
