"""A text witness as a word diff."""

import pandas as pd

from sapper.report.words import count, spelt_out

_CONTEXT, _MOST_EDITS = 160, 60


def word_diff(witness: str, changes: pd.DataFrame) -> list[tuple[str, str]]:
    """Pieces of text, each ``"same"``, ``"removed"``, ``"added"``, or ``"cut"`` for what is left out."""
    pieces, done = [], 0
    edits = changes.sort_values("position", kind="stable")[["position", "before", "after"]]
    for position, before, after in edits.head(_MOST_EDITS).itertuples(index=False):
        pieces += [*_unchanged(witness[done:position]), ("removed", before), ("added", after)]
        done = max(done, position + len(after))
    rest = len(edits) - _MOST_EDITS
    pieces += [("cut", f" … and {count(rest, 'more edit')}")] if rest > 0 else _unchanged(witness[done:])
    return [(kind, "\n".join(map(spelt_out, piece.split("\n")))) for kind, piece in pieces if piece]


def _unchanged(text: str) -> list[tuple[str, str]]:
    if len(text) <= 3 * _CONTEXT:
        return [("same", text)]
    return [("same", text[:_CONTEXT]), ("cut", " […] "), ("same", text[-_CONTEXT:])]
