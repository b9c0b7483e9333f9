import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeRegressor
from truth import Grid, pipeline, table

import sapper
from sapper import InputError, Threat
from sapper.tasks import play, worst_actions

CELLS = np.arange(7)[:, None]


def move(cell, action):
    """A corridor with a prize of 10 at its right end and of 8 at its left. The actions: left, wait, right."""
    cell = cell + action - 1
    return cell, {0: 8, 6: 10}.get(cell, 0) - (3 if action == 1 else 1), cell in (0, 6)


class Corridor:
    def reset(self, seed):
        self.cell = 1 + seed % 5
        return self.cell, {}

    def step(self, action):
        self.cell, reward, done = move(self.cell, action)
        return self.cell, reward, done, False, {}

    def close(self):
        del self.cell


def value_iteration():
    values = np.zeros((7, 3))
    for _ in range(100):
        for cell, action in np.ndindex(5, 3):
            after, reward, done = move(cell + 1, action)
            values[cell + 1, action] = reward + (0 if done else values[after].max())
    return values


Q = value_iteration()
FORMS = {
    "function": lambda states: Q[states[:, 0].astype(int)],
    "tree": DecisionTreeRegressor().fit(CELLS, Q),
}


def threat(budget=None, **more):
    return Threat("l1", budget, bounds=(1, 5), integer=[0], **more)


def by_hand(start, budget, wanted):
    """The return of 12 steps, where the adversary shows the nearest cell whose action it wants."""
    cell, total = start, 0
    for _ in range(12):
        near = sorted((c for c in range(1, 6) if abs(c - cell) <= budget), key=lambda c: abs(c - cell))
        action = next((Q[c].argmax() for c in near if wanted(cell, Q[c].argmax())), Q[cell].argmax())
        cell, reward, done = move(cell, action)
        total += reward
        if done:
            break
    return total


@pytest.mark.parametrize("q", FORMS.values(), ids=FORMS)
def test_each_goal_costs_the_way_to_the_nearest_cell_with_that_action(q):
    states, best = CELLS[1:6], Q[1:6].argmax(axis=1)
    assert best.tolist() == [0, 0, 2, 2, 2]
    assert sapper.audit(q, states, None, threat()).upper.tolist() == [2, 1, 1, 2, 3]
    assert sapper.audit(q, states, None, threat(target=0)).upper[2:].tolist() == [1, 2, 3]
    worst = worst_actions(q, states)
    np.testing.assert_array_equal(worst, Q[1:6].argmin(axis=1))
    assert set(sapper.audit(q, states, None, threat(row_targets=worst)).status[worst == 1]) == {"certified"}


@pytest.mark.parametrize("q", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("budget", "settings", "wanted"),
    [
        (0, {}, lambda cell, action: False),
        (1, {}, lambda cell, action: action != Q[cell].argmax()),
        (2, {"target": 0}, lambda cell, action: action == 0),
    ],
)
def test_returns_match_episodes_played_by_hand(q, budget, settings, wanted):
    played = play(q, Corridor, threat(budget, **settings), episodes=5, max_steps=12)
    np.testing.assert_array_equal(played.clean, Q[1:6].max(axis=1))
    assert played.attacked.tolist() == [by_hand(start, budget, wanted) for start in range(1, 6)]
    assert (played.loss > 0) == (played.evaded.sum() > 0) == (budget > 0)
    assert not played.unknown.any()


def test_the_worst_action_is_forced_wherever_some_cell_in_reach_takes_it():
    values = Q + np.array([0, 2.5, 0])  # waiting is now second best everywhere

    def q(states):
        return values[states[:, 0].astype(int)]

    played = play(q, Corridor, threat(2), worst=True, episodes=5, max_steps=12)
    wanted = [
        by_hand(start, 2, lambda cell, action: action == values[cell].argmin()) for start in range(1, 6)
    ]
    assert played.attacked.tolist() == wanted
    assert played.loss > 0


@pytest.mark.parametrize(
    "regressor",
    [
        Ridge(),
        ExtraTreesRegressor(4, max_depth=4, random_state=0),
        MLPRegressor(hidden_layer_sizes=(8,), solver="lbfgs", max_iter=40, random_state=0),
        MultiOutputRegressor(Ridge()),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_a_regressor_with_several_outputs_matches_brute_force(regressor):
    X, signal = table(3, n_classes=0)
    signal = signal - signal.mean()
    model = pipeline(regressor).fit(X, np.column_stack([signal, -signal, 1 + X["share"]]))
    grid, X = Grid.of("l2", "prices"), X[:8]
    result = sapper.audit(model, X, None, grid.threat(), time_limit=None)
    grid.check(result, lambda rows: model.predict(rows).argmax(axis=1), X, result.label, closed=True)
    assert "values of actions" in result.notes[-1]
    assert ("queries alone" in result.notes[0]) == isinstance(regressor, MultiOutputRegressor)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": lambda states: states[:, 0]}, "q: expected values"),
        ({"make_env": Corridor()}, "make_env: "),
        ({"threat": threat(1, target=7)}, "target: there is no action 7"),
        ({"threat": threat(1, target=0), "worst": True}, "worst: "),
        ({"threat": threat(1, weights="std")}, "weights: "),
        ({"threat": threat(1, weights={0: "range"})}, "weights: "),
        ({"episodes": 0}, "episodes: "),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        play(**{"q": FORMS["tree"], "make_env": Corridor, "threat": threat(1)} | changes)
