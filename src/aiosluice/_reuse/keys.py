"""Which calls may be answered from a cache, and what tells one of them from another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, NamedTuple, Self

from yarl import URL

from .._core import jsontext
from .._http import CallOptions, Origin

# Any other header may be a credential or change the answer, and so is a part of the key.
_INCIDENTAL = re.compile(
    r"accept-encoding|connection|content-(length|type)|user-agent|x-stainless-.*"
    r"|(x-)?idempotency-key|x-(client-)?request-id|traceparent|tracestate|baggage|sentry-trace"
)
_CDN_COOKIES = ("__cf_bm=", "_cfuvid=", "__cflb=")  # Cloudflare sets these anew for each client
_NO_CACHE = re.compile("no-(store|cache)", re.IGNORECASE)


class Identity(NamedTuple):
    """Who asks what of whom: all of a POST but its body."""

    path: str
    digest: bytes

    @classmethod
    def of(cls, url: URL, headers: Iterable[tuple[str, str]], options: CallOptions) -> Self | None:
        """`headers` are as they will be sent. None if they say to use no cache."""
        kept: list[tuple[str, str]] = []
        for name, value in headers:
            if (name := name.lower()) == "cookie":
                cookies = map(str.strip, value.split(";"))
                kept += [(name, each) for each in cookies if not each.startswith(_CDN_COOKIES)]
            elif name == "cache-control" and _NO_CACHE.search(value):
                return None
            elif name == "host" and value == url.host_port_subcomponent:
                continue  # only some HTTP libraries show it. Any other value names another server
            elif not _INCIDENTAL.fullmatch(name):
                kept.append((name, value))
        kept.sort(key=lambda header: header[0])
        whose = [str(url), kept, options.account, options.tenant]
        return cls(url.path, sha256(json.dumps(whose, default=str).encode()).digest())

    def with_body(self, kind: str, body: dict[str, Any]) -> bytes:
        """Only the outer fields are sorted, since a model sees the order of a schema's."""
        return sha256(self.digest + jsontext.dump([kind, dict(sorted(body.items()))])).digest()


def key_of(digest: bytes, text: str) -> bytes:
    return sha256(digest + text.encode(errors="surrogatepass")).digest()


def cacheable_model(origin: Origin, path: str, body: Any) -> str | None:
    """The model that a POST runs, if it is sure to do no more than ask it for a whole answer."""
    endpoint = origin.endpoint("POST", path)
    if endpoint.spends not in ("answer", "prompt") or not isinstance(body, dict):
        return None
    # A call in the background is a job, and one in a conversation adds to it.
    if endpoint.streams or any(map(body.get, ("stream", "background", "conversation"))):
        return None
    model = endpoint.model or body.get("model")
    return model if isinstance(model, str) else None
