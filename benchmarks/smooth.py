"""Least-cost evasion of an RBF SVM and a perceptron, beside ART's HopSkipJump at its defaults.

    python benchmarks/smooth.py DATA_FOLDER [--rows 100] [--data spambase]

DATA_FOLDER holds spambase.csv.gz and pdf_contagio.csv.gz, at any depth. ART must be importable. Both attack the same
correctly predicted test rows within [0, 1], on one thread, and a point counts only if the model's own `predict`
changes. sapper is timed as the whole `audit` call, with its default plan. It reads the model's weights, while
HopSkipJump only queries it: ART has no gradients for a pipeline or an `MLPClassifier`. Its own random starts fail
on over half of the rows of most of these models, so it starts from the nearest row of the other class.
"""

import argparse
import warnings

import numpy as np
from art.attacks.evasion import HopSkipJump
from art.estimators.classification import SklearnClassifier
from common import LABELS, print_row, scaled_split, timed
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import sapper

NORMS = {"l2": 2, "linf": np.inf}
HEAD = [
    "Data",
    "Model",
    "Norm",
    "ART evades",
    "ART median",
    "ART ms/row",
    "sapper evades",
    "Median smaller by",
]
HEAD += ["ms/row", "Speed-up", "ms/row with proofs", "Speed-up with proofs", "Median lower/upper"]


def models():
    return {"Scaler + RBF SVC": make_pipeline(StandardScaler(), SVC()), "MLP": MLPClassifier(random_state=0)}


def distances(model, X, Z, norm):
    valid = (model.predict(Z) != model.predict(X)) & ((Z >= 0) & (Z <= 1)).all(axis=1)
    return np.where(valid, np.linalg.norm(Z - X, NORMS[norm], axis=1), np.inf)


def compare(model, X, y, norm):
    attack = HopSkipJump(SklearnClassifier(model, clip_values=(0, 1)), norm=NORMS[norm], verbose=False)
    gaps = np.linalg.norm(X[:, None] - X, NORMS[norm], axis=2)
    starts = X[np.where(y[:, None] != y, gaps, np.inf).argmin(axis=1)]
    found, peer_seconds = timed(attack.generate, X, x_adv_init=starts)
    theirs = distances(model, X, found, norm)
    threat = sapper.Threat(norm=norm, bounds=(0, 1))
    (quick, quick_seconds), (proved, proved_seconds) = (
        timed(sapper.audit, model, X, y, threat, certify=certify, n_jobs=1) for certify in (False, True)
    )
    ours = distances(model, X, quick.adversarial, norm)
    assert (proved.lower <= np.minimum(ours, theirs)).all(), "an attack got inside a proved bound"
    cells = [np.isfinite(theirs).sum(), f"{np.median(theirs):.4f}", f"{1000 * peer_seconds / len(X):.0f}"]
    cells += [np.isfinite(ours).sum(), f"{1 - np.median(ours) / np.median(theirs):.0%}"]
    for seconds in (quick_seconds, proved_seconds):
        cells += [f"{1000 * seconds / len(X):.2f}", f"{peer_seconds / seconds:.0f}x"]
    return [*cells, f"{np.median(proved.lower / proved.upper):.2f}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_folder")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--data", choices=LABELS, action="append")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    np.random.seed(0)  # noqa: NPY002 (ART draws from the global state)
    print_row(HEAD, head=True)
    for name in options.data or ["spambase", "pdf_contagio"]:
        train, test, train_y, test_y = scaled_split(options.data_folder, name)
        for kind, model in models().items():
            right = np.flatnonzero(model.fit(train, train_y).predict(test) == test_y)[: options.rows]
            sapper.audit(model, test[:2])  # imports are not timed, for either side
            for norm in NORMS:
                print_row([name, kind, norm, *compare(model, test[right], test_y[right], norm)])


if __name__ == "__main__":
    main()
