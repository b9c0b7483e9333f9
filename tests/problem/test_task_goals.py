"""Regression, away from the truth and towards a target; and a wanted class for each row."""

from dataclasses import dataclass

import numpy as np
import pytest
from sklearn import ensemble, svm
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.tree import DecisionTreeRegressor
from truth import NORMS, Grid, pipeline, table

import sapper
from sapper import InputError, Threat

DOUBLE = LinearRegression().fit([[0.0], [1.0], [2.0]], [0, 2, 4])
REGRESSORS = [
    Ridge(),
    ensemble.RandomForestRegressor(5, max_depth=4, random_state=0),
    ensemble.HistGradientBoostingRegressor(max_iter=10, max_depth=3, learning_rate=0.4),
    svm.SVR(),
    MLPRegressor(hidden_layer_sizes=(8,), solver="lbfgs", max_iter=50, random_state=0),
]
CLASSIFIERS = [
    LogisticRegression(),
    svm.SVC(kernel="linear"),
    svm.SVC(),
    ensemble.RandomForestClassifier(5, max_depth=4, random_state=0),
    MLPClassifier((8,), solver="lbfgs", max_iter=50, random_state=0),
]


@dataclass
class Towards(Grid):
    """A grid whose `check` takes each row's target in place of its label."""

    def evades(self, predicted, label):
        return predicted == label if self.deviation is None else np.abs(predicted - label) <= self.deviation


def name(estimator):
    return type(estimator).__name__


@pytest.mark.parametrize("estimator", REGRESSORS, ids=name)
def test_regression_matches_brute_force_in_both_directions(estimator):
    X, y = table(1, n_classes=0)
    model, X, y, targets = pipeline(clone(estimator)).fit(X, y), X[:6], y[:6], y[6:12]
    for norm, constraints in zip(NORMS, ["prices", "everything", "plain", "one-way"]):
        away, towards = (
            Grid.of(norm, constraints, deviation=1.5),
            Towards.of(norm, constraints, deviation=0.1),
        )
        result = sapper.audit(model, X, y, away.threat(), time_limit=None)
        away.check(result, model.predict, X, y, closed=True)
        result = sapper.audit(model, X, y, towards.threat(row_targets=targets), time_limit=None)
        towards.check(result, model.predict, X, targets, closed=True)
        np.testing.assert_array_equal(result.label, y)


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=name)
def test_a_class_for_each_row_matches_brute_force(estimator):
    X, y = table(2, n_classes=4)
    model, X, y, targets = pipeline(clone(estimator)).fit(X, y), X[:12], y[:12], y[12:24]
    grid = Towards.of("l1", "prices")
    result = sapper.audit(model, X, y, grid.threat(row_targets=targets), time_limit=None)
    grid.check(result, model.predict, X, targets, closed=True)
    np.testing.assert_array_equal(result.label, y)
    np.testing.assert_array_equal(result.status == "skipped", targets == y)
    np.testing.assert_array_equal(result.status == "misclassified", (targets != y) & (model.predict(X) != y))


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_row_targets_hold_under_black_box_access(access):
    model = LogisticRegression(C=100).fit([[0.0], [1.0], [2.0]], ["a", "b", "c"])
    threat = Threat(row_targets=["c", "a", "b"], access=access, queries=500)
    result = sapper.audit(model, [[0.0], [1.0], [2.0]], None, threat)
    assert model.predict(result.adversarial).tolist() == ["c", "a", "b"]


@pytest.mark.parametrize(("norm", "dual"), [("l1", np.inf), ("l2", 2), ("linf", 1)])
@pytest.mark.parametrize("smooth", [False, True])
def test_a_linear_function_costs_its_gap_over_the_dual_norm(norm, dual, smooth):
    X = np.random.default_rng(0).normal(size=(20, 3))
    network = MLPRegressor(hidden_layer_sizes=(3,), activation="identity", solver="lbfgs", random_state=0)
    model = (network if smooth else LinearRegression()).fit(X, X @ [1, -2, 0.5])
    slope = np.linalg.norm(model.predict(np.eye(3)) - model.predict(np.zeros((1, 3))), dual)
    gap = np.maximum(np.abs(model.predict(X) - 1) - 0.5, 0)
    for threat, truth in (
        (Threat(norm, deviation=0.5), 0.5 / slope),
        (Threat(norm, target=1, deviation=0.5), gap / slope),
    ):
        result = sapper.audit(model, X, None, threat)
        np.testing.assert_allclose(result.upper, truth, rtol=1e-3)
        assert ((result.lower <= truth) & (result.lower >= 0.95 * truth)).all()
    np.testing.assert_array_equal(result.status == "misclassified", gap == 0)


def test_a_tree_that_jumps_over_the_target_is_safe():
    model = DecisionTreeRegressor().fit([[0.0], [1.0], [2.0]], [0, 10, 5])
    result = sapper.audit(model, [[0.0]] * 3, None, Threat(row_targets=[5, 7, 9], deviation=1))
    assert result.status.tolist() == ["evaded", "certified", "evaded"]
    np.testing.assert_allclose(result.upper, [1.5, np.inf, 0.5], rtol=1e-6)


def test_whole_steps_that_jump_over_the_target_are_safe():
    threat = Threat(integer=[0], bounds=(0, 9), row_targets=[5, 6], deviation=0.5)
    assert sapper.audit(DOUBLE, [[1.0]] * 2, None, threat).status.tolist() == ["certified", "evaded"]


def test_twice_one_ranges_from_1_8_to_2_2_within_a_tenth():
    threat = Threat("linf", 0.1, row_targets=[1.799, 1.801, 2.199, 2.201], deviation=1e-6)
    result = sapper.audit(DOUBLE, [[1.0]] * 4, None, threat)
    assert result.status.tolist() == ["certified", "evaded", "evaded", "certified"]
    for deviation, status in (0.199, "evaded"), (0.201, "certified"):
        assert sapper.audit(DOUBLE, [[1.0]], [2], Threat("linf", 0.1, deviation=deviation)).status == status


@pytest.mark.parametrize(
    ("rows", "budget", "words"),
    [
        (
            [1, 2, 3],
            None,
            "can bring the prediction within 0.5 of the adversary's target of 6 for both rows not yet",
        ),
        (
            [1, 2, 3, 3],
            1,
            "With no attack the model puts 50% within 0.5 of the adversary's target of 6; attacks broke 1",
        ),
        ([3], None, "The model puts the one row within 0.5 of the adversary's target of 6 before any attack"),
    ],
)
def test_the_verdict_speaks_of_the_target(rows, budget, words, tmp_path):
    result = sapper.audit(DOUBLE, np.c_[rows] * 1.0, None, Threat("l1", budget, target=6, deviation=0.5))
    assert words in result.verdict()
    assert "on the adversary's target" in result.notes[0]
    assert sapper.AuditResult.load(result.save(tmp_path / "out")).verdict() == result.verdict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"row_targets": [1]}, "row_targets: .* each of 2 rows"),
        ({"row_targets": [1, None]}, "row_targets: row 1 "),
        ({"row_targets": [1, "many"]}, "row_targets: row 1 holds 'many'"),
        ({"row_targets": [1, 2], "target": 1}, "row_targets: .* not both"),
        ({"target": [1, 2]}, "target: .* one finite number"),
        ({"target": "high"}, "target: .* one finite number"),
        ({"target": 1, "deviation": None}, "deviation: "),
        ({"source": 1}, "source: "),
    ],
)
def test_faulty_targets_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        sapper.audit(DOUBLE, [[0.0], [1.0]], None, Threat(**{"deviation": 1} | settings))
