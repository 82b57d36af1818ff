"""The gate in front of aiohttp."""

from .pool import Pool
from .session import Session
from .target import Target

__all__ = ["Pool", "Session", "Target"]
