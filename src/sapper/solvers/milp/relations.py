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
        values, errors = (part[0] for part in self.rules.values(form.x[None]))
        waiting = [c for c, void in zip(self.clauses, self.rules.void(form.x[None])[0]) if not void]
        live: list[list[_Inequality]] = []

        def safe(inequality: _Inequality) -> bool:
            least, error = -values[inequality.index] - inequality.swing(form, -1), errors[inequality.index]
            return bool(least > error if inequality.strict else least >= -error)

        while found := [clause for clause in waiting if not any(map(safe, clause))]:
            taken = set(map(id, found))
            live, waiting = live + found, [clause for clause in waiting if id(clause) not in taken]
            for inequality in (inequality for clause in found for inequality in clause):
                form.useful[(inequality.weights > 0).astype(int), inequality.features] = True
        for _ in range(min(len(live), 8) if form.endless.any() else 0):
            for clause in live:
                if len(possible := _possible(form, clause, -values)) == 1:
                    _confine(form, possible[0], -values[possible[0].index])
        for clause in live:
            _add_clause(form, _possible(form, clause, -values), -values, errors)


def _possible(form: Formulation, clause: list[_Inequality], slacks: Array) -> list[_Inequality]:
    """A clause without the strict inequalities that can at best be equalities."""
    return [q for q in clause if not q.strict or slacks[q.index] + q.swing(form, 1) > 0]


def _confine(form: Formulation, inequality: _Inequality, slack: float) -> None:
    """End the moves against an inequality well past where they must break it, so that they need not escape."""
    numeric = inequality.slots < form.space.size
    j, weights = inequality.features[numeric], inequality.weights[numeric]
    furthest = 2 * max(slack + inequality.swing(form, 1), 0) / np.abs(weights) + form.extent[j]
    against = (weights < 0).astype(int)
    form.room[against, j] = np.minimum(form.room[against, j], furthest)


def _add_clause(form: Formulation, possible: list[_Inequality], slacks: Array, errors: Array) -> None:
    options, cautions = [], []
    for inequality in possible:
        option, caution = _relaxed(form, inequality, slacks[inequality.index], errors[inequality.index])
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
            _claim(form, inequality, slack, active)


def _relaxed(form: Formulation, inequality: _Inequality, slack: float, error: float) -> tuple[Sum, float]:
    """A sum that is 0 or more wherever the inequality holds, and by how much a witness should clear 0."""
    lattice, terms = inequality.lattice, (inequality.slots, inequality.weights)
    if inequality.strict and lattice > 8 * error:
        return form.after_change((math.ceil((slack - error) / lattice - 1e-9) - 1) * lattice, *terms), 0.0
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


def _claim(form: Formulation, inequality: _Inequality, slack: float, active: Sum) -> None:
    """Record the exact range of a lone continuous feature, since a solver cannot tell ``a > 0`` from ``a >= 0``."""
    j, weight, rules_out = int(inequality.features[0]), inequality.weights[0], inequality.strict
    edge, way = form.x[j] - slack / weight, np.sign(weight)
    blur = abs(edge) * ((EPS32 if form.space.single[j] else 4 * EPS64) + 4 * EPS64)
    edge = np.nextafter(edge + way * blur, way * np.inf) if rules_out else edge - way * blur
    low, high = (edge, np.inf) if way > 0 else (-np.inf, edge)
    form.claim(j, active, low, high)
    form.claims[j].append((active, low, high))
