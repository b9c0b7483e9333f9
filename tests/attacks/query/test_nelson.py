import numpy as np
import pytest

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
