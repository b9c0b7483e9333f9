"""Audit spam filters on the SMS Spam Collection, and one with a vocabulary of 100,000 words.

Usage: python benchmarks/text.py DATA_FOLDER
"""

import resource
import sys

import numpy as np
import pandas as pd
from common import find, print_row, timed
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import BernoulliNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import sapper

FILTERS = {
    "counts + multinomial naive Bayes": (CountVectorizer(), MultinomialNB()),
    "counts + Bernoulli naive Bayes": (CountVectorizer(), BernoulliNB()),
    "TF-IDF + logistic regression": (TfidfVectorizer(), LogisticRegression(C=10)),
    "TF-IDF + linear SVM": (TfidfVectorizer(), LinearSVC()),
    "TF-IDF bigrams + linear SVM": (TfidfVectorizer(ngram_range=(1, 2)), LinearSVC()),
}


def report(name, rows, model, texts, labels, **threat):
    result, seconds = timed(sapper.audit, model, texts, labels, sapper.Threat(norm="l0", **threat), n_jobs=1)
    evaded = result.status == "evaded"
    means = [f"{end[evaded].mean():.2f}" for end in (result.lower, result.upper)]
    shares = [
        f"{evaded.sum()} of {(result.attacked & (result.upper > 0)).sum()}",
        f"{result.exact[evaded].mean():.0%}",
    ]
    print_row([name, rows, *shares, *means, f"{result.attacked.sum() / seconds:,.0f}"])


def large_vocabulary(words=100_000, rows=10_000, length=40):
    """Generated texts in which every word occurs, labelled by a hidden linear rule."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(np.arange(rows * length) % words).reshape(rows, length)
    texts = [" ".join(f"w{k}" for k in row) for row in chosen]
    return texts, rng.normal(size=words)[chosen].sum(axis=1) > 0


def main(folder):
    table = pd.read_csv(find(folder, "sms_spam.csv.gz"))
    train, test = train_test_split(table, test_size=0.25, random_state=0)
    print_row(
        ["Filter", "Rows", "Evaded", "Exact", "Mean lower", "Mean upper", "Messages a second"], head=True
    )
    for name, steps in FILTERS.items():
        model = make_pipeline(*steps).fit(train["text"], train["label"])
        report(name, "all", model, test["text"], test["label"])
        report(name, "spam", model, test["text"], test["label"], source=["spam"])
    texts, labels = large_vocabulary()
    for name, steps in list(FILTERS.items())[:3]:
        report(name, "100,000 words", make_pipeline(*steps).fit(texts, labels), texts[:500], labels[:500])
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
