"""The steps before the final estimator, as a function of points.

`lineage` says which feature each encoded column depends on, and how. Given that, a few runs of the user's
own transformers yield the numbers, with their rounding, for every column at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sapper._types import Array
from sapper.models.core import Unreadable
from sapper.models.feed import Feed
from sapper.models.lineage import MIXED, Lineage, Shape
from sapper.threat.space import EPS32, EPS64, Space
from sapper.threat.table import row_blocks

_FAR = 2.0**40  # slopes are measured over this distance, so that offsets do not blur them
_FURTHEST = 1e30  # stands for an open bound when a transformer has to be run there
#: A pipeline takes about as long over this many cells as over one row, so a search puts many probes in each call.
_CELLS_PER_CALL = 2**15


def dense(encoded: Any) -> Array:
    """Encoded rows as a float64 array."""
    if isinstance(encoded, pd.DataFrame):
        return encoded.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.asarray(encoded.toarray() if sparse.issparse(encoded) else encoded, dtype=np.float64)


def category_codes(known: Mapping[int, Sequence[Any]], encoded: Any) -> Array:
    """Like `dense`, with category columns as positions in `known`, or failing that as their own codes."""
    if not isinstance(encoded, pd.DataFrame):
        return dense(encoded)
    columns = []
    for k, (_, column) in enumerate(encoded.items()):
        if isinstance(column.dtype, pd.CategoricalDtype):
            codes = (column.cat.set_categories(known[k]) if known.get(k) else column).cat.codes
            column = codes.where(codes >= 0)
        columns.append(column.to_numpy(dtype=np.float64, na_value=np.nan))
    return np.column_stack(columns)


@dataclass(frozen=True)
class Affine:
    """``encoded = space.lift(z) @ matrix + offset``."""

    matrix: sparse.csr_array
    offset: Array

    def fold(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        """A linear layer over encoded columns (`weights` is inputs by outputs) as one over lifted points."""
        return self.matrix @ weights, self.offset @ weights + bias

    def magnitude(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        """Like `fold` with nothing cancelling: the size of the numbers that get rounded on the way."""
        return abs(self.matrix) @ abs(weights), abs(self.offset) @ abs(weights) + abs(bias)


@dataclass(frozen=True)
class Encoder:
    """The user's transformers. `numbers` turns their output into what the estimator computes with."""

    space: Space
    feed: Feed
    steps: list[Any]
    lineage: Lineage
    numbers: Callable[[Any], Array] = field(default=dense)

    def transform(self, z: Array, *, wide: bool = False) -> Any:
        """What the final estimator receives for these points."""
        data = self.feed(self.space.codec.decode(z, wide=wide))
        for step in self.steps:
            data = step.transform(data)
        return data

    def __call__(self, z: Array, *, wide: bool = False) -> Array:
        with np.errstate(all="ignore"):
            blocks = row_blocks(len(z), max(z.shape[1], len(self.feature)))
            return np.vstack([self.numbers(self.transform(z[rows], wide=wide)) for rows in blocks])

    @cached_property
    def feature(self) -> Array:
        """The feature that each encoded column depends on, or `MIXED`."""
        return np.where(self.lineage.source == MIXED, MIXED, self.space.codec.feature[self.lineage.source])

    @cached_property
    def base(self) -> Array:
        """The first row: a point that the model is known to take."""
        return self.space.codec.encode(slice(0, 1))[0]

    @cached_property
    def sample(self) -> Any:
        """The first row as the estimator receives it, which shows its container and precision."""
        return self.transform(self.base[None])

    @cached_property
    def epsilon(self) -> float:
        """The relative rounding error of an encoded column."""
        dtypes = self.sample.dtypes if isinstance(self.sample, pd.DataFrame) else [self.sample.dtype]
        single = self.space.single.any() or any(dtype == np.float32 for dtype in dtypes)
        return 4 * len(self.steps) * (EPS32 if single else EPS64)

    def require_separate(self, need: str) -> None:
        """Refuse encoders with a column that depends on several features."""
        if (self.feature == MIXED).any():
            raise Unreadable(f"{self.lineage.blame[self.feature == MIXED][0]} mixes features, and {need}")

    @cached_property
    def by_code(self) -> sparse.csc_array:
        """Row `c`: each encoded column's value when its categorical feature has code `c`.

        In full, it would have as many cells as the square of a one-hot group's size.
        """
        counts = self.space.n_categories
        counts = np.where(np.isin(np.arange(len(counts)), self.feature), counts, 0)
        codes = np.minimum(np.arange(max(counts.max(), 1))[:, None], counts - 1)
        points = np.where(counts > 0, codes, self.base)
        if sparse.issparse(self.sample) and self.numbers is dense:
            parts = [sparse.coo_array(self.transform(points))]
        else:
            parts = [
                sparse.coo_array(self(points[rows])) for rows in row_blocks(len(points), len(self.feature))
            ]
        return sparse.csc_array(sparse.vstack(parts, dtype=np.float64))

    def coded(self, column: int) -> Array:
        """An encoded column's value for each code of its categorical feature."""
        table, values = self.by_code, np.zeros(self.by_code.shape[0])
        stored = slice(*table.indptr[column : column + 2])
        values[table.indices[stored]] = table.data[stored]
        return values[: self.space.n_categories[self.feature[column]]]

    @cached_property
    def when_missing(self) -> Array:
        """Each encoded column's value when its numeric feature is missing, if any row has such a gap."""
        return self(np.where(self.space.gaps, np.nan, self.base)[None])[0]

    @cached_property
    def affine(self) -> Affine:
        """The encoder as one affine map of lifted points."""
        space, feature = self.space, self.feature
        bent = (self.lineage.shape > Shape.AFFINE) & ~space.categorical[feature]
        if bent.any():
            raise Unreadable(f"the step {self.lineage.blame[bent][0]} is not linear")
        origin = np.where(space.categorical, self.base, 0.0)
        offset = self(origin[None], wide=True)[0]
        if (feature == MIXED).any():
            matrix = sparse.csr_array(self._by_slot(origin, offset))
        else:
            matrix = self._by_column(origin, offset)
        if not (np.isfinite(matrix.data).all() and np.isfinite(offset).all()):
            raise Unreadable("missing cells reach the estimator")
        return Affine(matrix, offset)

    def _by_column(self, origin: Array, offset: Array) -> sparse.csr_array:
        space, feature = self.space, self.feature
        numeric = np.flatnonzero(~space.categorical[feature])
        slope = (self(np.where(space.categorical, origin, _FAR)[None], wide=True)[0] - offset) / _FAR
        gapped = numeric[space.gaps[feature[numeric]]]
        offsets = sparse.kron(np.ones((self.by_code.shape[0], 1)), sparse.csr_array(offset[None]), "csc")
        shift = sparse.coo_array(self.by_code - offsets)
        real = shift.row < space.n_categories[feature[shift.col]]
        code, coded = shift.row[real], shift.col[real]
        slots = [feature[numeric], space.first_slot[feature[gapped]], space.first_slot[feature[coded]] + code]
        values = [slope[numeric], (self.when_missing - offset)[gapped], shift.data[real]]
        places = np.concatenate(slots), np.concatenate([numeric, gapped, coded])
        matrix = sparse.csr_array(
            (np.concatenate(values), places), shape=(len(space.slot_feature), len(feature))
        )
        matrix.eliminate_zeros()
        return matrix

    def _by_slot(self, origin: Array, offset: Array) -> Array:
        space = self.space
        feature, slot = space.slot_feature, np.arange(len(space.slot_feature))
        own, categorical = slot < space.size, space.categorical[feature]
        flagged = np.where(categorical, slot - space.first_slot[feature], np.nan)
        value = np.where(own, np.where(categorical, origin[feature], _FAR), flagged)
        matrix = np.empty((len(slot), len(offset)))
        for rows in row_blocks(len(slot), space.size):
            points = np.tile(origin, (len(slot[rows]), 1))
            points[np.arange(len(points)), feature[rows]] = value[rows]
            matrix[rows] = (self(points, wide=True) - offset) / np.where(own[rows], _FAR, 1.0)[:, None]
        return matrix

    def crossing(self, column: Array, level: Array) -> tuple[Array, Array]:
        """Where encoded columns of numeric features pass given levels, exact to the last bit.

        Returns, for each pair, `cut` and `rising`. If rising, the column is at most `level` exactly when the
        feature is at most `cut`; otherwise exactly when the feature is above `cut`.
        """
        cut, rising = level.copy(), np.ones(len(level), dtype=bool)
        todo = np.flatnonzero(self.lineage.shape[column] != Shape.COPY)
        copied_as_single = self.epsilon > 1e-10 and not self.space.single.all()
        todo = np.arange(len(level)) if copied_as_single else todo
        if todo.size:
            cut[todo], rising[todo] = self._bisect(column[todo], level[todo])
        return cut, rising

    def _bisect(self, column: Array, level: Array) -> tuple[Array, Array]:
        space, feature = self.space, self.feature[column]
        line = pd.Series(feature).groupby(feature).cumcount().to_numpy()
        depth = line.max() + 1

        def encoded(values: Array) -> Array:
            points = np.tile(self.base, (len(values), depth, 1))
            points[:, line, feature] = values
            return self(points.reshape(-1, space.size)).reshape(len(values), depth, -1)[:, line, column]

        whole, least, most = (each[feature] for each in (space.codec.whole, *space.extent))

        def ends(furthest: Array) -> tuple[Array, Array, Array, Array]:
            start, end = np.maximum(least, -furthest), np.minimum(most, furthest)
            at_start, at_end = encoded(np.stack([start, end]))
            return start, end, at_start, at_end

        try:
            start, end, at_start, at_end = ends(np.where(whole, 2.0**53, _FURTHEST))
        except ValueError:  # a power overflows out there, and nearer ends will do if every level lies between
            start, end, at_start, at_end = ends(
                1e3 * np.maximum(np.maximum(space.most, -space.least), 1)[feature]
            )
            if (((start > least) | (end < most)) & ((at_start <= level) == (at_end <= level))).any():
                raise
        if (undefined := np.isnan(at_start) | np.isnan(at_end)).any():
            name, blame = space.names[feature[undefined][0]], self.lineage.blame[column[undefined][0]]
            raise Unreadable(f"{blame} is undefined for some values of {name!r} that the bounds allow")
        rising = at_start <= at_end
        low, high = _ordinal(start), _ordinal(end)
        halvings = np.clip(np.log2(_CELLS_PER_CALL / depth / max(space.size, len(self.feature))), 1, 8)
        while (low + 1 < high).any():
            grid = _parted(low, high, int(halvings))
            before = (encoded(_from_ordinal(grid[1:-1])) <= level) == rising
            passed = np.logical_and.accumulate(before).sum(axis=0)
            low, high = np.take_along_axis(grid, np.stack([passed, passed + 1]), axis=0)
        always, never = (at_end <= level) == rising, (at_start <= level) != rising
        return np.where(always, np.inf, np.where(never, -np.inf, _from_ordinal(low))), rising


def _parted(low: Array, high: Array, halvings: int) -> Array:
    """Rows of integers from `low` to `high`, evenly spaced. Their difference might overflow."""
    grid = np.stack([low, high])
    for _ in range(halvings):
        below, above = grid[:-1], grid[1:]
        middles = (below >> 1) + (above >> 1) + (below & above & 1)
        grid = np.insert(grid, np.arange(1, len(grid)), middles, axis=0)
    return grid


def _ordinal(values: Array) -> Array:
    """Floats as integers in the same order, neighbours staying neighbours."""
    return np.abs(values).view(np.int64) * np.where(values < 0, -1, 1)


def _from_ordinal(ordinals: Array) -> Array:
    return np.abs(ordinals).view(np.float64) * np.where(ordinals < 0, -1, 1)
