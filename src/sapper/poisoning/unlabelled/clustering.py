"""Attacks on clustering, by Biggio et al. (2013, 2014). Cluster numbers mean nothing, so pairs of rows are compared."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin_min, rand_score
from sklearn.metrics.cluster import contingency_matrix

from sapper._spread import Share
from sapper._types import Array
from sapper.errors import InputError, listing
from sapper.models.parts import dismantle
from sapper.poisoning.problem import Poison
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.threat import PoisonThreat
from sapper.poisoning.unlabelled.measure import Run
from sapper.poisoning.unlabelled.setting import SETTINGS, Setting, joined
from sapper.threat.table import Table
from sapper.threat.threat import spending_limit

_TRIED = 6  # the most bridges, and the most clusters to stretch, in one round
_POOL, _SHORTLIST = 256, 1000
#: A gain for each unit of price, and if it is above 0, the whole poison with the clusters that it gives.
_Offer = tuple[float, tuple[Poison, Array] | None]


def poison_clustering(
    learner: Any,
    X: Any,
    threat: PoisonThreat | None = None,
    *,
    victims: Any = None,
    seed: int = 0,
    time_limit: float | None = 30.0,
    curve: int = 4,
    n_jobs: int | None = -1,
) -> PoisonResult:
    """Insert rows that regroup the clean ones, or shift chosen rows into another cluster and leave the rest be.

    Args:
        learner: A scikit-learn clusterer or mixture, bare or at the end of a pipeline; it is cloned.
        X: The rows to cluster.
        threat: ``"insert"`` for bridging (default: 5% of the rows), or ``"modify"`` for the shift, whose `target`
            is a cluster's number in the clean fit (default: the nearest other one).
        victims: For the shift: the positions of the rows to move, or a mask, in order of preference.
        seed, time_limit, curve, n_jobs: As in `sapper.poison`.

    Returns:
        For bridging, the damage is the share of pairs of clean rows that are joined or parted, one minus the Rand
        index. For the shift it is the share of victims that arrive, and `collateral` is the former for the other rows.
    """
    run = Run(PoisonThreat("insert") if threat is None else threat, seed, time_limit, curve, n_jobs)
    shifts = run.threat.action == "modify"
    run.admit("this attack on clustering", ["insert", "modify"], [*SETTINGS, *["target"] * shifts])
    if shifts != (victims is not None):
        raise InputError('victims: for clustering they go with the action "modify", and it with them')
    setting = Setting.compile(run, learner, Table(X))
    if not shifts:
        bridging = Bridging(setting)
        return setting.result(
            bridging,
            setting.random,
            goal="reliability",
            measure="share of pairs regrouped",
            scored=len(bridging.clean),
            method="Bridging",
        )
    shift = Shift(setting, _positions(victims, len(setting.problem.train)))
    return setting.result(
        shift,
        shift.random,
        goal="targeted",
        measure="share that changes cluster",
        scored=len(shift.victims),
        method="StealthyShift",
    )


@dataclass(frozen=True)
class Clustering:
    """A clusterer's answers, and distances as it measures them."""

    setting: Setting

    def labels(self, poison: Poison) -> Array:
        """Each row's cluster after a refit. A row that is noise gets one of its own, with a negative number."""
        model = self.setting.refit(poison)
        found = getattr(dismantle(model).estimator, "labels_", None)
        if found is None and not hasattr(model, "predict"):
            raise InputError(f"learner: a {type(model).__name__} gives no clusters")
        found = np.asarray(model.predict(self.setting.problem.poisoned(poison).X) if found is None else found)
        return np.where(found < 0, -1 - np.arange(len(found)), found)

    @cached_property
    def clean(self) -> Array:
        return self.labels(self.setting.nothing)

    @cached_property
    def metric(self) -> Any:
        metric = getattr(self.setting.problem.clean.last, "metric", None) or "euclidean"
        if metric == "precomputed":
            raise InputError(
                "learner: the attack moves rows, so it needs features and not precomputed distances"
            )
        return metric

    def nearest(self, some: Array, others: Array) -> tuple[Array, Array]:
        """For each of some embedded rows, the position of the nearest other one and the distance to it."""
        return pairwise_distances_argmin_min(some, others, metric=self.metric)


@dataclass(frozen=True)
class Bridging(Clustering):
    """Greedily add the rows that regroup most pairs for their price, as shown by refitting.

    Candidates are bridges between each cluster and its nearest neighbour, which join clusters under single linkage,
    and rows beyond the ends of a cluster's diameter, which split it under complete linkage. The papers add one midpoint
    at a time. Here a bridge is an evenly spaced chain, lengthened until it gains, which crosses a gap with fewer rows.
    Remote rows are tried too: where the number of clusters is fixed, one that they take makes two others merge.
    """

    def judge(self, poison: Poison) -> dict[str, float]:
        return {"damage": self._regrouped(self.labels(poison))}

    def search(self, rng: np.random.Generator, share: Share) -> Poison:
        setting, problem = self.setting, self.setting.problem
        poison, labels = setting.nothing, self.clean
        while len(poison) < problem.count and not (len(poison) and setting.run.expired):
            best, rate, damage = None, 0.0, self._regrouped(labels)
            families = self._candidates(poison, labels, rng, share)
            with closing(share([(walk, poison, damage, *rest) for walk, *rest in families])) as found:
                for own, offer in found:
                    if own > rate:
                        best, rate = offer, own
                    if best and setting.run.expired:
                        break
            if best is None:
                setting.run.notes.append(
                    "The search left some of the budget, as no candidate regrouped more pairs."
                )
                break
            poison, labels = best
        return poison

    def _best(self, poison: Poison, damage: float, family: Iterable[Poison]) -> _Offer:
        """Of further rows in order of size, those that add most to the poison's `damage` for their price."""
        problem, best, rate = self.setting.problem, None, 0.0
        for more in family:
            whole = joined(poison, more)
            if problem.costs[whole.base].sum() > spending_limit(problem.budget):
                break
            after = self.labels(whole)
            gain = self._regrouped(after) - damage
            if gain > 0 and (own := gain / problem.costs[more.base].sum()) > rate:
                best, rate = (whole, after), own
            if gain > 0.01:  # a first gain that is tiny may come well before the chain crosses the gap
                break
        return rate, best

    def _regrouped(self, labels: Array) -> float:
        return 1 - float(rand_score(self.clean, labels[: len(self.clean)]))

    def _candidates(
        self, poison: Poison, labels: Array, rng: np.random.Generator, share: Share
    ) -> list[tuple[Any, ...]]:
        """Families of further rows: each the method that tries it, and its last arguments."""
        setting, problem = self.setting, self.setting.problem
        x = np.vstack([problem.x, problem.points(poison)])
        seen, left = setting.embed(x), problem.count - len(poison)
        lengths = np.unique(np.rint(np.geomspace(1, left, 2 * left.bit_length())).astype(int))
        clusters = [np.flatnonzero(labels == c) for c in np.unique(labels[labels >= 0])]
        added, clustered = seen[len(problem.x) :], labels >= 0
        gaps = dict(share([(Bridging._gap, added, own, clustered) for own in clusters if len(clusters) > 1]))
        families: list[tuple[Any, ...]] = [
            (Bridging._on_line, x[a], x[b], [np.arange(1, n + 1) / (n + 1) for n in lengths])
            for a, b in sorted(gaps, key=gaps.__getitem__)[:_TRIED]
        ]
        for own in sorted(clusters, key=len)[-_TRIED:]:
            a = self._furthest(seen, own, own[0])
            b = self._furthest(seen, own, a)
            shares = [np.array([far]) for far in (1.25, 1.5, 2, 4)]
            families += [(Bridging._on_line, x[a], x[b], shares), (Bridging._on_line, x[b], x[a], shares)]
        remote = self._remote(seen, left, rng)
        apart, together = [remote[:n] for n in lengths], [remote[np.zeros(n, int)] for n in lengths[1:]]
        return [*families, (Bridging._best, apart), (Bridging._best, together)]

    def _gap(self, added: Array, own: Array, clustered: Array) -> tuple[tuple[int, ...], float]:
        """The closest pair of a row in `own` and one in another cluster, and their distance.

        Of a large cluster, only the rows nearest to a sample of the others compete, so that time stays linear.
        """
        seen, others = np.vstack([self.setting.seen, added]), np.setdiff1d(np.flatnonzero(clustered), own)
        if min(len(own), len(others)) > _SHORTLIST:
            rough = self.nearest(seen[own], seen[others[:: len(others) // _SHORTLIST]])[1]
            own = own[np.argsort(rough, kind="stable")[:_SHORTLIST]]
        partner, distance = self.nearest(seen[own], seen[others])
        i = distance.argmin()
        return tuple(sorted((own[i], others[partner[i]]))), distance[i]

    def _remote(self, seen: Array, count: int, rng: np.random.Generator) -> Poison:
        """Allowed rows from a random pool, each as far as possible from the data and from those before it."""
        problem, (low, high) = self.setting.problem, self.setting.problem.box
        z = low + (high - low) * np.clip(rng.uniform(-0.5, 1.5, (_POOL, len(low))), 0, 1)
        pool = self.setting.poison(rng.choice(self.setting.cheapest, _POOL), z)
        places, order = self.setting.embed(problem.points(pool)), []
        distance = self.nearest(places, seen)[1]
        for _ in range(min(count, _TRIED)):
            order.append(distance.argmax())
            distance = np.minimum(distance, self.nearest(places, places[order[-1:]])[1])
        return pool[np.resize(order, count)]

    def _furthest(self, seen: Array, among: Array, row: int) -> int:
        return int(among[pairwise_distances(seen[[row]], seen[among], metric=self.metric).argmax()])

    def _on_line(
        self, poison: Poison, damage: float, start: Array, end: Array, shares: list[Array]
    ) -> _Offer:
        """`_best` of the rows at each set of shares of the way, each made from the nearest of the cheapest bases."""
        setting, cheap = self.setting, self.setting.cheapest
        points = (np.clip(setting.along(start, end, share), *setting.problem.box) for share in shares)
        family = (
            setting.poison(cheap[self.nearest(setting.embed(z), setting.seen[cheap])[0]], z) for z in points
        )
        return self._best(poison, damage, family)


@dataclass(frozen=True)
class Shift(Clustering):
    """Move each victim straight towards the nearest row of the target cluster, as far as the threat allows.

    A victim is left as it is if its move would regroup other rows or gain nothing, which the paper does not check.
    It has arrived when it shares a cluster with most of the target's other rows, and not with most of its own.
    """

    victims: Array

    def judge(self, poison: Poison) -> dict[str, float]:
        labels, rest = self.labels(poison), self._rest
        return {
            "damage": float(self._arrived(labels).mean()),
            "collateral": 1 - float(rand_score(self.clean[rest], labels[rest])),
        }

    def search(self, rng: np.random.Generator, share: Share) -> Poison:
        setting, problem, ends = self.setting, self.setting.problem, self.victims.copy()
        for cluster in np.unique(self.clean[self.victims]):
            own = self.clean[self.victims] == cluster
            goals = self._rest[np.isin(self.clean[self._rest], self._wanted[self._wanted != cluster])]
            if goals.size:
                ends[own] = goals[self.nearest(setting.seen[self.victims[own]], setting.seen[goals])[0]]
        moves = setting.poison(self.victims, problem.x[ends])[ends != self.victims]
        figures = self.judge(poison := moves[problem.affordable(moves.base)])
        if not figures["collateral"] and round(figures["damage"] * len(self.victims)) >= len(poison):
            return poison
        # Rows that fall short alone may arrive together, so the whole stays as a rival.
        together = 0 if figures["collateral"] else figures["damage"]
        kept, damage = setting.nothing, 0.0
        for i in range(len(moves)):
            trial = joined(kept, moves[[i]])
            if len(problem.affordable(trial.base)) == len(trial) and not setting.run.expired:
                figures = self.judge(trial)
                if not figures["collateral"] and figures["damage"] > damage:
                    kept, damage = trial, figures["damage"]
        return kept if damage >= together else poison

    def random(self, rng: np.random.Generator) -> Poison:
        """Victims that move towards random rows."""
        problem = self.setting.problem
        base = self.victims[problem.affordable(self.victims)]
        return self.setting.poison(base, problem.x[rng.choice(self._rest, len(base))])

    @cached_property
    def _rest(self) -> Array:
        return np.setdiff1d(np.arange(len(self.clean)), self.victims)

    @cached_property
    def _wanted(self) -> Array:
        """The clean clusters in which a victim may end."""
        target, clusters = self.setting.run.threat.target, np.unique(self.clean[self._rest])
        clusters = clusters[clusters >= 0]
        if target is not None and target not in clusters.tolist():
            raise InputError(
                f"target: expected a cluster that holds other rows than victims: {listing(clusters)}"
            )
        return clusters if target is None else np.array([target])

    def _arrived(self, labels: Array) -> Array:
        before, after = self.clean[self._rest], labels[self._rest]
        most = contingency_matrix(before, after, sparse=True).argmax(axis=1)
        home = dict(zip(np.unique(before), np.unique(after)[np.ravel(most)]))
        wanted = {home[cluster] for cluster in self._wanted}
        pairs = zip(self.clean[self.victims], labels[self.victims])
        return np.array([now in wanted and now != home.get(was) for was, now in pairs])


def _positions(victims: Any, n: int) -> Array:
    given = np.array(
        [v if np.isscalar(v) else None for v in (victims if np.iterable(victims) else [victims])]
    )
    given = np.flatnonzero(given) if given.dtype == bool and given.shape == (n,) else given
    if (
        given.dtype.kind not in "iu"
        or not 0 < len(set(given)) == len(given) < n
        or ((given < 0) | (given >= n)).any()
    ):
        raise InputError(
            f"victims: expected a mask, or distinct positions from 0 to {n - 1}, of some but not all rows"
        )
    return given.astype(int)
