"""One row's network with its stable ReLUs and linear layers multiplied out."""

import time
from dataclasses import dataclass
from typing import Any

from array_api_compat import device, is_torch_array

from sapper._types import Tensor
from sapper.certify.propagation import Enclosure, backward, cells, pace
from sapper.certify.region import Box, roundings
from sapper.models.activations import positive
from sapper.models.graph import IDENTITY, RELU, Dense, Graph, Map, Node, Term
from sapper.threat.tensors import on_host

_MOST_WEIGHTS = 2**25
_FEW_PRODUCTS = 2**12


@dataclass(frozen=True)
class Reduced:
    """A dense network from the row's change to its margins, through the units that are not linear on the box.

    Attributes:
        graph: Each layer's `bias_error` is all of its rounding: the user's, and that of any sums over this graph.
        box: One row.
        low, high: For each layer but the last, one row of the units' ranges.
    """

    graph: Graph
    box: Box
    low: list[Tensor]
    high: list[Tensor]


def reduce(enclosure: Enclosure, box: Box, sums: Tensor, offset: Tensor, deadline: float) -> Reduced | None:
    """The network of an enclosure of one row, for the margins ``sums @ outputs + offset``.

    None if it would take too much memory, or cannot be made by the deadline.
    """
    reduced = _Reduction(enclosure, box).run(sums, offset, deadline)
    return reduced and _quickest(reduced)


def _quickest(reduced: Reduced) -> Reduced:
    """A small network goes to NumPy, whose operations have less overhead. The allowances need its precision kept."""
    graph = reduced.graph
    plain = all(isinstance(term.map, Dense) for layer in graph.layers for term in layer.terms)
    if not plain or graph.products() > _FEW_PRODUCTS:
        return reduced
    low, high = ([on_host(end) for end in ends] for ends in (reduced.low, reduced.high))
    return Reduced(graph.changed(on_host), reduced.box.changed(on_host), low, high)


class _Reduction:
    """The units that are not linear stay, and the others become weights between those.

    Attributes:
        bent: By layer, the positions of the units that are kept.
    """

    def __init__(self, enclosure: Enclosure, box: Box) -> None:
        self.enclosure, self.box, self.xp = enclosure, box, enclosure.xp
        self.bent: dict[int, Tensor] = {}
        for k, layer in enumerate(enclosure.layers):
            bent = layer.unstable[0] | (layer.activation is not RELU)
            if layer.activation is not IDENTITY and self.xp.any(bent):
                self.bent[k] = self.xp.nonzero(bent)[0]
        self.kept = sum(map(len, self.bent.values()))

    def run(self, sums: Tensor, offset: Tensor, deadline: float) -> Reduced | None:
        xp, graph, layers = self.xp, self.enclosure.graph, self.enclosure.layers
        if (graph.n_inputs + self.kept) * (self.kept + len(sums)) > _MOST_WEIGHTS:
            return None
        nodes = []
        for k, units in self.bent.items():
            if time.perf_counter() + len(units) * graph.products(k + 1) / pace(graph) > deadline:
                return None
            everyone = xp.arange(graph.sizes[k + 1], device=device(units))
            parts = (
                xp.astype(units[piece, None] == everyone, sums.dtype) for piece in self._pieces(len(units))
            )
            nodes.append(self._node(k, parts, layers[k].inner[0, units]))
        parts = (sums[piece] for piece in self._pieces(len(sums)))
        nodes.append(self._node(len(layers) - 1, parts, sums @ layers[-1].inner[0] + offset))
        low, high = ([getattr(layers[k], end)[:, u] for k, u in self.bent.items()] for end in ("low", "high"))
        return Reduced(Graph(graph.n_inputs, tuple(nodes)), self.box, low, high)

    def _pieces(self, count: int) -> list[slice]:
        size = max(cells(self.enclosure.graph) // max(self.enclosure.graph.sizes), 16)
        return [slice(start, start + size) for start in range(0, count, size)]

    def _node(self, top: int, parts: Any, value: Tensor) -> Node:
        """A layer for some weighted sums of what goes into the activation of layer `top`."""
        xp, enclosure = self.xp, self.enclosure
        noise, *weights = (
            xp.concat(list(kind)) for kind in zip(*(self._expand(top, part) for part in parts))
        )
        bulk = abs(value) + abs(weights[0]) @ xp.maximum(*self.box.sides)[0]
        for (k, units), matrix in zip(self.bent.items(), weights[1:]):
            value = value - matrix @ enclosure.values[k + 1][0, units]
            bulk = bulk + 2 * abs(matrix) @ xp.maximum(*map(abs, enclosure.boxes[k + 1]))[0, units]
        terms = tuple(Term(source, _compact(matrix.T)) for source, matrix in enumerate(weights))
        count = 2 * (self.kept + enclosure.graph.sizes[-1])
        noise = (
            noise * (1 + roundings(bulk, count + sum(enclosure.graph.sizes))) + roundings(bulk, count) * bulk
        )
        return Node(terms, value, noise, enclosure.layers[top].activation)

    def _expand(self, top: int, weights: Tensor) -> list[Tensor]:
        """Those sums' noise, then their weights of the input and of each earlier layer's kept units."""
        noises, found = [], {}

        def step(k: int, outer: Tensor) -> Tensor:
            layer = self.enclosure.layers[k]
            if k < top and layer.activation is not IDENTITY:
                if k in self.bent:
                    found[k] = outer[:, self.bent[k]]
                on = (layer.low[0] >= 0) & (layer.activation is RELU)
                if layer.activation is RELU:  # one that counts as off may be on by a hair
                    noises.append(abs(outer) @ (positive(layer.high[0]) * ~(on | layer.unstable[0])))
                outer = outer * on
            noises.append(abs(outer) @ layer.noise[0])
            return outer

        slopes = backward(self.enclosure.graph, top + 1, weights, step)
        earlier = (found.get(k, 0 * slopes[:, :1] * units) for k, units in self.bent.items() if k < top)
        return [sum(noises), slopes, *earlier]


def _compact(weights: Tensor) -> Map:
    """Convolutions leave matrices that are mostly 0."""
    if not is_torch_array(weights):
        return Dense(weights)
    from sapper.models.deep.maps import Sparse

    return Sparse.of(weights) if Sparse.suits(weights) else Dense(weights)
