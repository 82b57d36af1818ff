"""The bodies of requests and responses. `Library` joins each class to one library's base class."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from .._core import bridge
from .._http import Attempt
from ..providers._hidden import Opening
from .sdks import last_error

if TYPE_CHECKING:
    from httpx2 import AsyncByteStream, SyncByteStream
else:
    AsyncByteStream = SyncByteStream = object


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


class Download(AsyncByteStream):
    """A response's body, which feeds its attempt's reader and finishes the attempt."""

    def __init__(
        self, stream: AsyncByteStream, source: AsyncIterable[bytes], broken: type[Exception]
    ) -> None:
        """`source` is `stream`, or its decoded form. `broken` is the library's `RequestError`."""
        self._stream, self._chunks, self._broken = stream, aiter(source), broken
        self._open = False  # it has an attempt, which has not ended
        self._complete = False
        self._ahead: list[bytes | Exception] = []  # read before the caller had the response

    async def read_ahead(self, opening: Opening) -> None:
        data = b""
        try:
            while not (data and opening.examine(data, False)):
                data += await anext(self._chunks)
        except (StopAsyncIteration, self._broken) as end:
            opening.examine(data, True)
            self._ahead.append(end)
        if data:
            self._ahead.insert(0, data)

    def follow(self, attempt: Attempt) -> None:
        self._attempt, self._open = attempt, True
        attempt.still_arriving()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = self._take_ahead() if self._ahead else await anext(self._chunks)
        except StopAsyncIteration:
            self._complete = True
            raise
        except self._broken as error:
            last_error.set(error)  # or an SDK would begin again, with a fresh set of attempts
            raise
        if self._open and (reader := self._attempt.reader):
            reader.feed(chunk)
        return chunk

    def _take_ahead(self) -> bytes:
        if isinstance(item := self._ahead.pop(0), bytes):
            return item
        raise item

    async def aclose(self) -> None:
        """The library calls this at the end of the body, too."""
        if self._open:
            self._open = False
            self._attempt.finish(self._complete)
        if aclose := getattr(self._chunks, "aclose", None):
            await aclose()
        await self._stream.aclose()

    def __del__(self) -> None:
        """A response that was dropped unclosed must not keep its slots."""
        if self._open:
            self._attempt.abandoned()


class Blocking(SyncByteStream):
    """An `Awaited` body, or the `Download` around it, as a sync client reads it.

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
