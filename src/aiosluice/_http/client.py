"""What a session and a transport have in common: a provider's limiters, one for each origin."""

from __future__ import annotations

from dataclasses import replace

from .._limiter import LimiterOptions, flush
from ..providers import Provider, Retry, Tokens
from ..providers._endpoints import plainly_model_calls
from ..stores import MemoryStore, StoreLike, open_store
from .origin import Origin

_process_store = MemoryStore()


class Client:
    def __init__(
        self,
        provider: Provider,
        store: StoreLike | None,
        retry: Retry | None,
        options: LimiterOptions,
    ) -> None:
        if not isinstance(provider, Provider):
            raise TypeError(
                f"provider must be a Provider, such as providers.userbot(): {provider!r}"
            )
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be a Retry, such as Retry(attempts=3): {retry!r}")
        if not (provider.limits or provider.tokens):
            provider = replace(provider, tokens=Tokens(endpoint=plainly_model_calls))
        self.provider, self._retry = provider, retry or provider.retry
        self._store = _process_store if store is None else open_store(store)
        self._options = options
        self.origins: dict[str, Origin] = {}
        self._foreign: dict[str, Origin] = {}

    def origin(self, origin: str) -> Origin:
        """One that is the provider's own."""
        if origin not in self.origins:
            self.origins[origin] = Origin(
                self.provider, origin, self._store, self._retry, self._options
            )
        return self.origins[origin]

    def foreign(self, origin: str) -> Origin:
        """One that the provider only points to, such as a signed URL's. It sets its own limits."""
        if origin not in self._foreign:
            provider, options = Provider(self.provider.name), replace(self._options, pace=None)
            self._foreign[origin] = Origin(provider, origin, self._store, self._retry, options)
        return self._foreign[origin]

    def close(self) -> None:
        """End the calls under way. Later ones are served as usual."""
        for origin in (*self.origins.values(), *self._foreign.values()):
            origin.close()

    async def flush(self) -> None:
        await flush(self._store)
