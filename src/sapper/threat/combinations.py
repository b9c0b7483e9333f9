"""Refuse a threat's objective, cost or adversary where it makes no sense, before any table is seen."""

import math
from typing import TYPE_CHECKING

from sapper.errors import InputError

if TYPE_CHECKING:
    from sapper.threat.threat import Threat


def check_combinations(threat: "Threat") -> None:
    for faulty, message in (*_goals(threat), *_costs(threat), *_adversaries(threat)):
        if faulty:
            raise InputError(message)


def _goals(threat: "Threat") -> list[tuple[bool, str]]:
    trades, blind = threat.objective == "trade-off", threat.access == "labels"
    return [
        (threat.margin in (None, math.inf), f"margin: expected a finite number, got {threat.margin!r}"),
        (
            bool(threat.margin) and threat.deviation is not None,
            "margin: it is for classes; for regression, raise deviation instead",
        ),
        (bool(threat.margin) and blind, 'margin: an adversary with access="labels" sees no scores'),
        (
            threat.objective != "least-cost" and blind,
            f'objective: {threat.objective} needs scores, and an adversary with access="labels" sees none',
        ),
        (
            threat.objective == "least-score" and threat.budget is None,
            "objective: least-score needs a budget to spend",
        ),
        (
            trades and not 0 < (threat.trade_off or 0) < math.inf,
            "trade_off: the trade-off objective needs a finite weight above 0 for the cost",
        ),
        (not trades and threat.trade_off is not None, 'trade_off: it needs objective="trade-off"'),
    ]


def _costs(threat: "Threat") -> list[tuple[bool, str]]:
    separable, classes = threat.cost_after is not None, threat.substitutes
    return [
        (threat.cost_before is not None and not separable, "cost_before: it needs cost_after"),
        (
            separable and (threat.weights is not None or threat.norm != "l1" or bool(classes)),
            "cost_after: a separable cost takes the place of norm, weights and substitutes, so leave those out",
        ),
        (
            not all(isinstance(members, tuple) and len(members) > 1 for members in classes),
            "substitutes: expected a list of two or more columns for each class",
        ),
        (
            bool(classes) and threat.norm not in ("l0", "l1"),
            'substitutes: this cost is a sum over features, so it needs norm="l0" or norm="l1"',
        ),
    ]


def _adversaries(threat: "Threat") -> list[tuple[bool, str]]:
    shares = {name: getattr(threat, name) or 0 for name in ("free_range", "c_delta", "c_xi")}
    chosen = (threat.free_range is not None) + (threat.towards is not None) + bool(threat.zero_only)
    return [
        *(
            (share > 1, f"{name}: expected a number from 0 to 1, got {share!r}")
            for name, share in shares.items()
        ),
        (chosen > 1, "free_range, towards and zero_only are different adversaries, so choose one"),
        (
            len({threat.towards is None, threat.c_delta is None}) > 1,
            "towards and c_delta: a restrained adversary needs both",
        ),
        (threat.towards is None and threat.c_xi is not None, "c_xi: it needs towards and c_delta"),
        (
            bool(threat.zero_only) and (threat.norm != "l0" or threat.cost_after is not None),
            'zero_only: deletions are counted, so it needs norm="l0"',
        ),
    ]
