"""How close the score-based and label-based searches come to closed forms, on few queries."""

import numpy as np
import pandas as pd
import pytest

import sapper
from sapper.attacks.query import GradientEstimation, HopSkipJump, SquareSearch

DUAL = {"l1": np.inf, "l2": 2, "linf": 1}


def upper(method, model, X, norm, queries, budget=None, **more):
    access = "labels" if method is HopSkipJump else "scores"
    threat = sapper.Threat(norm, budget, access=access, queries=queries, **more)
    return sapper.audit(model, X, None, threat, methods=[method()], time_limit=None).upper


def linear(norm, size, n_rows=20):
    """Rows in very different units, weights, prices that undo the units, and the least costs."""
    rng = np.random.default_rng(4)
    units = 10.0 ** rng.integers(-4, 5, size)
    X, w = rng.normal(size=(n_rows, size)) * units, rng.normal(size=size) / units
    return X, w, 1 / units, np.abs(X @ w) / np.linalg.norm(w * units, DUAL[norm])


@pytest.mark.parametrize(
    ("method", "queries", "slack"),
    [(GradientEstimation, 60, 1.01), (HopSkipJump, 600, 1.05), (SquareSearch, 1500, 1.1)],
)
@pytest.mark.parametrize("norm", DUAL)
def test_least_cost_of_a_linear_model(method, queries, slack, norm):
    X, w, prices, truth = linear(norm, 15)
    ratio = upper(method, lambda Z: Z @ w, X, norm, queries, weights=prices) / truth
    assert ratio.min() >= 1 - 1e-9
    assert ratio.mean() < slack


@pytest.mark.parametrize("method", [GradientEstimation, HopSkipJump, SquareSearch])
@pytest.mark.parametrize("norm", DUAL)
def test_fixed_budget_on_a_linear_model(method, norm):
    X, w, prices, truth = linear(norm, 15)
    budget = np.median(truth)
    broken = np.isfinite(upper(method, lambda Z: Z @ w, X, norm, 600, budget, weights=prices))
    assert broken[truth < 0.85 * budget].all()
    assert not broken[truth > budget].any()


@pytest.mark.parametrize("method", [GradientEstimation, HopSkipJump, SquareSearch])
def test_fewest_features_of_a_linear_model(method):
    rng = np.random.default_rng(0)
    X, w = rng.random((20, 12)), rng.uniform(0.5, 1.5, 12)
    score = X @ w - 0.7 * w.sum()
    gains = np.sort(w * np.where(score[:, None] < 0, 1 - X, X))[:, ::-1].cumsum(axis=1)
    truth = 1 + (gains < np.abs(score)[:, None]).sum(axis=1)
    found = upper(method, lambda Z: (Z - 0.7) @ w, X, "l0", 600, bounds=(0, 1))
    assert (found >= truth).all()
    assert (found == truth).mean() >= 0.8


@pytest.mark.parametrize(
    ("method", "slack"), [(GradientEstimation, 1.02), (HopSkipJump, 1.05), (SquareSearch, 1.1)]
)
def test_distance_to_a_ball(method, slack):
    X = np.random.default_rng(0).normal(size=(20, 8))
    X[0] = 0.1  # the one example of the other class
    found = upper(method, lambda Z: 1 - (Z**2).sum(axis=1), X, "l2", 800)
    assert (found / np.abs(np.linalg.norm(X, axis=1) - 1)).mean() < slack


def test_random_directions_serve_where_differences_are_too_many():
    X, w, prices, truth = linear("l2", 200)
    assert np.median(upper(GradientEstimation, lambda Z: Z @ w, X, "l2", 180, weights=prices) / truth) < 2.2


@pytest.mark.parametrize("method", [GradientEstimation, HopSkipJump, SquareSearch])
def test_the_right_categories_are_chosen(method):
    rng = np.random.default_rng(1)
    X, effects = pd.DataFrame(rng.integers(0, 5, (20, 6))), rng.normal(size=(6, 5))

    def model(rows):
        return effects[np.arange(6), rows.to_numpy(int)].sum(axis=1) - 0.6 * effects.max(axis=1).sum()

    own, score = effects[np.arange(6), X], model(X)[:, None]
    gains = np.sort(np.where(score < 0, effects.max(axis=1) - own, own - effects.min(axis=1)))[:, ::-1]
    truth = 1 + (gains.cumsum(axis=1) < np.abs(score)).sum(axis=1)
    found = upper(method, model, X, "l1", 600, categorical=dict.fromkeys(range(6), range(5)))
    assert (found == truth).mean() >= 0.8


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_hop_skip_jump_reaches_a_corner(norm):
    X = np.random.default_rng(0).uniform(0, 0.5, (20, 20))
    X[0] = 0.9
    found = upper(HopSkipJump, lambda Z: (Z[:, :3] > 0.6).all(axis=1), X, norm, 800, bounds=(0, 1))
    truth = np.linalg.norm(0.6 - X[:, :3], 2 if norm == "l2" else np.inf, axis=1)
    np.testing.assert_allclose(found[1:], truth[1:], rtol=0.02)
