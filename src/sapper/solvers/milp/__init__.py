"""Mixed-integer programs for the rows that the faster solvers leave open."""

from sapper.solvers.milp.solver import Milp

__all__ = ["Milp"]
