from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from truth import NORMS, Grid, pipeline, table

import sapper
from sapper.attacks.mimicry import Mimicry


def add_only(**more):
    return sapper.Threat(increase_only=[0, 1, 2], integer=[0, 1, 2], bounds=(0, 5), target=[0], **more)


@pytest.fixture(scope="module")
def counts():
    points = np.array(list(product(range(6), repeat=3)))
    flagged = ((points @ [1, 2, -1] + 3 * (points[:, 0] == 3) < 8) | (points[:, 1] == 5)).astype(int)
    benign = np.random.default_rng(0).permutation(points[flagged == 0])[:15]
    return DecisionTreeClassifier().fit(points, flagged), points, points[flagged == 1], benign


def test_it_finds_the_cheapest_add_only_copy(counts):
    model, _, X, benign = counts
    copies = np.maximum(X[:, None], benign)
    evades = model.predict(copies.reshape(-1, 3)).reshape(len(X), -1) == 0
    cheapest = np.where(evades, (copies - X[:, None]).sum(axis=2), np.inf).min(axis=1)
    result = sapper.audit(model, X, None, add_only(), methods=[Mimicry(benign=benign, cut_back=False)])
    np.testing.assert_array_equal(result.upper, cheapest)
    assert np.isinf(cheapest).any()
    assert set(result.status[np.isinf(cheapest)]) == {"unknown"}


def test_cutting_back_lies_between_the_copies_and_brute_force(counts):
    model, points, X, benign = counts
    allowed = (points >= X[:, None]).all(axis=2) & (model.predict(points) == 0)
    truth = np.where(allowed, (points - X[:, None]).sum(axis=2), np.inf).min(axis=1)
    whole, cut = (
        sapper.audit(model, X, None, add_only(), methods=[Mimicry(benign=benign, cut_back=flag)]).upper
        for flag in (False, True)
    )
    assert ((truth <= cut) & (cut <= whole)).all()
    assert (cut == truth).mean() > max(0.85, (whole == truth).mean())


@pytest.mark.parametrize("budget", [None, 3])
def test_without_queries_each_row_submits_once(counts, budget):
    model, _, X, benign = counts
    seen = []

    def predict(rows):
        seen.append(len(rows))
        return model.predict(rows)

    threat = add_only(access="labels", queries=0, budget=budget)
    sapper.audit(predict, X, None, threat, methods=[])
    opening, seen[:] = sum(seen), []
    result = sapper.audit(predict, X, None, threat, methods=[Mimicry(benign=benign)])
    assert 0 < sum(seen) - opening <= len(X)
    assert not result.queries.any()
    evaded = result.status == "evaded"
    assert evaded.any()
    if budget is None:  # the nearest example that asks for any change
        distance = np.where((benign > X[:, None]).any(axis=2), abs(benign - X[:, None]).sum(axis=2), np.inf)
        shots = np.maximum(X, benign[distance.argmin(axis=1)])
        np.testing.assert_array_equal(evaded, model.predict(shots) == 0)
        np.testing.assert_array_equal(result.adversarial[evaded], shots[evaded])


def test_it_keeps_to_the_query_limit(counts):
    model, _, X, benign = counts
    result = sapper.audit(
        model, X, None, add_only(access="labels", queries=3), methods=[Mimicry(benign=benign)]
    )
    assert result.queries.max() == 3


@pytest.mark.parametrize(("norm", "budget"), [*((norm, None) for norm in NORMS), ("l1", 2.5), ("l0", 2)])
def test_its_witnesses_obey_a_mixed_threat(norm, budget):
    X, y = table(1, n_classes=3)
    model, grid = pipeline(LogisticRegression()).fit(X, y), Grid.of(norm, "everything", budget=budget)
    attack = Mimicry(benign=X[40:], labels=y[40:])
    result = sapper.audit(model, X[:40], y[:40], grid.threat(), methods=[attack])
    truth = grid.check(result, model.predict, X[:40], y[:40], closed=False)
    assert result.counts["evaded"] >= 0.7 * np.sum(truth <= (budget or 1e9))


def test_the_default_examples_are_the_audited_rows():
    X = np.array([[0.0], [1.0], [5.0]])
    result = sapper.audit(lambda rows: rows[:, 0] > 2, X, methods=[Mimicry()])
    np.testing.assert_allclose(result.upper, [2, 1, 3], rtol=1e-4)


def test_examples_that_x_cannot_express_are_left_out():
    X = pd.DataFrame({"kind": ["a", "b"], "size": [0.0, 0.0]})
    benign = pd.DataFrame({"kind": ["new", "a", "b"], "size": [3, np.nan, 4]})
    attack = Mimicry(benign=benign, cut_back=False)
    result = sapper.audit(lambda rows: rows["size"] > 2, X, methods=[attack])
    np.testing.assert_array_equal(result.upper, [5, 4])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"benign": np.zeros((2, 2))}, "benign: expected the columns of X"),
        ({"benign": [[0, 0, 0], [0, np.inf, 0]]}, "benign: row 1, column 1 holds inf"),
        ({"benign": [[0, "x", 0]]}, "benign: row 0, column 1 holds 'x'"),
        ({"benign": [[0, np.nan, 0]]}, "benign: every row"),
        ({"benign": np.zeros((2, 3)), "labels": [0]}, "labels: expected one label for each of 2"),
        ({"benign": np.zeros((2, 3)), "labels": [0, 7]}, "labels: row 1: the model has no class 7"),
        ({"labels": [0]}, "labels: "),
        ({"nearest": 0}, "nearest: "),
    ],
)
def test_bad_input_is_named(counts, settings, message):
    with pytest.raises(sapper.InputError, match=message):
        sapper.audit(counts[0], counts[2], None, add_only(), methods=[Mimicry(**settings)])
