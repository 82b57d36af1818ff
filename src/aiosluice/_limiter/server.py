"""The limiter of an HTTP server's calls, which also follows what that server says."""

from __future__ import annotations

from asyncio import Future, get_running_loop
from collections.abc import Callable, Hashable, Sequence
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
from .waiter import LONGEST_PAUSE, Admission, Price, QueueLimit, TurnedAway, Waiter

CROWD = 10  # waiting calls
QUICK, QUICK_SHARE = 0.25, 0.05  # a round trip that doubling can afford: seconds, and of a window


@dataclass(slots=True)
class Demand:
    """One way to admit a call."""

    reservation: Reservation
    local: Sequence[LocalLimit]
    queue_limit: QueueLimit | None
    price: Price | None

    def keys(self) -> tuple[Hashable, ...]:
        """The keys of its quotas."""
        return (*self.reservation.quotas.keys, *[limit.quota.key for limit in self.local])


class ServerLimiter(BaseLimiter):
    """The door to this floor for HTTP calls."""

    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store,
        name: str,
        server: Server,
        options: LimiterOptions,
        own: Sequence[Limit] = (),
    ) -> None:
        units = ("requests", "tokens") if server.counts_tokens else ("requests",)
        super().__init__(limits, store, name, options, server, units, own)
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

    def set_limits(self, limits: Sequence[Limit], own: Sequence[Limit]) -> None:
        self._change_limits(limits, own)

    async def acquire(
        self, demand: Demand, rank: int, max_wait: float | None, *, retry: bool = False
    ) -> Grant:
        """Wait until the demand fits. A retry keeps its rank, and is not subject to `max_queue`."""
        if grant := self.take_now(demand):
            return grant
        waiter = self.waiter(demand, rank, max_wait, retry)
        try:
            self.scheduler().join(waiter)
            await waiter.future
            grant = self.grant_of(waiter)
            return grant
        finally:
            self.end_wait(waiter, has_grant=grant is not None)

    # The steps of `acquire`, which `race.py` takes for several demands at once.

    def scheduler(self) -> Scheduler:
        return self._scheduler()

    def take_now(self, demand: Demand) -> Grant | None:
        """Take a demand without queueing it, if the store can tell at once that it fits."""
        reservation, local, scheduler = demand.reservation, demand.local, self._memory_scheduler
        if self._take is None or scheduler is None:
            return None
        if scheduler.waiters and not scheduler.is_clear(self.name, demand.keys()):
            return None
        now = get_running_loop().time()
        is_tenants = reservation.quotas.tenant is not None
        if is_tenants and scheduler.is_scarce(self.name, now):
            return None
        if take_all(local, now, scheduler.wake):
            return None
        if self._take(reservation, now):
            give_back_all(local)
            return None
        for limit in local:
            limit.confirm()
        charge = scheduler.note_use(reservation, now) if is_tenants else None
        return Grant(scheduler, reservation, local, self._server.late_windows, now, charge)

    def waiter(self, demand: Demand, rank: int, max_wait: float | None, retry: bool) -> Waiter:
        """A waiter that has yet to join the scheduler. `end_wait` must follow."""
        loop, limit = get_running_loop(), None if retry else demand.queue_limit
        future: Future[Admission] = loop.create_future()
        waiter = Waiter(
            demand.reservation, demand.local, rank, max_wait, limit, future, loop.time()
        )
        waiter.price = demand.price
        self._waits.add(future)
        return waiter

    def grant_of(self, waiter: Waiter) -> Grant:
        """The grant of a waiter whose future is done. Raises if it was turned away."""
        outcome = waiter.future.result()
        if isinstance(outcome, TurnedAway):
            raise self._error(outcome, waiter.max_wait)
        late = self._server.late_windows
        return Grant(self.scheduler(), outcome, waiter.local, late, clock(), waiter.charge)

    def end_wait(self, waiter: Waiter, *, has_grant: bool) -> None:
        self._waits.discard(waiter.future)
        if not has_grant:
            self._scheduler().leave(waiter)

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
        window = min((quota.per for quota in grant.quotas.server_windows if quota.per), default=0)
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
        scheduler = self._scheduler()
        scheduler.counts.put(quota, entry)
        if scheduler.waiters and not entry.amount:
            scheduler.wake((quota,))

    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        return await self._scheduler().counts.read(quotas)

    def read_now(self, quotas: Sequence[Quota]) -> list[MeterState] | None:
        """As `read`, for use in a `Price`. None if the store cannot answer at once."""
        return self._store.read_now(quotas) if isinstance(self._store, MemoryStore) else None
