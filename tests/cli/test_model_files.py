import sys

import joblib
import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    BaggingClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, TunedThresholdClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

from sapper import InputError
from sapper.cli.model_files import load_model

rng = np.random.default_rng(0)
X = np.column_stack([rng.random((300, 2)), rng.integers(0, 4, 300)])
y = (X[:, 0] + 0.4 * (X[:, 2] == 1) + rng.normal(0, 0.3, 300) > 0.6).astype(int)


def through_skops(model, folder):
    skops.io.dump(model, folder / "model.skops")
    return load_model(str(folder / "model.skops"))


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(make_column_transformer((SimpleImputer(), [0, 1, 2])), SelectKBest(k=2), SVC()),
        GridSearchCV(LogisticRegression(), {"C": [1, 2]}, scoring="f1", cv=StratifiedKFold(2)),
        TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=5),
        CalibratedClassifierCV(RandomForestClassifier(2), cv=2),
        VotingClassifier([("a", KNeighborsClassifier()), ("b", KNeighborsClassifier(algorithm="ball_tree"))]),
        BaggingClassifier(n_estimators=3, max_features=2),
        GradientBoostingClassifier(n_estimators=3),
        HistGradientBoostingClassifier(max_iter=3, categorical_features=[2]),
        MLPClassifier((3,), max_iter=5),
        xgboost.XGBClassifier(n_estimators=3),
        lightgbm.LGBMClassifier(n_estimators=3, verbose=-1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_ordinary_models_load_from_skops(tmp_path, model):
    model.fit(X, y)
    assert np.array_equal(through_skops(model, tmp_path).predict(X), model.predict(X))


def test_an_unvetted_type_is_named_and_refused(tmp_path):
    with pytest.raises(InputError, match=r"does not trust: 'builtins\.print'"):
        through_skops(FunctionTransformer(print), tmp_path)


@pytest.mark.parametrize(
    ("field", "value"), [("left_child", 10**6), ("right_child", 0), ("feature", 3), ("feature", -1)]
)
def test_a_tree_with_a_stray_index_is_refused(tmp_path, field, value):
    model = make_pipeline(GradientBoostingClassifier(n_estimators=2)).fit(X, y)
    model[0].estimators_[1, 0].tree_.__getstate__()["nodes"][field][0] = value
    with pytest.raises(InputError, match="Tree has indices out of range"):
        through_skops(model, tmp_path)


@pytest.mark.parametrize("field", ["left", "right", "feature_idx", "bitset_idx"])
def test_a_histogram_tree_with_a_stray_index_is_refused(tmp_path, field):
    model = HistGradientBoostingClassifier(max_iter=1, categorical_features=[2]).fit(X, y)
    nodes = model._predictors[0][0].nodes
    nodes[field][nodes["is_categorical"].argmax()] = 10**6
    with pytest.raises(InputError, match="indices out of range"):
        through_skops(model, tmp_path)


def test_a_tree_wider_than_its_ensemble_is_refused(tmp_path):
    model = GradientBoostingClassifier(n_estimators=2).fit(X[:, :1], y)
    model.estimators_[1, 0] = GradientBoostingClassifier(n_estimators=1).fit(X, y).estimators_[0, 0]
    with pytest.raises(InputError, match="indices out of range"):
        through_skops(model, tmp_path)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_an_xgboost_file_stops_early_as_its_classifier_did(tmp_path, suffix):
    model = xgboost.XGBClassifier(early_stopping_rounds=20)
    model.fit(X[:150], y[:150], eval_set=[(X[150:], y[150:])], verbose=False)
    assert not np.array_equal(model.get_booster().inplace_predict(X) > 0.5, model.predict(X))
    model.save_model(tmp_path / f"model.{suffix}")
    assert np.array_equal(
        load_model(str(tmp_path / f"model.{suffix}")).predict_proba(X), model.predict_proba(X)
    )


def test_a_lightgbm_file_survives_windows_line_ends_and_is_refused_when_cut(tmp_path):
    booster = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(X, y).booster_
    path, text = tmp_path / "model.txt", booster.model_to_string()
    path.write_bytes(text.replace("\n", "\r\n").encode())
    assert np.array_equal(load_model(str(path)).predict(X), booster.predict(X))
    path.write_text(text[: text.index("Tree=2") + 40])
    with pytest.raises(InputError, match="not a whole LightGBM model"):
        load_model(str(path))


@pytest.mark.parametrize("name", ["model.pkl", "model.joblib", "model.pkl.gz"])
def test_a_pickle_needs_consent(tmp_path, name):
    joblib.dump({"a": 1}, tmp_path / name)
    with pytest.raises(InputError, match="--trust-pickle"):
        load_model(str(tmp_path / name))
    assert load_model(str(tmp_path / name), trust_pickle=True) == {"a": 1}


@pytest.mark.parametrize("name", ["model.skops", "model.json", "model.ubj", "model.txt"])
def test_a_pickle_under_another_name_is_not_unpickled(tmp_path, name):
    joblib.dump({"a": 1}, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: cannot be read as"):
        load_model(str(tmp_path / name))


def test_a_module_or_python_file_supplies_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_scoring.py").write_text("def predict(rows):\n    return 7\n")
    (tmp_path / "own_quitter.py").write_text("raise SystemExit(0)\n")
    assert load_model("own_scoring:predict")(None) == load_model("own_scoring.py:predict")(None) == 7
    with pytest.raises(InputError, match="did you mean 'predict'"):
        load_model("own_scoring:predcit")
    with pytest.raises(InputError, match="importing it failed"):
        load_model("own_quitter.py:predict")
