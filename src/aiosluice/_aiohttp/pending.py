"""What a session's request methods give."""

from __future__ import annotations

from collections.abc import Awaitable, Coroutine, Generator
from typing import Any

from aiohttp import ClientResponse


class PendingResponse(Coroutine[Any, Any, ClientResponse]):
    """A request, to be awaited or entered with `async with`."""

    __slots__ = ("_coroutine", "_response")

    def __init__(self, coroutine: Coroutine[Any, Any, ClientResponse]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, ClientResponse]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> ClientResponse:
        self._response = await self._coroutine
        return await self._response.__aenter__()

    def __aexit__(self, *error: Any) -> Awaitable[None]:
        return self._response.__aexit__(*error)
