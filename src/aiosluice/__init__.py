"""Client-side throttling for asyncio API calls: the whole quota, no 429, no lost call."""

from . import providers
from ._aiohttp import Pool, Session, Target
from ._core.events import Event
from ._core.limits import Rate, Slots
from ._jobs import Job
from ._limiter import Limiter, Permit, Status, call_options
from ._reuse import Cache
from .bulk import Outcome, bulk
from .errors import (
    EmbeddingFailed,
    JobFailed,
    NeverFits,
    QuotaExhausted,
    RequestFailed,
    RetriesExhausted,
    SluiceError,
    StoreUnavailable,
    WaitTooLong,
)
from .providers import Provider, Retry
from .stores import MemoryStore

__all__ = [
    "Cache",
    "EmbeddingFailed",
    "Event",
    "Job",
    "JobFailed",
    "Limiter",
    "MemoryStore",
    "NeverFits",
    "Outcome",
    "Permit",
    "Pool",
    "Provider",
    "QuotaExhausted",
    "Rate",
    "RequestFailed",
    "RetriesExhausted",
    "Retry",
    "Session",
    "Slots",
    "SluiceError",
    "Status",
    "StoreUnavailable",
    "Target",
    "WaitTooLong",
    "bulk",
    "call_options",
    "providers",
]
