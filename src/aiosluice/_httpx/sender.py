"""Sending one request through httpx or httpx2."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterable, Awaitable
from typing import TYPE_CHECKING

from .._core.runtime import spawn
from .._http import Attempt, SendError
from ..providers._headers import Headers
from ..providers._hidden import Opening
from .library import FRAMING_HEADERS, Library, headers_of
from .streams import Download
from .wires import Wire

if TYPE_CHECKING:
    import httpx2

_closing: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class HttpxSender:
    """The `Sender` of one request."""

    refusal: httpx2.Response | None = None  # the last attempt's, if it was refused
    _cut: httpx2.RequestError | None = None  # what ended the body of that refusal early
    _begun: Download | None = None  # the last attempt's body, if its opening was examined

    def __init__(self, library: Library, wire: Wire, request: httpx2.Request) -> None:
        self._library, self._wire, self._request = library, wire, request
        # A form is rewound for each send, and has a length only if all its files can be.
        self.replayable = isinstance(request.stream, library.ByteStream) or (
            "content-length" in request.headers
            and type(request.stream).__name__ == "MultipartStream"
        )

    def send(self, attempt: Attempt, body: bytes | None) -> Awaitable[httpx2.Response]:
        # A copy, so that the caller's request stays as it is for a redirect to begin from.
        request = object.__new__(self._library.Request)
        vars(request).update(vars(self._request))
        self.refusal = self._cut = self._begun = None
        if body:
            request.stream, request.headers = self._library.ByteStream(body), request.headers.copy()
            request.headers["content-length"] = str(len(body))
        return self._wire.send(request, attempt.written)

    def head(self, response: httpx2.Response) -> tuple[int, Headers]:
        self._headers = headers_of(response)
        return response.status_code, self._headers

    async def peek(self, response: httpx2.Response, whole: bool) -> bytes:
        if whole:
            return await response.aread()
        try:
            body = await response.aread()
        except self._library.RequestError as error:
            self._cut = error  # the status and the headers still say what to do
            return b""
        self.refusal = response
        return body

    async def peek_opening(self, response: httpx2.Response, opening: Opening) -> None:
        if response.is_closed:
            opening.examine(response.content, True)
        else:
            self._begun = self._download(response, decode=True)
            await self._begun.read_ahead(opening)
        if opening.failure:
            status, body = opening.failure
            headers = response.headers.copy()
            for name in FRAMING_HEADERS:
                headers.pop(name, None)
            headers["content-type"] = "application/json"
            self.refusal = self._library.Response(status, headers=headers, content=body)

    def watch(self, response: httpx2.Response, attempt: Attempt) -> None:
        if self._cut:
            raise self._cut
        if response.is_closed:
            if attempt.reader:
                attempt.reader.feed(response.content)
            attempt.finish(True)
            return
        (self._begun or self._download(response, decode=bool(attempt.reader))).follow(attempt)

    def _download(self, response: httpx2.Response, decode: bool) -> Download:
        library = self._library
        stream: httpx2.AsyncByteStream = response.stream  # type: ignore[assignment]
        source: AsyncIterable[bytes] = stream
        if decode and "content-encoding" in self._headers:  # decode here, and only here
            source = library.Response(200, headers=response.headers, stream=stream).aiter_bytes()
            del response.headers["content-encoding"]
            response.headers.pop("content-length", None)
        download = response.stream = library.Download(stream, source, library.RequestError)
        return download

    def discard(self, response: httpx2.Response) -> None:
        """One that `peek` has read is closed already."""
        if not response.is_closed:
            _closing.add(task := spawn(response.aclose()))
            task.add_done_callback(_closing.discard)

    def classify(self, error: BaseException) -> SendError:
        httpx = self._library.module
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout):
            return "unsendable" if _untrusted(error) else "unsent"
        if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
            return "dropped"
        bad_request = isinstance(error, httpx.LocalProtocolError | httpx.UnsupportedProtocol)
        return "unsendable" if bad_request else "aborted"


def _untrusted(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError) or bool(cause and _untrusted(cause))
