"""The limiter of an HTTP server's calls, which also follows what that server says."""

from __future__ import annotations

from asyncio import Future, get_running_loop
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from .._core.events import Kind
from .._core.feedback import Pause
from .._core.limits import Limit, Scope
from .._core.meter import MeterState
from .._core.quota import MeterId, Quota, Quotas, Reservation
from .._core.recent import Recent
from .._core.runtime import clock
from ..stores import MemoryStore, Store
from ..stores._base import Entry
from .base import BaseLimiter, LimiterOptions
from .grant import Grant
from .learner import Learner
from .local import CONNECTIONS, LocalLimit, give_back_all, take_all
from .messages import too_long
from .quotas import Server
from .scheduler import Scheduler
from .units import Units
from .waiter import LONGEST_PAUSE, Outcome, Price, QueueLimit, TurnedAway, Waiter

CROWD = 10  # waiting calls
QUICK, QUICK_SHARE = 0.25, 0.05  # a round trip that doubling can afford: seconds, and of a window


@dataclass(slots=True)
class Demand:
    """One way to admit a call."""

    reservation: Reservation
    local: Sequence[LocalLimit]
    queue_limit: QueueLimit | None
    price: Price | None


class ServerLimiter(BaseLimiter):
    """The door to this floor for HTTP calls."""

    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store,
        name: str,
        server: Server,
        options: LimiterOptions,
    ) -> None:
        units = ("requests", "tokens") if server.counts_tokens else ("requests",)
        super().__init__(limits, store, name, options, server, units)
        self.name, self.headroom, self._server = name, options.headroom, server
        self._learners: Recent[MeterId, Learner] = store.in_process((Learner, name), Recent)
        self.units: Units = self._units
        self.accepted_at = -inf  # when the last call that the server accepted was sent
        self._untried = not server.trust_windows  # no crowd has waited for a window yet
        self.has_hook = self._hook is not None
        self._local_and_connections = (*self._local, *CONNECTIONS.limits_for(name))
        self._waits: set[Future[Any]] = set()  # what `interrupt` ends

    def demand(
        self, scope: Scope, amounts: Sequence[float], price: Price | None, headroom: float | None
    ) -> Demand:
        """`price` gives the amounts anew whenever the demand is offered after a wait."""
        reservation = Reservation(self._quotas.get(scope), amounts, headroom)
        return Demand(reservation, self._local_and_connections, self._queue_limit, price)

    async def acquire(
        self, demands: Sequence[Demand], rank: int, max_wait: float | None, *, retry: bool = False
    ) -> Grant:
        """Wait for the first demand that fits. They may be of any limiters on the same store.

        A retry keeps its rank, and is not subject to `max_queue`.
        """
        loop = get_running_loop()
        scheduler, now = self._scheduler(loop), loop.time()
        if self._take_now(scheduler, demands[0], now):
            return Grant(
                scheduler, demands[0].reservation, demands[0].local, self._server.late_windows, now
            )
        future: Future[Outcome] = loop.create_future()
        waiters: list[Waiter] = []
        for demand in demands:
            limit = None if retry else demand.queue_limit
            waiter = Waiter(demand.reservation, demand.local, rank, max_wait, limit, future, now)
            waiter.price, waiter.siblings = demand.price, waiters if len(demands) > 1 else ()
            waiters.append(waiter)
        self._waits.add(future)
        try:
            scheduler.join(waiters[0])
            outcome = await future
        except BaseException:
            scheduler.leave(waiters[0])
            raise
        finally:
            self._waits.discard(future)
        if isinstance(outcome, TurnedAway):
            raise self._error(outcome, max_wait)
        granted = next(demand for demand in demands if demand.reservation is outcome)
        return Grant(scheduler, outcome, granted.local, self._server.late_windows, loop.time())

    def _take_now(self, scheduler: Scheduler, demand: Demand, now: float) -> bool:
        """Take a demand without queueing it, if the store can tell at once that it fits."""
        reservation, local = demand.reservation, demand.local
        if self._take is None:
            return False
        if scheduler.waiters:
            keys = (*reservation.quotas.keys, *[limit.quota.key for limit in local])
            if not scheduler.is_clear(keys):
                return False
        if take_all(local, now, scheduler.wake):
            return False
        if self._take(reservation, now):
            give_back_all(local)
            return False
        for limit in local:
            limit.confirm()
        return True

    def note_accepted(self, grant: Grant) -> Learner | None:
        """Gives the learner to tell, unless the declared limits have been right so far."""
        self.accepted_at = grant.sent_at
        if grant.is_marked:
            return self.learner(grant)
        if self._untried and grant.waiting >= CROWD:
            self._reopen_gently(grant)
        return self._learners.get(grant.server_id) if self._learners else None

    def _reopen_gently(self, grant: Grant) -> None:
        """Let the first crowd that waits for a window go by doubling, if replies are quick.

        A server that counts its refusals may not have room for a whole window at once.
        """
        self._untried = False
        window = min((quota.per for quota in grant.quotas.windows if quota.per), default=0)
        if grant.quotas.server and clock() - grant.sent_at < min(QUICK, QUICK_SHARE * window):
            grant.counts.update(grant.quotas.server, Pause(0))

    def learner(self, grant: Grant) -> Learner:
        learner = self._learners.get(grant.server_id)
        return learner or self._learners.add(grant.server_id, Learner(self._server.trust_windows))

    async def back_off(self, seconds: float, max_wait: float | None) -> None:
        """Sleep before a retry, unless the call may not wait that long."""
        if seconds > (LONGEST_PAUSE if max_wait is None else max_wait):
            raise too_long(f"{self.name} failed and must be given time", seconds, max_wait)
        loop = get_running_loop()
        self._waits.add(over := loop.create_future())
        timer = loop.call_later(seconds, lambda: None if over.done() else over.set_result(None))
        try:
            await over
        finally:
            timer.cancel()
            self._waits.discard(over)

    def interrupt(self, error: Callable[[], Exception]) -> None:
        """Fail this limiter's calls that wait or back off on the running loop."""
        for wait in list(self._waits):
            if not wait.done() and wait.get_loop() is get_running_loop():
                wait.set_exception(error())

    def emit(
        self, kind: Kind, model: str | None, amounts: Sequence[float] = (), **facts: Any
    ) -> None:
        self._emit(kind, model, amounts, **facts)

    # Jobs hold slots beyond any grant, as entries with names of their own.

    def quotas(self, scope: Scope) -> Quotas:
        return self._quotas.get(scope)

    def put(self, quota: Quota, entry: Entry) -> None:
        scheduler = self._scheduler(get_running_loop())
        scheduler.counts.put(quota, entry)
        if scheduler.waiters and not entry.amount:
            scheduler.wake((quota,))

    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        return await self._scheduler(get_running_loop()).counts.read(quotas)

    def read_now(self, quotas: Sequence[Quota]) -> list[MeterState] | None:
        """As `read`, for use in a `Price`. None if the store cannot answer at once."""
        return self._store.read_now(quotas) if isinstance(self._store, MemoryStore) else None
