import time
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from truth import CONSTRAINTS, NORMS, Grid, pipeline, table

import sapper
from sapper.solvers.exhaustive import Exhaustive


def audit(model, X, threat, y=None, most=50_000, time_limit=None):
    return sapper.audit(model, X, y, threat, methods=[Exhaustive(most=most)], time_limit=time_limit)


@pytest.fixture(scope="module")
def neighbours():
    X, y = table(0, n_classes=3)
    return pipeline(KNeighborsClassifier(algorithm="kd_tree")).fit(X, y), X[:12], y[:12]


@pytest.mark.parametrize("constraints", CONSTRAINTS)
@pytest.mark.parametrize("norm", NORMS)
def test_closes_an_opaque_model(neighbours, norm, constraints):
    model, X, y = neighbours
    grid = Grid.of(norm, constraints)
    grid.check(audit(model, X, grid.threat(), y), model.predict, X, y, closed=True)


@pytest.mark.parametrize("more", [{"budget": 1.0}, {"budget": 0.0}, {"target": ["class 2"]}])
@pytest.mark.parametrize("norm", NORMS)
def test_closes_budgets_and_targets(neighbours, norm, more):
    model, X, y = neighbours
    grid = Grid.of(norm, "everything", **more)
    grid.check(audit(model, X, grid.threat(), y), model.predict, X, y, closed=True)


@pytest.mark.parametrize(
    ("estimator", "n_classes"),
    [(SVC(), 3), (MLPClassifier((8,), max_iter=60, random_state=0), 2), (KNeighborsRegressor(), 0)],
)
def test_closes_other_kinds(estimator, n_classes):
    X, y = table(1, n_classes)
    model, X, y = pipeline(estimator).fit(X, y), X[:12], y[:12]
    grid = Grid.of("l2", "everything", deviation=None if n_classes else 1.5)
    grid.check(audit(model, X, grid.threat(), y), model.predict, X, y, closed=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cut_off_listing_is_sound_on_random_truth_tables(norm, dtype):
    rng, points = np.random.default_rng(0), np.array(list(product(range(6), repeat=4)))
    order, beyond_a_step = {"l0": 1, "l1": 1, "l2": 2, "linf": np.inf}[norm], 0
    for most in [1, 2, 3, 7, 20, 100, 300, 2000]:
        labels = (rng.random((6,) * 4) < 0.01).astype(int)
        X = points[labels.ravel() == 0][rng.choice(1000, 10)]
        down, up = rng.choice([0, 0.5, 1, 1.7, 2], (2, 4), p=[0.08, 0.23, 0.23, 0.23, 0.23])
        threat = sapper.Threat(norm, bounds=(0, 0.5), step=0.1, weights=dict(enumerate(zip(down, up))))
        result = audit(
            lambda Z, labels=labels: labels[tuple(np.rint(Z * 10).astype(int).T)],
            (X / 10).astype(dtype),
            threat,
            most=most,
        )
        change = (points[labels.ravel() == 1] - X[:, None]) / 10
        sizes = np.where(change > 0, up, down) * (change != 0 if norm == "l0" else np.abs(change))
        truth = np.linalg.norm(sizes, order, axis=2).min(axis=1)
        assert (result.lower <= truth * (1 + 1e-9)).all()
        assert (result.upper >= truth * (1 - 1e-9)).all()
        assert most < len(points) or result.exact.all()
        beyond_a_step += (result.lower[~result.exact] > 0.05).sum()
    assert beyond_a_step


def over_three(Z):
    return (Z.sum(axis=1) > 3).astype(int)


def test_open_bounds():
    result = audit(over_three, np.zeros((1, 2)), sapper.Threat("l1", integer=[0, 1]))
    assert result.exact[0]
    assert result.upper[0] == 4


def test_gives_up_quickly_with_a_bound():
    seen = []

    def model(Z):
        seen.append(len(Z))
        return (Z.sum(axis=1) > 50).astype(int)

    started = time.process_time()
    result = audit(model, np.zeros((10, 60)), sapper.Threat("l1", step=1))
    assert time.process_time() - started < 3
    assert sum(seen) < 10 * 400
    assert (result.status == "unknown").all()
    np.testing.assert_allclose(result.lower, 2)


def test_no_time_no_proof():
    result = audit(over_three, np.zeros((3, 2)), sapper.Threat("l1", 2, step=1), time_limit=0)
    assert (result.status == "unknown").all()


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_refused_point_spoils_the_proof(fault):
    def model(Z):
        bad = (Z == [1, 0]).all(axis=1)
        if bad.any() and fault == "raises":
            raise ValueError("not this one")
        return np.where(bad, np.nan, Z.sum(axis=1) - 30.5)

    result = audit(model, np.array([[0.0, 0], [9, 9]]), sapper.Threat("l1", 2, step=1))
    assert result.status.tolist() == ["unknown", "certified"]
    assert result.lower[0] == 0


@pytest.mark.parametrize("scores", [True, False])
def test_a_random_model_gets_no_proof(scores):
    rng = np.random.default_rng(0)

    def model(Z):
        logit = Z.sum(axis=1) - 4 + rng.normal(0, 0.3, len(Z))
        return logit if scores else (logit > 0).astype(int)

    result = audit(model, np.zeros((4, 2)), sapper.Threat("l1", step=1))
    assert (result.lower == 0).all()


def test_a_row_that_breaks_a_relation_gets_no_proof():
    X = pd.DataFrame({"a": [1, 0], "b": [0, 0]})
    threat = sapper.Threat("l1", 1, integer=["a", "b"], relations=["a <= b"])
    assert audit(over_three, X, threat).status.tolist() == ["unknown", "certified"]


@pytest.mark.parametrize("threat", [sapper.Threat(integer=[0]), sapper.Threat(step=1, access="labels")])
def test_refuses_what_it_cannot_list(threat):
    with pytest.raises(sapper.InputError, match="Exhaustive does not apply"):
        audit(over_three, np.zeros((1, 2)), threat)
