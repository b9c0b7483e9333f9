"""The exact, anytime solver for tree ensembles."""

from sapper.solvers.trees.solver import TreeSolver

__all__ = ["TreeSolver"]
