"""The set of inputs that a bound covers, and its lean form for any array library and device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from array_api_compat import array_namespace, device

from sapper._types import Array, Tensor
from sapper.models.activations import detached, positive, sign
from sapper.models.graph import Dense, Graph, Map
from sapper.problem.projection import Moves, best_step
from sapper.threat.tensors import on_host


class Region(Protocol):
    """For each row, a convex set of changes to the point `lifted`, which holds the change 0."""

    @property
    def lifted(self) -> Tensor: ...

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """How far each input can fall and rise."""

    @property
    def is_box(self) -> bool:
        """Whether the sides say all there is."""

    def rows(self, rows: Any) -> Self: ...

    def rise(self, slopes: Tensor) -> Tensor:
        """How far linear functions can rise at most, as rows by functions.

        `slopes` is functions by inputs, or rows by functions by inputs.
        """


@dataclass(frozen=True)
class Box:
    """The changes from `-down` to `up` whose priced norm is at most 1. All arrays are rows by inputs.

    Attributes:
        norm: ``"l1"`` or ``"l2"``; or ``"linf"``, which is all in the sides and needs no prices.
    """

    lifted: Tensor
    down: Tensor
    up: Tensor
    norm: str = "linf"
    price_down: Tensor = None
    price_up: Tensor = None

    @classmethod
    def within(cls, lifted: Tensor, moves: Moves, radius: Tensor | float) -> "Box":
        """What the moves allow at a cost of at most `radius`, which is one number or one for each row."""
        xp, radius = moves.xp, moves.per_row(radius)
        rooms, prices = [], []
        for room, price in ((moves.room_down, moves.price_down), (moves.room_up, moves.price_up)):
            paid = price > 0
            rooms.append(xp.where(paid, xp.minimum(room, radius / xp.where(paid, price, 1.0)), room))
            prices.append(xp.broadcast_to(price / xp.where(radius > 0, radius, 1.0), lifted.shape))
        return cls(lifted, rooms[0], rooms[1], moves.norm, *(() if moves.norm == "linf" else prices))

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        return self.down, self.up

    @property
    def is_box(self) -> bool:
        return self.norm == "linf"

    @cached_property
    def xp(self) -> Any:
        return array_namespace(self.lifted)

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Box":
        """The box with a function applied to each of its arrays."""
        names = ("lifted", "down", "up", *(() if self.is_box else ("price_down", "price_up")))
        return replace(self, **{name: change(getattr(self, name)) for name in names})

    def rows(self, rows: Any) -> "Box":
        return self.changed(lambda array: array[rows])

    def shortened(self, changes: Tensor) -> Tensor:
        """Changes that are within the sides, scaled down until their norm fits too."""
        if self.is_box:
            return changes
        cost = Moves(self.norm, self.price_down, self.price_up, self.down, self.up).cost(changes)
        return changes / cost.clip(1, None)[:, None]

    def rise(self, slopes: Tensor) -> Tensor:
        if not self.is_box:
            return self.climb(slopes)[0]
        most = dot(positive(slopes), self.up) + dot(positive(-slopes), self.down)
        return most * (1 + roundings(most, slopes.shape[-1]))

    def climb(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The `rise` of linear functions, and the changes that reach it, as rows by functions by inputs."""
        xp = self.xp
        if self.is_box:
            peak = (sign(slopes) * xp.finfo(slopes.dtype).max).clip(-self.down[:, None], self.up[:, None])
        else:
            parts = (self.price_down, self.price_up, self.down, self.up)
            spread = xp.broadcast_arrays(detached(slopes), *(detached(part)[:, None] for part in parts))
            gradient, *flat = (array.reshape(math.prod(array.shape[:2]), -1) for array in spread)
            peak = best_step(Moves(self.norm, *flat), gradient, 1.0).reshape(spread[0].shape)
        count = slopes.shape[-1] * (1 if self.is_box else 4)
        return xp.sum(slopes * peak, axis=-1) * (1 + roundings(slopes, count)), peak


@dataclass(frozen=True)
class Differences:
    """Sums that each take one output less another, given by position as rows by sums.

    As weights they would be rows by sums by outputs, which grows with the square of the number of classes.
    """

    plus: Tensor
    minus: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.plus.shape)

    def __getitem__(self, which: Any) -> "Differences":
        return Differences(self.plus[which], self.minus[which])

    def on(self, graph: Graph) -> "Differences":
        """In the graph's own library and on its device."""
        where = device(graph.layers[0].bias)
        return Differences(*(graph.xp.asarray(end, device=where) for end in (self.plus, self.minus)))

    def of(self, highs: Tensor, lows: Tensor) -> Tensor:
        """Their greatest values, for outputs within these ends. An overflow in any output spoils its whole row."""
        xp = array_namespace(highs)
        found = xp.take_along_axis(highs, self.plus, axis=1) - xp.take_along_axis(lows, self.minus, axis=1)
        return found * (self.plus != self.minus) + xp.sum(0 * highs + 0 * lows, axis=1, keepdims=True)

    def through(self, linear: Map, graph: Graph) -> Tensor:
        """Their weights of the inputs of a map that ends in the graph's outputs."""
        if isinstance(linear, Dense):
            by_output = linear.weights.T
        else:
            by_output = linear.backward(graph.array(graph.xp.eye(graph.sizes[-1])))
        # The gradient of plain indexing is added up in an order that varies with a CPU's threads.
        plus, minus = (graph.xp.take(by_output, end.reshape(-1), axis=0) for end in (self.plus, self.minus))
        return (plus - minus).reshape(*self.shape, by_output.shape[1])

    def weights(self, n_outputs: int) -> Array:
        """In full, on the host."""
        plus, minus = (on_host(end)[..., None] == np.arange(n_outputs) for end in (self.plus, self.minus))
        return 1.0 * plus - minus


def dot(weights: Tensor, amounts: Tensor) -> Tensor:
    """Rows by functions, whether or not the rows share their functions."""
    if isinstance(weights, Differences):
        return weights.of(amounts, amounts)
    return amounts @ weights.T if weights.ndim == 2 else (amounts[:, None] @ weights.mT)[:, 0]


def roundings(like: Tensor, count: int) -> float:
    """The relative error of this many roundings in a row, and of a few more, in an array's precision."""
    return math.expm1((count + 16) * float(array_namespace(like).finfo(like.dtype).eps) / 2)
