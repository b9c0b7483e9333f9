"""Readers: each turns one family of final estimators into a `Reading`.

A reader is a module with ``read(estimator, encoder)``, which returns None for estimators that are not its
own. It may also have ``categories(estimator, typed)``: the categories that the estimator knows, by encoded
column, given the columns whose dtype is not numeric. A list that is empty, or ends in ``...``, may lack some.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from sapper.models.core import Reading, Unreadable
from sapper.models.encoder import Encoder

_BY_LIBRARY = {
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm",),
    "catboost": ("catboost",),
    "sklearn": ("linear", "smooth", "sklearn_trees", "unsupervised"),
}


def read(estimator: Any, encoder: Encoder) -> Reading:
    for reader in _readers(estimator):
        if reading := reader.read(estimator, encoder):
            return reading
    raise Unreadable(f"sapper cannot see inside {getattr(estimator, '__name__', type(estimator).__name__)}")


def categories(estimator: Any, typed: list[int]) -> dict[int, list[Any]]:
    found = [
        reader.categories(estimator, typed) for reader in _readers(estimator) if hasattr(reader, "categories")
    ]
    return {column: values for some in found for column, values in some.items()}


def _readers(estimator: Any) -> list[ModuleType]:
    libraries = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    names = next((names for library, names in _BY_LIBRARY.items() if library in libraries), ())
    return [import_module(f"{__name__}.{name}") for name in names]
