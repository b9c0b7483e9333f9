"""A fitted model as its transformers and its last step, so that the last step alone can be trained another way."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from sapper._types import Array
from sapper.models.core import Unreadable, is_stock
from sapper.models.encoder import Encoder, category_codes
from sapper.models.feed import Feed
from sapper.models.lineage import Lineage, Tracer
from sapper.models.model import known_categories
from sapper.models.parts import active_steps
from sapper.threat import Threat
from sapper.threat.compile import compile_space
from sapper.threat.table import Table
from sapper.threat.threat import spending_limit


def last_step(model: Any) -> Any:
    return last_step(model.steps[-1][1]) if is_stock(model, Pipeline) else model


def with_last_step(model: Any, last: Any) -> Any:
    """The model with another last step. The two share their transformers."""
    if not is_stock(model, Pipeline):
        return last
    *steps, (name, inner) = model.steps
    return Pipeline([*steps, (name, with_last_step(inner, last))])


def _transformers(model: Any) -> list[Any]:
    if not is_stock(model, Pipeline):
        return []
    return active_steps(model.steps[:-1]) + _transformers(model.steps[-1][1])


@dataclass(frozen=True)
class Front:
    """The transformers of a model that was fitted on the table `X`. Methods raise `Unreadable` if they are opaque."""

    model: Any
    X: Any
    threat: Threat

    def transform(self, X: Any) -> Any:
        for step in _transformers(self.model):
            X = step.transform(X)
        return X

    @cached_property
    def encoded(self) -> Any:
        """The rows as the last step receives them."""
        return self.transform(self.X)

    @cached_property
    def encoder(self) -> Encoder:
        if isinstance(self.X, list):
            raise Unreadable("the rows are not a table")
        table, steps = Table(self.X), _transformers(self.model)
        space = compile_space(self.threat, table, known_categories(self.model, table))
        columns = np.arange(table.n_columns)
        lineage = Tracer().trace(steps, Lineage.of(columns))
        encoder = Encoder(space, Feed(columns), steps, lineage, lambda rows: category_codes({}, rows))
        encoder.require_separate("this method needs each column to come from one")
        return encoder

    @cached_property
    def trend(self) -> Array:
        """For each encoded column: 1 if it rises with its feature, -1 if it falls, else 0, as for categories."""
        space, base = self.encoder.space, self.encoder.base
        low, high = self.encoder(np.where(space.categorical, base, np.stack([space.least, space.most])))
        return np.sign(np.nan_to_num(high - low))

    def encoded_threat(self, strength: float) -> Threat:
        """The threat with its budget times `strength`, over the encoded columns, where categories change by degrees."""
        budget = self.threat.budget and strength * self.threat.budget
        if not _transformers(self.model):
            return self.threat.replace(budget=budget)
        space, j, affine = self.encoder.space, self.encoder.feature, self.encoder.affine
        if space.reach or space.surcharge or space.deletable.size:
            raise Unreadable("this adversary cannot be carried through the pipeline's steps")
        coded, slope = space.categorical[j], affine.matrix[j, np.arange(len(j))]
        turned = np.where(slope < 0, [[1], [0]], [[0], [1]])
        low, high = np.stack([space.low, space.high])[turned, j] * np.where(slope, slope, 1) + affine.offset
        low = np.where(coded, self.encoder.by_code.min(axis=0).toarray().ravel(), low)
        high = np.where(coded, self.encoder.by_code.max(axis=0).toarray().ravel(), high)
        price = np.stack([space.price_down, space.price_up])[turned, j]
        free = np.stack([space.falls, space.rises])[turned, j] & (slope != 0)
        free |= coded & space.mutable[j] & (high > low) & (price.min(axis=0) <= spending_limit(budget))
        if space.norm != "l0":
            price = price / np.where(free.any(axis=0), np.where(coded, high - low, abs(slope)), 1)
        paired = coded & (np.bincount(j)[j] > 1)  # a new category changes two one-hot columns
        price = price / np.where(paired, {"l2": np.sqrt(2), "linf": 1}.get(space.norm, 2), 1)
        seen = compile_space(Threat(), Table(self.encoded))  # an imputed value may lie outside the bounds
        return Threat(
            space.norm,
            budget,
            bounds=(np.minimum(low, seen.least), np.maximum(high, seen.most)),
            weights=dict(enumerate(price.T)),
            step=dict(enumerate(space.step[j] * abs(slope))),
            immutable=np.flatnonzero(~free.any(axis=0)),
            increase_only=np.flatnonzero(free[1] & ~free[0]),
            decrease_only=np.flatnonzero(free[0] & ~free[1]),
            source=self.threat.source,
            target=self.threat.target,
        )
