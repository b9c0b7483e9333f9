"""The core of linear models and naive Bayes: scores that are sums of one term per feature."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.models.core import Rule
from sapper.models.encoder import Encoder
from sapper.models.lineage import MIXED, Shape
from sapper.models.smooth import Pullback, Smooth
from sapper.threat.space import EPS32, EPS64


@dataclass(frozen=True, kw_only=True)
class Linear(Smooth):
    """``scores = lifted @ weights + lifted**2 @ curvature + bias``, over lifted points.

    Attributes:
        curvature: Only Gaussian naive Bayes has it, and only in the slots of numeric values.
        rounding: Per slot and score, the rounding error for each unit of the slot's size...
        curvature_rounding: ...and for each unit of its square.
        grain: If not 0, the estimator only adds up its inputs times weights, so its scores are monotone in each
            number, and on whole inputs they are multiples of this power of two, free of rounding unless huge.
    """

    weights: Array
    rounding: Array
    curvature: Array | None = None
    curvature_rounding: Array | None = None
    grain: float = 0.0

    def linearise(self, lifted: Array) -> tuple[Array, Pullback]:
        scores, curvature = lifted @ self.weights + self.bias, self.curvature
        if curvature is None:
            return scores, lambda direction: direction @ self.weights.T
        return (
            scores + lifted**2 @ curvature,
            lambda direction: direction @ self.weights.T + 2 * lifted * (direction @ curvature.T),
        )

    def error(self, z: Array) -> Array:
        size = np.abs(self.space.lift(z))
        error = size @ self.rounding + self.bias_error
        return error if self.curvature_rounding is None else error + size**2 @ self.curvature_rounding


def sum_epsilon(encoder: Encoder, weights: Array) -> float:
    """The relative rounding error of the estimator's dot product with these weights (inputs first)."""
    # Errors of thousands of terms do not all point one way, and a sparse row has no more terms than that.
    terms = min(len(weights), 4096)
    return encoder.epsilon + (terms / 2 + 4) * (EPS32 if weights.dtype == np.float32 else 4 * EPS64)


def binary_grain(values: Array) -> Array:
    """The greatest power of two that divides each value; infinite for 0 and for what is not finite."""
    mantissa, exponent = np.frexp(np.where(np.isfinite(values), values, 0).astype(np.float64))
    digits = np.ldexp(mantissa, 53).astype(np.int64)
    return np.where(digits == 0, np.inf, np.ldexp((digits & -digits).astype(np.float64), exponent - 53))


def _grain(encoder: Encoder, weights: Array, bias: Array) -> float:
    affine, space = encoder.affine, encoder.space
    copied = (encoder.lineage.shape == Shape.COPY) | space.categorical[encoder.feature]
    repeated = np.diff(affine.matrix.indptr)[: space.size] > 1
    if not copied.all() or MIXED in encoder.feature or repeated.any():
        return 0.0
    inputs = binary_grain(np.append(affine.matrix.data, affine.offset)).min(initial=1.0)
    return float(binary_grain(np.append(weights, bias)).min(initial=1.0) * inputs)


def fold_linear(
    encoder: Encoder, rule: Rule, weights: Array, bias: Array, sizes: Array | None = None
) -> Linear:
    """The core of ``encoded @ weights + bias``. A single score gets the zero score before it.

    `sizes` bounds the terms that the estimator adds up in place of each weight, if it does not use the weights.
    """
    grain = _grain(encoder, weights, bias) if sizes is None else 0.0
    epsilon, sizes = sum_epsilon(encoder, weights), weights if sizes is None else sizes
    weights, bias = weights.astype(np.float64), np.broadcast_to(bias, weights.shape[1:]).astype(np.float64)
    if len(bias) == 1 or rule.kind == "duels":
        weights, sizes = (np.pad(matrix, ((0, 0), (1, 0))) for matrix in (weights, sizes))
        bias = np.pad(bias, (1, 0))
    folded, folded_bias = encoder.affine.fold(weights, bias)
    size, bias_size = encoder.affine.magnitude(sizes, bias)
    return Linear(
        space=encoder.space,
        rule=rule,
        weights=folded,
        bias=folded_bias,
        rounding=epsilon * size,
        bias_error=epsilon * bias_size,
        grain=grain,
    )
