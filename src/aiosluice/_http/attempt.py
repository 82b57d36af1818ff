"""One send of a call, followed from its grant to the end of its reply's body."""

from __future__ import annotations

from asyncio import get_running_loop
from collections.abc import Sequence

from .._limiter import Grant
from ..providers._usage import UsageReader
from .origin import Origin
from .pricing import Pricing


class Attempt:
    """Every attempt ends once, by `finish`, `abandoned` or `cancel`."""

    __slots__ = (
        "_loop",
        "_origin",
        "_pricing",
        "ended",
        "grant",
        "reader",
        "sends",
    )

    def __init__(self, origin: Origin, pricing: Pricing, grant: Grant) -> None:
        self._origin, self._pricing, self.grant = origin, pricing, grant
        self.sends = 0  # those that the sender has reported
        self.reader: UsageReader | None = None  # set if the reply's usage is wanted
        self.ended = False

    # What the sender calls.

    def leaving(self) -> None:
        """The HTTP library is about to send. Any send after the first is its own doing."""
        self.sends += 1
        if self.sends > 1:
            self.grant.sent_again()

    def written(self) -> None:
        """The request's last byte has left. A generation's reply comes too late to wait for."""
        if self._pricing.generates and not self.ended:
            self.grant.sent()

    def still_arriving(self) -> None:
        """The caller gets the response before its body has ended."""
        self._loop = self._origin.downloads[self.finish] = get_running_loop()

    def abandoned(self) -> None:
        """The response was collected unread. The collector may have interrupted the store."""
        if not self.ended:
            self.ended = True
            try:
                self._loop.call_soon_threadsafe(self._settle, False, None)
            except RuntimeError:  # the loop has closed
                self._settle(False, None)

    def finish(self, complete: bool = False, charged: Sequence[float] | None = None) -> None:
        """The body has ended, or was cut. Without usage or `charged`, the reservation stands."""
        if not self.ended:
            self.ended = True
            self._settle(complete, charged)

    def _settle(self, complete: bool, charged: Sequence[float] | None) -> None:
        origin, grant = self._origin, self.grant
        if origin.downloads:
            origin.downloads.pop(self.finish, None)
        try:
            if self.reader:
                charged = self._read_usage(self.reader, complete)
            if charged is not None:
                grant.settle(charged)
        finally:
            grant.close()
        if origin.limiter.has_hook:
            amounts = grant.reserved if charged is None else charged
            origin.limiter.emit("settled", self._pricing.model, amounts)

    # What the call calls.

    def cancel(self) -> None:
        """Nothing was sent."""
        self.ended = True
        self.grant.cancel()
        self._origin.limiter.emit("settled", self._pricing.model, [0] * len(self.grant.reserved))

    def _read_usage(self, reader: UsageReader, complete: bool) -> Sequence[float] | None:
        self.reader = None
        usage, certain = reader.result(complete)
        if usage:
            return self._pricing.final(self.grant.reserved, usage, certain)
        if complete and self._pricing.streams and not reader.failed:
            self._pricing.warn_of_no_usage()
        return None
