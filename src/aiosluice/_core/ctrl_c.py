"""Puts off `KeyboardInterrupt`, which could otherwise leave a change to a queue half made.

`asyncio.run` does the same for tasks, by cancelling in place of raising.
"""

from __future__ import annotations

# The functions of `signal` wrap these, and are several times slower.
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident, main_thread
from typing import Self, TypeVar

T = TypeVar("T")


class CtrlC:
    """Inside its block, Ctrl-C is raised only in `allowing` or at the end.

    A second Ctrl-C is raised at once. A signal handler of the program's own is left alone.
    """

    _holding = _pressed = False

    def __enter__(self) -> Self:
        if getsignal(SIGINT) is default_int_handler and get_ident() == main_thread().ident:
            with suppress(ValueError):  # in a subinterpreter
                signal(SIGINT, self._note)
                self._holding = True
        return self

    def __exit__(self, *error: object) -> None:
        if self._holding:
            self._holding = False
            signal(SIGINT, default_int_handler)
        if self._pressed:
            self._pressed = False
            raise KeyboardInterrupt from None

    def allowing(self, work: Callable[[], T]) -> T:
        try:
            self.__exit__()
            return work()
        finally:
            self.__enter__()

    def _note(self, *_: object) -> None:
        self._pressed = True
        signal(SIGINT, default_int_handler)
