"""What follows a failed attempt. The decision is a pure function."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .._limiter import LONGEST_PAUSE
from ..providers import Retry, Verdict

OUTAGE = 5  # calls that must fail in a row before the rest are paused
SINGLED_OUT = 3  # a call that is refused this often while others get through waits by itself
MOST_PASSED_OVER = 10  # and from then on uses up its attempts


class Tries(NamedTuple):
    """One call's failed attempts, up to and including this one."""

    failed: int = 0
    counted: int = 0  # against `Retry.attempts`
    passed_over: int = 0  # refusals for rate, each after the server had accepted another call

    def after(
        self, verdict: Verdict, *, others_passed: bool, window_open: bool, count_was_lost: bool
    ) -> Tries:
        """A call does not pay for our own probing.

        Args:
            others_passed: The server has accepted a call since this one last failed.
            window_open: The server named no wait, and a window may yet end.
            count_was_lost: The store may have forgotten our own spending.
        """
        passed_over, excused = self.passed_over, verdict == "crowded"
        if verdict == "throttled":
            passed_over += others_passed
            probed = (others_passed and passed_over < MOST_PASSED_OVER) or window_open
            excused = count_was_lost or (probed and self.failed > 0)
        return Tries(self.failed + 1, self.counted + (not excused), passed_over)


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
    tries: Tries,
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
    elif tries.counted >= retry.attempts or not can_retry:
        action = "raise"

    if verdict == "crowded":
        return Decision(action, max(asked or retry.backoff, 0.1), "slots")
    if verdict != "throttled" and asked is None and streak.calls < OUTAGE:
        return Decision(action, retry.delay(max(1, tries.counted), chance))
    if asked is None and retry.probe and tries.passed_over >= SINGLED_OUT:
        return Decision(action, retry.delay(tries.passed_over - SINGLED_OUT + 1, chance))
    pauses = streak.pauses
    if verdict != "throttled":  # stop lengthening, so that the end of an outage is soon noticed
        pauses = min(pauses, max(1, retry.attempts - 1))
    if asked is None:
        wait = retry.delay(pauses, chance)
        if verdict == "throttled" and retry.probe and probe_in is not None:
            wait = min(probe_in, max(retry.longest, retry.backoff))
    else:  # from the second pause on, the last wait has proved too short
        longer = asked + min(asked, streak.asked) * (pauses - 1)
        earlier = max(pauses, tries.counted) - 1
        wait = max(asked, min(longer, LONGEST_PAUSE), earlier and retry.delay(earlier, chance))
    return Decision(action, wait, "all", loses_place=tries.failed >= max(2, retry.attempts - 2))
