"""A rare class survives every filter, and labels that were flipped to or from it do not."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, recall_score

from sapper.sanitizing import (
    RONI,
    KlivansFilter,
    NeighborFilter,
    OutlierFilter,
    Screen,
    Sever,
    SourceFilter,
    Subsampled,
    Trimmed,
    inquiry,
    rare,
)

LEARNER = LogisticRegression()
BOOSTER = HistGradientBoostingClassifier(learning_rate=0.3, max_iter=8, max_leaf_nodes=6, max_bins=32)
#: Each filter, and the most that it may take from a clean rare class.
FILTERS = {
    "Screen": (Screen(LEARNER), 0.02),
    "NeighborFilter": (NeighborFilter(LEARNER), 0.02),
    "Subsampled": (Subsampled(LEARNER, n_draws=10), 0.11),
    "Sever": (Sever(LEARNER), 0.11),
    "Trimmed": (Trimmed(LEARNER, n_init=1), 0.21),
    "RONI": (RONI(LEARNER), 0.06),
    "OutlierFilter": (OutlierFilter(LEARNER), 0.11),
}


def fraud(n=2000, seed=0, shift=1.2, spread=1):
    """One row in 25, from the first on, is of the rare class."""
    y = np.arange(n) % 25 == 0
    X = np.random.default_rng(seed).normal(size=(n, 5))
    return np.where(y[:, None], spread * X + shift, X), y


@pytest.mark.parametrize("name", FILTERS)
def test_a_clean_rare_class_keeps_its_rows_recall_and_precision(name):
    (X, y), (X_test, y_test), (sanitizer, most) = fraud(), fraud(20_000, 1), FILTERS[name]
    model, plain = clone(sanitizer).fit(X, y), clone(LEARNER).fit(X, y)
    assert 1 - model.inlier_mask_[y].mean() <= most
    for measure, answer in ((recall_score, "predict"), (average_precision_score, "decision_function")):
        found, wanted = (measure(y_test, getattr(m, answer)(X_test)) for m in (model, plain))
        assert found > wanted - 0.03


@pytest.mark.parametrize("name", ["Screen", "NeighborFilter", "Subsampled", "Sever", "Trimmed"])
def test_flips_that_swamp_a_rare_class_are_caught(name):
    (X, y), (sanitizer, most) = fraud(), FILTERS[name]
    flipped = np.arange(len(y)) % 25 == 1
    kept = clone(sanitizer).fit(X, y | flipped).inlier_mask_
    assert kept[flipped].mean() < 0.3
    assert 1 - kept[y].mean() < most + 0.08


@pytest.mark.parametrize("name", ["Screen", "NeighborFilter", "Trimmed"])
def test_flips_out_of_a_rare_class_are_caught(name):
    X, y = fraud(shift=2.5)
    flipped = np.arange(len(y)) % 200 == 0
    assert clone(FILTERS[name][0]).fit(X, y ^ flipped).inlier_mask_[flipped].mean() < 0.35


@pytest.mark.parametrize("learner", [LEARNER, BOOSTER], ids=["linear", "booster"])
def test_a_rare_class_that_is_wider_or_of_two_kinds_is_kept(learner):
    X, y = fraud(3000, shift=0.8, spread=2)
    assert Screen(learner).fit(X, y).inlier_mask_[y].mean() > 0.95
    X, y = fraud(3000, shift=1.5)
    X[::75] *= -1
    assert Screen(learner).fit(X, y).inlier_mask_[y].mean() > 0.9


def test_a_clump_with_the_rare_label_is_removed():
    X, y = fraud()
    clump = np.arange(len(y)) % 50 == 1
    X[clump] = 0.05 * X[clump] - 1.8
    kept = Screen(LEARNER).fit(X, y | clump).inlier_mask_
    assert not kept[clump].any()
    assert kept[y].mean() > 0.95


def test_strays_are_found_beyond_the_samples(monkeypatch):
    monkeypatch.setattr(inquiry, "_SAMPLE", 1000)
    monkeypatch.setattr(rare, "_OTHERS", 1000)
    X, y = fraud(4000)
    flipped = np.arange(len(y)) % 25 == 1
    for sanitizer in (Screen(LEARNER), NeighborFilter(LEARNER)):
        kept = sanitizer.fit(X, y | flipped).inlier_mask_
        assert kept[flipped].mean() < 0.3
        assert kept[y].mean() > 0.9


def test_klivans_keeps_a_rare_class_that_lies_far_out_but_not_its_outliers():
    X, y = fraud(shift=8)
    X[:100:25] *= 50
    assert np.flatnonzero(~KlivansFilter(LEARNER).fit(X, y).inlier_mask_).tolist() == [0, 25, 50, 75]


def test_a_source_is_dropped_for_flips_and_not_for_holding_the_rare_class():
    X, y = fraud()
    sources = np.where(np.arange(len(y)) % 50 == 0, 0, np.arange(len(y)) % 7)
    assert SourceFilter(LEARNER).fit(X, y, sources).inlier_mask_.all()
    flipped = (sources == 3) & (np.arange(len(y)) % 3 == 0)
    assert np.array_equal(SourceFilter(LEARNER).fit(X, y | flipped, sources).inlier_mask_, sources != 3)
