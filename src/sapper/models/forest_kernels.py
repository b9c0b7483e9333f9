"""Compiled walks over a `Forest`."""

from typing import Any

import numpy as np
from numba import njit

from sapper._types import Array


@njit(cache=True, nogil=True, inline="always")
def sends_left(s: int, cell: int, first: int, n_cells: int, tables: Array, table_start: Array) -> bool:
    """Whether split `s` sends a cell left. `first` is the first cell of the split's feature."""
    if s < n_cells:
        return cell <= s
    return tables[table_start[s - n_cells] + cell - first]


@njit(cache=True, nogil=True)
def sum_leaves(layout: Any, cells: Array, values: Array) -> Array:
    """Add up, for each point, the rows of `values` at its leaves."""
    roots, split, children, missing_left, owner, first_cell, tables, table_start = layout
    total, n_cells = np.zeros((len(cells), values.shape[1])), first_cell[-1]
    for block in range(0, len(cells), 512):  # a tree and a block of points fit in the cache together
        for root in roots:
            for i in range(block, min(block + 512, len(cells))):
                node = np.uint32(root)
                while split[node] >= 0:
                    s = np.uint32(split[node])
                    f = np.uint32(owner[s])
                    cell = cells[i, f]
                    left = missing_left[node] if cell < 0 else cell <= s
                    if s >= n_cells and cell >= 0:
                        left = sends_left(s, cell, first_cell[f], n_cells, tables, table_start)
                    node = np.uint32(children[node, np.uint32(not left)])
                for k in range(values.shape[1]):
                    total[i, k] += values[children[node, 0], k]
    return total


@njit(cache=True, nogil=True)
def straddle(layout: Any, usable: Array) -> Array:
    """Points that between them pass just either side of every split, at a node that has it.

    For each local feature, a point has twice a cell, plus 1 for the cell's top; or -1 where any value will
    do. Only `usable` cells are taken.
    """
    _, split, children, _, owner, first_cell, tables, table_start = layout
    n_cells, n_nodes, n_features = first_cell[-1], len(split), len(first_cell) - 1
    parent = np.full(n_nodes, -1, dtype=np.int32)
    for node in range(n_nodes):
        if split[node] >= 0:
            parent[children[node, 0]] = parent[children[node, 1]] = node
    seen = np.zeros((len(owner), 2), dtype=np.bool_)
    for s in range(n_cells):  # a split beyond the bounds has only one side
        f = owner[s]
        seen[s, 0] = not usable[s]
        seen[s, 1] = s + 1 == first_cell[f + 1] or not usable[s + 1]
    points = np.full((16, n_features), -1, dtype=np.int32)
    trial = np.zeros(n_features, dtype=np.int32)
    count = 0
    for node in range(n_nodes):
        for side in range(2):
            if split[node] < 0 or seen[split[node], side]:
                continue
            seen[split[node], side] = True
            # Try a few earlier points before opening a new one: most nodes leave most features free.
            for place in range(max(count - 12, 0), count + 1):
                if place == len(points):
                    grown = np.full((2 * place, n_features), -1, dtype=np.int32)
                    for i in range(place):
                        for f in range(n_features):
                            grown[i, f] = points[i, f]
                    points = grown
                at = node
                while at >= 0:
                    trial[owner[split[at]]] = points[place, owner[split[at]]]
                    at = parent[at]
                at, left, fits = node, side == 0, True
                while at >= 0 and fits:
                    s = split[at]
                    f = owner[s]
                    first = first_cell[f]
                    if trial[f] < 0:
                        cell = first if s >= n_cells else s + 1 - left
                        way = -1 if s < n_cells and left else 1
                        while first <= cell < first_cell[f + 1] and trial[f] < 0:
                            if (
                                usable[cell]
                                and sends_left(s, cell, first, n_cells, tables, table_start) == left
                            ):
                                trial[f] = 2 * cell + (way < 0)
                            cell += way
                        fits = trial[f] >= 0 or place == count
                    elif place < count:
                        fits = sends_left(s, trial[f] >> 1, first, n_cells, tables, table_start) == left
                        fits = fits and (at != node or s >= n_cells or trial[f] == 2 * s + 1 + side)
                    left = parent[at] >= 0 and children[parent[at], 0] == at
                    at = parent[at]
                if fits:
                    at = node
                    while at >= 0:
                        points[place, owner[split[at]]] = trial[owner[split[at]]]
                        at = parent[at]
                    count = max(count, place + 1)
                    break
    return points[:count]
