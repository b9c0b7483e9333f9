"""Shadow models, and the likelihood-ratio attack (LiRA) that they calibrate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import clone

from sapper._spread import spread
from sapper._types import Array
from sapper.models.parts import last_step
from sapper.poisoning.learner import Learner, guarded, where_to_fit
from sapper.privacy.access import Study
from sapper.threat.tensors import is_tensor

#: How many shadows' worth of weight rows alike get in each row's own gap and variances.
_POOLING = 24
#: The weight of the other side, and of all rows, in a variance. It keeps one that few shadows measure above 0.
_FLOOR = 0.1
_GROUP, _MOST_GROUPS = 50, 12
_LARGEST_LOGIT = 12.0
_ENSEMBLES = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting", "XGB", "LGBM")
#: An ensemble is halved from this many trees, and up to this learning rate. Both are XGBoost's defaults too.
_TREES, _RATE = 100, 0.3


def shadow_attacks(
    study: Study,
    confidence: Array,
    twins: Array,
    learner: Any,
    count: int,
    seed: int,
    n_jobs: int | None,
    *,
    lighten: bool,
) -> dict[str, Array]:
    """Each row's log-likelihood ratio, on two scales of confidence. Raises `Refused`.

    This is the online attack of Carlini, Chien, Nasr, Song, Terzis and Tramèr (2022). Every row is in the training
    rows of half of the shadows, whatever its true side, and twins go together. It departs from the paper in that
    a row's two variances, and the gap between its two means, are drawn towards those of rows that the shadows are about
    as sure of, which matters when shadows are few. Probabilities suit forests better than log-odds do.

    With `lighten`, the shadows are trained by the learner's `stand_in`.
    """
    classes, learner = _classes(study, learner), stand_in(learner) if lighten else learner
    rng = np.random.default_rng([seed, 1])
    halves = np.tile(np.arange(count)[:, None] < count // 2, twins.max() + 1)
    inside = rng.permuted(halves, axis=0)[:, twins]
    jobs = [(_training(study, rows, rng), int(rng.integers(2**31))) for rows in inside]
    where = where_to_fit(learner, study.rows.X)
    shadows = np.array(list(spread(partial(_shadow, study, learner, classes), jobs, n_jobs, where)))
    scales = {"probabilities": expit, "log-odds": lambda c: np.clip(c, -_LARGEST_LOGIT, _LARGEST_LOGIT)}
    scales = scales if study.scores else {"labels": expit}
    return {f"LiRA on {name}": _ratio(f(confidence), f(shadows), inside) for name, f in scales.items()}


def stand_in(model: Any) -> Any:
    """The learner of a model's shadows: its own settings, less the work that tells the attack little.

    A search is not run again. A tree ensemble gets half its trees, and a booster twice its learning rate to make up
    for them: shadows differ far more by their rows than by the trees left out.
    """
    model = getattr(model, "best_estimator_", model)
    last, route = last_step(model)
    kind = type(last)
    if kind.__name__.removesuffix("Classifier").removesuffix("Regressor") not in _ENSEMBLES:
        return model
    if not kind.__module__.startswith(("sklearn.", "xgboost.", "lightgbm.")):
        return model
    settings = last.get_params(deep=False)
    size = "max_iter" if "max_iter" in settings else "n_estimators"
    trees, rate = settings[size] or _TREES, settings.get("learning_rate") or _RATE
    aliased = settings.keys() - kind().get_params().keys() - {"verbose", "verbosity"}
    if trees < _TREES or rate > _RATE or aliased or settings.get("boosting_type") == "rf":
        return model
    changes = {size: trees // 2} | ({"learning_rate": 2 * rate} if "learning_rate" in settings else {})
    return guarded(clone, model).set_params(**{route + name: value for name, value in changes.items()})


def _training(study: Study, inside: Array, rng: np.random.Generator) -> Array:
    """The rows in an order that says nothing of their side, with one more for each class that they lack."""
    order = rng.permutation(len(inside))
    if study.oracle.classes is None:
        return order[inside[order]]
    labels, first = np.unique(study.rows.label[order], return_index=True)
    return np.append(order[inside[order]], order[first[~np.isin(labels, study.rows.label[inside])]])


def _classes(study: Study, learner: Any) -> Array | None:
    """The labels that shadows are trained on: a fitted learner's own, as its settings may name them."""
    if (names := study.oracle.classes) is None:
        return None
    if len(own := getattr(learner, "classes_", ())) == len(names):
        return np.asarray(own)
    return np.arange(len(names)) if is_tensor(study.rows.X) else np.array(names)


def _shadow(study: Study, learner: Any, classes: Array | None, job: tuple[Array, int]) -> Array:
    rows, seed = job
    fitted = Learner(learner, classes, seed, is_tensor(study.rows.X)).fit(study.rows.take(rows))
    return study.shadowed(fitted.model, fitted.classes)


def _ratio(seen: Array, shadows: Array, inside: Array) -> Array:
    """Twice the logarithm of the ratio of two normal densities, held level where it would fall as `seen` rises."""
    sides = np.array([inside, ~inside])
    means = np.array([np.average(shadows, axis=0, weights=side) for side in sides])
    middle, gap = means.mean(axis=0), means[0] - means[1]
    typical, own = _among_alike(middle), len(shadows) / (len(shadows) + _POOLING)
    gap = own * np.maximum(gap, 0) + (1 - own) * np.maximum(typical(gap), 0)

    squares, freedom = (np.square(shadows - means[:, None]) * sides).sum(axis=1), sides.sum(axis=1) - 1
    usual = np.array([typical(side) for side in squares])
    either = (usual + _FLOOR * usual.mean()).sum(axis=0) / np.maximum(freedom.sum(axis=0), 1) + 1e-12
    usual = (usual + _FLOOR * either) / (freedom + _FLOOR)
    within, without = usual * ((squares / usual).sum(axis=0) + _POOLING) / (freedom.sum(axis=0) + _POOLING)

    lead, bend = seen - middle, without - within
    turn = np.divide(gap / 2 * (within + without), bend, out=np.full(len(gap), np.inf), where=bend != 0)
    held = np.where(bend >= 0, np.minimum(lead, turn), np.maximum(lead, turn))
    ratio = (held + gap / 2) ** 2 / without - (held - gap / 2) ** 2 / within + np.log(without / within)
    return ratio + 1e-6 * lead  # which breaks ties


def _among_alike(level: Array) -> Callable[[Array], Array]:
    """From a value for each row to its mean among rows of about that level. A row's position plays no part."""
    cuts = np.linspace(0, 1, np.clip(len(level) // _GROUP, 1, _MOST_GROUPS) + 1)[1:-1]
    group = np.unique(np.searchsorted(np.quantile(level, cuts), level), return_inverse=True)[1]
    size = np.bincount(group)
    return lambda values: np.interp(
        level, np.bincount(group, level) / size, np.bincount(group, values) / size
    )
