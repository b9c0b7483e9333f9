"""Hardening and sanitizing."""

from functools import partial

import numpy as np
from sklearn.base import clone

import sapper
from everything_cases.case import Case
from everything_cases.inputs import (
    BALL,
    BOOSTING,
    FLIP,
    FOREST,
    LOGISTIC,
    RIDGE,
    call,
    data,
    fit,
    network,
    training,
)
from sapper import hardening, sanitizing


def learn(estimator, form="array", **size):
    return Case(
        f"`{type(estimator).__name__}`" + ", sparse" * (form == "sparse"), fit(estimator, form), **size
    )


def train(loss, **size):
    def prepare(size):
        return training(network(size), *data(size, "tensor"), loss, epochs=2)

    return Case(f"`train`, `{type(loss).__name__}`", prepare, **size)


def harden_module(size):
    return partial(sapper.harden, network(size), *data(size, "tensor"), BALL, epochs=3)


def by_source(size):
    sources = np.arange(size.rows) % size.clients
    return partial(sanitizing.SourceFilter(LOGISTIC).fit, *data(size), sources=sources)


def certified_vote(size):
    X, y = data(size)
    return lambda: clone(sanitizing.PartitionEnsemble(LOGISTIC)).fit(X, y).certify(X)


def join(rule):
    return lambda size: partial(rule, data(size, rows=size.clients)[0])


HARDENING = [
    Case("`harden`, logistic", call(sapper.harden, LOGISTIC, BALL), rows=100),
    Case("`harden`, logistic", call(sapper.harden, LOGISTIC, BALL), columns=5, rows=200),
    Case("`harden`, boosting, frame", call(sapper.harden, BOOSTING, BALL, form="frame"), rows=50),
    Case("`harden`, PyTorch", harden_module, rows=30),
    learn(hardening.WorstCaseClassifier(BALL), rows=1000),
    learn(hardening.WorstCaseClassifier(BALL), columns=10, rows=500),
    learn(hardening.WorstCaseClassifier(BALL), "sparse", columns=100, rows=500),
    learn(hardening.FreeRangeSVM(), rows=1000),
    learn(hardening.RestrainedSVM(), rows=1000),
    learn(hardening.FeatureDeletionSVM(), rows=300),
    learn(hardening.FeatureDeletionSVM(), columns=10, rows=200),
    learn(hardening.StackelbergClassifier(), rows=1000),
    learn(hardening.StackelbergClassifier(), columns=20, rows=500),
    learn(hardening.StackelbergRegressor(), "regression", rows=5000),
    learn(hardening.AdversarialSparseSVM(), "binary", rows=20),
    learn(hardening.ProtectedSVM(), rows=10),
    learn(hardening.RandomizedClassifier(), "binary", rows=20),
    learn(hardening.Retraining(LOGISTIC, BALL, max_iter=3), rows=500),
    learn(hardening.MonotoneClassifier(BOOSTING, BALL), rows=500),
    learn(hardening.RobustTreeClassifier(BALL), rows=500),
    learn(hardening.RobustTreeClassifier(BALL), columns=20, rows=500),
    learn(hardening.RobustForestClassifier(BALL, n_estimators=10), rows=300),
    train(hardening.Loss(), rows=200),
    train(hardening.PGDLoss(BALL), rows=100),
    train(hardening.FastLoss(BALL), rows=100),
    train(hardening.TradesLoss(BALL), rows=100),
    train(hardening.CertifiedLoss(BALL), rows=100),
    train(hardening.CertifiedLoss(BALL), classes=10, rows=1000),
    train(hardening.NoiseLoss(0.1), rows=200),
    train(hardening.FGSMLoss(BALL), rows=100),
    train(hardening.GradientNormLoss(BALL), rows=100),
    train(hardening.DistillationLoss(), rows=200),
]

SANITIZING = [
    Case("`sanitize`, logistic, frame", call(sapper.sanitize, LOGISTIC, form="frame"), rows=300),
    Case("`sanitize`, logistic", call(sapper.sanitize, LOGISTIC), columns=10, rows=500),
    Case("`sanitize`, logistic", call(sapper.sanitize, LOGISTIC), classes=3, rows=1500),
    Case("`sanitize`, logistic, sparse", call(sapper.sanitize, LOGISTIC, form="sparse"), rows=200),
    Case(
        "`sanitize`, logistic, sparse", call(sapper.sanitize, LOGISTIC, form="sparse"), columns=200, rows=500
    ),
    Case("`sanitize`, ridge", call(sapper.sanitize, RIDGE, form="regression"), rows=200),
    Case("`sanitize`, forest", call(sapper.sanitize, FOREST), rows=50),
    learn(sanitizing.Screen(LOGISTIC), rows=200),
    learn(sanitizing.Trimmed(RIDGE), "regression", rows=200),
    learn(sanitizing.TrimmedPCR(RIDGE, rank=3), "regression", rows=100),
    learn(sanitizing.RobustSubspace(3), "unlabelled", rows=200),
    learn(sanitizing.RobustSubspace(3), "unlabelled", columns=10, rows=200),
    learn(sanitizing.RONI(LOGISTIC), rows=300),
    learn(sanitizing.Subsampled(LOGISTIC), rows=500),
    learn(sanitizing.KlivansFilter(LOGISTIC), rows=3000),
    learn(sanitizing.AveragingClassifier(), rows=5000),
    learn(sanitizing.OutlierFilter(LOGISTIC), rows=500),
    learn(sanitizing.Micromodels(LOGISTIC), rows=500),
    learn(sanitizing.SphereFilter(LOGISTIC), rows=2000),
    learn(sanitizing.SlabFilter(LOGISTIC), rows=2000),
    learn(sanitizing.NeighborFilter(LOGISTIC), rows=300),
    learn(sanitizing.Sever(LOGISTIC), rows=500),
    learn(sanitizing.SpectralSignatures(LOGISTIC), rows=2000),
    learn(sanitizing.SpectralSignatures(LOGISTIC), columns=20, rows=500),
    Case("`PartitionEnsemble`, with certificates", certified_vote, rows=500),
    Case("`SourceFilter`", by_source, rows=500, clients=10),
    Case("`SourceFilter`", by_source, clients=5, rows=5000),
    Case("`Median`", join(sanitizing.Median()), clients=10, columns=5000),
    Case("`TrimmedMean`", join(sanitizing.TrimmedMean()), clients=10, columns=5000),
    Case(
        "`compare_defenses`",
        call(
            sanitizing.compare_defenses,
            LOGISTIC,
            {"flip": FLIP},
            {"slab": sanitizing.SlabFilter(LOGISTIC)},
            adaptive=False,
        ),
        rows=40,
    ),
]
