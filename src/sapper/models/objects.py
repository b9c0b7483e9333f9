"""Open a model of arbitrary objects: a function of a list of them, or a pipeline that extracts features."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sapper.errors import first_line
from sapper.models.feed import Feed
from sapper.models.model import Model
from sapper.models.oracle import consult
from sapper.models.parts import dismantle
from sapper.threat import Threat
from sapper.threat.objects import compile_objects


def open_object_model(
    model: Any, X: Any, threat: Threat, labels: list[Any], classes: list[Any] | None
) -> Model:
    domain, parts = compile_objects(X, threat), dismantle(model)
    oracle = consult(
        model,
        Feed(np.arange(0)),
        domain,
        threshold=parts.threshold,
        regression=threat.deviation is not None,
        labels=labels,
        classes=classes,
    )
    oracle.call = partial(_refusing, oracle.call)
    if oracle.scorer is not None:
        oracle.scorer = partial(_refusing, oracle.scorer)
    return Model(parts.name, domain, oracle, None, "sapper cannot see inside the mutations")


def _refusing(method: Callable[[Any], Any], objects: list[Any]) -> Any:
    """Parsers raise errors of their own on a damaged object. As a ValueError, each marks it as refused."""
    try:
        return method(objects)
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(first_line(error)) from error
