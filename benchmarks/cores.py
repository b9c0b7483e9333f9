"""Wall time on one core and on two, for jobs that take about a minute on one. Run it on an idle machine.

    python benchmarks/cores.py [JOB ...] [--scale SHARE] [--threads]

Each job takes a minute and a half. `--threads` adds a column for two threads without processes, and up to a minute.
"""

import argparse
import time

import numpy as np
from common import print_row
from joblib import parallel_config
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.ensemble import GradientBoostingClassifier, IsolationForest, RandomForestClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import minmax_scale
from sklearn.tree import DecisionTreeClassifier

import sapper
from sapper import PoisonThreat, poisoning

TABLE, LABELS = sapper.datasets.load_spambase()
ORDER = np.random.default_rng(0).permutation(len(TABLE))
X, Y = minmax_scale(TABLE.to_numpy(float)).clip(0, 1)[ORDER], LABELS.to_numpy()[ORDER]


def auditing(model, threat):
    def run(size, n_jobs):
        rows = np.resize(np.arange(3000, len(X)), size)  # held-out rows, repeated as needed
        result = sapper.audit(model, X[rows], Y[rows], threat, time_limit=None, n_jobs=n_jobs)
        return np.r_[result.lower, result.upper]

    return run


def queries():
    model = GradientBoostingClassifier(n_estimators=30, random_state=0).fit(X[:3000], Y[:3000])
    threat = sapper.Threat("l2", bounds=(0, 1), access="labels", queries=5000)
    return auditing(lambda rows: model.predict(rows), threat)


def trees():
    model = RandomForestClassifier(50, random_state=0).fit(X[:3000], Y[:3000])
    return auditing(model, sapper.Threat("linf", bounds=(0, 1)))


def roni():
    def run(size, n_jobs):
        rows = np.resize(np.arange(len(X)), size)
        return sapper.sanitizing.RONI(DecisionTreeClassifier(), n_jobs=n_jobs).fit(X[rows], Y[rows]).scores_

    return run


def shadows():
    members, others = (X[:2000], Y[:2000]), (X[2000:4000], Y[2000:4000])
    model = RandomForestClassifier(random_state=0).fit(*members)

    def run(size, n_jobs):
        result = sapper.privacy.membership(model, members, others, shadows=size + size % 2, n_jobs=n_jobs)
        return list(result.attacks.values())

    return run


def repeated(size):
    """Rows and labels, repeated as needed and with a little noise."""
    rows = np.resize(np.arange(len(X)), size)
    return X[rows] + np.random.default_rng(0).normal(0, 0.01, (size, X.shape[1])), Y[rows]


def recommender():
    def run(size, n_jobs):
        rng = np.random.default_rng(0)
        user, item = np.nonzero(rng.random((size, 1000), np.float32) < np.geomspace(0.2, 0.005, 1000))
        taste = (rng.normal(0.2, 0.6, (size, 5))[user] * rng.normal(size=(1000, 5))[item]).sum(axis=1)
        ratings = sparse.csr_array((np.rint(rng.normal(3 + taste, 0.7)).clip(1, 5), (user, item)))
        learner = poisoning.AlternatingMinimization()
        return poisoning.poison_recommender(
            learner, ratings, push=500, time_limit=None, n_jobs=n_jobs
        ).curve()

    return run


def clustering():
    def run(size, n_jobs):
        learner, threat = KMeans(8, n_init=3), PoisonThreat("insert", 20)
        return sapper.poison(learner, repeated(size)[0], None, threat, time_limit=None, n_jobs=n_jobs).curve()

    return run


def detector():
    def run(size, n_jobs):
        learner, options = (
            IsolationForest(n_estimators=300, max_samples=0.5),
            {"time_limit": None, "n_jobs": n_jobs},
        )
        return sapper.poison(learner, repeated(size)[0], None, victims=X[:5] + 0.3, **options).curve()

    return run


def federation():
    learner = SGDClassifier("log_loss", max_iter=5, tol=None, learning_rate="constant", eta0=0.1)

    def run(size, n_jobs):
        rows, labels = repeated(size)
        clients = [(rows[k::20], labels[k::20]) for k in range(20)]
        options = {"test": (X, Y), "rounds": 70, "n_jobs": n_jobs}
        return poisoning.poison_federation(learner, clients, PoisonThreat(budget=3), **options).curve()

    return run


#: Each job, with a size for warming up and one for about a minute.
JOBS = {
    "queries": (queries, 8, 1100),
    "trees": (trees, 8, 32000),
    "roni": (roni, 30, 12000),
    "shadows": (shadows, 4, 500),
    "recommender": (recommender, 200, 7500),
    "clustering": (clustering, 50, 30000),
    "detector": (detector, 200, 80000),
    "federation": (federation, 200, 100000),
}


def clocked(run, size, n_jobs):
    started = time.perf_counter()
    return run(size, n_jobs), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["queries", "trees"], help=", ".join(JOBS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--threads", action="store_true")
    options = parser.parse_args()
    head = ["Job", "Size", "One core, s", "Two cores, s", "Ratio", "Same result"]
    print_row(head + ["Ratio with threads alone"] * options.threads, head=True)
    for name in options.jobs:
        make, small, usual = JOBS[name]
        run, size = make(), max(round(usual * options.scale), small)
        run(small, 1)
        (first, one), (second, two) = clocked(run, size, 1), clocked(run, size, 2)
        same = np.array_equal(first, second, equal_nan=True)
        cells = [name, f"{size:,}", f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}x", "yes" if same else "NO"]
        if options.threads:
            with parallel_config("threading"):
                cells.append(f"{one / clocked(run, size, 2)[1]:.2f}x")
        print_row(cells)


if __name__ == "__main__":
    main()
