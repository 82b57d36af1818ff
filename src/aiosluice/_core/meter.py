"""The rules of one meter: whether an amount fits, and what a server's feedback changes.

A meter holds an entry for each call. An entry is *pinned* until its window begins, and a slot's
entry always is. It is *open* while settling may still lower it. Subclasses keep the entries.

`stores/step.lua` repeats these rules for Redis, under the same names.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

from .bucket import Bucket
from .feedback import Answered, Counted, Pause, Remaining, Restrict, Resume, Spent, Update
from .quota import Cause, Denied, MeterId, Quota, Seen

EPSILON = 1e-9  # forgives rounding in sums of fractions
PROBE_INTERVAL = 1.0  # seconds before a second probe is sent, if the first is slow
REMEMBER = 900.0  # seconds for which an idle meter keeps what it has learned
PEAK_WINDOWS = 3  # for how many windows a large foreground call widens the headroom
TIMER_SLACK = 0.002  # how late a loop's timer usually rings, which a pace makes up for
SHORT_TURN = 0.008  # seconds; a loop's timers are too coarse to keep a shorter gap between calls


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
    total: float = 0  # all that the server has accepted
    # These are set by `Restrict`.
    allowed: float = inf
    window: float = 0
    pace: float = inf
    in_flight: float = inf
    lesson: str = ""


@dataclass(slots=True)
class MeterState:
    """A meter as it was read."""

    id: MeterId
    used: float = 0
    pinned: float = 0
    open: float = 0
    limit: float = inf  # as last applied; only shared stores record it
    paused: float = 0  # for this many more seconds
    now: float = 0  # on the store's clock
    learned: Learned = field(default_factory=Learned)
    notes: Mapping[str, tuple[float, str]] = field(default_factory=dict)  # by id: amount, note


class Meter(ABC):
    __slots__ = ("bucket", "learned", "open", "peak", "peak_until", "per", "pinned", "used")

    def __init__(self, per: float | None) -> None:
        self.per = per
        self.used = self.pinned = self.open = 0.0  # sums over all, pinned and open entries
        self.peak = self.peak_until = 0.0  # the largest recent foreground call
        self.bucket: Bucket | None = None  # for a declared `burst`, or a learned pace
        self.learned: Learned | None = None

    @abstractmethod
    def time_to_free(self, amount: float, now: float) -> float:
        """Seconds until this much has expired; at least that long, if some of it is pinned."""

    @abstractmethod
    def keep(self, amount: float, seconds: float, now: float) -> None:
        """Add an entry that belongs to no reservation."""

    def check(
        self, quota: Quota, amount: float, headroom: float | None, now: float, claimed: float = 0
    ) -> Denied | None:
        """Why `amount` cannot be taken now, if it must leave `claimed` for another call.

        Its turn in a bucket is a separate question: see `check_turn`.
        """
        learned, limit = self.learned, self.limit_for(quota)
        if amount > (quota.burst or limit):
            return Denied(quota, "never", quota.burst or limit, inf, inf)
        if quota.burst:  # no turn is booked ahead of a call that has a claim
            turn = self.check_turn(quota, amount + claimed, headroom, now) if claimed else None
            return turn and turn._replace(least_wait=0)
        if learned and now < learned.paused_until:
            wait = learned.paused_until - now
            return Denied(quota, "server", limit, wait, wait)

        allowed = max(min(limit, learned.allowed), amount) if learned else limit
        usual, spare = self._room_to_leave(headroom, min(limit, allowed), allowed - amount, now)
        over = self.used + amount + spare + claimed - allowed
        if over > EPSILON:
            firm = self.used - self.open + amount + usual - limit  # over, whatever is refunded
            least = self.time_to_free(firm, now) if self.per and firm > EPSILON else 0
            wait = self.time_to_free(over, now)
            if spare > usual:
                wait = min(wait, self.peak_until - now)
            cause: Cause = "learned" if allowed < limit and not least else "count"
            return Denied(quota, cause, limit, max(wait, least), least)
        if learned is None:
            return None

        if self.pinned + amount > learned.in_flight + EPSILON:
            return Denied(quota, "learned", limit, inf, 0)
        over = self._under_cap() + amount + spare - learned.cap
        if now < learned.probe_at and over > EPSILON:
            wait = learned.probe_at - now
            if over <= self.used and not learned.window:
                wait = min(wait, self.time_to_free(over, now))
            reply_due = self.pinned > EPSILON or self.open > EPSILON
            return Denied(quota, "server", limit, wait, 0 if reply_due else wait)
        return None

    def check_turn(
        self, quota: Quota, amount: float, headroom: float | None, now: float
    ) -> Denied | None:
        """Why `amount` must wait for the bucket to drain, if this meter has one."""
        if self.bucket is None:
            return None
        room = quota.burst - amount if quota.burst else 0  # a learned pace has no burst
        if headroom and headroom * quota.burst <= room:
            room -= headroom * quota.burst
        wait = self.bucket.time_until(room, now)
        if wait <= 0:
            return None
        cause: Cause = "count" if quota.burst else "learned"
        return Denied(quota, cause, self.limit_for(quota), wait, 0 if quota.index else wait)

    def _under_cap(self) -> float:
        """What `cap` bounds. The entries of a learned window are only our own guess."""
        return self.pinned if self.learned and self.learned.window else self.used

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
        if quota.burst and quota.per:
            bucket = self.bucket = self.bucket or Bucket(since=-inf)
            rate = self.limit_for(quota) / quota.per
            delay = _drain_delay(quota, amount, rate, max(0, now - bucket.empty_at()))
            bucket.add(amount, now, rate, delay)
        elif self.bucket:
            short = amount / self.bucket.rate < SHORT_TURN
            self.bucket.add(amount, now, self.bucket.rate, -TIMER_SLACK if short else 0)
        if quota.probe and self.learned is None:
            self.learned = Learned(expires=now + REMEMBER, remaining=0, cap=0)
        if self.learned and self.learned.probe_at <= now:
            self.learned.probe_at = now + PROBE_INTERVAL
        return self.learned is not None

    def learn(self, update: Update, now: float, mark_now: float) -> None:
        """`mark_now` is later than the mark of every grant so far, and of none to come."""
        if isinstance(update, Spent) and self.per is not None:
            self._correct_bucket(update, now)
            return
        learned = self.learned = self.learned or Learned()
        match update:
            case Remaining():
                self._hear(learned, update, now, mark_now)
            case Answered(mark, success):
                if learned.stated and learned.remaining >= 1:
                    self._set_remaining(learned, learned.remaining - 1, stated=True)
                elif success and mark >= learned.heard_at:
                    self._set_remaining(learned, learned.remaining + 1, stated=False)
            case Pause(seconds):
                learned.paused_until = max(learned.paused_until, now + seconds)
                self._set_remaining(learned, 0, stated=False)
                learned.heard_at, learned.probe_at = mark_now, learned.paused_until
            case Resume() if not learned.stated:
                self._set_remaining(learned, inf, stated=False)
            case Spent(_, used, age):
                learned.total += used
                self._correct_bucket(update, now)
                self._keep_in_window(learned, used, age, now)
            case Counted(amount, age):
                self._keep_in_window(learned, amount, age, now)
            case Restrict():
                self._restrict(learned, update, now)
        last_use = max(now, learned.probe_at, learned.paused_until)
        learned.expires = last_use + max(REMEMBER, 4 * (self.per or learned.window))

    def _hear(self, learned: Learned, said: Remaining, now: float, mark_now: float) -> None:
        """A call sent after the last reading is surely newer. Of others, believe the lowest.

        The same figure twice means that room came back in between, so the earlier reset is past.
        """
        learned.announced = said.limit or learned.announced
        is_lowest = said.remaining < learned.remaining or 0 < said.remaining == learned.remaining
        if said.mark >= learned.heard_at or is_lowest:
            self._set_remaining(learned, said.remaining, stated=True)
            learned.heard_at, learned.probe_at = mark_now, now + said.reset
        elif self.per:  # the figure that we believe had counted this call already
            most = said.remaining + self.used - self.pinned
            learned.cap = max(learned.cap, min(learned.cap + said.unpinned, most))

    def _keep_in_window(self, learned: Learned, amount: float, age: float, now: float) -> None:
        if amount and learned.window and age < learned.window:
            self.keep(amount, learned.window - age, now)

    def _correct_bucket(self, spent: Spent, now: float) -> None:
        if self.bucket and spent.used != spent.reserved:
            self.bucket.correct(spent.used - spent.reserved, now, keep_credit=self.per is None)

    def _set_remaining(self, learned: Learned, remaining: float, *, stated: bool) -> None:
        learned.remaining, learned.stated = remaining, stated
        learned.cap = remaining + self._under_cap() - self.pinned

    def _restrict(self, learned: Learned, update: Restrict, now: float) -> None:
        learned.allowed, learned.window, learned.pace, learned.in_flight, learned.lesson = update
        if self.per is None:
            self._set_remaining(learned, learned.remaining, stated=learned.stated)
        if learned.pace == inf:
            self.bucket = None
        else:
            self.bucket = self.bucket or Bucket(1, now)  # the last call has had its turn
            self.bucket.rate = learned.pace

    def forget_if_old(self, now: float) -> None:
        if self.learned and self.learned.expires <= now:
            self.learned = self.bucket = None

    def needed_until(self) -> float:
        """Until when it holds anything worth keeping, apart from its entries."""
        learned = self.learned.expires if self.learned else 0
        return max(self.peak_until, learned, self.bucket.empty_at() if self.bucket else 0)

    def limit_for(self, quota: Quota) -> float:
        announced = self.learned.announced if self.learned else 0
        return effective_limit(quota.limit, quota.assumed, announced)

    def state(self, id: MeterId, now: float) -> MeterState:
        learned = replace(self.learned) if self.learned else Learned()
        used = self.bucket.level_at(now) if self.bucket and id.kind == "bucket" else self.used
        paused = max(0, learned.paused_until - now)
        open = min(self.open, used)
        return MeterState(id, used, self.pinned, open, paused=paused, now=now, learned=learned)


def _drain_delay(quota: Quota, amount: float, rate: float, late: float) -> float:
    """For a declared bucket that emptied `late` seconds ago: the margin, less what is made up for.

    Making up for more than the margin puts the next call too close to this one. That is done only
    where the turns are so short that the rate could not be kept otherwise.
    """
    if late > SHORT_TURN:  # no timer explains it: the bucket was idle
        return quota.margin
    if quota.burst / rate < SHORT_TURN:
        return quota.margin * amount / quota.burst - late
    return quota.margin - min(late, quota.margin / 2)


def seen(server: Meter, server_tokens: Meter | None) -> Seen:
    def total(meter: Meter | None) -> float:
        return meter.pinned + (meter.learned.total if meter.learned else 0) if meter else 0

    has_lesson = bool(server.learned and server.learned.lesson)
    return Seen(server.pinned, total(server), total(server_tokens), has_lesson)


def effective_limit(limit: float, assumed: bool, announced: float) -> float:
    """The server's figure replaces a guess, but only ever lowers the user's."""
    return announced if announced and (assumed or announced < limit) else limit
