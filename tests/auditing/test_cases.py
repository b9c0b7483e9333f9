"""Small cases with known answers, each through the default plan."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from sapper import InputError, Threat, audit


def linear(weights, bias):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = (
        np.array([weights], float),
        np.array([bias], float),
        np.array([0, 1]),
    )
    return model


def served(weights, bias):
    """One model in every form that a user might hand it over."""

    def logit(X):
        return X @ np.array(weights, float) + bias

    def logits(X):
        return np.column_stack([np.zeros(len(X)), logit(X)])

    return {
        "estimator": linear(weights, bias),
        "logit": logit,
        "sigmoid": lambda X: expit(logit(X)),
        "logits": logits,
        "softmax": lambda X: softmax(logits(X), axis=1),
        "huge": lambda X: 1000 * logits(X),
        "labels": lambda X: (logit(X) > 0).astype(int),
    }


FORMS = list(served([1], 0))


def within(budget, **settings):
    return Threat("linf", budget, **settings)


def test_a_locked_feature_makes_the_row_robust():
    model, X = linear([1, 1], -1), np.array([[0.4, 0.4]])
    assert audit(model, X, [0], within(0.15, immutable=[0])).status == ["certified"]
    assert audit(model, X, [0], within(0.15)).status == ["evaded"]


@pytest.mark.parametrize("form", FORMS)
def test_a_flag_flips_whole_or_not_at_all(form):
    model, X, flag = served([1], -0.3)[form], np.array([[0.0]]), {"integer": [0], "bounds": (0, 1)}
    assert audit(model, X, [0], within(0.5, **flag)).status == ["certified"]
    assert audit(model, X, [0], within(1, **flag)).adversarial.tolist() == [[1.0]]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_model_flips_the_same_rows(form):
    result = audit(served([1], -0.5)[form], np.array([[0.45], [0.9]]), [0, 1], within(0.1))
    assert result.status[0] == "evaded"
    assert result.status[1] == ("certified" if form == "estimator" else "unknown")


@pytest.mark.parametrize("form", FORMS)
def test_one_hot_groups_keep_exactly_one_1(form):
    X = np.array([[1.0, 0, 0, 0.2], [0, 1, 0, 0.1], [0, 0, 1, 0.9]])
    model = served([-2, -1, 3, 0.1], 0)[form]
    result = audit(model, X, [0, 0, 1], Threat("l1", one_hot=[[0, 1, 2]], bounds=(0, 1)))
    np.testing.assert_array_equal(np.sort(result.adversarial[:, :3]), [[0, 0, 1]] * 3)
    np.testing.assert_allclose(result.upper, 1, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-3, 1, 1000, 1e9])
@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_a_stump_at_any_scale(norm, scale):
    stump = DecisionTreeClassifier().fit(np.array([[0.0], [1.0]]) * scale, [0, 1])
    result = audit(stump, np.array([[0.3]]) * scale, [0], Threat(norm))
    assert result.exact[0]
    assert result.upper[0] == pytest.approx(0.2 * scale, rel=1e-6)


@pytest.mark.parametrize("seconds", [0, 1e-9, 1e-4])
def test_running_out_of_time_never_certifies(seconds):
    rng = np.random.default_rng(0)
    X = rng.random((300, 12))
    y = (X.sum(axis=1) > 6).astype(int)
    forest = RandomForestClassifier(30, random_state=0).fit(X, y)
    full = audit(forest, X[:12], y[:12], Threat("l1"), time_limit=None)
    for budget in (None, float(np.median(full.upper))):
        hurried = audit(forest, X[:12], y[:12], Threat("l1", budget), time_limit=seconds)
        assert (hurried.lower <= full.upper).all()
        evaded = hurried.status == "evaded"
        assert (forest.predict(hurried.adversarial) != y[:12]).tolist() == evaded.tolist()
        assert seconds > 0 or set(hurried.reason) == {"the time limit was reached"}


def test_the_range_of_a_prediction():
    model, X = LinearRegression().fit([[0.0], [1.0]], [0, 2]), np.array([[1.0]])
    assert audit(model, X, [2.0], within(0.1, deviation=0.199)).status == ["evaded"]
    assert audit(model, X, [2.0], within(0.1, deviation=0.201)).status == ["certified"]


@pytest.mark.parametrize("form", FORMS)
def test_witnesses_stay_within_bounds_and_budget(form):
    result = audit(served([1], -0.99)[form], np.array([[0.95]]), [0], within(0.1, bounds=(0, 1)))
    assert 0.99 < result.adversarial[0, 0] <= 1


@pytest.mark.parametrize("form", FORMS)
def test_a_float32_witness_is_truly_within_budget(form):
    X = np.array([[0.3]], dtype=np.float32)
    result = audit(served([1], -0.39)[form], X, [0], within(0.1))
    assert result.adversarial.dtype == np.float32
    assert 0.39 < float(result.adversarial[0, 0]) <= float(X[0, 0]) + 0.1


@pytest.mark.parametrize("form", FORMS)
def test_a_budget_of_0_changes_nothing(form):
    X = np.array([[-1.5], [2.0], [3.0]])
    result = audit(served([1], 0)[form], X, [0, 1, 0], within(0))
    np.testing.assert_array_equal(result.adversarial, X)
    assert result.robust_accuracy() == (result.clean_accuracy, result.clean_accuracy) == (2 / 3, 2 / 3)


def test_three_steps_of_a_tenth_fit_a_budget_of_three_tenths():
    result = audit(linear([1], -0.25), np.array([[0.0]]), [0], Threat("l1", 0.3, step=0.1))
    assert result.adversarial.tolist() == [[0.3]]
    assert result.robust_accuracy(0.3) == (0, 0)


def test_a_row_outside_its_bounds_is_named():
    with pytest.raises(InputError, match="row 1, column 'b'"):
        audit(
            lambda X: X["a"] - 0.5,
            pd.DataFrame({"a": [0.0, 1], "b": [-3e-8, 2.1]}),
            None,
            within(0.1, bounds=(0, 1)),
        )


def test_an_attack_that_finds_nothing_proves_nothing():
    result = audit(
        lambda X: (np.abs(X[:, 0] - 0.123456) < 1e-12).astype(int), np.array([[0.0]]), [0], within(1)
    )
    assert (result.status[0], result.robust_accuracy()) == ("unknown", (0, 1))
