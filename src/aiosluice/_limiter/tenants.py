"""Orders the calls of tenants, so that those who wait share the scarce quota by their weights.

Each tenant has a *tag*, and the lowest goes next: see `contests.py`. A call is charged its
reservation, and the charge is corrected when it settles. A flood may also be held back, to leave
room for tenants that are not waiting: see `spreading.py`.

A tenant's calls for the same quotas form a *line*. Only the first of a line is queued at its
tenant's tag. The others are queued behind all tags, so a changed tag moves one call and not all.
Once a budget has seen a tenant, its calls that name none are one more tenant.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from math import inf

from .._core.quota import Denied, Quota, Quotas, Reservation
from .._core.recent import Recent
from .contests import Charge, Contests, Share, TenantLine
from .queues import LAST, STEP, Queues
from .spreading import Tenant, WindowUse
from .waiter import Waiter

LONG_RUN = 0.05  # of a limit: a tenant that is served this much and still waits has a long backlog
MOST_LINES = 8  # of one tenant that are queued at its tag; any others take turns with these
TAG_STEPS = 2.0**50  # places in the queues for each whole limit


class Tenants:
    """A part of the scheduler, under its lock. `move` gives a waiter another offset in line.

    Invariant: each of a share's first `MOST_LINES` lines has its earliest waiter that is not hidden
    in `_firsts`, queued at the share's tag. Any waiter not in `_firsts` is queued at `LAST`.
    """

    def __init__(self, queues: Queues, move: Callable[[Waiter, int], None]) -> None:
        # Those that have seen a tenant, and until when one of their windows is scarce.
        self.budgets: dict[str, float] = {}
        self._queues, self._move = queues, move
        self._windows: Recent[Hashable, WindowUse] = Recent()  # by the key of their quota
        self._begin_afresh()

    def _begin_afresh(self) -> None:
        self._lines: dict[Hashable, TenantLine] = {}
        self._firsts: dict[TenantLine, Waiter] = {}
        self._contests = Contests()

    # Waiting.

    def add(self, waiter: Waiter, now: float) -> None:
        name = waiter.tenant, waiter.keys(), waiter.reservation.headroom is not None
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = TenantLine(*name)
            self._contests.of(line, now).join(line, _tenant(waiter.reservation.quotas).weight)
        waiter.line = line
        line.count += 1
        self._queues.add(waiter, LAST)
        self.shown(waiter)

    def remove(self, waiter: Waiter, now: float) -> None:
        line = _line(waiter)
        self._queues.remove(waiter)
        waiter.line, line.count = None, line.count - 1
        if self._firsts.get(line) is waiter:
            del self._firsts[line]
            line.share.lines.move_to_end(line)
        if line.count:
            self._follow_contest(line, now)
        else:
            del self._lines[line.tenant, line.keys, line.background]
            line.share.contest.leave(line)
        if self._lines:
            self._queue_at_tag(line.share)
        else:
            self._begin_afresh()

    def hidden(self, waiter: Waiter) -> None:
        """The queues have hidden this waiter, so the next of its line comes forward."""
        line = _line(waiter)
        if self._firsts.get(line) is waiter:
            self._send_back(line)
        self._queue_at_tag(line.share)

    def shown(self, waiter: Waiter) -> None:
        """The queues have taken in this waiter, which may be the earliest of its line."""
        line = _line(waiter)
        first = self._firsts.get(line)
        if first is None or waiter.arrival < first.arrival:
            self._send_back(line)
            self._queue_at_tag(line.share)

    def _send_back(self, line: TenantLine) -> None:
        if first := self._firsts.pop(line, None):
            self._move(first, LAST)

    def _queue_at_tag(self, share: Share) -> None:
        at_tag = max(0, int(share.tag * TAG_STEPS)) * STEP
        for line in islice(share.lines, MOST_LINES):
            if first := self._firsts.get(line) or self._queues.earliest(line.quota):
                self._firsts[line], offset = first, 0 if first.stops_a_loop else at_tag
                if first.order != first.arrival + offset:
                    self._move(first, offset)

    # Being denied.

    def note_denial(self, waiter: Waiter, denied: Denied, now: float) -> None:
        line, quota = _line(waiter), denied.quota
        if not quota.id.is_cap:
            until = self._contests.renew(line, denied, now).expires
            if not line.background and (window := self._windows.get(quota.key)):
                window.limit, window.scarce_until = denied.limit, until
                self.budgets[quota.id.budget] = max(self.budgets[quota.id.budget], until)
        if self._follow_contest(line, now):
            self._queue_at_tag(line.share)
        scarce = line.share.contest.quota
        line.capped |= not (scarce and set(quota.id.scope) <= set(scarce.id.scope))

    def _follow_contest(self, line: TenantLine, now: float) -> bool:
        """Move a line to the contest that now counts for it. True if that is another."""
        before, contest = line.share, self._contests.of(line, now)
        if contest is before.contest:
            return False
        self._send_back(line)
        before.contest.leave(line)
        contest.join(line, before.weight)
        self._queue_at_tag(before)
        return True

    def hold(self, waiter: Waiter, now: float) -> Denied | None:
        """A denial if the call is a flood's, and would take room that is kept for other tenants."""
        line, quotas = _line(waiter), waiter.reservation.quotas
        headroom, has_backlog = quotas.terms.headroom, line.share.run > LONG_RUN
        is_scarce = now < self.budgets[quotas.budget]
        if not (is_scarce and headroom) or line.background or waiter.stops_a_loop:
            return None
        for window in self._windows_of(quotas):
            quota, amount = window.quota, waiter.reservation.reserved[window.quota.index]
            if not (amount and now < window.scarce_until and window.limit < inf):
                continue
            if wait := window.wait(_tenant(quotas), amount, headroom, now, has_backlog=has_backlog):
                denied = Denied(quota, "count", window.limit, wait, 0)
                self.note_denial(waiter, denied, now)
                its_own = Quota(quota.id, line, inf, quota.per, quota.index)
                its_own.refundable = quota.refundable
                return denied._replace(quota=its_own)
        return None

    # Being served.

    def charge(self, waiter: Waiter, now: float) -> Charge:
        """Count a waiter's reservation against its tenant. It must then be hidden or removed."""
        line, reservation = _line(waiter), waiter.reservation
        share = line.share
        if line.capped:  # what it could not use meanwhile is not owed to it
            share.tag, line.capped = max(share.tag, share.contest.clock), False
        charge = waiter.charge = self._count(reservation, now, is_light=line.count == 1)
        charge.share, charge.start = share, share.tag
        share.charge(share.contest.cost(charge.amounts))
        return charge

    def refund(self, waiter: Waiter) -> None:
        """The store did not grant a waiter that was charged."""
        charge, waiter.charge = waiter.charge, None
        assert charge and charge.share
        self._recount(charge, [0] * len(charge.amounts))
        self._queue_at_tag(charge.share)

    def note_grant(self, waiter: Waiter, now: float) -> None:
        """The store has granted a waiter that is still in line."""
        charge = waiter.charge or self.charge(waiter, now)
        assert charge.share
        contest = charge.share.contest
        if _line(waiter).count == 1:  # or an endless supply of new tenants would stop the clock
            step = contest.cost(charge.amounts) / max(contest.weight, charge.share.weight)
            self._contests.set_clock(contest, contest.clock + step)
        else:
            self._contests.set_clock(contest, charge.start)

    def note_use(self, reservation: Reservation, now: float) -> Charge:
        """A call was granted while nobody waited, so it is in no contest."""
        return self._count(reservation, now, is_light=True)

    def correct(self, charge: Charge, used: Sequence[float]) -> None:
        """The call has been settled."""
        if self._recount(charge, used) and (share := charge.share) and share.lines:
            contest = share.contest  # a newcomer must not start behind it because of a refund
            contest.clock = min(contest.clock, share.tag - contest.cost(used) / share.weight)
            self._queue_at_tag(share)
            self._queues.unblock_meters(line.quota for line in islice(share.lines, MOST_LINES))

    def _count(self, reservation: Reservation, now: float, *, is_light: bool) -> Charge:
        charge, tenant = Charge(reservation.reserved), _tenant(reservation.quotas)
        for window in self._windows_of(reservation.quotas):
            unit = window.quota.index
            charge.slices.append((unit, window.add(tenant, charge.amounts[unit], now, is_light)))
        return charge

    def _recount(self, charge: Charge, used: Sequence[float]) -> bool:
        """True if that has changed a tag."""
        before, charge.amounts = charge.amounts, used
        for unit, slices in charge.slices:
            for part in slices:
                part.amount += used[unit] - before[unit]
        if not (share := charge.share):
            return False
        share.charge(change := share.contest.cost(used) - share.contest.cost(before))
        return change != 0

    def _windows_of(self, quotas: Quotas) -> list[WindowUse]:
        """Those that tenants share."""
        windows = self._windows
        return [
            windows.get(quota.key) or windows.add(quota.key, WindowUse(quota))
            for quota in quotas.windows
            if not quota.id.is_cap
        ]


def _line(waiter: Waiter) -> TenantLine:
    assert waiter.line
    return waiter.line


def _tenant(quotas: Quotas) -> Tenant:
    return Tenant(quotas.tenant, quotas.terms.weights.get(quotas.tenant, 1))
