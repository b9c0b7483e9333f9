import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from long_runs import Noise, assert_same, stop_after
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import sapper
from sapper.auditing import checkpoint, runner

X = np.random.default_rng(0).normal(size=(40, 3))
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(runner, "_batch_size", lambda problem, n_rows: 8)


def table():
    model = DecisionTreeClassifier(random_state=0).fit(X, Y)
    return {"model": model, "X": X, "y": Y, "threat": sapper.Threat("l2", 0.5)}


def categories():
    rows = pd.DataFrame({"a": X[:, 0], "kind": np.where(X[:, 1] > 0, "p", "q")})
    threat = sapper.Threat(objective="least-score", budget=1.5)
    return {
        "model": lambda r: 3 * (r["a"] + (r["kind"] == "p")),
        "X": rows,
        "threat": threat,
        "methods": [Noise()],
    }


def new_labels():
    """Most labels turn up only under attack, in an order that depends on which batches ran."""
    model = lambda rows: np.char.add("c", np.trunc(2 * rows[:, 0]).astype(int).astype(str))  # noqa: E731
    return {"model": model, "X": X / 10, "methods": [Noise()]}


def text():
    words = np.random.default_rng(0).choice(["buy", "now", "tea", "café", "soon"], (40, 4))
    texts = [" ".join(row) + " \ud800" for row in words]
    y = ["buy" in text for text in texts]
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, y)
    return {"model": model, "X": texts, "y": y, "threat": sapper.Threat("l0", 1)}


class Shaky(torch.nn.Module):
    def forward(self, x):
        return x.flatten(1)[:, :2] + 0.05 * torch.randn(len(x), 2)


def images():
    rows = torch.rand(40, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    return {"model": Shaky(), "X": rows, "threat": sapper.Threat("linf", bounds=(0, 1)), "methods": [Noise()]}


def audit(case, **options):
    return sapper.audit(**case | {"time_limit": None, "n_jobs": 1} | options)


def interrupted(case, folder, batches=2):
    with pytest.raises(sapper.Interrupted) as stop:
        audit(case, checkpoint=folder, progress=stop_after(batches))
    return stop.value.result


@pytest.mark.parametrize("case", [table, categories, new_labels, text, images])
def test_a_resumed_audit_equals_an_uninterrupted_one(case, tmp_path):
    whole, partial, done = audit(case()), interrupted(case(), tmp_path), []
    left = partial.reason == "the audit was interrupted"
    assert 0 < left.sum() < len(left)
    assert whole.counts["evaded"]
    assert set(partial.status[left]) == {"unknown"}
    assert not partial.lower[left].any()
    assert not partial.exact[left].any()
    np.testing.assert_array_equal(partial.upper, np.where(left, np.inf, whole.upper))
    assert_same(audit(case(), checkpoint=tmp_path, progress=lambda n, _: done.append(n)), whole)
    assert done[-1] - done[0] == left.sum()


def test_a_random_module_draws_the_same_in_a_workers_copy(monkeypatch):
    def elsewhere(work, chunks, *_, keep, **options):
        for place, chunk in reversed(list(enumerate(chunks))):
            keep(place, cloudpickle.loads(cloudpickle.dumps(work))(chunk))
        yield from chunks

    whole = audit(images())
    monkeypatch.setattr(runner, "spread", elsewhere)
    assert_same(audit(images()), whole)


def test_ctrl_c_is_never_swallowed_and_its_result_can_be_saved(tmp_path):
    partial = interrupted(table(), None)
    assert not issubclass(sapper.Interrupted, Exception)
    assert_same(sapper.AuditResult.load(partial.save(tmp_path)), partial)
    assert "interrupted" in (tmp_path / "report.html").read_text("utf-8")


def moved_split():
    """The same answers on every row, so only the model's insides tell."""
    model = table()["model"]
    model.tree_.threshold[0] += 1e-4
    return model


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": moved_split()}, "the model"),
        ({"X": X + np.eye(40, 3) * 1e-9}, "the rows"),
        ({"y": np.r_[1 - Y[:1], Y[1:]]}, "the labels"),
        ({"threat": sapper.Threat("l2", 0.5, immutable=[2])}, "the threat"),
        ({"seed": 1}, "the seed"),
        ({"time_limit": 100}, "the time limit"),
        ({"certify": False}, "whether it certifies"),
        ({"methods": [Noise()]}, "the methods"),
    ],
)
def test_another_audit_is_refused(change, named, tmp_path):
    interrupted(table(), tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(sapper.InputError, match=f"differs in {named};"):
        audit(table(), checkpoint=tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_model_that_rests_on_a_file_is_told_by_its_answers(tmp_path):
    (scale := tmp_path / "scale").write_text("2")
    case = {"model": lambda rows: float(scale.read_text()) * rows[:, 0], "X": X, "methods": [Noise()]}
    interrupted(case, tmp_path)
    scale.write_text("3")
    with pytest.raises(sapper.InputError, match="the model's answers"):
        audit(case, checkpoint=tmp_path)


def test_damaged_foreign_and_pickled_chunks_are_done_again(tmp_path):
    case, (own, other) = table() | {"methods": [Noise()]}, (tmp_path / "own", tmp_path / "other")
    whole = audit(case, checkpoint=own)
    audit(case, checkpoint=other, seed=1)
    chunks = sorted(own.glob("chunk-*"))

    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    chunks[0].write_bytes(chunks[0].read_bytes()[:-200])
    chunks[1].write_bytes((other / chunks[1].name).read_bytes())
    chunks[2].write_bytes(pickle.dumps(Marker()))
    np.savez(chunks[3], head=np.array([Marker()]))
    Noise.runs.clear()
    assert_same(audit(case, checkpoint=own, n_jobs=2), whole)
    assert sorted(Noise.runs) == [0, 8, 16, 24]
    assert not (tmp_path / "unpickled").exists()


class Brightness(torch.nn.Module):
    def forward(self, x):
        return x.flatten(1).mean(1, keepdim=True) - 0.5


LEVELS = np.arange(1, 17) / 40
#: Audits of two batches, whose first is stored in checkpoint_1, with each row's least cost in closed form.
STORED = {
    "table": (
        {"model": lambda rows: rows[:, 0] > 0.5, "X": LEVELS[:, None], "threat": sapper.Threat("l2")},
        0.5 - LEVELS,
    ),
    "text": (
        {
            "model": lambda texts: ["café" in text for text in texts],
            "X": [f"café tea{k}" for k in range(16)],
            "threat": sapper.Threat("l0", 1),
        },
        np.ones(16),
    ),
    "images": (
        {
            "model": Brightness(),
            "X": torch.tensor(LEVELS).float().reshape(16, 1, 1, 1).repeat(1, 1, 2, 2),
            "threat": sapper.Threat("linf", bounds=(0, 1)),
        },
        0.5 - LEVELS,
    ),
}


@pytest.mark.parametrize("name", STORED)
def test_a_checkpoint_of_version_1_resumes(name, tmp_path, monkeypatch):
    """Digests follow the versions of Python and of libraries, so the stored ones stand in for this audit's."""
    folder = shutil.copytree(Path(__file__).parent / "checkpoint_1" / name, tmp_path / name)
    stored, (case, costs), done = json.loads((folder / "checkpoint.json").read_text()), STORED[name], []
    opened, digest = checkpoint.Checkpoint.opened, checkpoint.digest
    monkeypatch.setattr(checkpoint, "digest", lambda part: part if isinstance(part, str) else digest(part))
    monkeypatch.setattr(
        checkpoint.Checkpoint, "opened", lambda path, _, answers: opened(path, stored["digests"], answers)
    )
    result = audit(case, checkpoint=folder, progress=lambda n, _: done.append(n))
    assert (done[0], done[-1]) == (8, 16)
    assert set(result.status) == {"evaded"}
    assert all(result.found_by)
    np.testing.assert_allclose(result.upper, costs, atol=0.01)
    before, after = (np.ravel(case["model"](rows)) > 0 for rows in (case["X"], result.adversarial))
    assert (before != after).all()


def test_an_upgrade_resumes_unless_it_fixed_a_false_result(tmp_path, monkeypatch):
    interrupted(table(), tmp_path)
    monkeypatch.setattr(sapper, "__version__", "9.0.0")
    monkeypatch.setattr("sapper.auditing.runner.RELATIONS_TRUSTED_SINCE", "9.0.0")  # this threat has none
    with monkeypatch.context() as patch:
        patch.setattr("sapper.auditing.runner.TRUSTED_SINCE", "9.0.0")
        with pytest.raises(sapper.InputError, match="differs in the version of sapper"):
            audit(table(), checkpoint=tmp_path)
    done = []
    assert_same(audit(table(), checkpoint=tmp_path, progress=lambda n, _: done.append(n)), audit(table()))
    assert done[0] > 0


def test_proofs_under_relations_are_not_taken_from_before_their_fix(tmp_path, monkeypatch):
    rows = pd.DataFrame({"a": LEVELS, "b": 1.0})
    case = {"model": lambda X: X["a"] > 0.5, "X": rows, "threat": sapper.Threat(relations=["a <= b"])}
    with monkeypatch.context() as patch:
        patch.setattr("sapper.auditing.runner.RELATIONS_TRUSTED_SINCE", "0.2.0")
        interrupted(case, tmp_path)
    with pytest.raises(sapper.InputError, match="differs in the version of sapper"):
        audit(case, checkpoint=tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    interrupted(table(), tmp_path)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(sapper.InputError, match="reads sapper-checkpoint 1, not sapper-checkpoint 2"):
        audit(table(), checkpoint=tmp_path)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_full_disk_keeps_the_earlier_chunks(n_jobs, tmp_path, monkeypatch):
    def fsync(file):
        if len(list(tmp_path.glob("chunk-*"))) == 2:
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(sapper.InputError, match=r"npz: cannot be written \(No space left on device\)"):
            audit(table(), checkpoint=tmp_path, n_jobs=n_jobs)
    assert len(list(tmp_path.iterdir())) == 3
    done = []
    assert_same(audit(table(), checkpoint=tmp_path, progress=lambda n, _: done.append(n)), audit(table()))
    assert done[0] == 16
