"""Move wines out of their cluster, and into a chosen one."""

from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sapper

X = load_wine(as_frame=True).data.astype(float)
threat = sapper.Threat(norm="l2", weights="std", bounds=(0, None), immutable=["alcohol"])

for clustering in KMeans(3, random_state=0), GaussianMixture(3, random_state=0):
    model = make_pipeline(StandardScaler(), clustering).fit(X)
    for goal, target in ("any other cluster", None), ("cluster 0", 0):
        result = sapper.audit(model, X[::9], None, threat.replace(target=target), time_limit=0.1)
        print(f"{type(clustering).__name__}, into {goal}:\n  {result.verdict()}")
