"""The input file as text."""

import re
from collections.abc import Iterator
from pathlib import Path

from .messages import CannotStart

LONGEST_LINE = 32_000_000  # characters; just above the largest request body that Userbot takes
PIECE = 1_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_pieces(source: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of a file, the long ones in several pieces."""
    line, at_start = 1, True
    try:
        # Bytes that do not decode come through as lone surrogates, so their line can be named.
        with source.open(encoding=encoding, errors="surrogateescape") as file:
            while text := file.readline(PIECE):
                if not text.isascii() and _UNDECODED.search(text):
                    raise UnicodeError
                yield text.removeprefix("\ufeff") if at_start else text
                at_start = text.endswith("\n")
                line += at_start
    except UnicodeError as error:
        raise CannotStart(
            f"line {line} is not {encoding} text. Save the file as UTF-8, or name its "
            "encoding: --encoding cp1252 for Western European Excel's CSV, "
            "--encoding utf-16 for its Unicode Text. A workbook's name must end in .xlsx."
        ) from error
    except (OSError, LookupError) as error:
        raise CannotStart(f"Cannot read the input: {error}") from error


def whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    for line, text in enumerate(pieces, 1):
        while not text.endswith("\n") and (more := next(pieces, "")):
            text += more
            if len(text) > LONGEST_LINE:
                raise CannotStart(f"line {line} is longer than {LONGEST_LINE:,} characters.")
        yield text
