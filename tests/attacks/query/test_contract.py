"""What every query attack owes its user, whatever its quality."""

import time
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from truth import NORMS, Grid, table

import sapper
from sapper.attacks import query

SEARCHES = [query.CoordinateGreedy, query.GradientEstimation, query.SquareSearch, query.HopSkipJump]
CUTTING = partial(query.Nelson, convex="evasions")
SPECIAL = [query.LowdMeekLine, query.Nelson, CUTTING]
every = pytest.mark.parametrize("method", [*SEARCHES, *SPECIAL])


def numbers(X):
    colour = X["colour"].to_numpy()[:, None] == ["blue", "green", "red"]
    return np.nan_to_num(
        np.column_stack([*(X[name] for name in ("count", "share", "level", "size")), colour])
    )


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


def alternate(parity):
    """Half the pairs of a search and a norm, as on a chessboard."""
    return [(m, n) for i, m in enumerate(SEARCHES) for j, n in enumerate(NORMS) if (i + j) % 2 == parity]


@pytest.mark.parametrize(
    ("method", "norm", "budget"),
    [
        *((*pair, None) for pair in alternate(0)),
        *((*pair, 2.0) for pair in alternate(1)),
        *product(SPECIAL, ["l1"], [None, 2.0]),
    ],
)
def test_valid_repeatable_and_harmless_on_the_grid(neighbours, method, norm, budget):
    scores, predict, X, y = neighbours
    more = {"budget": budget, "target": ["class 2"]} if budget else {}
    grid, given, state = Grid.of(norm, "everything", **more), X.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    first, *again = (
        sapper.audit(scores, X, y, grid.threat(), methods=[method(effort=80)], time_limit=None, seed=3)
        for _ in range(2 if norm == "l1" else 1)
    )
    truth = grid.check(first, predict, X, y, closed=False)
    breakable = (np.isfinite(truth) & (truth <= (grid.budget or np.inf))).sum()
    assert (first.status == "evaded").sum() >= (0.7 if method in SEARCHES else 0.2) * breakable > 0
    assert all(first.adversarial.equals(second.adversarial) for second in again)
    pd.testing.assert_frame_equal(X, given)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_lowd_meek_on_the_two_valued_part_of_the_grid(neighbours):
    scores, predict, *_ = neighbours
    pairs = {"count": (0, 1), "share": (0.25, 0.5), "level": (0, 1), "size": (2, 4)}
    X = table(0, n_rows=2000)[0]
    X = X[np.all([X[name].isin([*pair, np.nan]) for name, pair in pairs.items()], axis=0)][:20]
    grid, given = Grid.of("l1", "relations"), X.copy()
    threat = grid.threat(access="labels", queries=30).replace(bounds=pairs, immutable=["colour"])
    first, second = (sapper.audit(scores, X, None, threat, methods=[query.LowdMeek()]) for _ in range(2))
    grid.check(first, predict, X, predict(X), closed=False)
    assert "evaded" in first.status
    assert first.queries.max() <= 30
    pd.testing.assert_frame_equal(first.adversarial, second.adversarial)
    pd.testing.assert_frame_equal(X, given)


@every
def test_regression(method):
    X, y = table(2, n_classes=0)
    model, grid = KNeighborsRegressor(algorithm="kd_tree").fit(numbers(X), y), Grid("l1", deviation=1.5)

    def predict(rows):
        return model.predict(numbers(rows))

    result = sapper.audit(predict, X[:10], y[:10], grid.threat(), methods=[method(effort=80)])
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
    result = sapper.audit(model, ROWS, None, sapper.Threat("l1"), methods=[method()], time_limit=0.01)
    assert result.seconds < 1
    assert model.seen < 5000


@every
@pytest.mark.parametrize("threat", [{"immutable": range(6)}, {"weights": 0}, {"bounds": (0, 1), "budget": 0}])
def test_degenerate_threats(method, threat):
    result = sapper.audit(plane, ROWS, None, sapper.Threat("l1", **threat), methods=[method(effort=300)])
    np.testing.assert_array_equal(result.upper, 0 if "weights" in threat else np.inf)


@every
@pytest.mark.parametrize(
    ("dtype", "scale", "start"),
    [(np.float32, 1e-6, 0), (np.float32, 1e6, 0.3), (np.float64, 1e-6, 0.3), (np.float64, 1e6, 0)],
)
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
    np.testing.assert_allclose(
        result.upper, (0.5 - start) * scale, rtol=2e-3 if method in SEARCHES else 0.011
    )


@every
@pytest.mark.parametrize("setting", [{"share": 0}, {"share": 2}, {"effort": 0}, {"effort": 1.5}])
def test_bad_settings(method, setting):
    with pytest.raises(sapper.InputError, match=next(iter(setting))):
        method(**setting)


@pytest.mark.parametrize(
    ("method", "threat", "why"),
    [
        (query.SquareSearch, sapper.Threat(access="labels"), "needs scores"),
        (query.GradientEstimation, sapper.Threat(access="labels"), "needs scores"),
        (query.LowdMeek, sapper.Threat(bounds=(0, 1)), "two values"),
        (query.Nelson, sapper.Threat("l2"), "l1 norm"),
        (CUTTING, sapper.Threat("l0"), "l2 or linf"),
    ],
)
def test_says_why_it_does_not_apply(method, threat, why):
    with pytest.raises(sapper.InputError, match=why):
        sapper.audit(plane, ROWS, None, threat, methods=[method()])


@pytest.mark.parametrize(("method", "norm"), [*alternate(0), (CUTTING, "l2")])
def test_every_kind_of_constraint_at_once(method, norm):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.dirichlet([2, 2, 2], 12), columns=list("abc")).assign(
        big=(1e6 * rng.random(12)).astype(np.float32),
        free=rng.random(12),
        n=np.where(rng.random(12) < 0.3, np.nan, rng.integers(0, 5, 12)),
        kind=rng.choice(list("pqr"), 12),
    )
    threat = sapper.Threat(
        norm,
        bounds={"a": (0, 1), "b": (0, 1), "c": (0, 1), "free": (0, 1), "n": (0, None)},
        weights={"big": (1e-6, 3e-6), "free": 0, "a": (2, 1)},
        integer=["n"],
        increase_only=["n"],
        relations=["a + b + c == 1", 'if kind == "r" then big > 0'],
    )

    def model(t):
        return 3 * t.a - t.b + t.big / 1e6 + 0.2 * t.free + 0.1 * t.n.fillna(0) + 0.3 * (t.kind == "q") - 1.6

    result = sapper.audit(model, X, None, threat, methods=[method(effort=80)], time_limit=None)
    changed = result.adversarial
    assert (np.sign(model(changed)) != np.sign(model(X))).all()
    np.testing.assert_allclose(changed.a + changed.b + changed.c, 1)
    np.testing.assert_array_equal(changed.n.isna(), X.n.isna())
    assert not (changed.n < X.n).any()
    assert (changed.dtypes == X.dtypes).all()
