"""Attacks on training data: poisoning it, and recovering it."""

from functools import partial

from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.linear_model import SGDClassifier
from sklearn.svm import SVC

import sapper
from everything_cases.case import Case
from everything_cases.inputs import (
    BALL,
    FLIP,
    FOREST,
    INSERT,
    LOGISTIC,
    MLP,
    RIDGE,
    data,
    fitted,
    network,
    ratings,
    sized,
)
from sapper import PoisonThreat, detectors, poisoning, privacy, sanitizing

MODIFY, FEW = PoisonThreat("modify", 0.05), PoisonThreat("insert", 0.05)
BACKDOOR = PoisonThreat("modify", 0.05, trigger="auto", target=0)
GROUP = PoisonThreat("insert", 0.05, subpopulation="auto")
CLEAN_LABEL = PoisonThreat("insert", 0.05, labels=False, norm="linf", radius=0.3, bounds=(0, 1))


def poison(learner, threat, *methods, form="array", victims=0):
    def prepare(size):
        others = {"validation": data(size, form, seed=2, rows=400), "methods": methods or None, "curve": 1}
        others["victims"] = data(size, form, seed=3, rows=victims) if victims else None
        return partial(sapper.poison, sized(learner, size), *data(size, form), threat, **others)

    return prepare


def method(chosen, learner, threat, victims=0, **size):
    return Case(f"`{type(chosen).__name__}`", poison(learner, threat, chosen, victims=victims), **size)


def last_layer(size):
    module = network(size)
    return poisoning.NetworkClassifier(module[-1], features=module[:-1], epochs=2)


def influence(size):
    return partial(poisoning.influence, LOGISTIC, *data(size), validation=data(size, seed=2, rows=400))


def stamp(size):
    return partial(poisoning.stamp, data(size, "frame")[0], {"x0": 1.0})


def clustering(size):
    return partial(
        poisoning.poison_clustering, KMeans(3, random_state=0), data(size)[0], PoisonThreat("insert", 3)
    )


def detector(learner, threat):
    return lambda size: partial(
        poisoning.poison_detector, learner, data(size)[0], threat, victims=data(size, rows=1)[0] + 1
    )


def recommender(learner):
    return lambda size: partial(poisoning.poison_recommender, learner, ratings(size), FEW, curve=1)


def federation(size):
    clients = [data(size, seed=k) for k in range(size.clients)]
    options = {
        "test": data(size, seed=999, rows=400),
        "aggregate": sanitizing.Median(),
        "rounds": 2,
        "curve": 1,
    }
    learner = SGDClassifier(max_iter=1, tol=None)
    return partial(poisoning.poison_federation, learner, clients, PoisonThreat(budget=1), **options)


def leak(function, **options):
    return lambda size: partial(
        function, clone(LOGISTIC).fit(*data(size)), data(size), data(size, seed=2), **options
    )


def extract(size, learner=None):
    victim = fitted(FOREST, size).predict
    return partial(privacy.extract, victim, data(size)[0], queries=size.rows // 4, learner=learner)


def invert(size):
    return partial(privacy.invert, fitted(MLP, size), *data(size))


def sponge(size):
    return partial(privacy.sponge, fitted(MLP, size), data(size)[0], BALL)


FEDERATION = "`poison_federation`, `ModelReplacement`, `LittleIsEnough`"
POISONING = [
    Case("`poison`, flip, logistic", poison(LOGISTIC, FLIP), rows=40),
    Case("`poison`, flip, logistic", poison(LOGISTIC, FLIP), columns=5, rows=200),
    Case("`poison`, flip, logistic, sparse", poison(LOGISTIC, FLIP, form="sparse"), columns=50, rows=200),
    Case("`poison`, flip, logistic", poison(LOGISTIC, FLIP, poisoning.GreedyFlips()), classes=3, rows=900),
    Case("`poison`, flip, forest, frame", poison(FOREST, FLIP, form="frame"), rows=20),
    Case("`poison`, insert, logistic", poison(LOGISTIC, INSERT), rows=30),
    Case("`poison`, modify, ridge", poison(RIDGE, MODIFY, form="regression"), rows=30),
    method(poisoning.XiaoFlips(), LOGISTIC, FLIP, rows=50),
    method(poisoning.GreedyFlips(), LOGISTIC, FLIP, rows=100),
    method(poisoning.OutvoteFlips(), LOGISTIC, FLIP, rows=50),
    method(poisoning.Bilevel(), LOGISTIC, INSERT, rows=50),
    method(poisoning.Bilevel(), LOGISTIC, INSERT, columns=10, rows=100),
    method(
        poisoning.BiggioInsertion(), SVC(kernel="linear"), PoisonThreat("insert", 1, bounds=(0, 1)), rows=20
    ),
    method(poisoning.StingRay(), LOGISTIC, INSERT, victims=2, rows=200),
    method(poisoning.PlantTrigger(), LOGISTIC, BACKDOOR, rows=100),
    method(poisoning.SubpopulationFlips(), LOGISTIC, GROUP, rows=100),
    Case(
        "`FeatureCollision`, `NetworkClassifier`",
        poison(last_layer, CLEAN_LABEL, poisoning.FeatureCollision(), victims=1),
        rows=40,
    ),
    method(poisoning.Proxy(data=0.5, methods=[poisoning.GreedyFlips()]), LOGISTIC, FLIP, rows=200),
    method(poisoning.Stealthy(), sanitizing.SlabFilter(LOGISTIC), FLIP, rows=100),
    method(poisoning.RandomPoison(), LOGISTIC, FLIP, rows=500),
    Case("`influence`", influence, rows=2000),
    Case("`influence`", influence, columns=20, rows=500),
    Case("`stamp`", stamp, rows=5000),
    Case("`poison_clustering`", clustering, rows=50),
    Case("`poison_detector`, centroid", detector(detectors.CentroidDetector(), FEW), rows=50),
    Case("`poison_detector`, PCA", detector(detectors.PCADetector(3), MODIFY.replace(radius=1)), rows=50),
    Case(
        "`poison_recommender`, `AlternatingMinimization`",
        recommender(poisoning.AlternatingMinimization(2)),
        rows=20,
    ),
    Case("`poison_recommender`", recommender(poisoning.AlternatingMinimization(2)), items=40, rows=200),
    Case("`poison_recommender`, `NuclearNorm`", recommender(poisoning.NuclearNorm()), rows=10),
    Case(FEDERATION, federation, rows=400),
    Case(FEDERATION, federation, clients=3, rows=50),
]

PRIVACY = [
    Case("`membership`", leak(privacy.membership, shadows=4), rows=500),
    Case("`membership`", leak(privacy.membership, shadows=4), columns=10, rows=500),
    Case("`infer_attribute`", leak(privacy.infer_attribute, column=0), rows=50),
    Case("`extract`", extract, rows=200),
    Case("`extract`", extract, columns=5, rows=400),
    Case("`extract`, a given learner", partial(extract, learner=LOGISTIC), rows=1000),
    Case("`invert`", invert, rows=3000),
    Case("`invert`", invert, classes=3, rows=1000, training=1000),
    Case("`sponge`", sponge, rows=300),
]
