"""Turns waiting calls into the takes of a step, and a shared store's answers into decisions."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Protocol

from .._core.quota import Denied, Quota, Reservation
from ._base import StepResult, Take
from ._outbox import Outbox
from ._turns import Turns

SMALLEST_BATCH, LARGEST_BATCH = 8, 256
LEAST_LEAD = 0.02  # turns in a bucket are booked this far ahead, plus a few round trips
CLAIM_SLACK = 0.25  # a claim outlasts the time planned for its renewal by this much at least

OfferResult = Literal["granted", "offer again"] | Denied


class Offer(NamedTuple):
    reservation: Reservation
    claims: Sequence[Quota]  # those that must keep room for it, as it is starving
    loop: AbstractEventLoop  # if it is not the batcher's, the scheduler begins the windows


class Waiters(Protocol):
    """The scheduler, as its batcher sees it."""

    poll_interval: float  # those of the last offers that are denied come again within this time

    def is_waiting(self) -> bool: ...

    def offers(self, most: int) -> list[Offer]:
        """The next reservations to try, in order. Each comes back through `decided`."""

    def decided(self, decisions: Sequence[tuple[Reservation, OfferResult]]) -> None: ...

    def unavailable(self, error: Callable[[], Exception], since: float, patience: float) -> None:
        """The store has been down since then: fail those who have waited long enough for it."""


class Takes:
    """A part of one batcher, under the outbox's lock. `decide` or `undo` follows each `collect`."""

    def __init__(self, loop: AbstractEventLoop, waiters: Waiters, outbox: Outbox) -> None:
        self._loop, self._waiters, self._outbox = loop, waiters, outbox
        self.round_trip = 0.0  # of the last step
        self._most = LARGEST_BATCH
        self._under_way: list[tuple[Offer, Take]] = []
        self._turns = Turns(loop)
        self._booked: set[Take] = set()  # granted, and waiting for their turns in buckets

    @property
    def has_booked(self) -> bool:
        return bool(self._booked)

    def collect(self) -> list[Take]:
        now, offers = self._loop.time(), self._waiters.offers(self._most)
        self._under_way = [(offer, self._take(offer, now)) for offer in offers]
        return [take for _, take in self._under_way]

    def decide(self, result: StepResult, lacking: set[str]) -> None:
        """`lacking` are the meters that had lost what this process holds in them."""
        under_way, self._under_way = self._under_way, []
        decisions: list[tuple[Reservation, OfferResult]] = []
        denials: dict[Hashable, tuple[Denied, Reservation]] = {}
        for (offer, take), answer in zip(under_way, result.decisions, strict=True):
            reservation = take.reservation
            decision: OfferResult | None
            if answer is None:
                decision = _same_denial(reservation, denials) or "offer again"
            elif isinstance(answer, Denied):
                decision = answer = _ask_in_time(answer, take.lead)
                denials[answer.quota.key] = answer, reservation
            elif self._is_stale(take, lacking):
                self._outbox.cancel(reservation)
                decision = "offer again"
            else:
                reservation.mark, delay, reservation.seen = answer
                decision = self._accept(offer, take, result.now, delay)
            if decision:
                decisions.append((reservation, decision))
        if under_way:  # while the store denies, a long batch is mostly wasted
            tried = len(under_way) - result.decisions.count(None)
            size = max(2 * tried, SMALLEST_BATCH) if denials else 2 * self._most
            self._most = min(size, LARGEST_BATCH)
        self._waiters.decided(decisions)

    def undo(self) -> None:
        """The step may or may not have happened, so make the next one right either way."""
        under_way, self._under_way = self._under_way, []
        for _, take in under_way:
            self._outbox.undo(take.reservation)
        self._waiters.decided([(take.reservation, "offer again") for _, take in under_way])

    def cancel_booked(self) -> None:
        booked, self._booked = self._booked, set()
        for take in booked:
            self._outbox.cancel(take.reservation)
        self._waiters.decided([(take.reservation, "offer again") for take in booked])

    def _take(self, offer: Offer, now: float) -> Take:
        """A take is pinned if its grant may well reach the call late."""
        reservation, claims, loop = offer
        id, first_offered = reservation.entries = reservation.entries or self._outbox.new_id(now)
        slow = _is_late(reservation, 2 * self.round_trip)
        pinned = slow or (loop is not self._loop and reservation.begins_at_admission)
        claim_for = CLAIM_SLACK + 2 * (self._waiters.poll_interval + self.round_trip)
        lead = LEAST_LEAD + 3 * self.round_trip
        return Take(id, reservation, now - first_offered, tuple(claims), claim_for, pinned, lead)

    def _is_stale(self, take: Take, lacking: set[str]) -> bool:
        """Whether its grant came late, or from a meter that lacked what we hold."""
        if not take.pinned and _is_late(take.reservation, self.round_trip):
            return True
        return bool(lacking) and any(q.meter in lacking for q in take.reservation.quotas.all)

    def _accept(
        self, offer: Offer, take: Take, store_time: float, delay: float
    ) -> Literal["granted"] | None:
        """None if it must wait for its turn in a bucket."""
        reservation, starts = take.reservation, take.pinned and offer.loop is self._loop
        self._outbox.lease(reservation, offer.loop)
        if delay or reservation.quotas.buckets:
            self._booked.add(take)
            self._turns.book(reservation, delay, partial(self._take_turn, take, starts))
            return None
        if starts:
            self._outbox.start(reservation, True, since=store_time + self.round_trip)
        return "granted"

    def _take_turn(self, take: Take, starts: bool) -> None:
        with self._outbox.lock:
            if take in self._booked:
                self._booked.remove(take)
                if starts:
                    self._outbox.start(take.reservation, True)
                self._waiters.decided([(take.reservation, "granted")])


def _is_late(reservation: Reservation, delay: float) -> bool:
    """Whether windows that began this long before the call would end too soon.

    The store's reply may use half of a window's margin. The rest is for the way to the server.
    """
    windows = reservation.quotas.windows
    return any(quota.lifetime is not None and delay >= quota.margin / 2 for quota in windows)


def _ask_in_time(denied: Denied, lead: float) -> Denied:
    """Come back early enough for a turn in a bucket to be booked ahead."""
    if denied.quota.burst or denied.cause == "learned":
        return denied._replace(wait=max(lead / 4, denied.wait - lead * 0.75))
    return denied


def _same_denial(
    reservation: Reservation, denials: dict[Hashable, tuple[Denied, Reservation]]
) -> Denied | None:
    """A take that was not tried shares the denial of an earlier one that asked for no more."""
    for quota in reservation.wanted():
        if quota.key in denials:
            denied, earlier = denials[quota.key]
            no_less = reservation.reserved[quota.index] >= earlier.reserved[denied.quota.index]
            if no_less and reservation.headroom == earlier.headroom:
                return denied._replace(quota=quota, short=())
    return None
