"""The connections of a transport that was given no `transport=`."""

from __future__ import annotations

from collections.abc import Callable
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
        self._lock = RLock()
        self._idle: list[T] = []  # the last has the connection that is least likely to have expired
        self._lent: WeakSet[T] = WeakSet()  # one whose response is dropped unclosed goes with it

    def lend(self) -> T:
        with self._lock:
            pool = self._idle.pop() if self._idle else self._make()
            self._lent.add(pool)
        return pool

    def take_back(self, pool: T) -> T | None:
        """Gives a pool that the caller must close, if too many are idle."""
        with self._lock:
            if pool in self._lent:
                self._lent.remove(pool)
                self._idle.append(pool)
            return self._idle.pop(0) if len(self._idle) > MOST_IDLE else None

    def drain(self) -> list[T]:
        """Gives all of them, for the caller to close."""
        with self._lock:
            pools, self._idle, self._lent = [*self._idle, *self._lent], [], WeakSet()
        return pools
