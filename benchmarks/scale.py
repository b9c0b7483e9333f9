"""Time and peak memory of whole audits as the rows grow tenfold: python benchmarks/scale.py [MODEL ...]

Each case runs in a process of its own, on generated rows of 100 features, with the default `n_jobs`.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
from common import print_row
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import sapper

LEARNERS = {
    "logistic": lambda: LogisticRegression(),
    "boosting": lambda: HistGradientBoostingClassifier(max_iter=50, max_depth=4, random_state=0),
    "network": lambda: MLPClassifier((32,), max_iter=20, tol=1, random_state=0),
}
CONTAINERS = {"array": lambda X: X, "frame": pd.DataFrame, "sparse": lambda X: sparse.csr_array(X * (X > 1))}
CASES = [
    ("logistic", "l2", "array"),
    ("logistic", "linf", "frame"),
    ("logistic", "l1", "sparse"),
    ("boosting", "linf", "array"),
    ("boosting", "l1", "frame"),
    ("network", "l2", "array"),
]


def measure(learner, norm, container, n_rows):
    X, y = make_classification(n_rows, 100, n_informative=20, random_state=0)
    X = CONTAINERS[container](X)
    model = make_pipeline(MaxAbsScaler(), LEARNERS[learner]()).fit(X[:5000], y[:5000])
    sapper.audit(model, X[:2], None, sapper.Threat(norm))
    started = time.perf_counter()
    result = sapper.audit(model, X, None, sapper.Threat(norm))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        f"{seconds:.1f} s, {peak / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MB",
        result.exact.mean(),
    )


if __name__ == "__main__":
    print_row(["Model", "Norm", "Rows as", "10,000 rows", "100,000 rows", "Closed"], head=True)
    for case in [case for case in CASES if case[0] in (sys.argv[1:] or LEARNERS)]:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = (pool.submit(measure, *case, n_rows).result() for n_rows in (10_000, 100_000))
        print_row([*case, small[0], large[0], f"{large[1]:.0%}"])
