"""An upper bound on the margin that a box can reach within the budget, by Lagrangian decomposition.

Trees and features are cut loose from each other. Each tree takes its best path, paying a price at every
live split for the side that it takes. Each feature makes its most profitable move: it earns the prices of the
sides that it ends on, and pays for its share of the budget at a common `rate`. When trees and features agree
the payments cancel, so for any prices that are not negative the total bounds every affordable point. At the
best prices it equals the linear relaxation of Kantchelian, Tygar and Joseph's integer program.

Prices follow deflected subgradient steps of Polyak's length, and each level starts from its parent's.
A feature's moves are laid out as *chains*: runs of entries, each crossing one more live split.
"""

import numpy as np
from numba import int64

from sapper._types import Array
from sapper.solvers.trees.box import assign, is_left, restrict
from sapper.solvers.trees.state import BASE, HIGH, LOW, Box, Dual, Levels, Row, Trees, kernel

# Rows of `Dual.by_slot`: what crossing earns; whether it is crossed now, and how often; room for a sum.
GAIN, CROSSED, OFTEN, SUM = range(4)
# Rows of `Dual.by_node`: each side's step direction; whether each side is on the best path; room for a sum.
DRIFT, TAKEN, LOSS = 0, 2, 4


@kernel
def best_paths(n_values: int, best: Array, levels: Levels, depth: int, priced: float) -> float:
    """Note in `best` each node's best leaf, less the prices on the way, and add these up over the trees."""
    start, end, inner = levels.start[depth, 0], levels.start[depth + 1, 0], best[n_values:]
    near, far = levels.nodes[1][start:end], levels.nodes[2][start:end]
    near_price, far_price = levels.prices[0][start:end], levels.prices[1][start:end]
    for n in range(len(near)):
        inner[n] = max(best[near[n]] - priced * near_price[n], best[far[n]] - priced * far_price[n])
    total = 0.0
    for t in range(levels.start[depth, 1], levels.start[depth + 1, 1]):
        total += best[levels.roots[t]]
    return total


@kernel
def lay_chains(
    trees: Trees, row: Row, cells: Array, levels: Levels, dual: Dual, depth: int, unit: float
) -> None:
    """Number the live splits and list the features' moves. `unit` turns a cost into a share of the budget."""
    slot, slots, cost, chains = dual.slot, dual.slots, row.cost, dual.chains
    start, n_slots = levels.start[depth, 0], 0
    for n in range(levels.start[depth + 1, 0] - start):
        s = int64(levels.nodes[0, start + n] >> 1)
        if slot[s] < 0:
            slot[s], slots[n_slots] = n_slots, s
            n_slots += 1
        dual.node_slot[n] = slot[s]
    crosses, reaches, share = dual.entries[0], dual.entries[1], dual.by_entry[0]
    e = n_chains = 0
    for f in range(len(row.home)):
        base, low, high = cells[3 * f + BASE], cells[3 * f + LOW], cells[3 * f + HIGH]
        n_tables = trees.first_tabled[f + 1] - trees.first_tabled[f]
        # An ordered feature has a chain down and a chain up. With tables, each cell has its own.
        for option in range(0 if low >= high else high - low + 1 if n_tables else 2):
            chains[0, n_chains], chains[1, n_chains] = e, f
            if not n_tables:
                for i in range(high - base if option else base - low):
                    s = base + i if option else base - 1 - i
                    if slot[s] >= 0:
                        crosses[e], reaches[e] = slot[s], row.outward[s + option]
                        share[e] = (cost[reaches[e]] - cost[base]) * unit
                        e += 1
            elif cells[3 * len(row.home) + low + option]:
                for i in range(n_tables + high - low):
                    s = trees.tabled[trees.first_tabled[f] + i] if i < n_tables else low + i - n_tables
                    if slot[s] >= 0 and is_left(trees, s, low + option) != is_left(trees, s, base):
                        crosses[e], reaches[e], share[e] = (
                            slot[s],
                            -1,
                            (cost[low + option] - cost[base]) * unit,
                        )
                        e += 1
                if e > chains[0, n_chains]:
                    reaches[e - 1] = low + option
            n_chains += e > chains[0, n_chains]
    chains[0, n_chains], chains[1, n_chains] = e, -1
    for i in range(n_slots):
        slot[slots[i]] = -1
    slots[-2], slots[-1] = n_slots, n_chains


@kernel
def _best_moves(dual: Dual, rate: float) -> tuple[float, float]:
    """Make each feature's most profitable move. Returns their profit, and their share of the budget."""
    gain, crossed, begin, feature = dual.by_slot[GAIN], dual.by_slot[CROSSED], dual.chains[0], dual.chains[1]
    crosses, reaches, share, profits = dual.entries[0], dual.entries[1], dual.by_entry[0], dual.by_entry[1]
    total = used = best = 0.0
    first = last = 0
    for chain in range(dual.slots[-1]):
        earned = 0.0
        for e in range(np.uint32(begin[chain]), np.uint32(begin[chain + 1])):
            earned += gain[np.uint32(crosses[e])]
            profit = profits[e] = earned - rate * share[e]
            if profit > best and reaches[e] >= 0:
                best, first, last = profit, begin[chain], int64(e) + 1
        if feature[chain + 1] != feature[chain] and best > 0:
            for crossing in range(first, last):
                crossed[crosses[crossing]] = 1.0
            total, used, best = total + best, used + share[last - 1], 0.0
    return total, used


@kernel(fastmath={"reassoc", "nsz"})
def _turn(dual: Dual, near_price: Array, far_price: Array, blend: float) -> float:
    """Blend the disagreement between trees and features into the step direction. Returns its squared length."""
    near_drift, far_drift, crossed = dual.by_node[DRIFT], dual.by_node[DRIFT + 1], dual.by_slot[CROSSED]
    near_taken, far_taken, length = dual.by_node[TAKEN], dual.by_node[TAKEN + 1], 0.0
    for n in range(len(near_price)):
        y = crossed[dual.node_slot[n]]
        a = near_drift[n] = (1 - blend) * near_drift[n] + blend * (near_taken[n] - 1 + y)
        b = far_drift[n] = (1 - blend) * far_drift[n] + blend * (far_taken[n] - y)
        near_taken[n] = far_taken[n] = 0.0
        length += a * a * ((a > 0) | (near_price[n] > 0)) + b * b * ((b > 0) | (far_price[n] > 0))
    return length


@kernel(fastmath={"reassoc", "nsz"})
def _step(dual: Dual, near_price: Array, far_price: Array, step: float) -> float:
    """Move the prices, and total what each crossing earns. Returns what the features earn by staying."""
    near_drift, far_drift, gain, staying = (
        dual.by_node[DRIFT],
        dual.by_node[DRIFT + 1],
        dual.by_slot[GAIN],
        0.0,
    )
    for n in range(len(near_price)):
        near_price[n] = max(near_price[n] + step * near_drift[n], 0.0)
        far_price[n] = max(far_price[n] + step * far_drift[n], 0.0)
        staying += near_price[n]
    for i in range(dual.slots[-2]):
        gain[i] = dual.by_slot[CROSSED, i] = 0.0
    for n in range(len(near_price)):
        gain[dual.node_slot[n]] += far_price[n] - near_price[n]
    return staying


@kernel
def _live_need(n_values: int, best: Array, levels: Levels, depth: int, settled: float, need: float) -> float:
    """What the live trees must add. If all their leaves are whole votes, that rounds up to a whole vote."""
    for n in range(levels.start[depth, 0], levels.start[depth + 1, 0]):
        for side in range(1, 3):
            if levels.nodes[side, n] < n_values - 1 and abs(best[levels.nodes[side, n]]) != 1:
                return need - settled
    n_trees = levels.start[depth + 1, 1] - levels.start[depth, 1]
    votes = -n_trees
    while votes < n_trees and settled + votes < need:
        votes += 2
    return votes


@kernel
def tighten(
    n_values: int, row: Row, levels: Levels, dual: Dual, depth: int, m: int, rate: float, rounds: int
) -> tuple[float, float, int]:
    """Lower the bound on margin `m`. Returns its gap above the need, the rate, and the rounds used.

    A gap below 0 proves that the box holds no evasion within the budget.
    """
    start, end, best = levels.start[depth, 0], levels.start[depth + 1, 0], row.hoped[m]
    near, far = levels.nodes[1][start:end], levels.nodes[2][start:end]
    near_price, far_price = levels.prices[0][start:end], levels.prices[1][start:end]
    need = _live_need(n_values, best, levels, depth, levels.settled[depth, m], row.need[m, 0])
    step = rate_drift = 0.0
    lowest = checkpoint = np.inf
    pace, done = 1.0, 0
    while True:
        staying = _step(dual, near_price, far_price, step)
        profit, used = _best_moves(dual, rate)
        paths, earned = best_paths(n_values, best, levels, depth, 1.0), staying + profit + rate
        gap = paths + earned - need + 1e-9 * (abs(paths) + earned + abs(need))
        done += 1
        if gap < 0:
            break
        for t in range(levels.start[depth, 1], levels.start[depth + 1, 1]):
            n = levels.roots[t] - n_values
            while n >= 0:
                goes_far = best[far[n]] - far_price[n] > best[near[n]] - near_price[n]
                dual.by_node[TAKEN + goes_far, n] = 1.0
                n = int64(far[n] if goes_far else near[n]) - n_values
        blend, memory = max(1.0 / done, 0.6), max(1.0 / done, 0.1)
        length = _turn(dual, near_price, far_price, blend)
        for i in range(dual.slots[-2]):
            dual.by_slot[OFTEN, i] += memory * (dual.by_slot[CROSSED, i] - dual.by_slot[OFTEN, i])
        pace, lowest = pace * (1.05 if gap < lowest else 0.9), min(lowest, gap)
        if done >= rounds or (
            done % 5 == 0 and lowest > 2 * (checkpoint - lowest)
        ):  # branching will be quicker
            break
        checkpoint = lowest if done % 5 == 0 else checkpoint
        rate_drift += blend * (used - 1 - rate_drift)
        weight = 0.0 if row.by_max or (rate == 0 and rate_drift < 0) else 20 / max(1.0, abs(rate_drift))
        length += weight * rate_drift * rate_drift
        if length < 1e-9:
            break
        step = pace * 1.05 * lowest / length
        rate = max(rate + step * weight * rate_drift, 0.0)
    return gap, rate, done


@kernel
def discard_branches(n_values: int, best: Array, levels: Levels, dual: Dual, depth: int, gap: float) -> None:
    """Replace by the dead leaf every subtree that would cost the bound more than its gap."""
    start, loss = levels.start[depth, 0], dual.by_node[LOSS]
    for t in range(levels.start[depth, 1], levels.start[depth + 1, 1]):
        loss[levels.roots[t] - n_values] = 0.0
    for n in range(levels.start[depth + 1, 0] - start - 1, -1, -1):
        for side in range(2):
            child = int64(levels.nodes[1 + side, start + n])
            lost = loss[n] + (best[n_values + n] - (best[child] - levels.prices[side, start + n]))
            if child >= n_values:
                loss[child - n_values] = lost
            if lost > gap:
                levels.nodes[1 + side, start + n] = n_values - 1


@kernel
def discard_moves(trees: Trees, row: Row, box: Box, dual: Dual, gap: float) -> None:
    """Take out of the box the furthest moves that would cost the bound more than its gap.

    Their entries are marked with a profit of minus infinity.
    """
    begin, feature, reaches, profits = dual.chains[0], dual.chains[1], dual.entries[1], dual.by_entry[1]
    first, top = 0, 0.0
    for last in range(dual.slots[-1]):
        for e in range(begin[last], begin[last + 1]):
            top = max(top, profits[e]) if reaches[e] >= 0 else top
        f = feature[last]
        if feature[last + 1] == f:
            continue
        tabled = trees.first_tabled[f] < trees.first_tabled[f + 1]
        for chain in range(first, last + 1):
            e = end = begin[chain + 1]
            while e > begin[chain] and top - profits[end - 1 if tabled else e - 1] > gap:
                e -= 1
                profits[e] = -np.inf
            if e < end and tabled:
                assign(box, 3 * len(row.home) + reaches[end - 1], int64(0))
            elif e < end:
                restrict(trees, row, box, dual.slots[dual.entries[0, e]], np.bool_(False))
        first, top = last + 1, 0.0


@kernel
def choose_split(levels: Levels, dual: Dual, depth: int) -> int:
    """The live split whose two sides both lose the most of the bound, by the prices' estimate; or -1."""
    start, often, far_total, near_total = (
        levels.start[depth, 0],
        dual.by_slot[OFTEN],
        dual.by_slot[SUM],
        dual.by_slot[GAIN],
    )
    for i in range(dual.slots[-2]):
        far_total[i] = near_total[i] = 0.0
    for n in range(levels.start[depth + 1, 0] - start):
        near_total[dual.node_slot[n]] += levels.prices[0, start + n]
        far_total[dual.node_slot[n]] += levels.prices[1, start + n]
    begin, crosses, chosen, top = dual.chains[0], dual.entries[0], -1, -1.0
    for chain in range(dual.slots[-1]):
        beyond = before = 0.0  # what staying near gives up, and what crossing does
        for e in range(begin[chain], begin[chain + 1]):
            beyond += far_total[crosses[e]] * (often[crosses[e]] + 0.02)
        for e in range(begin[chain], begin[chain + 1]):
            i = crosses[e]
            before += (near_total[i] + far_total[i]) * (1.02 - often[i])
            score = (max(beyond, 0.0) + 1e-9) * np.sqrt(before + 1e-9) * (often[i] * (1 - often[i]) + 0.01)
            beyond -= far_total[i] * (often[i] + 0.02)
            if score > top and dual.by_entry[1, e] > -np.inf:
                chosen, top = dual.slots[i], score
    return chosen
