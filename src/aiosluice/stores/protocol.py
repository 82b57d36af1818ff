"""What passes between the limiter and a store.

A *meter* is the count behind one limit in one scope. It holds an *entry* for each call. An entry
is *pinned* while its window has not begun, as slots always are, and *open* while its amount may
still be settled downward.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from math import inf
from threading import RLock
from typing import Any, Literal, NamedTuple, Protocol
from weakref import WeakSet

from ..errors import StoreUnavailable
from ..limits import check_number

Scope = tuple[str | None, str | None, str | None]  # key, model, account

PAGE = 200  # the most meters that a scan reads before it lets calls be admitted


@dataclass(slots=True, eq=False)
class Need:
    """One limit, as one limiter applies it to one meter."""

    meter: Any  # the store's handle
    name: str  # the meter's name, the same in every process
    index: int  # where this need stands in its route
    unit: int  # where its amount stands in a ticket
    limit: float
    assumed: bool
    per: float  # 0 for slots
    span: float  # how long an entry lasts from admission; 0 pins it
    margin: float
    grain: float  # entries this close together may share an expiry: the margin covers it
    headroom: float
    small: float  # an amount up to this, if it fits, leaves nothing to remember
    probe: bool  # nothing is known, so one call must go and look
    refundable: bool


class Route:
    """The needs of all calls in one scope, sorted by what ends them."""

    __slots__ = ("closing", "gates", "meters", "needs", "rates", "used_at")

    def __init__(self, needs: Sequence[Need], now: float) -> None:
        self.needs = tuple(needs)
        self.meters: tuple[Hashable, ...] = tuple(need.meter for need in needs)
        self.gates = tuple((need.meter, need.limit) for need in needs)
        self.rates = tuple(need for need in needs if need.per)
        self.closing = tuple(need for need in needs if need.refundable or not need.per)
        self.used_at = now


class HasRoutes(Protocol):
    routes: dict[Scope, Route]


class Ticket:
    """One call's demand, and once granted its entries."""

    __slots__ = ("amounts", "entries", "headroom", "insists", "mark", "route", "taken")

    route: Route
    taken: Sequence[float]  # by unit, as admitted
    amounts: Sequence[float]  # by unit, as windows now count them
    headroom: float | None  # the share to leave free; None in the foreground
    insists: bool  # its windows have been filling in turn, so all must keep room for it
    entries: Any  # the store's handle
    mark: float  # orders this grant among the server's replies; 0 if no meter is listening


Cause = Literal["count", "server", "never"]


class Refusal(NamedTuple):
    index: int  # type: ignore[assignment]  # which need is short
    cause: Cause
    limit: float  # as the store knows it
    wait: float  # come back after this long, unless something is freed sooner
    sure: float  # nothing that could be freed shortens the wait below this


class Put(NamedTuple):
    """Write an entry. It never grows, so one put to 0 stays empty until it expires."""

    id: str
    amount: float
    ttl: float | None  # None keeps the expiry, and does not bring back an expired entry
    pinned: bool = False
    open: bool = False
    note: str = ""
    since: float = 0  # if set, `ttl` counts from this past time on a shared store's clock


class Hear(NamedTuple):
    """The server said what remains, in its reply to the call granted at `mark`."""

    mark: float
    remaining: float
    reset: float
    limit: float  # 0 if it did not say


class Nudge(NamedTuple):
    """The server answered without saying what remains: allow `more` calls at a time."""

    mark: float
    more: float


class Pause(NamedTuple):
    seconds: float


class Shrink(NamedTuple):
    """Use only this share of the limit, and grow back from there."""

    share: float


Change = Put | Hear | Nudge | Pause | Shrink


class MeterState(NamedTuple):
    name: str
    used: float = 0
    open: float = 0
    limit: float = inf  # as last applied; only shared stores record it
    announced: float = 0
    share: float = 1
    cap: float = inf
    paused: float = 0
    notes: Mapping[str, tuple[float, str]] = {}  # the entries that have a note: amount, note


Visit = Callable[[list[MeterState]], None]


def name_prefix(budget: str | None) -> str:
    """How the names of a budget's meters begin, or those of every budget's."""
    return "[" if budget is None else f"[{json.dumps(budget)},"


class Ledger(Protocol):
    """A store as the waiting line sees it. Callers hold `lock`, except to read or scan."""

    lock: RLock

    def charge(self, ticket: Ticket, now: float) -> None:
        """Count a ticket in its windows, whether or not it fits."""

    def stamp(self, ticket: Ticket, now: float, margin: bool) -> None:
        """Begin the windows of a ticket's pinned entries."""

    def lower(self, ticket: Ticket, amounts: Sequence[float]) -> bool:
        """Bring a ticket's entries in windows down to these amounts. True if some are higher."""

    def release(self, ticket: Ticket, needs: Iterable[Need]) -> None:
        """Give back the slots among these needs; the other entries are no longer open."""

    def apply(self, need: Need, change: Change, now: float) -> None: ...

    async def read(self, names: Sequence[str]) -> list[MeterState]: ...

    async def scan(self, budget: str | None, visit: Visit) -> None:
        """Show `visit` the meters of one budget, or of all, by pages. A meter may come twice."""


class Store:
    """Where budgets are counted."""

    def __init__(self) -> None:
        self.local: dict[Hashable, Any] = {}  # what the layers above keep with it in this process
        self.lost_at = -inf  # when it was last seen to have lost its data
        _stores.add(self)

    def after_fork(self) -> None:
        """Called in a forked child, where the parent's threads, loops and calls do not go on."""
        for kept in self.local.values():
            if hasattr(kept, "after_fork"):
                kept.after_fork()

    def meter(self, name: str, per: float) -> Hashable:
        return name

    def tend(self, owner: HasRoutes, now: float) -> None:
        """Keep a limiter's cache of routes, which is about to grow, within bounds."""
        if len(owner.routes) >= 20_000:
            owner.routes = {}


_stores: WeakSet[Store] = WeakSet()


def _after_fork() -> None:
    for store in list(_stores):
        store.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Take(NamedTuple):
    id: str
    ticket: Ticket
    waited: float  # as the head of its line
    pinned: bool  # its windows must not begin until the grant has reached the caller


class Outcome(NamedTuple):
    now: float  # on the store's clock
    born: Hashable  # changes when the store is found to have lost data
    births: Mapping[str, Hashable]  # for each meter in the step: changes when it begins anew
    verdicts: list[float | Refusal | None]  # for each take: its ticket's mark if granted
    states: list[MeterState]


class Link(Protocol):
    """One event loop's connection to a shared store. Its failures are `StoreUnavailable`."""

    async def step(
        self, changes: Sequence[tuple[str, Change]], takes: Sequence[Take], reads: Sequence[str]
    ) -> Outcome:
        """Apply the changes, decide the takes in order, then read, as one atomic step.

        A take that needs a meter which refused an earlier one is not tried: its verdict is None.
        """

    def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        """The meters of one budget, or of all, without their notes. Nothing is written."""


class SharedStore(Store, ABC):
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
        self.born: Hashable = None

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[Link]: ...

    def entry(self, id: str, need: Need, amount: float, *, pinned: bool = False) -> Put:
        """The entry that a grant writes. A pinned one must be renewed or stamped in time."""
        if pinned or not need.span:
            return Put(id, amount, self.lease + need.per + need.margin, True, need.refundable)
        return Put(id, amount, need.span, False, need.refundable)


def unknown_layout(found: object, known: int) -> StoreUnavailable:
    return StoreUnavailable(
        f"it holds layout version {found!r} and this release knows version {known}: "
        "upgrade aiosluice, or use another store"
    )
