"""Sending the rows that are left, and stopping without losing what is paid for."""

import asyncio
import shutil
import signal
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice, takewhile

import aiohttp
import anyio

from ..._aiohttp import Session
from ..._core.events import Event
from ..._jobs import Job
from ..._jobs.job import field
from ...bulk import bulk
from ...errors import JobFailed, NeverFits, QuotaExhausted, RetriesExhausted, SluiceError
from ...providers._base import may_have_run
from ...providers._headers import request_id
from .groups import Group
from .jobs import active_job, job_slots
from .lines import REFUSED, SAVED, UNKNOWN
from .messages import say
from .outcomes import judge_reply
from .recipe import Call
from .replies import Reply
from .results import Result, Results

JSON = {"Content-Type": "application/json"}
OVERLOADED = 529  # It is retried where a preset knows that it means no work was done.
UNSENT = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
FAILURES = SluiceError, aiohttp.ClientError, TimeoutError
ABOUT_THE_BODY = (400, 413, 422, 451)  # One row, or the size of a group, may be the cause.
MOST_UNKNOWN = 100  # in a row; each may be billed for nothing
PATIENCE = 5  # seconds to keep trying a server that has never answered
SPARE = 2_000_000  # bytes; room for the journal's log to grow


class _Stopped(Exception):
    """Holds back an attempt that was admitted as the run stopped."""


@dataclass(slots=True, eq=False)
class _Flight:
    """One call, and what its earlier requests may have done, which its last does not show."""

    group: Group
    scope: anyio.CancelScope
    failed: bool = False  # One drew a 5xx that may have come after the work.
    redirected: bool = False  # One was redirected, perhaps to the result of the work.

    @property
    def may_have_run(self) -> bool:
        return self.failed or self.redirected


_flight = ContextVar[_Flight]("flight")


def note_event(events: Counter[str], event: Event) -> None:
    """The session's hook. A retry is reported in the task of the call that it belongs to."""
    events["no reply" if event.kind == "retried" and not event.status else event.kind] += 1
    if event.kind == "retried" and _failed_after_work(event.status):
        _flight.get().failed = True


def _failed_after_work(status: int | None) -> bool:
    return status is not None and may_have_run(status) and status != OVERLOADED


@dataclass(frozen=True)
class Manner:
    """How the calls are sent."""

    concurrency: int
    background: bool
    poll: str | None
    no_poll: bool


class RowSender:
    def __init__(self, api: Session, results: Results, events: Counter[str], manner: Manner):
        self._api, self._results, self._events, self._manner = api, results, events, manner
        self.stopped: str | None = None  # why
        self._flying: set[_Flight] = set()  # on the wire, which a stop lets finish
        self._waiting: set[anyio.CancelScope] = set()  # the others, which it cancels
        self._started = time.monotonic()
        self._everything = anyio.CancelScope()
        self._interrupted_at: float | None = None
        self._unknown_in_a_row = 0
        self._has_slots = job_slots(api.provider) is not None
        self._a_job_ended = False

    async def send_all(self, groups: Iterator[Group]) -> None:
        manner, groups = self._manner, takewhile(lambda _: not self.stopped, groups)
        soon = asyncio.get_running_loop().call_soon_threadsafe
        with ExitStack() as stack, self._everything:
            for number in (signal.SIGINT, signal.SIGTERM):  # The loop's own handlers are Unix only.
                before = signal.signal(number, lambda *_: soon(self._interrupt))
                stack.callback(signal.signal, number, before)
            if self._has_slots and not (manner.poll or manner.no_poll):
                await self._send_each(islice(groups, 1))  # Its reply shows if the rows are jobs.
            await self._send_each(groups)

    async def _send_each(self, groups: Iterable[Group]) -> None:
        async with bulk(self._send, groups, concurrency=self._manner.concurrency) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome.error, OSError | sqlite3.Error):
                    self._stop(f"cannot write {self._results.files.record}: {outcome.error}")
                elif outcome.error:
                    self._stop(f"{outcome.item.calls[0].custom_id}: {outcome.error!r}")

    def _interrupt(self) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._stop("interrupted.")
            say(f"Saving the {len(self._flying):,} calls in flight. Ctrl-C again abandons them.")
        # `timeout` and other launchers pass on a signal that we also get directly.
        elif time.monotonic() - self._interrupted_at > 0.1:
            self._everything.cancel()

    def _stop(self, why: str) -> None:
        if not self.stopped:
            self.stopped = why
            for scope in self._waiting:
                scope.cancel()

    async def _send(self, group: Group, is_first_try: bool = True) -> None:
        """Send one call, and then smaller ones for the rows that it left unanswered."""
        if self.stopped:
            return
        missing: Sequence[Call] = ()
        with self._tracked(group) as flight:
            if self._manner.poll:
                await self._run_job(flight, self._manner.poll)
            else:
                missing = await self._exchange(flight)
        if missing:
            self._results.mark(missing, sent=False)
            self._events["asked again"] += len(missing) if is_first_try else 0
            for part in group.smaller(missing):
                self._events["asked alone"] += len(part.calls) == 1
                await self._send(part, is_first_try=False)

    @contextmanager
    def _tracked(self, group: Group) -> Iterator[_Flight]:
        flight = _Flight(group, anyio.CancelScope())
        _flight.set(flight)
        self._waiting.add(flight.scope)
        try:
            with flight.scope, suppress(_Stopped):
                yield flight
        finally:
            self._waiting.discard(flight.scope)
            self._flying.discard(flight)

    def _watcher(self, flight: _Flight) -> Callable[[bool], None]:
        def in_flight(leaving: bool) -> None:
            if leaving and self.stopped:
                raise _Stopped
            self._results.mark(flight.group.calls, leaving or flight.may_have_run)
            if leaving:
                flight.redirected |= flight in self._flying
                self._waiting.discard(flight.scope)
                self._flying.add(flight)
                return
            never_reached = self._events["no reply"] == self._events["admitted"]
            if never_reached and time.monotonic() - self._started > PATIENCE:
                self._stop("the server has not answered once. Check --base-url.")
            self._back_to_waiting(flight)

        return in_flight

    def _back_to_waiting(self, flight: _Flight) -> None:
        self._flying.discard(flight)
        self._waiting.add(flight.scope)
        if self.stopped:
            flight.scope.cancel()

    async def _exchange(self, flight: _Flight) -> Sequence[Call]:
        """Give the rows to ask again."""
        call, body = flight.group.calls[0], flight.group.body
        try:
            async with self._api.request(
                call.method,
                call.url,
                data=body,
                headers=JSON if body else None,
                background=self._manner.background,
                in_flight=self._watcher(flight),
            ) as response:
                data, text = await response.read(), await response.text(errors="replace")
        except FAILURES as error:
            if isinstance(error, NeverFits) and flight.group.grouping and not flight.may_have_run:
                return flight.group.calls
            self._failed(flight, error)
            return ()
        except BaseException:
            self._abandoned(flight)
            raise
        reply = Reply(response.status, request_id(response.headers), data, text)
        state, why = judge_reply(call.method, response, reply)
        if state == SAVED and (job_id := self._unfollowed_job(call, reply)):
            path = call.url.partition("?")[0]
            self._stop(
                "the replies are jobs that have only begun. Add --poll with the path of a job, as "
                f"in --poll '{path}/{{id}}', or --no-poll to save such replies."
            )
            self._results.note_job(call, job_id, reply)
            return ()
        return self._answered(flight, reply, state, why)

    def _unfollowed_job(self, call: Call, reply: Reply) -> str | None:
        """An order may be "pending" too, so it takes a 202, or a service that is known for jobs."""
        if call.method == "POST" and (self._has_slots or reply.status == 202):
            return (
                None
                if self._manner.no_poll
                else active_job(reply.document, self._api.provider.jobs)
            )
        return None

    async def _run_job(self, flight: _Flight, poll: str) -> None:
        call = flight.group.calls[0]
        known = self._results.jobs.get(call.row)
        job = await (self._api.attach(known.id, poll=poll) if known else self._submit(flight, poll))
        if job is None:
            return
        self._back_to_waiting(flight)
        try:
            self._save(flight, SAVED, Reply.of(await job.result()))
        except JobFailed as error:
            # Unless the server said that it failed, it may yet be found, which costs nothing.
            rules = self._api.provider.jobs
            status = field(error.document, rules.status_field)
            has_ended = status is not None and not active_job(error.document, rules)
            reason = error.args[0].removesuffix(" See the error's `document`.")
            if not (has_ended or known or self._a_job_ended):
                self._stop(f"{reason} Check --poll and --status-field.")
            job_id = None if has_ended else job.id
            self._write([Result(call, UNKNOWN, Reply.of(error.document), reason, job_id)])
            self._a_job_ended |= has_ended
        else:
            self._a_job_ended = True

    async def _submit(self, flight: _Flight, poll: str) -> Job | None:
        call = flight.group.calls[0]
        try:
            job = await self._api.submit(
                call.url,
                poll=poll,
                data=call.body,
                headers=JSON,
                background=self._manner.background,
                in_flight=self._watcher(flight),
            )
        except JobFailed as error:
            status = error.status or 0
            if status < 300:
                id_field = self._api.provider.jobs.id_field
                self._stop(f"a reply has no {id_field!r}. Check --path and --id-field.")
            state = UNKNOWN if status < 300 or may_have_run(status) else REFUSED
            self._answered(flight, Reply.of(error.document, status), state, "")
        except FAILURES as error:
            self._failed(flight, error)
        except BaseException:
            self._abandoned(flight)
            raise
        else:
            self._results.note_job(call, job.id, Reply.of(job.document))
            return job
        return None

    def _answered(self, flight: _Flight, reply: Reply, state: int, why: str) -> Sequence[Call]:
        """Give the rows to ask again."""
        status, calls, grouping = reply.status, flight.group.calls, flight.group.grouping
        if state == SAVED and grouping:
            parts = list(zip(calls, grouping.split(reply.document, len(calls)), strict=True))
            shares = [(c, reply.share(part, len(calls))) for c, part in parts if part is not None]
            self._write([Result(call, SAVED, share) for call, share in shares])
            return [call for call, part in parts if part is None]
        if state == SAVED:
            self._save(flight, SAVED, reply)
            return ()
        if state == REFUSED and flight.failed:
            state, why = UNKNOWN, "after an attempt that may have run"
        if state == REFUSED and grouping and status in ABOUT_THE_BODY:
            return calls
        # A 403 may be about one row or one model, so it stops only a run that has saved nothing.
        if status in (401, 402) or (status == 403 and not self._results.counts[SAVED]):
            self._stop(f"the server answered {status}. Check AIOSLUICE_API_KEY and its credit.")
        shown = reply.text if reply.is_text else "(not text)"
        reason = f"HTTP {status} {why}: {shown}" if why else f"HTTP {status} {shown}"
        self._save(flight, state, reply, reason)
        return ()

    def _failed(self, flight: _Flight, error: Exception) -> None:
        unknown, reply = flight.may_have_run, None
        if isinstance(error, RetriesExhausted | QuotaExhausted) and error.status:
            reply = Reply(error.status, error.request_id, error.body.encode(), error.body)
        match error:
            case NeverFits():
                pass
            case RetriesExhausted(sent=True):
                dropped = not error.status and not isinstance(error.__cause__, UNSENT)
                unknown |= dropped or _failed_after_work(error.status)
            case SluiceError() | aiohttp.ClientConnectorError():
                self._stop(str(error))  # The next row would fare no better.
            case _:
                unknown = True
        self._save(flight, UNKNOWN if unknown else REFUSED, reply, str(error) or "timed out")

    def _abandoned(self, flight: _Flight) -> None:
        if flight in self._flying:
            self._save(flight, UNKNOWN, None, "abandoned in flight")
        elif flight.may_have_run:
            self._save(flight, UNKNOWN, None, "stopped after an attempt that may have run")

    def _save(self, flight: _Flight, state: int, reply: Reply | None, reason: str = "") -> None:
        """Give all the rows of a call the same outcome. Only the first keeps the reply."""
        first, *others = flight.group.calls
        self._write(
            [Result(first, state, reply, reason), *(Result(c, state, None, reason) for c in others)]
        )

    def _write(self, results: Sequence[Result]) -> None:
        if not results:
            return
        size, record = self._results.save(results), self._results.files.record
        self._unknown_in_a_row = self._unknown_in_a_row + 1 if results[0].state == UNKNOWN else 0
        if self._unknown_in_a_row == MOST_UNKNOWN:
            self._stop(f"{MOST_UNKNOWN} calls in a row got no usable answer.")
        # Stop while there is still room for the answers on their way.
        if shutil.disk_usage(record).free < SPARE + 2 * size * len(self._flying):
            self._stop(f"the disk that holds {record} is nearly full.")
