"""CatBoost, read from its own JSON form. It casts inputs to float32 and goes left up to the border.

A split on one categorical column, by one-hot value or by target statistic, is a function of the category.
CatBoost itself is asked for that function, so its statistics and priors are not restated here.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import catboost
import numpy as np
import pandas as pd
from scipy.special import logit

from sapper._types import Array
from sapper.errors import first_line
from sapper.models.core import Reading, Rule, Unreadable, is_stock
from sapper.models.encoder import Encoder, dense
from sapper.models.trees import Tree, fold_trees, last_single
from sapper.threat.space import EPS64

_LAST_FINITE = np.nextafter(2.0**128 - 2.0**103, 0)  # any greater float64 is infinite as a float32
_MOST_VALUES = 2**24
_HASH_FACTOR, _NO_KEY = 0x4906BA494954CB65, 2**64 - 1  # of the tables of target statistics


class _Test(NamedTuple):
    """A split, as `Tree` describes one. `members` are the categories that go left."""

    column: int = 0
    cut: float = 0.0
    missing_left: bool = True
    members: tuple[int, ...] | None = None


def read(estimator: Any, encoder: Encoder) -> Reading | None:
    if not is_stock(estimator, catboost.CatBoost):
        return None
    if estimator.get_text_feature_indices() or estimator.get_embedding_feature_indices():
        raise Unreadable("CatBoost's text and embedding features are not read")
    if len(estimator.get_leaf_values()) > _MOST_VALUES:
        raise Unreadable(f"its trees have more than {_MOST_VALUES:,} leaf values")
    try:
        return _read(estimator, encoder)
    except catboost.CatBoostError as error:
        raise Unreadable(f"reading it failed ({first_line(error)})") from error


def categories(estimator: Any, typed: list[int]) -> dict[int, list[Any]]:
    """CatBoost keeps only hashes of its categories, so those of the threat or the rows stand in."""
    return {k: [] for k in estimator.get_cat_feature_indices()}


def _read(estimator: Any, encoder: Encoder) -> Reading:
    coded = estimator.get_cat_feature_indices()
    by_code = _rows_by_code(encoder, coded) if coded else None
    with TemporaryDirectory() as folder:  # given rows, the file also lists the hashes of their categories
        pool = catboost.Pool(by_code, cat_features=coded) if coded else None
        estimator.save_model(f"{folder}/model.json", format="json", pool=pool)
        model = json.loads(Path(folder, "model.json").read_text(encoding="utf-8"))
    splits = {split["split_index"]: split for split in _splits(model)}
    tests = _numeric_tests(model, splits)
    vouched: tuple[int, ...] = ()
    if coded:
        known = {k: pd.Index(pd.DataFrame(by_code).iloc[:, k].astype(object).unique()) for k in coded}
        encoder = replace(encoder, numbers=partial(_numbers, known))
        vouched = tuple(k for k in coded if _all_named(model, k, known[k]))
        others = [split for index, split in splits.items() if index not in tests]
        tests |= _categorical_tests(model, others, by_code, encoder.numbers(by_code))

    scale, bias = estimator.get_scale_and_bias()
    bias = np.atleast_1d(np.asarray(bias, dtype=float))
    shift = int(len(bias) == 1)
    outputs = list(range(shift, len(bias) + shift))
    trees = [_symmetric(tree, tests, outputs) for tree in model.get("oblivious_trees", ())]
    trees += [_nested(tree, tests, outputs) for tree in model.get("trees", ())]
    trees = [replace(tree, value=scale * tree.value) for tree in trees]

    count = len(estimator.classes_)
    boundary = logit(estimator._object._get_binclass_probability_threshold()) if count and shift else 0.0
    rule = Rule("argmax", count) if count else Rule("value")
    core = fold_trees(encoder, rule, trees, np.pad(bias - boundary, (shift, 0)), 4 * EPS64)
    return Reading(core, partial(_raw, estimator, boundary), vouched=vouched)


def _all_named(model: dict[str, Any], column: int, names: pd.Index) -> bool:
    """Whether these names cover every category that the model tells apart in a column."""
    info = model["features_info"]
    feature = next(f for f in info["categorical_features"] if f["flat_feature_index"] == column)
    spellings = set(map(str, names))
    hashes = {
        np.uint32(e["hash"]).astype(np.int32).item()
        for e in info["cat_features_hash"]
        if e["value"] in spellings
    }
    keys, singled = {h * _HASH_FACTOR**2 % 2**64 for h in hashes} | {_NO_KEY}, set(feature.get("values", ()))
    for identifier, table in model.get("ctr_data", {}).items():
        own = [part.get("cat_feature_index") for part in json.loads(identifier)["identifier"]]
        if own == [feature["feature_index"]] and not keys >= set(
            map(int, table["hash_map"][:: table["hash_stride"]])
        ):
            return False
    return not singled or singled < hashes  # and one that no one-hot split singles out


def _raw(estimator: Any, boundary: float, encoded: Any) -> Array:
    try:
        return estimator.predict(encoded, prediction_type="RawFormulaVal") - boundary
    except catboost.CatBoostError as error:
        raise Unreadable(f"it refuses some changed rows ({first_line(error)})") from error


def _splits(model: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for tree in model.get("oblivious_trees", ()):
        yield from tree["splits"] or ()
    for root in model.get("trees", ()):
        yield from (node["split"] for node in _nodes(root) if "split" in node)


def _numeric_tests(model: dict[str, Any], splits: dict[int, Any]) -> dict[int, _Test]:
    features = {f["feature_index"]: f for f in model["features_info"].get("float_features", ())}
    numeric = {index: split for index, split in splits.items() if split["split_type"] == "FloatFeature"}
    borders = np.array([split["border"] for split in numeric.values()], dtype=np.float32).astype(np.float64)
    cuts = np.minimum(last_single(borders, inclusive=True), _LAST_FINITE)
    tests = {}
    for (index, split), cut in zip(numeric.items(), cuts):
        feature = features[split["float_feature_index"]]
        missing_right = feature["has_nans"] and feature["nan_value_treatment"] == "AsTrue"
        tests[index] = _Test(feature["flat_feature_index"], cut, not missing_right)
    return tests


def _rows_by_code(encoder: Encoder, coded: list[int]) -> Any:
    """Rows for the estimator in which each categorical column takes every one of its categories."""
    encoder.require_separate("the exact tree solver needs splits on one feature at a time")
    features = encoder.feature[coded]
    counts = encoder.space.n_categories[features]
    points = np.tile(encoder.base, (counts.max(), 1))
    points[:, features] = np.minimum(np.arange(len(points))[:, None], counts - 1)
    return encoder.transform(points)


def _numbers(known: dict[int, pd.Index], encoded: Any) -> Array:
    """Like `dense`, with each categorical column as positions among its known values."""
    frame = pd.DataFrame(encoded)
    return np.column_stack(
        [
            known[k].get_indexer(column.astype(object)) if k in known else dense(column.to_frame())[:, 0]
            for k, (_, column) in enumerate(frame.items())
        ]
    ).astype(np.float64)


def _categorical_tests(model: dict[str, Any], splits: list[Any], rows: Any, codes: Array) -> dict[int, _Test]:
    """Which categories each split sends left, according to a model with one stump for each split."""
    if not splits:
        return {}
    columns = _categorical_columns(model["features_info"], splits)
    stumps = [{"splits": [split], "leaf_values": [0, 1], "leaf_weights": [1, 1]} for split in splits]
    kept = {key: model[key] for key in ("features_info", "ctr_data") if key in model}
    with TemporaryDirectory() as folder:
        path = Path(folder, "stumps.json")
        content = kept | {"model_info": {}, "oblivious_trees": stumps, "scale_and_bias": [1, [0]]}
        path.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        sides = catboost.CatBoost().load_model(str(path), format="json").calc_leaf_indexes(rows)
    return {
        split["split_index"]: _Test(k, members=tuple(np.unique(codes[side == 0, k]).astype(int).tolist()))
        for split, k, side in zip(splits, columns, sides.T, strict=True)
    }


def _categorical_columns(info: dict[str, Any], splits: list[Any]) -> list[int]:
    """The column behind each split. CatBoost numbers all borders, then one-hot values, then statistics' borders."""
    coded = info["categorical_features"]
    column = {feature["feature_index"]: feature["flat_feature_index"] for feature in coded}
    first = sum(len(feature["borders"] or ()) for feature in info.get("float_features", ()))
    owners = [[feature["feature_index"]] for feature in coded for _ in feature.get("values", ())]
    for statistic in info.get("ctrs", ()):
        members = [element.get("cat_feature_index") for element in statistic["elements"]]
        owners += [members] * len(statistic["borders"])
    used = [owners[split["split_index"] - first] for split in splits]
    if any(len(members) > 1 for members in used):
        raise Unreadable(
            "it splits on target statistics of combinations of columns (max_ctr_complexity=1 trains without)"
        )
    return [column[members[0]] for members in used]


def _symmetric(tree: dict[str, Any], tests: dict[int, _Test], outputs: list[int]) -> Tree:
    """The last split decides the highest bit of a leaf's number, so it is the root."""
    levels = [tests[split["split_index"]] for split in reversed(tree["splits"] or ())]
    n_inner = 2 ** len(levels) - 1
    left = np.concatenate([2 * np.arange(n_inner) + 1, np.full(n_inner + 1, -1)])
    value = np.pad(np.reshape(tree["leaf_values"], (n_inner + 1, -1)), ((n_inner, 0), (0, 0)))
    levels.append(_Test())
    return _tree(left, levels, 2 ** np.arange(len(levels)), value, outputs)


def _nested(root: dict[str, Any], tests: dict[int, _Test], outputs: list[int]) -> Tree:
    nodes = _nodes(root)
    inner = np.array(["split" in node for node in nodes])
    own = [tests[node["split"]["split_index"]] if "split" in node else _Test() for node in nodes]
    value = np.array([np.broadcast_to(node.get("value", 0.0), len(outputs)) for node in nodes])
    left = np.where(inner, 2 * np.cumsum(inner) - 1, -1)
    return _tree(left, own, np.ones(len(nodes), dtype=int), value, outputs)


def _nodes(root: dict[str, Any]) -> list[dict[str, Any]]:
    """A tree's nodes, breadth first."""
    nodes = [root]
    for node in nodes:
        if "split" in node:
            nodes.extend((node["left"], node["right"]))
    return nodes


def _tree(left: Array, tests: list[_Test], repeats: Array, value: Array, outputs: list[int]) -> Tree:
    """A tree in which a right child follows its sibling, and each test serves `repeats` nodes in a row."""
    column, cut, missing_left = (np.repeat([test[k] for test in tests], repeats) for k in range(3))
    sets = {
        node: test.members
        for test, end, count in zip(tests, np.cumsum(repeats), repeats)
        if test.members is not None
        for node in range(end - count, end)
    }
    return Tree(left, left + 1, column, cut, missing_left, value, outputs, sets)
