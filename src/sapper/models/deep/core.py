"""The core of a PyTorch module is the module itself, with gradients from autograd."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch

from sapper._types import Array, Tensor
from sapper.models.deep.bridges import Bridges
from sapper.models.deep.net import Net
from sapper.models.deep.overrides import Overrides, Substitute
from sapper.models.deep.reader import read_core
from sapper.models.graph import Graph
from sapper.models.smooth import Pullback, Smooth


@dataclass(frozen=True, kw_only=True)
class Deep(Smooth):
    """Takes lifted points as NumPy arrays, or as tensors from `place`, and answers in kind.

    Attributes:
        reads: Where the scores come from: the module's ``"output"``; the ``"logits"`` that it turns into
            probabilities, which do not saturate; the ``"ranks"`` of which it shows only the highest; or failing
            those, the ``"logarithms"`` of its probabilities.
        softness, heat: See `Overrides` and `Bridges`. At 0 neither is used.
        draws: Scores and gradients are means over so many calls of a random module.
        blind: Autograd fails on the module, so every gradient is 0.
    """

    net: Net
    reads: Literal["output", "logits", "ranks", "logarithms"] = "output"
    softness: float = 0.0
    heat: float = 0.0
    draws: int = 1
    blind: bool = False

    @property
    def batch_size(self) -> int:
        return max(self.net.batch_size // self.draws, 1)

    @cached_property
    def graph(self) -> Graph | str:
        """The layer form, or why there is none."""
        return "the model is random" if self.net.chance.seen else read_core(self)

    def place(self, array: Array) -> Tensor:
        return self.net.place(array)

    def fetch(self, tensor: Tensor) -> Array:
        return tensor.numpy(force=True)

    def softened(self, softness: float) -> Self:
        return replace(self, softness=softness)

    def bridged(self, heat: float) -> Self:
        """The same scores with gradients that pass whatever hides them, if the module allows that."""
        core = replace(self, heat=heat, blind=False)
        return core if core.differentiable() else self

    def differentiable(self) -> bool:
        """Whether autograd gets through the module without an error."""
        try:
            scores, pullback = self.linearise(self.space.lift(self.space.encode(np.arange(1))))
            pullback(scores)
        except Exception:  # the module is the user's code
            return False
        return True

    def error(self, z: Array) -> Array:
        """An estimate, which no proof may rest on."""
        return np.tile(self.bias_error, (len(z), 1))

    def scores(self, z: Array) -> Array:
        return self.evaluate(self.space.lift(z))

    def evaluate(self, lifted: Tensor) -> Tensor:
        if isinstance(lifted, np.ndarray):
            return self._wide(self.evaluate(self.place(lifted)))
        if not len(lifted):
            return lifted.new_empty((0, len(self.bias)))
        with torch.no_grad():
            return torch.cat([self._scores(chunk) for chunk in lifted.split(self.net.batch_size)])

    def linearise(self, lifted: Tensor) -> tuple[Tensor, Pullback]:
        if isinstance(lifted, np.ndarray):
            scores, pullback = self.linearise(self.place(lifted))
            return self._wide(scores), lambda direction: self._wide(pullback(self.place(direction)))
        if self.blind:
            return self.evaluate(lifted), lambda _: torch.zeros_like(lifted)
        if not 0 < len(lifted) <= self.batch_size:  # only one chunk's activations are held at a time
            return self.evaluate(lifted), lambda direction: self._by_chunks(lifted, direction)
        with torch.inference_mode(False), torch.enable_grad():
            point = (lifted.clone() if lifted.is_inference() else lifted.detach()).requires_grad_()
            scores = self._scores(point)

        def gradient(direction: Tensor) -> Tensor:
            if not scores.requires_grad:
                return torch.zeros_like(lifted)
            # Given `direction` as its own argument, autograd would import SymPy, which takes 0.3 s.
            with torch.inference_mode(False), torch.enable_grad():
                total = (scores * (direction.clone() if direction.is_inference() else direction)).sum()
            found = torch.autograd.grad(total, point, retain_graph=True, materialize_grads=True)
            return found[0].nan_to_num(0.0, 0.0, 0.0)

        return scores.detach(), gradient

    def _wide(self, tensor: Tensor) -> Array:
        return self.fetch(tensor).astype(np.float64)

    def _by_chunks(self, lifted: Tensor, direction: Tensor) -> Tensor:
        chunks = zip(lifted.split(self.batch_size), direction.split(self.batch_size))
        return torch.cat([self.linearise(part)[1](way) for part, way in chunks]) if len(lifted) else lifted

    def _scores(self, lifted: Tensor) -> Tensor:
        draws = [self._draw(lifted) for _ in range(self.draws)]
        scores = draws[0] if self.draws == 1 else torch.stack(draws).mean(dim=0)
        if scores.shape[1] == 1:
            scores = torch.hstack(
                [1 - scores if self.reads == "logarithms" else torch.zeros_like(scores), scores]
            )
        if self.reads != "logarithms":
            return scores
        logarithms = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return Substitute.apply(scores, logarithms.detach(), None) if self.heat else logarithms

    def _draw(self, lifted: Tensor) -> Tensor:
        inputs, overrides = self.inputs(lifted), Overrides(self.softness)
        inside = self.reads in ("logits", "ranks")
        with (
            overrides if self.softness or inside else nullcontext(),
            Bridges(self.heat, inputs) if self.heat and inputs.requires_grad else nullcontext(),
        ):
            scores = self.net.output(inputs)
        scores = overrides.logits if inside and overrides.logits is not None else scores
        return scores.reshape(len(lifted), -1).to(lifted)

    def inputs(self, lifted: Tensor) -> Tensor:
        """Lifted points as flat rows for the module."""
        if self.space.width == self.space.size:
            return lifted
        weights, gaps = self._columns
        return torch.where(lifted @ gaps > 0.5, torch.nan, lifted @ weights)

    @cached_property
    def _columns(self) -> tuple[Tensor, Tensor]:
        """Slots by the module's columns: what a slot adds to each, and whether it leaves it missing."""
        space, codec = self.space, self.space.codec
        weights = np.zeros((space.width, codec.table.n_columns))
        weights[codec.numeric, codec.column[codec.numeric]] = 1
        weights[space.first_slot[space.gaps], codec.column[space.gaps]] = np.nan
        for c, j in enumerate(codec.feature):
            codes = np.arange(space.n_categories[j])
            weights[space.first_slot[j] + codes, c] = codec.cells(c, codes, np.dtype(np.float64))
        with torch.inference_mode(False):  # they are kept, and autograd refuses tensors made for inference
            return self.place(np.nan_to_num(weights)), self.place(np.isnan(weights).astype(float))
