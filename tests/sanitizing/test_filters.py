import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, normalize, scale
from sklearn.svm import OneClassSVM
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

import sapper
from sapper import InputError
from sapper.detectors import CentroidDetector, NGramDetector
from sapper.sanitizing import (
    AveragingClassifier,
    KlivansFilter,
    Micromodels,
    NeighborFilter,
    OutlierFilter,
    PartitionEnsemble,
    RobustSubspace,
    Sever,
    SlabFilter,
    SourceFilter,
    SpectralSignatures,
    SphereFilter,
    Subsampled,
    TrimmedPCR,
)

CLASSIFIER, REGRESSOR = DecisionTreeClassifier(max_depth=3), DecisionTreeRegressor(max_depth=3)
DETECTOR = OneClassSVM(nu=0.05)
FILTERS = [
    Subsampled(CLASSIFIER, n_draws=2),
    KlivansFilter(AveragingClassifier()),
    OutlierFilter(REGRESSOR, DETECTOR),
    Micromodels(REGRESSOR, DETECTOR, n_models=1),
    SphereFilter(REGRESSOR),
    SlabFilter(AveragingClassifier()),
    NeighborFilter(REGRESSOR),
    Sever(AveragingClassifier(), n_rounds=1),
    SpectralSignatures(AveragingClassifier()),
    SourceFilter(REGRESSOR, n_splits=2, n_init=1),
]
OTHERS = [
    AveragingClassifier(),
    RobustSubspace(1, n_init=1),
    TrimmedPCR(REGRESSOR, 1, n_init=1),
    PartitionEnsemble(CLASSIFIER, 2),
    PartitionEnsemble(REGRESSOR, 2),
]


def name(estimator):
    return type(estimator).__name__


def blobs(n=300, width=5, classes=2, seed=0):
    y = np.arange(n) % classes
    return np.random.default_rng(seed).normal(size=(n, width)) + 5 * np.eye(width)[y], y


def line(n=300):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, 2))
    return X, X @ [2, -1] + rng.normal(0, 0.05, n)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("estimator", FILTERS + OTHERS, ids=name)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize("sanitizer", FILTERS, ids=name)
def test_a_frame_goes_through_a_pipeline_with_sparse_output(sanitizer):
    X, y = blobs(80, 2)
    frame = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "kind": ["rare", *"xyz" * 26, "x"]}, index=np.arange(80)[::-1]
    )
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]), remainder="passthrough"
    )
    learner = make_pipeline(steps.set_params(sparse_threshold=1), LogisticRegression())
    labels = np.array(["ham", "spam"])[y]
    model = clone(sanitizer).set_params(estimator=learner).fit(frame, labels)
    plain = clone(learner).fit(frame[model.inlier_mask_], labels[model.inlier_mask_])
    assert np.array_equal(model.decision_function(frame), plain.decision_function(frame))
    assert model.score(frame, labels) > 0.95


def test_samples_are_judged_on_the_other_rows():
    """A tree fits any sample without error, so the printed rule is no better than a random choice."""
    rng = np.random.default_rng(0)
    X, y = blobs(1400, 2)
    noisy = y[:400] ^ (np.arange(400) < 40)
    model = Subsampled(DecisionTreeClassifier(), n_draws=40, sample_size=20, refit=False).fit(X[:400], noisy)
    chosen = model.inlier_mask_
    assert chosen.sum() == 20
    assert model.errors_.min() == np.mean(model.predict(X[:400][~chosen]) != noisy[~chosen])
    samples = [rng.choice(400, 20, replace=False) for _ in range(20)]
    trees = [DecisionTreeClassifier(random_state=0).fit(X[rows], noisy[rows]) for rows in samples]
    assert all(tree.score(X[rows], noisy[rows]) == 1 for tree, rows in zip(trees, samples))
    assert 1 - model.score(X[400:], y[400:]) < np.mean([1 - t.score(X[400:], y[400:]) for t in trees]) / 2


def test_subsampling_drops_wild_regression_labels():
    X, y = line()
    y[:30] = 1e6
    assert Subsampled(LinearRegression(), n_draws=30).fit(X, y).inlier_mask_.tolist() == [0] * 30 + [1] * 270


@pytest.mark.parametrize(("container", "unit"), [(np.asarray, 1), (sparse.csr_array, 1e3)])
def test_klivans_drops_all_60_outliers_and_no_clean_row(container, unit):
    X = normalize(np.random.default_rng(0).normal(size=(1000, 100)))
    y = np.sign(X[:, 0])
    X[:35], X[35:60], y[:60] = np.eye(100)[1], np.eye(100)[2], 1  # it takes a round for each cluster
    model = KlivansFilter(AveragingClassifier()).fit(container(unit * X), y)
    assert model.inlier_mask_.tolist() == [False] * 60 + [True] * 940
    assert np.allclose(model.estimator_.coef_, unit * y[60:] @ X[60:] / 940)
    assert model.scores_[:60] == pytest.approx(100 / (10 * np.log(1000)), rel=0.02)
    assert KlivansFilter(AveragingClassifier(), 0.04).fit(X, y).inlier_mask_.sum() == 960
    assert KlivansFilter(AveragingClassifier()).fit(X[60:] + 5, y[60:]).inlier_mask_.all()


@pytest.mark.parametrize("detector", [None, LocalOutlierFactor(), CentroidDetector()], ids=name)
def test_a_detector_finds_rows_that_are_odd_for_their_class(detector):
    X, y = blobs(200, 2)
    y[:4] = 1 - y[:4]
    kept = OutlierFilter(CLASSIFIER, detector, 0.04).fit(X, y).inlier_mask_
    assert not kept[:4].any()
    assert kept.sum() >= 192


def test_micromodels_outvote_a_burst_that_one_detector_learns():
    texts = [f"GET /{page} HTTP" for page in ("index", "about") * 50]
    texts[40:50] = ["GET /zzzzzzzzzz HTTP"] * 10
    learner, y = make_pipeline(CountVectorizer(), MultinomialNB()), [0, 1] * 50
    assert OutlierFilter(learner, NGramDetector(bits=4096)).fit(texts, y).inlier_mask_.all()
    model = Micromodels(learner, NGramDetector(bits=4096), n_models=5).fit(texts, y)
    assert model.scores_.tolist() == [0] * 40 + [0.8] * 10 + [0] * 50
    assert model.inlier_mask_.sum() == 90


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_sphere_and_slab_follow_their_formulas(container):
    X, y = blobs()
    X[:10] += 30 * np.eye(5)[4]
    y[10:20] = 1 - y[10:20]
    X, trusted = scale(X), np.arange(300) >= 200
    centres = np.array([X[trusted & (y == c)].mean(axis=0) for c in (0, 1)])
    sphere, slab = (f(CLASSIFIER, 0.05).fit(container(X), y, trusted) for f in (SphereFilter, SlabFilter))
    assert np.allclose(sphere.scores_, np.linalg.norm(X - centres[y], axis=1))
    assert np.allclose(slab.scores_, np.abs((X - centres[y]) @ normalize(centres[:1] - centres[1])[0]))
    assert np.flatnonzero(~sphere.inlier_mask_).tolist() == list(range(10))
    assert np.flatnonzero(~slab.inlier_mask_).tolist() == list(range(10, 20))


def test_neighbours_match_brute_force_and_find_wrong_labels():
    X, y = blobs(classes=3)
    y[:15] = (y[:15] + 1) % 3
    near = y[np.argsort(cdist(scale(X), scale(X)), axis=1)[:, 1:11]]
    model = NeighborFilter(CLASSIFIER).fit(X, y)
    assert model.scores_.tolist() == [
        max(np.mean(a == c) for c in range(3) if c != b) for a, b in zip(near, y)
    ]
    for kept in (model.inlier_mask_, model.set_params(max_references=150).fit(X, y).inlier_mask_):
        assert not kept[:15].any()
        assert kept[15:].mean() > 0.98
    X, y = line()
    y[:15] += 3
    assert NeighborFilter(REGRESSOR, 0.05).fit(X, y).inlier_mask_.tolist() == [0] * 15 + [1] * 285


def top_scores(rows):
    rows = rows - rows.mean(axis=0)
    return (rows @ np.linalg.svd(rows, full_matrices=False)[2][0]) ** 2


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_sever_scores_are_those_of_the_explicit_gradients(container):
    X, y = blobs(classes=3)
    X = scale(X)
    slopes = LogisticRegression().fit(X, y).predict_proba(X) - np.eye(3)[y]
    gradients, truth = np.einsum("ij,ik->ijk", np.c_[X, np.ones(300)], slopes).reshape(300, -1), np.zeros(300)
    for c in range(3):
        truth[y == c] = top_scores(gradients[y == c])
    model = Sever(LogisticRegression(), 0, n_rounds=1).fit(container(X), y)
    assert np.allclose(model.scores_, truth / truth.max(), atol=1e-6)


def test_sever_drops_leverage_points_that_the_fit_has_bent_to():
    X, y = line()
    X[:15], y[:15] = [6, 0], -12
    assert LinearRegression().fit(X, y).coef_[0] < 0
    model = Sever(LinearRegression(), 0.2).fit(X, y)
    assert not model.inlier_mask_[:15].any()
    assert model.scores_[~model.inlier_mask_].min() >= model.scores_[model.inlier_mask_].max()
    assert np.allclose(model.estimator_.coef_, [2, -1], atol=0.05)


def test_spectral_signatures_find_a_trigger_in_the_features_of_a_function_or_a_module():
    X, y = blobs(width=12)
    X[:24:2, 6:], y[:24:2] = 4, 1
    model = SpectralSignatures(CLASSIFIER, 0.1, features=lambda rows: np.maximum(rows, 0)).fit(X, y)
    assert np.allclose(model.scores_[y == 1], top_scores(np.maximum(X[y == 1], 0)))
    assert not model.inlier_mask_[:24:2].any()
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.ReLU(), nn.Dropout())
    assert np.allclose(clone(model).set_params(features=module).fit(X, y).scores_, model.scores_, atol=1e-3)


def test_spectral_signatures_ask_a_learner_for_its_features():
    class Embedding(AveragingClassifier):
        def embed(self, X):
            return X[:, :2] ** 2

    X, y = blobs()
    assert np.allclose(SpectralSignatures(Embedding()).fit(X, y).scores_[::2], top_scores(X[::2, :2] ** 2))


def test_bad_sources_are_dropped_even_if_they_hold_most_rows_and_the_learner_memorises():
    X, y = blobs(600, 2)
    sources = np.array(["big"] * 330 + ["small"] * 30 + [f"honest {i // 40}" for i in range(240)])
    model = SourceFilter(DecisionTreeClassifier(), 0.5)
    assert model.fit(X, y, sources).inlier_mask_.all()
    model.fit(X, y ^ (np.arange(600) < 360), sources)
    assert model.inlier_mask_.tolist() == [False] * 360 + [True] * 240
    assert model.sources_["rows"][:2].to_dict() == {"big": 330, "small": 30}


@pytest.mark.parametrize("regression", [False, True])
def test_rows_that_are_their_own_sources_stay_unless_they_are_far_out(regression):
    rng = np.random.default_rng(0)
    X, bad = rng.normal(size=(1000, 3)), np.arange(1000) < 50
    y = 4 * X[:, 0] + rng.logistic(size=1000)
    y, poisoned = (y, y + 15 * bad) if regression else (y > 0, (y > 0) ^ bad)
    model = SourceFilter(Ridge() if regression else LogisticRegression())
    assert model.fit(X, y).inlier_mask_.mean() > 0.94
    assert model.fit(X, poisoned).inlier_mask_[bad].mean() < 0.4


def test_a_source_shows_a_bias_that_no_single_row_does():
    X, y = line(2000)
    sources = np.arange(2000) % 5
    model = SourceFilter(Ridge()).fit(X, y + 0.05 * (sources == 3), sources)
    assert np.array_equal(model.inlier_mask_, sources != 3)


@pytest.mark.parametrize(
    ("sanitizer", "arguments", "message"),
    [
        (SlabFilter(REGRESSOR), {}, "needs a classifier"),
        (SpectralSignatures(REGRESSOR), {}, "needs a classifier"),
        (SpectralSignatures(CLASSIFIER, features=lambda X: X[:2]), {}, "features: .* each of 20 rows"),
        (OutlierFilter(CLASSIFIER, "forest"), {}, "detector: expected"),
        (OutlierFilter(REGRESSOR, LogisticRegression()), {}, "detector: expected"),
        (Micromodels(CLASSIFIER, threshold=2), {}, "threshold"),
        (Subsampled(CLASSIFIER, sample_size=20), {}, "sample_size"),
        (NeighborFilter(CLASSIFIER, agreement=0.1), {}, "agreement"),
        (SourceFilter(CLASSIFIER), {"sources": [0, 1] * 10}, "it takes 3"),
        (SourceFilter(CLASSIFIER), {"sources": [*range(19), None]}, "row 19 has none"),
        (TrimmedPCR(REGRESSOR, 6), {}, "rank: 6 is too high"),
    ],
)
def test_bad_input(sanitizer, arguments, message):
    with pytest.raises(InputError, match=message):
        sanitizer.fit(*blobs(20), **arguments)


def test_poison_made_against_a_filter_does_more_harm_than_poison_made_for_the_bare_learner():
    X, y = make_classification(
        1200, 6, n_informative=4, class_sep=1.5, n_clusters_per_class=1, random_state=0
    )
    test, threat = (X[800:], y[800:]), sapper.PoisonThreat("insert", 0.1, bounds=(-30, 30))
    defended = sapper.sanitizing.SphereFilter(LogisticRegression())
    options = {"validation": (X[400:800], y[400:800]), "test": test, "curve": 1, "time_limit": None}
    blind, aware = (
        sapper.poison(own, X[:400], y[:400], threat, **options) for own in (defended.estimator, defended)
    )
    assert defended.fit(blind.X, blind.y).score(*test) > 0.95
    assert defended.fit(aware.X, aware.y).score(*test) < 0.92
