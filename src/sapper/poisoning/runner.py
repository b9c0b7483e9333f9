"""`poison`: run the plan, and have the referee draw the curve."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sapper._spread import require_jobs, spread
from sapper._types import Array
from sapper.errors import InputError
from sapper.models.parts import dismantle
from sapper.poisoning.baseline import DRAWS, RandomPoison
from sapper.poisoning.compile import compile_poisoning
from sapper.poisoning.learner import Refused, where_to_fit
from sapper.poisoning.planner import plan
from sapper.poisoning.problem import Poison, PoisonProblem
from sapper.poisoning.referee import Referee
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.rows import labels_like
from sapper.poisoning.search import Method, Search
from sapper.poisoning.threat import PoisonThreat
from sapper.poisoning.unlabelled.dispatch import poison_unlabelled
from sapper.poisoning.unlabelled.measure import check_options
from sapper.problem.problem import checked_labels
from sapper.threat.threat import is_number

_SHOWN = 10  # poison rows in the report
_LOPSIDED = 0.85  # the share of the commonest class above which the error rate says little
_RIVALS = 2  # candidates whose first rows compete at each smaller budget


def poison(
    learner: Any,
    X: Any,
    y: Any,
    threat: PoisonThreat | None = None,
    *,
    validation: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
    victims: Any = None,
    seed: int = 0,
    methods: Sequence[Method] | None = None,
    time_limit: float | None = 30.0,
    curve: int = 4,
    n_jobs: int | None = -1,
) -> PoisonResult:
    """Find training data within the threat that harms the learner, and measure the harm.

    Args:
        learner: A scikit-learn estimator or pipeline, or a booster with that interface; it is cloned. Or a function
            from ``(X, y)`` to a model that has `predict` or is a function from rows to labels or class scores.
        X, y: The training rows (an array of rows or images, a frame, a sparse matrix or a tensor) and their labels.
            With ``y=None`` the learner is a clusterer, a detector or a recommender; see `poison_clustering`,
            `poison_detector` and `poison_recommender` in `sapper.poisoning`.
        threat: What the adversary may do. Default: flip 5% of the labels.
        validation: ``(X, y)``: clean rows that guide the attack. Default: training rows.
        test: ``(X, y)``: the rows on which the damage is scored. Default: half of `validation`, or without that a
            fifth of the training rows. Either way the attack never sees them.
        victims: ``(X, y)``: rows, with their true labels, whose predictions the adversary wants to change.
        seed: Seeds the split, the methods, and each `random_state` of the learner that is None.
        methods: Method objects to run instead of the plan.
        time_limit: Seconds for the search, to which the curve adds its refits. Results repeat unless it is reached.
        curve: At how many budgets above 0 the damage is measured.
        n_jobs: How many of those are measured at once, as in `sapper.audit`. Without `y`, the search uses them too.

    Raises:
        InputError: An argument is at fault; the message names it.
    """
    started = time.perf_counter()
    require_jobs(n_jobs)
    if y is None:
        unused = {"validation": validation, "test": test, "methods": methods}
        return poison_unlabelled(
            learner, X, threat, victims, unused, seed=seed, time_limit=time_limit, curve=curve, n_jobs=n_jobs
        )
    threat = PoisonThreat() if threat is None else threat
    check_options(threat, seed, time_limit, curve)
    referee = compile_poisoning(
        learner, X, y, threat, validation=validation, test=test, victims=victims, seed=seed
    )
    problem = referee.problem
    search, steps = Search(problem), plan(problem, methods)
    chosen = Poison(np.arange(0), problem.label[:0])
    try:
        points = [_point(referee, 0.0, chosen, [chosen])]
        if problem.count:
            todo = [step.method for step in steps if not step.skipped]
            search.follow(
                todo, np.random.default_rng([seed, 1]), np.inf if time_limit is None else time_limit
            )
            if search.best is None:
                raise InputError(
                    f"methods: none gave poison that the learner takes. {' '.join(search.notes[:1])}"
                )
            chosen = search.best.poison
            points += _curve(referee, search, curve, np.random.default_rng([seed, 2]), n_jobs)
    except Refused as why:
        raise InputError(f"learner: it failed on the scored rows or in a refit ({why})") from why
    rows, origin = referee.poisoned(chosen), referee.places[chosen.base]
    places = np.arange(len(referee.rows), len(rows)) if problem.action == "insert" else origin
    base = np.full(len(rows), -1)
    base[places] = origin
    merits = {name: problem.goal.damage(best.merit, problem.aim) for name, best in search.bests.items()}
    return PoisonResult(
        X=rows.table.like_original(rows.table.data.copy()) if rows.X is referee.rows.X else rows.X,
        y=labels_like(y, _named(problem, rows.label, checked_labels(y, "y"))),
        base=base,
        threat=problem.threat,
        learner=dismantle(problem.clean.model).name,
        goal=problem.goal.kind,
        measure=problem.goal.measure,
        regression=problem.goal.regression,
        points=points,
        scored=sum(len(fold.aim) for fold in referee.folds) if victims is None else len(problem.aim),
        method=search.best.method if search.best else "",
        plan=[
            {"method": step.name, "skipped": step.skipped, "merit": merits.get(step.name)} for step in steps
        ],
        examples=_examples(problem, chosen[:_SHOWN], places, origin),
        notes=list(dict.fromkeys([referee.split, *_remarks(problem, points), *search.notes])),
        seed=int(seed),
        seconds=time.perf_counter() - started,
    )


def _named(problem: PoisonProblem, label: Array, given: Array) -> Array:
    """Labels as the user spells them. Values keep the user's dtype if it can hold them."""
    if problem.learner.classes is not None:
        return problem.learner.classes[label]
    fits = given.dtype.kind == "f" or (label.astype(given.dtype) == label).all()
    return label.astype(given.dtype if fits else float)


def _examples(problem: PoisonProblem, some: Poison, places: Array, origin: Array) -> list[dict[str, Any]]:
    space, examples = problem.space, []
    sides = problem.space.encode(some.base), problem.points(some)
    labels = [_named(problem, label, label).tolist() for label in (problem.label[some.base], some.label)]

    def cell(j: int, value: float) -> Any:
        return str(space.codec.categories[j].values[int(value)]) if space.categorical[j] else float(value)

    for row, base, x, z, before, after in zip(places, origin, *sides, *labels):
        changed = np.flatnonzero(space.change(x, z)).tolist()
        changes = [["label", *(v if is_number(v) else str(v) for v in (before, after))]]
        changes += [[str(space.names[j]), cell(j, x[j]), cell(j, z[j])] for j in changed[:3]]
        examples.append({"row": int(row), "base": int(base), "changed": len(changed), "changes": changes})
    return examples


def _curve(
    referee: Referee, search: Search, count: int, rng: np.random.Generator, n_jobs: int | None
) -> list[dict[str, float]]:
    """The points above budget 0. A smaller budget buys the first rows of a candidate; the adversary picks which."""
    problem = referee.problem
    budgets = problem.budget * np.arange(1, count + 1) / count
    budgets = np.unique(np.ceil(budgets - 1e-9)) if problem.threat.costs is None else budgets
    draws = [RandomPoison().draw(problem, rng) for _ in range(DRAWS)]
    rivals = [candidate.poison for candidate in search.candidates[:_RIVALS]]
    where = where_to_fit(problem.learner.estimator, referee.rows.X)
    points = spread(partial(_measured, referee, rivals, draws), [*budgets[:-1], None], n_jobs, where)
    return [point for point in points if point is not None]


def _measured(
    referee: Referee, rivals: list[Poison], draws: list[Poison], budget: float | None
) -> dict[str, float] | None:
    """The point at a smaller budget, unless the learner refuses it. No budget stands for the whole one."""
    problem = referee.problem
    if budget is None:
        return _point(referee, problem.budget, rivals[0], draws)
    parts = [whole[problem.affordable(whole.base, budget)] for whole in rivals]
    with suppress(Refused):
        part = max(parts, key=Search(problem).trial) if len(parts) > 1 else parts[0]
        return _point(referee, budget, part, [d[problem.affordable(d.base, budget)] for d in draws])
    return None


def _point(referee: Referee, budget: float, chosen: Poison, draws: list[Poison]) -> dict[str, float]:
    verdict, by_chance = referee.judge(chosen), []
    for draw in draws:
        with suppress(Refused):
            by_chance.append((verdict if draw is chosen else referee.judge(draw)).damage)
    random = float(pd.Series(by_chance, dtype=float).mean())
    return {"budget": float(budget), "rows": len(chosen), **vars(verdict), "random": random}


def _remarks(problem: PoisonProblem, points: list[dict[str, float]]) -> list[str]:
    space, notes = problem.space, []
    if problem.threat.budget and not problem.count:
        notes.append("The budget buys no row, so nothing was changed.")
    if problem.count and abs(points[-1]["damage"] - points[0]["damage"]) < 2 * points[-1]["standard_error"]:
        notes.append("The change in damage is within two standard errors. More test rows would sharpen it.")
    if problem.n_classes and problem.goal.kind == "reliability" and problem.threat.source is None:
        shares = np.bincount(problem.label) / len(problem.label)
        if shares.max() > _LOPSIDED and problem.goal.target is None:
            notes.append(
                f"One class has {shares.max():.0%} of the rows, so a low error rate can hide the loss of the others. "
                "Name them in the threat's source to measure that."
            )
    if problem.action != "flip" and (space.mutable & ~np.isfinite(space.high - space.low)).any():
        notes.append(
            "Where a bound is open, the search stayed within the range of the training rows. Rows beyond it could do "
            "more harm."
        )
    return notes
