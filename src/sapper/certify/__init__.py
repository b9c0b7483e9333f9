"""Methods that prove lower bounds."""

from sapper.certify.smallest_move import SmallestMove

__all__ = ["SmallestMove"]
