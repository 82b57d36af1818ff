"""Learning a server's limit from its refusals. These are pure functions.

A lesson holds the figures that calls keep under:

- a window, if the server let a burst through and then nothing until a round period had passed;
- a number of calls in flight, if it had room again as soon as one of them ended;
- otherwise an even pace, which satisfies a bucket, a fixed window and a sliding one alike.

As calls succeed the figures grow, in case the limit is higher, and the next refusal takes them
back. `patience` sets how soon they grow. It triples when a refusal comes where it was expected
and halves when one does not, so a good figure is seldom tested and a bad one is soon left.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf, sqrt
from typing import NamedTuple

from .evidence import LEAST_BURST, Block, Fill

UNDER = 0.97  # of a pace that was refused
GROWTH = 0.03  # a pace gains this share after `patience` calls, and eight times it after twice that
LEAST_PATIENCE, MOST_PATIENCE = 8, 150  # calls; both are higher for a fast or a long limit
OUTGROWN = 16  # a pace that has grown this many times without a refusal is dropped
NEAR = 0.8  # of a count: a refusal below this has some other cause
SLIGHT = 0.1  # of a declared limit: a use this low is not what drew a refusal
STEEPEST = 0.4  # one refusal leaves at least this much of our share of a declared limit


class Progress(NamedTuple):
    """A moment on the store's clock, and what all processes had spent by then."""

    at: float = 0
    requests: float = 0
    tokens: float = 0


@dataclass(frozen=True)
class Lesson:
    allowed: Mapping[str, float] = field(default_factory=dict)  # of each unit, in `window`
    window: float = 0
    declared: bool = False  # the window is the user's own, and `allowed` is our share of it
    pace: float = inf  # of `unit`, a second
    unit: str = "requests"
    in_flight: float = inf
    patience: float = LEAST_PATIENCE  # calls
    period: float = 0  # about how long the server takes to notice that a pace is too fast
    strikes: int = 0  # refusals in a row that came sooner than expected
    struck_pace: float = 0  # the pace at the third of those
    since: Progress = Progress()  # noqa: RUF009

    @property
    def is_empty(self) -> bool:
        return not self.allowed and self.pace == self.in_flight == inf

    @property
    def is_noise(self) -> bool:
        """Slowing down has not made the refusals any rarer, so they come at any pace."""
        return self.strikes >= 10 and self.pace < self.struck_pace / 3


# A first lesson.


def in_flight_lesson(block: Block) -> Lesson:
    return Lesson(in_flight=block.in_flight, patience=max(LEAST_PATIENCE, 2 * block.in_flight))


def window_lesson(fill: Fill, window: float) -> Lesson:
    """Either unit may be the one that the server counts. The other will grow out of the way."""
    allowed = {"requests": fill.requests} | ({"tokens": fill.tokens} if fill.tokens else {})
    return Lesson(allowed, window)


def pace_lesson(block: Block, fill: Fill, recovered: float) -> Lesson:
    """It aims high, as some servers count their refusals and too fast a pace is soon corrected."""
    seconds = max(recovered - min(fill.began, block.began), 1e-3)
    boost = 1 + block.refusals / (block.refusals + fill.requests)
    by_tokens = fill.tokens and fill.requests >= LEAST_BURST
    unit, amount = ("tokens", fill.tokens) if by_tokens else ("requests", fill.requests)
    patience = max(LEAST_PATIENCE, fill.requests / 2)
    return Lesson(pace=boost * amount / seconds, unit=unit, patience=patience, period=seconds)


def share_lesson(unit: str, window: float, level: float, allowed: float) -> Lesson:
    """A declared window was refused at this level, so someone else spends the rest of it."""
    return Lesson({unit: max(0.98 * level, STEEPEST * allowed)}, window, declared=True)


# Revising one. A count is revised at the refusal, and a pace when the block has ended.


def revised_in_flight(lesson: Lesson, beside: float, left: float) -> Lesson | None:
    """The refused call was sent `beside` so many others, and `left` are in flight now.

    None if that is too few to explain the refusal.
    """
    if beside >= lesson.in_flight:
        in_flight = max(lesson.in_flight, min(beside, left))
        return _tested(replace(lesson, in_flight=in_flight), True, 2 * in_flight)
    if beside >= NEAR * lesson.in_flight and lesson.pace == inf and not lesson.allowed:
        return _tested(replace(lesson, in_flight=beside), False, 2 * beside)
    return None


def revised_window(
    lesson: Lesson, levels: Mapping[str, float], refused: Mapping[str, float]
) -> Lesson | None:
    """None if the window was too empty to explain the refusal, or keeps having to be lowered."""
    allowed = lesson.allowed
    if any(levels[unit] + refused[unit] > allowed[unit] for unit in allowed):  # we were testing it
        raised = {unit: max(allowed[unit], levels[unit]) for unit in allowed}
        return _tested(replace(lesson, allowed=raised), True, 0)
    unit = max(allowed, key=lambda unit: (unit == "tokens", levels[unit] / allowed[unit]))
    if levels[unit] < NEAR * allowed[unit] or lesson.strikes >= 3:
        return None
    return _tested(replace(lesson, allowed={**allowed, unit: levels[unit]}), False, 0)


def revised_pace(lesson: Lesson, now: Progress, blocked: float) -> Lesson:
    """The limit lies between the pace that was refused and what the server let through."""
    calls = max(1, now.requests - lesson.since.requests)
    amount = max(1, now.tokens - lesson.since.tokens) if lesson.unit == "tokens" else calls
    refused = lesson.pace * _growth(lesson, calls)
    busy = min(now.at - lesson.since.at - blocked, amount / lesson.pace)  # without idle time
    measured = min(refused, amount / (max(busy, amount / refused) + blocked))
    pace = UNDER * min(sqrt(measured * refused), 1.25 * measured)

    period = max(lesson.period, blocked)
    calls_a_second = pace * calls / amount
    expected = 0.6 <= calls / lesson.patience <= 1.8
    revised = _tested(
        replace(lesson, pace=pace, period=period),
        expected,
        least=calls_a_second * period / 2,
        most=calls_a_second * max(10, 3 * period, 30 * blocked),
    )
    if calls > lesson.patience:
        return replace(revised, strikes=0)
    return replace(revised, struck_pace=pace) if revised.strikes == 3 else revised


def _tested(lesson: Lesson, expected: bool, least: float, most: float = 0) -> Lesson:
    patience = lesson.patience * 3 if expected else lesson.patience / 2
    patience = max(LEAST_PATIENCE, least, min(patience, max(MOST_PATIENCE, most, 10 * least)))
    return replace(lesson, patience=patience, strikes=0 if expected else lesson.strikes + 1)


# Growing one.


def grown_pace(lesson: Lesson, now: Progress) -> float:
    growth = _growth(lesson, now.requests - lesson.since.requests)
    return lesson.pace * growth if growth < OUTGROWN else inf


def grown_count(lesson: Lesson, now: Progress, base: float, reached: float, step: float) -> float:
    """One more call is tried in time. Each one that gets through allows two more."""
    due = now.requests - lesson.since.requests >= lesson.patience
    return base + step * due + 2 * max(0, reached - base)


def grown_share(lesson: Lesson, now: Progress, base: float, limit: float) -> float:
    """It is whole again within about three windows, even if no calls are made."""
    share = base + GROWTH * limit * ((now.at - lesson.since.at) / lesson.window) ** 3
    return share if share < limit else inf


def _growth(lesson: Lesson, calls: float) -> float:
    return 1 + GROWTH * (max(0, calls) / lesson.patience) ** 3
