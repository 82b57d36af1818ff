"""The records that the scheduler keeps: who waits, and what holds them back."""

from __future__ import annotations

from asyncio import Future, TimerHandle
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any, Literal, NamedTuple

from .._core.limits import Scope
from .._core.quota import Denied, Quota, Quotas, Reservation
from .._core.runtime import running_loop
from .contests import Charge, TenantLine
from .local import LocalLimit
from .starvation import Claim, Starvation

LONGEST_PAUSE = 900.0  # to wait out a longer order from the server, a call must set `max_wait`

Price = Callable[[], Sequence[float]]
Reason = Literal["never_fits", "max_wait", "max_queue", "outage", "stopped_loop"]

next_rank = count(1).__next__  # the order of arrival
FRONT = next_rank()  # ahead of every other call, whichever its tenant


class TurnedAway(NamedTuple):
    """Why a call was not admitted. The limiter puts it into words."""

    reason: Reason
    reservation: Reservation
    denied: Denied | None  # None if the store has not answered
    wait: float  # the likely wait that was left


Admission = Reservation | TurnedAway


class QueueLimit(NamedTuple):
    """`max_queue`: how many calls of one budget may wait. Background calls are counted apart."""

    budget: str
    most: int


@dataclass(slots=True)
class Terms:
    """What a limiter tells the scheduler. All the quotas of one set of its limits share one."""

    weights: Mapping[str, float]
    headroom: float
    renew: Callable[[Scope], Quotas] | None = None  # set once these limits have been replaced


class Waiter:
    """A reservation in line. Lower ranks go first, and background calls after all others.

    A call that may go to any of several targets has a waiter for each, its `candidates`. The first
    to be granted takes the rest out of line.
    """

    __slots__ = (
        "allowed_to_wait",
        "arrival",
        "block",
        "candidates",
        "charge",
        "claim",
        "deadline",
        "future",
        "granted",
        "lane",
        "line",
        "local",
        "max_wait",
        "order",
        "place",
        "price",
        "queue_limit",
        "rank",
        "reservation",
        "since",
        "starvation",
        "stops_a_loop",
        "timer",
    )

    # These are set when it is queued.
    arrival: int  # made of its rank; no two waiters have the same
    order: int  # its arrival, plus the offset that `tenants.py` gives a tenant's call
    lane: Lane
    place: int  # how many are known to have joined its lane ahead of it

    def __init__(
        self,
        reservation: Reservation,
        local: Sequence[LocalLimit],
        rank: int,
        max_wait: float | None,
        queue_limit: QueueLimit | None,
        future: Future[Admission],
        now: float,
    ) -> None:
        self.reservation = reservation
        self.local = local  # the limits that it needs in this process, beside the store's
        self.rank = rank
        self.max_wait = max_wait
        self.queue_limit = queue_limit
        self.future = future
        self.since = now
        self.deadline = inf if max_wait is None else now + max_wait
        self.price: Price | None = None  # gives its amounts anew just before each offer
        self.candidates: list[Waiter] | None = None  # itself included; None if it is alone
        self.line: TenantLine | None = None  # set while it is ordered among tenants
        self.charge: Charge | None = None
        self.allowed_to_wait = False  # it has been found unable to go at once, and not shed
        self.granted = False
        self.stops_a_loop = False  # it is a blocking call that was made from inside an event loop
        self.timer: TimerHandle | None = None  # for `max_wait`
        self.block: Block | None = None  # the last one that its own denial caused
        self.starvation: Starvation | None = None  # from its first denial on
        self.claim: Claim | None = None  # room that later calls must leave for it

    @property
    def tenant(self) -> str | None:
        return self.reservation.quotas.tenant

    @property
    def call(self) -> Waiter:
        """Stands for the call: the same for all of its candidates."""
        return self.candidates[0] if self.candidates else self

    def with_candidates(self) -> Sequence[Waiter]:
        """All the waiters of its call."""
        return self.candidates or (self,)

    def quotas(self) -> tuple[Quota, ...]:
        """Those that it needs, and so may have to wait for."""
        needed = (*self.reservation.wanted(), *[limit.quota for limit in self.local])
        return (*needed, self.line.quota) if self.line else needed

    def keys(self) -> tuple[Hashable, ...]:
        """The keys of its quotas."""
        if self.local or self.line or 0 in self.reservation.reserved:
            return tuple([quota.key for quota in self.quotas()])
        return self.reservation.quotas.keys

    def reprice(self) -> Exception | None:
        """Gives any error of a provider's own pricing, which is for the call to raise."""
        assert self.price
        try:
            self.reservation.reserved = self.reservation.counted = self.price()
        except Exception as error:
            return error
        return None

    def note_denial(self, denied: Denied, now: float) -> Claim | None:
        """Gives the claim that it should have from now on."""
        if self.starvation is None:
            self.starvation = Starvation(denied, now)
            return None
        return self.starvation.note(denied, self.reservation, now)

    def wait_again(self) -> None:
        """Forget any grant that was taken back. Like a retry, it is not subject to `max_queue`."""
        self.reservation.counted, self.charge = self.reservation.reserved, None
        self.queue_limit = None

    def resume(self, outcome: Admission | Exception | None) -> bool:
        """Stop its timer and give the call any outcome. True only if that was done at once."""
        future = self.future
        if (loop := future.get_loop()) is not running_loop():
            with suppress(RuntimeError):  # its loop has closed
                if outcome is not None:
                    loop.call_soon_threadsafe(self.resume, outcome)
                elif self.timer:
                    loop.call_soon_threadsafe(self.timer.cancel)
            return False
        if self.timer:
            self.timer.cancel()
        if outcome is None or future.done():
            return False
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
        return True


class Lane:
    """Counts the waiters that need exactly the same quotas, and so are served in order."""

    __slots__ = (
        "background",
        "block",
        "joined",
        "keys",
        "last",
        "left",
        "logged",
        "paused_until",
        "queue",
    )

    last: Waiter  # the latest to arrive
    queue: Any  # where they wait, which only `Queues` looks at

    def __init__(self, keys: tuple[Hashable, ...], background: bool) -> None:
        self.keys, self.background = keys, background
        self.joined = self.left = 0
        self.block: Block | None = None  # the last one that held it back
        self.paused_until = -inf  # the end of the latest pause that its waiters were checked for
        self.logged = False


class Block:
    """A denial, which holds back the denied waiter and every later one for the same quota."""

    __slots__ = ("denied", "ends", "order", "since")

    def __init__(self, denied: Denied, order: int, now: float) -> None:
        self.denied, self.order, self.since = denied, order, now
        self.ends = now + denied.least_wait  # at the earliest

    def wait_for(self, waiter: Waiter, now: float) -> tuple[float, float]:
        """A waiter's least wait and its likely one, if those ahead in its lane are its size."""
        denied, quota = self.denied, self.denied.quota
        least, likely = max(0, self.ends - now), max(0, self.since + denied.wait - now)
        if quota.per is None:  # nobody knows when a slot will be freed
            return least, inf if denied.cause == "count" else likely
        ahead = 0 if waiter.order == self.order else max(0, waiter.place - waiter.lane.left)
        amount = waiter.reservation.reserved[quota.index]
        if quota.burst:
            turn = quota.per / denied.limit
            certain = 0 if quota.index else ahead * min(1, amount) * turn  # nothing is refunded
            return least + certain, max(least, likely) + ahead * amount * turn
        if denied.cause == "count" and not quota.refundable:
            least += quota.per * (ahead * min(1, amount) // denied.limit)
        return least, max(least, likely + quota.per * (ahead * amount // denied.limit))
