"""Sending the rows that are left, and stopping without losing what is paid for."""

import asyncio
import shutil
import signal
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile

import aiohttp
import anyio

from ..._aiohttp import Session
from ..._core.events import Event
from ...bulk import bulk
from ...errors import NeverFits, QuotaExhausted, RetriesExhausted, SluiceError
from ...providers._base import may_have_run
from ...providers._headers import request_id
from .inputs import Call, Calls
from .messages import say
from .outcomes import judge_reply
from .replies import Reply
from .results import REFUSED, SAVED, TODO, UNKNOWN, Results

JSON = {"Content-Type": "application/json"}
OVERLOADED = 529  # It is retried where a preset knows that it means no work was done.
UNSENT = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
MOST_UNKNOWN = 100  # in a row; each may be billed for nothing
PATIENCE = 5  # seconds to keep trying a server that has never answered
SPARE = 2_000_000  # bytes; room for the journal's log to grow


class _Stopped(Exception):
    """Holds back an attempt that was admitted as the run stopped."""


@dataclass(slots=True)
class _Earlier:
    """What a row's earlier requests in this run may have done, which its last does not show."""

    failed: bool = False  # One drew a 5xx that may have come after the work.
    redirected: bool = False  # One was redirected, perhaps to the result of the work.

    @property
    def may_have_run(self) -> bool:
        return self.failed or self.redirected


_earlier = ContextVar[_Earlier]("earlier")


def note_event(events: Counter[str], event: Event) -> None:
    """The session's hook. A retry is reported in the task of the row that it belongs to."""
    events["no reply" if event.kind == "retried" and not event.status else event.kind] += 1
    if event.kind == "retried" and _failed_after_work(event.status):
        _earlier.get().failed = True


def _failed_after_work(status: int | None) -> bool:
    return status is not None and may_have_run(status) and status != OVERLOADED


class RowSender:
    def __init__(self, api: Session, results: Results, events: Counter[str], background: bool):
        self._api, self._results, self._events, self._background = api, results, events, background
        self.stopped: str | None = None  # why
        self._flying: set[int] = set()  # rows on the wire, which a stop lets finish
        self._waiting: set[anyio.CancelScope] = set()  # the others, which it cancels
        self._started = time.monotonic()
        self._everything = anyio.CancelScope()
        self._interrupted_at: float | None = None
        self._unknown_in_a_row = 0

    async def send_all(self, calls: Calls, concurrency: int) -> None:
        left = (call for call in calls if self._results.states[call.row] == TODO)
        source = takewhile(lambda _: not self.stopped, left)
        soon = asyncio.get_running_loop().call_soon_threadsafe
        with ExitStack() as stack, self._everything:
            for number in (signal.SIGINT, signal.SIGTERM):  # The loop's own handlers are Unix only.
                before = signal.signal(number, lambda *_: soon(self._interrupt))
                stack.callback(signal.signal, number, before)
            async with bulk(self._send, source, concurrency=concurrency) as outcomes:
                async for outcome in outcomes:
                    if isinstance(outcome.error, OSError | sqlite3.Error):
                        self._stop(f"cannot write {self._results.path}: {outcome.error}")
                    elif outcome.error:
                        self._stop(f"{outcome.item.custom_id}: {outcome.error!r}")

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

    async def _send(self, call: Call) -> None:
        if self.stopped:
            return
        scope, earlier = anyio.CancelScope(), _Earlier()
        _earlier.set(earlier)

        def in_flight(leaving: bool) -> None:
            if leaving and self.stopped:
                raise _Stopped
            self._results.mark(call.row, leaving or earlier.may_have_run)
            if leaving:
                earlier.redirected |= call.row in self._flying
                self._waiting.discard(scope)
                self._flying.add(call.row)
            else:
                self._flying.discard(call.row)
                self._waiting.add(scope)
                never_reached = self._events["no reply"] == self._events["admitted"]
                if never_reached and time.monotonic() - self._started > PATIENCE:
                    self._stop("the server has not answered once. Check --base-url.")
                if self.stopped:
                    scope.cancel()

        self._waiting.add(scope)
        try:
            with scope, suppress(_Stopped):
                await self._exchange(call, in_flight)
        finally:
            self._waiting.discard(scope)
            self._flying.discard(call.row)

    async def _exchange(self, call: Call, in_flight: Callable[[bool], None]) -> None:
        body, headers = call.body, JSON if call.body else None
        try:
            async with self._api.request(
                call.method,
                call.url,
                data=body,
                headers=headers,
                background=self._background,
                in_flight=in_flight,
            ) as response:
                data, text = await response.read(), await response.text(errors="replace")
        except (SluiceError, aiohttp.ClientError, TimeoutError) as error:
            self._failed(call, error)
        except BaseException:
            if call.row in self._flying:
                self._save(call, UNKNOWN, None, "abandoned in flight")
            elif _earlier.get().may_have_run:
                self._save(call, UNKNOWN, None, "stopped after an attempt that may have run")
            raise
        else:
            reply = Reply(response.status, request_id(response.headers), data, text)
            self._answered(call, reply, *judge_reply(call.method, response, reply))

    def _answered(self, call: Call, reply: Reply, state: int, why: str) -> None:
        status = reply.status
        if state == REFUSED and _earlier.get().failed:
            state, why = UNKNOWN, "after an attempt that may have run"
        # A 403 may be about one row or one model, so it stops only a run that has saved nothing.
        if status in (401, 402) or (status == 403 and not self._results.counts[SAVED]):
            self._stop(f"the server answered {status}. Check AIOSLUICE_API_KEY and its credit.")
        shown = reply.text if reply.is_text else "(not text)"
        reason = f"HTTP {status} {why}: {shown}" if why else f"HTTP {status} {shown}"
        self._save(call, state, reply, reason)

    def _failed(self, call: Call, error: Exception) -> None:
        unknown, reply = _earlier.get().may_have_run, None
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
        self._save(call, UNKNOWN if unknown else REFUSED, reply, str(error) or "timed out")

    def _save(self, call: Call, state: int, reply: Reply | None, reason: str) -> None:
        size = self._results.save(call, state, reply, reason)
        self._unknown_in_a_row = self._unknown_in_a_row + 1 if state == UNKNOWN else 0
        if self._unknown_in_a_row == MOST_UNKNOWN:
            self._stop(f"{MOST_UNKNOWN} calls in a row got no usable answer.")
        # Stop while there is still room for the answers on their way.
        if shutil.disk_usage(self._results.path).free < SPARE + 2 * size * len(self._flying):
            self._stop(f"the disk that holds {self._results.path} is nearly full.")
