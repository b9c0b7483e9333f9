import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from texts import edit_count, messages

import sapper

TRAIN, (TEXTS, _) = messages(200, length=(4, 10)), messages(20, 1, length=(4, 10))
OPAQUE = {
    "bigrams": make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression()),
    "characters": make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3)), LogisticRegression()
    ),
    "stems": make_pipeline(CountVectorizer(analyzer=lambda s: [w[:3] for w in s.split()]), MultinomialNB()),
    "forest": make_pipeline(CountVectorizer(), RandomForestClassifier(5, random_state=0)),
    "union": make_pipeline(make_union(CountVectorizer(), TfidfVectorizer()), LogisticRegression()),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_an_opaque_model_is_evaded_and_never_certified(name):
    model = OPAQUE[name].fit(*TRAIN)
    result = sapper.audit(model, TEXTS)
    assert (result.status == "evaded").all()
    assert (result.lower == 1).all()
    assert result.notes
    assert (model.predict(result.adversarial) != model.predict(TEXTS)).all()
    assert all(edit_count(*pair) <= cost for *pair, cost in zip(TEXTS, result.adversarial, result.upper))


@pytest.mark.parametrize(("access", "slack"), [("scores", 1.05), ("labels", 1.2)])
def test_queries_are_limited_and_come_near_the_optimum(access, slack):
    model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(*TRAIN)
    least = sapper.audit(model, TEXTS).upper
    result = sapper.audit(model, TEXTS, None, sapper.Threat(access=access, queries=150))
    assert result.queries.max() <= 150
    assert (result.lower == least).all()
    assert result.upper.mean() <= slack * least.mean()


def test_the_model_sees_no_more_texts_than_the_queries_counted():
    model, seen = make_pipeline(CountVectorizer(), MultinomialNB()).fit(*TRAIN), []

    def predict(texts):
        seen.extend(texts)
        return model.predict(texts)

    sapper.audit(predict, TEXTS, None, sapper.Threat(access="labels", queries=0))
    before = len(seen)
    result = sapper.audit(predict, TEXTS, None, sapper.Threat(access="labels", queries=7))
    assert len(seen) - 2 * before == result.queries.sum() <= 7 * len(TEXTS)


def test_a_function_of_a_series():
    def blocklist(texts):
        return np.where(texts.str.count("free|prize") > 0, "spam", "ham")

    texts = pd.Series(["A free, free prize for you", "see you at home"], index=[7, 9], name="body")
    result = sapper.audit(blocklist, texts, ["spam", "ham"])
    assert result.upper.tolist() == [3, 1]
    assert result.adversarial[7] == "A , for you"
    assert result.adversarial.name == "body"


def test_a_model_that_reads_only_the_beginning_is_padded_in_front():
    def opening(texts):
        return ["spam" if "win" in text.split()[:3] else "ham" for text in texts]

    threat = sapper.Threat(delete=False, insert=["hello"], source=["spam"])
    result = sapper.audit(opening, ["win it all today", "hello there"], None, threat)
    assert result.adversarial[0] == "hello hello hello win it all today"


def test_results_repeat():
    model = OPAQUE["forest"].fit(*TRAIN)
    first, second = (sapper.audit(model.predict, TEXTS, time_limit=None) for _ in range(2))
    assert first.adversarial == second.adversarial
