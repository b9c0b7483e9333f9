"""Autoregressive forecasts, and Alfeld's attack on them. A window holds the latest observations, oldest first."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.linear_model import LinearRegression

from sapper._arguments import require_amount, require_count, require_threat
from sapper._types import Array
from sapper.errors import InputError
from sapper.problem.projection import project
from sapper.problem.steps import moves_of
from sapper.tasks.arguments import finite, spread
from sapper.threat import Threat
from sapper.threat.compile import compile_space
from sapper.threat.space import Space
from sapper.threat.table import Table

_MOST_STEPS = 50_000
_SETTLED = 1e-10  # a row is done when a step is this short, relative to its change


def windows(series: Any, order: int) -> Array:
    """Every run of `order` observations, one to a row. Row `i` comes just before observation ``i + order``."""
    values = finite(series, "series", 1)
    require_count(order, "order")
    if order > len(values):
        raise InputError(f"order: the series has only {len(values)} observations, not {order}")
    return sliding_window_view(values, order).copy()


@dataclass(frozen=True)
class Autoregression:
    """``x[t] = intercept + coefficients[0] * x[t - 1] + coefficients[1] * x[t - 2] + ...``"""

    coefficients: Any
    intercept: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficients", tuple(finite(self.coefficients, "coefficients", 1).tolist()))
        object.__setattr__(self, "intercept", float(finite(self.intercept, "intercept", 0)))

    @classmethod
    def fit(cls, series: Any, order: int) -> Self:
        """The least-squares fit to a series."""
        values = finite(series, "series", 1)
        past = windows(values, order)[:-1]
        if len(past) <= order:
            raise InputError(f"series: order {order} needs {2 * order + 1} observations, not {len(values)}")
        fitted = LinearRegression().fit(past, values[order:])
        return cls(fitted.coef_[::-1], fitted.intercept_)

    @property
    def order(self) -> int:
        return len(self.coefficients)

    def unrolled(self, horizon: int) -> tuple[Array, Array]:
        """`matrix` and `offset` such that the next `horizon` values are ``matrix @ window + offset``."""
        require_count(horizon, "horizon")
        order, oldest_first = self.order, np.array(self.coefficients[::-1])
        terms = np.vstack([np.eye(order, order + 1), np.zeros((horizon, order + 1))])
        with np.errstate(all="ignore"):
            for t in range(horizon):
                terms[order + t] = oldest_first @ terms[t : order + t]
                terms[order + t, -1] += self.intercept
        if not np.isfinite(terms).all():
            raise InputError(f"horizon: the forecast overflows within {horizon} steps")
        return terms[order:, :-1], terms[order:, -1]

    def forecast(self, X: Any, horizon: int) -> Array:
        """The next `horizon` values after one window, or after each row of windows."""
        matrix, offset = self.unrolled(horizon)
        return _checked_windows(X, self.order) @ matrix.T + offset

    def regressor(self, step: int) -> LinearRegression:
        """The forecast `step` steps ahead as a fitted linear regression of the window, for `sapper.audit`."""
        require_count(step, "step")
        (matrix, offset), model = self.unrolled(step), LinearRegression()
        model.coef_, model.intercept_, model.n_features_in_ = matrix[-1], offset[-1], self.order
        return model


def steer_forecast(
    model: Autoregression,
    X: Any,
    target: Any,
    *,
    importance: Any = 1.0,
    penalty: float = 0.0,
    threat: Threat | None = None,
) -> Array:
    """Change windows so as to minimise ``miss @ W @ miss + penalty * |change|**2``, with ``miss = forecast - target``.

    This is the targeted attack of Alfeld, Zhu and Barford (2016). Without a threat it is a closed form, and of
    several optima it takes the shortest change. With one, the problem is still convex, and accelerated projected
    gradient descent runs until a step is shorter than 1e-10 of the change, or for 50,000 steps.

    Args:
        X: One window, or one to a row. The result is an array of the same shape.
        target: The wanted forecast, whose length is the horizon; or one for each row.
        importance: `W`: a number, one for each step, or a positive semidefinite matrix.
        threat: Its budget, norm, prices, bounds, and locked and one-way columns limit the change.
    """
    given, wanted = _checked_windows(X, model.order), np.atleast_1d(finite(target, "target"))
    x, horizon = np.atleast_2d(given), wanted.shape[-1]
    require_amount(penalty, "penalty")
    root = _root(importance, horizon)
    design = np.vstack([root @ model.unrolled(horizon)[0], np.sqrt(penalty) * np.eye(model.order)])
    miss = (spread(wanted, "target", (len(x), horizon)) - model.forecast(x, horizon)) @ root.T
    if threat is None:
        inverse = np.linalg.lstsq(design, np.eye(len(design), horizon))[0]
        return (x + miss @ inverse.T).reshape(given.shape)
    aim = np.pad(miss, ((0, 0), (0, model.order)))  # the loss is now |design @ change - aim|**2
    space = _convex_space(threat, x)
    change = _descend(space, x, design, aim, np.inf if threat.budget is None else threat.budget)
    return space.snap(x, x + change, "in").reshape(given.shape)


def _checked_windows(X: Any, order: int) -> Array:
    rows = finite(X, "X")
    if rows.ndim not in (1, 2) or rows.shape[-1] != order:
        raise InputError(f"X: expected windows of {order} observations, got shape {rows.shape}")
    return rows


def _root(importance: Any, horizon: int) -> Array:
    """A matrix `R` with ``|R @ miss|**2 = miss @ W @ miss``."""
    square = finite(importance, "importance")
    if square.ndim < 2:
        square = np.diag(spread(square, "importance", (horizon,)))
    if square.shape != (horizon, horizon):
        raise InputError(f"importance: expected {horizon} by {horizon} numbers, got shape {square.shape}")
    scales, axes = np.linalg.eigh((square + square.T) / 2)
    if scales[0] < -1e-12 * abs(scales[-1]):
        raise InputError("importance: it must not be negative, or as a matrix have a negative eigenvalue")
    return (axes * np.sqrt(np.where(scales > 1e-14 * scales[-1], scales, 0))).T


def _convex_space(threat: Threat, x: Array) -> Space:
    require_threat(threat)
    space = compile_space(threat, Table(x))
    obstacles = {
        'the norm "l0"': threat.norm == "l0",
        "steps, integers or categories": (space.step > 0).any() or space.categorical.any(),
        "prices that differ by direction": (space.price_down != space.price_up).any(),
        "relations": threat.relations,
        "a cost that is not a norm": space.surcharge is not None,
        "black-box access": threat.access != "white-box",
    }
    for obstacle in (name for name, present in obstacles.items() if present):
        raise InputError(
            f"threat: steer_forecast cannot take {obstacle}; audit model.regressor(step) instead"
        )
    return space


def _descend(space: Space, x: Array, design: Array, aim: Array, budget: float) -> Array:
    """FISTA with restarts, in the priced units in which `project` is Euclidean."""
    unit = np.where(space.price_up > 0, space.price_up, 1.0)
    rate = 1 / (unit**2 * (np.linalg.norm(design / unit, 2) ** 2 or 1.0))
    curvature, pull, moves = design.T @ design * rate, aim @ design * rate, moves_of(space, x)
    change, ahead, age, rows = np.zeros_like(x), np.zeros_like(x), np.zeros(len(x)), np.arange(len(x))
    for _ in range(_MOST_STEPS):
        new = project(moves.take(rows), ahead - ahead @ curvature + pull[rows], budget)
        step, gain = (new - ahead) * unit, new - change[rows]
        age = np.where((step * gain * unit).sum(axis=1) < 0, 0, age + 1)
        change[rows], ahead = new, new + (age / (age + 3))[:, None] * gain
        moving = np.abs(step).max(axis=1) > _SETTLED * np.abs(new * unit).max(axis=1)
        rows, ahead, age = rows[moving], ahead[moving], age[moving]
        if not rows.size:
            break
    return change
