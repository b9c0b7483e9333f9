import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from truth import Grid, pipeline, table

import sapper
from sapper.attacks.surrogate import Surrogate, learn_by_queries
from sapper.problem.problem import compile_problem

W = np.array([2.0, -1.0, 0.5, 1.0, -1.5])
POOL = np.random.default_rng(0).normal(size=(400, 5))
LABELS = (POOL @ W > 0.5).astype(int)


def logit(rows):
    return rows @ W - 0.5


def problem(model=logit, X=POOL[:20], **threat):
    return compile_problem(model, X, None, sapper.Threat(**threat))


def error(model):
    """How far a linear model's boundary is turned from the true one."""
    return np.linalg.norm(model.coef_[0] / np.linalg.norm(model.coef_) - W / np.linalg.norm(W))


def test_scores_give_away_a_logistic_model():
    surrogate = Surrogate(POOL, learner=LogisticRegression(C=1e9, tol=1e-10), queries=30)
    model = surrogate.fit(problem(access="scores"), 1000).model
    np.testing.assert_allclose([*model.coef_[0], *model.intercept_], [*W, -0.5], atol=1e-4)


def test_tiny_scores_teach_as_well_as_logits():
    opened = problem(lambda rows: 1e-3 * (logit(rows) - 2), access="scores")
    model = Surrogate(POOL, queries=200).fit(opened, 200).model
    assert np.mean(model.predict(POOL) == (logit(POOL) > 2)) > 0.97


def test_label_access_hides_the_scores():
    surrogate = Surrogate(POOL, learner=LogisticRegression(), queries=50)
    soft, hard = (
        surrogate.fit(problem(model, access="labels"), 50).model for model in (logit, lambda X: 9 * logit(X))
    )
    np.testing.assert_array_equal(soft.coef_, hard.coef_)


def test_boundary_queries_teach_more_than_as_many_rows_and_all_are_counted():
    asked, errors = [], {0: [], 5: []}

    def query(points):
        asked.append(len(points))
        return pd.DataFrame({"no": logit(points) <= 0, "yes": logit(points) > 0}, dtype=float)

    for rounds, found in errors.items():
        for seed in range(4):
            asked.clear()
            rng = np.random.default_rng(seed)
            fitted = learn_by_queries(
                LogisticRegression(C=1e4), query, problem().rules, POOL, 120, rounds, rng
            )
            assert fitted.queries == sum(asked) == 120
            found.append(error(fitted.model))
    assert np.mean(errors[5]) < np.mean(errors[0]) / 3


def test_it_asks_on_until_it_has_seen_two_labels():
    pool = np.vstack([POOL[LABELS == 0][:39], POOL[LABELS == 1][:1]])
    for seed in range(5):
        fitted = Surrogate(pool, queries=40, seed=seed).fit(problem(access="labels"), 40)
        assert list(fitted.model.classes_) == [0, 1]
        assert fitted.queries <= 40


def test_queries_stay_on_the_grid_of_a_mixed_table():
    X, y = table(0)
    model, seen, grid = pipeline(LogisticRegression()).fit(X, y), [], Grid.of("l1", "relations")
    opened = compile_problem(lambda rows: seen.append(rows) or model.predict(rows), X, y, grid.threat())
    seen.clear()
    fitted = Surrogate(X, queries=200).fit(opened, 200)
    asked = pd.concat(seen)
    assert 100 < len(asked) == fitted.queries <= 200
    full = X.dropna().iloc[0]
    assert np.isfinite(grid.cost(full, asked.dropna())).all()
    assert np.mean(fitted.model.predict(X) == model.predict(X)) > 0.93


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_matrix])
@pytest.mark.parametrize("learner", [None, LogisticRegression()])
def test_proxy_features_hide_the_other_columns(container, learner):
    opened = problem(LogisticRegression().fit(POOL, LABELS), container(POOL[:20]))
    model = Surrogate(container(POOL), LABELS, learner=learner, features=[0, 4]).fit(opened, 0).model
    scores = model.decision_function(container(np.vstack([np.zeros(5), np.eye(5)])))
    np.testing.assert_array_equal(np.sign(scores[1:] - scores[0]), [1, 0, 0, 0, -1])


def test_the_callers_objects_and_random_state_are_left_alone():
    learner, features, state = RandomForestClassifier(3), PCA(2), np.random.get_state()[1:3]  # noqa: NPY002
    surrogate = Surrogate(POOL, LABELS, learner=learner, features=features)
    first, second = (surrogate.fit(problem(), 0).model for _ in range(2))
    np.testing.assert_array_equal(first.predict_proba(POOL), second.predict_proba(POOL))
    assert first[-1].n_features_in_ == 2
    assert learner.random_state is None
    assert not hasattr(learner, "classes_")
    assert not hasattr(features, "components_")
    np.testing.assert_equal(np.random.get_state()[1:3], state)  # noqa: NPY002


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": LinearRegression()}, "learner: expected a scikit-learn classifier"),
        ({"learner": LogisticRegression}, "learner: expected a scikit-learn classifier"),
        ({"learner": FrozenEstimator(LogisticRegression().fit(POOL, LABELS))}, "learner: it holds a frozen"),
        ({"learner": LogisticRegression(C=-1)}, "learner: it cannot be fitted"),
        ({"features": [9]}, "features: there is no column 9"),
        ({"features": []}, "features: the list"),
        ({"features": "abc"}, "features: expected"),
        ({"y": np.zeros(400)}, "proxy X: all 400 rows used have one label"),
        ({"y": LABELS[:3]}, "proxy y: expected one label for each of 400"),
        ({"X": POOL[:, :2]}, "proxy X: expected the columns"),
        ({"rounds": -1}, "rounds: "),
        ({"queries": 0}, "queries: "),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(sapper.InputError, match=message):
        Surrogate(**{"X": POOL, "y": LABELS} | settings).fit(problem(), 0)
