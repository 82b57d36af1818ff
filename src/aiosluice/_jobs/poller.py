"""Following one job until it ends."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import anyio

from .._core.errors import SluiceError, WaitTooLong
from .._core.runtime import clock, log, spawn
from .._http import Handler, Response
from ..providers import Retry
from ..stores._layout import KEY_IN_POLL_URL
from .caller import Caller
from .job import Job, poll_url
from .schedule import Schedule
from .slots import FOLLOWED_FOR, JobHistory, JobNote, JobSlots

TICK = 1.0  # between looks at the store, for other sessions' webhooks and abandoned jobs
POLL_TIMEOUT = 30.0


class Siblings(Protocol):
    """The session's other jobs, as one poller sees them."""

    handler: Handler
    history: JobHistory
    retry: Retry

    @property
    def has_webhooks(self) -> bool: ...

    def __len__(self) -> int: ...


class Poller:
    """Polls a job and keeps its slot held. `on_done` is called when there is no more to do."""

    def __init__(
        self,
        job_id: str,
        name: str,
        note: JobNote,
        slots: JobSlots,
        caller: Caller,
        siblings: Siblings,
        on_done: Callable[[], None],
        *,
        seen_to_begin: bool,
        adopted: bool,
    ) -> None:
        self.job, self.slots, self.rules = Job(job_id, note.rules), slots, note.rules
        self.name = name  # of its entries in the store
        self._note, self._caller = note, caller.for_polls()
        self._siblings, self._on_done = siblings, on_done
        self._began = clock() - max(0, time.time() - note.since)
        self._seen_to_begin = seen_to_begin  # so its duration can teach the schedule
        self.adopted = adopted  # nobody here asked for it: we want only its slot
        self.done_with_slot = False  # the final document may still be missing
        self.polled = asyncio.Event()  # set by the first poll
        self._found = not adopted  # by the last poll
        self._failures = 0  # polls in a row
        self._poll_now = asyncio.Event()
        self._heard_of_end = False  # from a webhook that may be about another key's job
        self._renew()
        self.task = spawn(self._follow())

    def see(self, document: Any) -> bool:
        """Take in a document, which may end the job. False if it has no status."""
        understood = self.job._see(document)
        if self.job.done:
            self._finish()
        return understood

    def mark_wanted(self) -> None:
        """A caller has attached to the job, which may have been adopted until now."""
        self.adopted = False

    def ended_elsewhere(self) -> None:
        """A webhook or another session has freed the slot, so fetch the final document."""
        self.done_with_slot = True
        self._poll_now.set()

    def may_have_ended(self) -> None:
        """A webhook came for this id under another key. A poll with the job's own key will tell."""
        self._heard_of_end = True
        self._poll_now.set()

    def on_tick(self) -> None:
        """Called each tick, as the polls themselves may be held up in line."""
        if clock() - self._began >= self.rules.deadline:
            self._fail(f"outlived its deadline of {self.rules.deadline:g} s.")
        elif not self.done_with_slot and self.slots.has_ended(self.name):
            self.ended_elsewhere()
        elif not (self.done_with_slot or self._heard_of_end) and self.slots.may_have_ended(
            self.job.id
        ):
            self.may_have_ended()
        elif clock() - self._renewed >= min(FOLLOWED_FOR, self.rules.lapse) / 3:
            self._renew()

    def leave_behind(self) -> None:
        """The session is closing. The slot stays held, for another session to take over."""
        self.task.cancel()
        self._renew()
        # One that we took over has just been polled, so the next session need not hurry.
        self.slots.mark_followed(self.name, 3 * TICK if self.adopted else 0)
        message = f"The session of job {self.job.id!r} was closed: attach to it from another."
        self.job._stop(SluiceError(message, sent=True))

    def _renew(self) -> None:
        self._renewed = clock()
        if not self.done_with_slot:
            self.slots.mark_followed(self.name)
            if self._found:  # otherwise nobody can follow it, and the slot must lapse
                self.slots.hold(self.name, self._note)

    def _fail(self, reason: str, status: int | None = None) -> None:
        self.job._fail(reason, status)
        self._finish()

    def _finish(self) -> None:
        if not self.done_with_slot:
            self.done_with_slot = True
            self.slots.end(self.name, by_webhook=False)
        self.polled.set()
        self._on_done()
        if self.task is not asyncio.current_task():
            self.task.cancel()

    async def _follow(self) -> None:
        schedules, kind = self._siblings.history.schedules, self._note.kind
        schedule = schedules.get(kind) or schedules.add(kind, Schedule())
        chance = random.random()
        last_active = last_poll = 0.0  # as ages of the job
        while not self.job.done:
            wait = self._began + self._next_poll(schedule, last_poll, chance) - clock()
            if wait > 0.001 and not self._poll_now.is_set():
                with anyio.move_on_after(min(wait, max(TICK, wait / 4))):  # then plan anew
                    await self._poll_now.wait()
                continue
            self._poll_now.clear()
            end_was_known = self.done_with_slot
            self._found = await self._poll()
            self.polled.set()
            last_poll = clock() - self._began or 1e-3
            if self.job.done and self._found and self._seen_to_begin and not end_was_known:
                schedule.ended(last_active, last_poll)
            last_active = last_poll if self._found else last_active

    def _next_poll(self, schedule: Schedule, last_poll: float, chance: float) -> float:
        """The job's age at which to poll it next."""
        siblings, budget = self._siblings, self.slots.poll_budget
        if self._failures:
            return last_poll + siblings.retry.delay(self._failures, chance)
        if not self._seen_to_begin and not last_poll:
            return 0
        if not self.done_with_slot and (siblings.has_webhooks or self.rules.webhook):
            return last_poll + self.rules.safety_poll
        gap = max(max(5, len(siblings)) / budget.rate, min(budget.per, 60) / 600)
        return schedule.next_poll(last_poll, gap, chance)

    async def _poll(self) -> bool:
        """Whether the job was found."""
        try:
            status, document = await self._fetch()
        except Exception as error:
            return self._poll_failed(type(error).__name__)
        if status in (404, 410):
            self._fail(f"has vanished: its poll was answered {status}.", status)
            return False
        if status >= 300:
            return self._poll_failed(f"status {status}")
        if self.see(document):
            self._failures = 0
            return True
        if isinstance(document, dict) and self.job.document is None and self._failures >= 2:
            # It may be running, so its slot is left to lapse.
            self.job.document, self.done_with_slot = document, True
            self._fail(f"has no {self.rules.status_field!r} in its document: set status_field.")
            return False
        return self._poll_failed("no job status")

    async def _fetch(self) -> Response:
        """Polls yield to other calls and leave a few requests free, but not for ever."""
        (owner, options, keywords), budget = self._caller, self.slots.poll_budget
        handler, sends = self._siblings.handler, self._siblings.history.sends
        url = poll_url(self._note.poll.replace(KEY_IN_POLL_URL, owner.key or ""), self.job.id)
        options = replace(
            options, in_flight=lambda _: sends.append(clock()), may_retry=lambda: False
        )
        patience = min(budget.per, 60) / 4
        yielding = replace(options, background=True, headroom=budget.headroom, max_wait=patience)
        until = clock() + patience
        try:
            return await handler("GET", url, yielding, keywords, POLL_TIMEOUT)
        except WaitTooLong:
            await asyncio.sleep(until - clock())
            return await handler("GET", url, options, keywords, POLL_TIMEOUT)

    def _poll_failed(self, reason: str) -> bool:
        self._failures += 1
        if self._failures == 3:
            log.warning("Polls of job %r keep failing (%s), and go on", self.job.id, reason)
        return False
