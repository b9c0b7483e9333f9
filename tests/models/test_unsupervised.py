import numpy as np
import pytest
from sklearn import cluster, mixture, svm
from sklearn.base import clone
from sklearn.covariance import EllipticEnvelope
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import SGDOneClassSVM
from sklearn.neighbors import LocalOutlierFactor, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from truth import NORMS, Grid, pipeline, table

import sapper
from sapper import Threat
from sapper.detectors import CentroidDetector, PCADetector
from sapper.problem.problem import compile_problem

EXACT = [
    IsolationForest(n_estimators=8, max_samples=32, contamination=0.3, random_state=0),
    IsolationForest(n_estimators=8, max_samples=32, max_features=0.5, bootstrap=True, random_state=0),
    svm.OneClassSVM(kernel="linear", nu=0.3),
    SGDOneClassSVM(nu=0.5, random_state=0),
    CentroidDetector(false_alarm_rate=0.3),
    cluster.KMeans(3, random_state=0),
    cluster.MiniBatchKMeans(3, random_state=0),
    cluster.MeanShift(bandwidth=1.8, bin_seeding=True),
    NearestCentroid(),
    NearestCentroid(priors="empirical"),
    mixture.GaussianMixture(3, covariance_type="diag", reg_covar=0.1, random_state=0),
    mixture.GaussianMixture(3, covariance_type="spherical", random_state=0),
    mixture.GaussianMixture(3, covariance_type="tied", reg_covar=0.1, random_state=0),
    mixture.BayesianGaussianMixture(n_components=3, covariance_type="diag", reg_covar=0.1, random_state=0),
]
SMOOTH = [
    svm.OneClassSVM(nu=0.3),
    svm.OneClassSVM(nu=0.3, kernel="poly", coef0=1),
    CentroidDetector(kernel="rbf", false_alarm_rate=0.3),
    PCADetector(3, false_alarm_rate=0.3),
    mixture.GaussianMixture(3, reg_covar=0.1, random_state=0),
    mixture.BayesianGaussianMixture(n_components=3, reg_covar=0.1, random_state=0),
    QuadraticDiscriminantAnalysis(reg_param=0.1),
    make_pipeline(PCA(3), CentroidDetector(false_alarm_rate=0.3)),
    make_pipeline(PCA(3), mixture.GaussianMixture(3, covariance_type="diag", random_state=0)),
]
POINTS = np.random.default_rng(0).normal(size=(200, 4)) * [3, 2, 1, 0.5] + 10
FRESH = np.random.default_rng(1).normal(size=(30, 4)) * [4, 3, 2, 1] + 10


def name(estimator):
    return type(estimator).__name__


def fitted(estimator):
    X, y = table(0, n_classes=3)
    y = np.where(np.arange(len(y)) % 4, y, "class 0")  # unequal priors
    return pipeline(clone(estimator)).fit(X, y), X[:8]


@pytest.mark.parametrize("estimator", EXACT, ids=name)
def test_exact_models_close_on_the_brute_force_answer(estimator):
    model, X = fitted(estimator)
    for norm, constraints in zip(NORMS, ["plain", "everything", "prices", "one-way"]):
        grid = Grid.of(norm, constraints)
        result = sapper.audit(model, X, None, grid.threat(), time_limit=None)
        assert "queries alone" not in " ".join(result.notes)
        grid.check(result, model.predict, X, model.predict(X), closed=True)


@pytest.mark.parametrize("estimator", SMOOTH, ids=name)
def test_smooth_models_are_bracketed_without_listing_the_grid(estimator):
    model, X = fitted(estimator)
    proof = (
        sapper.certify.RadialBound() if getattr(estimator, "kernel", "") == "rbf" else sapper.certify.Crown()
    )
    for norm in ("l2", "linf"):
        grid = Grid.of(norm, "prices")
        result = sapper.audit(model, X, None, grid.threat(), methods=[sapper.attacks.GradientSearch(), proof])
        truth = grid.check(result, model.predict, X, model.predict(X), closed=False)
        assert np.mean(result.upper <= 1.01 * truth) >= 0.5
        assert (result.lower > 0).any()


@pytest.mark.parametrize("estimator", [EXACT[5], EXACT[10], EXACT[12], SMOOTH[4]], ids=name)
def test_a_cluster_can_be_the_target(estimator):
    model, X = fitted(estimator)
    grid = Grid.of("l1", "prices", target=[2])
    result = sapper.audit(model, X, None, grid.threat(), time_limit=None)
    grid.check(result, model.predict, X, model.predict(X), closed=True)


@pytest.mark.parametrize(
    "estimator", [LocalOutlierFactor(novelty=True), EllipticEnvelope(random_state=0)], ids=name
)
def test_any_other_detector_is_attacked_through_its_scores(estimator):
    model = clone(estimator).fit(POINTS)
    assert compile_problem(model, FRESH, None, Threat()).oracle.has_scores
    result = sapper.audit(model, FRESH[:10], None, Threat("l2", source=[-1]))
    assert set(result.status) == {"evaded", "skipped"}
    assert (model.predict(result.adversarial) == 1).all()


def test_the_centroid_detector_costs_the_distance_to_its_sphere():
    model = CentroidDetector().fit(POINTS)
    result = sapper.audit(model, FRESH, None, Threat("l2"))
    assert result.exact.all()
    assert set(result.label) == {-1, 1}
    np.testing.assert_allclose(
        result.upper, abs(np.linalg.norm(FRESH - POINTS.mean(0), axis=1) - model.radius_), 1e-4
    )


def test_a_centroid_at_the_origin_is_not_taken_for_a_constant():
    model, threat = (
        CentroidDetector(radius=2.5).fit([[1, 1], [-1, -1]]),
        Threat(integer=[0, 1], relations="x0 == x1"),
    )
    assert sapper.audit(model, [[0, 0], [3, 3]], None, threat).upper.tolist() == [4, 4]


def test_the_kernel_centroid_of_one_row_is_a_sphere():
    model = CentroidDetector(radius=1.0, kernel="rbf", gamma=0.05).fit(POINTS[:1])
    truth = abs(np.linalg.norm(FRESH - POINTS[0], axis=1) - np.sqrt(np.log(2) / 0.05))
    result = sapper.audit(model, FRESH, None, Threat("l2"))
    np.testing.assert_allclose(result.upper, truth, rtol=1e-2)
    assert ((result.lower > 0) & (result.lower <= truth)).all()


def test_the_pca_detector_costs_the_distance_to_its_cylinder():
    model, pca = PCADetector(2).fit(POINTS), PCA(2).fit(POINTS)
    truth = abs(np.linalg.norm(FRESH - pca.inverse_transform(pca.transform(FRESH)), axis=1) - model.radius_)
    result = sapper.audit(model, FRESH, None, Threat("l2"))
    np.testing.assert_allclose(result.upper, truth, rtol=1e-2)
    assert ((result.lower > 0.4 * truth) & (result.lower <= truth)).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "kind", [cluster.KMeans(4, random_state=0), cluster.AffinityPropagation(random_state=0)], ids=name
)
def test_a_cluster_is_left_at_the_nearest_bisector(kind, dtype):
    model, X = clone(kind).fit(POINTS[:40].astype(dtype)), FRESH.astype(dtype)
    centres, own = model.cluster_centers_.astype(float), model.predict(X)
    squares = ((X[:, None] - centres) ** 2).sum(axis=2)
    apart = np.linalg.norm(centres[own, None] - centres, axis=2)
    truth = np.nanmin(
        (squares - squares.min(axis=1, keepdims=True)) / np.where(apart, 2 * apart, np.nan), axis=1
    )
    result = sapper.audit(model, X, None, Threat("l2"))
    assert result.exact.all()
    assert (result.lower <= truth).all()
    np.testing.assert_allclose(result.upper, truth, rtol=1e-4, atol=1e-2 * (dtype == np.float32))


@pytest.mark.filterwarnings("ignore:.*zero standard deviation")
def test_a_far_move_that_only_rounding_rewards_is_never_ruled_out():
    """The second column is the same in both centroids, yet a huge value there drowns the first."""
    model = NearestCentroid().fit([[0, 0], [0.5, 0], [4, 0], [4.5, 0]], [0, 0, 1, 1])
    assert model.predict([[4.0, 1e12]]) == 0
    assert sapper.audit(model, [[4.0, 0.0]], None, Threat("l2", immutable=[0])).lower[0] < 1e12


@pytest.mark.parametrize(
    ("estimator", "budget", "words"),
    [
        (
            CentroidDetector(),
            None,
            "An adversary can reverse the detector's decision on all 30 rows, typically",
        ),
        (
            cluster.KMeans(2, random_state=0),
            None,
            "An adversary can move all 30 rows to another cluster, typically",
        ),
        (cluster.KMeans(2, random_state=0), 99, "who can spend 99. Attacks broke 30 rows."),
    ],
)
def test_the_verdict_fits_the_task(estimator, budget, words):
    assert words in sapper.audit(clone(estimator).fit(POINTS), FRESH, None, Threat("l2", budget)).verdict()


def test_anomalies_reach_a_thin_normal_region_without_a_normal_row_to_go_by():
    X, spam = sapper.datasets.load_spambase()
    X = X.filter(like="word_freq")
    model = make_pipeline(StandardScaler(), PCADetector(0.8, false_alarm_rate=0.1)).fit(X[spam == 0][::4])
    caught = X[(spam == 1) & (model.predict(X) == -1)][:10]
    assert sapper.audit(model, caught, None, Threat("l2", bounds=(0, 100))).counts["evaded"] == 10


def test_a_detectors_labels_can_be_renamed():
    model = IsolationForest(n_estimators=5, random_state=0).fit(POINTS)
    y = np.where(model.predict(FRESH) < 0, "attack", "normal")
    result = sapper.audit(model, FRESH, y, Threat(source=["attack"]), classes=["attack", "normal"])
    assert result.exact[y == "attack"].all()
    assert (model.predict(result.adversarial) == 1).all()
    with pytest.raises(sapper.InputError, match="y: row 0: the model has no class 0"):
        sapper.audit(model, FRESH, np.zeros(len(FRESH), int))
