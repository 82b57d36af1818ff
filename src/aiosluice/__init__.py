"""Client-side throttling for asyncio API calls: the whole quota, no 429, no lost call."""

from . import providers
from .bulk import Outcome, bulk
from .errors import (
    JobFailed,
    NeverFits,
    QuotaExhausted,
    RetriesExhausted,
    SluiceError,
    StoreUnavailable,
    WaitTooLong,
)
from .events import Event
from .jobs import Job
from .limiter import Limiter, Permit
from .limits import Rate, Slots
from .providers import Provider, Retry
from .session import Session
from .status import Status
from .stores import MemoryStore

__all__ = [
    "Event",
    "Job",
    "JobFailed",
    "Limiter",
    "MemoryStore",
    "NeverFits",
    "Outcome",
    "Permit",
    "Provider",
    "QuotaExhausted",
    "Rate",
    "RetriesExhausted",
    "Retry",
    "Session",
    "Slots",
    "SluiceError",
    "Status",
    "StoreUnavailable",
    "WaitTooLong",
    "bulk",
    "providers",
]
