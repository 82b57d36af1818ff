"""Writing rows as CSV or as a workbook, so that text stays text."""

import codecs
import csv
import math
import re
import tempfile
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from .table import UNCALCULATED, Cells

MOST_ROWS, MOST_COLUMNS = 1_048_576, 16_384  # of a sheet
LONGEST_CELL = 32_767  # in UTF-16 units
CUT_MARK = " [cut: too long for a cell]"
EXACT = 10**15  # A sheet keeps 15 digits of a number.
FIRST_DAY = datetime(1900, 3, 1)  # Spreadsheets disagree about the days before it.
_FORMULA = re.compile(r"\s*[=+@-]")
_HARMLESS = re.compile(r"\s*[+-](\d[\d.,]*([eE][+-]?\d+)?\s*[%€]?)?\s*")


def is_exact(value: Any) -> bool:
    """Whether a spreadsheet can hold this as a number."""
    return type(value) in (int, float) and abs(value) < EXACT and math.isfinite(value)


def write_csv(path: Path, rows: Iterable[Cells], separator: str, encoding: str) -> None:
    """`encoding` is the input's. Excel reads a file as Unicode only if it has a byte-order mark."""
    encoding = "utf-16" if codecs.lookup(encoding).name.startswith("utf-16") else "utf-8-sig"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for texts, typed in rows:
            cells = [
                f"'{t}" if _FORMULA.match(t) and not _HARMLESS.fullmatch(t) else t for t in texts
            ]
            if separator == ";":  # Excel separates with semicolons where the comma is decimal.
                for column, (value, _) in typed.items():
                    if isinstance(value, float):
                        cells[column] = cells[column].replace(".", ",")
            writer.writerow(cells)


def write_xlsx(path: Path, rows: Iterable[Cells], names: Sequence[str]) -> int:
    """Give the number of cells that were too long. Each ends in a mark that says so."""
    from xlsxwriter import Workbook  # slow to import
    from xlsxwriter.exceptions import FileCreateError

    cut = 0
    with tempfile.TemporaryDirectory() as scratch:
        book = Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        sheet, bold, formats = book.add_worksheet(), book.add_format({"bold": True}), {}
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 20)
        try:
            for row, (texts, typed) in enumerate(rows):
                for column, text in enumerate(texts):
                    value, form = typed.get(column, (None, UNCALCULATED))
                    if form != UNCALCULATED and _keeps_its_type(value):
                        if form not in formats:
                            formats[form] = book.add_format({"num_format": _own_name(form)})
                        sheet.write(row, column, value, formats[form])
                    elif text:
                        cell, was_cut = _fitted(text)
                        cut += was_cut
                        sheet.write_string(row, column, cell, None if row else bold)
        finally:
            try:
                book.close()
            except FileCreateError as error:
                raise error.args[0] from None
    return cut


def _keeps_its_type(value: Any) -> bool:
    if isinstance(value, datetime):
        return value >= FIRST_DAY and value.tzinfo is None
    return isinstance(value, bool | date | time | timedelta) or is_exact(value)


def _own_name(number_format: str) -> str | int:
    """The two built-in formats that follow the reader's regional settings go by their numbers."""
    return {"mm-dd-yy": 14, "m/d/yy h:mm": 22}.get(number_format, number_format)


def _fitted(text: str) -> tuple[str, bool]:
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()  # half of a surrogate pair
    if len(text) * 2 <= LONGEST_CELL or len(units := text.encode("utf-16-le")) <= 2 * LONGEST_CELL:
        return text, False
    kept = units[: 2 * (LONGEST_CELL - len(CUT_MARK))].decode("utf-16-le", "ignore")
    return kept + CUT_MARK, True
