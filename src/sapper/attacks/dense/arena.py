"""Rows under a gradient attack, held where the model computes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from sapper._types import Array, Tensor
from sapper.attacks.gradient_aims import by_slot, span, within, without_gradients
from sapper.models.smooth import Smooth
from sapper.problem.batch import Batch
from sapper.problem.contest import Contest, Loss, margin_loss
from sapper.problem.problem import Problem
from sapper.problem.projection import Moves
from sapper.problem.repair import repair
from sapper.threat.table import row_blocks

#: The next multiples of a change to try, when the model's rounding or the threat's steps undo an evasion.
_FURTHER = (1.0001, 1.003, 1.03, 1.3, 2.0)
#: What an arena works out once, and is the same for all rows.
_BY_FEATURE = ("span", "reach", "_step")


class Slope(NamedTuple):
    """At one change for each row: the loss, the goal's margin, the classes' scores and the loss's gradient."""

    value: Tensor
    margin: Tensor
    classes: Tensor
    gradient: Tensor


@dataclass(frozen=True, kw_only=True)
class DenseAttack:
    """An attack that moves numeric features by their gradients. Categories stay as they are."""

    def unsupported(self, problem: Problem) -> str | None:
        if problem.core is not None and problem.core.rule.kind == "duels":
            return "the model votes between pairs of classes"
        return without_gradients(problem)

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        rows = batch.open_rows()
        if (rows := rows[batch.seconds_left(rows) > 0]).size:
            with np.errstate(all="ignore"):  # far points may overflow, and then count as failures
                self.attack(Arena.of(batch, rows), rng)

    def attack(self, arena: "Arena", rng: np.random.Generator) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Arena:
    """Some rows of a batch, which may repeat. A `delta` holds a change for each, as a tensor like `x`.

    Only `take`, `offer` and the core's `fetch` pass between the host and the device.

    Attributes:
        rows: Their positions in the batch, on the host.
        x: The rows as lifted points.
        moves: What they may do, with steps ignored. Under an L-infinity budget the room lies within it.
        deadline: When their time is up, by `time.perf_counter`.
    """

    batch: Batch
    core: Smooth
    rows: Array
    x: Tensor
    moves: Moves
    contest: Contest
    deadline: float

    @classmethod
    def of(cls, batch: Batch, rows: Array) -> Self:
        problem, space, core = batch.problem, batch.problem.space, batch.problem.core
        assert isinstance(core, Smooth)
        deadline = time.perf_counter() + batch.seconds_left(np.unique(rows)).sum()
        prices, rooms = (space.price_down, space.price_up), space.room(batch.x[rows])
        for price, room in zip(prices, rooms):
            room[:, space.categorical] = 0
            if space.norm == "linf" and problem.threat.budget is not None:
                np.minimum(room, _affordable(price, space.step, problem.threat.budget), out=room)
        extra = space.width - space.size
        parts = [by_slot(space, price, 1) for price in prices]
        parts += [np.pad(room, ((0, 0), (0, extra))) if extra else room for room in rooms]
        moves = Moves(space.norm, *map(core.place, parts))
        contest = Contest.of(problem.goal, core, batch.truth[rows], 2 * problem.oracle.jitter)
        return cls(batch, core, rows, core.place(space.lift(batch.x[rows])), moves, contest, deadline)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def xp(self) -> Any:
        return self.moves.xp

    @property
    def late(self) -> bool:
        return time.perf_counter() > self.deadline

    @property
    def budget(self) -> float | None:
        return self.batch.problem.threat.budget

    @cached_property
    def span(self) -> Tensor:
        """A long move of each feature; see `gradient_aims.span`."""
        space = self.core.space
        return self.core.place(by_slot(space, span(space), 1))

    @cached_property
    def reach(self) -> Tensor:
        """How far the budget takes each feature by itself, in its cheaper direction; `span` if it sets no limit."""
        xp, space = self.xp, self.core.space
        if space.norm == "l0":
            return self.span
        price = xp.minimum(self.moves.price_down, self.moves.price_up)
        reach = xp.where(price > 0, self.budget / price, self.span)
        width = by_slot(space, space.high - space.low)
        return xp.minimum(reach, self.core.place(width)) if space.norm == "linf" else reach

    @cached_property
    def _step(self) -> Tensor:
        return self.core.place(by_slot(self.core.space, self.core.space.step))

    def on_grid(self, delta: Tensor) -> Tensor:
        """Changes rounded to the threat's steps, and cut to the rooms."""
        if not self.core.space.continuous:
            delta = self.xp.where(self._step > 0, self.xp.round(delta / self._step) * self._step, delta)
        return self.moves.boxed(delta)

    def take(self, which: Array) -> Self:
        """The rows at these positions, which are on the host."""
        places = self.core.place(which)
        parts = {"x": self.x[places], "moves": self.moves.take(places), "contest": self.contest.take(places)}
        taken = replace(self, rows=self.rows[which], **parts)
        vars(taken).update({name: vars(self)[name] for name in _BY_FEATURE if name in vars(self)})
        return taken

    def aimed(self, target: Array) -> Self:
        """The same rows, each pursuing one class."""
        return replace(self, contest=self.contest.aimed(self.core.place(target)))

    def chunks(self) -> Iterator[slice]:
        """Ranges of rows that the model takes in one call."""
        size = -(-len(self) // -(-len(self) // self.core.batch_size)) if len(self) else 1
        return (slice(start, start + size) for start in range(0, len(self), size))

    def part(self, chunk: slice) -> Self:
        """The rows of one of the `chunks`."""
        return self.take(np.arange(len(self))[chunk])

    def classes(self, delta: Tensor) -> Tensor:
        return self.contest.classes(self.core.evaluate(self.x + delta))

    def margin(self, delta: Tensor) -> Tensor:
        """Above 0 where the change evades."""
        return self.contest.margin(self.classes(delta))

    def slope(self, delta: Tensor, loss: Loss = margin_loss, *, gradient: bool = True) -> Slope:
        if not gradient:
            classes = self.classes(delta)
            return Slope(loss(self.contest, classes)[0], self.contest.margin(classes), classes, None)
        parts = []
        for chunk in self.chunks():
            contest = self.contest if len(self) <= self.core.batch_size else self.contest.take(chunk)
            scores, pullback = self.core.linearise(self.x[chunk] + delta[chunk])
            classes = contest.classes(scores)
            value, direction = loss(contest, classes)
            parts.append(Slope(value, contest.margin(classes), classes, pullback(contest.pulled(direction))))
        return parts[0] if len(parts) == 1 else Slope(*map(self.xp.concat, zip(*parts)))

    def offer(self, delta: Tensor, which: Array | None = None) -> Array:
        """Put changes that evade the core before the referee, made valid; all, or those at some positions.

        Returns which of those rows now have a witness within the budget.
        """
        batch, space = self.batch, self.core.space
        rows, delta = (
            (self.rows, delta) if which is None else (self.rows[which], delta[self.core.place(which)])
        )
        change = self.core.fetch(delta)[:, : space.size]
        for block in row_blocks(len(rows), 8 * space.size):  # these fit in cache
            todo = np.arange(len(rows))[block]
            for further in (1.0, *_FURTHER):
                todo = todo[~batch.offer(rows[todo], self._valid(rows[todo], further * change[todo]))]
                if not todo.size:
                    break
        return np.isfinite(batch.upper[rows]) & (batch.upper[rows] <= batch.problem.limit)

    def _valid(self, rows: Array, change: Array) -> Array:
        problem, x = self.batch.problem, self.batch.x[rows]
        if self.budget is None or not problem.space.continuous:
            z = problem.space.snap(x, x + change)
        else:  # rounding to the rows' precision must not pass the budget
            z = problem.space.snap(x, x + change * (1.0 if problem.space.norm == "l0" else 1 - 2e-7), "in")
        if (over := np.flatnonzero(problem.space.cost(x, z) > problem.limit)).size:
            z[over] = within(problem.space, x[over], z[over], problem.limit)
        return repair(problem.rules, x, z) if problem.threat.relations else z


def _affordable(price: Array, step: Array, budget: float) -> Array:
    """How far each feature can move for the budget, in whole steps where it has them."""
    with np.errstate(all="ignore"):
        far = np.where(price > 0, budget / price, np.inf)
        return np.where(step > 0, np.floor(far / step * (1 + 1e-9)) * step, far)
