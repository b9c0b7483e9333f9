"""Attacks on forecasts and policies, and the closed form for steering a linear regression."""

from sapper.tasks.forecast import Autoregression, steer_forecast, windows
from sapper.tasks.policy import Episodes, play, worst_actions
from sapper.tasks.regression import steer_regression

__all__ = [
    "Autoregression",
    "Episodes",
    "play",
    "steer_forecast",
    "steer_regression",
    "windows",
    "worst_actions",
]
