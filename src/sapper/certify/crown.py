"""Lower bounds for networks by bound propagation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sapper._types import Array
from sapper.certify.ball import Ball
from sapper.certify.propagation import SCHEMES, Enclosure, Scheme, pace
from sapper.certify.region import Differences
from sapper.certify.relaxation import Relaxation, prove_by_relaxation
from sapper.models.graph import Graph, graph_of
from sapper.models.network import Network
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.threat.tensors import on_host

_RETRIES = 2
_MOST_PRICED = 2**15  # slopes for each row that are worth a trip to the host
_LEAST_PASSES = 50  # what a row's bound costs at least, in passes through the network at full pace


@dataclass(frozen=True)
class Propagation:
    """What the methods of bound propagation share.

    Each proves a least cost of evasion for a torch module, a perceptron, or a polynomial or sigmoid kernel machine.
    The bound holds for the user's model with its rounding, under all of the threat but its relations.
    """

    scheme: ClassVar[str]

    def unsupported(self, problem: Problem) -> str | None:
        if not problem.certify:
            return "certify is off"
        graph = graph_of(problem.core)
        if isinstance(graph, str):
            return graph
        too_large = 0 < problem.time_limit * pace(graph) < _LEAST_PASSES * graph.products()
        return "the network is too large to bound within the time limit" if too_large else None

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        graph = graph_of(batch.problem.core)
        assert isinstance(graph, Graph)
        # Where bounds are dear, a budget is only decided, and the rows that fail get no search for a smaller radius.
        cheap = isinstance(batch.problem.core, Network)
        searches = cheap or batch.problem.limit == math.inf
        cells = 4 * sum(graph.sizes) if cheap else max(sum(graph.sizes) // 8, graph.sizes[-1])
        prove_by_relaxation(batch, self.relaxation(graph, priced=searches), cells, searches=searches)

    def relaxation(self, graph: Graph, *, priced: bool = True) -> Relaxation:
        """With `priced`, the bounds keep their slopes, so that a radius which fails still proves something."""
        return lambda _, sums, offset: (
            lambda rows, ball, deadline: list(
                _bounds(SCHEMES[self.scheme], graph, ball, sums[rows], offset[rows], deadline, priced)
            )
        )


def _bounds(
    scheme: Scheme, graph: Graph, ball: Ball, sums: Differences, offset: Array, deadline: float, priced: bool
) -> Iterator[tuple[Array, Array | None]]:
    box = None if isinstance(graph.layers[0].bias, np.ndarray) else ball.box(graph)
    enclosure, margins = Enclosure(graph, box or ball, scheme, deadline), sums.on(graph)
    if scheme.intervals:
        yield on_host(enclosure.by_intervals(margins)) + offset, None
    if not scheme.substitutes:
        return
    value, slopes = enclosure.above(margins)
    if box is None or (priced and math.prod(slopes.shape[1:]) <= _MOST_PRICED):
        yield on_host(value) + offset, on_host(slopes).astype(np.float64, copy=False)
    if box is None:
        return
    for left in range(_RETRIES if scheme.slopes else 0, -1, -1):
        rise, peak = box.climb(slopes)
        yield (top := on_host(value) + offset + on_host(rise)), None
        if not left or (top < 0).all():
            return
        enclosure.lean(peak[np.arange(len(top)), top.argmax(axis=1)])
        value, slopes = enclosure.above(margins)


@dataclass(frozen=True)
class Intervals(Propagation):
    """Carry an interval for each unit through the network (Gowal et al., 2018). See `Propagation` for the guarantee.

    It is the fastest method and the loosest, but does well on networks that were trained with it. Margins are
    folded into the last layer, and the first activation's range is exact under any norm.
    """

    scheme = "intervals"


@dataclass(frozen=True)
class WongKolter(Propagation):
    """Wong and Kolter's (2018) feasible point of the dual of the convex outer bound. See `Propagation`.

    A ReLU whose input runs from `l` below 0 to `u` above gets the slope ``u / (u - l)``, and every unit's range comes
    from the same dual. Unlike the paper's, the ball is cut down by the threat's bounds, if it has any.
    """

    scheme = "wong-kolter"


@dataclass(frozen=True)
class Crown(Propagation):
    """Enclose each unit between two lines, and substitute them backwards to bound each margin by a linear function.

    This is CROWN (Zhang, Weng, Chen, Hsieh and Daniel, 2018); see `Propagation` for the guarantee. It departs from
    the paper in that intervals come first, and only the ReLUs that they leave unstable are substituted; that the
    ball is cut down by the threat; that the linear bound is priced, so that a radius which fails still proves
    something; that S-shaped units get parallel lines; and that a torch module's margins get two more tries, each
    with the lower lines turned halfway to the ReLUs' slopes where the last bound was reached.
    """

    scheme = "crown"
