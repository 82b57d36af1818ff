"""Why is my call waiting? Frozen records that print as a few lines."""

from __future__ import annotations

import heapq
from asyncio import sleep
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import FrozenInstanceError, astuple, dataclass, replace
from itertools import chain, islice
from math import inf
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from .._core.limits import Limit
from .._core.meter import MeterState, effective_limit
from .._core.quota import MeterId
from .._core.text import describe, escape, figure
from ..stores import SharedStore, Store
from .local import LocalLimit
from .queues import HeldBack
from .schedulers import scheduler_of

SHOWN = 20  # limits printed; the record holds all
SERVER_UNIT = "allowance"  # the `unit` of the server meter's row
SORT_PAGE = 5000  # rows

_ORDER = attrgetter("scope", "unit", "per")


# It acts as a frozen dataclass. But the collector does not track a `Struct` like this one, so
# making many rows cannot start a full collection, which would block the loop.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class LimitStatus(Struct, gc=False):
    """One limit in one scope. Waiters are those of this process."""

    unit: str
    per: float  # 0 for slots
    scope: str
    limit: float  # inf while unknown
    used: float = 0
    reserved: float = 0  # the part of `used` held by calls that are still running
    settled: float = 0  # the rest
    waiting: int = 0
    wait: float | None = None  # about how long the last waiter has left, or a pause
    cause: Literal["count", "server"] | None = None  # our own count, or the server's order
    allowed: float = inf  # how high `used` may go, where the server has made us hold back
    burst: bool = False  # the limit refills evenly, and `used` is what has yet to be refilled
    # What the server's refusals have shown. Only a row whose unit is "allowance" has these.
    learned: str | None = None  # in words, such as "50 requests per 5 s"
    rate: float = inf  # units a second
    in_flight: float = inf  # requests at once
    server_unit: str = "requests"  # what an "allowance" row counts

    def __hash__(self) -> int:
        return hash(astuple(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __str__(self) -> str:
        size = f" of {figure(self.limit)}" if self.limit < inf else ""
        span = f"per {figure(self.per)} s" if self.per else "at a time"
        parts = [f"{figure(self.used)}{size} {self.unit} {span}"]
        if self.unit == SERVER_UNIT:
            parts = [f"{figure(self.used)} {self.server_unit} awaiting a reply"]
            parts += [f"learned: {self.learned}"] if self.learned else []
        elif self.burst:
            parts = [f"{figure(self.limit)} {self.unit} {span}, {figure(self.used)} yet to refill"]
        elif self.reserved and self.per:
            parts[0] += f" ({figure(self.reserved)} reserved, {figure(self.settled)} settled)"
        if self.allowed < self.limit:
            parts.append(f"the server leaves us {figure(self.allowed)}")
        if self.cause:
            who = f"{self.waiting:,} waiting" if self.waiting else "paused"
            why = "on our count" if self.cause == "count" else "on the server's order"
            parts.append(f"{who} {why}" + (f", about {self.wait:.0f} s" if self.wait else ""))
        return escape(f"{self.scope}: " if self.scope else "") + "; ".join(parts)


@dataclass(frozen=True)
class Status:
    """A budget at one moment: each of its limits in each scope that is in use."""

    name: str
    limits: tuple[LimitStatus, ...]
    repeats: int = 0  # answers asked again because a fitted `max_tokens` cut them
    repeated_tokens: float = 0
    hits: int = 0  # replies and vectors that came from a cache
    merges: int = 0  # calls and texts that were not sent, as the same one was under way

    @property
    def waiting(self) -> int:
        """How many of this process's calls wait."""
        return sum(limit.waiting for limit in self.limits)

    def __str__(self) -> str:
        pressing = (limit for limit in self.limits if limit.cause)
        others = (limit for limit in self.limits if not limit.cause)
        lines = [escape(self.name), *map(str, islice(chain(pressing, others), SHOWN))]
        if len(self.limits) > SHOWN:
            lines.append(f"and {len(self.limits) - SHOWN:,} more")
        if self.repeats:
            lines.append(
                f"{self.repeats:,} cut answers asked again ({figure(self.repeated_tokens)} tokens)"
            )
        if self.hits or self.merges:
            lines.append(f"{self.hits:,} cache hits, {self.merges:,} repeats merged")
        return "\n  ".join(lines)


async def report(
    store: Store, budget: str, limits: Sequence[Limit], server_scope: tuple[str, ...] | None
) -> Status:
    """One limiter's status. Other limiters may keep further meters under the same name."""
    unused = {
        (limit.unit, limit.per, limit.scope, "bucket" if limit.burst else "count"): limit
        for limit in limits
    }
    declared, rows = dict(unused), dict[MeterId, LimitStatus]()

    def add(states: list[MeterState]) -> None:
        for state in states:
            _, unit, per, scope, kind = state.id
            names = tuple(name for name, _ in scope if name != "bucket")
            if kind == "server" and names == server_scope:
                rows[state.id] = _row(state, state.learned.announced or inf)
            elif limit := declared.get((unit, per, names, kind)):
                unused.pop((unit, per, names, kind), None)
                size = effective_limit(limit.limit, limit.assumed, state.learned.announced)
                rows[state.id] = _row(state, size)

    scheduler = scheduler_of(store)
    await scheduler.counts.scan(budget, add)
    for id, backlog in scheduler.backlogs(budget).items():
        if isinstance(backlog.denied.quota.meter, LocalLimit):  # which must be full
            rows[id] = _row(MeterState(id, backlog.denied.limit), backlog.denied.limit)
        elif id not in rows:
            add([MeterState(id)])
        if id in rows:
            rows[id] = _with_backlog(rows[id], backlog)
    idle = [
        LimitStatus(limit.unit, limit.per or 0, "", limit.limit, burst=bool(limit.burst))
        for limit in unused.values()
    ]
    return await _status(budget, chain(rows.values(), idle))


async def survey(store: SharedStore) -> list[Status]:
    """Every budget in a shared store, against the limits that were last applied to it."""
    budgets: dict[str, dict[MeterId, LimitStatus]] = {}

    def add(states: list[MeterState]) -> None:
        for state in states:
            budgets.setdefault(state.id.budget, {})[state.id] = _row(state, state.limit)

    await scheduler_of(store).counts.scan(None, add)
    statuses = [await _status(name, budgets[name].values()) for name in sorted(budgets)]
    return [status for status in statuses if status.limits]


async def _status(budget: str, rows: Iterable[LimitStatus]) -> Status:
    """A server meter is no limit of the user's, so it is shown only while it holds calls back."""
    shown = (
        row
        for row in rows
        if row.unit != SERVER_UNIT or row.cause or row.learned or row.allowed < row.limit < inf
    )
    runs = [sorted(page, key=_ORDER) async for page in _pages(shown)]
    merged = [row async for page in _pages(heapq.merge(*runs, key=_ORDER)) for row in page]
    return Status(budget, tuple(merged))


async def _pages(rows: Iterator[LimitStatus]) -> AsyncIterator[list[LimitStatus]]:
    """Other tasks run between the pages."""
    while page := list(islice(rows, SORT_PAGE)):
        yield page
        if len(page) == SORT_PAGE:
            await sleep(0)


def _row(state: MeterState, limit: float) -> LimitStatus:
    id, learned = state.id, state.learned
    row = LimitStatus(
        id.unit,
        id.per or 0,
        " ".join(f"{name}={value}" for name, value in id.scope if value is not None),
        limit,
        state.used,
        reserved := state.used if id.per is None else state.open,
        state.used - reserved,
        wait=state.paused or None,
        cause="server" if state.paused else None,
        allowed=learned.cap if id.kind == "server" else min(learned.cap, round(learned.allowed, 0)),
        burst=id.kind == "bucket",
    )
    if id.kind != "server":
        return row
    shown = [describe(learned.allowed // 1, id.unit, learned.window)] if learned.window else []
    shown += (
        [f"{figure(float(f'{learned.pace:.3g}'))} {id.unit} a second"] if learned.pace < inf else []
    )
    shown += [describe(learned.in_flight, id.unit, None)] if learned.in_flight < inf else []
    return replace(
        row,
        unit=SERVER_UNIT,
        server_unit=id.unit,
        used=state.pinned,
        reserved=state.pinned,
        learned=", ".join(shown) or None,
        rate=learned.allowed / learned.window if learned.window else learned.pace,
        in_flight=learned.in_flight,
    )


def _with_backlog(row: LimitStatus, backlog: HeldBack) -> LimitStatus:
    return replace(
        row,
        waiting=row.waiting + backlog.waiting,  # on a shared store, each loop has a backlog
        wait=backlog.wait if backlog.wait < inf else None,
        cause="count" if backlog.denied.cause == "count" else "server",
    )
