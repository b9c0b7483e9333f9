"""The Stackelberg learners, against games in which a general optimiser finds each reply."""

import pickle

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import check_estimator

import sapper
from sapper.hardening import StackelbergClassifier, StackelbergRegressor
from sapper.tasks import steer_regression


def rows(n=20, d=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return X, X @ np.linspace(2, -1, d) + 0.5 * rng.normal(size=n) + 0.3


def classifier_game(v, X, y, penalty):
    """The learner's objective. The adversary's problem is convex and is solved over all its cells."""
    w, b, spam = v[:-1], v[-1], X[y]

    def adversary(move):
        scores = (spam + move.reshape(spam.shape)) @ w + b
        gradient = np.outer(1 / (1 + np.exp(-scores)), w).ravel() + 2 * penalty * move
        return np.logaddexp(0, scores).sum() + penalty * move @ move, gradient

    move = optimize.minimize(adversary, np.zeros(spam.size), jac=True, method="L-BFGS-B", tol=1e-14).x
    after = (spam + move.reshape(spam.shape)) @ w + b
    return np.logaddexp(0, -after).sum() + np.logaddexp(0, X[~y] @ w + b).sum() + 0.5 * w @ w


@pytest.mark.parametrize("penalty", [0.1, 2])
def test_the_classifier_reaches_the_optimum_of_the_game(penalty):
    X, score = rows()
    y = score > 0
    model = StackelbergClassifier(penalty).fit(X, y)
    best = optimize.minimize(classifier_game, np.zeros(3), (X, y, penalty), "Nelder-Mead", tol=1e-4)
    assert model.objective_ == pytest.approx(best.fun, rel=1e-6)
    assert [*model.coef_[0], *model.intercept_] == pytest.approx(best.x, abs=5e-3)


@pytest.mark.parametrize("penalty", [0.3, 30])
@pytest.mark.parametrize("by_row", [False, True])
def test_the_regressor_reaches_the_best_of_many_starts(penalty, by_row):
    X, y = rows()
    targets = y + np.linspace(1, 2, len(y)) if by_row else None

    def game(v):
        moved = steer_regression(X, v[:-1], targets if by_row else 1, intercept=v[-1], penalty=penalty)
        return ((moved @ v[:-1] + v[-1] - y) ** 2).sum() + 0.1 * v[:-1] @ v[:-1]

    model = StackelbergRegressor(1, penalty, 0.1).fit(X, y, targets=targets)
    starts = np.random.default_rng(0).normal(size=(8, 3)) * np.geomspace(0.1, 20, 8)[:, None]
    assert game(np.append(model.coef_, model.intercept_)) == pytest.approx(model.objective_)
    assert model.objective_ <= min(optimize.minimize(game, start).fun for start in starts) * (1 + 1e-6)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_a_powerless_adversary_leaves_the_plain_models_in_any_units(container):
    X, y = rows(60, 3)
    X = X * [0.01, 1, 1e4] + [0, 100, 0]
    ours = StackelbergRegressor(penalty=1e14).fit(container(X), y)
    assert ours.predict(X) == pytest.approx(Ridge(solver="svd").fit(X, y).predict(X), abs=1e-5)
    ours = StackelbergClassifier(penalty=1e14).fit(container(X), y > 0)
    plain = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y > 0)
    assert ours.predict_proba(X) == pytest.approx(plain.predict_proba(X), abs=1e-5)


def test_both_are_audited_exactly_and_deploy_without_sapper():
    X, y = rows()
    for model, threat in (
        (StackelbergClassifier().fit(X, np.where(y > 0, "spam", "ham")), sapper.Threat("l2")),
        (StackelbergRegressor().fit(X, y), sapper.Threat("l2", deviation=1)),
    ):
        assert sapper.audit(model, X, None, threat, time_limit=10).exact.all()
        assert b"sapper" not in pickle.dumps(model.to_sklearn())
        assert (model.to_sklearn().predict(X) == model.predict(X)).all()


def test_bad_settings():
    X, y = rows()
    with pytest.raises(sapper.InputError, match="penalty"):
        StackelbergClassifier(penalty=0).fit(X, y > 0)
    with pytest.raises(sapper.InputError, match="targets"):
        StackelbergRegressor().fit(X, y, targets=[1, 2])


@pytest.mark.parametrize("learner", [StackelbergClassifier, StackelbergRegressor])
def test_scikit_learn_checks(learner):
    check_estimator(learner(), on_skip=None)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("learner", [StackelbergClassifier, StackelbergRegressor])
def test_blocks_of_rows_add_up_to_the_same_fit(learner, container, monkeypatch):
    X, y = rows(50, 3)
    data = container(X), y > 0 if learner is StackelbergClassifier else y, np.linspace(0.5, 2, 50)
    whole = learner().fit(*data)
    monkeypatch.setattr("sapper.hardening.stackelberg._BLOCK", 16)
    np.testing.assert_allclose(learner().fit(*data).coef_, whole.coef_, atol=1e-6)
