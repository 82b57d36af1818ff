"""A session, as `fetch` and `embed` send through it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

import aiohttp
from aiohttp import ClientResponse, ClientSession
from multidict import CIMultiDict
from yarl import URL

from .._core.errors import RequestFailed
from .._http import CallOptions, origin_of
from .._reuse import Addressed, Identity, Whole
from ..providers._usage import parse_json
from .internals import serialize_json
from .sender import AiohttpSender
from .signing import Signer
from .urls import join

Send = Callable[[str, str | URL, CallOptions, Any], Awaitable[ClientResponse]]

# Any other keyword, such as `ssl` or `middlewares`, may carry a credential that we cannot read.
_UNDERSTOOD = frozenset({"json", "data", "headers", "params", "timeout", "raise_for_status"})
_UNDERSTOOD |= {"proxy", "trace_request_ctx"}


class AiohttpGateway:
    def __init__(
        self, base: URL, signer: Signer, open_http: Callable[[], ClientSession], send: Send
    ) -> None:
        self._base, self._signer, self._open_http, self._send = base, signer, open_http, send

    def check_open(self) -> None:
        self._open_http()

    def signature(self, keywords: Mapping[str, Any]) -> Hashable:
        if not keywords:
            return None
        headers = tuple(CIMultiDict(keywords.get("headers") or ()).items())
        return headers, URL().with_query(keywords.get("params")), keywords.get("timeout")

    def address(
        self, url: str | URL, options: CallOptions, keywords: Mapping[str, Any]
    ) -> Addressed:
        http, keywords = self._open_http(), dict(keywords)
        target, origin = join(self._base, url)
        if origin != origin_of(self._base) or not _UNDERSTOOD.issuperset(keywords):
            return Addressed(None, None, keywords, None)
        keywords["headers"] = CIMultiDict(keywords.get("headers") or ())
        keywords["params"] = URL().with_query(keywords.get("params")).query
        data = keywords.get("data")
        if data is None and keywords.get("json") is not None:
            data = serialize_json(http, keywords.pop("json"))
            keywords["data"] = aiohttp.BytesPayload(data, content_type="application/json")
        sender = AiohttpSender(http, "POST", target, None, dict(keywords))
        self._signer.sign(sender, origin, options.api_key)
        headers = [*sender.headers.items()]
        headers += [header for header in http.headers.items() if header[0] not in sender.headers]
        if http.auth:
            headers.append(("authorization", http.auth.encode()))
        cookies = http.cookie_jar.filter_cookies(sender.url).items()
        headers += [("cookie", f"{name}={cookie.coded_value}") for name, cookie in cookies]
        document = parse_json(data) if isinstance(data, bytes | str) else None  # type: ignore[arg-type]
        manner = keywords.get("timeout"), keywords.get("proxy")
        return Addressed(Identity.of(sender.url, headers, options), document, keywords, manner)

    async def send(
        self, method: str, url: str | URL, options: CallOptions, keywords: Mapping[str, Any]
    ) -> Whole:
        keywords = dict(keywords)
        if keywords.get("raise_for_status") or self._open_http().raise_for_status:
            keywords["raise_for_status"] = False
        return whole(*await read_whole(self._send(method, url, options, keywords)), self._signer)


async def read_whole(sending: Awaitable[ClientResponse]) -> tuple[ClientResponse, bytes]:
    try:
        async with await sending as response:
            return response, await response.read()
    except aiohttp.ClientError as error:
        if isinstance(error, TimeoutError | aiohttp.InvalidURL):
            raise
        message = f"The request failed with {type(error).__name__}: {error}."
        unsent = isinstance(error, aiohttp.ClientConnectorError)
        raise RequestFailed(message, sent=not unsent) from error


def whole(response: ClientResponse, body: bytes, signer: Signer) -> Whole:
    key = signer.key_in(response.request_info.headers)
    return Whole(response.status, response.headers, body, key)
