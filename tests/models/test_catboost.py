import json

import catboost
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import FixedThresholdClassifier
from truth import NORMS, VALUES, Grid, pipeline, table

import sapper
from sapper.cli.model_files import load_model

SETTINGS = {"iterations": 12, "depth": 3, "thread_count": 1, "allow_writing_files": False, "verbose": 0}
ONE_HOT = {"cat_features": ["colour"], "one_hot_max_size": 4}
STATISTICS = {"cat_features": ["colour"], "one_hot_max_size": 1, "max_ctr_complexity": 1}


def classifier(**settings):
    return catboost.CatBoostClassifier(**SETTINGS | {"learning_rate": 0.5} | settings)


def check(model, X, y, grid, *, closed=True, predict=None):
    X, y, predict = X[:30], y[:30], predict or model.predict
    # One-hot splits do not show whether there are more categories. Target statistics do.
    listed = (
        {"colour": VALUES["colour"]}
        if model.get_params().get("one_hot_max_size", 1) > 1 or not closed
        else None
    )
    result = sapper.audit(model, X, y, grid.threat(categorical=listed), time_limit=None, n_jobs=1)
    assert bool(result.notes) != closed, result.notes
    grid.check(result, lambda rows: np.ravel(predict(rows)), X, y, closed=closed)
    return result


def saved(model, folder):
    model.save_model(str(folder / "model.json"), format="json")
    return (folder / "model.json").read_text()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise", "Lossguide"])
@pytest.mark.parametrize(("coding", "split"), [(ONE_HOT, "OneHotFeature"), (STATISTICS, "OnlineCtr")])
def test_brackets_close_on_the_truth(tmp_path, n_classes, policy, coding, split):
    X, y = table(1, n_classes)
    model = classifier(grow_policy=policy, nan_mode="Max" if n_classes == 2 else "Min", **coding).fit(X, y)
    assert split in saved(model, tmp_path)
    check(model, X, y, Grid.of("l1", "prices"))


@pytest.mark.parametrize("norm", NORMS)
def test_a_pipeline_under_every_constraint(norm):
    X, y = table(2, 3)
    check(pipeline(classifier()).fit(X, y), X, y, Grid.of(norm, "everything"))


def test_one_hot_values_and_statistics_in_one_model_keep_their_columns(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"a": rng.choice(list("pqrstuvé"), 600), "x": rng.random(600), "b": rng.integers(3, size=600)}
    )
    X["c"] = pd.Categorical(rng.choice(list("ABCDEF"), 600))
    y = X["a"].isin(list("pqé")) + X["x"] + (X["b"] == 1) + X["c"].isin(["A", "F"]) > 1.5
    model = classifier(cat_features=["a", "b", "c"], one_hot_max_size=3, max_ctr_complexity=1).fit(X, y)
    assert all(split in saved(model, tmp_path) for split in ("OneHotFeature", "OnlineCtr"))
    rows = X[:40].assign(a=["unseen", *X["a"][1:40]])
    result = sapper.audit(model, rows, None, sapper.Threat("l0", immutable=["x"]))
    choices = pd.MultiIndex.from_product([rows[name].unique() for name in "abc"], names=list("abc")).to_frame(
        False
    )
    for i, label in enumerate(model.predict(rows)):
        evades = model.predict(choices.assign(x=rows["x"][i])[X.columns]) != label
        costs = sum(choices[name] != rows[name][i] for name in "abc")
        assert result.upper[i] == np.min(costs[evades].to_numpy(float), initial=np.inf)
    assert result.exact.all()


def test_a_regressor_with_scale_and_bias():
    X, y = table(3, 0)
    model = catboost.CatBoostRegressor(**SETTINGS, **STATISTICS, learning_rate=0.5).fit(X, y)
    model.set_scale_and_bias(-0.75, 0.5)
    check(model, X, model.predict(X), Grid.of("l2", "plain", deviation=0.8))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_threshold_moves_the_boundary(wrapped):
    X, y = table(4)
    model = (
        FixedThresholdClassifier(pipeline(classifier()), threshold=0.8) if wrapped else classifier(**ONE_HOT)
    )
    model.fit(X, y)
    if not wrapped:
        model.set_probability_threshold(0.8)
    assert (model.predict(X) != model.classes_[model.predict_proba(X).argmax(axis=1)]).any()
    check(model, X, y, Grid.of("l1", "plain"))


def test_the_bare_class_is_read_by_its_loss():
    X, y = table(4)
    model = catboost.CatBoost(SETTINGS | ONE_HOT | {"loss_function": "Logloss"}).fit(X, y)
    check(model, X, y, Grid.of("l1", "plain"), predict=lambda rows: model.predict(rows, "Class"))


def test_combined_statistics_are_attacked_by_queries(tmp_path):
    X, y = table(1)
    model = classifier(cat_features=["colour"], one_hot_max_size=1, iterations=250, depth=4).fit(X, y)
    assert any(
        len(ctr["elements"]) > 1 for ctr in json.loads(saved(model, tmp_path))["features_info"]["ctrs"]
    )
    result = check(model, X, y, Grid.of("l1", "plain"), closed=False)
    assert "max_ctr_complexity=1" in result.notes[0]
    assert "colour" in set(result.changes()["feature"])


def test_the_border_is_where_float32_rounding_puts_it():
    X, y = np.array([[0.1], [0.7]] * 5), [0, 1] * 5
    model = classifier(depth=1).fit(X, y)
    result = sapper.audit(model, X[:2], y[:2])
    above, below = result.adversarial
    assert result.exact.all()
    assert list(model.predict([below, above])) == [0, 1]
    assert np.nextafter(below, 1) == above


def test_a_gap_that_training_never_saw():
    X, y = table(5)
    check(classifier(nan_mode="Max", **ONE_HOT).fit(X.fillna(1), y), X, y, Grid.of("l1", "plain"))


def test_whole_number_categories_in_an_array_stay_whole():
    X = np.random.default_rng(0).integers(4, size=(200, 2))
    y = (X[:, 0] == 2) | (X[:, 1] > 2)
    result = sapper.audit(classifier(cat_features=[0], one_hot_max_size=4).fit(X, y), X, y)
    assert result.exact.all()
    assert set(result.adversarial[:, 0]) == {0, 1, 2, 3}
    np.testing.assert_allclose(result.upper[~y], np.minimum(1, 2.5 - X[~y, 1]), rtol=1e-6)


def test_a_file_keeps_its_kind_and_finds_its_columns(tmp_path):
    X, y = table(1, 3)
    model, path = classifier(**STATISTICS).fit(X, y), str(tmp_path / "model.cbm")
    model.save_model(path)
    check(load_model(path), X, y, Grid.of("l1", "plain"), predict=model.predict)
    threat = Grid.of("l1", "plain").threat()
    turned = sapper.audit(load_model(path), X[:30].iloc[:, ::-1], y[:30], threat)
    np.testing.assert_array_equal(turned.upper, sapper.audit(model, X[:30], y[:30], threat).upper)
    with pytest.raises(sapper.InputError, match="needs column 'share'"):
        sapper.audit(model, X.drop(columns="share"), y)
    catboost.CatBoostRegressor(**SETTINGS).fit(X[["share"]], X["count"]).save_model(path)
    assert isinstance(load_model(path), catboost.CatBoostRegressor)


def test_unfitted_models_and_damaged_files_are_refused(tmp_path):
    with pytest.raises(sapper.InputError, match="not fitted"):
        sapper.audit(classifier(), np.ones((2, 2)))
    (tmp_path / "model.cbm").write_bytes(b"no model")
    with pytest.raises(sapper.InputError, match="cannot be read as a CatBoost model"):
        load_model(str(tmp_path / "model.cbm"))


@pytest.mark.parametrize("one_hot_max_size", [1, 8])
def test_a_category_that_the_rows_lack_limits_the_proofs(one_hot_max_size):
    X = pd.DataFrame({"proto": ["tcp", "udp", "icmp"] * 30, "size": np.arange(90) % 2})
    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "max_ctr_complexity": 1}
    model = catboost.CatBoostClassifier(
        20, cat_features=["proto"], one_hot_max_size=one_hot_max_size, **options
    )
    model.fit(X, X["proto"] == "icmp")
    assert set(sapper.audit(model, X[:2], None, sapper.Threat("l0")).status) == {"unknown"}
    assert set(sapper.audit(model, X[:3], None, sapper.Threat("l0")).status) == {"evaded"}
