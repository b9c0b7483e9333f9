"""HopSkipJump: walk along the decision boundary, from labels alone."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from sapper._types import Array
from sapper.attacks.query.plane import Plane, blend, jitter, within
from sapper.attacks.query.search import Front, QueryAttack, Search
from sapper.attacks.query.shrink import FINE, retreat, shrink
from sapper.attacks.query.start import find_start

#: The most cells of past probes that are held at once.
_MEMORY = 2**22
_ROUNDS_KEPT = 8
#: After so many rounds without progress a walk is shrunk, and then given up for a new one.
_SHRINK_AFTER, _RESTART_AFTER = 2, 6


@dataclass(frozen=True, kw_only=True)
class HopSkipJump(QueryAttack):
    """Estimate the boundary's normal from the labels of nearby points, step along it, and bisect back.

    After Chen, Jordan and Wainwright, "HopSkipJumpAttack" (2020), with these departures. The normal is a
    logistic fit to the probes of several rounds, and new probes are placed where that fit is unsure. The step
    aims at the cheapest point of the fitted plane under the threat's norm, prices and bounds. Probes move
    stepped and categorical features by whole steps, at random. A walk that stalls, as on the corners of a tree
    model, is shrunk one feature at a time, and then starts afresh.

    It finds a local optimum and proves nothing.
    """

    effort: int = 4000

    def attack(self, search: Search, rows: Array) -> None:
        slots = len(search.space.slot_feature)
        probes = int(np.clip(search.space.mutable.sum() // 2, 12, 128))
        rounds = int(np.clip(_MEMORY // (probes * slots), 1, _ROUNDS_KEPT))
        size = max(_MEMORY // (probes * rounds * slots), 1)
        with search.sparing(0.05, 100):
            for group in search.groups(rows, size):
                _walk(Front(search, group, witnessed=True), _Normal(search, len(group), probes, rounds))
        shrink(Front(search, rows, witnessed=True), tolerance=FINE)


class _Normal:
    """The last few rounds of each line's probes, as offsets from the boundary, and the plane that fits them."""

    def __init__(self, search: Search, n_lines: int, probes: int, rounds: int) -> None:
        self.search, self.probes, self.rounds, self.round = search, probes, rounds, 0
        slots = len(search.space.slot_feature)
        self.offsets = np.zeros((n_lines, rounds * probes, slots), dtype=np.float32)
        self.signs = np.zeros((n_lines, rounds * probes), dtype=np.float32)
        self.weights = np.zeros((n_lines, slots))

    def forget(self, lines: Array) -> None:
        self.signs[lines], self.weights[lines] = 0, 0

    def update(self, front: Front, lines: Array) -> None:
        search, space = self.search, self.search.space
        unit = np.maximum(*search.reach(front.rows[lines], front.cost[lines]))
        own = np.repeat(lines, self.probes)
        z = self._probes(front, own, np.repeat(unit, self.probes, axis=0))
        reply = search.ask(front.rows[own], z)
        recent = slice(self.round * self.probes, (self.round + 1) * self.probes)
        self.round = (self.round + 1) % self.rounds
        shape = len(lines), self.probes
        self.offsets[lines, recent] = space.lift(z).reshape(*shape, -1) - space.lift(front.z[lines])[:, None]
        self.signs[lines, recent] = np.where(reply.evades, 1, -1 * reply.asked).reshape(shape)
        unit = np.where(unit > 0, unit, search.extent[front.rows[lines]])[:, space.slot_feature]
        scaled = self.offsets[lines] / unit[:, None].astype(np.float32)
        self.weights[lines] = _fit(scaled, self.signs[lines], self.weights[lines] * unit) / unit

    def _probes(self, front: Front, lines: Array, unit: Array) -> Array:
        search, space, rng = self.search, self.search.space, self.search.rng
        rows, x, centre = front.rows[lines], front.x[lines], front.z[lines]
        radius = 0.3 * 10 ** rng.random((len(lines), 1))
        radius /= 2 if space.norm == "linf" else np.sqrt(np.maximum((unit > 0).sum(axis=1, keepdims=True), 1))
        z = jitter(search, rows, centre, radius * unit * rng.standard_normal(x.shape))
        # Slide each probe along the line from its row until the fitted plane cannot tell its label.
        weights, lifted = self.weights[lines], space.lift(centre)
        depth, height = (np.einsum("ij,ij->i", weights, space.lift(point) - lifted) for point in (x, z))
        slide = np.divide(height, depth, out=np.zeros(len(z)), where=depth < 0).clip(-0.5, 0.5)
        shift = np.where(space.categorical, 0, slide[:, None] * (centre - x))
        return search.mended(rows, jitter(search, rows, z, shift))


def _fit(offsets: Array, signs: Array, start: Array) -> Array:
    """Logistic regression through the origin for each line, by a few steps with momentum from `start`."""
    lengths = np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets))
    pull = np.divide(signs, lengths, out=np.zeros_like(signs), where=lengths > 0)
    count = np.maximum(np.abs(signs).sum(axis=1, keepdims=True), 1)
    # The curvature is at most a quarter of the largest eigenvalue, which this estimates from above.
    mean = (np.abs(pull)[:, None] @ offsets)[:, 0] / count
    spread = (1 + np.sqrt(count / offsets.shape[2])) ** 2
    rate = 2 / (spread + count * (mean * mean).sum(axis=1, keepdims=True))
    weights = start.astype(np.float32)
    velocity = np.zeros_like(weights)
    for _ in range(10):
        margins = (offsets @ (weights + 0.8 * velocity)[:, :, None])[:, :, 0] * pull
        velocity = 0.8 * velocity + rate * ((expit(-margins) * pull)[:, None] @ offsets)[:, 0]
        weights += velocity
    return weights


def _walk(front: Front, normal: _Normal) -> None:
    idle = np.zeros(len(front.rows), dtype=int)
    find_start(front)
    retreat(front, front.evading())
    while (lines := front.evading()).size:
        before = front.cost[lines]
        normal.update(front, lines)
        _step(front, lines, normal.weights[lines])
        idle[lines] = np.where(front.cost[lines] < 0.99 * before, 0, idle[lines] + 1)
        stalled = lines[idle[lines] == _SHRINK_AFTER]
        before = front.cost[stalled]
        shrink(front, stalled)
        idle[stalled[front.cost[stalled] < 0.99 * before]] = 0
        spent = lines[idle[lines] == _RESTART_AFTER]
        front.cost[spent], idle[spent] = np.inf, 0
        normal.forget(spent)
        find_start(front, nearest=False)
        retreat(front, spent)


def _step(front: Front, lines: Array, weights: Array) -> None:
    """Go towards the plane's best point at the present cost, as far as still evades, and bisect back."""
    search, rows, cost = front.search, front.rows[lines], front.cost[lines]
    goal = Plane(search, rows, weights).best(np.arange(len(lines)), cost)
    trial, share = Front(search, rows), np.minimum(search.rng.uniform(0.2, 1.3, len(lines)), 1)
    for _ in range(4):
        todo = trial.empty()
        z = blend(search, front.z[lines[todo]], goal[todo], share[todo])
        z = within(search, rows[todo], search.space.snap(trial.x[todo], z), cost[todo])
        trial.ask(todo, search.mended(rows[todo], z))
        share /= 2
    retreat(trial, trial.evading())
    better = trial.cost <= cost
    front.z[lines[better]], front.cost[lines[better]] = trial.z[better], trial.cost[better]
