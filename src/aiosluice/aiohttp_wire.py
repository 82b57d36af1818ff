"""One request on aiohttp. Every use of aiohttp's private attributes is in this file."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession, payload
from aiohttp.abc import AbstractStreamWriter
from aiohttp.client import DEFAULT_TIMEOUT
from multidict import CIMultiDict
from yarl import URL

from .exchange import Attempt, Failure
from .exchange.call import IDEMPOTENT
from .providers.headers import Headers
from .providers.usage import parse_json

_JSON = CIMultiDict({aiohttp.hdrs.CONTENT_TYPE: "application/json"})
_NO_TOTAL = aiohttp.ClientTimeout(total=None, sock_connect=DEFAULT_TIMEOUT.sock_connect)
_REQUEST = ClientSession._request
_PEEK_BYTES, _PEEK_SECONDS = 65_536, 5  # for the body of a refusal


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def check_keywords(options: dict[str, Any], function: Callable[..., Any]) -> None:
    """aiohttp would find a mistyped one only after the call had waited and been charged."""
    if unknown := options.keys() - _keywords(function):
        raise TypeError(f"unexpected keyword argument {', '.join(map(repr, sorted(unknown)))}")


class Body(payload.Payload):
    """A request's body, which aiohttp may send many times, but not close."""

    _autoclose = True
    _encoding = _filename = None
    written: Callable[[], None] | None = None

    def __init__(self, value: bytes | payload.Payload) -> None:
        if isinstance(value, bytes):  # JSON, and all that the base class would set for it
            self._value, self._size, self._headers = value, len(value), _JSON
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

    async def document(self, most: float) -> Any:
        """The body parsed, if it is JSON of at most this many bytes, held in memory."""
        if isinstance(self._value, bytes):
            return parse_json(self._value)
        if (
            isinstance(self._value, payload.BytesPayload | payload.BytesIOPayload)
            and (self._size or 0) <= most
        ):
            return parse_json(bytes(await self._value.as_bytes()))
        return None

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

    async def close(self) -> None:
        """Called by aiohttp after each send."""

    async def release(self) -> None:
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
    """A request, which a redirect may change."""

    def __init__(
        self,
        http: ClientSession,
        method: str,
        url: URL,
        body: Body | None,
        options: dict[str, Any],
    ) -> None:
        """`options` are aiohttp's. Those that must span all attempts and hops are taken out."""
        self.http, self.method, self.url = http, method, url
        self.body, self._options = body, options
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.check, self._most_hops = http.raise_for_status, 10
        if options:
            check_keywords(options, _REQUEST)
            self.headers.extend(options.pop("headers", None) or ())
            if params := options.pop("params", None):
                self.url = url.extend_query(params)
            if (check := options.pop("raise_for_status", None)) is not None:
                self.check = check
            self._most_hops = options.pop("max_redirects", 10) or sys.maxsize
            self._most_hops *= bool(options.pop("allow_redirects", True))
        options["headers"] = self.headers
        options["allow_redirects"] = options["raise_for_status"] = False
        self.withheld: tuple[str, ...] = ()  # headers that not even the client's defaults may add
        self.history: tuple[ClientResponse, ...] = ()

    @property
    def replayable(self) -> bool:
        return not (self.body and self.body.consumed)

    def withhold(self, *credentials: str) -> None:
        """A redirect leaves the origin that these were meant for."""
        for name in credentials:
            self.headers.popall(name, None)
        self._options.pop("auth", None)
        self._options.pop("cookies", None)
        self.inherit_none(*credentials)

    def inherit_none(self, *credentials: str) -> None:
        """Keep the client's default credentials, which are for another origin, off the request."""
        self.withheld = tuple(name for name in credentials if name in self.http.headers)
        if self.http._default_auth and not (self._options.get("auth") or self.url.user):
            self.withheld += ("Authorization",)

    async def raise_for_status(self, response: ClientResponse) -> None:
        if not callable(self.check):
            return response.raise_for_status()
        try:
            await self.check(response)
        except BaseException:
            response.close()
            raise

    def lift_default_timeout(self) -> None:
        if self.http.timeout is DEFAULT_TIMEOUT:
            self._options.setdefault("timeout", _NO_TOTAL)

    def send(self, attempt: Attempt, body: bytes | None) -> Awaitable[ClientResponse]:
        data, options = self.body, self._options
        if body:
            data = Body(body)
            self.headers.popall("Content-Length", None)
        if data:
            data.written = attempt.written
        theirs = options.get("middlewares")
        theirs = self.http._middlewares if theirs is None else theirs
        if theirs or self.withheld or self.method in IDEMPOTENT:  # one call may be several sends

            def count(request: ClientRequest, send: ClientHandlerType) -> Awaitable[ClientResponse]:
                attempt.leaving()
                for name in self.withheld:
                    request.headers.popall(name, None)
                return send(request)

            options = {**options, "middlewares": (*(theirs or ()), count)}
        options["data"] = data
        return self.http._request(self.method, self.url, **options)

    def head(self, response: ClientResponse) -> tuple[int, Headers]:
        if self.history:
            response._history = self.history
        return response.status, response.headers

    def follow(self, response: ClientResponse) -> bool:
        """Turn to where a redirect points, by aiohttp's rules. False if it is the caller's."""
        location, status = response.headers.get("Location"), response.status
        if location is None or not self._most_hops:
            return False
        response.release()
        self.history += (response,)
        if len(self.history) >= self._most_hops:
            raise aiohttp.TooManyRedirects(self.history[0].request_info, self.history)
        try:
            self.url = self.url.join(URL(location, encoded=not self.http.requote_redirect_url))
        except ValueError as error:
            raise aiohttp.InvalidUrlRedirectClientError(location) from error
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise aiohttp.NonHttpUrlRedirectClientError(location)
        if (status == 303 and self.method != "HEAD") or (status < 303 and self.method == "POST"):
            self.method, self.body = "GET", None
            self.headers.popall("Content-Length", None)
        elif not self.replayable:
            raise aiohttp.ClientPayloadError(
                "Cannot follow the redirect: the body is a stream that cannot be read twice"
            )
        return True

    async def peek(self, response: ClientResponse, whole: bool) -> bytes:
        content = response.content
        if not content.is_eof():
            enough = sys.maxsize if whole else _PEEK_BYTES
            content.set_read_chunk_size(enough)
            with suppress(Exception):  # the caller meets the same error on reading
                async with asyncio.timeout(None if whole else _PEEK_SECONDS):
                    content._protocol.resume_reading()
                    while not (content.is_eof() or content.exception()) and content._size < enough:
                        await content._wait("read")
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
