"""Each attack, solver and certifier by itself, and their tools."""

from functools import partial

import numpy as np
from sklearn.svm import SVC
from torch import nn

import sapper
from everything_cases.audits import COUNTS, EDITS, L1, LINEAR, TF_IDF
from everything_cases.case import Case, Size
from everything_cases.inputs import BALL, FOREST, LEAST, LOGISTIC, MLP, audit, data, images, module, table
from sapper import Threat, attacks, certify, detectors, solvers

PERCEPTRON, KERNEL, BITS = table(MLP), table(SVC()), table(LOGISTIC, "binary")
L0, CUBE = Threat("l0", bounds=(0, 1)), Threat("l1", bounds=(0, 1), step=1)
TRADE_OFF = LEAST.replace(objective="trade-off", trade_off=2)
PROXY = data(Size(), seed=2, rows=200)
PRINTER = attacks.ColourMap(sent=[0, 128, 255], seen=[0.1, 0.3, 0.9])
PROSE = [b"the quick brown fox jumps over the lazy dog " * 5]


def method(chosen, setting, threat, also="", **size):
    return Case(f"`{type(chosen).__name__}`{also}", audit(setting, threat, chosen), **size)


def asking(threat, access):
    return threat.replace(access=access, queries=300)


class Rounded(nn.Module):
    """Hides the gradients of the layers after it."""

    def forward(self, x):
        return (64 * x).round() / 64


def masked(size):
    model, X, y = module(size)
    return nn.Sequential(Rounded(), model), X, y


def universal(size):
    model, X, y = images(size)
    return lambda: sapper.audit(
        model, X, y, BALL, methods=[attacks.fit_universal(model, X, y, BALL, steps=20)]
    )


def patch(size):
    model, X, y = images(size)
    mask = np.zeros(X.shape[-2:], dtype=bool)
    mask[: len(mask) // 2, : len(mask) // 2] = True
    threat, options = L0.replace(immutable=~mask), {"camera": attacks.Camera(), "palette": PRINTER}
    return lambda: sapper.audit(
        model, X, y, threat, methods=[attacks.fit_patch(model, X, y, threat, steps=10, **options)]
    )


def printing(size):
    image = data(size, "images", rows=1)[0][0].numpy()
    return lambda: (
        PRINTER.corrected(image),
        attacks.non_printability(image, PRINTER.seen),
        attacks.total_variation(image),
    )


def transfer_table(size):
    models = {"logistic": LINEAR(size)[0], "MLP": PERCEPTRON(size)[0]}
    return partial(attacks.transfer_table, models, *data(size), BALL)


def blending(size):
    detector, blend = detectors.NGramDetector(3, threshold=0.2).fit(PROSE), attacks.Blending(PROSE, 3, 64)
    rows = [f"HELLO, WORLD {k}".encode() for k in range(size.rows)]
    return partial(sapper.audit, detector, rows, [-1] * size.rows, blend.threat())


def blend(size):
    return partial(attacks.Blending(PROSE, 3).blend, b"HELLO " * size.words, size=60 * size.words)


def smoothed(size):
    model, X, y = LINEAR(size)
    return certify.Smoothed(model, 0.1, certify_draws=10_000), X, y


CASES = [
    method(attacks.GradientSearch(), PERCEPTRON, LEAST, rows=10),
    method(attacks.GradientSearch(), PERCEPTRON, LEAST, columns=10, rows=100),
    method(attacks.Biggio(), KERNEL, LEAST.replace(budget=0.3), rows=5),
    method(attacks.GradientDescent(), PERCEPTRON, TRADE_OFF, rows=5),
    method(attacks.ObjectiveGreedy(), PERCEPTRON, TRADE_OFF, rows=1),
    method(attacks.Race(), module, BALL, rows=50),
    method(attacks.LeastNorm(), module, LEAST, rows=50),
    method(attacks.LeastNorm(), images, LEAST, pixels=64, rows=10, training=100),
    method(attacks.Unmask(), masked, BALL, rows=5),
    method(attacks.FGSM(), module, BALL, rows=1000),
    method(attacks.PGD(), module, BALL, rows=500),
    method(attacks.PGD(), images, BALL.replace(budget=0.002), pixels=256, rows=20, training=100),
    method(attacks.DeepFool(), module, LEAST, rows=300),
    method(attacks.DeepFool(), module, LEAST, classes=10, rows=200, training=1000),
    method(attacks.Szegedy(), module, LEAST, rows=50),
    method(attacks.CarliniWagner(), module, LEAST, rows=50),
    method(attacks.JSMA(), module, L0, rows=200),
    method(attacks.JSMA(), images, L0, pixels=64, rows=10, training=100),
    method(attacks.Square(), module, BALL, rows=30),
    method(attacks.CoordinateGreedy(), LINEAR, asking(LEAST, "scores"), rows=3),
    method(attacks.GradientEstimation(), LINEAR, asking(LEAST, "scores"), rows=3),
    method(attacks.SquareSearch(), LINEAR, asking(LEAST, "scores"), rows=1),
    method(attacks.HopSkipJump(), LINEAR, asking(LEAST, "labels"), rows=3),
    method(attacks.LowdMeek(), BITS, asking(CUBE, "labels"), rows=10),
    method(attacks.LowdMeekLine(), LINEAR, asking(L1, "labels"), rows=5),
    method(attacks.Nelson(), LINEAR, asking(L1, "labels"), rows=5),
    method(
        attacks.Transfer(surrogate=attacks.Surrogate(*PROXY, learner=LOGISTIC)),
        LINEAR,
        BALL.replace(access="labels", queries=0),
        ", `Surrogate`",
        rows=100,
    ),
    method(attacks.Mimicry(benign=PROXY[0][PROXY[1] == 0]), LINEAR, LEAST.replace(source=[1]), rows=10),
    Case("`transfer_table`", transfer_table, rows=50),
    method(attacks.WordBeam(), TF_IDF, EDITS, rows=20),
    method(attacks.WordSearch(), TF_IDF, EDITS, rows=1),
    method(attacks.WordSearch(), TF_IDF, Threat("l0", 2), words=5, rows=3, vocabulary=2000),
    Case("`Blending`, in an audit", blending, rows=1),
    Case("`Blending.blend`", blend, words=20),
    Case("`fit_universal`, `Universal`", universal, rows=50),
    Case("`fit_patch`, `Patch`, `Camera`", patch, rows=10),
    Case("`fit_patch`, `Patch`, `Camera`", patch, pixels=64, rows=5, training=100),
    Case("`ColourMap`, `non_printability`, `total_variation`", printing, pixels=10_000),
    method(attacks.RotateShift(), images, LEAST, rows=1),
    method(attacks.RotateShift(), images, LEAST, pixels=64, rows=10, training=100),
    method(attacks.Flow(), images, LEAST, rows=5),
    method(solvers.LinearSolver(), BITS, CUBE, ", whole steps", rows=200),
    method(solvers.LinearSolver(), BITS, CUBE, ", whole steps", columns=20, rows=100),
    method(solvers.TreeSolver(), table(FOREST), L0, rows=50),
    method(solvers.Milp(), table(FOREST), BALL, ", forest", rows=1),
    method(solvers.Milp(), PERCEPTRON, BALL, ", MLP", rows=2),
    method(solvers.Exhaustive(), BITS, CUBE, rows=5),
    method(solvers.LinearObjective(), LINEAR, TRADE_OFF, rows=200),
    method(solvers.TreeObjective(), table(FOREST), BALL.replace(objective="least-score"), rows=10),
    method(solvers.WordSolver(), COUNTS, EDITS, rows=10),
    method(solvers.WordBound(), TF_IDF, EDITS, rows=20),
    method(solvers.EveryEdit(), TF_IDF, Threat("l0", 2, insert=False), rows=3),
    method(solvers.SmallestEdit(), TF_IDF, EDITS, rows=100),
    method(certify.SmallestMove(), BITS, CUBE, rows=1000),
    method(certify.Intervals(), module, BALL, rows=1000),
    method(certify.WongKolter(), module, BALL, rows=500),
    method(certify.Crown(), module, BALL, rows=500),
    method(certify.Crown(), module, BALL, units=10, rows=100, layers=2),
    method(certify.Crown(), module, BALL, classes=10, rows=100, training=1000),
    method(certify.Crown(), module, BALL, layers=1, rows=100, training=100),
    method(certify.Crown(), images, BALL, pixels=64, rows=200, training=100),
    method(certify.OptimisedCrown(), module, BALL, rows=2),
    method(certify.BranchAndBound(), module, BALL, rows=2),
    method(certify.RadialBound(), KERNEL, BALL, rows=20),
    method(certify.Lipschitz(), module, LEAST, rows=1000),
    method(certify.Lipschitz(), module, LEAST, classes=10, rows=100, training=1000),
    method(certify.Semidefinite(), module, BALL, rows=1000),
    method(certify.Semidefinite(), module, BALL, units=10, columns=200, rows=100),
    Case(
        "`lipschitz_bounds`",
        lambda size: partial(certify.lipschitz_bounds, *module(size)[:2]),
        units=10,
        layers=2,
    ),
    Case("`Smoothed`, in an audit", audit(smoothed, Threat("l2")), rows=3),
]
