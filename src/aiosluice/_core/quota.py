"""Quotas, what a call reserves of them, and why it may be denied."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple

from .limits import Scope


class MeterId(NamedTuple):
    """Tells one meter from another, the same way in every process."""

    budget: str
    unit: str | None  # None for the server meter, which no limit declares
    per: float | None  # the window in seconds; None for slots
    scope: tuple[tuple[str, str | None], ...]  # each field that is counted apart, and its value


@dataclass(slots=True, eq=False)
class Quota:
    """One limit applied to one meter. Two limiters may apply different limits to the same meter."""

    id: MeterId
    meter: Any  # the store's handle for it
    limit: float
    per: float | None
    unit: int = 0  # where this unit's amount is in a reservation's lists
    position: int = 0  # where this quota is in `Quotas.all`
    assumed: bool = False  # the server's own figure replaces `limit`
    margin: float = 0  # added to the window, for a request's way to the server
    lifetime: float | None = None  # of an entry, if its window begins at admission
    grain: float = 0  # entries this close in time may share an expiry, as the margin covers it
    headroom: float = 0  # the share of the limit that background calls leave free
    ordinary: float = 0  # up to this amount, a grant changes nothing on the meter but its sums
    probe: bool = False  # the server's limit is unknown, so the first call must go alone
    refundable: bool = False  # settling may lower the amount
    key: Hashable = field(init=False)  # calls wait behind each other only if this is the same

    def __post_init__(self) -> None:
        self.key = self.meter, self.limit


class Quotas:
    """All the quotas of one limiter in one scope."""

    __slots__ = ("all", "budget", "closing", "declared", "keys", "scope", "server", "windows")

    def __init__(self, scope: Scope, declared: Sequence[Quota], server: Quota | None) -> None:
        self.scope = scope
        self.declared = tuple(declared)  # those of the user's limits
        self.server = server  # the one through which a server's pauses and headers act
        self.all = (*declared, server) if server else self.declared
        self.keys = tuple(quota.key for quota in self.all)
        self.budget = self.all[0].id.budget
        self.windows = tuple(quota for quota in declared if quota.per is not None)
        # The end of a call frees its slots, and makes its refundable amounts final.
        self.closing = tuple(quota for quota in declared if quota.per is None or quota.refundable)


class Reservation:
    """The amounts that one call asks for, and once granted has taken. Lists go by unit."""

    __slots__ = (
        "counted",
        "entries",
        "excess",
        "headroom",
        "mark",
        "quotas",
        "reserved",
        "starving",
    )

    # The store sets this with the grant. It orders the grant among the server's replies, and is 0
    # if none of the meters is waiting for a reply.
    mark: float

    def __init__(self, quotas: Quotas, amounts: Sequence[float], headroom: float | None) -> None:
        self.quotas = quotas
        self.reserved = amounts
        self.counted = amounts  # what its windows count now: never above `reserved`
        self.headroom = headroom  # the share of each limit to leave free; None in the foreground
        self.starving = False  # its windows have been filling in turn, so all keep room for it
        self.excess: Reservation | None = None  # what it used above `counted`
        self.entries: Any = None  # the store's handle for what it wrote

    def oversized(self) -> Denied | None:
        """A denial that no feedback from the server could change, if there is one."""
        for quota in self.quotas.declared:
            if self.reserved[quota.unit] > quota.limit and not quota.assumed:
                return Denied(quota, "never", quota.limit, inf, inf)
        return None

    def wanted(self) -> tuple[Quota, ...]:
        """The quotas of which it takes anything."""
        amounts = self.reserved
        if 0 not in amounts:
            return self.quotas.all
        return tuple([quota for quota in self.quotas.all if amounts[quota.unit]])


Cause = Literal[
    "count",  # our own count is at the limit
    "server",  # the server said to wait, or has left us less than the limit
    "never",  # the amount is over the whole limit
]


class Denied(NamedTuple):
    """Why a reservation cannot be granted now."""

    quota: Quota
    cause: Cause
    limit: float  # as the store knows it, which the server may have changed
    wait: float  # ask again after this long, unless something is freed sooner
    least_wait: float  # nothing that could be freed shortens the wait below this


def longest(denials: Sequence[Denied]) -> Denied:
    """The denial that a call waits on: the one sure to last longest, then the likeliest to."""
    return max(denials, key=lambda denied: (denied.least_wait, denied.wait))
