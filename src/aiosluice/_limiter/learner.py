"""Follows one scope's replies, and draws a lesson from each spell of refusals."""

from __future__ import annotations

import asyncio
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from math import inf

from .._core import lesson as rules
from .._core.errors import StoreUnavailable
from .._core.lesson import Lesson, Progress
from .._core.runtime import clock, spawn
from .._core.spell import Refusal, Spell
from .._core.traffic import DENSE, RECENT, Sample, Traffic
from .grant import Grant
from .lesson_meters import LessonMeters

SHORTEST_WAIT = 0.02  # seconds, as are those below
GROW_EVERY = 0.05
OVERDUE = 1.0  # a task that is this late was on a loop that has ended
BRIEF = 3.0  # 503s that last longer are an outage, unless the limit is known to be slow
RELATED = 60.0  # a spell this soon after another confirms it
RECURS = 3600.0  # and a long spell this soon after another long one
NOISY_FOR = 300.0  # refusals teach nothing for so long, once they have proved to come at any pace


class _OpenSpell(Spell):
    """A spell with what the store has told of it."""

    def __init__(self) -> None:
        super().__init__()
        self.lesson = Lesson()  # as it was at the first refusal
        self.progress = Progress()  # when that call was sent
        self.read_at = inf  # on the store's clock; a later lesson is another process's
        self.total = 0.0  # the calls of all processes, as last read
        self.charged: dict[str, float] = defaultdict(float)  # for its refusals, by unit
        self.declared: Lesson | None = None  # the user's limit as an even pace, if it had room
        self.interval = 0.0  # between two calls at the lesson's pace or that one; 0 if neither
        # Whether one of the lesson's counts explains it, and was revised. None until that is tried.
        self.explained: bool | None = None


class Learner:
    """One for each scope that the server limits, shared by all sessions of this process.

    For each refusal it gets `note_refusal`, then any `note_pause`, then `refused` or `forget`.
    Times are on this process's clock, except those in a `Progress`, which are on the store's.
    With `trust_windows`, a refusal means that someone else spends a declared window.
    """

    def __init__(self, trust_windows: bool) -> None:
        self.traffic = Traffic()
        self._trust_windows = trust_windows
        self._spell: _OpenSpell | None = None
        self._recovered = self._concluded = -inf  # the last spell's end, and when we learned of it
        self._lasted = 0.0  # for how long it lasted
        self._first_wait = 0.0  # before a probe, at the known pace; 0 if there is none
        self._long_spell_ended = self._noisy_until = -inf
        self._grows_at = inf  # when a task is due to grow the lesson

    # What a call's attempts report.

    async def accepted(self, grant: Grant) -> None:
        """Call this before the grant hears of the reply, which lets more calls go."""
        now, sent, seen = clock(), grant.sent_at, grant.seen
        spell = self._spell_at(sent)
        self.traffic.note_accepted(sent, seen.in_flight + 1, now)
        if spell and self._ends(spell, grant):
            self._spell, self._concluded = None, now
            with suppress(StoreUnavailable):
                self._conclude(spell, await LessonMeters.read(grant), grant)
            self._recovered, self._lasted = sent, sent - spell.began
            self.traffic.most_in_flight = 0
        elif not spell and seen.has_lesson:
            await self._grow_soon(grant, now)
        grant.sample = Sample(sent, now - grant.age(now), seen.requests)
        self.traffic.add(grant.sample)

    def note_refusal(self, grant: Grant, asked: float | None, overloaded: bool) -> None:
        """`refused` follows, once the pause is in force and the grant has been settled."""
        now, sent = clock(), grant.sent_at
        spell = self._spell_at(sent)
        requests = grant.seen.requests - self.traffic.refused_since(sent)
        size, tokens = grant.reserved_of("tokens"), _tokens_with(grant)
        refusal = Refusal(sent, now, now, asked or 0, size, requests, tokens)
        self.traffic.note_refused(now)
        if self.traffic.recent_refusals == RECENT:
            self._noisy_until = -inf
        if spell is None and sent < self._concluded:  # it left under figures that have been revised
            return
        if spell is None or (spell.lesson.pace < inf and spell.had_ended_before(refusal)):
            spell = self._spell = _OpenSpell()
        spell.add(refusal, overloaded)

    def note_pause(self, until: float) -> None:
        if self._spell:
            self._spell.pause(until)

    async def refused(self, grant: Grant) -> None:
        with suppress(StoreUnavailable):
            meters = await LessonMeters.read(grant)
            if spell := self._spell:
                self._measure(spell, meters, grant)
                self._revise(spell, meters, grant)
            if _keeps_calls_back(meters.lesson, spell):
                meters.resume()

    async def forget(self, grant: Grant) -> None:
        """In place of `refused`, if the refusals have proved to be about one route alone."""
        self._spell, self._concluded = None, clock()
        self.traffic.forget_refusals()
        with suppress(StoreUnavailable):
            meters = await LessonMeters.read(grant)
            meters.teach(Lesson(), meters.progress)
            meters.resume()

    # What the retry decision asks.

    def is_flood(self) -> bool:
        """Whether the last refusal was one of many in its spell, and no lone call's retry."""
        spell = self._spell
        if spell is None or spell.refusals <= DENSE:
            return False
        return len(spell.pauses) == 1 or self.traffic.latency > 0

    def is_throttling(self, grant: Grant, accepted_at: float) -> bool:
        """Whether a 503 comes of our own pace. `accepted_at` is the server's last success."""
        if self._trust_windows or clock() < self._noisy_until:
            return False
        likely = grant.seen.has_lesson or self.traffic.recent_refusals >= DENSE
        return likely and clock() - accepted_at < self._longest_throttle(self._spell)

    def next_probe(self) -> float:
        spell, now = self._spell, clock()
        if spell is None:
            return SHORTEST_WAIT
        fill, first_wait = self.traffic.fill(spell.began, now, spell.total), self._first_wait
        if fill and not first_wait:  # a bucket makes up for a wait that is short beside its burst
            first_wait = min(fill.requests / 100, 0.3)
        return spell.next_probe(fill, max(first_wait, SHORTEST_WAIT), now)

    def _longest_throttle(self, spell: _OpenSpell | None) -> float:
        """A spell that returns as soon as calls resume may last as long as the last one did."""
        if spell is None:
            return BRIEF
        returned = spell.began - self._recovered < 2 * self._lasted
        return max(BRIEF, 3 * max(spell.interval, self._first_wait, self._lasted * returned))

    # While the server refuses.

    def _spell_at(self, sent: float) -> _OpenSpell | None:
        """The open spell. One that nobody went on probing is dropped, as its end was not seen."""
        if (spell := self._spell) and spell.was_abandoned(sent, spell.interval):
            self._spell = None
        return self._spell

    def _measure(self, spell: _OpenSpell, meters: LessonMeters, grant: Grant) -> None:
        if spell.read_at == inf:
            spell.lesson, spell.read_at = meters.lesson, meters.progress.at
            spell.progress = meters.progress_when_sent(spell.pauses[0].requests)
        spell.total = meters.progress.requests
        for unit in {quota.id.unit for quota in grant.quotas.server_windows}:
            spell.charged[unit] += grant.charged_of(unit)

        # Calls in flight can be the cause only if they take much longer than a refusal does.
        traffic = self.traffic
        slow = not traffic.latency or traffic.latency > 2 * (spell.last.replied - spell.last.sent)
        beside = meters.in_flight + traffic.accepted_since(grant.sent_at)
        spell.in_flight = min(spell.in_flight, beside if slow else 0)

        if spell.lesson.pace == inf and not spell.lesson.allowed:
            spell.declared = meters.declared_pace(spell.charged)
        paced = spell.declared or spell.lesson
        spell.interval = grant.reserved_of(paced.unit) / paced.pace
        # A server that counts its refusals never recovers from one probe for each call it frees.
        self._first_wait = spell.interval * min(max(1, paced.depth / 25), 4)

    def _revise(self, spell: _OpenSpell, meters: LessonMeters, grant: Grant) -> None:
        if self._trust_windows:
            if not spell.overloaded and (share := meters.share(spell.charged)):
                meters.teach(share, meters.progress)
        elif spell.lesson.pace < inf and spell.in_flight < spell.lesson.in_flight:
            self._revise_pace(spell, meters, grant)
        elif spell.explained is not False or spell.lesson.is_doubtful_window:
            # The later refusals of a burst show a count more truly.
            self._revise_count(spell, meters, grant)

    def _revise_pace(self, spell: _OpenSpell, meters: LessonMeters, grant: Grant) -> None:
        lesson, progress = spell.lesson, spell.progress
        if progress.at < lesson.since.at or meters.lesson.since.at > spell.read_at:
            return  # another process has slowed down since the call was sent
        recent = self.traffic.pace(max(3, lesson.depth), spell.began, progress.requests)
        tokens = self.traffic.usual_tokens() or grant.reserved_of("tokens") or 1
        lasted = max(spell.seconds, spell.last.asked / 3)
        revised = rules.revised_pace(
            lesson, progress, recent, tokens if lesson.unit == "tokens" else 1, lasted
        )
        if revised.is_noise:
            revised, self._noisy_until = Lesson(), clock() + NOISY_FOR
        spell.read_at = meters.progress.at
        meters.teach(revised, progress._replace(at=spell.read_at))

    def _revise_count(self, spell: _OpenSpell, meters: LessonMeters, grant: Grant) -> None:
        lesson = spell.lesson
        revised = rules.revised_in_flight(lesson, spell.in_flight, self.traffic.most_in_flight)
        if not revised and lesson.allowed:
            refused = {unit: grant.reserved_of(unit) for unit in lesson.allowed}
            fill = self.traffic.fill(spell.began, now := clock(), spell.total)
            filled_for = now - (fill.began if fill else spell.began)
            revised = rules.revised_window(lesson, meters.levels(lesson), refused, filled_for)
        if revised or spell.explained:
            spell.read_at = meters.progress.at
            meters.teach(revised or lesson, meters.progress)
        if spell.explained and not revised:
            meters.double()
        spell.explained = revised is not None

    # When it accepts again.

    def _ends(self, spell: _OpenSpell, grant: Grant) -> bool:
        """A call that left beside another may have used that one's refund before we counted it."""
        traffic, paced, tokens = self.traffic, spell.lesson.pace < inf, _tokens_with(grant)
        beside = grant.seen.in_flight or traffic.accepted_since(grant.sent_at - SHORTEST_WAIT) > 1
        if tokens and beside and not paced and (usual := traffic.usual_tokens()):
            tokens -= max(0, grant.reserved_of("tokens") - usual)
        return spell.end_at(grant.sent_at, tokens, in_order=paced)

    def _conclude(self, spell: _OpenSpell, meters: LessonMeters, recovery: Grant) -> None:
        if self._trust_windows or spell.read_at == inf:
            return
        if not spell.explained and meters.lesson.since.at <= spell.read_at:
            if self._was_outage(spell, recovery.sent_at):
                meters.teach(spell.lesson, meters.progress)
            elif self._shows_a_limit(spell):
                self._draw(spell, meters, recovery)
        if not meters.lesson.is_empty:
            meters.resume()

    def _was_outage(self, spell: _OpenSpell, ended: float) -> bool:
        """Long 429s that a proven lesson cannot explain show another limit only if they recur."""
        if ended - spell.began <= self._longest_throttle(spell) + spell.lesson.window:
            return False
        before, self._long_spell_ended = self._long_spell_ended, ended
        return spell.overloaded or (spell.lesson.confirmed and spell.began - before > RECURS)

    def _shows_a_limit(self, spell: _OpenSpell) -> bool:
        """A stray refusal does not, unless the server has asked us to wait for an unknown limit."""
        if clock() < self._noisy_until:
            return False
        if not spell.lesson.is_empty or max(spell.refusals, self.traffic.recent_refusals) >= DENSE:
            return True
        repeated = spell.began - self._recovered < RELATED
        return not spell.overloaded and (repeated or (spell.last.asked > 0 and not spell.declared))

    def _draw(self, spell: _OpenSpell, meters: LessonMeters, recovery: Grant) -> None:
        old, now, recovered = meters.lesson, meters.progress_when_sent(), recovery.sent_at
        fill = self.traffic.fill(spell.began, recovered, now.requests)
        window = fill and spell.window(fill, recovered)
        crowded = old.pace == old.in_flight == inf and self._was_crowded(spell, recovery)
        in_doubt = old.is_doubtful_window and (window or 0) <= old.window
        if in_doubt and (kept := rules.kept_window(old, fill, meters.levels(old))):
            meters.teach(kept, now)
            return
        if fill and window and not (crowded and window < 8 * self.traffic.latency):
            lesson = rules.window_lesson(fill, window)
        elif crowded:
            lesson = rules.in_flight_lesson(spell)
        elif old.pace < inf:  # it has been revised
            return
        elif spell.declared:
            lesson = spell.declared
        elif fill:
            lesson = rules.pace_lesson(spell, fill, recovered, old.in_flight)
        else:
            return
        if old.in_flight < inf and (old.pace < inf or old.allowed or old.confirmed):
            lesson = replace(lesson, in_flight=old.in_flight)
        meters.teach(lesson, now)
        if fill and lesson.allowed:
            meters.recount(fill)

    def _was_crowded(self, spell: Spell, recovery: Grant) -> bool:
        """It refused beside as many calls as it ever took, and had room once some had ended."""
        full = spell.in_flight >= rules.NEAR * self.traffic.most_in_flight
        brief = spell.seconds <= 3 * self.traffic.latency
        return full and brief and recovery.seen.in_flight < spell.in_flight < inf

    # While it accepts.

    async def _grow_soon(self, grant: Grant, now: float) -> None:
        """An extra call that left together with another would test only the server's burst."""
        if self._grows_at == inf:
            delay = GROW_EVERY + random.random() * min(self.traffic.latency, 1)
            self._grows_at = now + delay
            spawn(self._grow_after(delay, grant))
        elif now > self._grows_at + OVERDUE:
            await self._grow(grant)

    async def _grow_after(self, delay: float, grant: Grant) -> None:
        await asyncio.sleep(delay)
        await self._grow(grant)

    async def _grow(self, grant: Grant) -> None:
        self._grows_at = inf
        with suppress(StoreUnavailable):
            meters = await LessonMeters.read(grant)
            if not (meters.lesson.is_empty or self._spell):
                meters.grow(self.traffic.most_in_flight)


def _keeps_calls_back(lesson: Lesson, spell: _OpenSpell | None) -> bool:
    """Whether calls may resume at the lesson's figures. If not, they resume by doubling."""
    if lesson.is_empty or lesson.declared:
        return False
    return spell is None or bool(spell.explained) or (lesson.pace < inf and len(spell.pauses) <= 2)


def _tokens_with(grant: Grant) -> float:
    """The tokens of all calls up to this one; 0 if no meter has been adding them up."""
    counted = grant.is_marked and grant.quotas.server_tokens
    return grant.seen.tokens + grant.reserved_of("tokens") if counted else 0
