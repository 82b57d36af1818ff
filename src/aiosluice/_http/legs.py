"""A pool's call as one of its targets would make it, and how that target has fared."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import TypeVar

from .._core.errors import QuotaExhausted, SluiceError
from .._core.runtime import clock
from .._limiter import Candidate, Grant
from ..providers._replies import Reply, is_too_large
from .attempt import Attempt
from .call import Call
from .failure import Failure, json_object, quoted

R = TypeVar("R")

REST = 30.0  # seconds for which a spent or silent target is passed over
PROBE_INTERVAL = 1.0  # after that, it gets one call in this time until one is answered
SILENT_AFTER = 3  # timeouts in a row
_READS = frozenset({"GET", "HEAD", "OPTIONS"})


@dataclass(slots=True, eq=False)
class Standing:
    """What a pool knows of a target. Its limiter knows of throttling and failures, but not this."""

    name: str
    after: float
    answered: int = 0
    spent: QuotaExhausted | None = None  # what it said, if it has answered nothing since
    timeouts: int = 0  # in a row
    rests_until: float = -inf

    def note_sending(self) -> None:
        if self.rests_until > -inf:
            self.rests_until = clock() + PROBE_INTERVAL

    def note_answer(self) -> None:
        self.answered += 1
        self.spent, self.timeouts, self.rests_until = None, 0, -inf

    def note_error(self, error: Exception) -> None:
        if isinstance(error, QuotaExhausted):
            self.spent = QuotaExhausted(*error.args, **vars(error))  # without the call's frames
        elif isinstance(error, TimeoutError):
            self.timeouts += 1
        if self.spent or self.timeouts >= SILENT_AFTER:
            self.rests_until = clock() + REST


class Leg(Call[R]):
    """A call that is driven one attempt at a time, and never sleeps."""

    not_before = -inf  # the end of its back-off
    _unanswered = False  # an attempt may have arrived, and got no reply

    def candidate(self) -> Candidate:
        self._check_open()
        return Candidate(self._origin.limiter, self._demand(), self._rank)

    async def try_once(self, grant: Grant, waited: float, *, has_others: bool) -> R | None:
        """The response for the caller, or None if the call must go round again."""
        if not (attempt := self._begin(grant, waited)):
            return None
        response = None
        try:
            response = await self._try(attempt)
            if response is not None and has_others and not self.why_no_other():
                await self._raise_if_too_large(response)
            return response
        except BaseException:
            if response is not None:
                self._sender.discard(response)
            attempt.finish()
            raise

    async def _raise_if_too_large(self, response: R) -> None:
        """A session would hand over such a reply, but another target may have room for the call."""
        status, headers = self._sender.head(response)
        if status >= 400:
            body = await self._sender.peek(response, False)
            if is_too_large(Reply(status, headers, json_object(body))):
                facts = Failure("answer", status, headers, body).facts(self.scope.key)
                message = f"{self._origin.provider.name} answered {quoted(facts)}."
                raise SluiceError(message, **facts)

    @property
    def was_sent(self) -> bool:
        return self._sent

    def why_no_other(self) -> str | None:
        """Why the request may not go on to another target, if it may not.

        An idempotency key protects only at the server that has seen it.
        """
        if not self._sender.replayable:
            return "the body is a stream that cannot be read twice"
        harmless = self._origin.provider.resend and not self._unanswered
        if self._took_effect and not harmless and self.request.method not in _READS:
            return "the request may have taken effect at another"
        return None

    async def _send_failed(self, attempt: Attempt, error: BaseException) -> bool:
        self._unanswered |= self._sender.classify(error) == "dropped"
        return await super()._send_failed(attempt, error)

    async def _back_off(self, seconds: float) -> None:
        self.not_before = clock() + seconds
