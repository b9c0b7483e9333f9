"""Measure what each feature's moves add to the margin, and take them in order of gain per cost."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Front, Search, differs
from sapper.attacks.query.shrink import ROUGH, bisect
from sapper.attacks.query.start import example_points

#: Ranges of distances, as shares of a feature's reach. The last finds thresholds in heavy-tailed columns.
_LEVELS = ((0.7, 0.2), (0.2, 0.04), (0.04, 1e-5))
_MOST_OPTIONS = 2048
_STOPS = 12


def options(search: Search, rows: Array, centre: Array, zoom: Array | float) -> tuple[Array, Array]:
    """Other values for each feature, as options by rows by features, and which of them are worth a query.

    Option 0 is the row's own value, and the next two are as far as the cost to beat allows. Others lie at random
    distances from `centre` or from 0, where the thresholds of a heavy-tailed column crowd, or are the values of
    examples. Where queries are short, a random part is wanted, earlier options first.
    """
    space, rng, x = search.space, search.rng, search.x[rows]
    down, up = search.reach(rows, search.to_beat(rows), zoom)
    values = [x, x - down, x + up]
    for longest, shortest in _LEVELS:
        share = longest * (shortest / longest) ** rng.random(x.shape)
        values += [np.maximum(centre - share * np.maximum(down, centre - x), x - down)]
        values += [np.minimum(centre + share * np.maximum(up, x - centre), x + up)]
    zero = np.clip(0, x - down, x + up)
    stack = np.array([*values, zero + (x - zero) * 1e-3 ** rng.random(x.shape)])
    if space.categorical.any():
        first = rng.integers(0, 2**30, x.shape)
        for k in range(1, len(stack)):
            codes = np.where(down + up > 0, search.other_category(rows, first + k), x)
            stack[k][:, space.categorical] = codes[:, space.categorical]
    seen = np.array([example_points(search, rows, mixed=True) for _ in range(2)])
    near = np.where(space.categorical, down + up > 0, (x - down <= seen) & (seen <= x + up))
    stack = np.array([space.snap(x, value, "in") for value in (*stack, *np.where(near, seen, x))])
    wanted = differs(stack, centre)
    for k in range(1, len(stack)):
        wanted[k] &= differs(stack[:k], stack[k]).all(axis=0)
    room = np.minimum(search.left[rows] / 2, _MOST_OPTIONS)
    for part in (slice(0, 1), slice(1, 3), slice(3, None)):
        count = wanted[part].sum(axis=(0, 2))
        wanted[part] &= rng.random(wanted[part].shape) * count[:, None] < room[:, None]
        room = room - count
    return stack, wanted


def ascend(front: Front, centre: Array, zoom: Array) -> Array:
    """Follow the cheapest way up, as measured around `centre`, to its first evasion.

    Returns the point with the highest margin, of those on the way that undercut the witness or next to `centre`.
    """
    search, rows, lines = front.search, front.rows, np.arange(len(front.rows))
    centre, target = search.legal(rows, centre), 0.99 * search.batch.upper[rows]
    base = front.ask(lines, centre, scores=True).margin
    values, wanted = options(search, rows, centre, zoom)
    margins = front.vary(lines, centre, values, wanted, scores=True).margin
    values, margins = (np.concatenate(pair) for pair in ((values, centre[None]), (margins, margins[:1])))
    margins[-1] = base[:, None]
    margins[0] = np.where(np.isfinite(margins[0]), margins[0], base[:, None])
    way = Way.up(search, rows, values, np.clip(margins, -1e100, 1e100))

    stops = np.linspace(0, 1, _STOPS + 1) ** 2
    own, t = np.tile(lines, _STOPS), np.repeat(stops[1:], len(lines))
    reply = front.ask_each(
        own, lambda part: search.space.snap(front.x[own[part]], way.at(own[part], t[part])), scores=True
    )
    heights = np.where(reply.cost < target[own], reply.margin, -np.inf).reshape(_STOPS, -1)
    evades = reply.evades.reshape(_STOPS, -1)
    found = np.flatnonzero(evades.any(axis=0))
    first = evades[:, found].argmax(axis=0)
    bisect(front, found, lambda places, t: way.at(found[places], t), ROUGH, stops[first], stops[first + 1])

    option, feature = np.divmod(
        margins.swapaxes(0, 1).reshape(len(lines), -1).argmax(axis=1), centre.shape[1]
    )
    centre[lines, feature] = values[option, lines, feature]
    higher = (heights.max(axis=0) > margins[option, lines, feature]) | (
        search.space.cost(front.x, centre) >= target
    )
    return np.where(higher[:, None], way.at(lines, stops[1 + heights.argmax(axis=0)]), centre)


@dataclass(frozen=True)
class Way:
    """A path from each row that is the cheapest for its gain throughout, if the features' gains add up.

    Each feature goes through its `values` (legs + 1 by rows by features), making a leg between the times
    `begin` and `end`. `times` lists the ends of each row's `count` legs in order, after a 0.
    """

    values: Array
    begin: Array
    end: Array
    times: Array
    count: Array
    whole: Array

    @classmethod
    def up(cls, search: Search, rows: Array, values: Array, gains: Array) -> "Way":
        norm = search.space.norm
        costs = np.array([search.space.feature_costs(search.x[rows], value) for value in values])
        order, slope = _frontier(costs, gains, concave=norm != "linf")
        values, costs = np.take_along_axis(values, order, 0), np.take_along_axis(costs, order, 0)
        legs = slope > 0
        if norm in ("l0", "l1"):  # one leg after the other, steepest first
            flat = -slope.swapaxes(0, 1).reshape(len(rows), -1)
            rank = flat.argsort(axis=1, kind="stable").argsort(axis=1).astype(float)
            begin = rank.reshape(len(rows), len(slope), -1).swapaxes(0, 1)
            end = begin + 1
        else:  # all features at once: at the same cost under L-inf, at a cost in step with the slope under L2
            pace = np.where(legs & (norm == "l2"), slope, 1)
            begin, end = costs[:-1] / pace, costs[1:] / pace
        begin, end = np.where(legs, begin, np.inf), np.where(legs, end, np.inf)
        times = np.sort(end.swapaxes(0, 1).reshape(len(rows), -1), axis=1)
        times = np.pad(np.where(np.isfinite(times), times, 0), ((0, 0), (1, 1)))
        return cls(
            values, begin, end, times, legs.sum(axis=(0, 2)), search.space.categorical | (norm == "l0")
        )

    def at(self, places: Array, t: Array) -> Array:
        """The points after a share `t` of the legs."""
        part, leg = np.modf(t * self.count[places])
        before, after = (self.times[places, leg.astype(int) + k] for k in (0, 1))
        now, z = (before + part * (after - before))[:, None], self.values[0, places]
        for begin, end, goal in zip(self.begin[:, places], self.end[:, places], self.values[1:, places]):
            moving = (begin < now) & (now < end) & ~self.whole
            done = np.where(moving, now - begin, 0) / (np.where(moving, end, 1) - np.where(moving, begin, 0))
            z = np.where(now >= end, goal, z + done * (goal - z))
        return z


def _frontier(costs: Array, gains: Array, *, concave: bool) -> tuple[Array, Array]:
    """For each feature, the options from option 0 on that gain more than any cheaper one, and the slopes between.

    With `concave`, only those on the upper hull. A slope of 0 marks the end.
    """
    order, slopes = [np.zeros((1, *costs.shape[1:]), dtype=np.intp)], []
    for _ in range(len(_LEVELS) + 1):
        extra, rise = (table - np.take_along_axis(table, order[-1], 0) for table in (costs, gains))
        slope = np.where((rise > 0) & (extra >= 0), rise / np.maximum(extra, 1e-100), 0)
        merit = slope if concave else np.where(slope > 0, -extra, -np.inf)
        # Of options that tie, as all do on a linear model, the highest makes the fewest legs.
        top = merit.max(axis=0)
        best = np.where((merit >= top - 1e-6 * np.abs(top)) & (slope > 0), rise, 0).argmax(axis=0)[None]
        slopes.append(np.take_along_axis(slope, best, 0))
        order.append(np.where(slopes[-1] > 0, best, order[-1]))
    return np.concatenate(order), np.concatenate(slopes)
