"""`sapper.sanitize`, on rows whose poison is known."""

import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import sapper
from sapper.poisoning import Bilevel, RandomPoison, XiaoFlips, planner
from sapper.sanitizing import Screen, Trimmed, compare_defenses, inquiry
from sapper.sanitizing.left_out import Logistic, ridge


def blobs(n, seed=0, classes=2):
    y = np.arange(n) % classes
    return np.random.default_rng(seed).normal(size=(n, 5)) + 3 * np.eye(5)[y], y


def line(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 5))
    return X, X @ [2, -1, 1, 0, 0.5] + 0.3 * rng.normal(size=n)


@pytest.mark.parametrize(("learner", "rows"), [(LogisticRegression(), blobs), (Ridge(), line)])
def test_clean_rows_lose_little_and_a_lower_cap_never_flags_more(learner, rows):
    removed = [~sapper.sanitize(learner, *rows(200), cap).inliers for cap in (0, 0.005, 0.05, 0.5)]
    assert not removed[0].any()
    assert removed[-1].sum() <= 6
    assert all((low <= high).all() for low, high in zip(removed, removed[1:]))  # noqa: RUF007


def test_the_cap_holds_and_the_model_is_a_plain_fit():
    X, y = line(200)
    y[:30] += 10
    result = sapper.sanitize(learner := Ridge(), X, y, 0.05)
    assert (~result.inliers[:30]).sum() == (~result.inliers).sum() == 10
    assert sum(reason.startswith("kept, though") for reason in result.reasons) == 20
    np.testing.assert_array_equal(result.model.coef_, Ridge().fit(X[result.inliers], y[result.inliers]).coef_)
    assert not hasattr(learner, "coef_")


@pytest.mark.parametrize(("learner", "rows"), [(LogisticRegression(), blobs), (Ridge(), line)])
@pytest.mark.parametrize(
    ("action", "method"), [("flip", RandomPoison()), ("flip", XiaoFlips(3, 0)), ("insert", Bilevel(8, 1))]
)
def test_most_of_the_damage_is_undone(learner, rows, action, method):
    test = rows(2000, seed=1)
    threat = sapper.PoisonThreat(action, 0.15)
    attack = sapper.poison(learner, *rows(400), threat, test=test, methods=[method], curve=1, time_limit=None)
    result = sapper.sanitize(learner, attack.X, attack.y)
    error = ((result.model.predict(test[0]) - test[1]) ** 2).mean()
    assert error - attack.clean < max(0.2 * (attack.damage - attack.clean), 0.01)
    assert result.inliers[~attack.poisoned].mean() > 0.95


@pytest.mark.parametrize(("place", "spread", "value"), [(6, 0.01, -20), (1e6, 1, 0), (0, 1, 1e9)])
def test_clusters_that_capture_plain_trimming_are_removed(place, spread, value):
    X, y = line(300)
    X[:60], y[:60] = X[:60] * spread + place * np.eye(5)[0], value
    result = sapper.sanitize(LinearRegression(), X, y)
    assert np.flatnonzero(~result.inliers).tolist() == list(range(60))
    assert Trimmed(LinearRegression(), n_init=1).fit(X, y).inlier_mask_[:60].any() == (place > 0)


def test_odd_rows_that_fit_are_let_back_in():
    X, y = line(300)
    X[:30], y[:30] = 5 * X[:30], y[:30] + 4 * X[:30] @ [2, -1, 1, 0, 0.5]
    X[30:80], y[30:80] = X[80], X[80] @ [2, -1, 1, 0, 0.5]
    assert sapper.sanitize(Ridge(), X, y).inliers[:80].all()


def test_a_flexible_learner_keeps_its_shape():
    X = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    y, bad = X.prod(axis=1) > 0, np.arange(600) < 60
    kept = sapper.sanitize(KNeighborsClassifier(15), X, y ^ bad).inliers
    assert kept[bad].mean() < 0.3
    assert kept[~bad].mean() > 0.95
    kept = sapper.sanitize(
        DecisionTreeRegressor(min_samples_leaf=5), X, np.where(bad, 3, X[:, 0] ** 2)
    ).inliers
    assert not kept[bad].any()
    assert kept[~bad].mean() > 0.95


@pytest.mark.parametrize("learner", [Ridge(), DecisionTreeRegressor(min_samples_leaf=5)])
def test_bends_steps_and_mostly_zero_values_are_not_poison(learner):
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (400, 2)), rng.normal(size=400)
    for y in (np.exp(3 * X[:, 0]), (X[:, 0] > 0.7) + 0.05 * noise, np.maximum(noise - 1, 0)):
        assert sapper.sanitize(learner, X, y).inliers.mean() > 0.98


def test_a_rare_class_is_not_worn_away():
    y = np.arange(600) < 40
    X = np.random.default_rng(0).normal(size=(600, 5)) + 0.8 * y[:, None]
    assert sapper.sanitize(LogisticRegression(), X, y).inliers[y].mean() > 0.85


def test_rows_beyond_the_sample_are_judged_alike(monkeypatch):
    monkeypatch.setattr(inquiry, "_SAMPLE", 300)
    monkeypatch.setattr(inquiry, "_BLOCK", 400)
    X, y = blobs(1000, classes=3)
    y[:100] = (y[:100] + 1) % 3
    kept = sapper.sanitize(LogisticRegression(), sparse.csr_matrix(X), y).inliers
    assert kept[:100].mean() < 0.2
    assert kept[100:].mean() > 0.96


def test_trusted_rows_show_that_a_whole_region_was_changed():
    X, y = line(400)
    X = np.column_stack([X, np.arange(400) < 70])
    y[10:70] += 3
    for trusted in (np.arange(10), np.arange(400) < 10, (X[:10], y[:10])):
        kept = sapper.sanitize(Ridge(), X, y, trusted=trusted).inliers
        assert np.flatnonzero(~kept).tolist() == list(range(10, 70))


def test_a_group_that_differs_by_right_is_kept():
    X, y = line(400)
    group = np.arange(400) < 40
    assert sapper.sanitize(Ridge(), np.column_stack([X, group]), y + 3 * group).inliers.mean() > 0.99


def test_texts_and_frames_with_rare_categories():
    rng, y = np.random.default_rng(0), np.array(["ham", "spam"] * 100)
    words = {"ham": list("abcdefg"), "spam": list("ghijklm")}
    texts = [" ".join(2 * word for word in rng.choice(words[label], 6)) for label in y]
    given = np.append(np.roll(y[:20], 1), y[20:])
    frame = pd.DataFrame(
        {"kind": y, "town": [f"t{i // 2 if i > 180 else 0}" for i in range(200)]}, range(5, 205)
    )
    for X, learner in (
        (texts, make_pipeline(CountVectorizer(), MultinomialNB())),
        (
            frame,
            make_pipeline(make_column_transformer((OneHotEncoder(), ["kind", "town"])), RidgeClassifier()),
        ),
    ):
        result = sapper.sanitize(learner, X, given, trusted=(X[-10:], y[-10:]))
        assert np.flatnonzero(~result.inliers).tolist() == list(range(20))
        assert result.reasons[0].startswith("the label is spam where other rows suggest ham")
        assert not Trimmed(learner, 0.1, n_init=3).fit(X, given).inlier_mask_[:20].any()
    assert result.to_frame().index.equals(frame.index)


def test_left_out_predictions_match_refitting():
    X, y = blobs(40)
    weights = np.random.default_rng(0).random(40) * (np.arange(40) > 3)
    for found, learner, answer, tolerance in (
        (ridge(X, y[:, None], weights, 2.0)[:, 0], Ridge(2.0), "predict", 1e-9),
        (Logistic(5)(X, y, weights), LogisticRegression(C=0.2), "decision_function", 0.06),
    ):
        for i in range(0, 40, 3):
            learner.fit(X, y, sample_weight=weights * (np.arange(40) != i))
            assert found[i] == pytest.approx(getattr(learner, answer)(X)[i], abs=tolerance)


def test_the_saved_folder_is_versioned_and_inert(tmp_path):
    X, y = blobs(200)
    y[:20] = 1 - y[:20]
    result = sapper.sanitize(LogisticRegression(), X, np.array(["<script>", "=1+1"])[y])
    saved = json.loads((result.save(tmp_path) / "result.json").read_text())
    assert (saved["format"], saved["version"]) == ("sapper-sanitizing", 1)
    assert set(saved) >= {  # the keys of version 1
        *("sapper", "rows", "kept", "removed", "suspects", "error_before", "error_after", "moved", "verdict"),
        *("learner", "contamination", "notes", "seed", "seconds"),
    }
    assert (saved["model"], saved["classes"]) == ("model.skops", ["<script>", "=1+1"])
    files = {"kept.csv", "removed.csv", "model.skops", "report.html", "result.json"}
    assert {path.name for path in tmp_path.iterdir()} == files
    for name in ("kept.csv", "removed.csv"):
        assert list(pd.read_csv(tmp_path / name)) == ["row", "label", "sapper_score", "sapper_reason"]
    assert saved["removed_rows"] == np.flatnonzero(~result.inliers).tolist()
    assert f"Removed {saved['removed']} of 200 rows" in repr(result)
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert set(pd.read_csv(tmp_path / "removed.csv")["label"]) == {"<script>", "'=1+1"}
    np.testing.assert_array_equal(skops.io.load(tmp_path / "model.skops").coef_, result.model.coef_)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"contamination": 20}, "contamination: "),
        ({"learner": Ridge}, "learner: "),
        ({"X": np.full((20, 5), np.nan)}, "learner: .*NaN"),
        ({"y": np.zeros(3)}, "y: "),
        ({"seed": None}, "seed: "),
        ({"trusted": [20]}, "trusted: "),
        ({"trusted": np.arange(20) % 2}, "trusted: a mask"),
        ({"trusted": (np.zeros((2, 4)), [0, 1])}, "trusted: "),
    ],
)
def test_bad_input_is_named(changes, words):
    with pytest.raises(sapper.InputError, match=words):
        sapper.sanitize(**{"learner": Ridge(), **dict(zip("Xy", line(20))), **changes})


def test_the_table_shows_that_an_adversary_who_knows_the_defence_does_better(monkeypatch):
    job = Ridge(), *line(60), {"flips": sapper.PoisonThreat("flip", 0.15)}
    options = {
        "defenses": {"trim": Trimmed(Ridge(), n_init=1, max_iter=2)},
        "test": line(500, 1),
        "time_limit": None,
    }
    monkeypatch.setattr(planner, "direct_methods", lambda: [XiaoFlips(2, 0)])
    blind, knowing = (compare_defenses(*job, adaptive=adaptive, **options) for adaptive in (False, True))
    clean = ((Ridge().fit(*line(60)).predict(line(500, 1)[0]) - line(500, 1)[1]) ** 2).mean()
    assert blind.loc["none", "none"] == pytest.approx(clean)
    assert blind.loc["flips", "trim"] < knowing.loc["flips", "trim"] < knowing.loc["flips", "none"]


@pytest.mark.parametrize("n", [2, 10, 14])
def test_tiny_and_constant_tables(n):
    for X in (np.ones((n, 2)), np.eye(n)):
        for learner, y in ((RidgeClassifier(), np.arange(n) == 0), (Ridge(), np.arange(n) % 2)):
            model = Screen(learner).fit(X, y)
            assert np.isfinite(model.scores_).all()
            assert len(set(y[model.inlier_mask_])) == 2


@pytest.mark.parametrize(("tenths", "value"), [(4, 1), (4, 0), (2, 0), (1, 0)])
def test_a_natural_value_is_kept_though_it_stands_apart(tenths, value):
    X, y = line(500)
    y = np.where(np.arange(500) % 10 < tenths, value, np.exp(5 + y / 8))
    assert sapper.sanitize(Ridge(), X, y).inliers.mean() > 0.97


@pytest.mark.parametrize("spread", [np.exp, np.square, lambda x: 0.3 + 5 * (x > 0.8)])
def test_uneven_noise_is_not_poison_and_does_not_hide_it(spread):
    X, y = line(1000)
    y += spread(X[:, 3]) * np.random.default_rng(1).normal(size=1000)
    assert sapper.sanitize(Ridge(), X, y).inliers.mean() > 0.985
    y[:100] += 5 + 15 * spread(X[:100, 3])
    kept = sapper.sanitize(Ridge(), X, y).inliers
    assert kept[:100].mean() < 0.15
    assert kept[100:].mean() > 0.97


def test_many_classes_do_not_widen_the_models_and_their_flips_are_caught(monkeypatch):
    rng, y, widths = np.random.default_rng(0), np.arange(600) % 50, set()
    X = rng.normal(size=(600, 6)) + 6 * rng.normal(size=(50, 6))[y]
    y[:50] = np.roll(y[:50], 1)
    fit = Logistic.__call__
    monkeypatch.setattr(
        Logistic, "__call__", lambda self, X, *rest: widths.add(X.shape[1]) or fit(self, X, *rest)
    )
    kept = sapper.sanitize(KNeighborsClassifier(), X, y).inliers
    assert max(widths) < 30
    assert kept[:50].mean() < 0.1
    assert kept[50:].mean() > 0.98


def test_values_on_the_ends_of_the_range_do_not_pass_for_noise():
    X, y = line(1000)
    y += (0.3 + 4 * (X[:, 3] > 0)) * np.random.default_rng(1).normal(size=1000)
    bad = np.flatnonzero(X[:, 3] > 0)[:40]
    y[bad] = np.where(y[bad] > 0, y.min(), y.max())
    assert sapper.sanitize(Ridge(), X, y).inliers[bad].mean() < 0.1
