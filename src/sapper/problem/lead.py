"""Carry a confidence margin from the model's own scores over to its core's.

`Threat.margin` is in the units of the oracle's scores: `decision_function`, logits, or log-probabilities. A core may
keep other units, so the link between the two is checked on probes, as the core itself was. Without a link, proofs
take a margin of 0, which every evasion exceeds.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import softmax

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
    z = _probes(model, core)
    own, ours, error = model.oracle.attempt(model.domain, z, scores=True)[1], core.scores(z), core.error(z)
    if (
        own is None
        or core.rule.kind != "argmax"
        or own.shape != ours.shape
        or np.ptp(ours, axis=1).max() < 1e-3
    ):
        return 0.0, math.inf
    if not np.isfinite(own).all():
        return 0.0, math.inf
    if (np.abs(own - ours) <= error + 8 * EPS64 * np.abs(own)).all():
        return margin, margin
    n_classes, votes = core.rule.n_classes, ours.sum(axis=1)
    voted = votes.min() > 0 and np.ptp(votes) <= 1e-6 * votes.min()
    # The absolute error of a probability is that of a float64 only if the probes agree as no float32 could.
    for noise, slack in ((16 * EPS64, 1e-11), (4 * EPS32, 4 * EPS32 + 8 * error.max(axis=1, keepdims=True))):
        # Where the loser's probability is found as 1 less the winner's, that error moves its logarithm far.
        blur = n_classes * noise * _tilt(own)
        low = max(-math.log(math.exp(-margin) + blur) - blur, 0.0)
        high = margin + (margin - low)
        for slope in _SLOPES:
            if _same_shares(softmax(own, axis=1), softmax(slope * ours, axis=1), slack):
                return low / slope, high / slope
        if voted and _same_shares(np.exp(own), ours / votes[:, None], slack):
            return _in_votes(low, high, float(np.median(votes)), n_classes)
    return 0.0, math.inf


def _probes(model: Model, core: Core) -> Array:
    """Some rows; and for a table, mixtures of them and the core's own hard points."""
    z = model.domain.encode(np.linspace(0, model.domain.n_rows - 1, _PROBES).astype(int))
    if model.domain.kind != "table":
        return z
    mixed = np.take_along_axis(z, np.random.default_rng(0).integers(len(z), size=z.shape), axis=0)
    return np.vstack([z, mixed, core.hard_points(z[0])[: 4 * _PROBES]])


def _tilt(scores: Array) -> float:
    """The odds of the threshold that log-probabilities are measured from, or their inverse if greater; else 1."""
    ratios = np.exp(np.minimum(scores, 50))  # each is a probability over its class's level
    levels = np.linalg.lstsq(ratios, np.ones(len(ratios)), rcond=None)[0]
    return float(levels.max() / levels.min()) if levels.min() > 0 and np.allclose(ratios @ levels, 1) else 1.0


def _in_votes(low: float, high: float, voters: float, n_classes: int) -> tuple[float, float]:
    """The winner has at least an equal share of the votes; and with its rival, at most all of them."""
    needed = math.tanh(low / 2) if n_classes == 2 else -math.expm1(-low) / n_classes
    return voters * needed * (1 - 1e-9), voters * math.tanh(high / 2)


def _same_shares(own: Array, ours: Array, slack: Array | float) -> bool:
    """Whether two tables of probabilities agree, and hold some that are far enough from 0 and 1 to tell."""
    return bool((np.abs(own - ours) <= slack).all() and ((own > 1e-4) & (own < 0.499)).any())
