"""`fetch` and `embed`, for any client that has a gateway."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from yarl import URL

from .._core.limits import check_number
from .._http import CallOptions, Origin
from .cache import Cache, entries_of
from .gateway import Gateway, Whole
from .grouper import Grouper
from .replies import ReplyCache
from .vectors import Vector


class Reuse:
    def __init__(self, origin: Origin, gateway: Gateway, cache: Cache | None) -> None:
        self._origin, self._gateway = origin, gateway
        self._entries, self._replies = entries_of(cache), ReplyCache.of(cache)
        self._groupers: dict[tuple[Hashable, ...], Grouper] = {}  # those with work, by loop first

    async def fetch(
        self,
        method: str | None,
        url: str | URL,
        options: CallOptions,
        keywords: dict[str, Any],
        cache: bool,
    ) -> Any:
        method, gateway, reply = fetch_method(method, keywords, cache), self._gateway, None
        if cache and self._replies and method == "POST":
            identity, body, keywords, manner = gateway.address(url, options, keywords)
            ask = partial(gateway.send, method, url, options, keywords)
            reply = await self._replies.answer(self._origin, identity, body, options, manner, ask)
        reply = reply or await gateway.send(method, url, options, keywords)
        return reply.document(self._origin.provider.name)

    async def embed(
        self,
        texts: str | Iterable[str],
        model: str,
        path: str,
        body: Mapping[str, Any] | None,
        options: CallOptions,
        keywords: dict[str, Any],
        cache: bool,
    ) -> Vector | list[Vector]:
        _check_cache(cache)
        listed, fields = [texts] if isinstance(texts, str) else _listed(texts), _fields(model, body)
        if options.tokens is not None:
            check_number("tokens", options.tokens)
        self._gateway.check_open()
        if not listed:
            return []
        grouper = self._grouper(path, model, fields, options, keywords, cache)
        order = await grouper.embed(listed, options.tokens)
        return order.vector(texts) if isinstance(texts, str) else order.vectors(listed)

    async def close(self) -> None:
        """Fail the `embed` calls that are under way on the running loop."""
        loop = asyncio.get_running_loop()
        groupers = [grouper for name, grouper in self._groupers.copy().items() if name[0] is loop]
        if tasks := [task for grouper in groupers for task in grouper.close()]:
            await asyncio.wait(tasks)

    def _grouper(
        self,
        path: str,
        model: str,
        fields: str,
        options: CallOptions,
        keywords: dict[str, Any],
        cache: bool,
    ) -> Grouper:
        gateway = self._gateway
        whose = options.api_key, options.account, options.tenant
        how = options.background, options.max_wait, options.in_flight, cache
        price = options.tokens is None, repr(options.cost)
        what = path, model, fields, gateway.signature(keywords)
        name = asyncio.get_running_loop(), whose, how, price, what
        if grouper := self._groupers.get(name):
            return grouper
        document = {"model": model, **json.loads(fields)}
        identity, _, keywords, _ = gateway.address(path, options, keywords)
        cached = None
        if cache and self._entries and identity:
            cached = self._entries, identity.with_body("vector", document)
        if not self._origin.provider.tokens:  # then bodies are not read
            options = replace(options, model=model)

        async def send(options: CallOptions, body: dict[str, Any]) -> Whole:
            return await gateway.send("POST", path, options, {**keywords, "json": body})

        on_idle = partial(self._groupers.pop, name, None)
        grouper = self._groupers[name] = Grouper(
            self._origin, send, document, options, cached, on_idle
        )
        return grouper


def fetch_method(method: str | None, keywords: Mapping[str, Any], cache: bool) -> str:
    """Check the arguments of a `fetch`, and give its method."""
    _check_cache(cache)
    body = keywords.get("json")
    if isinstance(body, dict) and body.get("stream") is True:
        raise ValueError("fetch reads a whole reply: use post for a stream")
    has_body = body is not None or keywords.get("data") is not None
    return method.upper() if method else "POST" if has_body else "GET"


def _check_cache(cache: bool) -> None:
    if not isinstance(cache, bool):
        raise TypeError("on a call, cache must be True or False. Give the Cache to the session")


def _listed(texts: Iterable[str]) -> list[str]:
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping):
        raise TypeError(f"texts must be a str or a list of them, not {type(texts).__name__}")
    listed = list(texts)
    for place, text in enumerate(listed):
        if not isinstance(text, str):
            raise TypeError(f"texts[{place}] must be a str, not {type(text).__name__}")
    return listed


def _fields(model: str, body: Mapping[str, Any] | None) -> str:
    """`body` as JSON, which is a copy of it and can be a part of a key."""
    if not isinstance(model, str) or not model:
        raise ValueError(f"model must be the model's name: {model!r}")
    if body is None:
        return "{}"
    if not isinstance(body, Mapping):
        raise TypeError(f"body must be a mapping, such as {{'dimensions': 256}}: {body!r}")
    if "model" in body or "input" in body:
        raise ValueError("body may not set model or input, which are arguments of embed")
    return json.dumps(dict(sorted(body.items())))
