"""Forecasts, policies, anomaly detectors and the bundled data."""

from functools import partial

import gymnasium
import numpy as np
from sklearn.base import clone
from sklearn.linear_model import Ridge

from everything_cases.case import Case
from everything_cases.inputs import data
from sapper import Threat, datasets, detectors, tasks

STATES = np.random.default_rng(0).normal(size=(20, 4))
#: Action values under which the pole stays up.
BALANCE = Ridge(1e-9).fit(STATES, np.outer(STATES @ [0.1, 0.5, 10, 2], [-1, 1]))


def steer_regression(size):
    return partial(tasks.steer_regression, data(size)[0], np.ones(size.columns), 0, penalty=1)


def steer_forecast(**options):
    def prepare(size):
        model = tasks.Autoregression(np.full(size.columns, 0.1))
        return partial(tasks.steer_forecast, model, data(size)[0], np.zeros(size.steps), **options)

    return prepare


def forecast(size):
    series = np.random.default_rng(0).normal(size=size.rows)
    return lambda: tasks.Autoregression.fit(series, 9).forecast(tasks.windows(series, 9), size.steps)


def worst_actions(size):
    return partial(tasks.worst_actions, BALANCE, data(size, columns=4)[0])


def play(size):
    make = partial(gymnasium.make, "CartPole-v1")
    return partial(tasks.play, BALANCE, make, Threat("linf", 0.001), episodes=size.rows, max_steps=size.steps)


def detect(detector, form="array"):
    def prepare(size):
        X = data(size, form)[0]
        X = [text.encode() for text in X] if form == "text" else X
        return lambda: clone(detector).fit(X).predict(X)

    return prepare


def load_all(size):
    return lambda: (datasets.load_spambase(), datasets.load_german_credit(), datasets.load_sunspots())


CASES = [
    Case("`steer_regression`", steer_regression, rows=10_000),
    Case("`steer_forecast`, a penalty", steer_forecast(penalty=1), rows=10_000),
    Case("`steer_forecast`, a threat", steer_forecast(threat=Threat("linf", 0.1)), rows=1000),
    Case("`steer_forecast`, a threat", steer_forecast(threat=Threat("linf", 0.1)), steps=10, rows=100),
    Case("`Autoregression`, `windows`", forecast, rows=5000),
    Case("`worst_actions`", worst_actions, rows=30_000),
    Case("`play`, an episode a row", play, rows=5),
    Case("`play`", play, steps=1, rows=2),
    Case("`CentroidDetector`", detect(detectors.CentroidDetector()), rows=5000),
    Case("`CentroidDetector`, RBF", detect(detectors.CentroidDetector(kernel="rbf")), rows=50),
    Case("`PCADetector`", detect(detectors.PCADetector()), rows=5000),
    Case("`PCADetector`", detect(detectors.PCADetector()), columns=40, rows=200),
    Case("`NGramDetector`", detect(detectors.NGramDetector(), "text"), rows=100),
    Case("`NGramDetector`", detect(detectors.NGramDetector(), "text"), words=100, rows=20),
    Case("`load_spambase`, `load_german_credit`, `load_sunspots`", load_all),
]
