"""How long a refusal's reset headers say to wait."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from .._limiter import LONGEST_PAUSE
from ..providers import Reading
from ..providers._headers import Headers, number, seconds

SHORTEST = 1.0  # seconds; a limit that is full again sooner than this explains no refusal
_RESET = re.compile(r"(.*rate-?limit.*)reset(?:-after)?(.*)")


def until_reset(
    readings: Sequence[Reading],
    headers: Headers,
    wall: float,
    needed: Callable[[str], float],
    refused_before: bool,
) -> float | None:
    """The wait until every limit that is too low for the call has room, if any is.

    `needed` gives what the call takes of a unit. A limit with room for it did not cause the
    refusal, so its reset says nothing.
    """
    short = [r for r in readings if r.reset and r.remaining < max(1, needed(r.unit))]
    waits = [_until_room(reading, needed(reading.unit), refused_before) for reading in short]
    return max(waits or _unread_resets(headers, wall), default=0) or None


def _until_room(reading: Reading, needed: float, refused_before: bool) -> float:
    """A limit that refills has room long before its reset. That is relied on once for each call."""
    reset = reading.reset or 0
    if not reading.refills:
        return reset
    if reset < SHORTEST:
        return 0
    if not reading.limit or reading.limit <= reading.remaining:
        return reset
    if refused_before and reset <= LONGEST_PAUSE:
        return reset
    share = (needed - reading.remaining) / (reading.limit - reading.remaining)
    return max(SHORTEST, reset * min(1, share))


def _unread_resets(headers: Headers, wall: float) -> list[float]:
    """Resets that made no reading, as they come without `remaining` or in an unknown dialect."""
    if number(headers.get("age")):  # a cached reply tells of the past
        return []
    waits = (
        seconds(value, headers, wall)
        for name, value in headers.items()
        if (parts := _RESET.fullmatch(name.lower()))
        and not number(headers.get(f"{parts[1]}remaining{parts[2]}"))
    )
    return [wait for wait in waits if wait and wait >= SHORTEST]
