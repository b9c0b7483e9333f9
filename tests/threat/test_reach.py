"""Free-range, restrained and feature-deletion adversaries."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

import sapper
from sapper.threat import reach

MODELS = {
    "logistic": LogisticRegression(),
    "bayes": GaussianNB(),
    "forest": RandomForestClassifier(7, max_depth=4, random_state=0),
    "boosting": GradientBoostingClassifier(n_estimators=10, random_state=0),
    "kernel": SVC(),
    "opaque": KNeighborsClassifier(),
}


def data(n_classes=2, whole=False, size=4):
    rng = np.random.default_rng(0)
    X = rng.integers(-3, 7, (200, size)) if whole else rng.normal(0.5, 1.5, (200, size))
    signal = X @ np.resize([1, -1.5, 0.7, 1.2], size) + rng.normal(size=200)
    return X, pd.qcut(signal, n_classes, labels=False)


def book_limits(settings, x, X):
    if "free_range" in settings:
        return [x + settings["free_range"] * (end - x) for end in (X.min(axis=0), X.max(axis=0))]
    way, size = settings["towards"] - x, np.abs(x) + np.abs(settings["towards"])
    end = x + settings["c_xi"] * (1 - settings["c_delta"] * np.abs(way) / np.where(size, size, 1)) * way
    return np.minimum(x, end), np.maximum(x, end)


ADVERSARIES = [{"free_range": 0.3}, {"towards": np.array([0, 4, -1, 0.5]), "c_delta": 0.4, "c_xi": 0.9}]


def test_the_formulas_on_numbers_worked_by_hand():
    x = np.array([0.0, 1, 3, -2])
    np.testing.assert_allclose(reach.free_range(x, -2, 4, 0.5), [[-1, -0.5, 0.5, -2], [2, 2.5, 3.5, 1]])
    np.testing.assert_array_equal(reach.free_range(x, -2, 4, 0), [x, x])
    target = np.array([0.0, 3, 1, 2])
    np.testing.assert_allclose(reach.restrained(x, target, 1, 0.5), [[0, 1, 2.5, -2], [0, 1.5, 3, -2]])
    np.testing.assert_array_equal(
        reach.deletion(x, np.array([0, 1, 0, -2]), 3), [[0, 1, 0, -2], [0, 1, 3, 0]]
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("settings", ADVERSARIES)
def test_a_linear_model_falls_exactly_where_the_worst_corner_evades(settings, dtype):
    X, y = data()
    model, X = LogisticRegression().fit(X, y), X.astype(dtype)
    bounds = (X.min(axis=0), X.max(axis=0)) if "free_range" in settings else None
    result = sapper.audit(model, X, None, sapper.Threat("l2", bounds=bounds, **settings))
    low, high = book_limits(settings, X.astype(float), X)
    corner = np.where(model.coef_ * (1 - 2 * model.predict(X))[:, None] > 0, high, low)
    falls = model.predict(corner) != model.predict(X)
    assert 0 < falls.mean() < 1
    np.testing.assert_array_equal(result.status, np.where(falls, "evaded", "certified"))
    assert ((low - 1e-12 <= result.adversarial) & (result.adversarial <= high + 1e-12)).all()


@pytest.mark.parametrize("settings", ADVERSARIES)
@pytest.mark.parametrize("name", MODELS)
def test_whole_numbers_match_brute_force(name, settings):
    X, y = data(3, whole=True)
    model = MODELS[name].fit(X, y)
    threat = sapper.Threat("l1", integer=range(4), bounds=(-3, 6), **settings)
    result = sapper.audit(model, X[:10], None, threat, time_limit=5)
    for x, lower, upper in zip(X[:10], result.lower, result.upper):
        ends = zip(*book_limits(settings, x, X))
        points = np.array(list(product(*(np.arange(np.ceil(a - 1e-9), b + 1e-9) for a, b in ends))))
        costs = np.abs(points - x).sum(axis=1)[model.predict(points) != model.predict([x])]
        assert upper == costs.min(initial=np.inf)
        assert lower == pytest.approx(upper, rel=1e-4)


@pytest.mark.parametrize(("n_classes", "target", "whole"), [(2, None, False), (3, [1], True)])
@pytest.mark.parametrize("name", MODELS)
def test_deletion_matches_every_subset(name, n_classes, target, whole):
    X, y = data(n_classes, whole, size=7)
    model, X = MODELS[name].fit(X, y), X[:15]
    result = sapper.audit(model, X, None, sapper.Threat("l0", zero_only=True, target=target), time_limit=5)
    masks, own = np.array(list(product([0, 1], repeat=7))), model.predict(X)
    assert ((result.adversarial == X) | (result.adversarial == 0)).all()
    assert result.adversarial.dtype == X.dtype
    for i in np.flatnonzero(result.attacked):
        predicted = model.predict(X[i] * (1 - masks))
        least = masks.sum(axis=1, dtype=float)[predicted == 1 if target else predicted != own[i]].min(
            initial=np.inf
        )
        assert result.upper[i] == least
        assert result.lower[i] == pytest.approx(least, rel=1e-4)


def test_deletion_takes_at_most_the_budget_and_only_the_listed_columns():
    model = LogisticRegression().fit(np.eye(3), [0, 1, 1])
    model.coef_, model.intercept_ = np.array([[1.0, -5, 1]]), np.array([4.5])
    X = np.array([[1.0, 1, 0]])  # deleting the first flips it, and deleting any two does not
    assert sapper.audit(model, X, None, sapper.Threat("l0", 2, zero_only=True)).adversarial.tolist() == [
        [0, 1, 0]
    ]
    for limits in ({"immutable": [0]}, {"bounds": {0: (0.1, 1)}}, {"increase_only": [0]}):
        assert (
            sapper.audit(model, X, None, sapper.Threat("l0", 2, zero_only=True, **limits)).status
            == "certified"
        )
    mixed = sapper.audit(model, X, None, sapper.Threat("l0", 1, zero_only=[1], immutable=[0]))
    assert mixed.adversarial[0, 2] < 0


@pytest.mark.parametrize(
    "settings", [{"free_range": 0.5}, {"towards": [0, 0], "c_delta": 1}, {"zero_only": True}]
)
def test_a_category_is_refused_unless_it_is_immutable(settings):
    X = pd.DataFrame({"a": [0.0, 1.0], "kind": ["x", "y"]})

    def model(rows):
        return np.asarray(rows["a"] > 0.7, dtype=int)

    with pytest.raises(sapper.InputError, match="'kind' is categorical"):
        sapper.audit(model, X, None, sapper.Threat("l0", **settings))
    result = sapper.audit(
        model, X, None, sapper.Threat("l0", immutable=["kind"], bounds=(0, 1), **settings), time_limit=0.1
    )
    assert (result.status[1] == "evaded") == ("c_delta" not in settings)


def test_a_free_range_is_not_guessed_from_the_rows():
    X, y = data()
    with pytest.raises(sapper.InputError, match=r"free_range: .* needs both bounds"):
        sapper.audit(
            LogisticRegression().fit(X, y), X[:1], None, sapper.Threat(free_range=1, bounds=(-9, None))
        )
