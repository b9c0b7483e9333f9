"""Build a bounded mixed-integer program, and solve it with HiGHS without trusting it further than it goes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sapper._types import Array

#: How far HiGHS lets a scaled row or an integer be off.
TOLERANCE = 1e-7
_SMALLEST = 1e-9  # HiGHS drops smaller coefficients, which could make a feasible program infeasible
_WEIGHT = 1e4  # lifts an objective of about 1 well above the tolerance on reduced costs
_OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_rel_gap": 2e-5,
    "mip_abs_gap": TOLERANCE * _WEIGHT,
    "mip_feasibility_tolerance": TOLERANCE,
    "small_matrix_value": _SMALLEST / 100,
    # With presolve, HiGHS 1.16 calls a solution of a 40-variable forest optimal that costs 1.5 times the least.
    "presolve": "off",
    # The programs are small and come with a cap, so these take more time than they save.
    "mip_detect_symmetry": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_pscost_minreliable": 0,
}


@dataclass(slots=True)
class Sum:
    """A constant plus multiples of variables."""

    terms: dict[int, float] = field(default_factory=dict)
    constant: float = 0.0

    def add(self, other: "Sum | float", times: float = 1.0) -> "Sum":
        """Add a multiple of `other` in place."""
        if not isinstance(other, Sum):
            self.constant += times * other
        elif times:
            self.constant += times * other.constant
            for column, coefficient in other.terms.items():
                self.terms[column] = self.terms.get(column, 0.0) + times * coefficient
        return self

    def __add__(self, other: "Sum | float") -> "Sum":
        return Sum(dict(self.terms), self.constant).add(other)

    def __sub__(self, other: "Sum | float") -> "Sum":
        return Sum(dict(self.terms), self.constant).add(other, -1.0)

    def __rsub__(self, other: float) -> "Sum":
        return Sum({}, other).add(self, -1.0)

    def __mul__(self, times: float) -> "Sum":
        return Sum().add(self, times)

    def at(self, values: Array) -> float:
        return self.constant + sum(coefficient * values[column] for column, coefficient in self.terms.items())


def total(parts: Iterable[Sum]) -> Sum:
    result = Sum()
    for part in parts:
        result.add(part)
    return result


class Outcome(NamedTuple):
    """No solution has an objective below `bound`; `values` is the best one found, if any."""

    bound: float
    values: Array | None


@dataclass
class Program:
    """Variables that range from 0 to a finite top, and rows that read ``sum >= 0``."""

    tops: list[float] = field(default_factory=list)
    whole: list[bool] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    impossible: bool = False
    _floors: list[float] = field(default_factory=list)
    _equalities: list[int] = field(default_factory=list)
    _starts: list[int] = field(default_factory=lambda: [0])
    _columns: list[int] = field(default_factory=list)
    _entries: list[float] = field(default_factory=list)

    def variable(self, top: float = 1.0, *, whole: bool = False) -> Sum:
        self.tops.append(top)
        self.whole.append(whole)
        return Sum({len(self.tops) - 1: 1.0})

    def flag(self) -> Sum:
        return self.variable(whole=True)

    def span(self, expression: Sum) -> tuple[float, float]:
        """The least and greatest value that the variables' ranges allow."""
        low = high = expression.constant
        for column, coefficient in expression.terms.items():
            if coefficient < 0:
                low += coefficient * self.tops[column]
            else:
                high += coefficient * self.tops[column]
        return low, high

    def require(self, expression: Sum, when: Sum | None = None) -> int | None:
        """Demand ``expression >= 0``, or only `when` a flag is 1. Returns the row, unless it needs none."""
        low, high = self.span(expression)
        if low > high - low or low == high == 0:
            return None
        if when is not None:
            expression = (1 - when) * max(-low, 0) + expression
        elif high < -1e-9 * (high - low):
            self.impossible = True
            return None
        scale, floor = max(map(abs, expression.terms.values()), default=0) or 1.0, -expression.constant
        for column, coefficient in expression.terms.items():
            if abs(coefficient) >= _SMALLEST * scale:
                self._columns.append(column)
                self._entries.append(coefficient / scale)
            elif coefficient > 0:  # it counts for as much as it ever could
                floor -= coefficient * self.tops[column]
        self._starts.append(len(self._columns))
        self._floors.append(floor / scale)
        self.scales.append(scale)
        return len(self.scales) - 1

    def require_zero(self, expression: Sum) -> None:
        """Demand ``expression == 0``, of a sum whose coefficients are alike in size."""
        if (row := self.require(expression)) is not None:
            self._equalities.append(row)

    def solve(
        self,
        objective: Sum,
        seconds: float,
        *,
        enough: float = -np.inf,
        fixed: Mapping[int, float] | None = None,
        raised: Mapping[int, float] | None = None,
        relaxed: bool = False,
    ) -> Outcome:
        """Minimise an objective that lies between 0 and about 1, stopping early once it is down to `enough`.

        `fixed` gives some variables a value, and `raised` replaces the 0 in some rows. If `relaxed`, none is whole.
        """
        import highspy

        if self.impossible:
            return Outcome(np.inf, None)
        # HiGHS ignores the rows of a program without variables, so there is always a spare one.
        tops, floors = np.array([*self.tops, 0.0]), np.array(self._floors)
        bottoms, costs, whole = np.zeros(len(tops)), np.zeros(len(tops)), np.array([*self.whole, False])
        whole &= not relaxed
        costs[list(objective.terms)] = list(objective.terms.values())
        for column, value in (fixed or {}).items():
            bottoms[column], tops[column], whole[column] = value, value, False
        for row, amount in (raised or {}).items():
            floors[row] += amount / self.scales[row]

        ceilings = np.full(len(floors), np.inf)
        ceilings[self._equalities] = floors[self._equalities]

        highs = highspy.Highs()
        for name, setting in (
            _OPTIONS | {"time_limit": max(seconds, 0.0), "objective_target": enough * _WEIGHT}
        ).items():
            _checked(highs.setOptionValue(name, setting), name)
        sizes = (len(tops), len(floors), len(self._entries))
        form = (
            int(highspy.MatrixFormat.kRowwise),
            int(highspy.ObjSense.kMinimize),
            objective.constant * _WEIGHT,
        )
        ranges = (costs * _WEIGHT, bottoms, tops, floors, ceilings)
        matrix = (
            np.array(self._starts, np.int32),
            np.array(self._columns, np.int32),
            np.array(self._entries),
        )
        _checked(highs.passModel(*sizes, *form, *ranges, *matrix, whole.astype(np.int32)), "the program")
        # HiGHS keeps a pool per calling thread, and refuses to run if other code has sized that differently.
        highspy.Highs.resetGlobalScheduler(True)
        highs.run()
        highspy.Highs.resetGlobalScheduler(True)
        return _outcome(highs, mixed=bool(whole.any()))


def _checked(status: Any, what: str) -> None:
    if status.name != "kOk":
        raise RuntimeError(f"HiGHS did not accept {what}")


def _outcome(highs: Any, *, mixed: bool) -> Outcome:
    status, info = highs.getModelStatus().name, highs.getInfo()
    if status == "kInfeasible":
        return Outcome(np.inf, None)
    bound = 0.0
    if (
        mixed
        and status in ("kOptimal", "kTimeLimit", "kObjectiveTarget")
        and np.isfinite(info.mip_dual_bound)
    ):
        bound = info.mip_dual_bound
    elif not mixed and status == "kOptimal":
        bound = info.objective_function_value
    feasible = info.primal_solution_status == 2
    values = np.array(highs.getSolution().col_value) if feasible else None
    return Outcome(max(bound / _WEIGHT * (1 - 10 * TOLERANCE) - 2 * TOLERANCE, 0.0), values)
