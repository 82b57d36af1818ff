"""The gate in front of aiohttp."""

from .session import Session

__all__ = ["Session"]
