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

from .spell import LEAST_BURST, Spell
from .traffic import Fill

UNDER = 0.97  # of a pace that was refused
GROWTH = 0.03  # a pace gains this share after `patience` calls, and eight times it after twice that
LEAST_PATIENCE, MOST_PATIENCE = 8, 150  # calls; both are higher for a fast or a long limit
SOON = 10.0  # seconds' worth of calls: the patience for a doubtful pace
FIRST_GUESS = 0.25  # calls: the least for a first pace, which light traffic makes far too slow
MOST_STRIKES = 3  # against a window, before it is given up
FEW = 4  # refusals
CALM = 30  # calls without a refusal
EARLY, LATE = 0.6, 2  # of the patience: between these, a refusal was expected
OUTGROWN = 16  # a pace that has grown this many times is dropped, once no call waits
LONG_WINDOW = 10  # seconds; a spell of refusals may pass for a window as long as this
SHORTER = 0.7  # of a window: the next shorter round one has ended by then
NEAR = 0.75  # of a count: a refusal below this has some other cause
SLIGHT = 0.1  # of a declared limit: a use this low is not what drew a refusal
STEEPEST = 0.4  # one refusal leaves at least this much of a pace or a share


class Progress(NamedTuple):
    """A moment on the store's clock, and what all processes had spent by then."""

    at: float = 0
    requests: float = 0
    tokens: float = 0

    def rate(self, earlier: Progress, unit: str) -> float:
        """What was spent each second since then."""
        spent = (
            self.tokens - earlier.tokens if unit == "tokens" else self.requests - earlier.requests
        )
        return spent / max(self.at - earlier.at, 1e-3)


@dataclass(frozen=True)
class Lesson:
    allowed: Mapping[str, float] = field(default_factory=dict)  # of each unit, in `window`
    window: float = 0
    declared: bool = False  # the window is the user's own, and `allowed` is our share of it
    pace: float = inf  # of `unit`, a second
    unit: str = "requests"
    in_flight: float = inf
    patience: float = LEAST_PATIENCE  # calls
    depth: float = 1  # the calls that the server takes at once, and so before it notices a pace
    confirmed: bool = False  # a refusal has come where it was expected
    strikes: int = 0  # refusals in a row that came sooner than expected
    struck: Progress = Progress()  # at the first of those  # noqa: RUF009
    sustained: float = 0  # what the server let through each second, during the first few of those
    since: Progress = Progress()  # noqa: RUF009

    @property
    def is_empty(self) -> bool:
        return not self.allowed and self.pace == self.in_flight == inf

    @property
    def is_doubtful_window(self) -> bool:
        return self.window >= LONG_WINDOW and not (self.confirmed or self.declared)

    @property
    def is_noise(self) -> bool:
        """Refusals go on well below a pace that was just kept up, so they come at any pace."""
        return self.strikes >= 2 * FEW and self.pace < 0.7 * self.sustained


# A first lesson.


def in_flight_lesson(spell: Spell) -> Lesson:
    return Lesson(
        in_flight=spell.in_flight,
        patience=spell.in_flight,
        depth=spell.in_flight,
    )


def window_lesson(fill: Fill, window: float) -> Lesson:
    """Either unit may be the one that the server counts. The other will grow out of the way."""
    allowed = {"requests": fill.requests} | ({"tokens": fill.tokens} if fill.tokens else {})
    return Lesson(allowed, window, patience=max(LEAST_PATIENCE, fill.requests))


def pace_lesson(spell: Spell, fill: Fill, recovered: float, most_at_once: float) -> Lesson:
    """It aims high, as some servers count their refusals and too fast a pace is soon corrected."""
    seconds = max(recovered - min(fill.began, spell.began), 1e-3)
    boost = 1 + spell.refusals / (spell.refusals + fill.requests)
    by_tokens = fill.tokens and fill.requests >= LEAST_BURST
    unit, amount = ("tokens", fill.tokens) if by_tokens else ("requests", fill.requests)
    depth = min(fill.requests, most_at_once)
    soon = max(FIRST_GUESS, SOON * fill.requests / seconds)
    patience = min(max(LEAST_PATIENCE, depth), soon)
    return Lesson(pace=boost * amount / seconds, unit=unit, patience=patience, depth=depth)


def declared_lesson(unit: str, pace: float, accepted: float) -> Lesson:
    """The user's limit, spread evenly. The server took only so many of its calls at once."""
    return Lesson(
        pace=UNDER * pace, unit=unit, patience=max(MOST_PATIENCE, accepted), depth=accepted
    )


def share_lesson(unit: str, window: float, level: float, allowed: float) -> Lesson:
    """A declared window was refused at this level, so someone else spends the rest of it."""
    return Lesson({unit: max(0.98 * level, STEEPEST * allowed)}, window, declared=True)


# Revising one. Each refusal of a spell starts again from the lesson before the spell.


def revised_in_flight(lesson: Lesson, refused_at: float, most_accepted: float) -> Lesson | None:
    """None if the number of calls in flight does not explain the refusal."""
    if not lesson.confirmed and most_accepted >= 1.5 * lesson.in_flight + 0.5:
        return None
    if refused_at >= lesson.in_flight:
        return _tested(replace(lesson, in_flight=refused_at), True, 2 * refused_at, 20 * refused_at)
    alone = lesson.pace == inf and not lesson.allowed
    if alone and refused_at >= NEAR * max(lesson.in_flight, lesson.depth):
        return _tested(replace(lesson, in_flight=refused_at), False, 2 * refused_at)
    return None


def revised_window(
    lesson: Lesson, levels: Mapping[str, float], refused: Mapping[str, float], filled_for: float
) -> Lesson | None:
    """None if the window was too empty to explain the refusal, or keeps having to be lowered.

    A shorter window would refuse a new one's first test too, so that spell is probed until most of
    the window has passed since it began to fill.
    """
    allowed = lesson.allowed
    if any(levels[unit] + refused[unit] > allowed[unit] for unit in allowed):  # we were testing it
        if lesson.is_doubtful_window and filled_for < SHORTER * lesson.window:
            return None
        raised = {unit: max(allowed[unit], levels[unit]) for unit in allowed}
        return _tested(replace(lesson, allowed=raised), True, allowed["requests"])
    unit = max(allowed, key=lambda unit: (unit == "tokens", levels[unit] / allowed[unit]))
    if levels[unit] < NEAR * allowed[unit] or lesson.strikes >= MOST_STRIKES:
        return None
    return _tested(
        replace(lesson, allowed={**allowed, unit: levels[unit]}), False, allowed["requests"]
    )


def kept_window(lesson: Lesson, fill: Fill | None, levels: Mapping[str, float]) -> Lesson | None:
    """A doubtful window, after a spell that ended before the window could be confirmed.

    None if it is far from full, or the server took a window's worth and has room already.
    """
    fullness = max(levels[unit] / allowed for unit, allowed in lesson.allowed.items())
    took_enough = fill is not None and fill.requests >= NEAR * lesson.allowed["requests"]
    if fullness < NEAR or (took_enough and fullness > 1) or lesson.strikes >= MOST_STRIKES:
        return None
    return _tested(lesson, False, lesson.allowed["requests"])


def revised_pace(
    lesson: Lesson, now: Progress, recent: float, size: float, lasted: float
) -> Lesson:
    """The pace after a refusal.

    Args:
        recent: The calls a second just before it.
        size: Of a usual call, in the lesson's unit.
        lasted: For how long the server has refused.
    """
    calls = max(1, now.requests - lesson.since.requests)
    early = calls < EARLY * lesson.patience
    refused = max(lesson.pace, min(recent * size, lesson.pace * _growth(lesson, calls)))
    if lesson.depth > 2 and lesson.confirmed:  # a deep bucket hides for long that it is too fast
        average = now.rate(lesson.since, lesson.unit)
        refused = sqrt(refused * min(refused, max(average, lesson.pace)))
    last = max(1, lesson.depth / 2 ** (lesson.strikes if early else 0))  # calls that went too fast
    pace = last * size / (last * size / refused + lasted)
    pace *= min(UNDER, 1 - 0.5 / (calls + last))
    if early and lesson.strikes >= 2:  # the server has been full all this time
        pace = min(pace, 1.5 * now.rate(lesson.struck, lesson.unit))
    pace = max(STEEPEST * refused, pace)

    depth = max(lesson.depth, lasted * pace / size)
    revised = _tested(
        replace(lesson, pace=pace, depth=depth, since=now),
        expected=not early and calls <= LATE * lesson.patience,
        least=depth / 2,
        most=max(3 * depth, max(10, 30 * lasted) * pace / size),
    )
    if pace < NEAR * refused:  # so steep a cut may be far too steep
        revised = replace(revised, patience=min(revised.patience, max(1, SOON * pace / size)))
    strikes = lesson.strikes + 1 if pace < lesson.pace and (early or calls < CALM) else 0
    struck = now if strikes == 1 else lesson.struck
    sustained = now.rate(struck, lesson.unit) if strikes == FEW + 1 else lesson.sustained
    return replace(revised, strikes=strikes, struck=struck, sustained=sustained)


def _tested(lesson: Lesson, expected: bool, least: float, most: float = 0) -> Lesson:
    patience = lesson.patience * 3 if expected else lesson.patience / 2
    patience = max(LEAST_PATIENCE, least, min(patience, max(MOST_PATIENCE, most, 3 * least)))
    strikes, confirmed = 0 if expected else lesson.strikes + 1, lesson.confirmed or expected
    return replace(lesson, patience=patience, strikes=strikes, confirmed=confirmed)


# Growing one.


def grown_pace(lesson: Lesson, now: Progress, calls_wait: bool) -> float:
    growth = _growth(lesson, now.requests - lesson.since.requests)
    return lesson.pace * growth if growth < OUTGROWN or calls_wait else inf


def grown_count(lesson: Lesson, now: Progress, base: float, reached: float, step: float) -> float:
    """One more call is tried in time. Each extra call that gets through allows one more."""
    calls = now.requests - lesson.since.requests
    if calls < lesson.patience:
        return base
    figure = base + step + 2 * max(0, reached - base)
    if lesson.window == 1:  # it may be a bucket, whose wait was rounded up to a second
        return max(base + step, min(figure, base * _growth(lesson, calls)))
    return figure


def grown_share(lesson: Lesson, now: Progress, base: float, limit: float) -> float:
    """It is whole again within about three windows, even if no calls are made."""
    share = base + GROWTH * limit * ((now.at - lesson.since.at) / lesson.window) ** 3
    return share if share < limit else inf


def _growth(lesson: Lesson, calls: float) -> float:
    return 1 + GROWTH * (max(0, calls) / lesson.patience) ** 3
