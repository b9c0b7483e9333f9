"""How far a network's values can move for each unit of cost, and the proofs that follow from that alone."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from sapper._types import Array
from sapper.certify.operator_norms import absolute_norm, operator_norm
from sapper.certify.region import Differences
from sapper.models.graph import IDENTITY, Graph, Node, Scale, Term, graph_of
from sapper.problem.batch import Batch
from sapper.problem.goal import Route
from sapper.problem.problem import Problem
from sapper.threat.space import EPS32, EPS64, Space
from sapper.threat.table import row_blocks
from sapper.threat.tensors import is_tensor, on_host

ORDERS = {"l1": 1.0, "l2": 2.0, "linf": math.inf}
#: The slope of each of these activations lies between 0 and this.
STEEPEST = {"identity": 1.0, "relu": 1.0, "tanh": 1.0, "logistic": 0.25}
_SAFE = 1 + 1e-9


def reach(space: Space) -> Array:
    """How far a cost of 1 moves each feature at most. Rounding can take a step a little further than is charged."""
    price = np.minimum(
        np.where(space.falls, space.price_down, np.inf), np.where(space.rises, space.price_up, np.inf)
    )
    with np.errstate(divide="ignore"):
        return (_SAFE + 8 * EPS32 * (space.single & (space.step > 0))) / price


def step_blur(space: Space, lifted: Array) -> Array:
    """How far rounding can take slots of about this size from their whole steps, which alone are charged."""
    step = (space.step * (space.mutable & ~space.categorical))[space.slot_feature]
    noise = np.where(space.single, 4 * EPS32, 8 * EPS64)[space.slot_feature]
    return np.asarray((step > 0) * (1e-9 * step + noise * np.abs(lifted)))


def bounded_graph(core: object) -> Graph | str:
    """A core's layer form in double precision, or the reason why it has no Lipschitz bound."""
    if isinstance(graph := graph_of(core), str):
        return graph
    if steep := {layer.activation.name for layer in graph.layers} - set(STEEPEST):
        return f"the slope of {min(steep)} has no bound"
    return doubled(graph)


def doubled(graph: Graph) -> Graph:
    """The graph in double precision, with a rounding that holds whichever units are 0. It is kept with the graph."""
    if "doubled" not in graph.memo:
        wide = graph.changed(lambda numbers: numbers.double() if is_tensor(numbers) else numbers)
        layers = (replace(n, terms=tuple(replace(t, spare=None) for t in n.terms)) for n in wide.layers)
        graph.memo["doubled"] = replace(wide, layers=tuple(layers))
    found: Graph = graph.memo["doubled"]
    return found


def obstacle(problem: Problem) -> str | None:
    """Why no Lipschitz bound proves anything here, if that is so."""
    if not problem.certify:
        return "certify is off"
    if problem.space.norm == "l0" or np.isinf(reach(problem.space)).any():
        return "the cost does not limit the size of a change"
    return graph if isinstance(graph := bounded_graph(problem.core), str) else None


class Stretch:
    """Lipschitz bounds of a graph's values, in the norm of one order.

    Attributes:
        spreads: For each value: a change of it is this, unit by unit, times a vector of norm 1 at most. That is
            given for the input. A spread varies only until a layer mixes the units.
    """

    def __init__(self, graph: Graph, spread: Array, order: float) -> None:
        self.graph, self.order, self.spreads = graph, order, [spread]
        for k in range(len(graph.layers)):
            self.spreads.append(self.after(k, self.spreads))

    @classmethod
    def of(cls, problem: Problem, order: float) -> "Stretch":
        """For changes that cost 1. It is kept with the graph, for all batches."""
        graph, space = bounded_graph(problem.core), problem.space
        assert isinstance(graph, Graph)
        if (cls, order) not in graph.memo:
            # Of a category's slots, one falls and one rises.
            most = np.where(space.categorical, 2 ** (1 / order), 1) * reach(space)
            most *= max(space.mutable.sum(), 1) ** max(1 / order - 1 / ORDERS[space.norm], 0)
            moving = (np.arange(space.width) < space.size) != space.categorical[space.slot_feature]
            graph.memo[cls, order] = cls(graph, most[space.slot_feature] * moving, order)
        found: Stretch = graph.memo[cls, order]
        return found

    def after(self, k: int, spreads: list[Array]) -> Array:
        """The spread of layer `k`'s outputs, given those of the earlier values."""
        layer = self.graph.layers[k]
        first, slope = layer.terms[0], STEEPEST[layer.activation.name] * (1 + 8 * EPS64)
        if len(layer.terms) == 1 and isinstance(first.map, Scale):
            return np.asarray(slope * np.abs(on_host(first.map.factors)) * spreads[first.source])
        links = self._links(layer, spreads)
        return np.full(layer.size, slope * sum(norm for _, norm in links))

    def _links(self, layer: Node, spreads: list[Array]) -> list[tuple[int, float]]:
        """The values that a layer's sum depends on, each with the most that it moves the sum."""
        if not layer.greatest:
            return [(term.source, self._norm(term, spreads[term.source])) for term in layer.terms]
        source = layer.greatest[-1].source
        return [(source, float((self._uses(layer, source) ** (1 / self.order) * spreads[source]).max()))]

    def _uses(self, layer: Node, source: int) -> Array:
        """For max pooling, how many windows hold each unit of the pooled value."""
        ones = self.graph.array(np.ones((1, layer.size)))
        return np.sum(
            [
                on_host(term.map.backward(ones))[0]
                if term.source == source
                else self._uses(self.graph.layers[term.source - 1], source)
                for term in layer.greatest
            ],
            axis=0,
        )

    def _norm(self, term: Term, spread: Array) -> float:
        if (spread != spread[0]).any():
            return operator_norm(self.graph, term.map, spread, self.order)
        if (key := ("norm", id(term), self.order)) not in self.graph.memo:
            self.graph.memo[key] = operator_norm(self.graph, term.map, np.ones_like(spread), self.order)
        return float(self.graph.memo[key] * spread[0])

    def _rounding(self, layer: Node, spreads: list[Array]) -> list[tuple[int, float]]:
        """Like `_links`, for how far that moves the rounding of the sum: the model's, and that of sums made here."""
        graph, own = self.graph, max(self.graph.sizes) * EPS64
        parts = [
            (t.source, m, share) for t in layer.terms for m, share in ((t.rounding, 1), (t.map, own)) if m
        ]
        return [(k, share * absolute_norm(graph, m, spreads[k], self.order)) for k, m, share in parts]

    @cached_property
    def _gains(self) -> list[list[tuple[int, float]]]:
        """For each layer, by how much it multiplies the errors of earlier values."""
        ones = [np.ones(size) for size in self.graph.sizes]
        return [self._links(layer, ones) + self._rounding(layer, ones) for layer in self.graph.layers]

    def _carried(self, first: Array, added: list[Array]) -> Array:
        """The norm of the outputs' error, from those of the input's and of what each layer adds."""
        errors = [first]
        for layer, gains, own in zip(self.graph.layers, self._gains, added):
            errors.append(
                STEEPEST[layer.activation.name] * (own + sum(gain * errors[k] for k, gain in gains))
            )
        return errors[-1]

    @cached_property
    def creep(self) -> float:
        """How much the norm of the outputs' rounding error grows for each unit of cost."""
        added = [
            np.sum([norm for _, norm in self._rounding(layer, self.spreads)]) for layer in self.graph.layers
        ]
        return float(self._carried(np.zeros(()), added))

    def at(self, lifted: Array, blur: Array) -> tuple[Array, Array, Array]:
        """The outputs, the norm of their error if the inputs are off by `blur`, and a cost that risks no overflow."""
        graph, values, added = self.graph, [self.graph.array(lifted)], []
        spreads, safe = [graph.array(spread[None]) for spread in self.spreads], np.full(len(lifted), np.inf)
        sizes, zeros = [abs(values[0])], graph.array(np.zeros((len(lifted), 1)))
        for layer, absolute in zip(graph.layers, graph.absolute.layers):
            # Once for the model, and once for the sums made here.
            added.append(2 * np.linalg.norm(on_host(layer.noise(sizes) + zeros), self.order, axis=1))
            bulk, growth = (on_host(graph.xp.max(absolute.inner(part), axis=1)) for part in (sizes, spreads))
            safe = np.minimum(safe, (graph.largest / 4 - bulk) / growth)
            values.append(layer.activation.value(layer.inner(values)))
            sizes.append(abs(values[-1]))
        return on_host(values[-1]), self._carried(np.linalg.norm(blur, self.order, axis=1), added), safe


@np.errstate(all="ignore")  # an overflow ends in NaN, which proves nothing
def prove_by_slopes(batch: Batch, stretch: Stretch, slopes: Callable[[Differences], Array]) -> None:
    """Prove costs from `slopes`, which gives the most that a cost of 1 moves differences of the graph's outputs."""
    problem, space, rows, sizes = batch.problem, batch.problem.space, batch.open_rows(), stretch.graph.sizes
    assert problem.core is not None
    length = 2 ** (1 - 1 / stretch.order)  # of a difference of two outputs, in the dual norm
    deadline = time.perf_counter() + batch.seconds_left(rows).sum()
    for part in (rows[block] for block in row_blocks(len(rows), sizes[-1])):
        points = (space.lift(batch.x[part[block]]) for block in row_blocks(len(part), sum(sizes)))
        scores, error, bound = map(np.concatenate, zip(*(stretch.at(z, step_blur(space, z)) for z in points)))
        if routes := problem.goal.routes(problem.core.rule, batch.truth[part]):
            every = Route(*map(np.column_stack, zip(*(vars(route).values() for route in routes))))
            gaps = -every.margins(scores) - length * error[:, None] - every.error(2 * EPS64 * np.abs(scores))
            steepest = _by_pair(stretch.graph, every, slopes, deadline) + length * stretch.creep
            cost = np.fmax(gaps / steepest, 0).reshape(*every.valid.shape, -1).max(axis=2)
            bound = np.minimum(bound, np.where(every.valid, cost, np.inf).min(axis=1))
        batch.prove(part, bound / _SAFE)


def _by_pair(graph: Graph, route: Route, slopes: Callable[[Differences], Array], deadline: float) -> Array:
    """The slope of each margin, found once for each pair of outputs; infinite for those that time runs out on."""
    count, (low, high) = graph.sizes[-1], np.sort([route.plus, route.minus], axis=0)
    pairs, which = np.unique(low * count + high, return_inverse=True)
    tail = takewhile(lambda layer: layer.activation is IDENTITY, reversed(graph.layers))
    found, width = np.full(len(pairs), np.inf), max(graph.sizes[t.source] for n in tail for t in n.terms)
    for block in row_blocks(len(pairs), width):
        if time.perf_counter() < deadline:
            found[block] = slopes(Differences(*np.divmod(pairs[block], count)))
    return found[which.reshape(low.shape)]
