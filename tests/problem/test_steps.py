from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, milp
from truth import NORMS

import sapper
from sapper.problem.steps import cheapest_move
from sapper.threat.compile import compile_space
from sapper.threat.table import Table

ORDER = {"l0": 1, "l1": 1, "l2": 2, "linf": np.inf}


def space_of(X, **threat):
    space = compile_space(sapper.Threat(**threat), Table(X))
    return space, space.codec.encode(slice(0, len(X)))


def listed(norm, x, points, prices, gains, need, coded=()):
    """The least cost among listed points."""
    change = points - x
    change[:, coded] = change[:, coded] != 0
    costs = np.where(change > 0, prices[:, 1], prices[:, 0]) * (change != 0 if norm == "l0" else abs(change))
    return np.linalg.norm(costs, ORDER[norm], axis=1)[gains >= need].min(initial=np.inf)


@pytest.mark.parametrize("norm", NORMS)
@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), curved=st.booleans(), nodes=st.sampled_from([1, 3, 2000]))
def test_grids_and_categories_against_every_point(norm, seed, curved, nodes):
    rng = np.random.default_rng(seed)
    values = [np.arange(6.0), np.arange(5.0), np.arange(0, 2.1, 0.5), np.arange(0, 7.0, 2), np.arange(4.0)]
    X = pd.DataFrame({k: rng.choice(v, 6) for k, v in zip("abcde", values)})
    X["e"] = X["e"].map(dict(enumerate("pqrs")))
    prices = rng.choice([0, 0.5, 1, 1, 2], (5, 2)) if seed % 2 else rng.uniform(0.2, 2, (5, 2))
    prices[4] = prices[4, 0]
    space, x = space_of(
        X,
        norm=norm,
        bounds={k: (0, v[-1]) for k, v in zip("abcd", values)},
        step={"a": 1, "b": 1, "c": 0.5, "d": 2},
        categorical={"e": list("pqrs")},
        weights={k: tuple(p) for k, p in zip("abcde", prices.tolist())},
    )
    gain, need = rng.normal(size=(6, 9)), rng.uniform(-0.5, 9, 6)
    curvature, bonus = rng.normal(0, 0.3, (6, 5)) * curved, rng.uniform(0, 0.3, (6, 5)) * (seed % 3 == 0)
    move = cheapest_move(space, x, gain, need, curvature=curvature, bonus=bonus, nodes=nodes)

    def gains(i, z):
        numeric = gain[i, :5] * (z - x[i]) + curvature[i] * (z**2 - x[i] ** 2) + bonus[i] * abs(z - x[i])
        return numeric[:, :4].sum(axis=1) + gain[i, 5 + z[:, 4].astype(int)] - gain[i, 5 + int(x[i, 4])]

    points = np.array(list(product(*values)))
    truth = np.array([listed(norm, x[i], points, prices, gains(i, points), need[i], [4]) for i in range(6)])
    assert space.allows(x, move.z).all()
    assert (move.lower <= truth).all()
    np.testing.assert_array_equal(np.isinf(move.cost), np.isinf(truth))
    for i in range(6):
        assert gains(i, move.z[[i]])[0] >= min(need[i], gains(i, points).max()) - 1e-9
    if nodes == 2000:
        np.testing.assert_allclose([move.lower, move.cost], [truth, truth], rtol=2e-5)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", range(4))
def test_continuous_curves_of_either_sign_against_a_fine_grid(norm, seed):
    rng = np.random.default_rng(seed)
    space, x = space_of(rng.integers(-2, 3, (10, 3)).astype(float), norm=norm, bounds=(-3, 3), integer=[2])
    gain, curvature, need = rng.normal(size=(10, 3)), rng.normal(0, 0.5, (10, 3)), rng.uniform(0, 8, 10)
    move = cheapest_move(space, x, gain, need, curvature=curvature)
    fine = np.arange(-300, 301, 4) / 100
    points = np.stack(np.meshgrid(fine, fine, np.arange(-3.0, 4)), axis=-1).reshape(-1, 3)
    for i in range(10):
        gains, own = ((z - x[i]) @ gain[i] + (z**2 - x[i] ** 2) @ curvature[i] for z in (points, move.z[i]))
        assert move.lower[i] <= listed(norm, x[i], points, np.ones((3, 2)), gains, need[i])
        assert own >= need[i] - 1e-9 or np.isinf(move.lower[i])
    np.testing.assert_allclose(move.lower, move.cost, rtol=2e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_the_knapsack_agrees_with_the_closed_form(norm):
    rng = np.random.default_rng(0)
    prices = {} if norm == "l0" else {j: tuple(rng.uniform(0.5, 2, 2).tolist()) for j in range(12)}
    space, x = space_of(
        rng.random((50, 12)), norm=norm, bounds=dict.fromkeys(range(11), (0, 1)), weights=prices
    )
    gain, need = rng.normal(size=(50, 12)), rng.uniform(0, 6, 50)
    gain[::2, 11] = 0
    closed, searched = (cheapest_move(space, x, gain, need, curvature=c) for c in (None, np.zeros(x.shape)))
    assert np.isinf(closed.lower).any()
    np.testing.assert_allclose([closed.cost, searched.cost, searched.lower], [closed.lower] * 3, rtol=2e-5)


def test_mixed_integers_against_a_reference_solver_with_and_without_a_budget():
    rng = np.random.default_rng(0)
    prices, whole = rng.uniform(0.5, 2, 30), np.arange(30) < 25
    space, x = space_of(np.zeros((8, 30)), norm="l1", bounds=(0, 3), integer=list(range(25)), weights=prices)
    gain, need = prices * rng.uniform(0.5, 1, (8, 30)), rng.uniform(5, 30, 8)
    settings = {"integrality": whole, "bounds": (0, 3), "options": {"mip_rel_gap": 1e-6}}
    truth = np.array(
        [milp(prices, constraints=LinearConstraint(g, n), **settings).fun for g, n in zip(gain, need)]
    )
    move = cheapest_move(space, x, gain, need, nodes=10**5)
    np.testing.assert_allclose([move.lower, move.cost], [truth, truth], rtol=2e-5)
    for budget in (truth[0] * 0.9999, truth[0] * 1.0001):
        move = cheapest_move(space, x, gain, need, budget=budget, nodes=10**5)
        np.testing.assert_array_equal([move.cost <= budget, move.lower <= budget], [truth <= budget] * 2)


@pytest.mark.parametrize(("norm", "truth"), [("l0", 51), ("l1", 101), ("l2", 101**0.5)])
def test_many_equal_features_close_at_the_first_node(norm, truth):
    space, x = space_of(np.zeros((1, 500)), norm=norm, bounds=(0, 2), step=1)
    move = cheapest_move(space, x, np.ones((1, 500)), np.array([100.5]), nodes=1)
    np.testing.assert_allclose([move.lower, move.cost], truth)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("step", [None, 1])
def test_missing_and_frozen_features_stay(norm, step):
    space, x = space_of(np.array([[np.nan, 0, 0], [0, 0, np.nan]]), norm=norm, immutable=[0], step=step)
    move = cheapest_move(space, x, np.tile([5.0, 0, -1, 0, 0], (2, 1)), np.array([2.0, 2.0]))
    np.testing.assert_allclose(move.z, [[np.nan, 0, -2], [0, 0, np.nan]])
    np.testing.assert_allclose(move.lower, [1 if norm == "l0" else 2, np.inf])
