"""Store a flat collection of texts or objects. Text and bytes are kept exactly, and nothing is pickled."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from sapper.report import values
from sapper.report.words import count

_SCHEMA = pa.schema([("form", pa.string()), ("text", pa.large_string()), ("bytes", pa.large_binary())])
_FROM_BYTES: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "bytearray": bytearray,
    "text with surrogates": lambda data: data.decode(errors="surrogatepass"),
}


def is_flat(rows: Any) -> bool:
    return isinstance(rows, list | tuple) or rows.ndim == 1


def omissions(rows: Any) -> list[str]:
    """A note on the rows that `write` leaves out, if there are any."""
    lost = sum(not isinstance(row, str | bytes | bytearray) for row in rows) if is_flat(rows) else 0
    note = (
        f"The saved audit leaves out {count(lost, 'object')} other than text or bytes, and holds None for each. "
        "It does list their mutations."
    )
    return [note] * bool(lost)


def write(rows: Any, path: Path) -> dict[str, Any]:
    parquet.write_table(pa.Table.from_pylist([_stored(row) for row in rows], _SCHEMA), path)
    if isinstance(rows, pd.Series):
        labels = {"index": values.dump_index(rows.index), "name": values.dump(rows.name)}
        return {"container": "series", "dtype": str(rows.dtype), **labels}
    if isinstance(rows, np.ndarray):
        return {"container": "array", "dtype": "T" if rows.dtype.kind == "T" else rows.dtype.kind}
    return {"container": "tuple" if isinstance(rows, tuple) else "list"}


def read(layout: dict[str, Any], path: Path) -> Any:
    rows = [
        _FROM_BYTES[row["form"]](row["bytes"]) if row["form"] in _FROM_BYTES else row["text"]
        for row in parquet.read_table(path).to_pylist()
    ]
    if layout["container"] in ("list", "tuple"):
        return rows if layout["container"] == "list" else tuple(rows)
    array = np.fromiter(rows, dtype=object, count=len(rows))
    if layout["container"] == "array":
        return values.cast(array, layout["dtype"])
    return pd.Series(
        array, values.restore_index(layout["index"]), layout["dtype"], values.restore(layout["name"])
    )


def _stored(row: Any) -> dict[str, Any]:
    if isinstance(row, bytes | bytearray):
        return {"form": "bytes" if isinstance(row, bytes) else "bytearray", "bytes": bytes(row)}
    if not isinstance(row, str):
        return {"form": "left out"}
    if values.encodable(row) == row:
        return {"form": "text", "text": row}
    return {"form": "text with surrogates", "bytes": row.encode(errors="surrogatepass")}
