"""The values in a file of JSON Lines, or in one that is a single JSON array."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from .messages import CannotStart, Fault
from .text import LONGEST_LINE, PIECE, whole_lines

_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder().raw_decode


def read_values(pieces: Iterator[str], fault: Fault) -> Iterator[tuple[int, Any]]:
    """Yield each value with the line that it starts on."""
    line = 1
    for first in pieces:
        if first.strip():
            read = _array if first.lstrip().startswith("[") else _lines
            yield from read(chain([first], pieces), line, fault)
            return
        line += first.endswith("\n")


def _lines(pieces: Iterator[str], start: int, fault: Fault) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(whole_lines(pieces), start):
        if text.strip():
            try:
                yield line, json.loads(text)
            except (ValueError, RecursionError) as error:
                fault(line, f"not one whole JSON object ({_reason(error)}); CSV needs --prompt")


def _array(pieces: Iterator[str], start: int, fault: Fault) -> Iterator[tuple[int, Any]]:
    window = _Window(pieces, start)
    window.skip("[")
    try:
        while not window.skip("]"):
            yield window.line, window.value()
            if not window.skip(",") and window.peek() != "]":
                raise ValueError("Expecting ',' or ']'")
        if window.peek():
            raise ValueError("more follows its end")
    except (ValueError, RecursionError) as error:
        fault(window.line, f"not one whole JSON array ({_reason(error)}); CSV needs --prompt")


def _reason(error: Exception) -> object:
    return getattr(error, "msg", error)


class _Window:
    """The part of a text that is being parsed, so that an array is never in memory whole."""

    def __init__(self, pieces: Iterator[str], line: int) -> None:
        self._pieces, self.line = pieces, line
        self._text, self._at = "", 0

    def peek(self) -> str:
        """Pass any space, and give the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def skip(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend a fault on a line that has ended.
                if self._text.find("\n", error.pos) >= 0:
                    self._advance(error.pos)
                    raise
                if len(self._text) - self._at > LONGEST_LINE:
                    raise CannotStart(
                        f"line {self.line}: a row is not JSON ({error.msg}), "
                        f"or is longer than {LONGEST_LINE:,} characters."
                    ) from error
                if not self._extend():
                    raise
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """At least double what is left, so that a long row is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted = max(PIECE, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, "")):
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
