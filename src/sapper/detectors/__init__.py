"""Anomaly detectors from the literature on attacks, as scikit-learn estimators: -1 is an anomaly, 1 is normal."""

from sapper.detectors.centroid import CentroidDetector
from sapper.detectors.ngram import NGramDetector
from sapper.detectors.pca import PCADetector

__all__ = ["CentroidDetector", "NGramDetector", "PCADetector"]
