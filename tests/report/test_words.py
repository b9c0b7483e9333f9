from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapper.report.words import distinct, number, percent, series, text

finite = st.floats(allow_nan=False, allow_infinity=False)


def value(shown):
    return float(shown.replace(",", ""))


@pytest.mark.parametrize(
    ("share", "shown"),
    [
        (0.9996, "99.9%"),
        (1, "100%"),
        (0, "0%"),
        (0.29, "29%"),
        (2 / 3, "66.6%"),
        (4e-5, "0.004%"),
        (0.5, "50%"),
    ],
)
def test_percent(share, shown):
    assert percent(share) == shown


@given(st.integers(0, 10**7), st.integers(1, 10**7))
def test_percent_never_overstates_and_never_hides(part, rest):
    shown, share = Fraction(percent(part / (part + rest))[:-1]) / 100, Fraction(part, part + rest)
    assert share - Fraction(1, 1000) < shown <= share
    assert (shown > 0) == (part > 0)


def test_numbers():
    shown = [number(v) for v in (0.1 + 0.2, 1234567.8, 1e-35, -0.0, 100, np.inf, 0.00012345)]
    assert shown == ["0.3", "1,234,568", "1e-35", "0", "100", "infinity", "0.000123"]
    assert (number(0.1239, 3, "down"), number(0.1231, 3, "up"), number(0.1 + 0.2, 3, "up")) == (
        "0.123",
        "0.124",
        "0.3",
    )


@given(finite, finite)
def test_before_and_after_differ_in_the_right_direction(before, after):
    for other in (after, float(np.nextafter(before, 0))):
        first, second = map(value, distinct(before, other))
        assert (first < second, first > second) == (before < other, before > other)


def test_text_is_short_and_visible():
    assert text("a\x1b[2J\u202eb") == r"a\x1b[2J\u202eb"
    assert len(text("x" * 999)) == 81
    assert [text(v) for v in ("", np.int64(20240101), True, 2.0)] == ['""', "20240101", "True", "2"]
    assert series(list("abcdef"), 3) == "a, b and 4 more"
