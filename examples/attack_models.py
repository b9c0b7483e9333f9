"""One spam filter against the adversaries of Vorobeychik and Kantarcioglu's section 4.3.1."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import sapper

rng = np.random.default_rng(0)
spamminess = {
    "cash": 2.0,
    "money": 0.6,
    "funds": -0.3,
    "free": 1.6,
    "gratis": 0.2,
    "winner": 1.8,
    "meeting": -2.0,
}
X = pd.DataFrame(rng.random((600, len(spamminess))) < 0.35, columns=list(spamminess)).astype(float)
y = np.where(X @ pd.Series(spamminess) + rng.normal(0, 0.5, len(X)) > 1.5, "spam", "ham")
model = LogisticRegression().fit(X, y)

shares = sapper.Threat("l2", bounds=(0, 1), source=["spam"])
words = shares.replace(norm="l0", integer=list(X))
# What it costs to make a message: each word that sells and is left out loses some of its worth.
worth = {"cash": -3, "money": -2, "funds": -1, "free": -2, "gratis": -1, "winner": -4, "meeting": 2}
threats = {
    "least cost": shares,
    "with a margin of 2": shares.replace(margin=2),
    "least score within 0.8": shares.replace(objective="least-score", budget=0.8),
    "score plus 4 x squared cost": shares.replace(objective="trade-off", trade_off=4),
    "free-range, 20%": shares.replace(free_range=0.2),
    "restrained, towards ham": shares.replace(towards=X[y == "ham"].mean(), c_delta=0.5),
    "one word changed": words.replace(budget=1),
    "one word deleted": words.replace(budget=1, zero_only=True),
    "synonyms alone": words.replace(budget=0, substitutes=[["cash", "money", "funds"], ["free", "gratis"]]),
    "separable cost": words.replace(norm="l1", cost_after=worth),
}

lines = {}
for name, threat in threats.items():
    result = sapper.audit(model, X[:150], y[:150], threat)
    evaded = result.status == "evaded"
    proved, at_most = result.robust_accuracy()
    lines[name] = {
        "proved safe": proved,
        "safe at most": at_most,
        "cheapest": np.median(result.upper[evaded]),
        "spent": np.median(result.spent[evaded]),
        "P(spam) after": np.median(model.predict_proba(result.adversarial[evaded])[:, 1]),
    }
print("Shares of the spam, then medians over the evasions:")
print(pd.DataFrame(lines).T.round(2).to_string())
