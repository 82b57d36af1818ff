"""Admission: limiters, the scheduler behind them, and their status."""

from .ambient import ambient_options, call_options
from .base import LimiterOptions, check_limits
from .grant import Grant
from .limiter import Limiter, Permit
from .local import Pace, open_file_limit
from .quotas import Server
from .race import Candidate, first_to_fit
from .schedulers import flush
from .server import Demand, ServerLimiter
from .status import Status, survey
from .waiter import LONGEST_PAUSE, next_rank

__all__ = [
    "LONGEST_PAUSE",
    "Candidate",
    "Demand",
    "Grant",
    "Limiter",
    "LimiterOptions",
    "Pace",
    "Permit",
    "Server",
    "ServerLimiter",
    "Status",
    "ambient_options",
    "call_options",
    "check_limits",
    "first_to_fit",
    "flush",
    "next_rank",
    "open_file_limit",
    "survey",
]
