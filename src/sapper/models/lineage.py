"""Follow each column through a pipeline's transformers: where it comes from, and what was done to it.

Only structure is worked out here. The numbers come from running the transformers (see `encoder`).
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from sklearn import decomposition, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.random_projection import BaseRandomProjection

from sapper._types import Array
from sapper.models.core import Unreadable, is_stock
from sapper.models.feed import selected
from sapper.models.parts import active_steps

MIXED = -1


class Shape(IntEnum):
    """How an encoded column depends on a numeric source that is not missing."""

    COPY = 0
    AFFINE = 1
    MONOTONE = 2


@dataclass(frozen=True)
class Lineage:
    """For each encoded column: its column in the table, or `MIXED`; its `Shape`; the step to blame for it."""

    source: Array
    shape: Array
    blame: Array

    @classmethod
    def of(cls, columns: Array) -> "Lineage":
        return cls(columns, np.zeros(len(columns), dtype=int), np.full(len(columns), "", dtype=object))

    @classmethod
    def join(cls, parts: list["Lineage"]) -> "Lineage":
        return cls(*(np.concatenate([getattr(p, f) for p in parts]) for f in ("source", "shape", "blame")))

    def take(self, index: Any) -> "Lineage":
        return Lineage(self.source[index], self.shape[index], self.blame[index])

    def through(self, step: Any, shape: Shape) -> "Lineage":
        if shape > Shape.AFFINE and (self.source == MIXED).any():
            raise Unreadable(
                f"{_name(step)} is not linear, and it follows {self.blame[self.source == MIXED][0]}"
            )
        blamed = (self.shape < shape) & (self.source != MIXED)
        return Lineage(self.source, np.maximum(self.shape, shape), np.where(blamed, _name(step), self.blame))


class Tracer:
    """Traces transformers, and collects the categories that they know, by table column."""

    def __init__(self) -> None:
        self.known: dict[int, list[Any]] = {}

    def learn(self, owner: Any, columns: Lineage, categories: dict[int, Any]) -> None:
        for k, values in categories.items():
            if columns.shape[k] != Shape.COPY and columns.source[k] not in self.known:
                raise Unreadable(f"{_name(owner)} takes its categories from the output of {columns.blame[k]}")
            if columns.shape[k] == Shape.COPY:
                self.known.setdefault(int(columns.source[k]), []).extend(values)

    def trace(self, steps: list[Any], columns: Lineage) -> Lineage:
        for step in steps:
            columns = self._step(step, columns)
        return columns

    def _step(self, step: Any, columns: Lineage) -> Lineage:
        if step == "passthrough":
            return columns
        if is_stock(step, FrozenEstimator):
            return self._step(step.estimator, columns)
        if is_stock(step, Pipeline):
            return self.trace(active_steps(step.steps), columns)
        if is_stock(step, ColumnTransformer):
            branches = [(n, s, columns.take(selected(step, keys))) for n, s, keys in step.transformers_]
            return self._branches(step, branches)
        if is_stock(step, FeatureUnion):
            return self._branches(step, [(n, s, columns) for n, s in step.transformer_list])
        if is_stock(step, SelectorMixin):
            return columns.take(step.get_support())
        if is_stock(step, impute.SimpleImputer, impute.MissingIndicator):
            return self._imputed(step, columns)
        if is_stock(step, *_ENCODERS):
            self.learn(step, columns, dict(enumerate(step.categories_)))
            return columns.take(np.repeat(np.arange(len(columns.source)), _widths(step))).through(
                step, Shape.AFFINE
            )
        if is_stock(step, *_MIXERS):
            return self._mixed(step, columns)
        return columns.through(step, _shape(step))

    def _branches(self, owner: Any, branches: list[tuple[str, Any, Lineage]]) -> Lineage:
        outputs, obstacles = [], []
        for name, step, columns in branches:
            try:  # go on past an obstacle, to learn the other branches' categories
                if step != "drop" and len(columns.source):
                    weighted = name in (owner.transformer_weights or {})
                    outputs.append(self._step(step, columns).through(owner, Shape(weighted)))
            except Unreadable as obstacle:
                obstacles.append(obstacle)
        if obstacles:
            raise obstacles[0]
        return Lineage.join(outputs)

    def _imputed(self, step: Any, columns: Lineage) -> Lineage:
        if not pd.isna(step.missing_values):
            raise Unreadable(f"{_name(step)} treats the ordinary value {step.missing_values!r} as missing")
        if isinstance(step, impute.MissingIndicator):
            return columns.take(step.features_).through(step, Shape.AFFINE)
        kept = columns.take(step.keep_empty_features | ~pd.isna(step.statistics_))
        return Lineage.join([kept, self._imputed(step.indicator_, columns)]) if step.add_indicator else kept

    def _mixed(self, step: Any, columns: Lineage) -> Lineage:
        bent = (columns.shape > Shape.AFFINE) & ~np.isin(columns.source, list(self.known))
        if bent.any():
            raise Unreadable(
                f"{_name(step)} mixes the outputs of {columns.blame[bent][0]}, which is not linear"
            )
        width = len(step.get_feature_names_out())
        return Lineage(
            np.full(width, MIXED), np.full(width, Shape.AFFINE), np.full(width, _name(step), object)
        )


_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_MIXERS = (
    decomposition.PCA,
    decomposition.IncrementalPCA,
    decomposition.TruncatedSVD,
    decomposition.FactorAnalysis,
    decomposition.FastICA,
    LinearDiscriminantAnalysis,
    BaseRandomProjection,
)
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
)
_MONOTONE = (preprocessing.PowerTransformer, preprocessing.QuantileTransformer, preprocessing.Binarizer)
_MONOTONE_FUNCTIONS = (np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt, np.arcsinh, np.tanh)


def _shape(step: Any) -> Shape:
    if is_stock(step, *_SCALERS):
        return Shape.MONOTONE if getattr(step, "clip", False) else Shape.AFFINE
    if is_stock(step, *_MONOTONE) or (
        is_stock(step, preprocessing.KBinsDiscretizer) and step.encode == "ordinal"
    ):
        return Shape.MONOTONE
    if is_stock(step, preprocessing.FunctionTransformer) and not step.kw_args:
        if step.func is None:
            return Shape.COPY
        if any(step.func is function for function in _MONOTONE_FUNCTIONS):
            return Shape.MONOTONE
    raise Unreadable(f"the step {_name(step)} is not one that sapper can see through")


def _widths(encoder: Any) -> Any:
    """How many columns an encoder makes of each input."""
    if isinstance(encoder, preprocessing.OneHotEncoder):
        widths = np.array([len(values) for values in encoder.categories_])
        for k, rare in enumerate(getattr(encoder, "infrequent_categories_", [])):
            widths[k] -= 0 if rare is None else len(rare) - 1
        return widths - (
            0 if encoder.drop_idx_ is None else [index is not None for index in encoder.drop_idx_]
        )
    return len(encoder.classes_) if getattr(encoder, "target_type_", "") == "multiclass" else 1


def _name(step: Any) -> str:
    function = getattr(getattr(step, "func", None), "__name__", "")
    return type(step).__name__ + (f"({function})" if function else "")
