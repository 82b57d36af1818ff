"""The journal: an SQLite file beside the output, which is also its lock.

The record says what became of each row. The journal adds what a sudden stop would lose: which
rows the latest run sent, the ids of their jobs, and a copy of the lines being written.
"""

import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Self

from .files import ELSEWHERE, Files, size_of
from .lines import START, VERSION, check_version, line_id
from .messages import CannotStart
from .recipe import RowCall

APPLICATION = int.from_bytes(b"slce")
TABLES = {
    # One row. `earlier_from` is where this job's part of the file of earlier answers begins.
    "run": "name TEXT, last BLOB, earlier_from INTEGER",
    # `line` is what to write for a job if its end is never seen.
    "sent": "row INTEGER PRIMARY KEY, id TEXT, custom_id TEXT, line BLOB",
    # The calls behind the lines of version 1.
    "version_1": "row INTEGER PRIMARY KEY, run TEXT, digest TEXT, max_tokens INTEGER",
    # The SHA-256 of each table that we wrote, to tell one that the user has edited.
    "tables": "sha256 TEXT",
}


class Journal:
    def __init__(self, db: sqlite3.Connection, files: Files) -> None:
        self.db, self._files = db, files
        self.version = 0  # while it is new
        self.run = ""  # the name of the latest run

    @classmethod
    @contextmanager
    def open(cls, files: Files) -> Iterator[Self]:
        """Lock the journal, having checked that it and the output are ours."""
        if not files.journal.exists():
            _check_unused(files)
        with closing(sqlite3.connect(files.journal, timeout=0, isolation_level=None)) as db:
            journal = cls(db, files)
            journal._lock()
            yield journal

    def _lock(self) -> None:
        db, files = self.db, self._files
        try:
            db.execute("PRAGMA page_size = 1024")  # each row costs two pages
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise CannotStart(f"Another run is writing {files.output}.") from error
            raise CannotStart(f"Cannot use {files.journal}: {error}.") from error
        if db.execute("SELECT 1 FROM sqlite_master").fetchone():
            if db.execute("PRAGMA application_id").fetchone() != (APPLICATION,):
                raise CannotStart(f"{files.journal} is not a journal of ours.", ELSEWHERE)
            (self.version,) = db.execute("PRAGMA user_version").fetchone()
            check_version(files.journal, self.version)
        else:
            _check_unused(files)
        # A commit reaches the operating system at once, so it outlives the process, with no fsync.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        if self.version == VERSION:
            (self.run,) = db.execute("SELECT name FROM run").fetchone()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.db:
            self.db.execute("BEGIN")
            yield

    def lay_out(self, run: str = "", last: bytes = b"") -> None:
        """Make empty tables, within a transaction."""
        db = self.db
        db.execute(f"PRAGMA application_id = {APPLICATION}")
        db.execute(f"PRAGMA user_version = {VERSION}")
        for name, columns in TABLES.items():
            if name != "tables":  # The table of a job that starts over is still ours.
                db.execute(f"DROP TABLE IF EXISTS {name}")
            db.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
        db.execute("INSERT INTO run VALUES (?, ?, ?)", (run, last, size_of(self._files.earlier)))
        self.version, self.run = VERSION, run

    def begin_run(self) -> None:
        """Forget the run before, within a transaction. Its lines must be on disk."""
        self.run = secrets.token_hex(4)
        self.db.execute("UPDATE run SET name = ?, last = x''", (self.run,))
        self.db.execute("DELETE FROM sent")

    @property
    def earlier_from(self) -> int:
        return int(self.db.execute("SELECT earlier_from FROM run").fetchone()[0])

    @property
    def last(self) -> bytes:
        return bytes(self.db.execute("SELECT last FROM run").fetchone()[0])

    @last.setter
    def last(self, lines: bytes) -> None:
        self.db.execute("UPDATE run SET last = ?", (lines,))

    def sent(self) -> Iterable[tuple[int, str, str, bytes | None]]:
        return self.db.execute("SELECT row, id, custom_id, line FROM sent")

    def note_sent(self, calls: Sequence[RowCall], line: bytes | None = None) -> None:
        """An attempt is about to leave, or has started the job that `line` describes."""
        rows = [(call.row, line_id(call, self.run), call.custom_id, line) for call in calls]
        self._change("REPLACE INTO sent VALUES (?, ?, ?, ?)", rows)

    def note_unsent(self, calls: Sequence[RowCall]) -> None:
        """The attempt came to nothing, so a kill leaves these rows free to be sent."""
        self._change("DELETE FROM sent WHERE row = ?", [(call.row,) for call in calls])

    def _change(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        if len(rows) == 1:
            self.db.execute(statement, rows[0])
        elif rows:
            with self.transaction():
                self.db.executemany(statement, rows)

    def call_of_version_1(self, run: str, row: int) -> tuple[str, int] | None:
        query = "SELECT digest, max_tokens FROM version_1 WHERE row = ? AND run = ?"
        found: tuple[str, int] | None = self.db.execute(query, (row, run)).fetchone()
        return found

    def note_table(self, sha256: str) -> None:
        if not self.wrote_table(sha256):
            self.db.execute("INSERT INTO tables VALUES (?)", (sha256,))

    def wrote_table(self, sha256: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM tables WHERE sha256 = ?", (sha256,)).fetchone())


def _check_unused(files: Files) -> None:
    for path in (files.output, files.record, files.earlier):
        if size_of(path):
            with path.open("rb") as file:
                if path == files.earlier and file.read(len(START)) == START:
                    continue
            raise CannotStart(
                f"{path} exists, and {files.journal.name} does not show it to be ours.", ELSEWHERE
            )
