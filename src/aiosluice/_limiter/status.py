"""Why is my call waiting? Frozen records that print as a few lines."""

from __future__ import annotations

from asyncio import get_running_loop
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from .._core.limits import Limit
from .._core.meter import MeterState, effective_limit
from .._core.quota import MeterId
from .._core.text import escape, figure
from ..stores import SharedStore
from .local import LocalLimit
from .scheduler import Backlog, Scheduler
from .schedulers import scheduler_of

SHOWN = 20  # limits printed; the record holds all
SERVER_UNIT = "allowance"  # the `unit` of the server meter's row


@dataclass(frozen=True)
class LimitStatus:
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

    def __str__(self) -> str:
        size = f" of {figure(self.limit)}" if self.limit < inf else ""
        span = f"per {figure(self.per)} s" if self.per else "at a time"
        parts = [f"{figure(self.used)}{size} {self.unit} {span}"]
        if self.unit == SERVER_UNIT:
            parts = [f"{figure(self.used)} requests awaiting a reply"]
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

    @property
    def waiting(self) -> int:
        """How many of this process's calls wait."""
        return sum(limit.waiting for limit in self.limits)

    def __str__(self) -> str:
        pressing = sorted(self.limits, key=lambda limit: not limit.cause)
        lines = [escape(self.name), *map(str, pressing[:SHOWN])]
        if len(pressing) > SHOWN:
            lines.append(f"and {len(pressing) - SHOWN:,} more")
        if self.repeats:
            lines.append(
                f"{self.repeats:,} cut answers asked again ({figure(self.repeated_tokens)} tokens)"
            )
        return "\n  ".join(lines)


async def report(
    scheduler: Scheduler, budget: str, limits: Sequence[Limit], server_scope: tuple[str, ...] | None
) -> Status:
    """One limiter's status. Other limiters may keep further meters under the same name."""
    sizes: dict[tuple[str | None, float | None, tuple[str, ...] | None], tuple[float, bool]]
    sizes = {(lim.unit, lim.per, lim.scope): (lim.limit, lim.assumed) for lim in limits}
    sizes[None, None, server_scope] = inf, True
    rows: dict[MeterId, LimitStatus] = {}
    unused = {(limit.unit, limit.per, limit.scope): limit for limit in limits}

    def add(states: list[MeterState]) -> None:
        for state in states:
            kind = state.id.unit, state.id.per, tuple(name for name, _ in state.id.scope)
            if kind in sizes:
                unused.pop(kind, None)  # type: ignore[arg-type]
                rows[state.id] = _row(state, effective_limit(*sizes[kind], state.announced))

    await scheduler.counts.scan(budget, add)
    for id, backlog in scheduler.backlogs(budget).items():
        if isinstance(backlog.denied.quota.meter, LocalLimit):  # which must be full
            rows[id] = _row(MeterState(id, backlog.denied.limit), backlog.denied.limit)
        elif id not in rows:
            add([MeterState(id)])
        if id in rows:
            rows[id] = _with_backlog(rows[id], backlog)
    idle = [LimitStatus(lim.unit, lim.per or 0, "", lim.limit) for lim in unused.values()]
    return _status(budget, [*rows.values(), *idle])


async def survey(store: SharedStore) -> list[Status]:
    """Every budget in a shared store, against the limits that were last applied to it."""
    budgets: dict[str, dict[MeterId, LimitStatus]] = {}

    def add(states: list[MeterState]) -> None:
        for state in states:
            budgets.setdefault(state.id.budget, {})[state.id] = _row(state, state.limit)

    await scheduler_of(store, get_running_loop()).counts.scan(None, add)
    statuses = (_status(name, list(budgets[name].values())) for name in sorted(budgets))
    return [status for status in statuses if status.limits]


def _status(budget: str, rows: list[LimitStatus]) -> Status:
    """The server meter is no limit of the user's, so it is shown only while it holds calls back."""
    shown = [r for r in rows if r.unit != SERVER_UNIT or r.cause or r.allowed < r.limit < inf]
    return Status(budget, tuple(sorted(shown, key=lambda row: (row.scope, row.unit, row.per))))


def _row(state: MeterState, limit: float) -> LimitStatus:
    _, unit, per, scope = state.id
    reserved = state.used if per is None else state.open
    shrunk = limit * state.share if state.share < 1 else inf
    return LimitStatus(
        unit or SERVER_UNIT,
        per or 0,
        " ".join(f"{name}={value}" for name, value in scope if value is not None),
        limit,
        state.used,
        reserved,
        state.used - reserved,
        wait=state.paused or None,
        cause="server" if state.paused else None,
        allowed=min(state.cap, round(shrunk, 0)),
    )


def _with_backlog(row: LimitStatus, backlog: Backlog) -> LimitStatus:
    return replace(
        row,
        waiting=backlog.waiting,
        wait=backlog.wait if backlog.wait < inf else None,
        cause="server" if backlog.denied.cause == "server" else "count",
    )
