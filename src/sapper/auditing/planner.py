"""Choose the methods for a problem: cheapest first, each to run on the rows that are still open."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapper import certify
from sapper.errors import InputError
from sapper.problem.batch import Method
from sapper.problem.problem import Problem


@dataclass(frozen=True)
class Step:
    """A method that the planner considered. `skipped` says why it does not run, if it does not."""

    method: Method
    skipped: str | None = None

    @property
    def name(self) -> str:
        return type(self.method).__name__


def _candidates() -> list[Method]:
    return [
        certify.SmallestMove(),
    ]


def plan(problem: Problem, methods: Sequence[Method] | None = None) -> list[Step]:
    """The default plan, or the user's own methods once each has agreed to the problem."""
    if methods is None:
        return [Step(method, method.unsupported(problem)) for method in _candidates()]
    for method in methods:
        if isinstance(method, type) or not hasattr(method, "unsupported"):
            raise InputError(
                f"methods: expected objects such as sapper.attacks.CoordinateGreedy(), got {method!r}"
            )
        if why := method.unsupported(problem):
            raise InputError(f"methods: {type(method).__name__} does not apply here: {why}")
    return [Step(method) for method in methods]
