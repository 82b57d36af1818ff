"""A CSV file as spreadsheets save it."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from .messages import Fault
from .table import ONE_COLUMN, Cells, Grid, Header, Table
from .text import LONGEST_LINE

SEPARATORS = ",;\t|"


class _Strict(csv.excel):
    strict = skipinitialspace = True


def read_csv(lines: Iterator[str], table: Table, fault: Fault) -> Grid:
    """The header that is given back has the separator for writing such a file again."""
    csv.field_size_limit(LONGEST_LINE)
    top = list(islice(lines, table.top_lines))
    if not top:
        return Grid(Header(1, []), iter(()))
    header = table.choose(_readings(top))
    below = top[header.line - 1 :]
    rows = _rows(chain(below, lines), header, fault)
    if header.separator == ONE_COLUMN:
        # A spreadsheet leaves a comma unquoted only where its own separator is the semicolon.
        has_bare_comma = any(len(_cells([line], ",")) > 1 for line in below)
        return Grid(header._replace(separator=";" if has_bare_comma else ","), rows)
    return Grid(header, rows)


def _readings(top: list[str]) -> Iterator[Header]:
    for line in range(1, len(top) + 1):
        for separator in SEPARATORS + ONE_COLUMN:
            names = _cells(top[line - 1 :], separator)
            if names and (len(names) > 1) == (separator != ONE_COLUMN):
                yield Header(line, names, separator)


def _cells(lines: list[str], separator: str) -> list[str]:
    try:
        return next(csv.reader(lines, _Strict, delimiter=separator))
    except csv.Error:
        return []


def _rows(lines: Iterator[str], header: Header, fault: Fault) -> Iterator[tuple[int, Cells]]:
    reader, width = csv.reader(lines, _Strict, delimiter=header.separator), len(header.names)
    while True:
        line = header.line + reader.line_num
        try:
            texts = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault(line, f"misplaced or unclosed quote ({error})")
            continue
        if len(texts) > width and "".join(texts[width:]).strip():
            fault(line, f"more cells than the header; quote text that holds {header.separator!r}")
        else:
            yield line, Cells(texts[:width])
