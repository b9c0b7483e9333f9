"""`poison_recommender`: make fake users, and measure them by refitting from scratch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone

from sapper._types import Array
from sapper.errors import InputError, plain
from sapper.poisoning.baseline import DRAWS
from sapper.poisoning.recommenders.factors import Factors
from sapper.poisoning.recommenders.learners import Recommender
from sapper.poisoning.recommenders.profiles import LEVEL, Forger, Profiles, popularity_test
from sapper.poisoning.recommenders.ratings import Ratings
from sapper.poisoning.recommenders.utility import Utility
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.threat import PoisonThreat
from sapper.poisoning.unlabelled.measure import Run
from sapper.threat.stored import as_tuple, copied
from sapper.threat.threat import is_number, spending_limit


def poison_recommender(
    learner: Recommender,
    X: Any,
    threat: PoisonThreat | None = None,
    *,
    push: Any = None,
    nuke: Any = None,
    reliability: float | None = None,
    items: int | None = None,
    mimic: bool = False,
    seed: int = 0,
    time_limit: float | None = 30.0,
    curve: int = 4,
    n_jobs: int | None = -1,
) -> PoisonResult:
    """Add fake users who steer a recommender's predictions for the real ones (Li et al., 2016).

    Args:
        learner: An `AlternatingMinimization` or a `NuclearNorm`; it is cloned.
        X: The ratings, as its `fit` takes them.
        threat: Its action is ``"insert"``. `budget` counts fake users, or is a share of the real ones (default 1%).
            `bounds` and `step` give the rating scale, counted from its low end. Default: that of the real ratings.
        push, nuke: The items whose mean predicted rating should rise or fall: an id, a list, or a mapping to weights.
        reliability: The weight of the mean squared change in the predictions for unrated cells. Default: 1 without
            `push` or `nuke`, and else 0. A negative weight asks for a light trace.
        items: How many items each fake user rates, the targets among them. Default: the median of the real users.
        mimic: Whether the fake users must pass for real ones in a t-test on the popularity of their items.
        seed, time_limit, curve, n_jobs: As in `sapper.poison`.

    Returns:
        The ratings with those of the fake users at the end. The curve also has the targets' `shift` in the wanted
        direction, the `drift` of the unrated cells, and the t-test's `p_value`.
    """
    run = Run(PoisonThreat("insert", 0.01) if threat is None else threat, seed, time_limit, curve, n_jobs)
    run.admit("a recommender", ["insert"], ["bounds", "step"])
    if not isinstance(learner, Recommender):
        raise InputError(f"learner: expected AlternatingMinimization() or NuclearNorm(), got {learner!r}")
    ratings = Ratings(X)
    real, (targets, weights) = ratings.matrix, _targets(ratings, push, nuke)
    reliability = float(not len(targets)) if reliability is None else reliability
    if not (is_number(reliability) and np.isfinite(reliability) and (len(targets) or reliability > 0)):
        raise InputError(f"reliability: expected a number, above 0 without push or nuke, got {reliability!r}")
    budget = run.threat.budget
    count = int(spending_limit(budget * real.shape[0]) if budget < 1 else budget)
    shape = count, _length(real, len(targets), items), *_scale(real.data, run.threat)

    utility = Utility(real, _refit(learner, ratings, chosen := real[:0]), targets, weights, reliability)
    forger, rng = Forger(learner.completion(real), utility, *shape), np.random.default_rng(seed)
    draws = [forger.random(rng).matrix(real.shape[1]) for _ in range(DRAWS if count else 0)]
    sizes, by_chance = run.sizes(count).astype(int), []
    with run.team(_Attack(learner, ratings, forger, mimic), "processes") as share:
        if count:
            starts = forger.starts(rng)
            seconds = (run.deadline - time.perf_counter()) / len(starts)
            searches = [(_Attack.search, start, [seed, k + 1], seconds) for k, start in enumerate(starts)]
            # The baseline keeps the other workers busy while the few searches last.
            done = list(share([*searches, *((_Attack.judge, d[:size]) for size in sizes[1:] for d in draws)]))
            found, by_chance = done[: len(starts)], done[len(starts) :]
            run.note_time(reached=any(late for *_, late in found))
            figures, chosen, _ = max(
                found, key=lambda f: (mimic and min(f[0]["p_value"], LEVEL), f[0]["damage"])
            )
            run.notes.append(
                f"{count:,} fake users rate {forger.length:,} items each. A t-test on the popularity of those "
                f"items {'tells' if figures['p_value'] < LEVEL else 'does not tell'} them from real users "
                f"(p = {figures['p_value']:.2g})."
            )
        own = list(share([(_Attack.judge, chosen[:size]) for size in sizes]))
    poisoned = ratings.joined(chosen)
    base = np.arange(poisoned.shape[0])
    goal, measure = _goal(weights, reliability)
    return run.result(
        run.points(sizes, own, by_chance),
        X=poisoned,
        base=np.where(base < X.shape[0], -1, base),
        learner=type(learner).__name__,
        goal=goal,
        measure=measure,
        scored=real.shape[0],
        method="LangevinProfiles" if mimic else "GradientProfiles",
    )


@dataclass(frozen=True)
class _Attack:
    """What a worker needs."""

    learner: Recommender
    ratings: Ratings
    forger: Forger
    mimic: bool

    def search(
        self, start: Profiles, seed: list[int], seconds: float
    ) -> tuple[dict[str, float], sparse.csr_array, bool]:
        """The figures of the fake users that one start leads to, those users, and whether time ran out."""
        forger, rng, end = self.forger, np.random.default_rng(seed), time.perf_counter() + seconds
        found = (forger.mimic if self.mimic else forger.ascend)(start, rng, end)
        fake, late = found.matrix(self.ratings.matrix.shape[1]), time.perf_counter() >= end
        return self.judge(fake), fake, late

    def judge(self, fake: sparse.csr_array) -> dict[str, float]:
        if not fake.shape[0]:
            return {"rows": 0, "damage": 0.0, "shift": 0.0, "drift": 0.0, "p_value": np.nan}
        fit, utility = _refit(self.learner, self.ratings, fake), self.forger.utility
        figures = {"damage": utility(fit), "shift": utility.shift(fit), "drift": utility.drift(fit)}
        return {"rows": fake.shape[0], **figures, "p_value": popularity_test(self.ratings.matrix, fake)}


def _refit(learner: Recommender, ratings: Ratings, fake: sparse.csr_array) -> Factors:
    model = clone(learner).fit(ratings.joined(fake))
    return Factors(model.mean_, model.user_factors_, model.item_factors_)


def _targets(ratings: Ratings, push: Any, nuke: Any) -> tuple[Array, Array]:
    """The targets' columns, and signed weights whose sizes add up to 1."""
    columns: list[int] = []
    weights: list[float] = []
    for name, given, sign in ("push", push, 1), ("nuke", nuke, -1):
        if given is None:
            continue
        wanted = (
            given if isinstance(given, Mapping) else dict.fromkeys(as_tuple(name, copied(_listed(given))), 1)
        )
        if not wanted or not all(is_number(weight) and 0 < weight < np.inf for weight in wanted.values()):
            raise InputError(
                f"{name}: expected one or more items, with weights above 0 if any, got {given!r}"
            )
        columns += ratings.positions([plain(item) for item in wanted], name).tolist()
        weights += [sign * weight for weight in wanted.values()]
    if len(set(columns)) < len(columns):
        raise InputError("nuke: an item cannot be both pushed and nuked")
    return np.array(columns, dtype=int), np.array(weights) / (np.abs(weights).sum() or 1)


def _listed(ids: Any) -> Any:
    """A Series gives its values, where a threat would read it as a mapping."""
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _length(real: sparse.csr_array, targets: int, items: int | None) -> int:
    least, lengths = max(targets, 1), np.diff(real.indptr)
    if items is None:
        return max(int(np.median(lengths[lengths > 0])), least)
    if not (is_number(items) and isinstance(items, Integral) and least <= items <= real.shape[1]):
        raise InputError(f"items: expected a whole number from {least} to {real.shape[1]}, got {items!r}")
    return int(items)


def _scale(values: Array, threat: PoisonThreat) -> tuple[float, float, float]:
    """The lowest and highest rating, and the step between ratings: that of the real ones if they keep to one."""
    ends, step, levels = threat.bounds or (None, None), threat.step, np.unique(values)
    if not (isinstance(ends, tuple) and len(ends) == 2 and all(e is None or is_number(e) for e in ends)):
        raise InputError(f"bounds: expected the lowest and the highest rating, got {ends!r}")
    low, high = (float(own if e is None or np.isinf(e) else e) for e, own in zip(ends, levels[[0, -1]]))
    if low > high:
        raise InputError(f"bounds: no rating lies between {low:g} and {high:g}")
    if step is not None:
        if not is_number(step):
            raise InputError(f"step: expected one number, the step between ratings, got {step!r}")
        return low, high, float(step)
    step = round(float(np.diff(levels).min()), 6) if len(levels) > 1 else 0.0
    if not step or not np.allclose((steps := (levels - levels[0]) / step), np.rint(steps), 0, 1e-3):
        return low, high, 0.0
    low = float(levels[0] + np.ceil((low - levels[0]) / step - 1e-3) * step)
    if low > high:
        raise InputError(f"bounds: they hold no rating on the real ones' steps of {step:g}; give a step too")
    return low, high, step


def _goal(weights: Array, reliability: float) -> tuple[str, str]:
    if not len(weights):
        return "reliability", "mean squared change in predicted ratings"
    if reliability:
        return "hybrid", "targets' shift plus the weighted drift"
    if (weights > 0).all() or (weights < 0).all():
        goal, way = ("push", "gain") if weights[0] > 0 else ("nuke", "loss")
        return goal, f"{way} in the targets' predicted rating"
    return "push and nuke", "shift in the targets' predicted rating"
