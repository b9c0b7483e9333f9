"""Linear models and naive Bayes."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import naive_bayes, svm
from sklearn.linear_model import SGDOneClassSVM, SGDRegressor
from sklearn.linear_model._base import LinearClassifierMixin, LinearModel
from sklearn.multiclass import OneVsRestClassifier

from sapper._types import Array
from sapper.models.core import Core, Reading, Rule, Unreadable, is_stock, rule_of
from sapper.models.encoder import Encoder, dense
from sapper.models.linear import Linear, fold_linear, sum_epsilon
from sapper.models.trees import Tree, fold_trees
from sapper.threat.space import EPS32, EPS64

SUPPORT_VECTOR_MACHINES = (svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR, svm.OneClassSVM)


class OwnLinearClassifier(LinearClassifierMixin):
    """Marks sapper's own linear classifiers, whose `predict_proba`, if any, is that of logistic regression."""


def read(estimator: Any, encoder: Encoder) -> Reading | None:
    if is_stock(estimator, *SUPPORT_VECTOR_MACHINES) and estimator.kernel == "linear":
        rule, raw = support_vector_rule(estimator)
        weights, sizes = support_vector_weights(estimator)
        return Reading(fold_linear(encoder, rule, weights, estimator.intercept_, sizes), raw)
    stock = is_stock(estimator, LinearClassifierMixin, LinearModel, SGDRegressor)
    if (stock or is_stock(estimator, OwnLinearClassifier)) and hasattr(estimator, "coef_"):
        weights = _coefficients(estimator)
        core = fold_linear(
            encoder, rule_of(estimator, n_outputs=weights.shape[1]), weights, estimator.intercept_
        )
        return Reading(core, getattr(estimator, "decision_function", estimator.predict))
    if is_stock(estimator, SGDOneClassSVM):
        core = fold_linear(
            encoder, Rule("argmax", 2, last_wins=True), _coefficients(estimator), -estimator.offset_
        )
        return Reading(core, estimator.decision_function)
    if is_stock(estimator, OneVsRestClassifier) and all(
        is_stock(member, LinearClassifierMixin) for member in estimator.estimators_
    ):
        weights = np.hstack([_coefficients(member) for member in estimator.estimators_])
        bias = np.hstack([member.intercept_ for member in estimator.estimators_])
        return Reading(fold_linear(encoder, rule_of(estimator), weights, bias), estimator.decision_function)
    for kind, fold in _NAIVE_BAYES.items():
        if is_stock(estimator, kind):
            return Reading(fold(estimator, encoder), estimator.predict_joint_log_proba)
    return None


def categories(estimator: Any, typed: list[int]) -> dict[int, list[Any]]:
    if is_stock(estimator, naive_bayes.CategoricalNB):
        return {k: list(range(count)) for k, count in enumerate(estimator.n_categories_)}
    return {}


def support_vector_rule(estimator: Any) -> tuple[Rule, Any]:
    """How libsvm decides, and the function that gives the scores it decides from."""
    if isinstance(estimator, svm.OneClassSVM):
        return Rule("argmax", 2), estimator.decision_function
    if not hasattr(estimator, "classes_"):
        return Rule("value"), estimator.predict
    if len(estimator.classes_) == 2:
        return Rule("argmax", 2, last_wins=True), estimator.decision_function
    if estimator.break_ties:
        raise Unreadable("break_ties=True makes the vote depend on confidence")
    rule = Rule("duels", len(estimator.classes_))
    return rule, lambda u: np.pad(estimator._decision_function(u), ((0, 0), (1, 0)))


def support_vector_weights(estimator: Any) -> tuple[Array, Array]:
    """The weights of a linear kernel, and the size of the terms that libsvm adds up in place of each."""
    weights = dense(estimator.coef_).T
    sizes = abs(estimator.support_vectors_).T @ abs(dense(estimator.dual_coef_)).sum(axis=0)
    return weights, np.broadcast_to(sizes[:, None], weights.shape)


def _coefficients(estimator: Any) -> Array:
    return np.atleast_2d(estimator.coef_.toarray() if sparse.issparse(estimator.coef_) else estimator.coef_).T


def _multinomial(estimator: Any, encoder: Encoder) -> Core:
    return fold_linear(encoder, rule_of(estimator), estimator.feature_log_prob_.T, estimator.class_log_prior_)


def _complement(estimator: Any, encoder: Encoder) -> Core:
    return fold_linear(encoder, rule_of(estimator), estimator.feature_log_prob_.T, np.zeros(1))


def _bernoulli(estimator: Any, encoder: Encoder) -> Core:
    """Each column is a stump: present or absent."""
    present = estimator.feature_log_prob_.T
    absent = np.log1p(-np.exp(present))
    bias = estimator.class_log_prior_ + absent.sum(axis=0)
    if estimator.binarize is None:
        return fold_linear(encoder, rule_of(estimator), present - absent, bias)
    left, right, cut = np.array([1, -1, -1]), np.array([2, -1, -1]), np.full(3, float(estimator.binarize))
    stumps = [
        Tree(left, right, np.full(3, k), cut, np.zeros(3, bool), np.outer([0, 0, 1], gain), range(len(bias)))
        for k, gain in enumerate(present - absent)
    ]
    return fold_trees(
        encoder, rule_of(estimator), stumps, bias, EPS32 if present.dtype == np.float32 else 4 * EPS64
    )


def _categorical(estimator: Any, encoder: Encoder) -> Core:
    encoder.require_separate("categorical naive Bayes needs them apart")
    space = encoder.space
    weights = np.zeros((len(space.slot_feature), len(estimator.classes_)))
    for k, j in enumerate(encoder.feature):
        seen = encoder.coded(k).astype(np.intp)
        weights[space.first_slot[j] + np.arange(len(seen))] += estimator.feature_log_prob_[k][:, seen].T
    epsilon, bias = sum_epsilon(encoder, weights), estimator.class_log_prior_
    errors = {"rounding": epsilon * abs(weights), "bias_error": epsilon * abs(bias)}
    return Linear(space=space, rule=rule_of(estimator), weights=weights, bias=bias, **errors)


def _gaussian(estimator: Any, encoder: Encoder) -> Core:
    variance = estimator.var_.T.astype(np.float64)
    logs = np.log(2 * np.pi * variance)
    constant = np.log(estimator.class_prior_) - 0.5 * logs.sum(axis=0)
    addends = (abs(logs) + 1).sum(axis=0)
    return fold_squares(encoder, rule_of(estimator), estimator.theta_.T, 0.5 / variance, constant, addends)


def fold_squares(
    encoder: Encoder, rule: Rule, centres: Array, precision: Array, constant: Array, addends: Array
) -> Linear:
    """The core of ``constant - sum(precision * (encoded - centres)**2)``. A 0/1 slot equals its own square.

    `centres` and `precision` are inputs by scores. `addends` is the size of the terms that make up `constant`.
    """
    encoder.require_separate("the exact solver needs one term for each feature")
    affine, space = encoder.affine, encoder.space
    gap, size = affine.offset[:, None] - centres, abs(affine.offset[:, None]) + abs(centres)
    squares = affine.matrix.power(2) @ -precision
    numeric = (np.arange(len(squares)) < space.size)[:, None]
    epsilon = 2 * sum_epsilon(encoder, centres)
    return Linear(
        space=space,
        rule=rule,
        weights=affine.matrix @ (-2 * gap * precision) + np.where(numeric, 0, squares),
        curvature=np.where(numeric, squares, 0),
        bias=constant - (gap**2 * precision).sum(axis=0),
        # Solvers take a slot without rounding to have no effect, so a square about 0 must have some.
        rounding=epsilon * (abs(affine.matrix) @ (2 * size * precision) + abs(squares)),
        curvature_rounding=epsilon * abs(squares),
        bias_error=epsilon * (addends + 2 * (size**2 * precision).sum(axis=0)),
    )


_NAIVE_BAYES = {
    naive_bayes.MultinomialNB: _multinomial,
    naive_bayes.ComplementNB: _complement,
    naive_bayes.BernoulliNB: _bernoulli,
    naive_bayes.CategoricalNB: _categorical,
    naive_bayes.GaussianNB: _gaussian,
}
