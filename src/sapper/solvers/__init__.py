"""Methods that close the bracket exactly."""

from sapper.solvers.exhaustive import Exhaustive
from sapper.solvers.linear import LinearSolver
from sapper.solvers.milp import Milp
from sapper.solvers.trees import TreeSolver

__all__ = ["Exhaustive", "LinearSolver", "Milp", "TreeSolver"]
