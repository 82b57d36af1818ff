"""Following redirects by aiohttp's rules. We do it ourselves, so that each hop passes the gate."""

from __future__ import annotations

import aiohttp
from aiohttp import ClientResponse
from yarl import URL

from .._http import origin_of
from .sender import AiohttpSender

REDIRECTS = frozenset({301, 302, 303, 307, 308})
CREDENTIALS = ("Authorization", "Cookie", "Proxy-Authorization", "x-api-key", "api-key")


def follow(
    sender: AiohttpSender, history: tuple[ClientResponse, ...], most: int, key_header: str
) -> None:
    """Point the sender at where the last response in `history` leads. `most` is 0 for no limit."""
    response, before = history[-1], sender.url
    response.release()
    if most and len(history) >= most:
        raise aiohttp.TooManyRedirects(history[0].request_info, history)
    sender.url = _target(before, response.headers["Location"], sender.http.requote_redirect_url)
    if origin_of(sender.url) != origin_of(before):
        sender.withhold(*CREDENTIALS, key_header)
    elif sender.url.raw_user is None and sender.url.raw_password is None:
        sender.url = sender.url.with_user(before.user).with_password(before.password)
    status, method = response.status, sender.method
    if (status == 303 and method != "HEAD") or (status < 303 and method == "POST"):
        sender.method, sender.body = "GET", None
        sender.headers.popall("Content-Length", None)
    elif not sender.replayable:
        raise aiohttp.ClientPayloadError(
            "Cannot follow the redirect: the body is a stream that cannot be read twice"
        )


def _target(url: URL, location: str, requote: bool) -> URL:
    try:
        url = url.join(URL(location, encoded=not requote))
    except ValueError as error:
        raise aiohttp.InvalidUrlRedirectClientError(location) from error
    if url.scheme not in ("http", "https") or not url.host:
        raise aiohttp.NonHttpUrlRedirectClientError(location)
    return url
