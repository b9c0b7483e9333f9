import gc

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from truth import Grid, pipeline, table

import sapper
from sapper.attacks import Biggio, transfer
from sapper.attacks.surrogate import Surrogate
from sapper.attacks.transfer import Transfer
from sapper.problem.problem import Problem
from sapper.solvers import LinearSolver

POOL = np.random.default_rng(0).normal(size=(400, 4))
LABELS = (POOL @ [2.0, -1.0, 0.5, 1.0] > 0.5).astype(int)
MODEL = LogisticRegression().fit(POOL, LABELS)
TWIN = Surrogate(POOL, LABELS, learner=LogisticRegression())
X = np.random.default_rng(1).normal(size=(60, 4))


def distance(norm, columns=slice(None)):
    return abs(MODEL.decision_function(X)) / np.linalg.norm(
        MODEL.coef_[0, columns], {"l1": np.inf, "l2": 2, "linf": 1}[norm]
    )


def evaluations(attack, threat, rows=X, **options):
    """An audit's result, and how many points the attack showed to the model."""
    seen = []

    def predict(points):
        seen.append(len(points))
        return MODEL.predict(points)

    sapper.audit(predict, rows, None, threat, methods=[])
    opening, seen[:] = sum(seen), []
    return sapper.audit(predict, rows, None, threat, methods=[attack], **options), sum(seen) - opening


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
@pytest.mark.parametrize(
    "settings", [{}, {"methods": [LinearSolver()]}, {"descent": Biggio(density_weight=0)}]
)
def test_a_perfect_surrogate_reaches_the_closed_form(norm, settings):
    result = sapper.audit(MODEL, X, None, sapper.Threat(norm), methods=[Transfer(surrogate=TWIN, **settings)])
    found = result.status == "evaded"
    assert found.mean() > (0.9 if "descent" in settings else 0.99)
    np.testing.assert_allclose(result.upper[found], distance(norm)[found], rtol=0.01)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_one_blind_shot_with_a_perfect_surrogate_decides_the_budget(norm):
    threat = sapper.Threat(norm, 0.5, access="labels", queries=0)
    result, shown = evaluations(Transfer(surrogate=TWIN), threat)
    np.testing.assert_array_equal(result.status == "evaded", distance(norm) < 0.5)
    assert shown <= len(X)
    assert not result.queries.any()


def test_a_blind_shot_follows_the_surrogate_and_never_the_model(monkeypatch):
    real = Problem.core.fget
    monkeypatch.setattr(
        Problem, "core", property(lambda self: real(self) if self.model.name == "surrogate" else None)
    )
    surrogate = Surrogate(POOL[:15], LABELS[:15], learner=LogisticRegression())
    threat = sapper.Threat("l2", 0.8, access="labels", queries=0)
    result = sapper.audit(MODEL, X, None, threat, methods=[Transfer(surrogate=surrogate)])
    w = LogisticRegression().fit(POOL[:15], LABELS[:15]).coef_[0]
    shots = X + np.outer(1 - 2 * MODEL.predict(X), 0.8 * w / np.linalg.norm(w))
    evades = MODEL.predict(shots) != MODEL.predict(X)
    np.testing.assert_array_equal(result.status == "evaded", evades)
    np.testing.assert_allclose(result.adversarial[evades], shots[evades], atol=1e-3)


def test_proxy_features_cost_what_the_known_column_costs():
    attack = Transfer(surrogate=Surrogate(POOL, LABELS, features=[3]))
    result = sapper.audit(MODEL, X, None, sapper.Threat("l2"), methods=[attack])
    found = result.status == "evaded"
    assert found.mean() > 0.9
    np.testing.assert_allclose(result.upper[found], distance("l2", [3])[found], rtol=0.01)


def test_the_density_term_pulls_the_shot_towards_the_benign_rows():
    threat = sapper.Threat("l2", 3, target=[0], access="labels", queries=0)
    benign, rows = np.array([[-1.0, 1, 2, -1]]), X[MODEL.predict(X) == 1]
    gaps = []
    for weight in (0, 200):
        descent = Biggio(density_weight=weight, bandwidth=10, benign=benign)
        result = sapper.audit(MODEL, rows, None, threat, methods=[Transfer(surrogate=TWIN, descent=descent)])
        assert result.counts["evaded"] >= 0.8 * len(rows)
        gaps.append(np.linalg.norm(result.adversarial - benign, axis=1).mean())
    assert gaps[1] < gaps[0] / 2


def test_the_surrogate_is_learnt_once_and_every_row_pays_for_it():
    rows = np.random.default_rng(2).normal(size=(200, 4))
    attack, threat = Transfer(surrogate=Surrogate(POOL)), sapper.Threat("l2", access="labels", queries=100)
    (alone, shown), (shared, shown_shared) = (
        evaluations(attack, threat, rows, n_jobs=n_jobs, time_limit=None) for n_jobs in (1, 3)
    )
    assert 80 < alone.queries.min() <= alone.queries.max() <= 100
    assert shown == shown_shared == 80 + (alone.queries - 80).sum()
    np.testing.assert_array_equal(alone.adversarial, shared.adversarial)
    assert alone.counts == {**alone.counts, "evaded": 200}
    gc.collect()
    assert not transfer._STAND_INS


@pytest.mark.parametrize(
    ("norm", "budget", "learner"),
    [
        ("l1", None, None),
        ("l0", 2, None),
        ("l2", 2, pipeline(LogisticRegression())),
        ("linf", None, RandomForestClassifier(5, max_depth=5)),
        ("l1", 2.5, DecisionTreeClassifier(max_depth=5)),
        ("l1", None, KNeighborsClassifier()),
    ],
)
def test_its_witnesses_obey_a_mixed_threat(norm, budget, learner):
    X, y = table(1, n_classes=3)
    model, grid = pipeline(LogisticRegression()).fit(X, y), Grid.of(norm, "everything", budget=budget)
    attack = Transfer(surrogate=Surrogate(X[30:], y[30:], learner=learner), effort=30)
    result = sapper.audit(model, X[:30], y[:30], grid.threat(), methods=[attack], time_limit=None)
    truth = grid.check(result, model.predict, X[:30], y[:30], closed=False)
    assert result.counts["evaded"] >= 0.7 * np.sum(truth <= (budget or 1e9))


def test_a_surrogate_may_lack_a_class_and_order_the_rest_otherwise():
    def predict(rows):
        return np.array(["z", "m", "a"])[np.digitize(rows[:, 0], [0, 2])]

    rows, pool = np.array([[-1.0], [0.5], [3.0]]), np.linspace(-2, 1.9, 40)[:, None]
    attack = Transfer(surrogate=Surrogate(pool, predict(pool)))
    result = sapper.audit(predict, rows, None, sapper.Threat(target=["z"]), methods=[attack])
    np.testing.assert_allclose(result.upper, [np.nan, 0.5, 3], rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "threat", "message"),
    [
        ({"surrogate": MODEL}, {}, "surrogate: expected a Surrogate"),
        ({"descent": 1}, {}, "descent: expected"),
        ({"methods": LinearSolver()}, {}, "methods: expected a list"),
        ({"methods": [LinearSolver()], "descent": Biggio()}, {}, "methods: give either"),
        ({"surrogate": Surrogate(POOL)}, {"access": "labels", "queries": 0}, "too few queries"),
        (
            {"surrogate": Surrogate(POOL, learner=DecisionTreeClassifier()), "descent": Biggio()},
            {},
            "no gradients",
        ),
        ({"surrogate": Surrogate(POOL, learner=SVC()), "methods": [LinearSolver()]}, {}, "to the surrogate"),
    ],
)
def test_bad_input_is_named(settings, threat, message):
    with pytest.raises(sapper.InputError, match=message):
        sapper.audit(
            MODEL, X, None, sapper.Threat(**threat), methods=[Transfer(**{"surrogate": TWIN} | settings)]
        )


def test_a_regressor_is_refused():
    model, threat = LinearRegression().fit(POOL, LABELS), sapper.Threat(deviation=1)
    with pytest.raises(sapper.InputError, match="regressor"):
        sapper.audit(model, X, None, threat, methods=[Transfer(surrogate=TWIN)])
