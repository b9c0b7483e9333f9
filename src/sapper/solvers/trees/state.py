"""The arrays that the tree search works on.

The search narrows a *box*: for each feature, the cells that it may still end in. The box's cheapest point is
its *base*. A split is *live* while the box and the budget allow both of its sides; the side with the base
is *near* and the other is *far*. Each level of the search keeps a pruned copy of the forest with only its
live splits. In those copies a child below `n_values` is a leaf's row of values, and any other is
`n_values` plus an inner node's position in its level.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit

from sapper._types import Array
from sapper.models.forest import Forest

#: Compiles a function that only other compiled code calls and that allocates nothing. Leaving out Python
#: wrappers and reference counts makes it quicker both to compile and to run.
kernel = partial(njit, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

MAX_DEPTH = 512
MAX_TIES = 12
#: The value of a leaf that no cheaper evasion reaches.
DEAD = -1e30
# Each feature's entries in `Box.cells`.
LOW, HIGH, BASE = 0, 1, 2


class Trees(NamedTuple):
    """A forest's inner nodes. The last of the `n_values` rows of leaf values is the dead leaf."""

    n_values: int
    split: Array
    children: Array
    missing_left: Array
    owner: Array
    first_cell: Array
    tables: Array
    table_start: Array
    tabled: Array  # the splits that are tables, grouped by feature...
    first_tabled: Array  # ...and where each feature's begin


class Row(NamedTuple):
    """One row and one route. Costs add up, unless `by_max`; under L2 they are squares."""

    by_max: bool
    home: Array
    cost: Array
    outward: Array  # for each cell, the first reachable one from it on, away from home; or -1
    roots: Array  # of the trees that bear on the route; the last entry is their number
    hoped: Array  # by margin: leaf values rounded in the adversary's favour, then room for inner nodes
    feared: Array  # leaf values rounded against it
    need: Array  # by margin: what the hoped and the feared sum must reach


class Box(NamedTuple):
    cells: Array  # LOW, HIGH and BASE for each feature, then for each cell whether it is allowed
    trail: Array  # (place in `cells`, old value), to undo; the last entry holds their number


class Levels(NamedTuple):
    """The pruned forests along the current branch, end to end."""

    nodes: Array  # three rows: twice the split plus 1 if near is right; the near child; the far child
    prices: Array  # two rows: of going near, and of going far
    roots: Array
    start: Array  # by depth: the first node and the first root
    settled: Array  # by depth and margin: the sum of the trees that have one leaf left
    stack: Array
    stack_cost: Array
    paid: Array


class Dual(NamedTuple):
    """Scratch space of the Lagrangian bound. Live splits are numbered by *slot*."""

    slot: Array  # by split; -1 between uses
    slots: Array  # each slot's split; the last two entries are the numbers of slots and of chains
    node_slot: Array
    by_node: Array
    by_slot: Array
    entries: Array  # two rows: the slot crossed, and the cell reached or -1
    by_entry: Array  # two rows: the share of the spare budget, and the profit
    chains: Array  # two rows: the first entry, and the feature


class Found(NamedTuple):
    """The cheapest sure evasion, then *ties*: cheaper points whose fate is down to rounding.

    `costs` has one more entry: the cost of the cheapest tie that there was no room to keep.
    """

    points: Array
    costs: Array
    marks: Array  # tell apart the sets of leaves that the ties reach


class Greedy(NamedTuple):
    """Scratch space of the local search."""

    point: Array
    span: Array  # by feature: the affordable cells, and those among them that reach the current node
    gain: Array
    pending: Array
    touched: Array


class Workspace(NamedTuple):
    """Room for one search at a time. The system backs only the part that gets used."""

    row: Row
    box: Box
    levels: Levels
    dual: Dual
    found: Found
    greedy: Greedy
    branch: Array  # by depth: the split, the trail's length, and the price of a unit of cost


def trees_of(forest: Forest) -> tuple[Trees, Array]:
    """The forest as the kernels take it, and its roots."""
    inner, n_values, n_cells = forest.split >= 0, len(forest.values) + 1, len(forest.top)
    number = np.where(inner, n_values + np.cumsum(inner) - 1, forest.children[:, 0])
    owners = forest.owner[n_cells:]
    order = np.argsort(owners, kind="stable")
    trees = Trees(
        n_values,
        forest.split[inner],
        number[forest.children[inner]].astype(np.int32),
        forest.missing_left[inner],
        forest.owner,
        forest.first_cell,
        forest.tables,
        forest.table_start,
        n_cells + order,
        np.searchsorted(owners[order], np.arange(len(forest.features) + 1)),
    )
    return trees, number[forest.roots]


def workspace(trees: Trees, n_trees: int, n_margins: int, by_max: bool) -> Workspace:
    def ints(*shape: int) -> Array:
        return np.zeros(shape, dtype=np.int64)

    def reals(*shape: int) -> Array:
        return np.zeros(shape)

    n_features, n_cells, n_nodes = len(trees.first_cell) - 1, int(trees.first_cell[-1]), len(trees.split) + 1
    n_splits, depths = len(trees.owner), MAX_DEPTH + 3
    widths, n_tabled = np.diff(trees.first_cell).astype(np.int64), np.diff(trees.first_tabled)
    n_entries = n_cells + int((widths * (widths + n_tabled))[n_tabled > 0].sum()) + 1
    room = min(MAX_DEPTH * n_nodes, 8 * n_nodes + 2**20)
    values = reals(n_margins, trees.n_values + n_nodes), reals(n_margins, trees.n_values), reals(n_margins, 2)
    return Workspace(
        Row(by_max, ints(n_features), reals(n_cells), ints(n_cells), ints(n_trees + 1), *values),
        Box(ints(3 * n_features + n_cells), ints(4 * (n_splits + n_cells) + 1, 2)),
        Levels(
            np.zeros((3, room), dtype=np.uint32),
            reals(2, room),
            ints(depths * n_trees),
            ints(depths, 2),
            reals(depths, n_margins),
            ints(n_nodes, 5),
            reals(n_nodes, 3),
            reals(n_features),
        ),
        Dual(
            np.full(n_splits, -1),
            ints(n_splits + 2),
            np.zeros(n_nodes, dtype=np.uint32),
            reals(5, n_nodes),
            reals(4, n_splits),
            ints(2, n_entries),
            reals(2, n_entries),
            ints(2, n_cells + 2 * n_features + 1),
        ),
        Found(ints(MAX_TIES + 1, n_features), reals(MAX_TIES + 2), ints(MAX_TIES + 1)),
        Greedy(
            ints(n_features),
            ints(n_features, 4),
            reals(n_cells),
            ints(2 * n_nodes + n_cells, 4),
            ints(n_nodes),
        ),
        reals(depths, 3),
    )
