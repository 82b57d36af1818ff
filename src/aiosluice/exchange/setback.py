"""A failed attempt, and the error that it becomes if it is the call's last."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple

from ..errors import NeverFits, QuotaExhausted, RetriesExhausted, SluiceError, StoreUnavailable
from ..limits import figure
from ..providers import Reading, Reply, Verdict
from ..providers.headers import Headers, request_id, retry_after
from ..providers.usage import parse_json
from .attempt import Attempt

KEPT, QUOTED = 2000, 300  # characters of the body that an error keeps, and that its message shows


def document(body: bytes) -> Mapping[str, Any]:
    return parsed if isinstance(parsed := parse_json(body), dict) else {}


class Setback(NamedTuple):
    verdict: Verdict
    status: int | None = None
    headers: Headers = MappingProxyType({})
    body: bytes = b""
    readings: Sequence[Reading] = ()
    cause: BaseException | None = None

    def ordered_wait(self) -> float | None:
        wait = retry_after(self.headers, time.time())
        if wait is None and self.verdict == "throttled":
            spent = [
                r.reset for r in self.readings if r.reset and not r.remaining and not r.refills
            ]
            return max(spent, default=None)
        return wait

    def _facts(self, attempt: Attempt) -> dict[str, Any]:
        text, key = self.body.decode(errors="replace"), attempt.scope[0]
        stated = Reply(0, {}, document(self.body)).error.get("request_id")
        return {
            "status": self.status,
            "body": (text.replace(key, "<key>") if key else text)[:KEPT],
            "request_id": request_id(self.headers) or stated,
        }

    def final(self, provider: str, attempt: Attempt) -> SluiceError:
        facts = self._facts(attempt)
        said = f"{provider} answered {self.status}: {facts['body'][:QUOTED]!r}."
        if self.verdict == "spent":
            return QuotaExhausted(f"{said} Waiting will not help: add credit or budget.", **facts)
        needed = attempt.taken[attempt.budget.units.get("tokens", 0)]
        facts |= {"unit": "tokens", "needed": needed, "limit": inf}
        return NeverFits(f"{said} Make the call smaller.", **facts)

    async def exhausted(
        self, provider: str, attempt: Attempt, attempts: int, replayable: bool
    ) -> SluiceError:
        facts, count = self._facts(attempt), {}
        with suppress(StoreUnavailable):
            states = await attempt.line.ledger.read(
                [need.name for need in attempt.route.needs[:-1]]
            )
            pairs = zip(attempt.budget.limits, states, strict=False)
            count = {str(limit): state.used for limit, state in pairs}
        said = f"{self.status}: {facts['body'][:QUOTED]!r}"
        last = said if self.status else type(self.cause).__name__
        ours = "; ".join(f"{figure(used)} of {limit}" for limit, used in count.items())
        stream = "Its body is a stream that cannot be read twice: give bytes or a seekable file."
        return RetriesExhausted(
            f"{provider} failed {attempts} attempt(s), the last with {last}. "
            + (f"Our count was {ours}. " if ours else "")
            + ("Try again later." if replayable else stream),
            attempts=attempts,
            count=count,
            **facts,
        )
