"""What does it cost a spammer to look normal to detectors that were trained on wanted mail alone?"""

from sklearn.ensemble import IsolationForest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

import sapper
from sapper.detectors import CentroidDetector, NGramDetector, PCADetector

X, spam = sapper.datasets.load_spambase()
X = X.filter(like="word_freq")
threat = sapper.Threat(norm="l2", bounds=(0, 100))  # in percentage points of a message's words

for detector in (
    IsolationForest(n_estimators=15, max_samples=64, contamination=0.1, random_state=0),
    OneClassSVM(nu=0.1),
    CentroidDetector(false_alarm_rate=0.1),
    CentroidDetector(false_alarm_rate=0.1, kernel="rbf"),
    PCADetector(0.8, false_alarm_rate=0.1),
):
    model = make_pipeline(StandardScaler(), detector).fit(X[spam == 0][::4])
    caught = X[(spam == 1) & (model.predict(X) == -1)]
    result = sapper.audit(model, caught[:10], None, threat, time_limit=0.1)
    print(f"{detector} flags {len(caught)} of {spam.sum()} spam messages.\n  {result.verdict()}")

requests = [f"GET /shop/item/{number} HTTP/1.1" for number in range(1000)]
detector = NGramDetector(n=4).fit(requests)
for payload in ("GET /shop/item/512 HTTP/1.1", "GET /staff/holiday-rota HTTP/1.1"):
    print(
        f"{payload}: {detector.novel(payload).mean():.0%} new n-grams, label {detector.predict([payload])[0]}"
    )
