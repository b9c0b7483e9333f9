from itertools import combinations, product

import numpy as np
import pytest

import sapper
from sapper.attacks.query import LowdMeek, LowdMeekLine


@pytest.mark.parametrize("seed", range(8))
def test_binary_search_is_within_a_factor_of_two_at_a_local_optimum(seed):
    rng, points = np.random.default_rng(seed), np.array(list(product([0, 1], repeat=12)))
    w = rng.normal(size=12) * rng.exponential(size=12) ** (seed % 3)
    level = np.quantile(points @ w, 0.9)

    def model(Z):
        return (Z @ w > level).astype(int)

    X = points[rng.choice(len(points), 40)]
    threat = sapper.Threat("l1", bounds=(0, 1), step=1, access="labels")
    result = sapper.audit(model, X, None, threat, methods=[LowdMeek()], time_limit=None)
    truth = np.array([(points[model(points) != model(x)] != x).sum(axis=1).min() for x in X])
    assert (truth <= result.upper).all()
    assert (result.upper <= 2 * truth).all()
    assert truth.max() > 1
    for x, z in zip(X, result.adversarial):
        changed, same = np.flatnonzero(x != z), np.flatnonzero(x == z)
        flips = [[j] for j in changed] + [[*pair, j] for pair in combinations(changed, 2) for j in same]
        assert all(model(z ^ np.isin(range(12), flip)) == model(x) for flip in flips)


@pytest.mark.parametrize("epsilon", [0.1, 1e-2, 1e-4])
@pytest.mark.parametrize("n_rows", [1, 20])
def test_line_search_is_within_epsilon_under_weighted_l1(epsilon, n_rows):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(n_rows, 25)), rng.normal(size=25) * (rng.random(25) < 0.8)
    down, up = 10 ** rng.uniform(-1, 1, (2, 25))
    threat = sapper.Threat("l1", weights=dict(enumerate(zip(down, up))), access="labels")
    result = sapper.audit(lambda Z: Z @ w > 0, X, None, threat, methods=[LowdMeekLine(epsilon=epsilon)])
    truth = np.abs(X @ w) / (np.abs(w) / np.where((X @ w)[:, None] * w < 0, up, down)).max(axis=1)
    assert (truth <= result.upper * (1 + 1e-9)).all()
    assert (result.upper <= (1 + epsilon) * truth).all()
    assert result.queries.max() <= 25 * (2 + np.log2(170 / epsilon)) + 120


def test_line_search_within_bounds():
    rng = np.random.default_rng(1)
    X, w = rng.random((20, 10)), rng.uniform(0.5, 2, 10)
    score, order = (X - 0.5) @ w, np.argsort(-w)
    room = np.where(score[:, None] < 0, 1 - X, X)[:, order]
    before = (room * w[order]).cumsum(axis=1) - room * w[order]
    truth = np.clip((np.abs(score)[:, None] - before) / w[order], 0, room).sum(axis=1)
    threat = sapper.Threat("l1", bounds=(0, 1), access="labels")
    result = sapper.audit(lambda Z: (Z - 0.5) @ w > 0, X, None, threat, methods=[LowdMeekLine()])
    np.testing.assert_allclose(result.upper, truth, rtol=0.01)


@pytest.mark.parametrize("epsilon", [0, 2, "small"])
def test_bad_epsilon(epsilon):
    with pytest.raises(sapper.InputError, match="epsilon"):
        LowdMeekLine(epsilon=epsilon)
