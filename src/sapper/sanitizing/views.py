"""The rows in forms that a few wild values cannot distort, and how unusual each row's place is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import maxabs_scale
from sklearn.utils.extmath import randomized_svd

from sapper._types import Array

#: Wider rows are first reduced to their leading directions.
WIDEST = 400
_DIRECTIONS = 100
_NEIGHBOURS, _AMONG = 10, 1500


@dataclass(frozen=True)
class View:
    """`X` holds rows, in random order, as dense numbers, centred on the medians and in units of `typical` deviation."""

    X: Array

    @classmethod
    def of(cls, features: Any) -> "View":
        if features.shape[1] > WIDEST:
            left, sizes, _ = randomized_svd(maxabs_scale(features), _DIRECTIONS, random_state=0)
            features = (left * sizes)[:, sizes > 1e-9 * sizes[0]]
        columns = np.ascontiguousarray((features.toarray() if sparse.issparse(features) else features).T)
        columns = columns - np.median(columns, axis=1, keepdims=True)
        varied = [column / typical(column) for column in columns if column.any()]
        return cls(np.array(varied or [np.zeros(columns.shape[1])]).T)

    @cached_property
    def ranks(self) -> Array:
        """Each cell's rank in its column, less that of the median, as a share of the rows."""
        sample = np.sort(self.X[:: len(self.X) // 2000 + 1], axis=0).T
        ranks = np.array([_ranks(column, known) for column, known in zip(self.X.T, sample)]).T
        return ranks - np.array([_ranks(0.0, known) for known in sample])

    @cached_property
    def tamed(self) -> Array:
        """The columns with their tails drawn in, and then standardised."""
        return standardised(np.arcsinh(self.X / 4))

    @cached_property
    def smooth(self) -> Array:
        """The leading directions of `ranks` and `tamed` together, the strongest first."""
        ranks = self.ranks - self.ranks.mean(axis=0)
        both = np.hstack([ranks / (ranks.std() or 1), self.tamed.clip(-5, 5)]) / np.sqrt(2)
        return both @ np.linalg.eigh(both.T @ both)[1][:, : -_DIRECTIONS - 1 : -1]

    @cached_property
    def extended(self) -> Array:
        """`smooth` and the `oddities`, with which a linear model can learn a class that lies all round another."""
        return np.hstack([self.smooth, 3 * self.oddities])

    @cached_property
    def neighbours(self) -> tuple[Array, Array]:
        """The distances to each row's neighbours among the first rows, and their positions, bar the very nearest."""
        points = self.tamed.astype(np.float32)
        index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS + 1, len(points)), algorithm="brute")
        distances, positions = index.fit(points[:_AMONG]).kneighbors(points)
        return distances[:, 1:], positions[:, 1:]

    @cached_property
    def oddities(self) -> Array:
        """Three standardised columns: how far out a row lies in all columns, how far in one, and how crowded it is."""
        room = self.neighbours[0][:, -1]
        crowded = -np.log(room + 0.05 * np.median(room) + 1e-9)
        farthest = np.log1p(np.abs(self.X).max(axis=1))
        return standardised(np.column_stack([np.abs(self.ranks).sum(axis=1), farthest, crowded]))


def typical(deviations: Array) -> float:
    """The median size of those that are not 0, so that a column that is mostly 0 has a scale too."""
    sizes = np.abs(deviations[deviations != 0])
    return float(np.median(sizes)) if sizes.size else 1.0


def standardised(X: Array) -> Array:
    spread = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(spread > 1e-12, spread, 1)


def _ranks(values: Any, known: Array) -> Array:
    """Equal values share their mean rank."""
    levels, counts = np.unique(known, return_counts=True)
    return np.interp(values, levels, (counts.cumsum() - counts / 2) / len(known))
