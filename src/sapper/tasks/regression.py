"""The closed form for pulling a linear regression towards targets."""

from typing import Any

import numpy as np

from sapper._arguments import require_amount
from sapper._types import Array
from sapper.errors import InputError
from sapper.tasks.arguments import finite, spread


def steer_regression(
    X: Any, coefficients: Any, target: Any, *, intercept: float = 0.0, penalty: float
) -> Array:
    """For each row `x`, the `z` that minimises ``(z @ coefficients + intercept - target)**2 + penalty * |z - x|**2``.

    This is the attacker's best response in Großhans et al. (2013), equation 4.31 of Vorobeychik and
    Kantarcioglu (2018), with an intercept. `target` is one number or one for each row. A penalty of 0 gives the
    shortest change that meets the target.
    """
    rows, slopes = finite(X, "X", 2), finite(coefficients, "coefficients", 1)
    require_amount(penalty, "penalty")
    if len(slopes) != rows.shape[1]:
        raise InputError(f"coefficients: expected one for each of {rows.shape[1]} columns, got {len(slopes)}")
    miss = rows @ slopes + finite(intercept, "intercept", 0) - spread(target, "target", (len(rows),))
    rows -= np.outer(miss / (penalty + slopes @ slopes or 1.0), slopes)
    return rows
