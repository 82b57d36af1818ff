"""Who may go on waiting: `max_wait`, `max_queue`, long pauses, and calls that stop a loop."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Set
from math import inf

from .._core.quota import Quota
from .._core.runtime import log
from .messages import explain
from .queues import Queues
from .waiter import LONGEST_PAUSE, Block, Reason, TurnedAway, Waiter

LONG_WAIT = 10.0  # worth a line in the log
STUCK_AFTER = 60.0  # seconds, beyond any window that the call waits for


class Crowd:
    """The calls that wait under one `max_queue`, by tenant. A call's candidates count once."""

    def __init__(self) -> None:
        self.size = 0
        self._calls: dict[str | None, dict[Waiter, list[Waiter]]] = {}  # in order of joining
        self._tenants: defaultdict[int, dict[str | None, None]] = defaultdict(dict)  # by count
        self._most = 0  # that any tenant has

    def has(self, waiter: Waiter) -> bool:
        return waiter.call in self._calls.get(waiter.tenant, ())

    def add(self, waiter: Waiter) -> None:
        calls = self._calls.setdefault(waiter.tenant, {})
        if waiter.call not in calls:
            self._recount(waiter.tenant, len(calls), len(calls) + 1)
        calls.setdefault(waiter.call, []).append(waiter)

    def remove(self, waiter: Waiter) -> None:
        calls = self._calls[waiter.tenant]
        calls[waiter.call].remove(waiter)
        if not calls[waiter.call]:
            del calls[waiter.call]
            self._recount(waiter.tenant, len(calls) + 1, len(calls))
        if not calls:
            del self._calls[waiter.tenant]

    def to_displace(self, waiter: Waiter) -> list[Waiter]:
        """The newest call of the tenant with the most, if that is more than this one would have."""
        if self._most <= len(self._calls.get(waiter.tenant, ())) + 1:
            return []
        calls = self._calls[next(reversed(self._tenants[self._most]))]
        return list(next(reversed(calls.values())))

    def _recount(self, tenant: str | None, before: int, after: int) -> None:
        self.size += after - before
        if before:
            del self._tenants[before][tenant]
            if not self._tenants[before]:
                del self._tenants[before]
        if after:
            self._tenants[after][tenant] = None
        if after > self._most or self._most not in self._tenants:
            self._most = after


class Shedding:
    """A part of the scheduler, under its lock. `finish` takes one of its `waiters` out of line."""

    def __init__(
        self, waiters: Set[Waiter], queues: Queues, finish: Callable[[Waiter, TurnedAway], object]
    ) -> None:
        self.unchecked: deque[Waiter] = deque()  # those that joined with no block in their way
        self._waiters, self._queues, self._finish = waiters, queues, finish
        # Those allowed to wait under a queue limit, by budget and by whether in the background.
        self._crowds: defaultdict[tuple[str, bool], Crowd] = defaultdict(Crowd)
        self._logged_at = -inf

    def check(self, waiter: Waiter, now: float) -> bool:
        """Turn a blocked call away if it may not go on waiting. False if nothing blocks it."""
        if waiter not in self._waiters:
            return True
        if not (block := self._queues.block_on(waiter)):
            return False
        waiter.lane.block = block
        if waiter.max_wait is None:
            hopeless = block.ends - now > LONGEST_PAUSE and block.denied.cause == "server"
        else:
            left = waiter.deadline - now
            hopeless = left <= 0 or block.wait_for(waiter, now)[0] > left
        if hopeless:
            self._finish(waiter, turned_away(waiter, "max_wait", now))
        elif waiter.stops_a_loop and now >= _stuck_at(waiter, block):
            self._finish(waiter, turned_away(waiter, "stopped_loop", now))
        elif waiter.allowed_to_wait or not waiter.queue_limit or self._find_place(waiter, now):
            waiter.allowed_to_wait = True
        else:
            self._finish(waiter, turned_away(waiter, "max_queue", now))
        return True

    def check_new(self, now: float) -> None:
        """Check those that joined unblocked, up to the first that may yet be offered."""
        unchecked = self.unchecked
        while unchecked and (unchecked[0].allowed_to_wait or self.check(unchecked[0], now)):
            unchecked.popleft()

    def check_pause(self, quota: Quota, ends: float, now: float) -> None:
        """A new pause may make the wait too long for calls that were allowed to wait before."""
        if ends - now > LONGEST_PAUSE:  # too long even for those that have no deadline
            at_risk = self._queues.needing(quota)
        else:
            at_risk = self._queues.due_before(quota, ends)
        for waiter in at_risk:
            self.check(waiter, now)

    def _find_place(self, waiter: Waiter, now: float) -> bool:
        assert waiter.queue_limit
        crowd = self._crowds[waiter.queue_limit.budget, waiter.lane.background]
        if crowd.size >= waiter.queue_limit.most and not crowd.has(waiter):
            if not (displaced := crowd.to_displace(waiter)):
                return False
            for other in displaced:
                self._finish(other, turned_away(other, "max_queue", now))
        crowd.add(waiter)
        return True

    def forget(self, waiter: Waiter) -> None:
        if (limit := waiter.queue_limit) and waiter.allowed_to_wait:
            self._crowds[limit.budget, waiter.lane.background].remove(waiter)

    def watch(self, waiter: Waiter, block: Block, now: float) -> float:
        """Gives the time after which a denied waiter must be looked at again."""
        stuck_at = _stuck_at(waiter, block) if waiter.stops_a_loop else inf
        return min(self._log_if_long(waiter, block, now), stuck_at - now)

    def _log_if_long(self, waiter: Waiter, block: Block, now: float) -> float:
        """Log a long wait, once for each lane. Gives the time until this one becomes long."""
        if waiter.lane.logged:
            return inf
        (least, likely), waited = block.wait_for(waiter, now), now - waiter.since
        if waited + least < LONG_WAIT:
            return LONG_WAIT - waited
        waiter.lane.logged = True
        if abs(now - self._logged_at) >= 1:
            self._logged_at = now
            known = f"wait about {likely:.0f} s more"
            length = known if likely < inf else f"have waited {waited:.0f} s"
            log.warning("%s: calls %s", explain(block.denied), length)
        return inf


def _stuck_at(waiter: Waiter, block: Block) -> float:
    """When a call that has stopped a loop is taken to be waiting for that loop's own calls."""
    if waiter.max_wait is not None or block.denied.cause == "server":
        return inf
    return waiter.since + (block.denied.quota.per or 0) + STUCK_AFTER


def turned_away(waiter: Waiter, reason: Reason, now: float) -> TurnedAway:
    if block := waiter.lane.block:
        return TurnedAway(reason, waiter.reservation, block.denied, block.wait_for(waiter, now)[1])
    return TurnedAway(reason, waiter.reservation, None, inf)
