"""The least-score and trade-off objectives."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from truth import NORMS, VALUES, Grid, pipeline, table

import sapper
from sapper.solvers.trees.objective import TreeObjective

DESCENT, GREEDY = [sapper.attacks.GradientDescent()], [sapper.attacks.ObjectiveGreedy()]


def linear(n_rows=8):
    X = np.random.default_rng(0).random((200, 5))
    model = LogisticRegression(C=3).fit(X, X @ [2, 1, -1, 1, 0.3] > 1.6)
    return model, model.coef_[0], X[model.predict(X)][:n_rows]


@pytest.mark.parametrize(("methods", "tolerance"), [(None, 1e-6), (DESCENT, 1e-2), (GREEDY, 3e-2)])
def test_the_trade_off_with_squared_l2_has_the_closed_form(methods, tolerance):
    model, w, X = linear()
    threat = sapper.Threat("l2", objective="trade-off", trade_off=3)
    result = sapper.audit(model, X, None, threat, methods=methods, time_limit=5)
    np.testing.assert_allclose(result.adversarial, X - w / (2 * 3), atol=tolerance)
    score, cost = model.decision_function(result.adversarial), np.linalg.norm(result.adversarial - X, axis=1)
    columns = result.to_frame()[["margin", "cost", "objective"]]
    np.testing.assert_allclose(columns, np.column_stack([-score, cost, score + 3 * cost**2]))


def test_the_bracket_stays_that_of_the_cheapest_evasion():
    model, w, X = linear()
    result = sapper.audit(model, X, None, sapper.Threat("l2", objective="trade-off", trade_off=3))
    assert result.exact.all()
    np.testing.assert_allclose(result.upper, model.decision_function(X) / np.linalg.norm(w), rtol=1e-6)
    assert (result.extras["cost"] > result.upper).all()


def test_where_the_free_optimum_would_not_evade_the_adversary_stops_at_the_margin():
    model, _, X = linear()
    result = sapper.audit(model, X, None, sapper.Threat("l2", objective="trade-off", trade_off=1e3, margin=1))
    np.testing.assert_allclose(model.decision_function(result.adversarial), -1, rtol=1e-6)
    np.testing.assert_allclose(result.extras["margin"], 1, rtol=1e-6)


@pytest.mark.parametrize(("methods", "tolerance"), [(None, 1e-7), (DESCENT, 1e-3), (GREEDY, 2e-2)])
@pytest.mark.parametrize(("norm", "dual"), [("l1", np.inf), ("l2", 2), ("linf", 1)])
def test_the_least_score_falls_by_the_dual_norm(norm, dual, methods, tolerance):
    model, w, X = linear()
    budget = 2.5 / np.linalg.norm(w, dual)
    result = sapper.audit(
        model, X, None, sapper.Threat(norm, budget, objective="least-score"), methods=methods
    )
    lead = 2.5 - model.decision_function(X)
    assert 0 < (lead > 0).mean() < 1
    np.testing.assert_allclose(result.extras["margin"], np.where(lead > 0, lead, np.nan), atol=tolerance)
    np.testing.assert_array_equal(result.adversarial[lead < 0], X[lead < 0])


def test_the_trade_off_in_a_box_matches_a_linear_program():
    model, w, X = linear()
    result = sapper.audit(
        model, X, None, sapper.Threat("l1", bounds=(0, 1), objective="trade-off", trade_off=4)
    )
    for x, score, value in zip(X, model.decision_function(X), result.extras["objective"]):
        gains, room = np.concatenate([w, -w]), np.concatenate([1 - x, x])
        best = linprog(gains + 4, gains[None], [-score], bounds=[(0, end) for end in room])
        assert value == pytest.approx(score + best.fun, abs=1e-6)


def test_a_regression_error_is_made_as_large_as_the_budget_allows():
    X = np.random.default_rng(0).random((20, 2))
    model = LinearRegression().fit(X, X @ [3, 4])
    result = sapper.audit(model, X, None, sapper.Threat("l2", 1, deviation=2, objective="least-score"))
    np.testing.assert_allclose(np.abs(result.outcome - result.predicted), 5)


def test_an_objective_without_a_minimum_is_refused():
    model, _, X = linear()
    with pytest.raises(sapper.InputError, match="falls without end"):
        sapper.audit(model, X, None, sapper.Threat("l1", objective="trade-off", trade_off=0.1))


def best_on_the_grid(model, grid, X, y, weight):
    points = pd.DataFrame(product(*VALUES.values()), columns=list(VALUES)).astype(X.dtypes)
    scores = getattr(model, "decision_function", getattr(model, "predict_log_proba", None))(points)
    scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
    best = []
    for label, row in zip(y, X.to_dict("records")):
        own, cost = model.classes_ == label, grid.cost(row, points)
        lead = scores[:, ~own].max(axis=1) - scores[:, own][:, 0]
        fits = (lead > 0) & (cost <= (grid.budget or 1e9) * (1 + 1e-9))
        best.append((weight * cost[fits] ** (2 if grid.norm == "l2" else 1) - lead[fits]).min(initial=np.inf))
    return np.array(best)


def on_the_grid(estimator, norm, weight, n_classes=2, constraints="prices", methods=None, **more):
    X, y = table(2, n_classes, gaps=False)
    model = pipeline(estimator).fit(X, y)
    X, y, grid = X[:10], model.predict(X[:10]), Grid.of(norm, constraints, budget=None if weight else 2.6)
    threat = grid.threat(objective="trade-off" if weight else "least-score", trade_off=weight or None, **more)
    result = sapper.audit(model, X, y, threat, methods=methods, time_limit=5)
    best, found = best_on_the_grid(model, grid, X, y, weight), result.extras["objective"]
    evaded = result.status == "evaded"
    assert (model.predict(result.adversarial) != y)[evaded].all()
    np.testing.assert_array_equal(evaded, np.isfinite(best))
    assert (found[evaded] >= best[evaded] - 1e-9).all()
    return result, np.isclose(found, best)[evaded]


@pytest.mark.parametrize("weight", [0, 1.1])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("estimator", "n_classes"), [(LogisticRegression(), 3), (GaussianNB(), 2)])
def test_linear_models_reach_the_brute_force_optimum(estimator, n_classes, norm, weight):
    assert on_the_grid(estimator, norm, weight, n_classes)[1].all()


CASES = [("l1", 0), ("l2", 0.4), ("linf", 0), ("l0", 0.4)]
BOOSTING = GradientBoostingClassifier(n_estimators=15, random_state=0)


@pytest.mark.parametrize(("norm", "weight"), CASES)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_tree_solver_reaches_the_brute_force_optimum(n_classes, norm, weight):
    assert on_the_grid(BOOSTING, norm, weight, n_classes, methods=[TreeObjective()])[1].all()


def test_a_forest_is_exact_for_the_least_score_and_searched_for_a_trade_off():
    forest = RandomForestClassifier(5, min_samples_leaf=40, random_state=0)
    assert on_the_grid(forest, "l1", 0, methods=[TreeObjective()])[1].all()
    result, optimal = on_the_grid(forest, "l1", 0.3)
    assert "TreeObjective: skipped, as the model's scores are not proportional" in result.explain()
    assert optimal.mean() >= 0.8


@pytest.mark.parametrize(("norm", "weight"), CASES)
@pytest.mark.parametrize(("estimator", "methods"), [(BOOSTING, GREEDY), (SVC(), None)])
def test_local_search_mostly_reaches_the_brute_force_optimum(estimator, methods, norm, weight):
    assert on_the_grid(estimator, norm, weight, methods=methods)[1].mean() >= 0.8


def test_relations_and_a_query_limit_hold():
    result, optimal = on_the_grid(LogisticRegression(), "l1", 0, 2, "relations", access="scores", queries=600)
    assert result.queries.max() <= 600
    assert optimal.mean() >= 0.7
