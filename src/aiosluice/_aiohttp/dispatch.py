"""From a request's arguments to a call, and from its response to the one that the caller gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from aiohttp import ClientResponse, ClientSession
from yarl import URL

from .._http import Call, CallOptions, Client, GroupCall, origin_of
from ..providers import Request
from . import internals
from .body import Body
from .options import RaiseForStatus, RequestOptions, check_keywords
from .redirects import REDIRECTS, follow
from .sender import AiohttpSender
from .signing import Signer
from .silence import SilenceWatch
from .urls import join


class Handling(NamedTuple):
    """What is done with a response, by us in place of aiohttp."""

    check: RaiseForStatus | None = None
    follows: bool = True
    most_redirects: int = 10

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> Self:
        """All the keywords are checked, and these are removed from them."""
        check_keywords(keywords, RequestOptions.__optional_keys__)
        return cls(
            keywords.pop("raise_for_status", None),
            keywords.pop("allow_redirects", _USUAL.follows),
            keywords.pop("max_redirects", _USUAL.most_redirects),
        )


_USUAL = Handling()


class Dispatcher:
    """The sending side of a session. A pool takes the steps of `send` for each of its targets."""

    def __init__(
        self, client: Client, base: URL, signer: Signer, open_http: Callable[[], ClientSession]
    ) -> None:
        self._client, self._signer, self._base_origin = client, signer, origin_of(base)
        self.base, self.open_http, self.origin = base, open_http, client.origin(self._base_origin)
        self._silence = SilenceWatch()

    async def send(
        self, method: str, target: str | URL, options: CallOptions, keywords: Any
    ) -> ClientResponse:
        """`keywords` are a `RequestOptions`. What is left of them after ours goes to aiohttp."""
        http, provider, handling = self.open_http(), self._client.provider, _USUAL
        json, data = keywords.pop("json", None), keywords.pop("data", None)
        if keywords:
            handling, options = Handling.taken_from(keywords), options.taking(keywords)
        url, origin = join(self.base, target)
        body = Body.of(http, json, data)
        sender = AiohttpSender(http, method, url, body, keywords)
        try:
            # A fitted call is written out again later, when the caller's dict may have changed.
            rules = provider.tokens
            if body and (rules and rules.fit if data is None else rules or provider.cost):
                json = await body.document(provider.max_body)
            call = self.call(sender, origin, json, options)
            response = await call.run()
            if handling is _USUAL and response.status < 300 and not http.raise_for_status:
                return response
            return await self.conclude(sender, call, response, handling)
        finally:
            sender.close()
            if body and data is not None:
                await body.release()

    def call(
        self,
        sender: AiohttpSender,
        origin: str,
        json: Any,
        options: CallOptions,
        kind: type[Call[ClientResponse]] = Call,
    ) -> Call[ClientResponse]:
        """Sign a request, and make its first call."""
        key = self._signer.sign(sender, origin, options.api_key)
        return self._call(kind, sender, origin, json, key, options, redirected=False)

    async def conclude(
        self,
        sender: AiohttpSender,
        call: Call[ClientResponse],
        response: ClientResponse,
        handling: Handling,
    ) -> ClientResponse:
        """Follow any redirects, and check the status if the caller asked for that."""
        if handling.follows and response.status in REDIRECTS:
            response = await self._follow(sender, call, response, handling.most_redirects)
        if check := sender.http.raise_for_status if handling.check is None else handling.check:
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
            follow(sender, history, most, self._client.provider.auth.header)
            self.open_http()
            if (origin := origin_of(sender.url)) != before:
                key = None
            if sender.method != call.request.method:  # what was a POST goes on as a GET
                json, options = None, replace(options, tokens=None, cost=None)
            options = replace(options, max_wait=call.max_wait)
            call = self._call(Call, sender, origin, json, key, options, redirected=True)
            response = await call.run()
            internals.set_history(response, history)
        return response

    def _call(
        self,
        kind: type[Call[ClientResponse]],
        sender: AiohttpSender,
        origin: str,
        json: Any,
        key: str | None,
        options: CallOptions,
        *,
        redirected: bool,
    ) -> Call[ClientResponse]:
        where = self.origin
        if origin != self._base_origin:
            where, options = self._client.foreign(origin), replace(options, tokens=None, cost=None)
        request = Request(sender.method, sender.url, json, sender.body.size if sender.body else 0)
        if options.group and not redirected:
            return GroupCall(where, sender, request, sender.headers, key, options, sender.load)
        call = kind(where, sender, request, sender.headers, key, options, redirected=redirected)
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
