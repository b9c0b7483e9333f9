"""Slip anomalies past a centroid detector that gives only its verdict, and compare with the closed form."""

import numpy as np
from sklearn.datasets import load_iris

import sapper
from sapper.attacks import Nelson

X, species = load_iris(return_X_y=True)
centre = X[species == 0].mean(axis=0)
radius = np.quantile(np.linalg.norm(X[species == 0] - centre, axis=1), 0.95)


def detector(rows):
    return np.where(np.linalg.norm(rows - centre, axis=1) > radius, "anomaly", "normal")


rows = X[::15]
threat = sapper.Threat(norm="l2", access="labels", source=["anomaly"])
result = sapper.audit(detector, rows, None, threat, methods=[Nelson(convex="evasions")], time_limit=None)
least = np.linalg.norm(rows - centre, axis=1) - radius
for i in np.flatnonzero(result.status == "evaded"):
    print(f"row {i}: found {result.upper[i]:.3f} in {result.queries[i]} queries; the least is {least[i]:.3f}")
