"""The waiting line of a shared store: one task per event loop carries everything in batches."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from threading import RLock
from time import monotonic
from typing import NamedTuple

from .errors import StoreUnavailable
from .lanes import Waiter
from .line import Line
from .stores.outbox import Changes, Outbox
from .stores.protocol import Link, MeterState, Outcome, Refusal, SharedStore, Take, Visit

SMALLEST_BATCH, LARGEST_BATCH = 8, 256
POLL = 0.04  # between questions about a meter that calls wait on
LINGER = 5.0  # an idle connection is kept this long
RETRY = 0.1  # between tries while the store is down
LONGEST_TRY = 2.0  # a failed step that took longer was held up by this process, not by the store


class Question(NamedTuple):
    names: Sequence[str]
    answer: asyncio.Future[list[MeterState]]
    deadline: float


class Couriers(dict[asyncio.AbstractEventLoop, "Courier"]):
    """A store's couriers in this process."""

    def after_fork(self) -> None:
        while self:
            self.popitem()[1].after_fork()


# A forked child keeps its parent's couriers here. If they were collected, their connections
# would be taken off a selector that the parent still uses.
_inherited: set[Courier] = set()


class Courier(Line):
    _link: Link  # open while the task runs

    def __init__(self, store: SharedStore, loop: asyncio.AbstractEventLoop) -> None:
        self.store, self._loop = store, loop
        self._outbox = Outbox(store, self.kick, self.ask, self.scan)
        super().__init__(self._outbox, None)
        self._questions: list[Question] = []
        self._task: asyncio.Task[None] | None = None
        self._bell = asyncio.Event()
        self._batch = LARGEST_BATCH
        self._failed = False  # whether the last step did
        self._down_since = inf  # the first failure since a call was last decided
        self._round_trip = 0.0  # of the last step
        self._renew_at = inf
        self._born: Hashable = None
        self._scans = 0  # that are using the link
        self._linger = True

    @classmethod
    def of(cls, store: SharedStore, loop: asyncio.AbstractEventLoop) -> Courier:
        couriers: Couriers = store.local.setdefault(Couriers, Couriers())
        if loop not in couriers:
            for other in list(couriers):
                if other.is_closed():
                    couriers.pop(other, None)
            couriers[loop] = cls(store, loop)
        return couriers[loop]

    def after_fork(self) -> None:
        """Never speak to the store again: the leases and the connection are the parent's."""
        _inherited.add(self)
        self._outbox.lock = RLock()
        super().after_fork()

    def poll(self, refusal: Refusal) -> float:
        """Many blocked scopes are each asked about less often, lest they crowd out the rest."""
        return max(POLL, len(self.queues) * (0.002 if refusal.sure else 0.0005))

    def serve(self, now: float) -> None:
        self.kick()

    def kick(self) -> None:
        if self in _inherited:
            return
        if self._loop is not asyncio._get_running_loop():
            with suppress(RuntimeError):  # its loop has closed: the leases will end by themselves
                self._loop.call_soon_threadsafe(self.kick)
            return
        self._bell.set()
        if self._task is None:
            self._linger = True
            self._task = self._loop.create_task(self._run(), context=contextvars.Context())

    async def ask(self, names: Sequence[str], patience: float) -> list[MeterState]:
        question = Question(names, self._loop.create_future(), self._loop.time() + patience)
        self._questions.append(question)
        self.kick()
        return await question.answer

    async def scan(self, budget: str | None, visit: Visit) -> None:
        """Read beside the steps, once the store has heard what this loop has to tell."""
        deadline = inf
        self._scans += 1
        try:
            while True:
                began = self._loop.time()
                await self.ask((), min(self.store.patience, deadline - began))
                try:
                    async for page in self._link.pages(budget):
                        visit(page)
                    return
                except Exception as error:
                    deadline = min(deadline, began + self.store.patience)
                    if isinstance(error, StoreUnavailable) or self._loop.time() >= deadline:
                        raise self._unavailable(error) from error
                await asyncio.sleep(RETRY)
        finally:
            self._scans -= 1

    async def flush(self) -> None:
        if self._task is None:
            return
        with suppress(StoreUnavailable):
            await self.ask((), 0)
        if (task := self._task) and not self._busy():
            self._linger = False
            self._bell.set()
            await asyncio.wait([task], timeout=LINGER)

    async def _run(self) -> None:
        async with self.store.connect() as self._link:
            try:
                while await self._work_comes() and self not in _inherited:
                    await self._round()
                    await asyncio.sleep(0)  # the calls just granted may have more to send along
                    if self._task and self._task.cancelling():  # the client swallowed it
                        raise asyncio.CancelledError
            except asyncio.CancelledError:  # the loop is ending: hand in what is left
                if self not in _inherited:
                    await asyncio.sleep(0)
                    await self._round()
                raise
            finally:
                self._task = None

    async def _work_comes(self) -> bool:
        while not self._bell.is_set():
            if not self._linger and not self._busy():
                return False
            try:
                async with asyncio.timeout(min(LINGER, self._renew_at - self._loop.time())):
                    await self._bell.wait()
            except TimeoutError:
                return self._busy() or bool(self._outbox.changes)
        self._bell.clear()
        return self._linger or self._busy() or (not self._failed and bool(self._outbox.changes))

    def _busy(self) -> bool:
        return bool(self.lanes or self._outbox.leases or self._questions or self._scans)

    async def _round(self) -> None:
        outbox, now = self._outbox, self._loop.time()
        with self.lock:
            if now >= self._renew_at:
                self._renew_at = inf
                outbox.renew()
            waiters = list(islice(self.offers(now), 1 if self._failed else self._batch))
            # After a failure, test the store without takes, since a failed take needs undoing.
            if self._failed and waiters:
                self.put_back(waiters.pop())
            changes, outbox.changes = outbox.changes, {}
            questions, self._questions = self._questions, []
        try:
            await self._step(changes, waiters, questions)
        except BaseException as error:
            if self not in _inherited:
                self._take_back(changes, waiters, questions)
            if not isinstance(error, Exception):
                raise
            self._store_down(error, now)
            await asyncio.sleep(RETRY)
        with self.lock:
            if outbox.leases:
                self._renew_at = min(self._renew_at, now + self.store.lease / 3)
            if self._ready.lanes or outbox.changes or self._questions:
                self._bell.set()
            self.set_alarm()

    async def _step(
        self, changes: Changes, waiters: list[Waiter], questions: list[Question]
    ) -> None:
        reads = list({name for question in questions for name in question.names})
        states: dict[str, MeterState] = {}
        lacking: set[str] = set()
        if self._failed or changes or waiters or reads:
            sent = self._loop.time()
            takes = [self._take(waiter, sent) for waiter in waiters]
            outcome = await self._link.step(list(changes.values()), takes, reads)
            self._round_trip = self._loop.time() - sent
            if takes and self._round_trip > self.store.lease:
                raise TimeoutError("its reply took longer than a lease lasts")
            self._failed = False
            if takes:
                self._down_since = inf
            with self.lock:
                self._note_birth(outcome.born)
                lacking = self._outbox.restore(outcome.births, changes)
                self._hand_out(waiters, takes, outcome, lacking)
            states = dict(zip(reads, outcome.states, strict=True))
        if lacking:
            self._questions += questions
            return
        for names, answer, _ in questions:
            if not answer.done():
                answer.set_result([states[name] for name in names])

    def _take(self, waiter: Waiter, now: float) -> Take:
        """A take is pinned if, to judge by the last one, its reply may well come late."""
        slip = waiter.entries = getattr(waiter, "entries", None) or self._outbox.slip(now)
        return Take(slip.id, waiter, now - slip.offered_at, _late(waiter, 2 * self._round_trip))

    def _note_birth(self, born: Hashable) -> None:
        """If the store has lost anything, see at once whether it still has what we hold."""
        if self.store.born not in (None, born):
            self.store.lost_at = monotonic()
        if self._born not in (None, born):
            self._outbox.renew()
        self._born = self.store.born = born

    def _hand_out(
        self,
        waiters: list[Waiter],
        takes: list[Take],
        outcome: Outcome,
        lacking: set[str],
    ) -> None:
        """A grant is asked for again if it came late, or if its meter lacked what we hold."""
        refused, now, verdicts = [], self._loop.time(), outcome.verdicts
        for waiter, take, verdict in zip(waiters, takes, verdicts, strict=True):
            if verdict is None or isinstance(verdict, Refusal):
                self.put_back(waiter)
                if verdict:
                    refused.append((waiter, verdict))
            elif (not take.pinned and _late(waiter, self._round_trip)) or (
                lacking and not lacking.isdisjoint(waiter.route.meters)
            ):
                self._outbox.cancel(waiter)
                self.put_back(waiter)
            else:
                waiter.mark = verdict
                self._outbox.lease(waiter)
                if take.pinned:
                    self._outbox.begin(waiter, since=outcome.now + self._round_trip)
                self.grant(waiter)
        for waiter, refusal in refused:
            self.refuse(waiter, refusal, now)
        if waiters:  # while the store refuses, a long batch is mostly wasted
            worth = 2 * (len(refused) + sum(isinstance(v, int | float) for v in verdicts))
            grown = max(worth, SMALLEST_BATCH) if refused else 2 * self._batch
            self._batch = min(grown, LARGEST_BATCH)

    def _take_back(
        self, changes: Changes, waiters: list[Waiter], questions: list[Question]
    ) -> None:
        """The step may or may not have happened, so make the next one right either way."""
        with self.lock:
            newer, self._outbox.changes = self._outbox.changes, changes
            for name, change in newer.values():
                self._outbox.post(name, change)
            for waiter in waiters:
                self._outbox.cancel(waiter)
                self.put_back(waiter)
            self._questions += [question for question in questions if not question.answer.done()]

    def _store_down(self, cause: Exception, began: float) -> None:
        """Fail whoever has waited long enough for a store that is down."""
        now = self._loop.time()
        self._failed = True
        self._down_since = min(self._down_since, max(began, now - LONGEST_TRY))
        lasting = isinstance(cause, StoreUnavailable)
        with self.lock:
            for waiter in self.waiting():
                deadline = max(waiter.since, self._down_since) + self.store.patience
                if waiter.max_wait is not None:
                    deadline = min(deadline, waiter.since + waiter.max_wait)
                if lasting or now >= deadline:
                    self.fail(waiter, self._unavailable(cause))
        for question in self._questions:
            if (lasting or now >= question.deadline) and not question.answer.done():
                question.answer.set_exception(self._unavailable(cause))
        self._questions = [question for question in self._questions if not question.answer.done()]

    def _unavailable(self, cause: Exception) -> StoreUnavailable:
        lasting = isinstance(cause, StoreUnavailable)
        reason = cause.args[0] if lasting else f"{type(cause).__name__}: {cause}"
        advice = "" if lasting else " Calls go on by themselves once it is back."
        error = StoreUnavailable(f"{self.store} is unavailable ({reason}).{advice}")
        error.__cause__ = cause
        return error


def _late(waiter: Waiter, delay: float) -> bool:
    """Whether windows that began this long before the call would end too soon.

    The store's reply may use half of a window's margin. The rest is for the way to the server.
    """
    return any(need.span and delay >= need.margin / 2 for need in waiter.route.rates)
