"""Keeps one scope's lesson in its meters, where every process finds it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf

from .._core import lesson as rules
from .._core.feedback import Counted, Pause, Restrict, Resume
from .._core.lesson import Lesson, Progress
from .._core.meter import MeterState, effective_limit
from .._core.quota import Quota
from .._core.runtime import clock
from .._core.traffic import Fill
from ..stores._layout import LESSON_FIELDS, from_stored, to_stored
from .grant import Grant


class LessonMeters:
    """The meters of a grant's scope, as they were read."""

    def __init__(self, grant: Grant, states: dict[Quota, MeterState]) -> None:
        quotas = grant.quotas
        assert quotas.server
        self._grant, self._states, self._server = grant, states, quotas.server
        server, tokens = states[quotas.server], quotas.server_tokens
        self.in_flight = server.pinned
        self.progress = Progress(
            server.now, _spent(server), _spent(states[tokens]) if tokens else 0
        )
        self.lesson = _parse(server.learned.lesson)

    @classmethod
    async def read(cls, grant: Grant) -> LessonMeters:
        quotas = grant.quotas
        wanted = [*quotas.server_windows, *filter(None, [quotas.server, quotas.server_tokens])]
        return cls(grant, dict(zip(wanted, await grant.counts.read(wanted), strict=True)))

    def progress_when_sent(self, requests: float | None = None) -> Progress:
        """`requests` takes the place of a total that includes calls which were then refused."""
        grant, seen = self._grant, self._grant.seen
        refused = 0 if requests is None else seen.requests - requests
        at = self.progress.at - (clock() - grant.sent_at)
        return Progress(
            at, seen.requests - refused, seen.tokens - refused * grant.reserved_of("tokens")
        )

    def levels(self, lesson: Lesson) -> dict[str, float]:
        """What a lesson's window holds now."""
        return {unit: self._states[self._holder(lesson, unit)].used for unit in lesson.allowed}

    def declared_pace(self, refused: Mapping[str, float]) -> Lesson | None:
        """The fullest of the user's windows, spread evenly. None if the server took none of it."""
        lessons = [
            (used / limit, rules.declared_lesson(unit, limit / per, used / size))
            for unit, per, limit, used, _ in self._declared(refused)
            if used > 0
            and unit in ("requests", "tokens")
            and (size := self._grant.reserved_of(unit))
        ]
        return max(lessons, key=lambda pair: pair[0])[1] if lessons else None

    def share(self, refused: Mapping[str, float]) -> Lesson | None:
        """Holding back the fullest of the user's windows holds back the others in step."""
        lessons = []
        for unit, per, limit, used, allowed in self._declared(refused):
            if used >= rules.SLIGHT * limit:
                level = used + self._grant.reserved_of(unit) / 2
                lessons.append((level / limit, rules.share_lesson(unit, per, level, allowed)))
        return max(lessons, key=lambda pair: pair[0])[1] if lessons else None

    def _declared(
        self, refused: Mapping[str, float]
    ) -> Iterator[tuple[str, float, float, float, float]]:
        """Each window's unit, period, limit, use without the refused calls, and our share of it."""
        for quota in self._grant.quotas.server_windows:
            unit, state, limit = quota.id.unit, self._states[quota], self._limit(quota)
            if quota.per and limit < inf:
                used = state.used - refused.get(unit, 0)
                yield unit, quota.per, limit, used, min(limit, state.learned.allowed)

    def teach(self, lesson: Lesson, since: Progress) -> None:
        """Put a lesson in force, in place of the last."""
        self.lesson = replace(lesson, since=since)
        self._restrict(self.lesson)

    def recount(self, fill: Fill) -> None:
        """Count in a new window the calls that were made before it was known."""
        now, scale = clock(), fill.requests / sum(sample.requests for sample in fill.samples)
        for unit in self.lesson.allowed:
            quota = self._holder(self.lesson, unit)
            for sample in fill.samples if self._states[quota].learned.window == 0 else ():
                amount = sample.tokens if unit == "tokens" else sample.requests
                self._grant.counts.update(quota, Counted(amount * scale, now - sample.at))

    def resume(self) -> None:
        """After any pause, let calls go at the lesson's figures."""
        self._grant.counts.update(self._server, Resume())
        self._grant.wake_waiters()

    def double(self) -> None:
        """Take back a `resume`."""
        self._grant.counts.update(self._server, Pause(0))

    def grow(self, most_in_flight: float) -> None:
        lesson, now, allowed = self.lesson, self.progress, {}
        for unit, base in lesson.allowed.items():
            quota = self._holder(lesson, unit)
            state = self._states[quota]
            if lesson.declared:
                figure = rules.grown_share(lesson, now, base, self._limit(quota))
            else:
                size = self._grant.reserved_of(unit)
                figure = rules.grown_count(lesson, now, base, state.used, size)
            if figure < inf:
                allowed[unit] = max(figure, state.learned.allowed)
        in_flight = rules.grown_count(lesson, now, lesson.in_flight, most_in_flight, 1)
        in_flight = max(in_flight, self._states[self._server].learned.in_flight)
        pace = rules.grown_pace(lesson, now, self._grant.waiting > 0)
        self._restrict(replace(lesson, allowed=allowed, pace=pace, in_flight=in_flight))
        self._grant.wake_waiters()

    def _restrict(self, figures: Lesson) -> None:
        updates = dict.fromkeys(self._states, Restrict())
        for unit, allowed in figures.allowed.items():
            window = 0 if figures.declared else figures.window
            updates[self._holder(figures, unit)] = Restrict(allowed, window)
        if figures.pace < inf:
            updates[self._holder(figures, figures.unit)] = Restrict(pace=figures.pace)
        if not figures.is_empty:
            text = json.dumps(to_stored(self.lesson, LESSON_FIELDS))
            update = updates[self._server]
            updates[self._server] = update._replace(in_flight=figures.in_flight, lesson=text)
        for quota, update in updates.items():
            held = self._states[quota].learned
            if update != (held.allowed, held.window, held.pace, held.in_flight, held.lesson):
                self._grant.counts.update(quota, update)

    def _holder(self, lesson: Lesson, unit: str) -> Quota:
        """The meter that holds a lesson's figure for this unit."""
        kind = unit, lesson.window if lesson.declared else None
        return next((q for q in self._states if (q.id.unit, q.per) == kind), self._server)

    def _limit(self, quota: Quota) -> float:
        return effective_limit(quota.limit, quota.assumed, self._states[quota].learned.announced)


def _spent(state: MeterState) -> float:
    return state.learned.total + state.pinned


def _parse(text: str) -> Lesson:
    if not text:
        return Lesson()
    fields = from_stored(json.loads(text), LESSON_FIELDS)
    fields["since"], fields["struck"] = Progress(*fields["since"]), Progress(*fields["struck"])
    return Lesson(**fields)
