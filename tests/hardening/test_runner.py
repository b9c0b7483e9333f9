"""`harden`, on rows where one feature is sharp but fragile and another is blunt but sturdy."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from networks import seeded
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import check_random_state
from xgboost import XGBClassifier

import sapper
from sapper import Threat
from sapper.cli.model_files import load_model
from sapper.hardening.examples import Examples
from sapper.hardening.splits import split
from sapper.report.hardening_store import model_file

RNG = np.random.default_rng(0)
Y = np.arange(200) % 2
X = np.column_stack([0.02 * Y + RNG.normal(0, 0.001, 200), Y + RNG.normal(0, 0.25, 200)])
THREAT = Threat("linf", 0.1)
LINEAR = make_pipeline(StandardScaler(), LogisticRegression())


def harden(*arguments, **settings):
    return sapper.harden(*arguments, **{"total_time": None, "time_limit": None} | settings)


@pytest.mark.parametrize(
    ("learner", "file"),
    [
        (LINEAR, "model.skops"),
        (RandomForestClassifier(5, max_features=None), "model.skops"),
        (XGBClassifier(n_estimators=5, n_jobs=1), "model.ubj"),
        (LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1), "model.txt"),
    ],
)
def test_it_returns_an_ordinary_robust_model_and_leaves_the_learner(learner, file, tmp_path):
    saved, state = pickle.dumps(learner), pickle.dumps(check_random_state(None))
    result = harden(learner, X[:100], Y[:100], THREAT)
    assert pickle.dumps(learner) == saved
    assert pickle.dumps(check_random_state(None)) == state
    assert type(result.model) is type(learner)
    assert b"sapper" not in pickle.dumps(result.model)
    assert sorted([*result.train, *result.validation, *result.test]) == list(range(100))
    assert result.before.robust_accuracy()[1] < 0.1
    name, write = model_file(result.model)
    write(str(tmp_path / name))
    assert name == file
    fresh = sapper.audit(load_model(str(tmp_path / name)), X[100:], Y[100:], THREAT)
    assert fresh.robust_accuracy()[0] > 0.8


def test_the_test_rows_reach_neither_training_nor_the_choice():
    first = harden(LINEAR, X, Y, THREAT)
    spoilt = X.copy()
    spoilt[first.test] = 1 - spoilt[first.test]
    second = harden(LINEAR, spoilt, Y, THREAT)
    assert second.trials == first.trials
    assert (second.model[-1].coef_ == first.model[-1].coef_).all()
    assert second.clean_accuracy[1] < 0.2


@pytest.mark.parametrize("source", [None, [1]])
@pytest.mark.parametrize("learner", [LINEAR, DecisionTreeClassifier()])
def test_a_constant_answer_is_never_chosen(learner, source):
    result = harden(learner, X[:, :1], Y, THREAT.replace(source=source, bounds=(-0.01, 0.03)), max_loss=1)
    assert not result.helped
    assert result.model is result.plain
    assert "too near a constant answer" in {trial.fault for trial in result.trials}
    assert result.verdict().startswith("Nothing helped")
    assert "nothing helped" in repr(result)


def test_the_price_is_capped():
    noisy = np.column_stack([X[:, 0], Y + RNG.normal(0, 0.5, 200)])
    assert not harden(LINEAR, noisy, Y, THREAT, max_loss=0).helped
    assert harden(LINEAR, noisy, Y, THREAT, max_loss=0.3).helped


def test_a_missing_budget_breaks_half_the_rows_at_the_prices_of_all_rows():
    result = harden(LINEAR, X, Y, Threat("l2", weights="std"))
    assert f"so {result.after.threat.budget:g} was used" in result.notes[0]
    assert 0.2 < result.trials[0].robust_accuracy <= 0.5
    assert list(result.after.threat.weights.values()) == pytest.approx(1 / X.std(axis=0))


def test_frames_with_rare_categories_and_named_labels(tmp_path):
    frame = pd.DataFrame(X, columns=["<b>sharp", "blunt"]).assign(kind=[*"abcdefgh", *"z" * 192])
    labels = np.array(["ham", "<i>spam"])[Y]
    encoder = make_column_transformer(
        (OneHotEncoder(), ["kind"]), remainder="passthrough", sparse_threshold=0
    )
    learner = make_pipeline(encoder, XGBClassifier(n_estimators=5, n_jobs=1))
    steps = []
    result = harden(
        learner, frame, labels, THREAT.replace(source=["<i>spam"]), progress=lambda *s: steps.append(s)
    )
    assert result.classes == ["<i>spam", "ham"]
    assert result.after.robust_accuracy()[0] > 0.8
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]

    (tmp_path / "model.ubj").write_text("an earlier result")
    page = (result.save(tmp_path) / "report.html").read_text()
    assert page.count("<svg") == 2
    assert "<i>spam" not in page
    assert "&lt;i&gt;spam" in page
    stored = json.loads((tmp_path / "result.json").read_text())
    assert (stored["version"], stored["model"], stored["test"]) == (1, "model.skops", result.test.tolist())
    files = {"model.skops", "report.html", "result.json", "before", "after"}
    assert {path.name for path in tmp_path.iterdir()} == files
    assert (stored["format"], stored["classes"]) == ("sapper-hardening", ["<i>spam", "ham"])
    assert stored["validation"] == result.validation.tolist()
    assert set(stored) >= {  # the keys of version 1
        *("sapper", "threat", "rows", "training_rows", "validation_rows", "budget", "helped"),
        *("clean_accuracy", "clean_accuracy_before", "robust_accuracy", "robust_accuracy_before"),
        *("method", "setting", "verdict", "trials", "notes", "seconds"),
    }
    assert stored["threat"] == result.after.threat.to_toml()
    assert list(sapper.AuditResult.load(tmp_path / "after").robust_accuracy()) == stored["robust_accuracy"]


def test_a_search_is_run_once():
    search = GridSearchCV(clone(LINEAR), {"logisticregression__C": [0.5, 2]}, cv=2)
    assert harden(search, X, Y, THREAT).chosen.method == "worst-case loss"


def test_regression_and_text_are_retrained(tmp_path):
    y = RNG.normal(size=100)
    rows = np.column_stack([y / 100, y + RNG.normal(0, 0.05, 100)])
    result = harden(LinearRegression(), rows, y, Threat("linf", 0.05, deviation=0.3))
    assert (result.before.robust_accuracy(), result.after.robust_accuracy()) == ((0, 0), (1, 1))
    texts = ["win cash prize now", "cash prize win today", "see you at lunch", "lunch is at noon"] * 15
    learner = make_pipeline(CountVectorizer(binary=True), LogisticRegression())
    result = harden(learner, texts, [1, 1, 0, 0] * 15, Threat("l0", 5, source=[1], delete=False))
    assert (result.before.robust_accuracy(), result.after.robust_accuracy()) == ((0, 0), (1, 1))
    result.to_html(tmp_path / "report.html")
    assert "May add any word." in (tmp_path / "report.html").read_text("utf-8")


def test_a_module_is_copied_and_trained_against_pgd():
    module = seeded(lambda: torch.nn.Linear(2, 2))
    module.weight.data, module.bias.data = torch.tensor([[0, 0], [5.0, 0]]) / 5, torch.zeros(2)
    rows = torch.tensor(np.column_stack([0.4 * Y - 0.2, 4 * (X[:, 1] - 0.5)]), dtype=torch.float32)
    module.weight.data[1, 1] = -0.05
    result = harden(module, rows, torch.tensor(Y), Threat("linf", 0.9, weights=[1, 4]), epochs=2)
    assert module.weight[1, 0] == 1
    assert type(result.model) is torch.nn.Linear
    assert result.chosen.method == "PGD training"
    assert result.after.robust_accuracy()[0] > result.before.robust_accuracy()[1]


def test_no_time_means_no_search():
    result = harden(LINEAR, X, Y, THREAT, total_time=0)
    assert len(result.trials) == 1
    assert any("time ran out" in note for note in result.notes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"learner": len}, "learner: expected a classifier"),
        ({"learner": LogisticRegression}, "learner: expected a classifier"),
        ({"learner": LogisticRegression(C=-1)}, "learner: it cannot be fitted"),
        ({"learner": LinearRegression()}, "deviation"),
        ({"y": None}, "y: "),
        ({"y": Y[1:]}, "y: expected one label"),
        ({"X": X[:4], "y": Y[:4]}, "too few"),
        (
            {"X": np.where(np.arange(200)[:, None] == 150, 9, X), "threat": Threat(budget=1, bounds=(-2, 3))},
            "row 150",
        ),
        ({"threat": "l1"}, "threat: "),
        ({"threat": Threat(source=["spam"])}, "source"),
        ({"max_loss": 5}, "max_loss"),
        ({"total_time": -1}, "total_time"),
    ],
)
def test_bad_input_is_named(changes, words):
    with pytest.raises(sapper.InputError, match=words):
        harden(**{"learner": LINEAR, "X": X, "y": Y, "threat": THREAT} | changes)


def test_a_rare_attacked_class_is_not_thinned_by_the_limits_on_held_out_rows():
    y = (np.arange(50_000) % 250 == 0).astype(int)
    _, validation, test = split(Examples(np.zeros((len(y), 1)), y, Threat(source=[1])), seed=0)
    assert (y[validation].sum(), y[test].sum()) == (40, 40)
