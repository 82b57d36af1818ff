"""What every limiter has: limits, a name, a store, and the way to wait for room in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from .._core.errors import SluiceError
from .._core.events import Event, Hook, Kind
from .._core.limits import Limit, Rate, Scope, Slots, check_number
from .._core.quota import Quotas
from .._core.runtime import log
from ..stores import MemoryStore, Store
from .local import Pace, pacer
from .messages import explain, never_fits, stopped_loop, too_long
from .quotas import QuotaCache, Server
from .scheduler import Scheduler
from .schedulers import scheduler_of
from .status import Status, report
from .units import Units
from .waiter import QueueLimit, Terms, TurnedAway


@dataclass(frozen=True)
class LimiterOptions:
    """Those that limiters, sessions and transports all take. `Limiter` describes them."""

    headroom: float = 0.2
    margin: float | None = None
    pace: Pace | None = None
    max_queue: int | None = None
    on_event: Hook | None = None
    weights: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        check_number("headroom", self.headroom)
        if self.headroom >= 1:
            raise ValueError(f"headroom is a share of each limit, so below 1: {self.headroom}")
        for option, value in (("margin", self.margin), ("max_queue", self.max_queue)):
            if value is not None:
                check_number(option, value)
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError("on_event must be a function that takes an Event")
        if not isinstance(self.weights, Mapping | None):
            raise TypeError("weights must map tenants to numbers, as in {'gold': 2}")
        for tenant, weight in (self.weights or {}).items():
            if not isinstance(tenant, str):
                raise TypeError(f"a tenant in weights must be text: {tenant!r}")
            check_number(f"the weight of {tenant!r}", weight, zero=False)
            if not 1e-9 <= weight <= 1e9:
                raise ValueError(f"the weight of {tenant!r} must be from 1e-9 to 1e9: {weight}")
        weights = {tenant: float(weight) for tenant, weight in (self.weights or {}).items()}
        object.__setattr__(self, "weights", weights)


class BaseLimiter:
    """`own` are limits of the user's beside a server's `limits`."""

    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store,
        name: str,
        options: LimiterOptions,
        server: Server | None = None,
        server_units: Sequence[str] = (),
        own: Sequence[Limit] = (),
    ) -> None:
        check_limits((*limits, *own))
        pace, max_queue = options.pace, options.max_queue
        self._name, self._store, self._options, self._server_kind = name, store, options, server
        self._headroom, self._max_queue, self._hook = options.headroom, max_queue, options.on_event
        self._local = () if pace is None else (pacer(pace, name),)
        self._server_scope = server.scope if server else None
        self._queue_limit = None if max_queue is None else QueueLimit(name, max_queue)
        self._units = Units(name, (*limits, *own), server_units)
        self._apply(limits, own)
        self._take = store.take if isinstance(store, MemoryStore) else None  # answers at once
        self._memory_scheduler = scheduler_of(store) if isinstance(store, MemoryStore) else None

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        return await report(self._store, self._name, self._limits, self._server_scope)

    async def aclose(self) -> None:
        """Hand a shared store its last settlements, and disconnect if nobody else is using it."""
        await self._scheduler().flush()

    def __repr__(self) -> str:
        return f"<Limiter {self._name!r}: {'; '.join(map(str, self._limits))}>"

    def _apply(self, limits: Sequence[Limit], own: Sequence[Limit]) -> None:
        options, capped = self._options, set(map(_kind, own))
        theirs = {_kind(limit) for limit in limits if "tenant" not in limit.scope}
        self._limits = [  # the server's own figure must not raise a limit above the user's
            replace(limit, assumed=False) if _kind(limit) in capped else limit
            for limit in _lowest((*limits, *own))
        ]
        self._quotas = QuotaCache(
            self._store,
            self._name,
            self._limits,
            [limit for limit in self._limits if _kind(limit) not in theirs],
            self._units.places,
            Terms(options.weights or {}, options.headroom),
            options.margin,
            self._server_kind,
        )

    def _change_limits(self, limits: Sequence[Limit], own: Sequence[Limit] = ()) -> None:
        check_limits((*limits, *own))
        self._units.follow((*limits, *own))
        old = self._quotas.terms
        self._apply(limits, own)
        old.renew = self._current_quotas
        self._scheduler().follow(old)

    def _current_quotas(self, scope: Scope) -> Quotas:
        return self._quotas.get(scope)

    def _scheduler(self) -> Scheduler:
        return self._memory_scheduler or scheduler_of(self._store)

    def _error(self, outcome: TurnedAway, max_wait: float | None) -> SluiceError:
        reason, reservation, denied, wait = outcome
        if reason == "never_fits":
            assert denied
            amount = reservation.reserved[denied.quota.index]
            return never_fits(denied.quota, amount, denied.limit)
        if reason == "outage":
            why = f"{self._name} has refused or failed every call for a long time"
            return too_long(why, wait, max_wait)
        if reason == "stopped_loop":
            return stopped_loop(explain(denied))
        full = self._max_queue if reason == "max_queue" else None
        return too_long(explain(denied), wait, max_wait, max_queue=full)

    def _emit(
        self, kind: Kind, model: str | None, amounts: Sequence[float] = (), **facts: Any
    ) -> None:
        if self._hook:
            try:
                self._hook(Event(kind, self._name, model, self._units.by_name(amounts), **facts))
            except Exception:
                log.exception("The on_event hook failed; the call goes on")


def check_limits(limits: Sequence[Limit]) -> None:
    for limit in limits:
        if not isinstance(limit, Rate | Slots):
            raise TypeError(f"limits must be Rate or Slots, not {type(limit).__name__}")


def _kind(limit: Limit) -> object:
    return limit.unit, limit.per, limit.scope, limit.burst is None


def _lowest(limits: Sequence[Limit]) -> list[Limit]:
    """Limits that differ only in size share a meter, so only the lowest of them matters."""
    lowest: dict[object, Limit] = {}
    for limit in limits:
        kind = _kind(limit)
        lower = min(lowest.get(kind, limit), limit, key=lambda limit: limit.limit)
        if isinstance(lower, Rate) and limit.burst:
            lower = replace(lower, burst=min(limit.burst, lowest.get(kind, limit).burst or inf))
        lowest[kind] = lower
    return list(lowest.values())
