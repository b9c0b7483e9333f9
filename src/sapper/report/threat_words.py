"""A threat in plain words, short even for thousands of columns."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapper.report.words import count, number, percent, series, text
from sapper.threat import Threat

_COSTS = {
    "l0": "The number of features changed, each counted at its price; the size of a change is free (L0).",
    "l1": "The size of each change times its price, added up over the features (L1).",
    "l2": "The straight-line length of the change, with each feature scaled by its price (L2).",
    "linf": "The largest single change times its price; every feature may move that far at once (L∞).",
}
_ACCESS = {
    "white-box": "Everything about the model.",
    "scores": "Only the scores that the model returns",
    "labels": "Only the model's decisions",
}
_MOST_GROUPS = 5


def describe(threat: Threat) -> dict[str, list[str]]:
    """Lines of text under a heading for each aspect that the threat sets."""
    budget = "No limit: the audit looks for the cheapest evasion of each row."
    relations = [text(relation, 160) for relation in threat.relations]
    groups = threat.one_hot or ()
    unlimited = not (_words(threat) or _edits(threat) or _moves(threat))
    aspects = {
        "Goal": [_goal(threat), *_confidence(threat), *_objective(threat)],
        "Knows": [_access(threat)],
        "Budget": [budget if threat.budget is None else f"{number(threat.budget, 6)} for each row."],
        **_costs(threat),
        "Words": _words(threat),
        "Edits": _edits(threat),
        "Moves": _moves(threat),
        "Cannot change": [_labels(threat.immutable)]
        if threat.immutable and _words(threat)
        else _columns(threat.immutable),
        "Can only rise": _columns(threat.increase_only),
        "Can only fall": _columns(threat.decrease_only),
        "Whole numbers": _columns(threat.integer),
        "Limits": _by_column(_bounds(threat.bounds), _interval) or ["None: any value is allowed"] * unlimited,
        "Steps": _by_column(threat.step, lambda step: f"multiples of {text(step)}" if step else "any size"),
        "Categories": _categories(threat.categorical),
        "One-hot groups": [f"{count(len(groups), 'group')} of columns, each one category"] * bool(groups),
        "Rules it obeys": _first(relations, "rule"),
    }
    return {heading: lines for heading, lines in aspects.items() if lines}


def _goal(threat: Threat) -> str:
    if threat.deviation is not None:
        distance = number(threat.deviation, 6)
        if threat.row_targets is None and threat.target is None:
            return f"Move the prediction more than {distance} away from the true value."
        aim = "a target set for each row" if threat.target is None else text(threat.target[0])
        return f"Move the prediction to within {distance} of {aim}."
    rows = "any row" if threat.source is None else f"a row labelled {_labels(threat.source)}"
    if threat.row_targets is not None:
        return f"Get {rows} taken for the class that is set as its own target."
    return (
        f"Get {rows} {'misclassified' if threat.target is None else f'taken for {_labels(threat.target)}'}."
    )


def _confidence(threat: Threat) -> list[str]:
    lead = f"The wanted class must lead by {number(threat.margin, 6)} in the model's scores or log-probabilities."
    return [lead] * bool(threat.margin)


def _objective(threat: Threat) -> list[str]:
    if threat.objective == "least-cost":
        return []
    cost = "squared cost" if threat.norm == "l2" else "cost"
    best = (
        f"best trade of confidence against {number(threat.trade_off, 6)} times the {cost}"
        if threat.trade_off
        else "most confident one within the budget"
    )
    return [
        f"Of the evasions, take the {best}. The examples show that one; the figures are for the cheapest."
    ]


def _costs(threat: Threat) -> dict[str, list[str]]:
    if threat.mutations or _words(threat):
        counted = "edits made" if threat.mutations else "words added, removed or replaced"
        return {
            "Cost": [f"The number of {counted}, each counted at its price."],
            "Prices": _edit_prices(threat.weights),
        }
    if threat.cost_after is not None:
        before = ["The same"] if threat.cost_before is None else _worth(threat.cost_before)
        return {
            "Cost": ["The price of the changed row less the worth of the original, and never below 0."],
            "Price of the changed row": _worth(threat.cost_after),
            "Worth of the original": before,
        }
    swaps = [f"Free to swap for each other: {_columns(members)[0]}" for members in threat.substitutes]
    return {
        "Cost": [_COSTS[threat.norm]],
        "Prices": _by_column(threat.weights, _price, "1") or ["1 for every feature"],
        "Substitutes": _first(swaps, "list"),
    }


def _edit_prices(weights: Any) -> list[str]:
    if isinstance(weights, Mapping):
        return [*_by_column(weights, _price), "Any other: 1"]
    if isinstance(weights, tuple):
        return [f"In order: {series([text(price) for price in weights])}"]
    return [f"{text(1 if weights is None else weights)} for each"]


def _worth(setting: Any) -> list[str]:
    if callable(setting) or isinstance(setting, str):
        return [f"Set by the function {_function(setting)}"]
    return _by_column(setting, lambda coefficient: f"{text(coefficient)} per unit", "0")


def _function(function: Any) -> str:
    """A function's name, which is all that a saved threat holds of it."""
    return text(
        function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    )


def _words(threat: Threat) -> list[str]:
    lines = []
    for verb, words in (("add", threat.insert), ("remove", threat.delete)):
        if words is not None:
            listed = words if isinstance(words, tuple) else (words,)
            lines += [
                f"May {verb} {'any word' if words is True else _labels(listed) if words else 'no word'}."
            ]
    if threat.synonyms:
        lines += [f"May replace a word by a synonym, from {count(len(threat.synonyms), 'list')}."]
    return lines


def _edits(threat: Threat) -> list[str]:
    edits = [f"May apply {series([_function(edit) for edit in threat.mutations], last='or')}."]
    check = [f"The result must pass {_function(threat.still_works)}."] * (threat.still_works is not None)
    return edits * bool(threat.mutations) + check


def _moves(threat: Threat) -> list[str]:
    if threat.free_range is not None:
        return [
            f"Each feature moves at most {percent(threat.free_range)} of the way to either end of its range."
        ]
    if threat.towards is not None:
        most, loss = percent(1 if threat.c_xi is None else threat.c_xi), number(threat.c_delta or 0, 6)
        rule = f"Features only approach a target, by at most {most} of the way and less when far from it (Cδ = {loss})."
        return [rule, *_by_column(threat.towards, lambda value: f"towards {text(value)}", "no change")]
    if threat.zero_only:
        which = "A feature" if threat.zero_only is True else _columns(threat.zero_only)[0]
        return [f"{which} can only be set to 0."]
    return []


def _access(threat: Threat) -> str:
    if threat.access == "white-box":
        return _ACCESS[threat.access]
    limit = "any number of queries" if threat.queries is None else count(threat.queries, "query", "queries")
    return f"{_ACCESS[threat.access]}, from {limit} for each row."


def _labels(labels: Iterable[Any]) -> str:
    return series([f"“{text(label)}”" for label in labels], last="or")


def _columns(keys: Iterable[Any], most: int = 8) -> list[str]:
    names = [f"column {key}" if str(key).removeprefix("-").isdigit() else text(key) for key in keys]
    return [series(names, most)] if names else []


def _by_column(setting: Any, phrase: Callable[[Any], str], default: str = "") -> list[str]:
    """A line for each value of a setting, with the columns that share it; the commonest values first."""
    if setting is None:
        return []
    if isinstance(setting, tuple) and len(setting) == 2 and phrase is _price:
        # Whether this is (down, up) or one price for each of two columns depends on the table.
        return [series([phrase(entry) for entry in setting])]
    if isinstance(setting, tuple) and phrase is not _interval:
        setting = dict(enumerate(setting))
    if not isinstance(setting, Mapping):
        return [f"Every feature: {phrase(setting)}"]
    shared: dict[str, list[Any]] = {}
    for key, entry in setting.items():
        shared.setdefault(phrase(entry), []).append(key)
    ranked = sorted(shared.items(), key=lambda group: -len(group[1]))
    lines = [f"{_columns(keys, 4)[0]}: {value}" for value, keys in ranked[:_MOST_GROUPS]]
    if rest := sum(len(keys) for _, keys in ranked[_MOST_GROUPS:]):
        lines.append(f"… and other values for {count(rest, 'more column')}")
    return lines + [f"Columns for which none is set: {default}"] * bool(default and lines)


def _price(entry: Any) -> str:
    if isinstance(entry, tuple):
        return f"{text(entry[0])} down, {text(entry[1])} up"
    spread = {"std": "standard deviation of the column", "range": "full range of the column"}
    return f"1 per {spread[entry]}" if entry in spread else text(entry)


def _bounds(setting: Any) -> Any:
    """The ``(lows, highs)`` form as a mapping by position; other forms as they are."""
    lengths = [len(side) for side in setting if isinstance(side, tuple)] if isinstance(setting, tuple) else []
    if not lengths:
        return setting
    return dict(enumerate(zip(*(s if isinstance(s, tuple) else (s,) * lengths[0] for s in setting))))


def _interval(pair: Any) -> str:
    low, high = (None if end is None or math.isinf(end) else number(end, 6) for end in pair)
    if low and high:
        return f"{low} to {high}"
    return f"{low} or more" if low else f"{high} or less" if high else "any value"


def _categories(setting: Any) -> list[str]:
    if not isinstance(setting, Mapping):
        return _columns(() if setting is None else setting if isinstance(setting, tuple) else (setting,))
    return _by_column(setting, lambda choices: _labels(choices) if choices else "any known category")


def _first(lines: list[str], noun: str) -> list[str]:
    rest = len(lines) - _MOST_GROUPS
    return lines if rest <= 1 else [*lines[:_MOST_GROUPS], f"… and {rest:,} more {noun}s"]
