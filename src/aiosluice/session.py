"""An aiohttp session behind the gate."""

from __future__ import annotations

import json as jsonlib
import re
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from contextlib import suppress
from typing import Any, Self

import aiohttp
from aiohttp import ClientResponse, ClientSession
from aiohttp.client import DEFAULT_TIMEOUT
from multidict import CIMultiDict
from yarl import URL

from .aiohttp_wire import AiohttpWire, Body, set_history
from .events import Hook
from .exchange import Call, Gates, Price, Quote
from .exchange.gate import origin_of
from .jobs import Follower, Job
from .pacing import Pace
from .providers import Provider, Request, Retry
from .status import Status
from .stores import StoreLike

_ABSOLUTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_CREDENTIALS = ("Authorization", "Cookie", "Proxy-Authorization", "x-api-key", "api-key")
_NO_TOTAL = aiohttp.ClientTimeout(total=None, sock_connect=DEFAULT_TIMEOUT.sock_connect)


class _Secret(str):
    """A header value that stays out of the reprs of aiohttp's errors."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'<key>'"


class Pending(Coroutine[Any, Any, ClientResponse]):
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

    async def __aexit__(self, *error: Any) -> None:
        await self._response.__aexit__(*error)


class Session:
    """Gates, sends, settles and retries every request to one service.

    `http` is a client of the caller's to send through, which is left open. Otherwise any further
    keywords, such as `headers` or `timeout`, go to the `aiohttp.ClientSession` that this one makes.
    """

    def __init__(
        self,
        provider: Provider,
        base_url: str | URL,
        *,
        api_key: str | None = None,
        account: str | None = None,
        store: StoreLike | None = None,
        headroom: float = 0.2,
        http: ClientSession | None = None,
        retry: Retry | None = None,
        margin: float | None = None,
        pace: Pace | None = None,
        max_queue: int | None = None,
        on_event: Hook | None = None,
        **http_options: Any,
    ) -> None:
        base = URL(base_url)
        if base.scheme not in ("http", "https") or not base.host:
            raise ValueError("base_url must begin with http:// or https:// and name a host")
        if http and http_options:
            raise TypeError(f"{', '.join(http_options)} cannot be given together with http=")
        self.provider, self._key, self._account = provider, _checked(api_key), account
        self._prefix, self._query = (
            str(base.with_query(None).with_fragment(None)).rstrip("/"),
            base.query,
        )
        self._gates = Gates(
            provider,
            store,
            retry,
            headroom=headroom,
            margin=margin,
            pace=pace,
            max_queue=max_queue,
            on_event=on_event,
        )
        self._origin = origin_of(base)
        self._gate = self._gates[self._origin]
        self._http, self._http_options = http, None if http else http_options
        self._follower: Follower | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        self._closed = False
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Jobs that are still running are logged, and keep their slots."""
        follower, self._follower = self._follower, None
        try:
            if follower:
                await follower.close()
        finally:
            self._closed = True
            if self._http and self._http_options is not None:
                http, self._http = self._http, None
                await http.close()
        await self._gates.flush()

    close = aclose

    def __repr__(self) -> str:
        return f"<Session {self._gate.budget.name}>"

    def request(self, method: str, url: str | URL, **options: Any) -> Pending:
        """Takes aiohttp's arguments, and also `max_wait`, `background`, `api_key`, `account`,
        `model`, `tokens`, `cost` and `in_flight`. A relative `url` is appended to `base_url`.
        """
        return Pending(self._request(method.upper(), url, **options))

    def get(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("GET", url, **options))

    def post(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("POST", url, **options))

    def put(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("PUT", url, **options))

    def patch(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("PATCH", url, **options))

    def delete(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("DELETE", url, **options))

    def options(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("OPTIONS", url, **options))

    def head(self, url: str | URL, *, allow_redirects: bool = False, **options: Any) -> Pending:
        return Pending(self._request("HEAD", url, allow_redirects=allow_redirects, **options))

    def quote(self, method: str, url: str | URL, *, json: Any = None) -> Quote:
        """What a request would reserve, or `NeverFits`. Nothing is spent or sent."""
        size = 0 if json is None else len(jsonlib.dumps(json))
        request = Request(method.upper(), self._resolve(url), json, size)
        return Price(self._gate, request, None, None, None).quote()

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        return await self._gate.status()

    async def submit(self, url: str | URL, *, poll: str, **options: Any) -> Job:
        """POST a job once a slot is free, and follow it at `poll`, in which `{id}` is its id.

        Takes the arguments of `request`, and the fields of `providers.Jobs` for this job alone.
        """
        return await self._following().submit(str(url), poll, options)

    async def attach(self, job_id: str, *, poll: str, **options: Any) -> Job:
        """Follow a job that was submitted earlier or elsewhere. This never waits for a slot."""
        return self._following().attach(str(job_id), poll, options)

    async def job_ended(self, job_id: str, document: Any = None, **whose: str | None) -> None:
        """Report a webhook: the job's slot is free at once. `whose` is `api_key` or `account`."""
        self._following().ended(str(job_id), document, whose)

    def _following(self) -> Follower:
        self._client()
        if self._follower is None:
            self._follower = Follower(self._gate, self._request, self._key, self._account)
        return self._follower

    def _client(self) -> ClientSession:
        if self._closed:
            raise RuntimeError("Session is closed")
        if self._http is None:
            options = dict(self._http_options or {})
            if "connector" not in options:  # what is admitted leaves at once
                options["connector"] = aiohttp.TCPConnector(limit=0)
            self._http = ClientSession(**options)
        return self._http

    def _resolve(self, url: str | URL) -> URL:
        text = str(url)
        if _ABSOLUTE.match(text):
            return URL(url)
        joined = URL(
            f"{self._prefix}/{text.lstrip('/')}" if text else self._prefix,
            encoded=isinstance(url, URL),
        )
        return joined.extend_query(self._query) if self._query else joined

    async def _request(
        self,
        method: str,
        target: str | URL,
        *,
        params: Any = None,
        json: Any = None,
        data: Any = None,
        headers: Any = None,
        allow_redirects: bool = True,
        max_redirects: int = 10,
        raise_for_status: bool | Callable[[ClientResponse], Awaitable[None]] | None = None,
        api_key: str | None = None,
        account: str | None = None,
        model: str | None = None,
        tokens: float | None = None,
        cost: Mapping[str, float] | None = None,
        max_wait: float | None = None,
        background: bool = False,
        in_flight: Callable[[bool], object] | None = None,
        _prepare: Callable[[Call[ClientResponse]], None] | None = None,
        **options: Any,
    ) -> ClientResponse:
        http, provider = self._client(), self.provider
        url = self._resolve(target).extend_query(params) if params else self._resolve(target)
        headers = CIMultiDict(headers or ())
        origin = origin_of(url)
        key = self._sign(headers, _checked(api_key), http) if origin == self._origin else None
        body = whole = Body.of(http, json, data)
        history: list[ClientResponse] = []
        withheld: tuple[str, ...] = ()
        try:
            if (
                body
                and json is None
                and (provider.tokens or provider.cost)
                and (body.size or 0) <= provider.max_body
            ):
                with suppress(ValueError, RecursionError):
                    json = jsonlib.loads(await body.in_memory())
            while True:  # each redirect hop passes the gate, so we follow them and not aiohttp
                if origin != self._origin and (history or provider.auth.header not in headers):
                    key, withheld = (
                        None,
                        (*_CREDENTIALS, provider.auth.header)
                        if history
                        else (provider.auth.header,),
                    )
                call: Call[ClientResponse] = Call(
                    self._gates[origin],
                    Request(method, url, json, body.size if body else 0),
                    headers,
                    key=key,
                    account=self._account if account is None else account,
                    model=model,
                    tokens=tokens,
                    cost=cost,
                    max_wait=max_wait,
                    background=background,
                    in_flight=in_flight,
                )
                call.sent = bool(history)
                if _prepare:
                    _prepare(call)
                if (
                    call.price.generates
                    and "timeout" not in options
                    and http.timeout is DEFAULT_TIMEOUT
                ):
                    options["timeout"] = _NO_TOTAL
                response = await call.run(
                    AiohttpWire(http, method, url, headers, body, options, withheld)
                )
                status = response.status
                if (
                    status not in _REDIRECTS
                    or not allow_redirects
                    or "Location" not in response.headers
                ):
                    break
                history.append(response)
                response.release()
                url = _follow(url, history, max_redirects)
                origin, max_wait = origin_of(url), call.max_wait
                if (status == 303 and method != "HEAD") or (status < 303 and method == "POST"):
                    method, body, json, tokens, cost = "GET", None, None, None, None
                    headers.popall("Content-Length", None)
                elif body and body.consumed:
                    raise aiohttp.ClientPayloadError(
                        "Cannot follow the redirect: the body is a stream that cannot be read twice"
                    )
        finally:
            if whole:
                await whole.release()
        if history:
            set_history(response, history)
        check = http.raise_for_status if raise_for_status is None else raise_for_status
        if callable(check):
            await check(response)
        elif check:
            response.raise_for_status()
        return response

    def _sign(self, headers: CIMultiDict[str], key: str | None, http: ClientSession) -> str | None:
        """Add the key, unless the caller's headers hold one. Returns the key that is sent."""
        auth = self.provider.auth
        if key is None and auth.header in headers:
            key = headers[auth.header].removeprefix(auth.prefix)
            headers[auth.header] = _Secret(headers[auth.header])
        elif key := key or self._key:
            headers[auth.header] = _Secret(auth.prefix + key)
        elif auth.header in http.headers:
            key = http.headers[auth.header].removeprefix(auth.prefix)
            headers[auth.header] = _Secret(http.headers[auth.header])
        return key


def _checked(key: str | None) -> str | None:
    if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
        raise ValueError("api_key must be printable ASCII text: does it end in a line break?")
    return key


def _follow(url: URL, history: list[ClientResponse], most: int) -> URL:
    if most and len(history) >= most:
        raise aiohttp.TooManyRedirects(history[0].request_info, tuple(history))
    location = history[-1].headers["Location"]
    try:
        url = url.join(URL(location))
    except ValueError as error:
        raise aiohttp.InvalidUrlRedirectClientError(location) from error
    if url.scheme not in ("http", "https") or not url.host:
        raise aiohttp.NonHttpUrlRedirectClientError(location)
    return url
