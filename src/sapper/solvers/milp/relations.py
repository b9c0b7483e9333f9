"""A threat's relations, as rows of a program."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.solvers.milp.formulation import Formulation
from sapper.solvers.milp.program import TOLERANCE, Sum, total
from sapper.threat.rules import Rules
from sapper.threat.space import EPS32, EPS64


@dataclass(frozen=True)
class _Inequality:
    """Inequality `index` of the rules, turned round: it holds when its slack is 0 or more, or above 0 if strict.

    Attributes:
        slots, weights: The slack's terms, for the features that can change.
        lattice: If not 0, the slack changes by multiples of this.
    """

    index: int
    strict: bool
    slots: Array
    features: Array
    weights: Array
    lattice: float

    def swing(self, form: Formulation, sign: int) -> float:
        """The most that useful moves can raise (1) or lower (-1) the slack, or more."""
        space, up = form.space, (self.weights * sign > 0).astype(int)
        numeric = np.where(form.useful[up, self.features], form.room[up, self.features], 0)
        own = self.slots - space.first_slot[self.features] == form.x[self.features]
        coded = form.room[:, self.features].any(axis=0) & (own != up)
        return float(np.abs(self.weights) @ np.where(self.slots < space.size, numeric, coded))


class Relations:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.clauses: list[list[_Inequality]] = [[] for _ in rules.relation]
        space, matrix = rules.space, rules.matrix
        for i, clause in enumerate(rules.clause):
            slots, weights = (
                part[matrix.indptr[i] : matrix.indptr[i + 1]] for part in (matrix.indices, matrix.data)
            )
            kept = space.mutable[space.slot_feature[slots]] & (weights != 0)
            slots, weights = slots[kept], -weights[kept]
            features = space.slot_feature[slots]
            self.clauses[clause].append(
                _Inequality(i, bool(rules.strict[i]), slots, features, weights, float(rules.lattice[i]))
            )

    def add_to(self, form: Formulation) -> None:
        """Add the clauses that the useful moves can break, and count as useful the moves that can mend those."""
        rules, space = self.rules, form.space
        values, errors = (part[0] for part in rules.values(form.x[None]))
        waiting = [c for c, void in zip(self.clauses, rules.void(form.x[None])[0]) if not void]
        live: list[list[_Inequality]] = []

        def safe(inequality: _Inequality) -> bool:
            least, error = -values[inequality.index] - inequality.swing(form, -1), errors[inequality.index]
            return bool(least > error if inequality.strict else least >= -error)

        def possible(clause: list[_Inequality]) -> list[_Inequality]:
            """A clause without the strict inequalities that can at best be equalities."""
            best = [q.swing(form, 1) - values[q.index] if q.strict else np.inf for q in clause]
            return [
                q
                for q, slack in zip(clause, best)
                if slack > 0 or (slack > -errors[q.index] and self._holds_at_limits(form, q))
            ]

        while found := [clause for clause in waiting if not any(map(safe, clause))]:
            taken = set(map(id, found))
            live, waiting = live + found, [clause for clause in waiting if id(clause) not in taken]
            for inequality in (inequality for clause in found for inequality in clause):
                form.useful[(inequality.weights > 0).astype(int), inequality.features] = True
        for _ in range(min(len(live), 8) if form.endless.any() else 0):
            for clause in live:
                if len(options := possible(clause)) == 1:
                    _confine(form, options[0], -values[options[0].index])
        falls = rules.least_fall(form.x[None], np.where(form.x > 0, form.room[0], form.room[1]))[0]
        at_zero = np.vstack(rules.values(np.where(space.mutable & ~space.categorical, 0, form.x)[None]))
        for clause in live:
            _add_clause(form, possible(clause), -values, errors, falls, at_zero)

    def _holds_at_limits(self, form: Formulation, inequality: _Inequality) -> bool:
        """Whether a strict inequality holds with its numbers at their limits. At a large `x`, rounding can hide it."""
        numeric, z = inequality.slots < form.space.size, form.x.copy()
        j = inequality.features[numeric]
        end = np.where(inequality.weights[numeric] > 0, form.high[j], form.low[j])
        z[j] = np.where(np.isfinite(end), end, z[j])
        value, error = (part[0, inequality.index] for part in self.rules.values(z[None]))
        return bool(value < -error)


def _confine(form: Formulation, inequality: _Inequality, slack: float) -> None:
    """End the moves against an inequality well past where they must break it, so that they need not escape."""
    numeric = inequality.slots < form.space.size
    j, weights = inequality.features[numeric], inequality.weights[numeric]
    furthest = 2 * max(slack + inequality.swing(form, 1), 0) / np.abs(weights) + form.extent[j]
    against = (weights < 0).astype(int)
    form.room[against, j] = np.minimum(form.room[against, j], furthest)


def _add_clause(
    form: Formulation, possible: list[_Inequality], slacks: Array, errors: Array, falls: Array, at_zero: Array
) -> None:
    options, cautions = [], []
    for inequality in possible:
        i = inequality.index
        option, caution = _relaxed(form, inequality, slacks[i], errors[i], falls[i])
        options.append(option)
        cautions.append(caution)
    for inequality, caution, (row, flag) in zip(possible, cautions, form.any_of(options)):
        slack, active = slacks[inequality.index], flag or Sum({}, 1.0)
        if row is not None:
            form.cautions.append((row, flag, caution))
        # However short, a move has its price.
        if inequality.strict and slack <= 0 and form.space.norm == "l0":
            form.program.require(total(_helpers(form, inequality)) - active)
        if len(inequality.slots) == 1 and form.space.step[inequality.features[0]] == 0:
            _claim(form, inequality, active, *at_zero[:, inequality.index])


def _relaxed(
    form: Formulation, inequality: _Inequality, slack: float, error: float, fall: float
) -> tuple[Sum, float]:
    """A sum that is 0 or more wherever the inequality holds, and by how much a witness should clear 0."""
    terms = inequality.slots, inequality.weights
    if not math.isnan(fall):
        return form.after_change(-fall, *terms), inequality.lattice * (slack + fall <= error)
    low, high = form.program.span(form.after_change(0.0, *terms))
    noise = EPS32 if form.space.single[inequality.features].any() else 4 * EPS64
    allowance = 2 * (error + noise * (high - low))
    clearance = min(allowance + 10 * TOLERANCE * (high - low), slack if slack > 0 else np.inf)
    return form.after_change(slack + allowance, *terms), allowance + inequality.strict * clearance


def _helpers(form: Formulation, inequality: _Inequality) -> Iterator[Sum]:
    """Flags for the changes that can raise an inequality's slack."""
    for j, weight in zip(inequality.features.tolist(), inequality.weights):
        if form.space.categorical[j]:
            yield 1 - form.choices_of(j)[int(form.x[j])]
        else:
            yield from (side.moved for side in form.sides_of(j) if side.moved and side.sign * weight > 0)


def _claim(form: Formulation, inequality: _Inequality, active: Sum, excess: float, error: float) -> None:
    """Record the exact range of a lone continuous feature, since a solver cannot tell ``a > 0`` from ``a >= 0``.

    `excess` and `error` are those of the left side with the feature at 0, where its own size costs no digits.
    """
    j, weight, rules_out = int(inequality.features[0]), inequality.weights[0], inequality.strict
    edge, way = excess / weight, np.sign(weight)
    blur = abs(edge) * (EPS32 if form.space.single[j] else 4 * EPS64) + error / abs(weight)
    edge = np.nextafter(edge + way * blur, way * np.inf) if rules_out else edge - way * blur
    low, high = (edge, np.inf) if way > 0 else (-np.inf, edge)
    form.claim(j, active, low, high)
    form.claims[j].append((active, low, high))
