"""What a session and a transport have in common: a provider's limiters, one for each origin."""

from __future__ import annotations

from typing import Any

from .._core.events import Hook
from .._limiter import Pace
from ..providers import Provider, Retry
from ..stores import MemoryStore, StoreLike, open_store
from .origin import Origin

_process_store = MemoryStore()


class Client:
    def __init__(
        self,
        provider: Provider,
        *,
        store: StoreLike | None,
        retry: Retry | None,
        headroom: float,
        margin: float | None,
        pace: Pace | None,
        max_queue: int | None,
        on_event: Hook | None,
    ) -> None:
        if not isinstance(provider, Provider):
            raise TypeError(
                f"provider must be a Provider, such as providers.userbot(): {provider!r}"
            )
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be a Retry, such as Retry(attempts=3): {retry!r}")
        self.provider, self._retry = provider, retry or provider.retry
        self._store = _process_store if store is None else open_store(store)
        self._pace = pace
        self._options: dict[str, Any] = {
            "headroom": headroom,
            "margin": margin,
            "max_queue": max_queue,
            "on_event": on_event,
        }
        self.origins: dict[str, Origin] = {}
        self._foreign: dict[str, Origin] = {}

    def origin(self, origin: str) -> Origin:
        """One that is the provider's own."""
        if origin not in self.origins:
            self.origins[origin] = self._make(self.provider, origin, self._pace)
        return self.origins[origin]

    def foreign(self, origin: str) -> Origin:
        """One that the provider only points to, such as a signed URL's. It sets its own limits."""
        if origin not in self._foreign:
            self._foreign[origin] = self._make(Provider(self.provider.name), origin, None)
        return self._foreign[origin]

    def _make(self, provider: Provider, origin: str, pace: Pace | None) -> Origin:
        return Origin(provider, origin, self._store, self._retry, pace=pace, **self._options)

    def close(self) -> None:
        """End the calls under way. Later ones are served as usual."""
        for origin in (*self.origins.values(), *self._foreign.values()):
            origin.close()

    async def flush(self) -> None:
        for origin in list(self.origins.values())[:1]:  # they share the store
            await origin.limiter.aclose()
