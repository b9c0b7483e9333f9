"""Trimmed optimisation: fit the rows with the least loss."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sapper._arguments import require_count
from sapper._types import Array
from sapper.errors import InputError
from sapper.poisoning.learner import Refused
from sapper.sanitizing.base import Sanitizer, lowest
from sapper.sanitizing.rare import Quotas
from sapper.sanitizing.training import Training


@dataclass(frozen=True)
class Trim:
    """The rows `kept`, every row's loss under their fit, the sum over those kept, and the fits that its start took."""

    kept: Array
    losses: Array
    objective: float
    n_iter: int


def trim(
    refit: Callable[[Array], Array],
    starts: Iterable[Array],
    keep: int,
    max_iter: int = 50,
    *,
    choose: Callable[[Array], Array] | None = None,
    tol: float = 0.0,
) -> Trim:
    """Choose `keep` rows whose own fit gives them the least total loss, by alternating minimisation.

    Algorithm 7.17 of Vorobeychik and Kantarcioglu (2018), with restarts. A start is left as soon as it reaches a
    choice that was seen before. The result is the best choice seen, which need not be the best there is.

    Args:
        refit: From a mask of rows to the loss of every row under the fit to those. A start on which it raises
            `Refused` is passed over, unless all are.
        starts: Masks of any size.
        choose: From the losses to a mask of `keep` rows. Default: those with the least.
        tol: A start is also left once a step changes its total by less than this share.
    """
    best, seen, refusal = None, set(), Refused("there is no start")
    for kept in starts:
        before = np.inf
        try:
            for step in range(1, max_iter + 2):
                if (key := np.packbits(kept).tobytes()) in seen:
                    break
                seen.add(key)
                losses = refit(kept)
                if kept.sum() == keep:
                    total = float(losses[kept].sum())
                    if best is None or total < best.objective:
                        best = Trim(kept, losses, total, step)
                    if abs(before - total) < tol * total:
                        break
                    before = total
                kept = choose(losses) if choose else lowest(losses, keep)
        except Refused as why:
            refusal = why
    if best is None:
        raise refusal
    return best


def random_starts(n_rows: int, least: int, count: int, rng: np.random.Generator) -> Iterator[Array]:
    """All the rows, then ``count - 1`` samples, of `least`, twice and four times as many rows in turn.

    A small sample is more often free of poison than the book's, which has as many rows as are kept (Rousseeuw and Van
    Driessen, 2006).
    """
    yield np.ones(n_rows, dtype=bool)
    for start in range(count - 1):
        yield rng.permutation(n_rows) < min(least << start % 3, max(least, n_rows // 2))


class Trimmed(Sanitizer):
    """Fits `estimator` to the share ``1 - contamination`` of the rows on which its loss is least.

    TRIM, of Liu et al. (2017) and Jagielski et al. (2018); sections 7.3 and 7.5 of Vorobeychik and Kantarcioglu (2018).
    The search is local, and restarts are compared by loss alone, without the estimator's penalty. The whole share is
    dropped even from clean rows, and poison that is easy to fit is kept: `sapper.sanitize` mends both.

    Departure: where a class is rare, the classes have `Quotas`, and less than the share may go.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The share of the rows to drop.
        loss: A function ``(model, X, y)`` that gives each row's loss. Default: squared error, or log loss.
        n_init: The starts: all the rows, and then small samples.
        max_iter: The most refits from each start.
        random_state: A whole number that seeds the samples, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: Each row's loss under the fit.
        objective_: Their sum over the rows kept.
        n_iter_: The fits that the best start took.
    """

    def __init__(
        self,
        estimator: Any,
        contamination: float = 0.2,
        *,
        loss: Callable[[Any, Any, Array], Array] | None = None,
        n_init: int = 10,
        max_iter: int = 50,
        random_state: int = 0,
    ) -> None:
        self.estimator, self.contamination, self.loss = estimator, contamination, loss
        self.n_init, self.max_iter, self.random_state = n_init, max_iter, random_state

    def _sift(self, training: Training, rng: np.random.Generator) -> tuple[Array, Array]:
        require_count(self.n_init, "n_init")
        require_count(self.max_iter, "max_iter")
        n, quotas = len(training), Quotas(training)
        keep, choose = quotas.keep(self.contamination), partial(quotas.choose, share=self.contamination)
        least = min(training.features.shape[1] + 1, keep)
        starts = random_starts(n, least, self.n_init, rng)
        best = trim(partial(self._losses, training), starts, keep, self.max_iter, choose=choose)
        self.objective_, self.n_iter_ = best.objective, best.n_iter
        return best.losses, best.kept

    def _losses(self, training: Training, rows: Array) -> Array:
        fitted = training.fit(rows)
        if self.loss is None:
            return training.losses(fitted)
        losses = np.asarray(self.loss(fitted.model, training.X, training.y), dtype=float)
        if losses.shape != (len(training),) or np.isnan(losses).any():
            raise InputError(f"loss: expected a number for each of {len(training)} rows")
        return losses
