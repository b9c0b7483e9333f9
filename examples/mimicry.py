"""Add-only mimicry on a generated table of PDF keyword counts.

Content can be appended to a PDF without breaking it, but not removed. So the adversary raises a flagged file's counts
to those of a clean file, and needs to know nothing of the detector.
"""

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

import sapper
from sapper.attacks import Mimicry

RATES = pd.DataFrame(
    {"clean": [40, 14, 8, 5, 3, 0.3, 0.3], "flagged": [12, 3, 1, 1, 0.3, 1.2, 0.8]},
    index=["obj", "stream", "font", "page", "image", "javascript", "action"],
)
rng = np.random.default_rng(0)


def files(kind, count):
    size = rng.lognormal(0, 0.4, (count, 1))
    return pd.DataFrame(rng.poisson(size * RATES[kind].to_numpy()), columns=RATES.index)


model = RandomForestClassifier(20, random_state=0)
model.fit(pd.concat([files("clean", 500), files("flagged", 500)]), np.repeat(["clean", "flagged"], 500))
X, y, collected = files("flagged", 100), ["flagged"] * 100, files("clean", 30)

for queries in (0, 10, 200):
    threat = sapper.Threat(increase_only=X.columns, integer=X.columns, access="labels", queries=queries)
    result = sapper.audit(model, X, y, threat, methods=[Mimicry(benign=collected)])
    added = result.upper[result.status == "evaded"]
    print(f"{queries} queries: {len(added)} of {len(X)} files evade, adding a median of {np.median(added):g}")
print(result.changes().head())
