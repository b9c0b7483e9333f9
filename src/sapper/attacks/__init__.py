"""Methods that propose witnesses. Pass any of them to `sapper.audit` as ``methods=[...]``."""

from sapper.attacks.biggio import Biggio
from sapper.attacks.blending import Blending
from sapper.attacks.genetic import Genetic
from sapper.attacks.gradient import GradientSearch
from sapper.attacks.mimicry import Mimicry
from sapper.attacks.query import (
    CoordinateGreedy,
    GradientEstimation,
    HopSkipJump,
    LowdMeek,
    LowdMeekLine,
    Nelson,
    SquareSearch,
)
from sapper.attacks.surrogate import Surrogate
from sapper.attacks.transfer import Transfer

__all__ = [
    "Biggio",
    "Blending",
    "CoordinateGreedy",
    "Genetic",
    "GradientEstimation",
    "GradientSearch",
    "HopSkipJump",
    "LowdMeek",
    "LowdMeekLine",
    "Mimicry",
    "Nelson",
    "SquareSearch",
    "Surrogate",
    "Transfer",
]
