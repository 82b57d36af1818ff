"""An aiohttp session behind the gate."""

from __future__ import annotations

import json as jsonlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, Unpack, overload

import aiohttp
import anyio
from aiohttp import ClientResponse, ClientSession
from multidict import CIMultiDict
from yarl import URL

from .._core.events import Hook
from .._http import Call, CallOptions, Client, GroupCall, Pricing, Quote, Response, origin_of
from .._http.options import check_api_key
from .._http.origin import closed
from .._jobs import Caller, Job, JobTracker, Owner
from .._limiter import LimiterOptions, Pace, Status
from .._reuse import Cache, Reuse, Vector
from ..providers import Provider, Request, Retry
from ..stores import StoreLike
from . import internals
from .body import Body
from .gateway import AiohttpGateway
from .options import (
    AttachOptions,
    EmbedOptions,
    HttpOptions,
    RequestOptions,
    SubmitOptions,
    check_keywords,
)
from .pending import PendingResponse
from .redirects import REDIRECTS, follow
from .sender import AiohttpSender
from .signing import Signer
from .silence import SilenceWatch
from .urls import choose_base, join


class Session:
    """Gates, sends, settles and retries every request to one service.

    Use it with `async with`, or call `aclose`.

    Args:
        provider: The service, such as `providers.userbot()` or `Provider("acme", Rate(100))`.
        base_url: Relative URLs are appended to it. The key is sent to no other origin.
            By default, the provider's own, if its vendor publishes one.
        api_key, account: Whose calls these are, unless a call says otherwise.
        store: Where to count: "sqlite:///FILE", "redis://HOST", a Redis client or a store.
            By default, all the sessions of a process count together in memory.
        cache: Keeps the model answers that `fetch` and `embed` get.
        http: An aiohttp session of yours to send through, which is left open.
        retry: In place of the provider's.
        headroom, margin, pace, max_queue, on_event: As for `Limiter`.
        http_options: For the `aiohttp.ClientSession` that is made if `http` is not given.
    """

    def __init__(
        self,
        provider: Provider,
        base_url: str | URL | None = None,
        *,
        api_key: str | None = None,
        account: str | None = None,
        store: StoreLike | None = None,
        cache: Cache | None = None,
        headroom: float = 0.2,
        http: ClientSession | None = None,
        retry: Retry | None = None,
        margin: float | None = None,
        pace: Pace | None = None,
        max_queue: int | None = None,
        on_event: Hook | None = None,
        **http_options: Unpack[HttpOptions],
    ) -> None:
        if http and http_options:
            raise TypeError(f"{', '.join(http_options)} cannot be given together with http=")
        check_keywords(http_options, HttpOptions.__optional_keys__)
        check_api_key(api_key)
        options = LimiterOptions(headroom, margin, pace, max_queue, on_event)
        self._client = Client(provider, store, retry, options)
        base = choose_base(provider, base_url)
        self.provider, self._options = provider, CallOptions(account=account)
        self._base, self._base_origin = base, origin_of(base)
        self._key, self._signer = api_key, Signer(provider.auth, api_key, self._base_origin)
        self._origin = self._client.origin(self._base_origin)
        gateway = AiohttpGateway(base, self._signer, self._open_http, self._send)
        self._reuse = Reuse(self._origin, gateway, cache)
        self._http, self._http_options = http, None if http else http_options
        self._jobs: JobTracker | None = None
        self._silence = SilenceWatch()
        self._closed = False

    async def __aenter__(self) -> Self:
        self._closed = False
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Waiting calls raise `RuntimeError`. Running jobs are logged, and keep their slots."""
        with anyio.CancelScope(shield=True):  # a submit on the wire must still get its job's id
            try:
                if self._jobs is not None:  # it takes no more jobs, but still sends for its own
                    await self._jobs.close()
            finally:
                self._closed, self._jobs, self._silence = True, None, SilenceWatch()
                self._client.close()
                await self._reuse.close()
                if self._http and self._http_options is not None:
                    http, self._http = self._http, None
                    await http.close()
            await self._client.flush()

    close = aclose

    def __repr__(self) -> str:
        return f"<Session {self._origin.limiter.name}>"

    @property
    def base_url(self) -> URL:
        """The one that was given, or else the provider's."""
        return self._base

    def request(
        self, method: str, url: str | URL, **options: Unpack[RequestOptions]
    ) -> PendingResponse:
        """Send a request when the limits allow. Await it, or enter it with `async with`.

        It takes aiohttp's keywords, gives an `aiohttp.ClientResponse`, and also takes:

        Args:
            max_wait: Raise `WaitTooLong` rather than wait more than this many seconds in all.
            background: Yield to other calls, and leave them the session's headroom.
            api_key, account, model: In place of the session's, or of the body's model.
            tenant: Whom the call is for. It is never sent.
            tokens, cost: What to reserve, in place of the estimate.
            in_flight: Called with True just before an attempt leaves, and with False when the call
                goes back to waiting. If it raises, nothing is sent.
        """
        return PendingResponse(self._send(method.upper(), url, self._options, options))

    def get(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a GET. See `request`."""
        return PendingResponse(self._send("GET", url, self._options, options))

    def post(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a POST. See `request`."""
        return PendingResponse(self._send("POST", url, self._options, options))

    def put(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a PUT. See `request`."""
        return self.request("PUT", url, **options)

    def patch(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a PATCH. See `request`."""
        return self.request("PATCH", url, **options)

    def delete(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a DELETE. See `request`."""
        return self.request("DELETE", url, **options)

    def options(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send an OPTIONS. See `request`."""
        return self.request("OPTIONS", url, **options)

    def head(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a HEAD, which by default follows no redirect. See `request`."""
        options.setdefault("allow_redirects", False)
        return self.request("HEAD", url, **options)

    async def fetch(
        self,
        url: str | URL,
        *,
        method: str | None = None,
        cache: bool = True,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Send a request and give its parsed JSON, or None if the reply is empty.

        It is a POST if it has `json` or `data`, and otherwise a GET. It takes the keywords of
        `request`. With `cache=False`, the session's cache is neither read nor written.

        Raises:
            RequestFailed: The status is not 2xx, the reply is not JSON or the connection broke.
        """
        check_keywords(options, RequestOptions.__optional_keys__)
        keywords = dict(options)
        return await self._reuse.fetch(method, url, self._options.taking(keywords), keywords, cache)

    @overload
    async def embed(  # type: ignore[overload-overlap]
        self,
        texts: str,
        *,
        model: str,
        path: str = ...,
        body: Mapping[str, Any] | None = ...,
        cache: bool = ...,
        **options: Unpack[EmbedOptions],
    ) -> Vector: ...

    @overload
    async def embed(
        self,
        texts: Iterable[str],
        *,
        model: str,
        path: str = ...,
        body: Mapping[str, Any] | None = ...,
        cache: bool = ...,
        **options: Unpack[EmbedOptions],
    ) -> list[Vector]: ...

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        model: str,
        path: str = "/v1/embeddings",
        body: Mapping[str, Any] | None = None,
        cache: bool = True,
        **options: Unpack[EmbedOptions],
    ) -> Vector | list[Vector]:
        """The vector of one text, or the vectors of any number of texts in their order.

        Concurrent calls with the same arguments share requests, which are sized to the quota.
        `body` adds fields such as `dimensions`. The other keywords are as for `fetch`.

        Raises:
            EmbeddingFailed: Some texts of a list failed. It holds the vectors of the others.
            RequestFailed: A lone text was refused.
        """
        check_keywords(options, EmbedOptions.__optional_keys__)
        keywords = dict(options)
        ours = self._options.taking(keywords)
        return await self._reuse.embed(texts, model, path, body, ours, keywords, cache)

    def quote(self, method: str, url: str | URL, *, json: Any = None) -> Quote:
        """What a request would reserve, or `NeverFits`. Nothing is spent or sent."""
        size = 0 if json is None else len(jsonlib.dumps(json))
        request = Request(method.upper(), join(self._base, url)[0], json, size)
        return Pricing(self._origin, request, None, None, None).quote()

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        return await self._origin.status()

    async def submit(self, url: str | URL, *, poll: str, **options: Unpack[SubmitOptions]) -> Job:
        """POST a job once a slot is free, and follow it at `poll`, in which `{id}` is its id.

        Takes the keywords of `request`, and the fields of `providers.Jobs` for this job alone.
        """
        return await self._tracker().submit(str(url), poll, self._caller(options))

    async def attach(self, job_id: str, *, poll: str, **options: Unpack[AttachOptions]) -> Job:
        """Follow a job that was submitted earlier or elsewhere. This never waits for a slot.

        Give the `api_key` and `account` that it was submitted with, if not the session's.
        """
        check_keywords(options, AttachOptions.__optional_keys__)
        return self._tracker().attach(str(job_id), poll, self._caller(options))

    async def job_ended(
        self,
        job_id: str,
        document: Any = None,
        *,
        api_key: str | None = None,
        account: str | None = None,
    ) -> None:
        """Report a webhook: the job's slot is free at once, and `document` is its result.

        Give the `api_key` and `account` that it was submitted with, if not the session's.
        """
        caller = self._caller({"api_key": api_key, "account": account})
        self._tracker().ended(str(job_id), document, caller.owner)

    def _caller(self, given: Mapping[str, Any]) -> Caller:
        keywords = dict(given)
        options = self._options.taking(keywords)
        headers = keywords["headers"] = CIMultiDict(keywords.get("headers") or ())
        key = options.api_key or self._signer.key_in(headers) or self._key
        return Caller(Owner(key, options.account), options, keywords)

    def _tracker(self) -> JobTracker:
        self._open_http()
        if self._jobs is None:
            self._jobs = JobTracker(self._origin, self._fetch)
        return self._jobs

    def _open_http(self) -> ClientSession:
        if self._closed:
            raise closed()
        if self._http is None:
            options: dict[str, Any] = dict(self._http_options or {})
            if "connector" not in options:
                options["connector"] = internals.Connector()
            self._http = ClientSession(**options)
        return self._http

    async def _fetch(
        self,
        method: str,
        url: str | URL,
        options: CallOptions,
        keywords: Mapping[str, Any],
        timeout: float | None = None,
    ) -> Response:
        """The session as a `Handler`."""
        keywords = {**keywords, "raise_for_status": False}
        if timeout is not None:
            keywords["timeout"] = aiohttp.ClientTimeout(total=timeout)
        async with await self._send(method, url, options, keywords) as response:
            try:
                return Response(response.status, await response.json(content_type=None))
            except ValueError:
                return Response(response.status, await response.text(errors="replace"))

    async def _send(
        self, method: str, target: str | URL, options: CallOptions, keywords: Any
    ) -> ClientResponse:
        """`keywords` are a `RequestOptions`. What is left of them after ours goes to aiohttp."""
        http, provider = self._open_http(), self.provider
        json, data = keywords.pop("json", None), keywords.pop("data", None)
        check, follows, most_redirects = None, True, 10
        if keywords:
            check_keywords(keywords, RequestOptions.__optional_keys__)
            options, check = options.taking(keywords), keywords.pop("raise_for_status", None)
            follows = keywords.pop("allow_redirects", follows)
            most_redirects = keywords.pop("max_redirects", most_redirects)
        url, origin = join(self._base, target)
        body = Body.of(http, json, data)
        sender = AiohttpSender(http, method, url, body, keywords)
        try:
            # A fitted call is written out again later, when the caller's dict may have changed.
            rules = provider.tokens
            if body and (rules and rules.fit if data is None else rules or provider.cost):
                json = await body.document(provider.max_body)
            key = self._signer.sign(sender, origin, options.api_key)
            call = self._call(sender, origin, json, key, options)
            response = await call.run()
            if follows and response.status in REDIRECTS:
                response = await self._follow(sender, call, response, most_redirects)
        finally:
            sender.close()
            if body and data is not None:
                await body.release()
        if check := http.raise_for_status if check is None else check:
            await _raise_for_status(response, check)
        return response

    async def _follow(
        self, sender: AiohttpSender, call: Call[ClientResponse], response: ClientResponse, most: int
    ) -> ClientResponse:
        """Make one more call for each redirect."""
        json, key, options = call.request.body, call.scope.key, call.options
        history: tuple[ClientResponse, ...] = ()
        while response.status in REDIRECTS and "Location" in response.headers:
            history, before = (*history, response), origin_of(sender.url)
            follow(sender, history, most, self.provider.auth.header)
            self._open_http()
            if (origin := origin_of(sender.url)) != before:
                key = None
            if sender.method != call.request.method:  # what was a POST goes on as a GET
                json, options = None, replace(options, tokens=None, cost=None)
            call = self._call(
                sender, origin, json, key, replace(options, max_wait=call.max_wait), True
            )
            response = await call.run()
            internals.set_history(response, history)
        return response

    def _call(
        self,
        sender: AiohttpSender,
        origin: str,
        json: Any,
        key: str | None,
        options: CallOptions,
        redirected: bool = False,
    ) -> Call[ClientResponse]:
        where = self._origin
        if origin != self._base_origin:
            where, options = self._client.foreign(origin), replace(options, tokens=None, cost=None)
        request = Request(sender.method, sender.url, json, sender.body.size if sender.body else 0)
        if options.group and not redirected:
            return GroupCall(where, sender, request, sender.headers, key, options, sender.load)
        call = Call(where, sender, request, sender.headers, key, options, redirected=redirected)
        if call.pricing.generates:
            sender.allow_long_answer(self._silence)
        return call


async def _raise_for_status(response: ClientResponse, check: Any) -> None:
    if not callable(check):
        return response.raise_for_status()
    try:
        await check(response)
    except BaseException:
        response.close()
        raise
