"""Undoing a server's rounding of its reset time up to a whole second."""

from __future__ import annotations

from collections import deque
from itertools import islice

from .._core.block import ROUND_WINDOWS
from .._core.feedback import Reading

ROUNDING = 2.0  # the reset is rounded up, and the `Date` that it is read against is rounded down
LONGEST = 120.0  # on a longer window the rounding costs nothing to speak of
MOST_CALLS = 1000


class ResetClock:
    """For one limit. It has room again, at the latest, a period after the oldest call it counts."""

    def __init__(self) -> None:
        self._replies: deque[float] = deque(maxlen=MOST_CALLS)  # when they came
        self._first_reset: float | None = None  # as told to the first call of the last window
        self._period: float | None = None
        self._distrusted = False  # a call that we let go early was refused

    def refine(self, reading: Reading, now: float, *, refused: bool) -> Reading:
        if refused:
            self._distrusted |= self._period is not None
        if (
            refused
            or self._distrusted
            or not (reading.limit and 0 < (reading.reset or 0) <= LONGEST)
        ):
            return reading
        assert reading.reset
        self._replies.append(now)
        counted = int(reading.limit - reading.remaining)
        if counted == 1:
            self._note_first(reading.reset)
        period = reading.window or self._period
        if period is None or not reading.reset.is_integer() or not 0 < counted <= MOST_CALLS:
            return reading
        resets = (time + period - now for time in islice(reversed(self._replies), counted))
        fitting = [reset for reset in resets if max(0, reading.reset - ROUNDING) < reset]
        return reading._replace(reset=min([reading.reset, *fitting]))

    def _note_first(self, reset: float) -> None:
        """Twice the same figure is the period, or one more than it if that is the rounder."""
        if reset == self._first_reset:
            self._period = reset if reset in ROUND_WINDOWS else reset - 1
        self._first_reset = reset
