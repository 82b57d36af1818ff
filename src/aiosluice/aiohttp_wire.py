"""One request on aiohttp. Every use of aiohttp's private attributes is in this file."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession, payload
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict
from yarl import URL

from .exchange import Attempt, Failure
from .exchange.call import IDEMPOTENT
from .providers.headers import Headers

_PEEK_SECONDS = 5  # for the body of a refusal


class Body(payload.Payload):
    """A request's body, which aiohttp may send many times, but not close."""

    _autoclose = True
    written: Callable[[], None] | None = None

    def __init__(self, value: bytes | payload.Payload) -> None:
        if isinstance(value, bytes):
            super().__init__(value, content_type="application/json")
            self._size = len(value)
        else:
            super().__init__(value, headers=value.headers)
            self._size = value.size

    @classmethod
    def of(cls, http: ClientSession, json: Any, data: Any) -> Body | None:
        if json is not None:
            if data is not None:
                raise ValueError("data and json parameters can not be used at the same time")
            dumps = http._json_serialize_bytes
            return cls(dumps(json) if dumps else http.json_serialize(json).encode())
        if data is None:
            return None
        data = data() if isinstance(data, aiohttp.FormData) else data
        try:
            return cls(payload.get_payload(data, disposition=None))
        except payload.LookupError:
            return cls(aiohttp.FormData(data)())

    @property
    def consumed(self) -> bool:
        return not isinstance(self._value, bytes) and self._value.consumed

    async def in_memory(self) -> bytes:
        held = isinstance(self._value, payload.BytesPayload | payload.BytesIOPayload)
        return bytes(await self._value.as_bytes()) if held else b""

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value.decode(encoding, errors))

    async def write(self, writer: AbstractStreamWriter) -> None:
        await self.write_with_length(writer, None)

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if isinstance(self._value, bytes):
            await writer.write(self._value[:content_length])
        else:
            await self._value.write_with_length(writer, content_length)
        if self.written:
            self.written()

    async def release(self) -> None:
        self.written = None
        if not isinstance(self._value, bytes):
            await self._value.close()

    def __deepcopy__(self, memo: object) -> Body:  # mocking libraries record the arguments
        return self


class _Tap(deque[bytes]):
    """Stands in for a response's buffer, to see each chunk as it comes off the network."""

    feed: Callable[[bytes], None]

    def append(self, chunk: bytes) -> None:
        deque.append(self, chunk)
        self.feed(chunk)


class AiohttpWire:
    def __init__(
        self,
        http: ClientSession,
        method: str,
        url: URL,
        headers: CIMultiDict[str],
        body: Body | None,
        options: dict[str, Any],
        withheld: Sequence[str],
    ) -> None:
        self._http, self._method, self._url, self._headers = http, method, url, headers
        self._body, self._options = body, options
        self._withheld = withheld  # headers that the client's defaults must not add

    @property
    def replayable(self) -> bool:
        return not (self._body and self._body.consumed)

    async def send(
        self, attempt: Attempt, body: bytes | None
    ) -> tuple[ClientResponse, int, Headers]:
        data, options = self._body, self._options
        if body:
            data = Body(body)
            self._headers.popall("Content-Length", None)
        if data:
            data.written = attempt.written
        theirs = options.get("middlewares")
        theirs = self._http._middlewares if theirs is None else theirs
        if theirs or self._withheld or self._method in IDEMPOTENT:  # one call may be several sends

            async def count(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
                attempt.leaving()
                for name in self._withheld:
                    request.headers.popall(name, None)
                return await handler(request)

            options = {**options, "middlewares": (*(theirs or ()), count)}
        response = await self._http.request(
            self._method,
            self._url,
            headers=self._headers,
            data=data,
            allow_redirects=False,
            raise_for_status=False,
            **options,
        )
        return response, response.status, response.headers

    async def peek(self, response: ClientResponse, whole: bool) -> bytes:
        content = response.content
        if not content.is_eof() and not content.exception():
            limit: Any = self._options.get("timeout") or self._http.timeout
            if whole:
                content.set_read_chunk_size(sys.maxsize)
                content._protocol.resume_reading()
            with suppress(Exception):  # the caller meets the same error on reading
                async with asyncio.timeout(
                    getattr(limit, "total", limit) if whole else _PEEK_SECONDS
                ):
                    await content.wait_eof()
        return response._body or b"".join(getattr(content, "_buffer", ()))

    def watch(self, response: ClientResponse, attempt: Attempt) -> None:
        content, connection = response.content, response.connection
        if reader := attempt.reader:
            # A middleware may have read the body already, and an empty one has no buffer.
            for chunk in [response._body] if response._body else getattr(content, "_buffer", ()):
                reader.feed(chunk)
        if connection is None or content.is_eof():
            attempt.finish(content.is_eof())
            return
        if reader:
            tap = content._buffer = _Tap(content._buffer)
            tap.feed = reader.feed
        connection.add_callback(lambda: attempt.finish(content.is_eof()))

    def discard(self, response: ClientResponse) -> None:
        response.release()

    def failure(self, error: BaseException) -> Failure | None:
        if isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch):
            return "hopeless"
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return "unsent"
        dropped = isinstance(error, aiohttp.ClientConnectionError)
        return "dropped" if dropped and not isinstance(error, TimeoutError) else None


def set_history(response: ClientResponse, history: Sequence[ClientResponse]) -> None:
    response._history = tuple(history)
