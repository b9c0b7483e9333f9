"""Generated messages, and the cheapest evasion of a text by brute force."""

from collections import Counter
from itertools import combinations_with_replacement, product

import numpy as np

TOPICS = {
    "spam": ["win", "free", "prize", "cash", "offer", "claim"],
    "ham": ["lunch", "home", "mum", "later", "thanks"],
    "work": ["meeting", "report", "budget", "agenda"],
}
FILLER = ["the", "now", "your"]


def messages(n, seed=0, classes=("spam", "ham"), length=(2, 6)):
    """Texts that draw most of their words from their own topic, and their labels."""
    rng, labels = np.random.default_rng(seed), [classes[k % len(classes)] for k in range(n)]
    others = [word for name in classes for word in TOPICS[name]] + FILLER
    texts = [" ".join(rng.choice(TOPICS[label] * 3 + others, rng.integers(*length))) for label in labels]
    return texts, labels


def edit_count(before, after):
    """The words that came and went, in any order."""
    old, new = Counter(before.split()), Counter(after.split())
    return (old - new).total() + (new - old).total()


def cheapest(predict, text, wanted, *, insert, delete=True, synonyms=None, prices=(1, 1, 1), most=3):
    """The least cost of a text whose label is wanted, with up to `most` insertions."""
    fates = [
        [(word, 0)] + [("", prices[1])] * delete + [(s, prices[2]) for s in (synonyms or {}).get(word, ())]
        for word in text.split()
    ]
    endings = [words for k in range(most + 1) for words in combinations_with_replacement(insert, k)]
    costs = {}
    for body, ending in product(product(*fates), endings):
        candidate = " ".join(sorted(word for word in (*(word for word, _ in body), *ending) if word))
        cost = sum(price for _, price in body) + prices[0] * len(ending)
        costs[candidate] = min(cost, costs.get(candidate, np.inf))
    evades = np.isin(predict(list(costs)), wanted)
    return np.array(list(costs.values()), dtype=float)[evades].min(initial=np.inf)
