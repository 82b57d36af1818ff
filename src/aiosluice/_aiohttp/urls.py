"""A session's base URL, and the URLs of its requests."""

from __future__ import annotations

import re
from functools import lru_cache

from yarl import URL

from .._http import origin_of
from ..providers import Provider

_ABSOLUTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def choose_base(provider: Provider, given: str | URL | None) -> URL:
    """An empty one is an error, so that a gateway's key is not sent to the vendor by mistake."""
    chosen = provider.base_url if given is None else given
    if chosen is None:
        raise TypeError(f"base_url must be given, as {provider.name} has none of its own")
    base = URL(chosen)
    if base.scheme not in ("http", "https") or not base.host:
        raise ValueError("base_url must begin with http:// or https:// and name a host")
    return base


def is_absolute(target: str | URL) -> bool:
    return bool(_ABSOLUTE.match(str(target)))


@lru_cache(256)
def join(base: URL, target: str | URL) -> tuple[URL, str]:
    """A request's URL and its origin. A relative one is appended to the base's path."""
    text = str(target)
    if is_absolute(text):
        url = URL(target)
    else:
        prefix = str(base.with_query(None).with_fragment(None)).rstrip("/")
        url = URL(
            f"{prefix}/{text.lstrip('/')}" if text else prefix, encoded=isinstance(target, URL)
        )
        url = url.extend_query(base.query) if base.query else url
    return url, origin_of(url)
