"""Decide which features are categorical, and over which categories."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sapper._types import Array
from sapper.errors import InputError, hint, plain
from sapper.threat.codec import Categories
from sapper.threat.table import Table, is_numeric
from sapper.threat.threat import Threat, is_number


def find_groups(threat: Threat, table: Table) -> dict[str, Array]:
    """The columns of each one-hot group, by the group's name."""
    setting = threat.one_hot or ()
    entries = setting.items() if isinstance(setting, Mapping) else [(None, members) for members in setting]
    groups: dict[str, Array] = {}
    taken: set[int] = set()
    for name, members in entries:
        if not (isinstance(members, tuple) and members):
            raise InputError(f"one_hot: expected a list of columns for each group, got {members!r}")
        columns = [table.position(key, "one_hot") for key in members]
        for c in columns:
            if c in taken or not is_numeric(table.dtypes[c]):
                why = "is listed twice" if c in taken else "does not hold numbers"
                raise InputError(f"one_hot: column {table.names[c]!r} {why}")
            taken.add(c)
        groups[str(name or "|".join(str(table.names[c]) for c in columns))] = np.array(columns)
    return groups


def find_categories(
    threat: Threat,
    table: Table,
    known: Mapping[int, Sequence[Any]],
    column: Array,
    groups: Mapping[int, Array],
    bounds: tuple[Array, Array],
) -> dict[int, Categories]:
    """The categories of each categorical feature.

    The adversary chooses among those that the threat lists; failing that, those that the model knows;
    failing that, those in the rows.
    """
    setting = threat.categorical or {}
    if not isinstance(setting, Mapping):
        keys = setting if isinstance(setting, tuple) else (setting,)
        if any(isinstance(key, Mapping) for key in keys):
            raise InputError("categorical: expected a list of columns, or each column with its categories")
        setting = dict.fromkeys(keys)
    listed = {table.position(key, "categorical"): values for key, values in setting.items()}
    wanted = ~table.dtype_is(is_numeric)
    wanted[[*listed, *known]] = True
    found = {j: _group_categories(table, members) for j, members in groups.items()}
    for j in np.flatnonzero(wanted[column]).tolist():
        if j not in groups:
            c = int(column[j])
            # Bounds for all features are meant for the numeric ones.
            span = (bounds[0][j], bounds[1][j]) if isinstance(threat.bounds, Mapping) else (-np.inf, np.inf)
            found[j] = _column_categories(table, c, listed.get(c), known.get(c), *span)
    by_column = {int(column[j]): categories for j, categories in found.items() if j not in groups}
    for key, step in threat.step.items() if isinstance(threat.step, Mapping) else ():
        if key not in (threat.one_hot or ()):
            _check_step(by_column.get(table.position(key, "step")), key, step)
    return dict(sorted(found.items()))


def _check_step(categories: Categories | None, key: Any, step: Any) -> None:
    """A categorical column takes any of its categories, so a step must allow for them all."""
    values = [] if categories is None else categories.values[: categories.choices]
    if values and is_number(step) and step > 0 and all(map(is_number, values)):
        counts = (np.array(values) - values[0]) / step
        if not np.allclose(counts, np.rint(counts), rtol=1e-6, atol=1e-6):
            raise InputError(
                f"step: {key!r} is categorical, with values that are not {step:g} apart; "
                "list the allowed ones under categorical"
            )


def _group_categories(table: Table, members: Array) -> Categories:
    flags = np.column_stack([table.column(c).to_numpy(dtype=float, na_value=np.nan) for c in members])
    faulty = ((flags != 0) & (flags != 1)) | ((flags == 1) & (flags.cumsum(axis=1) > 1))
    if faulty.any():
        row, place = np.argwhere(faulty)[0]
        raise InputError(f"{table.where(row, members[place])}: a one-hot group holds one 1 and otherwise 0s")
    # Rows of all zeros show that the encoding drops a category, which is then a choice like any other.
    values = [table.names[c] for c in members] + ["(none)"] * (not flags.any(axis=1).all())
    return Categories(values, len(values), len(values))


def _column_categories(
    table: Table, c: int, listed: Any, known: Sequence[Any] | None, low: float, high: float
) -> Categories:
    cells, argument = table.column(c), f"categorical[{table.names[c]!r}]"
    try:
        held = [plain(value) for value in cells.dropna().unique()]
    except TypeError:
        raise InputError(
            f"{table.argument}: column {table.names[c]!r} holds lists or tables, not values"
        ) from None
    declared = list(cells.dtype.categories) if isinstance(cells.dtype, pd.CategoricalDtype) else []
    learnt = (
        [] if known is None else [plain(value) for value in known if not (value is ... or pd.isna(value))]
    )
    partial = not learnt or any(value is ... for value in known or ())
    if learnt and held and isinstance(learnt[0], str) != isinstance(held[0], str):
        raise InputError(
            f"{table.where(int(cells.notna().argmax()), c)}: the model knows categories such as "
            f"{learnt[0]!r}, but the rows hold {held[0]!r}"
        )
    if listed:
        if not isinstance(listed, tuple):
            raise InputError(f"{argument}: expected a list of categories, got {listed!r}")
        for value in listed:
            if isinstance(value, tuple | Mapping) or (
                isinstance(value, str) and learnt and value not in [*learnt, *held]
            ):
                raise InputError(
                    f"{argument}: {value!r} is unknown to the model; {hint(value, learnt or held)}"
                )
            if held and isinstance(value, str) != isinstance(held[0], str):
                raise InputError(
                    f"{argument}: {value!r} is not like the column's values, such as {held[0]!r}"
                )
        choices = list(listed)
    else:
        # An unseen category that a row holds is one that the model meets, so other rows can take it too.
        choices = list(dict.fromkeys([*learnt, *held] if learnt else [*declared, *held]))
        if getattr(cells.dtype, "ordered", False):
            choices.sort(key=lambda value: declared.index(value) if value in declared else len(declared))
        else:
            choices.sort(key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))
    choices = [v for v in dict.fromkeys(choices) if not isinstance(v, int | float) or low <= v <= high]
    for value in held:
        if isinstance(value, int | float) and not low <= value <= high:
            row = int((cells == value).fillna(False).argmax())
            raise InputError(f"{table.where(row, c)}: {value:g} is outside its bounds [{low:g}, {high:g}]")
    present = list(dict.fromkeys([*choices, *held]))
    spellings = {type(value): value for value in cells[cells.isna()].astype(object)}
    return Categories([*present, *spellings.values()], len(choices), len(present), partial and not listed)
