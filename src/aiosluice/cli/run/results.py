"""The output file and its journal: which rows are saved, and which may have been paid for.

The output is the record: a row is whatever its line says. The journal beside it, an SQLite file
that is also the lock, adds what a sudden stop would lose: which rows were sent, and a copy of the
line being written. A row that was sent and has no line is of unknown outcome.
"""

import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from .inputs import Call, Calls
from .messages import Refusal
from .redaction import Redactor
from .replies import Reply

VERSION = 1  # of the journal, and of the output, where each line's id carries it
APPLICATION = int.from_bytes(b"slce")
LINE_ID = re.compile(r"aiosluice-v(\d+)-(\w+)-(\d+)")
TODO, SAVED, REFUSED, UNKNOWN = range(4)
CODES = {REFUSED: "refused", UNKNOWN: "outcome_unknown"}
MOST_NAMED = {REFUSED: 10, UNKNOWN: 1000}
ELSEWHERE = "Choose another --output."
START_OVER = "Choose another --output, or delete that one to start over."


class Results:
    """An output, locked and mended. `states` goes by row, `counts` and `named` by state."""

    def __init__(self, path: Path, journal: sqlite3.Connection, calls: Calls, key: str) -> None:
        self.path = path
        self.states = bytearray(calls.count + 1)
        self.counts = [calls.count, 0, 0, 0]
        self.named: dict[int, list[str]] = {REFUSED: [], UNKNOWN: []}
        self.cut = 0
        self.redactor = Redactor(key)
        self._journal = journal
        self._calls = calls
        self._file = path.open("ab", buffering=0)

    @classmethod
    @contextmanager
    def open(cls, path: Path, calls: Calls, key: str, resend_unknown: bool) -> Iterator["Results"]:
        path = path.resolve()
        with _journal(path, calls.fingerprint) as db, closing(cls(path, db, calls, key)) as self:
            self._read()
            self._recover()
            self._drop({REFUSED, UNKNOWN} if resend_unknown else {REFUSED})
            yield self

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                os.fsync(self._file.fileno())

    def mark(self, row: int, sent: bool) -> None:
        """Record that an attempt is about to leave, or that it came to nothing."""
        change = "REPLACE INTO sent VALUES (?)" if sent else "DELETE FROM sent WHERE row = ?"
        self._journal.execute(change, (row,))

    def save(self, call: Call, state: int, reply: Reply | None = None, reason: str = "") -> int:
        """Append a row's line, and return its size."""
        error = None
        if state != SAVED:
            error = {"code": CODES[state], "message": self.redactor.text(reason)[:500]}
        line = (
            f'{{"id": "aiosluice-v{VERSION}-{self._calls.fingerprint}-{call.row}", '
            f'"custom_id": {json.dumps(call.custom_id)}, '
            f'"response": {reply.to_json(self.redactor) if reply else "null"}, '
            f'"error": {json.dumps(error)}}}\n'
        ).encode()
        response = reply and {"body": reply.document}
        record = {"custom_id": call.custom_id, "response": response, "error": error}
        try:
            self._journal.execute("UPDATE run SET last = ?", (line,))
        finally:
            try:
                self._append(line)
            except OSError:
                self._count(call.row, UNKNOWN, record | {"error": {"message": "not written"}})
                raise
            self._count(call.row, state, record)
        return len(line)

    def _append(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:  # Leave no stump for a shorter line to be joined to.
            self._file.truncate(self.path.stat().st_size - written)
            raise

    def _count(self, row: int, state: int, record: dict[str, Any]) -> None:
        self.counts[self.states[row]] -= 1
        self.counts[state] += 1
        self.states[row] = state
        if state == SAVED:
            self.cut += _is_cut(record["response"]["body"])
        elif len(self.named[state]) < MOST_NAMED[state]:
            self.named[state].append(f"{record['custom_id']}: {record['error']['message']}")

    def _parse(self, line: bytes) -> tuple[int, int, dict[str, Any]] | None:
        """Give a line's row, state and record, if it is one of this run's."""
        try:
            record = json.loads(line)
            version, fingerprint, row = LINE_ID.findall(record["id"])[0]
            _check_version(self.path, int(version))
            code = record["error"] and record["error"]["code"]
            state = {None: SAVED, CODES[REFUSED]: REFUSED, CODES[UNKNOWN]: UNKNOWN}[code]
        except (ValueError, LookupError, TypeError):
            return None
        ours = fingerprint == self._calls.fingerprint and 0 < int(row) <= self._calls.count
        return (int(row), state, record) if ours else None

    def _read(self) -> None:
        """Take in the lines already there, and cut off a torn last one."""
        size, line = 0, b"\n"
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if parsed := self._parse(line):
                    self._count(*parsed)
                    size += len(line)
                    continue
                start = b"{" if size else b'{"id": "aiosluice-v'
                if line.endswith(b"\n") or not start.startswith(line[: len(start)].rstrip(b"\0")):
                    raise Refusal(f"Line {number} of {self.path} is not this run's.", ELSEWHERE)
                self._file.truncate(size)
                return
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def _recover(self) -> None:
        """Give a line to each row that was sent and has none."""
        (last,) = self._journal.execute("SELECT last FROM run").fetchone()
        if (parsed := self._parse(last)) and self.states[parsed[0]] == TODO:
            self._append(last)
            self._count(*parsed)
        sent = self._journal.execute("SELECT row FROM sent")
        for row in [row for (row,) in sent if self.states[row] == TODO]:
            self.save(self._calls[row], UNKNOWN, reason="sent, but no answer was saved")

    def _drop(self, states: set[int]) -> None:
        """Take out the lines of the rows to be sent again, so that each row keeps to one line."""
        if not any(self.counts[state] for state in states):
            return
        # The journal forgets first: a stop in between leaves the lines, which still tell all.
        rows = ((row,) for row, state in enumerate(self.states) if state in states)
        with self._journal:
            self._journal.execute("BEGIN")
            self._journal.execute("UPDATE run SET last = x''")
            self._journal.executemany("DELETE FROM sent WHERE row = ?", rows)
        self.close()
        kept = self.path.with_name(f"{self.path.name}.journal-copy")
        try:
            with self.path.open("rb") as old, kept.open("wb") as new:
                shutil.copymode(self.path, kept)
                for line in old:
                    if (parsed := self._parse(line)) and parsed[1] not in states:
                        new.write(line)
                new.flush()
                os.fsync(new.fileno())
            kept.replace(self.path)
        finally:
            kept.unlink(missing_ok=True)
        self._file = self.path.open("ab", buffering=0)
        for state in states:
            self.states = self.states.replace(bytes([state]), bytes([TODO]))
            self.counts[TODO] += self.counts[state]
            self.counts[state], self.named[state] = 0, []


@contextmanager
def _journal(output: Path, fingerprint: str) -> Iterator[sqlite3.Connection]:
    """Lock the journal, having checked that it and the output belong to these calls."""
    path = output.with_name(f"{output.name}.journal")
    foreign = Refusal(f"{output} exists, and {path.name} does not show it to be ours.", ELSEWHERE)
    if output.exists() and (not output.is_file() or (output.stat().st_size and not path.exists())):
        raise foreign
    if not os.access(output.parent, os.W_OK):
        raise Refusal(f"The folder {output.parent} is missing or read-only.")
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as db:
        try:
            db.execute("PRAGMA page_size = 1024")  # each row costs two pages
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Refusal(f"Another run is writing {output}.") from error
            raise Refusal(f"Cannot use {path}: {error}.") from error
        known = db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if known:
            if db.execute("PRAGMA application_id").fetchone() != (APPLICATION,):
                raise Refusal(f"{path} is not a journal of ours.", ELSEWHERE)
            _check_version(path, *db.execute("PRAGMA user_version").fetchone())
        elif output.exists() and output.stat().st_size:
            raise foreign
        # A commit reaches the operating system at once, so it outlives the process, with no fsync.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        if not (known and output.exists()):
            db.executescript(f"""
                BEGIN; PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION};
                DROP TABLE IF EXISTS sent; CREATE TABLE sent (row INTEGER PRIMARY KEY);
                DROP TABLE IF EXISTS run;
                CREATE TABLE run AS SELECT '{fingerprint}' AS fingerprint, x'' AS last; COMMIT""")
        if db.execute("SELECT fingerprint FROM run").fetchone() != (fingerprint,):
            raise Refusal(f"The input or prompt has changed since {output} began.", START_OVER)
        yield db


def _check_version(path: Path, version: int) -> None:
    if version != VERSION:
        raise Refusal(f"{path} is in format version {version}; this release reads {VERSION} only.")


def _is_cut(body: Any) -> bool:
    match body:
        case {"choices": [*choices]}:
            return any(isinstance(c, dict) and c.get("finish_reason") == "length" for c in choices)
        case {"incomplete_details": {"reason": reason}} | {"stop_reason": reason}:
            return reason in ("max_output_tokens", "max_tokens")
    return False
