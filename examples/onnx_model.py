"""Audit a model as it is deployed: an ONNX file with one input per column. Needs skl2onnx for the export."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sapper

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "amount": rng.uniform(0, 500, 500).round().astype(np.float32),
        "attempts": rng.integers(1, 6, 500),
        "channel": rng.choice(["web", "shop", "phone"], 500),
    }
)
y = np.where(X["amount"] / 100 + X["attempts"] + 2 * (X["channel"] == "web") > 7, "fraud", "fine")
columns = make_column_transformer(
    (StandardScaler(), ["amount"]), (StandardScaler(), ["attempts"]), (OneHotEncoder(), ["channel"])
)
model = make_pipeline(columns, LogisticRegression()).fit(X, y)

threat = sapper.Threat(
    bounds={"amount": (0, 500), "attempts": (1, 5)},
    weights={"amount": 0.01},
    integer=["amount", "attempts"],
    source=["fraud"],
)
with TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    path.write_bytes(to_onnx(model, X[:1]).SerializeToString())
    deployed = sapper.audit(path, X[:40], y[:40], threat)

exact = sapper.audit(model, X[:40], y[:40], threat)
print(deployed)
print(pd.DataFrame({"ONNX file": deployed.upper, "proved on the pipeline": exact.lower}).dropna())
