"""How many words does it take to get past a spam filter? The messages are generated, and harmless."""

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import sapper

PHRASES = {
    "spam": [
        "Win a FREE prize",
        "claim your voucher now",
        "limited offer",
        "free cake for you",
        "reply today",
    ],
    "ham": ["See you at lunch", "thanks for the cake", "running late today", "call your mum", "home by six"],
}
rng = np.random.default_rng(0)
labels = ["spam", "ham"] * 150
texts = [", ".join(rng.choice(PHRASES[label], rng.integers(2, 5), replace=False)) + "!" for label in labels]

spammer = sapper.Threat(norm="l0", source=["spam"], immutable=["prize", "voucher"])
threats = {
    "adds and removes words": spammer,
    "only adds good words": spammer.replace(delete=False),
    "only rewords": spammer.replace(insert=False, synonyms={"free": ["gratis"], "reply": ["call"]}),
    "sees 50 decisions": spammer.replace(access="labels", queries=50),
}
for steps in ((CountVectorizer(), MultinomialNB()), (TfidfVectorizer(), LogisticRegression())):
    model = make_pipeline(*steps).fit(texts[:260], labels[:260])
    for name, threat in threats.items():
        result = sapper.audit(model, texts[260:], labels[260:], threat)
        print(f"{result.model}, against a spammer who {name}\n  {result.verdict()}")
        row = int(np.argmax(result.status == "evaded"))
        print(f"  {texts[260 + row]!r} becomes {result.adversarial[row]!r}\n")
