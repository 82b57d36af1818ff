"""Follows one scope's replies, and draws a lesson from each block of refusals."""

from __future__ import annotations

import asyncio
import random
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf

from .._core import lesson as rules
from .._core.errors import StoreUnavailable
from .._core.evidence import SHORTEST_WAIT, AcceptedCalls, Block, Sample, next_probe, window_of
from .._core.lesson import Lesson, Progress
from .._core.runtime import clock, spawn
from .grant import Grant
from .lessons import Meters

GROW_EVERY = 0.05  # seconds
DENSE, RECENT = 3, 8  # so many refusals among so many replies are no accident
BRIEF = 3.0  # seconds; 503s that last longer are an outage, unless the limit is known to be slow
RELATED = 60.0  # seconds within which a second block confirms the first
NOISY_FOR = 300.0  # seconds for which short blocks teach nothing, once they have proved to be noise


@dataclass
class _OpenBlock(Block):
    lesson: Lesson | None = None  # as it was at the first refusal; None until the store is read
    passed: float = 0  # the calls that had been sent and not refused when it began
    progress: Progress = field(default_factory=Progress)  # at its first refusal
    read_at: float = inf  # when that was, on the store's clock
    explained: bool | None = None  # by one of the lesson's counts, which has been revised
    charged: dict[str, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # for its refusals, by unit
    declared: Lesson | None = None  # the even pace of the user's limits, if they had room

    def is_ended_by(self, accepted: Grant) -> bool:
        """At an even pace, calls arrive in their order. In a burst, any one of them may win."""
        later = (
            accepted.sent_at > self.began if self.is_paced else accepted.sent_at >= self.paused_at
        )
        return later and _tokens_with(accepted) >= self.tokens

    @property
    def is_paced(self) -> bool:
        return self.lesson is not None and self.lesson.pace < inf


class Learner:
    """One for each scope that the server limits, shared by all sessions of this process.

    With `trust_windows`, a refusal means that someone else spends a declared window.
    """

    def __init__(self, trust_windows: bool) -> None:
        self._trust_windows = trust_windows
        self._accepted = AcceptedCalls()
        self._replies: deque[bool] = deque(maxlen=RECENT)  # True for a refusal
        self._block: _OpenBlock | None = None
        self._recovered = self._concluded = -inf  # the last block's end, and when we learned of it
        self._blocked = 0.0  # for how long it lasted
        self._latency = 0.0  # of recent accepted calls
        self._interval = 0.0  # between two calls at the limit; 0 if unknown
        self._depth = 1.0
        self._total = 0.0  # the calls of all processes, as last read
        self._most_in_flight = 0.0  # accepted together, since the last block
        self._refused: deque[float] = deque([-inf], maxlen=64)  # when the last refusals came
        self._answered: deque[float] = deque(
            maxlen=64
        )  # when the last accepted calls' replies came
        self._noisy_until = -inf
        self._growing: asyncio.Task[None] | None = None
        self.accepted_at = -inf

    # What a call's attempts report.

    async def accepted(self, grant: Grant) -> None:
        """Call this before the grant hears of the reply, which lets more calls go."""
        now, block = clock(), self._block
        self._latency += (now - grant.sent_at - self._latency) / (4 if self._latency else 1)
        self._replies.append(False)
        self._answered.append(now)
        self.accepted_at = now
        if grant.sent_at > self._refused[-1]:  # so none of those beside it was about to be refused
            self._most_in_flight = max(self._most_in_flight, grant.seen.in_flight + 1)
        if block and block.is_ended_by(grant):
            self._block, self._concluded = None, now
            with suppress(StoreUnavailable):
                self._conclude(block, await Meters.read(grant), grant)
            self._most_in_flight = 0
            self._recovered, self._blocked = grant.sent_at, grant.sent_at - block.began
        elif not block and grant.seen.has_lesson and (not self._growing or self._growing.done()):
            self._growing = spawn(self._grow(grant))
        grant.sample = Sample(grant.sent_at, now - grant.age(now), grant.seen.requests)
        self._accepted.add(grant.sample)

    def note_refusal(self, grant: Grant, asked: float | None, overloaded: bool) -> None:
        """`refused` follows, once the pause is in force and the grant has been settled."""
        self._replies.append(True)
        if sum(self._replies) == RECENT:
            self._noisy_until = -inf
        sent, block = grant.sent_at, self._block
        passed = grant.seen.requests - sum(at > sent for at in self._refused)
        tokens = _tokens_with(grant) - (grant.seen.requests - passed) * grant.reserved_of("tokens")
        self._refused.append(clock())
        # At an even pace, a call that got through shows that the block has ended.
        ended = block and block.is_paced and sent >= block.paused_at and passed > block.passed
        ended = ended and block and grant.seen.tokens >= block.tokens
        if ended or (block is None and sent >= self._concluded):  # and so under the present figures
            self._block = _OpenBlock(sent, sent, passed=passed)
        if self._block:
            self._block.tokens = min(self._block.tokens, tokens)
            self._block.add(sent, clock(), asked or 0, overloaded)

    async def refused(self, grant: Grant) -> None:
        with suppress(StoreUnavailable):
            meters = await Meters.read(grant)
            if block := self._block:
                self._take_in(block, meters, grant)
            if self._may_resume(block, meters.lesson):
                meters.resume()

    # What the retry decision asks.

    def is_flood(self, grant: Grant) -> bool:
        """Whether this is one more of many refusals in a block, and no lone call's retry."""
        block = self._block
        return bool(block and block.refusals > DENSE and (self._latency or block.pauses == 1))

    def is_throttling(self, grant: Grant, accepted_at: float) -> bool:
        """Whether a 503 comes of our own pace. `accepted_at` is the server's last success."""
        if self._trust_windows or self._is_noisy:
            return False
        likely = grant.seen.has_lesson or self._is_dense
        return likely and clock() - accepted_at < self._longest_throttle(self._block)

    def next_probe(self) -> float | None:
        """The wait before trying again, if there is evidence to go by."""
        block = self._block
        if block is None:
            return SHORTEST_WAIT
        fill = self._accepted.fill(block, clock(), self._total, self._latency)
        first_wait = self._interval * min(max(1, self._depth / 25), 4)  # it may count refusals
        if not first_wait and fill:  # a bucket makes up for a wait that is short beside its burst
            first_wait = min(fill.requests / 100, 0.3)
        return next_probe(block, fill, max(first_wait, SHORTEST_WAIT), clock())

    # While the server refuses.

    def _take_in(self, block: _OpenBlock, meters: Meters, grant: Grant) -> None:
        if block.lesson is None:
            block.lesson, block.read_at = meters.lesson, meters.progress.at
            block.progress = meters.progress_when_sent(grant.seen.requests - block.passed)
        lesson, self._total = block.lesson, meters.progress.requests
        ended = sum(at > grant.sent_at for at in self._answered)  # while the refusal was on its way
        slow = self._latency == 0 or self._latency > 2 * (self._refused[-1] - grant.sent_at)
        block.in_flight = min(block.in_flight, meters.in_flight + ended if slow else 0)
        for unit in {quota.id.unit for quota in grant.quotas.windows}:
            block.charged[unit] += grant.charged_of(unit)
        if self._trust_windows:
            if not block.overloaded and (share := _share(block, meters, grant)):
                meters.teach(share, meters.progress)
            return
        if lesson.pace == inf and not lesson.allowed:
            block.declared = _declared_pace(block, meters, grant)
        paced = block.declared or lesson
        self._interval = grant.reserved_of(paced.unit) / paced.pace
        self._depth = paced.depth
        if block.is_paced and block.in_flight < lesson.in_flight:
            return self._slow_down(block, lesson, meters, grant)
        if block.explained is False:  # the later refusals of a burst show the counts more truly
            return
        revised = rules.revised_in_flight(lesson, block.in_flight, self._most_in_flight)
        if not revised and lesson.allowed:
            refused = {unit: grant.reserved_of(unit) for unit in lesson.allowed}
            revised = rules.revised_window(lesson, meters.levels(lesson), refused)
        if revised or block.explained:
            meters.teach(revised or lesson, meters.progress)
            block.read_at = meters.progress.at
        if block.explained and not revised:
            meters.double()
        block.explained = revised is not None

    def _slow_down(self, block: _OpenBlock, lesson: Lesson, meters: Meters, grant: Grant) -> None:
        if block.progress.at < lesson.since.at or meters.lesson.since.at > block.read_at:
            return  # another process has slowed down since the call was sent
        recent = self._accepted.pace(max(3, lesson.depth), block.began, block.passed)
        size = (
            self._accepted.size() or grant.reserved_of("tokens") or 1
            if lesson.unit == "tokens"
            else 1
        )
        revised = rules.revised_pace(
            lesson, block.progress, recent, size, max(block.seconds, block.asked / 3)
        )
        if revised.is_noise:
            revised, self._noisy_until = Lesson(), clock() + NOISY_FOR
        block.read_at = meters.progress.at
        meters.teach(revised, block.progress._replace(at=block.read_at))

    def _may_resume(self, block: _OpenBlock | None, lesson: Lesson) -> bool:
        """Whether the lesson keeps calls back well enough. If not, they resume by doubling."""
        if lesson.is_empty or lesson.declared:
            return False
        return block is None or bool(block.explained) or (lesson.pace < inf and block.pauses <= 2)

    # When it accepts again.

    def _conclude(self, block: _OpenBlock, meters: Meters, grant: Grant) -> None:
        known = meters.lesson.since.at > block.read_at  # another process has concluded
        if self._trust_windows:
            return
        if known or block.explained:
            pass
        elif self._was_outage(block, grant.sent_at):
            meters.teach(block.lesson or Lesson(), meters.progress)
        elif self._teaches(block, meters.lesson):
            self._draw(block, meters, grant)
        if not meters.lesson.is_empty:
            meters.resume()

    def _was_outage(self, block: Block, recovered: float) -> bool:
        return block.overloaded and recovered - block.began > self._longest_throttle(block)

    def _teaches(self, block: Block, lesson: Lesson) -> bool:
        if self._is_noisy:
            return False
        repeated = not block.overloaded and block.began - self._recovered < RELATED
        waited = not block.overloaded and block.asked > 0 and not self._interval
        return (
            not lesson.is_empty or block.refusals >= DENSE or self._is_dense or repeated or waited
        )

    def _draw(self, block: _OpenBlock, meters: Meters, grant: Grant) -> None:
        old, now, recovered = meters.lesson, meters.progress_when_sent(), grant.sent_at
        fill = self._accepted.fill(block, recovered, now.requests, self._latency)
        window = fill and window_of(block, fill, recovered)
        crowded = old.pace == old.in_flight == inf and self._is_concurrency(block, grant)
        if fill and window and not (crowded and window < 8 * self._latency):
            lesson = rules.window_lesson(fill, window)
        elif crowded:
            lesson = rules.in_flight_lesson(block)
        elif old.pace < inf:
            return
        elif block.declared:
            lesson = block.declared
        elif fill:
            lesson = rules.pace_lesson(block, fill, recovered)
        else:
            return
        if old.in_flight < inf and (old.pace < inf or old.allowed or old.confirmed):
            lesson = replace(lesson, in_flight=old.in_flight)
        meters.teach(lesson, now)
        if fill and lesson.allowed:
            meters.recount(fill)

    def _is_concurrency(self, block: Block, recovery: Grant) -> bool:
        """It refused beside as many calls as it ever took, and had room once some had ended."""
        full = block.in_flight >= rules.NEAR * self._most_in_flight
        brief = block.seconds <= 3 * self._latency
        return full and brief and recovery.seen.in_flight < block.in_flight < inf

    @property
    def _is_dense(self) -> bool:
        return sum(self._replies) >= DENSE

    @property
    def _is_noisy(self) -> bool:
        return clock() < self._noisy_until

    def _longest_throttle(self, block: Block | None) -> float:
        """A block that returns as soon as calls resume may last as long as the last one did."""
        returned = block and block.began - self._recovered < 2 * self._blocked
        return max(BRIEF, 3 * self._interval, 3 * self._blocked if returned else 0)

    async def _grow(self, grant: Grant) -> None:
        # An extra call that left together with another would test only the server's burst.
        await asyncio.sleep(GROW_EVERY + random.random() * min(self._latency, 1))
        with suppress(StoreUnavailable):
            meters = await Meters.read(grant)
            if not (meters.lesson.is_empty or self._block):
                meters.grow(self._most_in_flight)


def _tokens_with(grant: Grant) -> float:
    """The tokens of all calls up to this one. 0 if the server had shown nothing before it."""
    return grant.seen.tokens + grant.reserved_of("tokens") if grant.is_marked else 0


def _declared_pace(block: _OpenBlock, meters: Meters, grant: Grant) -> Lesson | None:
    """From the fullest of the user's windows. None if the server took none of its calls."""
    lessons = []
    for quota, state, limit in meters.declared():
        unit = quota.id.unit
        accepted, size = state.used - block.charged[unit], grant.reserved_of(unit)
        if quota.per and accepted > 0 and size and unit in ("requests", "tokens"):
            lesson = rules.declared_lesson(unit, limit / quota.per, accepted / size)
            lessons.append((accepted / limit, lesson))
    return max(lessons, key=lambda pair: pair[0])[1] if lessons else None


def _share(block: _OpenBlock, meters: Meters, grant: Grant) -> Lesson | None:
    """Holding back the fullest declared window holds back the others in step."""
    shares = []
    for quota, state, limit in meters.declared():
        unit = quota.id.unit
        others = state.used - block.charged[unit]
        if quota.per and others >= rules.SLIGHT * limit:
            level, allowed = others + grant.reserved_of(unit) / 2, min(limit, state.learned.allowed)
            shares.append((level / limit, rules.share_lesson(unit, quota.per, level, allowed)))
    return max(shares, key=lambda share: share[0])[1] if shares else None
