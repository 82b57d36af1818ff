"""The handle that an HTTP call has on its reservation, from admission to settlement."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .._core.feedback import Answered, Feedback, Pause, Reading, Remaining, Spent, Update
from .._core.quota import MeterId, Quota, Quotas, Reservation, Seen
from .._core.runtime import clock
from .._core.traffic import Sample
from ..stores._base import Counts
from .contests import Charge
from .local import LocalLimit
from .scheduler import Scheduler
from .waiter import LONGEST_PAUSE

UNKNOWN_RESET = 60.0  # assumed if a server says what remains, and nobody says until when
SHORTEST_WAY, LONGEST_WAY = 0.01, 0.5  # seconds that a request may be assumed to take to arrive


class Grant:
    """It may be `sent`, `replied` to and settled, in that order. It ends by `close` or `cancel`.

    Its windows begin when the server has surely seen the request, or with `late_windows` when it is
    closed. It counts as in flight until the reply's headers come, and holds its slots until closed.
    """

    __slots__ = (
        "_accepted",
        "_charge",
        "_late_windows",
        "_local",
        "_replied",
        "_reservation",
        "_scheduler",
        "_server",
        "_started",
        "quotas",
        "sample",
        "sent_at",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        reservation: Reservation,
        local: Sequence[LocalLimit],
        late_windows: bool,
        now: float,
        charge: Charge | None,
    ) -> None:
        self._charge = charge
        self.quotas: Quotas = reservation.quotas
        assert self.quotas.server
        self.sent_at = now
        self.sample: Sample | None = None  # the learner's record of it, if it was accepted
        self._scheduler, self._reservation, self._local = scheduler, reservation, local
        self._server, self._late_windows = self.quotas.server, late_windows
        self._started = self._replied = self._accepted = False

    @property
    def reserved(self) -> Sequence[float]:
        return self._reservation.reserved

    @property
    def server_id(self) -> MeterId:
        """The same for all calls that the server limits together."""
        return self._server.id

    def sent(self) -> None:
        """The request has left, so its windows begin a margin from now."""
        if not self._late_windows:
            self._start(add_margin=True)

    def sent_again(self) -> None:
        """The HTTP library repeated the request by itself."""
        self.counts.charge(self.quotas, self.reserved)
        for quota in self.quotas.buckets:
            self.counts.update(quota, Spent(0, self.reserved[quota.index]))

    def replied(self, feedback: Feedback, route: Quota | None = None) -> None:
        """The reply's headers came, or never will. Nobody is woken until all of it is applied.

        `route` is the meter of the named bucket that the reply is about, if it names one.
        """
        counts, reservation = self._scheduler.counts, self._reservation
        self._replied, self._accepted = True, feedback.result == "accepted"
        if starts := not (self._started or self._late_windows):
            self._start(add_margin=feedback.result == "silent")
        changed = reservation.mark or feedback.readings or feedback.pause is not None
        for quota, update in self._updates(feedback, route, starts) if changed else ():
            counts.update(quota, update)
        in_flight = (self._server, self.quotas.route) if self.quotas.route else (self._server,)
        counts.release(reservation, in_flight)
        if self._scheduler.waiters:
            self._scheduler.wake(
                (*self.quotas.all, route or self._server) if changed else in_flight
            )

    def settle(self, used: Sequence[float]) -> None:
        self._scheduler.counts.settle(self._reservation, used)
        if self.sample and (tokens := self.quotas.server_tokens):
            self.sample.tokens = used[tokens.index]
        if self._charge:
            self._scheduler.correct(self._charge, used)
        if self._scheduler.waiters:
            self._scheduler.wake(self.quotas.declared)

    def close(self) -> None:
        counts, reservation = self._scheduler.counts, self._reservation
        if not self._replied:
            self.replied(Feedback("silent"))
        if not self._started:
            self._start(add_margin=False)
        if reservation.mark and (tokens := self.quotas.server_tokens):
            used = reservation.so_far()[tokens.index] if self._accepted else 0
            counts.update(tokens, Spent(self.reserved[tokens.index], used, self.age(clock())))
        counts.release(reservation, self.quotas.closing)
        self._end(self.quotas.closing)

    def cancel(self) -> None:
        """Nothing was sent: give everything back."""
        self.counts.cancel(self._reservation)
        if self._charge:
            self._scheduler.correct(self._charge, [0] * len(self.reserved))
        self._end(self.quotas.all)

    def give_up_waiters(self, wait: float) -> None:
        """Turn away the calls behind the server's pause that set no `max_wait`."""
        self._scheduler.give_up(self._server, wait)

    # What the learner asks.

    @property
    def counts(self) -> Counts:
        return self._scheduler.counts

    @property
    def is_marked(self) -> bool:
        """Whether the server has said or shown anything, or has yet to say what its limit is."""
        return bool(self._reservation.mark)

    @property
    def seen(self) -> Seen:
        return self._reservation.seen if self._reservation.mark else Seen()

    @property
    def waiting(self) -> int:
        """How many calls wait in this process."""
        return len(self._scheduler.waiters)

    def age(self, now: float) -> float:
        """For how long the server has counted the request, if its reply comes now."""
        elapsed = now - self.sent_at
        return elapsed - min(max(elapsed / 2, SHORTEST_WAY), LONGEST_WAY)

    def reserved_of(self, unit: str) -> float:
        return self._amount(self.reserved, unit)

    def charged_of(self, unit: str) -> float:
        return self._amount(self._reservation.counted, unit)

    def wake_waiters(self) -> None:
        if self._scheduler.waiters:
            self._scheduler.wake(self.quotas.all)

    def _amount(self, amounts: Sequence[float], unit: str) -> float:
        return next((amounts[q.index] for q in self.quotas.all if q.id.unit == unit), 0)

    def _start(self, *, add_margin: bool) -> None:
        if not self._started:
            self._started = True
            self._scheduler.counts.start(self._reservation, add_margin)

    def _end(self, freed: Sequence[Quota]) -> None:
        for limit in self._local:
            limit.release()
        if self._scheduler.waiters:
            self._scheduler.wake(freed)

    def _updates(
        self, feedback: Feedback, route: Quota | None, starts: bool
    ) -> list[tuple[Quota, Update]]:
        mark, wanted = self._reservation.mark, self._reservation.wanted()
        slots = [
            quota for quota in wanted if quota.id.kind == "count" and not (quota.per or quota.own)
        ]
        # Of a submit's slots, the server means those that ordinary requests do not take.
        job_slots = max(slots, key=lambda quota: quota.id.unit != "requests", default=None)
        paused = {"slots": job_slots, "route": route, "all": None}[
            feedback.pause_of
        ] or self._server
        said: dict[Quota, Update] = {}
        for reading in sorted(feedback.readings, key=lambda reading: -reading.remaining):
            if found := self._remaining(reading, feedback, route):  # the tightest comes last
                quota, remaining = found
                said[quota] = remaining._replace(unpinned=starts * self.reserved[quota.index])
        if self._server.probe and self._accepted and said:
            said.setdefault(self._server, Remaining(mark, inf, 0, 0))  # doubling is over
        if mark and (feedback.pause is None or paused is not self._server):
            for quota in filter(None, [*slots, self._server, self.quotas.route]):
                said.setdefault(quota, Answered(mark, self._accepted))
        updates = list(said.items())
        if mark and self._accepted:
            amount = self.reserved[self._server.index]
            updates.append((self._server, Spent(amount, amount, self.age(clock()))))
        if feedback.pause is not None:
            updates.append((paused, Pause(feedback.pause)))
        return updates

    def _remaining(
        self, reading: Reading, feedback: Feedback, route: Quota | None
    ) -> tuple[Quota, Remaining] | None:
        """A reading goes to the window that it describes, or else to a server meter."""
        windows = [quota for quota in self.quotas.server_windows if quota.id.unit == reading.unit]
        windows.sort(key=lambda quota: quota.per or 0)
        same = None if route else next((q for q in windows if _describes(reading, q)), None)
        if reading.unit == "requests":
            timeless = windows and reading.reset is None and reading.window is None
            quota: Quota | None = same or route or (windows[0] if timeless else self._server)
        else:
            server_tokens = self.quotas.server_tokens if reading.unit == "tokens" else None
            other_period = server_tokens if reading.window else None
            quota = same or other_period or next(iter(windows), server_tokens)
        if quota is None:
            return None
        reset = reading.reset
        if reset and reading.refills and reading.limit and reading.remaining < reading.limit:
            # There is room for another such call long before the limit is full again.
            reset *= min(1, self.reserved[quota.index] / (reading.limit - reading.remaining))
        theirs = (quota for quota in self.quotas.declared if not quota.own)
        periods = (q.per for q in theirs if q.per and q.id.unit == reading.unit)
        guess = min(reading.window or min(periods, default=UNKNOWN_RESET), LONGEST_PAUSE)
        resets = feedback.pause, reset, guess
        reset = next(seconds for seconds in resets if seconds is not None)
        limit = reading.limit if quota is same or quota.per is None else None
        return quota, Remaining(self._reservation.mark, reading.remaining, reset, limit or 0)


def _describes(reading: Reading, quota: Quota) -> bool:
    """A reading that gives no period is taken for a window of the same size that it fits in."""
    if reading.window is not None:
        return reading.window == quota.per
    return reading.limit == quota.limit and (reading.reset or 0) <= (quota.per or 0) + 2
