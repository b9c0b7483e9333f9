import tracemalloc
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import clone

from sapper import InputError
from sapper.poisoning import (
    AlternatingMinimization,
    NuclearNorm,
    PoisonResult,
    PoisonThreat,
    poison_recommender,
)
from sapper.poisoning.recommenders.factors import filled
from sapper.poisoning.recommenders.utility import Utility

SMALL = AlternatingMinimization(3, 3.0)
TIGHT = {"tol": 1e-12, "max_iter": 20_000}


def stars(users=80, items=60, seed=0, density=0.25):
    """Whole ratings from 1 to 5, with generous and mean users, and popular and obscure items."""
    rng = np.random.default_rng(seed)
    taste = rng.normal([0.6, 0], 0.7, (users, 2)) @ rng.normal(size=(2, items))
    popularity = rng.permutation(np.geomspace(0.05, 1, items))
    rated = rng.random((users, items)) < density * popularity / popularity.mean()
    rated[np.arange(users), rng.integers(items, size=users)] = True
    rated[rng.integers(users, size=items), np.arange(items)] = True
    return sparse.csr_array(np.clip(np.rint(3.2 + taste), 1, 5) * rated)


def frame(matrix):
    cells = matrix.tocoo()
    users, items = [f"u{i}" for i in cells.row], 100 + cells.col.astype(int)
    return pd.DataFrame({"when": 7, "item": items, "user": users, "rating": cells.data.astype(int)})


def predictions(model):
    return model.mean_ + model.user_factors_ @ model.item_factors_.T


def attack(learner=SMALL, X=None, budget=4, **options):
    threat = budget if isinstance(budget, PoisonThreat) else PoisonThreat("insert", budget)
    options = {"time_limit": None, "curve": 1} | options
    return poison_recommender(learner, stars() if X is None else X, threat, **options)


@pytest.mark.parametrize("shape", [(12, 9), (8, 14)])
def test_nuclear_norm_matches_a_conic_solver(shape):
    M = stars(*shape, density=0.6)
    dense, X = M.toarray(), cp.Variable(shape)
    misses = cp.multiply(dense > 0, dense - M.data.mean() - X)
    cp.Problem(cp.Minimize(cp.sum_squares(misses) + 2 * 0.7 * cp.normNuc(X))).solve("CLARABEL")
    assert predictions(NuclearNorm(0.7, **TIGHT).fit(M)) == pytest.approx(M.data.mean() + X.value, abs=2e-3)


def test_nuclear_norm_of_high_rank_is_a_fixed_point_of_thresholding():
    M = stars()
    X = predictions(model := NuclearNorm(0.5, tol=1e-7, max_iter=5000).fit(M)) - model.mean_
    P, s, Qt = np.linalg.svd(np.where(M.toarray() > 0, M.toarray() - model.mean_, X), full_matrices=False)
    assert model.user_factors_.shape[1] > 16
    assert P * np.maximum(s - 0.5, 0) @ Qt == pytest.approx(X, abs=1e-3)


def test_alternating_minimization_of_a_full_matrix_is_its_shrunken_svd():
    dense = np.random.default_rng(0).normal(size=(40, 50))
    P, s, Qt = np.linalg.svd(dense - dense.mean())
    model = AlternatingMinimization(4, 2.0, **TIGHT).fit(sparse.coo_matrix(dense))
    assert predictions(model) == pytest.approx(dense.mean() + P[:, :4] * (s[:4] - 2) @ Qt[:4], abs=1e-6)


def test_a_frame_is_learnt_and_predicted_by_its_own_ids():
    M, table = stars(), frame(stars()).sample(frac=1, random_state=0)
    model, same = clone(SMALL).set_params(**TIGHT).fit(table), clone(SMALL).set_params(**TIGHT).fit(M)
    said = model.predict(pd.DataFrame({"item": [103, 159, 1], "user": ["u7", "u0", "u0"]}))
    assert said == pytest.approx([*same.predict([[7, 3], [0, 59]]), M.data.mean()], abs=1e-6)


def test_stored_zeros_are_ratings_and_equal_ratings_need_no_factor():
    assert clone(SMALL).fit(sparse.coo_array(([0.0, 4.0], ([0, 1], [0, 1])))).mean_ == 2
    assert NuclearNorm().fit(sparse.csr_array(np.full((40, 40), 3.0))).predict([[0, 1]]) == [3]


@pytest.mark.parametrize("learner", [AlternatingMinimization(2, 0.7, **TIGHT), NuclearNorm(1.2, **TIGHT)])
@pytest.mark.parametrize(("weights", "reliability"), [([], 1.0), ([1.0], 0.0), ([0.4, -0.6], -3.0)])
def test_the_gradient_matches_finite_differences(learner, weights, reliability):
    both = stars(15, 10, density=0.6)
    real, problem = both[:12], learner.completion(both)
    clean, weights = learner.completion(real).solve()[0], np.array(weights)
    utility = Utility(real, clean, np.arange(len(weights)), weights, reliability)

    def by_definition(values):
        fit = replace(problem, ratings=filled(both, values)).solve()[0]
        change = (fit.mean + fit.U @ fit.V.T)[:12] - clean.mean - clean.U @ clean.V.T
        return (
            change.mean(axis=0)[: len(weights)] @ weights
            + reliability * (change**2)[real.toarray() == 0].mean()
        )

    fit, cells = problem.solve()[0], both.tocoo()
    assert utility(fit) == pytest.approx(by_definition(both.data))
    gradient = problem.sensitivity(fit, utility.slope(fit)).at(cells.row, cells.col)[real.nnz :]
    steps = 1e-4 * np.eye(both.nnz)[real.nnz :]
    numeric = [(by_definition(both.data + step) - by_definition(both.data - step)) / 2e-4 for step in steps]
    assert np.linalg.norm(gradient - numeric) < 1e-5 * np.linalg.norm(numeric)


@pytest.mark.parametrize("learner", [SMALL, NuclearNorm(4.0)])
@pytest.mark.parametrize(("goal", "sign"), [("push", 1), ("nuke", -1)])
def test_targets_move_far_more_than_by_chance_and_as_a_refit_shows(learner, goal, sign):
    result = attack(learner, **{goal: 5})
    before, after = (predictions(clone(learner).fit(X))[:80, 5].mean() for X in (stars(), result.X))
    assert result.damage == pytest.approx(sign * (after - before))
    assert result.damage > 2 * abs(result.random)
    assert result.goal == goal


def test_reliability_beats_chance_and_a_negative_weight_lightens_the_trace():
    result = attack()
    assert result.damage > 2 * result.random > 0
    plain, light = (attack(push=5, reliability=weight).points[-1] for weight in (0, -30))
    assert light["drift"] < plain["drift"] / 2
    assert light["damage"] == pytest.approx(light["shift"] - 30 * light["drift"])


@pytest.mark.parametrize("seed", range(8))
def test_profiles_are_valid(seed):
    rng, M = np.random.default_rng(seed), stars(30, 20, seed)
    count, items = int(rng.integers(1, 5)), [2, 20, 7, 12][seed // 2]
    scale = [{}, {"bounds": (1.5, 4.2)}, {"bounds": (0, 1), "step": 0.3}][seed % 3]
    threat, X = PoisonThreat("insert", count, **scale), M.copy()
    result = attack(SMALL, X, threat, push=1, nuke={3: 2}, items=items, mimic=seed % 2 == 1, seed=seed)
    fake = result.X[30:]
    assert set(fake.data) <= [{1, 2, 3, 4, 5}, {2, 3, 4}, {0, 0.3, 0.6, 0.9}][seed % 3]
    assert np.diff(fake.indptr).tolist() == [items] * count
    assert result.poisoned.tolist() == [False] * 30 + [True] * count
    assert (result.X[:30] != M).nnz == (X != M).nnz == 0


@pytest.mark.parametrize("ids", [str, "category"])
def test_a_frame_comes_back_with_new_users_at_its_end(ids):
    table = frame(stars()).replace({"u0": "poison 0"}).astype({"user": ids})
    result = attack(X=table, budget=0.04, push=105, items=6, curve=3)
    fake = result.X[result.poisoned]
    assert fake["user"].astype(str).value_counts().to_dict() == {f"poison {i}": 6 for i in (1, 2, 3)}
    assert set(fake["item"]) <= set(table["item"])
    pd.testing.assert_frame_equal(result.X[: len(table)].astype({"user": str}), table.astype({"user": str}))
    assert result.curve()["rows"].tolist() == [0, 1, 2, 3]


def test_mimics_pass_the_t_test_that_random_profiles_fail():
    M = stars(150, 100, density=0.15)
    popularity = (M.toarray() > 0).sum(axis=0)

    def p_value(X):
        means = (X.toarray() > 0) @ popularity / (X.toarray() > 0).sum(axis=1)
        return stats.ttest_ind(means[:150], means[150:]).pvalue

    result, unsearched = (
        attack(X=M, budget=10, push=5, mimic=True),
        attack(X=M, budget=10, push=5, time_limit=0),
    )
    assert result.points[-1]["p_value"] == pytest.approx(p_value(result.X))
    assert p_value(result.X) >= 0.05 > 1e-4 > p_value(unsearched.X)
    assert result.damage > 2 * abs(result.random)


@pytest.mark.parametrize("budget", [0, 0.001])
def test_no_budget_changes_nothing(budget):
    result = attack(X=frame(stars()), budget=budget, push=105)
    pd.testing.assert_frame_equal(result.X, frame(stars()))
    assert (result.damage, result.poisoned.any(), len(result.points)) == (0, False, 1)


def test_runs_repeat_and_keep_the_sparse_class():
    first, second = (attack(X=sparse.coo_matrix(stars(30, 20)), push=2).X for _ in range(2))
    assert type(first) is sparse.coo_matrix
    assert (first != second).nnz == 0


def test_results_are_reported_and_saved(tmp_path):
    result = attack(X=frame(stars(20, 10)), push=101)
    again = PoisonResult.load(result.save(tmp_path / "saved"))
    pd.testing.assert_frame_equal(again.X, result.X)
    assert (again.y, again.damage) == (None, result.damage)
    assert "%" not in result.verdict()
    assert "Error on all test rows" not in (tmp_path / "saved" / "report.html").read_text()


def test_nothing_is_users_by_items():
    attack(X=stars(20, 10), push=0)  # compiles
    M = sparse.random_array((4000, 4000), density=5e-4, rng=0)
    tracemalloc.start()
    attack(AlternatingMinimization(2, 1.0, tol=0.05), M, 2, push=0, reliability=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"X": np.ones((3, 3))}, "X: expected a sparse matrix"),
        ({"X": pd.concat([frame(stars())] * 2)}, "by user 'u0' is given twice"),
        ({"X": frame(stars()).assign(rating=np.nan)}, "is not a finite number"),
        ({"X": frame(stars()).assign(rating="good")}, "column 'rating'"),
        ({"X": frame(stars()).assign(user=None)}, "row 0 lacks a user"),
        ({"X": frame(stars())[:0]}, "no ratings"),
        ({"learner": AlternatingMinimization(0)}, "rank:"),
        ({"learner": NuclearNorm(0)}, "alpha:"),
        ({"learner": NuclearNorm}, "learner:"),
        ({"push": "Alien"}, "push: there is no item 'Alien'"),
        ({"push": [[1, 2]]}, "push:"),
        ({"push": 1, "nuke": [1]}, "both pushed and nuked"),
        ({"nuke": {1: -1}}, "nuke: expected"),
        ({"reliability": -1}, "reliability:"),
        ({"push": [1, 2], "items": 1}, "items: expected a whole number from 2 to 60"),
        ({"budget": PoisonThreat("flip")}, "action:"),
        ({"budget": PoisonThreat("insert", radius=1)}, "radius: it does not apply"),
        ({"budget": PoisonThreat("insert", bounds=(6, None))}, "bounds:"),
        ({"seed": -1}, "seed:"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        attack(**options)


@pytest.mark.parametrize("limit", [0, None])
def test_a_search_that_was_cut_short_is_noted(limit):
    notes = attack(X=stars(20, 12), budget=2, push=5, time_limit=limit).notes
    assert any("time limit" in note for note in notes) == (limit == 0)
