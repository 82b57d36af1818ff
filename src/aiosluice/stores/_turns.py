"""Keeps turns that a shared store has booked apart, when this process takes one of them late."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import inf

from .._core.meter import SHORT_TURN
from .._core.quota import Reservation
from .._core.recent import Recent


class Turns:
    """The store cannot know that a call left late, and that the next would crowd it."""

    def __init__(self) -> None:
        self._next: Recent[Hashable, float] = Recent()  # by quota

    def put_off(self, reservation: Reservation, due: float) -> float:
        """When a turn may be taken. It moves by half a turn at most, so the rate is the store's."""
        times = (min(self._next.get(key, -inf), due + turn / 2) for key, turn in _of(reservation))
        return max([due, *times])

    def note_taken(self, reservation: Reservation, now: float) -> None:
        for key, turn in _of(reservation):
            self._next.pop(key, None)
            self._next.add(key, now + turn)


def _of(reservation: Reservation) -> Iterator[tuple[Hashable, float]]:
    """The refill time of each bucket that the call takes whole, if a timer can keep that gap."""
    for quota in reservation.quotas.buckets:
        turn = quota.burst * (quota.per or 0) / quota.limit
        if reservation.reserved[quota.index] >= quota.burst and turn >= SHORT_TURN:
            yield quota.key, turn
