"""Budgets in this process's memory. Every answer comes at once, from any thread."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Iterable, Sequence
from math import inf
from threading import RLock

from .._core.feedback import Update
from .._core.meter import MeterState, seen
from .._core.quota import Denied, MeterId, Quota, Quotas, Reservation, longest
from .._core.runtime import clock, fork_aware, running_loop
from ._base import PAGE, Counts, Entry, Store, Visit
from ._memory_meter import Cell, KeptRoom, MemoryMeter
from ._memory_table import MeterTable

__all__ = ["MemoryStore"]

SWEEP_EVERY = 15.0  # seconds; sooner if the meters in use have doubled
SWEEP_PAGE = 5000  # meters


class MemoryStore(Store, Counts):
    """A budget of its own for the limiters and sessions that are given it as `store=`."""

    def __init__(self) -> None:
        super().__init__()
        # The busiest methods take this lock by hand, as `with` would cost a tenth of a whole call.
        self._lock = RLock()
        self._tables: dict[str, MeterTable] = {}  # by budget
        self._kept = self._after_sweep = 0  # meters in use: now, and when the last sweep ended
        self._sweep_by = -inf  # a sweep that has not come by then was on a loop that has ended
        self._mark = 1
        fork_aware.add(self)

    def after_fork(self) -> None:
        """Count in new meters, so that closing a permit inherited from the parent has no effect."""
        self._lock, self._sweep_by, inherited = RLock(), -inf, self._tables
        self._tables = {budget: MeterTable() for budget in inherited}
        for budget, table in inherited.items():
            for meter in table.meters():
                self._tables[budget].keep(meter.without_running_calls())

    def meter(self, id: MeterId) -> MemoryMeter:
        with self._lock:
            table = self._tables.get(id.budget)
            meter = table and table.get(id)
            if not meter:
                self._keep(meter := MemoryMeter(id), clock())
            return meter

    def take(self, reservation: Reservation, now: float, order: float = inf) -> Denied | None:
        """Take all of a reservation's amounts, or none. `order` is its place in line, if any."""
        quotas, amounts = reservation.quotas, reservation.reserved
        reservation.mark = 0
        self._lock.acquire()
        try:
            for quota in quotas.all:
                meter, amount = quota.meter, amounts[quota.index]
                # An ordinary foreground call with room, on a meter that has learned nothing, fits.
                if (
                    amount > quota.quick_up_to
                    or meter.used + amount > quota.limit
                    or meter.learned is not None
                    or meter.claim is not None
                    or reservation.headroom is not None
                ):
                    if denied := self._decide(reservation, now, order):
                        return denied
                    break
            entries = reservation.entries = []
            for quota in quotas.with_entries:
                meter, amount, lifetime = quota.meter, amounts[quota.index], quota.lifetime
                meter.used += amount
                if quota.refundable:
                    meter.open += amount
                if lifetime is None:
                    meter.pinned += amount
                    entries.append(None)
                else:
                    cell = meter.newest
                    if now + lifetime - quota.grain > cell.expires:
                        cell = self._add_cell(meter, now + lifetime, now)
                    cell.amount += amount
                    entries.append(cell)
            return None
        finally:
            self._lock.release()

    def claim(
        self, reservation: Reservation, quotas: Sequence[Quota], order: float, until: float
    ) -> None:
        """Keep room for a waiting call in these quotas, and no longer in its others."""
        now = clock()
        with self._lock:
            for quota in reservation.quotas.with_entries:
                claim, amount = quota.meter.claim, reservation.reserved[quota.index]
                if claim is None or order <= claim.order or claim.until <= now:
                    if amount and quota in quotas:
                        quota.meter.claim = KeptRoom(order, amount, until)
                    elif claim and claim.order == order:
                        quota.meter.claim = None

    def _decide(self, reservation: Reservation, now: float, order: float) -> Denied | None:
        wanted, amounts, headroom = reservation.wanted(), reservation.reserved, reservation.headroom
        denials = []
        for quota in wanted:
            meter: MemoryMeter = quota.meter
            meter.expire(now)
            amount = amounts[quota.index]
            denied = meter.check_in_line(quota, amount, headroom, now, order)
            if denied := denied or meter.check_turn(quota, amount, headroom, now):
                denials.append(denied)
        if denials:
            return longest(denials)
        for quota in wanted:
            if quota.meter.note_grant(quota, amounts[quota.index], headroom, now):
                reservation.mark = self._mark
            if quota.meter.learned or quota.burst:
                self._keep(quota.meter, now)
        if reservation.mark and (server := reservation.quotas.server):
            tokens = reservation.quotas.server_tokens
            reservation.seen = seen(server.meter, tokens.meter if tokens else None)
        return None

    def start(self, reservation: Reservation, add_margin: bool) -> None:
        now, entries = clock(), reservation.entries
        with self._lock:
            for quota in reservation.quotas.windows:
                meter, amount = quota.meter, reservation.counted[quota.index]
                expires = now + meter.per + (quota.margin if add_margin else 0)
                cell = meter.newest
                if expires - (quota.grain if add_margin else 0) > cell.expires:
                    cell = self._add_cell(meter, expires, now)
                cell.amount += amount
                meter.pinned -= amount
                entries[quota.position] = cell

    def pin(self, reservation: Reservation) -> None:
        """Hold back the windows of a reservation that has just been taken, until `start`."""
        with self._lock:
            for quota in reservation.quotas.windows:
                amount = reservation.reserved[quota.index]
                reservation.entries[quota.position].amount -= amount
                reservation.entries[quota.position] = None
                quota.meter.pinned += amount

    def _lower(self, reservation: Reservation, amounts: Sequence[float]) -> bool:
        before, higher = reservation.counted, False
        self._lock.acquire()
        try:
            for quota in reservation.quotas.windows:
                freed = before[quota.index] - amounts[quota.index]
                if freed > 0.0:
                    meter, cell = quota.meter, reservation.entries[quota.position]
                    if cell is None:
                        meter.pinned -= freed
                        meter.used -= freed
                    elif cell.expires > -inf:
                        cell.amount -= freed
                        meter.used -= freed
                elif freed < 0.0:
                    higher = True
            return higher
        finally:
            self._lock.release()

    def charge(self, quotas: Quotas, amounts: Sequence[float]) -> Reservation:
        reservation = Reservation(quotas, amounts, None)
        reservation.entries = [None] * len(quotas.with_entries)
        with self._lock:
            for quota in quotas.windows:
                quota.meter.used += amounts[quota.index]
                quota.meter.pinned += amounts[quota.index]
            self.start(reservation, add_margin=True)
        return reservation

    def release(self, reservation: Reservation, quotas: Iterable[Quota]) -> None:
        amounts = reservation.reserved
        self._lock.acquire()
        try:
            for quota in quotas:
                meter, amount = quota.meter, amounts[quota.index]
                if quota.refundable:
                    meter.open -= amount
                else:
                    meter.used -= amount
                    meter.pinned -= amount
        finally:
            self._lock.release()

    def cancel(self, reservation: Reservation) -> None:
        quotas = reservation.quotas
        self.settle(reservation, [0] * len(reservation.reserved))
        self.release(reservation, (*quotas.closing, *filter(None, [quotas.server, quotas.route])))

    def update(self, quota: Quota, update: Update) -> None:
        with self._lock:
            meter, now = self._touch(quota)
            self._mark += 1
            meter.learn(update, now, self._mark)

    def put(self, quota: Quota, entry: Entry) -> None:
        with self._lock:
            meter, now = self._touch(quota)
            meter.put(entry, now)

    def _touch(self, quota: Quota) -> tuple[MemoryMeter, float]:
        meter, now = quota.meter, clock()
        meter.expire(now)
        self._keep(meter, now)
        return meter, now

    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        return self.read_now(quotas)

    def read_now(self, quotas: Sequence[Quota]) -> list[MeterState]:
        """As `read`, without a coroutine."""
        with self._lock:
            return [quota.meter.state(quota.id, clock()) for quota in quotas]

    async def scan(self, budget: str | None, visit: Visit) -> None:
        with self._lock:
            budgets = list(self._tables) if budget is None else {budget} & self._tables.keys()
            meters = [meter for name in budgets for meter in self._tables[name].meters()]
        for start in range(0, len(meters), PAGE):
            if start:
                await asyncio.sleep(0)
            with self._lock:
                now = clock()
                states = [meter.state(meter.id, now) for meter in meters[start : start + PAGE]]
            visit(states)

    def _add_cell(self, meter: MemoryMeter, expires: float, now: float) -> Cell:
        if meter.oldest is None or now > self._sweep_by:
            self._keep(meter, now)
        return meter.add_cell(expires, now)

    def _keep(self, meter: MemoryMeter, now: float) -> None:
        """Hold on to a meter that has something to remember, and see that a sweep is coming."""
        if (table := self._tables.get(meter.id.budget)) is None:
            table = self._tables[meter.id.budget] = MeterTable()
        added = table.keep(meter)
        self._kept += added
        if added and self._kept == 2 * self._after_sweep + 1000:
            self._plan_sweep(0, now)
        elif now > self._sweep_by:
            self._plan_sweep(max(SWEEP_EVERY, self._kept * 1e-4), now)

    def _plan_sweep(self, delay: float, now: float, left: list[MemoryMeter] | None = None) -> None:
        if loop := running_loop():
            self._sweep_by = now + delay + 1
            loop.call_later(delay, self._sweep_if_alive, weakref.ref(self), self._sweep_by, left)

    @staticmethod
    def _sweep_if_alive(
        reference: weakref.ref[MemoryStore], planned: float, left: list[MemoryMeter] | None
    ) -> None:
        if (store := reference()) and planned == store._sweep_by:
            with store._lock:
                store._sweep(left, clock())

    def _sweep(self, left: list[MemoryMeter] | None, now: float) -> None:
        """Let go of idle meters, some at a time."""
        if left is None:
            left = [meter for table in self._tables.values() for meter in table.in_use.values()]
        for _ in range(min(SWEEP_PAGE, len(left))):
            if (meter := left.pop()).is_idle(now):
                self._tables[meter.id.budget].let_go(meter)
        if left:
            return self._plan_sweep(0, now, left)
        self._tables = {budget: table for budget, table in self._tables.items() if table}
        for table in self._tables.values():
            table.shrink()
        self._kept = self._after_sweep = sum(len(table.in_use) for table in self._tables.values())
        self._sweep_by = -inf
        if self._tables:
            self._plan_sweep(max(SWEEP_EVERY, self._kept * 1e-4), now)
        return None
