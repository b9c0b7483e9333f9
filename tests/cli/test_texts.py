import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from texts import messages

import sapper
from sapper import detectors
from sapper.cli import main
from sapper.cli.skops_files import load_skops

TEXTS, LABELS = messages(30)
MODEL = make_pipeline(TfidfVectorizer(stop_words="english"), LogisticRegression()).fit(TEXTS, LABELS)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    skops.io.dump(MODEL, "model.skops")

    def run(command, **columns):
        pd.DataFrame({"body": TEXTS, "label": LABELS} | columns).to_csv("rows.csv", index=False)
        return (main(shlex.split(command)), *capfd.readouterr())

    return run


def test_init_then_audit_agrees_with_the_library(run):
    Path("t.toml").write_text(run("init rows.csv --label label")[1])
    assert sapper.Threat.load("t.toml").insert is True
    status, out, _ = run(
        "audit model.skops rows.csv --label label --threat t.toml --budget 2 --json --out out"
    )
    expected = sapper.audit(MODEL, TEXTS, LABELS, sapper.Threat("l0", 2))
    assert (status, json.loads(out)["counts"]) == (0, expected.counts)
    assert list(sapper.AuditResult.load("out").adversarial) == expected.adversarial


def test_the_text_column_is_found_among_others(run):
    status, _, err = run("audit model.skops rows.csv --label label", id=range(30), sender="ann")
    assert status == 0
    assert "column 'body'" in err


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [("", 2, "--text: name"), ("--text Body", 0, ""), ("--text bdy", 2, "'body'?")],
)
def test_two_text_columns_need_the_option(run, option, status, message):
    found, _, err = run(f"audit model.skops rows.csv --label label {option}", subject=TEXTS[::-1])
    assert found == status
    assert message in err


def test_a_proved_share_is_never_rounded_up(run):
    rows = ["win win free prize cash"] * 2 + [""]
    pd.DataFrame({"body": rows}).to_parquet("three.parquet")
    status, out, _ = run("audit model.skops three.parquet --budget 1 --fail-under 0.5")
    assert status == 0
    assert "at least 66.6%, and 50% is required" in " ".join(out.split())


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (detectors.CentroidDetector(), np.eye(5)),
        (detectors.PCADetector(), np.random.default_rng(0).normal(size=(40, 4))),
        (detectors.NGramDetector(bits=512), TEXTS),
        (make_pipeline(HashingVectorizer(n_features=32), LogisticRegression()), TEXTS),
    ],
)
def test_skops_files_of_detectors_and_vectorizers_are_trusted(tmp_path, model, X):
    skops.io.dump(model.fit(X, np.arange(len(X)) % 2), tmp_path / "m.skops")
    assert (load_skops(tmp_path / "m.skops").predict(X) == model.predict(X)).all()
