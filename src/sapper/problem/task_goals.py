"""Goals that differ from row to row. Each reads the row's aim from `truth`."""

from dataclasses import dataclass, fields, replace

import numpy as np

from sapper._types import Array
from sapper.models.core import Rule
from sapper.problem.goal import Goal, Route, WrongClass


@dataclass(frozen=True)
class NearValue(Goal):
    """A regression output within `tolerance` of the row's target, which is what `truth` holds.

    A prediction is `wrong` when it is already there, as the adversary then has nothing to do.
    """

    tolerance: float

    def wrong(self, predicted: Array, truth: Array) -> Array:
        return (predicted >= truth - self.tolerance) & (predicted <= truth + self.tolerance)

    def margin(self, scores: Array, truth: Array) -> Array:
        return self.tolerance - np.abs(scores[:, 1] - truth)

    def routes(self, rule: Rule, truth: Array, *, sure: bool = False) -> list[Route]:
        plus = np.tile([1, 0], (len(truth), 1))
        offset = np.column_stack([-(truth - self.tolerance), truth + self.tolerance])
        return [Route(plus, 1 - plus, offset, np.zeros(plus.shape, bool), np.ones(len(truth), bool))]


@dataclass(frozen=True, kw_only=True)
class ClassByRow(WrongClass):
    """A class of its own for each row. `truth` holds ``true class * n_classes + wanted class``."""

    n_classes: int

    def pack(self, own: Array, target: Array) -> Array:
        return own * self.n_classes + target

    def wrong(self, predicted: Array, truth: Array) -> Array:
        return super().wrong(predicted, truth // self.n_classes)

    def met(self, predicted: Array, truth: Array) -> Array:
        return self.wrong(predicted, truth) & (predicted == truth % self.n_classes)

    def routes(self, rule: Rule, truth: Array, *, sure: bool = False) -> list[Route]:
        own, target = np.divmod(truth, self.n_classes)
        groups = {int(wanted): np.flatnonzero(target == wanted) for wanted in np.unique(target)}
        shared = WrongClass(**{field.name: getattr(self, field.name) for field in fields(WrongClass)})
        by_target = [
            replace(shared, targets=(wanted,)).routes(rule, own[rows], sure=sure)
            for wanted, rows in groups.items()
        ]
        if not by_target:
            return []
        order = np.argsort(np.concatenate(list(groups.values())))
        return [
            Route(*(np.concatenate([getattr(r, part.name) for r in alike])[order] for part in fields(Route)))
            for alike in zip(*by_target, strict=True)
        ]
