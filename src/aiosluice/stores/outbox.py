"""What one event loop has yet to tell a shared store."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from itertools import count
from threading import RLock
from time import monotonic
from typing import NamedTuple

from .protocol import Change, MeterState, Need, Put, SharedStore, Ticket

Ask = Callable[[Sequence[str] | None, float], Awaitable[list[MeterState]]]


class Slip(NamedTuple):
    id: str
    offered_at: float


class Outbox:
    """A ledger that only notes what the store must be told. Changes to one entry merge."""

    def __init__(self, store: SharedStore, kick: Callable[[], None], ask: Ask) -> None:
        self.lock = RLock()
        self.changes: dict[Hashable, tuple[str, Change]] = {}
        self.leases: dict[tuple[str, str], Put] = {}  # pinned entries, to be renewed
        self._noted: dict[tuple[str, str], tuple[float, Put]] = {}  # job slots, and when put
        self._store, self._kick, self._ask = store, kick, ask
        self._prefix, self._serial = secrets.token_urlsafe(9), count()

    def slip(self, now: float) -> Slip:
        return Slip(f"{self._prefix}{next(self._serial):x}", now)

    def post(self, name: str, change: Change) -> None:
        key: Hashable = (name, change.id) if isinstance(change, Put) else object()
        if key in self.changes:
            old = self.changes[key][1]
            assert isinstance(old, Put) and isinstance(change, Put)
            change = Put(
                change.id,
                min(old.amount, change.amount),
                old.ttl if change.ttl is None else change.ttl,
                old.pinned and change.pinned,
                old.open and change.open,
                change.note,
            )
        self.changes[key] = name, change

    def lease(self, ticket: Ticket) -> None:
        for need in ticket.route.needs:
            if not need.span and (amount := ticket.taken[need.unit]):
                put = Put(ticket.entries.id, amount, self._store.ttl(need), True, need.refundable)
                self.leases[need.name, put.id] = put

    def renew(self, *, noted: bool = False) -> None:
        for (name, _), put in self.leases.items():
            self.post(name, put)
        for (name, _), (at, put) in self._noted.items() if noted else ():
            if monotonic() - at < (put.ttl or 0):
                self.post(name, put)

    def cancel(self, ticket: Ticket) -> None:
        """Undo a take that the store may or may not have granted."""
        for need in ticket.route.needs:
            self.post(need.name, Put(ticket.entries.id, 0, 0))

    def charge(self, ticket: Ticket, now: float) -> None:
        ticket.entries = self.slip(now)
        self._begin(ticket, margin=True, open=False)

    def stamp(self, ticket: Ticket, now: float, margin: bool) -> None:
        self._begin(ticket, margin=margin, open=True)

    def _begin(self, ticket: Ticket, *, margin: bool, open: bool) -> None:
        id = ticket.entries.id
        for need in ticket.route.rates:
            if ticket.taken[need.unit]:
                self.leases.pop((need.name, id), None)
                ttl = need.per + (need.margin if margin else 0)
                put = Put(id, ticket.amounts[need.unit], ttl, False, open and need.refundable)
                self.post(need.name, put)
        self._kick()

    def lower(self, ticket: Ticket, amounts: Sequence[float]) -> bool:
        higher = False
        for need in ticket.route.rates:
            before, amount = ticket.amounts[need.unit], amounts[need.unit]
            if amount < before:
                self.post(need.name, Put(ticket.entries.id, amount, None, True, True))
            higher |= amount > before
        self._kick()
        return higher

    def release(self, ticket: Ticket, needs: Iterable[Need]) -> None:
        id = ticket.entries.id
        for need in needs:
            if amount := ticket.taken[need.unit]:
                self.leases.pop((need.name, id), None)
                self.post(need.name, Put(id, amount, None, True) if need.per else Put(id, 0, 0))
        self._kick()

    def apply(self, need: Need, change: Change, now: float) -> None:
        if isinstance(change, Put):
            self._noted.pop((need.name, change.id), None)
            if change.amount:
                self._noted[need.name, change.id] = monotonic(), change
            if len(self._noted) > 1000:
                del self._noted[next(iter(self._noted))]
        self.post(need.name, change)
        self._kick()

    async def read(self, names: Sequence[str] | None) -> list[MeterState]:
        return await self._ask(names, self._store.patience)
