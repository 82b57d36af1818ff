"""One connection to a SQLite file, which follows its path and is never carried across a fork."""

from __future__ import annotations

import os
import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from threading import Lock
from weakref import WeakValueDictionary

from .._core.errors import StoreUnavailable

BUSY_WAIT = 1.0  # seconds for which one try waits for another process's lock


class File:
    """Shared by all the stores and threads of this process that use its path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.lock = Lock()
        self._db: sqlite3.Connection | None = None
        # The database, its log and the log's index, with the inodes that the connection has open.
        self._parts: list[str] = []
        self.inodes: list[int | None] = []

    @classmethod
    def at(cls, path: Path) -> File:
        with _files_lock:
            return _files.setdefault(path, cls(path))

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                if self._db and (None in self.inodes or self.inodes != self._inodes_now()):
                    self.disconnect()
                db = self._db or self._connect()
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.execute("COMMIT")
            except BaseException as error:
                self.disconnect()  # which rolls back
                if _code(error) in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB):
                    raise StoreUnavailable(str(error)) from error
                raise

    def close(self) -> None:
        with self.lock:
            self.disconnect()

    def disconnect(self) -> None:
        """Callers hold `lock`."""
        db, self._db = self._db, None
        if db is None:
            return
        now = self._inodes_now()
        if self.inodes and now[0] != self.inodes[0]:
            # The log of a database that is gone would corrupt the one that takes its place.
            for part, ours, found in zip(self._parts[1:], self.inodes[1:], now[1:], strict=True):
                if found == ours:
                    _remove(part)
        self.inodes = []
        db.close()

    def _inodes_now(self) -> list[int | None]:
        return [_inode(part) for part in self._parts]

    def _connect(self) -> sqlite3.Connection:
        real = os.path.realpath(self._path)
        self._parts = [str(self._path), f"{real}-wal", f"{real}-shm"]
        deadline = time.monotonic() + BUSY_WAIT
        while True:
            try:
                if None in self._inodes_now():
                    self._start_alone()
                db = self._db = sqlite3.connect(
                    self._path, BUSY_WAIT, isolation_level=None, check_same_thread=False
                )
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("PRAGMA synchronous = NORMAL")
                db.execute("PRAGMA schema_version").fetchall()  # a read opens all three parts
                self.inodes = self._inodes_now()
                return db
            except sqlite3.OperationalError as error:
                self.disconnect()
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(0.001, 0.01))

    def _start_alone(self) -> None:
        """Raise SQLITE_BUSY if another process is connected, and otherwise drop the log's index.

        While a part is missing, any connected process is using a deleted copy of it. Writing
        beside that process would corrupt the database, so it must notice and disconnect first.
        """
        with closing(sqlite3.connect(self._path, 0, isolation_level=None)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("BEGIN EXCLUSIVE")
            _remove(self._parts[2])


def _code(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for any other error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


_files: WeakValueDictionary[Path, File] = WeakValueDictionary()
_files_lock = Lock()
_held_for_fork = ExitStack()


def _before_fork() -> None:
    """Wait for running transactions, and close every connection until the fork is over.

    SQLite keeps a record of its file locks in memory. A child would inherit the record without
    the locks, and even its new connections would then write unprotected.
    """
    _files_lock.acquire()
    for file in list(_files.values()):
        _held_for_fork.enter_context(file.lock)
        file.disconnect()


def _after_fork() -> None:
    _held_for_fork.close()
    _files_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
