"""Reading a reply's verdict and its wait, wherever the server gave them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TypeVar, get_args

from .._limiter import LONGEST_PAUSE, Grant
from ..providers import Provider, Reading, Reply, Request, Ruling, Verdict
from ..providers._headers import LONGEST
from ..providers._hidden import Opening
from ..providers._replies import retry_delay
from .failure import Failure, json_object
from .sender import Sender
from .waits import until_reset

R = TypeVar("R")

_VERDICTS = get_args(Verdict)


def opening_to_examine(provider: Provider, request: Request, streams: bool) -> Opening | None:
    """None unless a 200 in reply to this request may hold a failure."""
    rules = provider.errors_in_200
    if rules and (
        streams
        or (rules.paths and request.method == "POST" and request.url.path.endswith(rules.paths))
    ):
        return Opening(rules, streams)
    return None


async def read_failure(
    provider: Provider,
    sender: Sender[R],
    response: R,
    opening: Opening | None,
    readings: Sequence[Reading],
    grant: Grant,
    earlier: int,
) -> Failure | None:
    """None if the reply is for the caller.

    Args:
        opening: Given for a 200. Without it, the status is 400 or more.
        earlier: How many of the call's attempts have failed before.
    """
    if opening is None:
        body = await sender.peek(response, False)
        status, headers = sender.head(response)
    else:
        await sender.peek_opening(response, opening)
        if not opening.failure:
            return None
        (status, body), headers = opening.failure, sender.head(response)[1]
    reply = Reply(status, headers, json_object(body))
    ruling = _as_ruling(provider, provider.judge(reply))
    if ruling.verdict == "answer":
        return None
    wait = max(_ruled_wait(ruling, earlier), retry_delay(reply) or 0)
    reset = until_reset(readings, headers, time.time(), grant.reserved_of, earlier > 0)
    return Failure(ruling.verdict, status, headers, body, readings, wait=wait, reset=reset)


def _as_ruling(provider: Provider, given: Verdict | Ruling) -> Ruling:
    ruling = Ruling(*given) if isinstance(given, tuple) else Ruling(given)
    if ruling.verdict not in _VERDICTS:
        raise ValueError(
            f"the judge of {provider.name} must return a providers.Ruling or one of "
            f"{', '.join(map(repr, _VERDICTS))}: {given!r}"
        )
    return ruling


def _ruled_wait(ruling: Ruling, earlier: int) -> float:
    """A judge may pass on whatever the server wrote, so junk is ignored as it is in a header."""
    wait = ruling.wait
    if not (isinstance(wait, int | float) and 0 < wait <= LONGEST):
        return 0
    return max(wait, min(wait * 2.0 ** min(earlier, 60), LONGEST_PAUSE)) if ruling.doubles else wait
