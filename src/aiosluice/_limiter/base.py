"""What every limiter has: limits, a name, a store, and the way to wait for room in it."""

from __future__ import annotations

from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Sequence
from typing import Any

from .._core.errors import SluiceError
from .._core.events import Event, Hook, Kind
from .._core.limits import Limit, Rate, Slots, check_number
from .._core.runtime import log
from ..stores import MemoryStore, Store
from .local import Pace, pacer
from .messages import explain, never_fits, too_long
from .quotas import QuotaCache
from .scheduler import Scheduler
from .schedulers import memory_scheduler, scheduler_of
from .status import Status, report
from .units import Units
from .waiter import QueueLimit, TurnedAway


class BaseLimiter:
    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store,
        name: str,
        *,
        headroom: float,
        margin: float | None,
        pace: Pace | None,
        max_queue: int | None,
        on_event: Hook | None,
        server_scope: tuple[str, ...] | None = None,
    ) -> None:
        _check_options(limits, headroom, margin, max_queue, on_event)
        self._name, self._store, self._limits = name, store, _lowest(limits)
        self._headroom, self._max_queue, self._hook = headroom, max_queue, on_event
        self._local = () if pace is None else (pacer(pace, name),)
        self._server_scope = server_scope
        self._queue_limit = None if max_queue is None else QueueLimit(name, max_queue)
        self._units = Units(name, limits, () if server_scope is None else ("requests",))
        self._quotas = QuotaCache(
            store, name, self._limits, self._units.places, headroom, margin, server_scope
        )
        self._take = store.take if isinstance(store, MemoryStore) else None  # answers at once
        self._memory_scheduler = memory_scheduler(store) if isinstance(store, MemoryStore) else None

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        scheduler = self._scheduler(get_running_loop())
        return await report(scheduler, self._name, self._limits, self._server_scope)

    async def aclose(self) -> None:
        """Hand a shared store its last settlements, and disconnect if nobody else is using it."""
        await self._scheduler(get_running_loop()).flush()

    def __repr__(self) -> str:
        return f"<Limiter {self._name!r}: {'; '.join(map(str, self._limits))}>"

    def _scheduler(self, loop: AbstractEventLoop) -> Scheduler:
        return self._memory_scheduler or scheduler_of(self._store, loop)

    def _error(self, outcome: TurnedAway, max_wait: float | None) -> SluiceError:
        reason, reservation, denied, wait = outcome
        if reason == "never_fits":
            assert denied
            amount = reservation.reserved[denied.quota.unit]
            return never_fits(denied.quota, amount, denied.limit)
        if reason == "outage":
            why = f"{self._name} has refused or failed every call for a long time"
            return too_long(why, wait, max_wait)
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


def _check_options(
    limits: Sequence[Limit],
    headroom: float,
    margin: float | None,
    max_queue: int | None,
    on_event: Hook | None,
) -> None:
    for limit in limits:
        if not isinstance(limit, Rate | Slots):
            raise TypeError(f"limits must be Rate or Slots, not {type(limit).__name__}")
    check_number("headroom", headroom)
    if headroom >= 1:
        raise ValueError(f"headroom is a share of each limit, so below 1: {headroom}")
    for option, value in (("margin", margin), ("max_queue", max_queue)):
        if value is not None:
            check_number(option, value)
    if on_event is not None and not callable(on_event):
        raise TypeError("on_event must be a function that takes an Event")


def _lowest(limits: Sequence[Limit]) -> list[Limit]:
    """Limits that differ only in size share a meter, so only the lowest of them matters."""
    lowest: dict[object, Limit] = {}
    for limit in limits:
        kind = limit.unit, limit.per, limit.scope
        lowest[kind] = min(lowest.get(kind, limit), limit, key=lambda limit: limit.limit)
    return list(lowest.values())
