"""A confidence margin, in the units of the user's own scores."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from truth import Grid, pipeline, table
from xgboost import XGBClassifier

import sapper

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def scores_of(model, rows):
    if not hasattr(model, "decision_function"):
        return np.log(np.maximum(model.predict_proba(rows).astype(float), 1e-300))
    scores = model.decision_function(rows)
    return np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores


def answers(model, rows):
    return np.column_stack([model.predict(rows), scores_of(model, rows)])


@dataclass
class Confident(Grid):
    """Takes for "predictions" a table of the predicted class, then the scores."""

    margin: float = 0.0

    def evades(self, predicted, label):
        classes, scores = np.arange(predicted.shape[1] - 1), predicted[:, 1:]
        wanted = (classes != np.reshape(label, (-1, 1))) & (
            self.target is None or np.isin(classes, self.target)
        )
        lead = np.where(wanted, scores, -np.inf).max(axis=1) - np.where(wanted, -np.inf, scores).max(axis=1)
        return super().evades(predicted[:, 0], label) & (lead >= self.margin)


MODELS = {
    "logistic": lambda: LogisticRegression(),
    "bayes": lambda: GaussianNB(var_smoothing=0.1),
    "forest": lambda: RandomForestClassifier(5, max_depth=4, random_state=0),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=8, learning_rate=0.5, random_state=0),
    "xgboost": lambda: XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(n_estimators=8, learning_rate=0.4, verbose=-1, n_jobs=1),
    "duels": lambda: SVC(kernel="linear"),
    "network": lambda: MLPClassifier([6], max_iter=40, solver="lbfgs", random_state=0),
    "opaque": lambda: KNeighborsClassifier(9),
}


def fitted(name, n_classes):
    X, y = table(1, n_classes)
    y = np.unique(y, return_inverse=True)[1]
    model = pipeline(MODELS[name]()).fit(X, y)
    return model, partial(answers, model), X[:10], y[:10]


@pytest.mark.parametrize(("n_classes", "norm", "target"), [(2, "l1", None), (3, "l2", [1])])
@pytest.mark.parametrize("name", MODELS)
def test_brackets_close_on_the_brute_force_answer(name, n_classes, norm, target):
    model, answer, X, y = fitted(name, n_classes)
    grid = Confident.of(norm, "prices", target=target, margin=0.77)
    result = sapper.audit(model, X, y, grid.threat(margin=0.77), time_limit=5)
    truth = grid.check(result, answer, X, y, closed=True)
    assert np.isfinite(truth).any()


@pytest.mark.parametrize("name", ["logistic", "bayes", "forest", "xgboost", "lightgbm"])
def test_the_fast_solvers_alone_are_exact_for_two_classes(name):
    model, answer, X, y = fitted(name, 2)
    solver = sapper.solvers.LinearSolver() if name in ("logistic", "bayes") else sapper.solvers.TreeSolver()
    grid = Confident.of("l2", "one-way", margin=1.3)
    grid.check(
        sapper.audit(model, X, y, grid.threat(margin=1.3), methods=[solver]), answer, X, y, closed=True
    )


def test_a_target_for_each_row_keeps_the_margin():
    model, answer, X, y = fitted("logistic", 3)
    threat = Grid("l1").threat(margin=0.5, row_targets=[2] * len(y))
    Confident("l1", target=[2], margin=0.5).check(
        sapper.audit(model, X, y, threat), answer, X, y, closed=True
    )


def continuous():
    X = np.random.default_rng(0).normal(size=(80, 4))
    return X, (X @ [1, -2, 0.5, 0] > 0).astype(int)


@pytest.mark.parametrize("level", [None, 0.8])
def test_a_linear_model_matches_the_closed_form(level):
    X, y = continuous()
    inner = LogisticRegression().fit(X, y)
    model = (
        inner if level is None else FixedThresholdClassifier(LogisticRegression(), threshold=level).fit(X, y)
    )
    logit = inner.decision_function(X) - (0 if level is None else np.log(level / (1 - level)))
    result = sapper.audit(model, X, None, sapper.Threat("l2", margin=2))
    assert result.exact.all()
    np.testing.assert_allclose(result.upper, (np.abs(logit) + 2) / np.linalg.norm(inner.coef_), rtol=1e-6)


@pytest.mark.parametrize("access", ["white-box", "scores"])
def test_witnesses_of_a_kernel_machine_lead_by_the_margin(access):
    X, y = continuous()
    model = SVC().fit(X, y)
    result = sapper.audit(model, X[:6], None, sapper.Threat("l2", margin=0.5, access=access))
    lead = -np.sign(model.decision_function(X[:6])) * model.decision_function(result.adversarial)
    assert (lead >= 0.5).all()
    np.testing.assert_allclose(lead, 0.5, atol=0.01)


def test_a_margin_needs_class_scores():
    X, y = continuous()
    with pytest.raises(sapper.InputError, match="margin: the model gives labels but no scores"):
        sapper.audit(lambda rows: (rows[:, 0] > 0).astype(int), X, None, sapper.Threat(margin=1))
    with pytest.raises(sapper.InputError, match="margin: it is for classes"):
        sapper.audit(LinearRegression().fit(X, y), X, y, sapper.Threat(margin=1, deviation=1))


@pytest.mark.parametrize("margin", [15, 30])
def test_proofs_allow_for_float32_probabilities_that_round_to_one(margin):
    X, y = table(1)
    y = np.unique(y, return_inverse=True)[1]
    sure = XGBClassifier(n_estimators=40, learning_rate=1, reg_lambda=0, min_child_weight=0, n_jobs=1)
    model, grid = pipeline(sure).fit(X, y), Confident("l1", margin=margin)
    result = sapper.audit(model, X[:6], y[:6], grid.threat(margin=margin), time_limit=5)
    grid.check(result, partial(answers, model), X[:6], y[:6], closed=True)


def test_a_text_must_lead_by_the_margin():
    texts = ["win cash now", "free cash prize", "see you at lunch", "lunch meeting today"]
    model = make_pipeline(CountVectorizer(), LogisticRegression(C=5)).fit(texts, [1, 1, 0, 0])
    result = sapper.audit(model, texts, None, sapper.Threat("l0", margin=1))
    assert (model.decision_function(result.adversarial) * [-1, -1, 1, 1] >= 1).all()


def test_proofs_allow_for_float32_probabilities_behind_a_threshold():
    X, y = table(1)
    y = np.unique(y, return_inverse=True)[1]
    sure = XGBClassifier(n_estimators=40, learning_rate=1, reg_lambda=0, min_child_weight=0, n_jobs=1)
    model = FixedThresholdClassifier(pipeline(sure), threshold=0.999).fit(X, y)

    def answer(rows):
        shares = np.maximum(model.predict_proba(rows).astype(float), 1e-300) / [0.001, 0.999]
        return np.column_stack([model.predict(rows), np.log(shares)])

    grid = Confident("l1", margin=12)
    result = sapper.audit(model, X[:8], y[:8], grid.threat(margin=12), time_limit=5)
    grid.check(result, answer, X[:8], y[:8], closed=True)
