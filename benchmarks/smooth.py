"""Least-cost evasion of an RBF SVM and a perceptron, beside ART's HopSkipJump at its defaults.

    python benchmarks/smooth.py DATA_FOLDER [--rows 100] [--steps 50] [--data spambase]

DATA_FOLDER holds spambase.csv.gz and pdf_contagio.csv.gz, at any depth. ART must be importable. Both attack the same
correctly predicted test rows within [0, 1], on one thread, and a point counts only if the model's own `predict`
changes. sapper is timed as the whole `audit` call, with its default plan. It reads the model's weights, while
HopSkipJump only queries it: ART has no gradients for a pipeline or an `MLPClassifier`. Its own random starts fail
on many rows, so it runs again from the nearest row of the other class. Medians are over the rows that it evades.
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
HEAD = ["Data", "Model", "Norm", "sapper ms/row", "with proofs", "Median lower/upper"]
HEAD += ["ART from random starts: rows evaded", "slower by", "sapper's median smaller by"]
HEAD += ["ART given a start: rows evaded", "slower by", "sapper's median smaller by"]


def models():
    return {"Scaler + RBF SVC": make_pipeline(StandardScaler(), SVC()), "MLP": MLPClassifier(random_state=0)}


def distances(model, X, Z, norm):
    valid = (model.predict(Z) != model.predict(X)) & ((Z >= 0) & (Z <= 1)).all(axis=1)
    return np.where(valid, np.linalg.norm(Z - X, NORMS[norm], axis=1), np.inf)


def compare(model, X, y, norm, steps):
    threat = sapper.Threat(norm=norm, bounds=(0, 1))
    (_, quick_seconds), (proved, seconds) = (
        timed(sapper.audit, model, X, y, threat, certify=certify, n_jobs=1) for certify in (False, True)
    )
    ours = distances(model, X, proved.adversarial, norm)
    assert np.isfinite(ours).all(), "sapper left a row standing"
    cells = [f"{1000 * total / len(X):.2f}" for total in (quick_seconds, seconds)]
    cells.append(f"{np.median(proved.lower / proved.upper):.2f}")
    attack = HopSkipJump(
        SklearnClassifier(model, clip_values=(0, 1)), norm=NORMS[norm], max_iter=steps, verbose=False
    )
    gaps = np.linalg.norm(X[:, None] - X, NORMS[norm], axis=2)
    for start in ({}, {"x_adv_init": X[np.where(y[:, None] != y, gaps, np.inf).argmin(axis=1)]}):
        found, peer_seconds = timed(attack.generate, X, **start)
        theirs = distances(model, X, found, norm)
        assert (proved.lower <= theirs).all(), "an attack got inside a proved bound"
        both = np.isfinite(theirs)
        smaller = 1 - np.median(ours[both]) / np.median(theirs[both])
        cells += [f"{both.sum()} of {len(X)}", f"{peer_seconds / seconds:.0f}x", f"{smaller:.0%}"]
    return cells


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_folder")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--steps", type=int, default=50, help="HopSkipJump's max_iter; 50 is its default")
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
                print_row(
                    [name, kind, norm, *compare(model, test[right], test_y[right], norm, options.steps)]
                )


if __name__ == "__main__":
    main()
