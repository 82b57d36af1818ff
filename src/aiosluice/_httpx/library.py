"""httpx or httpx2. They have the same names, but neither accepts the other's objects.

This package is type-checked against httpx2, and imports neither library.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from multidict import CIMultiDict

from .._core import bridge

if TYPE_CHECKING:
    import httpx2
    from httpx2 import AsyncByteStream as AsyncByteStream
    from httpx2 import SyncByteStream
else:
    AsyncByteStream = SyncByteStream = object  # `Library` gives the streams their real bases

S = TypeVar("S")

FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


def headers_of(message: httpx2.Request | httpx2.Response) -> CIMultiDict[str]:
    return CIMultiDict(
        [(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.headers.raw]
    )


class Library:
    def __init__(self, module: ModuleType) -> None:
        self.name = module.__name__
        self.module: Any = module
        self.Request: type[httpx2.Request] = module.Request
        self.Response: type[httpx2.Response] = module.Response
        self.ByteStream: type[httpx2.ByteStream] = module.ByteStream
        self.RequestError: type[httpx2.RequestError] = module.RequestError
        self._streams: dict[type, Any] = {}
        self.Upload, self.SyncUpload = self.stream(Upload), self.stream(SyncUpload)
        self.Pooled = self.stream(Pooled)
        self.Awaited, self.Blocking = self.stream(Awaited), self.stream(Blocking)

    def stream(self, ours: type[S]) -> type[S]:
        """One of our stream classes, as a subclass of the one that the library insists on."""
        if ours not in self._streams:
            module = self.module
            base = module.SyncByteStream if "__iter__" in vars(ours) else module.AsyncByteStream
            self._streams[ours] = type(ours.__name__, (ours, base), {"__module__": ours.__module__})
        joined: type[S] = self._streams[ours]
        return joined


class Upload(AsyncByteStream):
    """A request's body, which says when its last byte has left."""

    def __init__(self, source: AsyncIterable[bytes], written: Callable[[], None]) -> None:
        self._source, self._written = source, written

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._source:
            yield chunk
        self._written()


class SyncUpload(SyncByteStream):
    """The same, for a sync client."""

    def __init__(self, source: Iterable[bytes], written: Callable[[], None]) -> None:
        self._source, self._written = source, written

    def __iter__(self) -> Iterator[bytes]:
        yield from self._source
        self._written()


class Pooled(AsyncByteStream):
    """The body of an async response, which says when it no longer needs its connection."""

    def __init__(self, stream: AsyncByteStream, closed: Callable[[], Awaitable[None]]) -> None:
        self._stream = stream
        self._closed: Callable[[], Awaitable[None]] | None = closed

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        closed, self._closed = self._closed, None
        if closed:
            await self._stream.aclose()
            await closed()


class Awaited(AsyncByteStream):
    """The body of a sync response, as the asyncio code reads it."""

    def __init__(self, stream: SyncByteStream, closed: Callable[[], None]) -> None:
        self._stream = stream
        self._closed: Callable[[], None] | None = closed
        self._next: Callable[[], bytes | None] = partial(next, iter(stream), None)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        chunk = await bridge.blocking(self._next) if bridge.is_running() else self._next()
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        closed, self._closed = self._closed, None
        if closed:
            self._stream.close()
            closed()


class Blocking(SyncByteStream):
    """What the asyncio code made of that body, as a sync client reads it.

    Only closing it touches the limiter. Reading needs no loop, and without one it never suspends.
    """

    def __init__(self, stream: AsyncByteStream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        chunks = aiter(self._stream)
        while True:
            try:
                next(chunks.__anext__().__await__())
            except StopIteration as read:
                chunk = read.value
            except StopAsyncIteration:
                return
            else:
                raise RuntimeError("a hook of one blocking call cannot read another's response")
            yield chunk

    def close(self) -> None:
        bridge.run_cleanup(self._stream.aclose())
