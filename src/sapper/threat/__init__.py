"""What the adversary may do, and that threat compiled against the user's columns."""

from sapper.threat.threat import Threat

__all__ = ["Threat"]
