"""`audit`: run the plan over batches of rows."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from sapper._arguments import require_count, require_threat
from sapper._files import StrPath
from sapper._spread import Where, require_jobs, spread
from sapper._types import Array
from sapper._version import RELATIONS_TRUSTED_SINCE, TRUSTED_SINCE
from sapper.auditing.checkpoint import Checkpoint
from sapper.auditing.findings import Findings, assemble
from sapper.auditing.planner import Step, plan
from sapper.auditing.result import AuditResult
from sapper.errors import InputError, Interrupted
from sapper.models.forest import Forest
from sapper.problem.batch import Batch, Method
from sapper.problem.problem import Problem, compile_problem
from sapper.threat import Threat
from sapper.threat.text import Texts
from sapper.threat.threat import is_number

_BATCH_CELLS = 2**18
_PROBES = 32


def audit(
    model: Any,
    X: Any,
    y: Any = None,
    threat: Threat | None = None,
    *,
    time_limit: float | None = 1.0,
    certify: bool = True,
    n_jobs: int | None = -1,
    seed: int = 0,
    methods: Sequence[Method] | None = None,
    classes: Sequence[Any] | None = None,
    batch_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    checkpoint: StrPath | None = None,
) -> AuditResult:
    """Bracket, for every row, the cost of the cheapest evasion.

    Args:
        model: A fitted scikit-learn estimator or pipeline, an XGBoost, LightGBM or CatBoost model, an ONNX
            file or session, a PyTorch module, or a function from a batch of rows to labels or scores.
        X: The rows: a NumPy array, a pandas frame, a sparse matrix, a tensor, a `DataLoader`, a list of texts,
            or, for a threat with mutations, a list of any objects.
        y: Their true labels. None takes the model's own predictions.
        threat: What the adversary may do. Default: ``Threat()``.
        time_limit: Seconds per row. None sets no limit.
        certify: False skips work that only raises lower bounds.
        n_jobs: How many batches run at once; -1 uses every core. A PyTorch module uses its own threads instead.
            Under ``joblib.parallel_config(backend="dask")`` they run on the cluster, unless this is 1.
        seed: Seeds the attacks, and a random module. Results repeat as long as no row reaches the time limit.
        methods: Attack, solver or certifier objects to run instead of the plan.
        classes: Names for the model's classes, in order, where `y` uses other names than the model.
        batch_size: The most rows in one call of a PyTorch module. Default: the loader's, or else by their size.
        progress: Called with the number of rows done and the number to do.
        checkpoint: A folder that gets each batch as it is finished. The same call again goes on from there.

    Raises:
        InputError: An argument is at fault; the message names it.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the partial result.
    """
    started = time.perf_counter()
    threat = Threat() if threat is None else threat
    require_threat(threat)
    if time_limit is not None and not (is_number(time_limit) and time_limit >= 0):
        raise InputError(f"time_limit: expected seconds per row or None, got {time_limit!r}")
    require_count(seed, "seed", 0)
    require_jobs(n_jobs)
    if batch_size is not None:
        require_count(batch_size, "batch_size")
    seconds = np.inf if time_limit is None else float(time_limit)
    problem = compile_problem(
        model,
        X,
        y,
        threat,
        classes=classes,
        time_limit=seconds,
        certify=certify,
        batch_size=batch_size,
        seed=seed,
    )
    steps = plan(problem, methods)

    todo = np.flatnonzero(problem.attacked & ~problem.goal.wrong(problem.predicted, problem.truth))
    batches = np.array_split(todo, -(-len(todo) // _batch_size(problem, len(todo)))) if todo.size else []
    work = _Work(problem, steps, seed, len(problem.oracle.classes or ()))
    store = None if checkpoint is None else _checkpoint(checkpoint, model, work, batches)
    run = _Run(work, batches, n_jobs, store, progress or (lambda done, total: None))
    with closing(run.findings()) as findings:
        result = assemble(problem, steps, findings, seed, started)
    if run.interrupted:
        raise Interrupted(result)
    return result


@dataclass(frozen=True)
class _Work:
    """What a worker needs. The oracle had `known` classes at the start."""

    problem: Problem
    steps: list[Step]
    seed: int
    known: int

    def __call__(self, chunk: tuple[int, Array]) -> Findings:
        seed = [self.seed, chunk[0]]
        if (chance := self.problem.oracle.chance) is not None:
            chance.branch(seed)
        return Findings.of(_run(self.problem, self.steps, chunk[1], seed), self.known)

    def answers(self) -> Array:
        """What the model says of a few rows, by which a changed one may be told."""
        domain, oracle = self.problem.domain, self.problem.oracle
        if oracle.random:
            return np.zeros(0)
        rows = np.unique(np.linspace(0, domain.n_rows - 1, _PROBES).astype(int))
        predicted, scores = oracle.attempt(domain, domain.encode(rows), scores=oracle.has_scores)
        return np.asarray(predicted if scores is None else scores, dtype=float).ravel()

    @property
    def where(self) -> Where:
        if self.problem.domain.kind == "objects":  # the user's functions run one at a time, and are tallied
            return "here"
        if self.problem.model.batch_size is not None:
            return "cluster"
        # Queries and words hold the GIL, and only one thread at a time may call the model.
        by_queries = self.problem.core is None or self.problem.threat.access != "white-box"
        return "processes" if by_queries or self.problem.domain.kind == "text" else "threads"


@dataclass
class _Run:
    work: _Work
    batches: list[Array]
    n_jobs: int | None
    store: Checkpoint | None
    progress: Callable[[int, int], None]
    interrupted: bool = False

    def findings(self) -> Generator[Findings, None, None]:
        """Those of each batch in turn: stored, new or, after Ctrl-C, blank."""
        work, store, classes = self.work, self.store, self.work.problem.oracle.classes
        finished: dict[int, Findings] = {}
        todo = {i: rows for i, rows in enumerate(self.batches) if store is None or store.read(i) is None}
        total = sum(map(len, self.batches))
        done = total - sum(map(len, todo.values()))
        chunks = list(todo.items())

        def keep(place: int, found: Findings) -> None:
            finished[chunks[place][0]] = found
            if store is not None:
                store.write(chunks[place][0], found)

        self.progress(done, total)
        where = work.where if len(self.batches) > 1 else "here"
        with closing(spread(work, chunks, self.n_jobs, where, probe=work.answers, keep=keep)) as results:
            for index, rows in enumerate(self.batches):
                try:
                    if index in todo and not self.interrupted:
                        next(results)
                        self.progress(done := done + len(rows), total)
                except KeyboardInterrupt:
                    self.interrupted = True
                    results.close()
                found = finished.pop(index, None) or (store.read(index) if store else None)
                if found is None and not self.interrupted:
                    raise InputError("checkpoint: one of its files was removed or changed during the audit")
                found = found or Findings.unfinished(work.problem, rows)
                yield found.renumbered(classes, work.known) if classes and found.labels else found


def _checkpoint(folder: StrPath, model: Any, work: _Work, batches: list[Array]) -> Checkpoint:
    problem, domain = work.problem, work.problem.domain
    if domain.kind == "objects":
        raise InputError(
            "checkpoint: objects cannot be stored without pickles; it is for tables, text and images"
        )
    table = None if isinstance(domain, Texts) else problem.space.codec.table
    identity = {
        "the version of sapper": RELATIONS_TRUSTED_SINCE if problem.threat.relations else TRUSTED_SINCE,
        "the rows": domain.texts if isinstance(domain, Texts) else table and (table.shape, table.data),
        "the model": model,
        "the classes": problem.oracle.classes,
        "the labels": (problem.labelled, problem.label),
        "the threat": [getattr(problem.threat, field.name) for field in fields(problem.threat)],
        "the seed": int(work.seed),
        "the time limit": problem.time_limit,
        "whether it certifies": bool(problem.certify),
        "the methods": work.steps,
        "the model's predictions": problem.predicted if problem.oracle.classes else None,
        "the batches": (problem.model.batch_size, batches),
    }
    return Checkpoint.opened(folder, identity, work.answers())


def _batch_size(problem: Problem, n_rows: int) -> int:
    """Large enough to spread the cost of calling the model, small enough to share out and to fit in cache.

    It does not depend on the number of workers, so neither do the results.
    """
    call = problem.model.batch_size
    if call is not None:  # late rounds have few rows, and should still fill a call
        return min(max(4 * call, _BATCH_CELLS // problem.domain.width), 2048)
    usual = 64
    if isinstance(problem.core, Forest) and not problem.threat.relations:  # larger forests have dearer rows
        usual = min(max(2**19 // len(problem.core.split), 16), 512)
    return max(1, min(max(n_rows // 16, usual), _BATCH_CELLS // problem.domain.width))


def _run(problem: Problem, steps: list[Step], rows: Array, seed: list[int]) -> Batch:
    batch, rng = Batch(problem, rows), np.random.default_rng(seed)
    _follow(batch, [step for step in steps if not step.proofs_only], rng)
    if proofs := [step for step in steps if step.proofs_only and not step.skipped]:
        inside = Batch(problem.as_owner, rows)
        for name in ("lower", "upper", "witness", "proof", "proved_by", "spent"):
            getattr(inside, name)[:] = getattr(batch, name)
        _follow(inside, proofs, rng)
        for name in ("lower", "rounding", "proof", "proved_by", "spent"):
            getattr(batch, name)[:] = getattr(inside, name)
    return batch


def _follow(batch: Batch, steps: list[Step], rng: np.random.Generator) -> None:
    for step in steps:
        # An objective is still improved after the bracket has closed.
        open_rows = batch.hopeful_rows() if getattr(step.method, "optimises", False) else batch.open_rows()
        if step.skipped or not open_rows.size:
            continue
        batch.method, before, started = step.name, batch.spent.sum(), time.perf_counter()
        step.method.run(batch, rng)
        if batch.spent.sum() == before:
            batch.spent[open_rows] += (time.perf_counter() - started) / len(open_rows)
