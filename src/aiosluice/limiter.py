"""The gate for any coroutine: `Limiter`, and the permits that it gives."""

from __future__ import annotations

import functools
import inspect
from asyncio import get_running_loop
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar

from .budget import ONE, UNSET, Budget
from .errors import SluiceError
from .events import Hook
from .lanes import GRANTED, NEW, Waiter
from .limits import Limit, check_number
from .line import Line
from .pacing import Pace, Pacer
from .status import Status, report
from .stores import MemoryStore, SharedStore, StoreLike, open_store
from .stores.memory import clock
from .stores.protocol import Need, Scope, Ticket

P = ParamSpec("P")
T = TypeVar("T")

_NO_SCOPE = None, None, None


class Permit(Waiter):
    """Leave to make one call. Entering it waits for room; leaving it gives back its slots."""

    __slots__ = ("excess", "holding", "line", "scope")

    line: Line
    holding: Sequence[Need]  # what closing must release

    def __init__(
        self,
        budget: Budget,
        amounts: Sequence[float],
        scope: Scope,
        max_wait: float | None,
        headroom: float | None,
    ) -> None:
        self.budget = budget
        self.taken = self.amounts = amounts
        self.scope = scope
        self.max_wait = max_wait
        self.headroom = headroom
        self.state = self.order = NEW
        self.insists = False
        self.excess: Ticket | None = None  # what was settled above the reservation

    async def __aenter__(self) -> Self:
        if self.state != NEW:
            raise RuntimeError("a permit serves one call: reserve another")
        budget, loop, turn, paced = self.budget, get_running_loop(), None, 0.0
        try:
            if budget.pacer is not None:
                paced = await self._pace(budget.pacer)
            line = self.line = budget.line or budget.line_for(loop)
            line.lock.acquire()  # `with` would cost a tenth of the whole call, here and below
            try:
                now = loop.time()
                route = self.route = budget.routes.get(self.scope) or budget.route(self.scope, now)
                self.holding = route.closing
                take, queues = line.take, line.queues
                if (
                    take is None
                    or (queues and not queues.keys().isdisjoint(route.meters))
                    or take(self, now) is not None
                ):
                    turn = line.join(self, loop, now)
                else:
                    self.state = GRANTED
            finally:
                line.lock.release()
            if turn is not None:
                await turn
        except BaseException as error:
            if turn is not None:
                with line.lock:
                    line.leave(self, loop.time())
            if isinstance(error, SluiceError) and not budget.allowance:  # sessions tell their own
                budget.emit("gave_up", self.scope[1], error=type(error).__name__)
            raise
        if budget.hook is not None:
            budget.emit("admitted", self.scope[1], self.taken, seconds=paced + loop.time() - now)
        return self

    async def _pace(self, pacer: Pacer) -> float:
        began = clock()
        if not await pacer.wait(self.max_wait):
            raise self.budget.too_long("calls are being paced", pacer.interval, self.max_wait)
        waited = clock() - began
        self.max_wait = self.max_wait and max(0, self.max_wait - waited)
        return waited

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self.close()

    def close(self) -> None:
        if needs := self.holding:
            self.holding = ()
            line = self.line
            line.lock.acquire()
            try:
                line.ledger.release(self, needs)
                if line.queues:
                    line.freed(needs, clock())
            finally:
                line.lock.release()

    def settle(
        self,
        *,
        requests: float | None = None,
        tokens: float | None = None,
        cost: Mapping[str, float] | None = None,
    ) -> None:
        """Say what the call really used. Units left out stay as they are.

        What was not used is free at once. What was used above the reservation counts from now.
        """
        if self.state != GRANTED:
            raise RuntimeError("a permit can be settled only once it has been entered")
        base = self.amounts
        if self.excess is not None:
            base = [a + b for a, b in zip(base, self.excess.amounts, strict=True)]
        budget = self.budget
        used = budget.amounts(base, requests, tokens, cost)
        self.count_as(used)
        if budget.hook:
            budget.emit("settled", self.scope[1], used)

    def count_as(self, used: Sequence[float]) -> None:
        line = self.line
        line.lock.acquire()
        try:
            if self.excess is not None:
                line.ledger.lower(self.excess, [0] * len(used))
                self.excess = None
            if line.ledger.lower(self, used):
                pairs = list(zip(used, self.amounts, strict=True))
                self.excess = self.charge([max(0, new - old) for new, old in pairs])
                used = [min(pair) for pair in pairs]
            self.amounts = used
            if line.queues:
                line.freed(self.route.rates, clock())
        finally:
            line.lock.release()

    def charge(self, amounts: Sequence[float]) -> Ticket:
        """Count what has been spent already, whether or not it fits."""
        ticket = Ticket()
        ticket.route, ticket.taken, ticket.amounts = self.route, amounts, amounts
        with self.line.lock:
            self.line.ledger.charge(ticket, clock())
        return ticket

    def abandon(self) -> None:
        self.count_as([0] * len(self.taken))
        self.close()


class Limiter:
    """Admits calls, in order, when every one of its limits has room.

    `margin` is how long after its window a call is still counted, for its way to the server: by
    default 1% of the window, at most 1 s. `pace` spaces calls out, in calls a second.
    """

    def __init__(
        self,
        *limits: Limit,
        store: StoreLike | None = None,
        name: str | None = None,
        headroom: float = 0.2,
        margin: float | None = None,
        pace: Pace | None = None,
        max_queue: int | None = None,
        on_event: Hook | None = None,
    ) -> None:
        if not limits:
            raise ValueError("limits: give at least one Rate or Slots")
        opened = MemoryStore() if store is None else open_store(store)
        if isinstance(opened, SharedStore) and not name:
            raise ValueError("a shared store requires name=, which says whose budget this is")
        self._budget = budget = Budget(
            limits,
            opened,
            name or "limiter",
            headroom=headroom,
            margin=margin,
            pace=pace,
            max_queue=max_queue,
            on_event=on_event,
        )
        self._priced = UNSET not in budget.defaults
        self._must_close = any(not limit.per or limit.unit != "requests" for limit in limits)
        self._open: list[Permit] = []  # of `async with limiter`: alike, so any exit closes any one

    def reserve(
        self,
        *,
        requests: float = ONE,
        tokens: float | None = None,
        cost: Mapping[str, float] | None = None,
        key: str | None = None,
        model: str | None = None,
        account: str | None = None,
        max_wait: float | None = None,
        background: bool = False,
    ) -> Permit:
        """A permit for one call, to be entered with `async with`."""
        budget = self._budget
        amounts = budget.amounts(budget.defaults, requests, tokens, cost)
        if not self._priced and UNSET in amounts:
            raise budget.unpriced(amounts)
        if max_wait is not None:
            check_number("max_wait", max_wait, endless=True)
        headroom = budget.headroom if background else None
        return Permit(budget, amounts, (key, model, account), max_wait, headroom)

    def __aenter__(self) -> Coroutine[Any, Any, Permit]:
        budget = self._budget
        if not self._priced:
            raise budget.unpriced(budget.defaults)
        permit = Permit(budget, budget.defaults, _NO_SCOPE, None, None)
        return self._hold(permit) if self._must_close else permit.__aenter__()

    async def _hold(self, permit: Permit) -> Permit:
        self._open.append(await permit.__aenter__())
        return permit

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._must_close:
            self._open.pop().close()

    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]]
    ) -> Callable[P, Coroutine[Any, Any, T]]:
        """Decorate a coroutine function, so that each call pays the default cost."""
        if inspect.isasyncgenfunction(function) or not callable(function):
            raise TypeError(f"@limiter decorates a coroutine function, not {function!r}")

        @functools.wraps(function)
        async def gated(*args: P.args, **kwargs: P.kwargs) -> T:
            async with self.reserve():
                return await function(*args, **kwargs)

        return gated

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        return await report(self._budget)

    async def aclose(self) -> None:
        """Hand a shared store its last settlements, and disconnect if nobody else is using it."""
        await self._budget.line_for(get_running_loop()).flush()

    def __repr__(self) -> str:
        return f"<Limiter {self._budget.name!r}: {'; '.join(map(str, self._budget.limits))}>"
