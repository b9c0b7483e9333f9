"""What every query attack owes its user, whatever its quality."""

import time

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from truth import NORMS, Grid, table

import sapper
from sapper.attacks import query

GENERAL = [query.CoordinateGreedy]
every = pytest.mark.parametrize("method", GENERAL)


def numbers(X):
    colour = X["colour"].to_numpy()[:, None] == ["blue", "green", "red"]
    return np.column_stack([np.nan_to_num(X[["count", "share", "level", "size"]].to_numpy(float)), colour])


class Counted:
    """A model that counts the rows it is shown."""

    def __init__(self, call):
        self.call, self.seen = call, 0

    def __call__(self, rows):
        self.seen += len(rows)
        return self.call(rows)


@pytest.fixture(scope="module")
def neighbours():
    X, y = table(0, n_classes=3)
    model = KNeighborsClassifier(15, weights="distance", algorithm="kd_tree").fit(numbers(X), y)
    return (lambda t: model.predict_proba(numbers(t))), (lambda t: model.predict(numbers(t))), X[:16], y[:16]


@every
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("more", [{}, {"budget": 2.0, "target": ["class 2"]}], ids=["least", "budget"])
def test_valid_repeatable_and_harmless_on_the_grid(neighbours, method, norm, more):
    scores, predict, X, y = neighbours
    grid, given, state = Grid.of(norm, "everything", **more), X.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = (
        sapper.audit(scores, X, y, grid.threat(), methods=[method(effort=150)], time_limit=None, seed=3)
        for _ in range(2)
    )
    truth = grid.check(first, predict, X, y, closed=False)
    breakable = (np.isfinite(truth) & (truth <= (grid.budget or np.inf))).sum()
    assert (first.status == "evaded").sum() >= 0.7 * breakable > 0
    pd.testing.assert_frame_equal(first.adversarial, second.adversarial)
    pd.testing.assert_frame_equal(X, given)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@every
def test_regression(method):
    X, y = table(2, n_classes=0)
    model, grid = KNeighborsRegressor(algorithm="kd_tree").fit(numbers(X), y), Grid("l1", deviation=1.5)

    def predict(rows):
        return model.predict(numbers(rows))

    result = sapper.audit(predict, X[:10], y[:10], grid.threat(), methods=[method(effort=150)])
    grid.check(result, predict, X[:10], y[:10], closed=False)
    assert "unknown" not in result.status


def plane(rows):
    return rows @ np.arange(1.0, 7) - 10.5


ROWS = np.random.default_rng(0).random((10, 6))


def counted(methods, **settings):
    """The result, and how many rows the model saw beyond those that any audit shows it."""
    threat, idle, model = sapper.Threat("l1", **settings), Counted(plane), Counted(plane)
    sapper.audit(idle, ROWS, None, threat, methods=[])
    result = sapper.audit(model, ROWS, None, threat, methods=methods, time_limit=None)
    return result, model.seen - idle.seen


@every
@pytest.mark.parametrize("limit", [0, 1, 7, 120])
def test_queries_are_counted_and_capped(method, limit):
    result, seen = counted([method(), method()], access="scores", queries=limit)
    assert result.queries.max() <= limit
    assert result.queries.sum() == seen
    assert limit < 120 or (result.status == "evaded").all()


@every
def test_share_and_effort_leave_queries_over(method):
    assert 0 < counted([method(share=0.25)], access="scores", queries=200)[0].queries.max() <= 50
    assert 0 < counted([method(effort=40)], access="scores")[0].queries.max() <= 40


@every
def test_a_broken_row_is_left_alone(method):
    result, _ = counted([method()], budget=50, access="scores", queries=10_000)
    assert (result.status == "evaded").all()
    assert np.median(result.queries) < 100


@every
def test_no_time_no_queries(method):
    threat = sapper.Threat(access="scores")
    assert not sapper.audit(plane, ROWS, None, threat, methods=[method()], time_limit=0).queries.any()


@every
def test_a_slow_model_is_left_at_the_time_limit(method):
    def slow(rows):
        time.sleep(0.02)
        return plane(rows)

    model = Counted(slow)
    result = sapper.audit(model, ROWS, None, sapper.Threat("l2"), methods=[method()], time_limit=0.01)
    assert result.seconds < 1
    assert model.seen < 5000


@every
@pytest.mark.parametrize("threat", [{"immutable": range(6)}, {"weights": 0}, {"bounds": (0, 1), "budget": 0}])
def test_degenerate_threats(method, threat):
    result = sapper.audit(plane, ROWS, None, sapper.Threat("l1", **threat), methods=[method(effort=300)])
    np.testing.assert_array_equal(result.upper, 0 if "weights" in threat else np.inf)


@every
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("start", [0, 0.3])
def test_one_row_at_any_scale(method, dtype, scale, start):
    X = np.array([[start * scale]], dtype=dtype)
    result = sapper.audit(
        lambda rows: np.column_stack([0 * rows[:, 0], rows[:, 0] / scale - 0.5]),
        X,
        None,
        sapper.Threat("l1"),
        methods=[method(effort=400)],
        time_limit=None,
    )
    assert result.adversarial.dtype == dtype
    np.testing.assert_allclose(result.upper, (0.5 - start) * scale, rtol=2e-3)


@every
@pytest.mark.parametrize("setting", [{"share": 0}, {"share": 2}, {"effort": 0}, {"effort": 1.5}])
def test_bad_settings(method, setting):
    with pytest.raises(sapper.InputError, match=next(iter(setting))):
        method(**setting)
