"""One row's moves and their cost, as part of a program.

Everything here relaxes the threat: each point that the threat allows within the cap has a solution that costs
no more. Squares are approximated from the safe side, very fine steps count as continuous, and a move without
end is cut off at a horizon beyond which it "escapes", satisfying every row that it helps.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from sapper._types import Array
from sapper.solvers.milp.program import Program, Sum, total
from sapper.threat.space import EPS32, Space

#: Costs count as no higher than this, which keeps their squares finite.
DEAREST = 1e100
_MOST_STEPS = 1e5  # beyond this, one step is lost in the solver's tolerances
_FEW_STEPS = 12  # a square is exact at each of this many steps
_FURTHEST = 1e6  # a horizon beyond this would leave the solver too few digits for ordinary moves
_FIRST_KNOTS = 1.6 ** -np.arange(9.0)
_NEARBY = 1 + np.array([0, -0.01, 0.01, -0.03, 0.03, -0.07, 0.07, -0.14, 0.14])


@dataclass
class Lessons:
    """What earlier solutions for a row have shown to need more care.

    Attributes:
        horizon: How far a move without end is followed, in ranges of its feature.
        knots: By feature and sign, the sizes of a move at which its square is exact.
    """

    horizon: float = 16.0
    knots: dict[tuple[int, int], list[float]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class Side:
    """The move of a numeric feature in one direction.

    Attributes:
        size: How far it goes, at most `reach`.
        step: Its step, or 0 if the program treats it as continuous.
        moved, escaped: Flags, where they are needed.
        under, over: Bounds on ``(size / reach)**2``, once asked for.
    """

    feature: int
    sign: int
    size: Sum
    reach: float
    step: float
    moved: Sum | None = None
    escaped: Sum | None = None
    under: Sum | None = None
    over: Sum | None = None


class Formulation:
    """The changes of the row `x` that cost at most `cap`. A feature gets variables when it is first mentioned.

    Attributes:
        room: Down and up by features: how far each can move within the cap.
        endless: Down and up by features: the moves that the cap does not bound.
        extent: A natural size for each feature's moves.
        useful: Down and up by features: the moves that can serve a purpose. Settle it before mentioning any.
        claims: By feature: flags, each with the exact range of values that it stands for.
        cautions: The rows that a witness should clear by some amount, with the flag that switches each on.
    """

    def __init__(self, space: Space, x: Array, cap: float, lessons: Lessons, deadline: float) -> None:
        self.space, self.x, self.cap, self.lessons, self.deadline = space, x, cap, lessons, deadline
        self.program = Program()
        self.low, self.high = (end[0] for end in space.limits(x[None]))
        self.price = np.stack([space.price_down, space.price_up])
        self.room = self._affordable(np.fmax([x - self.low, self.high - x], 0))
        self.endless = (self.price == 0) | (space.norm == "l0" or cap == np.inf)
        spread = np.where(space.most > space.least, space.most - space.least, np.where(x != 0, np.abs(x), 1))
        self.extent = np.fmax(spread, space.step)
        self.useful = np.zeros((2, space.size), dtype=bool)
        self.claims: dict[int, list[tuple[Sum, float, float]]] = defaultdict(list)
        self.cautions: list[tuple[int, Sum | None, float]] = []
        self.sides: dict[int, list[Side]] = {}
        self._choices: dict[int, dict[int, Sum]] = {}
        self._charges: dict[int, list[Sum]] = defaultdict(list)
        self._power = 2 if space.norm == "l2" else 1
        self._unit = 1.0

    def check_time(self) -> float:
        """The seconds that are left. Raises `TimeoutError` if there are none."""
        if (left := self.deadline - time.perf_counter()) <= 0:
            raise TimeoutError
        return left

    def _affordable(self, room: Array) -> Array:
        space = self.space
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            paid = np.where(self.price > 0, self.cap / self.price, np.inf)
            steps = np.floor(paid / space.step * (1 + 1e-9)) * space.step
        once = np.where(self.price <= self.cap, np.inf, 0)
        # A witness may have to go a little further than the cap lets a solution go.
        by_size = np.where(space.step > 0, steps, 1.02 * paid)
        return np.minimum(room, np.where(space.categorical | (space.norm == "l0"), once, by_size))

    def sides_of(self, j: int) -> list[Side]:
        if j not in self.sides:
            self.sides[j] = [
                self._side(j, up) for up in (0, 1) if self.useful[up, j] and self.room[up, j] > 0
            ]
            self.charge(j, total(self._cost(side) for side in self.sides[j]))
            if any(side.moved or side.escaped for side in self.sides[j]):
                self._one_way(self.sides[j])
            self.check_time()
        return self.sides[j]

    def _side(self, j: int, up: int) -> Side:
        space, program, reach = self.space, self.program, float(self.room[up, j])
        step, endless = float(space.step[j]), False
        if j in space.deletable:
            step = reach
        elif self.endless[up, j]:
            horizon = self.lessons.horizon * float(self.extent[j])
            reach, endless = min(reach, horizon), reach > horizon
        if 0 < reach <= _MOST_STEPS * step:
            count = float(np.rint(reach / step))
            side = Side(j, 2 * up - 1, program.variable(count, whole=True) * step, count * step, step)
        else:
            side = Side(j, 2 * up - 1, program.variable() * reach, reach, 0.0)
        if space.norm == "l0":
            side.moved = program.flag()
            program.require(side.moved * side.reach - side.size)
        if endless:
            side.escaped = program.flag()
            program.require(side.size - side.escaped * side.reach)
        return side

    def _one_way(self, sides: list[Side]) -> None:
        """Forbid going both down and up, for where the two would not just cancel."""
        if len(sides) < 2:
            return
        down, up = sides
        if down.moved and up.moved:
            self.program.require(1 - down.moved - up.moved)
        else:
            rises = self.program.flag()
            self.program.require(rises * up.reach - up.size)
            self.program.require((1 - rises) * down.reach - down.size)

    def _cost(self, side: Side) -> Sum:
        price = float(self.price[int(side.sign > 0), side.feature])
        if side.moved is not None:
            return side.moved * price
        return (
            self._under(side) * (price * side.reach) ** 2 if self._power == 2 and price else side.size * price
        )

    def choices_of(self, j: int) -> dict[int, Sum]:
        """For a categorical feature, a flag for each code that it can take."""
        if j not in self._choices:
            own, codes = int(self.x[j]), range(int(self.low[j]), int(self.high[j]) + 1)
            flags = {c: self.program.flag() for c in codes if c != own and self.room[int(c > own), j] > 0}
            self.charge(j, total(f * self.price[int(c > own), j] ** self._power for c, f in flags.items()))
            self._choices[j] = flags | {own: 1 - total(flags.values())}
            self.program.require(self._choices[j][own])
        return self._choices[j]

    def charge(self, j: int, cost: Sum) -> None:
        """Feature `j` costs at least this; under L2, that is its square."""
        if cost.terms:
            self._charges[j].append(cost)

    def claim(self, j: int, flag: Sum, low: float, high: float) -> None:
        """A flag stands for this range of a feature, so it rules out the `claims` that lie outside."""
        for other, other_low, other_high in self.claims[j]:
            if low > other_high or high < other_low:
                self.program.require(1 - flag - other)

    def after_change(
        self,
        start: float,
        slots: Array,
        weights: Array,
        bonus: Array | None = None,
        curvature: Array | None = None,
    ) -> Sum:
        """`start` plus what the change adds to a weighted sum of slots, for use in a row ``sum >= 0``.

        `bonus` and `curvature` are by feature, as in `cheapest_move`. They count for those in `slots` only.
        """
        space, result, escapes = self.space, Sum({}, start), Sum()
        for slot, j, weight in zip(slots.tolist(), space.slot_feature[slots].tolist(), weights.tolist()):
            if slot >= space.size and space.categorical[j]:
                code = slot - space.first_slot[j]
                result.add(self.choices_of(j).get(code, 0.0), weight).add(-weight * (code == self.x[j]))
            if slot >= space.size or space.categorical[j]:
                continue
            curve = 0.0 if curvature is None else float(curvature[j])
            for side in self.sides_of(j):
                slope = side.sign * (weight + 2 * curve * self.x[j]) + (0 if bonus is None else bonus[j])
                result.add(side.size, float(slope))
                if curve:
                    result.add(self._over(side) if curve > 0 else self._under(side), curve * side.reach**2)
                if side.escaped is not None and (curve > 0 or slope + 2 * curve * side.reach > 0):
                    escapes.add(side.escaped)
        return result.add(escapes, max(-self.program.span(result)[0], 0)) if escapes.terms else result

    def any_of(self, options: list[Sum]) -> list[tuple[int | None, Sum | None]]:
        """Demand that one of these is 0 or more. Returns each one's row and the flag that switches it on."""
        flags: list[Sum | None] = [None]
        if len(options) != 1:
            chosen = [self.program.flag() for _ in options[1:]]
            first = 1 - total(chosen) if options else Sum({}, -1.0)
            self.program.require(first)
            flags = [first, *chosen]
        return [(self.program.require(option, flag), flag) for option, flag in zip(options, flags)]

    def _knots(self, side: Side, first: Array) -> list[float]:
        """Shares of a side's reach, from 0 to 1, at which its square is exact."""
        count = round(side.reach / side.step) if side.step else np.inf
        if count <= _FEW_STEPS:
            return np.linspace(0, 1, int(count) + 1).tolist()
        knots = np.concatenate(
            [[0, 1], first, np.array(self.lessons.knots[side.feature, side.sign]) / side.reach]
        )
        return np.unique(np.minimum(np.rint(knots * count) / count if side.step else knots, 1)).tolist()

    def _under(self, side: Side) -> Sum:
        if side.under is None:
            side.under, share, step = (
                self.program.variable(),
                side.size * (1 / side.reach),
                side.step / side.reach,
            )
            for knot in self._knots(side, _FIRST_KNOTS)[1:]:  # the line through this step and the one before
                self.program.require((side.under + knot * (knot - step)).add(share, step - 2 * knot))
        return side.under

    def _over(self, side: Side) -> Sum:
        if side.over is None:
            program, knots = self.program, self._knots(side, np.array([0.25, 0.5]))
            pieces = [program.variable() for _ in knots[1:]]
            for piece, following in pairwise(pieces):
                full = program.flag()
                program.require(piece - full)
                program.require(full - following)
            program.require(
                side.size - total(p * ((b - a) * side.reach) for p, (a, b) in zip(pieces, pairwise(knots)))
            )
            side.over = total(p * (b * b - a * a) for p, (a, b) in zip(pieces, pairwise(knots)))
            if side.sign > 0:
                self._one_way(self.sides[side.feature])
        return side.over

    def objective(self) -> tuple[Sum, int | None]:
        """Finish the program. Returns the cost, scaled to at most 1 (see `cost_of`), and the row that caps it."""
        program, linf = self.program, self.space.norm == "linf"
        tops = [max(program.span(cost)[1] for cost in costs) for costs in self._charges.values()]
        cap = self.cap * self.cap if self._power == 2 else self.cap
        self._unit = max(min(cap, max(tops, default=0) if linf else sum(tops)), 1e-200)
        objective = program.variable(2.0) if linf else Sum()
        for costs in self._charges.values():
            if linf or len(costs) > 1:
                greatest = objective if linf else program.variable(2.0)
                for cost in costs:
                    program.require(greatest - cost * (1 / self._unit))
                costs = [greatest * self._unit]
            if not linf:
                objective.add(costs[0], 1 / self._unit)
        return objective, program.require(1 - objective)

    def cost_of(self, objective: float) -> float:
        return float((max(objective, 0) * self._unit) ** (1 / self._power))

    def point(self, values: Array) -> Array:
        """The point that a solution stands for, before it is snapped."""
        z = self.x.copy()
        for j, sides in self.sides.items():
            for side in sides:
                size = side.size.at(values)
                if size > 1e-11 * side.reach and (side.moved is None or side.moved.at(values) > 0.5):
                    z[j] += side.sign * (np.rint(size / side.step) * side.step if side.step else size)
        for j, flags in self._choices.items():
            z[j] = max(flags, key=lambda code: flags[code].at(values))
        return z

    def coarseness(self, z: Array) -> Array:
        """How far snapping may shift each feature of a solution."""
        shift = np.zeros(len(z))
        for j, sides in self.sides.items():
            if any(not side.step for side in sides):
                shift[j] = self.space.step[j] + self.space.single[j] * EPS32 * abs(z[j])
        return np.where(z == self.x, 0, shift)

    def escapes(self) -> list[int]:
        """The columns of the escape flags."""
        flags = (side.escaped for sides in self.sides.values() for side in sides)
        return [column for flag in flags if flag is not None for column in flag.terms]

    def learn(self, values: Array) -> bool:
        """Note where this solution leans on an approximation. Returns whether it does."""
        learnt = bool((values[self.escapes()] > 0.5).any()) and self.lessons.horizon < _FURTHEST
        if learnt:
            self.lessons.horizon *= 256
        for side in (side for sides in self.sides.values() for side in sides):
            share = side.size.at(values) / side.reach
            short = 0.0 if side.under is None else share**2 - side.under.at(values)
            excess = 0.0 if side.over is None else side.over.at(values) - share**2
            if max(short, excess) > 2e-7 + 5e-6 * share**2:
                nearby = _NEARBY if side.over is None else _NEARBY[:3]
                self.lessons.knots[side.feature, side.sign] += (share * side.reach * nearby).tolist()
                learnt = True
        return learnt
