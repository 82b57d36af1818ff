"""Which quota is scarce, and how much of it each tenant has had.

This is start-time fair queuing. A quota that denies a tenant's call becomes a *contest*. In it each
tenant has a *tag*: what it has used of that quota, divided by its weight. The lowest tag goes next.
A tenant that begins to wait starts from the contest's *clock*, the tag being served, so being idle
earns nothing.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import inf

from .._core.quota import Denied, MeterId, Quota
from .spreading import Slice

FIRST_TAG = 16.0  # a tag counts whole limits, and refunds must leave it above 0
NOMINAL_LIMIT = 1000.0  # stands for one that is unknown
LARGEST_COST = 1e6  # in limits, so that an absurd usage leaves a tag finite

_LINE = MeterId("", "", None, (("line", None),) * 9)  # the narrowest scope, so a leaf of the queues


class TenantLine:
    """One tenant's calls for the same quotas. Blocking its own `quota` holds back only these."""

    __slots__ = ("background", "capped", "count", "keys", "quota", "share", "tenant")

    share: Share

    def __init__(self, tenant: str | None, keys: tuple[Hashable, ...], background: bool) -> None:
        self.tenant, self.keys, self.background = tenant, keys, background
        self.quota = Quota(_LINE, self, inf, None)
        self.count = 0
        self.capped = False  # it has waited for a quota that its rivals do not need


@dataclass(slots=True, eq=False)
class Share:
    """One tenant in one contest."""

    contest: Contest
    weight: float
    tag: float
    run: float = 0  # the part of the limit that it has been served since it began to wait
    lines: OrderedDict[TenantLine, None] = field(default_factory=OrderedDict)  # none if idle

    def charge(self, cost: float) -> None:
        self.tag += cost / self.weight
        self.run += cost


@dataclass(slots=True)
class Charge:
    """What one call is counted as having used."""

    amounts: Sequence[float]
    share: Share | None = None  # None if it did not wait
    start: float = 0  # the share's tag before it
    slices: list[tuple[int, Sequence[Slice]]] = field(default_factory=list)  # that count each unit


@dataclass(slots=True, eq=False)
class Contest:
    quota: Quota | None  # None for the calls that no quota has denied
    limit: float
    clock: float
    began: float = 0
    full_until: float = 0  # its quota is expected to deny again by then, if it is still scarce
    expires: float = inf
    weight: float = 0  # of the tenants that wait
    shares: dict[str | None, Share] = field(default_factory=dict)
    _kept: int = 0  # how many shares the last sweep left

    def join(self, line: TenantLine, weight: float) -> None:
        if line.tenant not in self.shares:
            self._sweep()
            self.shares[line.tenant] = Share(self, weight, self.clock)
        share = line.share = self.shares[line.tenant]
        if not share.lines:
            share.tag, share.run = max(share.tag, self.clock), 0
            self.weight += share.weight
        share.lines[line] = None

    def leave(self, line: TenantLine) -> None:
        del line.share.lines[line]
        if not line.share.lines:
            self.weight -= line.share.weight

    def cost(self, amounts: Sequence[float]) -> float:
        """As a part of the limit. While nothing is scarce, every call costs the same."""
        amount = amounts[self.quota.index] if self.quota else any(amounts)
        return min(amount / self.limit, LARGEST_COST)

    def precedence(self) -> tuple[bool, int, float]:
        """Of a call's contests the least counts: a rate before slots, the widest, the oldest."""
        assert self.quota
        return self.quota.per is None, len(self.quota.id.scope), self.began

    def _sweep(self) -> None:
        """Forget the idle tenants that would start from the clock anyway."""
        if len(self.shares) > 2 * self._kept + 64:
            shares = self.shares.items()
            self.shares = {name: s for name, s in shares if s.lines or s.tag > self.clock}
            self._kept = len(self.shares)


class Contests:
    """A contest lasts for two periods after its quota was last full."""

    def __init__(self) -> None:
        self._contests: dict[tuple[Hashable, bool], Contest] = {}  # by quota and priority
        self._uncontested = Contest(None, NOMINAL_LIMIT, FIRST_TAG)
        self._latest = FIRST_TAG  # no clock has been later
        self._kept = 0  # how many contests the last sweep left

    def of(self, line: TenantLine, now: float) -> Contest:
        """The one that counts for this line."""
        if self._contests and (contests := self._open_to(line, now)):
            return min(contests, key=Contest.precedence)
        return self._uncontested

    def renew(self, line: TenantLine, denied: Denied, now: float) -> Contest:
        """The denial's quota is full."""
        quota, name = denied.quota, (denied.quota.key, line.background)
        contest = self._contests.get(name)
        if contest is None or contest.expires < now:
            self._sweep(now)
            limit = denied.limit if denied.limit < inf else NOMINAL_LIMIT
            contest = self._contests[name] = Contest(quota, limit, self._latest, now)
        period = min(quota.per or 5, 60)
        contest.full_until = now + min(denied.wait, quota.per or 0) + period / 20
        contest.expires = contest.full_until + 2 * period
        if quota.per:  # it takes over from any rate that has had room for a while
            for other in self._open_to(line, now):
                if other.full_until < now:
                    other.expires = -inf
        return contest

    def set_clock(self, contest: Contest, clock: float) -> None:
        contest.clock, self._latest = clock, max(self._latest, clock)

    def _open_to(self, line: TenantLine, now: float) -> list[Contest]:
        found = (self._contests.get((key, line.background)) for key in line.keys)
        return [contest for contest in found if contest and contest.expires >= now]

    def _sweep(self, now: float) -> None:
        if len(self._contests) > 2 * self._kept + 64:
            self._contests = {n: c for n, c in self._contests.items() if c.expires >= now}
            self._kept = len(self._contests)
