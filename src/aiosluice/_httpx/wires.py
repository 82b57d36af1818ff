"""What does the sending: the user's transports, or connection pools of our own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cache, partial
from threading import Lock
from typing import TYPE_CHECKING, Any, Protocol

from .._core import bridge
from .._core.per_loop import PerLoop
from .._core.runtime import fork_aware
from .library import Library

if TYPE_CHECKING:
    from httpx2 import AsyncBaseTransport, BaseTransport, Request, Response


class Wire(Protocol):
    """For either kind of client, it gives responses whose bodies are read with `await`."""

    def send(self, request: Request, written: Callable[[], None]) -> Awaitable[Response]: ...


def wires(library: Library, given: object) -> tuple[SyncWire, AsyncWire]:
    """`given` is what the user passed as `transport=`."""
    module = library.module
    transports: tuple[Any, ...] = given if isinstance(given, tuple) else (given,)
    if given is not None:
        for one in transports:
            if not isinstance(one, module.BaseTransport | module.AsyncBaseTransport):
                kind = f"{type(one).__module__}.{type(one).__name__}"
                raise TypeError(f"transport must be one of {library.name}, or a pair, not {kind}")
    tls = cache(module.create_ssl_context)  # loading the certificates is slow
    # With no queue in the pool, what is admitted leaves at once.
    unqueued = module.Limits(max_connections=None, max_keepalive_connections=100)

    def find(base: type) -> Any:
        return next((one for one in transports if isinstance(one, base)), None)

    def make(kind: type) -> Any:
        if given is not None:  # a pool of ours would go round the user's proxy, or their mock
            raise TypeError(
                f"this client needs a transport= like {library.name}.{kind.__name__}. To serve "
                "both kinds of client, give transport=(sync_transport, async_transport)"
            )
        return kind(verify=tls(), limits=unqueued)

    return (
        SyncWire(library, find(module.BaseTransport), partial(make, module.HTTPTransport)),
        AsyncWire(
            library, find(module.AsyncBaseTransport), partial(make, module.AsyncHTTPTransport)
        ),
    )


class AsyncWire:
    def __init__(
        self,
        library: Library,
        given: AsyncBaseTransport | None,
        make: Callable[[], AsyncBaseTransport],
    ) -> None:
        self._library, self._given = library, given
        self._pools = PerLoop(make, lambda pool: pool.aclose())

    def send(self, request: Request, written: Callable[[], None]) -> Awaitable[Response]:
        request.stream = self._library.Upload(request.stream, written)  # type: ignore[arg-type]
        return (self._given or self._pools.get()).handle_async_request(request)

    async def aclose(self) -> None:
        await (self._given or self._pools).aclose()


class SyncWire:
    def __init__(
        self, library: Library, given: BaseTransport | None, make: Callable[[], BaseTransport]
    ) -> None:
        self._library, self._given, self._make = library, given, make
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        """A child that used its parent's connections would read replies meant for the parent."""
        self._pool: BaseTransport | None = None
        self._making = Lock()

    async def send(self, request: Request, written: Callable[[], None]) -> Response:
        request.stream = self._library.SyncUpload(request.stream, written)  # type: ignore[arg-type]
        response = await bridge.blocking(partial(self._send, request), _close)
        response.stream = self._library.Awaited(response.stream)  # type: ignore[arg-type]
        return response

    def _send(self, request: Request) -> Response:
        return (self._given or self._pool or self._open_pool()).handle_request(request)

    def _open_pool(self) -> BaseTransport:
        with self._making:
            pool = self._pool = self._pool or self._make()
        return pool

    def close(self) -> None:
        pool, self._pool = self._given or self._pool, None
        if pool:
            pool.close()


def _close(response: Response) -> None:
    response.close()
