"""Sending the rows that are left."""

import asyncio
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import anyio

from ..._aiohttp import Session
from ..._aiohttp.body import Body
from ..._aiohttp.pending import PendingResponse
from ..._aiohttp.session import request_with
from ..._http import CallOptions
from ...errors import NeverFits
from ...providers._headers import request_id
from . import endings
from .embedding import Embedding, Texts
from .flights import Flight, Flights
from .groups import RowGroup
from .jobs import job_slots, plain_job
from .lines import SAVED, TODO
from .options import Options
from .outcomes import judge_reply
from .polling import JobRunner
from .recipe import RowCall
from .replies import RawReply

MOST_GROUPED = 5000  # rows in the groups in progress, which bounds the memory of their replies


class RowSender:
    def __init__(self, api: Session, flights: Flights, given: Options) -> None:
        self._api, self._flights, self._given = api, flights, given
        self._results, self._stop = flights.results, flights.stop
        self._jobs = JobRunner(api, given.poll, given.background) if given.poll else None
        self._grouped = 0
        self._group_ended = asyncio.Event()

    async def send_all(self, groups: Iterator[RowGroup]) -> None:
        groups = self._guarded(groups)
        with self._flights.interruptible():
            if job_slots(self._api.provider) and not (self._jobs or self._given.no_poll):
                await self._work(islice(groups, 1))  # Its reply shows if the rows are jobs.
            async with anyio.create_task_group() as workers:
                for _ in range(min(self._given.concurrency, self._results.counts[TODO])):
                    workers.start_soon(self._work, groups)

    def _guarded(self, groups: Iterator[RowGroup]) -> Iterator[RowGroup]:
        """A failure to read the next rows must not cancel the calls in flight."""
        try:
            yield from groups
        except Exception as error:
            self._stop(f"cannot read the next rows: {error!r}")

    async def _work(self, groups: Iterator[RowGroup]) -> None:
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

    async def _send(self, group: RowGroup, scope: anyio.CancelScope) -> None:
        """Send one call, and then others for the rows that it left behind or unanswered."""
        events, pending = self._flights.events, [(group, False)]
        while pending and not self._flights.stopped:
            group, is_repeat = pending.pop()
            if group.grouping and len(group.calls) > group.grouping.size:
                pending += [(part, is_repeat) for part in reversed(group.smaller(group.calls))]
                continue
            events["asked alone"] += is_repeat and not group.grouping
            missing: Sequence[RowCall] = ()
            with Flight(self._flights, group, scope) as flight:
                if self._jobs:
                    await self._jobs.run(flight)
                else:
                    missing = await self._exchange(flight)
            if left := group.calls[len(flight.group.calls) :]:
                pending.append((RowGroup(left, group.grouping), is_repeat))
            await self._flights.written()
            if missing:
                self._results.journal.note_unsent(missing)
                events["asked again"] += 0 if is_repeat else len(missing)
                pending += [(part, True) for part in reversed(flight.group.smaller(missing))]

    def _request(self, flight: Flight) -> PendingResponse:
        group, call = flight.group, flight.group.calls[0]
        options = CallOptions(background=self._given.background, in_flight=flight.in_flight)
        if isinstance(group.grouping, Embedding):

            def keep(count: int) -> None:
                if count < len(group.calls):
                    flight.group = RowGroup(group.calls[:count], group.grouping)

            texts = Texts(json.loads(group.body or b""), keep)
            options = replace(options, group=texts)
            first = texts.document(texts.candidates()[:1])
            return request_with(self._api, "POST", call.url, options, json=first)
        data = Body(group.body) if group.body else None
        return request_with(self._api, call.method, call.url, options, data=data)

    async def _exchange(self, flight: Flight) -> Sequence[RowCall]:
        """Give the rows to ask again."""
        call = flight.group.calls[0]
        try:
            async with self._request(flight) as response:
                data, text = await response.read(), await response.text(errors="replace")
        except endings.FAILURES as error:
            if isinstance(error, NeverFits) and flight.group.grouping and not flight.may_have_run:
                return flight.group.calls
            endings.failed(flight, error)
            return ()
        except BaseException:
            endings.abandoned(flight)
            raise
        reply = RawReply(response.status, request_id(response.headers), data, text)
        state, why = judge_reply(call.method, response, reply)
        may_be_job = state == SAVED and call.method == "POST" and not self._given.no_poll
        if may_be_job and (job_id := plain_job(reply, self._api.provider)):
            path = call.url.partition("?")[0]
            self._stop(
                "the replies are jobs that have only begun. Add --poll with the path of a job, as "
                f"in --poll '{path}/{{id}}', or --no-poll to save such replies."
            )
            self._results.note_job(call, job_id, reply)
            return ()
        return endings.answered(flight, reply, state, why)
