"""Lipschitz bounds of networks: as a table by layer, and as proofs."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_regressor

from sapper._types import Array, Tensor
from sapper.certify.propagation import backward
from sapper.certify.region import Differences
from sapper.certify.stretch import ORDERS, Stretch, bounded_graph, obstacle, prove_by_slopes
from sapper.errors import InputError
from sapper.models.graph import IDENTITY, Dense, Graph, Node
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem, compile_problem
from sapper.threat import Threat
from sapper.threat.tensors import on_host

_WEIGHTED = {"convolution": "Conv.", "addmm": "FC", "mm": "FC", "linear": "FC"}
_NAMES = {"batch_norm": "Batch norm", "max_pool": "Max pool", "avg_pool": "Average pool", "add": "Sum"}
_PACE = 2e10  # more products a second than the eigenvalues are likely to be found at


@dataclass(frozen=True)
class Lipschitz:
    """Prove that an evasion costs at least a row's margin over a bound on that margin's Lipschitz constant.

    The bound is the product of the layers' operator norms (Szegedy et al., 2014), with the last linear layers
    applied to each pair of classes (Tsuzuku, Sato and Sugiyama, 2018). It is found once for all rows, in the L2
    norm and in the threat's own. It holds for the user's model with its rounding, uses prices and immutable
    features, and ignores the rest of the threat.
    """

    def unsupported(self, problem: Problem) -> str | None:
        return obstacle(problem)

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        problem, graph = batch.problem, bounded_graph(batch.problem.core)
        assert isinstance(graph, Graph)
        for order in sorted({2.0, ORDERS[problem.space.norm]}):
            work = _work(graph) if order == 2 and (Stretch, order) not in graph.memo else 0
            if batch.seconds_left(batch.open_rows()).sum() > work / _PACE:
                stretch = Stretch.of(problem, order)
                prove_by_slopes(batch, stretch, partial(_slopes, stretch))


def _work(graph: Graph) -> float:
    """Roughly how many products the spectral norms take."""
    return sum(4 * n.size * t.map.fan[0] * min(t.map.fan) for n in graph.layers for t in n.terms)


def _slopes(stretch: Stretch, pairs: Differences) -> Array:
    graph, dual = stretch.graph, {1: np.inf, 2: 2, np.inf: 1}[stretch.order]
    parts, pairs = [], pairs.on(graph)

    def bound(k: int, weights: Tensor) -> None:
        weights = weights.weights(graph.sizes[k]) if isinstance(weights, Differences) else on_host(weights)
        parts.append(np.linalg.norm(weights * stretch.spreads[k], dual, axis=1))

    def step(k: int, outer: Tensor) -> Tensor | None:
        if graph.layers[k].activation is IDENTITY and not graph.layers[k].greatest:
            return outer
        bound(k + 1, outer)
        return None

    if (weights := backward(graph, len(graph.layers), pairs, step)) is not None:
        bound(0, weights)
    return np.sum(parts, axis=0)


def lipschitz_bounds(model: Any, X: Any, norm: str = "l2") -> pd.DataFrame:
    """Upper bounds on the Lipschitz constants of a network's layers, in exact arithmetic.

    Each line has a ``layer`` with its activation; its ``size`` (for a convolution: channels in, height, width and
    channels out); its ``stride``; its own ``bound``; and the ``overall`` bound from the input to its output. The
    last line's is that of the whole network, before a final softmax or sigmoid.

    Args:
        model: A PyTorch module, or a scikit-learn perceptron. A pipeline's steps count as part of the first layer.
        X: A few rows, for their shape and columns.
        norm: ``"l1"``, ``"l2"`` or ``"linf"``, for inputs and outputs alike.
    """
    if norm not in ORDERS:
        raise InputError(f"norm: {norm!r} is not one of {', '.join(ORDERS)}")
    value = hasattr(model, "__sklearn_tags__") and is_regressor(model) and np.ndim(model.predict(X)) == 1
    problem = compile_problem(model, X, None, Threat(deviation=1.0 if value else None))
    if isinstance(graph := bounded_graph(problem.core), str):
        raise InputError(f"model: it has no Lipschitz bound, as {problem.model.obstacle or graph}")
    stretch, repeats = Stretch(graph, np.ones(graph.n_inputs), ORDERS[norm]), _repeats(graph)
    lines, seen = [], Counter[str]()
    for run in _operators(graph, repeats):
        spreads = [np.ones(size) for size in graph.sizes[: run[0] + 1]]
        for k in run:
            spreads.append(spreads[repeats[k] + 1] if k in repeats else stretch.after(k, spreads))
        name, size, stride = _described([graph.layers[k] for k in run if k not in repeats])
        seen[name] += 1
        lines.append((f"{name} {seen[name]}", size, stride, spreads[-1].max(), stretch.spreads[k + 1].max()))
    return pd.DataFrame(lines, columns=["layer", "size", "stride", "bound", "overall"])


def _repeats(graph: Graph) -> dict[int, int]:
    """The layers that only repeat an earlier linear one, to apply an activation to it."""

    def alike(old: Node, new: Node) -> bool:
        forms = [(n.name, n.size, [term.source for term in n.terms]) for n in (old, new)]
        if forms[0] != forms[1] or old.activation is not IDENTITY or new.activation is IDENTITY:
            return False
        return bool((old.inner(probes) == new.inner(probes)).all())

    probes = [graph.array(np.sin(np.arange(size))[None]) for size in graph.sizes]
    return {k: j for (j, old), (k, new) in combinations(enumerate(graph.layers), 2) if alike(old, new)}


def _operators(graph: Graph, repeats: dict[int, int]) -> list[list[int]]:
    """The layers of each of the user's operators. One without weights, such as pooling, may have several."""
    runs: list[list[int]] = []
    for k, layer in enumerate(graph.layers):
        if k in repeats or (
            k and layer.name not in _WEIGHTED and layer.name == graph.layers[runs[-1][0]].name
        ):
            runs[-1].append(k)
        elif layer.name != "output" or not k:
            runs.append([k])
    return runs


def _described(layers: list[Node]) -> tuple[str, str, str]:
    """The name, size and stride of one operator."""
    name, maps = layers[0].name, [term.map for layer in layers for term in layer.terms]
    strides = np.max([getattr(linear, "stride", (0, 0)) for linear in maps], axis=0).tolist()
    size: tuple[int, ...] = (layers[-1].size,)
    if name == "convolution" and hasattr(maps[0], "kernel"):
        size = (*maps[0].kernel.shape[1:], len(maps[0].kernel))
    elif isinstance(maps[0], Dense):
        size = maps[0].fan
    known = (shown for part, shown in _NAMES.items() if part in name and name not in _WEIGHTED)
    shown = _WEIGHTED.get(name) or next(known, name.replace("_", " ").capitalize())
    return shown, " x ".join(map(str, size)), " x ".join(str(s) for s in dict.fromkeys(strides) if s)
