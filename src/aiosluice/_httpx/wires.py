"""What does the sending: the user's transports, or connection pools of our own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._core import bridge
from .._core.per_loop import PerLoop
from .._core.runtime import fork_aware
from .library import Library
from .pools import Pools

if TYPE_CHECKING:
    from httpx2 import AsyncBaseTransport, BaseTransport, Request, Response

W = TypeVar("W")

ORIGINS = 4  # a pool keeps a connection to this many


class Wire(Protocol):
    """For either kind of client, it gives responses whose bodies are read with `await`."""

    def send(self, request: Request, written: Callable[[], None]) -> Awaitable[Response]: ...


def wires(library: Library, given: object) -> tuple[SyncWire | None, AsyncWire | None]:
    """`given` is what the user passed as `transport=`.

    A kind of client that it cannot serve gets None: pools of ours would go round the user's proxy.
    """
    module = library.module
    tls = cache(module.create_ssl_context)  # loading the certificates is slow
    limits = module.Limits(max_connections=None, max_keepalive_connections=ORIGINS)

    def make(kind: type) -> Any:
        return kind(verify=tls(), limits=limits)

    theirs: list[Any] = list(filter(None, given if isinstance(given, tuple) else [given]))
    for one in theirs:
        if not isinstance(one, module.BaseTransport | module.AsyncBaseTransport):
            kind = f"{type(one).__module__}.{type(one).__name__}"
            raise TypeError(f"transport must be one of {library.name}, or a pair, not {kind}")

    def wire(kind: Callable[..., W], base: type, default: type) -> W | None:
        fitting = next((one for one in theirs if isinstance(one, base)), None)
        return kind(library, fitting, partial(make, default)) if fitting or not theirs else None

    return (
        wire(SyncWire, module.BaseTransport, module.HTTPTransport),
        wire(AsyncWire, module.AsyncBaseTransport, module.AsyncHTTPTransport),
    )


class AsyncWire:
    def __init__(
        self,
        library: Library,
        given: AsyncBaseTransport | None,
        make: Callable[[], AsyncBaseTransport],
    ) -> None:
        self._library, self._given = library, given
        self._pools = PerLoop(partial(Pools, make), _close_all)

    def send(self, request: Request, written: Callable[[], None]) -> Awaitable[Response]:
        request.stream = self._library.Upload(request.stream, written)  # type: ignore[arg-type]
        return self._given.handle_async_request(request) if self._given else self._send(request)

    async def _send(self, request: Request) -> Response:
        async def give_back() -> None:
            if surplus := pools.take_back(pool):
                await surplus.aclose()

        pools = self._pools.get()
        pool = pools.lend()
        try:
            response = await pool.handle_async_request(request)
        except BaseException:
            await give_back()
            raise
        response.stream = self._library.Pooled(response.stream, give_back)  # type: ignore[arg-type]
        return response

    async def aclose(self) -> None:
        await (self._given or self._pools).aclose()


async def _close_all(pools: Pools[AsyncBaseTransport]) -> None:
    while drained := pools.drain():  # a new request may take one meanwhile
        for pool in drained:
            await pool.aclose()


class SyncWire:
    def __init__(
        self, library: Library, given: BaseTransport | None, make: Callable[[], BaseTransport]
    ) -> None:
        self._library, self._given, self._make = library, given, make
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        """A child that used its parent's connections would read replies meant for the parent."""
        self._pools = Pools(self._make)

    def send(self, request: Request, written: Callable[[], None]) -> Awaitable[Response]:
        request.stream = self._library.SyncUpload(request.stream, written)  # type: ignore[arg-type]
        return bridge.blocking(partial(self._send, request), _discard)

    def _send(self, request: Request) -> Response:
        def give_back() -> None:
            if not self._given and (surplus := self._pools.take_back(pool)):
                surplus.close()

        pool = self._given or self._pools.lend()
        try:
            response = pool.handle_request(request)
        except BaseException:
            give_back()
            raise
        response.stream = self._library.Awaited(response.stream, give_back)  # type: ignore[arg-type]
        return response

    def close(self) -> None:
        for pool in [self._given] if self._given else self._pools.drain():
            pool.close()


def _discard(response: Response) -> None:
    bridge.run_cleanup(response.aclose())
