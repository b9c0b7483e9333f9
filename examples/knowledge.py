"""What is secrecy worth? Audit a spam filter against adversaries who know less and less of it."""

import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sapper

X, y = sapper.datasets.load_spambase()
X = X.filter(like="word_freq").drop_duplicates()
own, proxy, audited = np.split(np.random.default_rng(0).permutation(X.index), [2000, 2400])
spam = audited[y[audited] == 1][:50]
model = make_pipeline(
    StandardScaler(), MLPClassifier((16,), early_stopping=True, learning_rate_init=0.01, random_state=0)
)
model.fit(X.loc[own], y[own])

threat = sapper.Threat(norm="l1", bounds=(0, 100), queries=300, access="scores")
comparison = sapper.compare_knowledge(model, X.loc[spam], y[spam], threat, proxy=(X.loc[proxy], y[proxy]))
print(comparison.to_frame(budget=1))
comparison.plot().figure.savefig("knowledge.png")
