"""The keywords that a session and its requests take, for type checkers and editors."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from ssl import SSLContext
from typing import Any, TypedDict

import aiohttp
from aiohttp.abc import AbstractCookieJar
from aiohttp.typedefs import LooseCookies, LooseHeaders, Query, StrOrURL

from .._http import CallKeywords, CommonKeywords
from ..providers._base import JobOptions

Ssl = SSLContext | bool | aiohttp.Fingerprint
RaiseForStatus = bool | Callable[[aiohttp.ClientResponse], Awaitable[None]]


class _CommonOptions(TypedDict, total=False):
    headers: LooseHeaders | None
    cookies: LooseCookies | None
    skip_auto_headers: Iterable[str] | None
    auth: aiohttp.BasicAuth | None
    proxy: StrOrURL | None
    proxy_auth: aiohttp.BasicAuth | None
    raise_for_status: RaiseForStatus | None
    timeout: aiohttp.ClientTimeout | None
    auto_decompress: bool | None
    read_bufsize: int | None
    max_line_size: int | None
    max_field_size: int | None
    max_headers: int | None
    middlewares: Sequence[aiohttp.ClientMiddlewareType] | None


class HttpOptions(_CommonOptions, total=False):
    """Those of `aiohttp.ClientSession`."""

    connector: aiohttp.BaseConnector | None
    connector_owner: bool
    loop: AbstractEventLoop | None
    json_serialize: Callable[[Any], str]
    json_serialize_bytes: Callable[[Any], bytes] | None
    request_class: type[aiohttp.ClientRequest]
    response_class: type[aiohttp.ClientResponse]
    ws_response_class: type[aiohttp.ClientWebSocketResponse]
    version: aiohttp.HttpVersion
    cookie_jar: AbstractCookieJar | None
    read_timeout: float
    conn_timeout: float | None
    trust_env: bool
    requote_redirect_url: bool
    trace_configs: list[aiohttp.TraceConfig] | None
    fallback_charset_resolver: Callable[[aiohttp.ClientResponse, bytes], str]
    ssl_shutdown_timeout: float | None


class RequestOptions(_CommonOptions, CallKeywords, total=False):
    """Ours, and those of `aiohttp.ClientSession.request`."""

    params: Query
    data: Any
    json: Any
    allow_redirects: bool
    max_redirects: int
    compress: str | bool | None
    chunked: bool | None
    expect100: bool
    read_until_eof: bool
    ssl: Ssl
    verify_ssl: bool | None
    fingerprint: bytes | None
    ssl_context: SSLContext | None
    server_hostname: str | None
    proxy_headers: LooseHeaders | None
    trace_request_ctx: object
    upload_tracker: aiohttp.UploadTracker | None


class EmbedOptions(CommonKeywords, total=False):
    headers: LooseHeaders | None
    params: Query
    timeout: aiohttp.ClientTimeout | None


class SubmitOptions(RequestOptions, JobOptions, total=False):
    pass


class AttachOptions(JobOptions, total=False):
    api_key: str | None
    account: str | None
    headers: LooseHeaders | None
    ssl: Ssl
    proxy: StrOrURL | None


def check_keywords(given: Mapping[str, object], known: frozenset[str]) -> None:
    """aiohttp would find a mistyped one only after the call had waited and been charged."""
    if not known.issuperset(given):
        unknown = ", ".join(map(repr, sorted(given.keys() - known)))
        raise TypeError(f"unexpected keyword argument {unknown}")
