"""Make an evasion cheaper by moving it back towards its row, from labels alone."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Front, Search, differs
from sapper.threat.space import Space

#: Points for some of the lines (positions among them), at places from 0 to 1 along each line's way.
Path: TypeAlias = Callable[[Array, Array], Array]

#: Relative precision while exploring, and of the last pass.
ROUGH, FINE = 4e-3, 2e-5
_MOST_HALVINGS = 60


def bisect(
    front: Front,
    lines: Array,
    path: Path,
    tolerance: float,
    low: Array | None = None,
    high: Array | None = None,
) -> Array:
    """The first evasion on a path that evades at `high` (default 1) and not at `low` (default 0).

    It ends when the two sides' costs agree to `tolerance`. A point that snaps to either side costs no query.
    """
    search, rows, x = front.search, front.rows[lines], front.x[lines]
    low = np.zeros(len(lines)) if low is None else low.copy()
    high = np.ones(len(lines)) if high is None else high.copy()
    todo = np.arange(len(lines))
    inner, outer = (search.legal(rows, path(todo, end)) for end in (low, high))
    least, most = search.space.cost(x, inner), search.space.cost(x, outer)
    idle = np.zeros(len(lines))  # halvings that led to no new point, as when several steps fall at once
    for _ in range(_MOST_HALVINGS):
        wide = (np.abs(most - least) > tolerance * most) & (high - low > tolerance / 16 * high)
        wide &= (idle < 6) | (low == 0)
        todo = np.flatnonzero(wide & ~_adjacent(search.space, inner, outer) & search.live(rows))
        if not todo.size:
            break
        middle = (low[todo] + high[todo]) / 2
        z = search.legal(rows[todo], path(todo, middle))
        evades = np.logical_not(differs(z, outer[todo]).any(axis=1))
        new = ~evades & differs(z, inner[todo]).any(axis=1)
        evades[new] = front.ask(lines[todo[new]], z[new]).evades
        idle[todo], cost = np.where(new, 0, idle[todo] + 1), search.space.cost(x[todo], z)
        for side, place, point, price in ((evades, high, outer, most), (~evades, low, inner, least)):
            place[todo[side]], point[todo[side]], price[todo[side]] = middle[side], z[side], cost[side]
    return outer


def _adjacent(space: Space, a: Array, b: Array) -> Array:
    """Whether no point worth asking lies between two others, because they are one step apart."""
    if space.continuous:
        return np.zeros(len(a), dtype=bool)
    apart = differs(a, b)
    near = ~apart | space.categorical | (np.abs(a - b) < 1.5 * space.step)
    return near.all(axis=1) & (apart.sum(axis=1) <= 1)


def way_back(search: Search, rows: Array, z: Array) -> Path:
    """A path from each row to `z` whose cost grows evenly: it clips under L-inf and drops features under L0."""
    space, x = search.space, search.x[rows]
    costs = space.feature_costs(x, z)
    whole = space.categorical | (space.norm == "l0")
    if space.norm == "linf":
        arrival = costs / np.maximum(costs.max(axis=1, keepdims=True), 1e-300)
        switch = arrival
    else:
        arrival, switch = np.where(costs > 0, 1.0, 0), np.where(costs > 0, search.rng.random(x.shape), 0)
    # Dithering makes steps fall one by one.
    dither = np.where(space.norm == "linf", 0, space.step * (search.rng.random(x.shape) - 0.5))

    def path(places: Array, t: Array) -> Array:
        t, start, end = t[:, None], x[places], z[places]
        done = np.divide(t, arrival[places], out=np.ones(start.shape), where=arrival[places] > t)
        point = np.where(done < 1, start + done * (end - start) + dither[places], end)
        return np.where(whole, np.where(t >= switch[places], end, start), point)

    return path


def retreat(front: Front, lines: Array, tolerance: float = ROUGH) -> None:
    """Move all features back together. One query finds the lines that are on the boundary already."""
    lines = front.evading(lines)
    rows = front.rows[lines]
    path = way_back(front.search, rows, front.z[lines])
    if front.search.space.continuous and front.search.space.norm != "l0":
        near = np.full(len(lines), 1 - tolerance)
        slack = front.ask(lines, front.search.legal(rows, path(np.arange(len(lines)), near))).evades
        bisect(front, lines, path, tolerance, low=np.where(slack, 0, near))
    else:
        bisect(front, lines, path, tolerance)


def shrink(front: Front, lines: Array | None = None, tolerance: float = ROUGH) -> None:
    """Put back the features that are not needed, then move each of the others back as far as it goes."""
    lines = front.evading(lines)
    retreat(front, lines, tolerance)
    for _ in range(3):
        before = front.cost[lines]
        revert(front, lines)
        if front.search.space.norm != "l0":
            tighten(front, lines, tolerance)
            retreat(front, lines[front.cost[lines] < before], tolerance)
        lines = front.evading(lines[front.cost[lines] < (1 - 2 * tolerance) * before])


def revert(front: Front, lines: Array) -> None:
    """Put features back, until no single one can be."""
    lines = front.evading(lines)
    wanted = differs(front.z[lines], front.x[lines])
    while lines.size:
        centre, x = front.z[lines], front.x[lines]
        wanted &= differs(centre, x).sum(axis=1, keepdims=True) > 1
        wanted = front.vary(lines, centre, x, wanted).evades
        merge(front, lines, centre, np.where(wanted, x, centre))
        done = wanted & ~differs(front.z[lines], x)
        wanted &= ~done
        going = done.any(axis=1) & wanted.any(axis=1)
        lines, wanted = lines[going], wanted[going]


def tighten(front: Front, lines: Array, tolerance: float) -> None:
    """Bisect every numeric feature by itself, all in the same calls, and combine the savings."""
    lines, space = front.evading(lines), front.search.space
    centre, x = front.z[lines], front.x[lines]
    costs = space.feature_costs(x, centre)
    # The change of a feature that alters the whole cost by the tolerance.
    weight = (costs / np.maximum(front.cost[lines, None], 1e-300)) ** (2 if space.norm == "l2" else 1)
    grain = np.abs(centre - x) * np.divide(tolerance, weight, out=np.ones(x.shape), where=weight > tolerance)
    inner, outer = x.copy(), centre.copy()
    wanted = ~space.categorical & (weight > tolerance)
    middle = space.snap(x, centre - np.sign(centre - x) * grain, "in")
    for turn in range(_MOST_HALVINGS):
        wanted &= differs(middle, inner) & differs(middle, outer)
        if not wanted.any():
            break
        reply = front.vary(lines, centre, middle, wanted)
        outer, inner = np.where(reply.evades, middle, outer), np.where(reply.evades, inner, middle)
        wanted &= reply.evades if turn == 0 else reply.asked & (np.abs(outer - inner) > grain)
        middle = space.snap(x, (inner + outer) / 2)
    merge(front, lines, centre, outer)


def merge(front: Front, lines: Array, centre: Array, values: Array) -> None:
    """Try changes that work one at a time together: all of them, the better half, the best quarter and so on."""
    space, x = front.search.space, front.x[lines]
    changed = differs(values, centre)
    saving = np.where(changed, space.feature_costs(x, centre) - space.feature_costs(x, values), -np.inf)
    rank = np.argsort(np.argsort(-saving, axis=1, kind="stable"), axis=1)
    count = changed.sum(axis=1)
    sizes = np.ceil(count / 2.0 ** np.arange(int(count.max(initial=1)).bit_length())[::-1, None])
    _, own = cells = np.nonzero(sizes > 1)
    size = sizes[cells][:, None]
    front.ask_each(
        lines[own], lambda part: np.where(rank[own[part]] < size[part], values[own[part]], centre[own[part]])
    )
