"""Quotas, what a call reserves of them, and why it may be denied."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple

from .limits import Scope


class MeterId(NamedTuple):
    """Tells one meter from another, the same way in every process."""

    budget: str
    unit: str
    per: float | None  # the period in seconds; None for slots and server meters
    scope: tuple[tuple[str, str | None], ...]  # each field that is counted apart, and its value
    kind: Literal[
        "count",  # a window or slots: it keeps an entry for each call
        "bucket",  # a `Rate` with `burst`: it keeps only a level
        "server",  # declared by nobody: it holds what a server has said or shown
    ] = "count"

    @property
    def is_cap(self) -> bool:
        """Whether it counts one tenant alone. A scope names the tenant last."""
        return bool(self.scope) and self.scope[-1][0] == "tenant"


@dataclass(slots=True, eq=False)
class Quota:
    """One limit applied to one meter. Two limiters may apply different limits to the same meter."""

    id: MeterId
    meter: Any  # the store's handle for it
    limit: float
    per: float | None
    index: int = 0  # where its unit's amount is in a reservation's lists
    position: int = 0  # where this quota is in `Quotas.all`
    assumed: bool = False  # the server's own figure replaces `limit`
    margin: float = 0  # added to the window, for a request's way to the server
    lifetime: float | None = None  # of an entry, if its window begins at admission
    grain: float = 0  # entries this close in time may share an expiry, as the margin covers it
    headroom: float = 0  # the share of the limit that background calls leave free
    quick_up_to: float = 0  # up to this amount, a grant changes nothing on the meter but its sums
    burst: float = 0  # of a bucket
    probe: bool = False  # the server's limit is unknown, so the first call must go alone
    refundable: bool = False  # settling may lower the amount
    own: bool = False  # the user added it beside a provider's, so the server says nothing of it
    # Calls wait behind each other only if this is the same. It is the meter and the limit, but to
    # save memory, one of the limits that a meter may be given goes by the meter alone.
    key: Hashable = None

    def __post_init__(self) -> None:
        self.key = self.key or self.meter


class Quotas:
    """All the quotas of one limiter in one scope."""

    __slots__ = (
        "all",
        "buckets",
        "budget",
        "closing",
        "declared",
        "keys",
        "route",
        "scope",
        "server",
        "server_tokens",
        "server_windows",
        "tenant",
        "terms",
        "windows",
        "with_entries",
    )

    terms: Any  # what their limiter tells the scheduler about them

    def __init__(
        self,
        scope: Scope,
        declared: Sequence[Quota],
        server: Quota | None = None,
        server_tokens: Quota | None = None,
        route: Quota | None = None,
    ) -> None:
        self.scope, self.tenant = scope, scope.tenant
        self.declared = declared = tuple(declared)  # those of the user's limits
        # HTTP calls also need server meters, through which the server's feedback acts.
        self.server = server  # counts requests
        self.server_tokens = server_tokens  # counts tokens, unless a declared window is trusted to
        self.route = route  # counts the requests of one of the server's named buckets
        self.buckets = _those(declared, lambda quota: quota.burst)
        counts = _those(declared, lambda quota: not quota.burst)
        self.windows = _those(counts, lambda quota: quota.per)
        self.server_windows = _those(self.windows, lambda quota: server and not quota.own)
        self.with_entries = counts + tuple(filter(None, (server, server_tokens, route)))
        self.all = self.with_entries + self.buckets
        for position, quota in enumerate(self.all):
            quota.position = position
        self.keys = tuple(quota.key for quota in self.all)
        self.budget = self.all[0].id.budget
        # The end of a call frees its slots, and makes its refundable amounts final.
        closing = (quota for quota in counts if quota.per is None or quota.refundable)
        self.closing = (*closing, *filter(None, [server_tokens]))

    def for_scope(self, scope: Scope) -> Quotas:
        """The same quotas, for a scope that none of them counts apart."""
        same = object.__new__(Quotas)
        for name in Quotas.__slots__:
            setattr(same, name, getattr(self, name))
        same.scope, same.tenant = scope, scope.tenant
        return same


def _those(quotas: tuple[Quota, ...], test: Callable[[Quota], object]) -> tuple[Quota, ...]:
    """To save memory, it is the same tuple if all pass."""
    passed = tuple(filter(test, quotas))
    return quotas if passed == quotas else passed


class Seen(NamedTuple):
    """The server meters just before a grant, over all processes."""

    in_flight: float = 0
    requests: float = 0  # all so far, except those that were refused
    tokens: float = 0
    has_lesson: bool = False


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
        "seen",
    )

    # The store sets this with the grant. It orders the grant among the server's replies, and is 0
    # if none of the meters is waiting for a reply.
    mark: float
    seen: Seen  # set only with a mark

    def __init__(self, quotas: Quotas, amounts: Sequence[float], headroom: float | None) -> None:
        self.quotas = quotas
        self.reserved = amounts
        self.counted = amounts  # what its windows count now: never above `reserved`
        self.headroom = headroom  # the share of each limit to leave free; None in the foreground
        self.excess: Reservation | None = None  # what it used above `counted`
        self.entries: Any = None  # the store's handle for what it wrote

    @property
    def begins_at_admission(self) -> bool:
        """Whether its windows do. Those of an HTTP call wait for the request to leave."""
        return any(quota.lifetime is not None for quota in self.quotas.windows)

    def so_far(self) -> Sequence[float]:
        """What it has been charged, excess included."""
        if self.excess is None:
            return self.counted
        return [a + b for a, b in zip(self.counted, self.excess.counted, strict=True)]

    def oversized(self) -> Denied | None:
        """A denial that no feedback from the server could change, if there is one."""
        for quota in self.quotas.declared:
            most = quota.burst or (inf if quota.assumed else quota.limit)
            if self.reserved[quota.index] > most:
                return Denied(quota, "never", most, inf, inf)
        return None

    def wanted(self) -> tuple[Quota, ...]:
        """The quotas of which it takes anything."""
        amounts = self.reserved
        if 0 not in amounts:
            return self.quotas.all
        return tuple([quota for quota in self.quotas.all if amounts[quota.index]])


Cause = Literal[
    "count",  # our own count is at the limit
    "server",  # the server said to wait, or said that nothing remains
    "learned",  # we keep under what the server has been seen to refuse
    "never",  # the amount is over the whole limit
]


class Denied(NamedTuple):
    """Why a reservation cannot be granted now."""

    quota: Quota
    cause: Cause
    limit: float  # as the store knows it, which the server may have changed
    wait: float  # ask again after this long, unless something is freed sooner
    least_wait: float  # nothing that could be freed shortens the wait below this
    short: tuple[Quota, ...] = ()  # all the quotas that lacked room, if the store looked at all


def longest(denials: Sequence[Denied]) -> Denied:
    """The denial that a call waits on: the one sure to last longest, then the likeliest to."""
    found = max(denials, key=lambda denied: (denied.least_wait, denied.wait))
    return Denied(*found[:-1], tuple([denied.quota for denied in denials]))
