"""The core of support vector machines with the Gaussian (RBF) kernel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sapper._types import Array
from sapper.models.encoder import Affine
from sapper.models.smooth import Pullback, Smooth
from sapper.threat.space import EPS64
from sapper.threat.table import row_blocks

_FLOOR = -600.0  # a kernel value below exp(this) counts as that: subnormal numbers are slow


@dataclass(frozen=True, kw_only=True)
class Radial(Smooth):
    """``scores = exp(-|embed(lifted) - centres|**2) @ weights + bias``.

    Attributes:
        embedding: The encoder, with the kernel's width folded in and the origin amid the centres.
        embedding_error: The rounding error of each embedded coordinate, as a map of the slots' sizes.
    """

    embedding: Affine
    embedding_error: Affine
    centres: Array
    weights: Array

    @property
    def width(self) -> int:
        return super().width + len(self.centres)

    @cached_property
    def landmarks(self) -> Array:
        """The centres in the user's units: exactly so if the encoder keeps features apart."""
        lengths = self.embedding.matrix.power(2).sum(axis=1)
        lifted = self.pull(self.centres - self.embedding.offset) / np.where(lengths > 0, lengths, np.nan)
        return lifted[:, : self.space.size]

    def embed(self, lifted: Array) -> Array:
        return (self._transposed @ lifted.T).T + self.embedding.offset

    def pull(self, gradient: Array) -> Array:
        """Gradients over embedded points, along the last axis, as gradients over lifted points."""
        flat = (self.embedding.matrix @ gradient.reshape(-1, gradient.shape[-1]).T).T
        return np.ascontiguousarray(flat).reshape(*gradient.shape[:-1], flat.shape[1])

    def exponents(self, embedded: Array) -> Array:
        """Minus the squared distance from each embedded point to each centre."""
        squares = (embedded**2).sum(axis=1)
        return np.column_stack([embedded, squares, np.ones(len(embedded))]) @ self._expansion

    def kernel(self, embedded: Array) -> Array:
        exponents = self.exponents(embedded)
        return np.exp(np.clip(exponents, _FLOOR, 0, out=exponents), out=exponents)

    def linearise(self, lifted: Array) -> tuple[Array, Pullback]:
        embedded = self.embed(lifted)
        kernel = self.kernel(embedded)

        def pullback(direction: Array) -> Array:
            terms = direction @ self.weights.T
            terms *= kernel
            return self.pull(2 * (terms @ self.centres - terms.sum(axis=1, keepdims=True) * embedded))

        return kernel @ self.weights + self.bias, pullback

    def error(self, z: Array) -> Array:
        lifted = self.space.lift(z)
        return self.error_within(np.abs(lifted), np.linalg.norm(self.embed(lifted), axis=1))

    def error_within(self, size: Array, length: Array) -> Array:
        """`error` for all points whose slots are at most `size` and whose embedding is at most `length` long."""
        shift = np.linalg.norm(size @ self.embedding_error.matrix + self.embedding_error.offset, axis=1)
        # No kernel value changes faster than its argument.
        return np.outer(shift + self.kernel_error(length), np.abs(self.weights).sum(axis=0)) + self.bias_error

    @cached_property
    def gram(self) -> tuple[Array, Array]:
        """The inner products of the scores, less `bias`, in the kernel's Hilbert space; and their rounding error."""
        blocks = row_blocks(len(self.centres), len(self.centres))
        products = np.vstack([self.kernel(self.centres[rows]) @ self.weights for rows in blocks])
        total = np.abs(self.weights).sum(axis=0)
        return self.weights.T @ products, np.outer(total, total) * self.kernel_error(self.radius)

    def kernel_error(self, length: Array | float) -> Array:
        """The error of a kernel value, through its expanded square and the sum that it enters."""
        count, dimension = self.centres.shape
        return 2 * EPS64 * (count + dimension + 8) * np.square(1 + length + self.radius)

    @cached_property
    def radius(self) -> float:
        return float(np.linalg.norm(self.centres, axis=1).max())

    @cached_property
    def _expansion(self) -> Array:
        return np.vstack([2 * self.centres.T, -np.ones(len(self.centres)), -(self.centres**2).sum(axis=1)])

    @cached_property
    def _transposed(self) -> sparse.csr_array:
        return sparse.csr_array(self.embedding.matrix.T)
