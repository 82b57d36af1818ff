"""Limits that are kept in this process, whatever the store: `pace`, and open connections."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import inf
from weakref import WeakValueDictionary

from aiolimiter import AsyncLimiter

from .._core.limits import check_number
from .._core.meter import TIMER_SLACK
from .._core.quota import Denied, MeterId, Quota
from .._core.runtime import fork_aware, running_loop

Pace = float | AsyncLimiter
Wake = Callable[[Iterable[Quota]], None]

FILES_SHARED, FILES_RESERVED = 1 / 2, 1 / 8  # the shares of the open-file limit that calls may use


class LocalLimit(ABC):
    """Each call takes one unit, just before it is offered to the store."""

    def __init__(self, unit: str, limit: float, per: float | None, budget: str) -> None:
        self.quota = Quota(MeterId(budget, unit, per, ()), self, limit, per)
        self._to_wake: set[Wake] = set()  # the schedulers that it has denied

    @abstractmethod
    def take(self, now: float, wake: Wake) -> Denied | None:
        """After a denial, `wake` is called if a unit comes back."""

    @abstractmethod
    def give_back(self) -> None:
        """The store did not grant the call."""

    def confirm(self) -> None:  # noqa: B027
        """The store granted it."""

    def release(self) -> None:  # noqa: B027
        """The granted call has ended."""

    def _deny(self, limit: float, wait: float, least_wait: float, wake: Wake) -> Denied:
        self._to_wake.add(wake)
        return Denied(self.quota, "count", limit, wait, least_wait)

    def wake_denied(self) -> None:
        """The caller may hold one scheduler's lock, so it must not wait for another's."""
        while self._to_wake and (loop := running_loop()):
            with suppress(KeyError):  # another thread took the last
                loop.call_soon(self._to_wake.pop(), [self.quota])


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
            return self._deny(self.quota.limit, wait, wait, wake)
        self._next_turn = (self._next_turn if -wait < TIMER_SLACK else now) + 1 / self.quota.limit
        return None

    def give_back(self) -> None:
        self._next_turn -= 1 / self.quota.limit
        self.wake_denied()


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
        return self._deny(bucket.max_rate, turn / 100, 0, wake)

    def confirm(self) -> None:
        self._offered -= 1
        if self._bucket.has_capacity():  # unless the user has drawn on it meanwhile
            with suppress(StopIteration):
                self._bucket.acquire().send(None)  # with capacity, it returns without suspending

    def give_back(self) -> None:
        self._offered -= 1
        self.wake_denied()


class Connections(LocalLimit):
    """Keeps the HTTP calls in flight well under the number of files that the process may have open.

    Any origin may use the shared part. The rest is a reserve for origins that have few calls in
    flight, so that a slow origin holds up no other, and a caller that holds a response from one
    origin can still call a second. Each may take about half of what is left of it.
    """

    def __init__(self) -> None:
        super().__init__("connections", inf, None, "this process")
        self._shares: WeakValueDictionary[str, OriginShare] = WeakValueDictionary()
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self._open = self._shared = self._most = 0
        self._to_wake = set()
        self._denied_shares: set[OriginShare] = set()  # each had a call in flight, so they are few
        for share in list(self._shares.values()):
            share.after_fork()

    def limits_for(self, origin: str) -> tuple[LocalLimit, LocalLimit]:
        """What a call must take, in this order. The first blocks all origins, the second one."""
        with self.lock:
            return self, self._shares.setdefault(origin, OriginShare(self))

    def take(self, now: float, wake: Wake) -> Denied | None:
        with self.lock:
            if self._open % 32 == 16 or self._open >= self._shared:  # the limit may be changed
                files = open_file_limit()
                self._shared = max(1, int(files * FILES_SHARED))
                self._most = self._shared + int(files * FILES_RESERVED)
            if self._open >= self._most:
                return self._deny(self._most, 1, 0, wake)
            self._open += 1
        return None

    def give_back(self) -> None:
        with self.lock:
            self._open -= 1
            if self._to_wake:
                self.wake_denied()

    release = give_back

    # What shares call, with `lock` held.

    def refuses(self, share: OriginShare, in_flight: int) -> int:
        """The limit that holds back an origin with this many calls, or 0 if none does."""
        others = self._open - 1  # the new call has been counted already
        if others < self._shared or in_flight < self._most - others:
            return 0
        self._denied_shares.add(share)
        return self._shared

    def wake_shares(self) -> None:
        while self._denied_shares:
            self._denied_shares.pop().wake_denied()


class OriginShare(LocalLimit):
    """Keeps one origin from taking the whole reserve of `Connections`, whose lock it uses."""

    def __init__(self, pool: Connections) -> None:
        super().__init__("connections", inf, None, "this process")
        self._pool = pool
        self.after_fork()

    def after_fork(self) -> None:
        self._open = 0
        self._to_wake = set()

    def take(self, now: float, wake: Wake) -> Denied | None:
        with self._pool.lock:
            if limit := self._pool.refuses(self, self._open):
                return self._deny(limit, 1, 0, wake)
            self._open += 1
        return None

    def give_back(self) -> None:
        with self._pool.lock:
            self._open -= 1
            self._pool.wake_shares()

    release = give_back


def open_file_limit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


CONNECTIONS = Connections()
