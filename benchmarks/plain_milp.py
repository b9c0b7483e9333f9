"""The integer program of Kantchelian, Tygar and Joseph (2016) as they state it, on HiGHS.

It is the baseline for L0, L1 and L2, and the tests' reference solver. It covers two classes, continuous
features at unit prices, and bounds.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

import sapper
from sapper.problem.problem import compile_problem


class PlainMilp:
    """One binary for each split ("the value is at most its threshold") and one variable for each leaf."""

    def __init__(self, model, X, bounds):
        self.forest = forest = compile_problem(model, X, None, sapper.Threat(bounds=bounds)).core
        self.bounds, self.n_cells = bounds, len(forest.top)
        reachable = np.union1d(forest.roots, forest.children[forest.split >= 0])  # XGBoost keeps pruned nodes
        self.leaves = reachable[forest.split[reachable] < 0]
        place = dict(zip(self.leaves.tolist(), range(self.n_cells, self.n_cells + len(self.leaves))))
        rows = []  # (coefficients, low, high)

        def below(node):
            if node in place:
                return [place[node]]
            left, right = map(below, forest.children[node].tolist())
            rows.append((dict.fromkeys(left, 1) | {forest.split[node]: -1}, -np.inf, 0))
            rows.append((dict.fromkeys(right, 1) | {forest.split[node]: 1}, -np.inf, 1))
            return left + right

        rows += [(dict.fromkeys(below(root), 1), 1, 1) for root in forest.roots.tolist()]
        self.last = np.isin(np.arange(self.n_cells), forest.first_cell[1:] - 1)
        rows += [({c: 1, c + 1: -1}, -np.inf, 0) for c in np.flatnonzero(~self.last)]
        entries = [(i, j, value) for i, (row, _, _) in enumerate(rows) for j, value in row.items()]
        i, j, values = zip(*entries)
        matrix = sparse.csr_array(
            (values, (i, j)), shape=(len(rows), self.n_cells + len(self.leaves)), dtype=float
        )
        self.structure = LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows])

    def solve(self, x, norm, seconds):
        """The bracket on the cheapest evasion of one row."""
        forest, (low, high) = self.forest, self.bounds
        value = x[forest.features[forest.owner[: self.n_cells]]]
        distance = np.maximum(np.maximum(forest.bottom - value, value - forest.top), 0)
        distance = np.minimum(distance, 2 * (high - low))
        cost = {"l0": 1.0 * (distance > 0), "l1": distance, "l2": distance**2}[norm]
        scale = (
            1e4 if norm == "l1" else 1e7 if norm == "l2" else 1
        )  # lifts costs above the solver's tolerances
        objective = (
            np.append(cost - np.where(self.last, 0, np.roll(cost, -1)), np.zeros(len(self.leaves))) * scale
        )

        own = forest.rule.decide(forest.scores(x[None]))[0]
        gains = np.diff(forest.values[forest.children[self.leaves, 0]], axis=1)[:, 0] * (1 - 2 * own)
        need = -np.diff(forest.bias)[0] * (1 - 2 * own) + 1e-5 * (own == forest.rule.last_wins)
        evades = LinearConstraint(np.append(np.zeros(self.n_cells), gains)[None], need, np.inf)
        ends = (
            np.append(self.last | (forest.top >= high), 0 * gains),
            np.append(forest.top >= low, 1 + 0 * gains),
        )
        found = milp(
            objective,
            constraints=[self.structure, evades],
            integrality=np.arange(len(objective)) < self.n_cells,
            bounds=Bounds(*ends),
            options={"time_limit": seconds},
        )
        if found.status == 2:
            return np.inf, np.inf
        bracket = (
            np.array([found.mip_dual_bound or 0, np.inf if found.x is None else found.fun]).clip(0) / scale
        )
        return tuple(np.sqrt(bracket) if norm == "l2" else bracket)
