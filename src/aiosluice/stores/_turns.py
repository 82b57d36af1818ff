"""Waits for the turns in buckets that a shared store has booked ahead."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Callable, Hashable, Iterator
from math import inf

from .._core.meter import SHORT_TURN
from .._core.quota import Reservation
from .._core.recent import Recent


class Turns:
    """The store cannot know that a call left late, so this keeps the next from crowding it."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._next: Recent[Hashable, float] = Recent()  # by quota

    def book(self, reservation: Reservation, delay: float, take: Callable[[], None]) -> None:
        self._take_at(reservation, self._loop.time() + delay, take)

    def _take_at(self, reservation: Reservation, due: float, take: Callable[[], None]) -> None:
        """A turn is put off by half a turn at most, so that the rate is the store's."""
        times = (min(self._next.get(key, -inf), due + turn / 2) for key, turn in _of(reservation))
        now, at = self._loop.time(), max([due, *times])
        if now < at:
            self._loop.call_at(at, self._take_at, reservation, due, take)
            return
        for key, turn in _of(reservation):
            self._next.pop(key, None)
            self._next.add(key, now + turn)
        take()


def _of(reservation: Reservation) -> Iterator[tuple[Hashable, float]]:
    """The refill time of each bucket that the call takes whole, if a timer can keep that gap."""
    for quota in reservation.quotas.buckets:
        turn = quota.burst * (quota.per or 0) / quota.limit
        if reservation.reserved[quota.index] >= quota.burst and turn >= SHORT_TURN:
            yield quota.key, turn
