"""Admission: limiters, the scheduler behind them, and their status."""

from .base import LimiterOptions
from .grant import Grant
from .limiter import Limiter, Permit
from .local import Pace, open_file_limit
from .quotas import Server
from .schedulers import flush
from .server import ServerLimiter
from .status import Status, survey
from .waiter import LONGEST_PAUSE, next_rank

__all__ = [
    "LONGEST_PAUSE",
    "Grant",
    "Limiter",
    "LimiterOptions",
    "Pace",
    "Permit",
    "Server",
    "ServerLimiter",
    "Status",
    "flush",
    "next_rank",
    "open_file_limit",
    "survey",
]
