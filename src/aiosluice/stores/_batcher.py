"""Feeds a shared store. Waiting calls, pending settlements and reads go to it in one batch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Literal, NamedTuple, Protocol

from .._core.errors import StoreUnavailable
from .._core.meter import MeterState
from .._core.quota import Denied, Quota, Reservation
from .._core.runtime import fork_aware, spawn
from ._base import Connection, Entry, SharedStore, StepResult, Take, Visit
from ._outbox import Changes, Outbox
from ._turns import Turns

SMALLEST_BATCH, LARGEST_BATCH = 8, 256
LEAST_LEAD = 0.02  # turns in a bucket are booked this far ahead, plus a few round trips
CLAIM_SLACK = 0.25  # a claim outlasts the time planned for its renewal by this much at least
LINGER = 5.0  # an idle connection is kept this long
RETRY = 0.1  # between tries while the store is down
LONGEST_TRY = 2.0  # a failed step that took longer was held up by this process, not by the store

OfferResult = Literal["granted", "offer again"] | Denied


class Offer(NamedTuple):
    reservation: Reservation
    claims: Sequence[Quota]  # those that must keep room for it, as it is starving


class Waiters(Protocol):
    """The scheduler, as its batcher sees it."""

    poll_interval: float  # those of the last offers that are denied come again within this time

    def is_waiting(self) -> bool: ...

    def offers(self, most: int) -> list[Offer]:
        """The next reservations to try, in order. Each comes back through `decided`."""

    def decided(self, decisions: Sequence[tuple[Reservation, OfferResult]]) -> None: ...

    def unavailable(self, error: Callable[[], Exception], since: float, patience: float) -> None:
        """The store has been down since then: fail those who have waited long enough for it."""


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
        self._turns = Turns(loop, lambda turn: waiters.decided([(turn, "granted")]))
        self._scans = 0  # that are using the connection
        self._task: asyncio.Task[None] | None = None
        self._work = asyncio.Event()
        self._linger = True  # False once `flush` has asked the task to end
        self._retired = False
        self._batch = LARGEST_BATCH
        self._renew_at = 0.0  # an earlier batcher may have left leases
        self._round_trip = 0.0  # of the last step
        self._failed = False  # whether the last step did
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
                self._linger, self._task = not self._retired, spawn(self._run())

    def retire(self) -> None:
        """Leave the rest to another batcher. Any thread may call.

        If its loop has stopped, its step may not have left, and a call could wait for a slot that
        has been given back. So the entries are sent again: only they can safely be written twice.
        """
        self._retired, self._linger, sending = True, False, list(self._sending.items())
        self._outbox.put_back({key: c for key, c in sending if isinstance(c[1], Entry)})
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
        async with self._store.connect() as self._connection:
            try:
                while await self._wait_for_work() and self not in _inherited:
                    await self._send_batch()
                    await asyncio.sleep(0)  # the calls just granted may have more to send along
                    if self._task and self._task.cancelling():  # the client swallowed it
                        raise asyncio.CancelledError
            except asyncio.CancelledError:  # the loop is ending: hand in what is left
                if self not in _inherited:
                    await asyncio.sleep(0)
                    self._cancel_turns()
                    await self._send_batch()
                raise
            finally:
                self._task = None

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
        held = not self._retired and (self._outbox.has_leases or self._waiters.is_waiting())
        return bool(held or self._reads or self._scans or self._turns.booked)

    def _has_changes(self) -> bool:
        return not self._retired and self._outbox.has_changes

    async def _send_batch(self) -> None:
        outbox, now = self._outbox, self.loop.time()
        if now >= self._renew_at:
            self._renew_at = inf
            outbox.renew()
        # While the store is down, send no takes to test it: a failed take would need undoing.
        offers = [] if self._failed or self._retired else self._waiters.offers(self._batch)
        takes = [self._take(offer, now) for offer in offers]
        changes = outbox.collect() if offers or not self._retired else {}
        reads, self._reads = self._reads, []
        try:
            result = await self._step(changes, takes, reads)
        except BaseException as error:
            self._undo(changes, takes, reads)
            if not isinstance(error, Exception):
                raise
            self._store_down(error, now)
            await asyncio.sleep(RETRY)
        else:
            lacking = self._note_generations(result, changes) if result else set()
            self._waiters.decided(self._decisions(takes, result, lacking) if result else ())
            self._answer(reads, result, lacking)
        if self._retired and (changes or takes):
            outbox.wake()  # the next batcher may have something to send again, or to renew
        elif outbox.has_leases and not self._retired:
            self._renew_at = min(self._renew_at, now + self._store.lease / 3)
        if self._has_changes() or self._reads:
            self._work.set()

    def _take(self, offer: Offer, now: float) -> Take:
        """A take is pinned if, to judge by the last step, its reply may well come late."""
        reservation, claims = offer
        id, first_offered = reservation.entries = reservation.entries or self._outbox.new_id(now)
        pinned = _is_late(reservation, 2 * self._round_trip)
        claim_for = CLAIM_SLACK + 2 * (self._waiters.poll_interval + self._round_trip)
        lead = LEAST_LEAD + 3 * self._round_trip
        return Take(id, reservation, now - first_offered, claims, claim_for, pinned, lead)

    async def _step(
        self, changes: Changes, takes: list[Take], reads: list[_Read]
    ) -> StepResult | None:
        """None if there was nothing to send."""
        names, began = [name for read in reads for name in read.names], self.loop.time()
        if not (self._failed or changes or takes or names):
            return None
        self._sending = changes
        try:
            result = await self._connection.step(list(changes.values()), takes, names)
        finally:
            self._sending = {}
        self._round_trip = self.loop.time() - began
        if takes and self._round_trip > self._store.lease:
            raise TimeoutError("its reply took longer than a lease lasts")
        self._failed = False
        if takes:
            self._down_since = inf
        return result

    def _note_generations(self, result: StepResult, sent: Changes) -> set[str]:
        """If the store lost anything, write again what we hold. Gives the meters short of it."""
        if self._store.generation not in (None, result.generation):
            self._store.lost_at = monotonic()
            self._outbox.renew()
        self._store.generation = result.generation
        return self._outbox.restore(result.generations, sent)

    def _decisions(
        self, takes: list[Take], result: StepResult, lacking: set[str]
    ) -> list[tuple[Reservation, OfferResult]]:
        decisions: list[tuple[Reservation, OfferResult]] = []
        denials: dict[Hashable, tuple[Denied, Reservation]] = {}
        for take, answer in zip(takes, result.decisions, strict=True):
            reservation = take.reservation
            decision: OfferResult
            if answer is None:
                decision = _same_denial(reservation, denials) or "offer again"
            elif isinstance(answer, Denied):
                decision = answer = _ask_in_time(answer, take.lead)
                denials[answer.quota.key] = answer, reservation
            else:
                reservation.mark, delay, reservation.seen = answer
                decision = self._accept(take, result.now, delay, lacking)
                if decision == "granted" and (delay or reservation.quotas.buckets):
                    self._turns.book(reservation, delay)
                    continue
            decisions.append((reservation, decision))
        if takes:  # while the store denies, a long batch is mostly wasted
            tried = len(takes) - result.decisions.count(None)
            size = max(2 * tried, SMALLEST_BATCH) if denials else 2 * self._batch
            self._batch = min(size, LARGEST_BATCH)
        return decisions

    def _cancel_turns(self) -> None:
        for reservation in self._turns.cancel():
            self._outbox.cancel(reservation)
            self._waiters.decided([(reservation, "offer again")])

    def _accept(
        self, take: Take, store_time: float, delay: float, lacking: set[str]
    ) -> OfferResult:
        """A grant is asked for again if it came late, or if its meter lacked what we hold."""
        reservation = take.reservation
        late = not take.pinned and _is_late(reservation, self._round_trip)
        if late or (lacking and any(quota.meter in lacking for quota in reservation.quotas.all)):
            self._outbox.cancel(reservation)
            return "offer again"
        self._outbox.lease(reservation)
        if take.pinned and delay:
            self.loop.call_later(delay, self._outbox.start, reservation, True)
        elif take.pinned:
            self._outbox.start(reservation, True, since=store_time + self._round_trip)
        return "granted"

    def _answer(self, reads: list[_Read], result: StepResult | None, lacking: set[str]) -> None:
        if lacking:  # read again, once what we hold is back
            self._reads += reads
            return
        states = iter(result.states if result else ())
        for names, answer, _ in reads:
            found = [next(states) for _ in names]
            if not answer.done():
                answer.set_result(found)

    def _undo(self, changes: Changes, takes: list[Take], reads: list[_Read]) -> None:
        """The step may or may not have happened, so make the next one right either way."""
        self._outbox.put_back(changes)
        for take in takes:
            self._outbox.undo(take.reservation)
        self._waiters.decided([(take.reservation, "offer again") for take in takes])
        self._reads += [read for read in reads if not read.answer.done()]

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


def _is_late(reservation: Reservation, delay: float) -> bool:
    """Whether windows that began this long before the call would end too soon.

    The store's reply may use half of a window's margin. The rest is for the way to the server.
    """
    windows = reservation.quotas.windows
    return any(quota.lifetime is not None and delay >= quota.margin / 2 for quota in windows)


def _ask_in_time(denied: Denied, lead: float) -> Denied:
    """Come back early enough for a turn in a bucket to be booked ahead."""
    if denied.quota.burst or denied.cause == "learned":
        return denied._replace(wait=max(lead / 4, denied.wait - lead * 0.75))
    return denied


def _same_denial(
    reservation: Reservation, denials: dict[Hashable, tuple[Denied, Reservation]]
) -> Denied | None:
    """A take that was not tried shares the denial of an earlier one that asked for no more."""
    for quota in reservation.wanted():
        if quota.key in denials:
            denied, earlier = denials[quota.key]
            no_less = reservation.reserved[quota.index] >= earlier.reserved[denied.quota.index]
            if no_less and reservation.headroom == earlier.headroom:
                return denied._replace(quota=quota, short=())
    return None
