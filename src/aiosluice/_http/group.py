"""A call whose list of texts fills while it waits, and is sealed at its admission."""

from __future__ import annotations

import asyncio
import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import Any, TypeVar

from .._core.errors import StoreUnavailable
from .._core.meter import MeterState
from .._core.runtime import spawn
from ..providers import Request
from ..providers._headers import Headers
from ..providers._usage import OuterUsageReader, UsageReader
from .attempt import Attempt
from .call import Call
from .options import CallOptions, Group
from .origin import Origin
from .pricing import Pricing
from .room import Room, room_to_offer
from .sender import Sender

R = TypeVar("R")

REFRESH = 0.25  # seconds between readings of a shared store's meters, while a group waits
CHARACTERS = 6  # few texts have more to a token, so no more than that are priced


class GroupPricing(Pricing):
    """Each `amounts` chooses the texts anew. `room` tells how many there is room for."""

    def __init__(
        self,
        origin: Origin,
        request: Request,
        options: CallOptions,
        group: Group,
        room: Callable[[], Room],
    ) -> None:
        super().__init__(origin, request, options.model, options.tokens, options.cost)
        self.request, self._options, self._group, self._room = request, options, group, room
        self.texts: Sequence[str] = ()

    def amounts(self) -> Sequence[float]:
        texts, provider = self._group.candidates(), self._origin.provider
        if self._group.is_sealed or len(texts) < 2:
            return self.price(texts) if texts else super().amounts()
        most, room = self._room()
        room = min(room, provider.max_input_tokens)
        guessed = self.prompt and self._options.tokens is None
        characters = min(provider.max_body, room * CHARACTERS if guessed else inf)
        count = bisect_right(list(accumulate(map(len, texts[:most]))), characters)
        while count > 1:
            chosen = texts[:count]
            if (size := self._size(chosen)) > provider.max_body:
                share = provider.max_body / size
            else:
                amounts = self.price(chosen, size)
                if (tokens := self._group.tokens(chosen) or self.estimate) <= room:
                    return amounts
                share = room / tokens
            count = min(count - 1, int(count * share))
        return self.price(texts[:1])

    def price(self, texts: Sequence[str], size: int | None = None) -> Sequence[float]:
        """Become the pricing of a request for these texts."""
        group, options = self._group, self._options
        self.texts, size = texts, size or self._size(texts)
        self.request = replace(self.request, body=group.document(texts), size=size)
        self._price(self.request, options.model, group.tokens(texts), options.cost)
        return super().amounts()

    def usage_reader(self) -> UsageReader:
        assert self._rules
        return OuterUsageReader(self._rules.usage_fields, self._rules.translate_usage)

    def _size(self, texts: Sequence[str]) -> int:
        """With spaces and escapes, which is as long as any usual serialiser makes it."""
        return len(json.dumps(self._group.document(texts)))


class GroupCall(Call[R]):
    """`load` gives the sender its body."""

    pricing: GroupPricing

    def __init__(
        self,
        origin: Origin,
        sender: Sender[R],
        request: Request,
        headers: Headers,
        key: str | None,
        options: CallOptions,
        load: Callable[[Any], None],
    ) -> None:
        super().__init__(origin, sender, request, headers, key, options)
        assert options.group
        self._group, self._load = options.group, load
        self.pricing = GroupPricing(origin, request, options, options.group, self._room)
        self._quotas = origin.limiter.quotas(self.scope).all
        self._states = [MeterState(quota.id) for quota in self._quotas]  # as last read

    def _room(self) -> Room:
        limiter, rules, options = self._origin.limiter, self._origin.provider.tokens, self.options
        states = limiter.read_now(self._quotas) or self._states
        return room_to_offer(
            list(zip(self._quotas, states, strict=True)),
            rules.reserve(1, 0) if rules else {"tokens": 1},
            self._headroom() if options.background else 0,
            inf if self.max_wait is None else self.max_wait,
        )

    async def _admit(self) -> Attempt:
        if self._group.is_sealed or self._origin.limiter.read_now(()) is not None:
            return await super()._admit()
        first = asyncio.get_running_loop().create_future()
        reader = spawn(self._keep_reading(first))
        try:
            await asyncio.wait([first], timeout=REFRESH)
            return await super()._admit()
        finally:
            reader.cancel()

    async def _keep_reading(self, first: asyncio.Future[None]) -> None:
        while True:
            with suppress(StoreUnavailable):  # which the admission reports
                self._states = await self._origin.limiter.read(self._quotas)
            if not first.done():
                first.set_result(None)
            await asyncio.sleep(REFRESH)

    def _seal(self) -> None:
        pricing = self.pricing
        if len(texts := self._group.seal(pricing.texts)) < len(pricing.texts):
            pricing.price(texts)  # so that the estimator learns from what is really sent
        self.request = pricing.request
        self._load(self.request.body)
