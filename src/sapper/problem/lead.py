"""Carry a confidence margin from the model's own scores over to its core's.

`Threat.margin` is in the units of the oracle's scores: `decision_function`, logits, or log-probabilities. A core may
keep other units, so the link between the two is checked on probes, as the core itself was. Without a link, proofs
take a margin of 0, which every evasion exceeds.
"""

import math
from dataclasses import replace

import numpy as np

from sapper._types import Array
from sapper.errors import InputError
from sapper.models.core import Core
from sapper.models.model import Model
from sapper.problem.goal import Goal, WrongClass
from sapper.threat import Threat
from sapper.threat.space import EPS32, EPS64

_FOR_TABLES = ("cost_after", "substitutes", "free_range", "towards", "zero_only")
_PROBES = 64
#: Exponential loss makes the log-odds twice the score.
_SLOPES = (1.0, 2.0)


def fitted_goal(goal: Goal, model: Model, threat: Threat) -> Goal:
    """The goal with the threat's margin in it, once the model is seen to allow what the threat asks for."""
    optimises = threat.objective != "least-cost"
    if model.domain.kind != "table":
        for name in (*(name for name in _FOR_TABLES if name in threat.to_dict()), *["objective"] * optimises):
            raise InputError(f"{name}: it applies to tables, and X holds {model.domain.kind}")
    if (threat.margin or optimises) and not model.oracle.has_scores:
        raise InputError(
            f"{'margin' if threat.margin else 'objective'}: the model gives labels but no scores"
        )
    if not threat.margin:
        return goal
    if not isinstance(goal, WrongClass):
        raise InputError("margin: it is a lead of one class over the others, which this goal does not have")
    needed, enough = (
        (0.0, math.inf) if model.core is None else _in_core_units(model, model.core, threat.margin)
    )
    return replace(goal, lead=float(threat.margin), needed=needed, enough=enough)


def score_scale(model: Model) -> float | None:
    """What a lead of 1 in the core's scores is in the oracle's; None unless the two are seen to be proportional."""
    assert model.core is not None
    if model.core.rule.kind == "value":
        return 1.0
    leads = [_in_core_units(model, model.core, margin)[1] / margin for margin in (1.0, 2.0)]
    return next((slope for slope in _SLOPES if np.allclose(leads, 1 / slope, rtol=1e-4)), None)


def _in_core_units(model: Model, core: Core, margin: float) -> tuple[float, float]:
    """A lead in the core's scores that every evasion has, and one that makes an evasion."""
    z = core.space.encode(np.linspace(0, core.space.n_rows - 1, _PROBES).astype(int))
    mixed = np.take_along_axis(z, np.random.default_rng(0).integers(len(z), size=z.shape), axis=0)
    z = np.vstack([z, mixed, core.hard_points(z[0])[: 4 * _PROBES]])
    own, ours, error = model.oracle.attempt(core.space, z, scores=True)[1], core.scores(z), core.error(z)
    if own is None or core.rule.kind != "argmax" or own.shape != ours.shape:
        return 0.0, math.inf
    telling = np.ptp(ours, axis=1).max() > 1e-3
    if telling and (np.abs(own - ours) <= error + 8 * EPS64 * np.abs(own)).all():
        return margin, margin
    for noise in (16 * EPS64, 4 * EPS32):  # the absolute error of a probability
        # Where the loser's probability is found as 1 less the winner's, that error moves its logarithm far.
        low = max(-math.log(math.exp(-margin) + 2 * noise) - 2 * noise, 0.0)
        high = margin + (margin - low)
        for slope in _SLOPES if telling else ():
            if _same_shares(_softmax(own), _softmax(slope * ours), noise + 4 * slope * error.max(axis=1)):
                return low / slope, high / slope
        votes = ours.sum(axis=1)
        if votes.min() > 0 and np.ptp(votes) <= 1e-6 * votes.min():
            voters, slack = float(np.median(votes)), noise + 4 * error.max(axis=1) / votes
            if _same_shares(np.exp(own), ours / voters, slack):
                return _in_votes(low, high, voters, core.rule.n_classes)
    return 0.0, math.inf


def _in_votes(low: float, high: float, voters: float, n_classes: int) -> tuple[float, float]:
    """The winner has at least an equal share of the votes; and with its rival, at most all of them."""
    needed = math.tanh(low / 2) if n_classes == 2 else -math.expm1(-low) / n_classes
    return voters * needed * (1 - 1e-9), voters * math.tanh(high / 2)


def _softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


def _same_shares(own: Array, ours: Array, slack: Array) -> bool:
    """Whether two tables of probabilities agree, and hold some that are far enough from 0 and 1 to tell."""
    return bool((np.abs(own - ours) <= slack[:, None]).all() and ((own > 1e-4) & (own < 0.499)).any())
