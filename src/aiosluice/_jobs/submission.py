"""The request that starts a job."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._core.errors import JobFailed
from .._core.runtime import clock
from .._http import Handler
from ..providers import Jobs
from ..providers._replies import may_have_run
from .caller import Caller
from .job import field
from .slots import JobHistory, JobSlots


class Submission:
    """From the moment that the server may have started the job, a slot is held for it."""

    def __init__(self, caller: Caller, slots: JobSlots, history: JobHistory, rules: Jobs) -> None:
        self.caller, self.slots = caller, slots
        self._history, self._rules = history, rules
        self.on_wire = False
        self.wanted = True  # False once its caller has gone: it is then not sent again
        self._held_as: str | None = None

    async def send(self, handler: Handler, url: str) -> tuple[str, Any]:
        """Gives the job's id and its first document."""
        options = replace(
            self.caller.options,
            cost={"jobs": 1, **(self.caller.options.cost or {})},
            in_flight=self._in_flight,
            may_retry=lambda: self.wanted,
            on_effect=self._hold_slot,
        )
        status, document = await handler("POST", url, options, self.caller.keywords)
        if status < 300 and (job_id := field(document, self._rules.id_field)):
            return job_id, document
        held = f" It may be running, so its slot is held for {self._rules.lapse:g} s."
        if status < 300:
            reason = f"got a reply without {self._rules.id_field!r}: set id_field.{held}"
        else:
            reason = f"was answered {status}.{held if may_have_run(status) else ''}"
        raise JobFailed(f"The submit {reason}", sent=True, status=status, document=document)

    def hand_over_slot(self) -> None:
        """The job now holds a slot under its own id."""
        if self._held_as:
            self.slots.free_unknown(self._held_as)

    def _hold_slot(self) -> None:
        self._held_as = self.slots.hold_unknown(self._rules.lapse, self._held_as)

    def _in_flight(self, on_wire: bool) -> None:
        if self.caller.options.in_flight:
            self.caller.options.in_flight(on_wire)
        self.on_wire = on_wire
        if on_wire:
            self._history.sends.append(clock())
