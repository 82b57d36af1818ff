"""What a failed attempt means for everyone else on its budget."""

from __future__ import annotations

import random
import time
from contextlib import suppress

from ..errors import StoreUnavailable
from ..shedding import LONGEST_PAUSE
from ..stores.memory import clock
from ..stores.meter import effective_limit
from ..stores.protocol import Pause, Shrink
from .attempt import Attempt
from .gate import Gate, Trouble
from .setback import Setback

OUTAGE = 5  # calls that must fail in a row before a 5xx pauses the rest
BELOW = 0.98  # of the level that drew a 429: where we go on from
STEEPEST = 0.4  # one wave of 429s leaves us at least this much of our share
SLIGHT = 0.1  # a use this low is not what drew the 429


class Backoff:
    """One attempt's part in the trouble of its scope."""

    def __init__(self, gate: Gate, attempt: Attempt) -> None:
        self._gate, self.attempt, self._scope = gate, attempt, attempt.allowance.name

    def leaving(self) -> None:
        """Note the pauses so far: the reply to an attempt older than a pause is no news."""
        if trouble := self._gate.lore.troubles.get(self._scope):
            self.attempt.wave = trouble.waves

    def succeeded(self) -> None:
        troubles = self._gate.lore.troubles
        if (trouble := troubles.get(self._scope)) and trouble.waves == self.attempt.wave:
            troubles.pop(self._scope, None)

    def counts(self, setback: Setback) -> bool:
        """Whether the attempt uses up one of the call's."""
        if setback.verdict == "throttled":  # not if a restarted store forgot what we had spent
            window = max((need.per for need in self.attempt.route.rates), default=0)
            return time.monotonic() - self._gate.budget.store.lost_at > min(window, 900)
        return setback.verdict != "crowded"

    def failed(self, setback: Setback, call: int, failures: int) -> tuple[float, bool]:
        """Tell the budget. Gives the wait, and whether everyone shares it."""
        attempt, retry, ordered = self.attempt, self._gate.retry, setback.ordered_wait()
        paused, overdue = None, False
        if setback.verdict == "crowded":
            slots = [need for need in attempt.route.needs[:-1] if not need.per]
            paused = next((need for need in slots if attempt.taken[need.unit]), None)
        else:
            trouble = self._trouble(call)
            if (
                setback.verdict == "throttled"
                or ordered is not None
                or len(trouble.calls) >= OUTAGE
            ):
                if trouble.waves <= self.attempt.wave:
                    trouble.waves, trouble.least_share = trouble.waves + 1, 0
                paused, failures = attempt.allowance, trouble.waves
                if setback.verdict != "throttled":  # so that its end is soon noticed
                    failures = min(failures, max(1, retry.attempts - 1))
                overdue = clock() - trouble.began > LONGEST_PAUSE
        wait = retry.delay(failures, random.random())
        if ordered is not None:  # the server's figure, lengthened if it has proved too short
            wait = min(ordered * failures, max(ordered, wait))
        if setback.verdict == "crowded":
            wait = max(ordered or retry.backoff, 0.1)
        elif paused:
            trouble.until += wait
        refused = wait if paused is attempt.allowance else None
        changes = attempt.news(setback.readings, 0, refused)
        attempt.heard(
            [*changes, (paused, Pause(wait))] if paused else changes, replied=bool(setback.status)
        )
        if overdue:
            with attempt.line.lock:
                attempt.line.shedder.give_up(attempt.allowance, wait, clock())
        return wait, paused is not None

    def _trouble(self, call: int) -> Trouble:
        troubles, now = self._gate.lore.troubles, clock()
        trouble = troubles.get(self._scope)
        if trouble is None or now > trouble.until:
            troubles.pop(self._scope, None)
            trouble = troubles.add(self._scope, Trouble(now))
        if len(trouble.calls) < OUTAGE:
            trouble.calls.add(call)
        trouble.until = now + 120
        return trouble

    async def shrink(self, setback: Setback) -> None:
        """Our count said that the call would fit, so someone else is spending: make room."""
        attempt, trouble = self.attempt, self._gate.lore.troubles.get(self._scope)
        if not (self._gate.provider.shrinks and trouble and setback.verdict == "throttled"):
            return
        needs, line = attempt.route.rates, attempt.line
        with suppress(StoreUnavailable):
            states = await line.ledger.read([need.name for need in needs])
            levels = []
            for need, state in zip(needs, states, strict=True):
                limit = effective_limit(need.limit, need.assumed, state.announced)
                others = state.used - attempt.amounts[need.unit] * trouble.waves
                if others >= SLIGHT * limit:
                    levels.append(
                        ((others + attempt.taken[need.unit] / 2) / limit, need, state.share)
                    )
            if levels:  # holding back the fullest limit holds back the rest in step
                level, need, share = max(levels, key=lambda item: item[0])
                trouble.least_share = trouble.least_share or STEEPEST * share
                with line.lock:
                    line.ledger.apply(
                        need, Shrink(max(BELOW * level, trouble.least_share)), clock()
                    )
