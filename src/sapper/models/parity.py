"""Check a core against the model that it was read from, before anything is proved from it."""

from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from sapper._types import Array
from sapper.models.core import Core, Reading, Unreadable, padded
from sapper.models.encoder import Encoder
from sapper.models.oracle import Oracle
from sapper.models.parts import Parts, Threshold
from sapper.threat.space import EPS32, EPS64, Space
from sapper.threat.table import row_blocks

_ROWS = 64


def checked_core(reading: Reading, parts: Parts, encoder: Encoder, oracle: Oracle) -> Core:
    """The core, with any threshold applied, once it has matched the model's scores and predictions."""
    core, space = reading.core, encoder.space
    if (core.rule.kind == "value") != (oracle.classes is None):
        raise Unreadable("sapper reads this kind of model only with a single output")
    usual = _probes(space)
    points = np.vstack([usual, core.hard_points(encoder.base)])
    for rows in row_blocks(len(points), max(space.size, len(encoder.feature))):
        z = points[rows]
        own, ours = padded(reading.raw(encoder.transform(z))), core.scores(z)
        if (
            own.shape != ours.shape
            or not (np.abs(own - ours) <= core.error(z) + 8 * EPS64 * np.abs(own)).all()
        ):
            raise Unreadable("the copy that sapper read from it gives other scores than the model")
    if parts.threshold is not None:
        core = thresholded(reading, parts, parts.threshold, encoder, usual)
    usual = np.vstack([usual, _near_boundary(core, usual)])
    scores, error = core.scores(usual), core.error(usual)
    predicted = oracle.observe(space.codec.decode(usual))[0]
    if core.rule.kind == "value":
        agree = np.abs(predicted - scores[:, 1]) <= error[:, 1] + 8 * EPS64 * np.abs(predicted)
    elif core.rule.kind == "duels":
        agree = (predicted == core.rule.decide(scores)) | (np.abs(scores) <= error)[:, 1:].any(axis=1)
    else:  # nudge the scores towards the model's choice by as much as rounding could
        chosen = np.arange(scores.shape[1]) == predicted[:, None]
        agree = predicted == core.rule.decide(scores + np.where(chosen, error, -error))
    if not agree.all():
        raise Unreadable("the copy that sapper read from it predicts otherwise than the model")
    return core


def _probes(space: Space) -> Array:
    """Some rows, mixtures of them, and random moves away from them."""
    rng = np.random.default_rng(0)
    n_rows = space.codec.table.n_rows
    count = min(_ROWS, max(4, 2**20 // space.size))
    x = space.codec.encode(np.linspace(0, n_rows - 1, count).astype(int))
    mixed = np.take_along_axis(x, rng.integers(count, size=x.shape), axis=0)
    spread = np.where(space.categorical, space.n_categories, np.maximum(space.most - space.least, space.step))
    spread = np.where(spread > 0, spread, np.maximum(np.abs(space.most), 1))
    moved = space.snap(x, x + rng.normal(size=x.shape) * spread * rng.random((count, 1)))
    return np.vstack([x[:: max(count // n_rows, 1)], mixed, moved])


def _near_boundary(core: Core, z: Array) -> Array:
    """Points on either side of the core's boundary, where a misread decision rule would show."""
    if core.rule.kind == "value":
        return z[:0]
    decided, pairs = core.rule.decide(core.scores(z)), min(8, max(2**16 // z.shape[1], 1))
    others = z[decided != decided[0]][-pairs:]
    if not len(others):
        return others
    start, end = np.resize(z[decided == decided[0]], others.shape), others
    lines, shares = np.arange(len(start)), np.linspace(0, 1, 12)[:, None]
    for _ in range(2):
        first = np.broadcast_to(start[:, None], (len(start), len(shares), z.shape[1]))
        path = core.space.snap(first, first + shares * (end - start)[:, None])
        crossed = (
            core.rule.decide(core.scores(path.reshape(-1, z.shape[1]))).reshape(path.shape[:2]) != decided[0]
        )
        after = np.maximum(crossed.argmax(axis=1), 1)
        start, end = path[lines, after - 1], path[lines, after]
    return np.vstack([start, end])


def thresholded(reading: Reading, parts: Parts, threshold: Threshold, encoder: Encoder, z: Array) -> Core:
    """Move the boundary to where the wrapper puts it."""
    core, level, positive = reading.core, threshold.level, threshold.positive
    margin = np.diff(core.scores(z), axis=1)[:, 0] * (1 if positive else -1)
    encoded = encoder.transform(z)
    boundary, error, reaches = level, 0.0, True
    if not threshold.on_probability:
        ours, own = margin, parts.estimator.decision_function(encoded) * (1 if positive else -1)
    elif reading.voters:
        ours, own = (margin / reading.voters + 1) / 2, parts.estimator.predict_proba(encoded)[:, positive]
        votes, whole = level * reading.voters, round(level * reading.voters * 2**20) / 2**20
        if abs(votes - whole) < 1e-12 * reading.voters:  # a sum of round votes can land on it exactly
            votes, reaches = whole, whole / reading.voters >= level
        boundary = 2 * votes - reading.voters
    elif 0 < level < 1:
        ours, own = expit(reading.slope * margin), parts.estimator.predict_proba(encoded)[:, positive]
        boundary = logit(level) / reading.slope
        error = 4 * (EPS32 if own.dtype == np.float32 else EPS64) / (level * (1 - level) * reading.slope)
    else:
        raise Unreadable(f"its threshold of {level:g} is not strictly between 0 and 1")
    if not (np.abs(ours - own) <= 1e-6 + reading.slope * core.error(z).sum(axis=1)).all():
        raise Unreadable("its threshold applies to a probability that is calibrated apart from its scores")
    other = np.arange(2) != positive
    rule = replace(core.rule, last_wins=reaches == bool(positive))
    return replace(
        core, rule=rule, bias=core.bias + boundary * other, bias_error=core.bias_error + error * other
    )
