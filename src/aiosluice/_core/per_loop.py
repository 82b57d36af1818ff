"""Things that only one event loop can use, such as connections, for an owner that serves any."""

from __future__ import annotations

import weakref
from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from .runtime import drop_closed_loops, fork_aware

T = TypeVar("T")

# If a forked child collected these, they would leave a selector that the parent still uses.
_inherited: list[object] = []


class PerLoop(Generic[T]):
    """Makes a value for each loop that asks, and closes it when `asyncio.run` ends that loop."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], Awaitable[object]]) -> None:
        self._make, self._close = make, close
        self._held: dict[AbstractEventLoop, tuple[T, AsyncGenerator[None, None]]] = {}
        fork_aware.add(self)

    def after_fork(self) -> None:
        _inherited.append(self._held)
        self._held = {}

    def get(self) -> T:
        """The running loop's."""
        loop = get_running_loop()
        if loop not in self._held:
            drop_closed_loops(self._held)
            _, watch = self._held[loop] = self._make(), _close_at_shutdown(weakref.ref(self))
            with suppress(StopIteration):
                watch.asend(None).send(None)
        return self._held[loop][0]

    async def aclose(self) -> None:
        """Close the running loop's value, if it has one. After that, `get` makes another."""
        loop = get_running_loop()
        if held := self._held.get(loop):
            value, watch = held
            try:
                await self._close(value)
            finally:
                if self._held.get(loop) is held:
                    del self._held[loop]
                    if not watch.ag_running:  # type: ignore[attr-defined]
                        await watch.aclose()


async def _close_at_shutdown(reference: weakref.ref[PerLoop[T]]) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished generators last of all, after its tasks have ended."""
    try:
        yield
    finally:
        if owner := reference():
            await owner.aclose()
