"""The core of linear models and naive Bayes: scores that are sums of one term per feature."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.models.core import Core, Rule
from sapper.models.encoder import Encoder
from sapper.threat.space import EPS32, EPS64


@dataclass(frozen=True, kw_only=True)
class Linear(Core):
    """``scores = lifted @ weights + lifted**2 @ curvature + bias``, over lifted points.

    Attributes:
        curvature: Only Gaussian naive Bayes has it, and only in the slots of numeric values.
        rounding: Per slot and score, the rounding error for each unit of the slot's size...
        curvature_rounding: ...and for each unit of its square.
    """

    weights: Array
    rounding: Array
    curvature: Array | None = None
    curvature_rounding: Array | None = None

    def scores(self, z: Array) -> Array:
        lifted = self.space.lift(z)
        scores = lifted @ self.weights + self.bias
        return scores if self.curvature is None else scores + lifted**2 @ self.curvature

    def error(self, z: Array) -> Array:
        size = np.abs(self.space.lift(z))
        error = size @ self.rounding + self.bias_error
        return error if self.curvature_rounding is None else error + size**2 @ self.curvature_rounding


def sum_epsilon(encoder: Encoder, weights: Array) -> float:
    """The relative rounding error of the estimator's dot product with these weights (inputs first)."""
    # Errors of thousands of terms do not all point one way, and a sparse row has no more terms than that.
    terms = min(len(weights), 4096)
    return encoder.epsilon + (terms / 2 + 4) * (EPS32 if weights.dtype == np.float32 else 4 * EPS64)


def fold_linear(
    encoder: Encoder, rule: Rule, weights: Array, bias: Array, sizes: Array | None = None
) -> Linear:
    """The core of ``encoded @ weights + bias``. A single score gets the zero score before it.

    `sizes` bounds the terms that the estimator adds up in place of each weight, if it does not use the weights.
    """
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
    )
