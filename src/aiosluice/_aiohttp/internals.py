"""Every use of aiohttp's private names. None of these has a public form.

The tests exercise each against real servers, and pyproject.toml bounds aiohttp to what they ran on.
"""

from __future__ import annotations

import asyncio
import json
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from aiohttp import (
    BaseConnector,
    ClientMiddlewareType,
    ClientRequest,
    ClientResponse,
    ClientSession,
    TCPConnector,
    UploadTracker,
)

from .._core import jsontext
from .._limiter import open_file_limit


def serialize_json(http: ClientSession, value: Any) -> bytes:
    """Only a model call gets the faster writer: other APIs may want aiohttp's bytes signed."""
    if dumps := http._json_serialize_bytes:
        return dumps(value)
    theirs = http.json_serialize
    if theirs is json.dumps and type(value) is dict and "model" in value:
        return jsontext.dump(value)
    return theirs(value).encode()


def serializers_of(http: ClientSession) -> tuple[int, int]:
    """Equal for two open clients that write JSON alike."""
    return id(http.json_serialize), id(http._json_serialize_bytes)


def middlewares_of(http: ClientSession) -> Sequence[ClientMiddlewareType]:
    return http._middlewares


def set_history(response: ClientResponse, history: tuple[ClientResponse, ...]) -> None:
    response._history = history


# aiohttp lets an upload tracker see one call only, where one of our calls may be several of its.


def begin_tracking(tracker: UploadTracker) -> None:
    tracker._bind()


def track(request: ClientRequest, tracker: UploadTracker) -> None:
    request._upload_tracker = tracker


def end_tracking(tracker: UploadTracker) -> None:
    tracker._finalize()


# Usage must be read whether and however the caller reads the body. Trace hooks miss streamed reads.


def arrived(response: ClientResponse) -> Iterable[bytes]:
    """The body so far. A middleware may have read it already, and an empty one has no buffer."""
    return [response._body] if response._body else getattr(response.content, "_buffer", ())


async def fill_buffer(response: ClientResponse, enough: int) -> None:
    """Wait until the body has ended or failed, or this many bytes of it have arrived."""
    content = response.content
    content.set_read_chunk_size(enough)
    content._protocol.resume_reading()
    while not (content.is_eof() or content.exception()) and content._size < enough:
        await content._wait("read")


class _Tap(deque[bytes]):
    feed: Callable[[bytes], None]

    def append(self, chunk: bytes) -> None:
        deque.append(self, chunk)
        self.feed(chunk)


def tap(response: ClientResponse, feed: Callable[[bytes], None]) -> None:
    """Show `feed` each further chunk as it comes off the network."""
    buffer = response.content._buffer = _Tap(response.content._buffer)
    buffer.feed = feed


class _WeakProtocol:
    """Stands in for a protocol in a connector's sets, and is equal to it while it lives."""

    def __init__(self, protocol: object, on_collected: Callable[[_WeakProtocol], None]) -> None:
        self._hash = hash(protocol)
        self._protocol = weakref.ref(protocol, lambda _: on_collected(self))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._protocol()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol(), name)


def allow_collection(
    response: ClientResponse, connector: BaseConnector | None, on_collected: Callable[[], None]
) -> None:
    """Let a response be collected once its buffer is full and nobody refers to it or its content.

    A connector refers to every connection in use, and through it to the response, which would
    otherwise hold its slot until the session is closed.
    """
    connection = response.connection
    if connector is None or connection is None or connection.protocol not in connector._acquired:
        return
    protocol = connection.protocol
    sets: list[set[Any]] = [connector._acquired]
    sets += filter(None, [connector._acquired_per_host.get(connection._key)])

    def collected(stand_in: _WeakProtocol) -> None:
        if stand_in in sets[0]:
            for held in sets:
                held.discard(stand_in)
            on_collected()

    stand_in = _WeakProtocol(protocol, collected)
    for held in sets:
        held.discard(protocol)
        held.add(stand_in)


class Connector(TCPConnector):
    """It has no queue, so what is admitted leaves at once.

    Calls in flight may use over half of the files that the process can have open. So that idle
    connections of many sessions do not use up the rest, they are closed once they take a quarter.
    """

    _all: ClassVar[weakref.WeakSet[Connector]] = weakref.WeakSet()

    def __init__(self) -> None:
        super().__init__(limit=0)
        self._all.add(self)

    async def _create_connection(self, *arguments: Any, **options: Any) -> Any:
        pools = [
            pool for c in list(self._all) if c._loop is self._loop for pool in c._conns.values()
        ]
        if sum(map(len, pools)) > open_file_limit() // 4:
            for pool in pools:
                while pool:
                    pool.pop()[0].close()
        await asyncio.sleep(0)  # a socket is closed on the loop's next turn
        return await super()._create_connection(*arguments, **options)
