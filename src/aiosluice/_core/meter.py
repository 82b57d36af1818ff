"""The rules of one meter: whether an amount fits, and what a server's feedback changes.

A meter holds an entry for each call. An entry is *pinned* until its window begins, and a slot's
entry always is. It is *open* while settling may still lower it. Subclasses keep the entries.

`stores/step.lua` repeats these rules for Redis, under the same names.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from .feedback import Answered, Pause, Remaining, Shrink, Update
from .quota import Denied, MeterId, Quota

EPSILON = 1e-9  # forgives rounding in sums of fractions
PROBE_INTERVAL = 1.0  # seconds before a second probe is sent, if the first is slow
REMEMBER = 900.0  # seconds for which an idle meter keeps what it has learned
PEAK_WINDOWS = 3  # for how many windows a large foreground call widens the headroom
REGROWTH = 0.03  # a shrunk share gains this times the cube of the windows since


@dataclass(slots=True)
class Learned:
    """What a meter has learned from the server."""

    expires: float = 0  # all of it is forgotten then
    announced: float = 0  # the server's figure for the limit; 0 if it gave none
    paused_until: float = 0
    # `remaining` more units may go beyond those that the server has answered, so `used` may reach
    # `cap`. From `probe_at` on, one call may pass the cap, and its reply tells what holds now.
    remaining: float = inf
    cap: float = inf
    probe_at: float = 0
    heard_at: float = 0  # the mark at which `remaining` was set
    stated: bool = False  # `remaining` is the server's own figure
    share: float = 1  # of the limit, as it was at `shrunk_at`
    shrunk_at: float = 0


class MeterState(NamedTuple):
    """A meter as it was read."""

    id: MeterId
    used: float = 0
    open: float = 0
    limit: float = inf  # as last applied; only shared stores record it
    announced: float = 0
    share: float = 1
    cap: float = inf
    paused: float = 0  # for this many more seconds
    notes: Mapping[str, tuple[float, str]] = {}  # the amount and note of each entry that has one


class Meter(ABC):
    __slots__ = ("learned", "open", "peak", "peak_until", "per", "pinned", "used")

    def __init__(self, per: float | None) -> None:
        self.per = per
        self.used = self.pinned = self.open = 0.0  # sums over all, pinned and open entries
        self.peak = self.peak_until = 0.0  # the largest recent foreground call
        self.learned: Learned | None = None

    @abstractmethod
    def time_to_free(self, amount: float, now: float) -> float:
        """Seconds until this much has expired; at least that long, if some of it is pinned."""

    def check(
        self, quota: Quota, amount: float, headroom: float | None, now: float, claimed: float = 0
    ) -> Denied | None:
        """Why `amount` cannot be taken now, if it must leave `claimed` for another call."""
        learned, limit, share = self.learned, self.limit_for(quota), self.share(now)
        if amount > limit:
            return Denied(quota, "never", limit, inf, inf)
        if learned and now < learned.paused_until:
            wait = learned.paused_until - now
            return Denied(quota, "server", limit, wait, wait)

        allowed = max(limit * share, amount)
        usual, spare = self._room_to_leave(headroom, limit, allowed - amount, now)
        over = self.used + amount + spare + claimed - allowed
        if over > EPSILON:
            firm = self.used - self.open + amount + usual - limit  # over, whatever is refunded
            least = self.time_to_free(firm, now) if self.per and firm > EPSILON else 0
            wait = self.time_to_free(over, now)
            if spare > usual:
                wait = min(wait, self.peak_until - now)
            if self.per and share < 1:
                wait = min(wait, self.per / 20)
            by_server = share < 1 and not least
            return Denied(quota, "server" if by_server else "count", limit, max(wait, least), least)

        if learned and now < learned.probe_at:
            over = self.used + amount + spare - learned.cap
            if over > EPSILON:
                wait = learned.probe_at - now
                if over <= self.used:
                    wait = min(wait, self.time_to_free(over, now))
                reply_due = self.pinned > EPSILON or self.open > EPSILON
                return Denied(quota, "server", limit, wait, 0 if reply_due else wait)
        return None

    def _room_to_leave(
        self, headroom: float | None, limit: float, room: float, now: float
    ) -> tuple[float, float]:
        """What a background call usually leaves free, and what it must leave now.

        `room` is what the limit has beside the call. A call too large for its share leaves nothing.
        """
        if not headroom or limit == inf or headroom * limit > room + EPSILON:
            return 0, 0
        usual = headroom * limit
        return usual, self.peak if now < self.peak_until and usual < self.peak <= room else usual

    def note_grant(self, quota: Quota, amount: float, headroom: float | None, now: float) -> bool:
        """Remember what later checks need of a grant. True if its reply will be of interest."""
        large = quota.headroom and amount > max(1, quota.headroom * self.limit_for(quota))
        if large and headroom is None and self.per:
            if now >= self.peak_until or amount > self.peak:
                self.peak = amount
            if amount >= 0.9 * self.peak:
                self.peak_until = now + PEAK_WINDOWS * self.per
        if quota.probe and self.learned is None:
            self.learned = Learned(expires=now + REMEMBER, remaining=0, cap=0)
        if self.learned and self.learned.probe_at <= now:
            self.learned.probe_at = now + PROBE_INTERVAL
        return self.learned is not None

    def learn(self, update: Update, now: float, mark_now: float) -> None:
        """`mark_now` is later than the mark of every grant so far, and of none to come."""
        learned = self.learned = self.learned or Learned()
        match update:
            case Remaining(mark, remaining, reset, limit):
                learned.announced = limit or learned.announced
                # A call sent after the last reading is surely newer. Of others, believe the lowest.
                if mark >= learned.heard_at or remaining < learned.remaining:
                    learned.remaining, learned.heard_at, learned.stated = remaining, mark_now, True
                    learned.probe_at = now + reset
            case Answered(mark, more):
                if learned.stated and learned.remaining >= 1:
                    learned.remaining -= 1
                elif more and mark >= learned.heard_at:
                    # Only a server that has never set a bound is trusted with all at once.
                    learned.remaining += min(more, 1) if learned.heard_at else more
                    learned.stated = False
            case Pause(seconds):
                learned.probe_at = learned.paused_until = max(learned.paused_until, now + seconds)
                learned.remaining, learned.heard_at, learned.stated = 0, mark_now, False
            case Shrink(share):
                learned.share, learned.shrunk_at = min(share, self.share(now)), now
        if not isinstance(update, Shrink):
            learned.cap = learned.remaining + self.used - self.pinned
        learned.expires = max(now, learned.probe_at) + max(REMEMBER, 4 * (self.per or 0))

    def forget_if_old(self, now: float) -> None:
        if self.learned and self.learned.expires <= now:
            self.learned = None

    def limit_for(self, quota: Quota) -> float:
        announced = self.learned.announced if self.learned else 0
        return effective_limit(quota.limit, quota.assumed, announced)

    def share(self, now: float) -> float:
        """Slow to pass the level that drew a 429, then quick in case the other spender left."""
        learned = self.learned
        if learned is None or learned.share == 1 or self.per is None:
            return 1
        return min(1, learned.share + REGROWTH * ((now - learned.shrunk_at) / self.per) ** 3)

    def state(self, id: MeterId, now: float) -> MeterState:
        learned = self.learned or Learned()
        return MeterState(
            id,
            self.used,
            min(self.open, self.used),
            announced=learned.announced,
            share=self.share(now),
            cap=learned.cap,
            paused=max(0, learned.paused_until - now),
        )


def effective_limit(limit: float, assumed: bool, announced: float) -> float:
    """The server's figure replaces a guess, but only ever lowers the user's."""
    return announced if announced and (assumed or announced < limit) else limit
