"""One request, from its first admission to its last attempt."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Generic, TypeVar

from .._core.errors import NeverFits, SluiceError
from .._core.feedback import Feedback, Reading
from .._core.limits import Scope
from .._core.runtime import clock
from .._limiter import Demand, Grant, next_rank
from ..providers import Request
from ..providers._headers import Headers
from ..providers._replies import may_have_taken_effect
from .attempt import Attempt
from .failure import Failure
from .judging import opening_to_examine, read_failure
from .options import CallOptions
from .origin import Origin
from .pricing import Pricing
from .retrier import Retrier
from .sender import IDEMPOTENT, Sender

R = TypeVar("R")

_ACCEPTED = Feedback("accepted")


class Call(Generic[R]):
    def __init__(
        self,
        origin: Origin,
        sender: Sender[R],
        request: Request,
        headers: Headers,
        key: str | None,
        options: CallOptions,
        *,
        redirected: bool = False,
    ) -> None:
        self._origin, self._sender, self.options = origin, sender, options
        self.request, self._headers = request, headers
        self.pricing = Pricing(origin, request, options.model, options.tokens, options.cost)
        model = self.pricing.model
        self.scope = Scope(key, model, options.account, None, options.tenant)
        self.max_wait = options.max_wait  # what is left of it
        self._sent = redirected  # some attempt has left
        self._took_effect = False  # some attempt may have
        self._rank = self._first_rank = next_rank()
        self._retrier: Retrier | None = None  # made at the first failure
        origin.history.blame.calls.append((self._rank, model, request.method, request.url))

    @property
    def origin(self) -> Origin:
        return self._origin

    async def run(self) -> R:
        try:
            while True:
                attempt = await self._admit()
                try:
                    response = await self._try(attempt)
                except BaseException:
                    attempt.finish()
                    raise
                if response is not None:
                    return response
        except SluiceError as error:
            error.sent = self._sent
            self._origin.limiter.emit("gave_up", self.pricing.model, error=type(error).__name__)
            raise
        finally:
            self.pricing.note_ended()

    async def _admit(self) -> Attempt:
        limiter = self._origin.limiter
        while True:
            demand, waited = self._demand(), 0.0
            began = clock() if self.max_wait or limiter.has_hook else None
            try:
                grant = await limiter.acquire(
                    demand, self._rank, self.max_wait, retry=bool(self._retrier) or self._sent
                )
            except NeverFits as error:
                if self.pricing.narrow(error):
                    continue
                raise
            finally:
                if began is not None:
                    self._spend(waited := clock() - began)
            if attempt := self._begin(grant, waited):
                return attempt

    def _demand(self) -> Demand:
        origin, pricing = self._origin, self.pricing
        headroom = self._headroom() if self.options.background else None
        scope = origin.readings.scope_of(self.request, self.scope)
        demand = origin.limiter.demand(scope, pricing.amounts(), pricing.offer, headroom)
        pricing.check()
        if pricing.unbounded:
            pricing.warn_if_unbounded()
        return demand

    def _begin(self, grant: Grant, waited: float) -> Attempt | None:
        """None if a reply has meanwhile told which bucket the call's route is in."""
        origin = self._origin
        if origin.readings.scope_of(self.request, self.scope) != grant.quotas.scope:
            grant.cancel()
            return None
        if origin.limiter.has_hook:
            origin.limiter.emit("admitted", self.pricing.model, grant.reserved, seconds=waited)
        return Attempt(origin, self.pricing, grant)

    def _headroom(self) -> float:
        """The share of each limit that the call leaves free, if it is in the background."""
        return self.options.headroom or self._origin.limiter.headroom

    async def _try(self, attempt: Attempt) -> R | None:
        """The response for the caller, or None if the call must go round again."""
        sender, body = self._sender, self._prepare(attempt)
        try:
            response = await sender.send(attempt, body)
        except BaseException as error:
            if await self._send_failed(attempt, error):
                return None
            raise
        self._sent = True
        try:
            status, headers = sender.head(response)
            if attempt.grant.quotas.buckets and status < 400:
                self._origin.history.delays.note_reply(attempt.grant)
            provider, opening, failure = self._origin.provider, None, None
            if readings := provider.readings(headers, time.time()):
                readings = self._origin.readings.complete(
                    readings, self.request, attempt.grant, status
                )
            if provider.errors_in_200 and status == 200:
                opening = opening_to_examine(provider, self.request, self.pricing.streams)
            if opening or status >= 400:
                failed = self._retrier.tries.failed if self._retrier else 0
                failure = await read_failure(
                    provider, sender, response, opening, readings, attempt.grant, failed
                )
            if failure:
                if await self._failed(attempt, failure, response):
                    return None
            else:
                limiter = self._origin.limiter
                if status < 500 and (learner := limiter.note_accepted(attempt.grant)):
                    await learner.accepted(attempt.grant)
                self._answered(attempt, status, readings)
                if self.pricing.fit and status < 300 and await self._was_cut(attempt, response):
                    return None
            sender.watch(response, attempt)
        except BaseException:
            sender.discard(response)
            raise
        return response

    def _prepare(self, attempt: Attempt) -> bytes | None:
        """The last steps before sending. Gives a body to send in place of the caller's, if any."""
        pricing, body = self.pricing, None
        try:
            self._check_open()
            if self.options.group:
                self._seal()
            elif pricing.fit:
                pricing.note_offered()
                body = json.dumps({**self.request.body, "max_tokens": pricing.ceiling}).encode()
            if self.options.in_flight:
                self.options.in_flight(True)
        except BaseException:
            attempt.cancel()
            raise
        return body

    def _seal(self) -> None:
        """A `GroupCall` chooses its body here."""

    def _answered(self, attempt: Attempt, status: int, readings: list[Reading]) -> None:
        if self.options.on_effect:
            self._took_effect |= may_have_taken_effect(status)
            self._report_effect()
        if streaks := self._origin.history.streaks:
            streaks.note_success(attempt.grant.server_id, attempt.grant.sent_at)
        if readings or status >= 500:
            feedback = Feedback("accepted" if status < 500 else "failed", readings)
            route = self._origin.readings.route(readings, self.request, self.scope)
            attempt.grant.replied(feedback, route)
        else:
            attempt.grant.replied(_ACCEPTED)
        if status < 300 and self.pricing.metered:
            attempt.reader = self.pricing.usage_reader()

    async def _was_cut(self, attempt: Attempt, response: R) -> bool:
        """Whether a `max_tokens` of our own choosing cut the answer, which ends the attempt."""
        body = await self._sender.peek(response, True)
        if not self.pricing.was_cut(body):
            return False
        assert attempt.reader
        attempt.reader.feed(body)
        attempt.finish(complete=True)
        self._sender.discard(response)
        self._back_to_waiting()
        return True

    async def _send_failed(self, attempt: Attempt, error: BaseException) -> bool:
        """No reply came. True if the request is to be sent again."""
        kind = self._sender.classify(error)
        if kind == "unsendable":
            attempt.cancel()
        elif kind != "unsent":
            self._sent = self._took_effect = True
        if kind in ("unsent", "dropped"):
            failure = Failure("unavailable" if kind == "unsent" else "failed", cause=error)
            return await self._failed(attempt, failure, None)
        self._report_effect()
        return False

    async def _failed(self, attempt: Attempt, failure: Failure, response: R | None) -> bool:
        """Carry out the retry decision. True to send again; False to hand over what came."""
        origin, limiter, model = self._origin, self._origin.limiter, self.pricing.model
        retrier = self._retrier = self._retrier or Retrier(origin, self.request, model, self._rank)
        self._took_effect |= failure.verdict == "failed"
        if failure.verdict == "throttled" and self.pricing.explains_refusal():
            failure = failure._replace(verdict="oversized")
        failure = retrier.read(attempt.grant, failure)
        decision = retrier.decide(
            attempt.grant,
            failure,
            origin.readings.route(failure.readings, self.request, self.scope),
            safe=self._is_safe_to_repeat(),
            can_retry=self._sender.replayable and self._may_retry(),
        )
        if failure.verdict in ("throttled", "crowded"):
            limiter.emit("throttled", model, seconds=decision.wait, status=failure.status)
        if decision.action != "retry":
            self._report_effect()
        if decision.action == "return":
            return False
        if response is not None:
            self._sender.discard(response)
        attempt.finish(charged=self._charge_for(attempt, failure, retrier))
        await retrier.teach(attempt.grant)
        if decision.action == "raise" or not self._may_retry():
            attempts, replayable = retrier.tries.failed, self._sender.replayable
            error = await failure.error(origin, attempt.grant, attempts, replayable)
            raise error from failure.cause
        limiter.emit("retried", model, seconds=decision.wait, status=failure.status)
        self._back_to_waiting()
        # No pause holds back a call that costs no request.
        if decision.pause == "call" or not attempt.grant.reserved[0]:
            await self._back_off(decision.wait)
        elif decision.loses_place:
            self._rank = next_rank()
        return True

    async def _back_off(self, seconds: float) -> None:
        await self._origin.limiter.back_off(seconds, self.max_wait)
        self._spend(seconds)

    def _charge_for(
        self, attempt: Attempt, failure: Failure, retrier: Retrier
    ) -> Sequence[float] | None:
        """None leaves the reservation standing."""
        reserved, never_left = attempt.grant.reserved, failure.status is None and attempt.sends <= 1
        if (failure.verdict == "unavailable" and never_left) or retrier.is_free(attempt.grant):
            return [0] * len(reserved)
        return self.pricing.refused(reserved) if failure.is_refusal else None

    def _is_safe_to_repeat(self) -> bool:
        keyed = "idempotency-key" in self._headers or "x-idempotency-key" in self._headers
        return keyed or self.request.method in IDEMPOTENT or self._origin.provider.resend

    def _may_retry(self) -> bool:
        return self.options.may_retry is None or self.options.may_retry()

    def _report_effect(self) -> None:
        if self._took_effect and self.options.on_effect:
            self.options.on_effect()

    def _back_to_waiting(self) -> None:
        self._check_open()
        if self.options.in_flight:
            self.options.in_flight(False)

    def _spend(self, seconds: float) -> None:
        if self.max_wait:
            self.max_wait = max(0, self.max_wait - seconds)

    def _check_open(self) -> None:
        self._origin.check_open(self._first_rank)
