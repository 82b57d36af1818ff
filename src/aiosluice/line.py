"""The waiting line: who may be offered to the store next, and when to ask again."""

from __future__ import annotations

import asyncio
from asyncio import AbstractEventLoop
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import count, takewhile
from math import inf
from operator import attrgetter

from .alarm import Alarm
from .lanes import GONE, GRANTED, OFFERED, WAITING, Lane, Queue, Waiter
from .shedding import Shedder
from .stores.protocol import Ledger, Need, Refusal, Ticket

BACKGROUND = 1 << 60  # added to a place, which puts it behind every foreground call

_by_order = attrgetter("order")
_by_due = attrgetter("due")
next_place = count(1).__next__


class Line:
    """Any thread may call, holding `lock`."""

    def __init__(
        self, ledger: Ledger, take: Callable[[Ticket, float], Refusal | None] | None
    ) -> None:
        self.ledger = ledger
        self.take = take  # if the store answers at once
        self.lock = ledger.lock
        self.queues: dict[Hashable, dict[float, Queue]] = {}  # by meter and limit
        self.lanes: dict[tuple[tuple[Hashable, float], ...], Lane] = {}
        self._ready = Queue()  # lanes to be looked at
        self._due: list[Queue] = []  # in order of time
        self._alarm = Alarm(self.lock, self.serve)
        self.shedder = Shedder(self)
        self._serving = False

    def after_fork(self) -> None:
        """Begin empty in a forked child: the calls that were waiting are the parent's."""
        for waiter in self.waiting():
            waiter.state, waiter.budget.waiting = GONE, 0
        Line.__init__(self, self.ledger, self.take)

    def serve(self, now: float) -> None:
        """Offer the store every call that may go. This is all that a store in memory needs."""
        assert self.take
        if self._serving:  # re-entered, by a grant given back or by a finalizer
            return
        self._serving = True
        try:
            for waiter in self.offers(now):
                if refusal := self.take(waiter, now):
                    self.put_back(waiter)
                    self.refuse(waiter, refusal, now)
                else:
                    self.grant(waiter)
        finally:
            self._serving = False
        self.set_alarm()

    def poll(self, refusal: Refusal) -> float:
        """The longest that a refusal is believed."""
        return inf

    async def flush(self) -> None:
        """Wait until the store has heard everything."""

    def join(self, waiter: Waiter, loop: AbstractEventLoop, now: float) -> asyncio.Future[None]:
        """Put a call in line. Whoever stops awaiting the future early must call `leave`."""
        route, amounts = waiter.route, waiter.taken
        key = route.gates
        for need in route.needs:
            amount = amounts[need.unit]
            if not amount:
                key = tuple((n.meter, n.limit) for n in route.needs if amounts[n.unit])
            elif amount > need.limit and not need.assumed:
                raise waiter.budget.never_fits(need, amount, need.limit)
        waiter.retry = waiter.order > 0
        order = waiter.order = waiter.order or next_place()
        if waiter.headroom is not None:
            key += ((None, 0),)
            order = waiter.order = order | BACKGROUND
        lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane(key)
        waiter.lane, waiter.since, waiter.state, waiter.judged = lane, now, WAITING, False
        waiter.place, waiter.timer = lane.joined, None
        future = waiter.future = loop.create_future()
        lane.joined += 1
        waiter.budget.waiting += 1

        waiters = lane.waiters
        if waiters and waiters[-1].order < order:
            waiters.append(waiter)
        else:
            waiter.place = lane.left
            insort(waiters, waiter, key=_by_order)
            if waiters[0] is waiter:
                self._stir(lane)
        alarm = self._alarm
        if loop not in alarm.timers:
            alarm.include(loop)
        if self._ready.lanes or alarm.at is None or alarm.at <= now:
            self.serve(now)
        queue = lane.queue
        if waiter.state == WAITING and queue and queue.due is not None and not waiter.judged:
            self.shedder.judge(waiter, queue, now)
            if self._ready.lanes:
                self.serve(now)
        if waiter.max_wait is not None and waiter.max_wait < inf and waiter.state < GRANTED:
            waiter.timer = loop.call_at(now + waiter.max_wait, self.shedder.time_out, waiter, loop)
        return future

    def leave(self, waiter: Waiter, now: float) -> None:
        if waiter.state == GRANTED:
            waiter.abandon()
        elif waiter.state == WAITING:  # an offered one is dealt with when the store answers
            self._drop(waiter)
            self.serve(now)

    def freed(self, needs: Iterable[Need], now: float) -> None:
        """These meters may have more room, or other terms, than their queues were told."""
        self._wake_all(needs)
        if self._ready.lanes:
            self.serve(now)

    def _wake_all(self, needs: Iterable[Need]) -> None:
        for need in needs:
            if need.meter in self.queues:
                for queue in list(self.queues[need.meter].values()):
                    if queue.due is not None:
                        self._wake(queue)

    def offers(self, now: float) -> Iterator[Waiter]:
        """The calls that nobody holds back, earliest first. Each is granted or put back."""
        while self._due and self._due[0].due <= now:  # type: ignore[operator]
            self._wake(self._due[0])
        ready = self._ready.lanes
        while ready:
            lane = ready[0]
            waiters = lane.waiters
            while waiters and (waiters[0].state != WAITING or waiters[0].future.done()):
                if (gone := waiters.popleft()).state == WAITING:
                    self._drop(gone)
            if waiters:
                waiter = waiters[0]
                if len(ready) > 1 and lane.order != waiter.order:
                    self._place(lane, self._ready)
                    continue
                lane.order = waiter.order
            ahead = self._ahead_of(lane) if waiters and self.queues else None
            if ahead or not waiters:
                self._park(lane, ahead, now)
                continue
            if lane.origin:
                self._pass_on(lane)
            waiters.popleft().state = OFFERED
            waiter.reprice()
            yield waiter

    def grant(self, waiter: Waiter) -> None:
        if waiter.future.done() or not self._drop(waiter, GRANTED):
            self._drop(waiter)
            waiter.abandon()

    def refuse(self, waiter: Waiter, refusal: Refusal, now: float) -> None:
        """Park the lane of a call that has been put back."""
        lane, need = waiter.lane, waiter.route.needs[refusal.index]
        if waiter.state != WAITING or lane.waiters[0] is not waiter:
            return
        if refusal.cause == "never":
            error = waiter.budget.never_fits(need, waiter.taken[need.unit], refusal.limit)
            self.fail(waiter, error)
            return
        if lane.refused is not waiter:
            lane.refused, lane.refusers = waiter, []
        if not need.per:  # room kept for it now would hold up the calls that free its slot
            self._relent(waiter)
        elif need not in lane.refusers[-1:]:
            waiter.insists |= need in lane.refusers
            lane.refusers = [*lane.refusers[-8:], need]
        queue = self.queues.setdefault(need.meter, {}).setdefault(need.limit, Queue())
        if queue.due is None or queue.lanes[0].order > waiter.order:
            queue.need, queue.refusal, queue.asked_at = need, refusal, now
            queue.amount = waiter.taken[need.unit]
            long = self.shedder.log_wait(waiter, queue, now)
            self._set_due(queue, now + min(refusal.wait, self.poll(refusal), long))
        self._park(lane, queue, now)
        ordered = now + refusal.sure
        if refusal.cause == "server" and refusal.sure and ordered > lane.ordered + 0.1:
            lane.ordered = ordered
            self.shedder.judge_all([w for other in queue.lanes for w in other.waiters], queue, now)

    def put_back(self, waiter: Waiter) -> None:
        """Return an offered call to its place, unless it was cancelled meanwhile."""
        if waiter.future.done():
            self._drop(waiter)
            return
        waiter.state, lane = WAITING, waiter.lane
        insort(lane.waiters, waiter, key=_by_order)
        if lane.waiters[0] is waiter:
            self._stir(lane)

    def _relent(self, waiter: Waiter) -> None:
        if waiter.insists:
            waiter.insists = False
            self._wake_all(waiter.route.rates)

    def waiting(self) -> list[Waiter]:
        return [w for lane in self.lanes.values() for w in lane.waiters if w.state == WAITING]

    def fail(self, waiter: Waiter, error: Exception) -> None:
        self._drop(waiter, GONE, error)

    def _drop(self, waiter: Waiter, state: int = GONE, error: Exception | None = None) -> bool:
        """Take a call out of line and tell it so. False if its loop has closed."""
        if waiter.state >= GRANTED:
            waiter.state = state
            return False
        lane, was_waiting = waiter.lane, waiter.state == WAITING
        waiter.state = state
        lane.left += 1
        waiter.budget.waiting -= 1
        if waiter.insists:
            self._relent(waiter)
        if waiter.budget.max_queue is not None:
            self.shedder.left(waiter)
        if lane.left == lane.joined:
            del self.lanes[lane.key]
        if was_waiting and lane.waiters:
            if lane.waiters[0] is waiter:
                self._stir(lane)
            elif len(lane.waiters) > 2 * (lane.joined - lane.left) + 64:
                staying = [other for other in lane.waiters if other.state == WAITING]
                lane.waiters.clear()
                lane.waiters.extend(staying)
        loop = waiter.future.get_loop()
        if loop is asyncio._get_running_loop():
            _resume(waiter, error)
            return True
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(_resume, waiter, error)
            return True
        return False

    def _ahead_of(self, lane: Lane) -> Queue | None:
        for meter, limit in lane.key:
            queue = self.queues[meter].get(limit) if meter in self.queues else None
            if queue and queue.lanes and queue.lanes[0].order < lane.order:
                return queue
        return None

    def _place(self, lane: Lane, queue: Queue | None) -> None:
        if lane.queue:
            lanes = lane.queue.lanes
            del lanes[lanes.index(lane, bisect_left(lanes, lane.order, key=_by_order))]
        lane.queue = queue
        if queue:
            lane.order = lane.waiters[0].order if lane.waiters else 0
            insort(queue.lanes, lane, key=_by_order)

    def _park(self, lane: Lane, queue: Queue | None, now: float) -> None:
        self._place(lane, queue)
        self._pass_on(lane)
        if queue and queue.due is not None:
            lane.blocker = queue
            fresh = list(takewhile(lambda waiter: not waiter.judged, reversed(lane.waiters)))
            self.shedder.judge_all([lane.waiters[0], *reversed(fresh)], queue, now)

    def _pass_on(self, lane: Lane) -> None:
        """Wake the next lane of the queue that this one came from, unless it has shut again."""
        origin, lane.origin = lane.origin, None
        if origin and origin.due is None:
            self._wake(origin)

    def _stir(self, lane: Lane) -> None:
        """The lane has a new first call, so it must be looked at again."""
        queue = lane.queue
        if queue and queue is not self._ready:
            lane.origin = queue
            if queue.lanes[0] is lane:
                self._set_due(queue, None)
        self._place(lane, self._ready)

    def _wake(self, queue: Queue) -> None:
        if queue.lanes:
            self._stir(queue.lanes[0])
            return
        meter, limit = queue.need.meter, queue.need.limit
        if self.queues.get(meter, {}).get(limit) is queue:
            self._set_due(queue, None)
            del self.queues[meter][limit]
            if not self.queues[meter]:
                del self.queues[meter]

    def _set_due(self, queue: Queue, due: float | None) -> None:
        if queue.due is not None:
            del self._due[self._due.index(queue, bisect_left(self._due, queue.due, key=_by_due))]
        queue.due = due
        if due is not None:
            insort(self._due, queue, key=_by_due)

    def set_alarm(self) -> None:
        self._alarm.set((self._due[0].due if self._due else inf) if self.lanes else None)


def _resume(waiter: Waiter, error: Exception | None) -> None:
    if waiter.timer:
        waiter.timer.cancel()
    if waiter.future.done():
        return
    if error:
        waiter.future.set_exception(error)
    elif waiter.state == GRANTED:
        waiter.future.set_result(None)
