"""Who may go on waiting: `max_wait`, `max_queue`, pauses that last too long, and the log."""

from __future__ import annotations

import logging
from asyncio import AbstractEventLoop
from collections import Counter
from math import inf
from typing import TYPE_CHECKING

from .lanes import GRANTED, WAITING, Queue, Waiter
from .stores.protocol import Need

if TYPE_CHECKING:
    from .line import Line

log = logging.getLogger("aiosluice")

LONGEST_PAUSE = 900.0  # a server's order to wait longer needs the caller's `max_wait`
LONG_WAIT = 10.0  # worth a line in the log
GRACE = 1.0  # a shared store gets this long to answer at all, however short `max_wait` is


class Shedder:
    """Callers hold the line's lock."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._bounded: Counter[tuple[str, bool]] = Counter()  # waiters under a `max_queue`
        self._logged_at = -inf

    def left(self, waiter: Waiter) -> None:
        if waiter.judged:
            self._bounded[waiter.budget.name, waiter.headroom is None] -= 1

    def give_up(self, need: Need, wait: float, now: float) -> None:
        """Pauses of a meter have gone on too long for the calls that set no `max_wait`."""
        for waiter in self._line.waiting():
            if waiter.max_wait is None and (need.meter, need.limit) in waiter.lane.key:
                why = f"{waiter.budget.name} has refused or failed every call for a long time"
                self._line.fail(waiter, waiter.budget.too_long(why, wait, None))
        self._line.serve(now)

    def judge_all(self, waiters: list[Waiter], queue: Queue, now: float) -> None:
        for waiter in waiters:
            # Once the refused call has been turned away, its refusal says nothing of smaller ones.
            applies = queue.due is not None or waiter.taken[queue.need.unit] >= queue.amount
            if waiter.state == WAITING and applies:
                waiter.lane.blocker = queue
                self.judge(waiter, queue, now)

    def judge(self, waiter: Waiter, queue: Queue, now: float) -> None:
        """Turn a call away now if it is sure to wait too long, or the line is full."""
        budget, max_wait = waiter.budget, waiter.max_wait
        if max_wait is not None or queue.refusal.sure > LONGEST_PAUSE:
            sure, _ = waiter.outlook(now)
            if max_wait is None:
                too_long = queue.refusal.cause == "server" and sure > LONGEST_PAUSE
            else:
                left = waiter.since + max_wait - now
                too_long = sure > left or left <= 0
            if too_long:
                return self._turn_away(waiter, now)
        if budget.max_queue is not None and not waiter.judged:
            tally = budget.name, waiter.headroom is None
            if self._bounded[tally] >= budget.max_queue and not waiter.retry:
                return self._turn_away(waiter, now, full=True)
            self._bounded[tally] += 1
        waiter.judged = True
        return None

    def _turn_away(self, waiter: Waiter, now: float, *, full: bool = False) -> None:
        queue = waiter.lane.blocker
        _, likely = waiter.outlook(now)
        budget = waiter.budget
        why = budget.explain(queue.need, queue.refusal) if queue else "the store has not answered"
        self._line.fail(waiter, budget.too_long(why, likely, waiter.max_wait, full=full))

    def time_out(self, waiter: Waiter, loop: AbstractEventLoop, late: bool = False) -> None:
        with self._line.lock:
            now = loop.time()
            self._line.serve(now)  # room that frees up at the deadline is still in time
            if waiter.state >= GRANTED:
                return
            if waiter.judged or late:
                self._turn_away(waiter, now)
                self._line.serve(now)
            else:
                waiter.timer = loop.call_later(GRACE, self.time_out, waiter, loop, True)

    def log_wait(self, waiter: Waiter, queue: Queue, now: float) -> float:
        """Log a long wait once a lane. Returns the time until this one becomes long."""
        lane, waited = waiter.lane, now - waiter.since
        if lane.logged:
            return inf
        sure, likely = queue.outlook(0, 0, now)
        if waiter.max_wait is not None and waited + sure > waiter.max_wait:
            return inf
        if waited + sure < LONG_WAIT:
            return LONG_WAIT - waited
        lane.logged = True
        if abs(now - self._logged_at) >= 1:
            self._logged_at = now
            length = (
                f"wait about {likely:.0f} s more" if likely < inf else f"have waited {waited:.0f} s"
            )
            log.warning("%s: calls %s", waiter.budget.explain(queue.need, queue.refusal), length)
        return inf
