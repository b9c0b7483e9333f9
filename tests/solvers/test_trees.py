"""The tree solver against brute force."""

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble, tree
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.preprocessing import MinMaxScaler, QuantileTransformer
from truth import NORMS, Grid, pipeline, table

import sapper
from sapper.solvers.trees import TreeSolver

LIGHT = {
    "n_estimators": 12,
    "num_leaves": 8,
    "min_child_samples": 4,
    "min_data_per_group": 4,
    "verbose": -1,
    "n_jobs": 1,
}
CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=5, random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(10, random_state=0),
    "shallow forest": lambda: ensemble.RandomForestClassifier(
        4, max_depth=6, min_samples_leaf=2, random_state=0
    ),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(8, random_state=0),
    "bagging": lambda: ensemble.BaggingClassifier(n_estimators=6, max_features=0.7, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=12, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=15, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=12, min_samples_leaf=4),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=12, max_depth=4, enable_categorical=True),
    "lightgbm": lambda: lightgbm.LGBMClassifier(**LIGHT),
}
WITHOUT_RELATIONS = ["plain", "prices", "one-way"]


def numbered(seed, n_classes):
    X, y = table(seed, n_classes)
    return X, np.unique(y, return_inverse=True)[1]


def solve_and_check(model, X, y, grid, rows=40):
    X, y = X[:rows], y[:rows]
    result = sapper.audit(model, X, y, grid.threat(), methods=[TreeSolver()], time_limit=None)
    grid.check(result, model.predict, X, y, closed=True)
    return result


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_closes_on_the_brute_force_answer(kind, n_classes):
    X, y = numbered(len(kind), n_classes)
    model = pipeline(CLASSIFIERS[kind]()).fit(X, y)
    for norm in NORMS:
        for constraints in WITHOUT_RELATIONS:
            solve_and_check(model, X, y, Grid.of(norm, constraints), rows=20)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kind", ["histogram", "xgboost", "lightgbm"])
def test_native_categories_and_missing_values(kind, n_classes):
    X, y = numbered(3, n_classes)
    X = X.astype({"colour": "category"})
    model = CLASSIFIERS[kind]().fit(X, y)
    for norm in NORMS:
        solve_and_check(model, X, y, Grid.of(norm, "prices"))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["forest", "xgboost"])
def test_targets_and_budgets(kind, norm):
    X, y = numbered(5, 4)
    model = pipeline(CLASSIFIERS[kind]()).fit(X, y)
    for more in (
        {"target": [0]},
        {"target": [1, 3]},
        {"budget": 1.0},
        {"budget": 1.5, "target": [2]},
        {"budget": 0},
    ):
        solve_and_check(model, X, y, Grid.of(norm, "prices", **more), rows=25)


@pytest.mark.parametrize("norm", NORMS)
def test_free_moves(norm):
    X, y = numbered(6, 2)
    model = pipeline(CLASSIFIERS["xgboost"]()).fit(X, y)
    solve_and_check(model, X, y, Grid(norm, prices={"count": (0, 1), "colour": (0, 0)}))


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7, 1 / 3])
@pytest.mark.parametrize("kind", ["tree", "forest", "boosting", "lightgbm"])
def test_thresholds_that_votes_land_on(kind, threshold):
    X, y = table(7)
    for positive in ("class 0", "class 1"):
        model = FixedThresholdClassifier(
            pipeline(CLASSIFIERS[kind]()), threshold=threshold, pos_label=positive
        )
        solve_and_check(model.fit(X, y), X, y, Grid.of("l1", "prices"), rows=25)


@pytest.mark.parametrize(
    "regressor",
    [
        ensemble.RandomForestRegressor(6, max_depth=5, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=15, random_state=0),
        ensemble.HistGradientBoostingRegressor(max_iter=15),
        xgboost.XGBRegressor(n_estimators=10, max_depth=3),
        lightgbm.LGBMRegressor(**LIGHT),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_regression(regressor):
    X, y = table(8, 0)
    model = pipeline(regressor).fit(X, y)
    for norm in NORMS:
        solve_and_check(model, X, y, Grid.of(norm, "prices", deviation=2.0), rows=25)


@pytest.mark.parametrize(
    "estimator",
    [
        xgboost.XGBClassifier(n_estimators=12, max_depth=4, missing=0.5),
        xgboost.XGBClassifier(n_estimators=12, max_depth=4, missing=0),
        xgboost.XGBClassifier(n_estimators=12, max_depth=4, booster="dart", rate_drop=0.3),
        xgboost.XGBClassifier(n_estimators=12, max_depth=4, tree_method="exact", gamma=1),
        xgboost.XGBClassifier(n_estimators=12, max_depth=4, multi_strategy="multi_output_tree"),
        xgboost.XGBRFClassifier(n_estimators=8, max_depth=4),
        lightgbm.LGBMClassifier(**LIGHT, zero_as_missing=True),
        lightgbm.LGBMClassifier(**LIGHT, objective="multiclassova"),
        lightgbm.LGBMClassifier(**LIGHT, boosting_type="rf", subsample=0.6, subsample_freq=1),
    ],
)
def test_library_variants(estimator):
    X, y = numbered(9, 3)
    model = pipeline(estimator, MinMaxScaler).fit(X, y)
    for norm in NORMS:
        solve_and_check(model, X, y, Grid.of(norm, "prices"), rows=25)


def test_sparse_encodings_make_zero_missing_for_xgboost():
    X, y = numbered(10, 2)
    model = (
        pipeline(CLASSIFIERS["xgboost"](), MinMaxScaler)
        .set_params(columntransformer__sparse_threshold=1)
        .fit(X, y)
    )
    for norm in NORMS:
        solve_and_check(model, X, y, Grid.of(norm, "prices"))


def test_monotone_steps_keep_their_proofs():
    X, y = numbered(11, 2)
    model = pipeline(CLASSIFIERS["forest"](), lambda: QuantileTransformer(n_quantiles=20)).fit(X, y)
    solve_and_check(model, X, y, Grid.of("l2", "prices"))


@pytest.mark.parametrize("norm", NORMS)
def test_witnesses_obey_relations(norm):
    X, y = numbered(12, 2)
    model, grid = pipeline(CLASSIFIERS["xgboost"]()).fit(X, y), Grid.of(norm, "relations")
    result = sapper.audit(model, X[:60], y[:60], grid.threat(), methods=[TreeSolver()])
    grid.check(result, model.predict, X[:60], y[:60], closed=False)
    assert result.counts["unknown"] == 0
