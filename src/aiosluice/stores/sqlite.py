"""Budgets in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from .meter import EPSILON, Advice, Meter, worst
from .protocol import (
    PAGE,
    Change,
    Link,
    MeterState,
    Need,
    Outcome,
    Put,
    Refusal,
    SharedStore,
    Take,
    name_prefix,
    unknown_layout,
)
from .sqlite_clock import Instant, instant_after
from .sqlite_file import File

T = TypeVar("T")

LAYOUT = 2
CLAIM_AFTER, CLAIM_FOR = 0.2, 0.25  # seconds
_TABLES = (
    "CREATE TABLE aiosluice_layout (version INT, born REAL)",
    "CREATE TABLE aiosluice_meters (name TEXT PRIMARY KEY, state TEXT, expires REAL) WITHOUT ROWID",
    "CREATE INDEX aiosluice_idle ON aiosluice_meters (expires)",
    "CREATE TABLE aiosluice_entries (meter TEXT, id TEXT, amount REAL, pinned INT, open INT,"
    " note TEXT, expires REAL, PRIMARY KEY (meter, id)) WITHOUT ROWID",
    "CREATE INDEX aiosluice_expiry ON aiosluice_entries (meter, expires)",
)
_CLOCK_TABLE = "CREATE TABLE aiosluice_clock (now REAL, wall REAL, uptime REAL, boot TEXT)"
_EXPIRED = "INDEXED BY aiosluice_expiry WHERE meter = ? AND expires <= ?"
_SAVED = ("used", "pinned", "open", "peak", "peak_until", "limit", "claim", "expires")


class Row(Meter):
    """A meter during one transaction. Making one writes nothing."""

    def __init__(self, db: sqlite3.Connection, name: str, now: float) -> None:
        super().__init__(json.loads(name)[2])
        self._db, self.name = db, name
        self.limit, self.expires = inf, now
        self.claim: list[Any] = ["", 0, 0, 0]  # a blocked call's id, amount, rank and expiry
        for (text,) in db.execute("SELECT state FROM aiosluice_meters WHERE name = ?", (name,)):
            state = json.loads(text)
            self.advice = state["advice"] and Advice(**state["advice"])
            for field in _SAVED:
                setattr(self, field, state[field])
        sums = "SELECT total(amount), pinned, open FROM aiosluice_entries"
        expired = db.execute(f"{sums} {_EXPIRED} GROUP BY pinned, open", (name, now)).fetchall()
        for amount, pinned, open in expired:
            self._count(-amount, pinned, open)
        self._has_expired = bool(expired)
        self.forget(now)

    def delete_expired(self, now: float) -> None:
        if self._has_expired:
            self._db.execute(f"DELETE FROM aiosluice_entries {_EXPIRED}", (self.name, now))

    def _count(self, amount: float, pinned: bool, open: bool) -> None:
        sums = self.used + amount, self.pinned + amount * pinned, self.open + amount * open
        self.used, self.pinned, self.open = (total if total > EPSILON else 0 for total in sums)

    def put(self, put: Put, now: float) -> None:
        id, amount, ttl, pinned, open, note, since = put
        query = "SELECT amount, pinned, open, expires FROM aiosluice_entries WHERE meter=? AND id=?"
        if old := self._db.execute(query, (self.name, id)).fetchone():
            self._count(-old[0], old[1], old[2])
            amount, pinned, open = min(amount, old[0]), pinned and old[1], open and old[2]
        elif ttl is None:
            return
        expires = old[3] if ttl is None else min(since or now, now) + ttl
        if expires <= now:
            self._db.execute(
                "DELETE FROM aiosluice_entries WHERE meter=? AND id=?", (self.name, id)
            )
            return
        self._count(amount, pinned, open)
        self.expires = max(self.expires, expires)
        entry = self.name, id, amount, pinned, open, note, expires
        self._db.execute("REPLACE INTO aiosluice_entries VALUES (?, ?, ?, ?, ?, ?, ?)", entry)

    def time_to_free(self, amount: float, now: float) -> float:
        if not self.per:
            return inf
        query = "SELECT amount, pinned, expires FROM aiosluice_entries WHERE meter = ?"
        entries = self._db.execute(f"{query} ORDER BY expires LIMIT 512", (self.name,))
        for seen, (freed, pinned, expires) in enumerate(entries, 1):
            amount -= 0 if pinned else freed
            if amount <= EPSILON or seen == 512:
                return float(min(expires - now, self.per) if pinned else expires - now)
        return self.per

    def try_take(self, take: Take, need: Need, amount: float, now: float) -> Refusal | None:
        """The head that has been blocked longest, in any process, has room kept for it."""
        owner, claimed, rank, until = self.claim
        own_rank = now - take.waited + (0 if take.ticket.headroom is None else 1e9)
        outranked = now < until and owner != take.id and rank < own_rank
        refusal = self.refusal(need, amount, take.ticket.headroom, now, claimed if outranked else 0)
        blocked = refusal and refusal.cause != "never" and take.waited >= CLAIM_AFTER
        if (blocked or (take.ticket.insists and self.per)) and not outranked:
            self.claim = [take.id, amount, own_rank, now + CLAIM_FOR]
        self.limit = self.limit_for(need)
        return refusal

    def state(self, name: str, now: float) -> MeterState:
        return super().state(name, now)._replace(limit=self.limit)

    def snapshot(self, now: float) -> MeterState:
        query = "SELECT id, amount, note FROM aiosluice_entries WHERE meter = ? AND note != ''"
        noted = () if self.per else self._db.execute(query, (self.name,))
        notes = {id: (amount, note) for id, amount, note in noted}
        return self.state(self.name, now)._replace(notes=notes)

    def save(self) -> None:
        advice = self.advice and {name: getattr(self.advice, name) for name in Advice.__slots__}
        state = json.dumps({"advice": advice, **{field: getattr(self, field) for field in _SAVED}})
        advised_until = self.advice.until if self.advice else 0
        expires = max(self.expires, self.peak_until, self.claim[3], advised_until)
        self._db.execute(
            "REPLACE INTO aiosluice_meters VALUES (?, ?, ?)", (self.name, state, expires)
        )


class SQLiteStore(SharedStore):
    """The file is made if it is missing. It must be on a local disk."""

    def __init__(
        self, path: str | PathLike[str], *, lease: float = 15, patience: float = 15
    ) -> None:
        if str(path) in ("", ":memory:"):
            raise ValueError("a SQLite store needs a file, as in sqlite:///budgets.db")
        super().__init__(lease, patience)
        self.path = Path(path).absolute()
        self._file = File.at(self.path)

    def __repr__(self) -> str:
        return f"<SQLiteStore {self.path}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Link]:
        link, pid = _Link(self, self._file), os.getpid()
        try:
            yield link
        finally:
            if pid == os.getpid():  # a forked child does not have the link's thread
                await link.close()


def _layout(db: sqlite3.Connection) -> tuple[int, float]:
    """The file's version, which is 0 if it has no tables of ours yet, and when they were made."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'aiosluice_layout'").fetchall():
        return 0, 0
    version, born = db.execute("SELECT version, born FROM aiosluice_layout").fetchone()
    if version not in (1, LAYOUT):
        raise unknown_layout(version, LAYOUT)
    return version, born


def _instant(db: sqlite3.Connection, version: int) -> Instant:
    """Version 1 ran on the wall clock, so its times hold on a clock that starts from there."""
    last = db.execute("SELECT * FROM aiosluice_clock").fetchone() if version == LAYOUT else None
    return instant_after(last and Instant(*last))


def _begin_step(db: sqlite3.Connection) -> tuple[float, float]:
    """Bring the layout and the clock up to date. Gives the store's birth time and the time now."""
    version, born = _layout(db)
    instant = _instant(db, version)
    if version == 0:
        born = instant.now
        for statement in _TABLES:
            db.execute(statement)
        db.execute("INSERT INTO aiosluice_layout VALUES (1, ?)", (born,))
    if version < 2:
        db.execute(_CLOCK_TABLE)
        db.execute("UPDATE aiosluice_layout SET version = 2")
    db.execute(
        "REPLACE INTO aiosluice_clock (rowid, now, wall, uptime, boot) VALUES (1, ?, ?, ?, ?)",
        instant,
    )
    return born, instant.now


def _page(db: sqlite3.Connection, prefix: str, after: str) -> tuple[list[MeterState], str]:
    """The next meters whose names have this prefix, and where to go on from, if anywhere."""
    version, _ = _layout(db)
    if not version:
        return [], ""
    now = _instant(db, version).now
    query = "SELECT name, expires FROM aiosluice_meters WHERE name > ? AND name < ? ORDER BY name"
    found = db.execute(f"{query} LIMIT {PAGE}", (after, prefix + "\x7f")).fetchall()
    states = [Row(db, name, now).state(name, now) for name, expires in found if expires > now]
    return states, found[-1][0] if len(found) == PAGE else ""


class _Link:
    """All SQL runs on one thread of its own, so waiting for the lock never stalls the loop."""

    def __init__(self, store: SQLiteStore, file: File) -> None:
        self._store, self._file = store, file
        self._thread = ThreadPoolExecutor(1, "aiosluice-sqlite")

    async def step(
        self, changes: Sequence[tuple[str, Change]], takes: Sequence[Take], reads: Sequence[str]
    ) -> Outcome:
        return await self._run(lambda db: self._step(db, changes, takes, reads), write=True)

    async def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        prefix = after = name_prefix(budget)
        while after:
            states, after = await self._run(partial(_page, prefix=prefix, after=after), write=False)
            yield states

    async def close(self) -> None:
        closed = self._thread.submit(self._file.close)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)

    async def _run(self, work: Callable[[sqlite3.Connection], T], *, write: bool) -> T:
        def transact() -> T:
            with self._file.transaction(write=write) as db:
                return work(db)

        return await asyncio.get_running_loop().run_in_executor(self._thread, transact)

    def _step(
        self,
        db: sqlite3.Connection,
        changes: Sequence[tuple[str, Change]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> Outcome:
        born, now = _begin_step(db)
        rows: dict[str, Row] = {}

        def row(name: str) -> Row:
            if name not in rows:
                rows[name] = Row(db, name, now)
                rows[name].delete_expired(now)
            return rows[name]

        for name, change in changes:
            if isinstance(change, Put):
                row(name).put(change, now)
            else:
                row(name).advise(change, now, now)
        blocked: set[str] = set()
        verdicts = [self._decide(take, row, blocked, now) for take in takes]
        states = [row(name).snapshot(now) for name in reads]
        for meter in rows.values():
            meter.save()
        idle = "SELECT name FROM aiosluice_meters WHERE expires <= ? LIMIT ?"
        if names := db.execute(idle, (now, 64 + len(rows))).fetchall():
            db.executemany("DELETE FROM aiosluice_entries WHERE meter = ?", names)
            db.executemany("DELETE FROM aiosluice_meters WHERE name = ?", names)
        birth = born, self._file.inodes[0]  # a copy put in the file's place has another inode
        return Outcome(now, birth, dict.fromkeys(rows, birth), verdicts, states)

    def _decide(
        self, take: Take, row: Callable[[str], Row], blocked: set[str], now: float
    ) -> float | Refusal | None:
        ticket = take.ticket
        wanted = [(row(n.name), n, a) for n in ticket.route.needs if (a := ticket.taken[n.unit])]
        if any(need.name in blocked for _, need, _ in wanted):
            return None
        if refusals := [
            r for m, need, amount in wanted if (r := m.try_take(take, need, amount, now))
        ]:
            refusal = worst(refusals)
            blocked.add(ticket.route.needs[refusal.index].name)
            return refusal
        mark = 0.0
        for meter, need, amount in wanted:
            meter.put(self._store.entry(take.id, need, amount, pinned=take.pinned), now)
            if meter.claim[0] == take.id:
                meter.claim = ["", 0, 0, 0]
            if meter.note_grant(need, amount, ticket.headroom, now):
                mark = now
        return mark
