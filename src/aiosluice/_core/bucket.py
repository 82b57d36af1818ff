"""A leaky bucket: calls raise its level, which drains at an even rate."""

from __future__ import annotations

from dataclasses import dataclass

_EPSILON = 1e-9
_TICK = 1e-6  # seconds. A shared store's times are epoch times, which are no more exact than this.


@dataclass(slots=True)
class Bucket:
    """Invariant: the level is `level` until `since`, and from then on drains at `rate` down to 0.

    A level below 0 is a credit, which stays until a call uses it.
    """

    level: float = 0
    since: float = 0
    rate: float = 1

    def level_at(self, now: float) -> float:
        drained = self.rate * max(0, now - self.since)
        return max(min(self.level, 0), self.level - drained)

    def empty_at(self) -> float:
        return self.since + max(0, self.level) / self.rate

    def time_until(self, level: float, now: float) -> float:
        """Seconds until it has drained to this level; 0 or less if it has."""
        over = self.level - level
        return self.since + over / self.rate - now if over > _EPSILON else 0

    def add(self, amount: float, now: float, rate: float, delay: float) -> None:
        """A bucket that was empty begins to drain after `delay`, but not before it emptied.

        A positive delay is a margin for the call's way to the server. A negative one makes up for
        a timer that rang late, so that the turns which follow are not put off.
        """
        level = self.level_at(now)
        is_empty = level <= max(_EPSILON, self.rate * _TICK)
        begins = max(self.empty_at(), now + delay) if is_empty else now
        self.level, self.since, self.rate = level + amount, max(self.since, begins), rate

    def correct(self, amount: float, now: float, *, keep_credit: bool) -> None:
        """With `keep_credit`, a refund of what has drained already is kept for the next call."""
        lowest = min(0, amount) if keep_credit else 0
        self.level, self.since = max(lowest, self.level_at(now) + amount), max(self.since, now)
