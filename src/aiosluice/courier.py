"""The waiting line of a shared store: one task per event loop carries everything in batches."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from time import monotonic
from typing import NamedTuple

from .errors import StoreUnavailable
from .lanes import Waiter
from .line import Line
from .stores.outbox import Outbox
from .stores.protocol import (
    Change,
    Link,
    MeterState,
    Refusal,
    SharedStore,
    Take,
)

SMALLEST_BATCH, LARGEST_BATCH = 8, 256
POLL = 0.04  # between questions about a meter that calls wait on
LINGER = 5.0  # an idle connection is kept this long
RETRY = 0.1  # between tries while the store is down


class Question(NamedTuple):
    names: Sequence[str] | None
    answer: asyncio.Future[list[MeterState]]
    deadline: float


class Courier(Line):
    def __init__(self, store: SharedStore, loop: asyncio.AbstractEventLoop) -> None:
        self.store, self._loop = store, loop
        self._outbox = Outbox(store, self.kick, self.ask)
        super().__init__(self._outbox, None)
        self._questions: list[Question] = []
        self._task: asyncio.Task[None] | None = None
        self._bell = asyncio.Event()
        self._batch = LARGEST_BATCH
        self._down_since = inf
        self._renew_at = inf
        self._born: float | None = None
        self._linger = True

    @classmethod
    def of(cls, store: SharedStore, loop: asyncio.AbstractEventLoop) -> Courier:
        couriers: dict[asyncio.AbstractEventLoop, Courier] = store.local.setdefault(Courier, {})
        if loop not in couriers:
            for other in list(couriers):
                if other.is_closed():
                    couriers.pop(other, None)
            couriers[loop] = cls(store, loop)
        return couriers[loop]

    def poll(self, refusal: Refusal) -> float:
        """Many blocked scopes are each asked about less often, lest they crowd out the rest."""
        return max(POLL, len(self.queues) * (0.002 if refusal.sure else 0.0005))

    def serve(self, now: float) -> None:
        self.kick()

    def kick(self) -> None:
        if self._loop is not asyncio._get_running_loop():
            with suppress(RuntimeError):  # its loop has closed: the leases will end by themselves
                self._loop.call_soon_threadsafe(self.kick)
            return
        self._bell.set()
        if self._task is None:
            self._linger = True
            self._task = self._loop.create_task(self._run(), context=contextvars.Context())

    async def ask(self, names: Sequence[str] | None, patience: float) -> list[MeterState]:
        question = Question(names, self._loop.create_future(), self._loop.time() + patience)
        self._questions.append(question)
        self.kick()
        return await question.answer

    async def flush(self) -> None:
        if self._task is None:
            return
        with suppress(StoreUnavailable):
            await self.ask((), 0)
        if (task := self._task) and not (self.lanes or self._outbox.leases or self._questions):
            self._linger = False
            self._bell.set()
            await asyncio.wait([task], timeout=LINGER)

    async def _run(self) -> None:
        async with self.store.connect() as link:
            try:
                while await self._work_comes():
                    await self._round(link)
                    await asyncio.sleep(0)  # the calls just granted may have more to send along
                    if self._task and self._task.cancelling():  # the client swallowed it
                        raise asyncio.CancelledError
            except asyncio.CancelledError:  # the loop is ending: hand in what is left
                await asyncio.sleep(0)
                await self._round(link)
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
        return (
            self._linger or self._busy() or (self._down_since == inf and bool(self._outbox.changes))
        )

    def _busy(self) -> bool:
        return bool(self.lanes or self._outbox.leases or self._questions)

    async def _round(self, link: Link) -> None:
        outbox, now, down = self._outbox, self._loop.time(), self._down_since < inf
        with self.lock:
            if now >= self._renew_at:
                self._renew_at = inf
                outbox.renew()
            waiters = list(islice(self.offers(now), 1 if down else self._batch))
            if down and waiters:  # each take that fails must be undone, so only knock
                self.put_back(waiters.pop())
            changes, outbox.changes = outbox.changes, {}
            questions, self._questions = self._questions, []
        try:
            if down or changes or waiters or questions:
                if not await self._step(link, list(changes.values()), waiters, questions):
                    self._take_back({}, waiters, questions)
                self._down_since = inf
        except BaseException as error:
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
        self,
        link: Link,
        changes: list[tuple[str, Change]],
        waiters: list[Waiter],
        questions: list[Question],
    ) -> bool:
        """False if the store had lost its data, so that its answers ignored what we hold."""
        takes, now = [], self._loop.time()
        for waiter in waiters:
            slip = waiter.entries = getattr(waiter, "entries", None) or self._outbox.slip(now)
            takes.append(Take(slip.id, waiter, now - slip.offered_at))
        known = await link.names() if any(q.names is None for q in questions) else []
        reads = list({*known, *(name for question in questions for name in question.names or ())})
        born, verdicts, states = await link.step(changes, takes, reads)
        if self.store.born not in (None, born):
            self.store.lost_at = monotonic()
        lost, self._born = self._born not in (None, born), born
        self.store.born = born
        if lost:
            with self.lock:
                self._outbox.renew(noted=True)
            return False
        self._hand_out(waiters, verdicts)
        by_name = dict(zip(reads, states, strict=True))
        for names, answer, _ in questions:
            if not answer.done():
                answer.set_result([by_name[name] for name in (known if names is None else names)])
        return True

    def _hand_out(self, waiters: list[Waiter], verdicts: list[float | Refusal | None]) -> None:
        with self.lock:
            refused = []
            for waiter, verdict in zip(waiters, verdicts, strict=True):
                if verdict is None or isinstance(verdict, Refusal):
                    self.put_back(waiter)
                    if verdict:
                        refused.append((waiter, verdict))
                else:
                    waiter.mark = verdict
                    self._outbox.lease(waiter)
                    self.grant(waiter)
            for waiter, refusal in refused:
                self.refuse(waiter, refusal, self._loop.time())
        if waiters:  # while the store refuses, a long batch is mostly wasted
            worth = 2 * (len(refused) + sum(isinstance(v, int | float) for v in verdicts))
            grown = max(worth, SMALLEST_BATCH) if refused else 2 * self._batch
            self._batch = min(grown, LARGEST_BATCH)

    def _take_back(
        self,
        changes: dict[Hashable, tuple[str, Change]],
        waiters: list[Waiter],
        questions: list[Question],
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
        self._down_since = min(self._down_since, began)
        lasting = isinstance(cause, StoreUnavailable)

        def error() -> StoreUnavailable:
            reason = cause.args[0] if lasting else f"{type(cause).__name__}: {cause}"
            advice = "" if lasting else " Calls go on by themselves once it is back."
            error = StoreUnavailable(f"{self.store} is unavailable ({reason}).{advice}")
            error.__cause__ = cause
            return error

        with self.lock:
            for waiter in self.waiting():
                deadline = max(waiter.since, self._down_since) + self.store.patience
                if waiter.max_wait is not None:
                    deadline = min(deadline, waiter.since + waiter.max_wait)
                if lasting or now >= deadline:
                    self.fail(waiter, error())
        for question in self._questions:
            if (lasting or now >= question.deadline) and not question.answer.done():
                question.answer.set_exception(error())
        self._questions = [question for question in self._questions if not question.answer.done()]
