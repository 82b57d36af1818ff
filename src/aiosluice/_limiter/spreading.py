"""Keeps a flood from taking a whole window at once, while other tenants have few calls.

Being first in line does not help a call if the window is full for the next 50 seconds. So a flood
gets the last part of a scarce window only as time passes: it leaves what the others could need
until its own calls begin to expire. What they do not take is the flood's a moment later, so little
is lost.

A *light* tenant is one whose last call left it with none waiting. A *flood* has a long backlog, or
holds much of the window, as a few workers with large calls do. Room is kept only for the light
tenants that hold less of the window than the flood, for their weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from .._core.meter import EPSILON
from .._core.quota import Quota

SLICES, TENANT_SLICES = 60, 12  # to a window: in the tally of all tenants, and in that of each
MOST_TENANTS, MOST_LIGHT = 64, 8  # that are remembered; the latest to call
LIGHT_FOR = 2  # windows for which a light tenant is expected to call again
GROWTH = 2  # light tenants may need this many times what they hold
# The rest are parts of the limit.
HEAVY = 0.2  # a tenant that holds more is a flood, even with no backlog
LARGEST_SPARE = 0.02  # the most that stands idle, so that one light call fits at once
LARGEST_HELD = 0.5  # a larger call might never go if it were held


@dataclass(slots=True)
class Slice:
    expires: float
    amount: float = 0


class Tally(list[Slice]):
    """Amounts by when they leave the window, the oldest first."""

    __slots__ = ()

    def add(self, amount: float, expires: float, grain: float, now: float) -> Slice:
        if not self or expires > self[-1].expires + grain:
            while self and self[0].expires <= now:
                del self[0]
            self.append(Slice(expires))
        self[-1].amount += amount
        return self[-1]

    def total(self, now: float) -> float:
        return sum([part.amount for part in self if part.expires > now])


class Tenant(NamedTuple):
    name: str | None
    weight: float


class WindowUse:
    """What this process has granted of one window, and to which tenants."""

    def __init__(self, quota: Quota) -> None:
        assert quota.per
        self.quota, self._span = quota, quota.per + quota.margin
        self.limit, self.scarce_until = inf, -inf  # as of its last denial
        self._all = Tally()
        self._tallies: dict[Tenant, Tally] = {}  # this and the next have the latest to call last
        self._light: dict[Tenant, tuple[float, float]] = {}  # the time and size of a last call

    def add(self, tenant: Tenant, amount: float, now: float, is_light: bool) -> tuple[Slice, Slice]:
        """Gives the slices that count the amount, so that it can be corrected."""
        self._light.pop(tenant, None)
        if is_light:
            self._light[tenant] = now, amount
            if len(self._light) > MOST_LIGHT:
                del self._light[next(iter(self._light))]
        tallies, span = self._tallies, self._span
        tally = tallies[tenant] = tallies.pop(tenant) if tenant in tallies else Tally()
        if len(tallies) > MOST_TENANTS:
            self._forget_some(now)
        return (
            self._all.add(amount, now + span, span / SLICES, now),
            tally.add(amount, now + span, span / TENANT_SLICES, now),
        )

    def _forget_some(self, now: float) -> None:
        """Keep the latest tenants, and of the others the one that holds most."""
        older = list(self._tallies)[:-MOST_LIGHT]
        older.remove(max(older, key=lambda tenant: self._tallies[tenant].total(now)))
        for tenant in older:
            del self._tallies[tenant]

    def wait(
        self, tenant: Tenant, amount: float, headroom: float, now: float, *, has_backlog: bool
    ) -> float:
        """For how long a call is held, before it is looked at again. 0 if it may go."""
        if self._light.keys() <= {tenant}:  # there is no other light tenant
            return 0
        limit, held = self.limit, self._held_by(tenant, now)
        if not (has_backlog or held > HEAVY * limit) or amount > LARGEST_HELD * limit:
            return 0
        others = [
            other
            for other, (called_at, _) in self._light.items()
            if other != tenant
            and called_at > now - LIGHT_FOR * self._span
            and self._held_by(other, now) / other.weight < (held + amount) / tenant.weight
        ]
        if not others:
            return 0
        weight = sum(other.weight for other in others)
        their_share = limit * weight / (weight + tenant.weight)
        their_need = GROWTH * sum(self._held_by(other, now) for other in others)
        kept = max(headroom * limit, min(their_need, their_share))
        spare = min(self._light[others[-1]][1], LARGEST_SPARE * limit // 1)
        kept = min(kept, limit - 2 * (amount + spare))  # or else the call might never fit
        return self._until_room(amount + spare, kept, now)

    def _until_room(self, amount: float, kept: float, now: float) -> float:
        """Until `amount` fits, if others may need `kept` at an even pace over each window."""
        rate, over, wait = max(kept, EPSILON) / self._span, amount - self.limit, 0.0
        for part in reversed(self._all):  # until each expires, the window holds it and all newer
            over, left = over + part.amount, part.expires - now
            if left > 0 and over + rate * left > EPSILON:
                wait = max(wait, min(left, left + over / rate))
        return min(wait, self._span / SLICES)

    def _held_by(self, tenant: Tenant, now: float) -> float:
        return self._tallies[tenant].total(now) if tenant in self._tallies else 0
