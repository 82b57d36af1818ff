"""Keeps one batcher at work for a shared store, on an event loop that its callers can rely on.

While one loop uses the store, that loop runs the batcher. Any loop may stop without notice, so once
a second one uses it too, the batcher moves to the loop of blocking callers, which never stops.
"""

from __future__ import annotations

import asyncio
from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from .._core import bridge
from .._core.meter import MeterState
from .._core.runtime import fork_aware, running_loop
from ._base import SharedStore, Visit
from ._batcher import Batcher, Retired
from ._outbox import Outbox
from ._takes import Waiters

T = TypeVar("T")


class Batchers:
    """One for each store and process. Any thread may call."""

    def __init__(self, store: SharedStore, waiters: Waiters) -> None:
        self.outbox = Outbox(store, self)
        self._store, self._waiters = store, waiters
        self._current: Batcher | None = None
        # Its loop has been asked to wake it. So it need not be asked again, and counts as at work.
        self._waking: Batcher | None = None
        self._inherited = False
        fork_aware.add(self)

    def after_fork(self) -> None:
        self._inherited = True

    def wake(self) -> None:
        """There is something to send."""
        with self.outbox.lock:
            running = running_loop()
            if self._inherited or not (loop := running or self._any_loop()):
                return
            old, batcher = self._current, self._batcher_for(loop)
            self._current = batcher
            if batcher.loop is running:
                self._waking = None
                batcher.wake()
            elif self._waking is not batcher:
                self._waking = batcher
                with suppress(RuntimeError):  # it has just closed, so the next batcher sends this
                    batcher.loop.call_soon_threadsafe(self.wake)
            if old and old is not batcher:
                old.retire()

    async def read(self, names: Sequence[str]) -> list[MeterState]:
        return await self._ask(lambda batcher: batcher.read(names))

    async def scan(self, budget: str | None, visit: Visit) -> None:
        await self._ask(lambda batcher: batcher.scan(budget, visit))

    async def flush(self) -> None:
        if self._is_at_work():
            await self._ask(Batcher.flush)

    async def _ask(self, request: Callable[[Batcher], Awaitable[T]]) -> T:
        """Make a request on the batcher's own loop, and again if it is replaced meanwhile."""
        while True:
            with self.outbox.lock:
                self.wake()
                batcher = self._current
            assert batcher
            if batcher.loop is not get_running_loop():
                there = asyncio.run_coroutine_threadsafe(self._ask(request), batcher.loop)
                return await asyncio.wrap_future(there)
            with suppress(Retired):
                return await request(batcher)

    def _is_at_work(self) -> bool:
        batcher = self._current
        if batcher is None or batcher.loop.is_closed():
            return False
        return batcher.is_running or batcher is self._waking

    def _any_loop(self) -> AbstractEventLoop | None:
        """For a caller that has none. It may be a finalizer, so no thread is started for it."""
        if self._current and self._current.loop.is_running():
            return self._current.loop
        return bridge.loop_if_started()

    def _batcher_for(self, loop: AbstractEventLoop) -> Batcher:
        """The current one if it will do for a caller on this loop, or else one to replace it."""
        current = self._current
        if current and current.loop is not loop and self._is_at_work():
            loop = bridge.loop()
        if current and current.loop is loop:
            return current
        return Batcher(self._store, loop, self._waiters, self.outbox)
