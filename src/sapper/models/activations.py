"""The functions that a network applies to each unit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from sapper._types import Array


@dataclass(frozen=True)
class Activation:
    """A function of one number, applied to arrays.

    Attributes:
        slope: The derivative, given the input and the value.
        touches: Given a slope, every input at which a line of that slope can touch the graph without crossing
            it. Further inputs do no harm.
    """

    name: str
    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]
    touches: Callable[[Array], list[Array]]

    def band(self, low: Array, high: Array, slope: Array) -> tuple[Array, Array]:
        """The least and the greatest of ``value(t) - slope * t`` for `t` from `low` to `high`."""
        with np.errstate(divide="ignore"):
            inside = [np.minimum(np.maximum(t, low), high) for t in self.touches(slope)]
        heights = np.array([self.value(t) - slope * t for t in (low, high, *inside)])
        return heights.min(axis=0), heights.max(axis=0)


def _tanh_touches(slope: Array) -> list[Array]:
    t = np.arccosh(np.clip(slope, 0, 1) ** -0.5)
    return [t, -t]


def _raised(t: Array, degree: int) -> Array:
    """``t**degree`` by squaring, which is many times faster than `pow`."""
    if degree < 2:
        return t if degree else np.ones_like(t)
    half = _raised(t * t, degree // 2)
    return half * t if degree % 2 else half


def power(degree: int) -> Activation:
    """``t**degree``, for a whole degree of 0 or more."""

    def touches(slope: Array) -> list[Array]:
        if degree < 2:
            return []
        t = (np.abs(slope) / degree) ** (1 / (degree - 1))
        return [t, -t]

    return Activation(
        "power", lambda t: _raised(t, degree), lambda t, _: degree * _raised(t, max(degree - 1, 0)), touches
    )


#: By the names that scikit-learn gives them.
ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("identity", lambda t: t, lambda t, _: np.ones_like(t), lambda _: []),
        Activation("relu", lambda t: np.maximum(t, 0), lambda t, _: t > 0, lambda s: [np.zeros_like(s)]),
        Activation("tanh", np.tanh, lambda _, v: 1 - v * v, _tanh_touches),
        Activation(
            "logistic", expit, lambda _, v: v * (1 - v), lambda s: [2 * t for t in _tanh_touches(4 * s)]
        ),
        Activation("exp", np.exp, lambda _, v: v, lambda s: [np.log(np.maximum(s, 0))]),
    )
}
