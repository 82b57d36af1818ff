"""The handle that an HTTP call has on its reservation, from admission to settlement."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .._core.feedback import Answered, Feedback, Pause, Remaining, Shrink, Update
from .._core.meter import MeterState
from .._core.quota import MeterId, Quota, Quotas, Reservation
from .local import LocalLimit
from .scheduler import Scheduler

UNKNOWN_RESET = 60.0  # assumed where a server says what remains, but not until when
_MORE_CALLS = {"accepted": inf, "rejected": 1, "failed": 0, "silent": 0}


class Grant:
    """It may be `sent`, `replied` to and settled, in that order. It ends by `close` or `cancel`.

    Its windows begin when the server has surely seen the request. It holds a place on the server
    meter until the reply's headers come, and its slots until it is closed.
    """

    __slots__ = ("_local", "_replied", "_reservation", "_scheduler", "_server", "_started")

    def __init__(
        self, scheduler: Scheduler, reservation: Reservation, local: Sequence[LocalLimit]
    ) -> None:
        assert reservation.quotas.server
        self._scheduler, self._reservation, self._local = scheduler, reservation, local
        self._server = reservation.quotas.server
        self._started = self._replied = False

    @property
    def reserved(self) -> Sequence[float]:
        return self._reservation.reserved

    @property
    def quotas(self) -> Quotas:
        return self._reservation.quotas

    @property
    def server_id(self) -> MeterId:
        """The same for all calls that the server's pauses hold back together."""
        return self._server.id

    def sent(self) -> None:
        """The request has left, so its windows begin a margin from now."""
        self._start(margin=True)

    def sent_again(self) -> None:
        """The HTTP library repeated the request by itself."""
        self._scheduler.counts.charge(self.quotas, self.reserved)

    def replied(self, feedback: Feedback, *, start_windows: bool) -> None:
        """The reply's headers came, or never will. Nobody is woken until all of it is applied."""
        counts, updates = self._scheduler.counts, self._updates(feedback)
        if start_windows:
            self._start(margin=feedback.result == "silent")
        for quota, update in updates:
            counts.update(quota, update)
        if not self._replied:
            self._replied = True
            counts.release(self._reservation, (self._server,))
        self._wake(self.quotas.all if updates else (self._server,))

    def settle(self, used: Sequence[float]) -> None:
        self._scheduler.counts.settle(self._reservation, used)
        self._wake(self._reservation.quotas.windows)

    def close(self, *, start_windows: bool) -> None:
        """`start_windows` is as for `replied`, in case no reply came."""
        if not self._replied:
            self.replied(Feedback("silent"), start_windows=start_windows)
        self._start(margin=False)
        closing = self._reservation.quotas.closing
        self._scheduler.counts.release(self._reservation, closing)
        self._end(closing)

    def cancel(self) -> None:
        """Nothing was sent: give everything back."""
        self._scheduler.counts.cancel(self._reservation)
        self._end(self.quotas.all)

    def give_up_waiters(self, wait: float) -> None:
        """Turn away the calls behind the server's pause that set no `max_wait`."""
        self._scheduler.give_up(self._server, wait)

    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        return await self._scheduler.counts.read(quotas)

    def shrink(self, quota: Quota, share: float) -> None:
        self._scheduler.counts.update(quota, Shrink(share))

    def _start(self, *, margin: bool) -> None:
        if not self._started:
            self._started = True
            self._scheduler.counts.start(self._reservation, margin)

    def _end(self, freed: Sequence[Quota]) -> None:
        for limit in self._local:
            limit.release()
        self._wake(freed)

    def _wake(self, quotas: Sequence[Quota]) -> None:
        if self._scheduler.waiters:
            self._scheduler.wake(quotas)

    def _updates(self, feedback: Feedback) -> list[tuple[Quota, Update]]:
        """A reading goes to the window that it describes, or else to the server meter."""
        mark, pause = self._reservation.mark, feedback.pause
        if not (mark or feedback.readings or pause is not None or feedback.slots_pause):
            return []
        updates: dict[Quota, Update] = {}
        for reading in feedback.readings:
            windows = self.quotas.windows
            same = (q for q in windows if (q.id.unit, q.per) == (reading.unit, reading.window))
            if quota := next(same, self._server if reading.unit == "requests" else None):
                resets = pause, reading.reset, reading.window, UNKNOWN_RESET
                reset = next(seconds for seconds in resets if seconds is not None)
                updates[quota] = Remaining(mark, reading.remaining, reset, reading.limit or 0)
        if pause is not None:
            return [*updates.items(), (self._server, Pause(pause))]
        slots = [quota for quota in self._reservation.wanted() if quota.per is None]
        for quota in slots if mark else ():
            updates.setdefault(quota, Answered(mark, _MORE_CALLS[feedback.result]))
        if feedback.slots_pause is None:
            return list(updates.items())
        return [*updates.items(), (slots[0], Pause(feedback.slots_pause))]
