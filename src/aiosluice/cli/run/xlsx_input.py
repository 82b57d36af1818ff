"""A sheet of an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import BUILTIN_FORMATS

from .cell_formats import shown
from .messages import CannotStart
from .table import UNCALCULATED, Cells, Grid, Header, Table, fold
from .writers import MOST_ROWS

LARGEST_UNPACKED = 250_000_000  # bytes
# How a workbook spells a control character or an underscore. openpyxl leaves these in the text.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")
# openpyxl spells the built-in accounting format without the semicolons between its sections.
_MENDED = {BUILTIN_FORMATS[44]: BUILTIN_FORMATS[44].replace(")_(", ");_(")}


@contextmanager
def read_sheet(source: Path, table: Table) -> Iterator[Grid]:
    """Read the sheet that was named, or else the only visible one with the prompt's columns."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="openpyxl")  # about parts that we do not read
        with _reading(source):
            book = _Workbook(source, stack)
        tops = {
            title: [
                Header(line, cells.texts)
                for line, cells in islice(book.rows(title), table.top_lines)
            ]
            for title in book.titles(table.sheet)
        }
        fitting = [title for title, top in tops.items() if any(map(table.fits, top))]
        if len(fitting) > 1:
            raise CannotStart(
                f"The sheets {_listed(fitting)} have the columns: choose with --sheet."
            )
        title = fitting[0] if fitting else next(iter(tops))
        try:
            header = table.choose(tops[title])
        except CannotStart as refusal:
            where = f"In the sheet {title!r} (of {_listed(book.all_titles)}):"
            raise CannotStart(where, *refusal.lines) from None
        yield Grid(header, islice(book.rows(title), header.line, None))


def _listed(titles: list[str]) -> str:
    return ", ".join(map(repr, titles))


@contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except CannotStart:
        raise
    except Exception as error:  # A damaged part surfaces as whatever its parser raises.
        raise CannotStart(
            f"Cannot read {source} as a workbook: {error}",
            "It must be a whole .xlsx file, without a password.",
        ) from error


class _Workbook:
    def __init__(self, source: Path, stack: ExitStack) -> None:
        self._source, self._stack = source, stack
        with ZipFile(source) as archive:  # zipfile reads no more of a part than it declares
            size = sum(part.file_size for part in archive.infolist())
        if size > LARGEST_UNPACKED:
            raise CannotStart(
                f"{source} is too large: it unpacks to {size / 1e6:,.0f} MB, and the limit is "
                f"{LARGEST_UNPACKED / 1e6:,.0f} MB. Save the sheet as CSV."
            )
        self._values = self._load(data_only=True)
        self._written: Any = None
        self.all_titles: list[str] = [sheet.title for sheet in self._values.worksheets]

    def _load(self, *, data_only: bool) -> Any:
        file = self._stack.enter_context(self._source.open("rb"))
        book = load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers misstate them.
        return self._stack.enter_context(closing(book))

    def titles(self, wanted: str | None) -> list[str]:
        if wanted is None:
            found = [s.title for s in self._values.worksheets if s.sheet_state == "visible"]
        elif wanted in self.all_titles:
            found = [wanted]
        else:
            found = [title for title in self.all_titles if fold(title) == fold(wanted)]
        if not found:
            name = "is visible" if wanted is None else f"is named {wanted!r}"
            raise CannotStart(f"No sheet {name}. --sheet may be {_listed(self.all_titles)}.")
        return found

    def rows(self, title: str) -> Iterator[tuple[int, Cells]]:
        formulas = self._formulas(title)
        with _reading(self._source):
            for line, row in enumerate(self._values[title].iter_rows(), 1):
                if line > MOST_ROWS:
                    raise CannotStart(f"The sheet {title!r} has more than {MOST_ROWS:,} rows.")
                texts: list[str] = []
                typed: dict[int, tuple[Any, str]] = {}
                written = None
                for cell in [cell for cell in row if cell is not EMPTY_CELL]:
                    value, column = cell.value, cell.column - 1
                    if isinstance(value, str):
                        text = _unescaped(value)
                    elif value is not None:
                        typed[column] = value, _MENDED.get(form := cell.number_format, form)
                        text = shown(*typed[column])
                    elif cell.data_type == "n":  # blank, or a formula that was never calculated
                        written = written or next(found for at, found in formulas if at == line)
                        if written[column] is None:
                            continue
                        text = str(getattr(written[column], "text", written[column]))
                        typed[column] = text, UNCALCULATED
                    else:
                        continue
                    texts += [""] * (column - len(texts))
                    texts.append(text)
                yield line, Cells(texts, typed)

    def _formulas(self, title: str) -> Iterator[tuple[int, Any]]:
        """openpyxl gives values or formulas, so this is a second reading, begun only if needed."""
        self._written = self._written or self._load(data_only=False)
        yield from enumerate(self._written[title].iter_rows(values_only=True), 1)


def _unescaped(text: str) -> str:
    if "_x00" in text:
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return text.replace("\r\n", "\n")
