from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import BernoulliNB, CategoricalNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from truth import CONSTRAINTS, NORMS, Grid, pipeline, table

import sapper
from sapper.solvers.linear import LinearSolver
from sapper.solvers.milp import Milp

DUAL = {"l1": np.inf, "l2": 2, "linf": 1}
MODELS = {
    "logistic": (lambda: pipeline(LogisticRegression()), 2),
    "softmax": (lambda: pipeline(LogisticRegression()), 3),
    "svc2": (lambda: pipeline(SVC(kernel="linear")), 2),
    "svc3": (lambda: pipeline(SVC(kernel="linear")), 3),
    "svc4": (lambda: pipeline(SVC(kernel="linear")), 4),
    "gaussian": (lambda: pipeline(GaussianNB()), 3),
    "multinomial": (lambda: pipeline(MultinomialNB(), MinMaxScaler), 2),
    "complement": (lambda: pipeline(ComplementNB(), MinMaxScaler), 3),
    "bernoulli": (lambda: pipeline(BernoulliNB()), 2),
    "categorical": (
        lambda: make_pipeline(ColumnTransformer([("codes", OrdinalEncoder(), ["colour"])]), CategoricalNB()),
        2,
    ),
    "ridge": (lambda: pipeline(Ridge()), 0),
}


def audit(model, X, y=None, methods=None, **threat):
    return sapper.audit(model, X, y, sapper.Threat(**threat), methods=methods or [LinearSolver()], n_jobs=1)


def by_hand(weights, bias, dtype=np.float64):
    model = LogisticRegression()
    model.coef_, model.intercept_ = np.atleast_2d(weights).astype(dtype), np.atleast_1d(bias).astype(dtype)
    model.classes_ = np.arange(max(len(model.coef_), 2))
    return model


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    make, n_classes = MODELS[request.param]
    X, y = table(1, n_classes)
    return request.param, make().fit(X, y), X[:6], y[:6]


@pytest.mark.parametrize("norm", NORMS)
def test_grids_close_on_the_brute_force_answer(fitted, norm):
    name, model, X, y = fitted
    for constraints in CONSTRAINTS:
        grid = Grid.of(norm, constraints, deviation=2.0 if name == "ridge" else None)
        methods = [LinearSolver()] * (name != "bernoulli")  # which is read as stumps
        methods += [Milp()] * (bool(grid.relations) or name in ("svc3", "svc4", "bernoulli"))
        result = sapper.audit(model, X, y, grid.threat(), methods=methods, time_limit=None)
        grid.check(result, model.predict, X, y, closed=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["softmax", "svc4", "gaussian"])
def test_targets_and_budgets(name, norm):
    make, n_classes = MODELS[name]
    X, y = table(2, n_classes)
    model, X, y = make().fit(X, y), X[:10], y[:10]
    for constraints, budget in (("prices", None), ("relations", 1.0), ("plain", 2.0)):
        grid = Grid.of(norm, constraints, target=["class 1"], budget=budget)
        for methods in ([LinearSolver()], [LinearSolver(), Milp()]):
            result = sapper.audit(model, X, y, grid.threat(), methods=methods, time_limit=None)
            grid.check(result, model.predict, X, y, closed=len(methods) == 2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("norm", DUAL)
def test_the_distance_to_a_plane(norm, dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(400, 20)) + 30).astype(dtype)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, X[:, 0] + X[:, 1] > X[:, 2] + 30)
    weights = model[1].coef_[0] / model[0].scale_
    X[0] -= model.decision_function(X[:1]) * weights / (weights @ weights)  # right on the boundary
    truth = np.abs(model.decision_function(X)) / np.linalg.norm(weights, DUAL[norm])
    result = audit(model, X, norm=norm)
    assert result.exact.all()
    assert (model.predict(result.adversarial) != model.predict(X))[1:].all()
    slack = 1e-9 if dtype == np.float64 else 2e-2
    np.testing.assert_allclose([result.lower, result.upper], [truth, truth], atol=slack)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_round_coefficients_tie_exactly(norm, n_classes, dtype):
    points = np.array(list(product(range(4), repeat=3)), dtype=dtype)
    precision = np.float32 if dtype == np.float32 else np.float64
    weights = ([1, 1, -0.5], -3) if n_classes == 2 else ([[0, 1, 0], [1, 0, 1], [2, -1, 0]], [1, -1, 0])
    model = by_hand(*weights, precision)
    result, labels = audit(model, points, norm=norm, bounds=(0, 3), step=1), model.predict(points)
    change = np.abs(points[:, None] - points).astype(float)
    costs = np.linalg.norm(change, {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}[norm], axis=2)
    truth = np.where(labels[:, None] != labels, costs, np.inf).min(axis=1)
    assert result.exact.all()
    np.testing.assert_allclose([result.lower, result.upper], [truth, truth], rtol=1e-9)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("step", [None, 0.5])
def test_bounds_that_reach_the_tie_and_no_further(norm, step):
    X = np.array([[0.0, 0.5]])
    assert audit(by_hand([1, 1], -2), X, norm=norm, bounds=(0, 1), step=step).status == "certified"
    result = audit(by_hand([-1, -1], 2), X, norm=norm, bounds=(0, 1), step=step)
    assert result.exact.all()
    np.testing.assert_array_equal(result.adversarial, [[1, 1]])


def test_a_tie_that_takes_another_feature_or_step_to_pass():
    X = np.zeros((1, 2))
    result = audit(by_hand([1, 1], -1), X, norm="l0", bounds=(0, 1))
    np.testing.assert_allclose([result.lower, result.upper], 2)
    result = audit(by_hand([1, 1], -3), X, norm="l1", bounds={1: (0, 1)}, integer=[0], weights={1: 0.1})
    np.testing.assert_allclose([result.lower, result.upper], 3)


def test_a_tie_that_rounding_decides_is_left_to_the_referee():
    points = np.array(list(product(range(5), repeat=2)), dtype=float)
    model = by_hand([0.1, 0.2], -0.6)
    labels = model.predict(points)
    truth = np.where(labels[:, None] != labels, np.abs(points[:, None] - points).sum(axis=2), np.inf).min(
        axis=1
    )
    result = audit(model, points, methods=[LinearSolver(), Milp()], norm="l1", bounds=(0, 4), step=1)
    np.testing.assert_allclose([result.lower, result.upper], [truth, truth], rtol=1e-4)


def test_a_locked_feature_and_a_flag():
    model, X = by_hand([1, 1], -1), np.array([[0.4, 0.4]])
    assert audit(model, X, norm="linf", budget=0.15, immutable=[0]).status == "certified"
    assert audit(model, X, norm="linf", budget=0.15).status == "evaded"
    model, X = by_hand([1], -0.3), np.zeros((1, 1))
    assert audit(model, X, norm="linf", budget=0.5, integer=[0], bounds=(0, 1)).status == "certified"
    assert audit(model, X, norm="linf", budget=1, integer=[0], bounds=(0, 1)).adversarial == 1


def test_minimum_cost_camouflage_of_naive_bayes():
    """Dalvi et al.: flip words at their own prices until the log odds change sign."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    X = (rng.random((200, 10)) < rng.uniform(0.1, 0.9, (2, 10))[y]).astype(float)
    model, prices = BernoulliNB(binarize=None).fit(X, y), rng.uniform(1, 5, 10)
    points, spam = np.array(list(product([0.0, 1.0], repeat=10))), X[model.predict(X) == 1]
    truth = ((spam[:, None] != points[model.predict(points) == 0]) @ prices).min(axis=1)
    result = audit(model, spam, norm="l0", bounds=(0, 1), step=1, weights=prices)
    np.testing.assert_allclose([result.lower, result.upper], [truth, truth], rtol=2e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_gaussian_naive_bayes_on_continuous_features(norm):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    X = rng.normal(size=(200, 2)) * np.array([[1, 0.4], [0.3, 1.5]])[y] + 0.7 * y[:, None]
    model, X = GaussianNB().fit(X, y), X[:30].round(1)
    result = audit(model, X, norm=norm)
    points = np.stack(np.meshgrid(*[np.arange(-120, 121) / 20] * 2), axis=-1).reshape(-1, 2)
    costs = np.linalg.norm(X[:, None] - points, {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}[norm], axis=2)
    sampled = np.where(model.predict(X)[:, None] != model.predict(points), costs, np.inf).min(axis=1)
    assert result.exact.all()
    assert (result.lower <= sampled).all()
    assert (result.upper >= sampled - 0.1).all()


def test_wide_sparse_counts():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40, 5000), density=0.005, rng=rng, format="csr").ceil()
    model = MultinomialNB().fit(X, np.arange(40) % 2)
    result = audit(model, X[:6], norm="l1", bounds=(0, None), step=1, increase_only=range(5000))
    odds, margin = (
        np.diff(model.feature_log_prob_, axis=0),
        np.diff(model.predict_joint_log_proba(X[:6]))[:, 0],
    )
    np.testing.assert_allclose(result.upper, np.ceil(margin / np.where(margin > 0, -odds.min(), -odds.max())))
    assert result.exact.all()
    assert sparse.issparse(result.adversarial)


def test_missing_cells_stay_missing():
    X = pd.DataFrame({"a": [np.nan, 0, 1, 2], "b": [0.0, 0, 1, 2]})
    model = make_pipeline(SimpleImputer(), LogisticRegression()).fit(X, [0, 0, 1, 1])
    result = audit(model, X, norm="l2")
    assert result.exact.all()
    assert np.isnan(result.adversarial["a"][0])
    assert result.upper[0] == pytest.approx(abs(model.decision_function(X)[0] / model[1].coef_[0, 1]))


def test_other_models_and_black_boxes_are_refused():
    X, y = np.array([[0.0], [1.0]]), [0, 1]
    with pytest.raises(sapper.InputError, match="not linear"):
        audit(DecisionTreeClassifier().fit(X, y), X)
    with pytest.raises(sapper.InputError, match="white-box"):
        audit(LogisticRegression().fit(X, y), X, access="labels")
