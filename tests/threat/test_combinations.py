"""Threats with margins, objectives, other costs and other adversaries: refused, stored and put in words."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import sapper
from sapper import Threat
from sapper.report.threat_words import describe


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"margin": -1}, "margin: expected a number"),
        ({"margin": np.inf}, "margin: expected a finite"),
        ({"margin": 1, "access": "labels"}, "margin: .* sees no scores"),
        ({"objective": "best"}, "objective: 'best' is not one of"),
        ({"objective": "least-score"}, "needs a budget"),
        ({"objective": "least-score", "budget": 1, "access": "labels"}, "needs scores"),
        ({"objective": "trade-off"}, "trade_off: .* above 0"),
        ({"trade_off": 1}, "trade_off: it needs objective"),
        ({"cost_before": [1]}, "cost_before: it needs cost_after"),
        ({"cost_after": [1], "norm": "l2"}, "takes the place of norm"),
        ({"cost_after": [1], "weights": 2}, "takes the place of norm"),
        ({"substitutes": ["a", "b"]}, "two or more columns for each class"),
        ({"substitutes": [["a", "b"]], "norm": "linf"}, "a sum over features"),
        ({"free_range": 1.5}, "free_range: expected a number from 0 to 1"),
        ({"free_range": 0.5, "norm": "l0", "zero_only": True}, "choose one"),
        ({"towards": [1]}, "needs both"),
        ({"c_xi": 0.5}, "c_xi: it needs towards"),
        ({"zero_only": True}, 'needs norm="l0"'),
    ],
)
def test_nonsense_is_refused(settings, message):
    with pytest.raises(sapper.InputError, match=message):
        Threat(**settings)


def test_fields_for_tables_are_refused_for_text():
    with pytest.raises(sapper.InputError, match="free_range"):
        sapper.audit(lambda texts: [len(t) > 3 for t in texts], ["a", "a b c"], None, Threat(free_range=0.5))


def price(rows):
    return rows["a"] ** 2 - rows["b"]


THREATS = [
    (Threat("l2", margin=0.5, objective="trade-off", trade_off=2), "against 2 times the squared cost"),
    (Threat("linf", 1, objective="least-score"), "most confident one within the budget"),
    (Threat(bounds=(0, 1), cost_after={"a": -1, "b": 2}, cost_before=0), "b: 2 per unit"),
    (Threat(substitutes=[["a", "b"]]), "Free to swap for each other: a and b"),
    (Threat(free_range=0.9, bounds=(0, 1)), "at most 90% of the way"),
    (Threat(towards=pd.Series({"a": 0.0, "b": 1.0}), c_delta=0.1), "b: towards 1"),
    (Threat("l0", 2, zero_only=["a"]), "a can only be set to 0"),
]


@pytest.mark.parametrize("threat", [threat for threat, _ in THREATS])
def test_data_survives_toml(threat):
    assert Threat.from_toml(threat.to_toml()) == threat


@pytest.mark.parametrize(
    ("threat", "words"), [*THREATS, (Threat(bounds=(0, 1), cost_after=price), "function price")]
)
def test_an_audit_is_saved_loaded_and_reported(threat, words, tmp_path):
    X = pd.DataFrame({"a": [1, 1, 0, 0], "b": [0, 0, 1, 1]}, dtype=float)
    result = sapper.audit(LogisticRegression(C=10).fit(X, [1, 1, 0, 0]), X, None, threat, time_limit=0.1)
    assert result.counts["evaded"]
    loaded = sapper.AuditResult.load(result.save(tmp_path))
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert describe(loaded.threat) == describe(threat)
    assert words in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_functions_are_kept_by_name_and_long_lists_are_shown_short():
    threat = Threat(
        mutations=[price, partial(price)], still_works=price, row_targets=pd.Series([1] * 5000, [7] * 5000)
    )
    loaded = Threat.from_toml(threat.to_toml())
    assert (loaded.mutations, loaded.row_targets) == (("price", "partial"), (1,) * 5000)
    assert "... 4,994 more" in repr(loaded)
    assert describe(loaded) == describe(threat)
    assert describe(loaded)["Edits"] == ["May apply price or partial.", "The result must pass price."]


def test_edits_of_a_text_are_put_in_words():
    lines = describe(Threat("l0", insert=["hello"], delete=False, synonyms={"cash": ["money"]}))
    assert lines["Words"] == [
        "May add “hello”.",
        "May remove no word.",
        "May replace a word by a synonym, from 1 list.",
    ]
    assert "Limits" not in lines
