"""One session's jobs: submitting them, polling them, and taking over those left behind."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

import aiohttp
import anyio

from ..errors import JobFailed, SluiceError, StoreUnavailable, WaitTooLong
from ..exchange import Call, Gate
from ..exchange.gate import Recent
from ..providers import Jobs
from ..stores.memory import clock
from . import job as documents
from .board import FOLLOWED_FOR, HOOKED, POLLED, Board
from .job import Job
from .schedule import Schedule

log = logging.getLogger("aiosluice")

T = TypeVar("T")
Send = Callable[..., Awaitable[aiohttp.ClientResponse]]

TICK = 1.0  # between looks at the store, for other sessions' webhooks and abandoned jobs
FAREWELL = 10.0  # closing waits this long for requests that are on the wire
POLL_TIMEOUT = aiohttp.ClientTimeout(total=30)
_RULES = tuple(rule.name for rule in fields(Jobs))
_FOR_POLLS = ("api_key", "account", "headers", "ssl", "proxy")


@dataclass(eq=False)
class Watch:
    job: Job
    board: Board
    rules: Jobs
    note: dict[str, Any]  # what another session needs to poll it
    options: dict[str, Any]
    began: float  # on our clock
    timed: bool = False  # we saw it begin, so its duration teaches the schedule
    adopted: bool = False  # nobody here asked for it: we want only its slot
    alive: bool = True  # the last poll found it
    ended: bool = False  # its slot is free; the final document may still be missing
    failures: int = 0  # polls in a row
    renewed: float = 0
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    polled: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


@dataclass(eq=False)
class Submission:
    board: Board
    options: dict[str, Any]
    call: Call[Any] | None = None
    on_wire: bool = False

    def withdraw(self, task: asyncio.Task[Job]) -> None:
        """A job that the server may have started must still be followed."""
        if self.on_wire and self.call:
            self.call.last_chance = True
        else:
            task.cancel()


class Follower:
    def __init__(self, gate: Gate, send: Send, key: str | None, account: str | None) -> None:
        self._gate, self._send, self._key, self._account = gate, send, key, account
        self._boards: Recent[tuple[str | None, str | None], Board] = Recent()
        self._watches: dict[str, Watch] = {}
        self._submissions: dict[asyncio.Task[Job], Submission] = {}
        self._early: Recent[str, Any] = Recent()  # webhooks for jobs that we do not know yet
        self._hooked = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._keeper: asyncio.Task[None] | None = None

    def _board(self, options: dict[str, Any]) -> Board:
        whose = options.get("api_key") or self._key, options.get("account") or self._account
        return self._boards.get(whose) or self._boards.add(whose, Board(self._gate, *whose))

    def _rules(self, poll: str, options: dict[str, Any]) -> Jobs:
        if "{id}" not in poll:
            raise ValueError(f"poll must hold {{id}}, as in '/v1/jobs/{{id}}': {poll!r}")
        given = {name: options.pop(name) for name in _RULES if name in options}
        return replace(self._gate.provider.jobs, **given)

    def _note(self, poll: str, kind: str, options: dict[str, Any]) -> dict[str, Any]:
        """A key in the query stays out of the store: whoever polls puts in their own."""
        path, mark, query = poll.partition("?")
        if key := options.get("api_key") or self._key:
            query = "&".join(
                f"{name}={{key}}" if value == key else name + equals + value
                for name, equals, value in (pair.partition("=") for pair in query.split("&"))
            )
        return {"poll": path + mark + query, "kind": kind.partition("?")[0]}

    def _spawn(self, work: Coroutine[Any, Any, T], *, own: bool = True) -> asyncio.Task[T]:
        """Jobs outlive the caller, so they run outside its task group and cancel scopes."""
        task = asyncio.create_task(work, context=contextvars.Context() if own else None)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._keeper is None or self._keeper.done():
            self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())
        return task

    async def submit(self, url: str, poll: str, options: dict[str, Any]) -> Job:
        rules = self._rules(poll, options)
        submission = Submission(self._board(options), options)
        note = self._note(poll, url, options)
        task = self._spawn(self._submit(url, rules, note, submission), own=False)
        self._submissions[task] = submission
        task.add_done_callback(self._submitted)
        try:
            await asyncio.wait([task])
        except BaseException:
            submission.withdraw(task)
            raise
        if task.cancelled():
            raise SluiceError("The session was closed during the submit.", sent=submission.on_wire)
        return task.result()

    def _submitted(self, task: asyncio.Task[Job]) -> None:
        del self._submissions[task]
        if not task.cancelled():
            task.exception()  # its caller may have gone

    async def _submit(
        self, url: str, rules: Jobs, note: dict[str, Any], submission: Submission
    ) -> Job:
        board, options = submission.board, submission.options
        unknown = f"submit:{secrets.token_hex(8)}"  # holds the slot until the job's id is known
        theirs = options.pop("in_flight", None)

        def in_flight(on_wire: bool) -> None:
            if theirs:
                theirs(on_wire)
            submission.on_wire = on_wire
            if on_wire:
                self._gate.lore.job_sends.append(clock())

        def prepare(call: Call[Any]) -> None:
            call.last_chance = bool(submission.call and submission.call.last_chance)
            call.keep_slots = lambda: board.put(unknown, 1, rules.lapse, "submitted")
            submission.call = call

        with suppress(StoreUnavailable), anyio.move_on_after(TICK / 2):  # the send will report it
            await board.look()
            self._adopt(board, options)
        options |= {"cost": {"jobs": 1, **(options.get("cost") or {})}, "raise_for_status": False}
        async with await self._send(
            "POST", url, {**options, "in_flight": in_flight}, prepare
        ) as response:
            document = await _document(response)
        job_id = documents.field(document, rules.id_field) if response.status < 300 else None
        if job_id is None:
            held = f"It may be running, so its slot is held for {rules.lapse:g} s."
            reason = f"was answered {response.status}. {held if response.status >= 500 else ''}"
            if response.status < 300:
                reason = f"got a reply without {rules.id_field!r}: set id_field. {held}"
            raise JobFailed(
                f"The submit {reason.strip()}", sent=True, status=response.status, document=document
            )
        watch = self._watch(job_id, rules, note, options, timed=True)
        board.put(unknown, 0, 0, "")
        self._see(watch, document)
        return watch.job

    def attach(self, job_id: str, poll: str, options: dict[str, Any]) -> Job:
        rules = self._rules(poll, options)
        if unknown := options.keys() - _FOR_POLLS:
            raise TypeError(f"attach() takes no {', '.join(sorted(unknown))}")
        watch = self._watch(job_id, rules, self._note(poll, poll, options), options)
        watch.adopted = False
        return watch.job

    def ended(self, job_id: str, document: Any, whose: dict[str, Any]) -> None:
        self._hooked = True
        watch = self._watches.get(job_id)
        (watch.board if watch else self._board(whose)).end(job_id, HOOKED)
        if watch is None:
            self._early.add(job_id, document)
            return
        watch.ended = True
        watch.woken.set()
        self._see(watch, document)

    def _watch(
        self,
        job_id: str,
        rules: Jobs,
        note: dict[str, Any],
        options: dict[str, Any],
        *,
        timed: bool = False,
        adopted: bool = False,
    ) -> Watch:
        if watch := self._watches.get(job_id):
            return watch
        note = {"since": time.time(), "rules": asdict(rules), **note}
        began = clock() - max(0, time.time() - note["since"])
        options = {name: options[name] for name in _FOR_POLLS if name in options}
        watch = Watch(Job(job_id, rules), self._board(options), rules, note, options, began)
        watch.timed, watch.adopted = timed, adopted
        watch.alive = not adopted
        self._watches[job_id] = watch
        self._renew(watch)
        watch.task = self._spawn(self._follow(watch))
        if job_id in self._early:
            self.ended(job_id, self._early.pop(job_id), options)
        return watch

    def _adopt(self, board: Board, options: dict[str, Any]) -> None:
        for job_id, note in board.view.unfollowed() if board.view.full else ():
            self._watch(job_id, Jobs(**note["rules"]), note, options, adopted=True)

    def _renew(self, watch: Watch) -> None:
        watch.renewed = clock()
        if not watch.ended:
            watch.board.follow(watch.job.id)
            if watch.alive:  # otherwise nobody can follow it, and the slot must lapse
                watch.board.hold(watch.job.id, watch.rules.lapse, watch.note)

    def _see(self, watch: Watch, document: Any) -> bool:
        understood = watch.job._see(document)
        if watch.job.done:
            self._let_go(watch)
        return understood

    def _let_go(self, watch: Watch) -> None:
        if not watch.ended:
            watch.ended = True
            watch.board.end(watch.job.id, POLLED)
        watch.polled.set()
        if self._watches.get(watch.job.id) is watch:
            del self._watches[watch.job.id]
        if watch.task and watch.task is not asyncio.current_task():
            watch.task.cancel()

    async def _keep(self) -> None:
        """Apart from the polls, which may be held up in line."""
        while self._watches or self._submissions:
            await asyncio.sleep(min([TICK, *(w.rules.lapse / 3 for w in self._watches.values())]))
            waiting = {s.board: s.options for s in self._submissions.values() if not s.on_wire}
            for board in {*waiting, *(watch.board for watch in self._watches.values())}:
                with suppress(StoreUnavailable):
                    await board.look()
                    if board in waiting:
                        self._adopt(board, waiting[board])
            for watch in list(self._watches.values()):
                if clock() - watch.began >= watch.rules.deadline:
                    watch.job._fail(f"outlived its deadline of {watch.rules.deadline:g} s.")
                    self._let_go(watch)
                elif not watch.ended and watch.board.view.has_ended(watch.job.id):
                    watch.ended = True
                    watch.woken.set()
                elif clock() - watch.renewed >= min(FOLLOWED_FOR, watch.rules.lapse) / 3:
                    self._renew(watch)

    async def _follow(self, watch: Watch) -> None:
        schedules, kind = self._gate.lore.schedules, watch.note["kind"]
        schedule: Schedule = schedules.get(kind) or schedules.add(kind, Schedule())
        chance, seen, tried = random.random(), 0.0, 0.0
        while not watch.job.done:
            view = watch.board.view
            gap = max(5, len(self._watches)) / view.rate
            self._hooked = self._hooked or view.has_webhooks()
            if watch.failures:
                due = tried + self._gate.retry.delay(watch.failures, chance)
            elif not watch.timed and not tried:
                due = 0
            elif not watch.ended and (self._hooked or watch.rules.webhook):
                due = tried + watch.rules.safety_poll
            else:
                due = schedule.next_poll(tried, max(gap, min(view.per, 60) / 600), chance)
            wait = watch.began + due - clock()
            if wait > 0.001 and not watch.woken.is_set():
                with anyio.move_on_after(min(wait, max(TICK, wait / 4))):  # then plan anew
                    await watch.woken.wait()
                continue
            watch.woken.clear()
            told = watch.ended
            watch.alive = await self._poll(watch)
            watch.polled.set()
            tried = clock() - watch.began or 1e-3
            if watch.job.done and watch.alive and watch.timed and not told:
                schedule.ended(seen, tried)
            seen = tried if watch.alive else seen

    async def _poll(self, watch: Watch) -> bool:
        """Polls yield to other calls and leave a few requests free, but not for ever."""

        def prepare(call: Call[Any]) -> None:
            call.last_chance = True
            if call.headroom is not None:
                call.headroom = watch.board.view.headroom

        def send(**how: Any) -> Awaitable[aiohttp.ClientResponse]:
            key = watch.options.get("api_key") or self._key or ""
            url = documents.poll_url(watch.note["poll"].replace("{key}", key), watch.job.id)
            how |= {"timeout": POLL_TIMEOUT, "raise_for_status": False, **watch.options}
            sends = self._gate.lore.job_sends
            return self._send(
                "GET", url, {**how, "in_flight": lambda _: sends.append(clock())}, prepare
            )

        patience = min(watch.board.view.per, 60) / 4
        until = clock() + patience
        try:
            try:
                response = await send(background=True, max_wait=patience)
            except WaitTooLong:
                await asyncio.sleep(until - clock())
                response = await send()
            async with response:
                document = await _document(response)
        except Exception as error:
            return self._poll_failed(watch, type(error).__name__)
        status, job = response.status, watch.job
        if status in (404, 410):
            job._fail(f"has vanished: its poll was answered {status}.", status)
            self._let_go(watch)
            return False
        if status < 300 and self._see(watch, document):
            watch.failures = 0
            return True
        if (
            status < 300
            and isinstance(document, dict)
            and job.document is None
            and watch.failures >= 2
        ):
            job.document, watch.ended = document, True  # it may be running, so its slot must lapse
            job._fail(f"has no {watch.rules.status_field!r} in its document: set status_field.")
            self._let_go(watch)
            return False
        return self._poll_failed(watch, f"status {status}" if status >= 300 else "no job status")

    @staticmethod
    def _poll_failed(watch: Watch, reason: str) -> bool:
        watch.failures += 1
        if watch.failures == 3:
            log.warning("Polls of job %r keep failing (%s), and go on", watch.job.id, reason)
        return False

    async def close(self) -> None:
        try:
            with anyio.move_on_after(FAREWELL):
                if submissions := dict(self._submissions):
                    for task, submission in submissions.items():
                        submission.withdraw(task)
                    await asyncio.wait(submissions)
            # A session too brief to look at the jobs it took over would never free their slots.
            with anyio.move_on_after(2 * TICK):
                for watch in [watch for watch in self._watches.values() if watch.adopted]:
                    await watch.polled.wait()
        finally:
            tasks = [*self._tasks, *filter(None, [self._keeper])]
            for task in tasks:
                task.cancel()
            self._leave_behind()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _leave_behind(self) -> None:
        for watch in self._watches.values():
            self._renew(watch)
            # One that we took over has just been polled, so the next session need not hurry.
            watch.board.follow(watch.job.id, 3 * TICK if watch.adopted else 0)
            message = f"The session of job {watch.job.id!r} was closed: attach to it from another."
            watch.job._stop(SluiceError(message, sent=True))
        if ids := [id for id, watch in self._watches.items() if not (watch.adopted or watch.ended)]:
            log.warning("Closing with jobs still running, whose slots stay held: %r", ids)
        self._watches.clear()


async def _document(response: aiohttp.ClientResponse) -> Any:
    try:
        return await response.json(content_type=None)
    except ValueError:
        return await response.text(errors="replace")
