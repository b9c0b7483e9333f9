from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression

from sapper import InputError
from sapper.sanitizing import RobustSubspace, TrimmedPCR, subspace


def gap(basis, other):
    """The distance between the projections on two spans."""
    return np.abs(np.linalg.pinv(basis) @ basis - np.linalg.pinv(other) @ other).max()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_noisy_recovery_matches_exhaustive_search(seed, center):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(10, 2)) @ rng.normal(size=(2, 4)) + rng.normal(0, 0.1, (10, 4))
    X[:2] = rng.normal(0, 3, (2, 4))

    def residual(rows):
        return (np.linalg.svd(X[rows] - center * X[rows].mean(axis=0))[1][2:] ** 2).sum()

    best = min(map(list, combinations(range(10), 8)), key=residual)
    found = RobustSubspace(2, 0.2, center=center, n_init=20).fit(X)
    assert np.flatnonzero(found.inlier_mask_).tolist() == best
    assert found.scores_[best].sum() == pytest.approx(residual(best))


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_recovery_is_exact_one_row_below_the_threshold(container, scale):
    """Of 20 clean rows 12 lie in a plane, and the poison joins them in a false subspace: 7 + 12 < 20."""
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(3, 8))
    clean = rng.normal(size=(20, 3)) * np.where(np.arange(20)[:, None] < 12, [1, 1, 0], 1) @ basis
    false = np.vstack([basis[:2], rng.normal(size=8)])
    X = np.vstack([scale * rng.normal(size=(7, 3)) @ false, clean])
    found = RobustSubspace(3, 7 / 27, noise=False).fit(container(X))
    assert gap(found.components_, basis) < 1e-9
    assert found.inlier_mask_.tolist() == [False] * 7 + [True] * 20


def test_noise_free_recovery_lets_clean_rows_back_in_and_refuses_noise():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(6, 30))
    X = 5 + rng.normal(size=(200, 6)) @ basis
    X[:60] = rng.normal(size=(60, 6)) @ rng.normal(size=(6, 30))
    found = RobustSubspace(6, 0.4, noise=False, center=True).fit(X)
    assert gap(found.components_, basis) < 1e-9
    assert found.inlier_mask_.sum() == 140
    assert np.allclose(found.transform(X[60:]) @ found.components_ + found.mean_, X[60:])
    with pytest.raises(InputError, match="found no 160 rows of rank 6"):
        RobustSubspace(6, noise=False, n_init=1, max_trials=5).fit(X + rng.normal(0, 0.01, X.shape))


def test_sparse_rows_give_the_dense_subspace():
    X = sparse.random(60, 20, density=0.3, format="csr", random_state=0)
    dense, thin = (RobustSubspace(2, center=True, n_init=1).fit(rows) for rows in (X.toarray(), X))
    assert gap(dense.components_, thin.components_) < 1e-8


def test_trimmed_pcr_matches_exhaustive_search_and_finds_the_true_weights():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(5, 2)))[0].T
    X, w = rng.normal(size=(12, 2)) @ basis, np.array([2.0, -1.0]) @ basis
    y = X @ w + rng.normal(0, 0.01, 12)
    X[:2], y[:3] = rng.normal(0, 3, (2, 5)), [30, -20, 9]  # two rows leave the subspace, and one only lies
    fits = {rows: np.linalg.lstsq(X[rows,] @ basis.T, y[rows,]) for rows in combinations(range(12), 9)}
    best = min(fits, key=lambda rows: fits[rows][1][0])
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = TrimmedPCR(LinearRegression(fit_intercept=False), 2, 0.25, noise=False).fit(frame, y)
    assert tuple(np.flatnonzero(model.inlier_mask_)) == best == tuple(range(3, 12))
    assert np.allclose(model.coef_, fits[best][0] @ basis)
    assert np.allclose(model.coef_, w, atol=0.02)
    assert np.allclose(model.to_sklearn().predict(frame), X @ model.coef_ + model.intercept_)


def test_more_rows_take_no_more_steps(monkeypatch):
    sizes, fit = [], subspace._subspace
    monkeypatch.setattr(subspace, "_subspace", lambda X, *rest: sizes.append(len(X)) or fit(X, *rest))
    for n in (200, 10_000):
        RobustSubspace(3).fit(np.random.default_rng(0).random((n, 10)))
    assert sizes.count(8000) < 1.5 * sizes.count(160)
