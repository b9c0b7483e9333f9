"""Lower bounds for networks, from lines above and below each unit."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.certify.ball import Ball, dot
from sapper.certify.lines import Lines, enclose
from sapper.certify.relaxation import Relaxation, prove_by_relaxation
from sapper.models.network import Layer, Network
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem


@dataclass(frozen=True)
class Crown:
    """Prove a least cost of evasion for a perceptron or a polynomial or sigmoid kernel machine.

    Within a ball around the row, each unit is enclosed between two lines, and these are substituted backwards to
    bound each margin by a linear function of the change (CROWN: Zhang, Weng, Chen, Hsieh and Daniel, 2018).

    The bound holds for the user's model with its rounding, under all of the threat but its relations. It departs
    from the paper in that the ball is cut down by bounds, directions, steps and categories; that the linear bound
    is priced, so that a radius which fails still proves something; and that S-shaped units get parallel lines.
    """

    def unsupported(self, problem: Problem) -> str | None:
        if not isinstance(problem.core, Network):
            return "the model is not a network, or a polynomial or sigmoid kernel machine"
        return None if problem.certify else "certify is off"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        core = batch.problem.core
        assert isinstance(core, Network)
        deep = max((len(layer.bias) for layer in core.layers[1:]), default=0)
        prove_by_relaxation(batch, relaxation(core), core.width * (4 + 2 * deep))


def relaxation(core: Network) -> Relaxation:
    return lambda _, sums, offset: lambda rows, ball: [_bound(core, ball, sums[rows], offset[rows])]


@dataclass(frozen=True)
class _Enclosed:
    """A layer, the lines around its units, and how far rounding can shift their inputs."""

    layer: Layer
    lines: Lines
    noise: Array


def _bound(core: Network, ball: Ball, sums: Array, offset: Array) -> tuple[Array, Array]:
    done: list[_Enclosed] = []
    size = ball.size
    for layer in core.layers:
        noise = size @ layer.rounding + layer.bias_error
        low, high = _range(ball, done, layer.weights.T)
        low, high = low + layer.bias - noise, high + layer.bias + noise
        done.append(_Enclosed(layer, enclose(layer.activation, low, high), noise))
        size = np.maximum(*np.abs(layer.activation.band(low, high, np.zeros(()))))
    noise = size @ core.rounding + core.bias_error
    value, slopes = _substitute(ball, done, sums @ core.weights.T)
    return value + sums @ core.bias + offset + dot(np.abs(sums), noise), slopes


def _range(ball: Ball, done: list[_Enclosed], weights: Array) -> tuple[Array, Array]:
    """The least and greatest weighted sums of the last enclosed layer's units, or without one, of the slots."""
    if not done:
        value, (falls, rises) = ball.lifted @ weights.T, ball.swing(weights)
        return value - falls, value + rises
    value, slopes = _substitute(ball, done, np.vstack([-weights, weights])[None])
    least, most = np.hsplit(value + ball.rise(slopes), 2)
    return -least, most


def _substitute(ball: Ball, done: list[_Enclosed], weights: Array) -> tuple[Array, Array]:
    """A linear bound above weighted sums of the last enclosed layer's units: its value at the row, and slopes."""
    value = np.zeros((len(ball.lifted), weights.shape[1]))
    for part in reversed(done):
        constant, weights = part.lines.above(weights)
        value += constant + weights @ part.layer.bias + dot(np.abs(weights), part.noise)
        weights = np.tensordot(weights, part.layer.weights, (2, 1))
    return value + dot(weights, ball.lifted), weights
