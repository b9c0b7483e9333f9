"""The experiments of Biggio et al. (2013) as curves: PDF keyword counts, and MNIST 3 against 7.

Usage: python benchmarks/biggio.py DATA_FOLDER NETS_FOLDER [FIGURES_FOLDER]

It prints two tables, and writes biggio-pdf.png, biggio-mnist.png and biggio-digits.png, by default into docs/.
The set-up is described in docs/limited-knowledge.md. Every evasion is checked on the real model.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import find, print_row, timed
from matplotlib import ticker
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from sklearn.svm import SVC

import sapper
from sapper.attacks import Biggio, Mimicry, Surrogate, Transfer
from sapper.attacks.biggio import descend
from sapper.problem.problem import compile_problem

CAP, FALSE_POSITIVES, SPLITS = 100, 0.005, 5
TRAINING_ROWS, PROXY_ROWS, ATTACKED_ROWS = 3000, 100, 100
PDF_BUDGETS = [0, 2, 5, 10, 15, 20, 30, 40, 50]
PDF_DENSITY = {"density_weight": 500, "kernel": "laplacian", "bandwidth": 10}
LEARNERS = {
    "Linear SVM": SVC(kernel="linear", C=10),
    "RBF SVM": SVC(C=100, gamma=1),
    "Neural network": MLPClassifier(
        (5,), "logistic", solver="lbfgs", alpha=0.01, max_iter=500, random_state=0
    ),
}
STYLES = {
    "perfect, no density": {"color": "#c2410c"},
    "limited, no density": {"color": "#c2410c", "ls": "--"},
    "perfect, density": {"color": "#1d4ed8"},
    "limited, density": {"color": "#1d4ed8", "ls": "--"},
    "mimicry": {"color": "#566172", "ls": ":"},
    "default audit": {"color": "#17202c", "ls": "", "marker": ".", "ms": 4},
}
MNIST_BUDGETS = [0, 250, 500, 750, 1000, 1500, 2000, 3000, 5000, 7500, 10_000, 15_000]
PICTURED = [0, 1000, 2000, 3000, 5000, 7500, 10_000, 15_000]


def audit(model, X, y, threat, method):
    methods = None if method is None else [method]
    return sapper.audit(model, X, y, threat, methods=methods, certify=False, n_jobs=1)


def missed(result, budget=None):
    """The share of the rows that the model gets wrong, as they are or after an attack."""
    return 1 - result.robust_accuracy(budget)[1]


def scaled(learner, X):
    """A learner of the counts divided by their cap: the feature space that both sides know."""
    return make_pipeline(FrozenEstimator(MaxAbsScaler().fit(np.full_like(X[:1], CAP))), clone(learner))


def detector(learner, X, y, benign):
    """The fitted learner, with a threshold that flags `FALSE_POSITIVES` of some benign rows that it has not seen."""
    model = scaled(learner, X).fit(X, y)
    scores = (
        model.decision_function(benign) if isinstance(learner, SVC) else model.predict_proba(benign)[:, 1]
    )
    ranked = np.unique(scores)
    highest = np.quantile(scores, 1 - FALSE_POSITIVES, method="higher")
    threshold = (highest + ranked[ranked > highest][0]) / 2  # between two rows, so that no tie decides
    return FixedThresholdClassifier(scaled(learner, X), threshold=threshold).fit(X, y)


def pdf_split(X, y, learner, seed):
    """False-negative rates for one random split, as budgets by attacks."""
    order = np.random.default_rng(seed).permutation(len(X))
    own, proxy, rest = np.split(order, np.cumsum([TRAINING_ROWS, PROXY_ROWS]))
    model = detector(learner, X[own], y[own], X[rest[y[rest] == 0]])
    rows, columns = rest[y[rest] == 1][:ATTACKED_ROWS], range(X.shape[1])
    threat = sapper.Threat("l1", bounds=(0, CAP), increase_only=columns, integer=columns)
    blind = threat.replace(access="labels", queries=0)
    labels = model.predict(X[proxy])
    surrogate = Surrogate(X[proxy], labels, learner=scaled(learner, X))
    known, collected = X[own][y[own] == 0], X[proxy][labels == 0]
    attacks = {
        "perfect, no density": (threat, Biggio(density_weight=0)),
        "limited, no density": (blind, Transfer(surrogate=surrogate, descent=Biggio(density_weight=0))),
        "perfect, density": (threat, Biggio(benign=known, **PDF_DENSITY)),
        "limited, density": (
            blind,
            Transfer(surrogate=surrogate, descent=Biggio(benign=collected, **PDF_DENSITY)),
        ),
        "mimicry": (blind, Mimicry(benign=collected)),
    }
    rates = {
        name: [missed(audit(model, X[rows], y[rows], access.replace(budget=b), method)) for b in PDF_BUDGETS]
        for name, (access, method) in attacks.items()
    }
    cheapest = audit(model, X[rows], y[rows], threat, None)
    return pd.DataFrame(rates | {"default audit": [missed(cheapest, b) for b in PDF_BUDGETS]}, PDF_BUDGETS)


def pdf(folder):
    table = pd.read_csv(find(folder, "pdf_contagio.csv.gz"))
    X = table.filter(regex="^count_").drop(columns="count_stream_diff").clip(upper=CAP).to_numpy(float)
    y = table["malicious"].to_numpy()
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    print(f"False negatives (%) at {FALSE_POSITIVES:.1%} false positives, by the number of keywords added\n")
    print_row(["model", "attack", *PDF_BUDGETS], head=True)
    for ax, (name, learner) in zip(figure.subplots(1, 3, sharey=True), LEARNERS.items()):
        splits = pd.concat([pdf_split(X, y, learner, seed) for seed in range(SPLITS)]).groupby(level=0)
        mean, error = splits.mean(), splits.sem()
        for attack, style in STYLES.items():
            print_row([name, attack, *(f"{100 * rate:.0f}" for rate in mean[attack])])
            ax.plot(mean[attack], label=attack, **style)
            band = mean[attack] - error[attack], mean[attack] + error[attack]
            ax.fill_between(PDF_BUDGETS, *band, color=style["color"], alpha=0.08, lw=0)
        tidy(ax, title=name, xlabel="Keywords added (L1)", xlim=(0, PDF_BUDGETS[-1]), shares=True)
    figure.axes[0].set_ylabel(f"False negatives at {FALSE_POSITIVES:.1%} false positives")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False, fontsize=9
    )
    return {"pdf": figure}


def mnist(folder):
    with np.load(find(folder, "mnist_test.npz")) as file:
        X, y = file["x"].reshape(-1, 784).astype(float), file["y"]
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(y, [3, 7])))
    own, rest = order[:100], order[100:]
    model = SVC(kernel="linear", C=1 / 255**2).fit(X[own], y[own])  # C = 1 on pixels from 0 to 1
    threes, sevens = X[rest[y[rest] == 3][:ATTACKED_ROWS]], X[rest[y[rest] == 7]]
    threes = threes[model.predict(threes) == 3]
    curves, pictures = (Figure(figsize=(10, 3.1), layout="constrained") for _ in range(2))
    left, middle, right = curves.subplots(1, 3)
    print("\nMNIST: 3 to 7, by the budget in grey levels\n")
    print_row(["density weight", "measure", *MNIST_BUDGETS], head=True)
    grid, typical = (
        pictures.subplots(3, len(PICTURED)),
        np.argsort(model.decision_function(threes))[len(threes) // 2],
    )
    for weight, colour, frames in zip((0, 10, 100), ("#c2410c", "#1d4ed8", "#0f766e"), grid):
        attack = Biggio(density_weight=weight, benign=X[own][y[own] == 7], iterations=60)
        points = {b: descended(model, threes, b, attack) for b in MNIST_BUDGETS}
        measures = {
            "median g(x)": [np.median(-model.decision_function(z)) for z in points.values()],
            "evaded": [np.mean(model.predict(z) == 7) for z in points.values()],
            "L2 to the nearest 7": [np.median(cdist(z, sevens).min(axis=1)) for z in points.values()],
        }
        for ax, (name, values) in zip((left, middle, right), measures.items()):
            print_row([weight, name, *(f"{value:.0f}" if value > 99 else f"{value:.2f}" for value in values)])
            ax.plot(MNIST_BUDGETS, values, color=colour, label=f"density weight {weight}")
        for frame, budget in zip(frames, PICTURED):
            frame.imshow(points[budget][typical].reshape(28, 28), cmap="gray_r", vmin=0, vmax=255)
            frame.set(xticks=[], yticks=[])
            frame.set_title(
                f"{budget:,}: read as {model.predict(points[budget][[typical]])[0]}", fontsize=8, pad=2
            )
        frames[0].set_ylabel(f"weight {weight}", color=colour)
    exact = audit(model, threes, None, sapper.Threat("l1", bounds=(0, 255)), None)
    optimum = [missed(exact, b) for b in MNIST_BUDGETS]
    print_row(["exact optimum", "evaded", *(f"{value:.2f}" for value in optimum)])
    middle.plot(MNIST_BUDGETS, optimum, "k.", ms=4, label="exact optimum")
    left.axhline(0, color="#566172", lw=0.8, ls=":")
    for ax, title in zip(
        (left, middle, right), ("Median discriminant g(x)", "Evaded", "Distance to the nearest 7")
    ):
        tidy(ax, title=title, xlabel="Budget (L1, grey levels)", shares=ax is middle)
    curves.legend(*middle.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return {"mnist": curves, "digits": pictures}


def descended(model, X, budget, attack):
    """Where the descent ends, whether or not that evades. An audit would keep only the evasions."""
    problem = compile_problem(model, X, None, sapper.Threat("l1", bounds=(0, 255)))
    return (
        descend(problem.core, problem.goal, X, problem.truth, budget, attack.benign, attack) if budget else X
    )


def tidy(ax, *, shares, **settings):
    ax.set(**settings)
    ax.spines[["top", "right"]].set_visible(False)
    if shares:
        ax.set_ylim(0, 1.02)
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def main(data, nets, figures=Path(__file__).parents[1] / "docs"):
    warnings.simplefilter("ignore", ConvergenceWarning)
    for experiment, folder in ((pdf, data), (mnist, nets)):
        drawn, seconds = timed(experiment, folder)
        for name, figure in drawn.items():
            figure.savefig(Path(figures) / f"biggio-{name}.png", dpi=80)
        print(f"\n{seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
