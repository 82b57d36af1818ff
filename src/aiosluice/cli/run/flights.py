"""Which calls are on the wire, and stopping without losing what is paid for."""

import asyncio
import shutil
import signal
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import anyio

from ..._core.events import Event
from ...providers._replies import OVERLOADED, may_have_run
from .groups import RowGroup
from .lines import UNKNOWN
from .messages import say
from .results import Result, Results

MOST_UNKNOWN = 100  # in a row; each may be billed for nothing
PATIENCE = 5  # seconds to keep trying a server that has never answered
SPARE = 2_000_000  # bytes; room for the journal's log to grow


class _Stopped(Exception):
    """Holds back an attempt that was admitted as the run stopped."""


class Flight:
    """One call, over all its attempts. A stop cancels its scope, unless it is on the wire."""

    __slots__ = ("_scope", "all", "failed", "group", "redirected")

    def __init__(self, flights: "Flights", group: RowGroup, scope: anyio.CancelScope) -> None:
        self.all, self.group, self._scope = flights, group, scope
        # What its earlier requests may have done, which its last does not show.
        self.failed = False  # One drew a 5xx that may have come after the work.
        self.redirected = False  # One was redirected, perhaps to the result of the work.

    @property
    def may_have_run(self) -> bool:
        return self.failed or self.redirected

    @property
    def is_on_wire(self) -> bool:
        return self in self.all.flying

    def __enter__(self) -> "Flight":
        _flight.set(self)
        self.all.waiting.add(self)
        return self

    def __exit__(self, kind: object, *_: object) -> bool:
        self.all.waiting.discard(self)
        self.all.flying.discard(self)
        return kind is _Stopped

    def cancel(self) -> None:
        self._scope.cancel()

    def in_flight(self, leaving: bool) -> None:
        """For the session to call just before an attempt leaves, and when the call waits again."""
        flights = self.all
        if leaving and flights.stopped:
            raise _Stopped
        if leaving or self.may_have_run:
            flights.results.journal.note_sent(self.group.calls)
        else:
            flights.results.journal.note_unsent(self.group.calls)
        if leaving:
            self.redirected |= self.is_on_wire
            flights.waiting.discard(self)
            flights.flying.add(self)
        else:
            flights.check_reached()
            self.wait_again()

    def wait_again(self) -> None:
        self.all.flying.discard(self)
        self.all.waiting.add(self)
        if self.all.stopped:
            self.cancel()


_flight = ContextVar[Flight]("flight")


def note_event(events: Counter[str], event: Event) -> None:
    """The session's hook. A retry is reported in the task of the call that it belongs to."""
    events["no reply" if event.kind == "retried" and not event.status else event.kind] += 1
    if event.kind == "retried" and failed_after_work(event.status):
        _flight.get().failed = True


def failed_after_work(status: int | None) -> bool:
    return status is not None and may_have_run(status) and status != OVERLOADED


class Flights:
    def __init__(self, results: Results, events: Counter[str]) -> None:
        self.results, self.events = results, events
        self.stopped: str | None = None  # why
        self.flying: set[Flight] = set()  # on the wire, which a stop lets finish
        self.waiting: set[Flight] = set()  # the others, which it cancels
        self._started = time.monotonic()
        self._everything = anyio.CancelScope()
        self._interrupted_at: float | None = None
        self._unknown_in_a_row = 0
        self._unwritten: list[Result] = []
        self._calls_unwritten = 0

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        soon = asyncio.get_running_loop().call_soon_threadsafe
        with ExitStack() as stack, self._everything:
            for number in (signal.SIGINT, signal.SIGTERM):  # The loop's own handlers are Unix only.
                before = signal.signal(number, lambda *_: soon(self._interrupt))
                stack.callback(signal.signal, number, before)
            stack.callback(self._write)
            yield

    def _interrupt(self) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self.stop("interrupted.")
            say(f"Saving the {len(self.flying):,} calls in flight. Ctrl-C again abandons them.")
        # `timeout` and other launchers pass on a signal that we also get directly.
        elif time.monotonic() - self._interrupted_at > 0.1:
            self._everything.cancel()

    def stop(self, why: str) -> None:
        if not self.stopped:
            self.stopped = why
            for flight in self.waiting:
                flight.cancel()

    def check_reached(self) -> None:
        never_reached = self.events["no reply"] == self.events["admitted"]
        if never_reached and time.monotonic() - self._started > PATIENCE:
            self.stop("the server has not answered once. Check --base-url.")

    def stop_for(self, error: OSError | sqlite3.Error) -> None:
        self.stop(f"cannot write {self.results.files.record}: {error}")

    def save(self, results: Sequence[Result]) -> None:
        """Take the outcomes of one call's rows. `written` must follow."""
        if results:
            self._unwritten += results
            self._calls_unwritten += 1
            is_unknown = results[0].state == UNKNOWN
            self._unknown_in_a_row = self._unknown_in_a_row + 1 if is_unknown else 0
            if self._unknown_in_a_row == MOST_UNKNOWN:
                self.stop(f"{MOST_UNKNOWN} calls in a row got no usable answer.")

    async def written(self) -> None:
        """Replies that arrive in the same turn of the loop share a write, unless to groups."""
        if len(self._unwritten) == self._calls_unwritten:
            await asyncio.sleep(0)
        self._write()

    def _write(self) -> None:
        results, calls = self._unwritten, self._calls_unwritten
        if not results:
            return
        self._unwritten, self._calls_unwritten = [], 0
        try:
            size, record = self.results.save(results), self.results.files.record
            # Stop while there is still room for the answers on their way, and the journal's copy.
            if shutil.disk_usage(record).free < SPARE + 2 * size * (1 + len(self.flying) / calls):
                self.stop(f"the disk that holds {record} is nearly full.")
        except (OSError, sqlite3.Error) as error:
            self.stop_for(error)
