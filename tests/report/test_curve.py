import subprocess
import sys

import numpy as np
import pytest
from audits import EDGE_CASES, bracketed
from matplotlib.figure import Figure


def drawn(result):
    figure = Figure()
    ax = result.plot(figure.subplots())
    figure.draw_without_rendering()
    return ax


@pytest.mark.parametrize("n_rows", [5, 3000])
def test_the_lines_are_the_shares_of_rows_above_each_budget(n_rows):
    upper = np.random.default_rng(0).uniform(1, 5, n_rows)
    at_most, proved = drawn(bracketed(upper / 2, upper)).lines[:2]
    for line, ends in ((at_most, upper), (proved, upper / 2)):
        budgets, shares = line.get_data()
        np.testing.assert_allclose(shares, (ends > budgets[:, None]).mean(axis=1))
        assert shares[-1] == 0
        assert len(budgets) < 600


def test_the_axis_suits_the_costs():
    spread = np.geomspace(1e-3, 1e3, 50)
    assert drawn(bracketed(spread, spread)).get_xscale() == "symlog"
    whole = drawn(bracketed([1, 1, 2], [1, 1, 2], norm="l0"))
    assert (whole.get_xscale(), whole.get_xticks()[:3].tolist()) == ("linear", [0, 1, 2])
    assert drawn(bracketed([0, 0, 0], [1e-35, 1e-35, 2])).get_xscale() == "linear"


def test_the_curve_stops_at_the_marked_budget():
    ax = drawn(bracketed([9, 0], [np.inf, 1], budget=2))
    assert ax.lines[0].get_xdata().max() == 2
    assert "Budget: 2" in [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_have_a_finite_axis(case):
    low, high = drawn(EDGE_CASES[case]()).get_xlim()
    assert 0 == low < high < np.inf


def test_drawing_leaves_matplotlib_as_it_was(tmp_path):
    script = """
import sys, sapper
result = sapper.audit(lambda X: X[:, 0] > 0, [[1.0], [-1.0]], methods=[])
result.summary(), result._repr_html_()
assert "matplotlib" not in sys.modules
import matplotlib
matplotlib.use("agg")
matplotlib.rcParams["text.color"] = "#123456"
before = matplotlib.rcParams.copy()
assert "#123456" not in result.to_html("report.html").read_text(encoding="utf-8")
assert "matplotlib.pyplot" not in sys.modules
assert result.plot().lines and matplotlib.rcParams == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
