"""The separable cost and feature cross-substitution."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import sapper

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

MODELS = {
    "logistic": LogisticRegression(),
    "bayes": BernoulliNB(),
    "forest": RandomForestClassifier(7, max_depth=4, random_state=0),
    "kernel": SVC(),
    "network": MLPClassifier([5], solver="lbfgs", max_iter=40, random_state=0),
    "opaque": KNeighborsClassifier(),
}
CLASSES, PRICES = [[0, 1, 2], [3, 4]], np.array([1, 2, 1.5, 1, 0.7, 1.2, 3, 0.9])
POINTS = np.array(list(product([0, 1], repeat=8)))


def words(name):
    rng = np.random.default_rng(0)
    X = (rng.random((200, 8)) < 0.35).astype(int)
    y = X @ [1, 1.2, 0.8, -1, -1.1, 2, -2, 1.5] + rng.normal(0, 0.3, 200) > 0.8
    return MODELS[name].fit(X, y), X[:12]


def substitution_cost(x, z):
    """The book's equation 4.4, over the features that changed."""
    changed = np.flatnonzero(x != z)
    mates = {j: next((members for members in CLASSES if j in members), [j]) for j in changed}
    return sum(min(PRICES[j] * abs(z[k] - x[j]) for k in mates[j] if k in changed) for j in changed)


def check_against_every_point(model, X, threat, cost, *, closed=True, **options):
    result, predicted = sapper.audit(model, X, None, threat, time_limit=5, **options), model.predict(POINTS)
    for i, own in enumerate(model.predict(X)):
        least = min(cost(X[i], z) for z in POINTS[predicted != own])
        assert result.lower[i] <= least + 1e-12
        if result.status[i] == "evaded":
            assert result.upper[i] == pytest.approx(cost(X[i], result.adversarial[i]))
        if closed and threat.budget is None:
            assert result.exact[i]
            assert result.upper[i] == pytest.approx(least)
        elif closed:
            assert result.status[i] == ("evaded" if least <= threat.budget else "certified")
    return result


@pytest.mark.parametrize(("norm", "budget"), [("l1", None), ("l0", 0.8)])
@pytest.mark.parametrize("name", MODELS)
def test_substitution_matches_brute_force(name, norm, budget):
    threat = sapper.Threat(norm, budget, weights=PRICES, substitutes=CLASSES, integer=range(8), bounds=(0, 1))
    result = check_against_every_point(*words(name), threat, substitution_cost)
    evaded = result.status == "evaded"
    assert (result.upper == 0).any()
    np.testing.assert_allclose(result.changes().groupby("row")["cost"].sum(), result.upper[evaded])


AFTER = np.array([-1, -2, -0.5, 1, 1.5, -1, 3, 0.2])


def squared(rows):
    return (rows @ AFTER) ** 2 / 4 + rows @ AFTER


SEPARABLE = {
    "linear": (
        {"cost_after": AFTER, "cost_before": dict(enumerate(AFTER - 1))},
        lambda x, z: max(z @ AFTER - x @ (AFTER - 1), 0),
    ),
    "function": (
        {"cost_after": squared, "cost_before": lambda rows: squared(rows) - 0.5},
        lambda x, z: max(squared(z) - squared(x) + 0.5, 0),
    ),
}


@pytest.mark.parametrize("kind", SEPARABLE)
@pytest.mark.parametrize("name", MODELS)
def test_a_separable_cost_matches_brute_force(name, kind):
    settings, cost = SEPARABLE[kind]
    threat = sapper.Threat(integer=range(8), bounds=(0, 1), **settings)
    assert (check_against_every_point(*words(name), threat, cost).upper > 0).any()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("logistic", sapper.certify.SmallestMove()),
        ("logistic", sapper.solvers.LinearSolver()),
        ("logistic", sapper.solvers.Milp()),
        ("forest", sapper.solvers.TreeSolver()),
        ("forest", sapper.solvers.Milp()),
        ("kernel", sapper.certify.RadialBound()),
        ("network", sapper.certify.Crown()),
        ("opaque", sapper.solvers.Exhaustive()),
    ],
)
def test_no_prover_overstates_a_cost_that_is_not_a_norm(name, method):
    binary, (settings, cost) = {"integer": range(8), "bounds": (0, 1)}, SEPARABLE["linear"]
    options = {"methods": [method], "closed": isinstance(method, sapper.solvers.Milp)}
    check_against_every_point(*words(name), sapper.Threat(**binary, **settings), cost, **options)
    threat = sapper.Threat(weights=PRICES, substitutes=CLASSES, **binary)
    check_against_every_point(*words(name), threat, substitution_cost, **options)


def continuous():
    X = np.random.default_rng(0).random((100, 4))
    model = LogisticRegression(C=10).fit(X, X @ [2, 1, -1, 1] > 1.5)
    return model, X[~model.predict(X)][:8], np.array([1.0, 0.8, -0.3, 0.45])


@pytest.mark.parametrize(
    ("methods", "function", "tolerance"),
    [
        (None, False, 1e-5),
        ([sapper.attacks.GradientDescent()], False, 5e-3),
        ([sapper.attacks.GradientDescent()], True, 5e-3),
        ([sapper.attacks.ObjectiveGreedy()], True, 2e-2),
    ],
)
def test_a_continuous_separable_cost_matches_a_linear_program(methods, function, tolerance):
    model, X, price = continuous()
    after = (lambda rows: rows @ price) if function else price
    threat = sapper.Threat(bounds=(0, 1), cost_after=after, cost_before=price - 0.25)
    result = sapper.audit(model, X, None, threat, methods=methods, time_limit=5)
    least = linprog(price, -model.coef_, model.intercept_, bounds=(0, 1)).fun - X @ (price - 0.25)
    assert (least > 0).all()
    assert (result.lower <= least).all()
    assert result.exact.all() == (methods is None)
    np.testing.assert_allclose(result.upper, least, atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"substitutes": [[0, 1], [1, 2]]}, "1 is listed twice"),
        ({"substitutes": [[0, 1]]}, "not a whole number"),
        ({"cost_after": [1, 2]}, "one entry for each of 4 columns"),
        ({"cost_after": {0: "a"}}, r"cost_after\[0\]: expected a finite number"),
        ({"cost_after": "price"}, "pass the function itself"),
        ({"cost_after": lambda rows: rows}, "cost_after: expected one number for each"),
    ],
)
def test_faulty_costs_are_refused(settings, message):
    model, X, _ = continuous()
    with pytest.raises(sapper.InputError, match=message):
        sapper.audit(model, X, None, sapper.Threat(**settings))
