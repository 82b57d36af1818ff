"""What an HTTP library must offer, for one request."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Literal, Protocol, TypeVar

from ..providers._headers import Headers
from ..providers._hidden import Opening
from .attempt import Attempt

R = TypeVar("R")

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})

SendError = Literal[
    "unsendable",  # nothing left, and nothing would next time: a bad header, a bad certificate
    "unsent",  # no connection was made
    "dropped",  # the connection broke, and the request may have arrived
    "aborted",  # by the caller's own timeout, cancellation or code; the request may have arrived
]


class Sender(Protocol[R]):
    """`R` is the library's response."""

    @property
    def replayable(self) -> bool:
        """Whether the body can be sent again."""

    def send(self, attempt: Attempt, body: bytes | None) -> Awaitable[R]:
        """Send once, with `body` in place of the caller's if given. Done at the headers."""

    def classify(self, error: BaseException) -> SendError:
        """What an error from `send` means."""

    def head(self, response: R) -> tuple[int, Headers]: ...

    async def peek(self, response: R, whole: bool) -> bytes:
        """The body, or unless `whole` enough of it, leaving it for the caller to read."""

    async def peek_opening(self, response: R, opening: Opening) -> None:
        """Show `opening` the body until it has seen enough, leaving it for the caller to read.

        An error in reading is left for the caller too.
        """

    def watch(self, response: R, attempt: Attempt) -> None:
        """Feed the body to the attempt's reader, and finish the attempt when the body ends."""

    def discard(self, response: R) -> None: ...
