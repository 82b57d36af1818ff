"""Whole replies: taken from the cache, or asked for once however many callers want them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self

from multidict import CIMultiDict, CIMultiDictProxy

from .._core.runtime import spawn
from .._http import CallOptions, Origin
from ..providers._replies import objects_in
from ..providers._usage import parse_json
from .cache import Cache, Entries, entries_of
from .gateway import Whole
from .keys import Identity, cacheable_model
from .tally import note_saved

_HIT = CIMultiDictProxy(
    CIMultiDict({"content-type": "application/json", "x-aiosluice-cache": "hit"})
)

Ask = Callable[[], Awaitable[Whole]]


@dataclass(slots=True)
class _Flight:
    """It runs in a task of its own, so that no one caller's cancellation ends it."""

    task: asyncio.Task[tuple[Whole, bool]]  # gives the reply, and whether it was a hit
    callers: int = 0


class ReplyCache:
    """One for each client."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._flights: dict[Hashable, _Flight] = {}

    @classmethod
    def of(cls, cache: Cache | None) -> Self | None:
        return cls(entries) if (entries := entries_of(cache)) else None

    async def answer(
        self,
        origin: Origin,
        identity: Identity | None,
        body: Any,
        options: CallOptions,
        manner: Hashable,
        ask: Ask,
    ) -> Whole | None:
        """The reply to a POST. None if it may not be cached, and so is for the caller to send.

        Calls are merged only if they have the same `manner`, and may wait in the same way.
        """
        if not (identity and (model := cacheable_model(origin, identity.path, body))):
            return None
        key = identity.with_body("reply", body)
        loop = asyncio.get_running_loop()
        name = loop, key, manner, options.background, options.max_wait, options.in_flight
        merged = name in self._flights
        if not merged:
            self._flights[name] = _Flight(spawn(self._get(key, ask), inherit_context=True))
        flight = self._flights[name]
        flight.callers += 1
        try:
            reply, hit = await asyncio.shield(flight.task)
        finally:
            flight.callers -= 1
            if (flight.task.done() or not flight.callers) and self._flights.get(name) is flight:
                del self._flights[name]
                flight.task.cancel()
        if hit or merged:
            note_saved(origin, "hit" if hit else "merged", model)
        return reply

    async def _get(self, key: bytes, ask: Ask) -> tuple[Whole, bool]:
        [body] = await self._entries.get([key])
        if body is not None:
            return Whole(200, _HIT, body), True
        reply = await ask()
        if reply.status == 200 and _is_finished(parse_json(reply.body)):
            await self._entries.put({key: reply.body})
        return reply, False


def _is_finished(document: Any) -> bool:
    """Whether the body of a 200 is an answer, and neither a failure nor work in progress."""
    if not (document and isinstance(document, dict)):
        return False
    parts = [document, *objects_in(document.get("choices"))]
    return document.get("status") in (None, "completed") and not any(
        part.get("error") or "error" in (part.get("type"), part.get("finish_reason"))
        for part in parts
    )
