"""A genetic search over the user's own objects and mutations."""

import math
import time
from bisect import bisect_left
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.threat.domain import as_points
from sapper.threat.objects import Objects, Step, Variant

Trace = tuple[Step, ...]
#: One row's search. It yields the variants that it wants scored, and is resumed once they are.
Search = Generator[list[Variant], None, None]

_SCOUTS = 4  # rows that go first, so that the others can start from their traces
_BORROWED = 4  # traces of other rows that are tried in one generation


@dataclass(frozen=True, kw_only=True)
class Genetic:
    """Find a cheap trace of mutations after which an object evades and still works.

    This follows EvadeML (Xu, Qi and Evans, 2016): variants that fail the check die, the best scores breed by
    mutation alone, and a trace that worked on one object is replayed on the others. Unlike the paper, it goes
    on after the first evasion: it replays the trace with steps left out and, if there is no budget,
    searches among cheaper traces. Where scores tie, as all do when only labels are seen, the newest breed.

    It is a heuristic. Its only proof is that an evasion takes at least the cheapest mutation.

    Attributes:
        population: New variants per row in each generation.
        survivors: How many of the best variants breed.
        patience: The search of a row ends after this many generations without a better score.
        longest: The most mutations in a trace.
    """

    population: int = 16
    survivors: int = 4
    patience: int = 20
    longest: int = 200

    kind: ClassVar[str] = "objects"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_count(value, name)

    def unsupported(self, problem: Problem) -> str | None:
        return None if isinstance(problem.domain, Objects) else "the threat has no mutations"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        domain, rows = batch.problem.domain, batch.open_rows()
        assert isinstance(domain, Objects)
        batch.prove(rows, np.full(len(rows), min(domain.prices)))
        pool: list[Trace] = []
        for wave in np.split(batch.open_rows(), [_SCOUTS]):
            streams = rng.spawn(len(wave))
            _drive(batch, {i: _Lineage(self, batch, domain, i, pool, own) for i, own in zip(wave, streams)})


def _drive(batch: Batch, lineages: dict[int, "_Lineage"]) -> None:
    """Run the searches side by side, with one call of the model for a generation of all of them."""
    searches = {i: lineage.search() for i, lineage in lineages.items()}
    while (active := _active(batch, list(searches))).size:
        wanted: dict[int, list[Variant]] = {}
        for i in active.tolist():
            started = time.perf_counter()
            variants = next(searches[i], None)
            if variants is None:
                del searches[i]
            else:
                wanted[i] = variants[: int(min(len(variants), batch.queries_left(np.array([i]))[0]))]
            batch.spent[i] += time.perf_counter() - started
        rows = np.repeat(list(wanted), [len(variants) for variants in wanted.values()])
        if not rows.size:
            continue
        started, z = time.perf_counter(), as_points(v for variants in wanted.values() for v in variants)
        answer = batch.ask(rows, z)
        np.add.at(batch.spent, rows, (time.perf_counter() - started) / len(rows))
        margin = np.zeros(len(rows)) if answer.margin is None else answer.margin
        fitness = np.where(answer.evades, np.inf, np.where(answer.asked & ~answer.refused, margin, -np.inf))
        for i, variant, value in zip(rows, z, fitness):
            lineages[i].fitness[variant.key] = value
        for i in wanted:
            lineages[i].share()


def _active(batch: Batch, rows: list[int]) -> Array:
    waiting = np.intersect1d(np.flatnonzero(~batch.closed), rows).astype(np.intp)
    return waiting[(batch.seconds_left(waiting) > 0) & (batch.queries_left(waiting) > 0)]


class _Lineage:
    """The search of one row.

    Attributes:
        pool: The traces that have worked on any row, shared between the searches.
        fitness: By content, each variant that was scored: inf for an evasion, -inf for a broken one.
    """

    def __init__(
        self,
        settings: Genetic,
        batch: Batch,
        domain: Objects,
        i: int,
        pool: list[Trace],
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.batch, self.domain = settings, batch, domain
        self.i, self.pool, self.rng = i, pool, rng
        self.origin: Variant = batch.x[i]
        self.fitness: dict[Any, float] = {}
        self.borrowed: set[Trace] = set()
        self.shared: Trace = ()

    @property
    def best(self) -> Variant:
        return self.batch.witness[self.i]

    @property
    def cap(self) -> float:
        """The most that a trace may cost and still be of use."""
        return min(self.batch.problem.limit, self.batch.upper[self.i] * (1 - 1e-9))

    def search(self) -> Search:
        while True:
            before = self.best
            yield from self._evolve()
            if self.best is before:
                return
            yield from self._shrink()
            if self.batch.problem.threat.budget is not None:
                return

    def share(self) -> None:
        """Put the row's best trace into the pool, in place of its last."""
        if self.best.trace != self.shared:
            if self.shared:
                self.pool.remove(self.shared)
            self.shared = self.best.trace
            self.pool.append(self.shared)
            self.borrowed.add(self.shared)

    def _evolve(self) -> Search:
        """Breed until a cheaper evasion turns up, or patience runs out."""
        before, parents, record, stale = self.best, [self.origin], -math.inf, 0
        if not before.trace:
            yield from self._score(self._borrow())
        singles = [(step,) for step in self._steps(list(range(len(self.domain.prices))))]
        children = self._replay([*singles, *_without(before.trace, 1)[: self.settings.population]])
        while self.best is before and stale <= self.settings.patience:
            yield from self._score(children)
            parents = self._select([*children, *parents])
            top = self.fitness.get(parents[0].key, -math.inf)
            record, stale = (top, 0) if top > record else (record, stale + 1)
            if self.best is before:
                children = self._borrow() + [
                    self._child(parents, stale) for _ in range(self.settings.population)
                ]

    def _shrink(self) -> Search:
        """Leave out ever shorter runs of steps, until no single one can go."""
        size = max(len(self.best.trace) // 2, 1)
        while size:
            before = self.best
            shorter, most = _without(before.trace, size), self.settings.population
            for start in range(0, len(shorter), most):
                if self.best is before:
                    yield from self._score(self._replay(shorter[start : start + most]))
            size = size // 2 if self.best is before else min(size, len(self.best.trace))

    def _score(self, variants: list[Variant]) -> Search:
        """Ask about new content only, and about known evasions that have become cheaper."""
        distinct = self._distinct([variant for variant in variants if variant.key != self.origin.key])
        yield [variant for variant in distinct if self.fitness.get(variant.key, math.inf) == math.inf]

    def _distinct(self, variants: list[Variant]) -> list[Variant]:
        """For each content, in order of appearance, the variant with the cheapest trace."""
        kept: dict[Any, Variant] = {}
        for variant in variants:
            rival = kept.setdefault(variant.key, variant)
            if self.domain.price(variant.trace) < self.domain.price(rival.trace):
                kept[variant.key] = variant
        return list(kept.values())

    def _select(self, variants: list[Variant]) -> list[Variant]:
        alive = [v for v in self._distinct(variants) if self.fitness.get(v.key, -math.inf) > -math.inf]
        alive.sort(key=lambda variant: -self.fitness[variant.key])
        return alive[: self.settings.survivors] or [self.origin]

    def _child(self, parents: list[Variant], stale: int) -> Variant:
        """A parent with steps added, and at times with some taken out. The longer the standstill, the more."""
        rng, n_mutations = self.rng, len(self.domain.prices)
        parent = self.origin if rng.random() < 0.15 else parents[rng.integers(len(parents))]
        count = min(rng.geometric(1 / (1.5 + stale / 2)), self.settings.longest)
        kinds = (n_mutations * rng.random(1 if rng.random() < 0.5 else count)).astype(int).tolist()
        trace = list(parent.trace)
        if trace and rng.random() < 0.2:
            del trace[rng.integers(len(trace))]
        trace = self._thinned(trace + self._steps(kinds * (count // len(kinds))))
        kept = len(parent.trace)
        if tuple(trace[:kept]) == parent.trace:
            return self.domain.apply(parent, trace[kept:])
        return self.domain.apply(self.origin, trace)

    def _borrow(self) -> list[Variant]:
        fresh = [t for t in dict.fromkeys(self.pool) if t not in self.borrowed and self._affordable(t)]
        fresh.sort(key=self.domain.price)
        # From the cheapest to the dearest, which is the likeliest to work.
        places = np.unique(np.linspace(0, len(fresh) - 1, min(len(fresh), _BORROWED)).astype(int))
        chosen = [fresh[k] for k in places]
        self.borrowed.update(chosen)
        return self._replay(chosen)

    def _replay(self, traces: list[Trace]) -> list[Variant]:
        return [self.domain.apply(self.origin, trace) for trace in traces if self._affordable(trace)]

    def _affordable(self, trace: Trace | list[Step]) -> bool:
        return len(trace) <= self.settings.longest and self.domain.price(trace) <= self.cap

    def _thinned(self, trace: list[Step]) -> list[Step]:
        """A trace with steps taken out at random until it is affordable."""
        if self._affordable(trace):
            return trace
        order = self.rng.permutation(len(trace)).tolist()
        most = bisect_left(
            range(1, len(trace)), True, key=lambda n: not self._affordable([trace[k] for k in order[:n]])
        )
        return [trace[k] for k in sorted(order[:most])]

    def _steps(self, mutations: list[int]) -> list[Step]:
        seeds = self.rng.bit_generator.random_raw(len(mutations)) >> 1
        return list(map(Step, mutations, seeds.tolist()))


def _without(trace: Trace, size: int) -> list[Trace]:
    """The trace with each run of `size` steps left out in turn."""
    return [trace[:start] + trace[start + size :] for start in range(0, len(trace), size)]
