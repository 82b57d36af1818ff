"""The gate for any coroutine: `Limiter`, and the permits that it gives."""

from __future__ import annotations

from asyncio import Task, current_task, get_running_loop
from collections.abc import Callable, Coroutine, Mapping, Sequence
from threading import get_ident
from typing import Any, ParamSpec, Self, TypeVar

from .._core import bridge
from .._core.errors import SluiceError
from .._core.events import Hook
from .._core.limits import Limit, Scope, check_number
from .._core.quota import Reservation
from .._core.runtime import running_loop
from ..stores import MemoryStore, SharedStore, StoreLike, open_store
from .ambient import ambient_options
from .base import BaseLimiter, LimiterOptions, check_limits
from .contests import Charge
from .decorator import gated
from .local import Pace
from .quotas import NO_SCOPE
from .scheduler import Scheduler
from .units import ONE
from .waiter import Waiter, next_rank

P = ParamSpec("P")
T = TypeVar("T")

_NEW, _WAITING, _OPEN, _CLOSED = range(4)


class Permit:
    """Permission to make one call, from `Limiter.reserve`.

    Entering it waits for room: `async with` in a coroutine, or `with` to block the thread.
    Leaving it gives back its slots.
    """

    __slots__ = ("_charge", "_limiter", "_max_wait", "_reservation", "_scheduler", "_state")

    _scheduler: Scheduler

    def __init__(self, limiter: Limiter, reservation: Reservation, max_wait: float | None) -> None:
        self._limiter = limiter
        self._reservation = reservation
        self._max_wait = max_wait
        self._state = _NEW
        self._charge: Charge | None = None

    async def __aenter__(self) -> Self:
        if self._state != _NEW:
            raise RuntimeError("a permit serves one call: reserve another")
        limiter, reservation, loop = self._limiter, self._reservation, get_running_loop()
        scheduler = self._scheduler = limiter._memory_scheduler or limiter._scheduler()
        take, now, quotas = limiter._take, loop.time(), reservation.quotas
        tenant = quotas.tenant
        if (
            take is None
            or limiter._local
            or (scheduler.waiters and not scheduler.is_clear(quotas.budget, quotas.keys))
            or (tenant is not None and scheduler.is_scarce(quotas.budget, now))
            or take(reservation, now) is not None
        ):
            self._state, future = _WAITING, loop.create_future()
            local, max_wait, queue_limit = limiter._local, self._max_wait, limiter._queue_limit
            waiter = Waiter(reservation, local, next_rank(), max_wait, queue_limit, future, now)
            try:
                scheduler.join(waiter)
                outcome = await future
                if outcome is not reservation:
                    raise limiter._error(outcome, max_wait)
            except BaseException as error:
                scheduler.leave(waiter)
                if isinstance(error, SluiceError):
                    model = reservation.quotas.scope.model
                    limiter._emit("gave_up", model, error=type(error).__name__)
                raise
            self._charge = waiter.charge
        elif tenant is not None:
            self._charge = scheduler.note_use(reservation, now)
        self._state = _OPEN
        if limiter._hook is not None:
            model, waited = reservation.quotas.scope.model, loop.time() - now
            limiter._emit("admitted", model, reservation.reserved, seconds=waited)
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._state == _OPEN:
            self._state = _CLOSED
            reservation, scheduler = self._reservation, self._scheduler
            if quotas := reservation.quotas.closing:
                scheduler.counts.release(reservation, quotas)
                if scheduler.waiters:
                    scheduler.wake(quotas)

    def __enter__(self) -> Self:
        try:
            return bridge.run(self.__aenter__())
        except KeyboardInterrupt:  # it may have been put off until after the admission
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._reservation.quotas.closing:
            bridge.run_without_loop(self.__aexit__(None, None, None))

    def settle(
        self,
        *,
        requests: float | None = None,
        tokens: float | None = None,
        cost: Mapping[str, float] | None = None,
    ) -> None:
        """Say what the call really used. Units left out stay as they are.

        What was not used is free at once. What was used above the reservation counts from now.
        The last settlement stands, even if it is made after the permit's block.
        """
        if self._state < _OPEN:
            raise RuntimeError("a permit can be settled only once it has been entered")
        limiter, reservation, scheduler = self._limiter, self._reservation, self._scheduler
        so_far = reservation.counted if reservation.excess is None else reservation.so_far()
        used = limiter._units.given(so_far, requests, tokens, cost)
        scheduler.counts.settle(reservation, used)
        if self._charge is not None:
            scheduler.correct(self._charge, used)
        if scheduler.waiters:
            scheduler.wake(reservation.quotas.declared)
        if limiter._hook is not None:
            limiter._emit("settled", reservation.quotas.scope.model, used)


class Limiter(BaseLimiter):
    """Admits calls, in order, when every one of its limits has room.

    Use `reserve` to give a call's cost and scope. `async with limiter`, `with limiter` and the
    decorator `@limiter` pay the default cost. Threads and tasks may use one limiter together.

    Args:
        limits: Any number of `Rate` and `Slots`.
        store: Where to count: "sqlite:///FILE", "redis://HOST", a Redis client or a store.
            By default the limiter has a budget of its own, in memory.
        name: The budget's name. Limiters with the same store and name count together.
        headroom: The share of each limit that background calls leave free.
        margin: Seconds for which a call is still counted after its window, for its way to the
            server. By default 1% of the window, and at most 1 s.
        pace: Spaces calls out, at this many a second or by an aiolimiter bucket.
        max_queue: With this many calls waiting, a further one raises `WaitTooLong`. If another
            tenant has more calls waiting, its newest raises instead.
        weights: Waiting tenants share the scarce limit in these proportions. The default is 1.
        on_event: Called with an `Event` at each step of a call.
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
        weights: Mapping[str, float] | None = None,
        on_event: Hook | None = None,
    ) -> None:
        self._must_close = _must_close(limits)
        opened = MemoryStore() if store is None else open_store(store)
        if isinstance(opened, SharedStore) and not name:
            raise ValueError("a shared store requires name=, which says whose budget this is")
        options = LimiterOptions(headroom, margin, pace, max_queue, on_event, weights)
        super().__init__(limits, opened, name or "limiter", options)
        self._entered: dict[Task[Any] | None, list[Permit]] = {}  # through `async with limiter`
        self._held: dict[Permit, int] = {}  # through `with limiter`, and by which thread

    def set_limits(self, *limits: Limit) -> None:
        """Replace the limits while calls run. Waiting calls follow the new ones at once.

        A limit with the same unit, period and scope as an old one keeps its count. A new unit, or
        a first `Slots` beside rates of requests, is refused: the calls under way have none.
        """
        if _must_close(limits) and not self._must_close and any(lim.per is None for lim in limits):
            raise ValueError(
                f"{self._name} has no Slots, and cannot gain one while it runs: "
                "give it one from the start"
            )
        self._change_limits(limits)

    def reserve(
        self,
        *,
        requests: float = ONE,
        tokens: float | None = None,
        cost: Mapping[str, float] | None = None,
        key: str | None = None,
        model: str | None = None,
        account: str | None = None,
        tenant: str | None = None,
        max_wait: float | None = None,
        background: bool | None = None,
    ) -> Permit:
        """A permit for one call, to be entered with `async with` or `with`.

        Args:
            requests, tokens, cost: What the call may use. `cost` maps other units to amounts.
            key, model, account: Whose call it is, for limits that count these apart.
            tenant: Whom it is for. Waiting tenants take fair turns, and a limit may cap each.
            max_wait: Raise `WaitTooLong` rather than wait more than this many seconds.
            background: Yield to other calls, and leave them the limiter's headroom.
        """
        units, cache = self._units, self._quotas
        amounts = units.given(units.defaults, requests, tokens, cost)
        if not units.all_have_defaults:
            units.require_all(amounts)
        if ambient := ambient_options():
            tenant = ambient.get("tenant") if tenant is None else tenant
            account = ambient.get("account") if account is None else account
            max_wait = ambient.get("max_wait") if max_wait is None else max_wait
            background = ambient.get("background") if background is None else background
        if max_wait is not None:
            check_number("max_wait", max_wait, endless=True)
        # A plain tuple is quicker to make than a `Scope`, and equal to it.
        quotas = cache.recent.get((key, model, account, None, tenant)) or cache.get(
            Scope(key, model, account, None, tenant)
        )
        headroom = self._headroom if background else None
        return Permit(self, Reservation(quotas, amounts, headroom), max_wait)

    def __aenter__(self) -> Coroutine[Any, Any, Permit]:
        units, cache = self._units, self._quotas
        if units.all_have_defaults and not ambient_options():
            quotas = cache.unscoped or cache.get(NO_SCOPE)
            permit = Permit(self, Reservation(quotas, units.defaults, None), None)
        else:
            permit = self.reserve()
        return self._enter(permit) if self._must_close else permit.__aenter__()

    async def _enter(self, permit: Permit) -> Permit:
        await permit.__aenter__()
        self._entered.setdefault(current_task(), []).append(permit)
        return permit

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        if self._must_close:
            task = self._entering_task()
            permit = self._entered[task].pop()
            if not self._entered[task]:
                del self._entered[task]
            await permit.__aexit__(kind, error, trace)

    def _entering_task(self) -> Task[Any] | None:
        """The task whose block is being left: this one, as a rule.

        A block may also end elsewhere, as when an abandoned async generator is closed. It is then
        taken to be that of a task which has ended, or else of one on this loop.
        """
        loop = running_loop()
        task = current_task() if loop else None
        if task in self._entered:
            return task
        tasks = [task for task in list(self._entered) if task]
        return max(tasks, key=lambda task: (task.get_loop() is loop, task.done()), default=None)

    def __enter__(self) -> Permit:
        permit = self.reserve().__enter__()
        if self._must_close:
            self._held[permit] = get_ident()
        return permit

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        """End this thread's innermost block. A generator's may have begun on another thread."""
        while held := self._held.copy():
            ours = (permit for permit in reversed(held) if held[permit] == get_ident())
            permit = next(ours, None) or next(iter(held))
            if self._held.pop(permit, None) is not None:  # unless another thread has just ended it
                return permit.__exit__(kind, error, trace)
        return None

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """Decorate a function, so that each call pays the default cost.

        A coroutine function's calls await their turn. A plain function's block their thread.
        """
        return gated(
            function, self.reserve, dict.fromkeys({limit.unit for limit in self._limits}, 0)
        )


def _must_close(limits: Sequence[Limit]) -> bool:
    """Whether the end of a call matters to any of these limits, which are checked."""
    if not limits:
        raise ValueError("limits: give at least one Rate or Slots")
    check_limits(limits)
    return any(limit.per is None or limit.unit != "requests" for limit in limits)
