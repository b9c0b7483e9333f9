"""The semidefinite bound for networks with one hidden layer."""

import math
import time
from dataclasses import dataclass

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array, Tensor
from sapper.certify.operator_norms import spectral_norm
from sapper.certify.propagation import backward
from sapper.certify.stretch import STEEPEST, Stretch, bounded_graph, obstacle, prove_by_slopes
from sapper.models.graph import IDENTITY, Graph
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem
from sapper.threat.tensors import on_host

_MOST_CELLS = 2**22
_GAP = 1e-3  # the search ends this close to the program's optimum
_CHECK = 10  # steps between two eigenvalue computations


@dataclass(frozen=True, kw_only=True)
class Semidefinite:
    """Prove L-infinity costs for a network with one hidden layer (Raghunathan, Steinhardt and Liang, 2018).

    A margin's Lipschitz constant is at most the greatest L1 norm of its gradient over all slopes of the hidden
    units, and a semidefinite program bounds that. There is one program for each pair of classes, whatever the row.

    The proof rests on a dual vector and an eigenvalue, not on convergence. It holds for the user's model with its
    rounding, uses prices and immutable features, and ignores the rest of the threat. It departs from the paper in
    how the dual vector is found and made feasible; see `bilinear_bound`.

    Attributes:
        steps: The most iterations for each pair of classes.
    """

    steps: int = 500

    def __post_init__(self) -> None:
        require_count(self.steps, "steps")

    def unsupported(self, problem: Problem) -> str | None:
        if problem.space.norm != "linf":
            return "the norm is not linf"
        if why := obstacle(problem):
            return why
        graph = bounded_graph(problem.core)
        assert isinstance(graph, Graph)
        if len(hidden := _hidden(graph)) != 1:
            return "the network does not have exactly one hidden layer"
        return (
            "the network is too large"
            if max(graph.sizes) * graph.sizes[hidden[0] + 1] > _MOST_CELLS
            else None
        )

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        deadline = time.perf_counter() + batch.seconds_left(batch.open_rows()).sum()
        stretch = Stretch.of(batch.problem, math.inf)
        graph, (k,) = stretch.graph, _hidden(stretch.graph)
        first = on_host(
            backward(graph, k + 1, graph.array(np.eye(graph.sizes[k + 1])), lambda _, outer: outer)
        )
        first = first.T * STEEPEST[graph.layers[k].activation.name]

        def slope(a: int, b: int) -> float:
            if (self, a, b) not in graph.memo and time.perf_counter() < deadline:
                second, direct = _last_weights(graph, k, a, b)
                # With slopes (1 + s) / 2, the gradient is half of this matrix times (1, s).
                matrix = np.column_stack([first @ second + 2 * direct, first * second])
                graph.memo[self, a, b] = bilinear_bound(stretch.spreads[0][:, None] * matrix, self.steps) / 2
            return float(graph.memo.get((self, a, b), math.inf))

        prove_by_slopes(
            batch, stretch, lambda pairs: np.array([*map(slope, pairs.plus.tolist(), pairs.minus.tolist())])
        )


def _hidden(graph: Graph) -> list[int]:
    return [k for k, layer in enumerate(graph.layers) if layer.activation is not IDENTITY]


def _last_weights(graph: Graph, hidden: int, a: int, b: int) -> tuple[Array, Array | float]:
    """The weights, in output `a` less output `b`, of the hidden units and of the inputs that bypass them."""
    units, found = np.arange(graph.sizes[-1]), []

    def step(k: int, outer: Tensor) -> Tensor | None:
        if k != hidden:
            return outer
        found.append(on_host(outer)[0])
        return None

    direct = backward(graph, len(graph.layers), graph.array(1.0 * (units == a) - (units == b))[None], step)
    return found[0], 0.0 if direct is None else on_host(direct)[0]


def bilinear_bound(matrix: Array, steps: int) -> float:
    """A bound on ``t @ matrix @ s`` for entries of `t` and `s` from -1 to 1, near that of the semidefinite relaxation.

    For any positive `p` and `q`, the form is at most ``sqrt(p.sum() * q.sum())`` times the spectral norm of
    ``matrix / sqrt(outer(p, q))``. That is the value of the dual vector `(p, q)`, scaled until it is feasible.
    Good ones come from the primal in low rank, by block coordinate ascent (Wang, Chang and Kolter, 2017).
    """
    top = float(np.abs(matrix).max())
    if not 0 < top < math.inf:
        return math.inf if top else 0.0
    matrix, best = matrix / top, math.inf
    rank = min(*matrix.shape, math.isqrt(2 * sum(matrix.shape)) + 1)
    right = _normalised(np.random.default_rng(0).normal(size=(matrix.shape[1], rank)))[0]
    for step in range(1, steps + 1):
        left, p = _normalised(matrix @ right)
        right, q = _normalised(matrix.T @ left)
        if step % _CHECK == 0 or step == steps:
            best = min(best, math.sqrt(p.sum() * q.sum()) * spectral_norm(matrix / np.sqrt(np.outer(p, q))))
            if best <= (1 + _GAP) * q.sum():
                break
    return top * best * (1 + 1e-9)


def _normalised(vectors: Array) -> tuple[Array, Array]:
    """Rows of length 1, and the lengths that they had, which are kept above 0."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) + 1e-100
    return vectors / lengths[:, None], lengths
