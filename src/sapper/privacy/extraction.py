"""Model extraction: copy a classifier from its answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_regressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from sapper._arguments import require_count
from sapper._types import Array
from sapper.attacks.limited import own_points
from sapper.attacks.surrogate import Surrogate, asking, learn_by_queries, why_no_learner
from sapper.errors import InputError, first_line, plain
from sapper.models.oracle import Oracle, Output
from sapper.models.parts import dismantle
from sapper.poisoning.rows import aligned
from sapper.privacy.access import fingerprints, gives_scores, oracle_of, scores_of, space_of, wired
from sapper.privacy.copier import copier
from sapper.privacy.equations import solve_linear
from sapper.privacy.result import ExtractionResult
from sapper.threat.rules import compile_rules
from sapper.threat.space import Space
from sapper.threat.tensors import on_host, table_of

_ROUNDS = 8
_LEAST_ROWS = 5
_UNCHECKED = "Too few queries were left to check that the model is linear, so judge the copy by its fidelity."


def extract(
    predict: Any,
    X_pool: Any,
    queries: int = 1000,
    *,
    test: Any = None,
    learner: Any = None,
    access: str | None = None,
    seed: int = 0,
) -> ExtractionResult:
    """Copy a classifier from a limited number of its answers, and measure how often the copy agrees with it.

    From scores, a linear model is solved for (see `solve_linear`). Any other is learnt by `learn_by_queries`, which
    spends most of the queries on the rows that the copy is least sure of (Vorobeychik and Kantarcioglu, 2018,
    section 4.4.2; Tramèr, Zhang, Juels, Reiter and Ristenpart, 2016).

    Args:
        predict: A function from rows to labels or scores, or a classifier as `sapper.audit` takes it.
        X_pool: The adversary's rows, without labels.
        queries: The most rows that `predict` is given, apart from those of `test`.
        test: Rows on which fidelity is measured. Default: some of the pool's, for which a fifth of `queries` pay.
        learner: A scikit-learn classifier for the copy. One that takes weights learns from the scores too.
            Default: a blend of four kinds of learner (see `Blend`).
        access: ``"scores"`` or ``"labels"``. Default: scores, if the model gives them.
    """
    require_count(queries, "queries", _LEAST_ROWS if test is None else 2)
    require_count(seed, "seed", 0)
    if learner is not None and (why := why_no_learner(learner)):
        raise InputError(f"learner: {why}")
    space, rng = space_of(table_of(X_pool, "X_pool")), np.random.default_rng(seed)
    pool, held, marks = _set_apart(space, test, queries, rng)
    oracle, truth = _opened(predict, space, held)
    scores, paid = gives_scores(oracle, access), len(truth) if test is None else 0
    meter = _Meter()
    oracle.call, oracle.scorer = _refusing(oracle.call), oracle.scorer and _refusing(oracle.scorer)

    copy: Any = None
    if scores and learner is None:  # a given learner is what the copy is made of
        ask = meter.around(lambda points: scores_of(oracle, space.decode(points)))
        copy = solve_linear(ask, space, pool, oracle.classes or [], queries - paid, rng)
    stages = [(meter.count, copy)]
    if copy is None:
        spent, query = meter.count, meter.around(asking(oracle, space, scores=scores))
        rules, left = compile_rules((), space), queries - paid - spent
        given = Surrogate(None, learner=learner, seed=seed)
        learner = copier(space, pool, queries, seed) if learner is None else given.assembled(space)
        try:
            fitted = learn_by_queries(learner, query, rules, pool, left, _ROUNDS, rng, by_doubt=True)
        except InputError as error:
            raise InputError(
                str(error).replace("proxy X:", "X_pool:").replace("surrogate", "copy")
            ) from error
        stages = [(spent + count, model) for count, model in fitted.stages]

    fresh = ~np.isin(marks, meter.marks)  # a made-up query may happen to be one of the rows
    if not fresh.any():
        raise InputError("X_pool: there are so few possible rows that all were asked about; lower queries")
    labels = np.array(oracle.classes, dtype=object)[truth[fresh]]
    agreement = [(count, float(np.mean(model.predict(held)[fresh] == labels))) for count, model in stages]
    model = stages[-1][1]
    return ExtractionResult(
        name=dismantle(predict).name,
        notes=[_UNCHECKED] * (copy is not None and queries - paid - meter.count < 16),
        seed=seed,
        model=make_pipeline(FunctionTransformer(_flat), model) if len(space.codec.table.shape) > 1 else model,
        points=agreement,
        baseline=float(np.bincount(truth[fresh]).max() / len(labels)),
        scored=len(labels),
        paid=paid,
        linear=copy is not None,
        access="scores" if scores else "labels",
    )


@dataclass
class _Meter:
    """Notes every point that the adversary asks about."""

    marks: list[int] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.marks)

    def around(self, query: Callable[[Array], Any]) -> Callable[[Array], Any]:
        def noted(points: Array) -> Any:
            self.marks += fingerprints(points).tolist()
            return query(points)

        return noted


def _refusing(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An oracle asks again, in parts, about rows that raise an error. That would pass the limit."""

    def once(data: Any) -> Any:
        try:
            return call(data)
        except Exception as error:  # the model is the user's code
            raise InputError(f"predict: it cannot predict these rows ({first_line(error)})") from error

    return once


def _set_apart(space: Space, test: Any, queries: int, rng: np.random.Generator) -> tuple[Array, Any, Array]:
    """The distinct points to ask about; the rows to score on, which are none of those; and their fingerprints."""
    table, pool = space.codec.table, space.encode(np.arange(space.n_rows))
    marks = fingerprints(pool)
    distinct = rng.permutation(np.flatnonzero(~pd.Series(marks).duplicated()))
    if test is None:
        rows = distinct[: min(queries, len(distinct)) // 5]
        held, own = table.rows(rows), marks[rows]
    else:
        rows = aligned(test, table, "test")
        held, (points, known) = table_of(rows, "test").data, own_points(space, rows, "test")
        own = np.zeros(held.shape[0], dtype=np.int64)
        own[known] = fingerprints(points)
    pool = pool[distinct[~np.isin(marks[distinct], own)]]
    if len(pool) < _LEAST_ROWS:
        raise InputError(f"X_pool: expected {_LEAST_ROWS} or more distinct rows besides those to score on")
    return pool, held, own


def _opened(model: Any, space: Space, held: Any) -> tuple[Oracle, Array]:
    """The oracle, and its predictions for the rows to score on. No other row is asked about."""
    owner = getattr(model, "__self__", model)  # of a method such as `predict_proba`
    if hasattr(owner, "__sklearn_tags__") and not isinstance(owner, type) and is_regressor(owner):
        raise InputError("predict: extraction copies classifiers, and this is a regressor")
    call, feed = wired(model, space.codec.table)
    if hasattr(call, "predict") or not callable(call):
        oracle = oracle_of(model, space, [], None)
        return oracle, oracle.predict(held.copy())
    answer = np.asarray(on_host(_refusing(call)(feed(held.copy()))))
    output, count = _output(answer), max(answer[:1].size if answer.ndim else 0, 2)
    own = [plain(label) for label in getattr(owner, "classes_", ())]
    classes = own if output == "labels" or len(own) == count else list(range(count))
    return Oracle(call, feed, output, classes), Oracle(lambda _: answer, feed, output, classes).predict(held)


def _output(answer: Array) -> Output:
    single = answer.ndim == 0 or answer.size == len(answer)
    if single and (answer.dtype.kind != "f" or (answer == np.rint(answer)).all()):
        return "labels"
    shares = ((answer >= 0) & (answer <= 1)).all() and (single or np.allclose(answer.sum(axis=1), 1))
    return "probabilities" if shares else "logits"


def _flat(X: Any) -> Array:
    return table_of(X).data
