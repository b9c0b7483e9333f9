"""Nelson's multi-line search against classifiers whose attacked class is convex."""

from dataclasses import dataclass

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Front, Search, ToleranceAttack, differs
from sapper.attacks.query.shrink import bisect
from sapper.attacks.query.start import find_start
from sapper.problem.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Nelson(ToleranceAttack):
    """Search along every axis at once, dropping the directions that cannot be the cheapest. Needs labels only.

    Nelson et al., "Query Strategies for Evading Convex-Inducing Classifiers" (2012). An L1 ball is the hull of
    its points on the axes, so a convex class that holds those holds the ball. As in their K-step search, one
    direction is bisected and the others are then tested at its cost; here it is drawn at random and bisected to
    the end, which takes about six queries per feature and a few bisections.

    If the points that do not evade form a convex set, and the features are continuous and unbounded, the cost is
    within ``1 + epsilon`` of the least. Queries cannot show convexity, so no lower bound is claimed.
    """

    def unsupported(self, problem: Problem) -> str | None:
        return None if problem.space.norm == "l1" else "it needs the l1 norm"

    def attack(self, search: Search, rows: Array) -> None:
        space, front = search.space, Front(search, rows, witnessed=True)
        find_start(front)
        lines = np.arange(len(rows))
        wanted = np.stack([~space.categorical & search.movable[rows]] * 2)
        while lines.size:
            x = front.x[lines]
            radius = np.minimum(front.cost[lines] / (1 + self.epsilon), search.limit * (1 - 1e-12))
            down, up = search.reach(rows[lines], radius, 2.0)
            values = np.stack([space.snap(x, x + move, "in") for move in (-down, up)])
            wanted = front.vary(lines, x, values, wanted & differs(values, x)).evades
            going = wanted.any(axis=(0, 2))
            lines, values, wanted = lines[going], values[:, going], wanted[:, going]
            side, feature = self._bisect_one(front, lines, values, wanted)
            wanted[side, np.arange(len(lines)), feature] = False

    def _bisect_one(self, front: Front, lines: Array, values: Array, evades: Array) -> tuple[Array, Array]:
        """Bisect one of each line's evading directions, and say which."""
        x, places = front.x[lines], np.arange(len(lines))
        draws = np.hstack(list(evades * (1 + front.search.rng.random(evades.shape))))
        side, feature = np.divmod(draws.argmax(axis=1), x.shape[1])
        move = np.zeros(x.shape)
        move[places, feature] = (values[side, places] - x)[places, feature]
        bisect(
            front, lines, lambda some, t: x[some] + t[:, None] * move[some], self.epsilon / (1 + self.epsilon)
        )
        return side, feature
