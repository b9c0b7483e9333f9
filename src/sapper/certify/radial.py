"""Lower bounds for support vector machines with the Gaussian kernel."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import gammainc

from sapper._types import Array
from sapper.certify.ball import SAFE, Ball
from sapper.certify.lines import enclose
from sapper.certify.region import Differences, dot
from sapper.certify.relaxation import Relaxation, prove_by_relaxation
from sapper.models.activations import ACTIVATIONS
from sapper.models.radial import Radial
from sapper.problem.batch import Batch
from sapper.problem.problem import Problem

_MOST_WORK = 10**8  # multiplications per row that the second-order term may take


@dataclass(frozen=True)
class RadialBound:
    """Prove a least cost of evasion for an RBF kernel machine, by the better of two linear bounds on a ball.

    One expands a margin to second order in the kernel's Hilbert space and bounds the rest by its norm there, which
    suits wide kernels whose terms cancel. The other encloses each support vector's term between two lines, as
    `Crown` does for units, which suits narrow kernels.

    The bound holds for the user's model with its rounding, under all of the threat but its relations.
    """

    def unsupported(self, problem: Problem) -> str | None:
        if not isinstance(problem.core, Radial):
            return "the model is not an RBF kernel machine"
        return None if problem.certify else "certify is off"

    def run(self, batch: Batch, rng: np.random.Generator) -> None:
        core = batch.problem.core
        assert isinstance(core, Radial)
        prove_by_relaxation(batch, relaxation(core), 4 * core.width)


def relaxation(core: Radial) -> Relaxation:
    return partial(_Expansion, core, squared_lengths(core), core.pull(core.centres))


def squared_lengths(core: Radial) -> Array:
    """Weights per slot such that ``change**2 @ weights`` is at least the squared length of the embedded change."""
    space, matrix = core.space, core.embedding.matrix
    # The changes of a feature's category slots add up to 0, so the mean of their rows does not count.
    feature = space.slot_feature
    coded = space.categorical[feature] & (np.arange(len(feature)) >= space.size)
    owner = sparse.diags_array(coded / np.sqrt(np.maximum(space.n_categories[feature], 1))) @ space.slot_owner
    moves = space.mutable[feature] & (coded | (np.arange(len(feature)) < space.size))
    matrix = sparse.csr_array(sparse.diags_array(moves * 1.0) @ (matrix - owner @ (owner.T @ matrix)))
    weights = matrix.power(2).sum(axis=1)
    # Slots that share encoded columns can reinforce each other.
    group = connected_components(sparse.block_array([[None, matrix], [matrix.T, None]]))[1][: len(feature)]
    for label in np.flatnonzero(np.bincount(group[weights > 0]) > 1):
        slots = np.flatnonzero((group == label) & (weights > 0))
        block = matrix[slots]
        directions = block[:, np.unique(block.indices)].toarray() / np.sqrt(weights[slots, None])
        weights[slots] *= np.linalg.norm(directions, 2) ** 2
    return SAFE * weights


class _Expansion:
    """Margins around embedded rows `u`. A change `d` of `u` has the squared length `t`.

    A margin is ``f + constant``, where `f` is a weighted sum of kernels. In the kernel's Hilbert space the terms of
    ``exp(t) f(u + d) = value + gradient @ d + d @ H @ d + ...`` are orthogonal, so what the known ones leave of the
    norm of `f` bounds all the others.

    Attributes:
        stretch: See `squared_lengths`.
        centres: Each centre's dot product with `d`, as slopes over slots.
        bend: The greatest eigenvalue of `H`; infinite where `H` is too large to form.
        rest: The norm of the terms after the gradient, and of those after `H`.
    """

    def __init__(
        self, core: Radial, stretch: Array, centres: Array, lifted: Array, pairs: Differences, offset: Array
    ) -> None:
        sums = pairs.weights(len(core.bias))
        self.core, self.stretch, self.centres, self.sums = core, stretch, centres, sums
        self.embedded, self.constant = core.embed(lifted), sums @ core.bias + offset
        self.exponents, self.weights = core.exponents(self.embedded), np.tensordot(sums, core.weights, (2, 1))
        terms = self.weights * np.exp(self.exponents)[:, None]
        self.value, gradient = terms.sum(axis=2), self._gradient(terms, self.embedded)
        self.slopes = core.pull(gradient)

        total, (gram, gram_error) = np.abs(sums) @ np.abs(core.weights).sum(axis=0), core.gram
        error = total * self._error(slice(None), 0)[:, None]
        products = (sums @ gram) * sums + (np.abs(sums) @ gram_error) * np.abs(sums)
        norm = products.sum(axis=2) + 16 * total * error
        first = norm - self.value**2 - (gradient**2).sum(axis=2) / 2
        bend, squares = self._second_order(terms)
        self.bend, self.rest = bend + error, np.sqrt([first, first - squares / 2])

    def __call__(self, rows: Array, ball: Ball, deadline: float) -> list[tuple[Array, Array | None]]:
        core, t = self.core, ball.most_squares(self.stretch)
        length = np.linalg.norm(self.embedded[rows], axis=1) + np.sqrt(t)
        own = self._error(rows, np.sqrt(t))[:, None]
        error = core.error_within(ball.size, length) + own * np.abs(core.weights).sum(axis=0)
        constant = self.constant[rows] + dot(np.abs(self.sums[rows]), error)
        value, slopes = self._term_by_term(rows, ball, t[:, None], own)
        return [
            (self._in_hilbert_space(rows, t[:, None], constant), self.slopes[rows]),
            (value + constant, slopes),
        ]

    def _in_hilbert_space(self, rows: Array, t: Array, constant: Array) -> Array:
        """The value of a bound on the margins times ``exp(t)``, for changes up to `t`."""
        after_gradient, after_bend = (
            self.rest[k, rows] * np.exp(t) * np.sqrt(gammainc(k + 2, 2 * t)) for k in (0, 1)
        )
        far = np.fmin(after_gradient, self.bend[rows] * t + after_bend)
        # Each choice is convex in t, once a negative constant * exp(t) gives way to its tangent, so it peaks at an end.
        far += constant * np.where(constant < 0, 1 + t, np.exp(t))
        return self.value[rows] + np.maximum(constant, far)

    def _term_by_term(self, rows: Array, ball: Ball, t: Array, error: Array) -> tuple[Array, Array]:
        """A bound on `f`. Each exponent changes by ``2 (centre - u) @ d - t``, and `exp` lies between two lines."""
        embedded, exponents = self.embedded[rows], self.exponents[rows]
        reach, distance = np.sqrt(t), np.sqrt(np.maximum(-exponents, 0) + error)
        falls, rises = ball.swing(self.centres)
        own_falls, own_rises = ball.swing(self.core.pull(embedded)[:, None])
        low = exponents - 2 * np.fmin(falls + own_rises, distance * reach) - t
        high = exponents + np.fmin(
            2 * (rises + own_falls), distance**2 - np.maximum(distance - reach, 0) ** 2
        )
        value, terms = enclose(ACTIVATIONS["exp"], low - error, high + error).above(self.weights[rows])
        value += dot(terms, exponents) + np.maximum(-terms.sum(axis=2), 0) * t
        return value, self.core.pull(self._gradient(terms, embedded))

    def _gradient(self, terms: Array, embedded: Array) -> Array:
        """The gradient of weighted sums of the exponents."""
        pulls = np.tensordot(terms, self.core.centres, (2, 0))
        return 2 * (pulls - terms.sum(axis=2, keepdims=True) * embedded[:, None])

    def _second_order(self, terms: Array) -> tuple[Array, Array]:
        """The greatest eigenvalue of each `H`, and the sum of its squared entries."""
        count, dimension = self.core.centres.shape
        if (
            terms.shape[1] * (count + 8 * dimension) * dimension**2 > _MOST_WORK
            or not np.isfinite(terms).all()
        ):
            return np.full(terms.shape[:2], np.inf), np.zeros(terms.shape[:2])
        gaps = (self.core.centres - u for u in self.embedded)
        eigenvalues = np.array(
            [np.linalg.eigvalsh([(gap.T * (2 * w)) @ gap for w in own]) for gap, own in zip(gaps, terms)]
        )
        return eigenvalues[:, :, -1], (eigenvalues**2).sum(axis=2)

    def _error(self, rows: Array | slice, reach: Array | float) -> Array:
        """How far rounding here can take a kernel value or its expansion, for changes of length `reach`."""
        return 4 * self.core.kernel_error(np.linalg.norm(self.embedded[rows], axis=1) + reach) * (1 + reach)
