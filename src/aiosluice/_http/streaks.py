"""Unbroken runs of failures, one for each scope that the server pauses together."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from .._core.quota import MeterId
from .._core.recent import Recent
from .retry import OUTAGE, Streak

QUIET = 120.0  # seconds without a failure after which a streak is over, even with no success


@dataclass
class FailureStreak:
    """Attempts that were admitted together and fail cause one pause."""

    began: float
    expires: float = 0
    calls: set[int] = field(default_factory=set)  # the ranks of the first few that failed
    pauses: int = 0
    paused_until: float = -inf
    asked_before: float = 0  # the wait that the server asked for at the pause before the last
    asked: float = 0

    def note_failure(self, rank: int, sent: float, now: float) -> Streak:
        """Gives the streak as the retry decision needs it."""
        if len(self.calls) < OUTAGE:
            self.calls.add(rank)
        self.expires = now + QUIET
        if sent < self.paused_until:
            return Streak(len(self.calls), self.pauses, self.asked_before)
        return Streak(len(self.calls), self.pauses + 1, self.asked)

    def note_pause(self, pauses: int, asked: float | None, until: float) -> None:
        if pauses > self.pauses:
            self.pauses, self.paused_until = pauses, until
            self.asked_before, self.asked = self.asked, asked or 0
        self.expires = until + QUIET


class FailureStreaks(Recent[MeterId, FailureStreak]):
    def current(self, scope: MeterId, now: float) -> FailureStreak:
        streak = self.get(scope)
        if streak is None or now > streak.expires:
            self.pop(scope, None)
            streak = self.add(scope, FailureStreak(now))
        return streak

    def note_success(self, scope: MeterId, sent: float) -> None:
        if (streak := self.get(scope)) and sent >= streak.paused_until:
            self.pop(scope, None)
