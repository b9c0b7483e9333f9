"""The method: solve, offer, refine, and solve again until a row's bracket closes."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.models.forest import Forest
from sapper.models.linear import Linear
from sapper.models.smooth import Smooth
from sapper.problem.batch import CLOSED, Batch, Proof
from sapper.problem.goal import WrongClass
from sapper.problem.problem import Problem
from sapper.problem.repair import repair
from sapper.solvers.margins import with_step_rounding
from sapper.solvers.milp.formulation import DEAREST, Formulation, Lessons
from sapper.solvers.milp.goals import LinearWay, VoteWay, Way
from sapper.solvers.milp.network import NetworkWay, TooLarge, obstacle
from sapper.solvers.milp.program import TOLERANCE, Sum
from sapper.solvers.milp.relations import Relations
from sapper.solvers.milp.surcharge import add_surcharge, is_linear, mark_savings
from sapper.solvers.milp.trees import TreeWay

_BEYOND = 1e-5  # a proof reaches this share past the budget


@dataclass(frozen=True, kw_only=True)
class Milp:
    """The cheapest evasion of a linear, naive Bayes, tree or small ReLU model, as a mixed-integer program on HiGHS.

    It takes in what the faster solvers relax: relations, several margins at once, one-vs-one votes, substitutes
    and linear separable costs. The program for linear models extends that of Dalvi et al. (2004), and the one for
    trees is that of Kantchelian, Tygar and Joseph (2016), cut down to what is cheaper than the best witness. That
    for networks is the one of Tjeng, Xiao and Tedrake (2019), with each unit's range from CROWN.

    Each program relaxes the true problem, so its dual bound is a proof within the solver's tolerance. Where a
    solution leans on the relaxation, the next program is tighter there.

    Attributes:
        rounds: The most programs per row and way of evading.
        unstable: A network's row is left as it is if more ReLUs than this can be both on and off.
        patience: If given, a network's rows are taken cheapest first, until this many in a row stay open.
    """

    rounds: int = 40
    unstable: int = 200
    patience: int | None = None

    def __post_init__(self) -> None:
        require_count(self.rounds, "rounds", 0)
        require_count(self.unstable, "unstable", 0)
        if self.patience is not None:
            require_count(self.patience, "patience", 0)

    def unsupported(self, problem: Problem) -> str | None:
        if problem.threat.access != "white-box":
            return "it needs white-box access"
        if not isinstance(problem.core, Linear | Forest):
            if not isinstance(problem.core, Smooth):
                return "the model is neither linear, nor made of trees, nor a network"
            if why := obstacle(problem.core) if problem.certify else "certify is off":
                return why
        if problem.goal.loose:
            return "the margin is in other units than the model's sums"
        return None if is_linear(problem.space.surcharge) else "the cost is a function"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        problem, rows = batch.problem, batch.open_rows()
        relations = Relations(problem.rules) if problem.rules else None
        patience, failures = None if isinstance(problem.core, Linear | Forest) else self.patience, 0
        if patience is not None:
            rows = rows[np.argsort(batch.upper[rows], kind="stable")]
        for i, seconds in zip(rows.tolist(), batch.seconds_left(rows).tolist()):
            if seconds <= 0 or failures == patience:
                continue
            started = time.perf_counter()
            with suppress(TimeoutError, TooLarge):
                _Search(batch, i, relations, started + seconds, self).run()
                if batch.unruly[i] and problem.certify:
                    _Search(batch, i, None, started + seconds, self).run()
            batch.spent[i] += time.perf_counter() - started
            failures = (failures + 1) * (i in batch.open_rows())


def _ways(batch: Batch, i: int, unstable: int) -> list[Way]:
    core, goal, x, truth = batch.problem.core, batch.problem.goal, batch.x[i], batch.truth[[i]]
    if isinstance(core, Forest):
        from sapper.solvers.trees.moves import cell_moves

        moves = cell_moves(core, x)
        return [TreeWay(core, x, route, *moves) for route in goal.routes(core.rule, truth)]
    assert core is not None
    if not isinstance(core, Linear):
        return [NetworkWay(core, x, route, unstable) for route in goal.routes(core.rule, truth)]
    core = with_step_rounding(core)
    if core.rule.kind != "duels":
        return [LinearWay(core, x, route) for route in goal.routes(core.rule, truth)]
    assert isinstance(goal, WrongClass)
    wanted = goal.wanted(core.rule.n_classes, truth)[0]
    return [VoteWay.of(core, x, int(c), np.flatnonzero(~wanted).tolist()) for c in np.flatnonzero(wanted)]


@dataclass
class _Lead:
    """The state of the search along one way.

    Attributes:
        guess: A cap to try before a higher one, since a low cap makes for a small and accurate program.
    """

    way: Way
    bound: float
    guess: float
    rounds: int
    misses: int = 0
    rounding: float = 0.0
    lessons: Lessons = field(default_factory=Lessons)


@dataclass(frozen=True)
class _Search:
    """The work on row `i`."""

    batch: Batch
    i: int
    relations: Relations | None
    deadline: float
    settings: Milp

    def run(self) -> None:
        batch, i, lower = self.batch, self.i, float(self.batch.lower[self.i])
        proves = self.relations is None or not batch.unruly[i]
        guess = 2 * lower if lower > 0 and batch.problem.space.norm != "l0" else np.inf
        ways = _ways(batch, i, self.settings.unstable)
        leads = [_Lead(way, lower, guess, self.settings.rounds) for way in ways]
        while i in batch.open_rows():
            level = np.nextafter(batch.problem.limit, np.inf)
            level = level if level < np.inf else batch.upper[i] * (1 - CLOSED / 2)
            live = [lead for lead in leads if lead.rounds > 0 and lead.bound + lead.rounding < level]
            if not live:
                return
            self._round(min(live, key=lambda lead: lead.bound))
            bound = min(lead.bound for lead in leads)
            rounding = min(lead.bound + lead.rounding for lead in leads) - bound if bound < np.inf else 0.0
            if proves:
                batch.prove(np.array([i]), np.array([bound]), Proof.SOLVER, rounding)

    def _round(self, lead: _Lead) -> None:
        batch, limit, upper = self.batch, self.batch.problem.limit, float(self.batch.upper[self.i])
        ceiling = (
            float(np.nextafter(limit * (1 + _BEYOND), np.inf)) if limit < np.inf else upper * (1 - CLOSED / 5)
        )
        cap = ceiling if ceiling < 2 * lead.guess else lead.guess
        cap = max(cap, 1 / DEAREST) if cap < DEAREST else np.inf
        form = Formulation(batch.problem.space, batch.x[self.i], cap, lead.lessons, self.deadline)
        form.useful |= lead.way.useful()
        mark_savings(form)
        if self.relations is not None:
            self.relations.add_to(form)
        add_surcharge(form)
        lead.way.add_to(form)
        objective, cap_row = form.objective()
        # With a budget, any solution within it will do. Under L2 the objective runs a little low.
        enough = -np.inf if limit == np.inf else 0.9 if form.space.norm == "l2" else 1 - 0.99 * _BEYOND
        bound, values = form.program.solve(objective, form.check_time(), enough=enough)
        lead.bound, lead.rounds = max(lead.bound, min(form.cost_of(bound), cap)), lead.rounds - 1
        if values is None:
            lead.misses += 1
            lead.guess = 4 * cap if lead.misses < 3 else np.inf
            lead.rounds *= bound == np.inf
            return
        found = objective.at(values)
        excluded = self._offer(lead, form, objective, cap_row, values)
        blurred = 0 < found < 0.05  # too far below the cap for the solver's tolerance
        lead.guess = 1.5 * form.cost_of(found) if blurred else lead.guess
        if not (form.learn(values) or excluded or blurred or batch.upper[self.i] < upper * (1 - CLOSED / 5)):
            # A far cap blurs the rows, and a program without one may still show that nothing evades.
            again = self.relations is not None and cap < ceiling == np.inf
            lead.guess, lead.rounds = np.inf, min(lead.rounds, int(again))

    def _offer(
        self, lead: _Lead, form: Formulation, objective: Sum, cap_row: int | None, values: Array
    ) -> bool:
        """Turn a solution into a witness. Returns whether a point that the model gets right was ruled out."""
        batch, rows, x = self.batch, np.array([self.i]), form.x[None]
        excluded = False
        for solution in self._solutions(lead, form, objective, cap_row, values):
            z = lead.way.point(form, solution)[None]
            valid = repair(batch.problem.rules, x, z)
            answer = batch.ask(rows, valid, scores=False)
            if answer.asked[0] and not (answer.evades[0] or answer.refused[0]) and solution is values:
                excluded = lead.way.exclude(valid[0])
            cost = batch.problem.space.full_cost(x, z)[0]
            if excluded or (
                answer.evades[0] and answer.cost[0] <= min(cost * (1 + CLOSED / 5), batch.problem.limit)
            ):
                break
        return excluded

    def _solutions(
        self, lead: _Lead, form: Formulation, objective: Sum, cap_row: int | None, values: Array
    ) -> Iterator[Array]:
        """A solution, then ones that keep ever further from the edges: with its integers, and last without."""
        yield values
        program, stay = form.program, dict.fromkeys(form.escapes(), 0.0)
        integers = {
            column: float(np.rint(values[column])) for column in np.flatnonzero(program.whole).tolist()
        }
        for errors, floor, fixed in ((1 / 16, 0, True), (2, 4 * TOLERANCE, True), (2, 40 * TOLERANCE, False)):
            own = lead.way.cautions(form, values, errors)
            cautions = [(row, flag, amount + floor * program.scales[row]) for row, flag, amount in own]
            raised = {
                row: amount
                for row, flag, amount in cautions + form.cautions
                if not fixed or flag is None or flag.at(values) > 0.5
            }
            if not raised:
                return
            raised |= {} if cap_row is None else {cap_row: -1.0}
            held = (integers if fixed else {}) | stay
            solution = program.solve(objective, form.check_time(), fixed=held, raised=raised).values
            if solution is not None:
                if fixed and own and lead.way.is_faithful(form, values):
                    lead.rounding = max(
                        form.cost_of(objective.at(solution)) - form.cost_of(objective.at(values)), 0
                    )
                yield solution
