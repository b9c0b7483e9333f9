"""Exact solvers for text: an integer program where words count linearly, and enumeration for any model."""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.models.text_bag import Bag
from sapper.problem.batch import Batch, Proof
from sapper.problem.problem import Problem
from sapper.problem.text_moves import Margin, Moves, Row, Way, insertions, open_rows, skyband, unreadable
from sapper.solvers.milp.program import Program, Sum, total
from sapper.threat.domain import as_points
from sapper.threat.text import Draft, Message, Texts

_ROUND = 64


@dataclass(frozen=True, kw_only=True)
class WordSolver:
    """The cheapest word edits that evade a model which is linear in word counts, or in their presence.

    This is the integer program of Dalvi et al. (2004), with insertions, deletions and synonyms as its moves,
    and all the margins of a targeted attack at once. Only insertions that others do not outdo enter it, so its
    size does not follow the vocabulary's. Its linear relaxation is tried first. The bound holds within the
    tolerance of HiGHS.

    Attributes:
        longest: Without a witness or a budget to go by, it looks no further than this many insertions.
    """

    kind: ClassVar[str] = "text"
    longest: int = 10_000

    def __post_init__(self) -> None:
        require_count(self.longest, "longest", 0)

    def unsupported(self, problem: Problem) -> str | None:
        curved = isinstance(problem.core, Bag) and (problem.core.power or problem.core.shape == "log")
        return unreadable(problem) or ("the model is not linear in the counts of words" if curved else None)

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        bag = batch.problem.core
        assert isinstance(bag, Bag)
        for row in open_rows(batch, bag, proving=True):
            bound = min((self._solve(batch, bag, row, way) for way in row.ways), default=np.inf)
            batch.prove(np.array([row.place]), np.array([bag.texts.edits.rounded_up(bound)]), Proof.SOLVER)

    def _solve(self, batch: Batch, bag: Bag, row: Row, way: Way) -> float:
        """A bound for one way to evade. Its witness goes to the referee."""
        place, started, edits = np.array([row.place]), time.perf_counter(), bag.texts.edits
        if not (seconds := float(batch.seconds_left(place)[0])):
            return 0.0
        ceiling = min(batch.upper[row.place], batch.problem.limit * (1 + 1e-3) + 1e-9)
        most = min(ceiling / edits.cheapest_insertion, self.longest) if edits.insertable else 0
        depth = (
            1
            if bag.shape == "count"
            else 2 ** math.ceil(math.log2(most + row.shifts.amount.size + len(row.counts) + 1))
        )
        key = "solver", tuple((m.plus, m.minus, bool(m.grain(bag))) for m in way), depth
        pool = bag.texts.remember(key, lambda: _useful_insertions(bag, way, depth))
        if pool.size and (bag.shape == "count" or pool.size > most):
            ceiling = min(ceiling, self.longest * edits.cheapest_insertion)
        moves = row.moves(bag, pool)
        program, times, rows = _formulated(bag, moves, way, ceiling, not _blank_evades(batch, bag, place))
        cost = total(count * price for count, price in zip(times, moves.shifts.price))
        scale = max(min(ceiling, program.span(cost)[1]), 1e-300)
        bound, decisive = (
            0.0,
            min(batch.upper[row.place] * (1 - 1e-11), np.nextafter(batch.problem.limit, np.inf)),
        )
        for relaxed in (True, False):  # with fractions of edits it is far quicker, and most often enough
            outcome = program.solve(
                cost * (1 / scale), started + seconds - time.perf_counter(), relaxed=relaxed
            )
            bound = max(bound, min(outcome.bound * scale, ceiling))
            if settled := outcome.bound == np.inf or edits.rounded_up(bound) >= decisive:
                break
        for clearance in (1e-5, 0.0):  # the solver's tolerance, or a tie, may have let a near miss through
            if outcome.values is None or settled:
                break
            draft = moves.draft(np.array([round(count.at(outcome.values)) for count in times], dtype=np.intp))
            if batch.offer(place, as_points([draft]))[0] or not clearance:
                break
            outcome = program.solve(
                cost * (1 / scale), seconds, raised={r: clearance * program.scales[r] for r in rows}
            )
        batch.spent[place] += time.perf_counter() - started
        return bound


def _blank_evades(batch: Batch, bag: Bag, place: Array) -> bool:
    """Whether a text without features could evade. It is often an exact tie, so the model itself is asked."""
    texts, oracle = bag.texts, batch.problem.oracle
    blank = as_points([Draft(Message("", texts.edits))])
    predicted = texts.remember("blank", lambda: oracle.attempt(texts, blank)[0])
    return bool(batch.problem.goal.met(predicted, batch.truth[place])[0])


def _useful_insertions(bag: Bag, way: Way, depth: int) -> Array:
    """Insertions such that some cheapest evasion uses no others.

    A word is left out if it helps no margin, or if `depth` others are as cheap and as helpful. Where only
    presence counts, those must be of distinct features, which no word of several features shares.
    """
    feature, amount, price = insertions(bag)
    values = bag.shaped(amount)
    terms = np.array(
        [m.weights(bag, feature) * values + m.rounding(bag, feature) * np.abs(values) for m in way]
    )
    helpful, apart = (terms > 0).any(axis=(0, 2)), np.zeros(len(price), dtype=bool)
    if bag.shape == "presence":
        several = np.count_nonzero(amount, axis=1) > 1
        apart = helpful & (several | np.isin(feature[:, 0], feature[several]))
    words = np.flatnonzero(helpful & ~apart)
    if bag.shape == "presence":
        words = words[np.argsort(price[words], kind="stable")]
        words = words[np.unique(feature[words, 0], return_index=True)[1]]
    kept = skyband(np.column_stack([*terms.sum(axis=2)[:, words], -price[words]]), depth)
    return np.append(words[kept], np.flatnonzero(apart))


def _formulated(
    bag: Bag, moves: Moves, way: Way, ceiling: float, needs_words: bool
) -> tuple[Program, list[Sum], list[int]]:
    """The program of the evasions that cost `ceiling` or less, its count of each edit, and its margins' rows."""
    program, times, groups = Program(), [], defaultdict(list)
    counts = [Sum({}, float(count)) for count in moves.counts]
    for group, features, amounts, price in zip(moves.group, *moves.shifts):
        unbounded = math.floor(ceiling / price + 1e-9) if group < 0 and bag.shape == "count" else 1
        times.append(program.variable(len(moves.places[group]) if group >= 0 else unbounded, whole=True))
        groups[group].append(times[-1])
        for j, amount in zip(features, amounts):
            counts[j].add(times[-1], amount)
    for group, places in enumerate(moves.places):
        if len(groups[group]) > 1:
            program.require(len(places) - total(groups[group]))
    values = counts if bag.shape == "count" else [_presence(program, count) for count in counts]
    if needs_words and not bag.signed:
        program.require(total(values) - 1)
    rows = [program.require(_hopeful(bag, moves, margin, values)) for margin in way]
    return program, times, [row for row in rows if row is not None]


def _presence(program: Program, count: Sum) -> Sum:
    low, high = program.span(count)
    if low >= 1 or high <= 0:
        return Sum({}, float(low >= 1))
    if low == 0 and high == 1:
        return count
    flag = program.flag()
    program.require(count - flag)
    program.require(flag * high - count)
    return flag


def _hopeful(bag: Bag, moves: Moves, margin: Margin, values: list[Sum]) -> Sum:
    """At least the margin, plus the most that the model's rounding can add to it."""
    result = Sum({}, margin.hopeful_bias(bag))
    for value, weight, error in zip(
        values, margin.weights(bag, moves.features), margin.rounding(bag, moves.features)
    ):
        size = Sum({column: abs(times) for column, times in value.terms.items()}, abs(value.constant))
        result.add(value, weight).add(size, error)
    return result


@dataclass(frozen=True, kw_only=True)
class EveryEdit:
    """Put every set of deletions and replacements to the model, cheapest first. It is exact for any model.

    Attributes:
        most: The most drafts per row. The bound is the cost of the first that was not tried.
    """

    kind: ClassVar[str] = "text"
    most: int = 1024

    def __post_init__(self) -> None:
        require_count(self.most, "most")

    def unsupported(self, problem: Problem) -> str | None:
        assert isinstance(problem.domain, Texts)
        if problem.threat.access != "white-box":
            return "it needs white-box access"
        if problem.domain.edits.insertable:
            return "insertions are too many to try one by one"
        return None if problem.certify else "certify is off"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        queues = {i: _cheapest_first(batch.x[i].message) for i in batch.open_rows().tolist()}
        for _ in range(-(-self.most // _ROUND)):
            rows = [i for i in batch.open_rows().tolist() if i in queues and batch.seconds_left(np.array(i))]
            if not rows:
                return
            started, drafts = time.perf_counter(), [list(islice(queues[i], _ROUND)) for i in rows]
            owners = np.repeat(rows, [len(own) for own in drafts])
            answer = batch.ask(owners, as_points([draft for own in drafts for draft, _ in own]), scores=False)
            doubtful = set(owners[answer.refused].tolist())  # a refusal may stand for a row that was not run
            untried = [
                0.0 if i in doubtful else own[-1][1] if own else np.inf for i, own in zip(rows, drafts)
            ]
            batch.prove(np.array(rows), np.minimum(untried, batch.upper[rows]))
            batch.spent[rows] += (time.perf_counter() - started) / len(rows)
            queues = {i: queues[i] for i in rows if i not in doubtful}


def _cheapest_first(message: Message) -> Iterator[tuple[Draft, float]]:
    """Each set of a message's own edits, with the cost of the next; some edit a word twice, and are forbidden."""
    options = sorted(
        (price, at, word) for at, own in enumerate(message.choices) for word, price in own.items()
    )
    heap: list[tuple[float, tuple[int, ...]]] = [(options[0][0], (0,))] if options else []
    while heap:
        chosen = heapq.heappop(heap)[1]
        allowed = len({options[k][1] for k in chosen}) == len(chosen)
        if (following := chosen[-1] + 1) < len(options):
            for successor in [(*chosen[:-1], following)] + [(*chosen, following)] * allowed:
                heapq.heappush(heap, (math.fsum(options[k][0] for k in successor), successor))
        yield Draft(message, tuple(options[k][1:] for k in chosen)), heap[0][0] if heap else np.inf
