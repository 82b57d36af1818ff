"""The errors. Users import them from `aiosluice` or `aiosluice.errors`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class SluiceError(Exception):
    """Base of every error here. `sent` says whether any attempt of the call left this process.

    If no target of a pool could serve a call, `targets` has what each one said, by name.
    """

    sent: bool = False
    targets: Mapping[str, Exception] = MappingProxyType({})

    def __init__(self, message: str, *, sent: bool = False, **facts: Any) -> None:
        # Facts live in __dict__, which exceptions restore when they are unpickled.
        super().__init__(message)
        self.__dict__.update(facts, sent=sent)

    def __str__(self) -> str:
        return f"{self.args[0]} {'The request was sent.' if self.sent else 'Not sent.'}"


class NeverFits(SluiceError, ValueError):
    """The call is larger than a limit, so no wait would help."""

    unit: str
    needed: float
    limit: float


class WaitTooLong(SluiceError, TimeoutError):
    """The call would wait longer than it may. `retry_after` is the expected wait in seconds."""

    retry_after: float


class _Refused(SluiceError):
    status: int | None = None
    body: str = ""
    request_id: str | None = None


class QuotaExhausted(_Refused):
    """The server says that credit or budget is spent, which waiting does not mend."""


class RetriesExhausted(_Refused):
    """Every allowed attempt failed, or the body cannot be sent a second time.

    `status` is None if the last attempt got no reply. `count` is our own count at the time, from
    each limit's description to its use.
    """

    attempts: int
    count: Mapping[str, float]


class RequestFailed(_Refused):
    """`fetch` or `embed` got an error status, or a reply that is not what was asked for.

    `status` is None if the connection failed.
    """


class EmbeddingFailed(_Refused):
    """Some texts of a list got no vector.

    `vectors` has a place for each text, with None for those that failed. `errors` goes from each of
    those places to its error. `status`, `body` and `request_id` are those of the first.
    """

    vectors: list[list[float] | None]
    errors: Mapping[int, Exception]


class StoreUnavailable(SluiceError):
    """The shared store cannot be reached, or holds a layout that this release does not know."""


class JobFailed(SluiceError):
    """A remote job was refused, failed, vanished or outlived its deadline."""

    job_id: str | None = None
    status: int | None = None
    document: Any = None
