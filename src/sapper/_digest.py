"""A digest of what an object holds that is the same in every process, as that of its pickle is not."""

import hashlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import BallTree, KDTree

from sapper._version import TRUSTED_SINCE

_PLAIN = (str, int, float, complex, bool, type(None))
_BLOCK_BYTES = 2**24
_DEEPEST = 100


def digest(value: Any) -> str:
    """Follows attributes, closures and the user's own code. What cannot be pickled counts by its type alone."""
    total = hashlib.sha256()
    _feed(total, value, [])
    return total.hexdigest()


def _feed(total: Any, value: Any, parents: list[int]) -> None:
    if isinstance(value, str | os.PathLike) and str(value).endswith(".onnx") and os.path.isfile(value):
        with open(value, "rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    elif type(value) in _PLAIN:
        total.update(f"{value!a},".encode())
    elif isinstance(value, bytes | bytearray):
        total.update(b"%d:" % len(value))
        total.update(value)
    elif id(value) not in parents and len(parents) < _DEEPEST:
        total.update(f"{type(value).__name__}(".encode())
        for part in _parts(value):
            _feed(total, part, [*parents, id(value)])
        total.update(b")")


def _parts(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        return _cells(np.asarray(value))
    if sparse.issparse(value):
        cells = value.tocoo()
        return cells.shape, cells.coords, cells.data
    if isinstance(value, pd.DataFrame):
        return (part for name, column in value.items() for part in (name, column))
    if isinstance(value, pd.Series):
        categories = value.cat.categories.tolist() if isinstance(value.dtype, pd.CategoricalDtype) else None
        return str(value.dtype), categories, pd.util.hash_pandas_object(value, index=False).to_numpy()
    if torch and isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return str(value.dtype), (dense.float() if dense.itemsize < 4 else dense).numpy(force=True)
    if torch and isinstance(value, torch.nn.Module):
        return repr(value), [type(part) for part in value.modules()], [*value.parameters(), *value.buffers()]
    if isinstance(value, KDTree | BallTree):  # it also counts its queries
        return value.get_arrays()[:2]
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return (item for item in value.items() if item[0] != "_stop_words_id")  # a vectorizer's, an address
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, FunctionType | MethodType | CodeType | ModuleType | type):
        return _code(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each library refuses in its own way
        return ()
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _cells(array: Any) -> Iterator[Any]:
    yield array.shape
    if array.dtype.names:  # the padding between fields holds anything
        yield from (array[name] for name in array.dtype.names)
    elif array.dtype.hasobject:
        yield from array.flat
    else:
        yield array.dtype.str
        rows = np.atleast_1d(array)
        step = max(_BLOCK_BYTES // max(rows[:1].nbytes, 1), 1)
        yield from (rows[start : start + step].tobytes() for start in range(0, len(rows), step))


def _code(value: Any) -> list[Any]:
    """The user's own code counts by its text and what it refers to; a library's by its name and version."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    package, parts = home.partition(".")[0], [home, value.__name__]
    version = TRUSTED_SINCE if package == "sapper" else getattr(sys.modules.get(package), "__version__", None)
    if isinstance(value, FunctionType):
        parts += [cell.cell_contents for cell in value.__closure__ or () if "empty>" not in repr(cell)]
    installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    if installed or package == "sapper" or package in sys.stdlib_module_names:
        return [*parts, str(version)]
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return [*parts, value.__code__, value.__defaults__, value.__kwdefaults__, used]
    if isinstance(value, type):
        return [*parts, value.__bases__, [f for f in vars(value).values() if isinstance(f, FunctionType)]]
    return parts


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]
