"""Generated rows, and the models and threats that go with them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from onnxruntime import InferenceSession, SessionOptions
from scipy.sparse import csr_matrix
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from torch import nn

import sapper
from sapper import PoisonThreat, Threat, hardening

LOGISTIC, RIDGE = LogisticRegression(), Ridge()
FOREST = RandomForestClassifier(10, max_depth=5, random_state=0)
BOOSTING = HistGradientBoostingClassifier(max_iter=10, max_depth=4, random_state=0)
MLP = MLPClassifier((8,), solver="lbfgs", max_iter=50, random_state=0)
BALL, LEAST = Threat("linf", 0.03, bounds=(0, 1)), Threat("l2", bounds=(0, 1))
FLIP, INSERT = PoisonThreat("flip", 0.05), PoisonThreat("insert", 0.05, bounds=(0, 1))

_FILLED = 5  # cells in a row of a sparse matrix


def data(size, form="array", seed=0, **changes):
    """Rows between 0 and 1 in one of several forms, and their labels.

    Two classes follow a noisy plane, and more lie around a centre each.
    """
    size, rng = replace(size, **changes), np.random.default_rng(seed)
    if form in ("sparse", "text"):
        return _sparse(size, rng) if form == "sparse" else _texts(size, rng)
    side = round(math.sqrt(size.pixels))
    X = rng.random((size.rows, side**2 if form == "images" else size.columns))
    X = X.round() if form == "binary" else X
    values = (X - 0.5) @ np.linspace(-1, 1, X.shape[1]) + rng.normal(0, 0.1, size.rows)
    y = values if form == "regression" else (values > 0).astype(int)
    if size.classes > 2:
        y = np.arange(size.rows) % size.classes
        X = 0.3 * X + 0.7 * np.random.default_rng(9).random((size.classes, X.shape[1]))[y]
    if form in ("tensor", "images"):
        return torch.tensor(X.reshape(-1, 1, side, side) if form == "images" else X).float(), torch.tensor(y)
    if form in ("frame", "related", "categories"):
        X = pd.DataFrame(X).add_prefix("x")
    if form == "related":
        X = X.assign(**{f"sum{k}": X[a] + X[b] for k, a, b in _sums(size)})
    if form == "categories":
        X = (X * size.categories).astype(int).astype(str).radd("c")
    return X, None if form == "unlabelled" else y


def _sparse(size, rng):
    columns = rng.integers(size.columns, size=(size.rows, _FILLED))
    rows = np.arange(size.rows).repeat(_FILLED)
    X = csr_matrix((rng.random(columns.size), (rows, columns.ravel())), (size.rows, size.columns)).minimum(1)
    return X, (X @ np.linspace(-1, 1, size.columns) > 0).astype(int)


def _texts(size, rng):
    """Messages in which the words of each class lean towards one end of the vocabulary."""
    y = np.arange(size.rows) % 2
    places = rng.random((size.rows, size.words)) ** 1.5
    words = (size.vocabulary * np.abs(y[:, None] - places)).astype(int)
    return [" ".join(f"w{k}" for k in row) for row in words], y


def _sums(size):
    return [(k, f"x{k % size.columns}", f"x{(-1 - k) % size.columns}") for k in range(size.relations)]


def related(size):
    """The threat for the form "related"."""
    return Threat("l1", relations=[f"sum{k} == {a} + {b}" for k, a, b in _sums(size)])


def ratings(size):
    """A dozen for each of `rows` users."""
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((size.rows, size.items)) < 12 / size.items)
    return pd.DataFrame({"user": user, "item": item, "rating": rng.integers(1, 6, len(user))})


def sized(value, size):
    """A learner or a threat, which may be given as a function of the size."""
    return value(size) if callable(value) else value


def fitted(learner, size, form="array"):
    return clone(sized(learner, size)).fit(*data(size, form, seed=1, rows=size.training))


def network(size, form="tensor"):
    """An untrained perceptron, or for images a convolutional network."""
    torch.manual_seed(0)
    if form == "images":
        features = [nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(
            *features, nn.Linear(4 * math.ceil(round(size.pixels**0.5) / 2) ** 2, size.classes)
        )
    widths = [size.columns] + [size.units] * size.layers
    hidden = (part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU()))  # noqa: RUF007
    return nn.Sequential(*hidden, nn.Linear(size.units, size.classes))


def training(module, X, y, loss, epochs):
    loader, optimiser = list(zip(X.split(100), y.split(100))), torch.optim.Adam(module.parameters(), 0.02)
    return partial(hardening.train, module, loader, optimiser, loss, epochs=epochs)


# A setting is a function from a size to a fitted model, rows and their labels.


def table(learner, form="array"):
    return lambda size: (fitted(learner, size, form), *data(size, form))


def module(size, form="tensor"):
    """Its own predictions are the labels, so that it gets no row wrong at any size."""
    trained, (X, _) = network(size, form), data(size, form)
    training(trained, *data(size, form, seed=1, rows=size.training), hardening.Loss(), epochs=10)()
    with torch.no_grad():
        return trained, X, trained(X).argmax(dim=1)


images = partial(module, form="images")


def onnx_graph(size):
    example = np.zeros((1, size.columns), np.float32)
    return to_onnx(fitted(LOGISTIC, size), example, options={"zipmap": False}).SerializeToString()


def onnx(size):
    (X, y), options = data(size), SessionOptions()
    options.intra_op_num_threads = 1
    return InferenceSession(onnx_graph(size), options), X.astype(np.float32), y


def audit(setting, threat, *methods, **options):
    return lambda size: partial(
        sapper.audit, *setting(size), sized(threat, size), methods=methods or None, **options
    )


def call(function, learner, *arguments, form="array", **options):
    return lambda size: partial(function, learner, *data(size, form), *arguments, **options)


def fit(estimator, form="array"):
    return lambda size: partial(clone(estimator).fit, *data(size, form))
