import json

import numpy as np
import pytest
from audits import EDGE_CASES, audited, bracketed

import sapper

INF = np.inf


@pytest.mark.parametrize(
    ("lower", "upper", "threat", "phrases"),
    [
        (
            [3, 3, 0, 0],
            [INF, INF, 1, 0],
            {"budget": 2},
            ["50% of the 4 rows attacked are proved safe", "75% right"],
        ),
        ([3, 0, 0], [INF, INF, 1], {"budget": 2}, ["33.3% of", "up to 66.6% may be", "1 row stays unknown"]),
        ([0, 0], [INF, INF], {"budget": 2}, ["None of the 2 rows attacked is proved safe", "broke no row"]),
        ([0, 0], [1, 1], {"budget": 2, "norm": "l0"}, ["attacked is safe", "change up to 2 features"]),
        ([3, np.nan], [INF, np.nan], {"budget": 2}, ["The one row attacked is proved safe"]),
        ([0], [INF], {"budget": 2}, ["is not proved safe"]),
        ([1, 2, 9], [1, 2, 9], {}, ["all 3 rows", "cost of 2.", "proved to be the least"]),
        ([1.239], [2.341], {}, ["cost of 2.35", "Cheaper evasions may exist", "at least 1.23"]),
        ([5e-324, INF], [2, INF], {}, ["1 of the 2 rows", "may exist; 1 row is proved safe at any cost"]),
        ([0, 0], [INF, INF], {}, ["No evasion was found", "no proof", "2 rows stay unknown"]),
        (
            [INF, 0],
            [INF, 0],
            {},
            ["Every row that the model gets right, 1 of 2, is proved safe at any cost."],
        ),
        ([0, 0], [0, 0], {}, ["both rows wrong before any attack"]),
        (
            [0],
            [2],
            {"access": "labels", "queries": 1000},
            ["sees only the model's decisions (1,000 queries a row)"],
        ),
        ([2], [2], {"deviation": 0.5}, ["allowing an error of 0.5"]),
    ],
)
def test_verdict(lower, upper, threat, phrases):
    verdict = bracketed(lower, upper, **threat).verdict()
    assert [phrase for phrase in phrases if phrase not in verdict] == [], verdict
    assert verdict.count(". ") <= 1


def test_one_broken_row_in_thousands_is_not_rounded_away():
    result = bracketed([3] * 2499 + [0], [INF] * 2499 + [1], budget=2)
    assert result.verdict().startswith("99.9% of")
    assert "100" not in repr(result)


def test_statistical_proofs_are_called_so():
    result = bracketed([3], [INF], budget=2)
    result.proof[:] = "statistical"
    assert "statistical" in result.verdict()


def test_summary():
    summary = bracketed([3, 0, 0.5, 0, np.nan], [INF, INF, 1, 0, np.nan], budget=2).summary()
    assert list(summary.items())[:3] == [
        ("rows", 5),
        ("clean_accuracy", 0.75),
        ("robust_accuracy", [0.25, 0.5]),
    ]
    assert (summary["attacked"], summary["typical_cost"]) == (4, [0.5, 1])


@pytest.mark.parametrize("case", EDGE_CASES)
def test_summary_is_strict_json(case):
    summary = EDGE_CASES[case]().summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_vanishing_evasions_point_to_step():
    most, some, none = (audited(np.array([[1e-35]] * n + [[1e-4]] * (5 - n))) for n in (3, 1, 0))
    assert "vanishing" in most.verdict()
    assert "step" in most.summary()["cautions"][0]
    assert "vanishing" not in some.verdict()
    assert some.summary()["cautions"][0].startswith("20% of")
    assert none.summary()["cautions"] == []


def test_without_labels_nothing_is_called_right(tmp_path):
    for budget in (None, 1):
        result = sapper.audit(lambda X: X[:, 0] > 1, np.array([[0.5]]), None, sapper.Threat(budget=budget))
        assert "right" not in sapper.AuditResult.load(result.save(tmp_path)).verdict()
