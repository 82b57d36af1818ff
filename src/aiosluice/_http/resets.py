"""Undoing a server's rounding of its reset time up to a whole second."""

from __future__ import annotations

from collections import deque
from math import ceil, inf
from typing import NamedTuple

from .._core.feedback import Reading

LONGEST = 121.0  # seconds; on a longer window the rounding costs nothing to speak of
MOST_CALLS = 1000
ROUND_PERIODS = (5, 10, 15, 20, 30, 60, 120)


class Trip(NamedTuple):
    """The server counted the call between these two times."""

    sent: float
    replied: float
    alone: bool  # no other call was in flight when it was sent


class ResetClock:
    """For one limit, which has room again at the latest a period after any call that it counts.

    That holds for a fixed window and a sliding one alike.
    """

    def __init__(self) -> None:
        self._trips: deque[Trip] = deque(maxlen=MOST_CALLS)  # that may still count, oldest first
        self._remaining = inf  # as last told
        self._longest = 0.0  # of all resets
        self._seen_empty = False  # a call was the only one counted, so its reset was a whole period
        self._first_reset_at = inf  # of the first window that was spent
        self._told_until = -inf  # the server's own reset time, if we have put it earlier
        self._from_newest = False  # the reset tells when the whole window is free
        self._distrusted = False  # a call that we let go early was refused

    def refine(self, reading: Reading, trip: Trip, *, refused: bool) -> Reading:
        reset, limit, now = reading.reset, reading.limit, trip.replied
        if refused:
            self._distrusted |= reading.remaining < 1 and trip.sent < self._told_until
        if refused or self._distrusted or not (reset and limit):
            return reading
        if not (reading.dated or reset.is_integer()):  # it is exact
            return reading

        counted = max(1, int(limit - reading.remaining))
        # Other calls may have followed this one, unless there was no room for them.
        trip = trip._replace(alone=trip.alone and self._remaining <= 1)
        self._note(reading, reset, trip, counted)
        period = reading.window or self._period(reading.dated, trip)
        if period > LONGEST:
            return reading
        exact = self._time_to_room(reading, reset, period, counted)
        if exact >= reset:
            return reading
        self._told_until = now + reset
        return reading._replace(reset=exact)

    def _note(self, reading: Reading, reset: float, trip: Trip, counted: int) -> None:
        self._remaining, self._longest = reading.remaining, max(self._longest, reset)
        self._seen_empty |= counted == 1
        if reading.remaining < 1:
            self._first_reset_at = min(self._first_reset_at, trip.replied + reset - 1)
        self._trips.append(trip)
        if trip.alone or counted == 1:  # else the replies may have come out of order
            while len(self._trips) > counted:
                self._trips.popleft()

    def _period(self, dated: bool, trip: Trip) -> float:
        """The longest reset so far, which is no shorter than the period.

        A point in time is rounded up and the `Date` beside it down, which adds a second. That is
        taken off if it leaves a round period, once a window has been followed to its end.
        """
        if not self._seen_empty:
            return inf
        shorter = ceil(self._longest) - 1
        if dated and shorter in ROUND_PERIODS and trip.sent >= self._first_reset_at:
            return shorter
        return self._longest

    def _time_to_room(self, reading: Reading, reset: float, period: float, counted: int) -> float:
        trips, newest = self._trips, self._trips[-1]
        if self._from_newest:
            return period
        # The soonest that the server can have meant, in seconds from now:
        earliest = reset - (2 if reading.dated else 1) - (newest.replied - newest.sent)

        def expires_in(trip: Trip) -> float:
            return trip.replied + period - newest.replied

        if newest.alone and len(trips) == counted and trips[0].replied + period > newest.sent:
            # These are the very calls that the server counts.
            if expires_in(trips[0]) > earliest:
                return max(0, expires_in(trips[0]))
            if counted > reading.remaining:
                self._from_newest = True
                return max(0, expires_in(trips[0]))
        # Go by the oldest call that is surely still counted.
        while len(trips) > 1 and (
            trips[0].sent + period <= newest.replied or expires_in(trips[0]) <= earliest
        ):
            trips.popleft()
        return expires_in(trips[0])
