import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import OneClassSVM

import sapper
from sapper import InputError
from sapper.detectors import CentroidDetector, PCADetector
from sapper.poisoning import (
    NuclearNorm,
    PoisonThreat,
    poison_clustering,
    poison_detector,
    poison_recommender,
)
from sapper.poisoning.unlabelled.detectors import Chaff
from sapper.poisoning.unlabelled.measure import Run
from sapper.poisoning.unlabelled.setting import Setting, unlabelled
from sapper.threat.table import Table

BLOBS = make_blobs(90, centers=[[0, 0], [6, 0], [0, 9]], cluster_std=0.7, shuffle=False, random_state=0)[0]
NORMAL = np.random.default_rng(0).normal(size=(100, 4))
ODD = np.full((1, 4), 4.0)
SINGLE = AgglomerativeClustering(3, linkage="single")
QUICK = {"time_limit": None, "curve": 1}


def regrouped(before, after):
    return np.mean([(a == b) != (c == d) for (a, c), (b, d) in itertools.combinations(zip(before, after), 2)])


@pytest.mark.parametrize(
    "learner",
    [SINGLE, AgglomerativeClustering(3, linkage="complete"), DBSCAN(1.5), KMeans(3, random_state=0)],
)
def test_inserted_rows_regroup_pairs_as_a_refit_shows(learner):
    result = poison_clustering(learner, BLOBS, PoisonThreat("insert", 6, bounds=(-12, 15)), **QUICK)
    before, after = clone(learner).fit_predict(BLOBS), clone(learner).fit_predict(result.X)
    assert result.damage == pytest.approx(regrouped(before, after))
    assert result.damage >= max(0.2, result.random)


@pytest.mark.parametrize(("budget", "joined"), [(2, False), (3, True)])
def test_a_gap_is_bridged_with_the_fewest_rows(budget, joined):
    X = np.array([[0], [0.5], [1], [4.6], [5.1], [5.6]])  # a gap of 3.6 takes three rows at a threshold of 1
    learner = AgglomerativeClustering(None, linkage="single", distance_threshold=1)
    result = poison_clustering(learner, X, PoisonThreat("insert", budget), **QUICK)
    assert result.damage == pytest.approx(9 / 15 * joined)
    assert result.X[6:, 0] == pytest.approx([1.9, 2.8, 3.7] * joined)


def test_the_narrowest_gap_between_large_clusters_is_found():
    X = np.random.default_rng(0).random((5000, 2)) + np.repeat([[0, 0], [1.15, 0.9]], 2500, axis=0)
    learner = AgglomerativeClustering(None, linkage="single", distance_threshold=0.1)
    result = poison_clustering(learner, X, PoisonThreat("insert", 1), **QUICK)
    left, right = divmod(cdist(X[:2500], X[2500:]).argmin(), 2500)
    assert result.X[-1] == pytest.approx((X[left] + X[2500 + right]) / 2)
    assert result.damage > 0.5


@pytest.mark.parametrize("learner", [SINGLE, KMeans(3, random_state=0), GaussianMixture(3, random_state=0)])
def test_victims_move_along_the_closed_form_and_the_rest_stay(learner):
    before = clone(learner).fit_predict(BLOBS)
    threat = PoisonThreat("modify", 3, radius=4.5, target=before[30])
    result = poison_clustering(learner, BLOBS, threat, victims=[1, 2, 5], **QUICK)
    after, moved = clone(learner).fit_predict(result.X), np.flatnonzero(result.poisoned)
    assert moved.size
    for i in moved:
        line = min(BLOBS[30:60] - BLOBS[i], key=np.linalg.norm)
        assert result.X[i] == pytest.approx(BLOBS[i] + line * min(1, 4.5 / np.linalg.norm(line)))
    assert result.damage == np.mean(after[[1, 2, 5]] == after[30]) > 0.6
    assert regrouped(before[6:], after[6:]) == result.points[-1]["collateral"] == 0


def test_a_shift_that_would_merge_the_clusters_is_not_made():
    X, learner = np.array([[0], [0.5], [1], [2.5], [3]]), DBSCAN(1.1, min_samples=1)
    result = poison_clustering(learner, X, PoisonThreat("modify", 1, radius=1), victims=[1], **QUICK)
    assert (result.damage, result.poisoned.any()) == (0, False)


@pytest.mark.parametrize("rate", [None, 0.01])
def test_the_frog_meets_the_bound_of_kloft_and_laskov(rate):
    learner = CentroidDetector(learning_rate=rate)
    result = poison_detector(learner, NORMAL, PoisonThreat("insert", 60), victims=ODD, time_limit=None)
    curve, model = result.curve(), clone(learner).fit(NORMAL)
    exact = [np.sum(1 / (100 + np.arange(1, i + 1))) if rate is None else i * rate for i in curve["rows"]]
    assert curve["displacement"].tolist() == pytest.approx(exact, rel=1e-4)
    assert (curve["displacement"] <= curve["bound"]).all()
    assert curve["bound"].iloc[-1] == pytest.approx(np.log(1.6) if rate is None else 0.6)
    assert model.partial_fit(result.X[100:]).n_samples_seen_ == 160  # none was flagged


@pytest.mark.parametrize("learner", [CentroidDetector(learning_rate=0.1), CentroidDetector(kernel="rbf")])
def test_the_frog_ends_in_the_round_in_which_the_victim_passes(learner):
    X = poison_detector(learner, NORMAL, PoisonThreat("insert", 200), victims=ODD, **QUICK).X
    model = clone(learner).fit(NORMAL).partial_fit(X[100:-1])
    assert [*model.predict(ODD), *model.partial_fit(X[-1:]).predict(ODD)] == [-1, 1]


def test_clean_traffic_pulls_the_centroid_back():
    learner, threat = CentroidDetector(learning_rate=0.02), PoisonThreat("insert", 25)
    result = poison_detector(learner, NORMAL, threat, victims=ODD, traffic=NORMAL, **QUICK)
    model = clone(learner).fit(NORMAL)
    for clean, row in zip(np.split(NORMAL, 25), result.X[100:]):
        assert model.partial_fit(clean).predict([row]) == 1
        model.partial_fit([row])
    moved = np.linalg.norm(model.centroid_ - NORMAL.mean(axis=0)) / model.radius_
    assert result.points[-1]["displacement"] == pytest.approx(moved)
    assert 0.1 < moved < 0.4  # 0.5 without traffic


def test_a_scaler_does_not_hinder_the_frog():
    learner, scale = make_pipeline(StandardScaler(), CentroidDetector()), [1, 10, 100, 1e3]
    last = poison_detector(learner, NORMAL * scale, victims=ODD * scale, **QUICK).points[-1]
    assert last["displacement"] == pytest.approx(np.sum(1 / np.arange(101, 106)), rel=1e-4)


def test_chaff_under_one_l1_budget_is_the_best_of_all_vertices():
    X, z = NORMAL[:12], np.array([0.3, -1, 0.5, 0.2])
    run = Run(PoisonThreat("modify", 1, norm="l1", radius=2), 0, None, 1)
    setting = Setting.compile(run, PCADetector(1), Table(X))
    chaff = Chaff(setting, unlabelled(ODD)).along(z, (1, -1), straight=False)
    vertices = [X + sign * cell.reshape(X.shape) for cell in np.eye(X.size) for sign in (2, -2)]
    best = max(vertices, key=lambda rows: np.linalg.norm((rows - X.mean(axis=0)) @ z))
    assert pytest.approx(best) == setting.problem.poisoned(chaff).X


@pytest.mark.parametrize("threat", [PoisonThreat("modify", 0.1, radius=2), PoisonThreat("insert", 3)])
def test_chaff_hides_a_spike_from_pca(threat):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 8)) + 0.3 * rng.normal(size=(300, 8))
    spikes, learner = X[:5] + 4 * np.eye(8)[0], PCADetector(3)
    result = poison_detector(learner, X, threat, victims=spikes, **QUICK)
    assert (clone(learner).fit(X).predict(spikes) == -1).all()
    assert result.points[-1]["passed"] == np.mean(clone(learner).fit(result.X).predict(spikes) == 1) >= 0.8
    assert result.damage > result.random + 0.5


def test_other_detectors_are_attacked_too():
    result = poison_detector(OneClassSVM(nu=0.1), NORMAL, PoisonThreat("insert", 5), victims=ODD, **QUICK)
    assert result.damage > 0.9 > 0.1 > result.random


CASES = [
    (SINGLE, "insert"),
    (KMeans(3), "modify"),
    (CentroidDetector(), "insert"),
    (CentroidDetector(), "modify"),
    (PCADetector(2), "insert"),
    (PCADetector(2), "modify"),
]


def mixed(last, action, seed=0, **settings):
    """An attack through a pipeline, on a frame with whole numbers and text."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(0, 5, (40, 2)), columns=["a", "b"])
    X = X.assign(n=rng.integers(5, size=40), kind=rng.choice(["tcp", "udp"], 40))
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), remainder=StandardScaler())
    learner, threat = make_pipeline(steps, last), PoisonThreat(action, **settings)
    if hasattr(last, "decision_function"):
        return X, poison_detector(
            learner, X, threat, victims=X[:2].assign(a=-20.0, b=30.0), seed=seed, **QUICK
        )
    victims = np.arange(40) < 8 if action == "modify" else None
    return X, poison_clustering(learner, X, threat, victims=victims, seed=seed, **QUICK)


@pytest.mark.parametrize(("last", "action"), CASES)
@pytest.mark.parametrize(("seed", "norm"), list(enumerate(["l0", "l1", "l2", "linf"])))
def test_budgets_and_constraints_hold(last, action, seed, norm):
    costs = np.random.default_rng(seed).choice([1, 1.5, np.inf], 40)
    limits = {"bounds": {"b": (0, 6)}, "immutable": ["a"], "integer": ["n"], "increase_only": ["n"]}
    X, result = mixed(last, action, seed, budget=3.5, costs=costs, norm=norm, radius=3, **limits)
    new, old = result.X[result.poisoned], X.iloc[result.base[result.poisoned]]
    change = new[["a", "b", "n"]].to_numpy() - old[["a", "b", "n"]].to_numpy()
    sizes = np.column_stack([change, new["kind"].to_numpy() != old["kind"].to_numpy()])
    assert costs[result.base[result.poisoned]].sum() <= 3.5
    assert (np.linalg.norm(sizes, float(norm[1:]), axis=1) <= 3 + 1e-6).all()
    assert ((change[:, 0] == 0) & (change[:, 2] >= 0) & new["b"].between(0, 6)).all()
    assert set(new["kind"]) <= {"tcp", "udp"}
    pd.testing.assert_frame_equal(result.X[~result.poisoned], X[~result.poisoned[:40]])


@pytest.mark.parametrize(("last", "action"), CASES)
def test_no_budget_changes_nothing(last, action):
    X, result = mixed(last, action, budget=0)
    pd.testing.assert_frame_equal(result.X, X)
    assert (result.damage, len(result.points)) == (0, 1)


def test_poison_hands_learners_without_labels_on():
    threat = PoisonThreat("insert", 2)
    for call, learner, X, aim in (
        (poison_clustering, SINGLE, BLOBS, {}),
        (poison_detector, CentroidDetector(), NORMAL, {"victims": ODD}),
        (poison_recommender, NuclearNorm(1.0), sparse.csr_array(NORMAL[:10]), {}),
    ):
        result = sapper.poison(learner, X, None, threat, **aim, **QUICK)
        assert result.damage == call(learner, X, threat, **aim, **QUICK).damage > 0
    with pytest.raises(InputError, match="y: expected labels"):
        sapper.poison(Ridge(), NORMAL, None)
    with pytest.raises(InputError, match="test: it does not apply"):
        sapper.poison(SINGLE, BLOBS, None, test=(BLOBS, None))


@pytest.mark.parametrize(
    ("call", "learner", "threat", "options", "message"),
    [
        (poison_clustering, SINGLE, PoisonThreat("flip"), {}, "action:"),
        (poison_clustering, SINGLE, PoisonThreat("modify"), {}, "victims:"),
        (poison_clustering, SINGLE, PoisonThreat("modify"), {"victims": [1, 1]}, "victims: expected"),
        (poison_clustering, SINGLE, PoisonThreat("modify"), {"victims": (ODD, None)}, "victims: expected"),
        (poison_clustering, SINGLE, PoisonThreat("modify", target=7), {"victims": [1]}, "target:"),
        (poison_clustering, SINGLE, PoisonThreat("insert", source=[0]), {}, "source: it does not apply"),
        (poison_clustering, KMeans(500), None, {}, "learner: it cannot be fitted"),
        (poison_clustering, StandardScaler(), None, {}, "gives no clusters"),
        (poison_detector, SINGLE, None, {"victims": ODD}, "learner: expected an outlier detector"),
        (poison_detector, PCADetector(), None, {"victims": None}, "victims: give"),
        (poison_detector, CentroidDetector(), None, {"victims": 0 * ODD}, "passes all of them"),
        (poison_detector, CentroidDetector(), None, {"victims": np.nan * ODD}, "victims: the detector"),
        (poison_detector, CentroidDetector(), None, {"victims": ODD[:, :2]}, "victims: a training row"),
        (poison_detector, PCADetector(), None, {"victims": ODD, "traffic": NORMAL}, "traffic:"),
    ],
)
def test_bad_input(call, learner, threat, options, message):
    with pytest.raises(InputError, match=message):
        call(learner, NORMAL, threat, **options)
