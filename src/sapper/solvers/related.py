"""The cheapest evasion of a linear model that obeys a threat's relations, by `coupled.solve`.

Each row is searched by itself, with the same allowances for rounding as elsewhere, so the bounds are exact proofs.
L0, Gaussian naive Bayes and very large sets of relations are left to `Milp`.
"""

import numpy as np

from sapper._types import Array
from sapper.models.linear import Linear
from sapper.problem.batch import Batch
from sapper.problem.goal import Route
from sapper.problem.repair import repair
from sapper.problem.steps import SHAVE
from sapper.solvers.margins import Margin
from sapper.threat.rules import Rules
from sapper.threat.space import Space

_POWER = {"l1": 1.0, "l2": 2.0, "linf": np.inf}
_MOST_CELLS = 2**15  # a larger problem is better solved as a sparse one
_BLOCK_CELLS = 2**19
_EFFORT_PER_NODE = 250  # by default a route is then given up after a few hundredths of a second
_TRIAL_CELLS, _TRIAL_EFFORT = 5000, 10**6  # an audit within both is quicker without compiling
_AIM = 3e-7  # a witness aims this share past the boundary


def solve_related(batch: Batch, core: Linear, nodes: int) -> None:
    """Search the open rows, prove their bounds, and offer their witnesses."""
    problem, space, rows = batch.problem, core.space, batch.open_rows()
    if (
        not (problem.rules and rows.size and problem.limit)
        or space.norm not in _POWER
        or core.curvature is not None
    ):
        return
    routes = problem.goal.routes(core.rule, batch.truth[rows])
    height = (
        max(route.plus.shape[1] for route in routes) + len(problem.rules.clause) + space.categorical.sum()
    )
    cells = height * (space.width + space.size)
    if cells > _MOST_CELLS:
        return
    lower = np.full(len(rows), np.inf)
    for route in routes:
        valid, block = np.flatnonzero(route.valid), _BLOCK_CELLS // cells
        for start in range(0, len(valid), block):
            own = valid[start : start + block]
            lower[own] = np.minimum(lower[own], _follow(batch, core, rows[own], route.take(own), nodes))
    batch.prove(rows, np.where(batch.unruly[rows], np.nan, lower * SHAVE))


def _follow(
    batch: Batch, core: Linear, rows: Array, route: Route, nodes: int, errors: float = 1 / 8
) -> Array:
    """Bound one route, and offer witnesses that aim so many rounding errors past the boundary."""
    from sapper.problem.coupled import search

    problem, x = batch.problem, batch.x[rows]
    moves = _Moves(core.space, x)
    margins = [Margin.of(core, x, route, m) for m in range(route.plus.shape[1])]
    parts = [_margin(moves, margin, errors, problem.goal.slack) for margin in margins]
    parts += [_relations(moves, problem.rules), moves.one_category_each()]
    gain, hopeful, safe = (np.concatenate(part, axis=1) for part in zip(*parts))
    clause = np.arange(gain.shape[1])
    clause[len(margins) :][: len(problem.rules.clause)] = -1 - problem.rules.clause
    needs = np.stack(np.broadcast_arrays(hopeful, safe, clause), axis=1)

    enough = problem.limit if problem.limit < np.inf else 0.0
    ceiling = np.minimum(batch.upper[rows], problem.limit * (1 + 1e-9))
    sizes, lower = np.zeros(moves.room.shape), np.zeros(len(rows))
    useful, table = (moves.room > 0) & (gain > 0).any(axis=1), moves.table()
    power, n_rows = _POWER[core.space.norm], core.space.n_rows
    trial = _TRIAL_EFFORT // n_rows * (n_rows * gain[0].size <= _TRIAL_CELLS)
    for i, row in enumerate(rows.tolist()):
        k = np.flatnonzero(useful[i])
        own = gain[i].take(k, axis=1), needs[i], table[i].take(k, axis=1)
        sizes[i, k], lower[i] = search(
            *own, power, batch.lower[row], ceiling[i], enough, effort=nodes * _EFFORT_PER_NODE, trial=trial
        )
    found = np.flatnonzero(~np.isnan(sizes).any(axis=1))
    z = repair(problem.rules, x[found], moves.point(sizes)[found], least=True)
    missed = found[~batch.offer(rows[found], z)]
    if missed.size and errors < 1:
        _follow(batch, core, rows[missed], route.take(missed), nodes, 4.0)
    return lower


class _Moves:
    """What the rows `x` may do: each number down and up, and each categorical feature to each of its codes.

    Attributes:
        feature, slot: For each move, the feature that it changes, and the slot that it lowers or raises.
        coded: Whether a move is to a category.
        way: Rows by moves: what a move of size 1 adds to its feature.
        room: Rows by moves: its greatest size.
    """

    def __init__(self, space: Space, x: Array) -> None:
        self.space, self.x = space, x
        count = np.where(space.categorical, space.n_categories, 2) * space.mutable
        self.feature = j = np.repeat(np.arange(space.size), count)
        place = np.arange(len(j)) - np.searchsorted(j, j)
        self.coded, (low, high) = space.categorical[j], (end[:, j] for end in space.limits(x))
        self.slot = np.where(self.coded, space.first_slot[j] + place, j)
        self.way = np.where(self.coded, place - x[:, j], 2 * place - 1)
        allowed = (low <= place) & (place <= high) & (self.way != 0)
        self.room = np.where(self.coded, allowed, np.fmax(np.where(place, high - x[:, j], x[:, j] - low), 0))

    def table(self) -> Array:
        """For each row, the `moves` of `coupled.solve`."""
        space, j = self.space, self.feature
        price = np.where(self.way > 0, space.price_up[j], space.price_down[j])
        step = space.step[j]
        unit = np.where(step > 0, step, 1)
        room = np.where(step > 0, np.rint(self.room / unit) * unit, self.room)
        return np.stack(np.broadcast_arrays(price, room, step, j), axis=1)

    def gain(self, by_slot: Array) -> Array:
        """What a move of size 1 adds to weighted sums of slots. Both are rows by sums by the rest."""
        j = self.feature
        own = np.where(self.coded, self.space.first_slot[j] + self.x[:, j], 0).astype(np.intp)
        before, after = np.take_along_axis(by_slot, own[:, None], axis=2), by_slot[:, :, self.slot]
        return np.where(self.coded, after - before, after * self.way[:, None])

    def one_category_each(self) -> tuple[Array, Array, Array]:
        gain = -1.0 * (self.feature == np.unique(self.feature[self.coded])[:, None])
        need = np.full((len(self.x), len(gain)), -1.0)
        return np.broadcast_to(gain, (len(self.x), *gain.shape)), need, need

    def point(self, sizes: Array) -> Array:
        change = (sizes * self.way) @ self.space.slot_owner[self.slot]
        return self.space.snap(self.x, self.x + change)


def _margin(moves: _Moves, margin: Margin, errors: float, slack: float) -> tuple[Array, Array, Array]:
    """A margin's gain if rounding helps, and its hopeful and safe needs."""
    terms = margin.terms(1)
    assert terms.bonus is not None
    gain = moves.gain(terms.gain[:, None]) + (terms.bonus[:, moves.feature] * ~moves.coded)[:, None]
    value = margin.value(moves.x)
    safe = _AIM * np.abs(value) + errors * margin.error(moves.x) + slack - value
    return gain, -terms.start[:, None], safe[:, None]


def _relations(moves: _Moves, rules: Rules) -> tuple[Array, Array, Array]:
    """The same for the slack of each of the rules' inequalities."""
    gain = moves.gain(-rules.matrix.T.toarray()[None])
    gain += 2 * rules.noise[moves.slot] * np.abs(gain)
    excess, error = rules.values(moves.x)
    fall = rules.least_fall(moves.x)
    stepwise = ~np.isnan(fall)
    need = np.where(stepwise, fall, excess)
    stuck = rules.strict & (excess >= 0) & ~((gain > 0) & (moves.room[:, None] > 0)).any(axis=2)
    need = np.where(stuck, 1 + 8 * error, need)
    span = (moves.space.most - moves.space.least) @ abs(rules.matrix[: moves.space.size])
    safe = np.where(np.abs(need) <= error, 0, need) + (rules.strict & ~stepwise) * (4 * error + 1e-8 * span)
    safe += (fall <= excess + error) * rules.lattice  # a witness keeps clear of what may be a tie
    void = rules.void(moves.x)[:, rules.clause]
    return gain * ~void[:, :, None], np.where(void, 0, need - 2 * error), np.where(void, 0, safe)
