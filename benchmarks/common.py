"""What the benchmarks share: finding data, timing on one thread, and printing a Markdown table."""

import sys
import time
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale
from threadpoolctl import threadpool_limits

#: The label column of each table that has only numeric features.
LABELS = {"spambase": "spam", "phishing_url": "status", "pdf_contagio": "malicious"}


def find(folder, name):
    """A file at any depth of a data folder."""
    return next(Path(folder).rglob(name), None) or sys.exit(f"{folder} holds no {name}")


def scaled_split(folder, name):
    """A table's rows, scaled to [0, 1], and its 0/1 labels: training rows, test rows, and the labels of each."""
    table = pd.read_csv(find(folder, f"{name}.csv.gz"))
    y = pd.factorize(table.pop(LABELS[name]), sort=True)[0]
    return train_test_split(minmax_scale(table.to_numpy(float)).clip(0, 1), y, test_size=0.2, random_state=0)


def timed(function, *arguments, **options):
    """A call's result, and the CPU seconds that it took on one thread."""
    with threadpool_limits(1):
        started = time.process_time()
        result = function(*arguments, **options)
        return result, time.process_time() - started


def print_row(cells, *, head=False):
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * head, flush=True)
