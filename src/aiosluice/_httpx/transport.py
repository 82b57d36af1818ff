"""A transport's life: each request becomes a `Call`, whichever kind of client sent it."""

from __future__ import annotations

from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from multidict import CIMultiDict
from yarl import URL

from .._core import bridge
from .._core.errors import SluiceError
from .._core.events import Hook
from .._core.limits import Limit
from .._http import Call, CallOptions, Client, origin_of
from .._limiter import LimiterOptions, Pace, Status
from .._reuse import Cache, Identity, ReplyCache, Whole
from ..providers import Provider, Request, Retry
from ..providers._usage import parse_json
from ..stores import StoreLike
from .library import FRAMING_HEADERS, Library, headers_of
from .sdks import ATTEMPT_HEADER, error_for_sdk, last_error
from .sender import HttpxSender
from .wires import Wire, wires

if TYPE_CHECKING:
    import httpx2

RequestT = TypeVar("RequestT")
ResponseT = TypeVar("ResponseT")
SyncT = TypeVar("SyncT")
AsyncT = TypeVar("AsyncT")

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class BaseTransport(Generic[RequestT, ResponseT, SyncT, AsyncT]):
    """Its parameters are one library's request, response and two kinds of transport."""

    _library: ClassVar[Library]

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
        transport: SyncT | AsyncT | tuple[SyncT, AsyncT] | None = None,
    ) -> None:
        """The key is read from each request's headers.

        Args:
            cache: Keeps whole replies to model calls. A request with the header
                `Cache-Control: no-store` neither reads nor writes it.
            tenant, max_wait, background: As for `Session.request`, but for every call.
                `call_options` overrides them.
            transport: What does the sending, in place of the library's default: a sync transport,
                an async one, or a pair of the two.
            The others: As for `Session`.
        """
        options = LimiterOptions(headroom, margin, pace, max_queue, on_event, weights)
        self._client = Client(provider, store, retry, options, limits)
        self._options = CallOptions(
            account=account, tenant=tenant, max_wait=max_wait, background=background
        )
        self._replies = ReplyCache.of(cache)
        self._sync, self._async = wires(self._library, transport)
        self._blocks = _Blocks()

    def handle_request(self, request: RequestT) -> ResponseT:
        """Send a request when the limits allow. The calling thread blocks until then."""
        response = bridge.run(self._handle(request, self._sync))
        if not isinstance(response.stream, self._library.ByteStream):
            response.stream = self._library.Blocking(response.stream)
        return response  # type: ignore[no-any-return]

    async def handle_async_request(self, request: RequestT) -> ResponseT:
        """Send a request when the limits allow."""
        return await self._handle(request, self._async)  # type: ignore[no-any-return]

    async def status(self) -> Status:
        """That of the first origin called, which for an SDK is the only one."""
        for origin in list(self._client.origins.values()):
            return await origin.status()
        return Status(self._client.provider.name, ())

    def set_limits(self, *limits: Limit, provider: Provider | None = None) -> None:
        """As `Session.set_limits`."""
        self._client.set_limits(limits, provider)

    def close(self) -> None:
        """Sync calls that still wait raise `RuntimeError`. Async ones go on."""
        bridge.run_last(self._end_sync_calls())
        if self._sync:
            self._sync.close()

    async def aclose(self) -> None:
        """Calls that still wait on this event loop raise `RuntimeError`. Others go on."""
        self._client.close()
        if self._async:
            await self._async.aclose()
        await self._client.flush()

    async def _end_sync_calls(self) -> None:
        self._client.close()
        await self._client.flush()

    # Clients that share a transport each enter it. Only the last one to leave closes it.

    def __enter__(self) -> Self:
        self._blocks.enter(None)
        return self

    def __exit__(self, *error: object) -> None:
        if self._blocks.leave(None):
            self.close()

    async def __aenter__(self) -> Self:
        self._blocks.enter(get_running_loop())
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._blocks.leave(get_running_loop()):
            await self.aclose()

    async def _handle(self, request: Any, wire: Wire | None) -> Any:
        library, headers = self._library, headers_of(request)
        sdk_attempt = headers.get(ATTEMPT_HEADER)
        if sdk_attempt not in (None, "0") and (error := last_error.get()):
            raise error  # we have tried already, or found that trying again is unsafe
        for_sdk = sdk_attempt is not None
        try:
            if not isinstance(request, library.Request):
                raise _wrong_library(library)
            if wire is None:
                raise TypeError(
                    "transport= cannot serve this kind of client. To serve sync and async "
                    "clients, give transport=(sync_transport, async_transport)"
                )
            sender = HttpxSender(library, wire, request)
            call = self._call(sender, request, headers)
            shared = self._replies and await self._shared(call, sender, request, headers, for_sdk)
            response = shared or await _run(call, sender, for_sdk)
        except Exception as error:
            if not for_sdk:
                raise
            last_error.set(surfaced := error_for_sdk(error, headers, library.RequestError))
            raise surfaced from surfaced.__cause__
        if for_sdk:
            last_error.set(None)
            if response.status_code >= 400:
                response.headers["x-should-retry"] = "false"
        return response

    async def _shared(
        self,
        call: Call[httpx2.Response],
        sender: HttpxSender,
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
            kept = headers_of(response)
            for name in FRAMING_HEADERS:
                kept.popall(name, None)
            return Whole(response.status_code, kept, body)

        identity = Identity.of(call.request.url, headers.items(), call.options)
        manner = for_sdk, repr(request.extensions.get("timeout"))
        reply = await self._replies.answer(
            call.origin, identity, call.request.body, call.options, manner, ask
        )
        if reply is None:
            return None
        raw = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in reply.headers.items()]
        library = self._library
        return library.Response(reply.status, headers=raw, stream=library.ByteStream(reply.body))

    def _call(
        self, sender: HttpxSender, request: httpx2.Request, headers: CIMultiDict[str]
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
        length, body, stream = headers.get("content-length"), None, request.stream
        size = int(length) if length else None
        wanted = provider.tokens or provider.cost or self._replies
        fits = size and size <= provider.max_body
        if wanted and fits and isinstance(stream, self._library.ByteStream):
            body = parse_json(b"".join(stream))
        where = self._client.foreign(origin) if redirected_away else self._client.origin(origin)
        options = self._options.in_context()
        if redirected_away:
            options = replace(options, tokens=None, cost=None)
        priced = Request(request.method, url, body, size)
        return Call(where, sender, priced, headers, key, options)


class _Blocks:
    """Counts the open `with` blocks of each event loop, and under None those of sync clients."""

    def __init__(self) -> None:
        self._open: list[AbstractEventLoop | None] = []  # each step on a list is atomic

    def enter(self, loop: AbstractEventLoop | None) -> None:
        self._open.append(loop)

    def leave(self, loop: AbstractEventLoop | None) -> bool:
        """True for the last."""
        self._open.remove(loop)
        return loop not in self._open


async def _run(call: Call[httpx2.Response], sender: HttpxSender, for_sdk: bool) -> httpx2.Response:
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


def _wrong_library(library: Library) -> TypeError:
    theirs = "httpx" if library.name == "httpx2" else "httpx2"
    return TypeError(
        f"this client is built on {theirs}: use aiosluice.{theirs}.Transport, "
        f"not aiosluice.{library.name}.Transport"
    )
