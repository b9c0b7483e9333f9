"""Rounds of federated averaging (McMahan et al., 2017), with some clients in the adversary's hands."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.errors import InputError
from sapper.poisoning.baseline import wrong_labels
from sapper.poisoning.federation.attacks import Attack
from sapper.poisoning.federation.shared import Shared, joined
from sapper.poisoning.learner import Refused
from sapper.poisoning.problem import PoisonProblem
from sapper.poisoning.rows import Rows


@dataclass(frozen=True)
class Federation:
    """Every client trains in every round, and the server adds the aggregate of their updates to the weights."""

    problem: PoisonProblem
    shared: Shared
    clients: list[Rows]
    aggregate: Callable[[Array], Array]
    rounds: int
    seed: int

    @np.errstate(over="ignore", invalid="ignore")  # an attack may drive the weights far
    def simulated(self, scenario: tuple[Array, Attack | None]) -> Array:
        """The final weights, when these malicious clients follow this attack, or with None the baseline."""
        malicious, attack = scenario
        return self.mislabelled(malicious) if attack is None else self.attacked(malicious, attack)

    def trained(self, clients: list[Rows]) -> Array:
        """The final weights, when all clients train honestly on these rows. Raises `Refused`."""
        prepared, weights = [self.shared.prepared(rows) for rows in clients], self.shared.start
        for seeds in self._seeds():
            weights = self._next(
                weights, [self.shared.update(weights, *each) for each in zip(prepared, seeds)]
            )
        return weights

    def mislabelled(self, malicious: Array) -> Array:
        """The baseline: the final weights, when the malicious clients merely train on random wrong labels."""
        rng, clients, problem = np.random.default_rng([self.seed, 4]), list(self.clients), self.problem
        for k in malicious:
            clients[k] = Rows(clients[k].X, wrong_labels(problem, clients[k].label, rng))
        return self.trained(clients)

    def attacked(self, malicious: Array, attack: Attack) -> Array:
        """The final weights under an attack. If it drives them so far that training fails, the last that worked."""
        shared, weights = self.shared, self.shared.start
        honest = np.setdiff1d(np.arange(len(self.clients)), malicious)
        prepared = [shared.prepared(self.clients[k]) for k in honest]
        poison = shared.prepared(self._poisoned(joined([self.clients[k] for k in malicious])))
        before = weights
        for seeds in self._seeds():
            updates = np.empty((len(self.clients), len(weights)))
            try:
                updates[honest] = [
                    shared.update(weights, rows, seeds[k]) for k, rows in zip(honest, prepared)
                ]
                harmful = shared.update(weights + updates[honest].mean(axis=0), poison, seeds[malicious[0]])
            except Refused:
                return before
            updates[malicious] = attack.craft(updates[honest], harmful, len(malicious))
            before, weights = weights, self._next(weights, updates)
        return weights

    def _poisoned(self, rows: Rows) -> Rows:
        """The rows that the goal covers get the label that it wants. A trigger goes on copies of them."""
        problem, covered, aim = self.problem, self.problem.covers(rows), self.problem.aimed(rows)
        if not len(aim):
            return rows
        if problem.goal.target is not None:
            wanted = np.full(len(aim), problem.goal.target)
        elif problem.n_classes:
            wanted = (aim.label + 1) % problem.n_classes
        else:
            low, high = problem.label_range
            wanted = np.where(aim.label < (low + high) / 2, high, low)
        if problem.threat.trigger is not None:
            return joined([rows, Rows(aim.X, wanted)])
        label = rows.label.copy()
        label[covered] = wanted
        return Rows(rows.X, label)

    def _seeds(self) -> list[list[int]]:
        rng = np.random.default_rng([self.seed, 3])
        return rng.integers(2**31, size=(self.rounds, len(self.clients))).tolist()

    def _next(self, weights: Array, updates: Array | list[Array]) -> Array:
        step = np.asarray(self.aggregate(np.array(updates)))
        if step.shape != weights.shape or step.dtype.kind not in "fiu":
            raise InputError(
                f"aggregate: expected it to turn updates of shape {np.shape(updates)} into {len(weights)} numbers, "
                f"got shape {step.shape}"
            )
        return weights + step
