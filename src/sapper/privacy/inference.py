"""Membership inference: tell the rows that a model was trained on from others like them."""

from collections.abc import Sequence
from statistics import mode
from typing import Any

import numpy as np

from sapper._arguments import require_count
from sapper._spread import require_jobs
from sapper._types import Array
from sapper.auditing import audit
from sapper.errors import InputError
from sapper.models.parts import dismantle
from sapper.poisoning.learner import Refused
from sapper.privacy.access import Study
from sapper.privacy.result import MembershipResult
from sapper.privacy.roc import FOLDS, Roc, area, folds_of
from sapper.privacy.shadows import shadow_attacks
from sapper.threat import Threat

_LEAST_ROWS = 2 * FOLDS


def membership(
    model: Any,
    members: tuple[Any, Any],
    others: tuple[Any, Any],
    *,
    shadows: int = 16,
    learner: Any = None,
    access: str | None = None,
    queries: int = 200,
    classes: Sequence[Any] | None = None,
    n_jobs: int | None = -1,
    seed: int = 0,
) -> MembershipResult:
    """Measure how well an adversary can tell whether a row was among a model's training rows.

    The attacks are a threshold on the loss (Yeom, Giacomelli, Fredrikson and Jha, 2018), LiRA (see `shadow_attacks`)
    and, from labels alone, the cost of a row's cheapest evasion (Choquette-Choo, Tramèr, Carlini and Papernot, 2021).
    The result is what these attacks reach, and no bound on others.

    Args:
        model: A classifier or a regressor, as `sapper.audit` takes it.
        members: ``(X, y)``: its training rows.
        others: ``(X, y)``: rows from the same source that it has not seen.
        shadows: How many shadow models to train, each on half of all the rows; 0 for none.
        learner: An estimator, or a function ``(X, y) -> model``, that trains as the model was trained. Default: the
            model's own settings, with half the trees of a large ensemble (see `stand_in`).
        access: ``"scores"`` or ``"labels"``. Default: scores, if the model gives them.
        queries: Under access to labels, for each row's evasion; 0 looks for none.
        classes: As for `sapper.audit`.
        n_jobs: Workers, as in `sapper.audit`. The result does not depend on them.
    """
    for name, value in (("shadows", shadows), ("queries", queries), ("seed", seed)):
        require_count(value, name, 0)
    if shadows == 1:
        raise InputError("shadows: each row needs a model with it and one without, so give 0, or 2 or more")
    require_jobs(n_jobs)
    if isinstance(learner, type) or not (learner is None or hasattr(learner, "fit") or callable(learner)):
        raise InputError(f"learner: expected an estimator or a function of X and y, got {learner!r:.60}")
    study = Study.of(model, members, others, access, classes)
    rng, notes = np.random.default_rng(seed), list[str]()
    twins, confidence = study.twins(), study.confidence()
    strata = np.zeros(len(twins), dtype=int) if study.oracle.classes is None else study.rows.label
    shared = np.isin(twins, np.intersect1d(twins[study.member], twins[~study.member]))
    strata = _by_repeats(strata, twins, shared)
    kept = _comparable(study.member, strata, twins, shared, notes)

    attacks = {"loss" if study.scores else "right or wrong": confidence}
    if queries and not study.scores:
        order = rng.permutation(len(twins))  # the search starts from other rows, and must not favour a side
        attacks["cost of evasion"] = _costs(
            model, study, order, queries, classes=classes, n_jobs=n_jobs, seed=seed
        )
    trainer = model if learner is None and hasattr(model, "get_params") else learner
    try:
        if shadows and trainer is None:
            raise Refused("the model has no settings to train with")
        if shadows:
            attacks |= shadow_attacks(
                study, confidence, twins, trainer, shadows, seed, n_jobs, lighten=learner is None
            )
    except Refused as error:
        if learner is not None:
            raise InputError(f"learner: a shadow model cannot be fitted ({error})") from error
        why, shadows = str(error).partition(":")[0], 0  # the rest may quote a cell
        notes.append(f"No shadow model could be fitted ({why}). With a learner, the attack may find more.")

    member, strata = study.member[kept], strata[kept]
    attacks, weight = {name: score[kept] for name, score in attacks.items()}, _weights(member, strata, notes)
    fold = folds_of(strata + member * (strata.max() + 1), rng)
    roc = Roc.of(attacks, member, weight, fold)
    method = mode(roc.chosen)
    return MembershipResult(
        name=dismantle(model).name,
        notes=notes,
        seed=seed,
        roc=roc,
        method=method,
        ranking=Roc.of({method: attacks[method]}, member, weight, fold),
        attacks={name: area(score, member, weight) for name, score in attacks.items()},
        rows=np.where(member, kept, kept - np.count_nonzero(study.member)),
        access="scores" if study.scores else "labels",
        shadows=shadows,
        X=members[0],
    )


def _by_repeats(strata: Array, twins: Array, shared: Array) -> Array:
    """Where rows repeat by chance, split the strata by how often.

    A common row is likelier to lie on the larger side alone, and a model may be surer of it without having seen it.
    """
    if shared.mean() < 0.1:
        return strata
    _, which, copies = np.unique(twins, return_inverse=True, return_counts=True)
    return np.unique(strata * (len(twins) + 1) + copies[which], return_inverse=True)[1]


def _comparable(member: Array, strata: Array, twins: Array, shared: Array, notes: list[str]) -> Array:
    """The rows to score: one of each set of twins, unless it is `shared` by both sides or its class on only one."""
    first = np.isin(np.arange(len(twins)), np.unique(twins, return_index=True)[1]) & ~shared
    kept = first & np.isin(strata, np.intersect1d(strata[first & member], strata[first & ~member]))
    reasons = {
        "they are among both the members and the others": shared,
        "they repeat an earlier row": ~first & ~shared,
        "their class is on one side only, or only there repeats so often": first & ~kept,
    }
    notes += [
        f"Rows left unscored because {why}: {rows.sum():,}." for why, rows in reasons.items() if rows.any()
    ]
    for name, side in (("members", member), ("others", ~member)):
        if (count := np.count_nonzero(kept & side)) < _LEAST_ROWS:
            raise InputError(
                f"{name}: expected {_LEAST_ROWS} or more distinct rows that the other side lacks, "
                f"of classes that it has; got {count}"
            )
    return np.flatnonzero(kept)


def _weights(member: Array, strata: Array, notes: list[str]) -> Array:
    """Give the others the members' mix of classes, or else the class alone would tell them apart."""
    wanted, own = (np.bincount(strata[side]) / np.count_nonzero(side) for side in (member, ~member))
    if np.abs(wanted - own).max() > 0.1:
        notes.append(
            "The two sides differ in their mix of classes or of repeats, so the others were weighted to match."
        )
    return np.where(member, 1.0, wanted[strata] / own[strata])


def _costs(model: Any, study: Study, order: Array, queries: int, **settings: Any) -> Array:
    """The cost of the cheapest evasion found for each row: 0 if it is wrong already, infinite if none is found."""
    threat = Threat("l2", weights="std", access="labels", queries=queries)
    X, y = study.rows.take(order).X, study.y[order]
    return audit(model, X, y, threat, time_limit=None, certify=False, **settings).upper[np.argsort(order)]
