"""Needing less of the quota: grouping texts, merging identical calls and caching answers."""

from .cache import Cache
from .gateway import Addressed, Whole
from .keys import Identity
from .replies import ReplyCache
from .reuse import Reuse, fetch_method
from .vectors import Vector

__all__ = [
    "Addressed",
    "Cache",
    "Identity",
    "ReplyCache",
    "Reuse",
    "Vector",
    "Whole",
    "fetch_method",
]
