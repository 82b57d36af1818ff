"""Why is my call waiting? Frozen records that print as a few lines."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from .budget import ALLOWANCE, Budget
from .courier import Courier
from .lanes import WAITING
from .limits import figure
from .line import Line
from .stores.meter import effective_limit
from .stores.protocol import MeterState, SharedStore

SHOWN = 20  # limits printed; the record holds all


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
        if self.unit == ALLOWANCE:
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
    name: str
    limits: tuple[LimitStatus, ...]
    repeats: int = 0  # answers asked again because a fitted `max_tokens` cut them
    repeated_tokens: float = 0

    @property
    def waiting(self) -> int:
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


def escape(text: str) -> str:
    """Spell out control characters, so that text stays text in a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def summarize(state: MeterState) -> tuple[str, LimitStatus]:
    """A meter's budget, and its record."""
    name, unit, per, scope = json.loads(state.name)
    reserved = state.open if per else state.used
    shrunk = state.limit * state.share if state.share < 1 else inf
    return name, LimitStatus(
        unit,
        per,
        " ".join(f"{kind}={value}" for kind, value in scope.items() if value is not None),
        state.limit,
        state.used,
        reserved,
        state.used - reserved,
        wait=state.paused or None,
        cause="server" if state.paused else None,
        allowed=min(state.cap, round(shrunk, 0)),
    )


def is_news(row: LimitStatus) -> bool:
    """An allowance is no limit of the user's: it is shown only once the server has spoken."""
    return row.unit != ALLOWANCE or bool(row.cause) or row.allowed < row.limit < inf


async def report(budget: Budget) -> Status:
    loop = asyncio.get_running_loop()
    line = budget.line_for(loop)
    limits = {
        (ALLOWANCE if limit is budget.allowance else limit.unit, limit.per, limit.scope): limit
        for limit in budget.limits
    }
    unused = dict(limits)
    found: dict[str, LimitStatus] = {}

    def visit(states: list[MeterState]) -> None:
        for state in states:
            name, unit, per, scope = json.loads(state.name)
            if name == budget.name and (limit := limits.get(kind := (unit, per, tuple(scope)))):
                unused.pop(kind, None)
                size = effective_limit(limit.limit, limit.assumed, state.announced)
                _, found[state.name] = summarize(state._replace(limit=size))

    await line.ledger.scan(budget.name, visit)
    waits = _waits(line, loop.time())
    visit([MeterState(meter) for meter in waits if meter not in found])
    for meter, (waiting, wait, cause) in waits.items():
        if row := found.get(meter):
            known = wait if wait < inf else None
            found[meter] = replace(row, waiting=waiting, wait=known, cause=cause)
    rows = list(found.values())
    rows += [LimitStatus(unit, per, "", limit.limit) for (unit, per, _), limit in unused.items()]
    rows.sort(key=lambda row: (row.scope, row.unit, row.per))
    return Status(budget.name, tuple(filter(is_news, rows)))


async def survey(store: SharedStore) -> list[Status]:
    """Every budget in a shared store, against the limits that were last applied to it."""
    found: dict[str, tuple[str, LimitStatus]] = {}
    await Courier.of(store, asyncio.get_running_loop()).scan(
        None, lambda states: found.update((state.name, summarize(state)) for state in states)
    )
    budgets: dict[str, list[LimitStatus]] = {}
    for _, (name, row) in sorted(found.items()):
        if is_news(row):
            budgets.setdefault(name, []).append(row)
    return [Status(name, tuple(rows)) for name, rows in budgets.items()]


def _waits(line: Line, now: float) -> dict[str, tuple[int, float, Literal["count", "server"]]]:
    waits: dict[str, tuple[int, float, Literal["count", "server"]]] = {}
    with line.lock:
        for lane in line.lanes.values():
            last = next((w for w in reversed(lane.waiters) if w.state == WAITING), None)
            if queue := lane.blocker:
                count, wait, _ = waits.get(queue.need.name, (0, 0, None))
                likely = last.outlook(now)[1] if last else queue.outlook(0, 0, now)[1]
                waits[queue.need.name] = (
                    count + lane.joined - lane.left,
                    max(wait, likely),
                    "server" if queue.refusal.cause == "server" else "count",
                )
    return waits
