"""What the limiter asks of any store, and what the batcher asks of a shared one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, NamedTuple, Protocol, TypeVar

from .._core.feedback import Spent, Update
from .._core.limits import check_number
from .._core.meter import MeterState
from .._core.quota import Denied, MeterId, Quota, Quotas, Reservation, Seen
from ._layout import meter_name

T = TypeVar("T")
Visit = Callable[[list[MeterState]], None]

PAGE = 200  # the most meters that a scan reads before it lets calls be admitted


class Entry(NamedTuple):
    """One entry to write. An entry never grows, so one put to 0 stays empty until it expires."""

    id: str
    amount: float
    ttl: float | None  # None keeps the expiry, and does not bring back an expired entry
    pinned: bool = False
    open: bool = False
    note: str = ""
    since: float = 0  # if set, `ttl` counts from this past time on a shared store's clock


class Counts(ABC):
    """Everything that happens to a store's meters after a grant. Any thread may call."""

    @abstractmethod
    def start(self, reservation: Reservation, add_margin: bool) -> None:
        """Begin the windows of a reservation's pinned entries."""

    def settle(self, reservation: Reservation, used: Sequence[float]) -> None:
        """Lower the entries to `used`. What is above them is charged from now."""
        if reservation.quotas.buckets:
            self._settle_buckets(reservation, used)
        earlier_excess, reservation.excess = reservation.excess, None
        if self._lower(reservation, used):
            pairs = list(zip(used, reservation.counted, strict=True))
            above = [max(0, new - old) for new, old in pairs]
            reservation.excess = self.charge(reservation.quotas, above)
            used = [min(pair) for pair in pairs]
        reservation.counted = used
        if earlier_excess is not None:
            self._lower(earlier_excess, [0] * len(used))

    def _settle_buckets(self, reservation: Reservation, used: Sequence[float]) -> None:
        so_far = reservation.so_far()
        for quota in reservation.quotas.buckets:
            if used[quota.index] != so_far[quota.index]:
                self.update(quota, Spent(so_far[quota.index], used[quota.index]))

    @abstractmethod
    def _lower(self, reservation: Reservation, amounts: Sequence[float]) -> bool:
        """Bring the entries in windows down to these amounts. True if some amounts are higher."""

    @abstractmethod
    def charge(self, quotas: Quotas, amounts: Sequence[float]) -> Reservation:
        """Count what has been spent already, whether or not it fits."""

    @abstractmethod
    def release(self, reservation: Reservation, quotas: Iterable[Quota]) -> None:
        """Give back the slots among these quotas. The entries in the others are no longer open."""

    @abstractmethod
    def cancel(self, reservation: Reservation) -> None:
        """Undo a grant that has not been used."""

    @abstractmethod
    def update(self, quota: Quota, update: Update) -> None:
        """Let a meter learn from the server."""

    @abstractmethod
    def put(self, quota: Quota, entry: Entry) -> None:
        """Write an entry that belongs to no reservation, such as a job's slot."""

    @abstractmethod
    async def read(self, quotas: Sequence[Quota]) -> list[MeterState]:
        """The meters of these quotas, with every change made so far."""

    @abstractmethod
    async def scan(self, budget: str | None, visit: Visit) -> None:
        """Show `visit` the meters of one budget, or of all, by pages. A meter may come twice."""


class Store(ABC):
    """Where budgets are counted."""

    def __init__(self) -> None:
        self.lost_at = -inf  # when it was last seen to have lost data, by `time.monotonic`
        self._in_process: dict[Hashable, Any] = {}

    @abstractmethod
    def meter(self, id: MeterId) -> Hashable:
        """The handle by which this store knows a meter."""

    def in_process(self, name: Hashable, make: Callable[[], T]) -> T:
        """The one object of this name that the store's users in this process share."""
        if name not in self._in_process:
            self._in_process.setdefault(name, make())
        found: T = self._in_process[name]
        return found


class Take(NamedTuple):
    """A reservation, as it is offered to a shared store."""

    id: str  # of the entries that a grant writes
    reservation: Reservation
    waited: float  # since it was first offered
    claims: Sequence[Quota]  # if it is denied, these keep room for it, as do those long short
    claim_for: float  # seconds; it will have been offered again by then
    pinned: bool  # its windows must not begin until the grant has reached the caller
    lead: float  # it may be granted a turn in a bucket this many seconds ahead


class Granted(NamedTuple):
    mark: float
    delay: float  # until its turn
    seen: Seen


class StepResult(NamedTuple):
    now: float  # on the store's clock
    generation: Hashable  # changes when the store is found to have lost data
    generations: Mapping[str, Hashable]  # of each meter in the step: changes when it begins anew
    decisions: list[Granted | Denied | None]  # for each take; None if it was not tried
    states: list[MeterState]


class Connection(Protocol):
    """One event loop's connection to a shared store. Meters go by their stored names.

    A failure that waiting cannot mend is a `StoreUnavailable`.
    """

    async def step(
        self,
        changes: Sequence[tuple[str, Entry | Update]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> StepResult:
        """Apply the changes, decide the takes in order, then read, as one atomic step.

        A take is not tried if it needs a meter that denied an earlier one.
        """

    def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        """The meters of one budget, or of all, without their notes. Nothing is written."""


class SharedStore(Store):
    """A store that other processes use too, on its own clock.

    A pinned entry outlives a dead worker by `lease` seconds. Calls wait `patience` seconds for a
    store that is down.
    """

    def __init__(self, lease: float, patience: float) -> None:
        check_number("lease", lease, zero=False)
        check_number("patience", patience)
        super().__init__()
        self.lease = lease
        self.patience = patience
        self.generation: Hashable = None  # as this process last saw it

    def meter(self, id: MeterId) -> str:
        return meter_name(id)

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """A connection for the running loop."""

    def entry(self, id: str, quota: Quota, amount: float, *, pinned: bool = False) -> Entry:
        """The entry that a grant writes. A pinned one must be renewed or started in time."""
        if pinned or quota.lifetime is None:
            ttl = self.lease + (quota.per or 0) + quota.margin
            return Entry(id, amount, ttl, True, quota.refundable)
        return Entry(id, amount, quota.lifetime, False, quota.refundable)
