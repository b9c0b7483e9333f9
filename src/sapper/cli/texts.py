"""Find the column of raw text in a table, and draft a threat for it."""

from typing import Any

import pandas as pd

from sapper.cli.spelling import speller
from sapper.cli.table_files import Sheet
from sapper.errors import InputError, hint, listing
from sapper.threat import Threat
from sapper.threat.table import is_numeric

DRAFT = """\
# Words that may be added: true for any that the model knows, false for none, or a list.
insert = true

# Words that may be removed: true for any, false for none, or a list.
delete = true

# Words and phrases that the message needs, which may be neither removed nor replaced.
immutable = []

# The price of each edit. Any other key is a word, and multiplies the price of editing it.
# weights = { insert = 1, delete = 1, replace = 1 }

# What may stand in for a word, as in: free = ["gratis", "no charge"]
[synonyms]""".splitlines()


def strings(cells: Any) -> pd.Series:
    return (cells if isinstance(cells, pd.Series) else cells.to_pandas()).astype(object)


def named_column(sheet: Sheet, label: str | None, name: str) -> str:
    """The column that ``--text`` names."""
    column, others = speller(sheet.columns)(name), [other for other in sheet.columns if other != label]
    if column not in others:
        raise InputError(f"--text: besides the label, there is no column {name!r}; {hint(name, others)}")
    if isinstance(cells := sheet.columns[column], pd.Series) and is_numeric(cells.dtype):
        raise InputError(f"--text: column {column!r} holds numbers")
    return column


def lone_prose(sheet: Sheet, label: str | None) -> str | None:
    """The only column besides the label, if it holds free text."""
    others = [name for name in sheet.columns if name != label]
    return others[0] if len(others) == 1 and _is_prose(sheet.columns[others[0]]) else None


def text_column(sheet: Sheet, label: str | None, model: Any, threat: Threat) -> str | None:
    """The column to hand to a model of raw text; None for a model of tables."""
    from sapper.models.text import vectorizers

    about_words = any(setting is not None for setting in (threat.insert, threat.delete, threat.synonyms))
    if hasattr(model, "feature_names_in_") or not (about_words or any(True for _ in vectorizers(model))):
        return None if hasattr(model, "fit") else lone_prose(sheet, label)
    others = [name for name in sheet.columns if name != label]
    found = others if len(others) == 1 else [name for name in others if _is_prose(sheet.columns[name])]
    if len(found) != 1:
        raise InputError(f"--text: name the column that holds the text, out of {listing(found or others)}")
    if len(others) > 1:
        sheet.notes.append(f"The text was taken from column {found[0]!r}; --text names another.")
    return named_column(sheet, label, found[0])


def _is_prose(cells: Any) -> bool:
    """Whether most cells differ, and hold more than one word."""
    first = strings(cells[:1000]).dropna().astype(str)
    return bool(first.str.contains(r"[^\W\d]\S*\s+\S").mean() > 0.5 and first.nunique() > len(first) / 5)
