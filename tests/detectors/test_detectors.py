import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import check_estimator

from sapper import InputError
from sapper.detectors import CentroidDetector, NGramDetector, PCADetector
from sapper.detectors.pca import q_statistic

X = np.random.default_rng(0).normal(size=(200, 4)) * [3, 2, 1, 0.5] + 10


@pytest.mark.parametrize(
    "detector", [CentroidDetector(), CentroidDetector(kernel="rbf"), PCADetector()], ids=str
)
def test_scikit_learns_own_checks_pass(detector):
    check_estimator(detector, on_skip=None)


def test_the_radius_itself_is_flagged():
    detector = CentroidDetector(radius=5).fit([[1, 0], [-1, 0]])
    assert detector.predict([[3, 4], [3, 3.999999], [0, 6]]).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_radius_flags_the_asked_share_of_the_training_rows(kernel):
    assert (CentroidDetector(false_alarm_rate=0.1, kernel=kernel).fit_predict(X) == -1).sum() == 20


def test_the_kernel_distance_is_that_of_the_expanded_square():
    detector = CentroidDetector(kernel="rbf", gamma=0.1).fit(X[:150])
    cross, inner = rbf_kernel(X[150:], X[:150], gamma=0.1), rbf_kernel(X[:150], gamma=0.1)
    np.testing.assert_allclose(detector.squared_distance(X[150:]), 1 - 2 * cross.mean(axis=1) + inner.mean())


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_online_updates_reach_the_mean_of_all_rows(kernel):
    settings = {"kernel": kernel, "gamma": 0.1, "skip_anomalies": False}
    online = CentroidDetector(**settings).partial_fit(X[:50]).partial_fit(X[50:])
    np.testing.assert_allclose(online.score_samples(X), CentroidDetector(**settings).fit(X).score_samples(X))


def test_a_fixed_rate_moves_the_mean_by_normal_rows_only():
    detector = CentroidDetector(radius=1, learning_rate=0.25).fit([[0.0]])
    detector.partial_fit([[1.0], [0.8], [5.0], [1.0]])
    assert detector.centroid_ == pytest.approx([0.4])
    assert (detector.radius_, detector.n_samples_seen_) == (1, 3)


def test_the_residual_is_what_pca_cannot_reconstruct():
    pca = PCA(2).fit(X)
    residual = np.linalg.norm(X - pca.inverse_transform(pca.transform(X)), axis=1)
    np.testing.assert_allclose(-PCADetector(2).fit(X).score_samples(X), residual)
    assert len(PCADetector(0.95).fit(X).components_) == PCA(0.95).fit(X).n_components_


@pytest.mark.parametrize("rate", [0.05, 0.01])
def test_the_q_statistic_gives_its_false_alarm_rate_on_gaussian_data(rate):
    rng = np.random.default_rng(1)
    mixing = np.linalg.qr(rng.normal(size=(10, 10)))[0] * np.r_[9, 7, 5, np.linspace(1, 0.6, 7)]
    train, test = rng.normal(size=(2, 50_000, 10)) @ mixing.T
    alarms = PCADetector(3, false_alarm_rate=rate).fit(train).predict(test) == -1
    assert alarms.mean() == pytest.approx(rate, rel=0.2)


def test_the_q_statistic_holds_where_the_power_is_negative():
    rng = np.random.default_rng(2)
    squares = rng.chisquare(1, 100_000) + 0.02 * rng.chisquare(200, 100_000)
    assert (squares > q_statistic(np.r_[1, [0.02] * 200], 0.01)).mean() == pytest.approx(0.01, rel=0.2)


def test_rows_in_an_exact_subspace_raise_no_alarm():
    flat = np.column_stack([X[:, :2], X[:, 0] - X[:, 1]])
    detector = PCADetector(2).fit(flat)
    assert (detector.predict(flat) == 1).all()
    assert (detector.predict(flat + np.array([0, 0, 1e-4])) == -1).all()


@pytest.mark.parametrize("n", [1, 3, 8, 11])
def test_the_share_of_new_ngrams_is_that_of_a_set(n):
    rng = np.random.default_rng(n)
    payloads = [bytes(rng.integers(0, 3, size, dtype=np.uint8)) for size in rng.integers(0, 40, 60)]
    grams = [[payload[i : i + n] for i in range(len(payload) - n + 1)] for payload in payloads]
    known = {gram for some in grams[:30] for gram in some}
    detector = NGramDetector(n).fit(payloads[:10]).partial_fit(payloads[10:30])
    shares = [sum(gram not in known for gram in some) / max(len(some), 1) for some in grams]
    np.testing.assert_allclose(-detector.score_samples(payloads), shares)
    np.testing.assert_array_equal(detector.predict(payloads), np.where(np.array(shares) > 0.1, -1, 1))
    assert detector.novel(payloads[-1]).tolist() == [gram not in known for gram in grams[-1]]


def test_a_crowded_filter_errs_at_the_rate_of_the_formula():
    rng = np.random.default_rng(0)
    seen = rng.bytes(20_000)
    detector = NGramDetector(bits=100_003).fit([seen])
    assert detector.score_samples([seen]) == 0
    passed = 1 + detector.score_samples([rng.bytes(300_000), b""])[0]
    assert passed == pytest.approx((1 - np.exp(-3 * 20_000 / 100_003)) ** 3, rel=0.05)


def test_text_is_read_as_utf8():
    detector = NGramDetector(3).fit(pd.Series(["café au lait"]))
    assert detector.predict(["café".encode(), "thé vert"]).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("detector", "rows", "message"),
    [
        (CentroidDetector(radius=-1), X, "radius: "),
        (CentroidDetector(kernel="poly"), X, "kernel: "),
        (CentroidDetector(learning_rate=2), X, "learning_rate: "),
        (PCADetector(4), X, "n_components: "),
        (PCADetector(false_alarm_rate=0), X, "false_alarm_rate: "),
        (NGramDetector(0), [b"abc"], "n: "),
        (NGramDetector(), b"one payload", "X: expected a flat sequence"),
        (NGramDetector(), [b"abc", None], "X: row 1 "),
    ],
)
def test_bad_input_is_named(detector, rows, message):
    with pytest.raises(InputError, match=message):
        detector.fit(rows)


def test_pca_of_few_rows_has_the_axes_of_their_covariance():
    X, others = np.split(np.random.default_rng(0).normal(size=(12, 20)), [7])
    detector = PCADetector(3).fit(X)
    variances, axes = np.linalg.eigh(np.cov(X, rowvar=False))
    np.testing.assert_allclose(detector.variances_, variances[::-1], atol=1e-12)
    residual = (others - X.mean(axis=0)) @ axes[:, :-3]
    np.testing.assert_allclose(detector.squared_distance(others), (residual**2).sum(axis=1))
