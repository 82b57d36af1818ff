"""Orders the calls of tenants, so that those who wait share the scarce quota by their weights.

This is start-time fair queuing. A quota that denies a tenant's call becomes a *contest*. In it each
tenant has a *tag*: what it has used of that quota, divided by its weight. The lowest tag goes next.
A call is charged its reservation, and the charge is corrected when it settles. A tenant that begins
to wait starts from the contest's *clock*, the tag being served, so being idle earns nothing.

A tenant's calls for the same quotas form a *line*. Only the first of a line is queued at its
tenant's tag. The others are queued behind all tags, so a changed tag moves one call and not all.
Once a budget has seen a tenant, its calls that name none are one more tenant.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from .._core.quota import Denied, MeterId, Quota, Reservation
from .._core.recent import Recent
from .queues import LAST, STEP, Queues
from .spreading import Cell, WindowUse
from .waiter import Waiter

# A tenant floods once it has been served this part of a limit without a break in its waiting, or is
# ahead of the clock by twice as much.
FLOOD = 0.05
# A flood whose callers are all awaiting replies is not idle. For this part of a period it keeps what
# it is owed, up to this part of the limit.
BREAK, MOST_OWED = 0.25, 0.5
MOST_LINES = 8  # of one tenant that are queued at its tag; any others take turns with these
NOMINAL_LIMIT = 1000.0  # stands for one that is unknown
FIRST_TAG, TAG_STEPS = 16.0, 2.0**50  # a tag counts whole limits, and refunds must leave it above 0


@dataclass(slots=True, eq=False)
class Share:
    """One tenant in one contest."""

    contest: Contest
    weight: float
    tag: float
    run: float = 0  # the part of the limit that it has been served since it began to wait
    busy_until: float = -inf  # a break in its waiting that ends by then does not count
    lines: OrderedDict[Line, None] = field(default_factory=OrderedDict)  # empty while it is idle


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
    kept: int = 0  # how many shares the last sweep left

    def share_of(self, tenant: str | None, weight: float) -> Share:
        if tenant not in self.shares:
            if len(self.shares) > 2 * self.kept + 64:
                self.shares = {
                    name: share
                    for name, share in self.shares.items()
                    if share.lines or share.tag > self.clock
                }
                self.kept = len(self.shares)
            self.shares[tenant] = Share(self, weight, self.clock)
        return self.shares[tenant]

    def cost(self, amounts: Sequence[float]) -> float:
        return (amounts[self.quota.unit] if self.quota else 1) / self.limit

    def is_flooded_by(self, tenant: str | None) -> bool:
        share = self.shares.get(tenant)
        if share is None:
            return False
        is_ahead = (share.tag - self.clock) * share.weight > 2 * FLOOD
        return is_ahead or (bool(share.lines) and share.run > FLOOD)

    def precedence(self) -> tuple[bool, int, float]:
        """Of a call's contests the least counts: a rate before slots, the widest, the oldest."""
        assert self.quota
        return self.quota.per is None, len(self.quota.id.scope), self.began


class Line:
    """One tenant's calls for the same quotas. Blocking its own `quota` holds back only these."""

    __slots__ = ("background", "capped", "count", "first", "keys", "quota", "share", "tenant")

    share: Share

    def __init__(self, tenant: str | None, keys: tuple[Hashable, ...], background: bool) -> None:
        self.tenant, self.keys, self.background = tenant, keys, background
        self.quota = Quota(_LINE, self, inf, None)
        self.count = 0
        self.first: Waiter | None = None  # the one that is queued at the tag
        self.capped = False  # it waits for a quota that its rivals do not need


_LINE = MeterId("", "", None, (("line", None),) * 9)  # the narrowest scope, so a leaf of the queues


@dataclass(slots=True)
class Charge:
    """What one call is counted as having used."""

    amounts: Sequence[float]
    share: Share | None = None
    start: float = 0  # the share's tag before it
    cells: list[tuple[Cell, int]] = field(default_factory=list)  # that count it, and their units


class Tenants:
    """A part of the scheduler, under its lock. `move` gives a waiter another offset in line."""

    def __init__(self, queues: Queues, move: Callable[[Waiter, int], None]) -> None:
        self.budgets: set[str] = set()  # those that have seen a tenant
        self._queues, self._move = queues, move
        self._lines: dict[Hashable, Line] = {}
        self._windows: Recent[Hashable, WindowUse] = Recent()  # by the key of their quota
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        self._contests: dict[tuple[Hashable, bool], Contest] = {}  # by quota and priority
        self._uncontested = Contest(None, NOMINAL_LIMIT, FIRST_TAG)
        self._latest = FIRST_TAG  # no clock has been later
        self._kept = 0

    # Waiting.

    def add(self, waiter: Waiter, now: float) -> None:
        reservation = waiter.reservation
        name = reservation.quotas.scope.tenant, waiter.keys(), reservation.headroom is not None
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = Line(*name)
            self._join_contest(line, self._contest_for(line, now), waiter, now)
        waiter.line = line
        line.count += 1
        self._queues.add(waiter, LAST)
        self.shown(waiter)

    def remove(self, waiter: Waiter, now: float) -> None:
        line: Line = waiter.line
        self._queues.remove(waiter)
        waiter.line, line.count = None, line.count - 1
        if line.first is waiter:
            line.first = None
            line.share.lines.move_to_end(line)
        if line.count:
            self._follow_contest(line, waiter, now)
        else:
            del self._lines[line.tenant, line.keys, line.background]
            self._leave_contest(line)
        if self._lines:
            self._queue_at_tag(line.share)
        elif self._contests or len(self._uncontested.shares) > 64:
            self._begin_afresh()

    def hidden(self, waiter: Waiter) -> None:
        """The queues have hidden this waiter, so the next of its line comes forward."""
        if waiter.line.first is waiter:
            self._send_back(waiter.line)
        self._queue_at_tag(waiter.line.share)

    def shown(self, waiter: Waiter) -> None:
        line: Line = waiter.line
        if line.first and waiter.arrival < line.first.arrival:
            self._send_back(line)
        if not line.first:
            self._queue_at_tag(line.share)

    def _send_back(self, line: Line) -> None:
        assert line.first
        self._move(line.first, LAST)
        line.first = None

    def _queue_at_tag(self, share: Share) -> None:
        offset = max(0, int(share.tag * TAG_STEPS)) * STEP
        for line in islice(share.lines, MOST_LINES):
            line.first = line.first or self._queues.earliest(line.quota)
            if line.first and line.first.order != line.first.arrival + offset:
                self._move(line.first, offset)

    # Which quota is scarce.

    def note_denial(self, waiter: Waiter, denied: Denied, now: float) -> None:
        line, quota = waiter.line, denied.quota
        if not _is_cap(quota):
            self._renew_contest(line, denied, now)
        if self._follow_contest(line, waiter, now):
            self._queue_at_tag(line.share)
        scarce = line.share.contest.quota
        line.capped |= not (scarce and set(quota.id.scope) <= set(scarce.id.scope))

    def _renew_contest(self, line: Line, denied: Denied, now: float) -> None:
        quota, name = denied.quota, (denied.quota.key, line.background)
        contest = self._contests.get(name)
        if contest is None or contest.expires < now:
            if len(self._contests) > 2 * self._kept + 64:
                self._contests = {n: c for n, c in self._contests.items() if c.expires >= now}
                self._kept = len(self._contests)
            limit = denied.limit if denied.limit < inf else NOMINAL_LIMIT
            contest = self._contests[name] = Contest(quota, limit, self._latest, now)
        period = min(quota.per or 5, 60)
        contest.full_until = now + min(denied.wait, quota.per or 0) + period / 20
        contest.expires = contest.full_until + 2 * period
        if quota.per:  # it takes over from any rate that has had room for a while
            for other in self._contests_of(line, now):
                if other.full_until < now:
                    other.expires = -inf

    def _contests_of(self, line: Line, now: float) -> list[Contest]:
        found = (self._contests.get((key, line.background)) for key in line.keys)
        return [contest for contest in found if contest and contest.expires >= now]

    def _contest_for(self, line: Line, now: float) -> Contest:
        if self._contests and (contests := self._contests_of(line, now)):
            return min(contests, key=Contest.precedence)
        return self._uncontested

    def _follow_contest(self, line: Line, waiter: Waiter, now: float) -> bool:
        """Move a line to the contest that now counts for it. True if that is another."""
        before, contest = line.share, self._contest_for(line, now)
        if contest is before.contest:
            return False
        if line.first:
            self._send_back(line)
        self._leave_contest(line)
        self._join_contest(line, contest, waiter, now)
        self._queue_at_tag(before)
        return True

    def _join_contest(self, line: Line, contest: Contest, waiter: Waiter, now: float) -> None:
        weight = waiter.reservation.quotas.terms.weights.get(line.tenant, 1)
        share = line.share = contest.share_of(line.tenant, weight)
        if not share.lines:
            if now < share.busy_until:
                share.tag = max(share.tag, contest.clock - MOST_OWED / share.weight)
            else:
                share.tag, share.run = max(share.tag, contest.clock), 0
            contest.weight += share.weight
        share.lines[line] = None

    def _leave_contest(self, line: Line) -> None:
        share = line.share
        del share.lines[line]
        if not share.lines:
            share.contest.weight -= share.weight

    # Being served.

    def hold(self, waiter: Waiter, now: float) -> Denied | None:
        """A denial if the call is a flood's, and would take room that is kept for other tenants."""
        line: Line = waiter.line
        contest, reservation = line.share.contest, waiter.reservation
        quota, headroom = contest.quota, reservation.quotas.terms.headroom
        if not quota or line.background or not contest.is_flooded_by(line.tenant):
            return None
        if (window := self._windows.get(quota.key)) is None:
            return None
        amount = reservation.reserved[quota.unit]
        wait = window.wait(amount, contest.limit, headroom, contest.is_flooded_by, now)
        if not wait:
            return None
        held = Quota(quota.id, line, inf, quota.per, quota.unit, refundable=quota.refundable)
        self._renew_contest(line, Denied(quota, "count", contest.limit, wait, 0), now)
        return Denied(held, "count", contest.limit, wait, 0)

    def charge(self, waiter: Waiter) -> None:
        """Count a waiter's reservation against its tenant. It must then be hidden or removed."""
        line: Line = waiter.line
        share, amounts = line.share, waiter.reservation.reserved
        if line.capped:  # what it could not use meanwhile is not owed to it
            share.tag, line.capped = max(share.tag, share.contest.clock), False
        waiter.charge = Charge(amounts, share, share.tag)
        self._add(share, share.contest.cost(amounts))

    def refund(self, waiter: Waiter) -> None:
        """The store did not grant a waiter that was charged."""
        charge, waiter.charge = waiter.charge, None
        self._add(charge.share, -charge.share.contest.cost(charge.amounts))
        self._queue_at_tag(charge.share)

    def note_grant(self, waiter: Waiter, now: float) -> None:
        """The store has granted a waiter that is still in line."""
        if waiter.charge is None:
            self.charge(waiter)
        charge: Charge = waiter.charge
        assert charge.share
        share, contest, is_last = charge.share, charge.share.contest, waiter.line.count == 1
        if is_last:  # so that an endless supply of new tenants cannot stop the clock
            contest.clock += contest.cost(charge.amounts) / max(contest.weight, share.weight)
        else:
            contest.clock = charge.start
            if share.run > FLOOD and contest.quota:
                share.busy_until = now + BREAK * min(contest.quota.per or 0, 60)
        self._latest = max(self._latest, contest.clock)
        for window, unit in self._windows_of(waiter.reservation):
            amount = charge.amounts[unit]
            charge.cells.append((window.add(amount, now), unit))
            if is_last and now >= share.busy_until:
                window.note_light(waiter.tenant, amount, now)
                charge.cells.append((window.add_light(amount, now), unit))

    def note_use(self, reservation: Reservation, now: float) -> Charge:
        """A call was granted while nobody waited, so it is in no contest."""
        charge = Charge(reservation.reserved)
        for window, unit in self._windows_of(reservation):
            window.note_light(reservation.quotas.scope.tenant, charge.amounts[unit], now)
            charge.cells.append((window.add(charge.amounts[unit], now), unit))
        return charge

    def _windows_of(self, reservation: Reservation) -> list[tuple[WindowUse, int]]:
        """Those that tenants share, and their units."""
        windows = self._windows
        return [
            (windows.get(quota.key) or windows.add(quota.key, WindowUse(quota)), quota.unit)
            for quota in reservation.quotas.windows
            if not _is_cap(quota)
        ]

    def correct(self, charge: Charge, used: Sequence[float]) -> None:
        before, charge.amounts = charge.amounts, used
        for cell, unit in charge.cells:
            cell.amount += used[unit] - before[unit]
        if (share := charge.share) and (contest := share.contest).cost(used) != contest.cost(
            before
        ):
            self._add(share, contest.cost(used) - contest.cost(before))
            if share.lines:  # a newcomer must not start behind it because of a refund
                contest.clock = min(contest.clock, share.tag - contest.cost(used) / share.weight)
                self._queue_at_tag(share)
                self._queues.unblock_meters(line.quota for line in islice(share.lines, MOST_LINES))

    def _add(self, share: Share, cost: float) -> None:
        share.tag += cost / share.weight
        share.run += cost


def _is_cap(quota: Quota) -> bool:
    """Whether it is one tenant's alone. A scope names the tenant last."""
    return bool(quota.id.scope) and quota.id.scope[-1][0] == "tenant"
