"""Load the model that a command line names: a file in one of `FORMATS`, or ``module:attribute``."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from sapper.cli.files import reading
from sapper.errors import InputError, first_line, hint


@dataclass(frozen=True)
class Format:
    """A kind of model file. One that `runs_code` when it is loaded needs the user's consent."""

    name: str
    suffixes: tuple[str, ...]
    load: Callable[[Path], Any]
    runs_code: bool = False


def load_model(name: str, trust_pickle: bool = False) -> Any:
    if reference := _reference(name):
        return _imported(*reference)
    path = Path(name)
    endings = (suffix.lower() for suffix in reversed(path.suffixes))  # model.pkl.gz is a pickle
    form = next((form for ending in endings for form in FORMATS if ending in form.suffixes), None)
    if form is None:
        known = ", ".join(suffix for form in FORMATS for suffix in form.suffixes)
        raise InputError(f"{name}: a model is module:attribute, or a file whose name ends in one of {known}")
    with reading(path, form.name):
        if form.runs_code and not trust_pickle:
            raise InputError(
                f"loading {form.name} runs any code in it; pass --trust-pickle if you trust the file, "
                "or save the model with skops"
            )
        return form.load(path)


def _reference(name: str) -> tuple[str, str] | None:
    match = re.fullmatch(r"(.+\.py|[\w.]+):([\w.]+)", name)
    return (match[1], match[2]) if match and not Path(name).is_file() else None


def _imported(home: str, attribute: str) -> Any:
    """Like Python itself, look beside a file, or in the current folder for a module."""
    is_file = home.endswith(".py")
    sys.path.insert(0, str(Path(home).resolve().parent if is_file else Path.cwd()))
    try:
        found = _run_file(Path(home)) if is_file else import_module(home)
    except (Exception, SystemExit) as error:
        raise InputError(f"{home}: importing it failed ({first_line(error)})") from error
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [own for own in dir(found) if not own.startswith("_")]
            raise InputError(f"{home}: there is no {name!r} in it; {hint(name, public)}")
        found = getattr(found, name)
    return found


def _run_file(path: Path) -> Any:
    spec: Any = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)  # where dataclasses and pickles look for it
    spec.loader.exec_module(module)
    return module


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise InputError(f"reading it needs {name}; install that with: pip install {name}") from None


def _skops(path: Path) -> Any:
    from sapper.cli.skops_files import load_skops

    return load_skops(path)


def _xgboost(path: Path) -> Any:
    """As the class that saved it: the estimators stop at the best iteration, and a Booster does not."""
    xgboost, content = _library("xgboost"), bytearray(path.read_bytes())
    booster = xgboost.Booster(model_file=content)
    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind not in ("classifier", "regressor"):
        return booster
    estimator = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
    estimator.load_model(content)
    return estimator


def _lightgbm(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    if not (text.startswith("tree\n") and "\nend of trees" in text):
        raise InputError("this is not a whole LightGBM model, as Booster.save_model writes it")
    # Given the trees' sizes, LightGBM parses them in threads, where a fault ends the process.
    return _library("lightgbm").Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))


def _catboost(path: Path) -> Any:
    catboost = _library("catboost")
    classifies = len(catboost.CatBoost().load_model(str(path)).classes_) > 0
    estimator = catboost.CatBoostClassifier() if classifies else catboost.CatBoostRegressor()
    return estimator.load_model(str(path))


def _onnx(path: Path) -> Any:
    from sapper.models.onnx import load_onnx

    return load_onnx(path)


def _pickle(path: Path) -> Any:
    return _library("joblib").load(path)


FORMATS = (
    Format("a skops file", (".skops",), _skops),
    Format("an XGBoost model", (".json", ".ubj"), _xgboost),
    Format("a LightGBM model", (".txt", ".lgb"), _lightgbm),
    Format("a CatBoost model", (".cbm",), _catboost),
    Format("an ONNX model", (".onnx",), _onnx),
    Format("a pickle", (".pkl", ".pickle", ".joblib", ".sav"), _pickle, runs_code=True),
)
