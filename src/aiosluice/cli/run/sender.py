"""Sending the rows that are left, and stopping without losing what is paid for."""

import asyncio
import json
import shutil
import signal
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import takewhile
from typing import Any

import aiohttp
import anyio

from ...bulk import bulk
from ...errors import NeverFits, QuotaExhausted, RetriesExhausted, SluiceError
from ...providers.headers import request_id
from ...session import Session
from .inputs import Call, Calls
from .messages import say
from .results import REFUSED, SAVED, TODO, UNKNOWN, Results

JSON = {"Content-Type": "application/json"}
MAY_HAVE_RUN = (500, 502, 504)
MOST_UNKNOWN = 100  # in a row; each may be billed for nothing
PATIENCE = 5  # seconds to keep trying a server that has never answered
SPARE = 2_000_000  # bytes; room for the journal's log to grow


class _Stopped(Exception):
    """Holds back an attempt that was admitted as the run stopped."""


class Sender:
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
        scope = anyio.CancelScope()

        def in_flight(leaving: bool) -> None:
            if leaving and self.stopped:
                raise _Stopped
            self._results.mark(call.row, leaving)
            if leaving:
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
        options = {"headers": headers, "background": self._background, "in_flight": in_flight}
        try:
            async with self._api.request(call.method, call.url, data=body, **options) as response:
                text = (await response.read()).decode(errors="replace")
        except (SluiceError, aiohttp.ClientError, TimeoutError) as error:
            self._failed(call, error)
        except BaseException:
            if call.row in self._flying:
                self._save(call, UNKNOWN, None, "abandoned in flight")
            raise
        else:
            self._answered(call, response, text)

    def _answered(self, call: Call, response: aiohttp.ClientResponse, text: str) -> None:
        status = response.status
        state = SAVED if status < 300 else UNKNOWN if status in MAY_HAVE_RUN else REFUSED
        # A 403 may be about one row or one model, so it stops only a run that has saved nothing.
        if status in (401, 402) or (status == 403 and not self._results.counts[SAVED]):
            self._stop(f"the server answered {status}. Check AIOSLUICE_API_KEY and its credit.")
        reason = "" if state == SAVED else f"HTTP {status} {text}"
        self._save(call, state, _response(status, request_id(response.headers), text), reason)

    def _failed(self, call: Call, error: Exception) -> None:
        state, response = REFUSED, None
        if isinstance(error, RetriesExhausted | QuotaExhausted) and error.status:
            response = _response(error.status, error.request_id, error.body)
        match error:
            case NeverFits() | RetriesExhausted(sent=True):
                pass
            case SluiceError() | aiohttp.ClientConnectorError():
                self._stop(str(error))  # The next row would fare no better.
            case _:
                state = UNKNOWN
        self._save(call, state, response, str(error) or "timed out")

    def _save(self, call: Call, state: int, response: Any, reason: str) -> None:
        size = self._results.save(call, state, response, reason)
        self._unknown_in_a_row = self._unknown_in_a_row + 1 if state == UNKNOWN else 0
        if self._unknown_in_a_row == MOST_UNKNOWN:
            self._stop(f"{MOST_UNKNOWN} calls in a row got no usable answer.")
        # Stop while there is still room for the answers on their way.
        if shutil.disk_usage(self._results.path).free < SPARE + 2 * size * len(self._flying):
            self._stop(f"the disk that holds {self._results.path} is nearly full.")


def _response(status: int, request_id: str | None, text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = text
    return {"status_code": status, "request_id": request_id, "body": body}
