"""An aiohttp session behind the gate."""

from __future__ import annotations

import json as jsonlib
import re
from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, Self

import aiohttp
import anyio
from aiohttp import ClientResponse, ClientSession
from yarl import URL

from .aiohttp_wire import AiohttpWire, Body, check_keywords
from .events import Hook
from .exchange import Call, Gates, Price, Quote, Terms
from .exchange.gate import origin_of
from .jobs import Follower, Job
from .pacing import Pace
from .providers import Provider, Request, Retry
from .status import Status
from .stores import StoreLike

_ABSOLUTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_CREDENTIALS = ("Authorization", "Cookie", "Proxy-Authorization", "x-api-key", "api-key")
_TERMS = frozenset(term.name for term in fields(Terms))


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

    def __aexit__(self, *error: Any) -> Awaitable[None]:
        return self._response.__aexit__(*error)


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
        check_keywords(http_options, ClientSession.__init__)
        self.provider, self._key, self._account = provider, _checked(api_key), account
        self._base, self._terms = base, Terms(account)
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
        self._signature = _Secret(provider.auth.prefix + (api_key or ""))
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
        with anyio.CancelScope(shield=True):  # a submit on the wire must still get its job's id
            try:
                if follower:
                    await follower.close()
            finally:
                self._closed = True
                self._gates.turn_away("Session is closed")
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
        return Pending(self._request(method.upper(), url, options))

    def get(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("GET", url, options))

    def post(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("POST", url, options))

    def put(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("PUT", url, options))

    def patch(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("PATCH", url, options))

    def delete(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("DELETE", url, options))

    def options(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("OPTIONS", url, options))

    def head(self, url: str | URL, **options: Any) -> Pending:
        return Pending(self._request("HEAD", url, {"allow_redirects": False, **options}))

    def quote(self, method: str, url: str | URL, *, json: Any = None) -> Quote:
        """What a request would reserve, or `NeverFits`. Nothing is spent or sent."""
        size = 0 if json is None else len(jsonlib.dumps(json))
        request = Request(method.upper(), _join(self._base, url)[0], json, size)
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

    async def job_ended(
        self,
        job_id: str,
        document: Any = None,
        *,
        api_key: str | None = None,
        account: str | None = None,
    ) -> None:
        """Report a webhook: the job's slot is free at once."""
        self._following().ended(str(job_id), document, {"api_key": api_key, "account": account})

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

    async def _request(
        self,
        method: str,
        target: str | URL,
        options: dict[str, Any],
        prepare: Callable[[Call[ClientResponse]], None] | None = None,
    ) -> ClientResponse:
        """What is left in `options` once we have taken ours goes to aiohttp."""
        http, provider = self._client(), self.provider
        json, data = options.pop("json", None), options.pop("data", None)
        url, origin = _join(self._base, target)
        terms, key = self._terms, None
        if options:
            terms, key = _take_terms(terms, options), _checked(options.pop("api_key", None))
        body = Body.of(http, json, data)
        try:
            wire = AiohttpWire(http, method, url, body, options)
            key = self._sign(wire, origin, key)
            # A fitted call is written out again later, when the caller's dict may have changed.
            rules = provider.tokens
            if body and (rules and rules.fit if data is None else rules or provider.cost):
                json = await body.document(provider.max_body)
            while True:  # each redirect hop passes the gate, so we follow them and not aiohttp
                request = Request(wire.method, wire.url, json, wire.body.size if wire.body else 0)
                call: Call[ClientResponse] = Call(
                    self._gates[origin], request, wire.headers, key, terms
                )
                call.sent = bool(wire.history)
                if prepare:
                    prepare(call)
                if call.price.generates:
                    wire.lift_default_timeout()
                response = await call.run(wire)
                if response.status not in _REDIRECTS or not wire.follow(response):
                    break
                if origin_of(wire.url) != origin:
                    origin, key = origin_of(wire.url), None
                    wire.withhold(*_CREDENTIALS, provider.auth.header)
                terms = replace(terms, max_wait=call.max_wait)
                if wire.method != method:
                    json, terms = None, replace(terms, tokens=None, cost=None)
        finally:
            if body:
                body.written = None
                if data is not None:
                    await body.release()
        if wire.check:
            await wire.raise_for_status(response)
        return response

    def _sign(self, wire: AiohttpWire, origin: str, key: str | None) -> str | None:
        """Add the key, unless the caller's headers hold one. Returns the key that is sent."""
        auth, headers = self.provider.auth, wire.headers
        if key is None and auth.header in headers:
            signature = headers[auth.header]
        elif origin != self._origin:
            wire.inherit_none(auth.header)
            return None
        elif key:
            headers[auth.header] = _Secret(auth.prefix + key)
            return key
        elif self._key:
            headers[auth.header] = self._signature
            return self._key
        elif not (signature := wire.http.headers.get(auth.header, "")):
            return None
        headers[auth.header] = _Secret(signature)
        return signature.removeprefix(auth.prefix)


@lru_cache(256)
def _join(base: URL, target: str | URL) -> tuple[URL, str]:
    """A request's URL and its origin. A relative one is appended to the base's path."""
    text = str(target)
    if _ABSOLUTE.match(text):
        url = URL(target)
    else:
        prefix = str(base.with_query(None).with_fragment(None)).rstrip("/")
        url = URL(
            f"{prefix}/{text.lstrip('/')}" if text else prefix, encoded=isinstance(target, URL)
        )
        url = url.extend_query(base.query) if base.query else url
    return url, origin_of(url)


def _take_terms(terms: Terms, options: dict[str, Any]) -> Terms:
    given = {name: options.pop(name) for name in _TERMS.intersection(options)}
    given = {name: value for name, value in given.items() if value is not None}
    return Terms(**{"account": terms.account, **given}) if given else terms


def _checked(key: str | None) -> str | None:
    if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
        raise ValueError("api_key must be printable ASCII text: does it end in a line break?")
    return key
