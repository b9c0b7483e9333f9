"""Trade one feature's change against the others', from labels alone."""

import numpy as np

from sapper._types import Array
from sapper.attacks.query.ascent import options
from sapper.attacks.query.search import Front, Search, differs
from sapper.attacks.query.shrink import retreat, shrink


def swap(front: Front) -> None:
    """Give each feature other values in turn, refit the rest to a slightly lower cost, and shrink what evades."""
    search, lines = front.search, front.evading()
    rng, space, rows = search.rng, search.space, front.rows[lines]
    x, centre, before = front.x[lines], front.z[lines], front.cost[lines]
    values, wanted = options(search, rows, centre, 2.0)
    _, line, feature = cells = np.nonzero(wanted)
    value, thrift = values[cells], 0.002 * 20 ** rng.random(len(line))

    def build(part: slice) -> Array:
        own = line[part]
        z, held = centre[own], feature[part, None] == np.arange(space.size)
        z[held] = value[part]
        return refit(search, rows[own], z, before[own] * (1 - thrift[part]), held)

    worked = np.zeros(wanted.shape, dtype=bool)
    worked[cells] = front.ask_each(lines[line], build).evades
    together = np.where(
        worked.any(axis=0), np.take_along_axis(values, worked.argmax(axis=0)[None], 0)[0], centre
    )
    for _ in range(2):
        retreat(front, lines[front.cost[lines] < before])
        own = np.repeat(np.flatnonzero(worked.sum(axis=(0, 2)) > 1), 6)
        amount = np.resize(0.5 ** np.arange(6), len(own))[:, None]
        some = space.categorical | (space.norm in ("l0", "linf"))
        amount = np.where(some, rng.random(x[own].shape) < amount, amount)
        z = centre[own] + amount * (together[own] - centre[own])
        front.ask(
            lines[own], search.mended(rows[own], refit(search, rows[own], z, front.cost[lines[own]] * 0.99))
        )
    shrink(front, lines[front.cost[lines] < before])


def refit(search: Search, rows: Array, z: Array, target: Array, held: Array | bool = False) -> Array:
    """Snapped points that cost about `target` and no more, by changing the features that are not `held`.

    Under L-inf they are clipped. Otherwise they are scaled together, or put back one by one in a random order.
    """
    space, x, target = search.space, search.x[rows], target[:, None]
    costs = space.feature_costs(x, z)
    whole = space.categorical | (space.norm == "l0")
    if space.norm == "linf":
        kept = np.divide(target, costs, out=np.ones(x.shape), where=costs > target)
        return space.snap(x, x + np.where(whole, kept >= 1, kept) * (z - x), "in")
    power = 2 if space.norm == "l2" else 1
    shares = (costs / np.maximum(target, 1e-300)) ** power
    rest = np.where(held, 0, shares)
    spare = np.maximum(1 - (shares - rest).sum(axis=1, keepdims=True), 0)
    order = search.rng.random(x.shape).argsort(axis=1)
    spent = np.empty(x.shape)
    np.put_along_axis(spent, order, np.take_along_axis(rest, order, 1).cumsum(axis=1), 1)
    in_turn = np.clip(np.divide(spare - spent + rest, rest, out=np.ones(x.shape), where=rest > 0), 0, 1)
    kept = np.where(whole, in_turn >= 1, in_turn)
    # Spread what is left over the numeric features: always where there is some, and half the time otherwise.
    loose = np.where(whole, 0, rest).sum(axis=1, keepdims=True)
    spare = np.maximum(spare - np.where(whole, kept * rest, 0).sum(axis=1, keepdims=True), 0)
    even = np.minimum(spare / np.maximum(loose, 1e-300), 16)
    evenly = ((even > 1) | (search.rng.random(even.shape) < 0.5)) & ~whole & (rest > 0)
    moved = x + np.where(evenly, even, kept) ** (1 / power) * (z - x)
    if space.norm == "l0":  # a longer move costs nothing more
        down, up = search.reach(rows, target[:, 0], 2.0)
        stretch = differs(moved, x) & ~space.categorical & ~held & (search.rng.random(target.shape) < 0.5)
        moved = np.where(stretch, x + np.where(moved > x, up, -down), moved)
    return space.snap(x, moved, "in")
