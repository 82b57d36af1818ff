"""What follows a failed attempt. The decision is a pure function."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .._limiter import LONGEST_PAUSE
from ..providers import Retry, Verdict

OUTAGE = 5  # calls that must fail in a row before the rest are paused


class Streak(NamedTuple):
    """The failures in a row, of all calls in the scope, up to and including this one."""

    calls: int = 1  # how many different calls have failed
    pauses: int = 1  # which pause this failure would cause
    asked: float = 0  # the wait that the server asked for at the pause before that one


class Decision(NamedTuple):
    action: Literal[
        "return",  # give the caller the reply, or the HTTP library's error
        "raise",  # one of our errors
        "retry",
    ]
    wait: float = 0
    pause: Literal[
        "call",  # only this call sleeps
        "slots",  # all calls that need a job slot wait
        "all",  # all calls in the scope wait
    ] = "call"
    # The first in line tests whether a pause is over. That is left to calls with attempts to spare.
    loses_place: bool = False


def decide(
    verdict: Verdict,
    *,
    attempts: int,
    failures: int,
    safe: bool,
    can_retry: bool,
    asked: float | None,
    probe_in: float | None = None,
    streak: Streak,
    retry: Retry,
    chance: float,
) -> Decision:
    """A pause is imposed on the other calls even when this one is not retried.

    Args:
        attempts: How many times the call has failed.
        failures: How many of those count against `retry.attempts`.
        safe: It does no harm to send the request again after it may have taken effect.
        can_retry: The body can be sent again, and the caller still wants it to be.
        asked: The wait that the server asked for.
        probe_in: When the evidence suggests that the limit will have room, if there is any.
        chance: From 0 to 1, for jitter.
    """
    if verdict in ("spent", "oversized"):
        return Decision("raise")
    action: Literal["return", "raise", "retry"] = "retry"
    if verdict == "failed" and not safe:
        action = "return"
    elif failures >= retry.attempts or not can_retry:
        action = "raise"

    if verdict == "crowded":
        return Decision(action, max(asked or retry.backoff, 0.1), "slots")
    if verdict != "throttled" and asked is None and streak.calls < OUTAGE:
        return Decision(action, retry.delay(max(1, failures), chance))
    pauses = streak.pauses
    if verdict != "throttled":  # stop lengthening, so that the end of an outage is soon noticed
        pauses = min(pauses, max(1, retry.attempts - 1))
    if asked is None:
        wait = retry.delay(pauses, chance)
        if retry.probe and probe_in is not None:
            wait = min(probe_in, max(retry.longest, retry.backoff))
    else:  # from the second pause on, the last wait has proved too short
        longer = asked + min(asked, streak.asked) * (pauses - 1)
        earlier = max(pauses, failures) - 1
        wait = max(asked, min(longer, LONGEST_PAUSE), earlier and retry.delay(earlier, chance))
    return Decision(action, wait, "all", loses_place=attempts >= max(2, retry.attempts - 2))
