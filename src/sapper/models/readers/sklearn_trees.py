"""scikit-learn's trees, forests and boosting."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble._iforest import _average_path_length

from sapper._types import Array
from sapper.models.core import Reading, Rule, Unreadable, is_stock, rule_of
from sapper.models.encoder import Encoder
from sapper.models.trees import Tree, fold_trees, last_single
from sapper.threat.space import EPS64

_TREES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BAGGING = (ensemble.BaggingClassifier, ensemble.BaggingRegressor)
_BOOSTING = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def read(estimator: Any, encoder: Encoder) -> Reading | None:
    if is_stock(estimator, *_TREES, *_FORESTS):
        return _averaged(estimator, encoder)
    if is_stock(estimator, *_BAGGING) and is_stock(estimator.estimator_, *_TREES):
        return _averaged(estimator, encoder)
    if is_stock(estimator, ensemble.AdaBoostClassifier) and is_stock(estimator.estimator_, *_TREES):
        return _adaboost(estimator, encoder)
    if is_stock(estimator, *_BOOSTING):
        return _boosted(estimator, encoder)
    if is_stock(estimator, *_HISTOGRAM):
        return _histogram(estimator, encoder)
    if is_stock(estimator, ensemble.IsolationForest):
        return _isolation(estimator, encoder)
    return None


def categories(estimator: Any, typed: list[int]) -> dict[int, list[Any]]:
    if not is_stock(estimator, *_HISTOGRAM) or estimator.is_categorical_ is None:
        return {}
    known = estimator._preprocessor.named_transformers_["encoder"].categories_
    return dict(zip(np.flatnonzero(estimator.is_categorical_).tolist(), map(list, known)))


def plain_tree(member: Any, value: Array, outputs: Any, columns: Array | None = None) -> Tree:
    """A fitted tree with these values. It casts its input to float32 and goes left up to the threshold."""
    nodes = member.tree_
    column = np.maximum(nodes.feature, 0)
    cut = last_single(nodes.threshold, inclusive=True)
    column = column if columns is None else columns[column]
    return Tree(
        nodes.children_left, nodes.children_right, column, cut, nodes.missing_go_to_left > 0, value, outputs
    )


def _averaged(estimator: Any, encoder: Encoder) -> Reading:
    members = getattr(estimator, "estimators_", [estimator])
    columns = getattr(estimator, "estimators_features_", [None] * len(members))
    rule, count = rule_of(estimator, n_outputs=members[0].n_outputs_), len(members)
    if not hasattr(estimator, "classes_"):
        scores = range(rule.n_classes) or [1]
        trees = [plain_tree(m, m.tree_.value[:, :, 0] / count, scores, c) for m, c in zip(members, columns)]
        return Reading(
            fold_trees(encoder, rule, trees, np.zeros(scores[-1] + 1), 4 * EPS64), estimator.predict
        )
    # A bagged tree has columns only for the classes in its sample.
    outputs = [m.classes_.astype(int) if m is not estimator else range(rule.n_classes) for m in members]
    trees = [plain_tree(m, m.tree_.value[:, 0], o, c) for m, o, c in zip(members, outputs, columns)]
    core = fold_trees(encoder, rule, trees, np.zeros(rule.n_classes), EPS64, voting=True)
    return Reading(core, lambda encoded: estimator.predict_proba(encoded) * count, voters=count)


def _isolation(estimator: Any, encoder: Encoder) -> Reading:
    """A row is normal when ``-2**(-depth / usual)`` reaches `offset_`: when its summed depth reaches a level."""
    usual = len(estimator.estimators_) * float(_average_path_length([estimator._max_samples])[0])
    if not usual:
        raise Unreadable("each of its trees was grown from a single row")
    level = -usual * np.log2(-estimator.offset_)
    subsampled = estimator._max_features != estimator.n_features_in_
    trees = [
        plain_tree(member, (depth + rest - 1.0)[:, None], [1], columns if subsampled else None)
        for member, columns, depth, rest in zip(
            estimator.estimators_,
            estimator.estimators_features_,
            estimator._decision_path_lengths,
            estimator._average_path_length_per_tree,
        )
    ]
    core = fold_trees(encoder, Rule("argmax", 2, last_wins=True), trees, np.array([0, -level]), 8 * EPS64)
    return Reading(core, lambda encoded: -usual * np.log2(-estimator.score_samples(encoded)) - level)


def _adaboost(estimator: Any, encoder: Encoder) -> Reading:
    """SAMME: each tree adds its weight to the class it picks, and takes a share from the others."""
    rule, shares = rule_of(estimator), estimator.estimator_weights_ / estimator.estimator_weights_.sum()
    votes = np.where(np.eye(rule.n_classes), 1, -1 / (rule.n_classes - 1))
    votes = np.array([[0, -2], [0, 2]]) if rule.n_classes == 2 else votes
    trees = [
        plain_tree(member, share * votes[member.tree_.value[:, 0].argmax(axis=1)], range(rule.n_classes))
        for member, share in zip(estimator.estimators_, shares)
    ]
    return Reading(
        fold_trees(encoder, rule, trees, np.zeros(rule.n_classes), 4 * EPS64), estimator.decision_function
    )


def _boosted(estimator: Any, encoder: Encoder) -> Reading:
    start = estimator.init_
    constant = isinstance(start, DummyRegressor) or (
        isinstance(start, DummyClassifier) and start.strategy == "prior"
    )
    if not (start == "zero" or constant):
        raise Unreadable(f"its boosting starts from another model, {type(start).__name__}")
    bias = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), dtype=np.float32))[0]
    shift = int(len(bias) == 1)
    trees = [
        plain_tree(member, estimator.learning_rate * member.tree_.value[:, 0], [k + shift])
        for stage in estimator.estimators_
        for k, member in enumerate(stage)
    ]
    core = fold_trees(
        encoder, rule_of(estimator, last_wins=bool(shift)), trees, np.pad(bias, (shift, 0)), 4 * EPS64
    )
    raw = getattr(estimator, "decision_function", estimator.predict)
    return Reading(core, raw, slope=2.0 if estimator.loss == "exponential" else 1.0)


def _histogram(estimator: Any, encoder: Encoder) -> Reading:
    # With categorical features, the trees see ordinal codes, moved in front of the other columns.
    order = np.arange(estimator.n_features_in_)
    if estimator.is_categorical_ is not None:
        order = np.argsort(~estimator.is_categorical_, kind="stable")
        encoder = replace(
            encoder, numbers=lambda u: estimator._preprocessor.transform(u)[:, np.argsort(order)]
        )
    bias = estimator._baseline_prediction.ravel()
    shift = int(len(bias) == 1)
    trees = []
    for stage in estimator._predictors:
        for k, predictor in enumerate(stage):
            nodes = predictor.nodes
            bits = np.unpackbits(predictor.raw_left_cat_bitsets.view(np.uint8), axis=1, bitorder="little")
            by_category = np.flatnonzero(nodes["is_categorical"] & (nodes["is_leaf"] == 0))
            sets = {
                int(node): np.flatnonzero(bits[nodes["bitset_idx"][node]]).tolist() for node in by_category
            }
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
            test = order[nodes["feature_idx"]], nodes["num_threshold"], nodes["missing_go_to_left"] > 0
            trees.append(
                Tree(left, nodes["right"].astype(np.int64), *test, nodes["value"][:, None], [k + shift], sets)
            )
    core = fold_trees(encoder, rule_of(estimator), trees, np.pad(bias, (shift, 0)), 4 * EPS64)
    return Reading(core, getattr(estimator, "decision_function", estimator.predict))
