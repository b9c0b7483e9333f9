"""Tree ensembles on one thread: python benchmarks/trees.py DATA_FOLDER [linf] [milp] [closed] [published]

linf       least L-inf beside Veritas (pip install dtai-veritas)
milp       least L0, L1 and L2 beside the plain integer program
closed     the share of rows closed at one second a row
published  the verified error of breast_cancer_robust

sapper's time is the whole `audit` call, with reading the model, the parity check and the referee, after a
first call has loaded its compiled code. The peers' times leave out converting the model.
"""

import sys
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from common import find, print_row, scaled_split, timed
from plain_milp import PlainMilp
from sklearn.ensemble import RandomForestClassifier

import sapper

PUBLISHED = ["breast_cancer_robust", "breast_cancer_rf", "diabetes_rf", "ijcnn_rf", "webspam_rf"]
LEARNERS = {
    "XGBoost": lambda: xgboost.XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1),
    "LightGBM": lambda: lightgbm.LGBMClassifier(verbose=-1, n_jobs=1),
    "forest": lambda: RandomForestClassifier(100, random_state=0),
}
TRAINED = [f"{data} {learner}" for data in ("spambase", "phishing_url") for learner in LEARNERS]


def published(folder, name):
    model = xgboost.Booster({"nthread": 1}, model_file=find(folder, f"{name}.json"))
    table = pd.read_csv(find(folder, f"{name}_test.csv.gz"))
    return model, table.drop(columns="label").to_numpy(float), table["label"].to_numpy()


@cache
def case(folder, name):
    """A model, rows that it gets right, their labels, and the bounds. Spambase has 100 detected spam rows."""
    if name in PUBLISHED:
        model, X, y = published(folder, name)
        right = (model.inplace_predict(X) > 0.5) == y
        return model, X[right], y[right], (min(X.min(), 0), max(X.max(), 1))
    data, learner = name.split()
    X_train, X, y_train, y = scaled_split(folder, data)
    model = LEARNERS[learner]().fit(X_train, y_train)
    rows = np.flatnonzero((model.predict(X) == y) & ((y == 1) | (data != "spambase")))[:100]
    return model, X[rows], y[rows], (0, 1)


def ours(model, X, y, bounds, norm):
    threat = sapper.Threat(norm, bounds=bounds)
    sapper.audit(model, X[:1], y[:1], threat, time_limit=0.01)
    return timed(sapper.audit, model, X, y, threat, n_jobs=1)


def veritas_bounds(trees, X, y, width):
    """Its own bisection, asked for 1% within 2 s a row, where sapper is asked for 0.01% within 1 s."""
    from veritas import VeritasRobustnessSearch

    settings = {
        "num_steps": 20,
        "max_time": 2,
        "stop_condition": lambda low, high: low >= 0.99 * high,
        "silent": True,
    }
    sides = {0: (None, trees), 1: (trees, None)}
    return np.array(
        [VeritasRobustnessSearch(x, width, *sides[own], **settings).search()[1] for x, own in zip(X, y)]
    )


def linf(folder):
    import veritas

    print_row(["Model", "Rows", "sapper ms/row", "closed", "Veritas ms/row", "within 1%", "Ratio"], head=True)
    ratios = []
    for name in PUBLISHED + TRAINED:
        model, X, y, bounds = case(folder, name)
        result, seconds = ours(model, X, y, bounds, "linf")
        trees = veritas.get_addtree(model, silent=True)
        lower, theirs = timed(veritas_bounds, trees, X, y, bounds[1] - bounds[0])
        proved = (lower >= 0.99 * result.upper - 1e-7).sum()
        ratios.append(theirs / seconds)
        per_row = [f"{1e3 * total / len(X):.2f}" for total in (seconds, theirs)]
        print_row([name, len(X), per_row[0], result.exact.sum(), per_row[1], proved, f"{ratios[-1]:.1f}x"])
    print(f"\nGeometric mean: {np.exp(np.log(ratios).mean()):.1f}x\n")


def milp(folder, n_rows=4, patience=15):
    """The program gets `patience` seconds for each of a few rows, so a ratio with time-outs is a lower bound."""
    print_row(["Model", "Norm", "sapper ms/row", "MILP ms/row", "MILP time-outs", "Ratio"], head=True)
    for name in PUBLISHED + TRAINED[:4]:
        model, X, y, bounds = case(folder, name)
        program = PlainMilp(model, X, bounds)
        for norm in ("l0", "l1", "l2"):
            result, seconds = ours(model, X, y, bounds, norm)
            runs = [
                timed(program.solve, x, norm, patience) for x in X[: n_rows * (10 if "cancer" in name else 1)]
            ]
            for (bracket, _), lower in zip(runs, result.lower):
                assert lower <= bracket[1] * 1.001 + 1e-5, "the program found an evasion below sapper's bound"
            mine, theirs = seconds / len(X), np.mean([spent for _, spent in runs])
            late = (
                f"{sum(not np.isclose(*bracket, rtol=1e-3, atol=1e-5) for bracket, _ in runs)} of {len(runs)}"
            )
            print_row([name, norm, f"{1e3 * mine:.2f}", f"{1e3 * theirs:.0f}", late, f"{theirs / mine:.0f}x"])
    print()


def closed(folder):
    norms = ["l0", "l1", "l2", "linf"]
    print_row(["Model", *(f"{norm}: closed, ms/row" for norm in norms)], head=True)
    for name in PUBLISHED + TRAINED:
        runs = [ours(*case(folder, name), norm) for norm in norms]
        print_row(
            [name, *(f"{r.exact.mean():.0%}, {1e3 * seconds / len(r.exact):.2f}" for r, seconds in runs)]
        )
    print()


def verified_error(folder):
    model, X, y = published(folder, "breast_cancer_robust")
    proved, at_most = sapper.audit(model, X, y, sapper.Threat("linf", 0.3)).robust_accuracy()
    print(
        f"breast_cancer_robust at L-inf 0.3: error from {1 - at_most:.2f} to {1 - proved:.2f}; published 0.13\n"
    )


if __name__ == "__main__":
    parts = {"published": verified_error, "linf": linf, "milp": milp, "closed": closed}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[2:] or parts:
        parts[part](sys.argv[1])
