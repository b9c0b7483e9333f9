"""Find a first evasion, however dear, from labels alone."""

import numpy as np

from sapper._types import Array
from sapper.attacks.query.search import Front, Search, differs

_LOOKED_AT = 48
#: How many extents a random point lies from its row, in the order in which they are tried.
ZOOMS = (1.0, 0.5, 2.0, 1.0, 4.0, 0.1, 30.0, 1e3, 1e-3, 1e5, 1e7, 1e10, 1e13)


def find_start(front: Front, lines: Array | None = None, *, nearest: bool = True) -> None:
    """Give each empty line an evasion: one of the user's rows as far as the threat allows, or a far point.

    The examples nearest to the row are tried first, or without `nearest`, some at random.
    """
    _from_examples(front, front.empty(lines), nearest)
    for first, last, count in ((0, 1, 4), (1, 4, 8), (1, 7, 12), (7, len(ZOOMS), 12)):
        _from_afar(front, front.empty(lines), np.repeat(ZOOMS[first:last], count))


def _from_afar(front: Front, lines: Array, zooms: Array) -> None:
    own, zoom = np.tile(lines, len(zooms)), np.repeat(zooms, len(lines))
    front.ask_each(own, lambda part: far_points(front.search, front.rows[own[part]], zoom[part]))


def far_points(search: Search, rows: Array, zoom: Array | float) -> Array:
    """Random points that move all features or only some, to the end of their reach or part of the way."""
    rng, x = search.rng, search.x[rows]
    down, up = search.reach(rows, np.inf, zoom)
    style = rng.random((3, len(rows), 1))
    rises = rng.random(x.shape) < np.clip(1.4 * style[0] - 0.2, 0, 1)
    move = np.where(rises, up, -down) * np.where(style[1] < 0.5, 1, rng.random(x.shape))
    z = np.where(search.space.categorical, search.other_category(rows), x + move)
    return search.space.snap(x, np.where(rng.random(x.shape) < np.maximum(2 * style[2], 0.1), z, x))


def example_points(search: Search, rows: Array, *, mixed: bool = False) -> Array:
    """For each row a random example, or the row itself where there is none. `mixed` draws one for each feature."""
    truth, z = search.batch.truth[rows], search.x[rows]
    for value in np.unique(truth):
        examples, own = search.examples(value), truth == value
        if len(examples):
            chosen = search.rng.integers(0, len(examples), (own.sum(), z.shape[1] if mixed else 1))
            z[own] = examples[chosen, np.arange(z.shape[1])]
    return np.where(differs(z, search.x[rows]), z, search.x[rows])


def _from_examples(front: Front, lines: Array, nearest: bool) -> None:
    truth = front.search.batch.truth[front.rows[lines]]
    for value in np.unique(truth):
        examples = front.search.examples(value)
        if len(examples):
            _try_examples(front, lines[truth == value], examples, nearest)


def _try_examples(front: Front, lines: Array, examples: Array, nearest: bool) -> None:
    search, space, x = front.search, front.search.space, front.x[lines]
    examples = search.rng.permutation(examples)[: None if nearest else _LOOKED_AT]
    if nearest:
        low, high = search.low[front.rows[lines]], search.high[front.rows[lines]]
        costs = [space.cost(x, np.where(differs(x, one), np.clip(one, low, high), x)) for one in examples]
        order = np.argsort(costs, axis=0, kind="stable")
    else:
        order = search.rng.random((len(examples), len(lines))).argsort(axis=0)
    for first, last in ((0, 1), (1, 8), (8, _LOOKED_AT)):
        place = np.flatnonzero(np.isinf(front.cost[lines]))
        _try_points(
            front, np.tile(lines[place], len(order[first:last])), examples, order[first:last, place].ravel()
        )


def _try_points(front: Front, lines: Array, points: Array, chosen: Array) -> None:
    front.ask_each(lines, lambda part: front.search.space.snap(front.x[lines[part]], points[chosen[part]]))
