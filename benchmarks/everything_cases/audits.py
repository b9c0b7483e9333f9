"""Audits under the default plan, and what is done with their results."""

import tempfile
from functools import partial

from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from xgboost import XGBClassifier

import sapper
from everything_cases.case import Case
from everything_cases.inputs import (
    BALL,
    BOOSTING,
    FOREST,
    LEAST,
    LOGISTIC,
    MLP,
    RIDGE,
    audit,
    data,
    images,
    module,
    onnx,
    related,
    table,
)
from sapper import Threat

LINEAR, FRAME, SPARSE = table(LOGISTIC), table(LOGISTIC, "frame"), table(LOGISTIC, "sparse")
COUNTS = table(make_pipeline(CountVectorizer(), MultinomialNB()), "text")
TF_IDF = table(make_pipeline(TfidfVectorizer(), LOGISTIC), "text")
BOOSTER = table(
    lambda size: XGBClassifier(n_estimators=size.trees, max_depth=4, learning_rate=3 / size.trees)
)
LIGHT = table(LGBMClassifier(n_estimators=10, verbose=-1), "sparse")
PERCEPTRON = table(lambda size: clone(MLP).set_params(hidden_layer_sizes=(size.units,)))
L1, EDITS = Threat("l1", bounds=(0, 1)), Threat("l0")
LABELS, SCORES = (LEAST.replace(access=access, queries=300) for access in ("labels", "scores"))
APPEND = Threat("l0", mutations=[lambda items, rng: [*items, int(rng.integers(9))]])


def one_hot(learner):
    return table(make_pipeline(OneHotEncoder(handle_unknown="ignore"), learner), "categories")


def lists(size):
    """Lists that are flagged until they have grown by three."""
    rows = [[k] * size.words for k in range(size.rows)]
    return lambda rows: [int(len(row) < size.words + 3) for row in rows], rows, [1] * size.rows


def compare_knowledge(size):
    threat = BALL.replace(access="scores", queries=100)
    return partial(sapper.compare_knowledge, *LINEAR(size), threat, proxy=data(size, seed=2, rows=200))


def result(use, setting=FRAME, threat=LEAST):
    return lambda size: partial(use, audit(setting, threat)(size)())


def save(found):
    return found.save(tempfile.mkdtemp(dir="."))


def load(size):
    return partial(sapper.AuditResult.load, result(save)(size)())


def checkpointed(size):
    return audit(LINEAR, LEAST, checkpoint=tempfile.mkdtemp(dir="."))(size)


def threat_file(size):
    threat = related(size).replace(weights={f"x{k}": k + 1 for k in range(size.columns)})
    return lambda: Threat.from_toml(threat.to_toml())


BY_ROWS = [
    Case("`audit`, logistic", audit(LINEAR, LEAST), rows=2000),
    Case("Logistic, frame", audit(FRAME, BALL), rows=2000),
    Case("Logistic, sparse", audit(SPARSE, L1), rows=2000),
    Case("Logistic, one-hot", audit(one_hot(LOGISTIC), EDITS), rows=200, categories=4),
    Case("Logistic, a relation", audit(table(LOGISTIC, "related"), related), rows=3),
    Case("Logistic, a checkpoint", checkpointed, rows=1000),
    Case("Ridge", audit(table(RIDGE, "regression"), Threat("l2", deviation=0.1)), rows=2000),
    Case("Forest", audit(table(FOREST), LEAST), rows=50),
    Case("Boosting, frame", audit(table(BOOSTING, "frame"), BALL), rows=1000),
    Case("XGBoost", audit(BOOSTER, LEAST), rows=100),
    Case("LightGBM, sparse", audit(LIGHT, BALL), rows=500),
    Case(
        "CatBoost", audit(table(CatBoostClassifier(10, depth=4, verbose=0, thread_count=1)), LEAST), rows=50
    ),
    Case(
        "Isolation forest",
        audit(
            table(IsolationForest(n_estimators=10, random_state=0), "unlabelled"), BALL.replace(source=[-1])
        ),
        rows=100,
    ),
    Case("k-means", audit(table(KMeans(3, random_state=0), "unlabelled"), LEAST), rows=500),
    Case("RBF SVM", audit(table(SVC()), BALL), rows=20),
    Case("MLP", audit(table(MLP), BALL), rows=50),
    Case("Labels only", audit(LINEAR, LABELS), rows=3),
    Case("Scores only", audit(LINEAR, SCORES), rows=3),
    Case("Text, counts", audit(COUNTS, EDITS), rows=20),
    Case("Text, TF-IDF", audit(TF_IDF, Threat("l0", 2)), rows=20),
    Case("PyTorch, a budget", audit(module, BALL), rows=50),
    Case("PyTorch, no budget", audit(module, LEAST), rows=1),
    Case("ONNX", audit(onnx, BALL), rows=2),
    Case("Objects, by `Genetic`", audit(lists, APPEND), rows=1, words=1),
    Case("`compare_knowledge`", compare_knowledge, rows=2),
]

BY_SHAPE = [
    Case("Logistic", audit(LINEAR, LEAST), columns=50, rows=200),
    Case("Logistic, frame", audit(FRAME, BALL), columns=20, rows=200),
    Case("Logistic, sparse", audit(SPARSE, L1), columns=200, rows=100),
    Case("Logistic, one-hot", audit(one_hot(LOGISTIC), EDITS), columns=3, categories=4, rows=50),
    Case("Logistic, one-hot", audit(one_hot(LOGISTIC), EDITS), categories=10, rows=50, training=5000),
    Case("Logistic", audit(LINEAR, LEAST), classes=3, rows=100, training=1000),
    Case("Logistic", audit(table(LOGISTIC, "related"), related), relations=3, rows=10),
    Case("Forest", audit(table(FOREST), LEAST), columns=50, rows=200),
    Case("Forest", audit(table(FOREST), BALL), classes=3, rows=300, training=1000),
    Case("Forest, one-hot", audit(one_hot(FOREST), EDITS), categories=10, rows=50, training=5000),
    Case("XGBoost", audit(BOOSTER, BALL), trees=10, rows=50),
    Case("LightGBM, sparse", audit(LIGHT, BALL), columns=200, rows=100),
    Case("RBF SVM, whose support vectors grow", audit(table(SVC(C=0.1)), BALL), training=50, rows=100),
    Case("RBF SVM", audit(table(SVC()), BALL), columns=5, rows=20),
    Case("MLP", audit(PERCEPTRON, LEAST), units=10, rows=50),
    Case("Labels only", audit(LINEAR, LABELS), columns=10, rows=5),
    Case("Scores only", audit(LINEAR, SCORES), columns=10, rows=5),
    Case("Text, counts", audit(COUNTS, EDITS), vocabulary=200, rows=20, training=5000),
    Case("Text, counts", audit(COUNTS, EDITS), words=10, rows=10, vocabulary=2000),
    Case("Text, TF-IDF", audit(TF_IDF, Threat("l0", 2)), vocabulary=200, rows=20, training=5000),
    Case("Text, TF-IDF", audit(TF_IDF, Threat("l0", 2)), words=10, rows=10, vocabulary=2000),
    Case("PyTorch, attacks only", audit(module, LEAST, certify=False), units=20, rows=100),
    Case("PyTorch", audit(module, BALL), classes=10, rows=20, training=1000),
    Case(
        "PyTorch, images, attacks only",
        audit(images, LEAST, certify=False),
        pixels=144,
        rows=20,
        training=100,
    ),
    Case("Objects, lists of words", audit(lists, APPEND), words=3, rows=2),
]

RESULTS = [
    Case("`AuditResult.save`, with the report", result(save), rows=500),
    Case("`AuditResult.save`, with the report", result(save), columns=10, rows=100),
    Case("`AuditResult.load`", load, rows=500),
    Case("`AuditResult.changes`", result(lambda found: found.changes()), rows=1000),
    Case("`AuditResult.features_to_protect`", result(lambda found: found.features_to_protect()), rows=1000),
    Case("A threat, to TOML and back", threat_file, columns=100),
    Case("A threat, to TOML and back", threat_file, relations=50),
]
