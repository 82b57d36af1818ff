"""A call from its first admission to its last attempt."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from ..errors import NeverFits, SluiceError
from ..limits import check_number, figure
from ..line import next_place
from ..providers import Reading, Reply, Request, Verdict
from ..providers.headers import Headers
from ..providers.usage import UsageReader
from ..shedding import LONGEST_PAUSE
from ..stores.memory import clock
from .attempt import Attempt
from .backoff import Backoff
from .gate import Gate
from .price import Price
from .setback import Setback, document

R = TypeVar("R")

# It never reached the server; nor will it next time; it may have reached it.
Failure = Literal["unsent", "hopeless", "dropped"]

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})


class Wire(Protocol[R]):
    """What an HTTP client must offer, for one request."""

    @property
    def replayable(self) -> bool: ...

    def send(self, attempt: Attempt, body: bytes | None) -> Awaitable[R]:
        """Send once, with `body` in place of the caller's if given. Done at the headers."""

    def head(self, response: R) -> tuple[int, Headers]: ...

    async def peek(self, response: R, whole: bool) -> bytes:
        """The body, or unless `whole` enough of it, leaving it for the caller to read."""

    def watch(self, response: R, attempt: Attempt) -> None:
        """Feed the body to the attempt's reader, and finish the attempt when it ends."""

    def discard(self, response: R) -> None: ...

    def failure(self, error: BaseException) -> Failure | None:
        """None for an error that is not the network's, such as the caller's own timeout."""


@dataclass(frozen=True, slots=True)
class Terms:
    """What the caller says about a call, beyond the request itself."""

    account: str | None = None
    model: str | None = None
    tokens: float | None = None
    cost: Mapping[str, float] | None = None
    max_wait: float | None = None
    background: bool = False
    in_flight: Callable[[bool], object] | None = None

    def __post_init__(self) -> None:
        if self.max_wait is not None:
            check_number("max_wait", self.max_wait, endless=True)


class Call(Generic[R]):
    def __init__(
        self, gate: Gate, request: Request, headers: Headers, key: str | None, terms: Terms
    ) -> None:
        self.gate, self._request, self._headers = gate, request, headers
        self.price = Price(gate, request, terms.model, terms.tokens, terms.cost)
        self._scope = key, self.price.model, terms.account
        self.max_wait, self._in_flight = terms.max_wait, terms.in_flight
        self.headroom = gate.budget.headroom if terms.background else None
        self._order = self._attempts = self._failures = 0
        self.sent = self._acted = False  # some attempt has left; some may have taken effect
        self.last_chance = False  # nobody waits for the outcome any more, so do not try again
        self.keep_slots: Callable[[], None] | None = None  # if the call may have acted

    async def run(self, wire: Wire[R]) -> R:
        gate, price = self.gate, self.price
        try:
            while True:
                attempt = await self._admit()
                try:
                    response = await self._try(wire, attempt)
                except BaseException:
                    attempt.finish()
                    raise
                if response is not None:
                    return response
        except SluiceError as error:
            error.sent = self.sent
            gate.budget.emit("gave_up", price.model, error=type(error).__name__)
            raise
        finally:
            if price.fit:
                price.fit.ended(id(price))

    async def _admit(self) -> Attempt:
        price, provider = self.price, self.gate.provider
        while True:
            attempt = Attempt(self.gate, price, self._scope, self.max_wait, self.headroom)
            price.check()
            if price.unbounded and price.ceiling and not price.fit:
                self.gate.lore.warn_once(
                    "A call to %s sets no max_tokens, so it reserves %s tokens and at most %s "
                    "such calls run at once. Set max_tokens, or use fit_max_tokens=True.",
                    provider.name,
                    figure(price.ceiling),
                    figure(self.gate.most_tokens // price.ceiling),
                )
            attempt.order, began = self._order, clock() if self.max_wait else 0
            try:
                await attempt.__aenter__()
            except NeverFits as error:
                if not price.narrow(error):
                    raise
            else:
                self._order = attempt.order or next_place()
                return attempt
            finally:
                if self.max_wait:
                    self._spend(clock() - began)

    def _spend(self, seconds: float) -> None:
        if self.max_wait:
            self.max_wait = max(0, self.max_wait - seconds)

    async def _try(self, wire: Wire[R], attempt: Attempt) -> R | None:
        """The response for the caller, or None if the call must go round again."""
        gate, price, body = self.gate, self.price, None
        try:
            if price.fit:
                price.offered()
                body = json.dumps({**self._request.body, "max_tokens": price.ceiling}).encode()
            if self._in_flight:
                self._in_flight(True)
        except BaseException:
            attempt.abandon()
            raise
        if gate.lore.troubles:
            Backoff(gate, attempt).leaving()
        try:
            response = await wire.send(attempt, body)
        except BaseException as error:
            failure = wire.failure(error)
            if failure == "hopeless":
                attempt.abandon()
                raise
            self.sent |= failure != "unsent"
            self._acted |= failure != "unsent"
            verdict: Verdict = "unavailable" if failure == "unsent" else "failed"
            if failure and await self._again(wire, attempt, Setback(verdict, cause=error)):
                return None
            self._keep()
            raise
        self.sent = True
        try:
            status, headers = wire.head(response)
            readings = gate.provider.readings(headers, time.time())
            verdict = "answer"
            if status >= 400:
                body = await wire.peek(response, False)
                verdict = gate.provider.judge(Reply(status, headers, document(body)))
            if verdict != "answer":
                self._acted |= verdict == "failed"
                setback = Setback(verdict, status, headers, body or b"", readings)
                if await self._again(wire, attempt, setback, response):
                    return None
            else:
                self._answered(attempt, status, readings)
                if (
                    price.fit
                    and status < 300
                    and self._cut(attempt, await wire.peek(response, True))
                ):
                    wire.discard(response)
                    return None
            wire.watch(response, attempt)
        except BaseException:
            wire.discard(response)
            raise
        return response

    def _answered(self, attempt: Attempt, status: int, readings: list[Reading]) -> None:
        if self.keep_slots:
            self._acted |= status < 307 or status >= 500
            self._keep()
        if self.gate.lore.troubles:
            Backoff(self.gate, attempt).succeeded()
        attempt.heard(attempt.news(readings, status, None) if readings or attempt.mark else ())
        if status < 300 and self.price.metered:
            attempt.reader = UsageReader()

    def _cut(self, attempt: Attempt, body: bytes) -> bool:
        """Whether our own ceiling cut the answer, in which case the attempt is over."""
        if not self.price.was_cut(body):
            return False
        assert attempt.reader
        attempt.reader.feed(body)
        attempt.finish(complete=True)
        self._landed()
        return True

    async def _again(
        self, wire: Wire[R], attempt: Attempt, setback: Setback, response: R | None = None
    ) -> bool:
        """Wait as the setback demands, or raise. False if the request must not be sent again."""
        gate, verdict, backoff = self.gate, setback.verdict, Backoff(self.gate, attempt)
        if verdict in ("spent", "oversized"):
            attempt.heard(attempt.news(setback.readings, 0, None))
            attempt.finish(charged=self.price.refused(attempt.amounts))
            raise setback.final(gate.provider.name, attempt)
        self._attempts += 1
        self._failures += backoff.counts(setback)
        wait, paused = backoff.failed(setback, self._order, max(1, self._failures))
        if verdict in ("throttled", "crowded"):
            gate.budget.emit("throttled", self.price.model, seconds=wait, status=setback.status)
        safe = verdict != "failed" or self._may_repeat()
        last = self._failures >= gate.retry.attempts or self.last_chance or not wire.replayable
        if last or not safe:
            self._keep()
        if not safe:
            return False
        if response is not None:
            wire.discard(response)
        if verdict in ("throttled", "crowded"):
            attempt.finish(charged=self.price.refused(attempt.amounts))
            await backoff.shrink(setback)
        else:
            unsent = verdict == "unavailable" and setback.status is None and attempt.sends <= 1
            attempt.finish(charged=[0] * len(attempt.amounts) if unsent else None)
        if last or self.last_chance:
            error = await setback.exhausted(
                gate.provider.name, attempt, self._attempts, wire.replayable
            )
            raise error from setback.cause
        gate.budget.emit("retried", self.price.model, seconds=wait, status=setback.status)
        self._landed()
        if not paused:
            await self._sleep(wait)
        elif self._failures >= max(2, gate.retry.attempts - 2):
            # The first in line tests whether a pause is over: leave that to fresher calls.
            self._order = next_place()
        return True

    def _may_repeat(self) -> bool:
        keyed = "idempotency-key" in self._headers or "x-idempotency-key" in self._headers
        return keyed or self._request.method in IDEMPOTENT or self.gate.provider.resend

    def _keep(self) -> None:
        if self._acted and self.keep_slots:
            self.keep_slots()

    def _landed(self) -> None:
        if self._in_flight:
            self._in_flight(False)

    async def _sleep(self, seconds: float) -> None:
        if seconds > (LONGEST_PAUSE if self.max_wait is None else self.max_wait):
            why = f"{self.gate.budget.name} failed and must be given time"
            raise self.gate.budget.too_long(why, seconds, self.max_wait)
        self._spend(seconds)
        await asyncio.sleep(seconds)
