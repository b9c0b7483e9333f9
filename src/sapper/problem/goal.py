"""What counts as an evasion: an exact test of predictions, and signed margins that lead there.

`truth` holds each row's true class, as a position in the oracle's classes, or its true value.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.models.core import Rule
from sapper.models.oracle import REFUSED


@dataclass(frozen=True)
class Route:
    """One way to evade, for each row: all of some margins of the core's scores reach zero.

    Margin `m` of row `i` is ``scores[i, plus[i, m]] - scores[i, minus[i, m]] + offset[i, m]``. It must be
    0 or more, or above 0 where `strict`. The route is open only to the rows that are `valid`.
    """

    plus: Array
    minus: Array
    offset: Array
    strict: Array
    valid: Array

    def take(self, rows: Array) -> "Route":
        return Route(
            self.plus[rows], self.minus[rows], self.offset[rows], self.strict[rows], self.valid[rows]
        )

    def margins(self, scores: Array) -> Array:
        return (
            np.take_along_axis(scores, self.plus, 1) - np.take_along_axis(scores, self.minus, 1) + self.offset
        )

    def error(self, score_error: Array) -> Array:
        """The margins' rounding error, given that of the scores."""
        own = np.take_along_axis(score_error, self.plus, 1) + np.take_along_axis(score_error, self.minus, 1)
        return own + 4 * np.finfo(float).eps * np.abs(self.offset)


class Goal(ABC):
    @property
    def loose(self) -> bool:
        """Whether the routes only roughly describe the evasions, beyond what the core's rule is to blame for."""
        return False

    @property
    def slack(self) -> float:
        """How far past a route's margins a point should go to be sure of evading, rounding aside."""
        return 0.0

    def leads(self, rule: Rule, scores: Array, truth: Array) -> Array:
        """Whether a core's scores make for an evasion. A column of truths gives a table, truths by points."""
        return self.met(rule.decide(scores), truth)

    @abstractmethod
    def wrong(self, predicted: Array, truth: Array) -> Array:
        """Which predictions are mistakes, whether or not the adversary wants them."""

    def met(self, predicted: Array, truth: Array) -> Array:
        """Which predictions are evasions."""
        return self.wrong(predicted, truth)

    @abstractmethod
    def margin(self, scores: Array, truth: Array) -> Array:
        """From the oracle's scores, a number that grows towards an evasion and passes 0 there."""

    @abstractmethod
    def routes(self, rule: Rule, truth: Array, *, sure: bool = False) -> list[Route]:
        """Routes such that a point evades exactly when it completes one of them.

        Under the ``"duels"`` rule no short list is exact. There every evasion completes one of the routes,
        which is what a proof needs; or, with `sure`, whatever completes one is an evasion.
        """


@dataclass(frozen=True)
class WrongClass(Goal):
    """Any class but the true one, out of `targets` if there are any.

    Attributes:
        lead: By how much the best of those classes must lead all the rest, in the oracle's scores.
        needed: In the core's scores, a lead that every evasion has...
        enough: ...and one that makes an evasion; infinite if none is known.
    """

    targets: tuple[int, ...] | None = None
    lead: float = 0.0
    needed: float = 0.0
    enough: float = 0.0

    @property
    def loose(self) -> bool:
        return self.enough > self.needed * 1.001

    @property
    def slack(self) -> float:
        return self.enough - self.needed if self.enough < math.inf else 0.0

    def leads(self, rule: Rule, scores: Array, truth: Array) -> Array:
        met = super().leads(rule, scores, truth)
        return (
            met & (self.margin(scores, truth) + self.lead >= self.enough)
            if 0 < self.enough < math.inf
            else met
        )

    def wrong(self, predicted: Array, truth: Array) -> Array:
        return (predicted != truth) & (predicted != REFUSED)

    def met(self, predicted: Array, truth: Array) -> Array:
        return self.wrong(predicted, truth) & (self.targets is None or np.isin(predicted, self.targets))

    def wanted(self, n_classes: int, truth: Array) -> Array:
        """Rows by classes: the predictions that would be evasions."""
        return self.met(np.arange(n_classes), truth[..., None])

    def margin(self, scores: Array, truth: Array) -> Array:
        wanted = self.wanted(scores.shape[1], truth)
        best, rival = (np.where(side, scores, -np.inf).max(axis=-1) for side in (wanted, ~wanted))
        return best - rival - self.lead

    def routes(self, rule: Rule, truth: Array, *, sure: bool = False) -> list[Route]:
        present, truth = np.unique(truth, return_inverse=True)
        by_class = [self._ways(rule, own, sure) for own in present.tolist()]
        count, width = np.max([(0, 0), *(ways.shape[:2] for ways in by_class if len(ways))], axis=0)
        table = np.zeros((count, 3, len(present), width), dtype=np.intp)
        for k, ways in enumerate(by_class):
            if len(ways):  # a margin is repeated where a class needs fewer than another
                table[: len(ways), :, k] = ways[:, np.arange(width) % ways.shape[1]].swapaxes(1, 2)
        counts = np.array([len(ways) for ways in by_class])[truth]
        lead, routes = self.enough if sure and self.enough < math.inf else self.needed, []
        for r, (plus, minus, strict) in enumerate(way[:, truth] for way in table):
            routes.append(
                Route(plus, minus, np.full(plus.shape, 0.0 - lead), (strict > 0) & (lead == 0), r < counts)
            )
        return routes

    def _ways(self, rule: Rule, own: int, sure: bool) -> Array:
        """For one true class: ways by margins by `plus`, `minus` and `strict`."""
        wanted = self.wanted(rule.n_classes, np.array([own]))[0]
        winners, losers = np.flatnonzero(wanted), np.flatnonzero(~wanted)
        if rule.kind == "argmax":
            plus, minus = np.broadcast_arrays(winners[:, None], losers)
            return np.stack([plus, minus, (plus < minus) == rule.last_wins], axis=-1)
        duel = {(a, b): k + 1 for k, (a, b) in enumerate(rule.pairs.tolist())}

        def beats(a: int, b: int) -> tuple[int, int, int]:
            return (duel[a, b], 0, True) if a < b else (0, duel[b, a], False)

        if sure:  # a class that wins all its duels wins the vote
            return np.array(
                [[beats(a, b) for b in range(rule.n_classes) if b != a] for a in winners.tolist()]
            )
        return np.array([[beats(a, own)] for a in range(rule.n_classes) if a != own])


@dataclass(frozen=True)
class WrongValue(Goal):
    """A regression output further than `deviation` from the true value."""

    deviation: float

    def wrong(self, predicted: Array, truth: Array) -> Array:
        return np.abs(predicted - truth) > self.deviation

    def margin(self, scores: Array, truth: Array) -> Array:
        return np.abs(scores[:, 1] - truth) - self.deviation

    def routes(self, rule: Rule, truth: Array, *, sure: bool = False) -> list[Route]:
        one, yes = np.ones((len(truth), 1), dtype=np.intp), np.ones((len(truth), 1), dtype=bool)
        above = Route(one, 1 - one, -(truth[:, None] + self.deviation), yes, yes[:, 0])
        below = Route(1 - one, one, truth[:, None] - self.deviation, yes, yes[:, 0])
        return [above, below]
