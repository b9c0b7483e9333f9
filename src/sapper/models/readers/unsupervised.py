"""Models that go by distance: clusterings, Gaussian mixtures and their kin, and sapper's own anomaly detectors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn import cluster, mixture
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

from sapper._types import Array
from sapper.detectors import CentroidDetector, PCADetector
from sapper.models.activations import power
from sapper.models.core import Core, Reading, Rule, Unreadable, is_stock, rule_of
from sapper.models.encoder import Encoder, dense
from sapper.models.lineage import MIXED
from sapper.models.linear import Linear, fold_linear, sum_epsilon
from sapper.models.network import Layer, Network
from sapper.models.readers.linear import fold_squares
from sapper.models.readers.smooth import fold_radial
from sapper.threat.space import EPS32, EPS64


@dataclass(frozen=True, kw_only=True)
class _Quadratic(Network):
    """A network of squared distances. Its `centres` start searches that have no row of the wanted label to go by."""

    centres: Array

    @property
    def landmarks(self) -> Array:
        return self.centres


def read(estimator: Any, encoder: Encoder) -> Reading | None:
    if is_stock(estimator, cluster.KMeans, cluster.MiniBatchKMeans):
        return _nearest(encoder, estimator.cluster_centers_, squares=False)
    if is_stock(estimator, cluster.MeanShift, cluster.AffinityPropagation):
        return _nearest(encoder, estimator.cluster_centers_)
    if is_stock(estimator, NearestCentroid):
        return _nearest_centroid(estimator, encoder)
    if is_stock(estimator, mixture.GaussianMixture, mixture.BayesianGaussianMixture):
        return _mixture(estimator, encoder)
    if is_stock(estimator, QuadraticDiscriminantAnalysis):
        return _discriminant(estimator, encoder)
    if is_stock(estimator, CentroidDetector, PCADetector):
        limit = estimator.radius_**2
        return Reading(_detector(estimator, encoder, limit), lambda u: limit - estimator.squared_distance(u))
    return None


def _nearest(
    encoder: Encoder,
    centres: Array,
    whitener: Array | None = None,
    head_start: Array | float = 0.0,
    *,
    squares: bool = True,
) -> Reading:
    """The highest ``head_start - |(encoded - centre) @ whitener|**2``, less the square that all scores share.

    `whitener` is a matrix or its diagonal. With `squares`, the model computes that shared square all the same, and
    so rounds it.
    """
    whitener = np.ones(centres.shape[1]) if whitener is None else whitener.astype(np.float64)
    times = np.multiply if whitener.ndim == 1 else np.matmul
    moved, reach = times(centres, whitener), times(np.abs(centres), np.abs(whitener))
    weights, sizes = 2 * times(moved, whitener.T).T, 2 * times(reach, np.abs(whitener).T).T
    bias, epsilon = head_start - (moved**2).sum(axis=1), 2 * sum_epsilon(encoder, centres.T)
    core = fold_linear(encoder, Rule("argmax", len(centres)), weights, bias, sizes)
    size, bias_size = encoder.affine.magnitude(sizes, np.abs(head_start) + (reach**2).sum(axis=1))
    core = replace(core, rounding=epsilon * size, bias_error=epsilon * bias_size)
    if squares:
        core = _with_rounded_square(core, encoder, np.abs(whitener), epsilon)
    return Reading(core, lambda encoded: dense(encoded) @ weights + bias)


def _with_rounded_square(core: Linear, encoder: Encoder, whitener: Array, epsilon: float) -> Linear:
    """Add to the error of each score that of ``|encoded @ whitener|**2``, bounded by one term for each slot."""
    matrix, offset = abs(encoder.affine.matrix), np.abs(encoder.affine.offset)
    times = np.multiply if whitener.ndim == 1 else np.matmul
    by_slot = 2 * epsilon * (matrix @ times(times(matrix.sum(axis=0), whitener), whitener.T))[:, None]
    return replace(
        core,
        curvature=np.zeros_like(core.weights),
        curvature_rounding=by_slot * np.ones(len(core.bias)),
        rounding=core.rounding + by_slot,
        bias_error=core.bias_error + 2 * epsilon * (times(offset, whitener) ** 2).sum(),
    )


def _nearest_centroid(estimator: Any, encoder: Encoder) -> Reading:
    if estimator.metric != "euclidean":
        raise Unreadable(f"its metric is {estimator.metric}, and only Euclidean boundaries are flat")
    priors, spread = estimator.class_prior_, estimator.within_class_std_dev_
    if np.isclose(priors, 1 / len(priors)).all():
        return _nearest(encoder, estimator.centroids_)
    return _nearest(encoder, estimator.centroids_, 1 / np.where(spread != 0, spread, 1), 2 * np.log(priors))


def _mixture(estimator: Any, encoder: Encoder) -> Reading:
    means, factors, kind = estimator.means_, estimator.precisions_cholesky_, estimator.covariance_type
    rule, scores = Rule("argmax", len(means)), estimator._estimate_weighted_log_prob
    # With all means at the origin, the origin's scores are the constant terms, whichever kind of mixture it is.
    centred = type(estimator)()
    vars(centred).update(vars(estimator), means_=np.zeros_like(means))
    constant = centred._estimate_weighted_log_prob(np.zeros_like(means[:1]))[0].astype(np.float64)
    diagonal = np.diagonal(factors, axis1=-2, axis2=-1) if kind in ("full", "tied") else factors
    addends = np.abs(constant) + means.shape[1] * (np.abs(np.log(diagonal)).max() + 16)
    blur = 8 * (EPS32 if means.dtype == np.float32 else EPS64) * addends
    if kind == "tied":
        reading = _nearest(encoder, means, factors, 2 * constant)
        return replace(reading, core=_blurred(reading.core, 2 * blur))
    if kind == "full":
        core: Core = _quadratic(encoder, rule, list(zip(means, factors)), -0.5 * np.eye(len(means)), constant)
    else:
        precision = np.broadcast_to(factors.reshape(len(means), -1), means.shape).astype(np.float64) ** 2
        core = _separable(encoder, rule, means, 0.5 * precision, constant)
    return Reading(_blurred(core, blur), lambda encoded: scores(dense(encoded)))


def _discriminant(estimator: Any, encoder: Encoder) -> Reading:
    whiteners = [axes * scales**-0.5 for axes, scales in zip(estimator.rotations_, estimator.scalings_)]
    logs, priors = [np.log(scales).sum() for scales in estimator.scalings_], np.log(estimator.priors_)
    forms, constant = list(zip(estimator.means_, whiteners)), priors - 0.5 * np.array(logs)
    core = _quadratic(encoder, rule_of(estimator), forms, -0.5 * np.eye(len(forms)), constant)
    blur = sum_epsilon(encoder, whiteners[0]) * (np.abs(logs) + np.abs(priors))
    return Reading(_blurred(core, blur), estimator._decision_function)


def _detector(estimator: Any, encoder: Encoder, limit: float) -> Core:
    """Scores of 0 and ``limit - squared distance``. The detector compares their roots, which rounds too."""
    rule, constant = Rule("argmax", 2), np.array([0, limit])
    if isinstance(estimator, PCADetector):
        forms = [(estimator.mean_, estimator.residual_components_.T)]
        return _blurred(
            _quadratic(encoder, rule, forms, np.array([[0.0, -1.0]]), constant), 8 * EPS64 * constant
        )
    if estimator.kernel == "linear":
        centres = np.outer([0, 1], estimator.centroid_)
        core = _separable(encoder, rule, centres, np.outer([0, 1], np.ones(centres.shape[1])), constant)
        return _blurred(core, 8 * EPS64 * constant)
    weights, bias = 2 * estimator.weights_[:, None], np.array([limit - 1 - estimator.squared_norm_])
    radial = fold_radial(encoder, rule, estimator.vectors_, estimator.gamma_, weights, bias)
    return _blurred(radial, 8 * EPS64 * np.array([0, limit + 4]))


def _separable(encoder: Encoder, rule: Rule, centres: Array, precision: Array, constant: Array) -> Core:
    """``constant - sum(precision * (encoded - centre)**2)``, with one line of `centres` and `precision` a score."""
    if MIXED not in encoder.feature:
        return fold_squares(encoder, rule, centres.T, precision.T, constant, np.abs(constant))
    forms = [(centre, np.diag(np.sqrt(weights))) for centre, weights in zip(centres, precision)]
    return _quadratic(encoder, rule, forms, -np.eye(len(forms)), constant, expanded=True)


def _quadratic(
    encoder: Encoder,
    rule: Rule,
    forms: list[tuple[Array, Array]],
    shares: Array,
    constant: Array,
    *,
    expanded: bool = False,
) -> Network:
    """``lengths @ shares + constant``, with one length ``|(encoded - centre) @ whitener|**2`` for each form.

    `expanded` says that the model multiplies out the square, which loses more to rounding near a centre.
    """
    epsilon = 2 * sum_epsilon(encoder, forms[0][0])
    inner = np.hstack([whitener for _, whitener in forms], dtype=np.float64)
    shift = np.concatenate([centre.astype(np.float64) @ whitener for centre, whitener in forms])
    reach = np.concatenate([np.abs(centre) @ np.abs(whitener) for centre, whitener in forms])
    size, bias_size = encoder.affine.magnitude(inner, reach)
    layer = Layer(*encoder.affine.fold(inner, -shift), epsilon * size, epsilon * bias_size, power(2))
    weights = np.repeat(shares, [whitener.shape[1] for _, whitener in forms], axis=0)
    cancelled = 8 * reach**2 @ np.abs(weights) if expanded else 0
    matrix, offset = encoder.affine.matrix[: encoder.space.size], encoder.affine.offset
    lengths = matrix.power(2).sum(axis=1)
    return _Quadratic(
        centres=np.array([matrix @ (centre - offset) for centre, _ in forms])
        / np.where(lengths > 0, lengths, np.inf),
        space=encoder.space,
        rule=rule,
        layers=[layer],
        weights=weights,
        bias=constant,
        rounding=2 * epsilon * np.abs(weights),
        bias_error=epsilon * (np.abs(constant) + cancelled),
    )


def _blurred(core: Core, error: Array) -> Core:
    return replace(core, bias_error=core.bias_error + error)
