"""Threads, local processes, and a real Dask scheduler with two workers on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from distributed import Client, KilledWorker
from joblib.externals.loky import get_reusable_executor
from long_runs import Noise, assert_same, meet
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.linear_model import SGDClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import sapper
from sapper import _spread
from sapper._spread import spread, team
from sapper.cli import main
from sapper.detectors import CentroidDetector, PCADetector
from sapper.poisoning import AlternatingMinimization, PoisonThreat, poison_federation, poison_recommender

pytestmark = pytest.mark.xdist_group("cluster")
X = np.random.default_rng(0).normal(size=(400, 3))
Y = (X[:, 0] + X[:, 1] ** 2 > 1).astype(int)
HOME = os.getpid()


def watched(folder):
    """A model that notes each process that loads it. Like one in a notebook, it has to be sent by value."""

    class Model:
        def __reduce__(self):
            def load():
                with open(folder / "loads", "a") as file:
                    file.write(f"{os.getpid()}\n")
                return Model()

            return load, ()

        def __call__(self, rows):
            return np.char.add("c", np.trunc(rows[:, 0] / 4).astype(int).astype(str))  # new labels turn up

    return Model()


def meeting(folder, dies=lambda: False):
    """`Noise` that waits until two processes have each begun a batch. One that `dies` is killed within its batch."""

    def run(self, batch, rng):
        meet(folder)
        if dies():
            os.kill(os.getpid(), signal.SIGKILL)
        Noise.run(self, batch, rng)

    return type("Noise", (Noise,), {"run": run})()


def audit(model, method=None, **options):
    options |= {"methods": [method or Noise()], "time_limit": None}
    return sapper.audit(model, X, None, sapper.Threat("l2"), **options)


@pytest.fixture(scope="module")
def alone():
    result = audit(watched(None), n_jobs=1)
    assert {*result.outcome} == {"c-1", "c0", "c1"} != {*result.predicted}
    return result


def loads(folder):
    return [int(line) for line in (folder / "loads").read_text().split()]


def test_a_short_job_sends_nothing_and_threads_change_nothing(tmp_path, alone):
    assert_same(audit(watched(tmp_path), n_jobs=2), alone)
    assert not (tmp_path / "loads").exists()
    tree = DecisionTreeClassifier(random_state=0).fit(X, Y)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sapper.auditing.runner._batch_size", lambda *_: 50)
        assert_same(audit(tree, n_jobs=3), audit(tree, n_jobs=1))


def test_a_process_whose_memory_grows_stays(monkeypatch):
    monkeypatch.setattr(_spread, "PATIENCE", 0.01)
    held, away, enough = [], [], threading.Event()

    def work(chunk):
        """loky looks at a worker's memory once a second, and would drop one that has grown by 300 MB."""
        if os.getpid() != HOME:
            held.append(np.ones(0 if held else 45_000_000))
            time.sleep(0.6)
        return os.getpid()

    def keep(index, pid):
        away.extend([pid] * (pid != HOME))
        if len(away) == 4:
            enough.set()

    class Waiting:
        def __call__(self, chunk):
            assert enough.wait(60)
            return HOME

        def __reduce__(self):
            return partial, (work,)

    list(spread(Waiting(), range(5), 2, keep=keep))
    assert away == [away[0]] * 4


def test_a_process_joins_a_long_job_and_its_death_costs_nothing(tmp_path, alone, monkeypatch):
    monkeypatch.setattr(_spread, "PATIENCE", 0.01)
    batches = []

    def dies():
        """The helper finishes one batch and dies in its second. Until then the caller keeps to its first."""
        batches.append(1)
        if os.getpid() != HOME and len(batches) > 1:
            (tmp_path / "died").touch()
            return True
        deadline = time.monotonic() + 90
        while os.getpid() == HOME and not (tmp_path / "died").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return False

    assert_same(audit(watched(tmp_path), meeting(tmp_path, dies), n_jobs=2), alone)
    assert len(loads(tmp_path)) == 1


@pytest.mark.parametrize("held", [threading.Lock(), np.zeros(2**14)], ids=["unsendable", "large"])
def test_a_job_that_cannot_be_sent_is_done_at_home(held, monkeypatch):
    monkeypatch.setattr(_spread, "PATIENCE", 0.001)
    monkeypatch.setattr(_spread, "_MOST_BYTES", 2**16)
    monkeypatch.setattr(_spread, "ProcessPoolExecutor", lambda _: pytest.fail("a process was started"))
    found = spread(lambda chunk: (time.sleep(0.03), held, chunk)[2], range(4), 2)
    assert list(found) == [0, 1, 2, 3]


def test_results_come_in_order_and_are_kept_as_they_finish():
    second, kept = threading.Event(), []

    def keep(index, result):
        kept.append(index)
        second.set()

    assert list(spread(lambda chunk: (chunk or second.wait(60)) * 7, [0, 2], 2, "threads", keep=keep)) == [
        7,
        14,
    ]
    assert kept == [1, 0]


def pids_of_rounds(folder):
    """The processes that worked on a job of three rounds, each of which needs two."""
    model, pids = watched(folder), set()

    def work(chunk):
        meet(folder / f"round {chunk[0]}")
        return model and chunk, os.getpid()

    with team(work, 2, "processes") as share:
        for turn in range(3):
            chunks = [(turn, k) for k in range(3)]
            found, where = zip(*share(chunks))
            assert list(found) == chunks
            pids.update(where)
    return pids


def test_a_process_keeps_the_job_between_rounds_and_ends_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_spread, "PATIENCE", 0.01)
    pids, [helper] = pids_of_rounds(tmp_path), loads(tmp_path)
    assert pids == {HOME, helper}
    with pytest.raises(ProcessLookupError):
        os.kill(helper, 0)


def test_a_round_that_was_left_gives_nothing_to_the_next():
    begun, left, kept = threading.Event(), threading.Event(), []

    def work(chunk):
        if threading.current_thread() is caller:
            assert begun.wait(60)
        elif 0 < chunk < 100:
            begun.set()
            left.wait(60)
        return chunk

    caller = threading.current_thread()
    with team(work, 2, "threads") as share:
        first = share(range(100), lambda index, result: kept.append(result))
        assert next(first) == 0
        first.close()
        before = list(kept)
        left.set()
        assert list(share(range(100, 200))) == list(range(100, 200))
    assert kept == before


def poisonings():
    """Each attack that has a function of its own, as a function of `n_jobs`."""
    rows, odd, options = X[:60], X[:2] + 9, {"time_limit": None, "curve": 2, "seed": 1}
    stars = sparse.csr_array(np.random.default_rng(0).integers(-3, 6, (20, 12)).clip(0))
    recommender = AlternatingMinimization(2, 2.0)
    clients, sgd = [(X[k:100:4], Y[k:100:4]) for k in range(4)], SGDClassifier(max_iter=1, tol=None)
    return [
        partial(
            poison_recommender, recommender, stars, PoisonThreat("insert", 2), push=3, mimic=True, **options
        ),
        partial(poison_federation, sgd, clients, PoisonThreat(budget=2), test=(X, Y), rounds=2),
        *(
            partial(sapper.poison, learner, rows, None, threat, victims=victims, **options)
            for learner, threat, victims in [
                (KMeans(2), PoisonThreat("insert", 2), None),
                (KMeans(2), PoisonThreat("modify", 2, radius=3), [0, 1]),
                (PCADetector(1), PoisonThreat("modify", 4, radius=2), odd),
                (CentroidDetector(), PoisonThreat("insert", 4), odd),
            ]
        ),
    ]


def outcome(result):
    found = result.model.coef_ if hasattr(result, "model") else result.X
    return result.points, found.toarray() if sparse.issparse(found) else found


@pytest.fixture(scope="module")
def at_home():
    with pytest.MonkeyPatch.context() as patch, joblib.parallel_config("loky"):
        patch.setattr(_spread, "Parallel", lambda *_, **__: pytest.fail("n_jobs=1 was ignored"))
        return [outcome(poison(n_jobs=1)) for poison in poisonings()]


def test_poisonings_are_the_same_in_other_processes(at_home, tmp_path, monkeypatch):
    monkeypatch.setattr(_spread, "_Crew", lambda *_: pytest.fail("the work stayed at home"))
    try:
        with joblib.parallel_config("loky"):
            np.testing.assert_equal([outcome(poison(n_jobs=2)) for poison in poisonings()], at_home)
            assert pids_of_rounds(tmp_path) == set(loads(tmp_path))
            assert len(loads(tmp_path)) == 2
    finally:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


@pytest.mark.parametrize("poison", poisonings())
def test_poisonings_refuse_a_bad_number_of_workers(poison):
    with pytest.raises(sapper.InputError, match="n_jobs: "):
        poison(n_jobs=0)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    shared = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", folder / "scheduler.json"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["distributed.cli.dask_worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder]
    settings = {
        "PYTHONPATH": str(Path(__file__).parent),
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
    }
    start = partial(subprocess.Popen, env=os.environ | settings, cwd=folder, stderr=subprocess.DEVNULL)
    commands = (["distributed.cli.dask_scheduler", "--port", "0", "--idle-timeout", "300"], worker, worker)
    processes = [start([sys.executable, "-m", *command, *shared]) for command in commands]
    try:
        with Client(scheduler_file=folder / "scheduler.json", set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def cluster(client):
    yield partial(joblib.parallel_config, "dask", client=client)
    assert not client.list_datasets()


def test_each_worker_gets_the_model_once(cluster, client, tmp_path, alone):
    with cluster():
        assert_same(audit(watched(tmp_path), meeting(tmp_path)), alone)
    assert sorted(loads(tmp_path)) == sorted(client.run(os.getpid).values())


def test_curves_roni_and_shadows_are_the_same(cluster, client):
    learner, rows, y = LinearSVC(dual=True, max_iter=20), X[:40], Y[:40]
    threat, methods = sapper.PoisonThreat(action="flip", budget=4), [sapper.poisoning.RandomPoison()]
    fitted = LinearSVC(dual=True, max_iter=20, random_state=0).fit(rows, y)
    for figures in (
        lambda: sapper.poison(learner, rows, y, threat, methods=methods, time_limit=None, curve=2).points,
        lambda: sapper.sanitizing.RONI(learner, n_splits=1, fast=False).fit(rows, y).scores_,
        lambda: sapper.privacy.membership(fitted, (rows, y), (X[40:80], Y[40:80]), shadows=4).attacks,
    ):
        tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        with cluster():
            found = figures()
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) >= tasks + 2
        np.testing.assert_equal(found, figures())


def test_poisonings_are_the_same_on_the_cluster(cluster, client, at_home, tmp_path):
    for poison, expected in zip(poisonings(), at_home):
        tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        with cluster():
            np.testing.assert_equal(outcome(poison()), expected)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) >= tasks + 7
    with cluster():
        pids_of_rounds(tmp_path)
    assert sorted(loads(tmp_path)) == sorted(client.run(os.getpid).values())


def test_faults_are_named(cluster):
    lock = threading.Lock()
    with cluster():
        with pytest.raises(sapper.InputError, match="cannot be sent"):
            audit(lambda rows: lock and rows[:, 0] > 0)
        with pytest.raises(sapper.InputError, match="copy answers differently"):
            audit(lambda rows: (rows[:, 0] > 0) ^ (os.getpid() != HOME))
        with pytest.raises(ZeroDivisionError):
            list(spread(lambda chunk: 1 / chunk, [1, 0]))


def test_the_command_line(client, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sapper.auditing.runner._batch_size", lambda *_: 100)
    table = pd.DataFrame(X, columns=list("abc"))
    skops.io.dump(LinearSVC().fit(table, Y), "model.skops")
    table.to_csv("rows.csv", index=False)
    command = ["audit", "model.skops", "rows.csv", "--budget", "0.3", "--time-limit", "inf", "--json"]
    found, tasks = [], client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    for more in (["--scheduler", client.scheduler.address], []):
        assert main(command + more) == 0
        found.append(json.loads(capfd.readouterr().out) | {"seconds": 0})
    assert found[0] == found[1]
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == tasks + 4


# These two use up the workers, so they come last.


def test_a_worker_is_killed_in_mid_batch(cluster, tmp_path, alone):
    method = meeting(tmp_path, lambda: min(tmp_path.glob("pid-*")).name == f"pid-{os.getpid()}")
    with cluster():
        assert_same(audit(watched(tmp_path), method), alone)
    assert len(loads(tmp_path)) == 2


def test_a_chunk_that_kills_its_worker_is_an_error_not_a_wait(cluster, client):
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    with cluster(), pytest.raises(KilledWorker):
        list(spread(lambda chunk: os.kill(os.getpid(), signal.SIGKILL), [0]))


def test_a_scheduler_that_is_not_there_is_bad_input():
    import dask

    from sapper.cli.long_runs import on_cluster

    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(sapper.InputError, match="--scheduler: cannot connect"), on_cluster(address):
            pass
