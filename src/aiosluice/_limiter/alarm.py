"""One alarm, which rings on every event loop that has waiters.

Any of those loops may stop without notice, so none is relied on to wake the others.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from math import inf

from .._core.runtime import running_loop


class Alarm:
    """`include`, `set` and `clear` are called by one thread at a time.

    Each timer is touched only by its own loop.
    """

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._at = inf
        self._loops: set[AbstractEventLoop] = set()
        self._timers: dict[AbstractEventLoop, TimerHandle] = {}

    def include(self, loop: AbstractEventLoop) -> None:
        """Ring on the running loop too."""
        if loop not in self._loops:
            self._loops.add(loop)
            self._arm(loop)

    def set(self, at: float, now: float) -> None:
        """Ring no later than `at`. Ringing early is harmless, and cheaper than a new timer."""
        if at < self._at or self._at <= now:
            self._move(at)

    def clear(self) -> None:
        self._move(inf)
        self._loops.clear()

    def _move(self, at: float) -> None:
        before, self._at = self._at, at
        for loop in list(self._loops) if at != before else ():
            if loop is running_loop():
                self._arm(loop)
                continue
            try:
                loop.call_soon_threadsafe(self._arm, loop)
            except RuntimeError:  # it has closed
                self._loops.remove(loop)
                self._timers.pop(loop, None)

    def _arm(self, loop: AbstractEventLoop) -> None:
        if timer := self._timers.pop(loop, None):
            timer.cancel()
        if (at := self._at) < inf:
            self._timers[loop] = loop.call_at(at + 1e-6, self._fire, loop, at)

    def _fire(self, loop: AbstractEventLoop, at: float) -> None:
        if loop.time() < at:  # a loop with a coarse clock runs its timers early
            self._arm(loop)
        else:
            self._ring()
