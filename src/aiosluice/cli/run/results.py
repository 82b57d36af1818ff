"""What became of each row, kept in memory and written to the record and the journal."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from . import lines
from .answers import was_cut
from .files import Files, append, size_of, sync
from .journal import Journal
from .lines import REFUSED, RUNNING, SAVED, STATES, TODO, UNKNOWN
from .recipe import RowCall
from .redaction import Redactor
from .replies import RawReply

MOST_NAMED = {REFUSED: 10, UNKNOWN: 1000}
NO_LINE = -1


class Result(NamedTuple):
    call: RowCall
    state: int
    reply: RawReply | None = None
    reason: str = ""
    job_id: str | None = None


class OpenJob(NamedTuple):
    """A job whose end has not been seen."""

    call: RowCall
    id: str
    line: bytes  # what the record gets if the run ends first


class Results:
    """`states`, `offsets` and `jobs` go by row, `counts` and `named` by state."""

    def __init__(self, files: Files, journal: Journal, rows: int, key: str) -> None:
        self.files, self.journal = files, journal
        self.states = bytearray(rows + 1)
        self.offsets = array("q", [NO_LINE]) * (rows + 1)
        self.counts = [rows if state == TODO else 0 for state in STATES]
        self.named: dict[int, list[str]] = {REFUSED: [], UNKNOWN: []}
        self.jobs: dict[int, OpenJob] = {}
        self.cut = 0
        self.redactor = Redactor(key)
        self._unwritten = b""  # lines that the record had no room for

    def count(self, row: int, state: int, offset: int, is_cut: Any, name: str) -> None:
        self.counts[self.states[row]] -= 1
        self.counts[state] += 1
        self.offsets[row], self.states[row] = offset, state
        self.cut += bool(is_cut)
        if state in self.named and len(self.named[state]) < MOST_NAMED[state]:
            self.named[state].append(name)

    def adopt_job(self, call: RowCall, job_id: str, line: bytes) -> None:
        """Take over an earlier run's job, before `begin_run`."""
        self.jobs[call.row] = OpenJob(call, job_id, line)

    def begin_run(self) -> None:
        with self.journal.transaction():
            self.journal.begin_run()
            for call, job_id, line in list(self.jobs.values()):
                old = lines.parse(line, self.files.record)
                assert old
                self.note_job(call, job_id, RawReply.of(old.body))

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.files.record.open("ab", buffering=0) as self._file:
            self._size = size_of(self.files.record)
            try:
                yield
            finally:
                sync(self._file)

    def note_job(self, call: RowCall, job_id: str, reply: RawReply) -> None:
        line = self._line(Result(call, RUNNING, reply, f"the job {job_id} had not ended", job_id))
        self.jobs[call.row] = OpenJob(call, job_id, line)
        self.journal.note_sent([call], line)

    def leave_jobs(self) -> None:
        """Give each open job its line, for the next run to follow."""
        for call, _, line in self.jobs.values():
            append(self._file, line)
            self.count(call.row, RUNNING, self._size, False, "")
            self._size += len(line)

    def save(self, results: Sequence[Result]) -> int:
        """Append the rows' lines, and return their size."""
        new = list(map(self._line, results))
        data = b"".join(new)
        try:
            self.journal.last = self._unwritten + data
        finally:
            try:
                append(self._file, data)
            except OSError:
                self._unwritten += data
                for call, *_ in results:
                    self.jobs.pop(call.row, None)
                    self.count(call.row, UNKNOWN, NO_LINE, False, f"{call.custom_id}: not written")
                raise
            for (call, state, reply, reason, _), line in zip(results, new, strict=True):
                is_cut = state == SAVED and reply and was_cut(reply.document)
                name = "" if state == SAVED else f"{call.custom_id}: {self._message(reason)}"
                self.jobs.pop(call.row, None)
                self.count(call.row, state, self._size, is_cut, name)
                self._size += len(line)
        return len(data)

    def _line(self, result: Result) -> bytes:
        call, state, reply, reason, job_id = result
        response = reply.to_json(self.redactor) if reply else "null"
        error = None if state == SAVED else lines.error_of(state, self._message(reason), job_id)
        id = lines.line_id(call, self.journal.run)
        return lines.write(id, call.custom_id, call.metadata, response, error)

    def _message(self, reason: str) -> str:
        return self.redactor.text(reason)[:500]
