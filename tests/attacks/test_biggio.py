import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.svm import SVC
from smooth_models import deviation, on_grid, on_plane
from truth import NORMS, Grid

import sapper
from sapper.attacks.biggio import Biggio, Density, descend
from sapper.problem.problem import compile_problem


@pytest.fixture(scope="module")
def blobs():
    """A linear SVM that looks at the first column, though benign rows differ in the second too."""
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal([-1, 3], 0.3, (40, 2)), rng.normal([1, 0], 0.3, (40, 2))])
    y = np.arange(80) // 40
    return SVC(kernel="linear").fit(X * [1, 0], y), X, y


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_the_density_and_its_gradient(kernel):
    model, X = on_plane("rbf")
    space = compile_problem(model, X, None, sapper.Threat(weights=[2, 0.5])).space
    density, z = Density.of(space, X[10:], kernel, 0.7), X[:10]
    gaps = np.abs(z[:, None] - X[10:]) * [2, 0.5]
    value, gradient = density.linearise(z)
    np.testing.assert_allclose(value, np.exp(-(gaps ** (2 if kernel == "rbf" else 1)).sum(2) / 0.7).mean(1))
    differences = [
        (density.linearise(z + h)[0] - density.linearise(z - h)[0]) / 2e-7 for h in 1e-7 * np.eye(2)
    ]
    np.testing.assert_allclose(gradient, np.transpose(differences), atol=1e-7)


@pytest.mark.parametrize(("norm", "dual"), [("l1", np.inf), ("l2", 2), ("linf", 1)])
def test_without_mimicry_it_spends_the_budget_in_the_best_way(norm, dual):
    X = np.random.default_rng(0).normal(size=(60, 5))
    model = SVC(kernel="linear").fit(X, X @ [3, -2, 1, 0.5, 0.2] > 0)
    result = sapper.audit(
        model, X, None, sapper.Threat(norm=norm, budget=0.7), methods=[Biggio(density_weight=0)]
    )
    before, drop = np.abs(model.decision_function(X)), 0.7 * np.linalg.norm(model.coef_[0], dual)
    evaded = result.status == "evaded"
    np.testing.assert_array_equal(evaded, before < drop)
    np.testing.assert_allclose(
        np.abs(model.decision_function(result.adversarial))[evaded], drop - before[evaded], atol=1e-4
    )


def test_budget_that_a_bound_blocks_goes_to_other_features():
    X = np.array([[0.9, 0.0], [1.0, 1.0], [0.0, 0.0]])
    model = SVC(kernel="linear", C=100).fit(X, [0, 1, 0])
    threat = sapper.Threat(norm="l2", budget=0.9, bounds=(0, 1))
    result = sapper.audit(model, np.array([[0.99, 0.0]]), [0], threat, methods=[Biggio(density_weight=0)])
    np.testing.assert_allclose(result.adversarial, [[1, np.sqrt(0.81 - 1e-4)]], atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_mimicry_ends_among_benign_rows(blobs, kernel):
    model, X, y = blobs
    threat = sapper.Threat(norm="l2", budget=5, source=[1])
    gaps = {}
    for weight, benign in ((0, None), (100, None), (101, X[:40])):
        attack = Biggio(density_weight=weight, bandwidth=4, kernel=kernel, benign=benign)
        result = sapper.audit(model, X, y, threat, methods=[attack])
        assert (result.status[40:] == "evaded").all()
        gaps[weight] = cdist(result.adversarial[40:], X[:40]).min(axis=1)
    assert max(gaps[100].max(), gaps[101].max()) < 0.3
    assert gaps[0].min() > 2


def test_the_descent_finds_the_best_objective_on_a_mesh(blobs):
    model, X, y = blobs
    problem = compile_problem(model, X, y, sapper.Threat(norm="linf"))
    z = descend(
        problem.core, problem.goal, X[40:45], y[40:45], 2.0, X[:40], Biggio(density_weight=8, bandwidth=6)
    )

    def objective(points):
        return -model.decision_function(points) + 8 * np.exp(-cdist(points, X[:40], "sqeuclidean") / 6).mean(
            1
        )

    mesh = np.stack(np.meshgrid(*[np.linspace(-2, 2, 41)] * 2), axis=-1).reshape(-1, 2)
    assert (objective(z) >= [objective(x + mesh).max() - 1e-6 for x in X[40:45]]).all()


@pytest.mark.parametrize(("norm", "name"), list(zip(NORMS, ["rbf duels", "tanh", "rbf regression", "poly"])))
def test_witnesses_are_valid_on_a_grid(norm, name):
    model, X, y = on_grid(name)
    grid = Grid.of(norm, "everything", budget=3, deviation=deviation(name))
    result = sapper.audit(model, X[:30], y[:30], grid.threat(), methods=[Biggio(benign=X[30:60].dropna())])
    truth = grid.check(result, model.predict, X[:30], y[:30], closed=False)
    assert (result.status == "evaded").sum() >= 0.5 * (truth <= 3).sum()


@pytest.mark.parametrize(
    "settings",
    [{"density_weight": -1}, {"bandwidth": 0}, {"kernel": "box"}, {"step": np.nan}, {"iterations": 0.5}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(sapper.InputError, match=f"^{next(iter(settings))}:"):
        Biggio(**settings)


def test_it_needs_a_budget_and_benign_rows_like_the_others(blobs):
    model, X, y = blobs
    with pytest.raises(sapper.InputError, match="needs a budget"):
        sapper.audit(model, X, y, methods=[Biggio()])
    for benign, message in ((X[:, :1], "columns of X"), (X * [1, np.nan], "missing cell")):
        with pytest.raises(sapper.InputError, match=f"benign: .*{message}"):
            sapper.audit(model, X, y, sapper.Threat(budget=1), methods=[Biggio(benign=benign)])
