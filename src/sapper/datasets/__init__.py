"""Small public tables that ship with sapper. `CREDITS.md`, beside them, gives their authors and licences."""

from importlib.resources import files

import pandas as pd

__all__ = ["load_german_credit", "load_spambase", "load_sunspots"]


def load_spambase() -> tuple[pd.DataFrame, pd.Series]:
    """Spambase: 57 word, punctuation and capital-letter statistics of 4,601 emails; 1 is spam, 0 is not.

    391 rows repeat another, so drop duplicates before a random split. XGBoost refuses the column name
    ``char_freq_[``. By Hopkins, Reeber, Forman and Suermondt (1999), under CC BY 4.0.
    """
    X = _read("spambase")
    return X, X.pop("spam")


def load_german_credit() -> tuple[pd.DataFrame, pd.Series]:
    """German credit: 13 text and 7 whole-number columns on 1,000 loans, each ``"good"`` or ``"bad"``.

    By Hofmann (1994), under CC BY 4.0.
    """
    X = _read("german_credit")
    return X, X.pop("class")


def load_sunspots() -> pd.Series:
    """Yearly sunspot activity from 1700 to 2008, indexed by year. US National Geophysical Data Center."""
    return _read("sunspots_yearly").set_index("YEAR")["SUNACTIVITY"]


def _read(name: str) -> pd.DataFrame:
    with (files(__name__) / f"{name}.csv.gz").open("rb") as file:
        return pd.read_csv(file, compression="gzip", keep_default_na=False)
