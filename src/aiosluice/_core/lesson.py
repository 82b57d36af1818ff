"""Learning a server's limit from its refusals. These are pure functions of a `Lesson`.

A lesson holds the figures at which the server was last seen to refuse:

- a window, where it let a burst through and then nothing until a round period had passed;
- otherwise an even pace, which satisfies a bucket, a fixed window and a sliding one alike;
- a number of calls in flight, where it refused at that number again and again.

Calls keep just under those figures. As they succeed, `grown` raises the figures until the next
refusal, slowly at first and then fast, in case the limit has risen.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from .evidence import ROUND_WINDOWS, FullWindow

UNDER = 0.97  # of a pace that was refused
GROWTH = 0.03  # a figure gains this share, times the cube of the probe intervals since the lesson
PROBE_CALLS = 120  # the calls in a probe interval, so that under 1% are refused on purpose
FIRST_PROBE_CALLS = 12  # the same, until a refusal has confirmed the lesson
LEAST_BURST = 5  # calls; a window of fewer is learned as a pace
OUTGROWN = 16  # a figure that has grown this much without a refusal is dropped
STEEPEST = 0.4  # one refusal leaves at least this much of a figure
SLIGHT = 0.1  # of a declared limit: a use this low is not what drew a refusal


@dataclass(frozen=True)
class Lesson:
    unit: str = "requests"  # of `allowed` and `pace`
    allowed: float = inf  # in the window
    window: float = 0  # in seconds
    declared: bool = False  # the window is one of the user's limits, and not our own finding
    pace: float = inf  # units a second
    in_flight: float = inf
    confirmed: bool = False  # the server has refused again since it was drawn
    strikes: int = 0  # refusals that have followed each other closely
    sustained: float = 0  # the fastest pace that has been kept up between two refusals
    # The server meters when it was drawn:
    at: float = 0
    requests: float = 0
    total: float = 0  # in `unit`


class Facts(NamedTuple):
    """The store's meters now, for a lesson's unit and window."""

    now: float
    requests: float
    total: float
    count: float  # in the window, calls in flight included
    answered: float  # in the window, without them
    pace: float  # as in force, and so grown
    declared_limit: float  # of a declared window


@dataclass
class Refusals:
    """An unbroken run of them, as one process saw it. Times are those at which calls were sent."""

    began: float
    last: float  # the latest time at which the server is known to have refused, or would have
    in_flight: float  # the fewest other calls in flight beside any that was refused
    pauses: int = 0
    asked: float | None = None  # the wait that the server last asked for
    count: float = 0  # in the lesson's window at the latest refusal
    too_short: float = 0  # the longest window that has passed without the refusals ending
    explained: bool = False  # by a figure that we had grown on purpose

    @property
    def lasted(self) -> bool:
        return self.pauses > 1 or bool(self.asked)


def drawn(lesson: Lesson, facts: Facts) -> Lesson:
    return replace(lesson, at=facts.now, requests=facts.requests, total=facts.total)


def after_refusal(lesson: Lesson, facts: Facts, refusals: Refusals) -> Lesson | None:
    """What the first refusal of a run tells at once. None if that must wait for the run's end."""
    confirmed = replace(lesson, confirmed=True)
    if refusals.in_flight >= lesson.in_flight:
        return replace(confirmed, in_flight=refusals.in_flight)
    if lesson.window and facts.count >= lesson.allowed:
        return replace(confirmed, allowed=facts.count, strikes=0)
    if lesson.pace == inf:
        return None
    calls, measured = facts.requests - lesson.requests, _measured(lesson, facts)
    strikes = lesson.strikes + 1 if lesson.confirmed and calls < PROBE_CALLS / 4 else 0
    cut = max(STEEPEST, 1 - (1 - UNDER) * 2**strikes) if lesson.confirmed else 0.9
    pace = min(UNDER * facts.pace, max(cut * facts.pace, UNDER * measured))
    if lesson.confirmed and not strikes:  # it is known that a slower pace than this holds
        pace = max(min(pace, measured * UNDER / 0.985), min(lesson.pace, pace) * UNDER)
    sustained = max(lesson.sustained, measured if calls >= 8 and lesson.confirmed else 0)
    return replace(confirmed, pace=pace, strikes=strikes, sustained=sustained)


def is_noise(lesson: Lesson) -> bool:
    """Refusals that go on at half of a pace that has been kept up do not come of our pace."""
    return lesson.pace < lesson.sustained / 2


def as_concurrency(refusals: Refusals, earlier: float, most_accepted: float) -> Lesson | None:
    """`earlier` is the last run's `in_flight`. `most_accepted` is the same for calls since."""
    if 1 <= refusals.in_flight <= earlier + 1 and most_accepted < refusals.in_flight and earlier:
        return Lesson(in_flight=refusals.in_flight, confirmed=True)
    return None


def as_window(full: FullWindow, recovered: float, latency: float) -> Lesson | None:
    """A window must have freed up when it was due to, and be long beside one call."""
    on_time = recovered >= full.frees_at - 0.12 * full.seconds
    if not on_time or full.requests < LEAST_BURST or full.seconds < max(1, 4 * latency):
        return None
    if full.tokens:
        return Lesson("tokens", full.tokens, full.seconds)
    return Lesson("requests", full.requests, full.seconds)


def as_pace(full: FullWindow, recovered: float) -> Lesson:
    """Aim high, as a pace that is too fast is soon corrected and one too slow is not."""
    span = min(full.seconds, recovered - full.began)
    seconds = max((w for w in ROUND_WINDOWS if span / 1.6 <= w <= span), default=span)
    if full.tokens and full.requests >= LEAST_BURST:
        return Lesson("tokens", pace=UNDER * full.tokens / seconds)
    return Lesson("requests", pace=UNDER * full.requests / seconds)


def after_recovery(lesson: Lesson, facts: Facts, refusals: Refusals) -> Lesson:
    """What the end of a run tells about a lesson's own window or pace."""
    if lesson.pace < inf:
        if not refusals.lasted or not (measured := _measured(lesson, facts)):
            return lesson
        return replace(lesson, pace=min(lesson.pace, max(measured, STEEPEST * lesson.pace)))
    if facts.answered < refusals.count and refusals.count >= lesson.allowed / 2:
        return replace(lesson, allowed=refusals.count, confirmed=True, strikes=0)
    # The window had room, and the server refused all the same.
    strikes = lesson.strikes + 1 if facts.requests - lesson.requests < PROBE_CALLS / 8 else 0
    if strikes < 3:
        return replace(lesson, strikes=strikes)
    return Lesson(lesson.unit, pace=lesson.allowed / lesson.window, in_flight=lesson.in_flight)


def as_share(unit: str, window: float, level: float, allowed: float) -> Lesson:
    """A declared window was refused at this level, so someone else spends the rest of it."""
    return Lesson(unit, max(0.98 * level, STEEPEST * allowed), window, declared=True)


def grown(lesson: Lesson, facts: Facts, most_in_flight: float) -> Lesson:
    """The figures to keep under now. A count that was passed without a refusal doubles its lead."""
    calls = facts.requests - lesson.requests
    if lesson.declared:
        intervals = (facts.now - lesson.at) / lesson.window
        allowed = lesson.allowed + GROWTH * facts.declared_limit * intervals**3
        return replace(lesson, allowed=allowed if allowed < facts.declared_limit else inf)
    unit = (facts.total - lesson.total) / calls if calls else 1  # the size of a call
    due = calls >= PROBE_CALLS or not lesson.confirmed

    def count(base: float, reached: float, step: float) -> float:
        raised = base + step * due + 2 * max(0, reached - base) if base < inf else inf
        return raised if raised < OUTGROWN * max(base, 4 * step) else inf

    interval = PROBE_CALLS if lesson.confirmed else FIRST_PROBE_CALLS
    if lesson.pace < inf:  # a fast pace needs more calls before its refusals come back
        interval = max(interval, interval * lesson.pace / unit / 25)
    factor = 1 + GROWTH * (calls / interval) ** 3
    return replace(
        lesson,
        allowed=count(lesson.allowed, facts.answered, unit),
        in_flight=count(lesson.in_flight, most_in_flight, 1),
        pace=lesson.pace * factor if factor < OUTGROWN else inf,
    )


def _measured(lesson: Lesson, facts: Facts) -> float:
    """The pace at which the server has accepted calls since the lesson."""
    return (facts.total - lesson.total) / max(facts.now - lesson.at, 1e-3)
