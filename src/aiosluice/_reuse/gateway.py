"""What this floor needs of an HTTP library, and what it makes of a whole reply."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from yarl import URL

from .._core import jsontext
from .._core.errors import RequestFailed
from .._http import CallOptions
from .._http.failure import Failure, quoted
from ..providers._headers import Headers
from .keys import Identity


@dataclass(frozen=True, slots=True)
class Whole:
    """A reply that has been read to its end. It cannot be changed, so callers may share it."""

    status: int
    headers: Headers
    body: bytes
    key: str | None = field(default=None, repr=False)  # to keep out of errors, if it is echoed

    def failure(self, name: str, fault: str = "") -> RequestFailed:
        """`name` is the provider's. `fault` says what is wrong, if the status does not."""
        facts = Failure("answer", self.status, self.headers, self.body).facts(self.key)
        message = f"{name} answered {quoted(facts, fault)}."
        return RequestFailed(message, sent=True, **facts)

    def check(self, name: str) -> None:
        if not 200 <= self.status < 300:
            raise self.failure(name)

    def document(self, name: str) -> Any:
        """The parsed body of a success."""
        self.check(name)
        try:
            return jsontext.load(self.body) if self.body else None
        except (ValueError, RecursionError):
            raise self.failure(name, " with a body that is not JSON") from None


class Addressed(NamedTuple):
    """A request, fixed so that it can be sent later whatever its caller changes."""

    identity: Identity | None  # None if it does not show who asks, or goes to another origin
    document: Any  # its body, if that is JSON in memory
    keywords: dict[str, Any]  # to send it with
    manner: Hashable  # how it is sent: what does not change its answer, such as its timeout


class Gateway(Protocol):
    """A client. `keywords` are those of its HTTP library."""

    def check_open(self) -> None: ...

    def signature(self, keywords: Mapping[str, Any]) -> Hashable:
        """The same for keywords that are the same."""

    def address(
        self, url: str | URL, options: CallOptions, keywords: Mapping[str, Any]
    ) -> Addressed:
        """Fix a POST, and tell whose it is."""

    async def send(
        self, method: str, url: str | URL, options: CallOptions, keywords: Mapping[str, Any]
    ) -> Whole:
        """Send one call through the gate."""
