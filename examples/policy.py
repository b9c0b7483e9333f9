"""How much return does a CartPole policy lose when its sensors are off by a little? Needs `gymnasium`."""

import gymnasium
import numpy as np
from sklearn.linear_model import LinearRegression

import sapper
from sapper.tasks import play

# A linear Q-function whose greedy policy pushes the cart under the pole. Its outputs are for left and right.
states = np.random.default_rng(0).normal(size=(20, 4))
lean = states @ [0.1, 0.5, 10, 2]
q = LinearRegression().fit(states, np.column_stack([-lean, lean]))

for budget in 0.01, 0.1, 0.3:
    threat = sapper.Threat(norm="linf", budget=budget)
    episodes = play(q, lambda: gymnasium.make("CartPole-v1"), threat, worst=True, episodes=8, max_steps=100)
    print(f"Each reading off by up to {budget}: {episodes}")
