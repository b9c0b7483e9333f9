"""The coupled knapsack: the least cost at which moves meet clauses of linear inequalities.

A move goes from 0 up to its room, in steps if it has any, and a feature makes one of its moves at most. The search
is branch and bound (Land and Doig 1960) on steps and on the choice within a clause. Each node is a small quadratic
program, solved by a dual active-set method (Goldfarb and Idnani 1983) in which a linear cost gets a slight curve.
L-infinity is a search on the radius.

No bound rests on that method. It only suggests multipliers, and `_bound` holds for any that are 0 or more.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numba import njit
from numba.extending import is_jitted

from sapper._types import Array

_GAP = 1e-6  # the search stops within this share of the least cost
_CURVE = 1e-7
_TOLERANCE = 1e-9
_FURTHEST = 1e9  # a multiplier this large stands for an infinite one
_MOST_STEPS = 1e6  # finer steps count as continuous
_NODE = 100  # the effort that even the smallest node takes

#: The rows of `moves`.
PRICE, ROOM, STEP, FEATURE = range(4)
#: The rows of `needs`: what every evasion gains, what a witness should gain, and the inequality's clause.
HOPEFUL, SAFE, CLAUSE = range(3)
# The rows of `terms`. A move is a share `v` of its top, and costs ``linear * v + square * v**2``.
_TOP, _COUNT, _LINEAR, _SQUARE = range(4)

_compiled = njit(cache=True, nogil=True, error_model="numpy")


def search(*problem: Any, effort: int, trial: int) -> tuple[Array, float]:
    """`solve`. Compiling it takes seconds, so until that is done the interpreter gets the effort `trial` first."""
    if trial and not getattr(solve, "signatures", True):
        left = np.array([min(trial, effort)])
        found = interpreted()(*problem, left)
        if left[0] > 0 or effort <= trial:
            return found
    return solve(*problem, np.array([effort]))


@cache
def interpreted() -> Callable[..., tuple[Array, float]]:
    """`solve` and all that it calls, as plain Python."""
    names = dict(globals())
    names |= {name: FunctionType(f.py_func.__code__, names) for name, f in names.items() if is_jitted(f)}
    return np.errstate(all="ignore")(names["solve"])


@_compiled
def solve(
    gain: Array,
    needs: Array,
    moves: Array,
    power: float,
    lower: float,
    ceiling: float,
    enough: float,
    effort: Array,
) -> tuple[Array, float]:
    """The sizes of the cheapest moves found, or NaN, and a bound below which no moves meet the hopeful needs.

    `gain` is inequalities by moves. A clause's inequalities are adjacent, as are a feature's moves. `power` is 1, 2
    or infinite. The search starts from the bound `lower`, looks no further than `ceiling`, and ends at a cost of
    `enough` or when it has used up ``effort[0]``.
    """
    sizes, best, dearest = np.full(moves.shape[1], np.nan), np.inf, 0.0
    for k in range(moves.shape[1]):
        dearest += moves[PRICE, k] * moves[ROOM, k] if moves[PRICE, k] else 0.0
    failed, cap = lower, ceiling if enough > 0 else min(2 * lower if lower > 0 else 1.0, ceiling)
    for _ in range(64):
        bound, cost = _within(gain, needs, moves, power, cap, enough, effort, sizes)
        if bound >= cap > dearest * (1 + _GAP):
            return sizes, np.inf
        lower, best, failed = max(lower, bound), min(best, cost), max(failed, cap * (cost == np.inf))
        if best <= enough or effort[0] <= 0 or lower >= min(best * (1 - _GAP), ceiling):
            break
        if best == np.inf and bound >= cap:
            cap = min(3 * cap, ceiling)
        elif power < np.inf and best < cap / 8:  # too far below the cap for the tolerances
            cap = 2 * best
        elif power == np.inf and failed < best * (1 - _GAP / 4) < np.inf:
            cap = (failed + best) / 2
        elif power == np.inf and lower < failed * (1 - 2 * _GAP) < cap:
            cap = failed * (1 - 2 * _GAP)  # that radius met the hopeful needs, but not the safe ones
        else:
            break
    return sizes, lower


@_compiled
def _within(
    gain: Array,
    needs: Array,
    moves: Array,
    power: float,
    cap: float,
    enough: float,
    effort: Array,
    sizes: Array,
) -> tuple[float, float]:
    """A bound of at most `cap`, and the cost of the best moves within it, which are written into `sizes`."""
    terms, scaled, wanted = _scaled(gain, needs, moves, power, cap)
    m, n = scaled.shape
    # A node holds each move's least and greatest share, which inequalities it demands, and its parent's bound.
    root, weight, v = np.zeros(2 * n + m + 1), np.zeros(m), np.zeros(n)
    for k in range(n):
        if terms[_TOP, k] == np.inf:
            return 0.0, np.inf
        root[k] = root[n + k] = terms[_TOP, k] > 0
        for i in range(m):
            root[k] *= power == np.inf and scaled[i, k] >= 0  # such a move may as well go all the way
    for i in range(m):
        root[2 * n + i] = _alone(needs[CLAUSE], i)
    nodes, proved, best, cutoff = [root], np.inf, np.inf, 1.0 if power < np.inf else _TOLERANCE
    while nodes:
        turn, searching = len(nodes) - 1, effort[0] > 0 and best > enough
        for other in range(turn * searching):  # the lowest bound first, but among near equals the newest
            turn = other if nodes[other][-1] < nodes[turn][-1] * (1 - _GAP / 4) else turn
        nodes[turn], nodes[-1] = nodes[-1], nodes[turn]  # numba's `pop(turn)` frees an array twice
        node, solved = nodes.pop(), False
        low, high = node[:n], node[n : 2 * n]
        if node[-1] < cutoff and searching:
            effort[0] -= _NODE + len(nodes)
            solved = _relax(scaled, wanted[SAFE], terms, node, effort, weight, v)
            node[-1] = max(node[-1], _bound(scaled, wanted[HOPEFUL], terms, low, high, weight))
        if solved and node[-1] < cutoff:
            waiting = len(nodes)
            if _branch(scaled, wanted, terms, moves[FEATURE], node, v, nodes):
                effort[0] -= (len(nodes) - waiting) * len(node)  # so that effort limits memory too
                continue
            cost = 0.0
            for k in range(n):
                paid = moves[PRICE, k] * terms[_TOP, k] * v[k]
                cost = max(cost, paid) if power == np.inf else cost + paid**power
            if (cost := cost if power == np.inf else cost ** (1 / power)) < best:
                best, cutoff = cost, min(cutoff, (cost * (1 - _GAP) / cap) ** power) * (power < np.inf)
                for k in range(n):
                    sizes[k] = terms[_TOP, k] * v[k]
        proved = min(proved, node[-1])
    return cap * (proved >= _TOLERANCE if power == np.inf else min(proved, 1.0) ** (1 / power)), best


@_compiled
def _alone(clause: Array, i: int) -> bool:
    return (i == 0 or clause[i - 1] != clause[i]) and (i == len(clause) - 1 or clause[i + 1] != clause[i])


@_compiled
def _scaled(gain: Array, needs: Array, moves: Array, power: float, cap: float) -> tuple[Array, Array, Array]:
    """The problem within `cap`, in units that make the cap, each move's top and each greatest gain 1."""
    (m, n), terms = gain.shape, np.zeros((4, gain.shape[1]))
    top, scaled, wanted = terms[_TOP], np.zeros((m, n)), needs.copy()
    for k in range(n):
        top[k] = min(moves[ROOM, k], cap / moves[PRICE, k])
    for k in range(n):
        for i in range(
            m if moves[PRICE, k] == 0 else 0
        ):  # a free move ends where the others cannot make up for it
            if gain[i, k] < 0 and _alone(needs[CLAUSE], i):
                most = max(-needs[HOPEFUL, i], 0.0)
                for other in range(n):
                    if gain[i, other] > 0 and moves[FEATURE, other] != moves[FEATURE, k]:
                        most += gain[i, other] * top[other]
                top[k] = min(top[k], 2 * most / -gain[i, k])
    for k in range(n):
        if top[k] < _MOST_STEPS * moves[STEP, k]:
            terms[_COUNT, k] = np.floor(top[k] / moves[STEP, k] * (1 + 1e-12))
            top[k] = terms[_COUNT, k] * moves[STEP, k]
        if power < np.inf:
            terms[_LINEAR if power == 1 else _SQUARE, k] = (moves[PRICE, k] * top[k] / cap) ** power
    for i in range(m):
        unit = 0.0
        for k in range(n):
            unit = max(unit, abs(gain[i, k]) * top[k])
        unit = unit if unit > 0 else max(abs(needs[SAFE, i]), 1e-100)
        for k in range(n):
            scaled[i, k] = gain[i, k] * top[k] / unit
        wanted[HOPEFUL, i], wanted[SAFE, i] = needs[HOPEFUL, i] / unit, needs[SAFE, i] / unit
    return terms, scaled, wanted


@_compiled
def _bound(gain: Array, need: Array, terms: Array, low: Array, high: Array, weight: Array) -> float:
    """The Lagrangian bound for multipliers that are 0 or more, less the rounding error of computing it."""
    (m, n), total, size = gain.shape, 0.0, 0.0
    pull = np.zeros(n)
    for i in range(m):
        if weight[i] > 0:
            total, size = total + weight[i] * need[i], size + weight[i] * abs(need[i])
            for k in range(n):
                pull[k] += weight[i] * gain[i, k]
                size += weight[i] * abs(gain[i, k]) * high[k]
    for k in range(n):
        slope, square, count = terms[_LINEAR, k] - pull[k], terms[_SQUARE, k], terms[_COUNT, k]
        v = -slope / (2 * square) if square > 0 else 1.0 * (slope < 0)
        v = min(max(np.rint(v * count) / count if count else v, low[k]), high[k])
        total, size = total + (slope + square * v) * v, size + terms[_LINEAR, k] + square
    total -= (m + n + 16) * 2.3e-16 * size
    return total if total > 0 else 0.0


@_compiled
def _shortfall(gain: Array, need: Array, i: int, v: Array) -> float:
    short = need[i]
    for k in range(len(v)):
        short -= gain[i, k] * v[k]
    return short


@_compiled
def _relax(
    gain: Array, need: Array, terms: Array, node: Array, effort: Array, weight: Array, v: Array
) -> bool:
    """Whether a node can be solved without its steps. The shares go into `v`, and the multipliers into `weight`.

    The multiplier of the inequality that falls shortest rises, while those that are tight stay so. On the way,
    moves leave and reach their limits, and inequalities drop out as their multipliers reach 0.
    """
    m, n = gain.shape
    low, high, demanded = node[:n], node[n : 2 * n], node[2 * n :]
    # `pull` is what a move gains at the multipliers, less its cost's slope. `give` is 0 while it is at a limit.
    pull, curve, give, tight, t = np.empty(n), np.empty(n), np.zeros(n), np.empty(m + 1, np.int64), 0
    for k in range(n):
        # Over a single step, the chord of a square is a closer bound than the square.
        square, chord = terms[_SQUARE, k], 0 < (high[k] - low[k]) * terms[_COUNT, k] < 1.5
        v[k], curve[k] = low[k], square * (0.02 if chord else 2) + _CURVE
        pull[k] = -terms[_LINEAR, k] - square * (low[k] + (high[k] if chord else low[k]))
    weight[:], short, work = 0.0, 0.0, np.empty((min(m, n + 1), n + m))
    for _ in range(8 * (m + n)):
        if short <= 0:
            for i in range(m):
                gap = _shortfall(gain, need, i, v) if demanded[i] and weight[i] == 0 else 0.0
                if gap > short:
                    short, tight[t] = gap, i
            if short <= _TOLERANCE:
                return True
        if t == len(work) or effort[0] <= 0:
            break
        effort[0] -= (t + 1) * (n + m)
        rate, speed = _direction(gain, tight[: t + 1], give, work)
        step, event = min(short / speed, _FURTHEST), -1
        for k in range(n):
            room = (high[k] if rate[k] > 0 else low[k]) - v[k]
            until = max((room * curve[k] if give[k] else -pull[k]) / rate[k], 0.0)
            if rate[k] != 0 and (give[k] > 0 or room != 0) and until < step:
                step, event = until, k
        for a in range(t):
            if weight[tight[a]] < step * -rate[n + a]:
                step, event = weight[tight[a]] / -rate[n + a], n + a
        for a in range(t + 1):
            weight[tight[a]] = max(weight[tight[a]] + step * rate[n + a], 0.0)
        for k in range(n):
            v[k] = min(max(v[k] + step * rate[k] * give[k], low[k]), high[k])
            pull[k] += step * rate[k] * (give[k] == 0)
        short -= step * speed
        if step == _FURTHEST:
            break
        if event < 0 or short <= _TOLERANCE:
            short, t = 0.0, t + 1
        elif event >= n:
            weight[tight[event - n]] = 0.0
            tight[event - n], tight[t - 1], t = tight[t - 1], tight[t], t - 1
        elif give[event]:
            v[event], give[event] = high[event] if rate[event] > 0 else low[event], 0.0
        else:
            pull[event], give[event] = 0.0, 1 / curve[event]
    return False


@_compiled
def _direction(gain: Array, rows: Array, give: Array, work: Array) -> tuple[Array, float]:
    """Raise the last row's multiplier so that the others stay tight, by Gram-Schmidt.

    Returns the rates of the moves' pulls and then of the rows' multipliers, and the rate of the last row's gain.
    """
    n, t, speed = len(give), len(rows), 0.0
    for a in range(t):
        for k in range(n + t):
            work[a, k] = gain[rows[a], k] if k < n else k - n == a
    for a in range(t):
        speed = 0.0
        for k in range(n):
            speed += work[a, k] ** 2 * give[k]
        for b in range(a + 1, t if speed > 0 else 0):
            share = 0.0
            for k in range(n):
                share += work[a, k] * work[b, k] * give[k]
            share /= speed
            for k in range(n + t):
                left = work[b, k] - share * work[a, k]
                work[b, k] = left * (abs(left) > 1e-12 * abs(work[b, k]))
    for k in range(n):  # a move that only rounding stirs must not come up against its limit
        if 0 < work[t - 1, k] ** 2 * give[k] < 1e-20 * speed:
            work[t - 1, k] = 0
    return work[t - 1], speed


@_compiled
def _branch(
    gain: Array, needs: Array, terms: Array, feature: Array, node: Array, v: Array, nodes: list[Array]
) -> bool:
    """Whether `v` breaks a clause or lies between steps. If so, `nodes` gets children that cover the node."""
    (m, n), first, met = gain.shape, 0, False
    for i in range(m):
        met = met or node[2 * n + i] > 0 or _shortfall(gain, needs[SAFE], i, v) <= _TOLERANCE
        if i == m - 1 or needs[CLAUSE, i + 1] != needs[CLAUSE, i]:
            if not met:
                for option in range(first, i + 1):
                    nodes.append(node.copy())
                    nodes[-1][2 * n + option] = 1
                return True
            first, met = i + 1, False
    worst, chosen = 10 * _TOLERANCE, -1
    for k in range(n):
        count = terms[_COUNT, k]
        off = abs(v[k] - np.rint(v[k] * count) / count) if count else 0.0
        if off > worst:
            worst, chosen = off, k
    if chosen < 0:
        return False
    count, shorter, longer = terms[_COUNT, chosen], node.copy(), node.copy()
    for k in range(n):
        if feature[k] == feature[chosen] and k != chosen:
            longer[k] = longer[n + k] = 0
    shorter[n + chosen] = np.floor(v[chosen] * count) / count
    longer[chosen] = np.ceil(v[chosen] * count) / count
    nodes.append(shorter)
    nodes.append(longer)
    return True
