from itertools import product

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from truth import NORMS

from sapper.problem.projection import Moves, best_step, cheapest_step, project

ORDER = {"l1": 1, "l2": 2, "linf": np.inf}


def case(norm, seed, n=6, d=5, free=True, equal=False):
    rng = np.random.default_rng(seed)
    prices = np.ones((2, d)) if equal else rng.choice([0.0] * free + [0.5, 1, 1, 2, 3], (2, d))
    rooms = rng.choice([0, 0.25, 0.5, 1, 2, np.inf], (2, n, d))
    rooms = np.where((prices[:, None] == 0) | (norm == "l0"), np.minimum(rooms, 3), rooms)
    vector = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.85)
    return Moves(norm, *prices, *rooms), vector, rng.uniform(0.1, 3, n)


def sides(moves, vector, i):
    up = vector[i] > 0
    room = np.where(up, moves.room_up[i], np.where(vector[i] < 0, moves.room_down[i], 0))
    return np.where(up, moves.price_up, moves.price_down), room, np.abs(vector[i])


def cost(moves, delta):
    price = np.where(delta > 0, moves.price_up, moves.price_down)
    if moves.norm == "l0":
        return (price * (delta != 0)).sum(axis=1)
    return np.linalg.norm(price * delta, ORDER[moves.norm], axis=1)


def in_box(moves, delta):
    return ((delta <= moves.room_up) & (-delta <= moves.room_down)).all()


def slsqp(objective, room, slack):
    limits = {"bounds": [(0, r) for r in room], "constraints": {"type": "ineq", "fun": slack}}
    return minimize(objective, np.minimum(room, 0.01), method="SLSQP", tol=1e-13, **limits).fun


def least_cost(norm, price, room, slope, need):
    if slope @ room < need:
        return np.inf
    if norm == "l0":
        return min(price @ s for s in product([0, 1], repeat=len(room)) if (slope * room) @ s >= need)
    if norm == "l2":
        return np.sqrt(slsqp(lambda u: np.sum((price * u) ** 2), room, lambda u: slope @ u - need))
    spend = price[None] if norm == "l1" else np.diag(price)
    matrix = np.block([[spend, -np.ones((len(spend), 1))], [-slope, 0]])
    bounds = [(0, r) for r in (*room, None)]
    return linprog([0] * len(room) + [1], matrix, [0] * len(spend) + [-need], bounds=bounds).fun


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("norm", NORMS)
def test_cheapest_step_matches_reference_solvers(norm, seed):
    moves, gradient, need = case(norm, seed, equal=seed == 0)
    delta, found = cheapest_step(moves, gradient, need)
    truth = np.array([least_cost(norm, *sides(moves, gradient, i), need[i]) for i in range(len(need))])
    reached = np.isfinite(truth)
    assert in_box(moves, delta)
    assert ((gradient * delta).sum(axis=1) >= need - 1e-12)[reached].all()
    np.testing.assert_allclose(found, np.where(reached, cost(moves, delta), np.inf))
    if norm == "l0" and seed:
        dearest = (np.where(delta > 0, moves.price_up, moves.price_down) * (delta != 0)).max(axis=1)
        assert ((found - dearest <= truth) & (truth <= found)).all()
    else:
        np.testing.assert_allclose(found, truth, atol=1e-5)


@pytest.mark.parametrize("norm", NORMS)
@given(seed=st.integers(0, 10**6))
def test_no_greater_gain_than_the_best_step_is_affordable(norm, seed):
    moves, gradient, radius = case(norm, seed, equal=norm == "l0")
    delta = best_step(moves, gradient, radius)
    assert in_box(moves, delta)
    assert (cost(moves, delta) <= radius * (1 + 1e-12)).all()
    assert (cheapest_step(moves, gradient, (gradient * delta).sum(axis=1) + 1e-7)[1] > radius).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("norm", ORDER)
def test_projection_is_the_nearest_point(norm, seed):
    moves, wanted, radius = case(norm, seed, free=False)
    delta = project(moves, wanted, radius / 2)
    for i, r in enumerate(radius / 2):
        price, room, size = sides(moves, wanted, i)
        slack = {
            "l1": lambda u, p=price, r=r: r - p @ u,
            "l2": lambda u, p=price, r=r: r * r - np.sum((p * u) ** 2),
            "linf": lambda u, p=price, r=r: r - p * u,
        }[norm]
        truth = slsqp(lambda u, p=price, s=size: np.sum((p * (u - s)) ** 2), room, slack)
        assert np.sum((price * (delta[i] - wanted[i])) ** 2) == pytest.approx(truth, abs=1e-5)


@pytest.mark.parametrize("norm", NORMS)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0.0, 0.1, 1.0, 1e9]))
def test_projection_is_feasible_and_settles(norm, seed, scale):
    moves, wanted, radius = case(norm, seed)
    radius[0] = 0
    delta = project(moves, wanted * scale, radius)
    assert in_box(moves, delta)
    assert (cost(moves, delta) <= radius * (1 + 1e-12)).all()
    np.testing.assert_allclose(project(moves, delta, radius), delta, atol=1e-12)


def test_l0_keeps_the_changes_that_the_box_leaves_largest():
    moves = Moves("l0", np.ones(3), np.ones(3), np.ones((1, 3)), np.array([[0.1, 1, 1]]))
    np.testing.assert_array_equal(project(moves, np.array([[2.0, 0.9, -0.8]]), 2), [[0, 0.9, -0.8]])


@pytest.mark.parametrize("norm", NORMS)
def test_a_need_that_the_box_just_meets_or_misses(norm):
    moves = Moves(norm, np.ones(2), np.ones(2), np.ones((3, 2)), np.ones((3, 2)))
    delta, found = cheapest_step(moves, np.tile([1.0, -2.0], (3, 1)), np.array([3, 3.1, -1]))
    np.testing.assert_array_equal(delta, [[1, -1], [1, -1], [0, 0]])
    np.testing.assert_array_equal(np.isinf(found), [False, True, False])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("norm", NORMS)
def test_the_strict_array_api_gives_the_same(norm, dtype):
    moves, vector, radius = case(norm, 1)

    def strict(array):
        return array_api_strict.asarray(array.astype(dtype))

    parts = (moves.price_down, moves.price_up, moves.room_down, moves.room_up)
    other = Moves(norm, *map(strict, parts)).take(array_api_strict.arange(1, 6))
    for function in (project, best_step, lambda *args: cheapest_step(*args)[0]):
        found = np.from_dlpack(function(other, strict(vector[1:]), strict(radius[1:])))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, function(moves, vector, radius)[1:], atol=1e-5)
