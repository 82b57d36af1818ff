"""What a session and a transport have in common: a provider's limiters, one for each origin."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from .._core.limits import Limit
from .._limiter import LimiterOptions, check_limits, flush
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
        limits: Iterable[Limit] = (),
    ) -> None:
        _check_provider(provider)
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be a Retry, such as Retry(attempts=3): {retry!r}")
        if not (provider.limits or provider.tokens):
            provider = replace(provider, tokens=Tokens(endpoint=plainly_model_calls))
        self.provider, self._retry = provider, retry or provider.retry
        self._store = _process_store if store is None else open_store(store)
        self._options, self._own = options, _own_limits(limits)
        self.origins: dict[str, Origin] = {}
        self._foreign: dict[str, Origin] = {}

    def origin(self, origin: str) -> Origin:
        """One that is the provider's own."""
        if origin not in self.origins:
            self.origins[origin] = Origin(
                self.provider, origin, self._store, self._retry, self._options, self._own
            )
        return self.origins[origin]

    def foreign(self, origin: str) -> Origin:
        """One that the provider only points to, such as a signed URL's. It sets its own limits."""
        if origin not in self._foreign:
            provider, options = Provider(self.provider.name), replace(self._options, pace=None)
            self._foreign[origin] = Origin(provider, origin, self._store, self._retry, options)
        return self._foreign[origin]

    def set_limits(self, limits: Iterable[Limit], provider: Provider | None) -> None:
        """As `Session.set_limits`."""
        own, changed = _own_limits(limits), self.provider
        if provider is not None:
            _check_provider(provider)
            if provider.name != changed.name:
                raise ValueError(f"provider must be another {changed.name}, not {provider.name}")
            own, changed = own or self._own, replace(changed, limits=provider.limits)
        for origin in self.origins.values():
            origin.set_limits(changed, own)
        self.provider, self._own = changed, own

    def close(self) -> None:
        """End the calls under way on the running loop. Later ones are served as usual."""
        for origin in (*self.origins.values(), *self._foreign.values()):
            origin.close()

    async def flush(self) -> None:
        await flush(self._store)


def _check_provider(provider: Provider) -> None:
    if not isinstance(provider, Provider):
        raise TypeError(f"provider must be a Provider, such as providers.userbot(): {provider!r}")


def _own_limits(limits: Iterable[Limit]) -> tuple[Limit, ...]:
    if not isinstance(limits, Iterable):
        raise TypeError(f"limits must be a list of Rate and Slots, not {type(limits).__name__}")
    check_limits(own := tuple(limits))
    if any(not limit.per and limit.unit == "jobs" and "tenant" in limit.scope for limit in own):
        raise ValueError("job slots cannot be counted by tenant: a webhook does not name one")
    return own
