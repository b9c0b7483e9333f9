"""Membership inference and extraction, beside ART.

    python benchmarks/privacy.py DATA [membership | extraction]

Needs adversarial-robustness-toolbox and torch.
"""

import sys
import warnings
from itertools import product

import numpy as np
import pandas as pd
import torch
from art.attacks.extraction import CopycatCNN, KnockoffNets
from art.attacks.inference.membership_inference import (
    MembershipInferenceBlackBox,
    MembershipInferenceBlackBoxRuleBased,
    ShadowModels,
)
from art.estimators.classification import SklearnClassifier
from art.estimators.classification.scikitlearn import ScikitlearnClassifier
from common import find, print_row, timed
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

from sapper import privacy

#: Each table's label, and the number of members and of others.
TABLES = {"adult": ("income", 2000), "german_credit": ("class", 500)}
#: Rows to train on, in the pool and to score on; and sapper's queries.
EXTRACTION = {"adult": (5000, 5000, 3000, [500]), "german_credit": (300, 400, 300, [100, 200])}
SHADOWS, SEEDS = 8, 10


def load(folder, name):
    """Distinct rows, shuffled, one-hot encoded and standardised, as ART takes only numbers."""
    table = pd.read_csv(find(folder, f"{name}.csv.gz")).drop_duplicates().sample(frac=1, random_state=0)
    y = pd.factorize(table.pop(TABLES[name][0]), sort=True)[0]
    return scale(pd.get_dummies(table).to_numpy(float)).astype(np.float32), y


def strength(member, score):
    fpr, tpr, _ = roc_curve(member, score)
    return roc_auc_score(member, score), np.interp(0.01, fpr, tpr)


def art_attacks(model, X, y, member):
    """For each attack: AUC, true-positive rate at 1%, and CPU seconds if it uses shadow models."""
    target, labels = SklearnClassifier(model), np.eye(2)[y]
    shadows = ShadowModels(target, SHADOWS, random_state=0)
    (inside, outside), shadowing = timed(shadows.generate_shadow_dataset, X, labels)
    rule = MembershipInferenceBlackBoxRuleBased(target).infer(X, y)
    found, known = {"rule": (*strength(member, rule), None)}, np.arange(len(y)) % 2 == 0

    def attack(kind, rows, *training):
        learnt = MembershipInferenceBlackBox(target, attack_model_type=kind)
        learnt.fit(*training)
        return strength(member[rows], learnt.infer(X[rows], y[rows], probabilities=True).ravel())

    for kind in ("nn", "rf", "gb", "lr"):
        figures, seconds = timed(attack, kind, slice(None), *inside[:2], *outside[:2], inside[2], outside[2])
        found[f"shadows, {kind}"] = (*figures, shadowing + seconds)
        told = (part[known & side] for side in (member, ~member) for part in (X, y))
        found[f"half known, {kind}"] = (*attack(kind, ~known, *told), None)
    return found


def membership(folder):
    head = [
        "Table",
        "Model",
        "AUC",
        "Found at 1%",
        "Seconds",
        "The same with whole shadows",
        "ART's best AUC",
    ]
    print_row([*head, "Its best at 1%", "ART's seconds, nn / rf / gb / lr", "Its AUC with each"], head=True)
    learners = {
        "forest": RandomForestClassifier(random_state=0),
        "boosting": GradientBoostingClassifier(random_state=0),
    }
    for name, (_, n) in TABLES.items():
        X, y = (part[: 2 * n] for part in load(folder, name))
        for kind, learner in learners.items():
            model, sides, ours = clone(learner).fit(X[:n], y[:n]), [(X[:n], y[:n]), (X[n:], y[n:])], []
            for given in (None, learner):
                leak, seconds = timed(
                    privacy.membership, model, *sides, shadows=SHADOWS, learner=given, n_jobs=1
                )
                ours.append([f"{leak.auc:.3f}", f"{leak.tpr_at(0.01):.1%}", f"{seconds:.2f}"])
            peer = art_attacks(model, X, y, np.arange(2 * n) < n)
            best, shadowed = max(peer, key=lambda k: peer[k][0]), [f for f in peer.values() if f[2]]
            cells = [name, kind, *ours[0], ", ".join(ours[1]), f"{peer[best][0]:.3f} ({best})"]
            cells.append(f"{max(f[1] for f in peer.values()):.1%}")
            cells.append(" / ".join(f"{f[2]:.2f}" for f in shadowed))
            print_row([*cells, " / ".join(f"{f[0]:.3f}" for f in shadowed)])


class Thief(ScikitlearnClassifier):
    """A scikit-learn copy for ART, whose attacks pass the settings of a network to `fit`.

    Knockoff's adaptive choice also fits single rows. Its rewards "cert" and "div" do not read the outcome.
    """

    def fit(self, x, y, **_):
        if len(x) > 1:
            self.model.fit(x, y.argmax(axis=1))

    def predict(self, x, **_):
        return np.full((len(x), 2), 0.5)


def art_copies(model, learner, pool, labels, queries, seed):
    target = SklearnClassifier(model)
    attacks = [
        CopycatCNN(target, nb_stolen=queries),
        KnockoffNets(target, nb_stolen=queries, sampling_strategy="adaptive", reward="cert", verbose=False),
    ]
    np.random.seed(seed)  # noqa: NPY002 - ART draws from the global generator
    return [
        attack.extract(pool, y, thieved_classifier=Thief(clone(learner))).model
        for attack, y in zip(attacks, [None, labels])
    ]


def extraction(folder):
    head = ["Table", "Model", "Queries", "Fidelity", "ART's queries", "ART, the model's learner"]
    print_row([*head, "ART, sapper's learner", "Lead over the best"], head=True)
    learners = {
        "logistic": LogisticRegression(max_iter=1000),
        "forest": RandomForestClassifier(random_state=0),
        "network": MLPClassifier((32,), max_iter=50, random_state=0),
    }
    for name, (*sizes, budgets) in EXTRACTION.items():
        X, y = load(folder, name)
        train, pool, test, _ = np.split(np.arange(len(y)), np.cumsum(sizes))
        for queries, (kind, learner) in product(budgets, learners.items()):
            model, runs = clone(learner).fit(X[train], y[train]), []
            for seed in range(SEEDS):
                ours = privacy.extract(model.predict, X[pool], queries, test=X[test], seed=seed)
                copies = [
                    copy
                    for given in (learner, ours.model)
                    for copy in art_copies(model, given, X[pool], y[pool], 2 * queries, seed)
                ]
                runs.append([ours.fidelity, *(c.score(X[test], model.predict(X[test])) for c in copies)])
            runs = 100 * np.array(runs)
            lead = runs[:, 0] - runs[:, 1 + runs[:, 1:].mean(axis=0).argmax()]
            ours, *peers = (f"{share:.1f}" for share in runs.mean(axis=0))
            cells = [name, kind, queries, ours, 2 * queries, " / ".join(peers[:2]), " / ".join(peers[2:])]
            print_row([*cells, f"{lead.mean():+.1f} ± {lead.std(ddof=1) / SEEDS**0.5:.1f}"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    for part in (membership, extraction):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part(sys.argv[1])
            print()
