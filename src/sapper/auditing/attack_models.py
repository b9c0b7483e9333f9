"""The methods that follow the usual plan when a threat has a margin, an objective or a cost that is not a norm."""

from sapper.attacks import CoordinateGreedy
from sapper.attacks.gradient_objective import GradientDescent
from sapper.attacks.objective_greedy import ObjectiveGreedy
from sapper.models.forest import Forest
from sapper.models.linear import Linear
from sapper.problem.batch import Method
from sapper.problem.problem import Problem
from sapper.solvers import Exhaustive
from sapper.solvers.objective import LinearObjective
from sapper.solvers.trees.objective import TreeObjective


def further_methods(problem: Problem) -> list[tuple[Method, str | None]]:
    """Each method with the reason to skip it, if there is one. An ordinary threat needs none."""
    if problem.domain.kind != "table":
        return []
    surcharged, loose = problem.space.surcharge is not None, problem.goal.loose and problem.core is not None
    optimises, solver = problem.threat.objective != "least-cost", LinearObjective()
    listed: list[tuple[Method, str | None]] = []
    if loose and problem.threat.access == "white-box":
        listed += [(CoordinateGreedy(share=0.5), None)]
    if optimises:
        listed += [(solver, None), (TreeObjective(), None)]
    if optimises or surcharged:
        exact = None if solver.unsupported(problem) else "an exact solver applies"
        listed += [(GradientDescent(), exact), (ObjectiveGreedy(), exact)]
    if (loose or surcharged) and isinstance(problem.core, Linear | Forest):
        listed += [(Exhaustive(), None if problem.certify else "certify is off")]
    return [(method, method.unsupported(problem) or needless) for method, needless in listed]
