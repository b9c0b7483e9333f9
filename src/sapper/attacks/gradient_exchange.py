"""Local search over valid points, for what gradients alone get wrong: steps, categories, relations and L0."""

import numpy as np

from sapper._types import Array
from sapper.attacks.gradient_aims import Aims, numeric_moves, rank_within, span, within
from sapper.attacks.gradient_hunt import Hunt
from sapper.problem.projection import best_step
from sapper.threat.space import Space
from sapper.threat.table import row_blocks

_UNDONE = 4  # how many changed features are tried undone
_MOVES = 8  # how many moves are tried from each of the resulting points
_PROGRESS = 0.1  # a climb ends once a round gains less than this share of the margin that is still missing
_FAR = 64  # an open bound counts as this many spans away


def climb(hunt: Hunt, aims: Aims, z: Array, rounds: int) -> None:
    """From a point per aim, go to the neighbour with the highest margin that is cheaper than the row's best.

    A neighbour takes back some of one change and makes one other. The gradient shortlists the neighbours, and the
    core scores them. Each evasion that turns up lowers the price limit, and the search goes on from there.
    """
    margin = np.full(len(aims), -np.inf)
    neighbours = (2 * _UNDONE + 3) * (3 * _MOVES + 1)
    for _ in range(rounds):
        going = np.flatnonzero(hunt.open[aims.row] & ~np.isnan(margin))
        aims, z, margin, before = aims.take(going), z[going], margin[going], hunt.cost.copy()
        for block in row_blocks(len(aims), neighbours * hunt.space.size):
            if hunt.late:
                return
            z[block], margin[block] = _step(
                hunt, aims.take(np.arange(len(aims))[block]), z[block], margin[block]
            )
        hunt.tighten(np.flatnonzero(hunt.cost < before), 8)
        improved = (hunt.cost < before)[aims.row]
        z[improved], margin[improved] = hunt.best[aims.row[improved]], -np.inf
        margin[improved & (rank_within(aims.row, -aims.margin(z)) > 0)] = np.nan
        if np.isnan(margin).all():
            return


def _step(hunt: Hunt, aims: Aims, z: Array, margin: Array) -> tuple[Array, Array]:
    """Each aim's best neighbour and its margin, which is NaN if it is no higher than `margin`."""
    space, x = hunt.space, hunt.x[aims.row]
    cap = np.minimum(hunt.cost[aims.row] * (1 - 1e-3), hunt.problem.limit)
    owner, bases = _retreats(space, x, z, aims.linearise(z)[1], cap)
    base, points = _advances(space, x[owner], bases, aims.take(owner).linearise(bases)[1], cap[owner])
    owner = np.concatenate([owner, owner[base]])
    points, cost = hunt.valid(aims.row[owner], np.concatenate([bases, points]))
    cheap = np.isfinite(cost) & (cost <= cap[owner])
    owner, points, cost = owner[cheap], points[cheap], cost[cheap]
    rows, scores = aims.row[owner], hunt.scores(points)
    evades = hunt.evades(rows, scores)
    hunt.keep(rows[evades], points[evades], cost[evades])
    found = aims.route.take(owner).margins(scores).min(axis=1)
    best = np.flatnonzero(
        (rank_within(owner, -found) == 0) & (found > margin[owner] + _PROGRESS * np.abs(found))
    )
    z, margin = z.copy(), np.full(len(z), np.nan)
    z[owner[best]], margin[owner[best]] = points[best], found[best]
    return z, margin


def _retreats(space: Space, x: Array, z: Array, gradient: Array, cap: Array) -> tuple[Array, Array]:
    """Points to move on from, each with the position of its `z`.

    They are `z` cut down to the cap; the gradient's best point within the cap; and `z` with one of its least useful
    changes taken back, in full or in part.
    """
    costs, changed = space.feature_costs(x, z), space.change(x, z) != 0
    useful = (
        ((space.lift(z) - space.lift(x)) * gradient) @ space.slot_owner / np.where(costs > 0, costs, 1e-300)
    )
    features = np.argsort(np.where(changed, useful, np.inf), axis=1)[:, :_UNDONE]
    owner, place = np.nonzero(np.take_along_axis(changed, features, axis=1))
    feature = features[owner, place]
    start, end = x[owner, feature], z[owner, feature]
    back = np.sign(end - start) * np.maximum(space.step[feature], np.abs(end - start) / 4)
    partly = ~space.categorical[feature] & (np.abs(back) < np.abs(end - start)) & (space.norm != "l0")
    owner, feature = np.concatenate([owner, owner[partly]]), np.concatenate([feature, feature[partly]])
    undone = z[owner]
    undone[np.arange(len(owner)), feature] = np.concatenate([start, (end - back)[partly]])

    leap = best_step(numeric_moves(space, x), gradient[:, : space.size], cap)
    leap = np.where(space.categorical, z, x + np.clip(leap, -_FAR * span(space), _FAR * span(space)))
    owner = np.concatenate([np.tile(np.arange(len(z)), 2), owner])
    return owner, within(space, x[owner], np.concatenate([z, leap, undone]), cap[owner])


def _advances(space: Space, x: Array, z: Array, gradient: Array, cap: Array) -> tuple[Array, Array]:
    """Points that differ from `z` in one feature and stay within the cap, each with the position of its `z`."""
    low, high = _affordable(space, x, z, cap)
    here = np.where(space.categorical, np.nan, z)
    slots = np.flatnonzero(space.categorical[space.slot_feature[space.size :]]) + space.size
    coded = space.slot_feature[slots]
    codes = slots - space.first_slot[coded]
    allowed = (codes >= low[:, coded]) & (codes <= high[:, coded]) & (codes != z[:, coded])
    own = np.take_along_axis(gradient, space.first_slot[coded] + z[:, coded].astype(np.intp), axis=1)

    feature = np.concatenate([np.tile(np.arange(space.size), 2), coded])
    reach = np.hstack(
        [np.minimum(low - here, 0), np.maximum(high - here, 0), np.where(allowed, codes - z[:, coded], 0)]
    )
    length = span(space)[feature]
    near = np.clip(reach, -length, length)
    gain = np.hstack(
        [np.tile(gradient[:, : space.size], 2) * near[:, : 2 * space.size], gradient[:, slots] - own]
    )
    able = np.abs(reach) > 1e-9 * length
    moves = np.argsort(np.where(able, -gain, np.inf), axis=1)[:, :_MOVES]
    base, place = np.nonzero(np.take_along_axis(able, moves, axis=1))
    move = moves[base, place]

    feature, reach, near = feature[move], reach[base, move], near[base, move]
    step = space.step[feature]
    sizes = np.sign(reach) * np.array([np.abs(reach), np.abs(near) / 2, np.maximum(np.abs(near) / 6, step)])
    distinct = (
        ~space.categorical[feature]
        & (np.abs(sizes[:-1] - sizes[1:]) > step / 2)
        & (np.abs(sizes[1:]) >= step)
    )
    distinct[1] |= ~space.categorical[feature] & ~distinct[0] & (np.abs(reach) > 1.5 * step)
    size, which = np.nonzero(np.vstack([np.ones(len(base), dtype=bool), distinct]))
    points = z[base[which]]
    points[np.arange(len(which)), feature[which]] += sizes[size, which]
    return base[which], points


def _affordable(space: Space, x: Array, z: Array, cap: Array) -> tuple[Array, Array]:
    """The lowest and highest value that each feature can take within the cap, if the others stay as in `z`."""
    costs, left = space.feature_costs(x, z), cap[:, None]
    if space.norm != "linf":
        order = 2 if space.norm == "l2" else 1
        others = (costs**order).sum(axis=1, keepdims=True) - costs**order
        left = np.maximum(left**order - others, 0) ** (1 / order)
    ends, whole = [], space.categorical | (space.norm == "l0")
    for sign, price in ((-1, space.price_down), (1, space.price_up)):
        size = np.where(whole, np.where(price <= left, np.inf, 0), np.where(price > 0, left / price, np.inf))
        size = np.where(
            space.categorical, np.minimum(size, space.n_categories), np.minimum(size, _FAR * span(space))
        )
        ends.append(space.snap(x, x + sign * size, "in"))
    return ends[0], ends[1]
