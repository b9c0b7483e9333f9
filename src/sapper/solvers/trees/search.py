"""Depth-first branch and bound over boxes, for one row and one route."""

from collections.abc import Callable

import numpy as np
from numba import int64

from sapper.solvers.trees.bound import (
    OFTEN,
    best_paths,
    choose_split,
    discard_branches,
    discard_moves,
    lay_chains,
    tighten,
)
from sapper.solvers.trees.box import collapse, open_box, prune, restrict, undo
from sapper.solvers.trees.greedy import improve, keep, set_span
from sapper.solvers.trees.state import BASE, MAX_DEPTH, Found, Levels, Row, Trees, Workspace, kernel

FINISHED, IMPROVED, STOPPED = range(3)
_CLOCK_EVERY = 3e5  # units of work, each a nanosecond or two


@kernel
def ceiling(found: Found, budget: float) -> float:
    """The cost below which a point is still of interest. The margin is for the order of additions."""
    return min(budget, min(found.costs[0], found.costs[-1]) * (1 - 1e-11))


@kernel
def _standing(n_values: int, row: Row, levels: Levels, depth: int) -> tuple[float, int, bool]:
    """How far the base is from its worst margin; which that is; whether even the best leaves fall short."""
    worst, which, hopeless = -np.inf, 0, False
    for m in range(len(row.need)):
        total = levels.settled[depth, m]
        hopeless = hopeless or total + best_paths(n_values, row.hoped[m], levels, depth, 0.0) < row.need[m, 0]
        for t in range(levels.start[depth, 1], levels.start[depth + 1, 1]):
            node = levels.roots[t]
            while node >= n_values:
                node = int64(levels.nodes[1, levels.start[depth, 0] + node - n_values])
            total += row.hoped[m, node]
        if row.need[m, 0] - total > worst:
            worst, which = row.need[m, 0] - total, m
    return worst, which, hopeless


@kernel
def search(
    trees: Trees, space: Workspace, budget: float, enough: float, clock: Callable[[], float], deadline: float
) -> int:
    """Look at every point that costs less than the budget and than the best evasion so far.

    Returns FINISHED when all have been ruled out or recorded, IMPROVED as soon as an evasion costs less than
    `enough`, and STOPPED at the deadline or when the workspace is full.
    """
    row, box, levels, dual, found, greedy, branch = space
    point, cells, n_values = greedy.point, box.cells, trees.n_values
    set_span(trees, row, greedy.span, budget)
    open_box(trees, row, box, greedy.span, budget)
    depth, replaces, rate, work, clock_due, guess_due = (
        0,
        False,
        0.0,
        0.0,
        _CLOCK_EVERY,
        5000.0 * row.roots[-1],
    )
    while True:
        if work > clock_due:
            clock_due = work + _CLOCK_EVERY
            if clock() > deadline:
                return STOPPED
        if depth >= MAX_DEPTH or levels.start[depth, 0] + len(trees.split) > levels.nodes.shape[1]:
            return STOPPED
        spent, gap = 0.0, -1.0
        for f in range(len(point)):
            point[f] = cells[3 * f + BASE]
            if point[f] != row.home[f]:
                spent = max(spent, row.cost[point[f]]) if row.by_max else spent + row.cost[point[f]]
        if spent < budget:
            work += 4 * prune(trees, row, cells, levels, depth, spent, budget) + 200
            if replaces:  # the level above has no other side left to serve
                collapse(levels, depth)
        depth -= replaces
        n_nodes, lack, m, hopeless = levels.start[depth + 1, 0] - levels.start[depth, 0], 1.0, 0, True
        if spent < budget:
            lack, m, hopeless = _standing(n_values, row, levels, depth)
        best = found.costs[0]
        if lack <= 0:
            keep(trees, row, found, point)
        if n_nodes and not hopeless and spent < ceiling(found, budget):
            spare = min(budget - spent, 1e300)
            lay_chains(trees, row, cells, levels, dual, depth, 0.0 if row.by_max else 1 / max(spare, 1e-300))
            gap, rate, rounds = tighten(
                n_values, row, levels, dual, depth, m, min(rate * spare, 1e9), 20 if depth or replaces else 60
            )
            if np.isnan(gap):  # proves nothing
                return STOPPED
            rate, work = rate / spare, work + 2.0 * rounds * (n_nodes + 100)
        guessing = gap >= 0 and work > guess_due
        if guessing:  # now and then, start a local search from the moves that the bound favours
            guess_due = 1.2 * work + 5000.0 * row.roots[-1]
            for e in range(dual.chains[0, dual.slots[-1]]):
                if dual.entries[1, e] >= 0 and dual.by_slot[OFTEN, dual.entries[0, e]] > 0.5:
                    point[trees.owner[dual.entries[1, e]]] = dual.entries[1, e]
        if guessing or (found.costs[0] < best and found.costs[0] > 0):
            improve(trees, row, found, greedy, min(budget, best), best, work > 1e6)
        if found.costs[0] < enough:
            return IMPROVED
        budget = ceiling(found, budget)

        if gap >= 0:
            discard_branches(n_values, row.hoped[m], levels, dual, depth, gap)
            discard_moves(trees, row, box, dual, gap)
            s = choose_split(levels, dual, depth)  # without one, the narrowed box is looked at again
            branch[depth, 0], branch[depth, 1], branch[depth, 2] = s, box.trail[-1, 0], rate
            replaces = s < 0
        elif depth == 0:
            return FINISHED
        else:
            depth, replaces = depth - 1, True
            s, rate = int64(branch[depth, 0]), branch[depth, 2]
            undo(box, int64(branch[depth, 1]))
        if s >= 0:  # far side first
            restrict(trees, row, box, s, not replaces)
        depth += 1
