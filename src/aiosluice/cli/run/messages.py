"""What `run` says. Users' and servers' text reaches the terminal only through `printable`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

import click

from ..._core.text import escape

Fault = Callable[[int, str], None]  # reports a bad row by its line


class CannotStart(click.ClickException):
    """The run cannot start. Nothing was sent."""

    exit_code = 2

    def __init__(self, *lines: str) -> None:
        self.lines = lines
        super().__init__("\n".join(map(printable, lines)) + "\nNothing was sent.")


def require(module: str) -> None:
    if not find_spec(module):
        raise CannotStart(f"Workbooks need {module}. Install the cli extra of aiosluice again.")


def printable(text: str, width: int = 500) -> str:
    """Spell out control characters, and cut to about `width`."""
    return escape(text[:width]) + "..." * (len(text) > width)


def say(text: str) -> None:
    # Ctrl-C also ends the `tee` that we write to, and answers in flight must still be saved.
    with suppress(OSError):
        print(printable(text), file=sys.stderr)  # click.echo would write into the live display


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
