import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from truth import NORMS, Grid, pipeline, table

import sapper
from sapper.attacks.query import CoordinateGreedy


def audit(model, X, threat, y=None, patience=4):
    return sapper.audit(model, X, y, threat, methods=[CoordinateGreedy(patience=patience)], time_limit=None)


def as_frame(*rows):
    return pd.DataFrame(rows, columns=list("ab")[: len(rows[0])])


@pytest.mark.parametrize(("locked", "status"), [(["a"], "unknown"), ([], "evaded")])
def test_a_locked_column(locked, status):
    threat = sapper.Threat("linf", 0.15, immutable=locked)
    assert audit(lambda t: (t.a + t.b > 1).astype(int), as_frame((0.4, 0.4)), threat).status[0] == status


@pytest.mark.parametrize(("budget", "flag"), [(0.5, 0), (1, 1)])
def test_a_flag_stays_whole(budget, flag):
    threat = sapper.Threat("linf", budget, integer=["a"], bounds=(0, 1))
    assert audit(lambda t: (t.a > 0.3).astype(int), as_frame((0.0,)), threat).adversarial.a[0] == flag


def two(logit):
    return np.column_stack([0 * logit, logit])


SERVINGS = {
    "single logit": lambda logit: logit,
    "sigmoid": expit,
    "logits": two,
    "softmax": lambda logit: softmax(two(logit), axis=1),
    "logits times 1000": lambda logit: 1000 * two(logit),
    "saturated softmax": lambda logit: softmax(1e5 * two(logit), axis=1),
    "labels": lambda logit: (logit > 0).astype(int),
}


@pytest.mark.parametrize("serve", SERVINGS.values(), ids=SERVINGS)
def test_the_same_rows_flip_however_the_model_is_served(serve):
    threat = sapper.Threat("linf", 0.1, bounds=(0, 1))
    result = audit(lambda Z: serve(Z[:, 0] - 0.5), np.array([[0.45], [0.9]]), threat, patience=1)
    assert result.status.tolist() == ["evaded", "unknown"]
    X, w = np.random.default_rng(0).uniform(0.1, 0.9, (30, 4)), np.array([1, -2, 0.5, 0.5])
    result = audit(lambda Z: serve(Z @ w), X, threat, patience=2)
    np.testing.assert_array_equal(result.status == "evaded", np.abs(X @ w) < 0.1 * np.abs(w).sum())
    assert np.abs(result.adversarial - X).max() <= 0.1 + 1e-9


@pytest.mark.parametrize("scale", [1e-6, 1, 1000, 1e6])
def test_a_stump_from_one_row_and_labels(scale):
    result = audit(lambda Z: (Z[:, 0] > 0.5 * scale).astype(int), np.array([[0.3 * scale]]), sapper.Threat())
    np.testing.assert_allclose(result.upper, 0.2 * scale, rtol=1e-4)


def test_a_float32_witness_is_truly_within_budget():
    X = np.array([[0.3]], dtype=np.float32)
    result = audit(lambda Z: (Z[:, 0] > 0.39).astype(int), X, sapper.Threat("linf", 0.1))
    assert 0.39 < float(result.adversarial[0, 0]) <= float(X[0, 0]) + 0.1


def test_a_one_hot_group_keeps_one_flag():
    X = pd.DataFrame(np.eye(3)[[0, 1, 0]], columns=list("rgb"))
    result = audit(lambda t: (t.b > 0.5).astype(int), X, sapper.Threat("l1", one_hot={"hue": list("rgb")}))
    np.testing.assert_array_equal(result.adversarial, [[0, 0, 1]] * 3)


@pytest.mark.parametrize(("access", "slack"), [("scores", 1.001), ("labels", 1.05)])
@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_reaches_the_closed_form_with_asymmetric_prices(norm, access, slack):
    rng = np.random.default_rng(1)
    units = 10.0 ** rng.integers(-3, 4, 12)
    X, w = rng.normal(size=(20, 12)) * units, rng.normal(size=12) / units
    down, up = rng.uniform(0.5, 2, (2, 12)) / units
    threat = sapper.Threat(norm, weights=dict(enumerate(zip(down, up))), access=access)
    rates = np.abs(w) / np.where((X @ w)[:, None] * w < 0, up, down)
    truth = np.abs(X @ w) / np.linalg.norm(rates, {"l1": np.inf, "l2": 2, "linf": 1}[norm], axis=1)
    ratio = audit(lambda Z: Z @ w, X, threat).upper / truth
    assert ratio.min() >= 1 - 1e-9
    assert ratio.mean() < slack


def test_moves_within_an_equality():
    X = pd.DataFrame(np.random.default_rng(0).dirichlet([2, 2, 2], 20), columns=list("abc"))
    threat = sapper.Threat("l1", bounds=(0, 1), relations=["a + b + c == 1"])
    result = audit(lambda t: 10 * (t.a - 0.5), X, threat)
    np.testing.assert_allclose(result.adversarial.sum(axis=1), 1)
    np.testing.assert_allclose(result.upper, 2 * np.abs(X.a - 0.5), rtol=0.01)


@pytest.mark.parametrize("access", ["scores", "labels"])
@pytest.mark.parametrize("norm", NORMS)
def test_near_the_nearest_leaf_of_a_tree(norm, access):
    rng = np.random.default_rng(2)
    X = rng.random((600, 6))
    model = DecisionTreeClassifier(max_depth=5, random_state=0).fit(X, np.sin(4 * X).sum(axis=1) > 2.5)
    tree, boxes, X = model.tree_, {0: (np.zeros(6), np.ones(6))}, X[:40]
    for node in np.flatnonzero(tree.children_left >= 0):
        (low, high), cut = boxes.pop(node), np.arange(6) == tree.feature[node]
        boxes[tree.children_left[node]] = low, np.where(cut, tree.threshold[node], high)
        boxes[tree.children_right[node]] = np.where(cut, tree.threshold[node], low), high
    order = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}[norm]
    costs = np.array([np.linalg.norm(np.clip(X, *box) - X, order, axis=1) for box in boxes.values()])
    rival = tree.value[list(boxes), 0].argmax(axis=1)[:, None] != model.predict(X)
    ratio = audit(model.predict_proba, X, sapper.Threat(norm, bounds=(0, 1), access=access), patience=8).upper
    ratio /= np.where(rival, costs, np.inf).min(axis=0)
    assert ratio.min() > 0.999
    assert (ratio < 1.01).mean() >= 0.9


def test_finds_a_narrow_band_near_zero_in_a_wide_column():
    X = np.random.default_rng(0).uniform([300, 0], [900, 1e5], (20, 2))
    X[0, 0] = 1e6

    def model(Z):
        return np.where((Z[:, 0] > 5e5) | ((Z[:, 0] > 1) & (Z[:, 0] < 7)), 1.0, -1.0)

    result = audit(model, X, sapper.Threat("l1", bounds=(0, None)), patience=8)
    assert np.isclose(result.upper, X[:, 0] - 7, rtol=1e-3)[1:].mean() >= 0.9


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_wide_columns_do_not_hide_the_narrow_ones(norm):
    X = np.random.default_rng(0).uniform(0, 0.1, (12, 24))
    X[0, 4:], X[1, :4] = 1e9, [1, 1, 1, 0]
    X[2, 3] = 1

    def model(Z):
        return (Z[:, 4] > 1e4) | (Z[:, :4] > 0.2).all(axis=1)

    truth = np.linalg.norm((0.2 - X[:, :4]).clip(0), int(norm[1]), axis=1)
    result = audit(model, X, sapper.Threat(norm, bounds=(0, None), source=[False]))
    np.testing.assert_allclose(result.upper[1:], truth[1:], rtol=0.01)


MEMBERS = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=3, random_state=0))]


@pytest.mark.parametrize(
    ("estimator", "norm"),
    [
        (KNeighborsClassifier(algorithm="kd_tree"), "l2"),
        (GaussianProcessClassifier(optimizer=None), "l1"),
        (CalibratedClassifierCV(method="isotonic", cv=2), "linf"),
        (VotingClassifier(MEMBERS), "l0"),
        (StackingClassifier(MEMBERS, cv=2), "l1"),
    ],
)
def test_ordinary_opaque_models(estimator, norm):
    X, y = table(3, n_rows=100)
    model, X, y, grid = pipeline(estimator).fit(X, y), X[:20], y[:20], Grid.of(norm, "everything")
    result = audit(model, X, grid.threat(), y, patience=1)
    truth = grid.check(result, model.predict, X, y, closed=False)
    assert np.isclose(result.upper[result.status != "misclassified"], truth).mean() >= 0.85
