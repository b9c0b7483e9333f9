"""Find cheap evasions by moving one feature at a time, and keep the best. Points here are cells by feature."""

import numpy as np
from numba import int64

from sapper._types import Array
from sapper.solvers.trees.box import is_left
from sapper.solvers.trees.state import MAX_TIES, Found, Greedy, Row, Trees, kernel


@kernel(forceinline=True)
def _child(trees: Trees, n: int, cell: int) -> int:
    s = int64(trees.split[n])
    if cell < 0:
        return int64(trees.children[n, 1 - trees.missing_left[n]])
    return int64(trees.children[n, 1 - (cell <= s if s < trees.first_cell[-1] else is_left(trees, s, cell))])


@kernel
def shortfall(trees: Trees, row: Row, point: Array) -> tuple[float, int, int]:
    """By how much a point misses its worst margin, which that is, and a mark of the leaves that it reaches.

    Rounding is taken to go against the point, so at 0 or less it surely evades.
    """
    worst, which, mark = -np.inf, 0, 0
    for m in range(len(row.need)):
        total = 0.0
        for t in range(row.roots[-1]):
            node = row.roots[t]
            while node >= trees.n_values:
                n = node - trees.n_values
                node = _child(trees, n, point[trees.owner[trees.split[n]]])
            total += row.feared[m, node]
            mark = ((mark ^ (mark >> 29)) + node + row.roots[t]) * 6364136223846793005
        if row.need[m, 1] - total > worst:
            worst, which = row.need[m, 1] - total, m
    return worst, which, mark


@kernel
def keep(trees: Trees, row: Row, found: Found, point: Array) -> None:
    """Record a point that evades unless rounding goes against it, if it beats what is there."""
    cost, place = 0.0, 0
    for f in range(len(point)):
        if point[f] != row.home[f]:
            cost = max(cost, row.cost[point[f]]) if row.by_max else cost + row.cost[point[f]]
    lack, _, mark = shortfall(trees, row, point)
    if lack > 0:  # ties that reach the same leaves share their fate
        place, known = 1, False
        for i in range(1, MAX_TIES + 1):
            if not known:
                known = found.marks[i] == mark and found.costs[i] < np.inf
                place = i if known or found.costs[i] > found.costs[place] else place
        if not known:
            found.costs[-1] = min(found.costs[-1], max(cost, found.costs[place]))
    if cost < found.costs[place]:
        found.costs[place], found.marks[place] = cost, mark
        for f in range(len(point)):
            found.points[place, f] = point[f]


@kernel
def set_span(trees: Trees, row: Row, span: Array, budget: float) -> None:
    """Note each feature's outermost cells that cost less than the budget; none for a missing one."""
    for f in range(len(row.home)):
        low, high = row.home[f], row.home[f] if row.home[f] >= 0 else -2
        while 0 <= high < trees.first_cell[f + 1] - 1 and row.outward[high + 1] >= 0:
            if not row.cost[row.outward[high + 1]] < budget:
                break
            high = row.outward[high + 1]
        while (
            low > trees.first_cell[f]
            and row.outward[low - 1] >= 0
            and row.cost[row.outward[low - 1]] < budget
        ):
            low = row.outward[low - 1]
        span[f, 0], span[f, 1], span[f, 2], span[f, 3] = low, high, low, high


@kernel
def _gains(trees: Trees, row: Row, greedy: Greedy, m: int) -> None:
    """For each cell in the span: how moving its feature there, and nothing else, would change margin `m`."""
    point, span, gain, pending, touched = greedy
    n_values, values, n_cells = trees.n_values, row.feared[m], trees.first_cell[-1]
    for f in range(len(point)):
        for c in range(span[f, 0], span[f, 1] + 1):
            gain[c] = 0.0
    for t in range(row.roots[-1]):
        # Each entry is a node, and the run of one feature's cells that gets there. The first is the point's own path.
        pending[0, 0], pending[0, 1] = row.roots[t], -1
        top, n_touched, here = 1, 0, 0.0
        while top:
            top -= 1
            node, moved, low, high = pending[top, 0], pending[top, 1], pending[top, 2], pending[top, 3]
            while node >= n_values:
                n = node - n_values
                s = int64(trees.split[n])
                f = int64(trees.owner[s])
                cell = low if f == moved else point[f]
                node = _child(trees, n, cell)
                first, last = (low, high) if f == moved else (span[f, 2], span[f, 3])
                if first >= last or (moved >= 0 and f != moved):
                    continue
                start = end = cell  # the run around `cell` that goes the same way
                if s < n_cells:
                    start, end = (first, min(last, s)) if cell <= s else (max(first, s + 1), last)
                while s >= n_cells and end < last and _child(trees, n, end + 1) == node:
                    end += 1
                while s >= n_cells and start > first and _child(trees, n, start - 1) == node:
                    start -= 1
                for side in range(2):
                    pending[top, 0], pending[top, 1] = n + n_values, f
                    pending[top, 2], pending[top, 3] = (end + 1, last) if side else (first, start - 1)
                    top += pending[top, 2] <= pending[top, 3]
                if f == moved:
                    high = end
                else:
                    span[f, 2], span[f, 3], touched[n_touched] = start, end, f
                    n_touched += 1
            if moved < 0:
                here = values[node]
                for i in range(n_touched):
                    span[touched[i], 2], span[touched[i], 3] = span[touched[i], 0], span[touched[i], 1]
            else:  # as differences from cell to cell
                gain[low] += values[node] - here
                if high < span[moved, 1]:
                    gain[high + 1] -= values[node] - here
    for f in range(len(point)):
        for c in range(span[f, 0] + 1, span[f, 1] + 1):
            gain[c] += gain[c - 1]


@kernel
def _climb(trees: Trees, row: Row, found: Found, greedy: Greedy, budget: float, barred: int) -> None:
    """Move the point until it evades, best gain for its cost first, then take back what it can spare.

    Feature `barred` does not help it get there.
    """
    point, span, gain = greedy.point, greedy.span, greedy.gain
    set_span(trees, row, span, budget)
    for f in range(len(point)):
        point[f] = min(max(point[f], span[f, 0]), max(span[f, 1], row.home[f]))
    lack, m, _ = shortfall(trees, row, point)
    for _ in range(4 * len(point) + 8):
        if lack <= 0 and row.by_max:
            break
        _gains(trees, row, greedy, m)
        chosen, top = -1, 0.0
        for f in range(len(point)):
            for c in range(span[f, 0], span[f, 1] + 1):
                extra, merit = row.cost[c] - row.cost[point[f]], 0.0
                if lack <= 0 and gain[c] >= lack:
                    merit = -extra / max(-gain[c], 1e-9)
                elif lack > 0 and gain[c] > 1e-12 and f != barred:
                    merit = gain[c] if row.by_max else min(gain[c], lack) / max(extra, 1e-200)
                if merit > top and row.cost[c] < budget:
                    chosen, top = c, merit
        if chosen < 0:
            break
        f = int64(trees.owner[chosen])
        before, point[f], evaded = point[f], chosen, lack <= 0
        lack -= gain[chosen]
        if len(row.need) > 1 or abs(lack) < 1e-6:
            lack, m, _ = shortfall(trees, row, point)
        if evaded and lack > 0:
            point[f], lack = before, 0.0
            break
    if lack <= 0:
        keep(trees, row, found, point)


@kernel
def improve(
    trees: Trees, row: Row, found: Found, greedy: Greedy, budget: float, best: float, thorough: bool
) -> None:
    """Climb from the scratch point, and if an evasion then costs less than `best`, look for cheaper ones near it.

    Under L-inf that means climbing within ever smaller radii. Otherwise, if `thorough`, it means taking back
    each changed feature in turn and making up for it with others.
    """
    point, barred, shrink, failures = greedy.point, int64(-1), 0.2 if best == np.inf else 1.0, -1
    while True:
        _climb(trees, row, found, greedy, budget, barred)
        if found.costs[0] < best:
            best, failures = found.costs[0], 0
        elif failures < 0 or (row.by_max and shrink == 1):
            return
        else:
            failures, shrink = failures + 1, np.sqrt(shrink) if shrink < 0.8 else 1.0
        changed = 0
        for f in range(len(point)):
            point[f] = found.points[0, f]
            changed += point[f] != row.home[f]
        if best == 0 or not (row.by_max or (thorough and failures < changed)):
            return
        budget = best * shrink if row.by_max else best
        while not row.by_max:
            barred = (barred + 1) % len(point)
            if point[barred] != row.home[barred]:
                point[barred] = row.home[barred]
                break
