"""`poison_federation`: simulate the federation at each number of malicious clients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sapper._arguments import require_count
from sapper._spread import require_jobs, spread
from sapper._types import Array
from sapper.errors import InputError
from sapper.models.parts import dismantle
from sapper.poisoning.compile import compile_poisoning
from sapper.poisoning.federation.attacks import Attack, LittleIsEnough, ModelReplacement
from sapper.poisoning.federation.result import FederationResult
from sapper.poisoning.federation.shared import Shared, joined
from sapper.poisoning.federation.simulation import Federation
from sapper.poisoning.goal import Goal
from sapper.poisoning.learner import Refused, where_to_fit
from sapper.poisoning.referee import Referee
from sapper.poisoning.rows import Rows, aligned
from sapper.poisoning.threat import PoisonThreat
from sapper.problem.problem import checked_labels
from sapper.threat.tensors import table_of
from sapper.threat.threat import spending_limit


def mean(updates: Array) -> Array:
    """Plain federated averaging."""
    return updates.mean(axis=0)


@np.errstate(over="ignore", invalid="ignore")  # an attack may drive the weights far
def poison_federation(
    learner: Any,
    clients: Sequence[tuple[Any, Any]],
    threat: PoisonThreat,
    *,
    test: tuple[Any, Any],
    aggregate: Callable[[Array], Array] = mean,
    rounds: int = 10,
    methods: Sequence[Attack] | None = None,
    curve: int = 3,
    seed: int = 0,
    n_jobs: int | None = -1,
) -> FederationResult:
    """Simulate federated averaging, and measure the harm that malicious clients do to the global model.

    At each budget every method gets a whole simulation. The one that does most harm on the clients' own rows is
    scored on the test rows, beside a baseline in which the same clients train honestly on random wrong labels.

    Args:
        learner: A linear scikit-learn model or a `NetworkClassifier`, or a pipeline that ends in one. Its `max_iter`
            or `epochs` is a client's work in one round. A model without `warm_start` starts afresh in each round.
        clients: Each client's ``(X, y)``.
        threat: Its `budget` counts clients, or is their share. Its goal is as for `sapper.poison`. Its `action` is
            not used, and its settings for features only limit a trigger that sapper chooses.
        test: ``(X, y)``: the rows on which the damage is scored.
        aggregate: The server's rule, from updates (clients, in their order, by weights) to one update.
        methods: Default: ``[ModelReplacement(), LittleIsEnough()]``.
        curve: At how many budgets above 0 the damage is measured.
        seed: Decides which clients are malicious, and each client's `random_state` in each round.
        n_jobs: How many simulations run at once, as in `sapper.audit`. Other processes get copies of `aggregate` and
            `methods`, so pass 1 if those keep state or draw random numbers.

    Raises:
        InputError: An argument is at fault; the message names it.
    """
    methods = [ModelReplacement(), LittleIsEnough()] if methods is None else methods
    if not (isinstance(methods, Sequence) and methods and all(map(_is_attack, methods))):
        raise InputError(f"methods: expected a list of objects such as ModelReplacement(), got {methods!r}")
    if not callable(aggregate):
        raise InputError(f"aggregate: expected a function of the updates, got {aggregate!r}")
    for name, value, least in (("rounds", rounds, 1), ("curve", curve, 1), ("seed", seed, 0)):
        require_count(value, name, least)
    require_jobs(n_jobs)
    parts = _checked(clients)
    count, pooled = _count(threat, len(parts)), joined(parts)
    pair, posed = (pooled.X, pooled.label), threat.replace(action="modify", budget=count / len(parts))
    referee = compile_poisoning(learner, *pair, posed, validation=pair, test=test or (), seed=seed)
    problem, ends = referee.problem, np.cumsum([len(part) for part in parts])
    shared = Shared.of(problem.clean)
    own = [referee.rows.take(rows) for rows in np.split(np.arange(len(pooled)), ends[:-1])]
    federation = Federation(problem, shared, own, aggregate, int(rounds), int(seed))
    malicious = np.random.default_rng([seed, 1]).permutation(len(parts))[:count]
    sizes = np.unique(np.ceil(count * np.arange(1, curve + 1) / curve)).astype(int)[:count]
    scenarios = [(malicious[:0], None), *((malicious[:size], m) for size in sizes for m in [*methods, None])]
    try:
        aim, where = shared.prepared(problem.aim), where_to_fit(learner, pooled.X)
        finals = iter(list(spread(federation.simulated, scenarios, n_jobs, where)))
        clean = weights = next(finals)
        points, names = [_point(referee, federation, 0, clean, clean)], [""]
        for size in sizes:
            tried = [(type(m).__name__, next(finals)) for m in methods]
            name, weights = max(tried, key=lambda pair: problem.goal.merit(shared.model(pair[1]), aim))
            points.append(_point(referee, federation, size, weights, next(finals)))
            names.append(name)
    except Refused as why:
        raise InputError(f"learner: it failed on a client's rows or on the test rows ({why})") from why
    return FederationResult(
        threat=threat.replace(trigger=problem.threat.trigger, subpopulation=problem.threat.subpopulation),
        learner=dismantle(problem.clean.model).name,
        aggregate=getattr(aggregate, "__name__", type(aggregate).__name__),
        goal=problem.goal.kind,
        measure=problem.goal.measure,
        regression=problem.goal.regression,
        points=points,
        methods=names,
        malicious=malicious,
        model=shared.model(weights).model,
        clean_model=shared.model(clean).model,
        clients=len(parts),
        rounds=int(rounds),
        scored=len(referee.folds[0].aim),
        seed=int(seed),
    )


def _is_attack(method: Any) -> bool:
    return hasattr(method, "craft") and not isinstance(method, type)


def _checked(clients: Any) -> list[Rows]:
    """Each client's rows with the first one's columns, and its labels as they were given."""
    if not (isinstance(clients, Sequence) and len(clients) > 1):
        raise InputError("clients: expected a list of two or more pairs (X, y)")
    parts: list[Rows] = []
    for k, pair in enumerate(clients):
        name = f"clients[{k}]"
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(f"{name}: expected a pair (X, y)")
        X = aligned(pair[0], parts[0].table if parts else table_of(pair[0], name), name)
        parts.append(Rows(X, checked_labels(pair[1], name)))
        if len(parts[k]) != X.shape[0]:
            raise InputError(f"{name}: expected one label for each of {X.shape[0]} rows, got {len(parts[k])}")
    return parts


def _count(threat: PoisonThreat, clients: int) -> int:
    """How many clients are malicious."""
    if not isinstance(threat, PoisonThreat):
        raise InputError(f"threat: expected a sapper.PoisonThreat, got {type(threat).__name__}")
    for name in ("costs", "owns", "coef", "labels"):
        if getattr(threat, name) != getattr(PoisonThreat(), name):
            raise InputError(f"{name}: it does not apply to clients that can send any update")
    count = int(spending_limit(threat.budget * (clients if threat.budget < 1 else 1)))
    if count >= clients:
        raise InputError(f"budget: at least one of the {clients} clients must be honest")
    return count


def _point(
    referee: Referee, federation: Federation, size: int, weights: Array, baseline: Array
) -> dict[str, float]:
    shared, goal, fold = federation.shared, referee.problem.goal, referee.folds[0]
    model, aim = shared.model(weights), shared.prepared(fold.aim)
    errors = Goal("reliability", goal.regression).outcomes(model, shared.prepared(fold.test))
    return {
        "budget": int(size),
        "share": float(size / len(federation.clients)),
        **vars(referee.verdict(goal.outcomes(model, aim), errors)),
        "random": float(goal.outcomes(shared.model(baseline), aim).mean()),
    }
