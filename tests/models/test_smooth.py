import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from smooth_models import MODELS, QUICK, deviation, methods, on_grid, on_plane
from truth import pipeline, table

import sapper
from sapper.models.activations import ACTIVATIONS, power
from sapper.problem.problem import compile_problem


def opened(model, X, **threat):
    problem = compile_problem(model, X, None, sapper.Threat(**threat))
    assert problem.core is not None, problem.model.obstacle
    return problem, problem.space.codec.encode(slice(0, X.shape[0]))


def check_gradient(core, z):
    rng = np.random.default_rng(0)
    lifted = core.space.lift(z[:10])
    direction = rng.normal(size=(10, len(core.bias)))
    differences = [
        ((core.linearise(lifted + h)[0] - core.linearise(lifted - h)[0]) * direction).sum(axis=1) / 2e-6
        for h in 1e-6 * np.eye(lifted.shape[1])
    ]
    gradient = core.linearise(lifted)[1](direction)
    np.testing.assert_allclose(gradient, np.transpose(differences), rtol=1e-5, atol=1e-6)
    assert np.abs(gradient).max() > 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_a_core_predicts_like_its_pipeline_and_has_the_right_gradient(name):
    model, X, _ = on_grid(name)
    problem, z = opened(model, X, deviation=deviation(name))
    np.testing.assert_allclose(
        problem.core.rule.decide(problem.core.scores(z)), problem.predicted, atol=1e-10
    )
    assert problem.core.error(z).max() < 1e-6
    check_gradient(problem.core, z)


@pytest.mark.parametrize("estimator", [LogisticRegression(), GaussianNB()])
def test_linear_cores_have_the_right_gradient(estimator):
    X, y = table(0, 3)
    problem, z = opened(pipeline(estimator).fit(X, y), X)
    check_gradient(problem.core, z)


def test_poisson_regression_ends_in_an_exponential():
    if "loss" not in MLPRegressor().get_params():
        pytest.skip("this scikit-learn has no Poisson loss")
    X = on_plane("relu")[1]
    model = MLPRegressor(loss="poisson", hidden_layer_sizes=(5,), **QUICK).fit(X, np.exp(X[:, 0]))
    problem, z = opened(model, X, deviation=0.5)
    np.testing.assert_allclose(problem.core.scores(z)[:, 1], model.predict(X))
    check_gradient(problem.core, z)
    result = sapper.audit(model, X[:20], None, sapper.Threat(deviation=0.5), methods=methods("relu"))
    assert np.median(result.lower / result.upper) > 0.5


@pytest.mark.parametrize("name", ["rbf regression", "poly regression", "relu regression"])
def test_the_error_covers_single_precision(name):
    X = (np.random.default_rng(0).normal(size=(400, 6)) + 300).astype(np.float32)
    model = make_pipeline(StandardScaler(), PCA(4), clone(MODELS[name][0])).fit(X[:100], X[:100, 0] - 300)
    problem, z = opened(model, X, deviation=1)
    missed = np.abs(problem.core.scores(z)[:, 1] - model.predict(X))
    assert missed.max() > 1e-8
    assert (missed <= problem.core.error(z)[:, 1]).all()


@pytest.mark.parametrize("name", ["rbf duels", "poly", "relu"])
def test_sparse_rows(name):
    X = sparse.csr_matrix(sparse.random_array((90, 12), density=0.4, random_state=0))
    model = clone(MODELS[name][0]).fit(X, X[:, :3].toarray().argmax(axis=1))
    result = sapper.audit(model, X[:15], None, sapper.Threat(bounds=(0, 1)), methods=methods(name))
    assert (model.predict(result.adversarial) != model.predict(X[:15])).all()
    assert (result.lower > 0.1 * result.upper).all()


@pytest.mark.parametrize(("name", "level"), [("rbf", 0.6), ("poly", -0.5), ("relu", 0.9)])
def test_a_threshold_moves_the_boundary(name, level):
    inner, X = on_plane(name)
    model = FixedThresholdClassifier(clone(inner), threshold=level).fit(X, inner.predict(X))
    problem, z = opened(model, X)
    assert (model.predict(X) != model.estimator_.predict(X)).any()
    np.testing.assert_array_equal(problem.core.rule.decide(problem.core.scores(z)), model.predict(X))
    result = sapper.audit(model, X[:20], methods=methods(name))
    assert (result.status == "evaded").all()


def test_duels_follow_predict_and_not_the_decision_function():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    model = SVC(C=30).fit(X[:120], rng.integers(6, size=120))
    problem, z = opened(model, X)
    assert (model.decision_function(X).argmax(axis=1) != model.predict(X)).any()
    np.testing.assert_array_equal(problem.core.rule.decide(problem.core.scores(z)), model.predict(X))


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (SVC(break_ties=True), "break_ties"),
        (SVC(kernel=lambda a, b: a @ b.T), "kernel"),
        (CalibratedClassifierCV(SVC(), cv=2), "cannot see inside"),
    ],
)
def test_what_cannot_be_read_says_why(model, why):
    X = on_plane("rbf")[1]
    problem = compile_problem(model.fit(X, np.arange(len(X)) % 3), X, None, sapper.Threat())
    assert problem.core is None
    assert why in problem.model.obstacle


@pytest.mark.parametrize("activation", [*ACTIVATIONS.values(), *map(power, range(6))], ids=lambda a: a.name)
def test_a_band_is_the_exact_range_around_a_line(activation):
    rng = np.random.default_rng(0)
    (low, high), slope = np.sort(rng.uniform(-3, 3, (2, 300)), axis=0), rng.uniform(-1, 2, 300) ** 3
    t = np.linspace(low, high, 2001)
    heights = activation.value(t) - slope * t
    least, most = activation.band(low, high, slope)
    assert (least <= heights + 1e-12).all()
    assert (most >= heights - 1e-12).all()
    np.testing.assert_allclose([least, most], [heights.min(axis=0), heights.max(axis=0)], atol=0.02)
