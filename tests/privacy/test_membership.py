"""Membership inference, against closed forms and models that cannot leak."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from scipy.stats import norm
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from sapper import InputError
from sapper.poisoning.deep.learner import NetworkClassifier
from sapper.privacy import membership
from sapper.privacy.roc import Roc, area, folds_of
from sapper.privacy.shadows import _ratio, stand_in


def rows(n, seed, d=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, (X[:, 0] + 2 * rng.normal(size=n) > 0).astype(int)


INSIDE, OUTSIDE = rows(200, 0), rows(200, 1)


def shifted(shift, seed, n=300, attacks=1):
    rng, member = np.random.default_rng(seed), np.arange(2 * n) < n
    scores = {str(k): rng.normal(size=2 * n) + shift * member for k in range(attacks)}
    return Roc.of(scores, member, np.ones(2 * n), folds_of(member, rng))


def test_the_area_matches_scikit_learn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    score, member = rng.integers(5, size=100).astype(float), rng.random(100) < 0.4
    weight = np.where(member, 1, rng.random(100))
    assert area(score, member, weight) == pytest.approx(roc_auc_score(member, score, sample_weight=weight))


def test_the_intervals_cover_the_closed_form_and_thresholds_keep_their_rate():
    runs = [shifted(1.0, seed) for seed in range(100)]
    auc, tpr = norm.cdf(0.5**0.5), norm.sf(norm.isf(0.05) - 1)
    assert sum(low <= auc <= high for low, high in (run.auc_interval for run in runs)) >= 90
    assert sum(low <= tpr <= high for low, high in (run.tpr_interval(0.05) for run in runs)) >= 95
    assert np.mean([run.called(run.member, 0.05) for run in runs]) == pytest.approx(tpr, abs=0.02)
    assert 0.04 < np.mean([run.called(~run.member, 0.05) for run in runs]) < 0.052


def test_the_best_of_many_useless_attacks_is_still_at_chance():
    assert np.mean([shifted(0, seed, 50, 30).auc for seed in range(20)]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_model_that_cannot_leak_is_at_chance_and_an_overfitted_one_is_not(access):
    learner, settings = KNeighborsClassifier(1), {"access": access, "queries": 0, "shadows": 8}
    none = membership(learner.fit(*rows(200, 2)), INSIDE, OUTSIDE, **settings)
    leak = membership(learner.fit(*INSIDE), INSIDE, OUTSIDE, **settings)
    assert none.auc_interval[0] < 0.5 < none.auc_interval[1]
    assert "No attack" in repr(none)
    assert none.tpr_at(0.05) < 0.12
    assert leak.auc > 0.8
    assert leak.tpr_at(0.05) > 0.15
    assert leak.method.startswith("LiRA")


def drawn(count, n, seed=0):
    """Shadows whose means and variances follow each row's level; the target's sides and values; the true ratio."""
    rng = np.random.default_rng(seed)
    level = rng.uniform(0, 8, n)
    within, without = norm(level + 1 + level / 8, 0.5), norm(level, 0.6 + level / 25)
    inside = rng.permuted(np.tile(np.arange(count)[:, None] < count // 2, n), axis=0)
    sides = np.vstack([inside, rng.random(n) < 0.5])
    values = np.where(sides, *(side.rvs(sides.shape, random_state=rng) for side in (within, without)))
    return values[-1], values[:-1], inside, sides[-1], within.logpdf(values[-1]) - without.logpdf(values[-1])


@pytest.mark.parametrize(("count", "gap"), [(2, 0.1), (3, 0.1), (16, 0.02), (400, 0.005)])
def test_the_likelihood_ratio_nears_the_true_one(count, gap):
    *given, member, truth = drawn(count, 3000)
    assert roc_auc_score(member, _ratio(*given)) > roc_auc_score(member, truth) - gap


@pytest.mark.parametrize("digits", [-1, 0, 6])
def test_the_ratio_ignores_the_order_of_rows_and_rises_with_confidence(digits):
    seen, shadows, inside, *_ = drawn(4, 500)
    shadows, order = shadows.round(digits), np.random.default_rng(0).permutation(500)
    ratio = _ratio(seen, shadows, inside)
    assert np.allclose(ratio[order], _ratio(seen[order], shadows[:, order], inside[:, order]))
    assert all((_ratio(seen + rise, shadows, inside) > ratio).all() for rise in (0.1, 3, 30))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (RandomForestClassifier(), {"n_estimators": 50}),
        (make_pipeline(StandardScaler(), RandomForestClassifier(301)), {"n_estimators": 150}),
        (HistGradientBoostingClassifier(), {"max_iter": 50, "learning_rate": 0.2}),
        (XGBClassifier(), {"n_estimators": 50, "learning_rate": 0.6}),
        (LGBMClassifier(verbose=-1), {"n_estimators": 50, "learning_rate": 0.2}),
        (RandomForestClassifier(99), {}),
        (XGBClassifier(learning_rate=0.5), {}),
        (XGBClassifier(eta=0.01), {}),
        (LGBMClassifier(num_iterations=500), {}),
        (FrozenEstimator(RandomForestClassifier()), {}),
        (LogisticRegression(), {}),
    ],
)
def test_only_a_large_ensemble_has_lighter_shadows(model, changes):
    before = model.get_params()
    after = stand_in(model).get_params()
    plain = [name for name, value in after.items() if isinstance(value, int | float) and value == value]
    assert {name.rpartition("__")[2]: after[name] for name in plain if after[name] != before[name]} == changes
    assert repr(model.get_params()) == repr(before)


def test_lighter_shadows_find_as_much_and_a_search_is_not_run_again():
    search = GridSearchCV(LGBMClassifier(verbose=-1, n_jobs=1), {"num_leaves": [4]}, cv=2).fit(*INSIDE)
    assert stand_in(search).get_params()["num_leaves"] == 4
    light, full = (
        membership(search, INSIDE, OUTSIDE, learner=learner)
        for learner in (None, clone(search.best_estimator_))
    )
    assert light.auc > max(full.auc - 0.02, full.attacks["loss"] + 0.02)


@pytest.mark.parametrize("last", [RandomForestClassifier(max_depth=2), LogisticRegression()])
def test_a_pipeline_that_cannot_be_cloned_is_attacked_without_shadows(last):
    class Stubborn(StandardScaler):
        def __sklearn_clone__(self):
            raise RuntimeError("Cannot clone object")

    leak = membership(make_pipeline(Stubborn(), last).fit(*INSIDE), INSIDE, OUTSIDE)
    assert leak.shadows == 0
    assert "No shadow model" in leak.notes[0]


def test_the_cost_of_evasion_finds_more_than_the_label_does():
    inside, outside = rows(60, 0, 20), rows(60, 1, 20)
    leak = membership(KNeighborsClassifier(1).fit(*inside).predict, inside, outside, queries=60)
    assert leak.attacks["cost of evasion"] > leak.attacks["right or wrong"] + 0.1
    assert (leak.access, leak.shadows) == ("labels", 0)


def test_a_different_mix_of_classes_is_no_leak():
    y, y_out = np.arange(200) < 180, np.arange(200) < 40
    leak = membership(lambda X: np.full(len(X), 0.9), (INSIDE[0], y), (OUTSIDE[0], y_out))
    assert leak.auc == pytest.approx(0.5)
    assert "mix of classes" in leak.notes[-1]


def test_shared_and_repeated_rows_are_not_scored_and_rows_keep_their_numbers():
    members = tuple(np.concatenate([part[:5], part]) for part in INSIDE)
    others = tuple(np.concatenate([own[10:30], part]) for own, part in zip(INSIDE, OUTSIDE))
    model = KNeighborsClassifier(3, weights="distance").fit(*members)
    leak = membership(model, members, others, shadows=0)
    frame = leak.to_frame()
    assert set(frame["row"][frame["member"]]) == set(range(205)) - {*range(5, 10), *range(15, 35)}
    assert set(frame["row"][~frame["member"]]) == set(range(20, 220))
    with pytest.raises(InputError, match="members: expected 10 or more distinct rows"):
        membership(model, members, members)


def test_a_mislabelled_row_is_the_most_exposed():
    X, y = INSIDE[0], (INSIDE[0][:, 0] > 0).astype(int)
    odd = X[:, 0].argmax()
    y[odd] = 0
    others = OUTSIDE[0], (OUTSIDE[0][:, 0] > 0).astype(int)
    leak = membership(DecisionTreeClassifier(random_state=0).fit(X, y), (X, y), others)
    assert leak.exposed()["row"][0] == odd


def test_workers_column_order_and_class_names_change_nothing():
    (X, y), (X_out, y_out) = ((pd.DataFrame(X, columns=list("abcdef")), y) for X, y in (INSIDE, OUTSIDE))
    model, names = XGBClassifier(n_estimators=5, subsample=0.8).fit(X, y), np.array(["no", "yes"])
    one = membership(model, (X, y), (X_out, y_out), shadows=4, n_jobs=1)
    two = membership(
        model, (X, names[y]), (X_out.iloc[:, ::-1], names[y_out]), shadows=4, n_jobs=2, classes=names
    )
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame())


def test_halved_shadows_learn_the_labels_that_the_settings_name():
    model, names = LGBMClassifier(class_weight={0: 1, 1: 3}, verbose=-1).fit(*INSIDE), np.array(["no", "yes"])
    named = membership(model, *((X, names[y]) for X, y in (INSIDE, OUTSIDE)), shadows=2, classes=names)
    assert named.shadows == 2
    assert named.attacks == membership(model, INSIDE, OUTSIDE, shadows=2).attacks


def test_a_regressor_that_remembers_its_rows_gives_them_all_away():
    inside, outside = ((X, X.sum(axis=1)) for X, _ in (INSIDE, OUTSIDE))
    leak = membership(KNeighborsRegressor(1).fit(*inside), inside, outside, shadows=2)
    assert (leak.auc, leak.tpr_at(0.01)) == (1, 1)


def test_a_module_is_shadowed_by_its_recipe():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        fresh = torch.nn.Sequential(torch.nn.Linear(30, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    inside, outside = (
        [torch.tensor(X).float(), torch.tensor(y)] for X, y in (rows(60, 0, 30), rows(60, 1, 30))
    )
    learner = NetworkClassifier(fresh, epochs=15, learning_rate=0.03)
    leak = membership(learner.fit(*inside).module_, inside, outside, learner=learner, shadows=4)
    assert min(leak.attacks.values()) > 0.7
    assert len(leak.attacks) == 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"members": INSIDE[0]}, "members: expected a pair"),
        ({"others": (OUTSIDE[0], OUTSIDE[1][1:])}, "others: expected one label for each of 200"),
        ({"others": (OUTSIDE[0][:, 1:], OUTSIDE[1])}, "others: a training row has shape"),
        ({"others": (OUTSIDE[0], OUTSIDE[1] + 5)}, "others: row 0: the model has no class"),
        ({"shadows": 1}, "shadows"),
        ({"access": "white-box"}, "access"),
        ({"learner": lambda X, y: 1 / 0}, "learner: a shadow model cannot be fitted"),
        ({"model": LogisticRegression()}, "not fitted"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises(InputError, match=words):
        membership(
            **{"model": LogisticRegression().fit(*INSIDE), "members": INSIDE, "others": OUTSIDE} | change
        )


def test_outputs_in_the_wrong_order_are_refused_and_not_called_safe():
    names = np.array(["ok", "fraud"])
    inside, outside = ((X, names[y]) for X, y in (INSIDE, OUTSIDE))
    model = KNeighborsClassifier(1).fit(*inside)

    def fraud(X):
        return 0.1 + 0.8 * model.predict_proba(X)[:, 0]

    with pytest.raises(InputError, match=r"classes: .* wrong on 100% of the members"):
        membership(fraud, inside, outside)
    assert membership(fraud, inside, outside, classes=names).auc > 0.65


def test_the_method_of_a_regressor_may_have_whole_labels():
    inside, outside = ((X, np.rint(100 * X[:, 0])) for X, _ in (INSIDE, OUTSIDE))
    assert membership(KNeighborsRegressor(1).fit(*inside).predict, inside, outside).auc > 0.95


def test_a_few_remembered_rows_are_a_leak_though_the_area_is_at_chance():
    score = np.random.default_rng(0).uniform(0.6, 0.8, 2600)
    score[:150] += np.repeat([0.2, -0.1], [50, 100])
    X, y = score[:, None], np.arange(2600) < 2599
    leak = membership(lambda X: X[:, 0], (X[:1300], y[:1300]), (X[1300:], y[1300:]))
    assert leak.auc_interval[0] < 0.5
    assert "are found at a false-positive rate of 1%" in leak.verdict()


def test_rows_that_repeat_by_chance_on_unequal_sides_do_not_pass_for_a_leak():
    def auc(seed):
        rng = np.random.default_rng(seed)
        X = (rng.random((12_000, 12)) < 0.25).astype(float)
        y = X @ rng.normal(size=12) * 2 + rng.logistic(size=len(X)) > 0
        model = LogisticRegression().fit(X[10_000:], y[10_000:])
        return membership(model, (X[:8000], y[:8000]), (X[8000:10_000], y[8000:10_000]), shadows=0).auc

    assert np.mean([auc(seed) for seed in range(40)]) == pytest.approx(0.5, abs=0.008)
