"""A meter that keeps its entries in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import inf
from types import MappingProxyType
from typing import NamedTuple

from .._core.meter import EPSILON, Meter, MeterState
from .._core.quota import Denied, MeterId, Quota
from ._base import Entry


class Cell:
    """The entries that expire at one instant."""

    __slots__ = ("amount", "expires", "next")

    def __init__(self, expires: float) -> None:
        self.expires = expires  # -inf once it has left its window
        self.amount = 0.0
        self.next: Cell | None = None


_NEVER = -inf  # one object for all meters
_NO_CELL = Cell(_NEVER)
_Named = tuple[float, float, str]  # expiry, amount, note
_NO_NAMES: Mapping[str, _Named] = MappingProxyType({})


class KeptRoom(NamedTuple):
    """A starving call's claim on one meter."""

    order: float  # the call's place in line
    amount: float
    until: float


class MemoryMeter(Meter):
    """Invariant: `used` is `pinned`, plus the amounts in the cells and in `named`.

    The cells are linked in order of expiry, as an empty deque would be most of a small meter.
    """

    __slots__ = ("__weakref__", "claim", "id", "named", "newest", "oldest", "short_walks_until")

    def __init__(self, id: MeterId) -> None:
        super().__init__(id.per)
        self.id = id
        self.oldest: Cell | None = None
        self.newest = _NO_CELL
        self.named = _NO_NAMES  # by the entry's id
        # Of the earliest call that has one. It binds only later calls: an earlier one that it
        # denied would block the claim's own call, and neither could ever go.
        self.claim: KeptRoom | None = None
        self.short_walks_until = _NEVER

    def without_running_calls(self) -> MemoryMeter:
        copy = MemoryMeter(self.id)
        copy.learned, copy.peak, copy.peak_until = self.learned, self.peak, self.peak_until
        copy.named, copy.bucket = self.named, self.bucket
        copy.used = sum(amount for _, amount, _ in self.named.values())
        for cell in self._cells():
            copy.add_cell(cell.expires, -inf).amount = cell.amount
            copy.used += cell.amount
        return copy

    def put(self, entry: Entry, now: float) -> None:
        assert entry.ttl is not None
        before = self.named.get(entry.id)
        amount = min(entry.amount, before[1]) if before else entry.amount
        self.used += amount - (before[1] if before else 0)
        named = self.named = self.named if isinstance(self.named, dict) else {}
        named[entry.id] = now + entry.ttl, amount, entry.note

    def add_cell(self, expires: float, now: float) -> Cell:
        self._drop_expired(now)
        cell = Cell(expires)
        if self.oldest is None:
            self.oldest = cell
        else:
            self.newest.next = cell
        self.newest = cell
        return cell

    def keep(self, amount: float, seconds: float, now: float) -> None:
        if now + seconds > self.newest.expires:
            self.add_cell(now + seconds, now)
        self.newest.amount += amount
        self.used += amount

    def _cells(self) -> Iterator[Cell]:
        cell = self.oldest
        while cell:
            yield cell
            cell = cell.next

    def _drop_expired(self, now: float) -> None:
        while (cell := self.oldest) and cell.expires <= now:
            self.used -= cell.amount
            self.oldest, cell.next, cell.expires = cell.next, None, -inf

    def expire(self, now: float) -> None:
        if self.oldest and self.oldest.expires <= now:
            self._drop_expired(now)
        if self.named:
            if expired := [entry[1] for entry in self.named.values() if entry[0] <= now]:
                self.used -= sum(expired)
                self.named = {id: entry for id, entry in self.named.items() if entry[0] > now}
        elif self.oldest is None:  # nothing to add up, so shed any rounding
            self.used = self.pinned = self.pinned if self.pinned > EPSILON else 0.0
        if self.claim and self.claim.until <= now:
            self.claim = None
        self.forget_if_old(now)

    def is_idle(self, now: float) -> bool:
        self.expire(now)
        return not (self.oldest or self.named or now < self.needed_until())

    def check_in_line(
        self, quota: Quota, amount: float, headroom: float | None, now: float, order: float
    ) -> Denied | None:
        """As `check`, for a call that must leave the room that an earlier one has claimed."""
        claim = self.claim
        if claim is None or order <= claim.order:
            return self.check(quota, amount, headroom, now)
        denied = self.check(quota, amount, headroom, now, claim.amount)
        if denied and denied.wait > claim.until - now:
            return denied._replace(wait=max(denied.least_wait, claim.until - now))
        return denied

    def time_to_free(self, amount: float, now: float) -> float:
        if self.per is None and self.oldest is None:
            return min((entry[0] for entry in self.named.values() if entry[1]), default=inf) - now
        # A long walk is followed by short ones for a while, which may give too early a time.
        most = inf if now >= self.short_walks_until else 32
        for steps, cell in enumerate(self._cells()):
            amount -= cell.amount
            if amount <= EPSILON or steps == most:
                if steps > 1000:
                    self.short_walks_until = now + steps * 1e-5
                return cell.expires - now
        return self.per or inf

    def state(self, id: MeterId, now: float) -> MeterState:
        self.expire(now)
        state = super().state(id, now)
        state.notes = {name: (amount, note) for name, (_, amount, note) in self.named.items()}
        return state
