"""Bounds on a torch module's margins that can be trained on."""

import math
from dataclasses import replace
from typing import Any

import torch

from sapper._types import Tensor
from sapper.certify.propagation import SCHEMES, Enclosure
from sapper.certify.region import Box, Differences
from sapper.errors import InputError, hint
from sapper.models.core import Unreadable
from sapper.models.deep.reader import read_module
from sapper.models.graph import Graph
from sapper.problem.projection import Moves


def margin_bounds(
    module: Any,
    x: Tensor,
    y: Tensor,
    radius: Tensor | float,
    *,
    norm: str = "linf",
    bounds: tuple[Any, Any] = (-math.inf, math.inf),
    method: str = "crown",
) -> Tensor:
    """Lower bounds on ``logits[y] - logits[c]`` near each row of the batch `x`, as rows by classes `c`.

    They are 0 at `y`, so ``cross_entropy(-result, y)`` bounds the worst loss. They are differentiable with respect
    to the module's parameters. They make no allowance for rounding: train on them, and prove with `sapper.audit`.

    Args:
        module: It is read in its present mode, so batch norm and dropout must be in evaluation mode. A final softmax
            is left out, and a single logit `s` counts as ``(0, s)``.
        radius: One number, or one for each row.
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        bounds: The range of the inputs: two numbers, or tensors that broadcast to `x`.
        method: ``"intervals"``, ``"wong-kolter"``, ``"crown"``, or ``"crown-intervals"``, which substitutes only
            the margins, through ranges from intervals (CROWN-IBP: Zhang et al., 2020).

    Raises:
        InputError: An argument is at fault, or the module cannot be read; the message names the operation.
    """
    if norm not in ("linf", "l2", "l1"):
        raise InputError(f"norm: expected 'linf', 'l2' or 'l1', got {norm!r}")
    try:
        graph = read_module(module, x)
    except Unreadable as reason:
        raise InputError(f"module: {reason}") from reason
    rows, one = x.to(graph.layers[0].bias.dtype), graph.array(1.0)
    down, up = (room.clamp(min=0).reshape(len(x), -1) for room in (rows - bounds[0], bounds[1] - rows))
    box = Box.within(rows.reshape(len(x), -1), Moves(norm, one, one, down, up), radius)
    return graph_margin_bounds(graph, box, y, method)


def graph_margin_bounds(graph: Graph, box: Box, y: Tensor, method: str) -> Tensor:
    """`margin_bounds` for a module that has been read, over any box."""
    methods = [*SCHEMES, "crown-intervals"]
    if method not in methods:
        raise InputError(f"method: there is no {method!r}; {hint(method, methods)}")
    scheme = SCHEMES.get(method, replace(SCHEMES["crown"], narrows=False))
    classes = torch.arange(max(graph.sizes[-1], 2), device=box.lifted.device)
    own = classes[y][:, None]
    if graph.sizes[-1] == 1:
        sums = graph.array(classes - own)[:, :, None]
    else:
        sums = Differences(*torch.broadcast_tensors(classes, own))
    return -Enclosure(graph, box, replace(scheme, rounds=False)).greatest(sums)
