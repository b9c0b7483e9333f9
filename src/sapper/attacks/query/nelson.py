"""Nelson's searches against classifiers that have a convex class."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sapper._types import Array
from sapper.attacks.query.cutting import cut_down
from sapper.attacks.query.search import Front, Search, ToleranceAttack, differs
from sapper.attacks.query.shrink import FINE, bisect, shrink
from sapper.attacks.query.start import find_start
from sapper.errors import InputError
from sapper.problem.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Nelson(ToleranceAttack):
    """Come within ``1 + epsilon`` of the least cost from labels alone, where one side of the boundary is convex.

    Nelson et al., "Query Strategies for Evading Convex-Inducing Classifiers" (2012). Queries cannot show
    convexity, so no lower bound is claimed.

    With ``convex="attacked"`` the points that do not evade form a convex set. An L1 ball is the hull of its
    points on the axes, so a convex class that holds those holds the ball. As in their K-step search, one
    direction is bisected and the others are then tested at its cost; here it is drawn at random and bisected to
    the end, which takes about six queries per feature and a few bisections. The factor holds under L1, for
    continuous and unbounded features.

    With ``convex="evasions"`` the evasions do, under L1, L2 or L-inf, with or without bounds. As in their
    IntersectSearch, hit-and-run walks sample the set, and it is cut through the samples' centre by the cost's
    tangent plane. Such a cut keeps the cheapest point whatever cost is aimed at, so one series of cuts replaces
    the bisection of their SetSearch, and ends when the set is thin along the cost's slope. What is dearer than
    every remaining sample is dropped too. The walks are far shorter than their proof asks, so the factor is usual
    but not certain. It needs continuous features and a first evasion, and suits up to about ten features; about
    five under L1, if the cheapest evasion leaves some of them unchanged.

    Attributes:
        convex: Which set is convex: the "attacked" class or the "evasions".
    """

    convex: Literal["attacked", "evasions"] = "attacked"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.convex not in ("attacked", "evasions"):
            raise InputError(f"convex: expected 'attacked' or 'evasions', got {self.convex!r}")

    def unsupported(self, problem: Problem) -> str | None:
        if self.convex == "evasions":
            return "it needs the l1, l2 or linf norm" if problem.space.norm == "l0" else None
        return None if problem.space.norm == "l1" else "it needs the l1 norm"

    def attack(self, search: Search, rows: Array) -> None:
        front = Front(search, rows, witnessed=True)
        find_start(front)
        if self.convex == "attacked":
            _search_axes(front, self.epsilon)
            return
        with search.sparing(0.25, 200):
            cut_down(search, rows, self.epsilon)
        shrink(Front(search, rows, witnessed=True), tolerance=FINE)


def _search_axes(front: Front, epsilon: float) -> None:
    """Search along every axis at once, dropping the directions that cannot be the cheapest."""
    search, space, rows = front.search, front.search.space, front.rows
    lines = np.arange(len(rows))
    wanted = np.stack([~space.categorical & search.movable[rows]] * 2)
    while lines.size:
        x = front.x[lines]
        radius = np.minimum(front.cost[lines] / (1 + epsilon), search.limit * (1 - 1e-12))
        down, up = search.reach(rows[lines], radius, 2.0)
        values = np.stack([space.snap(x, x + move, "in") for move in (-down, up)])
        wanted = front.vary(lines, x, values, wanted & differs(values, x)).evades
        going = wanted.any(axis=(0, 2))
        lines, values, wanted = lines[going], values[:, going], wanted[:, going]
        side, feature = _bisect_one(front, lines, values, wanted, epsilon)
        wanted[side, np.arange(len(lines)), feature] = False


def _bisect_one(
    front: Front, lines: Array, values: Array, evades: Array, epsilon: float
) -> tuple[Array, Array]:
    """Bisect one of each line's evading directions, and say which."""
    x, places = front.x[lines], np.arange(len(lines))
    draws = np.hstack(list(evades * (1 + front.search.rng.random(evades.shape))))
    side, feature = np.divmod(draws.argmax(axis=1), x.shape[1])
    move = np.zeros(x.shape)
    move[places, feature] = (values[side, places] - x)[places, feature]
    bisect(front, lines, lambda some, t: x[some] + t[:, None] * move[some], epsilon / (1 + epsilon))
    return side, feature
