import time

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from smooth_models import MODELS, deviation, methods, on_grid, on_plane
from truth import CONSTRAINTS, NORMS, Grid

import sapper
from sapper.attacks.gradient import GradientSearch
from sapper.attacks.gradient_loops import Approach, approach, ascend
from sapper.certify.smallest_move import SmallestMove
from sapper.problem.projection import Moves

SEARCH = [GradientSearch()]
ORDER = {"l1": 1, "l2": 2, "linf": np.inf}
DUAL = {"l1": np.inf, "l2": 2, "linf": 1}


@pytest.mark.parametrize("constraints", CONSTRAINTS)
@pytest.mark.parametrize("norm", NORMS)
def test_brackets_hold_the_truth_and_witnesses_nearly_always_reach_it(norm, constraints):
    turn = 5 * NORMS.index(norm) + CONSTRAINTS.index(constraints)
    optimal, raised = [], []
    for name in (list(MODELS)[(3 * turn + k) % len(MODELS)] for k in range(3)):
        model, X, y = on_grid(name)
        X, y, grid = X[:24], y[:24], Grid.of(norm, constraints, deviation=deviation(name))
        result = sapper.audit(
            model, X, y, grid.threat(), methods=[SmallestMove(), *methods(name)], time_limit=None
        )
        truth, live = grid.check(result, model.predict, X, y, closed=False), result.status != "misclassified"
        trivial = sapper.audit(model, X, y, grid.threat(), methods=[SmallestMove()]).lower[live]
        optimal += list(result.upper[live] <= truth * (1 + 1e-9))
        raised += list((result.lower[live] > 1.01 * trivial)[truth > 1.01 * trivial])
    assert np.mean(optimal) >= 0.93
    assert norm == "l0" or np.mean(raised) >= 1 / 3


@pytest.mark.parametrize(("norm", "budget"), [("l0", 1), ("l1", 2), ("l2", 1.5), ("linf", 1)])
@pytest.mark.parametrize("name", ["rbf duels", "relu deep"])
def test_a_budget_and_a_target(name, norm, budget):
    model, X, y = on_grid(name)
    X, y, grid = X[:40], y[:40], Grid.of(norm, "relations", budget=budget, target=["class 0"])
    result = sapper.audit(model, X, y, grid.threat(), methods=methods(name), time_limit=None)
    truth = grid.check(result, model.predict, X, y, closed=False)
    assert (result.status == "evaded").sum() >= 0.9 * (truth <= budget).sum() > 0


@pytest.mark.parametrize("norm", ORDER)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_linear_model_gets_its_closed_form_at_any_scale(norm, scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 6))
    model = LogisticRegression().fit(X, X @ rng.normal(size=6) > 0)
    model.coef_, X = model.coef_ / scale, X * scale
    result = sapper.audit(model, X, None, sapper.Threat(norm=norm), methods=SEARCH)
    exact = np.abs(model.decision_function(X)) / np.linalg.norm(model.coef_[0], DUAL[norm])
    np.testing.assert_allclose(result.upper, exact, rtol=1e-4)


def test_many_classes_race_to_the_nearest():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 8))
    model = LogisticRegression().fit(X, np.arange(120) % 30)
    result = sapper.audit(model, X, None, sapper.Threat(norm="l2"), methods=SEARCH)
    scores, own = model.decision_function(X), model.predict(X)
    lengths = np.linalg.norm(model.coef_[own, None] - model.coef_, axis=2)
    distances = (scores.max(axis=1, keepdims=True) - scores) / np.where(lengths > 0, lengths, np.nan)
    np.testing.assert_allclose(result.upper, np.nanmin(distances, axis=1), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["rbf", "rbf narrow", "rbf duels", "poly", "relu deep", "tanh"])
def test_witnesses_match_a_fine_mesh(name, dtype):
    model, X = on_plane(name, dtype)
    mesh = np.stack(np.meshgrid(*[np.linspace(-2, 2, 121, dtype=dtype)] * 2), axis=-1).reshape(-1, 2)
    other = model.predict(mesh) != model.predict(X[:40])[:, None]
    for norm, order in ORDER.items():
        result = sapper.audit(model, X[:40], None, sapper.Threat(norm=norm, bounds=(-2, 2)), methods=SEARCH)
        nearest = np.where(other, np.linalg.norm(mesh - X[:40, None], order, axis=2), np.inf).min(axis=1)
        assert (result.status == "evaded").all()
        assert np.mean(result.upper <= 1.02 * nearest) >= 0.9


def test_a_lone_row_finds_support_vectors_where_the_gradient_vanishes():
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal(size=(60, 5)) * 3, rng.normal(size=(10, 5)) * 0.05 + 20])
    model = SVC(gamma=5, C=10).fit(X, np.arange(70) >= 60)
    result = sapper.audit(model, np.full((1, 5), -20.0), None, sapper.Threat(norm="l2"), methods=SEARCH)
    assert result.upper[0] == pytest.approx(40 * 5**0.5, rel=0.01)


@pytest.mark.parametrize("norm", NORMS)
def test_a_budget_breaks_what_the_least_cost_says_it_can(norm):
    model, X = on_plane("rbf")
    least = sapper.audit(model, X, None, sapper.Threat(norm=norm), methods=SEARCH).upper
    budget = float(np.median(least)) * 1.001
    result = sapper.audit(model, X, None, sapper.Threat(norm=norm, budget=budget), methods=SEARCH)
    assert (result.status[least <= budget] == "evaded").all()


def test_continuous_features_and_categories_together():
    model, X, _ = on_grid("identity")
    X = X[:30].astype({"count": float, "size": float})
    result = sapper.audit(model, X, None, sapper.Threat(norm="l2", immutable=["level"]), methods=SEARCH)

    def logit(rows):
        return np.diff(np.log(model.predict_proba(rows)))[:, 0]

    slope = np.linalg.norm(
        [logit(X[:1].assign(**{c: X[c] + 1})) - logit(X[:1]) for c in ["count", "share", "size"]]
    )
    side = np.sign(logit(X))
    costs = [
        np.hypot(X["colour"] != colour, np.maximum(side * logit(X.assign(colour=colour)), 0) / slope)
        for colour in X["colour"].unique()
    ]
    np.testing.assert_allclose(result.upper, np.min(costs, axis=0), rtol=1e-3)
    pd.testing.assert_series_equal(result.adversarial["level"], X["level"])


def test_no_time_means_no_work_and_no_verdict():
    model, X = on_plane("rbf")
    started = time.process_time()
    result = sapper.audit(model, np.tile(X, (10, 1)), methods=methods("rbf"), time_limit=0)
    assert (result.status == "unknown").all()
    assert time.process_time() - started < 1


def test_it_repeats_and_needs_a_view_inside():
    model, X, y = on_grid("tanh")
    first, second = (sapper.audit(model, X[:20], y[:20], methods=SEARCH, time_limit=None) for _ in range(2))
    pd.testing.assert_frame_equal(first.adversarial, second.adversarial)
    with pytest.raises(sapper.InputError, match="cannot see inside"):
        sapper.audit(model, X, y, sapper.Threat(access="scores"), methods=SEARCH)
    with pytest.raises(sapper.InputError, match="no gradients"):
        sapper.audit(model.predict, X, y, methods=SEARCH)


@pytest.mark.parametrize("xp", [np, array_api_strict])
def test_the_loops_run_on_any_array_library(xp):
    centre, room = xp.asarray([[3.0, 4.0]]), xp.full((1, 2), 10.0)
    moves = Moves("l2", xp.ones(2), xp.ones(2), room, room)

    def inside_unit_disc(delta):
        return 1 - xp.sum((delta - centre) ** 2, axis=1), -2 * (delta - centre)

    state = Approach.at(moves, xp.asarray([[1.0, 0.0]]))
    for k in range(25):
        state = approach(inside_unit_disc, moves, state, min(1, 2.5 / (k + 1)), xp.ones(1))
    assert float(state.estimate[0]) == pytest.approx(4, rel=1e-3)
    delta, _ = ascend(inside_unit_disc, moves, 0 * centre, 2.5, scale=xp.ones(2), step=0.1, iterations=50)
    np.testing.assert_allclose(np.from_dlpack(delta), [[1.5, 2]], rtol=1e-6)
