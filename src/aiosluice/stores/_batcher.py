"""Feeds a shared store. Waiting calls, pending settlements and reads go to it in one batch."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from math import inf
from time import monotonic
from typing import NamedTuple

from .._core.errors import StoreUnavailable
from .._core.meter import MeterState
from .._core.runtime import fork_aware, spawn
from ._base import Connection, Entry, SharedStore, StepResult, Take, Visit
from ._outbox import Changes, Outbox
from ._takes import Takes, Waiters

LINGER = 5.0  # an idle connection is kept this long
RETRY = 0.1  # between tries while the store is down
LONGEST_TRY = 2.0  # a failed step that took longer was held up by this process, not by the store


class Retired(Exception):
    """Ask the batcher that has replaced this one."""


class _Read(NamedTuple):
    names: Sequence[str]
    answer: asyncio.Future[list[MeterState]]
    deadline: float


# A forked child keeps its parent's batchers here, and they never speak to the store again. If they
# were collected, their connections would be taken off a selector that the parent still uses.
_inherited: set[Batcher] = set()


class Batcher:
    """Works on one event loop. Its task and connection last while there is work."""

    _connection: Connection  # open while the task runs

    def __init__(
        self, store: SharedStore, loop: asyncio.AbstractEventLoop, waiters: Waiters, outbox: Outbox
    ) -> None:
        self._store, self.loop, self._waiters, self._outbox = store, loop, waiters, outbox
        self._reads: list[_Read] = []
        self._sending: Changes = {}  # those of the step under way
        self._takes = Takes(loop, waiters, outbox)
        self._scans = 0  # that are using the connection
        self._task: asyncio.Task[None] | None = None
        self._work = asyncio.Event()
        self._linger = True  # False once `flush` has asked the task to end
        self._retired = False
        self._renew_at = 0.0  # an earlier batcher may have left leases
        self._failed = False  # whether the last step failed
        self._down_since = inf  # the first failure since a call was last decided
        fork_aware.add(self)

    def after_fork(self) -> None:
        _inherited.add(self)

    @property
    def is_running(self) -> bool:
        return self._task is not None

    def wake(self) -> None:
        if self not in _inherited:
            self._work.set()
            if self._task is None:
                self._linger, self._task = True, spawn(self._run())
                # It is no fault of the program's to leave it on a loop that it runs no more.
                self._task._log_destroy_pending = False  # type: ignore[attr-defined]

    def retire(self) -> None:
        """Give everything back to the outbox and the line. Any thread may call, with the lock.

        Its loop may have stopped, before or after the step under way has left. So that step's takes
        are undone, and its entries are sent again: unlike updates, they can be written twice.
        """
        self._retired = True
        entries = {key: sent for key, sent in self._sending.items() if isinstance(sent[1], Entry)}
        self._outbox.put_back(entries)
        self._takes.undo()
        self._takes.cancel_booked()
        with suppress(RuntimeError):  # its loop has closed
            self.loop.call_soon_threadsafe(self._work.set)

    async def read(self, names: Sequence[str], patience: float = inf) -> list[MeterState]:
        """Read in the next step, after all the changes so far."""
        deadline = self.loop.time() + min(patience, self._store.patience)
        self._reads.append(read := _Read(names, self.loop.create_future(), deadline))
        self.wake()
        return await read.answer

    async def scan(self, budget: str | None, visit: Visit) -> None:
        """Pages are read beside the steps, so that they hold up no admission."""
        deadline = inf
        self._scans += 1
        try:
            while True:
                began = self.loop.time()
                await self.read((), deadline - began)
                try:
                    async for page in self._connection.pages(budget):
                        visit(page)
                    return
                except Exception as error:
                    deadline = min(deadline, began + self._store.patience)
                    if isinstance(error, StoreUnavailable) or self.loop.time() >= deadline:
                        raise self._unavailable(error) from error
                await asyncio.sleep(RETRY)
        finally:
            self._scans -= 1

    async def flush(self) -> None:
        """Send what is left, and disconnect if nothing is held or waited for."""
        with suppress(StoreUnavailable):
            await self.read((), 0)
        if (task := self._task) and not self._busy():
            self._linger = False
            self._work.set()
            await asyncio.wait([task], timeout=LINGER)

    async def _run(self) -> None:
        async with AsyncExitStack() as closing:
            self._connection = await closing.enter_async_context(self._store.connect())
            try:
                await self._work_until_idle()
            except GeneratorExit:  # it is being collected, and cannot await anything
                closing.pop_all()
                raise
            finally:
                self._task = None

    async def _work_until_idle(self) -> None:
        try:
            while await self._wait_for_work() and self not in _inherited:
                await self._send_batch()
                await asyncio.sleep(0)  # the calls just granted may have more to send along
                if self._task and self._task.cancelling():  # the client swallowed it
                    raise asyncio.CancelledError
        except asyncio.CancelledError:  # the loop is ending: hand in what is left
            if self not in _inherited:
                await asyncio.sleep(0)
                with self._outbox.lock:
                    self._takes.cancel_booked()
                await self._send_batch()
            raise

    async def _wait_for_work(self) -> bool:
        """False when the task should end."""
        while not self._work.is_set():
            if not (self._linger or self._busy()):
                return False
            try:
                async with asyncio.timeout(min(LINGER, self._renew_at - self.loop.time())):
                    await self._work.wait()
            except TimeoutError:
                return self._busy() or self._has_changes()
        self._work.clear()
        return self._linger or self._busy() or (not self._failed and self._has_changes())

    def _busy(self) -> bool:
        held = self._outbox.has_leases or self._waiters.is_waiting() or self._takes.has_booked
        return bool(self._reads or self._scans or (held and not self._retired))

    def _has_changes(self) -> bool:
        return self._outbox.has_changes and not self._retired

    async def _send_batch(self) -> None:
        outbox, began = self._outbox, self.loop.time()
        with outbox.lock:
            if self._retired:
                return self._wind_up()
            if began >= self._renew_at:
                self._renew_at = inf
                outbox.renew()
            # While the store is down, send no takes to test it: a failed take would need undoing.
            takes = [] if self._failed else self._takes.collect()
            self._sending, reads, self._reads = outbox.collect(), self._reads, []
        try:
            result = await self._step(takes, reads)
        except asyncio.CancelledError as error:
            self._end_step(takes, reads, error, began)
            raise
        except Exception as error:
            self._end_step(takes, reads, error, began)
            await asyncio.sleep(RETRY)
        else:
            self._end_step(takes, reads, result, began)
        return None

    async def _step(self, takes: list[Take], reads: list[_Read]) -> StepResult | None:
        """None if there was nothing to send."""
        names, began = [name for read in reads for name in read.names], self.loop.time()
        if not (self._failed or self._sending or takes or names):
            return None
        result = await self._connection.step(list(self._sending.values()), takes, names)
        self._takes.round_trip = self.loop.time() - began
        if takes and self._takes.round_trip > self._store.lease:
            raise TimeoutError("its reply took longer than a lease lasts")
        self._failed = False
        if takes:
            self._down_since = inf
        return result

    def _end_step(
        self,
        takes: list[Take],
        reads: list[_Read],
        outcome: StepResult | BaseException | None,
        began: float,
    ) -> None:
        with (outbox := self._outbox).lock:
            sent, self._sending = self._sending, {}
            if self._retired:  # its takes may have reached the store after they were undone
                for take in takes:
                    outbox.erase(take.id, take.reservation.quotas)
                self._reads += reads
                return self._wind_up()
            if isinstance(outcome, BaseException):
                outbox.put_back(sent)
                self._takes.undo()
                self._reads += [read for read in reads if not read.answer.done()]
                if isinstance(outcome, Exception):
                    self._store_down(outcome, began)
            elif outcome:
                lacking = self._note_generations(outcome, sent)
                self._takes.decide(outcome, lacking)
                self._answer(reads, outcome.states, lacking)
            else:
                self._answer(reads, (), set())
            if outbox.has_leases:
                self._renew_at = min(self._renew_at, began + self._store.lease / 3)
            if outbox.has_changes or self._reads:
                self._work.set()
        return None

    def _wind_up(self) -> None:
        """It has been retired, so its task ends as soon as no scan needs its connection."""
        self._linger, self._renew_at = False, inf
        while self._reads:
            if not (answer := self._reads.pop().answer).done():
                answer.set_exception(Retired())

    def _note_generations(self, result: StepResult, sent: Changes) -> set[str]:
        """If the store lost anything, write again what we hold. Gives the meters short of it."""
        if self._store.generation not in (None, result.generation):
            self._store.lost_at = monotonic()
            self._outbox.renew()
        self._store.generation = result.generation
        return self._outbox.restore(result.generations, sent)

    def _answer(self, reads: list[_Read], states: Sequence[MeterState], lacking: set[str]) -> None:
        if lacking:  # read again, once what we hold is back
            self._reads += reads
            return
        left = iter(states)
        for names, answer, _ in reads:
            found = [next(left) for _ in names]
            if not answer.done():
                answer.set_result(found)

    def _store_down(self, cause: Exception, began: float) -> None:
        now, lasting = self.loop.time(), isinstance(cause, StoreUnavailable)
        self._failed = True
        self._down_since = min(self._down_since, max(began, now - LONGEST_TRY))
        patience = 0 if lasting else self._store.patience
        self._waiters.unavailable(lambda: self._unavailable(cause), self._down_since, patience)
        for read in self._reads:
            if (lasting or now >= read.deadline) and not read.answer.done():
                read.answer.set_exception(self._unavailable(cause))
        self._reads = [read for read in self._reads if not read.answer.done()]

    def _unavailable(self, cause: Exception) -> StoreUnavailable:
        lasting = isinstance(cause, StoreUnavailable)
        reason = cause.args[0] if lasting else f"{type(cause).__name__}: {cause}"
        advice = "" if lasting else " Calls go on by themselves once it is back."
        error = StoreUnavailable(f"{self._store} is unavailable ({reason}).{advice}")
        error.__cause__ = cause
        return error
