"""A meter that keeps its entries in memory."""

from __future__ import annotations

from collections import deque
from math import inf
from typing import NamedTuple

from .._core.meter import EPSILON, Meter, MeterState
from .._core.quota import Denied, MeterId, Quota
from ._base import Entry


class Cell:
    """The entries that expire at one instant."""

    __slots__ = ("amount", "expires")

    def __init__(self, expires: float) -> None:
        self.expires = expires  # -inf once it has left its window
        self.amount = 0.0


_NO_CELL = Cell(-inf)


class KeptRoom(NamedTuple):
    """A starving call's claim on one meter."""

    order: float  # the call's place in line
    amount: float
    until: float


class MemoryMeter(Meter):
    """Invariant: `used` is `pinned`, plus the amounts in `cells` and in `named`."""

    __slots__ = ("__weakref__", "cells", "claim", "named", "newest", "short_walks_until")

    def __init__(self, per: float | None) -> None:
        super().__init__(per)
        self.cells: deque[Cell] = deque()  # in order of expiry
        self.newest = _NO_CELL
        self.named: dict[str, tuple[float, float, str]] = {}  # by id: expiry, amount, note
        # Of the earliest call that has one. It binds only later calls: an earlier one that it
        # denied would block the claim's own call, and neither could ever go.
        self.claim: KeptRoom | None = None
        self.short_walks_until = -inf

    def without_running_calls(self) -> MemoryMeter:
        copy = MemoryMeter(self.per)
        copy.learned, copy.peak, copy.peak_until = self.learned, self.peak, self.peak_until
        copy.named, copy.bucket = self.named, self.bucket
        copy.used = sum(amount for _, amount, _ in self.named.values())
        for cell in self.cells:
            copy.cells.append(Cell(cell.expires))
            copy.cells[-1].amount = cell.amount
            copy.used += cell.amount
        return copy

    def put(self, entry: Entry, now: float) -> None:
        assert entry.ttl is not None
        before = self.named.get(entry.id)
        amount = min(entry.amount, before[1]) if before else entry.amount
        self.used += amount - (before[1] if before else 0)
        self.named[entry.id] = now + entry.ttl, amount, entry.note

    def add_cell(self, expires: float, now: float) -> Cell:
        while self.cells and self.cells[0].expires <= now:
            self.drop_oldest()
        cell = self.newest = Cell(expires)
        self.cells.append(cell)
        return cell

    def keep(self, amount: float, seconds: float, now: float) -> None:
        if now + seconds > self.newest.expires:
            self.add_cell(now + seconds, now)
        self.newest.amount += amount
        self.used += amount

    def drop_oldest(self) -> None:
        cell = self.cells.popleft()
        self.used -= cell.amount
        cell.expires = -inf

    def expire(self, now: float) -> None:
        cells = self.cells
        while cells and cells[0].expires <= now:
            self.drop_oldest()
        if self.named:
            for id in [id for id, entry in self.named.items() if entry[0] <= now]:
                self.used -= self.named.pop(id)[1]
        elif not cells:  # nothing to add up, so shed any rounding
            self.used = self.pinned = self.pinned if self.pinned > EPSILON else 0.0
        if self.claim and self.claim.until <= now:
            self.claim = None
        self.forget_if_old(now)

    def is_idle(self, now: float) -> bool:
        self.expire(now)
        return not (self.cells or self.named or now < self.needed_until())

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
        if self.per is None and not self.cells:
            return min((entry[0] for entry in self.named.values() if entry[1]), default=inf) - now
        # A long walk is followed by short ones for a while, which may give too early a time.
        most = len(self.cells) if now >= self.short_walks_until else 32
        for steps, cell in enumerate(self.cells):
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
