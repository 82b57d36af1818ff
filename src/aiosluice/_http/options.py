"""What a caller says about a call beyond the request itself, and the door for upper floors."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypedDict

from yarl import URL

from .._core.limits import check_number, check_tenant
from .._limiter import ambient_options


class CommonKeywords(TypedDict, total=False):
    """Those of `CallKeywords` that a call takes even if its model is an argument of its own."""

    api_key: str | None
    account: str | None
    tenant: str | None
    tokens: float | None
    cost: Mapping[str, float] | None
    max_wait: float | None
    background: bool
    in_flight: Callable[[bool], object] | None


class CallKeywords(CommonKeywords, total=False):
    """The keywords that a request takes beside its HTTP library's own."""

    model: str | None


class Group(Protocol):
    """The texts of a request that goes on filling while it waits.

    Any thread may call `candidates`, `document` and `tokens`.
    """

    def candidates(self) -> Sequence[str]:
        """The texts that could go now, in order. As many are taken as there is room for."""

    def document(self, texts: Sequence[str]) -> dict[str, Any]:
        """The body of a request for these texts."""

    def tokens(self, texts: Sequence[str]) -> float | None:
        """What their callers said to reserve for them, if they did."""

    def seal(self, texts: Sequence[str]) -> Sequence[str]:
        """An attempt is leaving. Gives those of the texts that are still wanted, or raises."""

    @property
    def is_sealed(self) -> bool:
        """Its candidates must now go together."""


_KEYWORDS = CallKeywords.__optional_keys__


@dataclass(frozen=True, slots=True, repr=False)
class CallOptions:
    api_key: str | None = None
    account: str | None = None
    tenant: str | None = None
    model: str | None = None
    tokens: float | None = None
    cost: Mapping[str, float] | None = None
    max_wait: float | None = None
    background: bool = False
    in_flight: Callable[[bool], object] | None = None
    # Users have no keywords for the rest.
    headroom: float | None = None  # what a background call leaves free, in place of the client's
    may_retry: Callable[[], bool] | None = None  # asked after each failed attempt
    on_effect: Callable[[], None] | None = None  # it may have taken effect; slots are still held
    group: Group | None = None  # supplies the body at admission

    def __post_init__(self) -> None:
        if self.max_wait is not None:
            check_number("max_wait", self.max_wait, endless=True)
        check_tenant(self.tenant)
        check_api_key(self.api_key)

    def in_context(self) -> CallOptions:
        """These options, overridden by any `call_options` around the caller."""
        return replace(self, **ambient) if (ambient := ambient_options()) else self

    def taking(self, keywords: dict[str, Any]) -> CallOptions:
        """These options, overridden by the `CallKeywords`, which are removed from `keywords`."""
        if _KEYWORDS.isdisjoint(keywords):
            return self
        given = {name: keywords.pop(name) for name in _KEYWORDS.intersection(keywords)}
        given = {name: value for name, value in given.items() if value is not None}
        return replace(self, **given) if given else self


def check_api_key(key: str | None) -> None:
    if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
        raise ValueError("api_key must be printable ASCII text: does it end in a line break?")


class Response(NamedTuple):
    """A reply that has been read whole."""

    status: int
    document: Any  # the parsed JSON, or else the text


class Handler(Protocol):
    """Sends one call through the gate. `keywords` are for the HTTP library."""

    def __call__(
        self,
        method: str,
        url: str | URL,
        options: CallOptions,
        keywords: Mapping[str, Any],
        timeout: float | None = None,
    ) -> Awaitable[Response]: ...
