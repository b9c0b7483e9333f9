"""The separable knapsack: the least cost at which the features' gains add up to a need.

A feature that moves `u` units to one side gains ``slope * u + curve * u**2``, each side with its own slope,
price and room, and `u` is whole where the feature is stepped. Signed, `u` is positive on the upper side.

L-infinity is a search on the radius. The other norms are sums, solved by depth-first branch and bound on the
Lagrangian dual (Everett 1963): given a multiplier, each feature's best response has a closed form, and the
search branches on the feature whose response jumps at the best multiplier.
"""

import numpy as np
from numba import njit

from sapper._types import Array

#: The search stops within this share of the least cost.
GAP = 1e-5
_FURTHEST = 1e100  # keeps squares finite

# The columns of `items`. Those that come in pairs are down, then up.
_SLOPE, _PRICE, _ROOM, _CURVE, _STEPPED = 0, 2, 4, 6, 7
# The columns of a node's `box`, which has a row for each item that is not yet fixed.
_ITEM, _LOW, _HIGH = 0, 1, 2

_compiled = njit(cache=True, nogil=True, error_model="numpy")


@_compiled
def solve(
    slope: Array,
    curve: Array,
    price: Array,
    room: Array,
    stepped: Array,
    need: Array,
    power: float,
    budget: float,
    nodes: int,
) -> tuple[Array, Array]:
    """Each row's signed moves, and a lower bound on its cost.

    `slope` and `room` are sides by rows by features, `curve` rows by features, and `price` sides by features.
    `power` is 0, 1, 2 or infinite. A row whose need is out of reach gains all it can. The search ends when
    it is clear whether a finite `budget` suffices, or after `nodes` nodes of up to 64 features each.
    """
    n_rows, width = curve.shape
    moves, lower = np.zeros((n_rows, width)), np.zeros(n_rows)
    table, feature, whole_way = np.empty((width, 8)), np.empty(width, np.int64), np.ones((width, 2))
    for i in range(n_rows):
        if need[i] <= 0:
            continue
        k = 0
        for j in range(width):
            feature[k], table[k, _CURVE], table[k, _STEPPED] = j, curve[i, j], stepped[j]
            for side in range(2):
                a, b = slope[side, i, j], curve[i, j]
                far = _useful_room(a, b, room[side, i, j], need[i], stepped[j])
                if far == _FURTHEST:  # cutting the room short must not put the need out of reach
                    a = max(a, 2 * need[i] / far)
                if power == 0:  # a feature goes all the way or stays
                    whole_way[k, side], table[k, _CURVE], table[k, _STEPPED] = far, 0, 1
                    a, far = min((a + b * far) * far, need[i]), 1.0 * (far > 0)
                table[k, _SLOPE + side], table[k, _ROOM + side] = a, far
                table[k, _PRICE + side] = price[side, j] ** 2 if power == 2 else price[side, j]
            k += table[k, _ROOM] + table[k, _ROOM + 1] > 0
        items, u = table[:k], np.zeros(k)
        if power == np.inf:
            lower[i] = _least_radius(items, need[i], u)
        else:
            square = power == 2
            best = _best_alone(items, whole_way, need[i], square, u)
            bound = _search(items, need[i], square, budget**2 if square else budget, nodes, best, u)
            lower[i] = np.sqrt(bound) if square else bound
        for m in range(k):
            moves[i, feature[m]] = u[m] * whole_way[m, int(u[m] > 0)]
    return moves, lower


@_compiled
def _reach(slope: float, curve: float, target: float, stepped: bool) -> float:
    """The least move to one side that gains a `target` above 0; infinite if there is none."""
    root = abs(slope) if curve == 0 else np.sqrt(slope * slope + 4 * curve * target)
    u = 2 * target / (slope + root) if slope > 0 else (root - slope) / (2 * curve)
    if not 0 < u < _FURTHEST:
        return np.inf
    u = np.ceil(u * (1 - 1e-12)) if stepped else u
    for nudge in (1e-15, 1e-13, 1e-10, 1e-7):
        if (slope + curve * u) * u >= target:
            return u
        u = np.ceil(u * (1 + nudge)) if stepped else u * (1 + nudge)
    return np.inf


@_compiled
def _useful_room(slope: float, curve: float, room: float, need: float, stepped: bool) -> float:
    """A side's room, ended where its gain is greatest or meets the whole need. It is finite."""
    if room == 0 or (slope <= 0 and curve <= 0):
        return 0.0
    if curve < 0:
        top = -slope / (2 * curve)
        room = min(room, np.rint(top) if stepped else top)
    room = min(room, _reach(slope, curve, need, stepped), _FURTHEST)
    return room if slope + curve * room > 0 else 0.0


@_compiled
def _gain(items: Array, m: int, u: float) -> float:
    return (items[m, _SLOPE + (u > 0)] + items[m, _CURVE] * abs(u)) * abs(u)


@_compiled
def _cost(items: Array, m: int, u: float, square: bool) -> float:
    return items[m, _PRICE + (u > 0)] * (u * u if square else abs(u))


@_compiled
def _within(items: Array, radius: float, u: Array) -> float:
    """The most gain when each item may cost `radius`. The moves are written into `u`."""
    total = 0.0
    for m in range(len(items)):
        most, u[m] = 0.0, 0.0
        for side in range(2):
            size, price = items[m, _ROOM + side], items[m, _PRICE + side]
            if size * price > radius:
                size = np.floor(radius / price) if items[m, _STEPPED] else radius / price
            gain = (items[m, _SLOPE + side] + items[m, _CURVE] * size) * size
            if gain > most:
                most, u[m] = gain, size * (2 * side - 1)
        total += most
    return total


@_compiled
def _least_radius(items: Array, need: float, u: Array) -> float:
    if _within(items, 0.0, u) >= need:
        return 0.0
    if _within(items, np.inf, u) < need:
        return np.inf
    low, high = 0.0, 0.0
    for m in range(len(items)):
        high = max(high, _cost(items, m, u[m], False))
    while high - low > 1e-13 * high + 1e-300:
        middle = (low + high) / 2 if low > 0 else high / 16
        if _within(items, middle, u) >= need:
            high = middle
        else:
            low = middle
    _within(items, high, u)
    return low


@_compiled
def _best_alone(items: Array, whole_way: Array, need: float, square: bool, u: Array) -> float:
    """The cheapest, then shortest, move of one item that meets the need. Failing that, `u` gains the most."""
    best, shortest, chosen, move = np.inf, np.inf, -1, 0.0
    for m in range(len(items)):
        for side in range(2):
            far = items[m, _ROOM + side] * (2 * side - 1)
            cost, length = _cost(items, m, far, square), abs(far) * whole_way[m, side]
            if _gain(items, m, far) >= need and (cost < best or (cost == best and length < shortest)):
                best, shortest, chosen, move = cost, length, m, far
    if chosen < 0:
        _within(items, np.inf, u)
    else:
        u[chosen] = move
    return best


@_compiled
def _cost_unit(items: Array) -> float:
    """A number of which every possible cost is a multiple, or 0 if none is found."""
    least = np.inf
    for m in range(len(items)):
        for side in range(2):
            if items[m, _ROOM + side] > 0 and items[m, _PRICE + side] > 0:
                if not items[m, _STEPPED]:
                    return 0.0
                least = min(least, items[m, _PRICE + side])
    for parts in range(1, 101 if least < np.inf else 0):
        fits, e = True, 0
        while fits and e < 2 * len(items):
            count = items[e // 2, _PRICE + e % 2] * parts / least
            fits = items[e // 2, _ROOM + e % 2] == 0 or abs(count - np.rint(count)) <= 1e-14 * count
            e += 1
        if fits:
            return least / parts
    return 0.0


@_compiled
def _cutoff(best: float, budget: float, unit: float) -> float:
    """The bound at which a node is of no more interest."""
    if best <= budget < np.inf:
        return -np.inf
    if budget < np.inf:
        beyond = budget * (1 + 1e-9) + 1e-300
        return min(beyond, (np.floor(beyond / unit) + 1e-3) * unit) if unit > 1e-6 * budget else beyond
    return min(best * (1 - GAP), best - 0.999 * unit)


@_compiled
def _side(
    items: Array, box: Array, r: int, side: int, on_cost: float, on_gain: float, square: bool
) -> tuple[float, float, float, float]:
    """On one side, an item's weighted cost less gain is ``a * u**2 + b * u``. Returns `a`, `b` and u's range."""
    m = int(box[r, _ITEM])
    price = on_cost * items[m, _PRICE + side]
    a = price * square - on_gain * items[m, _CURVE]
    b = price * (not square) - on_gain * items[m, _SLOPE + side]
    if side:
        return a, b, max(box[r, _LOW], 0.0), box[r, _HIGH]
    return a, b, max(-box[r, _HIGH], 0.0), -box[r, _LOW]


@_compiled
def _lowest(a: float, b: float, near: float, far: float, stepped: bool) -> float:
    """Where ``a * u**2 + b * u`` is least in a range."""
    if a > 0:
        u = -b / (2 * a)
        return min(max(np.rint(u) if stepped else u, near), far)
    return far if a * (near + far) + b < 0 else near


@_compiled
def _respond(
    items: Array, box: Array, on_cost: float, on_gain: float, square: bool, u: Array
) -> tuple[float, float]:
    """Write each free item's best response to these weights into `u`. Returns the total cost and gain."""
    cost = gain = 0.0
    for r in range(len(box)):
        m, least, u[r] = int(box[r, _ITEM]), np.inf, 0.0
        for side in range(2):
            a, b, near, far = _side(items, box, r, side, on_cost, on_gain, square)
            if far > 0:
                size = _lowest(a, b, near, far, items[m, _STEPPED] > 0)
                if (a * size + b) * size < least:
                    least, u[r] = (a * size + b) * size, size * (2 * side - 1)
        cost += _cost(items, m, u[r], square)
        gain += _gain(items, m, u[r])
    return cost, gain


@_compiled
def _dual(
    items: Array, box: Array, need: float, square: bool, guess: float, cutoff: float, work: Array
) -> tuple[float, float, float]:
    """A node's bound and multiplier, by cutting planes.

    Leaves a response that falls short in ``work[0]`` and one that suffices in ``work[1]``, and also returns
    the share of the way between them at which the need is met.
    """
    cost0, gain0 = _respond(items, box, 1.0, 0.0, square, work[0])
    if gain0 >= need:
        return cost0, 0.0, 0.0
    cost1, gain1 = _respond(items, box, 0.0, 1.0, square, work[1])
    if gain1 < need:
        return np.inf, 0.0, 0.0
    bound, best, weight = cost0, 0.0, guess
    for turn in range(200):
        secant = (cost1 - cost0) / (gain1 - gain0)
        if bound >= cutoff or bound >= (cost0 + secant * (need - gain0)) * (1 - GAP / 64):
            break
        if not 0 < weight < np.inf:
            weight = secant
        elif turn:  # the first secants run to far-off extremes
            weight = min(max(secant, weight / 4), weight * 4)
        cost, gain = _respond(items, box, 1.0, weight, square, work[2])
        value = cost + weight * (need - gain) - 1e-15 * (cost + weight * (abs(need) + abs(gain)))
        if value > bound:
            bound, best = value, weight
        if gain < need:
            cost0, gain0 = cost, gain
        else:
            cost1, gain1 = cost, gain
        for r in range(len(box)):
            work[int(gain >= need), r] = work[2, r]
    return bound, best, (need - gain0) / (gain1 - gain0)


@_compiled
def _approach(items: Array, box: Array, need: float, share: float, work: Array) -> tuple[int, float]:
    """Take ``work[0]`` towards ``work[1]`` until the need is met or an item would jump past it.

    Returns that item's row in the box, or -1, and where to split its range.
    """
    for r in range(len(box)):
        m = int(box[r, _ITEM])
        if not items[m, _STEPPED] and items[m, _CURVE] <= 0 and work[0, r] * work[1, r] >= 0:
            work[0, r] = work[1, r] = work[0, r] + share * (work[1, r] - work[0, r])
        need -= _gain(items, m, work[0, r])
    for r in range(len(box) if share > 0 else 0):
        m, start, end = int(box[r, _ITEM]), work[0, r], work[1, r]
        jump = _gain(items, m, end) - _gain(items, m, start)
        if jump >= need > 0:
            part = need / jump if items[m, _STEPPED] else min(max(need / jump, 0.2), 0.8)
            split = 0.0 if start * end < 0 else start + part * (end - start)
            return r, min(np.floor(split), max(start, end) - 1) if items[m, _STEPPED] else split
        if jump > 0 and need > 0:
            work[0, r], need = end, need - jump
    return -1, 0.0


@_compiled
def _complete(items: Array, box: Array, need: float, square: bool, u: Array) -> float:
    """Meet what `u` leaves of the need by the cheapest change of one item. Returns the whole cost."""
    total = 0.0
    for r in range(len(box)):
        total += _cost(items, int(box[r, _ITEM]), u[r], square)
        need -= _gain(items, int(box[r, _ITEM]), u[r])
    if need <= 0:
        return total
    extra, chosen, move = np.inf, 0, u[0]
    for r in range(len(box)):
        m = int(box[r, _ITEM])
        target = need + _gain(items, m, u[r])
        for side in range(2):
            if target > 0 and items[m, _ROOM + side] > 0:
                size = _reach(items[m, _SLOPE + side], items[m, _CURVE], target, items[m, _STEPPED] > 0)
                more = _cost(items, m, size * (2 * side - 1), square) - _cost(items, m, u[r], square)
                if size <= items[m, _ROOM + side] and more < extra:
                    extra, chosen, move = more, r, size * (2 * side - 1)
    u[chosen] = move
    return total + extra


@_compiled
def _narrow(items: Array, box: Array, weight: float, slack: float, square: bool, work: Array) -> None:
    """Cut from the box the values that would raise the bound at this multiplier by more than `slack`."""
    _respond(items, box, 1.0, weight, square, work)
    for r in range(len(box)):
        m, low, high = int(box[r, _ITEM]), work[r], work[r]
        cost, gain = _cost(items, m, low, square), weight * _gain(items, m, low)
        level = cost - gain + slack + 1e-12 * (cost + abs(gain) + slack)
        for side in range(2):
            a, b, near, far = _side(items, box, r, side, 1.0, weight, square)
            size = _lowest(a, b, near, far, items[m, _STEPPED] > 0)
            if far <= 0 or (a * size + b) * size > level:
                continue
            if a > 0 or (a == 0 and b != 0):
                half = -(b + np.copysign(np.sqrt(max(b * b + 4 * a * level, 0.0)), b)) / 2
                one, other = half / abs(a), -level / half
                near, far = max(near, min(one, other) * (1 - 1e-9)), min(far, max(one, other) * (1 + 1e-9))
                if items[m, _STEPPED]:
                    near, far = np.ceil(near), np.floor(far)
                near, far = min(near, size), max(far, size)
            low, high = min(low, near if side else -far), max(high, far if side else -near)
        box[r, _LOW], box[r, _HIGH] = low, high


@_compiled
def _child(box: Array, r: int, low: float, high: float) -> Array:
    """A copy of a box with a smaller range in row `r`, without the other items that have one value left."""
    child, k = np.empty((len(box), 3)), 0
    for s in range(len(box)):
        child[k, _ITEM] = box[s, _ITEM]
        child[k, _LOW], child[k, _HIGH] = (low, high) if s == r else (box[s, _LOW], box[s, _HIGH])
        k += s == r or box[s, _LOW] < box[s, _HIGH]
    return child[:k]


@_compiled
def _search(
    items: Array, need: float, square: bool, budget: float, nodes: int, best: float, u: Array
) -> float:
    """Improve the moves `u`, which cost `best`. Returns a lower bound. With `square`, costs are squared."""
    box, fixed, work = np.empty((len(items), 3)), np.zeros(len(items)), np.zeros((3, len(items)))
    for m in range(len(items)):
        box[m, _ITEM], box[m, _LOW], box[m, _HIGH] = m, -items[m, _ROOM], items[m, _ROOM + 1]
    unit, root, proved, effort = _cost_unit(items), -1.0, np.inf, 64 * nodes
    # A node: its box, the cost of the fixed items, the need they leave, and its parent's multiplier and bound.
    stack = [(box, 0.0, need, best / need, 0.0)]
    while stack:
        box, spent, left, weight, bound = stack.pop()
        cutoff = _cutoff(best, budget, unit)
        if root >= 0 and (effort <= 0 or bound >= cutoff):
            proved = min(proved, bound)
            continue
        effort -= max(len(box), 64)
        bound, weight, share = _dual(
            items, box, left, square, weight, cutoff - spent if root >= 0 else np.inf, work
        )
        bound, r, split = bound + spent, -1, 0.0
        if bound < (cutoff if root >= 0 else np.inf):
            r, split = _approach(items, box, left, share, work)
            for trial in range(1 + (share > 0)):
                cost = spent + _complete(items, box, left, square, work[trial])
                if cost < best:
                    best, cutoff = cost, _cutoff(cost, budget, unit)
                    for m in range(len(items)):
                        u[m] = fixed[m]
                    for s in range(len(box)):
                        u[int(box[s, _ITEM])] = work[trial, s]
        root = bound if root < 0 else root
        if r < 0 or bound >= cutoff:
            proved = min(proved, bound)
            continue
        if cutoff < np.inf:
            proved = min(proved, cutoff)
            _narrow(items, box, weight, cutoff - bound, square, work[2])
        for s in range(len(box)):  # the search goes depth first, so these stay as they are for all below
            m = int(box[s, _ITEM])
            if s != r and box[s, _LOW] == box[s, _HIGH]:
                fixed[m] = box[s, _LOW]
                spent, left = spent + _cost(items, m, fixed[m], square), left - _gain(items, m, fixed[m])
        low, high, above = box[r, _LOW], box[r, _HIGH], split + items[int(box[r, _ITEM]), _STEPPED]
        for upper in (split >= 0, split < 0):  # the shorter move comes first
            start, end = (max(above, low), high) if upper else (low, min(split, high))
            if start <= end:
                stack.append((_child(box, r, start, end), spent, left, weight, bound))
    proved = max(proved, root)
    return min(np.ceil(proved / unit * (1 - 1e-11)) * unit if unit > 0 else proved, best)
