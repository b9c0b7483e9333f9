"""Fit the adversary's stand-in for a model that it cannot see."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.validation import has_fit_parameter

from sapper._arguments import require_count
from sapper._types import Array
from sapper.attacks.limited import own_labels, own_points
from sapper.attacks.query.search import why_no_scores
from sapper.errors import InputError, first_line, plain
from sapper.models.core import padded
from sapper.models.oracle import Oracle
from sapper.models.parts import last_step, seeded_clone
from sapper.problem.problem import Problem
from sapper.problem.repair import repair
from sapper.threat.rules import Rules
from sapper.threat.space import Space
from sapper.threat.table import is_numeric, row_blocks

#: From points to a frame with a column for each label, holding its probability. A line of zeros is a refusal.
Query: TypeAlias = Callable[[Array], pd.DataFrame]

_HALVINGS = 8


@dataclass(frozen=True, eq=False)
class Surrogate:
    """What the adversary builds its own classifier from (Vorobeychik and Kantarcioglu, 2018, section 4.4).

    Attributes:
        X: Proxy rows, with the columns of the audited ones.
        y: Their labels. None asks the model, for scores if the threat gives them, and pays in queries.
        learner: A scikit-learn classifier or pipeline, which is cloned. Default: logistic regression on
            standardised columns. Outside a pipeline, it gets text one-hot encoded and gaps filled.
        features: The columns that the adversary knows of, or a transformer that makes its own features.
        queries: Without `y`: the most points to ask about.
        rounds: Without `y`: half of the queries go, in this many rounds, to points on the surrogate's boundary.
        seed: Seeds the choice of points, and the learner unless it has a `random_state`.
    """

    X: Any
    y: Any = None
    _: KW_ONLY
    learner: Any = None
    features: Any = None
    queries: int = 1000
    rounds: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        require_count(self.queries, "queries")
        require_count(self.rounds, "rounds", 0)
        require_count(self.seed, "seed", 0)
        if self.learner is not None and (why := why_no_learner(self.learner)):
            raise InputError(f"learner: {why}")
        if not (self.features is None or _is_transformer(self.features) or np.ndim(self.features) == 1):
            raise InputError(f"features: expected a list of columns or a transformer, got {self.features!r}")

    def fit(self, problem: Problem, most_queries: int) -> "Fitted":
        """Learn, asking the problem's model about no more than `most_queries` points."""
        space, classes = problem.space, problem.oracle.classes or []
        pool, kept = own_points(space, self.X, "proxy X")
        learner = self.assembled(space)
        if self.y is None:
            count, rng = min(self.queries, most_queries), np.random.default_rng(self.seed)
            query = asking(problem.oracle, space, scores=why_no_scores(problem) is None)
            return learn_by_queries(learner, query, problem.rules, pool, count, self.rounds, rng)
        answers = _certain(own_labels(self.y, self.X, classes, "proxy y")[kept], classes)
        return Fitted(_fit(learner, space, pool, answers), pool, 0)

    def assembled(self, space: Space) -> Any:
        """The proxy features and the proxy learner as one unfitted, seeded estimator."""
        table, default = space.codec.table, self.learner is None
        learner = LogisticRegression(max_iter=1000) if default else self.learner
        bare = not any(isinstance(part, Pipeline) for part in _parts(learner))
        scaler = [StandardScaler(with_mean=not table.is_sparse)] if default else []
        if _is_transformer(self.features):
            steps = [self.features, *scaler]
        else:
            names = range(table.n_columns) if self.features is None else self.features
            columns = np.unique([table.position(plain(name), "features") for name in names])
            if not columns.size:
                raise InputError("features: the list of columns is empty")
            if bare and (space.gaps.any() or not table.dtype_is(is_numeric).all()):
                steps = [encoder(space, columns, scaler)]
            elif self.features is None:
                steps = scaler
            else:
                chosen = ColumnTransformer(
                    [("known", "passthrough", columns)], verbose_feature_names_out=False
                )
                steps = [chosen.set_output(transform="pandas") if table.named else chosen, *scaler]
        return seeded_clone(make_pipeline(*steps, learner) if steps else learner, self.seed)


@dataclass(frozen=True)
class Fitted:
    """A surrogate classifier of rows shaped like `X`, the points that the adversary holds, and the queries it took.

    Attributes:
        stages: The queries taken and the classifier, after each round.
    """

    model: Any
    points: Array
    queries: int
    stages: tuple[tuple[int, Any], ...] = ()


def learn_by_queries(
    learner: Any,
    query: Query,
    rules: Rules,
    pool: Array,
    queries: int,
    rounds: int,
    rng: np.random.Generator,
    *,
    by_doubt: bool = False,
) -> Fitted:
    """Fit a clone of `learner` to the answers of `query`, which is given at most `queries` points in all.

    Points of the `pool` come first. Then each of `rounds` rounds asks about new points on the current boundary, as in
    the adaptive retraining of Tramèr, Zhang, Juels, Reiter and Ristenpart (2016). Those points are what the threat
    behind `rules` lets an adversary make of the pool. Probabilities are learnt as weighted labels, if the learner
    takes weights.

    With `by_doubt`, a fifth of the queries come first, not half. While the pool lasts, the rounds then take the points
    of it that the classifier is least sure of (uncertainty sampling: Lewis and Gale, 1994).
    """
    space, unseen = rules.space, rng.permutation(pool)
    points, unseen = np.split(unseen, [-(-queries // (5 if by_doubt else 2)) if rounds else queries])
    answers = query(points)
    while _labels(answers).nunique() < 2 and len(more := unseen[: min(len(points), queries - len(points))]):
        unseen = unseen[len(more) :]
        points, answers = np.vstack([points, more]), pd.concat([answers, query(more)]).fillna(0.0)
    model = _fit(learner, space, points, answers)
    stages = [(len(points), model)]
    for left in range(rounds, 0, -1):
        count = (queries - len(points)) // left
        if by_doubt and len(unseen):
            near, unseen = np.split(unseen[np.argsort(_lead(model, space, unseen), kind="stable")], [count])
        else:
            near = _on_boundary(model, rules, pool, 2 * count, rng) if count else pool[:0]
        near = near[~pd.DataFrame(np.vstack([points, near])).duplicated().to_numpy()[len(points) :]][:count]
        if len(near):
            points, answers = np.vstack([points, near]), pd.concat([answers, query(near)]).fillna(0.0)
            model = _fit(learner, space, points, answers)
            stages.append((len(points), model))
    return Fitted(model, pool, len(points), tuple(stages))


def _lead(model: Any, space: Space, points: Array) -> Array:
    """How far a classifier's best class leads the next at each point; 0 if it gives no scores."""
    scorer = getattr(model, "decision_function", None) or getattr(model, "predict_proba", None)
    if scorer is None:
        return np.zeros(len(points))
    return np.diff(np.sort(padded(scorer(space.decode(points))), axis=1)[:, -2:], axis=1)[:, 0]


def why_no_learner(learner: Any) -> str | None:
    """Why an object cannot be fitted afresh as a surrogate, or None if it can."""
    if isinstance(learner, type) or not (hasattr(learner, "__sklearn_tags__") and is_classifier(learner)):
        return f"expected a scikit-learn classifier, got {type(learner).__name__}"
    if any(isinstance(part, FrozenEstimator) and hasattr(part, "predict") for part in _parts(learner)):
        return "it holds a frozen classifier, which would learn nothing from the proxy rows"
    return None


def _parts(learner: Any) -> list[Any]:
    return [learner, *learner.get_params().values()]


def _is_transformer(features: Any) -> bool:
    return hasattr(features, "fit") and hasattr(features, "transform")


def encoder(space: Space, columns: Array, scaler: list[Any]) -> ColumnTransformer:
    text = ~space.codec.table.dtype_is(is_numeric)[columns]
    numbers = make_pipeline(SimpleImputer(keep_empty_features=True), *scaler)
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return ColumnTransformer([("numbers", numbers, columns[~text]), ("text", one_hot, columns[text])])


def asking(oracle: Oracle, space: Space, *, scores: bool) -> Query:
    """The model as far as its labels, or its scores, show it."""
    sharpness = 0.0

    def query(points: Array) -> pd.DataFrame:
        nonlocal sharpness
        answers = []
        for block in row_blocks(len(points), space.width):
            predicted, found = oracle.attempt(space, points[block], scores=scores)
            if scores and found is not None:
                found = np.clip(found, -1e100, 1e100)
                sharpness = sharpness or _sharpness(found)
                shares = np.nan_to_num(softmax(sharpness * found, axis=1))
                answers.append(pd.DataFrame(shares, columns=oracle.classes))
            else:
                answers.append(_certain(np.asarray(predicted), oracle.classes or []))
        return pd.concat(answers).fillna(0.0)

    return query


def _sharpness(scores: Array) -> float:
    """A factor for scores so small that, read as logits, they would make every label a toss-up."""
    leads = np.diff(np.sort(scores, axis=1)[:, -2:], axis=1)
    lead = float(np.median(leads[leads > 1e-100])) if (leads > 1e-100).any() else 1.0
    return 1.0 if lead >= 1 else 4 / lead


def _certain(positions: Array, classes: list[Any]) -> pd.DataFrame:
    return pd.DataFrame(positions[:, None] == np.arange(len(classes)), columns=classes, dtype=float)


def _labels(answers: pd.DataFrame) -> pd.Series:
    """The likeliest label of each point that was answered."""
    return answers[answers.to_numpy().any(axis=1)].idxmax(axis=1)


def _fit(learner: Any, space: Space, points: Array, answers: pd.DataFrame) -> Any:
    if _labels(answers).nunique() < 2:
        raise InputError(f"proxy X: all {len(points)} rows used have one label, and a surrogate needs two")
    shares, (final, route) = answers.to_numpy(), last_step(learner)
    names, rows, options = np.array(answers.columns.tolist()), np.flatnonzero(shares.any(axis=1)), {}
    if getattr(final, "takes_shares", False):
        labels = answers.iloc[rows]
    elif has_fit_parameter(final, "sample_weight") and not np.isin(shares, (0, 1)).all():
        rows, label = np.nonzero(shares > 0)
        labels, options = names[label], {f"{route}sample_weight": shares[rows, label]}
    else:
        labels = names[shares[rows].argmax(axis=1)]
    try:
        with warnings.catch_warnings(action="ignore"):  # a rough fit is all that the adversary is after
            return clone(learner).fit(space.decode(points[rows]), labels, **options)
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(f"learner: it cannot be fitted to the proxy rows ({first_line(error)})") from error


def _on_boundary(model: Any, rules: Rules, pool: Array, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` points where the model's label changes, on the ways between points of the pool."""
    space = rules.space
    first, second = rng.integers(len(pool), size=(2, 8 * count))
    drawn, place = np.unique([first, second], return_inverse=True)
    own, other = np.asarray(model.predict(space.decode(pool[drawn])))[place.reshape(2, -1)]
    pairs = np.flatnonzero(own != other)[:count]
    if not pairs.size:
        return pool[:0]
    start, end, own = pool[first[pairs]], pool[second[pairs]], own[pairs]
    switch = rng.random(start.shape)

    def along(t: Array) -> Array:
        z = np.where(space.categorical, np.where(t > switch, end, start), start + t * (end - start))
        return space.snap(start, z)

    t = np.full((len(start), 1), 0.5)
    for halving in range(2, _HALVINGS + 1):
        crossed = np.asarray(model.predict(space.decode(along(t)))) != own
        t += np.where(crossed, -1, 1)[:, None] / 2**halving
    return repair(rules, start, along(t))
