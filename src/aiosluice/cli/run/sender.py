"""Sending the rows that are left, and giving each the outcome that its call had."""

import asyncio
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import aiohttp
import anyio

from ..._aiohttp import Session
from ..._aiohttp.pending import PendingResponse
from ..._aiohttp.session import request_with
from ..._http import CallOptions
from ..._jobs import Job
from ..._jobs.job import field
from ...errors import JobFailed, NeverFits, QuotaExhausted, RetriesExhausted, SluiceError
from ...providers._base import may_have_run
from ...providers._headers import request_id
from .embedding import Embedding, Texts
from .flights import Flight, Flights, failed_after_work
from .groups import Group
from .jobs import active_job, job_slots
from .lines import REFUSED, SAVED, TODO, UNKNOWN
from .outcomes import judge_reply
from .recipe import Call
from .replies import Reply
from .results import Result

JSON = {"Content-Type": "application/json"}
UNSENT = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
FAILURES = SluiceError, aiohttp.ClientError, TimeoutError
MOST_GROUPED = 5000  # rows in the groups in progress, which bounds the memory of their replies


@dataclass(frozen=True)
class Manner:
    """How the calls are sent."""

    concurrency: int
    background: bool
    poll: str | None
    no_poll: bool


class RowSender:
    def __init__(self, api: Session, flights: Flights, manner: Manner) -> None:
        self._api, self._flights, self._manner = api, flights, manner
        self._results, self._stop = flights.results, flights.stop
        self._has_slots = job_slots(api.provider) is not None
        self._a_job_ended = False
        self._grouped = 0
        self._group_ended = asyncio.Event()

    async def send_all(self, groups: Iterator[Group]) -> None:
        groups = self._guarded(groups)
        with self._flights.interruptible():
            if self._has_slots and not (self._manner.poll or self._manner.no_poll):
                await self._work(islice(groups, 1))  # Its reply shows if the rows are jobs.
            async with anyio.create_task_group() as workers:
                for _ in range(min(self._manner.concurrency, self._results.counts[TODO])):
                    workers.start_soon(self._work, groups)

    def _guarded(self, groups: Iterator[Group]) -> Iterator[Group]:
        """A failure to read the next rows must not cancel the calls in flight."""
        try:
            yield from groups
        except Exception as error:
            self._stop(f"cannot read the next rows: {error!r}")

    async def _work(self, groups: Iterator[Group]) -> None:
        """Send one group after another. This is cheaper than a task for each."""
        with anyio.CancelScope() as scope:
            while await self._has_room() and (group := next(groups, None)):
                rows = len(group.calls) if group.grouping else 0
                self._grouped += rows
                try:
                    await self._send(group, scope)
                except (OSError, sqlite3.Error) as error:
                    self._flights.stop_for(error)
                except Exception as error:
                    self._stop(f"{group.calls[0].custom_id}: {error!r}")
                finally:
                    if rows:
                        self._grouped -= rows
                        self._group_ended.set()

    async def _has_room(self) -> bool:
        """Wait until another group may begin. False if the run has stopped."""
        while self._grouped >= MOST_GROUPED:
            self._group_ended.clear()
            await self._group_ended.wait()
        return not self._flights.stopped

    async def _send(self, group: Group, scope: anyio.CancelScope) -> None:
        """Send one call, and then others for the rows that it left behind or unanswered."""
        events, pending = self._flights.events, [(group, False)]
        while pending and not self._flights.stopped:
            group, is_repeat = pending.pop()
            if group.grouping and len(group.calls) > group.grouping.size:
                pending += [(part, is_repeat) for part in reversed(group.smaller(group.calls))]
                continue
            events["asked alone"] += is_repeat and not group.grouping
            missing: Sequence[Call] = ()
            with Flight(self._flights, group, scope) as flight:
                if self._manner.poll:
                    await self._run_job(flight, self._manner.poll)
                else:
                    missing = await self._exchange(flight)
            if left := group.calls[len(flight.group.calls) :]:
                pending.append((Group(left, group.grouping), is_repeat))
            await self._flights.written()
            if missing:
                self._results.mark(missing, sent=False)
                events["asked again"] += 0 if is_repeat else len(missing)
                pending += [(part, True) for part in reversed(flight.group.smaller(missing))]

    def _request(self, flight: Flight) -> PendingResponse:
        group, call = flight.group, flight.group.calls[0]
        options = CallOptions(background=self._manner.background, in_flight=flight.in_flight)
        if isinstance(group.grouping, Embedding):

            def keep(count: int) -> None:
                if count < len(group.calls):
                    flight.group = Group(group.calls[:count], group.grouping)

            texts = Texts(json.loads(group.body or b""), keep)
            options = replace(options, group=texts)
            first = texts.document(texts.candidates()[:1])
            return request_with(self._api, "POST", call.url, options, json=first)
        headers = JSON if group.body else None
        return request_with(
            self._api, call.method, call.url, options, data=group.body, headers=headers
        )

    async def _exchange(self, flight: Flight) -> Sequence[Call]:
        """Give the rows to ask again."""
        call = flight.group.calls[0]
        try:
            async with self._request(flight) as response:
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

    async def _run_job(self, flight: Flight, poll: str) -> None:
        call = flight.group.calls[0]
        known = self._results.jobs.get(call.row)
        job = await (self._api.attach(known.id, poll=poll) if known else self._submit(flight, poll))
        if job is None:
            return
        flight.wait_again()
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
            self._flights.save([Result(call, UNKNOWN, Reply.of(error.document), reason, job_id)])
            self._a_job_ended |= has_ended
        else:
            self._a_job_ended = True

    async def _submit(self, flight: Flight, poll: str) -> Job | None:
        call = flight.group.calls[0]
        try:
            job = await self._api.submit(
                call.url,
                poll=poll,
                data=call.body,
                headers=JSON,
                background=self._manner.background,
                in_flight=flight.in_flight,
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

    def _answered(self, flight: Flight, reply: Reply, state: int, why: str) -> Sequence[Call]:
        """Give the rows to ask again."""
        status, calls, grouping = reply.status, flight.group.calls, flight.group.grouping
        if state == SAVED and grouping:
            answered, missing = flight.group.share_out(reply)
            self._flights.save([Result(call, SAVED, share) for call, share in answered])
            return missing
        if state == SAVED:
            self._save(flight, SAVED, reply)
            return ()
        if state == REFUSED and flight.failed:
            state, why = UNKNOWN, "after an attempt that may have run"
        if state == REFUSED and grouping and grouping.may_pass_if_smaller(reply):
            return calls
        # A 403 may be about one row or one model, so it stops only a run that has saved nothing.
        if status in (401, 402) or (status == 403 and not self._results.counts[SAVED]):
            self._stop(f"the server answered {status}. Check AIOSLUICE_API_KEY and its credit.")
        shown = reply.text if reply.is_text else "(not text)"
        reason = f"HTTP {status} {why}: {shown}" if why else f"HTTP {status} {shown}"
        self._save(flight, state, reply, reason)
        return ()

    def _failed(self, flight: Flight, error: Exception) -> None:
        unknown, reply = flight.may_have_run, None
        if isinstance(error, RetriesExhausted | QuotaExhausted) and error.status:
            reply = Reply(error.status, error.request_id, error.body.encode(), error.body)
        match error:
            case NeverFits():
                pass
            case RetriesExhausted(sent=True):
                dropped = not error.status and not isinstance(error.__cause__, UNSENT)
                unknown |= dropped or failed_after_work(error.status)
            case SluiceError() | aiohttp.ClientConnectorError():
                self._stop(str(error))  # The next row would fare no better.
            case _:
                unknown = True
        self._save(flight, UNKNOWN if unknown else REFUSED, reply, str(error) or "timed out")

    def _abandoned(self, flight: Flight) -> None:
        if flight.is_on_wire:
            self._save(flight, UNKNOWN, None, "abandoned in flight")
        elif flight.may_have_run:
            self._save(flight, UNKNOWN, None, "stopped after an attempt that may have run")

    def _save(self, flight: Flight, state: int, reply: Reply | None, reason: str = "") -> None:
        """Give all the rows of a call the same outcome. Only the first keeps the reply."""
        first, *others = flight.group.calls
        self._flights.save(
            [Result(first, state, reply, reason), *(Result(c, state, None, reason) for c in others)]
        )
