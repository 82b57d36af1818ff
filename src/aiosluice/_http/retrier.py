"""Gathers the facts for one call's retry decisions, and tells the limiter of each."""

from __future__ import annotations

import random
from math import inf

from .._core.feedback import Feedback
from .._core.quota import Quota
from .._core.runtime import clock
from .._limiter import LONGEST_PAUSE, Grant
from ..providers import Request
from .failure import Failure
from .origin import Origin
from .retry import SINGLED_OUT, Decision, Tries, decide

_TEACHING = (403, 429, 503)


class Retrier:
    def __init__(self, origin: Origin, request: Request, model: str | None, rank: int) -> None:
        self._origin, self._request, self._model, self._rank = origin, request, model, rank
        self.tries = Tries()
        self._first_refused = self._last_failed = inf
        self._teaches = False  # the last failure is evidence of the server's limit

    def read(self, grant: Grant, failure: Failure) -> Failure:
        """Show the learner a failure. It may find that a 503 means throttling."""
        limiter = self._origin.limiter
        self._teaches = (
            failure.verdict in ("throttled", "unavailable")
            and failure.status in _TEACHING
            and not failure.is_explained
            and self.tries.passed_over < SINGLED_OUT
        )
        if not self._teaches:
            return failure
        learner, overloaded = limiter.learner(grant), failure.verdict == "unavailable"
        learner.note_refusal(grant, failure.asked_wait(), overloaded)
        if (
            overloaded
            and self._origin.retry.probe
            and learner.is_throttling(grant, limiter.accepted_at)
        ):
            return failure._replace(verdict="throttled")
        return failure

    def decide(
        self,
        grant: Grant,
        failure: Failure,
        route: Quota | None,
        *,
        safe: bool,
        can_retry: bool,
    ) -> Decision:
        origin, now = self._origin, clock()
        asked = failure.asked_wait()
        streak = origin.history.streaks.current(grant.server_id, grant.seen, now)
        so_far = streak.note_failure(self._rank, grant.sent_at, now)
        self._count(grant, failure, now)
        decision = decide(
            failure.verdict,
            tries=self.tries,
            safe=safe,
            can_retry=can_retry,
            asked=asked,
            probe_in=self._next_probe(grant),
            streak=so_far,
            retry=origin.retry,
            chance=random.random(),
        )
        grant.replied(_feedback(failure, decision, route), route)
        if decision.pause == "all":
            until = now + decision.wait * 0.999  # a timer may ring a little early
            streak.note_pause(so_far.pauses, asked, until)
            if self._teaches:
                origin.limiter.learner(grant).note_pause(until)
            if now - streak.began > LONGEST_PAUSE:
                grant.give_up_waiters(decision.wait)
        return decision

    def is_free(self, grant: Grant) -> bool:
        """Whether the last refusal is left out of the count, where the provider does not say."""
        origin = self._origin
        unknown = self._teaches and origin.provider.refusals_count is None
        return unknown and origin.limiter.learner(grant).is_flood()

    async def teach(self, grant: Grant) -> None:
        """The last step for a failure, after its grant has been settled."""
        origin = self._origin
        if not self._teaches:
            return
        learner, blame = origin.limiter.learner(grant), origin.history.blame
        may_be_apart = origin.retry.probe and not (origin.provider.shrinks or grant.quotas.route)
        if may_be_apart and blame.note_refusal(self._request, self._model, self._rank):
            origin.history.streaks.pop(grant.server_id, None)
            await learner.forget(grant)
        else:
            await learner.refused(grant)

    def _had_success(self, grant: Grant) -> bool:
        """Lately, in this process or in another."""
        ours = grant.sent_at - self._origin.limiter.accepted_at < LONGEST_PAUSE
        return ours or grant.seen.requests > grant.seen.in_flight

    def _next_probe(self, grant: Grant) -> float | None:
        if self._teaches and self._had_success(grant):
            return self._origin.limiter.learner(grant).next_probe()
        return None

    def _count(self, grant: Grant, failure: Failure, now: float) -> None:
        origin, throttled = self._origin, failure.verdict == "throttled"
        others_passed = origin.limiter.learner(grant).traffic.accepted_since(self._last_failed) > 0
        self._last_failed = now
        if throttled:
            self._first_refused = min(self._first_refused, now)
        blind = origin.retry.probe and failure.asked_wait() is None
        self.tries = self.tries.after(
            failure.verdict,
            others_passed=others_passed,
            window_open=blind and now - self._first_refused < origin.longest_window,
            count_was_lost=origin.count_was_lost(),
        )


def _feedback(failure: Failure, decision: Decision, route: Quota | None) -> Feedback:
    feedback = Feedback(
        "refused" if failure.is_refusal else "failed" if failure.status else "silent",
        failure.readings,
    )
    if decision.pause == "call":
        return feedback
    if decision.pause == "all" and route and failure.is_explained:
        return feedback._replace(pause=decision.wait, pause_of="route")
    return feedback._replace(pause=decision.wait, pause_of=decision.pause)
