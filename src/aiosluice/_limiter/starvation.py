"""Notices a call whose quotas fill in turn, and says where room must be kept for it.

A block keeps room in one quota only. While a call waits for that one, later calls fill its others,
and this may repeat for ever. A call to which it has happened is *starving*, and has a *claim*:
later calls must leave room for it in its other quotas too.

The calls that hold a slot may need that very room before they can free the slot, as a job needs its
polls. So a claim lapses while its call waits for anything but a window. The next one lasts longer,
and in the end outlasts any call that does not depend on it.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from .._core.quota import Denied, Quota, Reservation

STARVING_AFTER = 2  # rounds
FIRST_PATIENCE, PATIENCE_GROWTH = 1.0, 4  # seconds, and the factor after each lapse
RENEWAL_TIME = 1.0  # a claim outlasts a known wait by this much, until its call is offered again


class Claim(NamedTuple):
    quotas: tuple[Quota, ...]
    until: float


class Starvation:
    """One waiter's denials. A *round* ends once each quota has had room at some time during it."""

    __slots__ = ("_always_short", "_patience", "_round_began", "_rounds")

    def __init__(self, denied: Denied, now: float) -> None:
        self._always_short = denied.short or (denied.quota,)  # in this round; never empty
        self._round_began = now
        self._rounds = 0  # that have ended
        self._patience = FIRST_PATIENCE  # for how long into a round a claim waits for a slot

    def note(self, denied: Denied, reservation: Reservation, now: float) -> Claim | None:
        """Take in a further denial. Gives the claim that the call has from now on."""
        # If the store was not asked, its windows may have drained, but a slot is taken to be held.
        short = denied.short or (denied.quota, *filter(_is_slots, self._always_short))
        self._always_short = tuple([quota for quota in self._always_short if quota in short])
        if not self._always_short:
            if self._rounds >= STARVING_AFTER and now >= self._round_began + self._patience:
                self._patience *= PATIENCE_GROWTH
            self._always_short, self._round_began = short, now
            self._rounds += 1
        if self._rounds < STARVING_AFTER:
            return None
        windows = reservation.quotas.windows
        everything = (*windows, *filter(_is_slots, reservation.quotas.declared))
        if denied.quota in windows:  # a long wait, so its slots stand idle only as a last resort
            has_lapsed = self._patience > FIRST_PATIENCE
            return Claim(everything if has_lapsed else windows, now + denied.wait + RENEWAL_TIME)
        until = self._round_began + self._patience
        return Claim(everything, until) if now < until else None


def _is_slots(quota: Quota) -> bool:
    """Server meters and connections have no period either, but no declared limit."""
    return quota.per is None and quota.limit < inf
