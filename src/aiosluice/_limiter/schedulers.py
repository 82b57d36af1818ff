"""How offers reach each kind of store: at once in memory, and in batches to a shared one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from .._core.quota import Denied, Quota, Reservation
from .._core.runtime import forks
from ..stores import MemoryStore, SharedStore, Store
from ..stores._batchers import Batchers
from ..stores._takes import Offer, OfferResult
from .local import give_back_all
from .scheduler import Scheduler
from .starvation import Claim
from .waiter import Waiter

POLL = 0.04  # seconds between questions to a shared store about a meter that calls wait on
# With many blocked meters, each adds this many seconds, so that the store's load stays bounded.
POLL_PER_CERTAIN_WAIT = 0.002  # nothing that another process frees can end the wait at once
POLL_PER_OPEN_WAIT = 0.0005  # a slot or a refund may come at any moment


class MemoryScheduler(Scheduler):
    def __init__(self, store: MemoryStore) -> None:
        super().__init__(store)
        self._store = store

    def _serve(self) -> None:
        while waiter := self._next_offer():
            if denied := self._store.take(waiter.reservation, self._now, waiter.order):
                give_back_all(waiter.local)
                self._deny(waiter, denied)
            else:
                self._grant(waiter)
        self._shedding.check_new(self._now)

    def _hand_over(self, waiter: Waiter) -> None:
        if waiter.granted and waiter.reservation.begins_at_admission:
            self._store.pin(waiter.reservation)
        super()._hand_over(waiter)

    def _set_claim(self, waiter: Waiter, claim: Claim | None) -> None:
        super()._set_claim(waiter, claim)
        quotas, until = claim or ((), 0)
        self._store.claim(waiter.reservation, quotas, waiter.order, until)


class SharedScheduler(Scheduler):
    """Its batcher fetches offers and brings back decisions.

    While a waiter is with the batcher, all its call's candidates are hidden in the queues. Its
    claim goes to the store with each offer.
    """

    def __init__(self, store: SharedStore) -> None:
        self._batchers = Batchers(store, self)
        self._offered: dict[Reservation, Waiter] = {}
        self._freed: set[Hashable] = set()  # meters woken since the last offers were collected
        self.poll_interval = POLL
        super().__init__(self._batchers.outbox)
        self._lock = self._batchers.outbox.lock

    async def flush(self) -> None:
        await self._batchers.flush()

    def _join(self, waiters: Sequence[Waiter]) -> None:
        self._batchers.wake()  # even if they are blocked, as the batcher may have to change loops
        super()._join(waiters)

    def _is_offered(self, waiter: Waiter) -> bool:
        return any(each.reservation in self._offered for each in waiter.with_candidates())

    def _serve(self) -> None:
        self._shedding.check_new(self._now)
        if self._queues.first():
            self._batchers.wake()

    def _unblock(self, quotas: Iterable[Quota]) -> None:
        super()._unblock(quotas := tuple(quotas))
        if self._offered:
            self._freed.update([quota.meter for quota in quotas])

    def _longest_block(self, denied: Denied) -> float:
        """Another process may free room. Many blocked scopes are each asked about less often."""
        if denied.quota.meter in self._freed:  # the store denied it before it heard of that
            return 0
        each = POLL_PER_CERTAIN_WAIT if denied.least_wait else POLL_PER_OPEN_WAIT
        return min(max(POLL, len(self._queues.blocks) * each), self.poll_interval)

    # What the batcher calls.

    def is_waiting(self) -> bool:
        return bool(self.waiters)

    def offers(self, most: int) -> list[Offer]:
        self._change(self._collect, offers := list[Offer](), most)
        return offers

    def decided(self, decisions: Sequence[tuple[Reservation, OfferResult]]) -> None:
        self._change(self._hand_out, decisions)

    def unavailable(self, error: Callable[[], Exception], since: float, patience: float) -> None:
        self._change(self._fail_overdue, error, since, patience)

    def _collect(self, offers: list[Offer], most: int) -> None:
        self._freed.clear()
        while len(offers) < most and (waiter := self._next_offer()):
            claims = waiter.claim.quotas if waiter.claim else ()
            offers.append(Offer(waiter.reservation, claims, waiter.future.get_loop()))
            self._offered[waiter.reservation] = waiter
            if waiter.line:  # now, so that the rest of the batch is in a fair order
                self._tenants.charge(waiter, self._now)
            for candidate in waiter.with_candidates():
                self._queues.hide(candidate)
                if candidate.line:
                    self._tenants.hidden(candidate)
        blocks = len(self._queues.blocks) + len(offers)  # at most, once these are decided
        self.poll_interval = max(POLL, blocks * POLL_PER_CERTAIN_WAIT)

    def _hand_out(self, decisions: Sequence[tuple[Reservation, OfferResult]]) -> None:
        denials = []  # they come last, when every waiter is back in its place
        for reservation, decision in decisions:
            waiter, quotas = self._offered.pop(reservation), reservation.quotas
            if decision == "granted":
                self._grant(waiter)
                continue
            give_back_all(waiter.local)
            if waiter.charge:
                self._tenants.refund(waiter)
            for candidate in waiter.with_candidates():
                if candidate in self.waiters:
                    self._show(candidate)
            if isinstance(decision, Denied) and reservation.quotas is quotas:
                denials.append((waiter, decision))
        for waiter, denied in denials:
            if waiter in self.waiters:
                self._deny(waiter, denied)

    def _show(self, waiter: Waiter) -> None:
        """While it was hidden, its limits may have been replaced or the first tenant have come."""
        self._queues.show(waiter)
        quotas = waiter.reservation.quotas
        if quotas.terms.renew or (not waiter.line and quotas.budget in self._tenants.budgets):
            self._requeue(waiter)
        elif waiter.line:
            self._tenants.shown(waiter)

    def _fail_overdue(self, error: Callable[[], Exception], since: float, patience: float) -> None:
        for waiter in list(self.waiters):
            if self._now >= min(max(waiter.since, since) + patience, waiter.deadline):
                self._finish(waiter, error())


def scheduler_of(store: Store) -> Scheduler:
    if isinstance(store, MemoryStore):
        return store.in_process(Scheduler, lambda: MemoryScheduler(store))
    assert isinstance(store, SharedStore)
    # A forked child has its own, so that closing a permit of its parent's has no effect.
    return store.in_process((Scheduler, forks()), lambda: SharedScheduler(store))


async def flush(store: Store) -> None:
    """Hand a shared store what this process has yet to tell it."""
    await scheduler_of(store).flush()
