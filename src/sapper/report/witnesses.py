"""Store rows exactly, whatever their container, in files that other tools read and that run no code."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sapper.report import sequences, values
from sapper.report.folders import within_limits
from sapper.threat.pairs import Pairs

PARQUET, NPZ = "witnesses.parquet", "witnesses.npz"
_UNIFORM = ("string", "integer", "floating", "boolean")


def write(rows: Any, folder: Path) -> dict[str, Any]:
    """Write the rows, and return what `read` needs besides the file, as JSON values."""
    if sparse.issparse(rows):
        sparse.save_npz(folder / NPZ, rows.tocsr())
        return {"kind": "sparse", "format": rows.format}
    if sequences.is_flat(rows):
        return {"kind": "sequence", **sequences.write(rows, folder / PARQUET)}
    if isinstance(rows, pd.DataFrame):
        return {"kind": "frame", **_write_frame(rows, folder / PARQUET)}
    if rows.dtype == object:
        return {"kind": "objects", **_write_frame(pd.DataFrame(rows, dtype=object), folder / PARQUET)}
    np.savez(folder / NPZ, adversarial=rows)
    return {"kind": "array"}


def read(layout: dict[str, Any], folder: Path, n_rows: int = 0) -> Any:
    if layout["kind"] == "sparse":
        rows = sparse.load_npz(within_limits(folder / NPZ))
        rows.check_format(full_check=True)
        return rows.asformat(layout["format"])
    if layout["kind"] == "sequence":
        return sequences.read(layout, within_limits(folder / PARQUET))
    if layout["kind"] == "array":
        with within_limits(folder / NPZ).open("rb") as file:
            return np.load(file, allow_pickle=False)["adversarial"]
    stored = pd.read_parquet(within_limits(folder / PARQUET, cells=n_rows * len(layout["types"])))
    columns = [_restored(stored.iloc[:, c], recipe) for c, recipe in enumerate(layout["types"])]
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    frame.columns, frame.index = (values.restore_index(layout[axis]) for axis in ("columns", "index"))
    return frame if layout["kind"] == "frame" else frame.to_numpy(dtype=object)


def write_pairs(pairs: Pairs, folder: Path) -> dict[str, Any]:
    np.savez(folder / NPZ, **vars(pairs))
    return {"kind": "pairs"}


def read_pairs(folder: Path) -> Pairs:
    with within_limits(folder / NPZ).open("rb") as file:
        return Pairs(**np.load(file, allow_pickle=False))


def spellings(items: list[Any]) -> list[str]:
    """Each item as text, with primes added to any that would otherwise repeat."""
    taken: dict[str, None] = {}
    for item in items:
        spelling = str(item)
        while spelling in taken:
            spelling += "'"
        taken[spelling] = None
    return list(taken)


def _write_frame(frame: pd.DataFrame, path: Path) -> dict[str, Any]:
    columns, recipes = zip(*(_storable(column.reset_index(drop=True)) for _, column in frame.items()))
    stored = pd.DataFrame(dict(zip(spellings(list(frame.columns)), columns)), copy=False)
    stored.to_parquet(path, index=False, use_dictionary=[n for n in stored if stored[n].dtype.kind != "f"])
    axes = {"columns": values.dump_index(frame.columns), "index": values.dump_index(frame.index)}
    return {**axes, "types": list(recipes)}


def _storable(column: pd.Series) -> tuple[pd.Series, dict[str, Any]]:
    """A column that Parquet can hold, and the way back.

    Parquet has one type per column and one kind of missing cell, and forgets categories that are not text.
    So such a column is written as stand-ins, which are its own values wherever they can be.
    """
    recipe: dict[str, Any] = {"dtype": str(column.dtype)}
    stand_ins: Any
    if isinstance(column.dtype, pd.SparseDtype):
        fill = values.dump(column.dtype.fill_value)
        return column.sparse.to_dense(), {"dtype": str(column.dtype.subtype), "fill": fill}
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.cat.categories
        stand_ins = categories.tolist() if categories.dtype.kind in "iuf" else spellings(list(categories))
        recipe |= {"categories": values.dump_index(categories), "ordered": bool(column.cat.ordered)}
        stored = column.cat.rename_categories(stand_ins)
    elif column.dtype == object and pd.api.types.infer_dtype(column, skipna=False) not in _UNIFORM:
        codes, distinct = values.factorize(column.to_numpy())
        stand_ins = spellings(distinct)
        for missing in [k for k, value in enumerate(distinct) if pd.isna(value) is True][:1]:
            stand_ins[missing] = None
        recipe["values"] = [values.dump(value) for value in distinct]
        stored = pd.Series(np.array(stand_ins, dtype=object)[codes], dtype=object)
    else:
        return column, recipe
    return stored, recipe | {"stand_ins": [values.dump(value) for value in stand_ins]}


def _restored(stored: pd.Series, recipe: dict[str, Any]) -> pd.Series:
    if "fill" in recipe:
        return stored.astype(pd.SparseDtype(recipe["dtype"], values.restore(recipe["fill"])))
    if "stand_ins" not in recipe:
        return stored if str(stored.dtype) == recipe["dtype"] else stored.astype(recipe["dtype"])
    places = {values.restore(stand_in): code for code, stand_in in enumerate(recipe["stand_ins"])}
    found, distinct = pd.factorize(stored)
    codes = np.array([*(places[value] for value in distinct), places.get(None, -1)])[found]
    if "values" in recipe:
        return pd.Series(values.restore_array(recipe["values"], object)[codes], dtype=object)
    categories = values.restore_index(recipe["categories"])
    return pd.Series(pd.Categorical.from_codes(codes, categories, recipe["ordered"]))
