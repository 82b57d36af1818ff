"""One account's job slots as the store records them, where every session and process sees them.

A slot is an entry `job:<id>`, whose note says how to poll the job. It is emptied when the job ends
and stays for a while, so that no late word brings it back. `followed:<id>` exists, briefly and
renewed, while some session polls the job.
"""

from __future__ import annotations

import asyncio
import json
from bisect import bisect
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from ..exchange import Gate
from ..stores.memory import clock
from ..stores.meter import effective_limit
from ..stores.protocol import MeterState, Put

ENDED_FOR = 60.0
FOLLOWED_FOR = 15.0
HEADROOM = 0.05  # at least; more while the user makes other calls
AHEAD = 0.4  # the part of a window that polls are planned over
POLLED, HOOKED = "polled", "webhook"  # the note of an ended job: how that became known


def _entry(kind: str, job_id: str) -> str:
    return f"{kind}:{json.dumps(job_id)}"  # ASCII, whatever a server or a webhook calls its job


class View(NamedTuple):
    notes: dict[str, tuple[float, str]]
    full: bool
    rate: float  # requests a second that jobs may spend
    per: float
    headroom: float  # the share of the request limit that polls leave free

    def has_ended(self, job_id: str) -> bool:
        return self.notes.get(_entry("job", job_id), (1,))[0] == 0

    def has_webhooks(self) -> bool:
        return any(note == HOOKED for _, note in self.notes.values())

    def unfollowed(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, (amount, note) in self.notes.items():
            kind, _, quoted = name.partition(":")
            if kind == "job" and amount and f"followed:{quoted}" not in self.notes:
                yield json.loads(quoted), json.loads(note)


class Board:
    def __init__(self, gate: Gate, key: str | None, account: str | None) -> None:
        budget = gate.budget
        self._lore, self._line = gate.lore, budget.line_for(asyncio.get_running_loop())
        with self._line.lock:
            route = budget.route((key, None, account), clock())
        slots = [n for n in route.needs if not n.per and n.unit == budget.units.get("jobs")]
        if not slots:
            raise ValueError(f"{gate.provider.name} has no job limit: add Slots(n, unit='jobs')")
        self._slots, self._rates = slots[0], [need for need in route.rates if need.unit == 0]
        self.view = self._view([MeterState("")] * (1 + len(self._rates)))

    def put(self, name: str, amount: float, ttl: float, note: str) -> None:
        with self._line.lock:
            self._line.ledger.apply(self._slots, Put(name, amount, ttl, note=note), clock())
            if not amount and not name.startswith("followed:"):
                self._line.freed([self._slots], clock())

    def hold(self, job_id: str, lapse: float, note: dict[str, Any]) -> None:
        self.put(_entry("job", job_id), 1, lapse, json.dumps(note))

    def follow(self, job_id: str, seconds: float = FOLLOWED_FOR) -> None:
        self.put(_entry("followed", job_id), 0, seconds, "followed")

    def end(self, job_id: str, how: str) -> None:
        self.put(_entry("job", job_id), 0, ENDED_FOR, how)

    async def look(self) -> None:
        names = [need.name for need in (self._slots, *self._rates)]
        self.view = self._view(await self._line.ledger.read(names))

    def _view(self, states: list[MeterState]) -> View:
        slots, now = states[0], clock()
        rate, per, headroom = inf if self._rates else 1.0, 60.0, HEADROOM
        sends = self._lore.job_sends
        for need, state in zip(self._rates, states[1:], strict=True):
            limit = effective_limit(need.limit, need.assumed, state.announced)
            others = max(0, state.used - (len(sends) - bisect(sends, now - need.per - 1)))
            left = max(limit - 1.2 * others, 0.2 * limit)
            # A burst must be made up for while it is in the window, or all polls stall later.
            recent = len(sends) - bisect(sends, now - need.per * (1 - AHEAD))
            left = max(min(1.1 * left, (left - recent) / AHEAD), left / 2)
            headroom = max(headroom, min(HEADROOM + others / limit / 3, 0.25))
            rate, per = min((rate, per), (left / need.per, need.per))
        full = slots.used + 1 > min(self._slots.limit, slots.cap)
        return View(dict(slots.notes), full, rate, per, headroom)
