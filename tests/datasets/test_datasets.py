import pandas as pd

from sapper import datasets


def test_spambase_has_its_published_size_and_labels():
    X, y = datasets.load_spambase()
    assert X.shape == (4601, 57)
    assert y.value_counts().to_dict() == {0: 2788, 1: 1813}
    assert X.loc[0, "capital_run_length_average"] == 3.756


def test_german_credit_keeps_none_as_a_category():
    X, y = datasets.load_german_credit()
    assert X.shape == (1000, 20)
    assert y.value_counts().to_dict() == {"good": 700, "bad": 300}
    assert sum(map(pd.api.types.is_string_dtype, X.dtypes)) == 13
    assert not X.isna().any(axis=None)
    assert X.loc[0, "other_parties"] == "none"


def test_sunspots_are_indexed_by_year():
    activity = datasets.load_sunspots()
    assert activity.index.tolist() == list(range(1700, 2009))
    assert activity.max() == 190.2
