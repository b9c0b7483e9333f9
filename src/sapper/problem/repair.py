"""Mend the relations that an attack has broken."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.threat.rules import Rules
from sapper.threat.space import EPS32, EPS64

#: How far a continuous feature passes a strict inequality, as a share of its range.
_CLEARANCE = 1e-9


def repair(rules: Rules, x: Array, z: Array, *, least: bool = False) -> Array:
    """Points near `z` that obey the relations. `z` must obey the rest of the threat, as `Space.snap` ensures.

    A broken clause is mended by one feature at a time, moved by the least valid amount: the cheapest of those
    that the attack left alone, or else of those it moved. Where that fails, the clause's features go back to
    `x`. So the result obeys the relations whenever `x` does, and it may cost more than `z`. With `least`, for
    points that only rounding makes faulty, the cheapest move comes first whichever feature makes it.
    """
    if not rules:
        return z
    faulty = np.flatnonzero(~rules.hold(z))
    if not faulty.size:
        return z
    z = z.copy()
    z[faulty] = _undone(rules, x[faulty], _mended(rules, x[faulty], z[faulty], least))
    return z


@dataclass(frozen=True)
class _Offers:
    """Rows by `features`: the value that each would take for a clause, and whether that helps or suffices."""

    features: Array
    value: Array
    helps: Array
    suffices: Array


def _mended(rules: Rules, x: Array, z: Array, least: bool) -> Array:
    space, todo = rules.space, np.arange(len(z))
    # Features that have moved least go first, so that clauses do not fight.
    wear = (z != x) * int(not least)
    for _ in range(4 + min(int(rules.features.any(axis=0).sum()), 28)):
        broken, before = rules.broken(z[todo]), wear.sum(axis=1)
        for clause in np.flatnonzero(broken.any(axis=0)):
            rows = todo[broken[:, clause]]
            rows = rows[rules.broken(z[rows])[:, clause]]
            inequalities = np.flatnonzero(rules.clause == clause).tolist()
            offers = [_offers(rules, i, x[rows], z[rows]) for i in inequalities]
            features = np.concatenate([offer.features for offer in offers])
            if not features.size:
                continue
            value, helps, suffices = (
                np.hstack([getattr(offer, name) for offer in offers])
                for name in ("value", "helps", "suffices")
            )
            price = np.where(
                value > x[rows][:, features], space.price_up[features], space.price_down[features]
            )
            unit = space.categorical[features] | (space.norm == "l0")
            effort = price * np.where(unit, 1, np.abs(value - z[rows][:, features]))
            best = np.lexsort((effort, ~suffices, wear[rows][:, features], ~helps))[:, 0]
            able = np.flatnonzero(helps.any(axis=1))
            z[rows[able], features[best[able]]] = value[able, best[able]]
            wear[rows[able], features[best[able]]] += 2
        todo = np.flatnonzero(wear.sum(axis=1) > before)
        if not todo.size:
            break
    return z


def _offers(rules: Rules, i: int, x: Array, z: Array) -> _Offers:
    """What each feature of inequality `i` can do for it alone."""
    space = rules.space
    weights = rules.matrix[:, [i]].toarray()[:, 0]
    features = np.unique(space.slot_feature[weights != 0])
    excess, error = (part[:, [i]] for part in rules.values(z))
    slope = weights[: space.size]
    noise = np.abs(slope) * np.where(space.single, EPS32, 4 * EPS64)

    def enough(drop: Array, error: Array) -> Array:
        return excess - drop < -error if rules.strict[i] else excess - drop <= error

    def blur(value: Array) -> Array:
        return error + noise * np.abs(value - z)

    exact = space.snap(x, z - excess / np.where(slope != 0, slope, np.inf))
    span = np.where(space.most > space.least, space.most - space.least, 1)
    nudge = np.maximum(4 * blur(exact) / np.where(slope != 0, np.abs(slope), np.inf), _CLEARANCE * span)
    past = space.snap(x, exact - np.sign(slope) * np.where(space.step > 0, space.step, nudge))
    value = np.where(enough(slope * (z - exact), blur(exact)), exact, past)
    drop, allowance = slope * (z - value), blur(value)
    for j in features[space.categorical[features]]:
        own = weights[space.first_slot[j] :][: space.n_categories[j]]
        value[:, j] = _lightest_category(rules, j, own, x, z, excess[:, 0])
        drop[:, j] = own[z[:, j].astype(int)] - own[value[:, j].astype(int)]
        allowance[:, j] = error[:, 0]
    drop, allowance = drop[:, features], allowance[:, features]
    suffices = enough(drop, allowance)
    together = enough(np.maximum(drop, 0).sum(axis=1, keepdims=True), error)
    return _Offers(features, value[:, features], (drop > 0) & (suffices | together), suffices)


def _lightest_category(rules: Rules, j: int, weights: Array, x: Array, z: Array, excess: Array) -> Array:
    """The row's own category if that removes the excess, or else the allowed one with the least weight."""
    low, high = (end[:, [j]] for end in rules.space.limits(x))
    codes, own = np.arange(len(weights)), x[:, j].astype(int)
    allowed = ((codes >= low) & (codes <= high)) | (codes == own[:, None])
    lightest = np.where(allowed, weights, np.inf).argmin(axis=1)
    return np.where(weights[z[:, j].astype(int)] - weights[own] > excess, own, lightest)


def _undone(rules: Rules, x: Array, z: Array) -> Array:
    """Put back the features of every broken clause, until none is left to put back."""
    todo, mentions = np.arange(len(z)), rules.features.astype(np.float32)
    while todo.size:
        undo = (rules.broken(z[todo]) @ mentions > 0) & (z[todo] != x[todo]) & ~np.isnan(x[todo])
        z[todo] = np.where(undo, x[todo], z[todo])
        todo = todo[undo.any(axis=1)]
    return z
