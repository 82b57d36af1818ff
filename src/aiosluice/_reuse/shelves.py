"""Where a cache keeps its entries. Every method blocks, and any thread may call it."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import ceil, inf
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

from cachetools import LRUCache

from .._core.runtime import fork_aware
from ..stores._sqlite_file import File

# Version 1 of the stored format. Another version has other names, so the two never meet.
TABLE = "aiosluice_cache_v1"
REDIS_PREFIX = b"aiosluice:cache:v1:"

TIMEOUT = 1.0  # seconds, for each step of a round trip to Redis
_OVERHEAD = 300  # bytes of memory for an entry, beside its own
_SWEEP = 1000  # the most expired rows that one write deletes, beside as many as it adds


class Shelf(Protocol):
    def get(self, keys: Sequence[bytes]) -> Sequence[object]:
        """What is stored under each key, or None. It may have expired, or be corrupt."""

    def put(self, entries: Mapping[bytes, bytes], ttl: float) -> None: ...


class MemoryShelf:
    def __init__(self, max_bytes: float) -> None:
        self._entries: LRUCache[bytes, bytes] = LRUCache(max_bytes, lambda e: len(e) + _OVERHEAD)
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self._lock = Lock()

    def get(self, keys: Sequence[bytes]) -> Sequence[object]:
        with self._lock:
            return [self._entries.get(key) for key in keys]

    def put(self, entries: Mapping[bytes, bytes], ttl: float) -> None:
        with self._lock:
            for key, entry in entries.items():
                with suppress(ValueError):  # it is larger than the whole cache
                    self._entries[key] = entry


class SQLiteShelf:
    def __init__(self, path: str) -> None:
        if path in ("", ":memory:"):
            raise ValueError("a SQLite cache needs a file. For one in memory, use Cache()")
        self._path = Path(path).absolute()
        self._file = File.at(self._path)

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._file.lock, suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)  # answers are private
        with self._file.transaction(write=write) as db:
            yield db

    def get(self, keys: Sequence[bytes]) -> Sequence[object]:
        found = {}
        with self._transaction(write=False) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [TABLE]).fetchone():
                marks = ",".join("?" * len(keys))
                found = dict(
                    db.execute(f"SELECT digest, entry FROM {TABLE} WHERE digest IN ({marks})", keys)
                )
        return [found.get(key) for key in keys]

    def put(self, entries: Mapping[bytes, bytes], ttl: float) -> None:
        now = time.time()
        with self._transaction(write=True) as db:
            columns = "digest BLOB PRIMARY KEY, expires REAL, entry BLOB"
            db.execute(f"CREATE TABLE IF NOT EXISTS {TABLE} ({columns})")
            db.execute(f"CREATE INDEX IF NOT EXISTS {TABLE}_expires ON {TABLE} (expires)")
            expired = f"SELECT rowid FROM {TABLE} WHERE expires <= ? LIMIT ?"
            db.execute(
                f"DELETE FROM {TABLE} WHERE rowid IN ({expired})", [now, _SWEEP + len(entries)]
            )
            db.executemany(
                f"INSERT OR REPLACE INTO {TABLE} (digest, expires, entry) VALUES (?, ?, ?)",
                [(key, now + ttl, entry) for key, entry in entries.items()],
            )


class RedisShelf:
    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError as error:
            raise ImportError("a Redis cache needs the `redis` extra of aiosluice") from error
        once = Retry(NoBackoff(), 1, (redis.ConnectionError,))  # an idle connection may be dead
        try:
            self._client: Any = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=once
            )
        except ValueError:  # its message may quote a part of the password
            raise ValueError("the cache's store is not a valid Redis URL") from None

    def get(self, keys: Sequence[bytes]) -> Sequence[object]:
        return list(self._client.mget([_redis_key(key) for key in keys]))

    def put(self, entries: Mapping[bytes, bytes], ttl: float) -> None:
        with self._client.pipeline(transaction=False) as pipeline:
            for key, entry in entries.items():
                pipeline.set(_redis_key(key), entry, px=ceil(ttl * 1000) if ttl < inf else None)
            pipeline.execute()


def _redis_key(key: bytes) -> bytes:
    return REDIS_PREFIX + key.hex().encode()


def open_shelf(url: str) -> Shelf:
    if not isinstance(url, str):
        raise TypeError(f"a cache's store must be a URL, not {type(url).__name__}")
    if url.startswith("sqlite:///"):
        return SQLiteShelf(url.removeprefix("sqlite:///"))
    if url.startswith(("redis://", "rediss://", "unix://")):
        return RedisShelf(url)
    # The URL is left out of the message: it may hold a password.
    raise ValueError("a cache's store must begin with sqlite:///, redis://, rediss:// or unix://")
