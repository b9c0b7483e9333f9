"""Methods that close the bracket exactly."""

from sapper.solvers.exhaustive import Exhaustive
from sapper.solvers.linear import LinearSolver
from sapper.solvers.milp import Milp
from sapper.solvers.objective import LinearObjective
from sapper.solvers.text import EveryEdit, WordSolver
from sapper.solvers.text_bound import SmallestEdit, WordBound
from sapper.solvers.trees import TreeSolver
from sapper.solvers.trees.objective import TreeObjective

__all__ = [
    "EveryEdit",
    "Exhaustive",
    "LinearObjective",
    "LinearSolver",
    "Milp",
    "SmallestEdit",
    "TreeObjective",
    "TreeSolver",
    "WordBound",
    "WordSolver",
]
