"""Budgets in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeVar

from .._core.feedback import Update
from .._core.meter import MeterState, seen
from .._core.quota import Denied, Seen, longest
from ._base import PAGE, Connection, Entry, Granted, SharedStore, StepResult, Take
from ._layout import SQLITE_CLOCK_TABLE, SQLITE_TABLES, VERSION, name_prefix, unknown_version
from ._sqlite_clock import Instant, instant_after
from ._sqlite_file import File
from ._sqlite_meter import SQLiteMeter
from ._sqlite_thread import WorkerThread

__all__ = ["SQLiteStore"]

T = TypeVar("T")


class SQLiteStore(SharedStore):
    """Budgets that the processes of one machine share. The file must be on a local disk.

    Args:
        path: The file, which is made if it is missing.
        lease: Seconds after which a dead worker's slots come back.
        patience: Seconds for which calls wait while the file is locked or cannot be written.
    """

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
    async def connect(self) -> AsyncIterator[Connection]:
        connection, pid = _Connection(self, self._file), os.getpid()
        try:
            yield connection
        finally:
            if pid == os.getpid():  # a forked child does not have the connection's thread
                await connection.close()


def _layout(db: sqlite3.Connection) -> tuple[int, float]:
    """The file's version, which is 0 if it has no tables of ours yet, and when they were made."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'aiosluice_layout'").fetchall():
        return 0, 0
    version, created = db.execute("SELECT version, born FROM aiosluice_layout").fetchone()
    if version not in (1, VERSION):
        raise unknown_version(version)
    return version, created


def _instant(db: sqlite3.Connection, version: int) -> Instant:
    """Version 1 ran on the wall clock, so its times hold on a clock that starts from there."""
    last = db.execute("SELECT * FROM aiosluice_clock").fetchone() if version == VERSION else None
    return instant_after(last and Instant(*last))


def _begin_step(db: sqlite3.Connection) -> tuple[float, float]:
    """Bring the layout and the clock up to date. Gives when the store was made, and the time."""
    version, created = _layout(db)
    instant = _instant(db, version)
    if version == 0:
        created = instant.now
        for statement in SQLITE_TABLES:
            db.execute(statement)
        db.execute("INSERT INTO aiosluice_layout VALUES (1, ?)", (created,))
    if version < 2:
        db.execute(SQLITE_CLOCK_TABLE)
        db.execute("UPDATE aiosluice_layout SET version = 2")
    db.execute(
        "REPLACE INTO aiosluice_clock (rowid, now, wall, uptime, boot) VALUES (1, ?, ?, ?, ?)",
        instant,
    )
    return created, instant.now


def _page(db: sqlite3.Connection, prefix: str, after: str) -> tuple[list[MeterState], str]:
    """The next meters whose names have this prefix, and where to go on from, if anywhere."""
    version, _ = _layout(db)
    if not version:
        return [], ""
    now = _instant(db, version).now
    query = "SELECT name, expires FROM aiosluice_meters WHERE name > ? AND name < ? ORDER BY name"
    found = db.execute(f"{query} LIMIT {PAGE}", (after, prefix + "\x7f")).fetchall()
    states = [SQLiteMeter(db, name, now).summary(now) for name, expires in found if expires > now]
    return states, found[-1][0] if len(found) == PAGE else ""


class _Connection:
    """All SQL runs on one thread of its own, so waiting for the lock never stalls the loop."""

    def __init__(self, store: SQLiteStore, file: File) -> None:
        self._store, self._file = store, file
        self._thread = WorkerThread("aiosluice-sqlite")

    async def step(
        self,
        changes: Sequence[tuple[str, Entry | Update]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> StepResult:
        return await self._run(lambda db: self._step(db, changes, takes, reads), write=True)

    async def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        prefix = after = name_prefix(budget)
        while after:
            states, after = await self._run(partial(_page, prefix=prefix, after=after), write=False)
            yield states

    async def close(self) -> None:
        closed = self._thread.submit(self._file.close)
        self._thread.stop()
        await asyncio.wrap_future(closed)

    async def _run(self, work: Callable[[sqlite3.Connection], T], *, write: bool) -> T:
        def transact() -> T:
            with self._file.transaction(write=write) as db:
                return work(db)

        return await asyncio.wrap_future(self._thread.submit(transact))

    def _step(
        self,
        db: sqlite3.Connection,
        changes: Sequence[tuple[str, Entry | Update]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> StepResult:
        created, now = _begin_step(db)
        meters: dict[str, SQLiteMeter] = {}

        def meter(name: str) -> SQLiteMeter:
            if name not in meters:
                meters[name] = SQLiteMeter(db, name, now)
                meters[name].delete_expired(now)
            return meters[name]

        for name, change in changes:
            if isinstance(change, Entry):
                meter(name).put(change, now)
            else:
                meter(name).learn(change, now, now)
        blocked: set[str] = set()
        decisions = [self._decide(take, meter, blocked, now) for take in takes]
        states = [replace(meter(name).summary(now), notes=meter(name).notes()) for name in reads]
        for changed in meters.values():
            changed.save()
        idle = "SELECT name FROM aiosluice_meters WHERE expires <= ? LIMIT ?"
        if names := db.execute(idle, (now, 64 + len(meters))).fetchall():
            db.executemany("DELETE FROM aiosluice_entries WHERE meter = ?", names)
            db.executemany("DELETE FROM aiosluice_meters WHERE name = ?", names)
        generation = created, self._file.inodes[0]  # a copy in the file's place has another inode
        return StepResult(now, generation, dict.fromkeys(meters, generation), decisions, states)

    def _decide(
        self, take: Take, meter: Callable[[str], SQLiteMeter], blocked: set[str], now: float
    ) -> Granted | Denied | None:
        reservation = take.reservation
        wanted = reservation.wanted()
        if any(quota.meter in blocked for quota in wanted):
            return None
        amounts, headroom, quotas = reservation.reserved, reservation.headroom, reservation.quotas
        denials = [d for q in wanted if (d := meter(q.meter).check_take(take, q, now))]
        turns = [meter(q.meter).check_turn(q, amounts[q.index], headroom, now) for q in wanted]
        delay = max((turn.wait for turn in turns if turn), default=0)
        if denials := denials + [turn for turn in turns if turn and turn.wait > take.lead]:
            denied = longest(denials)
            blocked.add(denied.quota.meter)
            return denied
        before, mark = Seen(), 0.0
        if quotas.server:
            tokens = meter(quotas.server_tokens.meter) if quotas.server_tokens else None
            before = seen(meter(quotas.server.meter), tokens)
        for quota in wanted:
            granting, amount = meter(quota.meter), amounts[quota.index]
            if not quota.burst:
                granting.put(
                    self._store.entry(take.id, quota, amount, pinned=take.pinned), now + delay
                )
            granting.end_claim(take)
            if granting.note_grant(quota, amount, headroom, now + delay):
                mark = now
        return Granted(mark, delay, before)
