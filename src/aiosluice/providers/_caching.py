"""Predicting which part of a prompt the server will read from its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.recent import Recent


class PromptBlock(NamedTuple):
    """One piece of a prompt. A server caches runs of blocks that begin with the first."""

    content: Any
    lifetime: float = 0  # seconds for which the call asks to cache the prompt up to here


class Prefixes:
    """One call's view of `expiries`, which says until when the server holds each prefix."""

    def __init__(
        self, blocks: Sequence[PromptBlock], model: str | None, expiries: Recent[int, float]
    ) -> None:
        self._blocks, self._expiries = blocks, expiries
        self._digests: list[int] = []  # of each prefix, up to the longest that may be cached
        self.cacheable = max((n for n, b in enumerate(blocks, 1) if b.lifetime), default=0)
        digest = hash(model)
        for content, _ in blocks[: self.cacheable]:
            digest = hash((digest, content if isinstance(content, str) else repr(content)))
            self._digests.append(digest)
        self._asked_at = 0.0

    def cached(self, now: float) -> int:
        """How many blocks the server would read from its cache now."""
        self._asked_at = now
        for count in range(self.cacheable, 0, -1):
            if self._expiries.get(self._digests[count - 1], now) > now:
                return count
        return 0

    def after(self, count: int) -> list[Any]:
        return [block.content for block in self._blocks[count:]]

    def note_reply(self, used_cache: bool) -> None:
        """Lifetimes count from when the call was last priced, which is before the server saw it."""
        for digest, block in zip(self._digests, self._blocks, strict=False):
            if block.lifetime or not used_cache:
                self._expiries.pop(digest, None)
            if block.lifetime and used_cache:
                self._expiries.add(digest, self._asked_at + block.lifetime)
