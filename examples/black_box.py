"""Audit a spam filter that can only be queried, and see what scores and more queries are worth to an adversary."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

import sapper
from sapper.attacks import GradientEstimation, HopSkipJump, SquareSearch
from sapper.datasets import load_spambase

X, y = load_spambase()
train, test, y_train, y_test = train_test_split(X, y, test_size=60, random_state=0)
model = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(train, y_train)


def service(rows):
    """All that the adversary can reach."""
    return model.predict_proba(rows)


threat = sapper.Threat(norm="l2", weights="std", bounds=(0, None), source=[1])
searches = {"labels": [HopSkipJump()], "scores": [GradientEstimation(share=0.5), SquareSearch()]}
for access, methods in searches.items():
    for queries in (100, 1000):
        result = sapper.audit(
            service, test, y_test, threat.replace(access=access, queries=queries), methods=methods
        )
        evaded = result.status == "evaded"
        print(
            f"{access}, {queries:>4} queries a row: {evaded.sum()} spam messages get through, "
            f"at a median cost of {np.median(result.upper[evaded]):.2f} standard deviations"
        )
