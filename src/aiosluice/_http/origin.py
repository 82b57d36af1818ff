"""A provider at one origin: its limiter, and what this process remembers of its calls."""

from __future__ import annotations

from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf
from time import monotonic
from weakref import WeakKeyDictionary

from yarl import URL

from .._core.limits import Limit, largest_call
from .._core.recent import Recent
from .._core.runtime import log
from .._limiter import LONGEST_PAUSE, LimiterOptions, Server, ServerLimiter, Status, next_rank
from ..providers import Provider, Retry, Tokens
from ..providers._estimator import Estimator
from ..providers._fitting import Fit
from ..stores import Store
from .blame import Blame
from .delays import Delays
from .readings import Readings
from .resets import ResetClock
from .routes import Routes
from .streaks import FailureStreaks


def origin_of(url: URL) -> str:
    return f"{url.scheme}://{url.host_port_subcomponent}"


class History:
    """Shared by every client of one budget in this process."""

    def __init__(self) -> None:
        self.estimators: Recent[object, Estimator] = Recent()
        self.cached_prefixes: Recent[int, float] = Recent()
        self.fits: Recent[str | None, Fit] = Recent()
        self.streaks = FailureStreaks()
        self.delays = Delays()
        self.routes, self.blame = Routes(), Blame()
        self.resets: Recent[Hashable, ResetClock] = Recent()
        self.repeats = self.repeated_tokens = 0
        self.hits = self.merges = 0
        self._warnings: set[str] = set()

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, *values)


class Origin:
    def __init__(
        self,
        provider: Provider,
        origin: str,
        store: Store,
        retry: Retry,
        options: LimiterOptions,
        own: Sequence[Limit] = (),
    ) -> None:
        """`own` are the user's limits beside the provider's."""
        name, rules = f"{provider.name} at {origin}", provider.tokens
        self.store, self.retry = store, retry
        late_windows = bool(rules and rules.restamp)
        server = Server(provider.scope, bool(rules), late_windows, provider.shrinks)
        self.limiter = ServerLimiter(provider.limits, store, name, server, options, own)
        self.history = store.in_process((History, name), History)
        self.endpoint = lru_cache(256)((rules or Tokens()).endpoint)
        # For each loop that it was closed on, the rank below which calls may not go on.
        self._closed_at: WeakKeyDictionary[AbstractEventLoop, int] = WeakKeyDictionary()
        self._last_closed_at = 0  # the highest of those
        # Each ends a reply that is still arriving.
        self.downloads: dict[Callable[[], None], AbstractEventLoop] = {}
        self._describe(provider, own)

    def set_limits(self, provider: Provider, own: Sequence[Limit]) -> None:
        """`provider` differs from the last one only in its limits."""
        self.limiter.set_limits(provider.limits, own)
        self._describe(provider, own)

    def _describe(self, provider: Provider, own: Sequence[Limit]) -> None:
        self.provider, self.own_limits, rules = provider, own, provider.tokens
        history = self.history
        self.readings = Readings(
            provider, self.limiter, history.routes, history.blame, history.resets
        )
        units = self.limiter.units
        self.default_amounts = units.overlay(units.defaults, rules.reserve(0, 0) if rules else {})
        token_limits = [largest_call(limit) for limit in provider.limits if limit.unit == "tokens"]
        self.most_tokens = min(token_limits, default=inf)
        windows = [limit.per for limit in provider.limits if limit.per]
        self.longest_window = min(max([60, *windows]), LONGEST_PAUSE)  # that a call outlasts

    async def status(self) -> Status:
        status, history = await self.limiter.status(), self.history
        status = replace(status, hits=history.hits, merges=history.merges)
        return replace(status, repeats=history.repeats, repeated_tokens=history.repeated_tokens)

    def close(self) -> None:
        """On the running loop: fail the calls that wait, and free the slots of unread replies."""
        loop = get_running_loop()
        self._closed_at[loop] = self._last_closed_at = next_rank()
        self.limiter.interrupt(closed)
        for finish, its_loop in self.downloads.copy().items():
            if its_loop is loop or its_loop.is_closed():
                finish()

    def check_open(self, began_at: int) -> None:
        """Raise if it has been closed on the running loop since a call took this rank."""
        on_any_loop = began_at < self._last_closed_at
        if on_any_loop and began_at < self._closed_at.get(get_running_loop(), 0):
            raise closed()

    def count_was_lost(self) -> bool:
        """Whether the store lost its data so lately that it may have forgotten our own spending."""
        window = max((limit.per for limit in self.provider.limits if limit.per), default=0)
        return monotonic() - self.store.lost_at <= min(window, 900)


def closed() -> RuntimeError:
    return RuntimeError("Session is closed")
