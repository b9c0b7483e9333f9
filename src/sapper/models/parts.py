"""Take a model out of its pipelines, searches and threshold wrappers."""

from dataclasses import dataclass, field
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.model_selection._search import BaseSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import Pipeline

from sapper.models.core import is_stock


def seeded_clone(estimator: Any, seed: int) -> Any:
    """An unfitted copy, with `seed` for each `random_state` that is None."""
    copy = clone(estimator, safe=False)
    settings = copy.get_params() if hasattr(copy, "get_params") else {}
    if unset := [name for name, value in settings.items() if name.endswith("random_state") and value is None]:
        copy.set_params(**dict.fromkeys(unset, seed))
    for value in settings.values():
        if hasattr(value, "get_n_splits") and getattr(value, "random_state", seed) is None:
            value.random_state = seed  # a splitter has no parameters, and `clone` has copied it
    return copy


class Wrapper:
    """Marks sapper's own estimators that, once fitted, answer exactly as their `estimator_` does."""

    estimator_: Any


@dataclass(frozen=True)
class Threshold:
    """Class `positive` is predicted when its response is `level` or more."""

    level: float
    positive: int
    on_probability: bool


@dataclass
class Parts:
    """Transformers, then an estimator, whose response a threshold may turn into a label."""

    estimator: Any
    steps: list[Any] = field(default_factory=list)
    threshold: Threshold | None = None

    @property
    def first(self) -> Any:
        return self.steps[0] if self.steps else self.estimator

    @property
    def name(self) -> str:
        names = [type(step).__name__ for step in self.steps]
        return " + ".join([*names, getattr(self.estimator, "__name__", type(self.estimator).__name__)])


def dismantle(model: Any) -> Parts:
    parts = Parts(model)
    while True:
        inner = parts.estimator
        if is_stock(inner, Pipeline) or _is_sampling_pipeline(inner):
            parts.steps += active_steps(inner.steps[:-1])
            parts.estimator = inner.steps[-1][1]
        elif is_stock(inner, BaseSearchCV) and hasattr(inner, "best_estimator_"):
            parts.estimator = inner.best_estimator_
        elif is_stock(inner, Wrapper) and hasattr(inner, "estimator_"):
            parts.estimator = inner.estimator_
        elif is_stock(inner, FrozenEstimator):
            parts.estimator = inner.estimator
        elif is_stock(inner, FixedThresholdClassifier, TunedThresholdClassifierCV):
            parts.estimator = getattr(inner, "estimator_", inner.estimator)
            parts.threshold = parts.threshold or _threshold(inner, parts.estimator)
        else:
            return parts


def last_step(estimator: Any) -> tuple[Any, str]:
    """The end of nested pipelines, and the prefix by which they name its parameters."""
    route = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        route += f"{name}__"
    return estimator, route


def active_steps(steps: list[tuple[str, Any]]) -> list[Any]:
    """The steps of a pipeline that act at prediction time. Samplers act only in training."""
    return [s for _, s in steps if s not in (None, "passthrough") and not hasattr(s, "fit_resample")]


def members(estimator: Any) -> list[Any]:
    """The fitted models inside an ensemble or calibration wrapper that see the same columns as it does."""
    calibrated = [pair.estimator for pair in getattr(estimator, "calibrated_classifiers_", [])]
    one_each = (
        estimator.estimators_ if isinstance(estimator, OneVsRestClassifier | OneVsOneClassifier) else []
    )
    return [*calibrated, *one_each] + [
        m for m in getattr(estimator, "named_estimators_", {}).values() if m != "drop"
    ]


def _is_sampling_pipeline(model: Any) -> bool:
    return isinstance(model, Pipeline) and type(model).__module__ == "imblearn.pipeline"


def _threshold(wrapper: Any, inner: Any) -> Threshold:
    if isinstance(wrapper, TunedThresholdClassifierCV):
        level, label = wrapper.best_threshold_, wrapper._curve_scorer._get_pos_label()
    else:
        level, label = wrapper.threshold, wrapper.pos_label
    method = wrapper.response_method
    on_probability = method == "predict_proba" or (method == "auto" and hasattr(inner, "predict_proba"))
    if level == "auto":
        level = 0.5 if on_probability else 0.0
    return Threshold(float(level), 1 if label is None else list(inner.classes_).index(label), on_probability)
