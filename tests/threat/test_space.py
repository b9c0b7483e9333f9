"""The compiled space: allowed points, costs, and the way back to the user's columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapper import InputError, Threat
from sapper.threat.compile import compile_space
from sapper.threat.table import Table


def compiled(rows, **settings):
    space = compile_space(Threat(**settings), Table(rows))
    return space, space.encode(np.arange(space.n_rows))


@pytest.mark.parametrize(("norm", "expected"), [("l0", 9), ("l1", 11), ("l2", 45**0.5), ("linf", 5)])
def test_costs_follow_the_contract(norm, expected):
    rows = pd.DataFrame({"a": [1.0, 1.0], "b": [5.0, 5.0], "c": ["x", "z"], "d": [np.nan, 1]})
    space, x = compiled(
        rows, norm=norm, weights={"a": (9, 2), "b": (2, 9), "c": 5}, categorical={"c": list("xyz")}
    )
    assert space.cost(x[:1], np.array([[2.0, 3.0, 2, np.nan]]))[0] == pytest.approx(expected)


def test_weights_from_the_rows():
    rows = np.random.default_rng(0).normal(1e6, [1, 10, 0], (3000, 3))
    rows[0, 0] = np.nan
    spread = {"std": np.nanstd(rows, axis=0), "range": np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0)}
    for name, values in spread.items():
        np.testing.assert_allclose(compiled(rows, weights=name)[0].price_up, [*1 / values[:2], 1])


@given(
    st.integers(0, 10**6),
    st.sampled_from(["nearest", "out", "in"]),
    st.sampled_from([np.float32, np.float64]),
)
def test_snapped_points_are_allowed_and_on_the_decimal_grid(seed, rounding, dtype):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.integers(0, 100, (20, 3)) / [100, 10, 1], rng.random(20)]).astype(dtype)
    settings = {
        "bounds": {0: (0, 1), 3: (0, 1)},
        "step": {0: 0.01, 1: 0.3},
        "integer": [2],
        "increase_only": [2],
    }
    space, x = compiled(rows, **settings)
    z = space.snap(x, x + rng.normal(size=x.shape), rounding)
    assert space.allows(x, z).all()
    np.testing.assert_array_equal(space.snap(x, z, rounding), z)
    for before, after in zip(rows, space.decode(z)):
        change = [Decimal(str(b)) - Decimal(str(a)) for a, b in zip(before, after)]
        assert change[0] % Decimal("0.01") == change[1] % Decimal("0.3") == change[2] % 1 == 0
        assert change[2] >= 0
        assert 0 <= min(after[[0, 3]]) <= max(after[[0, 3]]) <= 1


@pytest.mark.parametrize(
    "point",
    [
        [1.5, 0, 1, np.nan],
        [0.5, 0.5, 1, np.nan],
        [0.5, 0, 0, np.nan],
        [0.5, 0, 1, 0],
        [np.nan, 0, 1, np.nan],
        [0.5, np.inf, 1, np.nan],
    ],
)
def test_forbidden_points(point):
    space, x = compiled(np.array([[0.5, 0, 1, np.nan]]), bounds={0: (0, 1)}, integer=[1], immutable=[2])
    assert space.allows(x, x)[0]
    assert not space.allows(x, np.array([point], dtype=float))[0]


def test_every_kind_of_column_comes_back_as_it_went_in():
    rows = pd.DataFrame(
        {
            "float": [0.5, np.nan],
            "single": np.array([0.1, 2], dtype=np.float32),
            "whole": np.array([1, 2], dtype=np.int16),
            "nullable": pd.array([1, None], dtype="Int64"),
            "flag": [True, False],
            "text": ["a", None],
            "objects": pd.Series([None, "b"], dtype=object),
            "category": pd.Categorical(["u", None], ["v", "u"]),
            "date": pd.to_datetime(["2020-01-01", "2021-01-01"]),
            "red": [1, 0],
            "blue": [False, True],
        }
    )
    space, x = compiled(
        rows, integer=["whole", "nullable"], bounds={"whole": (0, 9)}, one_hot=[["red", "blue"]]
    )
    pd.testing.assert_frame_equal(space.decode(x), rows)


def test_an_integer_dtype_alone_does_not_restrict_the_adversary():
    space, x = compiled(np.array([[1, 2]], dtype=np.uint8))
    assert space.decode(space.snap(x, x + np.array([0.5, -300]))).tolist() == [[1.5, -298]]


def test_a_value_just_outside_its_bound_is_tolerated():
    space, x = compiled(np.array([[-3e-8]]), bounds=(0, 1))
    assert space.allows(x, x)[0]
    assert not space.allows(x, x - 1e-9)[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": (0, 1)}, r"row 1, column 'a': 2.1 is outside its bounds \[0, 1\]"),
        ({"integer": ["a"]}, "row 1, column 'a': 2.1 is not a whole number"),
        ({"immutable": ["A"]}, "immutable: there is no column 'A'; did you mean 'a'"),
        ({"immutable": [7]}, "no column 7"),
        ({"bounds": {"a": (3, 0)}}, r"bounds\['a'\]: no value"),
        ({"weights": {"a": -1}}, r"weights\['a'\]"),
        ({"weights": "rnage"}, "did you mean 'range'"),
        ({"weights": [1, 2, 3, 4]}, "one entry for each of 3 columns"),
        ({"step": {"b": 0.5}, "integer": ["b"]}, "'b' is an integer"),
        ({"increase_only": ["c"]}, "'c' is categorical, so it has no up and down"),
        ({"one_hot": [["a", "b"]]}, "row 1, column 'a': a one-hot group"),
        ({"categorical": {"c": [1, 2]}}, "not like the column's values"),
    ],
)
def test_bad_settings_name_the_argument_row_and_column(settings, message):
    with pytest.raises(InputError, match=message):
        compiled(pd.DataFrame({"a": [0, 2.1], "b": [1, 0], "c": ["x", "y"]}), **settings)


def test_numeric_categories_obey_only_their_own_bounds_and_steps():
    rows = pd.DataFrame({"share": [0.5, 0.1, 0], "port": pd.Categorical([22, 80, 80], [22, 80, 443])})
    for bounds, choices in (((0, 1), [22, 80, 443]), ({"port": (0, 100)}, [22, 80])):
        assert compiled(rows, bounds=bounds, step={"port": 1})[0].codec.categories[1].values == choices
    with pytest.raises(InputError, match="row 1, column 'port': 80 is outside"):
        compiled(rows, bounds={"port": (0, 50)})
    with pytest.raises(InputError, match="step: 'port' is categorical"):
        compiled(rows, step={"port": 2})
