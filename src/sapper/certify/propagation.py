"""Bound propagation over the layer form, for NumPy arrays and for torch tensors on any device.

Every bound holds for the user's model with its rounding, and allows for the rounding of the sums made here. An
overflow ends in NaN or infinity, so a caller must take only a true comparison, such as ``bound < 0``, as proof.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_torch_array

from sapper._types import Array, Tensor
from sapper.certify.lines import NEAREST, Lines, Slopes, enclose
from sapper.certify.region import Box, Differences, Region, dot, roundings
from sapper.models.activations import Activation, sign
from sapper.models.graph import IDENTITY, RELU, Dense, Graph, Node, Scale
from sapper.threat.tensors import on_host

_RISING = {"identity", "relu", "tanh", "logistic", "exp"}
_CELLS = {"cpu": 2**19}  # weights held at once: on a CPU they should stay in cache
_ACCELERATED_CELLS = 2**25
#: More products a second than a machine is likely to manage. Work that would overrun even so is not begun.
_PACE = {"cpu": 1e11}
_ACCELERATED_PACE = 1e13


@dataclass(frozen=True)
class Scheme:
    """What sets one method of propagation apart.

    Attributes:
        substitutes: Whether margins are bounded by substituting the layers' lines backwards...
        narrows: ...and whether the units' ranges are.
        intervals: Whether intervals count too, and spare that work for the ReLUs that they show to be stable.
        rounds: Whether to allow for the rounding of sums. Without that, a bound is no proof.
    """

    substitutes: bool = True
    narrows: bool = True
    intervals: bool = True
    slopes: Slopes = field(default_factory=dict)
    rounds: bool = True


SCHEMES = {
    "intervals": Scheme(substitutes=False, narrows=False),
    "wong-kolter": Scheme(intervals=False),
    "crown": Scheme(slopes=NEAREST),
}


def backward(graph: Graph, top: int, weights: Tensor, step: Callable[[int, Tensor], Tensor | None]) -> Tensor:
    """Carry weights of the value `top` back to weights of the input; None if none get there.

    `step` takes a layer's position and the weights of its outputs, and gives those of its sum, or None to stop.
    """
    pending = {top: weights}
    for k in range(top - 1, -1, -1):
        if k + 1 in pending and (inner := step(k, pending.pop(k + 1))) is not None:
            for term in graph.layers[k].terms:
                part = (
                    inner.through(term.map, graph)
                    if isinstance(inner, Differences)
                    else term.map.backward(inner)
                )
                pending[term.source] = pending[term.source] + part if term.source in pending else part
    return pending.get(0)


def substitute(graph: Graph, lines: list[Lines], weights: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted sums of the last lined layer's outputs change by at most ``constant + slopes @ change``."""
    constants = []

    def step(k: int, outer: Tensor) -> Tensor:
        constant, inner = lines[k].above(outer)
        constants.append(constant)
        return inner

    slopes = backward(graph, len(lines), weights, step)
    return sum(constants), slopes


@dataclass(frozen=True)
class Enclosed:
    """What is known of a layer over a region. The arrays are rows by units.

    Attributes:
        inner, outer: What goes into the activation at the row itself, and what comes out.
        low, high: The range of what goes in.
        noise: How far rounding can shift it from `inner` plus the terms' maps of their sources' changes.
        depth: The number of the graph's layers.
    """

    activation: Activation
    inner: Tensor
    outer: Tensor
    low: Tensor
    high: Tensor
    noise: Tensor
    slopes: Slopes
    depth: int

    @cached_property
    def lines(self) -> Lines:
        """From that sum of changes to the change of the outputs. Changes round less than values do."""
        if self.activation is IDENTITY:
            return Lines(None, -self.noise, None, self.noise).widened(self.depth)
        lines = enclose(self.activation, self.low, self.high, self.slopes)
        return lines.around(self.inner, self.outer, self.noise).widened(self.depth)

    @property
    def unstable(self) -> Tensor:
        """Where a ReLU could be off, and on by more than rounding. Pooling's gaps between dead units are not."""
        return (self.low < 0) & (self.high > 2 * self.noise)

    @property
    def box(self) -> tuple[Tensor, Tensor]:
        """The range of the outputs."""
        if self.activation.name in _RISING:
            return self.activation.value(self.low), self.activation.value(self.high)
        return self.activation.band(self.low, self.high, array_namespace(self.low).zeros_like(self.low))


class Enclosure:
    """The range of every unit of a graph over a region, and lines around each.

    Args:
        deadline: By `time.perf_counter`. Units that cannot be reached by then keep their intervals.

    Attributes:
        layers: One for each layer of the graph.
        values: Each of the graph's values at the rows.
        boxes: The least and the greatest that each value can be.
    """

    def __init__(
        self, graph: Graph, region: Region, scheme: Scheme = SCHEMES["crown"], deadline: float = math.inf
    ) -> None:
        self.graph, self.region, self.scheme, self.deadline = graph, region, scheme, deadline
        self.xp = graph.xp
        down, up = region.sides
        self.layers: list[Enclosed] = []
        self.values = [region.lifted]
        self.boxes = [(region.lifted - down, region.lifted + up)]
        self._sizes: list[Tensor] = []
        self._underflow: Tensor = 0.0
        self._filled = {0} if region.is_box else set()  # values that can be anywhere in their boxes
        for layer, absolute in zip(graph.layers, graph.absolute.layers):
            self._add(layer, absolute)

    @property
    def lines(self) -> list[Lines]:
        return [layer.lines for layer in self.layers]

    def above(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Weighted sums of the outputs are at most ``value + slopes @ change``.

        Here and below, `sums` is rows by sums by outputs, or `Differences`.
        """
        xp, count = self.xp, max(cells(self.graph) * 16 // (max(self.graph.sizes) * sums.shape[0]), 1)
        pieces = (sums[:, start : start + count] for start in range(0, sums.shape[1], count))
        constants, slopes = zip(*(substitute(self.graph, self.lines, piece) for piece in pieces))
        return dot(sums, self.values[-1]) + xp.concat(constants, axis=1), xp.concat(slopes, axis=1)

    def by_intervals(self, sums: Tensor) -> Tensor:
        """Bounds above weighted sums of the outputs, from the intervals of the last units that are not linear."""
        constants = [dot(sums, self.values[-1])]

        def step(k: int, outer: Tensor) -> Tensor | None:
            layer = self.graph.layers[k]
            ends = layer.activation is not IDENTITY or bool(layer.greatest)
            if ends:
                low, high = (end - self.values[k + 1] for end in self.boxes[k + 1])
                lines = Lines(None, low, None, high).widened(len(self.layers))
            else:
                lines = self.layers[k].lines
            constants.append(lines.above(outer)[0])
            return None if ends else outer

        slopes = backward(self.graph, len(self.layers), sums, step)
        return sum(constants, 0 if slopes is None else self.region.rise(slopes))

    def greatest(self, sums: Tensor) -> Tensor:
        """The scheme's best bounds above weighted sums of the outputs, as rows by sums."""
        if not self.scheme.substitutes:
            return self.by_intervals(sums)
        value, slopes = self.above(sums)
        most = value + self.region.rise(slopes)
        return self.xp.minimum(most, self.by_intervals(sums)) if self.scheme.intervals else most

    def lean(self, change: Tensor) -> None:
        """Turn each ReLU's lower line halfway to the slope that the ReLU has after a change of each row."""
        values = [self.region.lifted + change]
        for k, (layer, known) in enumerate(zip(self.graph.layers, self.layers)):
            values.append(layer.activation.value(layer.inner(values)))
            if layer.activation is RELU:
                slope = (known.lines.lower_slope + sign(values[-1])) / 2
                self.layers[k] = replace(known, slopes={"relu": lambda *_, slope=slope: slope})

    def _add(self, layer: Node, absolute: Node) -> None:
        inner, (low, high, reach) = layer.inner(self.values), self._interval(layer, absolute)
        noise = self._noise(layer, absolute, reach) if self.scheme.rounds else self.xp.zeros_like(inner)
        ends, slopes = (low - noise, high + noise), self.scheme.slopes
        found = Enclosed(IDENTITY, inner, inner, *ends, noise, slopes, len(self.graph.layers))
        exact = len(layer.terms) == 1 and layer.terms[0].source in self._filled
        if layer.activation is not IDENTITY:
            low, high = ends if exact else self._narrowed(layer, found)
            outer = layer.activation.value(inner)
            found = replace(found, activation=layer.activation, outer=outer, low=low, high=high)
        elif exact and isinstance(layer.terms[0].map, Scale):
            self._filled.add(len(self.values))
        self.layers.append(found)
        self.values.append(found.outer)
        self.boxes.append(found.box)

    def _noise(self, layer: Node, absolute: Node, reach: Tensor) -> Tensor:
        """The user's rounding, and that of the sums here: of values forwards, and of changes backwards."""
        xp, depth, first = self.xp, len(self.graph.layers), layer.terms[0]
        self._sizes.append(xp.maximum(*map(abs, self.boxes[-1])))
        # A weight that underflows loses up to this much for each product, times its unit's size.
        self._underflow += xp.sum(self._sizes[-1] * (2**20 * xp.finfo(reach.dtype).smallest_normal), axis=1)
        bulk = absolute.inner(self._sizes)
        forth, back = (sum(term.map.fan[side] for term in layer.terms) for side in (0, 1))
        share = first.share(self._sizes[first.source], 16) if len(layer.terms) == 1 else 1.0
        error = roundings(bulk, forth) * share + (len(self.layers) == depth - 1) * roundings(bulk, layer.size)
        users = xp.where(bulk < self.graph.largest / 2, layer.noise(self._sizes), math.inf)
        return users + error * bulk + roundings(bulk, back + depth) * 2 * reach + self._underflow[:, None]

    def _interval(self, layer: Node, absolute: Node) -> tuple[Tensor, Tensor, Tensor]:
        """The range of a layer's sum, and half the range that its terms alone give."""
        middle, reach = layer.bias, 0
        for term, size in zip(layer.terms, absolute.terms):
            low, high = self.boxes[term.source]
            middle = middle + term.map.forward(low / 2 + high / 2)
            reach = reach + size.map.forward(high / 2 - low / 2)
        if not layer.greatest:
            return middle - reach, middle + reach, reach
        ends = ([term.map.forward(self.boxes[term.source][i]) for term in layer.greatest] for i in (0, 1))
        low, high = (self.xp.maximum(*pair) for pair in ends)
        return low, high, reach

    def _narrowed(self, layer: Node, sums: Enclosed) -> tuple[Tensor, Tensor]:
        """A layer's ranges by substitution. Even interval arithmetic does that for its first activation."""
        xp, term, low, high = self.xp, layer.terms[0], sums.low, sums.high
        if len(layer.terms) == 1 and term.source == 0 and isinstance(term.map, Dense):
            weights = term.map.weights.T  # the same for all rows
            both = self.region.rise(xp.concat([-weights, weights], axis=0))
            falls, rises = both[:, : layer.size] + sums.noise, both[:, layer.size :] + sums.noise
        elif self.scheme.narrows or (
            not self.region.is_box and all(o.activation is IDENTITY for o in self.layers)
        ):
            falls, rises = self._swings(
                [*self.lines, sums.lines], sums, layer.activation is RELU and self.scheme.intervals
            )
        else:
            return low, high
        least, most = sums.inner - falls, sums.inner + rises
        if not self.scheme.intervals:  # but for the units that time ran out on
            return xp.where(falls == math.inf, low, least), xp.where(rises == math.inf, high, most)
        return xp.where(low > least, low, least), xp.where(high < most, high, most)

    def _swings(self, lines: list[Lines], sums: Enclosed, spares_stable: bool) -> tuple[Tensor, Tensor]:
        """How far each sum can fall and rise. The side towards 0 comes first, and may show a ReLU to be stable."""
        above = sums.inner > 0
        outwards = 2 * self.xp.astype(above, sums.inner.dtype) - 1
        wanted = sums.unstable | (not spares_stable)
        towards = self._rises(lines, -outwards * wanted)
        if spares_stable and all(later.activation is IDENTITY for later in self.graph.layers[len(lines) :]):
            wanted = wanted & (towards > abs(sums.inner))  # no later interval gains from the other side
        away = self._rises(lines, outwards * wanted)
        return self.xp.where(above, towards, away), self.xp.where(above, away, towards)

    def _rises(self, lines: list[Lines], signs: Tensor) -> Tensor:
        """How far each unit of the last lined layer, times its sign, can rise; infinity for a sign of 0."""
        xp, graph, region, n_rows = self.xp, self.graph, self.region, len(signs)
        windows = self._windows(len(lines))
        if windows:  # each position of each row is a row of a small network
            graph, signs = windows.graph, windows.by_position(signs)
            # Slopes are 0 in the padding, which keeps weights there from reaching real units.
            lines = [one.sloped() if k + 1 in windows.leaky else one for k, one in enumerate(lines)]
        rises, counts = xp.full_like(signs, math.inf), on_host(xp.sum(signs != 0, axis=1))
        seconds = int(counts.sum()) * graph.products(len(lines)) / pace(graph)
        order = xp.argsort(xp.astype(signs == 0, xp.int8), axis=1, stable=True)
        units = xp.arange(signs.shape[1], device=device(signs))
        for places, columns in _tiles(counts, cells(graph) // max(graph.sizes[: len(lines) + 1])):
            if time.perf_counter() + seconds > self.deadline:
                break
            seconds, rows = 0.0, xp.asarray(places, device=device(signs))
            if windows:
                assert isinstance(region, Box)
                part: Region = region.changed(windows.picker(0, rows))
                own = [one.changed(windows.picker(k + 1, rows)) for k, one in enumerate(lines)]
            else:
                part, own = region.rows(rows), [one.changed(itemgetter(rows)) for one in lines]
            picks = order[rows, columns]
            constant, slopes = substitute(graph, own, (picks[:, :, None] == units) * signs[rows][:, None])
            rises[rows[:, None], picks] = constant + part.rise(slopes)
        rises = xp.where(signs != 0, rises, math.inf)
        return windows.by_row(rises, n_rows) if windows else rises

    def _windows(self, top: int) -> Any:
        if not (is_torch_array(self.values[0]) and isinstance(self.region, Box)):
            return None
        from sapper.models.deep.windows import windows_of

        return windows_of(self.graph, top)


def _tiles(counts: Array, most: int) -> Iterator[tuple[Array, slice]]:
    """Cover the first `counts` columns of each row with blocks of about `most` cells, alike rows together."""
    order, start, most = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)], 0, max(most, 16)
    while start < len(order):
        width = int(counts[order[start]])
        rows = order[start : start + max(most // width, 1)]
        pieces = max(round(width / most), 1)
        yield from ((rows, slice(i * width // pieces, (i + 1) * width // pieces)) for i in range(pieces))
        start += len(rows)


def _kind(graph: Graph) -> str:
    return getattr(device(graph.layers[0].bias), "type", "cpu")


def cells(graph: Graph) -> int:
    return _CELLS.get(_kind(graph), _ACCELERATED_CELLS)


def pace(graph: Graph) -> float:
    return _PACE.get(_kind(graph), _ACCELERATED_PACE)
