"""Share out the chunks of a job: over local cores, or over the workers of joblib's active backend."""

import io
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from numbers import Integral
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal
from uuid import uuid4

import cloudpickle
import numpy as np
import sklearn
from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.parallel import get_active_backend
from threadpoolctl import ThreadpoolController

from sapper._types import Array
from sapper.errors import InputError, first_line

#: Where chunks may run, each choice with all that follow it. Work for "cluster" or "here" keeps its own threads.
Where = Literal["threads", "processes", "cluster", "here"]
#: What `team` gives: it takes chunks, and perhaps `keep`, and answers as `spread` does.
Share = Callable[..., Generator[Any, None, None]]
_Done = Generator[tuple[int, Any], None, None]
_Keep = Callable[[int, Any], None]

#: Seconds between looks at whether processes would pay, and the seconds of work left from which they do.
PATIENCE, WORTHWHILE = 1.0, 5.0
#: A larger job is not copied to local processes, since each would hold it.
_MOST_BYTES = 2**28
_LOADING, _WORKING = threading.Lock(), threading.RLock()


def spread(
    work: Callable[[Any], Any],
    chunks: Sequence[Any],
    n_jobs: int | None = -1,
    where: Where = "processes",
    *,
    probe: Callable[[], Array] | None = None,
    keep: _Keep | None = None,
) -> Generator[Any, None, None]:
    """``work(chunk)`` for each chunk, in order. It must depend on nothing else, so chunks bring their own seeds.

    Args:
        work: Holds the model and the rows. It is sent to each worker once.
        probe: Numbers that a worker's copy must reproduce, as a function can rest on state that is not sent.
        keep: Gets each result as soon as it is there: out of order, and perhaps in another thread.
    """
    with team(work, n_jobs, where, probe=probe) as share:
        yield from share(chunks, keep)


@contextmanager
def team(
    work: Callable[[Any], Any], n_jobs: int | None, where: Where, *, probe: Callable[[], Array] | None = None
) -> Iterator[Share]:
    """`spread`, for a job whose next chunks depend on the last results. Workers keep `work` between the rounds.

    One round runs at a time. To leave one early, close its generator.
    """
    job, backend = _Job(work, where, probe), get_active_backend(prefer="threads")[0]
    workers: _Crew | _Backend
    if where == "here" or n_jobs == 1:
        workers = _Crew(job)
    elif hasattr(backend, "client") or not (_threaded(backend) or where == "cluster"):
        workers = _Backend(job, backend, n_jobs)
    else:
        only_threads = _threaded(get_active_backend(prefer="processes")[0])  # the user's choice
        workers = _Crew(job, 0 if where == "cluster" else effective_n_jobs(n_jobs) - 1, not only_threads)

    def share(chunks: Sequence[Any], keep: _Keep | None = None) -> Generator[Any, None, None]:
        early: dict[int, Any] = {}
        with closing(workers.results(chunks, keep or (lambda *_: None))) as done, job.narrowed("blas"):
            for index in range(len(chunks)):
                while index not in early:
                    early.update([next(done)])
                yield early.pop(index)

    with closing(workers):
        yield share


def _threaded(backend: Any) -> bool:
    return getattr(backend, "uses_threads", False)


def require_jobs(n_jobs: Any) -> None:
    if n_jobs is not None and not (isinstance(n_jobs, Integral) and n_jobs != 0):
        raise InputError(f"n_jobs: expected a number of workers, or -1 for every core, got {n_jobs!r}")


def agree(ours: Array, theirs: Array) -> bool:
    """Whether two probes are the same, but for the rounding of another machine."""
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, 1e-4 * scale, equal_nan=True)


@dataclass(frozen=True)
class _Job:
    work: Callable[[Any], Any]
    where: Where
    probe: Callable[[], Array] | None
    settings: dict[str, Any] = field(default_factory=sklearn.get_config)  # each thread has its own

    def narrowed(self, api: str) -> Any:
        """One thread for a chunk, however many workers there are: the order of a sum then stays the same.

        BLAS has one setting for the process, and OpenMP one for each thread.
        """
        shared = self.where in ("threads", "processes")
        return _pools(len(sys.modules))[api].limit(limits=1) if shared else ExitStack()

    def run(self, chunk: Any) -> Any:
        with self.narrowed("openmp"), sklearn.config_context(**self.settings):
            return self.work(chunk)

    def packed(self, most: float = np.inf) -> bytes:
        with sklearn.config_context(**self.settings):
            expected = None if self.probe is None else self.probe()
        for _ in range(3):  # another thread may add to a cache meanwhile
            with suppress(RuntimeError):
                return _dumps((self, expected), most)
        return _dumps((self, expected), most)

    @staticmethod
    def unpacked(data: bytes) -> "_Job":
        try:
            job, expected = pickle.loads(data)
        except Exception as error:  # importing the user's code can fail in any way
            raise InputError(f"model: a worker cannot load it ({first_line(error)})") from error
        with sklearn.config_context(**job.settings):
            if job.probe is not None and not agree(expected, job.probe()):
                raise InputError(
                    "model: a worker's copy answers differently; give it the same code and files"
                )
        return job


@lru_cache(maxsize=1)
def _pools(n_modules: int) -> dict[str, ThreadpoolController]:
    """The search is slow, and only an import can bring another library."""
    found = ThreadpoolController()
    return {api: found.select(user_api=api) for api in ("blas", "openmp")}


def _dumps(value: Any, most: float) -> bytes:
    class Capped(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > most:
                raise MemoryError
            return super().write(data)

    cloudpickle.dump(value, file := Capped())
    return file.getvalue()


@dataclass
class _Round:
    """Chunks that were handed out together. `news` gets a result, an error, or None for one that was put back."""

    todo: deque[tuple[int, Any]]
    keep: _Keep | None  # None once the caller has left
    news: SimpleQueue[Any] = field(default_factory=SimpleQueue)


class _Crew:
    """Local cores. The caller's thread starts at once, and processes join it if the job turns out to be long.

    So a short job waits for nothing, and one that cannot be sent, or whose process dies, is finished at home.
    """

    def __init__(self, job: _Job, others: int = 0, recruit: bool = False) -> None:
        self.job, self.others, self.recruit = job, others, recruit
        self.round, self.rounds, self.finished = _Round(deque(), None), 0, 0
        self.over, self.lock = threading.Event(), threading.Lock()
        self.changed = threading.Condition(self.lock)  # there is another round, or none will come
        self.relief = threading.Semaphore(0)  # each process that is ready takes a thread's place
        self.pools: list[ProcessPoolExecutor] = []

    def results(self, chunks: Sequence[Any], keep: _Keep) -> _Done:
        now, others = _Round(deque(enumerate(chunks)), keep), min(self.others, len(chunks) - 1)
        try:
            with self.lock:
                self.round, self.rounds = now, self.rounds + 1
                self.changed.notify_all()
            for _ in range(others if self.job.where == "threads" else 0):
                self._start(self._in_thread, now)
            if others and self.recruit:
                self.recruit = False
                self._start(self._recruit)
            while True:
                if now.news.empty() and (taken := self._take(now)):
                    self._finish(now, taken[0], self.job.run(taken[1]))
                if isinstance(news := now.news.get(), BaseException):
                    raise news
                if news is not None:
                    yield news
        finally:
            with self.lock:
                now.keep = None

    def close(self) -> None:
        with self.lock:
            self.round.keep = None
            self.over.set()
            self.changed.notify_all()
        for pool in self.pools:
            pool.shutdown(kill_workers=True)

    def _start(self, target: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                target(*arguments)
            except BaseException as error:
                self.round.news.put(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _take(self, now: _Round) -> tuple[int, Any] | None:
        with self.lock:
            return now.todo.popleft() if now.todo and now.keep else None

    def _finish(self, now: _Round, index: int, result: Any) -> None:
        with self.lock:
            if now.keep:
                now.keep(index, result)
                self.finished += 1
                now.news.put((index, result))

    def _in_thread(self, now: _Round) -> None:
        while not self.relief.acquire(blocking=False) and (taken := self._take(now)):
            self._finish(now, taken[0], self.job.run(taken[1]))

    def _recruit(self) -> None:
        started, cpu, data, count = time.perf_counter(), time.process_time(), b"", 0
        while count < self.others and not self.over.wait(PATIENCE):
            spent, left = time.perf_counter() - started, len(self.round.todo)
            threads = min(self.others, left + self.finished) + 1
            idle = time.process_time() - cpu < 0.9 * threads * spent  # as when threads wait for the GIL
            alone = not self.finished and self.job.where != "threads"  # the other cores have nothing to lose
            long = (
                spent * left >= WORTHWHILE * max(self.finished, 1) or self.rounds > 1
            )  # with no end in sight
            if idle and left > count and (alone or long):
                try:
                    data = data or self.job.packed(_MOST_BYTES)
                except Exception:  # it cannot be sent
                    return
                while count < min(self.others, left):
                    self._start(self._in_process, data)
                    count += 1

    def _in_process(self, data: bytes) -> None:
        try:
            with self.lock:
                if self.over.is_set():
                    return
                self.pools.append(pool := ProcessPoolExecutor(1))
                ready = pool.submit(_attend, os.getpid())
            ready.result()
            pool.submit(_hold, data).result()
        except Exception:
            return
        self.relief.release()
        for now in self._each_round():
            while taken := self._take(now):
                try:
                    result = pool.submit(_run_held, taken[1]).result()
                except Exception:  # if the fault is the chunk's own, it comes again at home
                    now.todo.appendleft(taken)
                    now.news.put(None)
                    return
                self._finish(now, taken[0], result)

    def _each_round(self) -> Iterator[_Round]:
        while not self.over.is_set():
            yield (now := self.round)
            with self.lock:
                while self.round is now and not self.over.is_set():
                    self.changed.wait()


# These three run in a process of the crew.

_held: list[_Job] = []


def _attend(parent: int) -> None:
    """Leave Ctrl-C to the parent, end when it does, and recruit nobody."""
    global PATIENCE

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    PATIENCE = threading.TIMEOUT_MAX
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # or loky takes a large job for a leak, and drops it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _hold(data: bytes) -> None:
    _held.append(_Job.unpacked(data))


def _run_held(chunk: Any) -> Any:
    with _held[0].narrowed("blas"):
        return _held[0].run(chunk)


class _Backend:
    """joblib's workers. Tasks name the job, and a worker that lacks it fetches it, so workers may come and go."""

    def __init__(self, job: _Job, backend: Any, n_jobs: int | None) -> None:
        self.job, self.backend, self.n_jobs = job, backend, n_jobs
        self.client, self.stack, self.name = getattr(backend, "client", None), ExitStack(), ""

    def results(self, chunks: Sequence[Any], keep: _Keep) -> _Done:
        self.name, on_cluster = self.name or self._post(), self.client is not None
        # As arguments, Dask would scatter the chunks, and lose them with a worker.
        tasks = (delayed(partial(_task, self.name, on_cluster, *each))() for each in enumerate(chunks))
        backend = _reporting(self.backend) if on_cluster else self.backend
        results = Parallel(self.n_jobs, backend, return_as="generator_unordered", batch_size=1)(tasks)
        try:
            for count, (index, result) in enumerate(results, 1):
                keep(index, result)
                if count == len(chunks):
                    next(results, None)  # closed before its end, joblib would replace its processes
                yield index, result
        finally:
            with warnings.catch_warnings(action="ignore"):  # that tasks were left undone
                results.close()

    def close(self) -> None:
        self.stack.close()

    def _post(self) -> str:
        try:
            data = self.job.packed()
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"model: it cannot be sent to other processes ({first_line(error)})") from error
        return self.stack.enter_context(_posted(data, self.client))


@contextmanager
def _posted(data: bytes, client: Any) -> Iterator[str]:
    """The name under which workers find the job: a dataset of the scheduler, or else a private file."""
    with ExitStack() as stack:
        name = f"sapper-{uuid4().hex}"
        if client is None:
            name = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), name)
            Path(name).write_bytes(data)
        else:
            client.publish_dataset(data, name=name)
            stack.callback(client.unpublish_dataset, name)
        yield name


def _reporting(backend: Any) -> Any:
    """joblib's Dask backend waits forever for a task that the cluster gave up on, and ignores a lone worker."""

    class Reporting(type(backend)):  # type: ignore[misc]
        def effective_n_jobs(self, n_jobs: int | None) -> int:
            try:
                return max(super().effective_n_jobs(n_jobs), 2)
            except TimeoutError:
                raise InputError("scheduler: the cluster has no workers") from None

        def submit(self, func: Any, callback: Any = None) -> Any:
            future = super().submit(func, callback)
            future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
            return future

    wait = backend.wait_for_workers_timeout
    own = Reporting(client=backend.client, wait_for_workers_timeout=wait, **backend.submit_kwargs)
    own.nesting_level = backend.nesting_level
    return own


def _task(name: str, on_cluster: bool, index: int, chunk: Any) -> tuple[int, Any]:
    with parallel_config("sequential"):  # or the model's own calls of joblib would go to the cluster
        with _LOADING:
            job = _fetched(name, on_cluster)
        with ExitStack() if job.where == "threads" else _WORKING, job.narrowed("blas"):
            return index, job.run(chunk)


@lru_cache(maxsize=2)
def _fetched(name: str, on_cluster: bool) -> _Job:
    if on_cluster:
        from distributed import get_client

        return _Job.unpacked(get_client().get_dataset(name))
    return _Job.unpacked(Path(name).read_bytes())
