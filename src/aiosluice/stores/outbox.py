"""What one event loop has yet to tell a shared store."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from itertools import count
from threading import RLock
from time import monotonic
from typing import NamedTuple

from .protocol import Change, MeterState, Need, Put, SharedStore, Ticket, Visit

Ask = Callable[[Sequence[str], float], Awaitable[list[MeterState]]]
Scan = Callable[[str | None, Visit], Awaitable[None]]
Changes = dict[Hashable, tuple[str, Change]]  # a put is keyed by its meter and its id


class Slip(NamedTuple):
    id: str
    offered_at: float


class Outbox:
    """A ledger that only notes what the store must be told. Changes to one entry merge."""

    def __init__(self, store: SharedStore, kick: Callable[[], None], ask: Ask, scan: Scan) -> None:
        self.lock = RLock()
        self.changes: Changes = {}
        self.leases: dict[tuple[str, str], Put] = {}  # pinned entries, to be renewed
        self._noted: dict[tuple[str, str], tuple[float, Put]] = {}  # job slots, and when put
        self._births: dict[str, Hashable] = {}  # of meters, as the store last gave them
        self._store, self._kick, self._ask, self._scan = store, kick, ask, scan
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
                old.since if change.ttl is None else change.since,
            )
        self.changes[key] = name, change

    def lease(self, ticket: Ticket) -> None:
        for need in ticket.route.needs:
            if not need.span and (amount := ticket.taken[need.unit]):
                put = self._store.entry(ticket.entries.id, need, amount)
                self.leases[need.name, put.id] = put

    def renew(self) -> None:
        """Extend the leases, and touch the meters of job slots so that their loss is noticed."""
        for (name, _), put in self.leases.items():
            self.post(name, put)
        for name in {name for name, _ in self._job_slots()}:
            self.post(name, Put("absent", 0, None))

    def _job_slots(self) -> dict[tuple[str, str], Put]:
        """Those that have not lapsed, each with the time that it has left."""
        now = monotonic()
        return {
            key: put._replace(ttl=left)
            for key, (at, put) in self._noted.items()
            if (left := at + (put.ttl or 0) - now) > 0
        }

    def restore(self, births: Mapping[str, Hashable], sent: Changes) -> set[str]:
        """Write again what we hold in meters that have begun anew. Gives those that lacked any."""
        anew = {name for name, born in births.items() if self._births.get(name, born) != born}
        if len(self._births) > 2 * (len(self.leases) + len(self._noted)) + 1000:
            held = {name for name, _ in (*self.leases, *self._noted)}
            self._births = {name: born for name, born in self._births.items() if name in held}
        self._births.update(births)
        if not anew:
            return anew
        written = {key for key, (_, put) in sent.items() if isinstance(put, Put) and put.ttl}
        lacking = set()
        for (name, id), put in (self.leases | self._job_slots()).items():
            if name in anew and (name, id) not in written:
                self.post(name, put)
                lacking.add(name)
        return lacking

    def cancel(self, ticket: Ticket) -> None:
        """Undo a take that the store may or may not have granted."""
        for need in ticket.route.needs:
            self.post(need.name, Put(ticket.entries.id, 0, 0))

    def charge(self, ticket: Ticket, now: float) -> None:
        ticket.entries = self.slip(now)
        self.begin(ticket, open=False)

    def stamp(self, ticket: Ticket, now: float, margin: bool) -> None:
        self.begin(ticket, margin=margin)

    def begin(
        self, ticket: Ticket, *, margin: bool = True, open: bool = True, since: float = 0
    ) -> None:
        """Begin a ticket's windows at `since` on the store's clock, or when the store hears."""
        id = ticket.entries.id
        for need in ticket.route.rates:
            if ticket.taken[need.unit]:
                self.leases.pop((need.name, id), None)
                ttl = need.per + (need.margin if margin else 0)
                amount = ticket.amounts[need.unit]
                put = Put(id, amount, ttl, False, open and need.refundable, since=since)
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

    async def read(self, names: Sequence[str]) -> list[MeterState]:
        return await self._ask(names, self._store.patience)

    async def scan(self, budget: str | None, visit: Visit) -> None:
        await self._scan(budget, visit)
