"""A failed attempt, and the error that it becomes if it is the call's last."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple

from .._core.errors import (
    NeverFits,
    QuotaExhausted,
    RetriesExhausted,
    SluiceError,
    StoreUnavailable,
)
from .._core.meter import effective_limit
from .._core.text import describe, figure
from .._limiter import Grant
from ..providers import Reading, Reply, Verdict
from ..providers._headers import Headers, request_id, retry_after
from ..providers._replies import stated_sizes
from ..providers._usage import parse_json
from .origin import Origin

KEPT, QUOTED = 2000, 300  # characters of the body that an error keeps, and that its message shows
_DAILY = re.compile(r"per.?day", re.IGNORECASE)


def json_object(body: bytes) -> Mapping[str, Any]:
    """Where a stream would have been an array, an error comes as its first element."""
    parsed = parse_json(body)
    first = parsed[0] if parsed and isinstance(parsed, list) else parsed
    return first if isinstance(first, dict) else {}


def quoted(facts: Mapping[str, Any], fault: str = "") -> str:
    """A reply as messages show it, from `Failure.facts`. `fault` follows the status."""
    return f"{facts['status']}{fault}: {facts['body'][:QUOTED]!r}"


class Failure(NamedTuple):
    verdict: Verdict
    status: int | None = None  # None if no reply came
    headers: Headers = MappingProxyType({})
    body: bytes = b""
    readings: Sequence[Reading] = ()
    cause: BaseException | None = None
    wait: float = 0  # as the body or the provider's judge gives it
    reset: float | None = None  # until the limits that are too low for the call have room

    @property
    def is_refusal(self) -> bool:
        """The server turned the request down for a limit of its own, and did no work."""
        return self.verdict in ("throttled", "crowded", "spent", "oversized")

    @property
    def is_explained(self) -> bool:
        """The headers say that a limit is spent, so there is nothing to guess."""
        return any(reading.remaining < 1 for reading in self.readings)

    def asked_wait(self) -> float | None:
        """The longest wait that the server stated, or else the time until its limit resets."""
        stated = max(retry_after(self.headers, time.time()) or 0, self.wait)
        return stated or (self.reset if self.verdict == "throttled" else None)

    async def error(
        self, origin: Origin, grant: Grant, attempts: int, replayable: bool
    ) -> SluiceError:
        facts, name = self.facts(grant.quotas.scope.key), origin.provider.name
        said = quoted(facts)
        if self.verdict == "spent":
            advice = "Waiting will not help: add credit or budget."
            if _DAILY.search(facts["body"]):
                advice = "A daily quota is spent: have it raised, or come back when it resets."
            return QuotaExhausted(f"{name} answered {said}. {advice}", **facts)
        if self.verdict == "oversized":
            limit, needed = await self._sizes(origin, grant)
            facts |= {"unit": "tokens", "needed": needed, "limit": limit}
            known = f": the limit is {figure(limit)} tokens" if limit < inf else ""
            return NeverFits(f"{name} answered {said}. Make the call smaller{known}.", **facts)
        count = await _our_count(origin, grant)
        ours = "; ".join(f"{figure(used)} of {limit}" for limit, used in count.items())
        last = said if self.status else type(self.cause).__name__
        stream = "Its body is a stream that cannot be read twice: give bytes or a seekable file."
        return RetriesExhausted(
            f"{name} failed {attempts} attempt(s), the last with {last}. "
            + (f"Our count was {ours}. " if ours else "")
            + ("Try again later." if replayable else stream),
            attempts=attempts,
            count=count,
            **facts,
        )

    async def _sizes(self, origin: Origin, grant: Grant) -> tuple[float, float]:
        """The token limit and the call's size, by the server's word if it gave any."""
        if stated := stated_sizes(Reply(0, {}, json_object(self.body))):
            return stated
        announced = [r.limit for r in self.readings if r.unit == "tokens" and r.limit]
        limit = min(announced) if announced else await _our_token_limit(origin, grant)
        return limit, grant.reserved[origin.limiter.units.places.get("tokens", 0)]

    def facts(self, key: str | None) -> dict[str, Any]:
        text = self.body.decode(errors="replace")
        stated = Reply(0, {}, json_object(self.body)).error.get("request_id")
        return {
            "status": self.status,
            "body": (text.replace(key, "<key>") if key else text)[:KEPT],
            "request_id": request_id(self.headers) or stated,
        }


async def _our_token_limit(origin: Origin, grant: Grant) -> float:
    """The lowest that was declared or announced earlier. Infinite if there is none."""
    quotas = [quota for quota in grant.quotas.windows if quota.id.unit == "tokens"]
    with suppress(StoreUnavailable):
        pairs = zip(quotas, await origin.limiter.read(quotas), strict=True)
        limits = [effective_limit(q.limit, q.assumed, s.learned.announced) for q, s in pairs]
        return min([origin.most_tokens, *limits])
    return origin.most_tokens


async def _our_count(origin: Origin, grant: Grant) -> dict[str, float]:
    quotas = grant.quotas.declared
    with suppress(StoreUnavailable):
        pairs = zip(quotas, await origin.limiter.read(quotas), strict=True)
        return {describe(q.limit, q.id.unit, q.per): state.used for q, state in pairs}
    return {}
