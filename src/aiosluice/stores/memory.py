"""Budgets in this process's memory. Every answer comes at once, from any thread."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from math import inf
from threading import RLock
from time import monotonic

from .meter import EPSILON, Meter, worst
from .protocol import (
    PAGE,
    Change,
    HasRoutes,
    MeterState,
    Need,
    Put,
    Refusal,
    Store,
    Ticket,
    Visit,
    name_prefix,
)


def clock() -> float:
    """The running loop's time, which tests may make virtual."""
    loop = asyncio._get_running_loop()
    return loop.time() if loop else monotonic()


class Cell:
    """The entries that expire at one instant."""

    __slots__ = ("amount", "expires")

    def __init__(self, expires: float) -> None:
        self.expires = expires  # -inf once it has left its window
        self.amount = 0.0


_NO_CELL = Cell(-inf)


class Window(Meter):
    """A meter whose `used` is `pinned` plus the amounts in `cells` and `notes`."""

    __slots__ = ("__weakref__", "cells", "claim", "newest", "notes", "rested_at")

    def __init__(self, per: float) -> None:
        super().__init__(per)
        self.cells: deque[Cell] = deque()  # in order of expiry
        self.newest = _NO_CELL
        self.rested_at = -inf
        self.claim: tuple[Ticket, float] | None = None  # room kept while that ticket insists
        self.notes: dict[str, tuple[float, float, str]] = {}  # id: expiry, amount, note

    def spent_copy(self) -> Window:
        """A copy without what running calls hold, since those calls will not end in a child."""
        copy = Window(self.per)
        copy.advice, copy.peak, copy.peak_until = self.advice, self.peak, self.peak_until
        copy.notes = self.notes
        copy.used = sum(amount for _, amount, _ in self.notes.values())
        for cell in self.cells:
            copy.cells.append(Cell(cell.expires))
            copy.cells[-1].amount = cell.amount
            copy.used += cell.amount
        return copy

    def drop_oldest(self) -> None:
        cell = self.cells.popleft()
        self.used -= cell.amount
        cell.expires = -inf

    def expire(self, now: float) -> None:
        cells = self.cells
        while cells and cells[0].expires <= now:
            self.drop_oldest()
        if self.notes:
            for id in [id for id, entry in self.notes.items() if entry[0] <= now]:
                self.used -= self.notes.pop(id)[1]
        elif not cells:  # nothing to add up, so shed any rounding
            self.used = self.pinned = self.pinned if self.pinned > EPSILON else 0.0
        if self.claim and not self.claim[0].insists:
            self.claim = None
        self.forget(now)

    def kept_from(self, ticket: Ticket) -> float:
        """The room that a ticket must leave. A background call's claim binds no foreground call."""
        if self.claim is None or ticket.insists:
            return 0
        owner, amount = self.claim
        return amount if owner.headroom is None or ticket.headroom is not None else 0

    def time_to_free(self, amount: float, now: float) -> float:
        if not self.per:
            return min((entry[0] for entry in self.notes.values() if entry[1]), default=inf) - now
        # After a long walk, short ones must do for a while. They may give too early a time.
        most = len(self.cells) if now >= self.rested_at else 32
        for steps, cell in enumerate(self.cells):
            amount -= cell.amount
            if amount <= EPSILON or steps == most:
                if steps > 1000:
                    self.rested_at = now + steps * 1e-5
                return cell.expires - now
        return self.per


class MemoryStore(Store):
    """A budget of its own for the limiters and sessions that are given it."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = RLock()
        # A window lives while a route, and so a waiter or a permit, refers to it, or it has spend.
        self._windows: weakref.WeakValueDictionary[str, Window] = weakref.WeakValueDictionary()
        self._spent: set[Window] = set()
        self._owners: weakref.WeakSet[HasRoutes] = weakref.WeakSet()
        self._shortest = 60.0
        self._sweep_at = -inf
        self._mark = 1

    def after_fork(self) -> None:
        """Count in new windows, so that closing an inherited permit changes nothing."""
        self.lock = RLock()
        copies = {name: window.spent_copy() for name, window in self._windows.items()}
        self._windows, self._spent = weakref.WeakValueDictionary(copies), set(copies.values())
        self._sweep_at = -inf
        for owner in self._owners:
            owner.routes = {}
        super().after_fork()

    def take(self, ticket: Ticket, now: float) -> Refusal | None:
        """Take all of a ticket's needs, or none."""
        route, amounts = ticket.route, ticket.taken
        ticket.mark, route.used_at = 0, now
        for need in route.needs:
            window, amount = need.meter, amounts[need.unit]
            # A small foreground call with room, of which the server has said nothing, just fits.
            if (
                amount > need.small
                or window.used + amount > need.limit
                or window.advice is not None
                or window.claim is not None
                or ticket.headroom is not None
            ):
                if refusal := self._decide(ticket, now):
                    return refusal
                break
        entries = ticket.entries = []
        for need in route.needs:
            window, amount = need.meter, amounts[need.unit]
            window.used += amount
            if need.refundable:
                window.open += amount
            if need.span > 0.0:
                cell = window.newest
                if now + need.span - need.grain > cell.expires:
                    cell = self._add_cell(window, now + need.span, now)
                cell.amount += amount
                entries.append(cell)
            else:
                window.pinned += amount
                entries.append(None)
        return None

    def _decide(self, ticket: Ticket, now: float) -> Refusal | None:
        wanted: list[tuple[Window, Need, float]] = []
        refusals = []
        for need in ticket.route.needs:
            if amount := ticket.taken[need.unit]:
                window: Window = need.meter
                window.expire(now)
                wanted.append((window, need, amount))
                claimed = window.kept_from(ticket)
                if refusal := window.refusal(need, amount, ticket.headroom, now, claimed):
                    refusals.append(refusal)
        if refusals:
            for window, _, amount in wanted if ticket.insists else ():
                if window.per:
                    window.claim = window.claim or (ticket, amount)
            return worst(refusals)
        for window, need, amount in wanted:
            if window.note_grant(need, amount, ticket.headroom, now):
                ticket.mark = self._mark
        return None

    def charge(self, ticket: Ticket, now: float) -> None:
        ticket.entries = [None] * len(ticket.route.needs)
        for need in ticket.route.rates:
            need.meter.used += ticket.amounts[need.unit]
            need.meter.pinned += ticket.amounts[need.unit]
        self.stamp(ticket, now, True)

    def stamp(self, ticket: Ticket, now: float, margin: bool) -> None:
        for need in ticket.route.rates:
            window, amount = need.meter, ticket.amounts[need.unit]
            expires = now + need.per + (need.margin if margin else 0)
            cell = window.newest
            if expires - (need.grain if margin else 0) > cell.expires:
                cell = self._add_cell(window, expires, now)
            cell.amount += amount
            window.pinned -= amount
            ticket.entries[need.index] = cell

    def lower(self, ticket: Ticket, amounts: Sequence[float]) -> bool:
        before, higher = ticket.amounts, False
        for need in ticket.route.rates:
            freed = before[need.unit] - amounts[need.unit]
            if freed > 0.0:
                window, cell = need.meter, ticket.entries[need.index]
                if cell is None:
                    window.pinned -= freed
                    window.used -= freed
                elif cell.expires > -inf:
                    cell.amount -= freed
                    window.used -= freed
            elif freed < 0.0:
                higher = True
        return higher

    def release(self, ticket: Ticket, needs: Iterable[Need]) -> None:
        taken = ticket.taken
        for need in needs:
            window, amount = need.meter, taken[need.unit]
            if need.refundable:
                window.open -= amount
            else:
                window.used -= amount
                window.pinned -= amount

    def apply(self, need: Need, change: Change, now: float) -> None:
        window: Window = need.meter
        window.expire(now)
        self._keep(window, now)
        if isinstance(change, Put):
            assert change.ttl is not None
            before = window.notes.get(change.id)
            amount = min(change.amount, before[1]) if before else change.amount
            window.used += amount - (before[1] if before else 0)
            window.notes[change.id] = (now + change.ttl, amount, change.note)
        else:
            self._mark += 1
            window.advise(change, now, self._mark)

    async def read(self, names: Sequence[str]) -> list[MeterState]:
        with self.lock:
            now, states = clock(), []
            for name in names:
                window = self._windows.get(name) or Window(0)
                window.expire(now)
                notes = {id: (amount, note) for id, (_, amount, note) in window.notes.items()}
                states.append(window.state(name, now)._replace(notes=notes))
            return states

    async def scan(self, budget: str | None, visit: Visit) -> None:
        prefix = name_prefix(budget)
        with self.lock:
            names = [name for name in self._windows if name.startswith(prefix)]
        for start in range(0, len(names), PAGE):
            if start:
                await asyncio.sleep(0)
            visit(await self.read(names[start : start + PAGE]))

    def meter(self, name: str, per: float) -> Window:
        window = self._windows.get(name)
        if window is None:
            window = self._windows[name] = Window(per)
            self._shortest = min(self._shortest, per or inf)
        return window

    def tend(self, owner: HasRoutes, now: float) -> None:
        self._owners.add(owner)
        self._keep(None, now)

    def _add_cell(self, window: Window, expires: float, now: float) -> Cell:
        cells = window.cells
        if not cells or now > self._sweep_at:
            self._keep(window, now)
        while cells and cells[0].expires <= now:
            window.drop_oldest()
        cell = window.newest = Cell(expires)
        cells.append(cell)
        return cell

    def _keep(self, window: Window | None, now: float) -> None:
        """Hold on to a window that has spend, and see that a sweep is coming."""
        if window is not None:
            self._spent.add(window)
        # A sweep that is overdue was planned on a loop which has ended.
        if now > self._sweep_at and (loop := asyncio._get_running_loop()):
            delay = max(self._shortest / 4, 0.02, len(self._spent) * 1e-5)
            self._sweep_at = now + delay + 1
            loop.call_later(delay, _sweep, weakref.ref(self), self._sweep_at)

    def sweep(self, planned: float) -> None:
        """Forget idle scopes. Tables are built anew, as they never shrink by themselves."""
        with self.lock:
            if planned != self._sweep_at:
                return
            now, self._sweep_at = clock(), -inf
            for window in self._spent:
                window.expire(now)
            self._spent = {
                w for w in self._spent if w.cells or w.notes or w.advice or now < w.peak_until
            }
            for owner in self._owners:
                routes = owner.routes.items()
                owner.routes = {s: r for s, r in routes if now - r.used_at < self._shortest}
            self._owners = weakref.WeakSet(owner for owner in self._owners if owner.routes)
            self._windows = weakref.WeakValueDictionary(self._windows)
            if self._spent or self._owners:
                self._keep(None, now)


def _sweep(reference: weakref.ref[MemoryStore], planned: float) -> None:
    if store := reference():
        store.sweep(planned)
