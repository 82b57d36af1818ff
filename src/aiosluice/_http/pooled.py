"""One call that any of several targets may serve: which are asked when, and what if none can."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import inf
from typing import Generic, TypeVar

from .._core.errors import (
    NeverFits,
    QuotaExhausted,
    RetriesExhausted,
    SluiceError,
    StoreUnavailable,
    WaitTooLong,
)
from .._core.runtime import clock
from .._limiter import Candidate, Grant, first_to_fit
from .legs import Leg, Standing

R = TypeVar("R")

# The error of a call that no target took is of the first of these kinds that any target gave.
_MOST_HOPEFUL = WaitTooLong, RetriesExhausted, StoreUnavailable, QuotaExhausted, NeverFits
EARLY = 0.001  # seconds by which a timer may ring early; waiting again for the rest would spin


class PooledCall(Generic[R]):
    """It waits at every target that may be asked, tries the first with room, and goes round again.

    A target that cannot serve the call is ruled out for good. `legs` has every target, in order of
    preference: its leg, or why it cannot have one.
    """

    def __init__(self, legs: Mapping[Standing, Leg[R] | Exception], max_wait: float | None) -> None:
        self._all = [leg for leg in legs.values() if isinstance(leg, Leg)]
        self._legs = {target: leg for target, leg in legs.items() if isinstance(leg, Leg)}
        self._said = dict(legs)  # a target that leaves `_legs` leaves its error here
        self._max_wait, self._waited = max_wait, 0.0
        self._reach = min(target.after for target in legs)  # a later `after` is still in reserve
        self._too_slow: set[Standing] = set()  # they cannot serve it before the next reserve may
        self.is_waiting = False

    async def run(self) -> tuple[Standing, Leg[R], R]:
        try:
            while True:
                waited = self._waited
                target, grant = await self._admit()
                leg = self._legs[target]
                if (response := await self._try(target, grant, self._waited - waited)) is not None:
                    leg.max_wait = self._time_left()  # for any redirect
                    return target, leg, response
        finally:
            for leg in self._all:
                leg.pricing.note_ended()

    async def _try(self, target: Standing, grant: Grant, waited: float) -> R | None:
        """The response for the caller, or None if the call must go round again."""
        leg = self._legs[target]
        target.note_sending()
        try:
            response = await leg.try_once(grant, waited, has_others=len(self._legs) > 1)
        except Exception as error:
            target.note_error(error)
            if not isinstance(error, SluiceError):
                raise
            self._rule_out(target, error)
            response = None
        if response is not None:
            target.note_answer()
        elif why := leg.why_no_other():
            for other in self._legs.keys() - {target}:
                self._rule_out(other, SluiceError(f"was not tried, as {why}."))
        return response

    async def _admit(self) -> tuple[Standing, Grant]:
        self.is_waiting = True
        try:
            while True:
                began = clock()
                admitted = await self._wait(began)
                self._waited += clock() - began
                if admitted:
                    return admitted
        finally:
            self.is_waiting = False

    async def _wait(self, now: float) -> tuple[Standing, Grant] | None:
        """Wait for room at the targets that may be asked now, until that set changes."""
        spent = {t: t.spent for t in self._legs if t.spent and _until(t.rests_until, now)}
        if len(spent) == len(self._legs):
            self._said.update(spent)
            raise self._error()
        reserve = min((t.after for t in self._legs if t.after > self._reach), default=inf)
        until_reserve = reserve - self._waited
        delays = {
            target: self._delay(target, now)
            for target in self._legs
            if target.after <= self._reach and target not in self._too_slow
        }
        soonest = min(delays.values(), default=inf)
        if soonest >= until_reserve:
            self._reach_for(reserve)
        elif soonest > 0:
            await self._sleep(min(delays, key=delays.__getitem__), soonest)
        else:
            ready = [target for target, delay in delays.items() if not delay]
            timeout = min((delay for delay in delays.values() if delay), default=None)
            return await self._race(ready, until_reserve, timeout)
        return None

    def _delay(self, target: Standing, now: float) -> float:
        """Until a target may be asked. If all are resting, a silent one may be at once."""
        passed_over = target.spent or any(other.rests_until <= now for other in self._legs)
        rests_until = target.rests_until if passed_over else -inf
        return _until(max(self._legs[target].not_before, rests_until), now)

    def _reach_for(self, reserve: float) -> None:
        """Bring in the targets with this `after`, unless the wait that was too long is shorter."""
        waits = [error.retry_after for error in self._said.values() if type(error) is WaitTooLong]
        if self._waited + min(waits, default=inf) < reserve and not self._too_slow:
            for target in [target for target in self._legs if target.after >= reserve]:
                self._rule_out(target, SluiceError(f"is kept in reserve for {target.after:g} s."))
        self._reach = reserve
        self._too_slow.clear()

    async def _sleep(self, target: Standing, seconds: float) -> None:
        try:
            await self._legs[target].origin.limiter.back_off(seconds, self._time_left())
        except (WaitTooLong, RuntimeError) as error:
            self._rule_out(target, target.spent or error)

    async def _race(
        self, ready: list[Standing], until_reserve: float, timeout: float | None
    ) -> tuple[Standing, Grant] | None:
        """Queue at these targets. Until the next reserve may be used, that bounds the wait."""
        if not (candidates := self._candidates(ready)):
            return None
        left = self._time_left()
        for_reserve = until_reserve < inf and (left is None or until_reserve <= left)
        outcomes = await first_to_fit(
            list(candidates.values()),
            until_reserve if for_reserve else left,
            timeout,
            retry=any(leg.was_sent for leg in self._all),
        )
        admitted = None
        for target, outcome in zip(candidates, outcomes, strict=True):
            if isinstance(outcome, Grant):
                admitted = target, outcome
            elif isinstance(outcome, WaitTooLong) and for_reserve:
                self._too_slow.add(target)
            elif isinstance(outcome, NeverFits) and self._legs[target].pricing.narrow(outcome):
                continue
            elif outcome:
                self._rule_out(target, outcome)
        if admitted and self._delay(admitted[0], clock()):
            admitted[1].cancel()  # while the call waited, the target was found spent or silent
            return None
        return admitted

    def _candidates(self, ready: list[Standing]) -> dict[Standing, Candidate]:
        """Of targets that need the very same quotas only the first is queued."""
        candidates, seen = {}, set[Hashable]()
        for target in ready:
            leg = self._legs[target]
            try:
                candidate = leg.candidate()
            except (NeverFits, RuntimeError) as error:
                self._rule_out(target, error)
                continue
            if (needs := (leg.origin.store, candidate.demand.keys())) not in seen:
                seen.add(needs)
                candidates[target] = candidate
        return candidates

    def _time_left(self) -> float | None:
        return None if self._max_wait is None else max(0, self._max_wait - self._waited)

    def _rule_out(self, target: Standing, error: Exception) -> None:
        leg, self._said[target] = self._legs.pop(target), error
        if isinstance(error, SluiceError) and error is not target.spent:
            error.sent = leg.was_sent

    def _error(self) -> Exception:
        errors = {t.name: said for t, said in self._said.items() if isinstance(said, Exception)}
        ours = (e for kind in _MOST_HOPEFUL for e in errors.values() if isinstance(e, kind))
        if not (chosen := next(ours, None)):
            return next(iter(errors.values()))
        alike = [error for error in errors.values() if type(error) is type(chosen)]
        facts = vars(min(alike, key=_distance))
        lines = [f"\n  {name}: {error.args[0]}" for name, error in errors.items()]
        error = type(chosen)(
            f"No target of the pool could serve the call.{''.join(lines)}",
            **{**facts, "sent": any(leg.was_sent for leg in self._all), "targets": errors},
        )
        error.__cause__ = chosen.__cause__
        for leg in self._all[:1]:
            leg.origin.limiter.emit("gave_up", leg.pricing.model, error=type(error).__name__)
        return error


def _until(time: float, now: float) -> float:
    return time - now if time > now + EARLY else 0


def _distance(error: Exception) -> float:
    """Of errors of one kind, the one to report has the shortest wait or the largest limit."""
    return error.retry_after if isinstance(error, WaitTooLong) else -getattr(error, "limit", 0)
