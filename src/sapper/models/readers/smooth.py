"""Kernel support vector machines and multi-layer perceptrons."""

from copy import copy
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor

from sapper._types import Array
from sapper.models.activations import ACTIVATIONS, Activation, power
from sapper.models.core import Reading, Rule, Unreadable, is_stock, rule_of
from sapper.models.encoder import Affine, Encoder, dense
from sapper.models.linear import sum_epsilon
from sapper.models.network import Layer, Network
from sapper.models.radial import Radial
from sapper.models.readers.linear import SUPPORT_VECTOR_MACHINES, support_vector_rule
from sapper.threat.space import EPS32, EPS64

_MOST_CELLS = 2**25  # support vectors are held dense


def read(estimator: Any, encoder: Encoder) -> Reading | None:
    if is_stock(estimator, MLPClassifier, MLPRegressor):
        return _perceptron(estimator, encoder)
    if is_stock(estimator, *SUPPORT_VECTOR_MACHINES) and estimator.kernel != "linear":
        return _kernel_machine(estimator, encoder)
    return None


def _perceptron(estimator: Any, encoder: Encoder) -> Reading:
    count = estimator.n_outputs_
    if count > 1 and estimator.out_activation_ == "logistic":
        raise Unreadable("it has several outputs per row")
    rule, sums = rule_of(estimator, n_outputs=count), list(zip(estimator.coefs_, estimator.intercepts_))
    activations = [ACTIVATIONS[estimator.activation]] * (len(sums) - 1)
    dtype, bare = estimator.coefs_[0].dtype, copy(estimator)
    if estimator.out_activation_ == "exp":
        activations.append(ACTIVATIONS["exp"])
        sums.append((np.eye(count, dtype=dtype), np.zeros(count, dtype)))
    else:
        bare.out_activation_ = "identity"
    # A classifier decides from probabilities, which cannot tell logits apart that are this close.
    blur = 0.0 if rule.kind == "value" else 4 * (EPS32 if dtype == np.float32 else EPS64)
    return Reading(_network(encoder, rule, sums, activations, blur), bare._forward_pass_fast)


def _kernel_machine(estimator: Any, encoder: Encoder) -> Reading:
    if estimator.kernel not in ("rbf", "poly", "sigmoid"):
        raise Unreadable("its kernel is not one of scikit-learn's own")
    if not 0 < np.prod(estimator.support_vectors_.shape) <= _MOST_CELLS:
        raise Unreadable("it has no support vectors, or too many to hold as a dense matrix")
    rule, raw = support_vector_rule(estimator)
    vectors, weights, bias = dense(estimator.support_vectors_), _duals(estimator, rule), estimator.intercept_
    if estimator.kernel == "rbf":
        return Reading(fold_radial(encoder, rule, vectors, estimator._gamma, weights, bias), raw)
    activation = power(estimator.degree) if estimator.kernel == "poly" else ACTIVATIONS["tanh"]
    sums = [(estimator._gamma * vectors.T, np.full(len(vectors), float(estimator.coef0))), (weights, bias)]
    return Reading(_network(encoder, rule, sums, [activation], 0.0), raw)


def _duals(estimator: Any, rule: Rule) -> Array:
    """Each support vector's weight in each score. libsvm packs those of a duel by the opponent's class."""
    packed = dense(estimator.dual_coef_).T
    if rule.kind != "duels":
        return packed
    owner = np.repeat(np.arange(rule.n_classes), estimator.n_support_)[:, None]
    first, second = rule.pairs.T
    return packed[:, second - 1] * (owner == first) + packed[:, first] * (owner == second)


def _as_scores(rule: Rule, weights: Array, bias: Array) -> tuple[Array, Array]:
    """An output layer in the layout that `Rule` describes."""
    if len(bias) == 1 or rule.kind == "duels":
        return np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
    return weights, bias


def _network(
    encoder: Encoder, rule: Rule, sums: list[tuple[Array, Array]], activations: list[Activation], blur: float
) -> Network:
    """The core of weighted sums with activations between them. `blur` is a further error of the scores."""
    parts: list[tuple[Array, Array, Array, Array]] = []
    for weights, bias in [*sums[:-1], _as_scores(rule, *sums[-1])]:
        epsilon = sum_epsilon(encoder, weights)
        weights, bias = weights.astype(np.float64), bias.astype(np.float64)
        sizes = np.abs(weights), np.abs(bias)
        if not parts:
            sizes, (weights, bias) = encoder.affine.magnitude(*sizes), encoder.affine.fold(weights, bias)
        parts.append((weights, bias, epsilon * sizes[0], epsilon * sizes[1]))
    weights, bias, rounding, bias_error = parts.pop()
    return Network(
        space=encoder.space,
        rule=rule,
        layers=[Layer(*part, activation) for part, activation in zip(parts, activations)],
        weights=weights,
        bias=bias,
        rounding=rounding,
        bias_error=bias_error + blur,
    )


def fold_radial(
    encoder: Encoder, rule: Rule, vectors: Array, gamma: float, weights: Array, bias: Array
) -> Radial:
    """The core of ``exp(-gamma * |encoded - vectors|**2) @ weights + bias``."""
    weights, bias = _as_scores(rule, weights, bias)
    affine, scale, middle = encoder.affine, np.sqrt(gamma), vectors.mean(axis=0)
    epsilon = scale * (encoder.epsilon + 16 * EPS64)
    return Radial(
        space=encoder.space,
        rule=rule,
        embedding=Affine(scale * affine.matrix, scale * (affine.offset - middle)),
        embedding_error=Affine(
            epsilon * abs(affine.matrix), epsilon * (np.abs(affine.offset) + np.abs(middle))
        ),
        centres=scale * (vectors - middle),
        weights=weights,
        bias=bias,
        bias_error=4 * EPS64 * np.abs(bias),
    )
