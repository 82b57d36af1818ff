"""What this process has yet to tell a shared store, and what it holds there."""

from __future__ import annotations

import secrets
from asyncio import AbstractEventLoop
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import count
from threading import RLock
from time import monotonic
from typing import NamedTuple, Protocol

from .._core.feedback import Update
from .._core.meter import MeterState
from .._core.quota import Quota, Quotas, Reservation
from .._core.runtime import fork_aware
from ._base import Counts, Entry, SharedStore, Visit

Changes = dict[Hashable, tuple[str, Entry | Update]]  # an entry is keyed by its meter and its id

MOST_NAMED = 1000  # entries, such as job slots, that are written again if the store loses them


class EntryId(NamedTuple):
    """A reservation's `entries` in a shared store: one id serves for all its meters."""

    id: str
    first_offered: float


class Carrier(Protocol):
    """The batchers, as their outbox sees them."""

    def wake(self) -> None: ...

    async def read(self, names: Sequence[str]) -> list[MeterState]: ...

    async def scan(self, budget: str | None, visit: Visit) -> None: ...


class Outbox(Counts):
    """Notes each change and returns at once. Changes to one entry merge while they wait."""

    def __init__(self, store: SharedStore, carrier: Carrier) -> None:
        self._store, self._carrier, self.wake = store, carrier, carrier.wake
        self.lock = RLock()  # the one lock of the store's batchers and scheduler, too
        self._changes: Changes = {}
        # Pinned entries, which are renewed for as long as their callers' loops are open.
        self._leases: dict[tuple[str, str], tuple[Entry, AbstractEventLoop]] = {}
        self._named: dict[tuple[str, str], tuple[float, Entry]] = {}  # from `put`, with the time
        self._generations: dict[str, Hashable] = {}  # of meters, as the store last gave them
        self._prefix, self._serial = secrets.token_urlsafe(9), count()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self.lock = RLock()

    # What the limiter calls.

    def start(self, reservation: Reservation, add_margin: bool, since: float = 0) -> None:
        """`since` is a past time on the store's clock. By default, it is when the store hears."""
        self._start(reservation, add_margin=add_margin, open=True, since=since)

    def charge(self, quotas: Quotas, amounts: Sequence[float]) -> Reservation:
        reservation = Reservation(quotas, amounts, None)
        reservation.entries = self.new_id(0)
        self._start(reservation, add_margin=True, open=False, since=0)
        return reservation

    def _start(
        self, reservation: Reservation, *, add_margin: bool, open: bool, since: float
    ) -> None:
        id = reservation.entries.id
        with self.lock:
            for quota in reservation.wanted():
                if quota.per and not quota.burst:
                    self._leases.pop((quota.meter, id), None)
                    amount = reservation.counted[quota.index]
                    ttl = quota.per + (quota.margin if add_margin else 0)
                    entry = Entry(id, amount, ttl, False, open and quota.refundable, since=since)
                    self._post(quota.meter, entry)
        self.wake()

    def _lower(self, reservation: Reservation, amounts: Sequence[float]) -> bool:
        higher = False
        with self.lock:
            for quota in reservation.quotas.windows:
                before, amount = reservation.counted[quota.index], amounts[quota.index]
                if amount < before:
                    self._post(quota.meter, Entry(reservation.entries.id, amount, None, True, True))
                higher |= amount > before
        self.wake()
        return higher

    def release(self, reservation: Reservation, quotas: Iterable[Quota]) -> None:
        id = reservation.entries.id
        with self.lock:
            for quota in quotas:
                if amount := reservation.reserved[quota.index]:
                    self._leases.pop((quota.meter, id), None)
                    is_slot = quota.per is None
                    entry = Entry(id, 0, 0) if is_slot else Entry(id, amount, None, True)
                    self._post(quota.meter, entry)
        self.wake()

    def cancel(self, reservation: Reservation) -> None:
        self._settle_buckets(reservation, [0] * len(reservation.reserved))
        self.undo(reservation)

    def undo(self, reservation: Reservation) -> None:
        """Remove the entries of a take that the store may or may not have granted.

        The next take has a new id, so that a removal which is sent twice cannot reach it.
        """
        id, first_offered = reservation.entries
        reservation.entries = self.new_id(first_offered)
        self.erase(id, reservation.quotas)

    def erase(self, id: str, quotas: Quotas) -> None:
        with self.lock:
            for quota in quotas.with_entries:
                self._leases.pop((quota.meter, id), None)
                self._post(quota.meter, Entry(id, 0, 0))
        self.wake()

    def update(self, quota: Quota, update: Update) -> None:
        with self.lock:
            self._post(quota.meter, update)
        self.wake()

    def put(self, quota: Quota, entry: Entry) -> None:
        with self.lock:
            self._named.pop((quota.meter, entry.id), None)
            if entry.amount:
                self._named[quota.meter, entry.id] = monotonic(), entry
            if len(self._named) > MOST_NAMED:
                del self._named[next(iter(self._named))]
            self._post(quota.meter, entry)
        self.wake()

    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        return await self._carrier.read([quota.meter for quota in quotas])

    async def scan(self, budget: str | None, visit: Visit) -> None:
        await self._carrier.scan(budget, visit)

    # What the batcher calls.

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    def new_id(self, now: float) -> EntryId:
        return EntryId(f"{self._prefix}{next(self._serial):x}", now)

    def collect(self) -> Changes:
        with self.lock:
            changes, self._changes = self._changes, {}
        return changes

    def put_back(self, changes: Changes) -> None:
        """These may not have reached the store. They go again, before those made since."""
        with self.lock:
            newer, self._changes = self._changes, changes
            for name, change in newer.values():
                self._post(name, change)

    def lease(self, reservation: Reservation, loop: AbstractEventLoop) -> None:
        """Keep a new grant's pinned entries alive."""
        id = reservation.entries.id
        with self.lock:
            for quota in reservation.wanted():
                if quota.lifetime is None and not quota.burst:
                    amount = reservation.reserved[quota.index]
                    self._leases[quota.meter, id] = self._store.entry(id, quota, amount), loop

    def renew(self) -> None:
        """Extend the leases, and touch the meters of named entries so that a loss is noticed."""
        with self.lock:
            for (name, id), (entry, loop) in list(self._leases.items()):
                if loop.is_closed():
                    self._leases.pop((name, id), None)
                else:
                    self._post(name, entry)
            for name in {name for name, _ in self._named_entries()}:
                self._post(name, Entry("absent", 0, None))

    def restore(self, generations: Mapping[str, Hashable], sent: Changes) -> set[str]:
        """Write again what we hold in meters that have begun anew. Gives those that lacked any."""
        with self.lock:
            known = self._generations
            anew = {name for name, new in generations.items() if known.get(name, new) != new}
            if len(known) > 2 * (len(self._leases) + len(self._named)) + 1000:
                held = {name for name, _ in (*self._leases, *self._named)}
                self._generations = {name: known[name] for name in held & known.keys()}
            self._generations.update(generations)
            if not anew:
                return anew
            written = {key for key, (_, c) in sent.items() if isinstance(c, Entry) and c.ttl}
            lacking = set()
            leases = {key: entry for key, (entry, _) in self._leases.items()}
            for (name, id), entry in (leases | self._named_entries()).items():
                if name in anew and (name, id) not in written:
                    self._post(name, entry)
                    lacking.add(name)
            return lacking

    def _named_entries(self) -> dict[tuple[str, str], Entry]:
        """Those that have not expired, each with the time that it has left."""
        now = monotonic()
        return {
            key: entry._replace(ttl=left)
            for key, (at, entry) in self._named.items()
            if (left := at + (entry.ttl or 0) - now) > 0
        }

    def _post(self, name: str, change: Entry | Update) -> None:
        key: Hashable = (name, change.id) if isinstance(change, Entry) else object()
        if key in self._changes:
            old = self._changes[key][1]
            assert isinstance(old, Entry) and isinstance(change, Entry)
            timed = old if change.ttl is None else change
            change = Entry(
                change.id,
                min(old.amount, change.amount),
                timed.ttl,
                old.pinned and change.pinned,
                old.open and change.open,
                change.note,
                timed.since,
            )
        self._changes[key] = name, change
