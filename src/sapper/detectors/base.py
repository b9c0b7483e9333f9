"""What the detectors share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin

from sapper._types import Array
from sapper.errors import InputError


class Detector(OutlierMixin, BaseEstimator, ABC):
    """Flags the rows whose `score_samples` is below `offset_`."""

    offset_: float

    @abstractmethod
    def score_samples(self, X: Any) -> Array:
        """A score for each row: the lower, the more abnormal."""

    def decision_function(self, X: Any) -> Array:
        """Below 0 for anomalies."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """-1 for anomalies and 1 for normal rows."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _require(
        self, name: str, expected: str, holds: Callable[[Any], bool], *, whole: bool = False
    ) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not (isinstance(value, Integral if whole else Real) and holds(value)):
            raise InputError(f"{name}: expected {expected}, got {value!r}")


class DistanceDetector(Detector):
    """Flags the rows whose distance from the normal data is `radius_` or more."""

    radius: float | None
    false_alarm_rate: float
    radius_: float

    @abstractmethod
    def squared_distance(self, X: Any) -> Array:
        """The square of each row's distance."""

    def score_samples(self, X: Any) -> Array:
        """Minus each row's distance."""
        return -np.sqrt(np.maximum(self.squared_distance(X), 0))

    def _set_radius(self, squared_limit: Callable[[], float]) -> None:
        """Take the given radius, or else one that just admits a limit on the squared distance."""
        self._require("false_alarm_rate", "a share between 0 and 1", lambda rate: 0 < rate < 1)
        if self.radius is None:
            self.radius_ = float(np.nextafter(np.sqrt(max(squared_limit(), 0)), np.inf))
        else:
            self._require("radius", "a number above 0, or None", lambda radius: 0 < radius < np.inf)
            self.radius_ = float(self.radius)
        self.offset_ = float(np.nextafter(-self.radius_, np.inf))  # the radius itself is flagged
