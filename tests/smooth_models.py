"""Small kernel machines and perceptrons, fitted once for all tests."""

from functools import cache

import numpy as np
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR, NuSVC, NuSVR
from truth import pipeline, table

from sapper.attacks.gradient import GradientSearch
from sapper.certify.crown import Crown
from sapper.certify.radial import RadialBound

QUICK = {"solver": "lbfgs", "max_iter": 40, "alpha": 0.5, "random_state": 0}
#: An estimator, and its number of classes: 0 for regression.
MODELS = {
    "rbf": (SVC(), 2),
    "rbf narrow": (NuSVC(gamma=1.5, nu=0.4), 2),
    "rbf duels": (SVC(C=3), 4),
    "rbf regression": (SVR(), 0),
    "poly": (SVC(kernel="poly", coef0=1), 2),
    "poly duels": (NuSVC(kernel="poly", degree=2, coef0=0.5), 3),
    "poly regression": (NuSVR(kernel="poly", degree=4, coef0=1, gamma=0.05), 0),
    "sigmoid": (SVC(kernel="sigmoid", gamma=0.05, coef0=-0.3), 2),
    "relu": (MLPClassifier((12,), **QUICK), 2),
    "relu deep": (MLPClassifier((8, 6, 5), **QUICK), 3),
    "tanh": (MLPClassifier((8, 5), activation="tanh", **QUICK), 3),
    "logistic": (MLPClassifier((8,), activation="logistic", **QUICK), 2),
    "identity": (MLPClassifier((4, 3), activation="identity", **QUICK), 2),
    "relu regression": (MLPRegressor(hidden_layer_sizes=(10,), **QUICK), 0),
}


@cache
def on_grid(name):
    """A pipeline over `truth.table`, with that table and its labels."""
    estimator, n_classes = MODELS[name]
    X, y = table(list(MODELS).index(name), n_classes, n_rows=160)
    return pipeline(clone(estimator)).fit(X, y), X, y


@cache
def on_plane(name, dtype=np.float64):
    """A bare estimator over two continuous features in [-2, 2], with its rows."""
    estimator, n_classes = MODELS[name]
    X = np.random.default_rng(1).uniform(-2, 2, (150, 2)).astype(dtype)
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * X[:, 0] * X[:, 1]
    if n_classes:
        y = np.digitize(y, np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1]))
    return clone(estimator).fit(X, y), X


def deviation(name):
    return None if MODELS[name][1] else 1.0


def certifier(name):
    return RadialBound() if name.startswith("rbf") else Crown()


def methods(name):
    return [GradientSearch(), certifier(name)]
