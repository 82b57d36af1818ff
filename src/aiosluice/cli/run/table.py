"""A table as people save it, and the prompt that names its columns."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .messages import CannotStart, Fault, say

HEADER_LINES = 50  # how far down a header is looked for
ONE_COLUMN = "\x1f"  # stands for no separator: in a lone column, commas are text
FIELD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")
BRACES = ("{{", "}}")
TOTAL = re.compile(r"(grand |sub ?)?total[eis]?( complessivo| generale)?:?")
FIGURE = re.compile(r"[\d\s.,'%€$£()+-]+")
UNCALCULATED = "formula"  # in place of a number format, for a formula that has no saved value


class Cells(NamedTuple):
    """One row of a table."""

    texts: list[str]  # as a person sees them
    typed: Mapping[int, tuple[Any, str]] = {}  # by column: a number or a date, and its format


class Header(NamedTuple):
    """One way to read a line as the names of the columns."""

    line: int
    names: list[str]
    separator: str = ","


class Grid(NamedTuple):
    """A CSV file or a sheet: its header, and each row below it with its line."""

    header: Header
    rows: Iterator[tuple[int, Cells]]


@dataclass(frozen=True)
class Table:
    prompt: str
    id_column: str | None = None
    header_line: int | None = None
    skip_empty: bool = False
    sheet: str | None = None
    skip_totals: bool = True

    def __post_init__(self) -> None:
        if not self._fields:
            raise CannotStart(
                "--prompt names no column. Put one in braces, as in 'Classify: {text}'."
            )

    @cached_property
    def _parts(self) -> list[str]:
        """The prompt is split once, so that a cell is never read as a template."""
        return FIELD.split(self.prompt)

    @cached_property
    def _fields(self) -> list[str]:
        return [part[1:-1] for part in self._parts[1::2] if part not in BRACES]

    @cached_property
    def _wanted(self) -> list[str]:
        return [*self._fields, *filter(None, [self.id_column])]

    @property
    def frame(self) -> tuple[str, str]:
        """The text that every row's prompt begins with, and the text that it ends with."""
        texts = [""]  # between the columns
        for place, part in enumerate(self._parts):
            if place % 2 and part not in BRACES:
                texts.append("")
            else:
                texts[-1] += part[0] if place % 2 else part
        return texts[0], texts[-1]

    @property
    def top_lines(self) -> int:
        """How many lines may hold the header."""
        return max(HEADER_LINES, self.header_line or 0)

    def fits(self, header: Header) -> bool:
        return self.header_line in (None, header.line) and not self._missing(header)

    def _missing(self, header: Header) -> list[str]:
        names = set(map(fold, header.names))
        return [name for name in self._wanted if fold(name) not in names]

    def choose(self, readings: Iterable[Header]) -> Header:
        """Find the reading that gives the wanted columns."""
        readings = [header for header in readings if self.header_line in (None, header.line)]
        fits = list(filter(self.fits, readings))
        if not fits:
            near = min(
                readings,
                key=lambda header: (len(self._missing(header)), not _has_several(header)),
                default=Header(1, []),
            )
            names = ", ".join(filter(None, map(fold, near.names)))
            raise CannotStart(
                f"No column named {', '.join(map(repr, self._missing(near)))}.",
                f"The likeliest header is line {near.line}: {names}",
                "For a literal brace in --prompt, write it twice.",
            )
        # A title may spell a column's name. Spreadsheets pad it with separators, which tells it
        # from the header of a lone column; without them it could be either.
        header = next(filter(_has_several, fits), fits[0])
        if header.line != fits[0].line and fits[0].separator == ONE_COLUMN:
            raise CannotStart(
                f"Line {fits[0].line} or line {header.line} is the header: give --header-line."
            )
        folded = list(map(fold, header.names))
        if twice := [name for name in self._wanted if folded.count(fold(name)) > 1]:
            raise CannotStart(
                f"line {header.line}: more than one column is named {twice[0]!r}. Rename one."
            )
        return header

    def rows(self, grid: Grid, fault: Fault) -> Iterator[tuple[int, str | None, str | None, Cells]]:
        """Yield each row's line, its id if it has one, its prompt unless skipped, and its cells."""
        names, parts = list(map(fold, grid.header.names)), self._parts
        at = {f"{{{field}}}": names.index(fold(field)) for field in self._fields}
        id_name = fold(self.id_column or "custom_id")
        id_at = names.index(id_name) if id_name in names else None
        for line, row in grid.rows:
            cells = [cell.strip() for cell in row.texts]
            cells += [""] * (len(names) - len(cells))
            if not any(cells) or (fold(cells[0]) == names[0] and _repeats(cells, names)):
                continue  # an empty row, or the header, which a long export may repeat
            used = [cells[column] for column in at.values()]
            if row.typed and any(
                form == UNCALCULATED and (column == id_at or column in at.values())
                for column, (_, form) in row.typed.items()
            ):
                fault(line, "a formula has no saved value; open the workbook and save it again")
            elif "" in used and self.skip_totals and _is_totals(cells):
                say(f"Line {line} is a row of totals, and is not sent.")
                yield line, None, None, row
            elif any(used):
                filled = parts.copy()
                filled[1::2] = [cells[at[part]] if part in at else part[0] for part in parts[1::2]]
                yield line, None if id_at is None else cells[id_at], "".join(filled), row
            elif self.skip_empty:
                yield line, None, None, row
            else:
                fault(line, f"nothing in {', '.join(at)}; --skip-empty leaves out such rows")


def _has_several(header: Header) -> bool:
    return sum(bool(fold(name)) for name in header.names) > 1


def _is_totals(cells: Sequence[str]) -> bool:
    label, *figures = filter(None, cells)
    return bool(figures and TOTAL.fullmatch(fold(label)) and all(map(FIGURE.fullmatch, figures)))


def _repeats(cells: Sequence[str], names: Sequence[str]) -> bool:
    return all(fold(cell) == name for cell, name in zip(cells, names, strict=False))


def fold(name: str) -> str:
    """A name without the differences that people do not notice."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
