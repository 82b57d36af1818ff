"""Where budgets are counted: in memory, in a SQLite file or in Redis."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ._base import SharedStore, Store
from .memory import MemoryStore

if TYPE_CHECKING:
    from redis.asyncio import Redis

__all__ = ["MemoryStore", "SharedStore", "Store", "StoreLike", "open_store"]

StoreLike: TypeAlias = "Store | str | Redis"

_by_url: dict[str, Store] = {}  # one store a URL, so that a process keeps one scheduler for it


def open_store(store: StoreLike) -> Store:
    """The store for a URL or a Redis client. Nothing is connected to until the first call."""
    if isinstance(store, Store):
        return store
    if isinstance(store, str):
        if (path := store.removeprefix("sqlite:///")) not in (store, "", ":memory:"):
            store = f"sqlite:///{Path(path).absolute()}"
        return _by_url.get(store) or _by_url.setdefault(store, _from_url(store))
    if not hasattr(store, "evalsha"):
        raise TypeError(
            f"store must be a URL, a store or a Redis client, not {type(store).__name__}"
        )
    from .redis import RedisStore

    return RedisStore.of(store)


def _from_url(url: str) -> Store:
    if url.startswith("sqlite:///"):
        from .sqlite import SQLiteStore

        return SQLiteStore(url.removeprefix("sqlite:///"))
    if url.startswith(("redis://", "rediss://", "unix://")):
        from .redis import RedisStore

        return RedisStore(url)
    # The URL is left out of the message: it may hold a password.
    raise ValueError("store must begin with sqlite:///, redis://, rediss:// or unix://")
