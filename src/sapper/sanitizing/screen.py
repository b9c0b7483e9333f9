"""The default defence, as an estimator."""

from typing import Any

import numpy as np

from sapper._types import Array
from sapper.sanitizing.base import TrustingSanitizer, lowest, removable
from sapper.sanitizing.inquiry import KINDS, investigate
from sapper.sanitizing.training import Training

#: Fewer rows than this show nothing about one another.
_FEWEST = 10


class Screen(TrustingSanitizer):
    """Drops the rows that are likelier to be poison than clean, and fits `estimator` on the rest.

    Trimming by loss is captured by poison that comes in bulk, since the model learns to fit it. So this starts without
    the rows that lie far out or in clumps, and trims the others by models that begin too rigid to bend to them. Then
    it fits, by expectation-maximisation, a model of the clean rows and one of where the suspects gather. Each judges a
    row without having seen it. A suspect whose label fits the clean model is let back in, however odd its place.

    A rare class loses only its strays (see `sapper.sanitizing.rare`) and clumps that do not fit. In regression, a
    suspect stays if the rows of its kind miss by as much on both sides.

    There is no guarantee. A region whose labels were all changed looks like a region that differs by right, and
    `trusted` rows in it are the only remedy. The start allows for poison in up to about a quarter of the rows.

    Args:
        estimator: A classifier, a regressor or a pipeline. It is cloned.
        contamination: The largest share of the rows that may be dropped. It has no part in the scores.
        random_state: A whole number that seeds the sample and the folds, and the estimator if it has no seed.

    Attributes:
        estimator_, inlier_mask_: As in `Sanitizer`.
        scores_: Roughly the log-odds that each row is poison. Rows above 0 are dropped, the highest first.
        expected_: The label that the model of the clean rows gives each row.
        evidence_: What tells against each row, if its score is above 0: its ``"label"`` alone, or that and a
            ``"group"`` of like suspects, lying ``"far"`` out, or lying in a ``"clump"``.
    """

    def __init__(self, estimator: Any, contamination: float = 0.2, *, random_state: int = 0) -> None:
        self.estimator, self.contamination, self.random_state = estimator, contamination, random_state

    def _judge(self, training: Training, trusted: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        n = len(training) - training.n_guides
        keep = n - removable(self.contamination, n)
        scores, expected, kind = np.zeros(n), training.label[:n], np.zeros(n, dtype=int)
        if len(training) >= _FEWEST and np.ptp(training.label):
            scores, expected, kind = (
                column[:n] for column in vars(investigate(training, trusted, rng)).values()
            )
        scores = np.where(trusted[:n], np.minimum(scores, 0), scores)
        self.expected_ = expected if training.classes is None else training.classes[expected]
        self.evidence_ = np.array([*KINDS, ""], dtype=object)[np.where(scores > 0, kind, -1)]
        return scores, (scores <= 0) | lowest(scores, keep)
