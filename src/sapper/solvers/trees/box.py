"""Narrow the box, undo that, and prune the forest to it."""

from numba import int64

from sapper._types import Array
from sapper.models.forest_kernels import sends_left
from sapper.solvers.trees.state import BASE, HIGH, LOW, Box, Levels, Row, Trees, kernel


@kernel
def open_box(trees: Trees, row: Row, box: Box, span: Array, budget: float) -> None:
    """Start again from every cell that costs less than the budget; `span` holds the outermost ones."""
    n_features, cells = len(row.home), box.cells
    box.trail[-1, 0] = 0
    for f in range(n_features):
        low, high = span[f, 0], span[f, 1]
        if trees.first_tabled[f] < trees.first_tabled[f + 1]:
            for c in range(low, high + 1):
                cells[3 * n_features + c] = row.cost[c] < budget
        cells[3 * f + LOW], cells[3 * f + HIGH], cells[3 * f + BASE] = low, high, row.home[f]


@kernel
def assign(box: Box, place: int, value: int) -> None:
    length = box.trail[-1, 0]
    if box.cells[place] != value:
        box.trail[length, 0], box.trail[length, 1], box.trail[-1, 0] = place, box.cells[place], length + 1
        box.cells[place] = value


@kernel
def undo(box: Box, length: int) -> None:
    for i in range(box.trail[-1, 0] - 1, length - 1, -1):
        box.cells[box.trail[i, 0]] = box.trail[i, 1]
    box.trail[-1, 0] = length


@kernel
def is_left(trees: Trees, s: int, cell: int) -> bool:
    first_cell = trees.first_cell
    return sends_left(s, cell, first_cell[trees.owner[s]], first_cell[-1], trees.tables, trees.table_start)


@kernel(forceinline=True)
def far_cell(trees: Trees, row: Row, cells: Array, s: int, f: int, left: bool) -> int:
    """The cheapest cell of the box on the far side of split `s`, or -1. `left` is the base's side."""
    low, high, found = cells[3 * f + LOW], cells[3 * f + HIGH], -1
    if trees.first_tabled[f] < trees.first_tabled[f + 1]:
        for c in range(low, high + 1):
            cheaper = found < 0 or row.cost[c] < row.cost[found]
            if cheaper and cells[3 * len(row.home) + c] and is_left(trees, s, c) != left:
                found = c
    elif low <= s < high and low <= row.outward[s + left] <= high:
        found = row.outward[s + left]
    return found


@kernel
def restrict(trees: Trees, row: Row, box: Box, s: int, to_far: bool) -> None:
    """Keep only the near or the far side of a live split."""
    f = int64(trees.owner[s])
    left = is_left(trees, s, box.cells[3 * f + BASE])
    edge = s + 1 - left
    if to_far:
        edge = far_cell(trees, row, box.cells, s, f, left)
        assign(box, 3 * f + BASE, edge)
    if trees.first_tabled[f] < trees.first_tabled[f + 1]:
        for c in range(box.cells[3 * f + LOW], box.cells[3 * f + HIGH] + 1):
            if (is_left(trees, s, c) == left) == to_far:
                assign(box, 3 * len(row.home) + c, int64(0))
    else:
        assign(box, 3 * f + (LOW if left == to_far else HIGH), edge)


@kernel
def prune(
    trees: Trees, row: Row, cells: Array, levels: Levels, depth: int, spent: float, budget: float
) -> int:
    """Write level `depth`: the level above, or the whole forest, less what the box and budget rule out.

    Nodes come out children first. Returns the number of nodes read.
    """
    code, near, far, prices = levels.nodes[0], levels.nodes[1], levels.nodes[2], levels.prices
    stack, stack_cost, paid = levels.stack, levels.stack_cost, levels.paid
    n_values, cost, owner, n_cells = trees.n_values, row.cost, trees.owner, trees.first_cell[-1]
    start, n_roots = levels.start[depth, 0], levels.start[depth, 1]
    source = levels.start[depth - 1, 0] - n_values if depth else -n_values
    roots = levels.roots[levels.start[depth - 1, 1] : n_roots] if depth else row.roots[: row.roots[-1]]
    for m in range(len(row.need)):
        levels.settled[depth, m] = levels.settled[depth - 1, m] if depth else 0.0
    count = visits = 0
    for node in roots:
        top, total = 0, spent
        while True:
            while node >= n_values:  # go down the near side, noting each live split
                at = source + node
                visits += 1
                s = int64(code[at] >> 1) if depth else int64(trees.split[at])
                first = int64(near[at]) if depth else int64(trees.children[at, 0])
                second = int64(far[at]) if depth else int64(trees.children[at, 1])
                f = int64(owner[s])
                base = cells[3 * f + BASE]
                if base < 0:
                    node = first if trees.missing_left[at] else second
                    continue
                left = base <= s if s < n_cells else is_left(trees, s, base)
                turned = left == (depth > 0 and code[at] & 1 == 1)
                node, other = (second, first) if turned else (first, second)
                target = far_cell(trees, row, cells, s, f, left)
                if target < 0:
                    continue
                extra = max(cost[target] - cost[base], paid[f])  # a path pays once for each feature
                further = cost[target] if row.by_max else total + (extra - paid[f])
                if further < budget:
                    stack[top, 0], stack[top, 1], stack[top, 2] = at, 2 * s + 1 - left, other
                    stack[top, 3], stack[top, 4] = -1, depth > 0 and not turned
                    stack_cost[top, 0], stack_cost[top, 1], stack_cost[top, 2] = further, extra, paid[f]
                    top += 1
            while top and stack[top - 1, 3] >= 0:  # both sides are done
                top -= 1
                paid[owner[stack[top, 1] >> 1]] = stack_cost[top, 2]
                if stack[top, 3] != node:
                    at, new = stack[top, 0], start + count
                    code[new], near[new], far[new] = stack[top, 1], stack[top, 3], node
                    prices[0, new] = prices[0, at] if stack[top, 4] else 0.0
                    prices[1, new] = prices[1, at] if stack[top, 4] else 0.0
                    node = n_values + count
                    count += 1
            if not top:
                break
            stack[top - 1, 3], node = node, stack[top - 1, 2]
            total, paid[owner[stack[top - 1, 1] >> 1]] = stack_cost[top - 1, 0], stack_cost[top - 1, 1]
        if node >= n_values:
            levels.roots[n_roots] = node
            n_roots += 1
        else:
            for m in range(len(row.need)):
                levels.settled[depth, m] += row.hoped[m, node]
    levels.start[depth + 1, 0], levels.start[depth + 1, 1] = start + count, n_roots
    return visits


@kernel
def collapse(levels: Levels, depth: int) -> None:
    """Let level `depth` take the place of the one above it."""
    start = levels.start
    n_nodes, n_roots = start[depth + 1, 0] - start[depth, 0], start[depth + 1, 1] - start[depth, 1]
    to, source = start[depth - 1, 0], start[depth, 0]
    for n in range(n_nodes):
        for k in range(3):
            levels.nodes[k, to + n] = levels.nodes[k, source + n]
        for k in range(2):
            levels.prices[k, to + n] = levels.prices[k, source + n]
    for t in range(n_roots):
        levels.roots[start[depth - 1, 1] + t] = levels.roots[start[depth, 1] + t]
    for m in range(levels.settled.shape[1]):
        levels.settled[depth - 1, m] = levels.settled[depth, m]
    start[depth, 0], start[depth, 1] = to + n_nodes, start[depth - 1, 1] + n_roots
