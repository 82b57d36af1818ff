"""The input file as calls: read once, checked whole, and kept aside for sending."""

import json
import pickle
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...errors import NeverFits
from .csv_input import read_csv
from .files import OTHER_WORKBOOKS, WORKBOOKS
from .json_input import read_values
from .messages import CannotStart, require, say
from .recipe import Draft, Recipe, RowCall, Template
from .table import Cells, Header, Table
from .text import read_pieces, whole_lines

MOST_FAULTS = 20
SMALL_BODY = 2000  # bytes
SELECT = f"SELECT {', '.join(RowCall._fields)} FROM calls"


class Calls:
    """Every call of a file, in a temporary database.

    So memory stays flat, and what is sent is what was checked, even if the file is then edited.
    """

    def __init__(
        self,
        recipe: Recipe,
        quote: Callable[..., object],
        keep_cells: bool = False,
        on_row: Callable[[Draft, Any], None] | None = None,
    ) -> None:
        """`on_row` is shown each good row's draft, and the JSON value that it came from, if any."""
        self._recipe, self._quote = recipe, quote
        self._keep_cells, self._on_row = keep_cells, on_row
        self._faults: list[str] = []
        self._longest_quoted = 0
        # A table is written from another thread, which only reads, with queries of its own.
        self.db = sqlite3.connect("", check_same_thread=False)
        self.db.executescript("""
            PRAGMA cache_size = -16000; PRAGMA journal_mode = OFF;
            CREATE TABLE calls (
                row INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, method, url, body,
                digest TEXT, max_tokens INTEGER, metadata TEXT, line);
            CREATE TABLE cells (row, cells)""")
        self.count = 0
        self.header = Header(1, ["custom_id", "body"])
        self.height = self.width = 0  # of the input as a table, without its header

    def read(self, source: Path, encoding: str) -> None:
        table, suffix = self._recipe.table, source.suffix.lower()
        if suffix in OTHER_WORKBOOKS:
            raise CannotStart(f"{suffix} files cannot be read. Save {source} as .xlsx or CSV.")
        if suffix in WORKBOOKS and not table:
            raise CannotStart("A workbook needs --prompt, as in --prompt 'Classify: {text}'.")
        if table and table.sheet is not None and suffix not in WORKBOOKS:
            raise CannotStart(f"--sheet applies to .xlsx files, and {source} is not one.")
        if table:
            self._read_table(source, encoding, table)
        else:
            self._read_json(source, encoding)
        if self._faults or not self.count:
            raise CannotStart(
                f"{source} has {'bad' if self._faults else 'no'} rows.", *self._faults
            )
        self.width = max(self.width, len(self.header.names))

    def __iter__(self) -> Iterator[RowCall]:
        return map(RowCall._make, self.db.execute(f"{SELECT} ORDER BY row"))

    def __getitem__(self, row: int) -> RowCall:
        return RowCall._make(self.db.execute(f"{SELECT} WHERE row = ?", (row,)).fetchone())

    def urls(self) -> Iterator[str]:
        return (url for (url,) in self.db.execute("SELECT DISTINCT url FROM calls"))

    def cells(self) -> Iterator[tuple[int | None, Cells]]:
        """The input as a table, each row with the number of its call unless it was skipped."""
        if self._recipe.table:
            for row, cells in self.db.execute("SELECT row, cells FROM cells ORDER BY rowid"):
                yield row, Cells(*pickle.loads(cells))
        else:
            query = "SELECT row, custom_id, body, metadata FROM calls ORDER BY row"
            for row, custom_id, body, tag in self.db.execute(query):
                yield row, Cells([custom_id, (body or b"").decode(), tag or ""][: self.width])

    def close(self) -> None:
        self.db.close()

    def _read_json(self, source: Path, encoding: str) -> None:
        has_metadata = withholds_metadata = False
        for line, row in read_values(read_pieces(source, encoding), self._fault):
            if not isinstance(row, dict):
                self._fault(line, "not a JSON object")
                continue
            draft = self._recipe.draft(row)
            if not self._add(line, self._recipe.call, draft):
                continue
            if self._on_row:
                self._on_row(draft, row)
            if draft.metadata is not None:
                has_metadata = True
                withholds_metadata |= draft.is_bare and not self._recipe.sends_metadata(draft)
        self.height = self.count
        if has_metadata:
            self.header.names.append("metadata")
        if withholds_metadata:
            say(
                "metadata is copied to the output. It is not sent, as this endpoint is not known "
                'to take it. To send it, put it inside a batch row\'s "body".'
            )

    def _read_table(self, source: Path, encoding: str, table: Table) -> None:
        template = Template(self._recipe)
        with ExitStack() as stack:
            if source.suffix.lower() in WORKBOOKS:
                require("openpyxl")
                from .xlsx_input import read_sheet  # openpyxl is slow to import

                grid = stack.enter_context(read_sheet(source, table))
            else:
                grid = read_csv(whole_lines(read_pieces(source, encoding)), table, self._fault)
            self.header = grid.header
            if not grid.header.names:
                return
            for line, custom_id, prompt, cells in table.rows(grid, self._fault):
                is_call = prompt and self._add(line, template.call, custom_id, prompt)
                if prompt and self._on_row:
                    self._on_row(template.draft(custom_id, prompt), None)
                if self._keep_cells:
                    kept = self.count if is_call else None, pickle.dumps(tuple(cells))
                    self.db.execute("INSERT INTO cells VALUES (?, ?)", kept)
                    self.height, self.width = self.height + 1, max(self.width, len(cells.texts))

    def _add(self, line: int, make: Callable[..., RowCall], *parts: Any) -> bool:
        """True if the row is good."""
        try:
            call = make(self.count + 1, *parts)
            # A table's calls differ only in their text, so a short one fits if a longer one did.
            if (size := len(call.body or b"")) >= self._longest_quoted:
                body = call.body and json.loads(call.body)
                self._quote(call.method, call.url, json=body)  # raises if the call can never fit
                self._longest_quoted = min(size + 1, SMALL_BODY) if self._recipe.table else 0
            self.db.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*call, line))
        except sqlite3.IntegrityError:
            first = self.db.execute("SELECT line FROM calls WHERE custom_id = ?", (call.custom_id,))
            self._fault(line, f"the id {call.custom_id!r} is also on line {first.fetchone()[0]}")
        except (ValueError, RecursionError) as error:
            self._fault(line, error.args[0] if isinstance(error, NeverFits) else str(error))
        else:
            self.count += 1
            return True
        return False

    def _fault(self, line: int, text: str) -> None:
        self._faults.append(f"line {line}: {text}")
        if len(self._faults) == MOST_FAULTS:
            raise CannotStart(f"The input has bad rows. The first {MOST_FAULTS}:", *self._faults)
