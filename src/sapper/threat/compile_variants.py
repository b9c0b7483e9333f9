"""Compile the threat fields that give rows limits of their own, or a cost that is not a norm."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sapper._types import Array
from sapper.errors import InputError, plain
from sapper.threat import reach
from sapper.threat.costs import Coefficients, RowFunction, Separable, Substitution
from sapper.threat.space import Space
from sapper.threat.threat import is_number

if TYPE_CHECKING:
    from sapper.threat.compile import Settings


def substitute_classes(settings: "Settings") -> list[Array]:
    """The features of each equivalence class."""
    classes = [
        np.array([settings.find(key, "substitutes") for key in members])
        for members in settings.threat.substitutes
    ]
    features, counts = np.unique(np.concatenate([np.arange(0), *classes]), return_counts=True)
    for j in features[counts > 1]:
        raise InputError(
            f"substitutes: {plain(settings.names[j])!r} is listed twice, and classes cannot overlap"
        )
    return classes


def with_reach(space: Space, settings: "Settings") -> Space:
    threat = settings.threat
    if threat.free_range is not None:
        _require_numbers(space, space.mutable, "free_range")
        for j in np.flatnonzero(space.mutable & np.isinf(space.high - space.low)):
            raise InputError(
                f"free_range: it is a share of each range, so {plain(space.names[j])!r} needs both bounds"
            )
        least, most = (np.where(space.mutable, bound, 0) for bound in (space.low, space.high))
        return replace(
            space, reach=partial(reach.free_range, least=least, most=most, strength=threat.free_range)
        )
    if threat.towards is not None:
        target = _numbers(settings, "towards", np.nan)
        named = ~np.isnan(target)
        _require_numbers(space, space.mutable & named, "towards")
        c_delta, c_xi = threat.c_delta or 0.0, 1.0 if threat.c_xi is None else threat.c_xi
        limits = partial(reach.restrained, target=np.nan_to_num(target), c_delta=c_delta, c_xi=c_xi)
        return replace(space, falls=space.falls & named, rises=space.rises & named, reach=limits)
    if threat.zero_only:
        chosen = np.ones(space.size, dtype=bool) if threat.zero_only is True else settings.chosen("zero_only")
        chosen &= space.mutable
        _require_numbers(space, chosen, "zero_only")
        return replace(space, step=np.where(chosen, 0, space.step), deletable=np.flatnonzero(chosen))
    return space


def with_surcharge(space: Space, settings: "Settings", classes: list[Array]) -> Space:
    threat, free = settings.threat, np.zeros(space.size, dtype=bool)
    surcharge: Separable | Substitution
    if threat.cost_after is not None:
        free[:], after = True, _price_of_points(space, settings, "cost_after")
        before = after if threat.cost_before is None else _price_of_points(space, settings, "cost_before")
        surcharge = Separable(after, before)
    elif classes:
        free[np.concatenate(classes)] = True
        _require_numbers(space, free, "substitutes")
        surcharge = Substitution(classes, space.price_down, space.price_up)
    else:
        return space
    down, up = (np.where(free, 0.0, price) for price in (space.price_down, space.price_up))
    return replace(space, price_down=down, price_up=up, surcharge=surcharge)


def _price_of_points(space: Space, settings: "Settings", argument: str) -> Coefficients | RowFunction:
    setting = getattr(settings.threat, argument)
    if callable(setting):
        return RowFunction(setting, space.codec, argument)
    if isinstance(setting, str):
        raise InputError(f"{argument}: a file keeps only the name {setting!r}, so pass the function itself")
    weights = _numbers(settings, argument, 0.0)
    _require_numbers(space, weights != 0, argument)
    return Coefficients(weights)


def _numbers(settings: "Settings", argument: str, default: float) -> Array:
    def finite(entry: Any, where: str) -> float:
        if not (is_number(entry) and math.isfinite(entry)):
            raise InputError(f"{where}: expected a finite number, got {entry!r}")
        return entry

    if isinstance(setting := getattr(settings.threat, argument), Mapping) and not setting:
        raise InputError(f"{argument}: it names no column")
    return settings.per_feature(argument, default, finite)[0]


def _require_numbers(space: Space, concerned: Array, argument: str) -> None:
    for j in np.flatnonzero(concerned & space.categorical):
        remedy = "list it under immutable" if argument == "free_range" else "leave it out"
        raise InputError(
            f"{argument}: it is for numbers, and {plain(space.names[j])!r} is categorical; {remedy}"
        )
