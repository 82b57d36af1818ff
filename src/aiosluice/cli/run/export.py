"""The output as a table: the input's rows with their answers, made from the record."""

import asyncio
import hashlib
import pickle
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from ..._core import jsontext
from .answers import as_text, flaw_of, for_table
from .files import created, size_of
from .inputs import Calls
from .lines import TODO
from .messages import CannotStart, require, say
from .results import NO_LINE, Results
from .table import Cells, fold
from .writers import LONGEST_CELL, MOST_COLUMNS, MOST_ROWS, is_exact, write_csv, write_xlsx

MOST_FIELDS = 200  # of JSON answers, that become columns
# While a run goes on, the table is rewritten at most this often, and for this share of the time.
REFRESH, REFRESH_SHARE = 10, 0.03
SMALL = 10_000  # rows; the first table of a larger input waits, as if one had just been written
SECONDS_A_ROW = 0.0001
BATCH = 200  # rows in one piece of the spool
ROOM = 500_000_000  # bytes; on a disk with less free, the table waits for the end of the run

RowAnswer = tuple[str, str, dict[str, Any]]  # a row's answer, its error, and the answer's fields
SKIPPED: RowAnswer = "", "", {}


def is_workbook(table: Path) -> bool:
    return table.suffix.lower() == ".xlsx"


def check_fits(table: Path, calls: Calls) -> None:
    if not is_workbook(table):
        return
    require("xlsxwriter")
    if calls.height >= MOST_ROWS or calls.width + 2 + MOST_FIELDS > MOST_COLUMNS:
        raise CannotStart(
            f"The input has {calls.height:,} rows and {calls.width:,} columns, and a sheet holds "
            f"{MOST_ROWS - 1:,} and {MOST_COLUMNS - 2 - MOST_FIELDS:,}. Give an --output in .csv."
        )


class _Abandoned(Exception):
    pass


class Export:
    """The table is written under another name and then renamed, so it is always whole."""

    def __init__(self, table: Path, calls: Calls, results: Results, encoding: str) -> None:
        self._table, self._calls, self._results, self._encoding = table, calls, results, encoding
        self._draft = results.files.table_draft
        self._abandon = threading.Event()
        self._notes: list[str] = []

    @asynccontextmanager
    async def kept_fresh(self) -> AsyncIterator[None]:
        """Rewrite the table now and then, so that even a run that is killed leaves one."""
        with ThreadPoolExecutor(1) as thread:
            task = asyncio.create_task(self._refresh(thread))
            try:
                yield
            finally:
                task.cancel()
                self._abandon.set()
        self._abandon.clear()  # Leaving the executor has waited for its thread.

    async def _refresh(self, thread: ThreadPoolExecutor) -> None:
        rows, files = self._calls.height, self._results.files
        await asyncio.sleep(0 if rows <= SMALL else rows * SECONDS_A_ROW / REFRESH_SHARE)
        while True:
            began = time.monotonic()
            try:
                if shutil.disk_usage(files.record).free > ROOM + 10 * size_of(files.record):
                    await asyncio.wrap_future(thread.submit(self._write_draft))
                    self._publish()
            except (OSError, sqlite3.Error):  # If it lasts, the final write reports it.
                self._draft.unlink(missing_ok=True)
            await asyncio.sleep(max(REFRESH, (time.monotonic() - began) / REFRESH_SHARE))

    def write(self) -> list[str]:
        """Give what the user should know about the table."""
        try:
            self._write_draft()
            self._publish()
        finally:
            self._draft.unlink(missing_ok=True)
        return self._notes

    def _publish(self) -> None:
        journal, table = self._results.journal, self._table
        journal.note_table(_sha256(self._draft))
        if size_of(table) and not journal.wrote_table(_sha256(table)):
            names = (table.with_stem(f"{table.stem}.edited-{n}") for n in count(1))
            kept = table.rename(next(name for name in names if not name.exists()))
            say(f"{table.name} had been edited. That version is now {kept.name}.")
        self._draft.replace(table)

    def _write_draft(self) -> None:
        self._notes = []
        like = self._table if self._table.exists() else self._results.files.record
        with tempfile.TemporaryFile() as spool, created(self._draft, "w", like):
            fields = self._spool_answers(spool)
            spool.seek(0)
            names = self._names(fields)
            rows = self._rows(names, fields, spool)
            if not is_workbook(self._table):
                is_tsv = self._table.suffix.lower() == ".tsv"
                separator = "\t" if is_tsv else self._calls.header.separator
                write_csv(self._draft, rows, separator, self._encoding)
            elif cut := write_xlsx(self._draft, rows, names):
                self._notes.append(
                    f"{cut:,} cells are over Excel's {LONGEST_CELL:,} characters, and are marked "
                    f"as cut. The answers are whole in {self._results.files.record.name}."
                )

    def _spool_answers(self, spool: IO[bytes]) -> list[str]:
        """Read each row's line once. The columns are known only when all have been read."""
        fields: dict[str, None] = {}
        answers = self._answers()
        while batch := list(islice(answers, BATCH)):
            self._check_wanted()
            for _, _, values in batch:
                if values and len(fields) <= MOST_FIELDS:
                    fields |= dict.fromkeys(values)
            pickle.dump(batch, spool)
        if len(fields) > MOST_FIELDS:
            self._notes.append(f"Only the first {MOST_FIELDS} fields of the answers are columns.")
        return list(fields)[:MOST_FIELDS]

    def _answers(self) -> Iterator[RowAnswer]:
        results = self._results
        with results.files.record.open("rb") as record:
            for row in range(1, self._calls.count + 1):
                if (offset := results.offsets[row]) != NO_LINE:
                    record.seek(offset)
                    yield _answer_in(jsontext.load(record.readline()))
                elif row in results.jobs:
                    yield "", "not finished", {}
                else:
                    yield "", "not sent" if results.states[row] == TODO else "not written", {}

    def _names(self, fields: list[str]) -> list[str]:
        """The input's columns, and then ours, each with a name of its own."""
        names = self._calls.header.names
        names = names + [""] * (self._calls.width - len(names))
        taken = set(map(fold, names))
        for place, name in enumerate(["answer", "error", *fields]):
            base = f"answer.{name}" if place > 1 and fold(name) in taken else name
            choices = (f"{base}_{n}" if n > 1 else base for n in count(1))
            names.append(next(choice for choice in choices if fold(choice) not in taken))
            taken.add(fold(names[-1]))
        return names

    def _rows(self, names: list[str], fields: list[str], spool: IO[bytes]) -> Iterator[Cells]:
        yield Cells(names)
        width = self._calls.width
        answers = (each for _ in count() for each in pickle.load(spool))
        for row, (texts, typed) in self._calls.cells():
            self._check_wanted()
            answer, error, values = next(answers) if row else SKIPPED
            texts += [*[""] * (width - len(texts)), answer, error]
            for name in fields:
                value = values.get(name)
                if is_exact(value) or isinstance(value, bool):
                    typed = {**typed, len(texts): (value, "General")}
                texts.append("" if value is None else as_text(value))
            yield Cells(texts, typed)

    def _check_wanted(self) -> None:
        if self._abandon.is_set():
            raise _Abandoned


def _answer_in(line: dict[str, Any]) -> RowAnswer:
    if error := line["error"]:
        return "", f"{error['code']}: {error['message']}", {}
    body = line["response"]["body"]
    if body is None and line["response"].get("body_base64"):
        return "", "not text: see body_base64 in the record", {}
    answer, fields = for_table(body)
    return answer, flaw_of(body), fields


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
