"""ONNX models, run by onnxruntime and wrapped as an estimator or a function of rows."""

import math
import os
from dataclasses import dataclass
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sapper._types import Array
from sapper.errors import InputError, first_line
from sapper.models.feed import library_class, match_columns
from sapper.models.oracle import NO_DEVIATION
from sapper.threat import Threat
from sapper.threat.table import Table

_SPELLINGS = {"float": "float32", "double": "float64", "string": "object"}


def adapt_onnx(model: Any, X: Any, threat: Threat) -> tuple[Any, Threat]:
    """Wrap a path or a session, and keep whole the columns that it takes as integers. Others pass unchanged."""
    if isinstance(model, str | os.PathLike):
        if not os.fspath(model).lower().endswith(".onnx"):
            raise InputError(f"model: {os.fspath(model)!r} is not an .onnx file; load other models first")
        try:
            model = load_onnx(model)
        except InputError as error:
            raise InputError(f"model: {os.fspath(model)}: {error}") from None
    elif library_class(model, "onnxruntime", "InferenceSession"):
        model = _wrapped(model)
    if type(model) is OnnxModel and threat.deviation is None and _regresses(_graph(model.session)):
        raise InputError(NO_DEVIATION)
    if not isinstance(model, OnnxModel) or threat.mutations or not any(i.whole for i in model.inputs):
        return model, threat
    table = Table(X)
    columns = match_columns(model, model, table).columns
    whole = np.repeat([i.whole for i in model.inputs], [i.width or len(columns) for i in model.inputs])
    named = [table.names[j] for j in columns[whole]]
    return model, threat.replace(integer=[*threat.integer, *named])


def load_onnx(path: str | os.PathLike[str]) -> "OnnxModel":
    """The model in a file, to run on the CPU."""
    runtime = _extra("onnxruntime")
    if not os.path.isfile(path):
        raise InputError("there is no such file")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # faults arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = runtime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no other base
        raise InputError(f"cannot be read as an ONNX model ({first_line(error)})") from error
    return _wrapped(session)


@dataclass(frozen=True)
class _Input:
    """One input tensor. `batch` is None if any number of rows will do; `shape` is a row's, -1 where open."""

    name: str
    dtype: np.dtype
    batch: int | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, declared: Any) -> "_Input":
        dtype = _dtype(declared)
        if dtype is None:
            raise InputError(f"the ONNX input {declared.name!r} is a {declared.type}, not a plain tensor")
        batch, *shape = (
            size if isinstance(size, int) and size > 0 else -1 for size in declared.shape or (0, 0)
        )
        return cls(declared.name, dtype, batch if batch > 0 else None, tuple(shape))

    @property
    def width(self) -> int | None:
        return None if -1 in self.shape else math.prod(self.shape)

    @property
    def whole(self) -> bool:
        return self.dtype.kind in "iub"

    def tensor(self, cells: pd.DataFrame | Array) -> Array:
        if self.dtype == object:
            values = pd.DataFrame(cells).astype(object).fillna("").map(str).to_numpy(dtype=object)
        else:
            values = (
                cells.to_numpy(dtype=self.dtype)
                if isinstance(cells, pd.DataFrame)
                else cells.astype(self.dtype)
            )
            if self.whole and (values != np.asarray(cells)).any():
                raise ValueError(f"the input {self.name!r} takes {self.dtype} values only")
        return np.ascontiguousarray(values).reshape(len(cells), *self.shape)


class OnnxModel:
    """A function from rows to one output of a session: scores, a regression's value, or labels.

    Several inputs of one column each are matched to the rows' columns by name; otherwise columns go in order.
    """

    __name__ = "an ONNX model"

    def __init__(self, session: Any, output: str) -> None:
        self.session, self.output = session, output
        self.inputs = [_Input.of(declared) for declared in session.get_inputs()]
        widths = [i.width for i in self.inputs]
        if None not in widths:
            self.n_features_in_ = sum(filter(None, widths))
        elif len(widths) > 1:
            raise InputError("an ONNX model with several inputs must declare the width of each")
        if len(widths) > 1 and set(widths) == {1}:
            self.feature_names_in_ = [i.name for i in self.inputs]

    def __call__(self, rows: Any) -> Array:
        return self.run(self.output, rows)

    def run(self, output: str, rows: Any) -> Array:
        rows = rows.toarray() if sparse.issparse(rows) else rows
        if not (isinstance(rows, np.ndarray) and rows.ndim == 2):  # pandas takes longer than a small model
            rows = pd.DataFrame(rows, copy=False)
        cells, ends = (
            getattr(rows, "iloc", rows),
            list(accumulate(i.width or rows.shape[1] for i in self.inputs)),
        )
        tensors = {i.name: i.tensor(cells[:, a:b]) for i, a, b in zip(self.inputs, [0, *ends], ends)}
        count = len(rows)
        size = next((i.batch for i in self.inputs if i.batch), count)
        if size == count:
            return self._answer(output, tensors).reshape(count, -1)
        # A model with a fixed batch size gets its last batch filled up with the last row.
        batches = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        answers = [self._answer(output, {name: t[own] for name, t in tensors.items()}) for own in batches]
        return np.concatenate([answer.reshape(size, -1) for answer in answers])[:count]

    def _answer(self, output: str, tensors: dict[str, Array]) -> Array:
        try:
            return np.asarray(self.session.run([output], tensors)[0])
        except Exception as error:  # as a ValueError it marks the rows as refused
            raise ValueError(str(error)) from error


class OnnxClassifier(OnnxModel):
    """A session with one output of labels, which decides, and one of scores, which guides the search."""

    def __init__(self, session: Any, labels: str, scores: str, classes: list[Any]) -> None:
        super().__init__(session, labels)
        self.scores, self.classes_ = scores, classes

    def predict(self, rows: Any) -> Array:
        return self(rows)[:, 0]

    def decision_function(self, rows: Any) -> Array:
        """Scores by class. Probabilities come as logarithms."""
        scores = self.run(self.scores, rows)
        if scores.dtype == object:  # from a ZipMap
            scores = np.array([[row[label] for label in self.classes_] for row in scores[:, 0]])
        scores = scores.astype(np.float64)
        shares = (scores > -1e-5).all(axis=1) & (np.abs(scores.sum(axis=1) - 1) < 1e-3)
        return np.where(shares[:, None], np.log(np.maximum(scores, 1e-300)), scores)


def _wrapped(session: Any) -> OnnxModel:
    outputs = session.get_outputs()
    kinds = ["map" if o.type.startswith("seq(map(") else getattr(_dtype(o), "kind", "?") for o in outputs]
    labels = next((o for o, kind in zip(outputs, kinds) if kind in "iubO"), None)
    scores = [o for o, kind in zip(outputs, kinds) if kind in ("f", "map")]
    if labels is None:
        if kinds != ["f"]:
            found = ", ".join(f"{o.name!r} ({o.type})" for o in outputs)
            raise InputError(f"an ONNX model must give labels or a single tensor of scores; it gives {found}")
        return OnnxModel(session, outputs[0].name)
    width = scores[0].shape[-1] if scores and scores[0].shape else None
    classes = _classes(_graph(session), labels.name, width) if scores else []
    if len(classes) < 2 or (isinstance(width, int) and width != len(classes)):
        return OnnxModel(session, labels.name)  # scores are of no use without their classes
    return OnnxClassifier(session, labels.name, scores[0].name, classes)


def _graph(session: Any) -> Any:
    onnx = _extra("onnx")
    if session._model_bytes:
        return onnx.load_model_from_string(session._model_bytes).graph
    return onnx.load(session._model_path, format="protobuf", load_external_data=False).graph


def _regresses(graph: Any) -> bool:
    """Whether the one output of a graph is that of one of ONNX's regression operators."""
    last = [node.op_type for node in graph.node if node.op_type not in ("Identity", "Cast", "Reshape")][-1:]
    single = [size.dim_value for size in graph.output[0].type.tensor_type.shape.dim[1:]] in ([], [1])
    return single and any(name.endswith("Regressor") for name in last)


def _classes(graph: Any, labels: str, width: Any) -> list[Any]:
    """The classes in the order of the scores, as the node that chooses the label lists them."""
    onnx = _extra("onnx")
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    node = makers.get(labels)
    while node is not None and node.op_type in ("Cast", "Identity", "Reshape", "Squeeze", "Flatten"):
        node = makers.get(node.input[0])
    if node is None:
        return []
    if node.op_type == "ArgMax" and isinstance(width, int):
        return list(range(width))
    if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in constants:
        listed = onnx.numpy_helper.to_array(constants[node.input[0]]).ravel().tolist()
    else:
        lists = (
            onnx.helper.get_attribute_value(a) for a in node.attribute if a.name.startswith("classlabels_")
        )
        listed = next(lists, [])
    return [label.decode() if isinstance(label, bytes) else label for label in listed]


def _dtype(declared: Any) -> np.dtype | None:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    name = _SPELLINGS.get(name, name)
    return np.dtype(name) if name in np.sctypeDict else None


def _extra(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise InputError(f"ONNX models need {name}; install that with: pip install 'sapper[onnx]'") from None
