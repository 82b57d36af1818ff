"""Limits that are kept in this process, whatever the store: `pace`, and open connections."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import inf

from aiolimiter import AsyncLimiter

from .._core.limits import check_number
from .._core.quota import Denied, MeterId, Quota
from .._core.runtime import fork_aware, running_loop

Pace = float | AsyncLimiter
Wake = Callable[[Iterable[Quota]], None]

TIMER_SLACK = 0.002  # how late a loop's timer usually rings


class LocalLimit(ABC):
    """Each call takes one unit, just before it is offered to the store."""

    def __init__(self, unit: str, limit: float, per: float | None, budget: str) -> None:
        self.quota = Quota(MeterId(budget, unit, per, ()), self, limit, per)

    @abstractmethod
    def take(self, now: float, wake: Wake) -> Denied | None:
        """After a denial, `wake` may be called to say that there is room sooner than it said."""

    @abstractmethod
    def give_back(self) -> None:
        """The store did not grant the call."""

    def confirm(self) -> None:  # noqa: B027
        """The store granted it."""

    def release(self) -> None:  # noqa: B027
        """The granted call has ended."""


def take_all(limits: Sequence[LocalLimit], now: float, wake: Wake) -> Denied | None:
    for taken, limit in enumerate(limits):
        if denied := limit.take(now, wake):
            give_back_all(limits[:taken])
            return denied
    return None


def give_back_all(limits: Sequence[LocalLimit]) -> None:
    for limit in limits:
        limit.give_back()


def pacer(pace: Pace, budget: str) -> LocalLimit:
    return BucketPace(pace, budget) if isinstance(pace, AsyncLimiter) else EvenPace(pace, budget)


class EvenPace(LocalLimit):
    """Spaces calls evenly, at `pace` a second."""

    def __init__(self, pace: float, budget: str) -> None:
        check_number("pace", pace, zero=False)
        super().__init__("paced calls", pace, 1, budget)
        self._next_turn = -inf

    def take(self, now: float, wake: Wake) -> Denied | None:
        wait = self._next_turn - now
        if wait > 0:
            return Denied(self.quota, "count", self.quota.limit, wait, wait)
        self._next_turn = (self._next_turn if -wait < TIMER_SLACK else now) + 1 / self.quota.limit
        return None

    def give_back(self) -> None:
        self._next_turn -= 1 / self.quota.limit


class BucketPace(LocalLimit):
    """Takes each call's turn from the user's own aiolimiter bucket."""

    def __init__(self, bucket: AsyncLimiter, budget: str) -> None:
        super().__init__("paced calls", bucket.max_rate, bucket.time_period, budget)
        self._bucket = bucket
        self._offered = 0  # a bucket takes nothing back, so it is drawn on only for a grant

    def take(self, now: float, wake: Wake) -> Denied | None:
        bucket = self._bucket
        if running_loop() and bucket.has_capacity(self._offered + 1):
            self._offered += 1
            return None
        # A bucket does not tell when it will have room, so look many times in each turn.
        turn = bucket.time_period / bucket.max_rate
        return Denied(self.quota, "count", bucket.max_rate, turn / 100, 0)

    def confirm(self) -> None:
        self._offered -= 1
        if self._bucket.has_capacity():  # unless the user has drawn on it meanwhile
            with suppress(StopIteration):
                self._bucket.acquire().send(None)  # with capacity, it returns without suspending

    def give_back(self) -> None:
        self._offered -= 1


class Connections(LocalLimit):
    """Keeps the HTTP calls in flight to half of the files that the process may have open."""

    def __init__(self) -> None:
        super().__init__("connections", inf, None, "this process")
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._open = 0
        self._most = 0
        self._denied: set[Wake] = set()

    def take(self, now: float, wake: Wake) -> Denied | None:
        with self._lock:
            if self._open % 32 == 16 or self._open >= self._most:  # a program may change its limit
                self._most = max(1, open_file_limit() // 2)
            if self._open >= self._most:
                self._denied.add(wake)
                return Denied(self.quota, "count", self._most, 1, 0)
            self._open += 1
        return None

    def give_back(self) -> None:
        with self._lock:
            self._open -= 1
            # The caller may hold one scheduler's lock, so it must not wait for another's.
            while self._denied and (loop := running_loop()):
                loop.call_soon(self._denied.pop(), [self.quota])

    release = give_back


def open_file_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


CONNECTIONS = Connections()
