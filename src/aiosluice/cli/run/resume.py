"""Mending the record after a stop, and fitting it to today's input.

The steps are ordered so that a stop between any two loses nothing: a line is copied to the earlier
answers, and a job to the journal, before the record is replaced by one without it.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from ...providers import Jobs
from . import lines
from .answers import was_cut
from .files import ELSEWHERE, append, created, size_of, sync
from .inputs import Calls
from .jobs import active_job
from .lines import RUNNING, SAVED, START, TODO, UNKNOWN, RecordLine
from .matching import WHOLE, Match, Matching, Stored
from .messages import CannotStart, say
from .options import Options
from .results import Results

# Asking again needs a flag for all saved rows, or for more than this number and this share.
FEW_ROWS, FEW_SHARE = 20, 0.1


class Resumption:
    def __init__(self, results: Results, calls: Calls, given: Options, jobs: Jobs | None) -> None:
        """`jobs` is given if jobs are followed."""
        self._results, self._files, self._journal = results, results.files, results.journal
        self._calls, self._given, self._jobs = calls, given, jobs
        self._last_row = given.last_row(calls.count)
        self._matching = Matching(calls.db)
        self._written = bytearray()  # by their number in the latest run, the rows with a line

    def fill(self) -> None:
        """Give the results each row's state, and the record one line for each row that has one."""
        results, files, matching = self._results, self._files, self._matching
        matching.add(self._read(files.record, 0))
        matching.add(self._recover())
        if size_of(files.earlier):
            matching.add(self._read(files.earlier, self._journal.earlier_from))
        if matching.count_lines() or size_of(files.earlier):
            matching.match(self._last_row)
        self._check_changes()
        with ExitStack() as stack:
            paths = [path for path in (files.record, files.earlier) if path.exists()]
            self._sources = [stack.enter_context(path.open("rb")) for path in paths]
            is_unchanged = self._plan()
            if not is_unchanged:
                self._set_aside()
                self._write_draft()
        try:
            if not is_unchanged or results.counts[TODO]:
                results.begin_run()
            if not is_unchanged:
                files.record_draft.replace(files.record)
        finally:
            files.record_draft.unlink(missing_ok=True)

    def _read(self, path: Path, offset: int) -> Iterator[Stored]:
        """Take in the lines already there, and cut off a torn last one."""
        data = b"\n"
        with path.open("rb") as file, path.open("ab", buffering=0) as end:
            file.seek(offset)
            for number, data in enumerate(file, 1):
                if stored := self._stored(lines.parse(data, path), path, offset):
                    yield stored
                    offset += len(data)
                    continue
                start = b"{" if offset else START
                if data.endswith(b"\n") or not start.startswith(data[: len(start)].rstrip(b"\0")):
                    raise CannotStart(f"Line {number} of {path} is not this run's.", ELSEWHERE)
                end.truncate(offset)
                return
            if not data.endswith(b"\n"):
                append(end, b"\n")

    def _stored(self, line: RecordLine | None, path: Path, offset: int) -> Stored | None:
        if line is None:
            return None
        if line.digest:
            digest, max_tokens = line.digest, line.max_tokens
        elif call := self._journal.call_of_version_1(line.run, line.row):
            digest, max_tokens = call
        else:
            return None
        is_earlier = path is self._files.earlier
        if line.run == self._journal.run and not is_earlier:
            self._written += bytes(max(0, line.row + 1 - len(self._written)))
            self._written[line.row] = True
        cut = was_cut(line.body) if line.state == SAVED else False
        job_id = line.error.get("job_id")
        if self._jobs and line.state == SAVED:  # It was saved without --poll.
            job_id = active_job(line.body, self._jobs)
        tag = None if line.metadata is None else json.dumps(line.metadata, separators=(",", ":"))
        return Stored(
            is_earlier=is_earlier,
            offset=offset,
            id=line.id,
            digest=digest,
            reach=WHOLE if cut is False else max_tokens,
            is_cut=bool(cut),
            state=line.state,
            custom_id=line.custom_id,
            metadata=tag,
            job_id=job_id,
        )

    def _recover(self) -> Iterator[Stored]:
        """Give a line to each row that was sent and has none."""
        record = self._files.record
        with record.open("ab", buffering=0) as file:
            for data in self._missing_lines():
                if stored := self._stored(lines.parse(data, record), record, size_of(record)):
                    append(file, data)
                    yield stored
            sync(file)

    def _missing_lines(self) -> Iterator[bytes]:
        def is_written(row: int) -> bool:
            return row < len(self._written) and bool(self._written[row])

        for data in self._journal.last.splitlines(keepends=True):
            if (line := lines.parse(data, self._files.journal)) and not is_written(line.row):
                yield data
        error = lines.error_of(UNKNOWN, "sent, but no answer was saved")
        for row, id, custom_id, of_job in self._journal.sent():
            if not is_written(row):
                yield of_job or lines.write(id, custom_id, None, "null", error)

    def _check_changes(self) -> None:
        paid, cut, outdated, again = self._matching.changes()
        is_many = again > max(FEW_ROWS, FEW_SHARE * paid) or again == paid > 1
        if is_many and not self._given.ask_again:
            raise CannotStart(
                f"The input, prompt, model or settings have changed: {again:,} of the {paid:,} "
                f"rows in {self._files.output} would be asked again, and paid for again.",
                f"Add --ask-again to do so. Their answers are kept in {self._files.earlier.name}.",
            )
        if cut:
            say(f"Answers that a lower max_tokens cut short, to be asked again: {cut:,}")
        if outdated:
            where = self._files.earlier.name
            say(f"Answers to rows since changed or removed, kept in {where}: {outdated:,}")

    def _plan(self) -> bool:
        """Give each row its state. True if the record can stay as it is."""
        kept, results = 0, self._results
        for match in self._matching.matches():
            is_due = match.row <= self._last_row
            if is_due and match.state == UNKNOWN and self._given.resend_unknown:
                continue
            if is_due and match.job_id and self._jobs:
                results.adopt_job(self._calls[match.row], match.job_id, self._line(match))
                continue
            state = match.state
            if state == RUNNING and not self._jobs:
                if not self._given.no_poll:
                    raise CannotStart(
                        f"{self._files.output} has jobs that were started and not followed.",
                        "Add --poll with the path of a job, as in --poll '/v1/jobs/{id}'.",
                    )
                state = SAVED
            error = {} if state == SAVED else json.loads(self._line(match))["error"]
            name = f"{self._calls[match.row].custom_id}: {error.get('message')}" if error else ""
            results.count(match.row, state, match.offset, match.is_cut, name)
            kept += not (match.is_earlier or match.is_relabelled or state != match.state)
        return kept == self._matching.count_lines() == self._calls.count - results.counts[TODO]

    def _set_aside(self) -> None:
        displaced = self._matching.displaced()
        if (first := next(displaced, None)) is not None:
            with created(self._files.earlier, "a", like=self._files.record) as file:
                file.write(_line_at(self._sources[0], first))
                file.writelines(_line_at(self._sources[0], offset) for offset in displaced)

    def _write_draft(self) -> None:
        """Write the record anew, with one line for each row that keeps its line."""
        results = self._results
        try:
            with created(self._files.record_draft, "w", like=self._files.record) as file:
                for match in self._matching.matches():
                    if (state := results.states[match.row]) == TODO:
                        continue
                    data = self._line(match)
                    if match.is_relabelled:
                        call = self._calls[match.row]
                        data = lines.relabel(data, match.id, call.custom_id, call.metadata)
                    results.offsets[match.row] = file.tell()
                    file.write(data if state == match.state else lines.without_error(data))
        except BaseException:
            self._files.record_draft.unlink(missing_ok=True)
            raise

    def _line(self, match: Match) -> bytes:
        return _line_at(self._sources[match.is_earlier], match.offset)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()
