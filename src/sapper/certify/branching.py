"""Lower bounds for networks that take their time over one row: optimised slopes, and branch and bound."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array, Tensor
from sapper.certify.ball import Ball
from sapper.certify.crown import Crown
from sapper.certify.propagation import Enclosure
from sapper.certify.reduced import Reduced, reduce
from sapper.certify.relaxation import margins_of, next_cost, routes_of
from sapper.certify.slopes import Dual
from sapper.certify.splits import by_inputs, by_slopes, by_units
from sapper.errors import InputError
from sapper.models.graph import Graph, graph_of
from sapper.problem.batch import CLOSED, Batch
from sapper.problem.problem import Problem
from sapper.threat.tensors import on_host

_FEW_INPUTS = 5
_RADII = 24
#: A counter-example is offered at these shares of its length, since a shorter one may evade as well.
_SHARES = 1 - np.geomspace(1e-6, 0.5, 24)


@dataclass(frozen=True)
class OptimisedCrown:
    """`Crown` with each ReLU's lower slope optimised, for each margin and for each unit's range (Xu et al., 2021).

    It has the same guarantee, and comes close to the linear programme over the triangle relaxation. Unlike the paper's,
    the ranges are optimised once, layer by layer, and on a network from which the row's stable ReLUs have been
    multiplied out.
    """

    def unsupported(self, problem: Problem) -> str | None:
        return Crown().unsupported(problem)

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        for row in batch.open_rows():
            started, seconds = time.perf_counter(), float(batch.seconds_left(row))
            if seconds > 0:
                with np.errstate(all="ignore"):  # an overflow ends in NaN or infinity, which proves nothing
                    _Row(self, batch, int(row)).run(started + seconds)
            batch.spent[row] += time.perf_counter() - started

    @property
    def precision(self) -> float:
        """Without a budget, the search ends when the best radius is known to this share."""
        return 0.01

    def search(self, reduced: Reduced, routes: Tensor, deadline: float) -> Iterator[Tensor | None]:
        """Yields changes that may be evasions while a route is open, and None on giving up. Its end is a proof."""
        branches, _, changes = by_slopes(Dual(reduced, deadline), routes)
        if len(branches):
            yield from (changes, None)


@dataclass(frozen=True, kw_only=True)
class BranchAndBound(OptimisedCrown):
    """Split a row's ball until `OptimisedCrown` clears every part, or a part holds an evasion.

    A split of an unstable ReLU enters the bound through a Lagrange multiplier (beta-CROWN: Wang et al., 2021), and
    the ReLU is chosen by its upper line's offset times its weight, as in BaBSR (Bunel et al., 2020). On a CPU,
    a first convolution's ReLUs get planes from their convex hull (Anderson et al., 2020). Given time, it
    decides every row of a ReLU network over continuous features, but for those within rounding of the boundary.
    Without a budget it searches the radius. The guarantee is `Crown`'s; a row that runs out of time stays unknown.

    Attributes:
        split: ``"units"`` or ``"inputs"``. The default splits the inputs if at most five can change, or if there
            is no ReLU to split.
        rounds: The most batches of splits for one row and radius, which matters if there is no time limit.
    """

    split: Literal["auto", "units", "inputs"] = "auto"
    rounds: int = 2000

    def __post_init__(self) -> None:
        if self.split not in ("auto", "units", "inputs"):
            raise InputError(f"split: expected 'auto', 'units' or 'inputs', got {self.split!r}")
        require_count(self.rounds, "rounds", 0)

    @property
    def precision(self) -> float:
        return 0.9 * CLOSED

    def search(self, reduced: Reduced, routes: Tensor, deadline: float) -> Iterator[Tensor | None]:
        dual = Dual(reduced, deadline)
        branches, gaps, changes = by_slopes(dual, routes)
        if not len(branches):
            return
        yield changes
        few = int(dual.xp.sum(reduced.box.down + reduced.box.up > 0)) <= _FEW_INPUTS
        inputs = few or not any(dual.relu) if self.split == "auto" else self.split == "inputs"
        for done, changes in enumerate(
            by_inputs(reduced, routes) if inputs else by_units(dual, branches, gaps)
        ):
            yield changes if done < self.rounds else None


class _Row:
    def __init__(self, method: OptimisedCrown, batch: Batch, row: int) -> None:
        graph = graph_of(batch.problem.core)
        assert isinstance(graph, Graph)
        self.method, self.batch, self.row, self.graph = method, batch, row, graph
        self.rows, self.space = np.array([row]), batch.problem.space
        self.everything = Ball.around(self.space, batch.x[self.rows])
        routes = [route for route in routes_of(batch, self.rows) if route.valid[0]]
        sums, offset = margins_of(routes)
        self.sums, self.offset = graph.array(sums.weights(graph.sizes[-1])[0]), graph.array(offset[0])
        self.routes = np.repeat(np.eye(len(routes)), routes[0].plus.shape[1], axis=1)

    def run(self, deadline: float) -> None:
        batch, limit, precision = self.batch, self.batch.problem.limit, self.method.precision
        if limit < math.inf:
            self._decide(limit * (1 + 1e-9), deadline)
            return
        failed, proved = math.inf, False
        for _ in range(_RADII):
            low, upper, now = batch.lower[self.row], batch.upper[self.row], time.perf_counter()
            high = min(upper, failed)
            if now > deadline or batch.closed[self.row] or low >= high * (1 - precision):
                break
            radius = (low + high) / 2 if high < math.inf else max(4 * low, 1)
            if proved and upper < failed:  # the witness may be the cheapest already
                radius = upper * (1 - 0.99 * precision)
            proved = self._decide(radius, (now + deadline) / 2)
            failed = failed if proved else radius

    def _decide(self, radius: float, deadline: float) -> bool:
        """Try to prove that no evasion costs `radius` or less."""
        ball = self.everything.take(np.arange(1), np.array([radius]))
        box = ball.box(self.graph)
        enclosure = Enclosure(
            self.graph, ball if isinstance(self.sums, np.ndarray) else box, deadline=deadline
        )
        reduced = reduce(enclosure, box, self.sums, self.offset, deadline)
        if reduced is None:
            return False
        for changes in self.method.search(reduced, reduced.graph.array(self.routes), deadline):
            if changes is None or self._refutes(reduced.graph, changes) or time.perf_counter() > deadline:
                return False
        self.batch.prove(self.rows, next_cost(self.space, np.array([radius])))
        return True

    def _refutes(self, graph: Graph, changes: Tensor) -> bool:
        """Whether one of these changes completes a route, give or take rounding. If so, the referee gets it."""
        xp, margins = graph.xp, graph.forward(changes) + graph.layers[-1].bias_error
        by_route = xp.min(xp.reshape(margins, (len(changes), len(self.routes), -1)), axis=2)
        best = xp.max(by_route, axis=1)
        if xp.all(best < 0):
            return False
        self._offer(on_host(changes[xp.argmax(best)]))
        return True

    def _offer(self, change: Array) -> None:
        x = np.repeat(self.batch.x[self.rows], len(_SHARES), axis=0)
        z = x + _SHARES[:, None] * np.where(self.space.categorical, 0, change[: self.space.size])
        self.batch.offer(np.repeat(self.rows, len(z)), self.space.snap(x, z, "in"))
