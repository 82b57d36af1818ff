"""An aiohttp session behind the gate."""

from __future__ import annotations

import json as jsonlib
from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, Unpack, overload
from weakref import WeakSet

import aiohttp
import anyio
from aiohttp import ClientSession
from aiohttp.abc import AbstractCookieJar
from multidict import CIMultiDict
from yarl import URL

from .._core.events import Hook
from .._core.limits import Limit
from .._core.per_loop import PerLoop
from .._http import CallOptions, Client, Pricing, Quote, Response, origin_of
from .._http.options import check_api_key
from .._http.origin import closed
from .._jobs import Caller, Job, JobTracker, Owner
from .._limiter import LimiterOptions, Pace, Status
from .._reuse import Cache, Reuse, Vector
from ..providers import Provider, Request, Retry
from ..stores import StoreLike
from . import internals
from .dispatch import Dispatcher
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
from .signing import Signer
from .urls import choose_base, join
from .verbs import Verbs


class Session(Verbs):
    """Gates, sends, settles and retries every request to one service.

    Use it with `async with`, or call `aclose`. One made at import time serves any event loop, and
    needs no closing: each loop's connections are closed at the end of its `asyncio.run`.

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
        limits: Your own limits beside the provider's, such as a cap on each tenant.
        headroom, margin, pace, max_queue, weights, on_event: As for `Limiter`.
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
        limits: Iterable[Limit] = (),
        weights: Mapping[str, float] | None = None,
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
        options = LimiterOptions(headroom, margin, pace, max_queue, on_event, weights)
        self._client = Client(provider, store, retry, options, limits)
        base = choose_base(provider, base_url)
        self.provider, self._options = provider, CallOptions(account=account)
        self._base = base
        self._key, self._signer = api_key, Signer(provider.auth, api_key, origin_of(base))
        self._dispatcher = Dispatcher(self._client, base, self._signer, self._open_http)
        self._origin, self._send = self._dispatcher.origin, self._dispatcher.send
        gateway = AiohttpGateway(base, self._signer, self._open_http, self._send)
        self._reuse = Reuse(self._origin, gateway, cache)
        self._given_http, self._http_options = http, http_options
        self._cookies: AbstractCookieJar | None = None  # they pass from one loop to the next
        self._http = PerLoop(self._make_http, self._close_http)
        self._jobs = PerLoop(lambda: JobTracker(self._origin, self._send_for_job), self._close_jobs)
        self._closed_on: WeakSet[AbstractEventLoop] = WeakSet()

    async def __aenter__(self) -> Self:
        self._closed_on.discard(get_running_loop())
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close it on the running loop, where waiting calls raise `RuntimeError`.

        Running jobs are logged, and keep their slots.
        """
        with anyio.CancelScope(shield=True):  # a submit on the wire must still get its job's id
            try:
                await self._jobs.aclose()  # it takes no more jobs, but still sends for its own
            finally:
                self._closed_on.add(get_running_loop())
                self._cookies = None
                self._client.close()
                await self._reuse.close()
                await self._http.aclose()
            await self._client.flush()

    close = aclose

    def __repr__(self) -> str:
        return f"<Session {self._origin.limiter.name}>"

    @property
    def base_url(self) -> URL:
        """The one that was given, or else the provider's."""
        return self._base

    def _request(self, method: str, url: str | URL, keywords: Any) -> PendingResponse:
        return PendingResponse(self._send(method, url, self._options.in_context(), keywords))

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
        return await self._reuse.fetch(
            method, url, self._options.in_context().taking(keywords), keywords, cache
        )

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
        ours = self._options.in_context().taking(keywords)
        return await self._reuse.embed(texts, model, path, body, ours, keywords, cache)

    def quote(self, method: str, url: str | URL, *, json: Any = None) -> Quote:
        """What a request would reserve, or `NeverFits`. Nothing is spent or sent."""
        size = 0 if json is None else len(jsonlib.dumps(json))
        request = Request(method.upper(), join(self._base, url)[0], json, size)
        return Pricing(self._origin, request, None, None, None).quote()

    async def status(self) -> Status:
        """Each limit's use, who waits on it and for about how long."""
        return await self._origin.status()

    def set_limits(self, *limits: Limit, provider: Provider | None = None) -> None:
        """Change the limits while calls run. Waiting calls follow the new ones at once.

        Args:
            limits: In place of all those given as `limits=`. With only `provider`, those stay.
            provider: The same service with other figures, such as `providers.userbot(1000)`.
                Only its limits are taken.
        """
        self._client.set_limits(limits, provider)
        self.provider = replace(self.provider, limits=self._client.provider.limits)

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
        options = self._options.in_context().taking(keywords)
        headers = keywords["headers"] = CIMultiDict(keywords.get("headers") or ())
        key = options.api_key or self._signer.key_in(headers) or self._key
        return Caller(Owner(key, options.account), options, keywords)

    def _tracker(self) -> JobTracker:
        self._open_http()
        return self._jobs.get()

    def _open_http(self) -> ClientSession:
        if self._closed_on and get_running_loop() in self._closed_on:
            raise closed()
        return self._given_http or self._http.get()

    def _make_http(self) -> ClientSession:
        options: dict[str, Any] = dict(self._http_options)
        if "connector" not in options:
            options["connector"] = internals.Connector()
        if self._cookies is not None:
            options.update(cookie_jar=self._cookies, cookies=None)
        http = ClientSession(**options)
        self._cookies = http.cookie_jar
        return http

    # These two also run when a loop ends with the session open.

    async def _close_http(self, http: ClientSession) -> None:
        self._client.close()
        await http.close()
        await self._client.flush()

    async def _close_jobs(self, jobs: JobTracker) -> None:
        await jobs.close()
        await self._client.flush()

    async def _send_for_job(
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


def request_with(
    session: Session, method: str, url: str, options: CallOptions, **keywords: Any
) -> PendingResponse:
    """`Session.request` for the floors above, with options that users have no keywords for."""
    return PendingResponse(session._send(method, url, options, keywords))
