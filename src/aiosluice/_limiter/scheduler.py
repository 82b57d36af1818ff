"""Who goes next.

The rule: offer the store the earliest waiter that is not blocked. If the store denies it, block the
quota that was short. The block holds back that waiter and all later ones for the same quota, and
nobody else. It is lifted at the time that the store gave, or sooner if something is freed.
A waiter that several quotas deny in turn also gets a claim on them: see `starvation.py`.
"Earliest" is by arrival, except among tenants: see `tenants.py`.
A grant for a waiter on another event loop may be taken back: see `handover.py`.

    join ─> queued ─> offered ─> granted
             │  ^        │
             │  └ denied ┘
             └─> turned away, or cancelled
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from threading import RLock
from typing import Any

from .._core import bridge
from .._core.quota import Denied, MeterId, Quota, Reservation
from .._core.runtime import clock, fork_aware, running_loop
from ..stores._base import Counts
from .alarm import Alarm
from .contests import Charge
from .handover import Handovers
from .local import take_all
from .queues import HeldBack, Queues
from .shedding import Shedding, turned_away
from .starvation import Claim
from .tenants import Tenants
from .waiter import FRONT, Admission, Terms, TurnedAway, Waiter

GRACE = 1.0  # a shared store gets this long to answer at all, however short `max_wait` is


class Scheduler(ABC):
    """One for each store, shared by all threads and loops. Any may call the public methods.

    Invariants, whenever no change is in progress:
    - A waiter is in `waiters` exactly while it is in `_queues`.
    - A waiter has a `line` exactly while `_tenants` orders it.
    - Every block belongs to a waiter, and has a time at which it is lifted.
    - While anyone waits, the alarm is set no later than the first of those times.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        """Begin with nobody in line."""
        self.waiters: set[Waiter] = set()  # others only ask whether it is empty
        self._queues = Queues()
        self._tenants = Tenants(self._queues, self._move)
        self._shedding = Shedding(self.waiters, self._queues, self._finish)
        self._handovers = Handovers(lambda loop: self._change(self._pick_up, loop))
        self._alarm = Alarm(lambda: self.wake(()))
        self._lock = RLock()
        self._changing = False
        self._now = 0.0  # when the change in progress began
        self._next_changes: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()

    # What limiters call.

    def is_clear(self, budget: str, keys: Iterable[Hashable]) -> bool:
        """Whether a new call for these quotas may go straight to the store, passing nobody."""
        if self._changing or budget in self._tenants.budgets:
            return False
        return self._queues.blocks.keys().isdisjoint(keys)

    def is_scarce(self, budget: str, now: float) -> bool:
        """Whether a tenant's call must join even an empty line, as room may be kept for others."""
        return now < self._tenants.budgets.get(budget, -inf)

    def join(self, waiter: Waiter) -> None:
        """Put a waiter in line, with its call's other candidates. Each one's future will answer."""
        if bridge.stops_a_loop():  # which holds up all that loop's calls for as long as it waits
            waiter.stops_a_loop, waiter.rank = True, FRONT
        self._change(self._join, waiter.with_candidates())

    def leave(self, waiter: Waiter) -> None:
        """The call has stopped awaiting its future. Any grant that it missed is given back."""
        self._change(self._leave, waiter)

    def wake(self, quotas: Iterable[Quota]) -> None:
        """These meters may have more room than their last denial said."""
        self._change(self._unblock, quotas)

    def note_use(self, reservation: Reservation, now: float) -> Charge:
        """A tenant's call went straight to the store."""
        if reservation.quotas.budget not in self._tenants.budgets:
            self._change(self._begin_tenants, reservation.quotas.budget)
        with self._lock:
            return self._tenants.note_use(reservation, now)

    def correct(self, charge: Charge, used: Sequence[float]) -> None:
        """A tenant's call has been settled. Tell the store first."""
        self._change(self._tenants.correct, charge, used)

    def follow(self, old: Terms) -> None:
        """A limiter's limits have been replaced: its waiters now need the new quotas."""
        self._change(self._follow, old)

    def give_up(self, quota: Quota, wait: float) -> None:
        """The server has failed for too long: turn away the calls that set no `max_wait`."""
        self._change(self._give_up, quota, wait)

    def backlogs(self, budget: str) -> dict[MeterId, HeldBack]:
        """The waiting calls of one budget, by the meter that holds them back."""
        with self._lock:
            return self._queues.backlogs(budget, clock())

    # What differs between a store in memory and a shared one.

    @abstractmethod
    def _serve(self) -> None:
        """See that each `_next_offer` gets to the store, and its answer to `_grant` or `_deny`."""

    def _longest_block(self, denied: Denied) -> float:
        return inf

    def _unblock(self, quotas: Iterable[Quota]) -> None:
        self._queues.unblock_meters(quotas)

    def _set_claim(self, waiter: Waiter, claim: Claim | None) -> None:
        waiter.claim = claim

    def _is_offered(self, waiter: Waiter) -> bool:
        return False

    async def flush(self) -> None:  # noqa: B027
        """Wait until the store has heard everything."""

    # Every change goes through here.

    def _change(self, step: Callable[..., None], *arguments: Any) -> None:
        """Take one step, then let in whoever can go.

        A finalizer may call back in the middle of a step, so steps are queued and not nested.
        """
        with self._lock:
            if self._changing:
                return self._next_changes.append((step, arguments))
            self._changing, queues, handovers = True, self._queues, self._handovers
            try:
                while True:
                    now = self._now = clock()
                    if queues.due and queues.due[0][0] <= now:
                        queues.lift_due(now)
                    if now >= handovers.due:
                        for waiter in handovers.overdue(now):
                            self._give_back(waiter)
                    step(*arguments)
                    if queues.may_be_ready or self._shedding.unchecked:
                        self._serve()
                    if self.waiters:
                        due = queues.due[0][0] if queues.due else inf
                        self._alarm.set(due if due < handovers.due else handovers.due, now)
                    else:
                        queues.due.clear()
                        self._alarm.clear()
                    if not self._next_changes:
                        return None
                    step, arguments = self._next_changes.popleft()
            finally:
                self._changing = False

    # The steps of a waiter's life, in order.

    def _join(self, waiters: Sequence[Waiter]) -> None:
        loop = waiters[0].future.get_loop()
        self._alarm.include(loop)
        for waiter in waiters:
            self._enqueue(waiter)
            self.waiters.add(waiter)
            if waiter.deadline < inf:
                waiter.timer = loop.call_at(waiter.deadline, self._time_out, waiter, False)
        for waiter in waiters:
            self._examine(waiter)

    def _examine(self, waiter: Waiter) -> None:
        """Turn a newly queued waiter away, if it is already known that it cannot be served."""
        if oversized := waiter.reservation.oversized():  # it need not wait its turn to fail
            self._deny(waiter, oversized)
        elif not self._shedding.check(waiter, self._now):
            self._shedding.unchecked.append(waiter)

    def _next_offer(self) -> Waiter | None:
        """The next waiter for the store: priced, and with its local limits taken."""
        while waiter := self._queues.first():
            if waiter.future.done():  # cancelled, and its task has yet to call `leave`
                self._finish(waiter, None)
            elif self._handovers.pending and self._handovers.is_late(waiter, self._now):
                self._hand_over(waiter)
            elif waiter.price and (error := waiter.reprice()):
                self._finish(waiter, error)
            elif waiter.line and (denied := self._tenants.hold(waiter, self._now)):
                self._block(waiter, denied, None)
            elif waiter.local and (denied := take_all(waiter.local, self._now, self.wake)):
                self._deny(waiter, denied)
            else:
                return waiter
        return None

    def _grant(self, waiter: Waiter) -> None:
        for limit in waiter.local:
            limit.confirm()
        if waiter.line:
            self._tenants.note_grant(waiter, self._now)
        waiter.granted = True
        if waiter not in self.waiters:
            self._give_back(waiter)
        elif waiter.future.get_loop() is not running_loop():
            self._hand_over(waiter)
        else:
            for other in waiter.candidates or ():
                if other is not waiter:
                    self._finish(other, None)
            if not self._finish(waiter, waiter.reservation):
                self._give_back(waiter)

    def _deny(self, waiter: Waiter, denied: Denied) -> None:
        if denied.cause == "never":
            self._finish(waiter, TurnedAway("never_fits", waiter.reservation, denied, inf))
            return
        if denied.quota.key not in waiter.lane.keys:  # its new price needs one more quota
            self._requeue(waiter)
        if waiter.line:
            self._tenants.note_denial(waiter, denied, self._now)
        self._block(waiter, denied, waiter.note_denial(denied, self._now))

    def _block(self, waiter: Waiter, denied: Denied, claim: Claim | None) -> None:
        """Hold back this waiter and those behind it, and set the time to ask again."""
        quota, now = denied.quota, self._now
        if waiter.claim:
            self._drop_claim(waiter, but=claim.quotas if claim else ())
        block = self._queues.block(waiter, denied, now)
        if claim:
            self._set_claim(waiter, claim)
        self._shedding.check(waiter, now)
        if block is None or waiter not in self.waiters:
            return
        look_again = self._shedding.watch(waiter, block, now)
        self._queues.lift_at(now + min(denied.wait, look_again, self._longest_block(denied)), block)
        if denied.cause == "server" and block.ends > max(now, waiter.lane.paused_until + 0.1):
            waiter.lane.paused_until = block.ends
            self._shedding.check_pause(quota, block.ends, now)

    def _drop_claim(self, waiter: Waiter, but: Sequence[Quota] = ()) -> None:
        """Wake those that the claim held back, but for the quotas that will be claimed again."""
        assert waiter.claim
        self._unblock([quota for quota in waiter.claim.quotas if quota not in but])
        self._set_claim(waiter, None)

    # Waiters on other loops.

    def _hand_over(self, waiter: Waiter) -> None:
        """Take a call out of line until its loop runs, with a grant or to be passed over."""
        candidates = [each for each in waiter.with_candidates() if each in self.waiters]
        for each in candidates:
            self._finish(each, None)
        if not self._handovers.send(waiter, candidates, self._now):
            self._give_back(waiter)

    def _pick_up(self, loop: AbstractEventLoop) -> None:
        for waiter, candidates in self._handovers.pick_up(loop, self._now).items():
            if waiter.granted:
                if waiter.reservation.begins_at_admission:
                    self.counts.start(waiter.reservation, add_margin=True)
                waiter.resume(waiter.reservation)
            else:
                for each in candidates:
                    each.wait_again()
                self._join(candidates)

    # Turning waiters away.

    def _time_out(self, waiter: Waiter, overdue: bool) -> None:
        self.wake(())  # room that frees up at the deadline is still in time
        self._change(self._expire, waiter, overdue)

    def _expire(self, waiter: Waiter, overdue: bool) -> None:
        """Its `max_wait` is over. If a shared store has yet to answer, it gets `GRACE` more."""
        if self._shedding.check(waiter, self._now) or waiter.allowed_to_wait or overdue:
            self._finish(waiter, turned_away(waiter, "max_wait", self._now))
        else:
            waiter.timer = waiter.future.get_loop().call_later(GRACE, self._time_out, waiter, True)

    def _give_up(self, quota: Quota, wait: float) -> None:
        for waiter in self._queues.needing(quota):
            if waiter.max_wait is None:
                self._finish(waiter, TurnedAway("outage", waiter.reservation, None, wait))

    # Leaving the line.

    def _leave(self, waiter: Waiter) -> None:
        self._finish(waiter, None)
        self._handovers.forget(waiter)
        self._give_back(waiter)

    def _give_back(self, waiter: Waiter) -> None:
        if not waiter.granted:
            return
        waiter.granted = False
        self.counts.cancel(waiter.reservation)
        for limit in waiter.local:
            limit.release()
        if waiter.charge:
            self._tenants.correct(waiter.charge, [0] * len(waiter.reservation.reserved))
        self._unblock(waiter.quotas())

    def _finish(self, waiter: Waiter, answer: Admission | Exception | None) -> bool:
        """Take a waiter out of line. True if its call has been given the answer."""
        if waiter not in self.waiters:
            return False
        self.waiters.remove(waiter)
        self._dequeue(waiter)
        if waiter.queue_limit:
            self._shedding.forget(waiter)
        return waiter.resume(answer)

    # A waiter's place in the queues.

    def _enqueue(self, waiter: Waiter) -> None:
        """Queue it for the quotas of its limiter's current limits."""
        quotas = waiter.reservation.quotas
        if renew := quotas.terms.renew:
            waiter.reservation.quotas, waiter.starvation = renew(quotas.scope), None
        if quotas.tenant is not None:
            self._begin_tenants(quotas.budget)
        if quotas.budget in self._tenants.budgets:
            self._tenants.add(waiter, self._now)
        else:
            self._queues.add(waiter)

    def _dequeue(self, waiter: Waiter) -> None:
        if waiter.claim:
            self._drop_claim(waiter)
        if waiter.line:
            self._tenants.remove(waiter, self._now)
        else:
            self._queues.remove(waiter)

    def _requeue(self, waiter: Waiter) -> None:
        """Queue it anew at the same rank, as what it needs has changed."""
        block = waiter.lane.block
        self._dequeue(waiter)
        self._enqueue(waiter)
        waiter.lane.block = waiter.lane.block or block

    def _requeue_all(self, wanted: Callable[[Reservation], bool]) -> list[Waiter]:
        """Those that a shared store is deciding on are left until they come back."""
        found = [w for w in self.waiters if wanted(w.reservation) and not self._is_offered(w)]
        found.sort(key=lambda waiter: waiter.arrival)
        for waiter in found:
            self._requeue(waiter)
        return found

    def _begin_tenants(self, budget: str) -> None:
        """From a budget's first tenant on, all its waiters are ordered by `Tenants`."""
        if budget not in self._tenants.budgets:
            self._tenants.budgets[budget] = -inf
            self._requeue_all(lambda reservation: reservation.quotas.budget == budget)

    def _follow(self, old: Terms) -> None:
        for waiter in self._requeue_all(lambda reservation: reservation.quotas.terms is old):
            self._examine(waiter)

    def _move(self, waiter: Waiter, offset: int) -> None:
        if claim := waiter.claim:  # the store knows a claim by its waiter's order
            self._set_claim(waiter, None)
        self._queues.move(waiter, offset)
        if claim:
            self._set_claim(waiter, claim)
