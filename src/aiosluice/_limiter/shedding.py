"""Who may go on waiting: `max_wait`, `max_queue`, and pauses that last too long."""

from __future__ import annotations

from collections import Counter
from math import inf
from typing import Literal

from .._core.runtime import log
from .messages import explain
from .waiter import LONGEST_PAUSE, Block, TurnedAway, Waiter

LONG_WAIT = 10.0  # worth a line in the log


class Shedding:
    def __init__(self) -> None:
        # Those allowed to wait under a queue limit, by budget and by whether in the background.
        self._waiting: Counter[tuple[str, bool]] = Counter()
        self._logged_at = -inf

    def check(self, waiter: Waiter, block: Block, now: float) -> TurnedAway | None:
        """Turn a blocked call away if it is sure to wait too long, or if too many wait already."""
        waiter.lane.block = block
        if waiter.max_wait is None:
            hopeless = block.ends - now > LONGEST_PAUSE and block.denied.cause == "server"
        else:
            left = waiter.deadline - now
            hopeless = left <= 0 or block.wait_for(waiter, now)[0] > left
        if hopeless:
            return turned_away(waiter, "max_wait", now)
        if (limit := waiter.queue_limit) and not waiter.allowed_to_wait:
            if self._waiting[limit.budget, waiter.lane.background] >= limit.most:
                return turned_away(waiter, "max_queue", now)
            self._waiting[limit.budget, waiter.lane.background] += 1
        waiter.allowed_to_wait = True
        return None

    def forget(self, waiter: Waiter) -> None:
        if (limit := waiter.queue_limit) and waiter.allowed_to_wait:
            self._waiting[limit.budget, waiter.lane.background] -= 1

    def log_if_long(self, waiter: Waiter, block: Block, now: float) -> float:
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


def turned_away(waiter: Waiter, reason: Literal["max_wait", "max_queue"], now: float) -> TurnedAway:
    if block := waiter.lane.block:
        return TurnedAway(reason, waiter.reservation, block.denied, block.wait_for(waiter, now)[1])
    return TurnedAway(reason, waiter.reservation, None, inf)
