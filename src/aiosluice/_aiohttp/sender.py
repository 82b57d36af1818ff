"""One request on aiohttp."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession
from aiohttp.client import DEFAULT_TIMEOUT
from multidict import CIMultiDict
from yarl import URL

from .._http import IDEMPOTENT, Attempt, SendError
from ..providers._headers import Headers
from ..providers._hidden import Opening
from . import internals
from .body import Body
from .silence import NO_LIMIT, READ_LIMIT, SilenceWatch, limit_wait_for_continue

_PEEK_BYTES, _PEEK_SECONDS = 65_536, 5  # for the body of a refusal


class AiohttpSender:
    """A redirect changes `method`, `url`, `headers` and `body`, and the same sender goes on."""

    def __init__(
        self, http: ClientSession, method: str, url: URL, body: Body | None, options: dict[str, Any]
    ) -> None:
        """`options` are aiohttp's, without those on redirects and `raise_for_status`."""
        self.http, self.method, self.url, self.body = http, method, url, body
        self.headers: CIMultiDict[str] = CIMultiDict()
        self._tracker: aiohttp.UploadTracker | None = None
        if options:
            self.headers.extend(options.pop("headers", None) or ())
            if params := options.pop("params", None):
                self.url = url.extend_query(params)
            if tracker := options.pop("upload_tracker", None):
                internals.begin_tracking(tracker)
                self._tracker = tracker
        options["headers"] = self.headers
        options["allow_redirects"] = options["raise_for_status"] = False
        self._options = options
        self._withheld: tuple[str, ...] = ()  # headers that not even the client's defaults may add
        self._silence: SilenceWatch | None = None
        self._reached_network = False  # in this attempt, as far as our middleware has seen

    @property
    def replayable(self) -> bool:
        return not (self.body and self.body.consumed)

    def load(self, document: Any) -> None:
        """Send this JSON from now on."""
        self.body = Body.of(self.http, document, None)
        self.headers.popall("Content-Length", None)

    def withhold(self, *credentials: str) -> None:
        """A redirect leaves the origin that these headers were meant for."""
        for name in credentials:
            self.headers.popall(name, None)
        self._options.pop("auth", None)
        self._options.pop("cookies", None)
        self.withhold_defaults(*credentials)

    def withhold_defaults(self, *credentials: str) -> None:
        """Keep the client's default credentials, which are for another origin, off the request."""
        self._withheld = tuple(name for name in credentials if name in self.http.headers)
        if self.http.auth and not (self._options.get("auth") or self.url.user):
            self._withheld += ("Authorization",)

    def allow_long_answer(self, silence: SilenceWatch) -> None:
        """Unless the user set a timeout, limit the server's silence and not the total time."""
        if self.http.timeout is DEFAULT_TIMEOUT and "timeout" not in self._options:
            self._silence = silence

    def close(self) -> None:
        """No more attempts will be made."""
        if self.body:
            self.body.on_writing = self.body.on_written = None
        if self._tracker:
            internals.end_tracking(self._tracker)

    def send(self, attempt: Attempt, body: bytes | None) -> Awaitable[ClientResponse]:
        data, options, http = self.body, self._options, self.http
        if body:
            data = Body(body)
            self.headers.popall("Content-Length", None)
        if data:
            data.on_written = attempt.written
        options["data"], self._reached_network = data, False
        theirs = options.get("middlewares")
        theirs = internals.middlewares_of(http) if theirs is None else theirs
        if silence := self._silence:  # a middleware may send another body in place of ours
            options["timeout"] = NO_LIMIT if data and data.size and not theirs else READ_LIMIT
            if data:
                data.on_writing = lambda protocol: silence.add(protocol, attempt)
        # aiohttp repeats an idempotent request by itself, and a middleware may repeat any.
        may_repeat = theirs or self.method in IDEMPOTENT
        expects = silence and (
            options.get("expect100") or "Expect" in self.headers or "Expect" in http.headers
        )
        if may_repeat or expects or self._withheld or self._tracker or http.trace_configs:
            options = {**options, "middlewares": (*(theirs or ()), self._middleware(attempt, data))}
        return http.request(self.method, self.url, **options)

    def _middleware(self, attempt: Attempt, body: Body | None) -> aiohttp.ClientMiddlewareType:
        async def innermost(request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
            attempt.leaving()
            for name in self._withheld:
                request.headers.popall(name, None)
            if self._tracker:
                internals.track(request, self._tracker)
            sending = send(request)
            if self._silence and "Expect" in request.headers:
                sending = limit_wait_for_continue(sending, body)
            try:
                response = await sending
            except BaseException as error:
                self._reached_network |= self.classify(error) in ("dropped", "aborted")
                raise
            self._reached_network = True
            return response

        return innermost

    def classify(self, error: BaseException) -> SendError:
        if isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch):
            return "aborted" if self._reached_network else "unsendable"
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return "dropped" if self._reached_network else "unsent"
        if isinstance(error, aiohttp.ClientConnectionError) and not isinstance(error, TimeoutError):
            return "dropped"
        # Any error that is neither the network's nor an interruption comes of a bad request.
        network = isinstance(error, aiohttp.ClientError | OSError) and not isinstance(
            error, ValueError
        )
        bad_request = isinstance(error, Exception) and not network and not self._reached_network
        return "unsendable" if bad_request else "aborted"

    def head(self, response: ClientResponse) -> tuple[int, Headers]:
        return response.status, response.headers

    async def peek(self, response: ClientResponse, whole: bool) -> bytes:
        if not response.content.is_eof():
            with suppress(Exception):  # the caller meets the same error on reading
                async with asyncio.timeout(None if whole else _PEEK_SECONDS):
                    await internals.fill_buffer(response, sys.maxsize if whole else _PEEK_BYTES)
        return b"".join(internals.arrived(response))

    async def peek_opening(self, response: ClientResponse, opening: Opening) -> None:
        content, broken = response.content, False
        while True:
            data = b"".join(internals.arrived(response))
            if opening.examine(data, broken or content.is_eof() or bool(content.exception())):
                return
            try:
                await internals.fill_buffer(response, len(data) + 1)
            except Exception:  # the caller meets the same error on reading
                broken = True

    def watch(self, response: ClientResponse, attempt: Attempt) -> None:
        content, connection, reader = response.content, response.connection, attempt.reader
        if reader:
            for chunk in internals.arrived(response):
                reader.feed(chunk)
        if connection is None or content.is_eof():
            attempt.finish(content.is_eof())
            return
        if reader:
            internals.tap(response, reader.feed)
        attempt.still_arriving()
        connection.add_callback(lambda: attempt.finish(content.is_eof()))
        internals.allow_collection(response, self.http.connector, attempt.abandoned)

    def discard(self, response: ClientResponse) -> None:
        response.release()
