import numpy as np
import pytest
from scipy.optimize import minimize

import sapper
from sapper.attacks.query import Nelson


def check(outside, X, prices, truth, epsilon):
    threat = sapper.Threat("l1", weights=prices, access="labels")
    result = sapper.audit(outside, X, None, threat, methods=[Nelson(epsilon=epsilon)], time_limit=None)
    assert (truth <= result.upper * (1 + 1e-9)).all()
    assert (result.upper <= (1 + epsilon) * truth).all()
    assert (result.lower == 0).all()
    assert result.queries.mean() < 7 * X.shape[1] + 6 * np.log2(16 / epsilon)


@pytest.mark.parametrize("epsilon", [0.2, 1e-2, 1e-5])
def test_leaves_a_polytope_by_its_nearest_face(epsilon):
    rng = np.random.default_rng(0)
    faces, X, prices = rng.normal(size=(12, 30)), rng.normal(0, 0.03, (30, 30)), rng.uniform(0.2, 5, 30)
    truth = ((1 - X @ faces.T) / np.abs(faces / prices).max(axis=1)).min(axis=1)
    check(lambda Z: (Z @ faces.T > 1).any(axis=1), X, prices, truth, epsilon)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_leaves_a_ball(scale):
    rng = np.random.default_rng(1)
    X, prices = rng.normal(0, 0.1, (30, 20)) * scale, rng.uniform(0.5, 2, 20)
    others = (X**2).sum(axis=1, keepdims=True) - X**2
    truth = (prices * (np.sqrt(scale**2 - others) - np.abs(X))).min(axis=1)
    check(lambda Z: np.linalg.norm(Z, axis=1) > scale, X, prices, truth, 0.01)


def enter(inside, X, example, truth, epsilon=0.01, **threat):
    """Audit rows outside a convex set, given one point in it."""
    result = sapper.audit(
        inside,
        np.vstack([X, example]),
        None,
        sapper.Threat(access="labels", source=[False], **threat),
        methods=[Nelson(convex="evasions", epsilon=epsilon)],
        time_limit=None,
    )
    ratio = result.upper[:-1] / truth
    assert ratio.min() >= 1 - 1e-6
    assert ratio.max() <= 1 + epsilon
    assert (result.lower[:-1] == 0).all()
    assert result.queries.max() < 50_000  # it stopped by itself


@pytest.mark.parametrize(("scale", "epsilon"), [(1e-6, 0.1), (1e6, 1e-4)])
def test_enters_a_ball(scale, epsilon):
    X = np.random.default_rng(0).normal(0, 3, (8, 3)) * scale
    truth, example = np.linalg.norm(X, axis=1) - scale, np.array([0.99 * scale, 0, 0])
    enter(lambda Z: np.linalg.norm(Z, axis=1) < scale, X, example, truth, epsilon, norm="l2")


def least_cost(slack, x, down, up, norm):
    """By SLSQP, over a point, a bound on each feature's cost, and a bound on those."""
    total = {"l1": lambda v: v[4:8].sum(), "l2": lambda v: np.linalg.norm(v[4:8]), "linf": lambda v: v[8]}

    def slacks(v):
        z, costs = v[:4], v[4:8]
        return np.r_[slack(z[None])[0], z + 0.2, costs - up * (z - x), costs - down * (x - z), v[8] - costs]

    found = minimize(
        total[norm], np.repeat([0, 20], [4, 5]), constraints={"type": "ineq", "fun": slacks}, tol=1e-8
    )
    assert found.success
    return found.fun


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
@pytest.mark.parametrize("body", ["ellipsoid", "polytope"])
def test_enters_where_a_convex_solver_does(body, norm):
    rng = np.random.default_rng(2)
    X, (down, up) = rng.uniform(-0.2, 6, (5, 4)), rng.uniform(0.3, 3, (2, 4))
    axes, faces = np.linalg.qr(rng.normal(size=(4, 4)))[0] * [0.5, 1, 5, 50], rng.normal(size=(4, 14))

    def slack(Z):
        return 1 - (((Z @ axes) ** 2).sum(axis=1, keepdims=True) if body == "ellipsoid" else Z @ faces)

    truth = [least_cost(slack, x, down, up, norm) for x in X]
    threat = {"norm": norm, "weights": dict(enumerate(zip(down, up))), "bounds": (-0.2, None)}
    enter(lambda Z: (slack(Z) > 0).all(axis=1), X, np.zeros(4), truth, **threat)


def test_bad_convex():
    with pytest.raises(sapper.InputError, match="convex"):
        Nelson(convex="both")
