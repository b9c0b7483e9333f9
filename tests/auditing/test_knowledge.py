import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from truth import Grid, pipeline, table

import sapper
from sapper.auditing.knowledge import LEVELS, compare_knowledge

X, y = table(1)
MODEL, PROXY = pipeline(LogisticRegression()).fit(X[:200], y[:200]), (X[200:], y[200:])
GRID = Grid.of("l1", "everything")


@pytest.fixture(scope="module")
def comparison():
    threat = GRID.threat(access="scores", queries=60).replace(budget=2)
    return compare_knowledge(MODEL, X[:30], y[:30], threat, proxy=PROXY, tries=6)


def test_every_level_holds_the_brute_force_answer_within_its_own_limit(comparison):
    assert tuple(comparison) == LEVELS
    for level, most in zip(LEVELS, [0, 60, 60, 60, 6, 6, 6, 6]):
        result = comparison[level]
        GRID.check(result, MODEL.predict, X[:30], y[:30], closed=level == "white box")
        assert result.counts["evaded"]
        assert result.queries.max() <= most


def test_the_frame_holds_the_figures_at_the_budget(comparison):
    frame, truth = comparison.to_frame(), GRID.cheapest(MODEL.predict, X[:30], y[:30])
    assert tuple(frame.index) == LEVELS
    np.testing.assert_allclose(frame["proved"], np.mean(truth > 2))
    np.testing.assert_allclose(frame["at_most"], [np.mean(r.upper > 2) for r in comparison.values()])
    assert frame.loc["white box", "median_cost"] == pytest.approx(np.median(truth[truth > 0]))
    assert comparison.to_frame(0)["at_most"].eq(MODEL.score(X[:30], y[:30])).all()
    assert "proxy features" in repr(comparison)


def test_the_plot_has_every_curve_and_the_proof(comparison):
    ax = comparison.plot(Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["proved safe", *LEVELS]
    assert ax.get_xlim() == (0, 2)
    for line in ax.lines:
        costs, heights = line.get_data()
        upper = comparison[line.get_label()].upper
        np.testing.assert_allclose(heights, (upper > costs[:, None] * (1 + 1e-9)).mean(axis=1))


def test_levels_that_a_function_does_not_allow_are_skipped_with_a_reason():
    levels = ["mimicry", "scores", "proxy data", "surrogate from queries"]
    threat = GRID.threat(access="labels", queries=4)
    found = compare_knowledge(MODEL.predict, X[:30], y[:30], threat, proxy=PROXY, levels=levels, tries=0)
    assert list(found) == ["mimicry"]
    assert set(found.skipped) == set(levels[1:])
    assert "scores: skipped, as the model gives only labels" in repr(found)
    assert not found["mimicry"].queries.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"proxy": X}, "proxy: expected a pair"),
        ({"proxy": (X[["count"]], y)}, "proxy X: expected the columns"),
        ({"levels": ["mimic"]}, "did you mean 'mimicry'"),
        ({"levels": []}, "levels: there is none"),
        ({"tries": -1}, "tries: "),
        ({"features": ["colur"]}, "did you mean 'colour'"),
        ({"threat": "l1"}, "threat: "),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(sapper.InputError, match=message):
        compare_knowledge(MODEL, X, y, **{"proxy": PROXY} | settings)
