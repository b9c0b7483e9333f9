"""The default learner of a copy, on models whose form is known."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import expit, softmax
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from sapper.privacy import extract
from sapper.privacy.copier import _MOST_LABELS, _SHRINK, _Plane, _weights

POOL, TEST = np.random.default_rng(0).normal(size=(2, 600, 12))


def steps(X):
    return (X[:, :3] > 0.2).sum(axis=1) > 1


def plane(X):
    return X @ np.linspace(-1, 1, 12) > 0.3


@pytest.mark.parametrize("seed", range(3))
def test_the_weights_are_those_of_a_constrained_solver(seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.ones(3), 200)
    said = shares + rng.normal(size=(4, 200, 3)) * rng.uniform(0.01, 0.3, (4, 1, 1))
    said[3] = 3 * said[2] - 2 * shares  # a free fit would give it a weight below 0
    pull = _SHRINK * np.square(said - shares).sum(axis=(1, 2)).min() / 200
    best = minimize(
        lambda w: np.square(np.tensordot(w, said, 1) - shares).sum() + pull * w @ w,
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-10,
    )
    assert _weights(said, shares) == pytest.approx(best.x, abs=1e-3)


@pytest.mark.parametrize(("model", "member"), [(plane, 0), (steps, 2)])
def test_a_simple_model_is_copied_as_well_as_by_a_forest_with_twice_the_queries(model, member):
    copy = extract(model, POOL, 80, test=TEST)
    forest = RandomForestClassifier(random_state=0).fit(POOL[:160], model(POOL[:160]))
    assert copy.fidelity > max(0.93, forest.score(TEST, model(TEST)) - 0.02)
    weights = copy.model[-1].weights_
    assert weights[member] > weights[2 - member]


def test_members_that_cannot_fit_the_model_do_not_spoil_the_copy():
    copy = extract(lambda X: X[:, 0] * X[:, 1] > 0, POOL[:, :3], 120, test=TEST[:, :3])
    assert copy.fidelity > 0.9
    assert copy.model[-1].weights_[[0, 2]].sum() < 0.25


def test_scores_teach_more_than_labels():
    def model(X):
        return expit(X @ np.linspace(-1, 1, 12) + 0.3 * X.sum(axis=1) ** 2 / 12)

    scores, labels = (extract(model, POOL, 40, test=TEST, access=access) for access in ("scores", "labels"))
    assert not scores.linear
    assert scores.fidelity > labels.fidelity + 0.03


@pytest.mark.parametrize("queries", [4, 7, 45])
@pytest.mark.parametrize("form", ["sparse", "frame"])
def test_any_table_with_a_rare_class_gives_a_copy_that_can_be_stored(form, queries):
    def model(X):
        first = X["a"].to_numpy() if form == "frame" else X[:, [0]].toarray().ravel()
        return np.array(["low", "high", "rare"])[np.digitize(first, [0.1, 2.2])]

    frame = pd.DataFrame({"a": POOL[:, 0], "b": np.where(POOL[:, 1] > 1, np.nan, 1), "c": ["x", "y"] * 300})
    X = frame if form == "frame" else csr_matrix(POOL[:, :3].clip(0))
    copy = extract(model, X[:400], queries, test=X[400:], seed=1)
    stored = pickle.loads(pickle.dumps(copy.model))
    assert copy.fidelity == np.mean(stored.predict(X[400:]) == model(X[400:])) > 0.9 * (queries > 40)
    assert np.allclose(stored.predict_proba(X).sum(axis=1), 1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_copy_can_be_fitted_again_to_plain_labels():
    learner = clone(extract(plane, POOL, 8, test=TEST).model)
    names = np.array(["no", "yes"])
    assert learner.fit(POOL, names[1 * plane(POOL)]).score(TEST, names[1 * plane(TEST)]) > 0.95


def test_transformers_may_be_set_to_give_frames():
    with config_context(transform_output="pandas"):
        framed = extract(plane, POOL, 7, test=TEST)
    assert framed.fidelity == extract(plane, POOL, 7, test=TEST).fidelity


def test_names_and_times_do_not_get_a_column_each():
    X = pd.DataFrame({"kind": list("xyz") * 200, "id": pd.Series(range(600)).map(str)})
    X["time"] = pd.date_range("2020", periods=600, freq="h")
    copy = extract(lambda X: X["kind"].to_numpy() == "x", X, 25)
    assert copy.model[0].transform(X).shape[1] == 5
    assert copy.fidelity == 1


def test_the_rows_of_a_fit_do_not_grow_with_the_classes(monkeypatch):
    sizes, fit, shares = [], LogisticRegression.fit, softmax(POOL[:, :2] @ TEST[:30, :2].T, axis=1)

    def counted(self, X, y, sample_weight=None):
        sizes.append(len(X))
        return fit(self, X, y, sample_weight)

    monkeypatch.setattr(LogisticRegression, "fit", counted)
    said = _Plane().fit(POOL[:, :2], shares).shares(POOL[:, :2])
    assert sizes == [_MOST_LABELS * len(POOL)]
    assert np.mean(said.argmax(axis=1) == shares.argmax(axis=1)) > 0.6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("classes", "members"), [(2, 4), (6, 3)])
def test_wide_rows_of_many_classes_get_no_steps(classes, members):
    X = np.random.default_rng(0).normal(size=(60, 200))
    copy = extract(lambda X: X[:, :classes].argmax(axis=1), X[:30], 6, test=X[30:])
    assert len(clone(copy.model).fit(X, X[:, :classes].argmax(axis=1))[-1].weights_) == members


def test_a_copy_predicts_a_large_pool_in_little_memory():
    copy, X = extract(steps, POOL, 7, test=TEST).model, np.tile(POOL, (100, 1))
    tracemalloc.start()
    shares = copy.predict_proba(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * X.nbytes
    assert np.allclose(shares, np.tile(copy.predict_proba(POOL), (100, 1)))
