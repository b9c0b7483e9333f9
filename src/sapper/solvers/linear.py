"""The exact solver for linear models and naive Bayes."""

import time
from dataclasses import dataclass

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.models.linear import Linear
from sapper.problem.batch import CLOSED, Batch
from sapper.problem.goal import Route
from sapper.problem.problem import Problem
from sapper.problem.repair import repair
from sapper.problem.steps import Move, cheapest_move
from sapper.solvers.margins import Margin, Terms, with_step_rounding
from sapper.solvers.related import solve_related
from sapper.threat.space import EPS32, EPS64

#: The attempts at a witness: whether to solve afresh, and how many rounding errors past the boundary to aim.
_ATTEMPTS = ((False, 1 / 16), (False, 2.0), (True, 2.0), (True, 256.0))
_NODES_PER_SECOND = 50_000  # a count, unlike a clock, gives the same results on every run


@dataclass(frozen=True, kw_only=True)
class LinearSolver:
    """The cheapest evasion of a model whose scores have one term per feature.

    This is the minimum-cost camouflage of Dalvi et al. (2004), extended from naive Bayes on binary features
    to every norm and constraint of a threat, to several classes and to regression. It uses a closed form or a
    knapsack search in place of their integer program.

    The bound holds whichever way the model rounds. At first it ignores relations, and where an evasion needs
    several margins at once it is the greatest of their separate bounds. If there are relations, the rows that
    this leaves open get a second search that takes in both (see `related`). `Milp` closes the rest.

    Attributes:
        nodes: The most branch-and-bound nodes per row and margin. A short time limit lowers it.
    """

    nodes: int = 20_000

    def __post_init__(self) -> None:
        require_count(self.nodes, "nodes", 0)

    def unsupported(self, problem: Problem) -> str | None:
        if problem.threat.access != "white-box":
            return "it needs white-box access"
        return None if isinstance(problem.core, Linear) else "the model is not linear or naive Bayes"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        assert isinstance(batch.problem.core, Linear)
        rows, started = batch.open_rows(), time.perf_counter()
        core = with_step_rounding(batch.problem.core)
        nodes = int(min(self.nodes, 1 + batch.problem.time_limit * _NODES_PER_SECOND))
        _Sweep(batch, core, nodes, past_ties=False).run()
        if core.grain > EPS32 and batch.open_rows().size:
            _Sweep(batch, core, nodes, past_ties=True).run()
        solve_related(batch, core, nodes)
        # `nodes` keeps the search itself shorter than this, and compiling must not use up the time for `Milp`.
        seconds = (time.perf_counter() - started) / max(len(rows), 1)
        batch.spent[rows] += min(seconds, batch.problem.time_limit / 2)


@dataclass(frozen=True)
class _Sweep:
    """One pass over the open rows. With `past_ties`, it rules out the ties that exact arithmetic loses."""

    batch: Batch
    core: Linear
    nodes: int
    past_ties: bool

    def run(self) -> None:
        batch, rows = self.batch, self.batch.open_rows()
        lower, blurred = np.full((2, len(rows)), np.inf)
        for route in batch.problem.goal.routes(self.core.rule, batch.truth[rows]):
            own = np.flatnonzero(route.valid)
            bound, rounding = self._follow(rows[own], route.take(own))
            lower[own], blurred[own] = (
                np.minimum(lower[own], bound),
                np.minimum(blurred[own], bound + rounding),
            )
        batch.prove(rows, lower, rounding=np.where(np.isfinite(lower), blurred - np.nan_to_num(lower), 0))

    def _follow(self, rows: Array, route: Route) -> tuple[Array, Array]:
        """Bound one route and offer its witnesses. Also returns what the model's precision adds to the bound."""
        batch, x = self.batch, self.batch.x[rows]
        hardest, move = np.zeros(len(rows), dtype=np.intp), self._bound(Margin.of(self.core, x, route, 0))
        for m in range(1, route.plus.shape[1]):
            other = self._bound(Margin.of(self.core, x, route, m))
            harder = other.lower > move.lower
            hardest[harder] = m
            for kept, found in zip(move, other):
                kept[harder] = found[harder]

        margin, rounding = Margin.of(self.core, x, route, hardest), np.zeros(len(rows))
        todo = np.flatnonzero((move.lower <= batch.problem.limit) & (move.lower < batch.upper[rows]))
        for afresh, errors in _ATTEMPTS:
            if not todo.size:
                break
            part, start = margin.take(todo), move.z[todo]
            target = errors * part.error(start) + (errors > 1) * batch.problem.goal.slack
            z = self._solve(part, part.terms(), target).z if afresh else _pushed(part, start, target)
            valid = repair(batch.problem.rules, part.x, z)
            answer = batch.ask(rows[todo], valid, scores=False)
            wide = np.flatnonzero((answer.cost > move.lower[todo] * (1 + CLOSED / 2)) & (errors <= 2))
            rounding[todo[wide]] = (
                0 if batch.problem.goal.loose else self._rounding(part.x[wide], start[wide], z[wide])
            )
            # Aiming further helps only where rounding alone stands in the way.
            again = np.flatnonzero(~answer.evades)
            again = again[np.equal(valid[again], z[again]).all(axis=1, where=~np.isnan(z[again]))]
            todo = todo[again[self._may_complete(route.take(todo[again]), z[again])]]
        return move.lower, rounding

    def _bound(self, margin: Margin) -> Move:
        if not self.past_ties:
            return self._solve(margin, margin.terms(1), 0.0)
        space, terms = self.core.space, margin.terms(2)
        target = margin.clearance()
        if space.norm == "l0" or not margin.sliding.any():
            return self._solve(margin, terms, target)
        # Continuous features need only slide a little to pass a tie, and the bound gives back the price of that.
        target = np.minimum(target, 64 * margin.error(self._solve(margin, terms, 0.0).z))
        slope, move = terms.gain[:, : space.size], self._solve(margin, terms, target)
        price = np.where(slope > 0, space.price_up, space.price_down)
        dearest = (price / np.where(margin.sliding & (slope != 0), np.abs(slope), np.inf)).max(axis=1)
        return move._replace(lower=np.maximum(move.lower - target * dearest, 0))

    def _solve(self, margin: Margin, terms: Terms, target: Array | float) -> Move:
        return cheapest_move(
            self.core.space,
            margin.x,
            terms.gain,
            target - terms.start,
            curvature=terms.curvature,
            bonus=terms.bonus,
            budget=self.batch.problem.limit,
            nodes=self.nodes,
        )

    def _may_complete(self, route: Route, z: Array) -> Array:
        return (route.margins(self.core.scores(z)) + 4 * route.error(self.core.error(z))).min(axis=1) >= 0

    def _rounding(self, x: Array, hopeful: Array, safe: Array) -> Array:
        """The cost between two points on either side of the model's rounding, if no step lies between them."""
        space = self.core.space
        smooth = space.step == 0
        last_bit = (
            np.abs(hopeful)
            * np.where(space.single, EPS32, EPS64)
            * np.maximum(space.price_down, space.price_up)
        )
        width = np.maximum(space.cost(x, safe) - space.cost(x, hopeful), 0)
        width += space.total(np.where(smooth & (np.abs(hopeful - x) > 0), last_bit, 0))
        stepwise = (np.abs(safe - hopeful)[:, ~smooth] > 0).any(axis=1) | (space.norm == "l0")
        return np.where(stepwise, 0, width)


def _pushed(margin: Margin, z: Array, target: Array) -> Array:
    """`z` with the continuous features that it moves taken further, until the margin is `target`."""
    space, x = margin.core.space, margin.x
    if (space.step[space.mutable] > 0).all():
        return z
    terms = margin.terms()
    slope = terms.gain[:, : space.size] + (0 if terms.curvature is None else 2 * terms.curvature * z)
    way = z - x
    way = np.where((slope * way > 0) & (space.step == 0) & (space.low < z) & (z < space.high), way, 0)
    rate = np.nansum(slope * way, axis=1)
    share = np.maximum(target - margin.value(z), 0) / np.where(rate > 0, rate, np.inf)
    return space.snap(x, z + share[:, None] * way, "out")
