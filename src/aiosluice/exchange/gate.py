"""A provider's budget at one origin, and what this process has learned about it."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, TypeVar

from yarl import URL

from ..budget import Budget
from ..limits import Slots
from ..providers import Provider, Retry
from ..providers.fitting import Fit
from ..providers.prompts import Calibration
from ..status import Status, report
from ..stores import MemoryStore, StoreLike, open_store
from ..stores.memory import clock

log = logging.getLogger("aiosluice")

_process_store = MemoryStore()


K = TypeVar("K")
V = TypeVar("V")


class Recent(dict[K, V]):
    """A dict that drops its oldest key rather than grow without bound."""

    def add(self, key: K, value: V) -> V:
        if len(self) >= 1024:
            self.pop(next(iter(self)), None)
        return self.setdefault(key, value)


@dataclass
class Trouble:
    """An unbroken run of failures in one scope."""

    began: float
    calls: set[int] = field(default_factory=set)  # the first few that failed
    waves: int = 0  # pauses so far: failures that were in flight together count once
    until: float = inf  # it is over by then even if no call has succeeded
    least_share: float = 0  # the lowest that this wave may shrink us to


class Lore:
    """Shared by every session on a budget in this process."""

    def __init__(self) -> None:
        self.calibrations: Recent[tuple[str | None, int], Calibration] = Recent()
        self.fits: Recent[str | None, Fit] = Recent()
        self.troubles: Recent[str, Trouble] = Recent()
        self.schedules: Recent[str, Any] = Recent()  # of jobs, by the path that submits them
        self.job_sends: deque[float] = deque(maxlen=2000)  # when submits and polls left
        self.repeats = self.repeated_tokens = 0
        self._said: set[str] = set()

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, *values)


def origin_of(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}"


class Gate:
    def __init__(self, provider: Provider, retry: Retry, budget: Budget) -> None:
        self.provider, self.retry, self.budget = provider, retry, budget
        self.lore: Lore = budget.store.local.setdefault((Lore, budget.name), Lore())
        free = provider.tokens.reserve(0, 0) if provider.tokens else {}
        self.defaults = budget.overlay(budget.defaults, free)
        self.restamps = bool(provider.tokens and provider.tokens.restamp)
        windows = [limit.limit for limit in provider.limits if limit.unit == "tokens"]
        self.most_tokens = min(windows, default=inf)

    async def status(self) -> Status:
        status = await report(self.budget)
        return replace(status, repeats=self.lore.repeats, repeated_tokens=self.lore.repeated_tokens)


class Gates(dict[str, Gate]):
    """One client's gates, by origin."""

    def __init__(
        self, provider: Provider, store: StoreLike | None, retry: Retry | None, **options: Any
    ) -> None:
        if not isinstance(provider, Provider):
            raise TypeError(
                f"provider must be a Provider, such as providers.userbot(): {provider!r}"
            )
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be a Retry, such as Retry(attempts=3): {retry!r}")
        self.provider, self._retry, self._options = provider, retry or provider.retry, options
        self._store = _process_store if store is None else open_store(store)
        self._allowance = Slots(inf, scope=provider.scope, assumed=True)

    def __missing__(self, origin: str) -> Gate:
        limits = self.provider.limits
        sizes = [limit.limit for limit in limits if getattr(limit, "per", 0)]
        budget = Budget(
            limits,
            self._store,
            f"{self.provider.name} at {origin}",
            allowance=self._allowance,
            probe=max(sizes, default=inf) == inf,
            **self._options,
        )
        gate = self[origin] = Gate(self.provider, self._retry, budget)
        return gate

    def turn_away(self, reason: str) -> None:
        """Fail this client's calls that are waiting in line."""
        budgets = [gate.budget for gate in self.values()]
        line = budgets[0].line_for(asyncio.get_running_loop())
        with line.lock:
            # The line is searched only if need be, as sessions may come and go by the thousand.
            if any(budget.waiting for budget in budgets):
                for waiter in line.waiting():
                    if waiter.budget in budgets:
                        line.fail(waiter, RuntimeError(reason))
                line.serve(clock())

    async def flush(self) -> None:
        for gate in list(self.values())[:1]:  # they share the store, and so its line
            await gate.budget.line_for(asyncio.get_running_loop()).flush()
