"""What can go wrong. Each error gives its numbers, what to do, and whether anything was sent."""

from ._core.errors import (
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

__all__ = [
    "EmbeddingFailed",
    "JobFailed",
    "NeverFits",
    "QuotaExhausted",
    "RequestFailed",
    "RetriesExhausted",
    "SluiceError",
    "StoreUnavailable",
    "WaitTooLong",
]

for _name in __all__:  # so that tracebacks and pickles name this module
    globals()[_name].__module__ = __name__
