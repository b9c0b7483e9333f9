"""Attacks that see the model only through the referee's answers."""

from sapper.attacks.query.coordinate import CoordinateGreedy

__all__ = ["CoordinateGreedy"]
