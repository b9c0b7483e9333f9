"""Load the model that a command line names: a file in one of `FORMATS`, or ``module:attribute``."""

import inspect
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from sapper._reading import reading
from sapper.errors import InputError, first_line, hint
from sapper.models.feed import library_class

_EXTRAS = dict.fromkeys(["torch", "safetensors"], "'sapper[torch]'")


@dataclass(frozen=True)
class Format:
    """A kind of model file. One that runs code when it is loaded needs consent, and names a `safer` way."""

    name: str
    suffixes: tuple[str, ...]
    load: Callable[[Path], Any]
    safer: str = ""


@dataclass(frozen=True)
class ModelSource:
    """A model as the command line describes it. Only a PyTorch module takes `weights` and a `device`."""

    name: str
    trust_pickle: bool = False
    weights: Path | None = None
    device: str | None = None

    @property
    def paths(self) -> list[Path]:
        """The files that it may be read from."""
        return [path for path in (Path(self.name), self.weights) if path is not None and path.is_file()]

    def load(self) -> Any:
        model = self._built(load_model(self.name, self.trust_pickle))
        if library_class(model, "torch.nn", "Module") or library_class(
            model, "torch.export", "ExportedProgram"
        ):
            return _library("sapper.cli.torch_files").readied(
                model, self.weights, self.device, self.trust_pickle
            )
        if self.weights is not None or self.device is not None:
            option = "--device" if self.weights is None else "--weights"
            raise InputError(
                f"{option}: it is for a PyTorch module, and {self.name} is a {type(model).__name__}"
            )
        return model

    def _built(self, found: Any) -> Any:
        """What a module's class or a function of no arguments makes. Anything else is a model already."""
        if (
            inspect.isclass(found)
            and "torch" in sys.modules
            and issubclass(found, sys.modules["torch"].nn.Module)
        ):
            if self.weights is None:
                raise InputError(
                    f"--weights: {self.name} is a class, which starts with random weights; give trained ones, "
                    "or name a function that returns the trained module"
                )
        elif not (
            isinstance(found, FunctionType | MethodType | partial)
            and (self.weights is not None or _needs_nothing(found))
        ):
            return found
        try:
            return found()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self.name}: calling it with no arguments failed ({first_line(error)})"
            ) from error


def _needs_nothing(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def load_model(name: str, trust_pickle: bool = False) -> Any:
    if reference := _reference(name):
        return _imported(*reference)
    path = Path(name)
    endings = (suffix.lower() for suffix in reversed(path.suffixes))  # model.pkl.gz is a pickle
    form = next((form for ending in endings for form in FORMATS if ending in form.suffixes), None)
    if form is None and path.suffix.lower() in (".safetensors", ".pt", ".pth"):
        raise InputError(
            f"{name}: give weights as --weights, and the model that takes them as module:attribute"
        )
    if form is None:
        known = ", ".join(suffix for form in FORMATS for suffix in form.suffixes)
        raise InputError(f"{name}: a model is module:attribute, or a file whose name ends in one of {known}")
    with reading(path, form.name):
        if form.safer and not trust_pickle:
            raise InputError(
                f"loading {form.name} runs any code in it; pass --trust-pickle if you trust the file, "
                f"or {form.safer}"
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
        absent = isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS
        advice = f"; {_install(error)}" if absent else ""
        raise InputError(f"{home}: importing it failed ({first_line(error)}){advice}") from error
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
    except ModuleNotFoundError as error:
        raise InputError(f"reading it needs {error.name}; {_install(error)}") from None


def _install(error: Any) -> str:
    return f"install that with: pip install {_EXTRAS.get(error.name.partition('.')[0], error.name)}"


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


def _exported(path: Path) -> Any:
    return _library("sapper.cli.torch_files").load_program(path)


def _pickle(path: Path) -> Any:
    return _library("joblib").load(path)


FORMATS = (
    Format("a skops file", (".skops",), _skops),
    Format("an XGBoost model", (".json", ".ubj"), _xgboost),
    Format("a LightGBM model", (".txt", ".lgb"), _lightgbm),
    Format("a CatBoost model", (".cbm",), _catboost),
    Format("an ONNX model", (".onnx",), _onnx),
    Format("a pickle", (".pkl", ".pickle", ".joblib", ".sav"), _pickle, "save the model with skops"),
    Format("an exported PyTorch model", (".pt2",), _exported, "give module:attribute and --weights"),
)
