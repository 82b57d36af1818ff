"""The cache: checked entries with a time to live, in a store whose faults cost only hits."""

from __future__ import annotations

import asyncio
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import TypeVar
from zlib import crc32

from .._core.limits import check_number
from .._core.runtime import clock, log
from .shelves import MemoryShelf, Shelf, open_shelf

T = TypeVar("T")

MEMORY = 256 * 2**20
REST = 10  # a store that failed is left alone for this many times as long as the failure took
# An entry begins with the CRC-32 of its key and all that follows, and the time it was written.
_CHECKSUM, _WRITTEN = struct.Struct("<I"), struct.Struct("<d")


class Cache:
    """Keeps model answers, for the sessions and transports that are given it as `cache=`.

    Args:
        store: "sqlite:///FILE" or "redis://HOST". By default, this object's own memory.
        ttl: Seconds for which an answer is used: a week by default. None is for ever.
        max_bytes: Bounds a cache in memory, which drops what was least recently used. 256 MiB by
            default.
    """

    def __init__(
        self,
        store: str | None = None,
        ttl: float | None = 7 * 86_400,
        *,
        max_bytes: int | None = None,
    ) -> None:
        ttl = inf if ttl is None else ttl
        check_number("ttl", ttl, zero=False, endless=True)
        if max_bytes is not None:
            check_number("max_bytes", max_bytes, zero=False)
            if store is not None:
                raise TypeError("max_bytes bounds only a cache in memory")
        shelf = MemoryShelf(max_bytes or MEMORY) if store is None else open_shelf(store)
        self._entries = Entries(shelf, ttl)


def entries_of(cache: Cache | None) -> Entries | None:
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a Cache, such as Cache(), not {type(cache).__name__}")
    return cache._entries if cache else None


class Entries:
    """Bytes by key. It belongs to no event loop, and never raises for a fault of its store."""

    def __init__(self, shelf: Shelf, ttl: float) -> None:
        self._shelf, self._ttl = shelf, ttl
        self._in_memory = isinstance(shelf, MemoryShelf)
        self._now = clock if self._in_memory else time.time
        self._rests_until = {"read": -inf, "written": -inf}  # a full store can still be read
        self._logged_at = -inf

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found = await self._attempt("read", lambda: self._shelf.get(keys))
        if found is None:
            return [None] * len(keys)
        oldest = self._now() - self._ttl
        return [_unwrap(key, entry, oldest) for key, entry in zip(keys, found, strict=True)]

    async def put(self, values: Mapping[bytes, bytes]) -> None:
        written = _WRITTEN.pack(self._now())
        entries = {key: _wrap(key, written + value) for key, value in values.items()}
        await self._attempt("written", lambda: self._shelf.put(entries, self._ttl))

    async def _attempt(self, action: str, step: Callable[[], T]) -> T | None:
        return step() if self._in_memory else await asyncio.to_thread(self._guarded, action, step)

    def _guarded(self, action: str, step: Callable[[], T]) -> T | None:
        if (began := time.monotonic()) < self._rests_until[action]:
            return None
        try:
            return step()
        except Exception as error:
            now = time.monotonic()
            self._rests_until[action] = now + REST * (now - began)
            if now - self._logged_at > 60:
                self._logged_at = now
                cause = str(error.__cause__ or error)[-200:]  # Redis begins by quoting the entry
                log.warning("The cache cannot be %s, so calls go on without it: %s", action, cause)
            return None


def _wrap(key: bytes, rest: bytes) -> bytes:
    return _CHECKSUM.pack(crc32(rest, crc32(key))) + rest


def _unwrap(key: bytes, entry: object, oldest: float) -> bytes | None:
    """None unless it is whole, this key's own and fresh."""
    if not isinstance(entry, bytes) or len(entry) < _CHECKSUM.size + _WRITTEN.size:
        return None
    rest = entry[_CHECKSUM.size :]
    if _wrap(key, rest) != entry or _WRITTEN.unpack_from(rest)[0] <= oldest:
        return None
    return rest[_WRITTEN.size :]
