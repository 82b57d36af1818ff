"""Putting off a bucket's next turn after a call that may have reached the server late."""

from __future__ import annotations

from collections import deque
from statistics import fmean, median

from .._core.feedback import Spent
from .._core.meter import SHORT_TURN
from .._core.runtime import clock
from .._limiter import Grant

REMEMBERED = 64  # round trips


class Delays:
    """A call that takes a whole bucket leaves the next one no tolerance but the margin.

    If its reply is unusually slow, the delay may have been on the way there. That is assumed only
    while it costs little, so a server whose replies often vary is not slowed by it.
    """

    def __init__(self) -> None:
        self._trips: deque[float] = deque(maxlen=REMEMBERED)

    def note_reply(self, grant: Grant) -> None:
        trip, trips = clock() - grant.sent_at, list(self._trips)
        self._trips.append(trip)
        for quota in grant.quotas.buckets:
            rate = quota.limit / (quota.per or 1)
            turn, spare = quota.burst / rate, quota.margin / 2
            # After a trip of more than half a turn, the next call may be under way already.
            if grant.reserved[quota.index] < quota.burst or turn < max(SHORT_TURN, 2 * trip):
                continue
            usual = (median(trips) if trips else 0) + spare
            cost = fmean([min(turn / 2, max(0, earlier - usual)) for earlier in trips] or [0])
            if trip > usual and cost < spare:
                grant.counts.update(quota, Spent(0, (trip - usual) * rate))
