"""Labels, categories and arrays as strict JSON, and back.

JSON holds None, flags, whole numbers, finite floats and text as they are. Any other value becomes
``{kind: details}``. One of a kind that is not listed here is kept as its text.
"""

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from sapper._reading import check_unpacked
from sapper._types import Array

# Kind: its type, the way to JSON and the way back. A subclass comes before its parent.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "tuple": (tuple, lambda v: [dump(part) for part in v], lambda d: tuple(map(restore, d))),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "timestamp": (dt.datetime, lambda v: v.isoformat(), pd.Timestamp),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "timedelta": (dt.timedelta, lambda v: str(pd.Timedelta(v)), pd.Timedelta),
    "period": (pd.Period, lambda v: [str(v), v.freqstr], lambda d: pd.Period(*d)),
    "interval": (
        pd.Interval,
        lambda v: [dump(v.left), dump(v.right), v.closed],
        lambda d: pd.Interval(*map(restore, d)),
    ),
}


def dump(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = pd.Index([value])[0] if value.dtype.kind in "mM" else value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    for kind, (cls, encode, _) in _KINDS.items():
        if isinstance(value, cls):
            return {kind: encode(value)}
    return str(value)


def encodable(text: str) -> str:
    """Text that UTF-8 can hold: a lone surrogate becomes its escape."""
    return text.encode(errors="backslashreplace").decode()


def restore(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, details),) = stored.items()
    return _KINDS[kind][2](details)


def dump_array(array: Array) -> list[Any]:
    """In an array of floats, NaN is ``null`` and the infinities are ``"inf"`` and ``"-inf"``."""
    if array.dtype.kind == "f":
        return [v if math.isfinite(v) else None if math.isnan(v) else repr(v) for v in array.tolist()]
    return array.tolist() if array.dtype.kind in "biuU" else [dump(value) for value in array]


def restore_array(stored: list[Any], dtype: Any) -> Array:
    return cast(np.fromiter(map(restore, stored), dtype=object, count=len(stored)), dtype)


def cast(objects: Array, dtype: Any) -> Array:
    """Objects in a stored dtype, unless that is absurdly wider than the longest of them."""
    if (width := np.dtype(dtype).itemsize) > 16:
        check_unpacked(len(objects) * (width - 4 * max((len(str(value)) for value in objects), default=0)))
    return objects.astype(dtype)


def dump_index(index: pd.Index) -> dict[str, Any]:
    names = [dump(name) for name in index.names]
    if isinstance(index, pd.RangeIndex):
        return {"names": names, "range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.MultiIndex):
        index = index.set_names([None] * len(names))  # or a level named 0 would be taken for the first
        return {"names": names, "levels": [dump_index(index.get_level_values(k)) for k in range(len(names))]}
    if isinstance(index, pd.CategoricalIndex):
        categories = dump_index(index.categories)
        return {
            "names": names,
            "categories": categories,
            "ordered": index.ordered,
            "codes": index.codes.tolist(),
        }
    return {"names": names, "dtype": str(index.dtype), "values": [dump(value) for value in index]}


def restore_index(stored: dict[str, Any]) -> pd.Index:
    if "range" in stored:
        index = pd.RangeIndex(*stored["range"])
    elif "levels" in stored:
        index = pd.MultiIndex.from_arrays([restore_index(level) for level in stored["levels"]])
    elif "categories" in stored:
        categories = restore_index(stored["categories"])
        index = pd.Index(pd.Categorical.from_codes(stored["codes"], categories, stored["ordered"]))
    else:
        index = pd.Index(restore_array(stored["values"], object), dtype=object).astype(stored["dtype"])
    return index.set_names([restore(name) for name in stored["names"]])


def factorize(cells: Array) -> tuple[Array, list[Any]]:
    """Codes and distinct values. Unlike pandas, this tells 1 from True, and None from NaN."""
    seen: dict[tuple[type, Any], tuple[int, Any]] = {}
    codes = [
        seen.setdefault((type(cell), cell if isinstance(cell, str) else repr(cell)), (len(seen), cell))[0]
        for cell in cells
    ]
    return np.array(codes, dtype=np.intp), [value for _, value in seen.values()]
