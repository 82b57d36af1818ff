"""The rules of one meter: whether a call fits, and what the server's word changes.

Time is an argument. Subclasses keep the entries. `step.lua` holds the same rules for Redis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf

from .protocol import Hear, MeterState, Need, Nudge, Pause, Refusal, Shrink

EPSILON = 1e-9  # forgives rounding in sums of fractions
PATIENCE = 1.0  # seconds before a second call goes to look, if the first is slow
REMEMBER = 900.0  # seconds for which an idle meter keeps what the server said
PEAK_WINDOWS = 3  # for how many windows a large foreground call widens the headroom
REGROWTH = 0.03  # a shrunk share gains this times the cube of the windows since


@dataclass(slots=True)
class Advice:
    """What the server has told us about a meter."""

    until: float = 0
    announced: float = 0
    paused_until: float = 0
    # `floor` more units may go beyond those that the server has answered, so our count may reach
    # `cap`. From `look_at` on, one call may pass the cap to find out more.
    floor: float = inf
    cap: float = inf
    look_at: float = 0
    heard: float = 0  # the mark at which `floor` was set
    told: bool = False  # `floor` is the server's own figure
    share: float = 1
    shrunk_at: float = 0


class Meter(ABC):
    __slots__ = ("advice", "open", "peak", "peak_until", "per", "pinned", "used")

    def __init__(self, per: float) -> None:
        self.per = per
        self.used = self.pinned = self.open = 0.0  # sums over all, pinned and open entries
        self.peak = self.peak_until = 0.0  # the largest recent foreground call
        self.advice: Advice | None = None

    @abstractmethod
    def time_to_free(self, amount: float, now: float) -> float:
        """Seconds until this much has expired; at least that long, if some of it is pinned."""

    def forget(self, now: float) -> None:
        if self.advice and self.advice.until <= now:
            self.advice = None

    def limit_for(self, need: Need) -> float:
        return effective_limit(
            need.limit, need.assumed, self.advice.announced if self.advice else 0
        )

    def share(self, now: float) -> float:
        """Slow to pass the level that drew a 429, then quick in case the other spender left."""
        advice = self.advice
        if advice is None or advice.share == 1:
            return 1
        return min(1, advice.share + REGROWTH * ((now - advice.shrunk_at) / self.per) ** 3)

    def refusal(
        self, need: Need, amount: float, headroom: float | None, now: float, claimed: float = 0
    ) -> Refusal | None:
        """Why `amount` cannot be taken now, leaving `claimed` for another process's call."""
        if need.probe and self.advice is None:
            self.advice = Advice(until=now + REMEMBER, floor=0, cap=0)
        advice, limit, share = self.advice, self.limit_for(need), self.share(now)
        if amount > limit:
            return Refusal(need.index, "never", limit, inf, inf)
        if advice and now < advice.paused_until:
            wait = advice.paused_until - now
            return Refusal(need.index, "server", limit, wait, wait)

        allowed, fixed, spare, recheck = max(limit * share, amount), 0.0, 0.0, inf
        if share < 1:
            recheck = self.per / 20
        if headroom and limit < inf:
            fixed = spare = headroom * limit
            if now < self.peak_until and spare < self.peak <= allowed - amount:
                spare, recheck = self.peak, min(recheck, self.peak_until - now)
            if amount + spare > allowed + EPSILON:  # too large for the background's share
                fixed = spare = 0

        over = self.used + amount + spare + claimed - allowed
        if over > EPSILON:
            firm = self.used - self.open + amount + fixed - limit
            sure = self.time_to_free(firm, now) if self.per and firm > EPSILON else 0
            wait = max(min(self.time_to_free(over, now), recheck), sure)
            return Refusal(
                need.index, "server" if share < 1 and not sure else "count", limit, wait, sure
            )
        if advice and now < advice.look_at:
            over = self.used + amount + spare - advice.cap
            if over > EPSILON:
                wait = advice.look_at - now
                if over <= self.used:
                    wait = min(wait, self.time_to_free(over, now))
                sure = 0 if self.pinned > EPSILON or self.open > EPSILON else wait
                return Refusal(need.index, "server", limit, wait, sure)
        return None

    def note_grant(self, need: Need, amount: float, headroom: float | None, now: float) -> bool:
        """Remember what later decisions need of a grant. True if its reply will be of interest."""
        large = need.headroom and amount > max(1, need.headroom * self.limit_for(need))
        if large and headroom is None and self.per:
            if now >= self.peak_until or amount > self.peak:
                self.peak = amount
            if amount >= 0.9 * self.peak:
                self.peak_until = now + PEAK_WINDOWS * self.per
        if self.advice and self.advice.look_at <= now:
            self.advice.look_at = now + PATIENCE
        return self.advice is not None

    def advise(self, change: Hear | Nudge | Pause | Shrink, now: float, mark: float) -> None:
        """`mark` is later than that of every grant so far, and not later than any to come."""
        advice = self.advice = self.advice or Advice()
        match change:
            case Hear(sent, remaining, reset, limit):
                advice.announced = limit or advice.announced
                # A call sent after the last word is surely newer. Of others, believe the lowest.
                if sent >= advice.heard or remaining < advice.floor:
                    advice.floor, advice.heard, advice.told = remaining, mark, True
                    advice.look_at = now + reset
            case Nudge(sent, more):
                if advice.told and advice.floor >= 1:
                    advice.floor -= 1
                elif more and sent >= advice.heard:
                    # Only a server that has never set a bound is trusted with all at once.
                    advice.floor += min(more, 1) if advice.heard else more
                    advice.told = False
            case Pause(seconds):
                advice.look_at = advice.paused_until = max(advice.paused_until, now + seconds)
                advice.floor, advice.heard, advice.told = 0, mark, False
            case Shrink(share):
                advice.share, advice.shrunk_at = min(share, self.share(now)), now
        if not isinstance(change, Shrink):
            advice.cap = advice.floor + self.used - self.pinned
        advice.until = max(now, advice.look_at) + max(REMEMBER, 4 * self.per)

    def state(self, name: str, now: float) -> MeterState:
        advice = self.advice or Advice()
        return MeterState(
            name,
            self.used,
            min(self.open, self.used),
            announced=advice.announced,
            share=self.share(now),
            cap=advice.cap,
            paused=max(0, advice.paused_until - now),
        )


def effective_limit(limit: float, assumed: bool, announced: float) -> float:
    """The server's figure replaces a guess, but only ever lowers the user's."""
    return announced if announced and (assumed or announced < limit) else limit


def worst(refusals: list[Refusal]) -> Refusal:
    """The refusal that a call waits on: the one sure to last longest, then the likeliest to."""
    return max(refusals, key=lambda refusal: (refusal.sure, refusal.wait))
