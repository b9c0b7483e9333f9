"""For one row, the cheapest way into each cell of a forest."""

from typing import NamedTuple

import numpy as np
from numba import njit

from sapper._jit import cached
from sapper._types import Array
from sapper.models.forest import Forest
from sapper.threat.space import grid_point

_grid_point = njit(grid_point)


class Terrain(NamedTuple):
    """The cells, and what the space says of each local feature."""

    counts_changes: bool
    first_cell: Array
    bottom: Array
    top: Array
    step: Array
    scale: Array
    price_down: Array
    price_up: Array
    single: Array
    categorical: Array
    deletable: Array


class Starts(NamedTuple):
    """Rows by local features: value, cell, where steps start, and the limits of a change."""

    x: Array
    home: Array
    anchor: Array
    low: Array
    high: Array


def terrain_of(forest: Forest) -> Terrain:
    space = forest.space
    settings = (space.step, space.scale, space.price_down, space.price_up, space.single, space.categorical)
    local = [setting[forest.features] for setting in settings] + [np.isin(forest.features, space.deletable)]
    return Terrain(space.norm == "l0", forest.first_cell, forest.bottom, forest.top, *local)


def starts_of(forest: Forest, x: Array) -> Starts:
    space = forest.space
    values, anchor, low, high = (
        a.take(forest.features, axis=1) for a in (x, space.anchor(x), *space.limits(x))
    )
    return Starts(values, forest.cells(x), anchor, low, high)


def cell_moves(forest: Forest, x: Array) -> tuple[Array, Array]:
    """For the point `x`: what moving into each cell costs by itself, and the value that the feature takes.

    The cost is 0 for the row's own cell, and infinite where the threat allows no value in the cell.
    """
    cost, value = np.empty((2, len(forest.top)))
    fill_moves(terrain_of(forest), starts_of(forest, x[None]), 0, cost, value)
    return cost, value


@cached("threat/space.py")
def fill_moves(terrain: Terrain, starts: Starts, i: int, cost: Array, value: Array) -> None:
    """`cell_moves` for row `i`, written into `cost` and `value`."""
    first_cell, bottom, top = terrain.first_cell, terrain.bottom, terrain.top
    for f in range(len(first_cell) - 1):
        x, home, low, high = starts.x[i, f], starts.home[i, f], starts.low[i, f], starts.high[i, f]
        step, single, coded = terrain.step[f], terrain.single[f], terrain.categorical[f]
        anchor, scale = starts.anchor[i, f], terrain.scale[f]
        down, up = terrain.price_down[f], terrain.price_up[f]
        for c in range(first_cell[f], first_cell[f + 1]):
            cost[c], value[c] = 0.0 if c == home else np.inf, x
            if home < 0 or c == home:
                continue
            way = 1.0 if c > home else -1.0
            z = float(c - first_cell[f]) if coded else bottom[c] if c > home else top[c]
            z = 0.0 if terrain.deletable[f] else z
            if single:
                stored = np.float32(z)
                z = stored if (stored - z) * way >= 0 else np.nextafter(stored, np.float32(way * np.inf))
            if not (low <= z <= high and np.isfinite(z)):
                continue
            size = abs(z - x)
            if step > 0 and not coded:
                edge, count = z, max(np.floor(size / step), 1.0)
                for _ in range(3):
                    z = _grid_point(anchor, way * count, step, scale)
                    z = np.float32(z) if single else z
                    if (z - edge) * way >= 0:
                        break
                    count += 1
                z = min(max(z if (z - edge) * way >= 0 else edge, low), high)  # the limits are on the grid
                size = np.rint(abs(z - x) / step) * step
            if bottom[c] <= z <= top[c]:
                cost[c] = (up if c > home else down) * (1.0 if coded or terrain.counts_changes else size)
                value[c] = z
