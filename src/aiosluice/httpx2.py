"""The gate as an httpx2 transport, which is how the OpenAI and Anthropic SDKs take it."""

from __future__ import annotations

import asyncio
import ssl
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Any

try:
    import httpx2
except ImportError as error:
    raise ImportError("aiosluice.httpx2 needs the `httpx2` extra of aiosluice") from error
from multidict import CIMultiDict
from yarl import URL

from ._core.events import Hook
from ._core.limits import Limit
from ._core.runtime import spawn
from ._http import Attempt, Call, CallOptions, Client, SendError, origin_of
from ._limiter import LimiterOptions, Pace, Status
from ._reuse import Cache, Identity, ReplyCache, Whole
from .errors import RetriesExhausted, SluiceError
from .providers import Provider, Request, Retry
from .providers._headers import Headers
from .providers._hidden import Opening
from .providers._usage import parse_json
from .stores import StoreLike

__all__ = ["Transport"]

_SDK_ATTEMPT = "x-stainless-retry-count"  # both SDKs number their own attempts in this header
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_FRAMING_HEADERS = (b"content-encoding", b"content-length", b"transfer-encoding")
_BODY_HEADERS = (*_FRAMING_HEADERS, b"content-type")
_last_error: ContextVar[Exception | None] = ContextVar("aiosluice_last_error", default=None)
_closing: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class Transport(httpx2.AsyncBaseTransport):
    """Gates, settles and retries the requests of an `httpx2.AsyncClient`.

    The key is read from each request's headers.

    Args:
        cache: Keeps whole replies to model calls. A request with the header
            `Cache-Control: no-store` neither reads nor writes it.
        tenant, max_wait, background: As for `Session.request`, but for every call.
            `call_options` overrides them.
        transport: What does the sending. By default, an `httpx2.AsyncHTTPTransport`.
        The others: As for `Session`.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        account: str | None = None,
        tenant: str | None = None,
        store: StoreLike | None = None,
        cache: Cache | None = None,
        limits: Iterable[Limit] = (),
        weights: Mapping[str, float] | None = None,
        headroom: float = 0.2,
        max_wait: float | None = None,
        background: bool = False,
        retry: Retry | None = None,
        margin: float | None = None,
        pace: Pace | None = None,
        max_queue: int | None = None,
        on_event: Hook | None = None,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        options = LimiterOptions(headroom, margin, pace, max_queue, on_event, weights)
        self._client = Client(provider, store, retry, options, limits)
        self._options = CallOptions(
            account=account, tenant=tenant, max_wait=max_wait, background=background
        )
        self._replies = ReplyCache.of(cache)
        unqueued = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
        self._inner = transport or httpx2.AsyncHTTPTransport(limits=unqueued)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request when the limits allow."""
        headers = _headers(request.headers)
        sdk_attempt = headers.get(_SDK_ATTEMPT)
        if sdk_attempt not in (None, "0") and (error := _last_error.get()):
            raise error  # we have tried already, or found that trying again is unsafe
        sender, for_sdk = _Sender(self._inner, request), sdk_attempt is not None
        try:
            call = self._call(sender, request, headers)
            shared = self._replies and await self._shared(call, sender, request, headers, for_sdk)
            response = shared or await _run(call, sender, for_sdk)
        except Exception as error:
            if not for_sdk:
                raise
            _last_error.set(surfaced := _for_sdk(error, headers))
            raise surfaced from surfaced.__cause__
        if for_sdk:
            _last_error.set(None)
            if response.status_code >= 400:
                response.headers["x-should-retry"] = "false"
        return response

    async def _shared(
        self,
        call: Call[httpx2.Response],
        sender: _Sender,
        request: httpx2.Request,
        headers: CIMultiDict[str],
        for_sdk: bool,
    ) -> httpx2.Response | None:
        """The reply from the cache, or to one of several identical calls. None for other calls."""
        if not self._replies or request.method != "POST":
            return None

        async def ask() -> Whole:
            response = await _run(call, sender, for_sdk)
            try:
                body = await response.aread()
            finally:
                await response.aclose()
            kept = _headers(response.headers)
            for name in _FRAMING_HEADERS:
                kept.popall(name.decode(), None)
            return Whole(response.status_code, kept, body)

        identity = Identity.of(call.request.url, headers.items(), call.options)
        manner = for_sdk, repr(request.extensions.get("timeout"))
        reply = await self._replies.answer(
            call.origin, identity, call.request.body, call.options, manner, ask
        )
        if reply is None:
            return None
        raw = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in reply.headers.items()]
        return httpx2.Response(reply.status, headers=raw, stream=httpx2.ByteStream(reply.body))

    def _call(
        self, sender: _Sender, request: httpx2.Request, headers: CIMultiDict[str]
    ) -> Call[httpx2.Response]:
        provider, (url, origin) = self._client.provider, _parse(str(request.url))
        names = (provider.auth.header, *_KEY_HEADERS)
        # The client copies extensions, and all but one of these headers, to a redirect's request.
        redirected_away = request.extensions.setdefault("aiosluice.origin", origin) != origin
        if redirected_away:
            for name in names:
                request.headers.pop(name, None)
                headers.popall(name, None)
        signed = headers.get(names[0]) or next((headers[n] for n in names if n in headers), None)
        key = signed and signed.removeprefix(provider.auth.prefix).removeprefix("Bearer ")
        length, body = headers.get("content-length"), None
        size = int(length) if length else None
        readable = (
            size and size <= provider.max_body and isinstance(request.stream, httpx2.ByteStream)
        )
        if readable and (provider.tokens or provider.cost or self._replies):
            body = parse_json(b"".join(request.stream))  # type: ignore[arg-type]
        where = self._client.foreign(origin) if redirected_away else self._client.origin(origin)
        options = self._options.in_context()
        if redirected_away:
            options = replace(options, tokens=None, cost=None)
        priced = Request(request.method, url, body, size)
        return Call(where, sender, priced, headers, key, options)

    async def status(self) -> Status:
        """That of the first origin called, which for an SDK is the only one."""
        for origin in self._client.origins.values():
            return await origin.status()
        return Status(self._client.provider.name, ())

    def set_limits(self, *limits: Limit, provider: Provider | None = None) -> None:
        """As `Session.set_limits`."""
        self._client.set_limits(limits, provider)

    async def aclose(self) -> None:
        """Calls that still wait raise `RuntimeError`."""
        self._client.close()
        await self._inner.aclose()
        await self._client.flush()


async def _run(call: Call[httpx2.Response], sender: _Sender, for_sdk: bool) -> httpx2.Response:
    try:
        return await call.run()
    except SluiceError:
        if for_sdk and sender.refusal:
            return sender.refusal  # of which the SDK makes the error that its users know
        raise


@lru_cache(256)
def _parse(text: str) -> tuple[URL, str]:
    url = URL(text, encoded=True)
    return url, origin_of(url)


def _headers(headers: httpx2.Headers) -> CIMultiDict[str]:
    return CIMultiDict(
        [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw]
    )


def _for_sdk(error: Exception, headers: Headers) -> Exception:
    if isinstance(error, RetriesExhausted) and isinstance(error.__cause__, httpx2.TransportError):
        return error.__cause__  # of which the SDK makes its APIConnectionError
    # Anthropic's SDK reports any error but its own as a failed connection: be one of its own.
    sdk = sys.modules.get("anthropic")
    if not (sdk and isinstance(error, SluiceError) and "anthropic-version" in headers):
        return error
    kind: Any = type(error)
    both = _mixed(kind, sdk.AnthropicError)(*error.args, **vars(error))
    both.__cause__ = error.__cause__
    return both


@lru_cache(None)
def _mixed(ours: type[SluiceError], theirs: type) -> type[SluiceError]:
    return type(ours.__name__, (ours, theirs), {"__reduce__": lambda e: (ours, e.args, vars(e))})


class _Upload(httpx2.AsyncByteStream):
    """A request's body, which says when its last byte has left."""

    def __init__(self, source: AsyncIterable[bytes], written: Callable[[], None]) -> None:
        self._source, self._written = source, written

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._source:
            yield chunk
        self._written()


class _Download(httpx2.AsyncByteStream):
    """A response's body, which feeds its attempt's reader and finishes the attempt."""

    def __init__(self, stream: httpx2.AsyncByteStream, source: AsyncIterable[bytes]) -> None:
        self._stream, self._chunks = stream, aiter(source)
        self._open = False  # it has an attempt, which has not ended
        self._ahead: list[bytes | Exception] = []  # read before the caller had the response

    async def read_ahead(self, opening: Opening) -> None:
        data = b""
        try:
            while not (data and opening.examine(data, False)):
                data += await anext(self._chunks)
        except (StopAsyncIteration, httpx2.RequestError) as end:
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
            self._finish(True)
            raise
        except httpx2.RequestError as error:
            _last_error.set(error)  # or an SDK would begin again, with a fresh set of attempts
            raise
        if self._open and (reader := self._attempt.reader):
            reader.feed(chunk)
        return chunk

    def _take_ahead(self) -> bytes:
        if isinstance(item := self._ahead.pop(0), bytes):
            return item
        raise item

    def _finish(self, complete: bool) -> None:
        if self._open:
            self._open = False
            self._attempt.finish(complete)

    async def aclose(self) -> None:
        self._finish(False)
        if aclose := getattr(self._chunks, "aclose", None):
            await aclose()
        await self._stream.aclose()

    def __del__(self) -> None:
        """A response that was dropped unclosed must not keep its slots."""
        if self._open:
            self._attempt.abandoned()


class _Sender:
    refusal: httpx2.Response | None = None  # the last attempt's, if it was refused
    _cut: httpx2.RequestError | None = None  # what ended the body of that refusal early
    _begun: _Download | None = None  # the last attempt's body, if its opening was examined

    def __init__(self, inner: httpx2.AsyncBaseTransport, request: httpx2.Request) -> None:
        self._inner, self._request = inner, request
        # A form is rewound for each send, and has a length only if all its files can be.
        self.replayable = isinstance(request.stream, httpx2.ByteStream) or (
            "content-length" in request.headers
            and type(request.stream).__name__ == "MultipartStream"
        )

    async def send(self, attempt: Attempt, body: bytes | None) -> httpx2.Response:
        # A copy, so that the caller's request stays as it is for a redirect to begin from.
        request = httpx2.Request.__new__(httpx2.Request)
        vars(request).update(vars(self._request))
        self.refusal = self._cut = self._begun = None
        if body:
            request.stream, request.headers = httpx2.ByteStream(body), request.headers.copy()
            request.headers["content-length"] = str(len(body))
        assert isinstance(request.stream, httpx2.AsyncByteStream)
        request.stream = _Upload(request.stream, attempt.written)
        return await self._inner.handle_async_request(request)

    def head(self, response: httpx2.Response) -> tuple[int, Headers]:
        self._headers = _headers(response.headers)
        return response.status_code, self._headers

    async def peek(self, response: httpx2.Response, whole: bool) -> bytes:
        if whole:
            return await response.aread()
        try:
            body = await response.aread()
        except httpx2.RequestError as error:  # the status and the headers still say what to do
            self._cut = error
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
            headers = [(k, v) for k, v in response.headers.raw if k.lower() not in _BODY_HEADERS]
            headers.append((b"content-type", b"application/json"))
            self.refusal = httpx2.Response(status, headers=headers, content=body)

    def watch(self, response: httpx2.Response, attempt: Attempt) -> None:
        if self._cut:
            raise self._cut
        if response.is_closed:
            if attempt.reader:
                attempt.reader.feed(response.content)
            attempt.finish(True)
            return
        (self._begun or self._download(response, decode=bool(attempt.reader))).follow(attempt)

    def _download(self, response: httpx2.Response, decode: bool) -> _Download:
        stream = response.stream
        assert isinstance(stream, httpx2.AsyncByteStream)
        source: AsyncIterable[bytes] = stream
        if decode and "content-encoding" in self._headers:  # decode here, and only here
            source = httpx2.Response(200, headers=response.headers, stream=stream).aiter_bytes()
            del response.headers["content-encoding"]
            response.headers.pop("content-length", None)
        download = response.stream = _Download(stream, source)
        return download

    def discard(self, response: httpx2.Response) -> None:
        """One that `peek` has read is closed already."""
        if not response.is_closed:
            _closing.add(task := spawn(response.aclose()))
            task.add_done_callback(_closing.discard)

    def classify(self, error: BaseException) -> SendError:
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout):
            return "unsendable" if _untrusted(error) else "unsent"
        if isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError):
            return "dropped"
        bad_request = isinstance(error, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol)
        return "unsendable" if bad_request else "aborted"


def _untrusted(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError) or bool(cause and _untrusted(cause))
