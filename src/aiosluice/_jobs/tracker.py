"""One session's jobs: those that it submits, attaches to, or takes over from a closed session."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio

from .._core.errors import SluiceError, StoreUnavailable
from .._core.recent import Recent
from .._core.runtime import log, spawn
from .._http import Handler, Origin
from .._http.origin import closed
from ..providers._base import JobOptions
from ..stores._layout import KEY_IN_POLL_URL
from .caller import Caller, Owner
from .job import Job
from .poller import TICK, Poller
from .slots import JobHistory, JobNote, JobSlots
from .submission import Submission

CLOSING_WAIT = 10.0  # for submits that are on the wire


class JobTracker:
    """Its tasks outlive their callers, so they run outside any caller's task group."""

    def __init__(self, origin: Origin, handler: Handler) -> None:
        self._origin = origin
        self.handler, self.retry = handler, origin.retry
        self.history = origin.store.in_process((JobHistory, origin.limiter.name), JobHistory)
        self.has_webhooks = False  # one has been reported, to this session or to another
        self._slots: Recent[Owner, JobSlots] = Recent()
        self._pollers: dict[tuple[Owner, str], Poller] = {}
        self._submissions: dict[asyncio.Task[Job], Submission] = {}
        self._early: Recent[tuple[Owner, str], Any] = Recent()  # webhooks for jobs not yet known
        self._ticker: asyncio.Task[None] | None = None
        self._closed = False  # from when closing begins

    def __len__(self) -> int:
        return len(self._pollers)

    async def submit(self, url: str, poll: str, caller: Caller) -> Job:
        self._check_open()
        note = self._note(poll, url, caller)
        submission = Submission(caller, self._slots_of(caller.owner), self.history, note.rules)
        task = spawn(self._submit(submission, url, note), inherit_context=True)
        self._submissions[task] = submission
        task.add_done_callback(self._submitted)
        self._start_ticker()
        try:
            await asyncio.wait([task])
        except BaseException:
            _withdraw(submission, task)
            raise
        if task.cancelled():
            raise SluiceError("The session was closed during the submit.", sent=submission.on_wire)
        return task.result()

    async def _submit(self, submission: Submission, url: str, note: JobNote) -> Job:
        with suppress(StoreUnavailable), anyio.move_on_after(TICK / 2):  # the send will report it
            await self._refresh(submission.slots)
            self._adopt(submission)
        job_id, document = await submission.send(self.handler, url)
        note = note._replace(since=time.time())
        poller = self._follow(job_id, note, submission.caller, seen_to_begin=True)
        submission.hand_over_slot()
        poller.see(document)
        return poller.job

    def _submitted(self, task: asyncio.Task[Job]) -> None:
        del self._submissions[task]
        if not task.cancelled():
            task.exception()  # its caller may have gone

    def attach(self, job_id: str, poll: str, caller: Caller) -> Job:
        self._check_open()
        slots = self._slots_of(caller.owner)
        poller = self._follow(job_id, self._note(poll, poll, caller), caller)
        poller.mark_wanted()
        if poller.name == slots.name(job_id):
            slots.drop_version_1_entry(job_id)
        return poller.job

    def ended(self, job_id: str, document: Any, owner: Owner) -> None:
        """A webhook's document goes only to its own owner's job."""
        slots, self.has_webhooks = self._slots_of(owner), True
        if poller := self._pollers.get((owner, job_id)):
            slots.end(poller.name, by_webhook=True)
            poller.ended_elsewhere()
            poller.see(document)
            return
        slots.end(name := slots.name(job_id), by_webhook=True)
        slots.drop_version_1_entry(job_id)
        self._early.add((owner, job_id), document)
        for (_, other_id), poller in self._pollers.items():
            # Another key of the same account may have submitted it. A poll with that key will tell.
            if other_id == job_id and poller.slots.may_share_jobs_with(slots):
                if poller.name == name:
                    poller.ended_elsewhere()
                else:
                    poller.may_have_ended()

    def _check_open(self) -> None:
        if self._closed:
            raise closed()

    def _slots_of(self, owner: Owner) -> JobSlots:
        return self._slots.get(owner) or self._slots.add(
            owner, JobSlots(self._origin, self.history, owner)
        )

    async def _refresh(self, slots: JobSlots) -> None:
        await slots.refresh()
        self.has_webhooks = self.has_webhooks or slots.has_webhooks()

    def _note(self, poll: str, url: str, caller: Caller) -> JobNote:
        """The job's own options are removed from the caller's keywords."""
        owner, _, keywords = caller
        if "{id}" not in poll:
            raise ValueError(f"poll must hold {{id}}, as in '/v1/jobs/{{id}}': {poll!r}")
        given = {
            name: keywords.pop(name) for name in JobOptions.__optional_keys__ & keywords.keys()
        }
        rules = replace(self._origin.provider.jobs, **given)
        return JobNote(_without_key(poll, owner.key), url.partition("?")[0], time.time(), rules)

    def _follow(
        self,
        job_id: str,
        note: JobNote,
        caller: Caller,
        *,
        seen_to_begin: bool = False,
        adopted_as: str | None = None,
    ) -> Poller:
        """`adopted_as` is the name under which a job that nobody here asked for holds its slot."""
        whose, slots = (caller.owner, job_id), self._slots_of(caller.owner)
        if whose in self._pollers:
            return self._pollers[whose]

        def on_done() -> None:
            if self._pollers.get(whose) is poller:
                del self._pollers[whose]

        poller = self._pollers[whose] = Poller(
            job_id,
            adopted_as or slots.name(job_id),
            note,
            slots,
            caller,
            self,
            on_done,
            seen_to_begin=seen_to_begin,
            adopted=adopted_as is not None,
        )
        self._start_ticker()
        if whose in self._early:
            self.ended(job_id, self._early.pop(whose), caller.owner)
        return poller

    def _adopt(self, submission: Submission) -> None:
        """When a submit is short of a slot, poll the jobs that nobody follows."""
        for job_id, name, note in submission.slots.unfollowed() if submission.slots.full else ():
            self._follow(job_id, note, submission.caller, adopted_as=name)

    def _start_ticker(self) -> None:
        if self._ticker is None or self._ticker.done():
            self._ticker = spawn(self._tick())

    async def _tick(self) -> None:
        while self._pollers or self._submissions:
            await asyncio.sleep(min([TICK, *(p.rules.lapse / 3 for p in self._pollers.values())]))
            waiting = {s.slots: s for s in self._submissions.values() if not s.on_wire}
            for slots in {*waiting, *(poller.slots for poller in self._pollers.values())}:
                with suppress(StoreUnavailable):
                    await self._refresh(slots)
                    if slots in waiting:
                        self._adopt(waiting[slots])
            for poller in list(self._pollers.values()):
                poller.on_tick()

    async def close(self) -> None:
        """No job is accepted from now on. The handler must go on working until this returns."""
        self._closed = True
        try:
            with anyio.move_on_after(CLOSING_WAIT):
                if submissions := dict(self._submissions):
                    for task, submission in submissions.items():
                        _withdraw(submission, task)
                    await asyncio.wait(submissions)
            # A session too brief to poll the jobs that it took over would never free their slots.
            with anyio.move_on_after(2 * TICK):
                for poller in [poller for poller in self._pollers.values() if poller.adopted]:
                    await poller.polled.wait()
        finally:
            pollers, self._pollers = list(self._pollers.values()), {}
            tasks: list[asyncio.Task[Any]] = [*self._submissions, *filter(None, [self._ticker])]
            for task in tasks:
                task.cancel()
            for poller in pollers:
                poller.leave_behind()
            if ids := [p.job.id for p in pollers if not (p.adopted or p.done_with_slot)]:
                log.warning("Closing with jobs still running, whose slots stay held: %r", ids)
        await asyncio.gather(*tasks, *(poller.task for poller in pollers), return_exceptions=True)


def _withdraw(submission: Submission, task: asyncio.Task[Job]) -> None:
    """A job that the server may have started must still be followed."""
    submission.wanted = False
    if not submission.on_wire:
        task.cancel()


def _without_key(poll: str, key: str | None) -> str:
    """A key in the query stays out of the store: whoever polls puts in their own."""
    path, mark, query = poll.partition("?")
    pairs = (pair.partition("=") for pair in query.split("&"))
    hidden = (name + eq + (KEY_IN_POLL_URL if value == key else value) for name, eq, value in pairs)
    return path + mark + "&".join(hidden) if key else poll
