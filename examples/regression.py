"""Push three regressors' predictions away from where they are, and pull them to a target."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR

import sapper
from sapper.tasks import steer_regression

X, y = load_diabetes(return_X_y=True, as_frame=True)
means = sapper.Threat(norm="l2", weights="std", immutable=["age", "sex"])
ridge = Ridge(0.1).fit(X, y)

for model in ridge, GradientBoostingRegressor(n_estimators=30, random_state=0).fit(X, y), SVR(C=50).fit(X, y):
    away = sapper.audit(model, X[:15], None, means.replace(deviation=30), time_limit=0.1)
    towards = sapper.audit(model, X[:15], None, means.replace(target=120, deviation=5), time_limit=0.1)
    print(f"{type(model).__name__}\n  {away.verdict()}\n  {towards.verdict()}")

print("Trading the miss against the change, towards 120:")
for penalty in 1e7, 1e6, 1e5, 0:
    steered = steer_regression(X, ridge.coef_, 120, intercept=ridge.intercept_, penalty=penalty)
    miss, change = abs(steered @ ridge.coef_ + ridge.intercept_ - 120), np.linalg.norm(steered - X, axis=1)
    print(f"  penalty {penalty:g}: mean miss {miss.mean():.1f}, mean change {change.mean():.3f}")
