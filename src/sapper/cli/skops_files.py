"""Load a skops file, trusting only vetted types, and only once their indices are known to be in range.

scikit-learn follows a tree's indices in C without checking them, which is why skops distrusts trees.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skops.io
from sklearn import feature_selection, metrics, model_selection
from sklearn._loss import loss
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
from sklearn.gaussian_process import kernels
from sklearn.neighbors import BallTree, KDTree
from sklearn.tree._tree import Tree

from sapper._reading import check_zip
from sapper._types import Array
from sapper.errors import InputError, listing

# Beyond what skops trusts itself. None of these runs code that it is given by name, or writes a file.
_VETTED = {
    "builtins": "object",
    "collections": "OrderedDict",
    "functools": "partial",
    "lightgbm.basic": "Booster",
    "lightgbm.sklearn": "LGBMClassifier LGBMRegressor",
    "numpy": "dtype floating integer mean median number",
    "sapper.detectors.centroid": "CentroidDetector",
    "sapper.detectors.ngram": "NGramDetector",
    "sapper.detectors.pca": "PCADetector",
    "scipy._lib.array_api_compat.numpy._aliases": "asarray",
    "scipy.interpolate._bsplines": "BSpline",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "_RemainderColsList make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_extraction.text": "CountVectorizer HashingVectorizer TfidfTransformer TfidfVectorizer",
    "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "sklearn.impute._iterative": "IterativeImputer _ImputerTriplet",
    "sklearn.metrics._dist_metrics": "ChebyshevDistance64 EuclideanDistance64 ManhattanDistance64",
    "sklearn.metrics._scorer": "_CurveScorer _MultimetricScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._search_successive_halving": "HalvingGridSearchCV HalvingRandomSearchCV",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "sklearn.utils.validation": "check_array",
    "xgboost.callback": "EarlyStopping EvaluationMonitor",
    "xgboost.collective": "communicator_print",
    "xgboost.core": "Booster",
    "xgboost.sklearn": "XGBClassifier XGBRegressor XGBRFClassifier XGBRFRegressor",
}


def load_skops(path: Path) -> Any:
    check_zip(path)
    extra = skops.io.get_untrusted_types(file=path)
    if untrusted := sorted(set(extra) - _trusted()):
        raise InputError(
            f"it holds types that sapper does not trust: {listing(untrusted)}; if you trust the file, "
            "load it in a Python file of your own and pass that as file.py:model"
        )
    model = skops.io.load(path, trusted=extra)
    for part in _objects(model):
        if not _is_sound(part):
            raise InputError(f"its {type(part).__name__} has indices out of range, so the file is damaged")
    return model


def _trusted() -> set[str]:
    """The vetted names, and scikit-learn's scores, splitters, losses and kernels."""
    families = [
        (metrics, lambda name, _: name.endswith(("_score", "_error", "_loss", "_corrcoef", "_deviance"))),
        (feature_selection, lambda _, member: inspect.isfunction(member)),
        (model_selection, lambda _, member: hasattr(member, "get_n_splits")),
        (loss, lambda _, member: inspect.isclass(member) and issubclass(member, loss.BaseLoss)),
        (kernels, lambda _, member: inspect.isclass(member) and issubclass(member, kernels.Kernel)),
    ]
    found = [m for module, belongs in families for name, m in vars(module).items() if belongs(name, m)]
    names = {f"{m.__module__}.{m.__name__}" for m in found if callable(m)}
    return names | {f"{module}.{name}" for module, listed in _VETTED.items() for name in listed.split()}


def _objects(model: Any) -> Iterator[Any]:
    """Everything that a model holds, each once."""
    pending, seen = [model], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or inspect.isclass(item) or inspect.isroutine(item):
            continue
        seen[id(item)] = item
        yield item
        if isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple | set):
            pending += item
        elif isinstance(item, np.ndarray) and item.dtype == object:
            pending += list(item.flat)
        elif isinstance(item, partial):
            pending += [item.func, item.args, item.keywords]
        pending += getattr(item, "__dict__", {}).values()


def _is_sound(part: Any) -> bool:
    if isinstance(part, Tree):
        return _sound_tree(part)
    if isinstance(tree := getattr(part, "__dict__", {}).get("tree_"), Tree):
        return tree.n_features == part.n_features_in_
    if isinstance(part, BaseGradientBoosting) and hasattr(part, "estimators_"):
        widths = {member.tree_.n_features for member in part.estimators_.flat}
        return widths == {part.n_features_in_} and part.estimators_.shape[1] == part.n_trees_per_iteration_
    if isinstance(part, BaseHistGradientBoosting):
        return all(
            _sound_predictor(tree, part) for trees in getattr(part, "_predictors", ()) for tree in trees
        )
    return _sound_neighbours(part) if isinstance(part, KDTree | BallTree) else True


def _sound_tree(tree: Tree) -> bool:
    if not 0 < tree.node_count == tree.capacity:
        return False
    left, right = tree.children_left, tree.children_right
    return _sound_nodes(left != -1, left, right, tree.feature, tree.n_features)


def _sound_predictor(tree: Any, owner: Any) -> bool:
    nodes = tree.nodes
    inner = nodes["is_leaf"] == 0
    if not _sound_nodes(inner, nodes["left"], nodes["right"], nodes["feature_idx"], owner.n_features_in_):
        return False
    by_category, sets = nodes[inner & (nodes["is_categorical"] != 0)], tree.raw_left_cat_bitsets
    return not len(by_category) or bool(
        sets.shape[1:] == (8,)
        and _within(by_category["bitset_idx"], 0, len(sets))
        and owner._bin_mapper.is_categorical_[by_category["feature_idx"]].all()
    )


def _sound_nodes(inner: Array, left: Array, right: Array, feature: Array, width: int) -> bool:
    """Children come after their parent, which rules out loops, and have no other parent."""
    children, parents = np.append(left[inner], right[inner]), np.tile(np.flatnonzero(inner), 2)
    in_range = _within(children, parents + 1, len(inner)) and _within(feature[inner], 0, width)
    return len(inner) > 0 and in_range and len(np.unique(children)) == len(children)


def _sound_neighbours(tree: Any) -> bool:
    data, order, nodes, boxes = tree.get_arrays()
    return (
        boxes.shape == (1 + isinstance(tree, KDTree), len(nodes), data.shape[1])
        and 0 < len(nodes) == tree.__getstate__()[6]
        and _within(order, 0, len(data))
        and _within(np.append(nodes["idx_start"], nodes["idx_end"]), 0, len(order) + 1)
        and _within(2 * np.flatnonzero(nodes["is_leaf"] == 0) + 2, 0, len(nodes))
    )


def _within(values: Array, low: Any, end: int) -> bool:
    return bool(((low <= values) & (values < end)).all())
