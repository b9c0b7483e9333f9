"""Tree ensembles as their libraries store them, and their translation to the user's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sapper._types import Array
from sapper.models.core import Rule, Unreadable
from sapper.models.encoder import Encoder
from sapper.models.forest import Forest


@dataclass(frozen=True)
class Tree:
    """One tree over encoded columns. Node 0 is the root; a leaf has `left` below 0.

    Attributes:
        cut: The greatest float64 input that goes left, whatever the library's precision and comparison.
        missing_left: Where NaN goes.
        value: What each leaf adds to the scores in `outputs`, as nodes by outputs.
        sets: For categorical splits, by node: the whole numbers that go left. All others go right.
        banded: The nodes that treat the ensemble's `band` of values as missing. Default: all.
    """

    left: Array
    right: Array
    column: Array
    cut: Array
    missing_left: Array
    value: Array
    outputs: Sequence[int]
    sets: Mapping[int, Sequence[int]] = field(default_factory=dict)
    banded: Array | None = None


def last_single(limit: Array, *, inclusive: bool) -> Array:
    """The greatest float64 whose float32 cast is below `limit`, or with `inclusive` at most `limit`."""
    with np.errstate(over="ignore", invalid="ignore"):
        near = limit.astype(np.float32)
        fits = near <= limit if inclusive else near < limit
        last = np.where(fits, near, np.nextafter(near, np.float32(-np.inf)))
        middle = last / np.float64(2) + np.nextafter(last, np.float32(np.inf)) / np.float64(2)
        cut = np.where(middle.astype(np.float32) == last, middle, np.nextafter(middle, -np.inf))
    return np.where(np.isfinite(limit), cut, limit)


def fold_trees(
    encoder: Encoder,
    rule: Rule,
    trees: Sequence[Tree],
    bias: Array,
    epsilon: float,
    *,
    band: tuple[float, float] | None = None,
    voting: bool = False,
) -> Forest:
    """The core of a sum of trees.

    Args:
        epsilon: The precision in which the library adds up the leaves.
        band: Values above the first number and up to the second count as missing in `banded` nodes.
        voting: The library adds up the leaves as they stand and nothing else, so that round ones add exactly.
    """
    encoder.require_separate("the exact tree solver needs splits on one feature at a time")
    starts = np.cumsum([0, *(len(tree.left) for tree in trees)])

    def joined(name: str) -> Array:
        return np.concatenate([getattr(tree, name) for tree in trees])

    leaf = joined("left") < 0
    children = (
        np.column_stack([joined("left"), joined("right")]) + np.repeat(starts[:-1], np.diff(starts))[:, None]
    )
    values = np.zeros((len(leaf), len(bias)))
    for tree, start in zip(trees, starts):
        values[start : start + len(tree.left), tree.outputs] = tree.value
    values[~leaf] = 0
    if not np.isfinite(values).all():
        raise Unreadable("some leaves are not finite")
    reach = np.maximum.reduceat(np.abs(values), starts[:-1], axis=0)
    distinct, which = _unique_rows(values[leaf])
    if voting:
        exact = (np.rint(distinct * 2**20) == distinct * 2**20).all(axis=1, keepdims=True)
        value_error = np.broadcast_to(np.where(exact, 0, 1e-11 * len(trees)), distinct.shape).copy()
        bias_error = np.zeros(len(bias))
    else:  # each addition rounds a partial sum, and the link function rounds the total
        partial = np.abs(bias) + np.cumsum(reach, axis=0)
        value_error = np.zeros_like(distinct)
        bias_error = epsilon * ((partial * (reach > 0)).sum(axis=0) / 2 + 2 * partial[-1] + 4)

    inner = np.flatnonzero(~leaf)
    sets = {int(start) + node: left for tree, start in zip(trees, starts) for node, left in tree.sets.items()}
    distinct_sets = {members: i for i, members in enumerate(dict.fromkeys(map(tuple, sets.values())))}
    set_id = np.full(len(leaf), -1)
    set_id[list(sets)] = [distinct_sets[tuple(members)] for members in sets.values()]
    banded = [np.ones(len(tree.left), bool) if tree.banded is None else tree.banded for tree in trees]
    cut = np.where(set_id < 0, joined("cut"), 0)
    described = np.column_stack(
        [joined("column"), cut, joined("missing_left"), np.concatenate(banded) & bool(band), set_id]
    )
    tests, test_of_node = _unique_rows(described[inner])
    splits = _Splits(encoder, tests, list(distinct_sets), band or (0.0, 0.0))

    children[inner] = np.where(splits.swapped[test_of_node, None], children[inner, ::-1], children[inner])
    children[leaf] = which[:, None]
    split, missing_left = np.full(len(leaf), -1, dtype=np.int32), np.zeros(len(leaf), dtype=bool)
    split[inner], missing_left[inner] = splits.split[test_of_node], splits.missing_left[test_of_node]
    return Forest(
        space=encoder.space,
        rule=rule,
        bias=bias.astype(np.float64),
        bias_error=bias_error,
        roots=starts[:-1].astype(np.int32),
        split=split,
        children=children.astype(np.int32),
        missing_left=missing_left,
        values=distinct,
        value_error=value_error,
        affects=reach > 0,
        features=splits.features,
        first_cell=splits.first_cell,
        top=splits.top,
        tables=splits.tables,
        table_start=splits.table_start,
        owner=splits.owner,
    )


class _Splits:
    """Each distinct test of an encoded column, restated as a split of one feature's cells (see `Forest`)."""

    def __init__(
        self, encoder: Encoder, tests: Array, sets: list[tuple[int, ...]], band: tuple[float, float]
    ) -> None:
        space = encoder.space
        self.sets, self.band = sets, band
        self.column, self.set_id = tests[:, 0].astype(np.intp), tests[:, 4].astype(np.intp)
        self.cut, self.nan_left, self.banded = tests[:, 1], tests[:, 2] > 0, tests[:, 3] > 0
        feature = encoder.feature[self.column]
        coded = space.categorical[feature]
        if ((self.set_id >= 0) & ~coded).any():
            raise Unreadable("it splits a numeric column by category")

        # A band matters only where it sends its values the other way than the cut would.
        agrees = np.where(self.nan_left, band[1] <= self.cut, band[0] >= self.cut)
        irregular = self.banded & ~agrees & ~coded
        n_tests, extra = len(tests), np.flatnonzero(irregular)
        asked = np.concatenate([np.flatnonzero(~coded), extra, extra])
        levels = np.concatenate([self.cut[~coded], np.repeat(band, len(extra))])
        pairs, which = _unique_rows(np.column_stack([self.column[asked], levels]))
        cuts, rising = (found[which] for found in encoder.crossing(pairs[:, 0].astype(np.intp), pairs[:, 1]))

        self.features = np.unique(feature)
        categorical = self.features[space.categorical[self.features]]
        counts = space.n_categories[categorical] - 1
        codes = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        owners = np.concatenate([feature[asked], np.repeat(categorical, counts), self.features])
        tops = np.concatenate([cuts, codes, np.full(len(self.features), np.inf)])
        cells, cell = _unique_rows(np.column_stack([owners, tops]))
        self.top = np.ascontiguousarray(cells[:, 1])
        self.first_cell = np.searchsorted(cells[:, 0], np.append(self.features, np.inf)).astype(np.int32)

        self.split, self.swapped = np.zeros(n_tests, dtype=np.int32), np.zeros(n_tests, dtype=bool)
        n_plain = np.count_nonzero(~coded)
        self.split[~coded], self.swapped[~coded] = cell[:n_plain], ~rising[:n_plain]
        edges = cell[n_plain : len(asked)].reshape(2, -1)
        local = np.searchsorted(self.features, feature)
        tables: dict[tuple[int, bytes], int] = {}
        for i in np.flatnonzero(coded | irregular).tolist():
            own = np.arange(self.first_cell[local[i]], self.first_cell[local[i] + 1])
            if coded[i]:
                left = self.goes_left(i, encoder.coded(self.column[i]))
            else:
                low, high = np.sort(edges[:, np.searchsorted(extra, i)])
                left = np.where(
                    (own > low) & (own <= high), self.nan_left[i], (own <= self.split[i]) != self.swapped[i]
                )
            self.swapped[i] = False
            self.split[i] = len(self.top) + tables.setdefault((int(local[i]), left.tobytes()), len(tables))
        self.tables = np.frombuffer(b"".join(left for _, left in tables), dtype=bool).copy()
        self.table_start = np.cumsum([0, *(len(left) for _, left in tables)]).astype(np.int64)
        cell_owner = np.repeat(np.arange(len(self.features)), np.diff(self.first_cell))
        self.owner = np.concatenate([cell_owner, [f for f, _ in tables]]).astype(np.int32)

        self.missing_left = np.zeros(n_tests, dtype=bool)
        gapped = np.flatnonzero(space.gaps[feature])
        if gapped.size:
            self.missing_left[gapped] = self._ordered(gapped, encoder.when_missing[self.column[gapped]])
            self.missing_left ^= self.swapped

    def goes_left(self, i: int, values: Array) -> Array:
        if self.set_id[i] < 0:
            return self._ordered(i, values)
        return np.where(
            self._absent(i, values), self.nan_left[i], np.isin(np.trunc(values), self.sets[self.set_id[i]])
        )

    def _ordered(self, i: Array | int, values: Array) -> Array:
        return np.where(self._absent(i, values), self.nan_left[i], values <= self.cut[i])

    def _absent(self, i: Array | int, values: Array) -> Array:
        return np.isnan(values) | (self.banded[i] & (values > self.band[0]) & (values <= self.band[1]))


def _unique_rows(rows: Array) -> tuple[Array, Array]:
    """The distinct rows in ascending order, and each row's place among them. Faster than `np.unique`."""
    order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    first = np.ones(len(rows), dtype=bool)
    first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    place = np.empty(len(rows), dtype=np.intp)
    place[order] = np.cumsum(first) - 1
    return ordered[first], place
