"""Unbroken runs of failures, one for each scope that the server pauses together."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from .._core.quota import MeterId, Seen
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
    most_sent: float = 0  # by all processes, without refused calls, when any of its calls left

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
    def current(self, scope: MeterId, seen: Seen, now: float) -> FailureStreak:
        """`seen` is the failed call's. A streak also ends when another process has a success."""
        streak = self.get(scope)
        accepted = seen.requests - seen.in_flight
        if streak is None or now > streak.expires or accepted > streak.most_sent:
            self.pop(scope, None)
            streak = self.add(scope, FailureStreak(now))
        streak.most_sent = max(streak.most_sent, seen.requests)
        return streak

    def note_success(self, scope: MeterId, sent: float) -> None:
        if (streak := self.get(scope)) and sent >= streak.paused_until:
            self.pop(scope, None)
