import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from smooth_models import MODELS, certifier, deviation, methods, on_grid, on_plane
from truth import CONSTRAINTS, NORMS, Grid, table

import sapper
from sapper.certify import Crown, radial
from sapper.certify.ball import Ball
from sapper.certify.region import Differences
from sapper.problem.problem import compile_problem

DUAL = {"l1": np.inf, "l2": 2, "linf": 1}
ORDER = {"l0": 1, "l1": 1, "l2": 2, "linf": np.inf}


def random_points(space, x, rng, count=400):
    """Valid points for one row, many of them with few changes."""
    x = np.tile(x, (count, 1))
    moved = rng.random(x.shape) < rng.random((count, 1))
    return space.snap(x, x + moved * rng.normal(size=x.shape) * 10 ** rng.uniform(-1.5, 0.5))


@settings(max_examples=80)
@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(NORMS),
    st.sampled_from([*CONSTRAINTS, "continuous"]),
    st.integers(0, 2**32 - 1),
)
def test_every_linear_bound_holds_throughout_its_ball(name, norm, constraints, seed):
    model, X, _ = on_grid(name)
    threat = Grid.of(norm, constraints, deviation=deviation(name)).threat()
    if constraints == "continuous":
        X = X.astype({"count": float, "size": float})
        threat = sapper.Threat(norm=norm, bounds=(-3, 5), weights={"share": 0.0}, deviation=deviation(name))
    core, rng = compile_problem(model, X, None, threat).core, np.random.default_rng(seed)
    space = core.space
    x = space.codec.encode(rng.integers(len(X), size=1))
    z = random_points(space, x, rng)
    cost = space.cost(x, z)
    radius = np.quantile(cost, rng.random(1) ** 2)
    z, cost = z[cost <= radius], cost[cost <= radius]
    change, sums = space.lift(z) - space.lift(x), Differences(*rng.integers(len(core.bias), size=(2, 1, 3)))
    offset = rng.normal(size=(1, 3)) * 3
    actuals = [core.scores(z)[:, sums.plus[0]] - core.scores(z)[:, sums.minus[0]] + offset]
    with np.errstate(all="ignore"):
        ball = Ball.around(space, x).take([0], radius)
        relax = radial.relaxation(core) if name.startswith("rbf") else Crown().relaxation(core.graph)
        bounds = relax(space.lift(x), sums, offset)([0], ball, np.inf)
        if name.startswith("rbf"):
            squared = ((change @ core.embedding.matrix) ** 2).sum(axis=1, keepdims=True)
            assert (squared <= ball.most_squares(radial.squared_lengths(core))).all()
            actuals.insert(0, actuals[0] * np.exp(squared))
        else:
            assert (actuals[0] <= bounds.pop(0)[0]).all()
        for (value, slopes), actual in zip(bounds, actuals, strict=True):
            gain = change @ slopes[0].T
            assert (actual <= value + gain).all()
            assert (gain <= ball.rise(slopes) + 1e-12).all()
            assert name.startswith("rbf") or (gain <= ball.box(core.graph).rise(slopes) + 1e-12).all()
            assert (ball.least_cost(slopes, gain[-1:] - 1e-12) <= cost[-1]).all()


@settings(max_examples=60)
@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(NORMS),
    st.sampled_from([np.float64, np.float32]),
    st.integers(0, 2**32 - 1),
)
def test_no_sample_and_no_attack_gets_inside_a_certificate(name, norm, dtype, seed):
    model, X = on_plane(name, dtype)
    rng = np.random.default_rng(seed)
    X, prices = X[rng.choice(len(X), 5)], rng.uniform(0.2, 3, (2, 2))
    rising = [0] if rng.random() < 0.3 else []
    threat = sapper.Threat(
        norm=norm,
        bounds=(-2, 2),
        weights=dict(enumerate(map(tuple, prices))),
        increase_only=rising,
        deviation=deviation(name),
    )
    lower = sapper.audit(model, X, None, threat, methods=[certifier(name)]).lower
    assert (lower > 0).all()
    assert (lower <= sapper.audit(model, X, None, threat, methods=methods(name)[:1]).upper).all()
    for x, bound, own in zip(X, lower, model.predict(X)):
        change = (
            rng.uniform(-1, 1, (600, 2))
            * (rng.random((600, 2)) < 0.8)
            * (4 if norm == "l0" else min(5 * bound, 4))
        )
        change[:, rising] = np.abs(change[:, rising])
        z = np.clip(x + change * rng.random((600, 1)), -2, 2).astype(dtype)
        change = z.astype(float) - x
        costs = np.where(change > 0, prices[:, 1], prices[:, 0]) * (
            change != 0 if norm == "l0" else abs(change)
        )
        inside = np.linalg.norm(costs, ORDER[norm], axis=1) < bound
        assert (np.abs(model.predict(z) - own)[inside] <= (deviation(name) or 0)).all()


@pytest.mark.parametrize("norm", DUAL)
def test_an_identity_network_gets_its_closed_form(norm):
    model, X = on_plane("identity")
    result = sapper.audit(model, X, None, sapper.Threat(norm=norm), methods=methods("identity"))
    logit = model.intercepts_[0] + X @ model.coefs_[0]
    for weights, bias in zip(model.coefs_[1:], model.intercepts_[1:]):
        logit = logit @ weights + bias
    exact = np.abs(logit[:, 0]) / np.linalg.norm(np.linalg.multi_dot(model.coefs_)[:, 0], DUAL[norm])
    np.testing.assert_allclose(result.lower, exact, rtol=1e-6)
    assert result.exact.all()


@pytest.mark.parametrize("name", MODELS)
def test_bounds_are_useful_and_a_budget_below_them_is_certified(name):
    model, X = on_plane(name)
    threat = {"norm": "l2", "deviation": deviation(name)}
    result = sapper.audit(model, X[:30], None, sapper.Threat(**threat), methods=methods(name))
    assert np.median(result.lower / result.upper) > 0.4
    budget = float(np.median(result.lower))
    decided = sapper.audit(
        model, X[:30], None, sapper.Threat(**threat, budget=budget), methods=[certifier(name)]
    )
    assert (decided.status[result.lower > 1.05 * budget] == "certified").all()
    assert (decided.status[result.upper <= budget] == "unknown").all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("encoder", [OneHotEncoder(sparse_output=False), OrdinalEncoder()])
def test_encoders_that_mix_features(norm, encoder):
    X, y = table(3, n_rows=120)
    columns = ColumnTransformer([("text", encoder, ["colour"])], remainder=SimpleImputer())
    model = make_pipeline(columns, StandardScaler(), PCA(4, whiten=True), clone(MODELS["rbf"][0])).fit(X, y)
    grid = Grid.of(norm, "prices")
    result = sapper.audit(model, X[:30], y[:30], grid.threat(), methods=[certifier("rbf")])
    truth = grid.check(result, model.predict, X[:30], y[:30], closed=False)
    assert np.median(result.lower[result.status != "misclassified"] / truth) > 0.2


@pytest.mark.parametrize("name", ["rbf", "relu", "poly"])
def test_a_box_without_an_evasion_is_certified_at_any_cost(name):
    model, _ = on_plane(name)
    threat = sapper.Threat(bounds=(1.4, 1.6), immutable=[1])
    result = sapper.audit(model, np.array([[1.5, 1.5]]), None, threat, methods=methods(name))
    assert result.lower[0] == np.inf


@pytest.mark.parametrize("name", ["rbf", "relu", "poly regression", "tanh"])
def test_an_unbounded_change_proves_nothing_false(name):
    model, X = on_plane(name)
    threat = sapper.Threat(norm="l0", deviation=deviation(name))
    lower = sapper.audit(model, X[:20], None, threat, methods=[certifier(name)]).lower
    assert (lower <= sapper.audit(model, X[:20], None, threat, methods=methods(name)[:1]).upper).all()


@pytest.mark.parametrize("name", ["rbf", "relu"])
def test_certify_off_skips_the_work(name):
    model, X = on_plane(name)
    assert certifier(name).unsupported(compile_problem(model, X, None, sapper.Threat(), certify=False))
    assert not certifier(name).unsupported(compile_problem(model, X, None, sapper.Threat()))
