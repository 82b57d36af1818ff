"""Budgets in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import json
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from ..errors import StoreUnavailable
from .meter import EPSILON, Advice, Meter, worst
from .protocol import (
    Change,
    Link,
    MeterState,
    Need,
    Outcome,
    Put,
    Refusal,
    SharedStore,
    Take,
    unknown_layout,
)

T = TypeVar("T")

LAYOUT = 1
CLAIM_AFTER, CLAIM_FOR = 0.2, 0.25  # seconds
_TABLES = (
    "CREATE TABLE aiosluice_meters (name TEXT PRIMARY KEY, state TEXT, expires REAL) WITHOUT ROWID",
    "CREATE INDEX aiosluice_idle ON aiosluice_meters (expires)",
    "CREATE TABLE aiosluice_entries (meter TEXT, id TEXT, amount REAL, pinned INT, open INT,"
    " note TEXT, expires REAL, PRIMARY KEY (meter, id)) WITHOUT ROWID",
    "CREATE INDEX aiosluice_expiry ON aiosluice_entries (meter, expires)",
)
_SAVED = ("used", "pinned", "open", "peak", "peak_until", "limit", "claim", "expires")


class Row(Meter):
    """A meter during one transaction."""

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
        where = "FROM aiosluice_entries WHERE meter = ? AND expires <= ?"
        if gone := db.execute(f"SELECT amount, pinned, open {where}", (name, now)).fetchall():
            db.execute(f"DELETE {where}", (name, now))
            for amount, pinned, open in gone:
                self._count(-amount, pinned, open)
        self.forget(now)

    def _count(self, amount: float, pinned: bool, open: bool) -> None:
        sums = self.used + amount, self.pinned + amount * pinned, self.open + amount * open
        self.used, self.pinned, self.open = (total if total > EPSILON else 0 for total in sums)

    def put(self, put: Put, now: float) -> None:
        id, amount, ttl, pinned, open, note = put
        query = "SELECT amount, pinned, open, expires FROM aiosluice_entries WHERE meter=? AND id=?"
        if old := self._db.execute(query, (self.name, id)).fetchone():
            self._count(-old[0], old[1], old[2])
            amount, pinned, open = min(amount, old[0]), pinned and old[1], open and old[2]
        elif ttl is None:
            return
        if ttl == 0:
            self._db.execute(
                "DELETE FROM aiosluice_entries WHERE meter=? AND id=?", (self.name, id)
            )
            return
        expires = old[3] if ttl is None else now + ttl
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

    def snapshot(self, now: float) -> MeterState:
        query = "SELECT id, amount, note FROM aiosluice_entries WHERE meter = ? AND note != ''"
        noted = () if self.per else self._db.execute(query, (self.name,))
        notes = {id: (amount, note) for id, amount, note in noted}
        return self.state(self.name, now)._replace(limit=self.limit, notes=notes)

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

    def __repr__(self) -> str:
        return f"<SQLiteStore {self.path}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Link]:
        link = _Link(self)
        try:
            yield link
        finally:
            await link.close()


class _Link:
    """All SQL runs on one thread of its own, so waiting for the lock never stalls the loop."""

    def __init__(self, store: SQLiteStore) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "aiosluice-sqlite")
        self._db: sqlite3.Connection | None = None

    async def step(
        self, changes: Sequence[tuple[str, Change]], takes: Sequence[Take], reads: Sequence[str]
    ) -> Outcome:
        return await self._run(lambda db: self._step(db, changes, takes, reads))

    async def names(self) -> list[str]:
        query = "SELECT name FROM aiosluice_meters WHERE expires > ?"
        return await self._run(lambda db: [name for (name,) in db.execute(query, (time.time(),))])

    async def close(self) -> None:
        closed = self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self._db is None:
                self._db = sqlite3.connect(self._store.path, timeout=1, isolation_level=None)
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.execute("PRAGMA synchronous = NORMAL")
                self._born = self._within(self._db, self._lay_out)
            return self._within(self._db, work)
        except BaseException as error:
            self._disconnect()  # which rolls back
            if getattr(error, "sqlite_errorcode", 0) in (
                sqlite3.SQLITE_CANTOPEN,
                sqlite3.SQLITE_NOTADB,
            ):
                raise StoreUnavailable(str(error)) from error
            raise

    @staticmethod
    def _within(db: sqlite3.Connection, work: Callable[[sqlite3.Connection], T]) -> T:
        db.execute("BEGIN IMMEDIATE")
        result = work(db)
        db.execute("COMMIT")
        return result

    @staticmethod
    def _lay_out(db: sqlite3.Connection) -> float:
        db.execute("CREATE TABLE IF NOT EXISTS aiosluice_layout (version INT, born REAL)")
        if (found := db.execute("SELECT * FROM aiosluice_layout").fetchone()) is None:
            found = LAYOUT, time.time()
            db.execute("INSERT INTO aiosluice_layout VALUES (?, ?)", found)
            for statement in _TABLES:
                db.execute(statement)
        if found[0] != LAYOUT:
            raise unknown_layout(found[0], LAYOUT)
        return float(found[1])

    def _step(
        self,
        db: sqlite3.Connection,
        changes: Sequence[tuple[str, Change]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> Outcome:
        now = time.time()
        rows: dict[str, Row] = {}

        def row(name: str) -> Row:
            return rows.get(name) or rows.setdefault(name, Row(db, name, now))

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
        return Outcome(self._born, verdicts, states)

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
            meter.put(
                Put(take.id, amount, self._store.ttl(need), not need.span, need.refundable), now
            )
            if meter.claim[0] == take.id:
                meter.claim = ["", 0, 0, 0]
            if meter.note_grant(need, amount, ticket.headroom, now):
                mark = now
        return mark
