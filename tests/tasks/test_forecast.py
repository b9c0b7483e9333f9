import numpy as np
import pytest
from scipy.optimize import lsq_linear, minimize

import sapper
from sapper import InputError, Threat
from sapper.tasks import Autoregression, steer_forecast, steer_regression, windows

MODEL = Autoregression([0.9, -0.5, 0.2, 0.1], intercept=0.7)
RNG = np.random.default_rng(0)
X = RNG.uniform(0, 2, (3, 4))


def by_recursion(window, horizon):
    values = list(window)
    for _ in range(horizon):
        values.append(MODEL.intercept + sum(w * values[-k] for k, w in enumerate(MODEL.coefficients, 1)))
    return np.array(values[len(window) :])


@pytest.mark.parametrize("penalty", [0.01, 3.0])
def test_steering_a_regression_matches_an_optimiser(penalty):
    slopes, targets = np.array([1.0, -2, 0.5, 3]), [4.0, -1, 0]
    steered = steer_regression(X, slopes, targets, intercept=2, penalty=penalty)
    for x, z, t in zip(X, steered, targets):
        best = minimize(
            lambda v, x=x, t=t: (v @ slopes + 2 - t) ** 2 + penalty * (v - x) @ (v - x), x, tol=1e-12
        )
        np.testing.assert_allclose(z, best.x, atol=1e-4)
    np.testing.assert_allclose(steer_regression(X, slopes, 5, penalty=0) @ slopes, 5)


@pytest.mark.parametrize("horizon", [1, 2, 4, 7])
def test_the_closed_form_matches_an_optimiser_of_the_recursion(horizon):
    rng = np.random.default_rng(horizon)
    half, targets = rng.normal(size=(horizon, horizon)), rng.normal(size=(len(X), horizon))
    steered = steer_forecast(MODEL, X, targets, importance=half @ half.T, penalty=0.3)
    for x, z, target in zip(X, steered, targets):
        np.testing.assert_allclose(MODEL.forecast(x, horizon), by_recursion(x, horizon))

        def loss(v, x=x, target=target):
            return np.sum(((by_recursion(v, horizon) - target) @ half) ** 2) + 0.3 * np.sum((v - x) ** 2)

        np.testing.assert_allclose(z, minimize(loss, x, tol=1e-12).x, atol=1e-5)


def test_without_a_penalty_the_change_is_the_shortest_that_hits():
    last = MODEL.regressor(3)
    np.testing.assert_allclose(
        steer_forecast(MODEL, X[0], [0, 0, 5], importance=[0, 0, 1]),
        steer_regression(X[:1], last.coef_, 5, intercept=last.intercept_, penalty=0)[0],
    )


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_a_budget_and_bounds_match_a_constrained_optimiser(norm):
    target, prices = np.array([4.0, 0, 3, 1, 1, 2]), np.array([0.5, 1, 2, 1])
    threat = Threat(norm, 0.8, bounds=(0, 2.2), weights=prices, immutable=[1])
    slack = {"l1": lambda c: 0.8 - c.sum(), "l2": lambda c: 0.64 - c @ c, "linf": lambda c: 0.8 - c}[norm]
    for x, z in zip(X, steer_forecast(MODEL, X, target, penalty=0.05, threat=threat)):

        def loss(v, x=x):
            return np.sum((by_recursion(v, 6) - target) ** 2) + 0.05 * np.sum((v - x) ** 2)

        best = minimize(  # over each column's rise and fall
            lambda u, x=x: loss(x + u[:4] - u[4:]),
            np.zeros(8),
            bounds=[(0, room) for room in np.r_[2.2 - x, x] * np.tile([1, 0, 1, 1], 2)],
            constraints={"type": "ineq", "fun": lambda u: slack(prices * (u[:4] + u[4:]))},
            tol=1e-12,
        )
        assert loss(z) == pytest.approx(best.fun, rel=1e-7)
        assert np.all(slack(prices * abs(z - x)) >= -1e-9)
        assert z[1] == x[1]
        assert 0 <= z.min() <= z.max() <= 2.2


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_bounds_alone_match_bounded_least_squares_on_sunspots(norm):
    series = sapper.datasets.load_sunspots()
    model, window = Autoregression.fit(series, 9), windows(series, 9)[-1]
    matrix, offset = model.unrolled(12)
    steered = steer_forecast(model, window, np.full(12, 100), threat=Threat(norm, bounds=(0, 200)))
    best = lsq_linear(matrix, 100 - offset, (0, 200), method="bvls")
    assert np.sum((model.forecast(steered, 12) - 100) ** 2) == pytest.approx(2 * best.cost, rel=1e-6)


def test_a_fit_recovers_the_coefficients():
    fitted = Autoregression.fit(np.r_[X[0], by_recursion(X[0], 12)], 4)
    np.testing.assert_allclose(
        [*fitted.coefficients, fitted.intercept], [*MODEL.coefficients, 0.7], atol=1e-6
    )


def test_a_step_of_the_forecast_is_audited_exactly():
    result = sapper.audit(MODEL.regressor(6), X, None, Threat("linf", deviation=1))
    slopes = [by_recursion(unit, 6)[-1] - by_recursion(0 * unit, 6)[-1] for unit in np.eye(4)]
    assert result.exact.all()
    np.testing.assert_allclose(result.upper, 1 / np.abs(slopes).sum())
    np.testing.assert_allclose(result.outcome, [by_recursion(z, 6)[-1] for z in result.adversarial])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: steer_forecast(MODEL, X[:, :3], [1]), "X: expected windows of 4"),
        (lambda: steer_forecast(MODEL, [[0, 1, np.nan, 0]], [1]), "X: row 0, column 2 "),
        (lambda: steer_forecast(MODEL, X, np.ones((2, 5))), "target: "),
        (lambda: steer_forecast(MODEL, X, [1, 2], importance=[1, -1]), "importance: "),
        (lambda: steer_forecast(MODEL, X, [1], penalty=-1), "penalty: "),
        (lambda: steer_forecast(MODEL, X, [1], threat=Threat("l0", 1)), 'cannot take the norm "l0"'),
        (lambda: steer_forecast(MODEL, X, [1], threat=Threat(step=0.5)), "cannot take steps"),
        (lambda: steer_regression(X, [1, 2], 0, penalty=1), "coefficients: "),
        (lambda: Autoregression([10.0]).regressor(400), "overflows"),
        (lambda: Autoregression.fit([1, 2, 3], 2), "series: "),
        (lambda: MODEL.regressor(0), "step: "),
        (
            lambda: steer_forecast(
                Autoregression([0.5]), [[1.0]], [9.0], threat=Threat(budget=1, cost_after=[1])
            ),
            "not a norm",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
