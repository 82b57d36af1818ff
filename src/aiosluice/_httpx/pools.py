"""The connections of a transport that was given no `transport=`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

MOST_IDLE = 100


class Pools(Generic[T]):
    """Lends each request one of the library's transports, for it alone. Any thread may call.

    The library's pool looks at every connection twice for each request, so one pool for all would
    cost more for each call the more calls are in flight.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._idle: list[T] = []  # the last has the connection that is least likely to have expired
        self._made: WeakSet[T] = WeakSet()  # one whose response is dropped unclosed goes with it
        self._lock = RLock()  # for `_made`; each step on a list is atomic

    def lend(self) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        with self._lock:
            self._made.add(pool := self._make())
        return pool

    def take_back(self, pool: T) -> T | None:
        """Gives a pool that the caller must close, if too many are idle."""
        self._idle.append(pool)
        if len(self._idle) > MOST_IDLE:
            with suppress(IndexError):
                return self._idle.pop(0)
        return None

    def drain(self) -> set[T]:
        """Gives all of them, for the caller to close."""
        with self._lock:
            pools, self._idle, self._made = {*self._idle, *self._made}, [], WeakSet()
        return pools
