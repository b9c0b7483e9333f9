import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import BernoulliNB, ComplementNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from texts import cheapest, edit_count, messages

import sapper
from sapper.solvers.milp.program import Program

LOGISTIC = LogisticRegression(C=5)
LINEAR = {
    "multinomial": make_pipeline(CountVectorizer(), MultinomialNB()),
    "complement": make_pipeline(CountVectorizer(stop_words="english"), ComplementNB()),
    "bernoulli": make_pipeline(TfidfVectorizer(), BernoulliNB()),
    "binary": make_pipeline(CountVectorizer(binary=True), LinearSVC()),
    "selected": make_pipeline(CountVectorizer(), SelectKBest(chi2, k=8), LOGISTIC),
    "idf only": make_pipeline(TfidfVectorizer(norm=None, dtype=np.float32), LOGISTIC),
    "hashed": make_pipeline(HashingVectorizer(n_features=16, norm=None), LOGISTIC),
    "hashed binary": make_pipeline(HashingVectorizer(n_features=16, norm=None, binary=True), LOGISTIC),
    "split": make_pipeline(CountVectorizer(analyzer=str.split), LOGISTIC),
    "threshold": FixedThresholdClassifier(make_pipeline(CountVectorizer(), MultinomialNB()), threshold=0.8),
    "search": GridSearchCV(make_pipeline(CountVectorizer(), LOGISTIC), {"logisticregression__C": [1]}, cv=2),
}
CURVED = {
    "tfidf": make_pipeline(TfidfVectorizer(), LOGISTIC),
    "sublinear": make_pipeline(CountVectorizer(), TfidfTransformer(sublinear_tf=True), LinearSVC()),
    "log": make_pipeline(TfidfVectorizer(sublinear_tf=True, norm=None), LOGISTIC),
    "l1": make_pipeline(TfidfVectorizer(norm="l1"), LOGISTIC),
    "binary tfidf": make_pipeline(TfidfVectorizer(binary=True), SelectKBest(chi2, k=10), MultinomialNB()),
    "hashed l2": make_pipeline(HashingVectorizer(n_features=16), SVC(kernel="linear")),
}
INSERT = ["lunch", "mum", "the", "win", "cash"]
SYNONYMS = {"free": ["gratis", "home"], "win": ["your"], "lunch": ["prize", "brunch"], "later": ["now"]}
THREATS = {
    "plain": ({"insert": INSERT}, {"insert": INSERT}),
    "priced": (
        {"insert": INSERT, "synonyms": SYNONYMS, "weights": {"insert": 1.5, "delete": 0.7, "replace": 1.1}},
        {"insert": INSERT, "synonyms": SYNONYMS, "prices": (1.5, 0.7, 1.1)},
    ),
    "no insertion": ({"insert": False, "synonyms": SYNONYMS}, {"insert": [], "synonyms": SYNONYMS}),
}


def fitted(model, classes=("spam", "ham"), seed=0):
    return clone(model).fit(*messages(61, seed, classes))


def check(model, texts, threat, truth, *, exact, target=None, **options):
    """Compare the brackets with brute force, which is complete up to the price of four insertions."""
    result = sapper.audit(
        model, texts, None, sapper.Threat("l0", target=target, **threat), time_limit=None, **options
    )
    complete = 4 * truth.get("prices", (1,))[0] if truth["insert"] else np.inf
    for row in np.flatnonzero(result.attacked):
        wanted = target or [label for label in model.classes_ if label != result.predicted[row]]
        least = cheapest(model.predict, texts[row], wanted, **truth)
        assert result.lower[row] <= least + 1e-9
        assert result.upper[row] >= min(least, complete) - 1e-9
        if exact and least <= complete:
            assert result.exact[row]
            assert result.upper[row] == pytest.approx(least)
        if result.status[row] == "evaded":
            assert model.predict([result.adversarial[row]])[0] in wanted
    return result


@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("name", LINEAR)
def test_linear_models_are_solved_exactly(name, threat):
    check(fitted(LINEAR[name]), messages(6, 1)[0], *THREATS[threat], exact=True)


@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("name", CURVED)
def test_the_bound_for_tfidf_is_sound(name, threat):
    result = check(fitted(CURVED[name]), messages(8, 2)[0], *THREATS[threat], exact=threat == "no insertion")
    assert "WordBound" in result.proved_by


@pytest.mark.parametrize("method", [sapper.solvers.WordBound(), sapper.solvers.WordSolver()])
@pytest.mark.parametrize("name", ["multinomial", "binary", "hashed"])
def test_each_proof_is_sound_with_no_witness_to_go_by(name, method):
    exact = isinstance(method, sapper.solvers.WordSolver)
    check(fitted(LINEAR[name]), messages(6, 3)[0], *THREATS["priced"], exact=exact, methods=[method])


@pytest.mark.parametrize("target", [None, ["work"]])
@pytest.mark.parametrize("name", ["multinomial", "bernoulli", "tfidf", "hashed l2"])
def test_three_classes(name, target):
    classes, words = ("spam", "ham", "work"), ["lunch", "win", "report", "agenda"]
    model, texts = fitted((LINEAR | CURVED)[name], classes), messages(6, 4, classes)[0]
    check(model, texts, {"insert": words}, {"insert": words}, exact=name in LINEAR, target=target)


@pytest.mark.parametrize("name", ["multinomial", "bernoulli", "tfidf"])
def test_the_whole_vocabulary_is_covered_and_costs_count_words(name):
    model, texts = fitted((LINEAR | CURVED)[name]), messages(4, 5, length=(2, 4))[0]
    result = check(model, texts, {}, {"insert": list(model[0].vocabulary_)}, exact=True)
    assert [edit_count(*pair) for pair in zip(texts, result.adversarial)] == result.upper.tolist()


def by_hand(weights, bias):
    model = make_pipeline(CountVectorizer(vocabulary=list(weights)), LogisticRegression())
    model.fit(list(weights), ["spam"] + ["ham"] * (len(weights) - 1))
    model[1].coef_, model[1].intercept_ = np.array([list(weights.values())], float), np.array([bias], float)
    return model


def test_a_tie_goes_to_the_first_class():
    result = sapper.audit(
        by_hand({"win": 1, "mum": -1}, 0), ["win win win", "mum mum mum"], None, sapper.Threat()
    )
    assert result.lower.tolist() == result.upper.tolist() == [3, 4]


def test_a_long_evasion_is_exact():
    threat = sapper.Threat(delete=False)
    result = sapper.audit(by_hand({"win": 100.3, "mum": -0.1}, 0.05), ["win"], None, threat)
    assert result.lower[0] == result.upper[0] == 1004


def test_a_payload_that_cannot_be_outweighed_is_safe_at_any_cost():
    threat = sapper.Threat(immutable=["win"], insert=["now", "unheard"])
    result = sapper.audit(
        by_hand({"win": 2.1, "now": 0.3, "mum": -1}, -1), ["Win now!", "now " * 4], None, threat
    )
    assert result.status.tolist() == ["certified", "evaded"]


@pytest.mark.parametrize("name", ["multinomial", "binary", "tfidf"])
@pytest.mark.parametrize("budget", [0, 1, 2.5])
def test_a_budget_is_decided(name, budget):
    model, texts = fitted((LINEAR | CURVED)[name]), messages(20, 6)[0]
    least = sapper.audit(model, texts).upper
    result = sapper.audit(model, texts, None, sapper.Threat("l0", budget))
    assert result.status.tolist() == np.where(least <= budget, "evaded", "certified").tolist()


def test_regression():
    texts, labels = messages(40)
    model = make_pipeline(CountVectorizer(), Ridge()).fit(texts, np.equal(labels, "spam") * 5.0)
    result = sapper.audit(model, texts[:5], None, sapper.Threat(deviation=3, delete=False))
    assert result.exact.all()
    assert (result.upper == 3 // np.abs(model[1].coef_).max() + 1).all()


def test_any_model_is_exact_without_insertions():
    forest = make_pipeline(CountVectorizer(), RandomForestClassifier(5, random_state=0))
    check(fitted(forest), messages(8, 7)[0], *THREATS["no insertion"], exact=True)


def test_words_that_accent_stripping_joins_get_no_proof_from_the_weights():
    model = by_hand({"win": 1, "mum": -3, "home": -0.1}, 1)
    model[0].set_params(strip_accents="ascii")
    result = sapper.audit(model, ["win win mum\u2019s"], None, sapper.Threat(insert=["home"]))
    assert model.predict(["win win mum\u2019"])[0] == "ham"
    assert result.lower[0] == 1


@pytest.mark.parametrize("name", ["multinomial", "binary", "tfidf"])
def test_a_confidence_margin(name):
    model, texts = fitted((LINEAR | CURVED)[name]), messages(8, 8)[0]

    def confident(texts):
        scores = getattr(model, "decision_function", lambda t: np.diff(model.predict_log_proba(t))[:, 0])(
            texts
        )
        return scores <= -0.5

    threat = sapper.Threat(insert=INSERT, target=["ham"], margin=0.5)
    result = sapper.audit(model, texts, None, threat)
    for row in np.flatnonzero(result.attacked):
        assert result.exact[row]
        assert result.upper[row] == cheapest(confident, texts[row], [True], insert=INSERT, most=5)


def test_an_emptied_text_that_ties_under_equal_priors_is_ruled_out():
    model = make_pipeline(CountVectorizer(), MultinomialNB()).fit(
        ["win cash now", "mum mum mum home"], ["spam", "ham"]
    )
    result = sapper.audit(model, ["mum mum", "win"], None, sapper.Threat(insert=["win"]))
    assert result.lower.tolist() == result.upper.tolist() == [3, 1]


def test_words_that_no_row_holds_are_not_proved_harmless():
    model, texts = fitted(LINEAR["hashed"]), ["win cash win cash win cash free free prize"]
    result = sapper.audit(model, texts, None, sapper.Threat("l0", 3, delete=False))
    assert (result.status[0], result.lower[0]) == ("unknown", 1)
    assert "List the words" in result.notes[0]


def test_the_verdict_counts_words():
    assert " word" in sapper.audit(fitted(LINEAR["multinomial"]), messages(6, 1)[0]).verdict()


def test_a_pipeline_that_picks_its_text_out_of_a_frame():
    texts, labels = messages(61, 0)
    frame = pd.DataFrame({"body": texts, "length": [len(text) for text in texts]})
    model = make_pipeline(make_column_transformer((CountVectorizer(), "body")), MultinomialNB()).fit(
        frame, labels
    )
    result = sapper.audit(model, frame["body"][:6])
    assert result.exact.all()
    np.testing.assert_array_equal(result.upper, sapper.audit(fitted(LINEAR["multinomial"]), texts[:6]).upper)
    with pytest.raises(sapper.InputError, match="pass that column alone"):
        sapper.audit(model, frame)

    both = make_pipeline(
        make_column_transformer((CountVectorizer(), "body"), remainder="passthrough"), clone(LOGISTIC)
    )
    with pytest.raises(sapper.InputError, match="several columns"):
        sapper.audit(both.fit(frame, labels), frame["body"])
    assert "evaded" in sapper.audit(both, frame[:3], None, sapper.Threat(immutable=["body"])).status


def test_a_protected_phrase_may_span_any_white_space():
    threat = sapper.Threat(immutable=["free prize"], insert=False)
    assert set(
        sapper.audit(fitted(LINEAR["multinomial"]), ["free\nprize", "free  prize"], None, threat).status
    ) == {"certified"}


def test_a_long_message_is_proved_without_an_integer_program(monkeypatch):
    model, text = (
        fitted(LINEAR["multinomial"]),
        " ".join(["win", "cash", "free", "prize"] * 40 + ["lunch"] * 9),
    )
    solve, asked = Program.solve, []
    monkeypatch.setattr(Program, "solve", lambda *a, **k: asked.append(k["relaxed"]) or solve(*a, **k))
    result = sapper.audit(model, [text], None, sapper.Threat(insert=False), time_limit=None)
    assert (asked, result.lower) == ([True], result.upper)
    counts, weights = model[0].transform([text]).toarray()[0], np.diff(model[1].feature_log_prob_, axis=0)[0]
    margin = counts @ weights + np.diff(model[1].class_log_prior_)[0]
    assert result.upper == (np.sort(weights.repeat(counts))[::-1].cumsum() > margin).argmax() + 1
