"""Compile a `Threat` against a table, and check the rows against it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.errors import InputError, hint, plain
from sapper.threat.categories import find_categories, find_groups
from sapper.threat.codec import Categories, Codec
from sapper.threat.compile_variants import substitute_classes, with_reach, with_surcharge
from sapper.threat.space import Space
from sapper.threat.table import Table, is_numeric, row_blocks
from sapper.threat.threat import Threat, is_number

#: A value may lie outside its bound by this share of the bound's size (or of 1, if that is larger).
BOUNDS_TOLERANCE = 1e-6


def compile_space(threat: Threat, table: Table, known: Mapping[int, Sequence[Any]] | None = None) -> Space:
    """The space of `threat` over `table`. `known` gives, by column, the categories that the model knows."""
    settings = Settings(threat, table)
    names, groups, column = settings.names, settings.groups, settings.column
    size = len(column)
    low, high = settings.bounds()
    categories = find_categories(threat, table, known or {}, column, groups, (low, high))
    categorical = np.isin(np.arange(size), list(categories))

    flags = table.dtype_is(pd.api.types.is_bool_dtype)[column]
    classes = substitute_classes(settings)
    for members in classes:
        flags[members] = True
    flags &= ~categorical
    low[flags], high[flags] = np.maximum(low[flags], 0), np.minimum(high[flags], 1)
    integer = (settings.chosen("integer") | flags) & ~categorical
    step = settings.per_feature("step", 0.0, _step)[0]
    if (fractional := integer & (step != np.rint(step))).any():
        j = int(fractional.argmax())
        if isinstance(threat.step, Mapping):
            raise InputError(f"step: {names[j]!r} is an integer, so its step cannot be {step[j]:g}")
        step[fractional] = 1
    step[categorical | (integer & (step == 0))] = 1

    frozen = settings.chosen("immutable")
    rises, falls = ~(frozen | settings.chosen("decrease_only")), ~(frozen | settings.chosen("increase_only"))
    codec = Codec(table, column, groups, categories, table.dtypes)
    survey = _Survey(codec, low, high, integer, moments="std" in repr(threat.weights))
    price_down, price_up = settings.prices(survey, np.where(categorical, 1.0, high - low))
    for j, found in categories.items():
        if rises[j] != falls[j] or price_down[j] != price_up[j]:
            _require_order(threat, table, j in groups, names[j], column[j], found)
        low[j], high[j] = 0, max(found.choices - 1, 0)
        if found.choices == 0:
            rises[j] = falls[j] = False

    deletable = threat.zero_only if isinstance(threat.zero_only, bool) else settings.chosen("zero_only")
    whole = (~(rises | falls) | deletable | ((step > 0) & (step == np.rint(step)))) & ~categorical
    dtypes = _witness_dtypes(codec, whole, low, high)
    single = np.array([dtype in (np.float32, "Float32") for dtype in dtypes])[column] & ~categorical
    for bound in (low, high):
        finite = single & np.isfinite(bound)
        bound[finite] = np.clip(bound[finite], -3.4e38, 3.4e38).astype(np.float32)
    least, most = (np.where(np.isfinite(end), end, 0) for end in (survey.least, survey.most))
    moves = (low, high, step, falls, rises, price_down, price_up)
    space = Space(replace(codec, dtypes=dtypes), names, threat.norm, *moves, single, survey.gaps, least, most)
    return with_surcharge(with_reach(space, settings), settings, classes)


class Settings:
    """A threat's per-column settings as arrays over features."""

    def __init__(self, threat: Threat, table: Table) -> None:
        self.threat, self.table = threat, table
        named = find_groups(threat, table)
        followers = [c for members in named.values() for c in members[1:]]
        self.column = np.delete(np.arange(table.n_columns), followers)
        self.groups = {int(np.searchsorted(self.column, m[0])): m for m in named.values()}
        self.by_group_name = dict(zip(named, self.groups))
        self.feature = Codec(table, self.column, self.groups, {}, []).feature
        titles = dict(zip(self.groups, named))
        self.names = (
            [titles.get(j, table.names[c]) for j, c in enumerate(self.column)] if named else table.names
        )

    def find(self, key: Any, argument: str) -> int:
        if isinstance(key, str) and key in self.by_group_name:
            return self.by_group_name[key]
        return int(self.feature[self.table.position(key, argument)])

    def chosen(self, argument: str) -> Array:
        mask = np.zeros(len(self.column), dtype=bool)
        mask[[self.find(key, argument) for key in getattr(self.threat, argument)]] = True
        return mask

    def per_feature(self, argument: str, default: float, read: Callable[[Any, str], Any]) -> Array:
        """A setting as two rows of numbers. `read` checks one column's entry and gives one or two."""
        setting, n_columns = getattr(self.threat, argument), self.table.n_columns
        values = np.full((len(self.column), 2), default)
        if isinstance(setting, Mapping):
            for key, entry in setting.items():
                values[self.find(key, argument)] = read(entry, f"{argument}[{key!r}]")
        elif isinstance(setting, tuple) and len(setting) == n_columns:
            for j, c in enumerate(self.column):
                values[j] = read(setting[c], f"{argument}[{c}]")
        elif isinstance(setting, tuple) and (argument, len(setting)) != ("weights", 2):
            raise InputError(
                f"{argument}: expected one entry for each of {n_columns} columns, got {len(setting)}"
            )
        elif setting is not None:
            values[:] = read(setting, argument)
        return values.T.copy()

    def bounds(self) -> tuple[Array, Array]:
        setting, size = self.threat.bounds, len(self.column)
        low, high = np.full(size, -np.inf), np.full(size, np.inf)
        if isinstance(setting, Mapping):
            for key, entry in setting.items():
                j = self.find(key, "bounds")
                low[j], high[j] = _interval(entry, f"bounds[{key!r}]")
        elif isinstance(setting, tuple) and any(isinstance(side, tuple) for side in setting):
            n_columns = self.table.n_columns
            sides = [side if isinstance(side, tuple) else (side,) * n_columns for side in setting]
            if len(sides) != 2 or {len(side) for side in sides} != {n_columns}:
                raise InputError(f"bounds: expected (lows, highs) with {n_columns} entries in each")
            for j, c in enumerate(self.column):
                low[j], high[j] = _interval((sides[0][c], sides[1][c]), f"bounds of column {c}")
        elif setting is not None:
            low[:], high[:] = _interval(setting, "bounds")
        return low, high

    def prices(self, survey: "_Survey", width: Array) -> Array:
        prices = self.per_feature("weights", 1.0, _price)
        for code, spread in ((_RANGE, survey.most - survey.least), (_STD, survey.std)):
            # A column that never varies has no spread: price the width of its bounds instead, or a unit.
            fallback = np.where(np.isfinite(width) & (width > 0), width, 1.0)
            varies = (survey.most > survey.least) & (spread > 0)
            prices = np.where(prices == code, 1 / np.where(varies, spread, fallback), prices)
        return prices


class _Survey:
    """One pass over the rows: refuse those that break the threat, and gather each feature's statistics."""

    def __init__(self, codec: Codec, low: Array, high: Array, integer: Array, moments: bool) -> None:
        size, j = len(codec.column), codec.numeric
        self.least, self.most = np.full(size, np.inf), np.full(size, -np.inf)
        self.gaps, self.std = np.zeros(size, dtype=bool), np.zeros(size)
        table, columns = codec.table, codec.column[j]
        if not j.size:
            return
        if table.is_sparse and len(j) == table.n_columns and not (moments or integer.any()):
            blocks: Any = [_sparse_extremes(table)]
        else:
            blocks = (table.numbers(rows, columns) for rows in row_blocks(table.n_rows, len(j)))
        count, mean, squares = np.zeros((3, len(j)))
        fractional = np.zeros(size, dtype=bool)
        for block in blocks:
            self.least[j] = np.fmin(self.least[j], np.fmin.reduce(block, axis=0))
            self.most[j] = np.fmax(self.most[j], np.fmax.reduce(block, axis=0))
            present = ~np.isnan(block)
            self.gaps[j] |= ~present.all(axis=0)
            counts = block[:, integer[j]]
            fractional[integer] |= (np.floor(counts) < counts).any(axis=0)
            if moments and np.isfinite(block[present]).all():  # Chan's update of mean and variance
                added = present.sum(axis=0)
                block_mean = np.nansum(block, axis=0) / np.maximum(added, 1)
                share = added / np.maximum(count + added, 1)
                squares += (
                    np.nansum((block - block_mean) ** 2, axis=0) + (block_mean - mean) ** 2 * count * share
                )
                mean += (block_mean - mean) * share
                count += added
        self.std[j] = np.sqrt(squares / np.maximum(count, 1))
        floor, ceiling = (
            b + sign * BOUNDS_TOLERANCE * np.maximum(abs(b), 1) for sign, b in ((-1, low), (1, high))
        )
        faulty = fractional | (self.least < floor) | (self.most > ceiling)
        faulty |= (self.least == -np.inf) | (self.most == np.inf)
        if faulty.any():
            f = int(faulty.argmax())
            values = table.column(codec.column[f]).to_numpy(dtype=float, na_value=np.nan)
            faults = {
                "is not finite": np.isinf(values),
                f"is outside its bounds [{low[f]:g}, {high[f]:g}]": (values < floor[f])
                | (values > ceiling[f]),
                "is not a whole number, but the column is listed as integer": np.floor(values) < values,
            }
            why, row = next((why, int(mask.argmax())) for why, mask in faults.items() if mask.any())
            raise InputError(f"{table.where(row, codec.column[f])}: {values[row]:.12g} {why}")


def _sparse_extremes(table: Table) -> Array:
    """Three rows that stand for a sparse matrix in a survey: its least and greatest values, and its gaps."""
    data = table.data.astype(np.float64)
    gaps = np.full(table.n_columns, np.nan)
    least, most = (extreme(axis=0).toarray().ravel() for extreme in (data.nanmin, data.nanmax))
    complete = np.delete(np.arange(table.n_columns), data.indices[np.isnan(data.data)])
    gaps[complete] = least[complete]
    return np.stack([least, most, gaps])


_RANGE, _STD = -1.0, -2.0  # stand in for prices until the rows have been surveyed


def _price(entry: Any, argument: str) -> Any:
    if entry in ("range", "std"):
        return _RANGE if entry == "range" else _STD
    pair = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, entry)
    if not all(is_number(price) and 0 <= price < math.inf for price in pair):
        advice = f"; {hint(entry, ['range', 'std'])}" if isinstance(entry, str) else ""
        raise InputError(
            f"{argument}: expected a finite price of 0 or more, or (down, up), got {entry!r}{advice}"
        )
    return pair


def _step(entry: Any, argument: str) -> float:
    if not (is_number(entry) and 0 <= entry < math.inf):
        raise InputError(f"{argument}: expected a positive number, or 0 for no step, got {entry!r}")
    return entry


def _interval(entry: Any, argument: str) -> tuple[float, float]:
    if not (isinstance(entry, tuple) and len(entry) == 2 and all(e is None or is_number(e) for e in entry)):
        raise InputError(
            f"{argument}: expected (low, high), with None or inf for an open side, got {entry!r}"
        )
    low, high = -math.inf if entry[0] is None else entry[0], math.inf if entry[1] is None else entry[1]
    if low > high or low == math.inf or high == -math.inf:
        raise InputError(f"{argument}: no value lies between low {low:g} and high {high:g}")
    return low, high


def _require_order(
    threat: Threat, table: Table, grouped: bool, name: Any, column: int, found: Categories
) -> None:
    """One-way moves and unequal prices need categories whose order means something."""
    listed = threat.categorical if isinstance(threat.categorical, Mapping) else {}
    explicit = any(table.position(key, "categorical") == column and order for key, order in listed.items())
    ordered = explicit or getattr(table.dtypes[column], "ordered", False)
    if grouped or not (ordered or all(isinstance(v, int | float) for v in found.values[: found.present])):
        raise InputError(
            f"{plain(name)!r} is categorical, so it has no up and down for one-way moves or (down, up) prices"
            + ("" if grouped else "; list its categories in rising order under categorical")
        )


def _witness_dtypes(codec: Codec, whole: Array, low: Array, high: Array) -> list[Any]:
    """Each column's dtype, widened where it could not hold what the adversary may write."""
    table = codec.table
    if not table.is_frame and table.data.dtype in (np.float32, np.float64):
        return table.dtypes
    dtypes = []
    for dtype, j in zip(table.dtypes, codec.feature):
        if j in codec.groups:
            dtypes.append(dtype)
        elif j in codec.categories:
            dtypes.append(_holding(dtype, codec.categories[j]))
        else:
            dtypes.append(_numeric_dtype(dtype, whole[j], low[j], high[j]))
    return dtypes if table.is_frame else [np.result_type(*set(dtypes))] * len(dtypes)


def _numeric_dtype(dtype: Any, whole: bool, low: float, high: float) -> Any:
    native = isinstance(dtype, np.dtype)
    base: Any = dtype if native else getattr(dtype, "numpy_dtype", np.dtype(np.float64))
    if base.kind == "b" or (base.kind == "f" and base.itemsize in (4, 8)):
        return dtype
    if base.kind == "f" or not whole:
        return np.dtype(np.float64) if native else pd.Float64Dtype()
    if (base.itemsize == 8 and base.kind == "i") or np.iinfo(base).min <= low <= high <= np.iinfo(base).max:
        return dtype
    return np.dtype(np.int64) if native else pd.Int64Dtype()


def _holding(dtype: Any, categories: Categories) -> Any:
    values = categories.values[: categories.present]
    if isinstance(dtype, pd.CategoricalDtype):
        new = [value for value in values if value not in dtype.categories]
        return pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
    if (
        is_numeric(dtype)
        and isinstance(dtype, np.dtype)
        and not (np.array(values).astype(dtype) == values).all()
    ):
        return np.result_type(dtype, np.array(values))
    return dtype
