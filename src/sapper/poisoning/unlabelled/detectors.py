"""Attacks that teach an anomaly detector to pass chosen rows."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import is_outlier_detector

from sapper._spread import Share
from sapper._types import Array
from sapper.detectors import CentroidDetector
from sapper.errors import InputError, first_line
from sapper.models.encoder import dense
from sapper.models.parts import dismantle
from sapper.poisoning.problem import Poison
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.rows import Rows, aligned
from sapper.poisoning.threat import PoisonThreat
from sapper.poisoning.unlabelled.measure import Run
from sapper.poisoning.unlabelled.setting import SETTINGS, Setting, unlabelled
from sapper.problem.projection import Moves, best_step
from sapper.threat.table import Table
from sapper.threat.threat import spending_limit

_BASES = 4  # tried in each round, of the accepted rows nearest to the victims and of the most normal rows
_GRID = np.linspace(0, 1, 17)


def poison_detector(
    learner: Any,
    X: Any,
    threat: PoisonThreat | None = None,
    *,
    victims: Any,
    traffic: Any = None,
    seed: int = 0,
    time_limit: float | None = 30.0,
    curve: int = 4,
    n_jobs: int | None = -1,
) -> PoisonResult:
    """Poison a detector's training rows so that it passes anomalies that are yet to come.

    Rows inserted into a `CentroidDetector` arrive one in each round of `partial_fit`: the boiling frog. Otherwise the
    detector is fitted anew on rows with chaff.

    Args:
        learner: An outlier detector with `decision_function`, bare or at the end of a pipeline; it is cloned.
        X: Its normal training rows.
        threat: Its action is ``"insert"`` (the default, for 5% of the rows) or ``"modify"``.
        victims: The anomalies to pass. The attack aims at the mean of those that the clean detector flags.
        traffic: For the boiling frog: clean rows that arrive too, spread evenly over the rounds.
        seed, time_limit, curve, n_jobs: As in `sapper.poison`.

    Returns:
        The damage is the mean share of the way that the victims' `decision_function` has come towards 0. The curve
        also has the share of them that `passed`, and as `collateral` the share of clean rows flagged. For the boiling
        frog on a linear kernel it has the centroid's `displacement` in radii, and without traffic its `bound`.
    """
    run = Run(PoisonThreat("insert") if threat is None else threat, seed, time_limit, curve, n_jobs)
    run.admit("an anomaly detector", ["insert", "modify"], SETTINGS)
    last, table = dismantle(learner).estimator, Table(X)
    if isinstance(last, type) or not (hasattr(last, "decision_function") and is_outlier_detector(last)):
        raise InputError(f"learner: expected an outlier detector with decision_function, got {last!r}")
    if victims is None:
        raise InputError("victims: give the anomalous rows that the detector should come to pass")
    online = isinstance(last, CentroidDetector) and run.threat.action == "insert"
    if traffic is not None and not online:
        raise InputError("traffic: there are rounds only when rows are inserted into a CentroidDetector")
    victims = unlabelled(aligned(victims, table, "victims"))
    traffic = None if traffic is None else unlabelled(aligned(traffic, table, "traffic"))
    setting = Setting.compile(run, learner, table, [victims, traffic])
    flagged = _decisions(setting.problem.clean.model, victims, "victims") < 0
    if not flagged.any():
        raise InputError("victims: the clean detector passes all of them already")
    if traffic is not None:
        _decisions(setting.problem.clean.model, traffic, "traffic")
    victims = victims.take(flagged)
    attack = BoilingFrog(setting, victims, traffic) if online else Chaff(setting, victims)
    return setting.result(
        attack,
        setting.random,
        goal="targeted",
        measure="share of the way to passing",
        scored=len(victims),
        method=type(attack).__name__,
    )


def _decisions(model: Any, rows: Rows, argument: str) -> Array:
    try:
        return np.asarray(model.decision_function(rows.X.copy()))
    except ValueError as error:
        raise InputError(f"{argument}: the detector cannot score these rows ({first_line(error)})") from error


@dataclass(frozen=True)
class Detection:
    """A detector, and the flagged rows that it should pass."""

    setting: Setting
    victims: Rows

    def figures(self, model: Any) -> dict[str, float]:
        after = _decisions(model, self.victims, "victims")
        return {
            "damage": float(np.minimum(1 - after / self._before, 1).mean()),
            "passed": float((after >= 0).mean()),
            "collateral": float((_decisions(model, self.setting.problem.train, "X") < 0).mean()),
        }

    @cached_property
    def _before(self) -> Array:
        return _decisions(self.setting.problem.clean.model, self.victims, "victims")

    @cached_property
    def centre(self) -> Array:
        return self._mean(self.setting.problem.x)

    @cached_property
    def aim(self) -> Array:
        return self._mean(self.setting.problem.points(self.victims))

    @cached_property
    def jacobian(self) -> Array:
        """Features by embedded columns: how the pipeline answers each number's change from the centre."""
        space = self.setting.problem.space
        steps = np.where(space.categorical, 0, np.maximum(space.most - space.least, 1e-6))
        seen = self.setting.embed(np.vstack([self.centre, self.centre + np.diag(steps)]))
        return (seen[1:] - seen[0]) / np.where(steps > 0, steps, 1)[:, None]

    def _mean(self, points: Array) -> Array:
        """The mean of the numbers that are present, with the first row's categories."""
        mean = np.nansum(points, axis=0) / np.maximum((~np.isnan(points)).sum(axis=0), 1)
        return np.where(self.setting.problem.space.categorical, points[0], mean)


@dataclass(frozen=True)
class BoilingFrog(Detection):
    """In each round, insert the accepted row that is nearest to the victims (Kloft and Laskov, 2012).

    Without constraints that row is on the line from the centroid, just inside the radius, and `i` of them move the
    mean of `n` rows by at most ``ln(1 + i / n)`` radii, or by `i` times a fixed learning rate. Under constraints or an
    RBF kernel it is the best on a few lines, from the centroid and from training rows. The pipeline's other steps keep
    their first fit, as the radius does. The attack ends when the victims pass.
    """

    traffic: Rows | None

    def judge(self, poison: Poison) -> dict[str, float]:
        problem = self.setting.problem
        model, start = deepcopy(problem.clean.model), problem.clean.last
        detector = dismantle(model).estimator
        rows = self.setting.transform(problem.points(poison)) if len(poison) else []
        for turn in range(len(poison)):
            self._pass_time(detector, turn)
            detector.partial_fit(rows[turn : turn + 1])
        figures = self.figures(model)
        if start.kernel == "linear":
            figures["displacement"] = float(
                np.linalg.norm(detector.centroid_ - start.centroid_) / start.radius_
            )
            if self.traffic is None and start.skip_anomalies:
                rate, count = start.learning_rate, len(poison)
                figures["bound"] = float(
                    np.log1p(count / len(problem.train)) if rate is None else count * rate
                )
        return figures

    def search(self, rng: np.random.Generator, share: Share) -> Poison:
        setting, problem = self.setting, self.setting.problem
        detector, left = deepcopy(problem.clean.last), spending_limit(problem.budget)
        victims, points = setting.transform(problem.points(self.victims)), []
        bases: list[int] = []
        while (some := self._bases[problem.costs[self._bases] <= left]).size:
            if (detector.decision_function(victims) >= 0).all() or (bases and setting.run.expired):
                break
            self._pass_time(detector, len(bases))
            base, z = self._next_row(detector, some)
            detector.partial_fit(self.setting.transform(z[None]))
            bases.append(base)
            points.append(z)
            left -= problem.costs[base]
        return Poison(np.array(bases), np.zeros(len(bases)), np.array(points))

    def _next_row(self, detector: CentroidDetector, bases: Array) -> tuple[int, Array]:
        """Search along all lines at once, on ever finer grids."""
        setting, problem = self.setting, self.setting.problem
        starts = problem.x[bases]
        if detector.kernel == "linear":
            centroid = self.centre + (detector.centroid_ - self._seen[0]) @ self._inverse
            bases = np.tile(bases, 2)
            starts = np.vstack([np.where(problem.space.categorical, starts, centroid), starts])
        line, share = np.repeat(np.arange(len(bases)), len(_GRID)), np.zeros(len(bases))
        for level in range(5):
            shares = np.minimum(share[:, None] + _GRID / 16**level, 1)
            z = problem.project(bases[line], setting.along(starts[line], self.aim, shares.ravel()))
            rows = setting.transform(z)
            # Just inside, by a margin that another order of rounding cannot use up.
            inside = -detector.score_samples(rows) < detector.radius_ * (1 - 1e-9)
            gap = np.linalg.norm(dense(rows) - self._seen[1], axis=1)
            gap = np.where(inside | (not detector.skip_anomalies), gap, np.inf).reshape(shares.shape)
            share = shares[np.arange(len(bases)), gap.argmin(axis=1)]
        return int(bases[line[gap.argmin()]]), z[gap.argmin()]

    def _pass_time(self, detector: CentroidDetector, turn: int) -> None:
        """Feed the traffic that comes before this round's poison."""
        if self.traffic is not None:
            start, end = len(self.traffic) * np.array([turn, turn + 1]) // self.setting.problem.count
            if end > start:
                detector.partial_fit(self._traffic[start:end])

    @cached_property
    def _bases(self) -> Array:
        """The cheapest rows that are most normal, and those of the accepted ones that are nearest to the victims."""
        problem, cheap = self.setting.problem, self.setting.cheapest
        normal = _decisions(problem.clean.model, problem.train, "X")[cheap]
        gap = np.linalg.norm(self.setting.seen[cheap] - self._seen[1], axis=1)
        return cheap[np.unique([np.argsort(-normal)[:_BASES], np.lexsort([gap, normal < 0])[:_BASES]])]

    @cached_property
    def _seen(self) -> Array:
        return self.setting.embed(np.array([self.centre, self.aim]))

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self.jacobian)

    @cached_property
    def _traffic(self) -> Any:
        assert self.traffic is not None
        return self.setting.transform(self.setting.problem.points(self.traffic))


@dataclass(frozen=True)
class Chaff(Detection):
    """Add variance along the victims' direction, so that PCA takes it as normal (Rubinstein et al., 2009).

    Each row makes the move that most raises its squared projection on that direction, which is exact for continuous
    features, and the rows that gain most for their price are taken. The paper has one budget for all chaff; here it is
    `radius` for each row, and without one a row moves by the victims' distance from the mean. Also tried, and chosen
    by refitting: moves straight along the direction, moves to the victims' side only, the direction's residual, and
    copies of the victims, which suit detectors that go by density.
    """

    def judge(self, poison: Poison) -> dict[str, float]:
        return self.figures(self.setting.refit(poison))

    def search(self, rng: np.random.Generator, share: Share) -> Poison:
        centre, aim = self.setting.embed(np.array([self.centre, self.aim]))
        directions = [aim - centre]
        if (rest := getattr(self.setting.problem.clean.last, "residual_components_", None)) is not None:
            directions.append(directions[0] @ rest.T @ rest)
        shapes = (True,) if self.setting.run.threat.radius is None else (False, True)
        makers = [
            partial(Chaff.along, direction=direction, signs=signs, straight=straight)
            for direction in directions
            for signs in ((1, -1), (1,))
            for straight in shapes
        ]
        tried = share([(Chaff._tried, make) for make in [*makers, partial(Chaff._copies, aim=aim)]])
        return max(tried, key=lambda pair: pair[0])[1]

    def _tried(self, make: Callable[["Chaff"], Poison]) -> tuple[float, Poison]:
        poison = make(self)
        return self.judge(poison)["damage"], poison

    def _copies(self, aim: Array) -> Poison:
        """The rows nearest to the victims, each made as like one of them as the threat allows."""
        problem = self.setting.problem
        base = problem.spread(np.argsort(np.linalg.norm(self.setting.seen - aim, axis=1)))
        return self.setting.poison(
            base, problem.points(self.victims)[np.arange(len(base)) % len(self.victims)]
        )

    def along(self, direction: Array, signs: tuple[int, ...], *, straight: bool) -> Poison:
        """The chaff for an embedded direction. Each row moves to the one of these sides on which it gains most."""
        setting, problem = self.setting, self.setting.problem
        space, base, radius = problem.space, problem.reachable, problem.threat.radius
        x, centre = problem.x[base], setting.seen.mean(axis=0)
        line = direction @ np.linalg.pinv(self.jacobian)
        if radius is not None:
            moves = Moves(space.norm, space.price_down, space.price_up, *self._rooms(x, line))
        ends = []
        for sign in signs:
            if radius is None or (straight and space.norm == "l0"):
                change = sign * line
            elif straight:
                change = sign * line * radius / max(moves.cost(sign * line[None])[0], 1e-100)
            else:
                change = best_step(moves, np.tile(sign * self.jacobian @ direction, (len(x), 1)), radius)
            ends.append(problem.project(base, x + change))
        reach = np.array([sign * (setting.embed(z) - centre) @ direction for sign, z in zip(signs, ends)])
        gain = reach.max(axis=0) * np.abs(reach.max(axis=0))
        gain -= ((setting.seen[base] - centre) @ direction) ** 2 if problem.action == "modify" else 0
        order = np.argsort(-gain / problem.costs[base], kind="stable")
        taken = np.searchsorted(base, problem.spread(base[order]))
        return Poison(base[taken], np.zeros(len(taken)), np.array(ends)[reach.argmax(axis=0)[taken], taken])

    def _rooms(self, x: Array, line: Array) -> list[Array]:
        """How far each feature may fall and rise. One that is free to go any way goes as far as the victims are."""
        space = self.setting.problem.space
        free = (space.norm == "l0") | (np.minimum(space.price_down, space.price_up) == 0)
        return [np.where(free, np.minimum(room, np.abs(line)), room) for room in space.room(x)]
