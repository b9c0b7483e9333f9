from itertools import product

import highspy
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.optimize import minimize
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from truth import NORMS, Grid, pipeline, table
from xgboost import XGBClassifier

import sapper
from sapper.solvers.linear import LinearSolver
from sapper.solvers.milp import Milp
from sapper.solvers.milp.program import Program

ORDER = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
TREES = {
    "tree": (lambda: pipeline(DecisionTreeClassifier(max_depth=5, random_state=0)), 3),
    "tying forest": (lambda: pipeline(RandomForestClassifier(4, random_state=0)), 2),
    "xgboost": (lambda: XGBClassifier(n_estimators=3, max_depth=3, enable_categorical=True, n_jobs=1), 3),
    "lightgbm": (lambda: LGBMClassifier(n_estimators=5, num_leaves=6, zero_as_missing=True, verbose=-1), 2),
    "regressor": (lambda: HistGradientBoostingRegressor(max_iter=4, max_depth=3, learning_rate=0.6), 0),
}


def audit(model, X, time_limit=None, **threat):
    """Without nodes, `LinearSolver` leaves relations to `Milp`. With them, the two must agree."""

    def run(*methods):
        return sapper.audit(model, X, None, sapper.Threat(**threat), methods=methods, time_limit=time_limit)

    if not isinstance(model, LogisticRegression | GaussianNB):
        return run(Milp())
    result, other = run(LinearSolver(nodes=0), Milp()), run(LinearSolver())
    assert not ((other.lower > result.upper) | (result.lower > other.upper)).any()
    return result


def by_hand(weights, bias):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = (
        np.array([weights], float),
        np.array([bias], float),
        np.arange(2),
    )
    model.feature_names_in_ = np.array(list("abc"), dtype=object)
    return model


def rows(*values, dtype=float):
    return pd.DataFrame(values, columns=list("abc"), dtype=dtype)


def assert_closed_at(result, truth, atol=0.0):
    assert result.exact.all(), result.to_frame()
    assert (result.lower <= np.asarray(truth) + atol).all()
    np.testing.assert_allclose(result.upper, truth, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", TREES)
def test_trees_with_relations_close_on_the_brute_force_answer(name, norm):
    make, n_classes = TREES[name]
    X, y = table(3, n_classes)
    X, y = X.astype({"colour": "category"}), np.unique(y, return_inverse=True)[1] if n_classes else y
    model, X, y = make().fit(X, y), X[:5], y[:5]
    goal = {"deviation": 2.0} if not n_classes else {"target": [1]} if name == "tree" else {}
    for constraints, budget in (("relations", None), ("everything", None), ("relations", 1.0)):
        grid = Grid.of(norm, constraints, budget=budget, **goal)
        result = sapper.audit(model, X, y, grid.threat(), methods=[Milp()], time_limit=None)
        grid.check(result, model.predict, X, y, closed=True)
        assert set(result.proof) <= {"solver", ""}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("norm", "truth"), [("l0", 2), ("l1", 5), ("l2", 13**0.5), ("linf", 3)])
def test_a_relation_drags_another_feature_along(norm, truth, dtype):
    result = audit(by_hand([1, 0, 0], -3), rows([0, 1, 0], dtype=dtype), norm=norm, relations=["a <= b"])
    assert_closed_at(result, truth)


@pytest.mark.parametrize(("norm", "truth"), [("l0", 2), ("l1", 1.4), ("l2", 0.7 * 2**0.5), ("linf", 0.7)])
def test_an_equality_between_continuous_features(norm, truth):
    result = audit(
        by_hand([1, 0, 0], -0.8), rows([0.1, 0.2, 0.3]), norm=norm, relations=["a + b == c"], immutable=["c"]
    )
    assert_closed_at(result, truth)


@pytest.mark.parametrize(("norm", "truth"), [("l0", 3), ("l1", 2), ("l2", 2**0.5), ("linf", 1)])
def test_strict_inequalities_on_a_continuous_feature(norm, truth):
    threat = {
        "norm": norm,
        "integer": ["a", "c"],
        "relations": ["if a > 0 then b > 0", "if b > 0 then c > 0"],
    }
    model, X = by_hand([1, 0, 0], -0.5), rows([0, 0, 0])
    assert_closed_at(audit(model, X, **threat), truth)
    assert audit(model, X, decrease_only=["b"], **threat).status == "certified"


@pytest.mark.parametrize("weights", [{}, {"b": 0}])
@pytest.mark.parametrize("norm", ["l0", "l1"])
def test_a_far_move_is_not_cut_off(norm, weights):
    X = rows([0, 1, 0], [0.5, 2, 1])
    result = audit(by_hand([1, 0, 0], -1), X, norm=norm, weights=weights, relations=["1e6 * a <= b + 5e5"])
    far = 0 if weights else 1 if norm == "l0" else 5e5 - X["b"]
    assert_closed_at(result, (1 if norm == "l0" else 1 - X["a"]) + far)


@pytest.mark.parametrize("norm", NORMS)
def test_relations_that_leave_no_evasion(norm):
    result = audit(
        by_hand([1, 0, 0], -3), rows([0, 1, 2]), norm=norm, relations=["a <= b", "b <= c"], immutable=["c"]
    )
    assert result.lower == np.inf


def test_a_row_that_breaks_a_relation_gets_a_witness_and_a_bound_without_relations():
    result = audit(by_hand([1, 0, 0], -3), rows([2, 1, 0]), norm="l1", relations=["a <= b"])
    np.testing.assert_allclose([result.lower[0], result.upper[0]], [1, 3], rtol=1e-4)


def test_very_fine_steps():
    threat = {"norm": "l1", "step": 1, "relations": ["2 * a <= b"]}
    result = audit(by_hand([1, 0, 0], -3e7 - 0.5), rows([0, 1, 0]), **threat)
    assert_closed_at(result, 9e7 + 2)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_several_margins_on_continuous_features_against_a_reference_solver(norm):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6))
    model = LogisticRegression().fit(X, (X @ rng.normal(size=(6, 5))).argmax(axis=1))
    X = X[model.predict(X) != 0][:6]
    split = np.vstack([np.eye(6), -np.eye(6)])

    def cheapest(x):
        def slack(u):
            scores = model.decision_function((x + u[:12] @ split)[None])[0]
            size = {"l1": [u[:12].sum()], "l2": [np.linalg.norm(u[:12])], "linf": u[:12]}[norm]
            return np.concatenate([scores[0] - scores[1:], u[12] - size])

        limits = {"bounds": [(0, None)] * 13, "constraints": {"type": "ineq", "fun": slack}}
        return minimize(lambda u: u[12], np.ones(13), method="SLSQP", tol=1e-10, **limits).fun

    assert_closed_at(audit(model, X, norm=norm, target=[0]), [cheapest(x) for x in X], atol=1e-7)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["bayes", "forest"])
def test_continuous_features_with_relations_against_a_fine_grid(kind, norm):
    rng = np.random.default_rng(1)
    y = np.arange(600) % 2
    X = (
        (rng.normal(size=(600, 2)) * np.array([[1, 0.4], [0.3, 1.5]])[y] + 0.7 * y[:, None])
        .round(1)
        .clip(-3, 3)
    )
    model = (GaussianNB() if kind == "bayes" else RandomForestClassifier(3, max_depth=3, random_state=0)).fit(
        X, y
    )

    def obeys(z):
        return (z[:, 1] <= z[:, 0] + 0.27) & ((z[:, 0] <= 0.5) | (z[:, 1] > 0.6))

    X, relations = X[obeys(X)][:8], ["`1` <= `0` + 0.27", "if `0` > 0.5 then `1` > 0.6"]
    result = audit(model, X, norm=norm, bounds=(-3, 3), relations=relations)
    points = np.array(list(product(np.arange(-150, 151) / 50, repeat=2)))
    points = points[obeys(points)]
    costs = np.linalg.norm(X[:, None] - points, ORDER[norm], axis=2)
    sampled = np.where(model.predict(X)[:, None] != model.predict(points), costs, np.inf).min(axis=1)
    assert result.exact.all(), result.to_frame()
    assert (result.lower <= sampled).all()
    assert (result.upper >= sampled - 0.1).all()


def test_no_time_gives_unknown():
    result = audit(
        by_hand([1, 0, 0], -3), rows([0, 1, 0]), 1e-9, norm="l1", relations=["a <= b", "b <= a + 1"], budget=4
    )
    assert result.status == "unknown"


def test_other_models_are_refused():
    with pytest.raises(sapper.InputError, match="neither linear"):
        audit(KNeighborsClassifier(1).fit([[0], [1]], [0, 1]), np.zeros((1, 1)))


def test_a_coefficient_too_small_for_the_solver_still_counts():
    program = Program()
    large, small = program.variable(), program.variable(1e9)
    program.require(large + small * 1e-12 - 1.0005)
    assert program.solve(large, np.inf).bound == pytest.approx(0.9995, abs=1e-5)


def test_a_solver_out_of_time_proves_nothing_false():
    program, rng = Program(), np.random.default_rng(0)
    flags, gains, costs = [program.flag() for _ in range(40)], rng.random(40), rng.random(40) / 20
    program.require(sum((flag * gain for flag, gain in zip(flags, gains)), flags[0] * 0) - 9)
    objective = sum((flag * cost for flag, cost in zip(flags, costs)), flags[0] * 0)
    bound, values = program.solve(objective, np.inf)
    assert program.solve(objective, 0.0).bound <= bound <= objective.at(values) <= bound * (1 + 1e-4)


def test_the_users_own_highs_may_have_other_threads():
    def own_run():
        highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("threads", 2)
        highs.addVar(0, 1)
        return highs.run().name

    assert own_run() == "kOk"
    assert_closed_at(audit(by_hand([1, 0, 0], -3), rows([0, 1, 0]), norm="l1", relations=["a <= b"]), 5)
    assert own_run() == "kOk"


def test_batches_in_parallel():
    X = rows(*([a, a + 1, 0] for a in np.linspace(-5, 1, 130)))
    result = audit(by_hand([1, 0, 0], -3), X, norm="l1", relations=["a <= b"], budget=9)
    np.testing.assert_array_equal(result.status, np.where(5 - 2 * X["a"] < 9, "evaded", "certified"))
