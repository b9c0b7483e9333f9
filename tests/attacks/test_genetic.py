from collections import Counter
from copy import deepcopy
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import sapper
from sapper.attacks.genetic import Genetic


def add(counts, rng):
    counts["a"] += 1  # in place, on purpose
    return counts


def double(counts, rng):
    return counts | {"b": 2 * counts["b"] + 1}


def move(counts, rng):
    return {"a": counts["a"] - 1, "b": counts["b"] + counts["a"]}


def score(objects):
    return np.array([9.5 - abs(o["a"] - 4) * 0.3 - o["a"] - o["b"] for o in objects])


def works(original, changed):
    return changed["b"] <= 7 and changed["a"] >= 0


MUTATIONS = [add, double, move]
OBJECTS = [{"a": a, "b": b} for a in range(4) for b in range(3)]
PRICES = {"add": 1.0, "double": 1.5, "move": 0.75}


def audit(model=score, objects=OBJECTS, methods=None, **settings):
    threat = sapper.Threat(**{"mutations": MUTATIONS, "still_works": works} | settings)
    return sapper.audit(model, objects, None, threat, time_limit=None, methods=methods)


def replayed(start, names):
    for name in names:
        start = globals()[name](dict(start), None)
    return start


def cheapest(start, prices):
    traces = (trace for length in range(1, 8) for trace in product(prices, repeat=length))
    ends = ((sum(map(prices.get, trace)), replayed(start, trace)) for trace in traces)
    return min(cost for cost, end in ends if works(start, end) and score([end])[0] <= 0)


@pytest.mark.parametrize("access", ["scores", "labels"])
@pytest.mark.parametrize("prices", [dict.fromkeys(PRICES, 1), PRICES], ids=["count", "priced"])
def test_it_finds_the_cheapest_trace(access, prices):
    before = deepcopy(OBJECTS)
    result = audit(weights=prices, access=access)
    assert before == OBJECTS
    np.testing.assert_allclose(result.upper, [cheapest(start, prices) for start in OBJECTS])
    assert (result.lower == min(prices.values())).all()
    assert result.changes()["change"].isna().all()
    for row, lines in result.changes().groupby("row"):
        assert replayed(OBJECTS[row], lines["feature"]) == result.adversarial[row]
        assert lines["cost"].sum() == result.upper[row]


def test_a_budget_splits_the_rows_as_brute_force_does():
    truth = np.array([cheapest(start, PRICES) for start in OBJECTS])
    result = audit(weights=PRICES, budget=np.median(truth))
    np.testing.assert_array_equal(result.status, np.where(truth <= np.median(truth), "evaded", "unknown"))
    assert set(audit(weights=PRICES, budget=0.5).status) == {"certified"}
    assert audit(budget=0.5).changes().empty


def test_no_content_is_checked_twice_and_queries_are_limited():
    checked, asked = Counter(), []

    def check(original, changed):
        checked[str(original), str(changed)] += 1
        original.clear()
        return works(original, changed)

    def model(objects):
        asked.append(len(objects))
        return score(objects)

    result = audit(model, still_works=check, access="scores", queries=15)
    assert max(checked.values()) == 1
    assert result.queries.max() == 15
    assert sum(asked[2:]) == result.queries.sum()  # after the calls that open the model
    assert len(asked) < result.queries.sum() / 4
    assert all(OBJECTS)


def append(text, rng):
    return text + "abcdefghijklmnopqrstuvwxyz"[rng.integers(26)]


def test_random_steps_are_replayed_shrunk_and_shared():
    def model(texts):
        return ["ham" if {"q", "z"} <= set(text) else "spam" for text in texts]

    texts = pd.Series([f"#{k}" for k in range(20)], index=range(100, 120))
    settings = {"mutations": [append], "still_works": None, "access": "labels", "target": ["ham"]}
    result = audit(model, texts, **settings)
    assert (result.upper == 2).all()
    assert result.adversarial.index.equals(texts.index)
    assert all(sorted(new.removeprefix(old)) == ["q", "z"] for old, new in zip(texts, result.adversarial))
    assert audit(model, texts, **settings).adversarial.equals(result.adversarial)
    within = audit(model, texts, budget=3, **settings)
    assert (within.upper == 2).all()
    assert within.queries[4:].max() <= 5 < within.queries[:4].min()


def test_a_pipeline_whose_extractor_refuses_some_objects():
    class Damaged(Exception):
        pass

    def extract(objects):
        if any(o["a"] < 0 for o in objects):
            raise Damaged
        return [[o.pop("a"), o.pop("b")] for o in objects]

    model = make_pipeline(FunctionTransformer(extract), LogisticRegression())
    model.fit(deepcopy(OBJECTS), [o["a"] + o["b"] > 3 for o in OBJECTS])
    result = audit(model, tuple(OBJECTS), still_works=None, source=[False])
    evaded = result.status == "evaded"
    assert (evaded == result.attacked).all()
    assert model.predict(deepcopy(result.adversarial))[evaded].all()


def test_functions_that_fail_are_left_out_and_named():
    def broken(counts, rng):
        raise KeyError("c")

    result = audit(
        mutations=[add, broken, lambda o, rng: None], still_works=lambda old, new: 1 / (new["a"] - 5)
    )
    assert set(result.changes()["feature"]) == {"add"}
    assert all(o["a"] != 5 for o in result.adversarial)
    assert {note.split()[0] for note in result.notes} >= {"broken", "<lambda>", "still_works"}
    with pytest.raises(sapper.InputError, match="mutations: every call failed; broken with KeyError"):
        audit(mutations=[broken])
    with pytest.raises(sapper.InputError, match="still_works: every call failed"):
        audit(still_works=lambda changed: True)


def test_objects_that_cannot_be_pickled():
    objects = [o | {"hook": lambda: None} for o in OBJECTS[-2:]]
    assert audit(objects=objects, mutations=[add]).upper.tolist() == [5, 4]


def test_no_time_finds_nothing_and_proves_no_more():
    result = sapper.audit(score, OBJECTS, None, sapper.Threat(mutations=MUTATIONS), time_limit=0)
    assert set(result.status) == {"unknown"}
    assert result.adversarial == OBJECTS
    assert result.adversarial[0] is not OBJECTS[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"duble": 2}}, "did you mean 'double'"),
        ({"weights": {"add": 0}}, "above 0"),
        ({"weights": [1, 2]}, "each of 3 mutations"),
        ({"norm": "l2"}, "add up"),
        ({"immutable": ["a"]}, "immutable: this does not apply"),
        ({"mutations": ["add"]}, "expected functions"),
        ({"still_works": True}, "expected a function"),
        ({"objects": pd.DataFrame(OBJECTS)}, "a list of objects"),
        ({"objects": []}, "no rows"),
        ({"objects": [(k for k in "ab")]}, "row 0 cannot be copied"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(sapper.InputError, match=message):
        audit(**settings)


def test_it_refuses_tables_and_bad_settings():
    with pytest.raises(sapper.InputError, match="for objects"):
        sapper.audit(lambda rows: rows[:, 0], np.ones((2, 2)), methods=[Genetic()])
    with pytest.raises(sapper.InputError, match="population"):
        Genetic(population=0)
