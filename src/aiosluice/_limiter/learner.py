"""Gathers what one scope's calls show of the server's limit, and keeps its lesson in the store."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from math import inf

from .._core import lesson as rules
from .._core.errors import StoreUnavailable
from .._core.evidence import AcceptedCalls, FullWindow, Sample
from .._core.feedback import Restrict
from .._core.lesson import Facts, Lesson, Refusals
from .._core.meter import MeterState, effective_limit
from .._core.quota import Quota, Quotas, Seen
from .._core.runtime import clock, spawn
from ..stores._base import Counts
from ..stores._layout import LESSON_FIELDS, from_stored, to_stored
from .grant import Grant

GROW_EVERY = 0.02  # seconds
NOISY_FOR = 300.0  # after refusals have proved to come at any pace
BRIEF = 3.0  # seconds; 503s that last longer are an outage, unless they return as we speed up


class Meters:
    """One scope's meters as they were read, with the lesson that they hold."""

    def __init__(self, counts: Counts, quotas: Quotas, states: dict[Quota, MeterState]) -> None:
        assert quotas.server
        self._counts, self._quotas, self.states = counts, quotas, states
        self._server = quotas.server
        text = states[quotas.server].learned.lesson
        self.lesson = Lesson(**from_stored(json.loads(text), LESSON_FIELDS)) if text else None
        self.now = states[quotas.server].now

    @classmethod
    async def read(cls, counts: Counts, quotas: Quotas) -> Meters:
        wanted = [*quotas.windows, *filter(None, [quotas.server, quotas.server_tokens])]
        return cls(counts, quotas, dict(zip(wanted, await counts.read(wanted), strict=True)))

    def limit(self, quota: Quota) -> float:
        return effective_limit(quota.limit, quota.assumed, self.states[quota].learned.announced)

    def facts(self, lesson: Lesson) -> Facts:
        quota, server = self._holder(lesson), self.states[self._server]
        state = self.states[quota]
        return Facts(
            self.now,
            server.learned.total + server.pinned,
            state.learned.total + state.pinned,
            state.used,
            state.used - state.pinned,
            state.learned.pace,
            self.limit(quota),
        )

    def teach(self, lesson: Lesson | None) -> None:
        """Put a new lesson in force, or none."""
        self.lesson = lesson and rules.drawn(lesson, self.facts(lesson))
        self.restrict(self.lesson and rules.grown(self.lesson, self.facts(self.lesson), 0))

    def restrict(self, figures: Lesson | None) -> None:
        """A lesson whose figures have all been outgrown is dropped."""
        updates = dict.fromkeys(self.states, Restrict())
        if figures and min(figures.allowed, figures.pace, figures.in_flight) < inf:
            window = 0 if figures.declared or figures.allowed == inf else figures.window
            updates[self._holder(figures)] = Restrict(figures.allowed, window, figures.pace)
            text = json.dumps(to_stored(self.lesson, LESSON_FIELDS))
            on_server = updates[self._server]
            updates[self._server] = on_server._replace(in_flight=figures.in_flight, lesson=text)
        for quota, update in updates.items():
            held = self.states[quota].learned
            if update != (held.allowed, held.window, held.pace, held.in_flight, held.lesson):
                self._counts.update(quota, update)

    def _holder(self, lesson: Lesson) -> Quota:
        """The meter that holds a lesson's window or pace."""
        kind = lesson.unit, lesson.window if lesson.declared else None
        return next((q for q in self.states if (q.id.unit, q.per) == kind), self._server)


class Learner:
    """One for each scope that the server limits, shared by all sessions of this process.

    With `trust_windows`, a refusal means that someone else spends a declared window.
    """

    def __init__(self, trust_windows: bool) -> None:
        self._trust_windows = trust_windows
        self._accepted = AcceptedCalls()
        self._latency = 0.0  # of recent accepted calls
        self._refusals: Refusals | None = None  # the run that has not ended yet
        self._paused_at = -inf  # calls sent before this were in flight at the latest pause
        self._refused = 0  # calls in the run
        self._overloaded = False  # the run is of 503s, which may be an outage
        self._store_time = inf  # of the run's first refusal
        self._full: FullWindow | None = None  # the window that would explain the run
        self._interval = 0.0  # between two calls, as far as is known; 0 if none has been accepted
        self._first_share: Lesson | None = None
        self._totals = Seen()  # at the latest refusal
        self._in_flight_before = 0.0  # `Refusals.in_flight` of the previous run
        self._most_in_flight = 0.0  # beside an accepted call, since the previous run
        self._recovered_at = self._accepted_at = -inf
        self._noisy_until = -inf
        self._growing: asyncio.Task[None] | None = None
        self._grown_at = -inf

    # What a call's attempts report.

    def note_accepted(self, grant: Grant) -> bool:
        """True if this ends a run of refusals, and `conclude` must be awaited."""
        now, seen = clock(), grant.seen
        latency, self._accepted_at = now - grant.sent_at, now
        self._latency += (latency - self._latency) / (4 if self._accepted else 1)
        self._accepted.add(Sample(now - grant.age(now), seen.requests, seen.tokens))
        if self._refusals:
            return grant.sent_at >= self._paused_at
        self._most_in_flight = max(self._most_in_flight, seen.in_flight)
        if seen.has_lesson and (self._growing is None or self._growing.done()):
            self._growing = spawn(self._grow(grant))
        return False

    def note_refused(self, grant: Grant, asked: float | None, overloaded: bool) -> None:
        """`refused` follows, once the pause is in force."""
        sent, seen, run = grant.sent_at, grant.seen, self._refusals
        is_news = sent >= self._paused_at
        if not (run or is_news):  # it belongs to a run that has been concluded
            return
        # Calls have left since the last refusal and not been refused, so this is a new run.
        if run is None or (is_news and seen.has_lesson and seen.requests > self._totals.requests):
            run = self._refusals = Refusals(sent, sent, inf)
            self._refused, self._overloaded, self._store_time, self._full = 0, True, inf, None
        self._refused += 1
        self._overloaded &= overloaded
        run.in_flight = min(run.in_flight, seen.in_flight)
        if is_news:
            self._paused_at, self._totals = clock(), seen
            if self._full and sent >= self._full.frees_at:
                run.too_short = self._full.seconds
            run.pauses, run.asked = run.pauses + 1, asked
            run.last = sent + (max(asked - 1, 0.6 * asked) if asked else 0)
            self._full = self._accepted.full_window(run.last, seen, run.too_short)
        if run.pauses >= 3 or self._refused >= 5:
            self._noisy_until = -inf

    async def refused(self, grant: Grant) -> None:
        with suppress(StoreUnavailable):
            meters = await Meters.read(grant.counts, grant.quotas)
            if (run := self._refusals) and not self.is_noisy():
                self._take_in(meters, run, grant)

    async def conclude(self, grant: Grant) -> None:
        """The server has accepted a call again."""
        run, self._refusals = self._refusals, None
        assert run
        with suppress(StoreUnavailable):
            meters = await Meters.read(grant.counts, grant.quotas)
            settled = meters.lesson and meters.lesson.at > self._store_time  # by another process
            if not (settled or self.is_noisy() or self._was_outage(run, grant.sent_at)):
                if (lesson := self._conclusion(meters, run, grant)) is not meters.lesson:
                    meters.teach(lesson)
        self._in_flight_before, self._most_in_flight = run.in_flight, 0
        self._recovered_at = grant.sent_at

    # What the retry decision asks.

    def is_noisy(self) -> bool:
        return clock() < self._noisy_until

    def accepted_since(self, time: float) -> bool:
        return self._accepted_at > time

    def knows_limit(self, grant: Grant) -> bool:
        """Whether calls may resume at the learned figures, without a probe."""
        return (
            grant.seen.has_lesson
            and not self._trust_windows
            and bool(self._refusals and self._refusals.pauses == 1)
        )

    def may_be_throttled(self, rank: int) -> bool:
        run = self._refusals
        lasting = (
            run
            and clock() - run.began > max(BRIEF, 3 * self._interval)
            and run.began - self._recovered_at > 2 * (clock() - run.began)
        )
        return self.has_calls_through() and not (self._trust_windows or self.is_noisy() or lasting)

    def has_calls_through(self) -> bool:
        """Whether the server has accepted anything since before the refusals."""
        return bool(self._accepted or self._interval)

    def next_probe(self) -> float | None:
        """The wait before trying again, if there is evidence to go by.

        It doubles from the time of one call, up to a share of the time that the limit has taken to
        fill and hold. It is cut short when a round window would have room.
        """
        run, full, now = self._refusals, self._full, clock()
        if not (run and self.has_calls_through()):
            return None
        calls = full.requests if full else inf
        first = self._interval or (min(calls, 100) * 0.01 if full else 0.05)
        held_for = now - (min(full.began, run.began) if full else run.began)
        longest = max(2 * first, held_for * min(1, max(0.2, 5 / calls)))
        wait = min(first * 2.0 ** min(run.pauses - 1, 60), longest)
        if full and full.frees_at - now < 1.5 * wait:
            return max(full.frees_at - now, min(first, wait) / 2)
        return wait

    # Drawing lessons.

    def _take_in(self, meters: Meters, run: Refusals, grant: Grant) -> None:
        lesson, first = meters.lesson, self._store_time == inf
        self._store_time = meters.now
        share = self._first_share = self._share(meters, grant)
        if self._trust_windows or (lesson and lesson.declared):
            if share and not self._overloaded:
                meters.teach(share)
            run.explained = True
        elif lesson is None:
            self._interval = self._told_interval(meters, grant)
        else:
            facts = meters.facts(lesson)
            run.count = facts.count
            rate = facts.pace if lesson.pace < inf else lesson.allowed / (lesson.window or 1)
            size = grant.reserved_of(lesson.unit)
            self._interval = size / rate if rate < inf else self._latency / lesson.in_flight / 2
            if first and (revised := rules.after_refusal(lesson, facts, run)):
                run.explained = True
                self._noisy_until = clock() + NOISY_FOR if rules.is_noise(revised) else -inf
                meters.teach(None if self.is_noisy() else revised)

    def _conclusion(self, meters: Meters, run: Refusals, grant: Grant) -> Lesson | None:
        lesson, recovered = meters.lesson, grant.sent_at
        if self._trust_windows or (lesson and lesson.declared):
            return lesson
        brief = not run.asked or run.asked <= max(1.5, 10 * self._latency)
        if brief and not (lesson and lesson.in_flight < inf):
            if found := rules.as_concurrency(run, self._in_flight_before, self._most_in_flight):
                return found
        if lesson and run.explained and not run.lasted:
            return lesson
        # The sample of the call that ended the run is no part of what filled the window.
        full = self._accepted.full_window(run.last, grant.seen, run.too_short, before=recovered)
        has_rate = lesson is not None and min(lesson.pace, lesson.allowed) < inf
        window = full and rules.as_window(full, recovered, self._latency)
        if window and (not has_rate or (run.lasted and lesson and window.window > lesson.window)):
            return window
        if lesson and has_rate:
            if run.explained and run.pauses == 1 and lesson.window:
                return lesson
            return rules.after_recovery(lesson, meters.facts(lesson), run)
        if lesson and run.explained:
            return lesson
        if full:
            return rules.as_pace(full, recovered)
        return self._from_declared(meters, run, grant) or lesson

    def _was_outage(self, run: Refusals, recovered: float) -> bool:
        lasted = recovered - run.began
        returned = run.began - self._recovered_at < 2 * lasted
        return self._overloaded and lasted > max(BRIEF, 3 * self._interval) and not returned

    def _share(self, meters: Meters, grant: Grant) -> Lesson | None:
        """Holding back the fullest declared window holds back the others in step."""
        shares = []
        for quota in grant.quotas.windows:
            state, limit = meters.states[quota], meters.limit(quota)
            others = state.used - self._refused * grant.charged_of(quota.id.unit)
            if quota.per and others >= rules.SLIGHT * limit:
                level = others + grant.reserved_of(quota.id.unit) / 2
                allowed = min(limit, state.learned.allowed)
                shares.append(
                    (level / limit, rules.as_share(quota.id.unit, quota.per, level, allowed))
                )
        return max(shares, key=lambda share: share[0])[1] if shares else None

    def _told_interval(self, meters: Meters, grant: Grant) -> float:
        """The even spacing of the declared request limits, if the server took any of our calls."""
        intervals = [
            quota.per / meters.limit(quota)
            for quota in grant.quotas.windows
            if quota.per and quota.id.unit == "requests"
            if meters.states[quota].used > self._refused * grant.charged_of("requests")
        ]
        return max(intervals, default=0)

    def _from_declared(self, meters: Meters, run: Refusals, grant: Grant) -> Lesson | None:
        """Nothing was recorded before these refusals, as the declared limits seemed to be right."""
        if self._first_share and grant.sent_at - run.began >= self._first_share.window / 4:
            return self._first_share
        return Lesson(pace=rules.UNDER / self._interval) if self._interval else None

    async def _grow(self, grant: Grant) -> None:
        await asyncio.sleep(self._grown_at + GROW_EVERY - clock())
        self._grown_at = clock()
        with suppress(StoreUnavailable):
            meters = await Meters.read(grant.counts, grant.quotas)
            if (lesson := meters.lesson) and not self._refusals:
                meters.restrict(rules.grown(lesson, meters.facts(lesson), self._most_in_flight + 1))
                grant.wake_waiters()
