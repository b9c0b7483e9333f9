"""Relations compiled against a space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from sapper._types import Array
from sapper.errors import InputError, hint
from sapper.threat.relations import Term, parse_relation
from sapper.threat.space import EPS32, EPS64, Space


@dataclass(frozen=True)
class Rules:
    """Clauses of linear inequalities over lifted points. A clause holds when any of its inequalities does.

    Inequality `i` reads ``lift(z) @ matrix[:, i] + constant[i] <= 0``, or ``< 0`` where `strict`. A clause
    that mentions a missing cell holds, since nothing can be said of it.

    Attributes:
        texts: The relations as the user wrote them.
        clause: Each inequality's clause, in ascending order.
        relation: Each clause's position in `texts`.
    """

    space: Space
    texts: Sequence[str]
    matrix: sparse.csc_array
    constant: Array
    strict: Array
    clause: Array
    relation: Array

    def __bool__(self) -> bool:
        return bool(self.texts)

    @cached_property
    def features(self) -> Array:
        """Which features each clause mentions, as clauses by features."""
        mentioned = (abs(self.matrix).T @ self.space.slot_owner).toarray() > 0
        return np.logical_or.reduceat(mentioned, self._starts, axis=0) if self else mentioned

    @cached_property
    def noise(self) -> Array:
        """The relative rounding error of each slot."""
        return np.where(self.space.single, EPS32, 4 * EPS64)[self.space.slot_feature]

    @cached_property
    def lattice(self) -> Array:
        """For each inequality, a number by multiples of which its left side changes; or else 0."""
        space, matrix = self.space, self.matrix
        j = space.slot_feature[matrix.indices]
        steps, kept = matrix.data * space.step[j], space.mutable[j] & (matrix.data != 0)
        return np.array([_common_divisor(steps[a:b][kept[a:b]]) for a, b in pairwise(matrix.indptr)])

    def values(self, z: Array) -> tuple[Array, Array]:
        """Each inequality's left side, and the rounding error that it may carry."""
        lifted = self.space.lift(z)
        error = (np.abs(lifted) * self.noise) @ abs(self.matrix) + 4 * EPS64 * np.abs(self.constant)
        return lifted @ self.matrix + self.constant, error

    def least_fall(self, x: Array, furthest: Array | float = np.inf) -> Array:
        """How far each strict inequality's left side must fall, in multiples of its lattice; NaN without one.

        The rounding error shrinks with the values, so what is a tie at `x` may hold nearer to 0. Ties are therefore
        judged as near to 0 as the features can come by moves of at most `furthest`.
        """
        space, (excess, error) = self.space, self.values(x)
        lattice = np.where(self.strict & (self.lattice > 8 * error), self.lattice, np.nan)
        if np.isnan(lattice).all():
            return lattice
        way = np.where((space.step > 0) & ~space.categorical, np.clip(-x, -furthest, furthest), 0)
        near = space.snap(x, x + way, "out")
        # Steps from a value that is no round decimal carry the rounding error of their whole length.
        untidy = space.anchor(near) != np.rint(near * space.scale) / space.scale
        drift = EPS64 * np.nan_to_num(np.abs(way) * untidy) @ abs(self.matrix[: space.size])
        rest, blur = self.values(near)
        return (
            np.rint((excess - rest) / lattice) + np.floor((rest + blur / 2 - drift) / lattice) + 1
        ) * lattice

    def broken(self, z: Array) -> Array:
        """Which clauses each point breaks."""
        if not self:
            return np.zeros((len(z), 0), dtype=bool)
        value, error = self.values(z)
        holds = np.logical_or.reduceat(
            np.where(self.strict, value < -error, value <= error), self._starts, axis=1
        )
        return ~(holds | self.void(z))

    def void(self, z: Array) -> Array:
        """Which clauses mention a missing cell."""
        return self.space.missing(z).astype(np.float32) @ self.features.T.astype(np.float32) > 0

    def hold(self, z: Array) -> Array:
        return np.logical_not(self.broken(z).any(axis=1))

    @cached_property
    def _starts(self) -> Array:
        return np.searchsorted(self.clause, np.arange(len(self.relation)))


def compile_rules(texts: Sequence[str], space: Space) -> Rules:
    slots: list[int] = []
    places: list[int] = []
    entries: list[float] = []
    constant: list[float] = []
    relation: list[int] = []
    strict, clause = [], []
    for number, text in enumerate(texts):
        for inequalities in parse_relation(text):
            for inequality in inequalities:
                for term, coefficient in inequality.terms:
                    for slot, value in _slots(term, space, f"relations: in {text[:120]!r}").items():
                        slots.append(slot)
                        places.append(len(constant))
                        entries.append(coefficient * value)
                constant.append(inequality.constant)
                strict.append(inequality.strict)
                clause.append(len(relation))
            relation.append(number)
    matrix = sparse.csc_array((entries, (slots, places)), shape=(len(space.slot_feature), len(constant)))
    return Rules(
        space, texts, matrix, np.array(constant), np.array(strict, bool), np.array(clause), np.array(relation)
    )


def _slots(term: Term, space: Space, argument: str) -> dict[int, float]:
    """A term as a weighted sum of slots."""
    name, category = term
    codec = space.codec
    groups = {str(space.names[j]): j for j in codec.groups}
    column = None if category is not None and name in groups else codec.table.position(name, argument)
    j = groups[name] if column is None else int(codec.feature[column])
    first = int(space.first_slot[j])
    if j not in codec.categories:
        if category is not None:
            raise InputError(f"{argument}: {name!r} is numeric, so it cannot equal the text {category!r}")
        return {j: 1.0}
    values = codec.categories[j].values[: codec.categories[j].present]
    if category is not None:
        spellings = [str(value) for value in values]
        if category not in spellings:
            raise InputError(
                f"{argument}: {name!r} has no category {category!r}; {hint(category, spellings)}"
            )
        return {first + spellings.index(category): 1.0}
    if j in codec.groups:
        return {first + codec.groups[j].tolist().index(column): 1.0}
    if not all(isinstance(value, int | float) for value in values):
        raise InputError(f'{argument}: {name!r} is categorical; compare it as in {name} == "{values[0]}"')
    return {first + code: float(value) for code, value in enumerate(values)}


def _common_divisor(numbers: Array) -> float:
    """The greatest simple fraction of which all the numbers are multiples, none of them 0; or else 0."""
    fractions = [Fraction(number).limit_denominator(10**6) for number in np.unique(np.abs(numbers))]
    if not (numbers.size and numbers.all()) or not np.allclose(
        np.array(fractions, dtype=float), np.unique(np.abs(numbers)), rtol=1e-14, atol=0
    ):
        return 0.0
    return math.gcd(*(f.numerator for f in fractions)) / math.lcm(*(f.denominator for f in fractions))
