"""Save an audit to a folder and load it again. docs/results.md describes the format."""

import json
import math
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from sapper._files import StrPath, replacing
from sapper._types import Array
from sapper.auditing.result import ROW_FIELDS, AuditResult, PlanEntry
from sapper.errors import InputError
from sapper.report import audit_page, evasions, pictures, sequences, spreadsheet, values, witnesses
from sapper.report.folders import REPORT, RESULT, document_in, within_limits, write_document, write_page
from sapper.threat import Threat
from sapper.threat.tensors import on_host

FORMAT = "sapper-audit"
#: Only audits of images and arrays need the second version. The others keep the first, which older releases read.
FIRST_VERSION, FORMAT_VERSION = 1, 2
EVASIONS, CHANGES = "evasions.csv", "changes.parquet"
#: The subfolder of witnesses as images, each named by its row.
PNGS = "evasions-png"
#: Every other name that `save` replaces or removes.
FILES = (REPORT, EVASIONS, CHANGES, witnesses.PARQUET, witnesses.NPZ, RESULT)

_MIXED_UP = "its files do not belong to one audit"
_SIDES = ("before", "after")
_CHANGES = pa.schema(
    [("row", pa.int64()), ("feature", pa.string())]
    + [(name, pa.float64()) for name in (*_SIDES, "change", "cost")]
    + [(f"{side}_category", pa.string()) for side in _SIDES]
)
_POSITION = pa.field("position", pa.int64())
_TEXTS = [field.name for field in _CHANGES if field.type == pa.string()]


def save(result: AuditResult, directory: StrPath) -> Path:
    pairs, names = evasions.pairs(result), list(FILES)
    with replacing(directory, names) as folder:
        # The names are read when the block ends. An earlier audit's images go, whether or not they are replaced.
        names[:0] = sorted({*pngs_in(Path(directory)), *_write_pngs(result, folder)})
        write_page(folder, audit_page.page(result))
        spreadsheet.write(result, folder / EVASIONS)
        if pairs is None:
            mixed = _write_changes(result, folder / CHANGES)
            layout = witnesses.write(on_host(result.adversarial), folder)
        else:
            mixed, layout = False, witnesses.write_pairs(pairs, folder) | {"files": result.files}
        document = {
            "format": FORMAT,
            "version": FIRST_VERSION if pairs is None else FORMAT_VERSION,
            "sapper": result.version,
            **result.summary(),
            "notes": list(dict.fromkeys([*result.notes, *sequences.omissions(result.adversarial)])),
            "threat": result.threat.to_toml(),
            "labelled": result.labelled,
            "task": result.task,
            "plan": [asdict(entry) for entry in result.plan],
            "time_limit": None if np.isinf(result.time_limit) else result.time_limit,
            "seed": int(result.seed),
            "categorical": mixed,
            "dtypes": {name: str(getattr(result, name).dtype) for name in ROW_FIELDS},
            "witnesses": layout,
            "per_row": {name: getattr(result, name) for name in ROW_FIELDS},
            "extras": {name: values.dump_array(extra) for name, extra in result.extras.items()},
        }
        write_document(folder, document)
    return Path(directory)


def pngs_in(folder: Path) -> list[str]:
    """The names, within a saved audit's folder, of the images that `save` wrote."""
    return [
        f"{PNGS}/{path.name}" for path in folder.glob(f"{PNGS}/*.png") if re.fullmatch("[0-9]+", path.stem)
    ]


def _write_pngs(result: AuditResult, folder: Path) -> list[str]:
    if (pairs := evasions.pairs(result)) is not None and evasions.kind(result) == "images":
        (folder / PNGS).mkdir()
        for row, image in pictures.exact_images(result, pairs):
            image.save(folder / PNGS / f"{row}.png", compress_level=1)
    return pngs_in(folder)


def load(directory: StrPath) -> AuditResult:
    with document_in(directory, "audit", FORMAT_VERSION) as document:
        return _with_witnesses(_figures(document), document, Path(directory))


def load_figures(directory: StrPath) -> AuditResult:
    """An audit from its document alone: it has brackets and accuracies, and no witnesses or changes."""
    with document_in(directory, "audit", FORMAT_VERSION) as document:
        return _figures(document)


def _with_witnesses(result: AuditResult, document: dict[str, Any], folder: Path) -> AuditResult:
    layout = document["witnesses"]
    if layout["kind"] == "pairs":
        describe: Any = witnesses.read_pairs(folder)
        adversarial, shape = describe.adversarial, describe.original.shape
        tariff = (describe.step, describe.price_down, describe.price_up, describe.counted)
        fits = adversarial.shape == shape and all(each.shape == (math.prod(shape[1:]),) for each in tariff)
        fits &= layout["files"] is None or len(layout["files"]) == shape[0]
    else:
        adversarial = witnesses.read(layout, folder, len(result.status))
        # Each cell of the rows may have changed, so one column of the changes may be as large as all of those.
        names = [*_CHANGES.names, _POSITION.name]
        path = within_limits(folder / CHANGES, names, _TEXTS, cells=getattr(adversarial, "size", 0))
        names = names if _POSITION.name in parquet.read_schema(path).names else _CHANGES.names
        changes = parquet.read_table(path, columns=names, read_dictionary=_TEXTS)
        owners = changes["row"].to_numpy()
        describe = partial(_describe, changes.drop_columns("row"), owners, document["categorical"])
        fits = np.array_equal(pd.unique(owners), np.flatnonzero(result.status == "evaded"))
    n_rows = len(adversarial) if sequences.is_flat(adversarial) else adversarial.shape[0]
    if n_rows != len(result.status) or not fits:
        raise InputError(_MIXED_UP)
    return replace(result, adversarial=adversarial, files=layout.get("files"), describe_changes=describe)


def _figures(document: dict[str, Any]) -> AuditResult:
    arrays: dict[str, Any] = {
        name: values.restore_array(document["per_row"][name], document["dtypes"][name]) for name in ROW_FIELDS
    }
    if len(set(map(len, arrays.values()))) > 1:
        raise InputError(_MIXED_UP)
    return AuditResult(
        **arrays,
        threat=Threat.from_toml(document["threat"]),
        model=document["model"],
        adversarial=None,
        plan=[PlanEntry(**entry) for entry in document["plan"]],
        notes=document["notes"],
        time_limit=np.inf if document["time_limit"] is None else document["time_limit"],
        labelled=bool(document.get("labelled", True)),
        task=document.get("task", ""),
        seed=document["seed"],
        seconds=document["seconds"],
        version=document["sapper"],
        extras={
            name: values.restore_array(extra, float) for name, extra in document.get("extras", {}).items()
        },
        describe_changes=lambda _: _CHANGES.empty_table().to_pandas(),
    )


def _write_changes(result: AuditResult, path: Path) -> bool:
    """Write `result.changes()`, with categories as JSON text. Returns whether any feature is categorical."""
    options = {"use_dictionary": ["row", *_TEXTS], "write_statistics": ["row"]}
    schema = _CHANGES.append(_POSITION) if evasions.kind(result) == "text" else _CHANGES
    mixed = False
    with parquet.ParquetWriter(path, schema, **options) as writer:
        for changes in result.change_blocks():
            mixed, swapped = mixed or changes["before"].dtype != float, changes["change"].isna().to_numpy()
            columns = {name: changes[name].to_numpy() for name in changes if name not in _SIDES}
            if schema is not _CHANGES:
                columns["feature"] = np.array([values.encodable(word) for word in columns["feature"]], object)
            for side in _SIDES:
                cells = changes[side].to_numpy()
                codes, distinct = values.factorize(cells[swapped])
                texts = pa.array([json.dumps(values.dump(value)) for value in distinct], pa.string())
                places = np.zeros(len(cells), dtype=np.intp)
                places[swapped] = codes
                columns[side] = np.where(swapped, np.nan, cells).astype(np.float64)
                columns[f"{side}_category"] = texts.take(pa.array(places, mask=~swapped))
            writer.write_table(pa.table(columns, schema=schema))
    return bool(mixed)


def _describe(table: pa.Table, owners: Array, mixed: bool, rows: Array) -> pd.DataFrame:
    """The stored changes of some rows, which ascend."""
    start, end = np.searchsorted(owners, [rows[0], rows[-1] + 1]) if len(rows) else (0, 0)
    wanted = np.isin(owners[start:end], rows)
    stored = table.slice(start, end - start).filter(wanted).to_pandas()
    columns = {"row": owners[start:end][wanted], "feature": stored["feature"].astype(object)}
    for side in _SIDES:
        cells = stored[side].to_numpy(dtype=object if mixed else np.float64, copy=True)
        texts = stored[f"{side}_category"].array
        categories = values.restore_array([json.loads(text) for text in texts.categories], object)
        cells[texts.codes >= 0] = categories[texts.codes[texts.codes >= 0]]
        columns[side] = pd.Series(cells, dtype=cells.dtype)
    return pd.DataFrame(
        columns | {name: stored[name] for name in ("change", "cost", "position") if name in stored}
    )
