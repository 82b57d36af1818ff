"""One alarm for a waiting line, which rings on every event loop that has waiters.

Any of those loops may stop without notice, so none is relied on to wake the others.
"""

from __future__ import annotations

import asyncio
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from math import inf
from threading import RLock


class Alarm:
    """Callers hold `lock`, and so does `ring` when it is called with the time."""

    def __init__(self, lock: RLock, ring: Callable[[float], None]) -> None:
        self._lock, self._ring = lock, ring
        self.at: float | None = None  # None while nobody waits; -inf until it is set again
        self.timers: dict[AbstractEventLoop, TimerHandle | None] = {}

    def include(self, loop: AbstractEventLoop) -> None:
        self.timers[loop], self.at = None, -inf

    def set(self, at: float | None) -> None:
        if at == self.at:
            return
        self.at = at
        for loop in list(self.timers):
            if loop is asyncio._get_running_loop():
                self._arm(loop)
                continue
            try:
                loop.call_soon_threadsafe(self._arm, loop)
            except RuntimeError:  # it has closed
                del self.timers[loop]

    def _arm(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            if timer := self.timers.pop(loop, None):
                timer.cancel()
            if self.at is not None:
                # A hair late, so that a clock that rounds does not ring before the time.
                timed = -inf < self.at < inf
                timer = loop.call_at(self.at + 1e-6, self._fire, loop) if timed else None
                self.timers[loop] = timer

    def _fire(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            self.at = -inf
            self._ring(loop.time())
