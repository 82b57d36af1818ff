"""The waiting line of a shared store: one task per event loop carries everything in batches."""

from __future__ import annotations

import asyncio
import contextvars
import secrets
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import count, islice
from math import inf
from threading import RLock
from time import monotonic
from typing import NamedTuple

from .errors import StoreUnavailable
from .lanes import Waiter
from .line import Line
from .stores.protocol import (
    Change,
    Link,
    MeterState,
    Need,
    Put,
    Refusal,
    SharedStore,
    Take,
    Ticket,
)

SMALLEST_BATCH, LARGEST_BATCH = 8, 256
LINGER = 5.0  # an idle connection is kept this long
RETRY = 0.1  # between tries while the store is down


class Slip(NamedTuple):
    id: str
    offered_at: float


class Outbox:
    """A ledger that only notes what the store must be told. Changes to one entry merge."""

    def __init__(self, courier: Courier) -> None:
        self.lock = RLock()
        self.changes: dict[Hashable, tuple[str, Change]] = {}
        self.leases: dict[tuple[str, str], Put] = {}  # pinned entries, to be renewed
        self._courier = courier
        self._prefix, self._serial = secrets.token_urlsafe(9), count()

    def slip(self, now: float) -> Slip:
        return Slip(f"{self._prefix}{next(self._serial):x}", now)

    def post(self, name: str, change: Change) -> None:
        key: Hashable = (name, change.id) if isinstance(change, Put) else object()
        if key in self.changes:
            old = self.changes[key][1]
            assert isinstance(old, Put) and isinstance(change, Put)
            change = Put(
                change.id,
                min(old.amount, change.amount),
                old.ttl if change.ttl is None else change.ttl,
                old.pinned and change.pinned,
                old.open and change.open,
                change.note,
            )
        self.changes[key] = name, change

    def lease(self, ticket: Ticket) -> None:
        for need in ticket.route.needs:
            if not need.span and (amount := ticket.taken[need.unit]):
                put = Put(
                    ticket.entries.id, amount, self._courier.store.ttl(need), True, need.refundable
                )
                self.leases[need.name, put.id] = put

    def cancel(self, ticket: Ticket) -> None:
        """Undo a take that the store may or may not have granted."""
        for need in ticket.route.needs:
            self.post(need.name, Put(ticket.entries.id, 0, 0))

    def charge(self, ticket: Ticket, now: float) -> None:
        ticket.entries = self.slip(now)
        self._begin(ticket, margin=True, open=False)

    def stamp(self, ticket: Ticket, now: float, margin: bool) -> None:
        self._begin(ticket, margin=margin, open=True)

    def _begin(self, ticket: Ticket, *, margin: bool, open: bool) -> None:
        id = ticket.entries.id
        for need in ticket.route.rates:
            if ticket.taken[need.unit]:
                self.leases.pop((need.name, id), None)
                ttl = need.per + (need.margin if margin else 0)
                put = Put(id, ticket.amounts[need.unit], ttl, False, open and need.refundable)
                self.post(need.name, put)
        self._courier.kick()

    def lower(self, ticket: Ticket, amounts: Sequence[float]) -> bool:
        higher = False
        for need in ticket.route.rates:
            before, amount = ticket.amounts[need.unit], amounts[need.unit]
            if amount < before:
                self.post(need.name, Put(ticket.entries.id, amount, None, True, True))
            higher |= amount > before
        self._courier.kick()
        return higher

    def release(self, ticket: Ticket, needs: Iterable[Need]) -> None:
        id = ticket.entries.id
        for need in needs:
            if amount := ticket.taken[need.unit]:
                self.leases.pop((need.name, id), None)
                self.post(need.name, Put(id, amount, None, True) if need.per else Put(id, 0, 0))
        self._courier.kick()

    def apply(self, need: Need, change: Change, now: float) -> None:
        self.post(need.name, change)
        self._courier.kick()

    async def read(self, names: Sequence[str] | None) -> list[MeterState]:
        return await self._courier.ask(names, self._courier.store.patience)


class Question(NamedTuple):
    names: Sequence[str] | None
    answer: asyncio.Future[list[MeterState]]
    deadline: float


class Courier(Line):
    poll = 0.04

    def __init__(self, store: SharedStore, loop: asyncio.AbstractEventLoop) -> None:
        self.store, self._loop = store, loop
        self._outbox = Outbox(self)
        super().__init__(self._outbox, None)
        self._questions: list[Question] = []
        self._task: asyncio.Task[None] | None = None
        self._bell = asyncio.Event()
        self._batch = LARGEST_BATCH
        self._down_since = inf
        self._renew_at = inf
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
        outbox, now = self._outbox, self._loop.time()
        with self.lock:
            if now >= self._renew_at:
                self._renew_at = inf
                for (name, _), put in outbox.leases.items():
                    outbox.post(name, put)
            waiters = list(islice(self.offers(now), self._batch))
            changes, outbox.changes = outbox.changes, {}
            questions, self._questions = self._questions, []
        takes = []
        for waiter in waiters:
            slip = waiter.entries = getattr(waiter, "entries", None) or outbox.slip(now)
            takes.append(Take(slip.id, waiter, now - slip.offered_at))
        try:
            if changes or takes or questions:
                everything = any(question.names is None for question in questions)
                known = await link.names() if everything else []
                reads = list({*known, *(n for question in questions for n in question.names or ())})
                outcome = await link.step(list(changes.values()), takes, reads)
                if self.store.born not in (None, outcome.born):
                    self.store.lost_at, self._renew_at = monotonic(), now
                self.store.born, self._down_since = outcome.born, inf
                self._hand_out(waiters, outcome.verdicts)
                states = {state.name: state for state in outcome.states}
                for names, answer, _ in questions:
                    if not answer.done():
                        answer.set_result([states[n] for n in (known if names is None else names)])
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
