"""Save a poisoning to a folder and load it again. docs/poisoning.md describes the format."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sapper
from sapper._files import StrPath, replacing
from sapper.errors import InputError
from sapper.poisoning.result import PoisonResult
from sapper.poisoning.threat import PoisonThreat
from sapper.report import poisoning, values, witnesses
from sapper.report.folders import REPORT, RESULT, document_in, write_document, write_page
from sapper.threat.tensors import on_host

FORMAT, FORMAT_VERSION = "sapper-poisoning", 1
#: Every name that `save` replaces or removes.
FILES = (REPORT, witnesses.PARQUET, witnesses.NPZ, RESULT)
_AS_THEY_ARE = (
    *("learner", "goal", "measure", "regression", "method", "scored"),
    *("plan", "examples", "notes", "seed", "seconds"),
)


def save(result: PoisonResult, directory: StrPath) -> Path:
    y = result.y.iloc[:, 0] if isinstance(result.y, pd.DataFrame) else result.y
    labels = np.asarray([] if y is None else on_host(y)).ravel()
    series = isinstance(y, pd.Series)
    with replacing(directory, FILES) as folder:
        write_page(folder, poisoning.page(result))
        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "sapper": sapper.__version__,
            **result.summary(),
            **{name: getattr(result, name) for name in _AS_THEY_ARE},
            "threat": result.threat.to_toml(),
            "witnesses": witnesses.write(on_host(result.X), folder),
            "base": result.base.tolist(),
            "y": values.dump_array(labels),
            "y_dtype": str(labels.dtype),
            "y_series": {"name": values.dump(y.name), "index": values.dump_index(y.index)}
            if series
            else None,
        }
        write_document(folder, document)
    return Path(directory)


def load(directory: StrPath) -> PoisonResult:
    with document_in(directory, "poisoning", FORMAT_VERSION) as document:
        return _result(document, Path(directory))


def _result(document: dict[str, Any], folder: Path) -> PoisonResult:
    base = np.array(document["base"], dtype=int)
    X = witnesses.read(document["witnesses"], folder, len(base))
    y = values.restore_array(document["y"], document["y_dtype"])
    if X.shape[0] != len(base) or len(y) not in (0, len(base)):
        raise InputError("its files do not belong to one poisoning")
    if series := document["y_series"]:
        y = pd.Series(y, values.restore_index(series["index"]), name=values.restore(series["name"]))
    return PoisonResult(
        X=X,
        y=y if len(y) else None,
        base=base,
        threat=PoisonThreat.from_toml(document["threat"]),
        points=[
            {key: math.nan if v is None else v for key, v in point.items()} for point in document["curve"]
        ],
        **{name: document[name] for name in _AS_THEY_ARE},
    )
