"""A CSV file as spreadsheets save it, and the prompt that names its columns."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from .messages import Refusal

HEADER_LINES = 50  # how far down a header is looked for
SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # stands for no separator: in a lone column, commas are text
FIELD = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


class _Strict(csv.excel):
    strict = skipinitialspace = True


@dataclass(frozen=True)
class Table:
    prompt: str
    id_column: str | None
    header_line: int | None
    skip_empty: bool

    def rows(
        self, lines: Iterator[str], fault: Callable[[int, str], None]
    ) -> Iterator[tuple[int, str | None, str]]:
        """Yield each row's line number, its id if it has one, and its prompt."""
        # The prompt is split once, here, so that a cell is never read as a template.
        parts = FIELD.split(self.prompt)
        fields = [part[1:-1] for part in parts[1::2] if part not in ("{{", "}}")]
        if not fields:
            raise Refusal("--prompt names no column. Put one in braces, as in 'Classify: {text}'.")
        top = list(islice(lines, max(HEADER_LINES, self.header_line or 0)))
        if not top:
            return
        start, separator, names = self._header(top, [*fields, *filter(None, [self.id_column])])
        at = {f"{{{field}}}": names.index(_fold(field)) for field in fields}
        id_name = _fold(self.id_column or "custom_id")
        id_at = names.index(id_name) if id_name in names else None

        reader = csv.reader(chain(top[start - 1 :], lines), _Strict, delimiter=separator)
        while True:
            line = start + reader.line_num
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                fault(line, f"misplaced or unclosed quote ({error})")
                continue
            cells += [""] * (len(names) - len(cells))
            if not any(cells) or all(_fold(c) == n for c, n in zip(cells, names, strict=False)):
                continue  # an empty row, or the header, which a long export may repeat
            if any(cells[len(names) :]):
                fault(line, f"more cells than the header; quote text that holds {separator!r}")
            elif any(cells[column] for column in at.values()):
                filled = parts.copy()
                filled[1::2] = (cells[at[part]] if part in at else part[0] for part in parts[1::2])
                yield line, None if id_at is None else cells[id_at], "".join(filled)
            elif not self.skip_empty:
                fault(line, f"nothing in {', '.join(at)}; --skip-empty leaves out such rows")

    def _header(self, top: list[str], wanted: list[str]) -> tuple[int, str, list[str]]:
        """Find the line and the separator that give the wanted columns."""
        needed = set(map(_fold, wanted))
        readings = [
            (line, separator, names)
            for line in range(1, len(top) + 1)
            if self.header_line in (None, line)
            for separator in SEPARATORS + ONE_COLUMN
            if (names := _names(top[line - 1 :], separator))
            and (len(names) > 1) == (separator != ONE_COLUMN)
        ]
        fits = [reading for reading in readings if needed <= set(reading[2])]
        if not fits:
            line, _, names = max(
                readings,
                key=lambda r: (len(needed & set(r[2])), min(sum(map(bool, r[2])), 2)),
                default=(1, "", []),
            )
            raise Refusal(
                f"No column named {', '.join(repr(w) for w in wanted if _fold(w) not in names)}.",
                f"The likeliest header is line {line}: {', '.join(filter(None, names))}",
                "For a literal brace in --prompt, write it twice.",
            )
        # A title may spell a column's name. Spreadsheets pad it with separators, which tells it
        # from the header of a lone column; without them it could be either.
        line, separator, names = next((r for r in fits if sum(map(bool, r[2])) > 1), fits[0])
        if line != fits[0][0] and fits[0][1] == ONE_COLUMN:
            raise Refusal(f"Line {fits[0][0]} or line {line} is the header: give --header-line.")
        if twice := [name for name in wanted if names.count(_fold(name)) > 1]:
            raise Refusal(f"line {line}: more than one column is named {twice[0]!r}. Rename one.")
        return line, separator, names


def _names(lines: list[str], separator: str) -> list[str]:
    try:
        return list(map(_fold, next(csv.reader(lines, _Strict, delimiter=separator))))
    except csv.Error:
        return []


def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
