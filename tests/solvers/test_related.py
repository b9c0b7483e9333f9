import subprocess
import sys
import time
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from truth import Grid, pipeline, table

import sapper
from sapper.problem import coupled
from sapper.solvers import LinearSolver, Milp, linear

ORDER = {"l1": 1, "l2": 2, "linf": np.inf}
NUMBERS, KINDS = list("abcd"), ["p", "q", "r"]
RELATIONS = {
    "a == b + c": lambda t: np.isclose(t["a"], t["b"] + t["c"], rtol=0, atol=1e-5),
    "b <= d": lambda t: t["b"] <= t["d"],
    "c < d + 1": lambda t: t["c"] < t["d"] + 1,
    "2 * b + 3 * d <= a + 12": lambda t: 2 * t["b"] + 3 * t["d"] <= t["a"] + 12 + 1e-5,
    "if c > 0 then d > 0": lambda t: (t["c"] <= 0) | (t["d"] > 0),
    "if b >= 2 then c >= 1": lambda t: (t["b"] < 2) | (t["c"] >= 1),
    "a <= 1 or a >= 3": lambda t: (t["a"] <= 1) | (t["a"] >= 3),
    'if kind == "q" then d >= 2': lambda t: (t["kind"] != "q") | (t["d"] >= 2),
    'if a > 2 then kind != "p"': lambda t: (t["a"] <= 2) | (t["kind"] != "p"),
}


def audit(model, X, threat, *methods, **options):
    y = model.predict(X)
    return sapper.audit(model, X, y, threat, methods=methods or [LinearSolver()], time_limit=None, **options)


def obey(threat, points):
    return np.all([RELATIONS[text](points) for text in threat.relations], axis=0)


def random_case(seed, whole):
    """A model, rows of which the last may break a relation, a threat, and all points with whole numbers."""
    rng = np.random.default_rng(seed)
    dtypes = dict.fromkeys(NUMBERS, np.float32 if seed % 5 == 4 else np.float64)
    points = pd.DataFrame(product(*[range(5)] * 4, KINDS), columns=[*NUMBERS, "kind"]).astype(dtypes)
    n_classes = rng.choice([2, 2, 3, 4])
    scores = (pd.get_dummies(points) - 2 * (np.arange(7) < 4)).to_numpy(float) @ rng.normal(
        size=(7, n_classes)
    )
    y = (scores - scores.mean(axis=0) + rng.normal(size=scores.shape)).argmax(axis=1)
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    model = make_pipeline(columns, LogisticRegression()).fit(points, y)
    role = dict(zip(NUMBERS, rng.choice(["immutable", "increase_only", "decrease_only", *[""] * 7], 4)))
    threat = sapper.Threat(
        norm=list(ORDER)[seed % 3],
        bounds=dict.fromkeys(NUMBERS if whole or rng.random() < 0.7 else [], (0, 4)),
        integer=[name for name in NUMBERS if whole or rng.random() < 0.3],
        weights={name: tuple(rng.uniform(0.2, 2, 2) * (rng.random() > 0.08)) for name in NUMBERS},
        categorical={"kind": KINDS},
        relations=rng.choice(list(RELATIONS), rng.integers(1, 5), replace=False).tolist(),
        target=[0] if n_classes > 2 and rng.random() < 0.5 else None,
        budget=rng.choice([1.0, 1.7]) if rng.random() < 0.25 else None,
        **{key: [name for name in role if role[name] == key] for key in set(role.values()) - {""}},
    )
    rows = [*rng.choice(np.flatnonzero(obey(threat, points)), 7), rng.integers(len(points))]
    return model, points.iloc[rows].reset_index(drop=True), threat, points


def brute_force(model, X, threat, points):
    """Each row's cheapest evasion among the points. One that breaks a relation need not obey any."""
    predicted, found = model.predict(points), []
    for (_, row), label, orderly in zip(X.iterrows(), model.predict(X), obey(threat, X)):
        good = (predicted != label) & (obey(threat, points) | ~orderly)
        good &= threat.target is None or np.isin(predicted, threat.target)
        costs = [1.0 * (points["kind"] != row["kind"])]
        for name in NUMBERS:
            change, (down, up) = points[name].to_numpy(float) - row[name], threat.weights[name]
            good &= (change >= 0) | (name not in [*threat.immutable, *threat.increase_only])
            good &= (change <= 0) | (name not in [*threat.immutable, *threat.decrease_only])
            costs.append(np.maximum(-down * change, up * change))
        found.append(np.linalg.norm(costs, ORDER[threat.norm], axis=0)[good].min(initial=np.inf))
    return np.array(found)


def decided(result, threat):
    return result.exact if threat.budget is None else result.status != "unknown"


@pytest.mark.parametrize("seed", range(18))
def test_whole_numbers_close_on_the_brute_force_answer(seed):
    model, X, threat, points = random_case(seed, whole=True)
    result, truth = audit(model, X, threat), brute_force(model, X, threat, points)
    live = result.status != "skipped"
    assert (result.lower <= truth)[live].all(), "a false proof"
    assert (result.upper >= truth * (1 - 1e-9))[live].all()
    assert obey(threat, result.adversarial)[result.status == "evaded"].all()
    assert decided(result, threat)[live & obey(threat, X)].all()


@pytest.mark.parametrize("seed", range(12))
def test_continuous_features_agree_with_the_integer_program(seed):
    model, X, threat, points = random_case(seed, whole=False)
    result, program = audit(model, X, threat), audit(model, X, threat, Milp())
    live = result.status != "skipped"
    assert (result.lower <= np.minimum(program.upper, brute_force(model, X, threat, points)))[live].all()
    assert (program.lower <= result.upper)[live].all()
    wanted = live & decided(program, threat) & np.isfinite(program.upper)
    assert decided(result, threat)[wanted].sum() >= wanted.sum() - 1


@pytest.mark.parametrize("norm", ORDER)
@pytest.mark.parametrize("kind", ["ridge", "votes"])
def test_missing_cells_regression_and_votes(kind, norm):
    X, y = table(2, 3 * (kind == "votes"))
    model = pipeline(Ridge() if kind == "ridge" else SVC(kernel="linear")).fit(X, y)
    grid, X, y = Grid.of(norm, "everything", deviation=2.0 if kind == "ridge" else None), X[:20], y[:20]
    result = sapper.audit(model, X, y, grid.threat(), methods=[LinearSolver()], time_limit=None)
    grid.check(result, model.predict, X, y, closed=kind == "ridge")


def orders(n_rows):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(1, 9, (n_rows, 3)).round(2), columns=["goods", "fee", "hour"])
    X["total"] = (X["goods"] + X["fee"]).round(2)
    return LogisticRegression().fit(X, X @ [1, 2, 0.3, 1] + rng.normal(size=n_rows) > 26), X


@pytest.mark.parametrize("norm", ORDER)
def test_a_free_total_against_the_closed_form(norm):
    model, X = orders(200)
    threat = sapper.Threat(norm, weights={"total": 0}, relations=["total == goods + fee"])
    slope = model.coef_[0, :3] + model.coef_[0, 3] * np.array([1, 1, 0])
    truth = np.abs(model.decision_function(X)) / np.linalg.norm(
        slope, {"l1": np.inf, "l2": 2, "linf": 1}[norm]
    )
    result = audit(model, X, threat)
    assert (result.lower <= truth).all()
    assert result.exact.all()
    np.testing.assert_allclose(result.upper, truth, rtol=1e-4)


@pytest.mark.parametrize("norm", ORDER)
def test_a_row_gets_the_same_bracket_in_any_batch(norm):
    model, X = orders(200)
    threat = sapper.Threat(norm, step=0.01, bounds=(0, 20), relations=["total == goods + fee"])
    whole, part = audit(model, X, threat, n_jobs=2), audit(model, X[150:157], threat, n_jobs=1)
    assert whole.exact.all()
    np.testing.assert_allclose(
        [whole.lower[150:157], whole.upper[150:157]], [part.lower, part.upper], rtol=1e-9
    )


@pytest.mark.parametrize("nodes", [0, 1, 10])
def test_a_search_that_is_cut_short_proves_nothing_false(nodes):
    for seed in range(3):
        model, X, threat, points = random_case(seed, whole=True)
        threat = replace(threat, budget=None, target=None)
        assert (
            audit(model, X, threat, LinearSolver(nodes=nodes)).lower <= brute_force(model, X, threat, points)
        ).all()


@pytest.mark.parametrize("power", ORDER.values())
def test_the_kernel_on_badly_scaled_clauses_against_brute_force(power):
    rng, closed = np.random.default_rng(0), 0
    counts = np.array(list(product(range(4), repeat=5)))
    for _ in range(200):
        step, clause = 10 ** rng.uniform(-4, 4, 5), np.sort(rng.integers(0, 5, 6))
        price = rng.uniform(0.1, 1, 5) * 10 ** rng.uniform(-2, 2, 5) / step
        gain = rng.normal(size=(6, 5)) * (rng.random((6, 5)) < 0.6) * 10 ** rng.uniform(-5, 5, (6, 1)) / step
        need = gain @ (rng.uniform(0, 3, 5) * step)
        holds = (counts * step) @ gain.T >= need
        good = np.all([holds[:, clause == c].any(axis=1) for c in set(clause)], axis=0)
        truth = np.linalg.norm(counts * step * price, power, axis=1)[good].min(initial=np.inf)
        problem = gain, np.stack([need, need, clause]), np.stack([price, 3 * step, step, np.arange(5)])
        lower = coupled.solve(*problem, float(power), 0.0, np.inf, 0.0, np.array([10**6]))[1]
        assert not lower > truth * (1 + 1e-12)
        closed += lower >= truth * (1 - 1e-4)
    assert closed >= 195


@pytest.mark.parametrize("norm", ORDER)
@pytest.mark.parametrize(
    "fields",
    [{"step": {"a": 0.3, "d": 0.7}}, {"free_range": 0.7, "immutable": ["kind"]}, {"margin": 1.0}],
    ids=str,
)
def test_other_adversaries_agree_with_the_integer_program(fields, norm):
    model, _, _, points = random_case(1, whole=False)
    model = model.fit(points, (points[NUMBERS] @ [1, -1.5, 2, 1] + (points["kind"] == "q")) > 5.2)
    relations = ["b <= d", "if c > 0 then d > 0", 'if kind == "q" then d >= 2']
    threat = sapper.Threat(norm, bounds=dict.fromkeys(NUMBERS, (0, 4)), relations=relations, **fields)
    X = points[obey(threat, points)].sample(6, random_state=0)
    result, program = audit(model, X, threat), audit(model, X, threat, Milp())
    assert result.exact.all()
    assert ((result.lower <= program.upper) & (program.lower <= result.upper)).all()


def plane(X, weights, bias):
    model = LogisticRegression().fit(pd.concat([X, X]), [0] * len(X) + [1] * len(X))
    model.coef_, model.intercept_ = np.array([weights], float), np.array([bias], float)
    return model


@pytest.mark.parametrize("methods", [[LinearSolver()], [Milp()], [LinearSolver(), Milp()]], ids=str)
@pytest.mark.parametrize(
    ("start", "step", "relation"),
    [
        (np.float32(5000), 1, "a < 0.0001"),
        (2e9, 1, "a < 1e-6"),
        (3.0, 1, "a < 1e-10"),
        (3e7, 1, "a < 1e-10"),
        (3e7, 0, "a < 1e-10"),
        (3e7, 0, "0 <= a < 1e-10"),
    ],
)
def test_a_threshold_that_rounding_hides_at_the_row_can_be_met_near_zero(start, step, relation, methods):
    X = pd.DataFrame({"a": [start], "b": [3]}, dtype=type(start))
    threat = sapper.Threat(
        bounds=(0, None),
        step={"a": step, "b": 1} if step else {"b": 1},
        weights={"a": 1 / float(start)},
        relations=[f"b >= 1 or {relation}"],
    )
    result = audit(plane(X, [0, 1], -0.5), X, threat, *methods)  # both columns must go to 0, for 1 + 3
    assert result.lower[0] <= 4 <= result.upper[0] * (1 + 1e-6)
    assert result.exact[0] or len(methods) == 1


def test_a_tie_between_decimals_off_the_steps_is_still_ruled_out():
    X = pd.DataFrame({"a": [100.1, 1000.3], "b": [103.1, 1003.3]})
    threat = sapper.Threat(step=1, relations=["a < b"])
    result = audit(plane(X, [1, -1], 0.5), X, threat.replace(budget=10), LinearSolver(), Milp())
    assert (result.status == "certified").all()


@pytest.mark.parametrize("norm", ORDER)
def test_unbounded_features_that_cannot_evade_are_certified(norm):
    X = pd.DataFrame({"a": [1.0, 2.5], "b": [2.0, 7.0], "c": [0.0, 1.0]})
    threat = sapper.Threat(norm, bounds={"c": (0, 1)}, relations=["a <= c + 2"])
    result = audit(plane(X, [1, 0, 0.1], -3.5), X, threat, LinearSolver(), Milp())
    assert np.isinf(result.lower).all()


def test_effort_ends_a_long_relaxation_and_a_wide_branching():
    rng, n = np.random.default_rng(0), 60
    chain = np.vstack([rng.normal(size=n), np.diff(np.eye(n), axis=0)])
    for gain, need, clause in (
        (chain, np.eye(n)[0], np.arange(n)),
        (rng.normal(size=(1600, 4)), np.ones(1600), np.arange(1600) // 200),
    ):
        count, effort = gain.shape[1], np.array([1000])
        moves = np.stack([np.ones(count), np.full(count, 9.0), np.zeros(count), np.arange(count)])
        coupled.solve(gain, np.stack([need, need, clause]), moves, 1.0, 0.0, 50.0, 50.0, effort)
        # One step of a relaxation may overdraw, and so may the children of one node, whose memory is charged.
        assert -2000 < effort[0] <= 0 if gain is chain else effort[0] < -200 * 1600


@pytest.mark.parametrize("seed", range(6))
def test_the_interpreter_gives_the_brackets_of_the_compiled_code(seed, monkeypatch):
    model, X, threat, _ = random_case(seed, whole=False)
    results = []
    for solve in (coupled.solve, coupled.interpreted()):
        monkeypatch.setattr(
            coupled, "search", lambda *own, effort, trial, f=solve: f(*own, np.array([effort]))
        )
        results.append(audit(model, X, threat))
    np.testing.assert_allclose(*([result.lower, result.upper] for result in results), rtol=1e-12)


def test_a_small_audit_compiles_nothing():
    script = """
import numpy as np, sapper
from sapper.problem import coupled
from sklearn.linear_model import LogisticRegression
X = np.random.default_rng(0).normal(size=(10, 3))
X[:, 2] = X[:, 0] + X[:, 1]
model, threat = LogisticRegression().fit(X, X[:, 0] > 0), sapper.Threat(relations=["`2` == `0` + `1`"])
assert sapper.audit(model, X, None, threat, methods=[sapper.solvers.LinearSolver()]).exact.all()
assert not coupled.solve.signatures
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiling_leaves_time_for_the_integer_program(monkeypatch):
    model, X = orders(200)
    clock, waits = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(waits))
    monkeypatch.setattr(linear, "solve_related", lambda *_: waits.append(1000))
    result = sapper.audit(
        model, X[:2], None, sapper.Threat(relations=["total == goods + fee"]), time_limit=60
    )
    assert result.exact.all()
