"""Methods that prove lower bounds."""

from sapper.certify.crown import Crown
from sapper.certify.radial import RadialBound
from sapper.certify.smallest_move import SmallestMove

__all__ = ["Crown", "RadialBound", "SmallestMove"]
