"""Label-only search against ART's HopSkipJump: the median distance that each reaches, and the queries it takes.

    python benchmarks/queries.py DATA_FOLDER [--rows 20] [--data spambase]

DATA_FOLDER holds spambase.csv.gz, phishing_url.csv.gz and pdf_contagio.csv.gz, in subfolders or not. ART must be
importable. It runs with its default settings, and is credited with the nearest evasion among all its queries.
Both attacks know the bounds and the predictions for the audited rows, and start from the nearest of another class.
"""

import argparse
import warnings
from contextlib import suppress

import numpy as np
from art.attacks.evasion import HopSkipJump as PeerHopSkipJump
from art.estimators.classification import BlackBoxClassifier
from common import LABELS, print_row, scaled_split, timed
from sklearn.neural_network import MLPClassifier
from xgboost import XGBClassifier

import sapper
from sapper.attacks.query import HopSkipJump

NORMS = {"l2": 2, "linf": np.inf}
#: sapper gets these shares of the queries that ART used on its most frugal row.
SHARES = (2, 10, 50)
#: ART needs about 25,000 queries. On a tree model its step halving can go on for ever; such rows are left out.
ENDLESS = 27_000


def models():
    return {
        "XGBoost": XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1, random_state=0),
        "MLP": MLPClassifier((64,), max_iter=60, random_state=0),
    }


def peer(model, X, order):
    """ART's least distance and its queries, for each row."""
    labels, distances, counts = model.predict(X), np.full(len(X), np.inf), np.zeros(len(X), dtype=int)
    for i, x in enumerate(X):

        def predict(Z, i=i, x=x):
            predicted = model.predict(Z)
            counts[i] += len(Z)
            if counts[i] > ENDLESS:
                raise TimeoutError
            found = np.linalg.norm(Z[predicted != labels[i]] - x, order, axis=1)
            distances[i] = min(distances[i], found.min(initial=np.inf))
            return np.eye(2)[predicted]

        others = X[labels != labels[i]]
        start = others[[np.linalg.norm(others - x, order, axis=1).argmin()]]
        victim = BlackBoxClassifier(predict, x.shape, 2, clip_values=(0, 1))
        attack = PeerHopSkipJump(victim, norm=order, batch_size=10_000, verbose=False)
        with suppress(TimeoutError):
            attack.generate(x[None], x_adv_init=start)
    return distances, counts


def ours(model, X, norm, queries):
    threat = sapper.Threat(norm, bounds=(0, 1), access="labels", queries=queries)
    return sapper.audit(
        lambda Z: model.predict(Z), X, None, threat, methods=[HopSkipJump()], time_limit=None, n_jobs=1
    ).upper


def compare(model, X, norm):
    (distances, counts), seconds = timed(peer, model, X, NORMS[norm])
    kept = counts <= ENDLESS
    theirs = np.median(distances[kept])
    cells = [kept.sum(), f"{counts.min():,}", f"{theirs:.3g}", f"{seconds / len(X):.2f}"]
    for share in SHARES:
        upper, seconds = timed(ours, model, X, norm, int(counts.min()) // share)
        cells.append(f"{np.median(upper[kept]) / theirs:.3f}")
        if share == SHARES[0]:
            cells.append(f"{seconds / len(X):.2f}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--data", choices=LABELS, action="append")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    np.random.seed(0)  # noqa: NPY002 (ART draws from the global state)
    head = ["Data", "Model", "Norm", "Rows", "ART queries", "ART median", "ART s/row"]
    head += [f"Ratio at 1/{SHARES[0]}", "s/row", *(f"Ratio at 1/{share}" for share in SHARES[1:])]
    print_row(head, head=True)
    for name in arguments.data or LABELS:
        train, test, y, _ = scaled_split(arguments.folder, name)
        X = test[: arguments.rows].astype(np.float32)  # ART works in float32
        for kind, model in models().items():
            model.fit(train.astype(np.float32), y)
            for norm in NORMS:
                print_row([name, kind, norm, *compare(model, X, norm)])


if __name__ == "__main__":
    main()
