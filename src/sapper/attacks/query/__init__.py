"""Attacks that see the model only through the referee's answers."""

from sapper.attacks.query.coordinate import CoordinateGreedy
from sapper.attacks.query.estimation import GradientEstimation
from sapper.attacks.query.hop_skip_jump import HopSkipJump
from sapper.attacks.query.lowd_meek import LowdMeek, LowdMeekLine
from sapper.attacks.query.nelson import Nelson
from sapper.attacks.query.square import SquareSearch

__all__ = [
    "CoordinateGreedy",
    "GradientEstimation",
    "HopSkipJump",
    "LowdMeek",
    "LowdMeekLine",
    "Nelson",
    "SquareSearch",
]
