"""Budgets in Redis, for many machines. The decision itself is `step.lua`."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from importlib.resources import files
from math import inf
from typing import Any, NamedTuple

try:
    from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis, RedisCluster
    from redis.exceptions import AuthenticationError, ResponseError
except ImportError as error:
    raise ImportError("a Redis store needs the `redis` extra of aiosluice") from error

from ..errors import StoreUnavailable
from .protocol import (
    PAGE,
    Change,
    Link,
    MeterState,
    Outcome,
    Refusal,
    Route,
    SharedStore,
    Take,
    name_prefix,
    unknown_layout,
)

LAYOUT = 2
TIMEOUT = 2.0  # for one round trip
_PREFIX = "{aiosluice}:"  # the hash tag puts every key in one slot of a cluster
_BUDGETS = f"{_PREFIX}budgets"
_VERSION_1_INDEX = f"{_PREFIX}meters"  # of the meters of all budgets
_SCRIPT = files(__package__).joinpath("step.lua").read_text(encoding="utf-8")


class _Meter(NamedTuple):
    about: tuple[str, float, str]  # for the script: its name, its period and its budget's digest
    keys: tuple[str, str, str]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _index(digest: str) -> str:
    return f"{_PREFIX}{digest}:meters"


@lru_cache(4096)
def _meter(name: str) -> _Meter:
    budget, _, per, _ = json.loads(name)
    key, digest = _PREFIX + _digest(name), _digest(name_prefix(budget))
    return _Meter((name, per, digest), (f"{key}:entries", f"{key}:expiry", _index(digest)))


def _is_meter(name: str) -> bool:
    try:
        return isinstance(_meter(name).about[1], float)
    except (ValueError, TypeError):
        return False


def _state(name: str, fields: list[Any]) -> MeterState:
    *numbers, notes = fields
    return MeterState._make((name, *map(_number, numbers), dict(notes)))


def _number(value: float) -> float:
    return inf if value >= 1e299 else value  # the script's JSON has no infinity


class RedisStore(SharedStore):
    """`server` is a URL, or an asyncio client of the caller's, which is left open."""

    def __init__(self, server: str | Redis, *, lease: float = 15, patience: float = 5) -> None:
        super().__init__(lease, patience)
        self._server, self._pid = server, os.getpid()
        if isinstance(server, str):
            try:
                server = Redis.from_url(server)
            except ValueError:  # its message may quote a part of the password
                raise ValueError("store is not a valid Redis URL") from None
        elif not isinstance(server, Redis | RedisCluster):
            raise TypeError("a Redis client for store= must come from redis.asyncio")
        where = server.get_connection_kwargs()  # type: ignore[no-untyped-call]
        self._label = (
            where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}"
        )

    @classmethod
    def of(cls, client: Redis) -> RedisStore:
        """The one store for a client, which lives as long as the client does."""
        store: RedisStore = vars(client).get("_aiosluice") or vars(client).setdefault(
            "_aiosluice", cls(client)
        )
        return store

    def __repr__(self) -> str:
        return f"<RedisStore {self._label}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Link]:
        client, pid = self._new_client(), os.getpid()
        if client is None:
            assert not isinstance(self._server, str)
            yield _Link(self, self._server)
            return
        try:
            yield _Link(self, client)
        finally:
            if pid == os.getpid():  # a forked child leaves its parent's connection alone
                await client.aclose()

    def _new_client(self) -> Redis | None:
        """None if the caller's client will do. After a fork, its sockets are the parent's."""
        if isinstance(self._server, str):
            client: Redis = Redis.from_url(self._server)
            return client
        pool: Any = getattr(self._server, "connection_pool", None)
        if self._pid == os.getpid() or type(pool) not in (ConnectionPool, BlockingConnectionPool):
            return None
        return Redis.from_pool(
            ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs)
        )


class _Link:
    def __init__(self, store: RedisStore, client: Redis) -> None:
        self._store, self._client = store, client
        self._script = client.register_script(_SCRIPT)  # loaded again if the server lost it

    async def _run(self, names: Iterable[str], step: dict[str, Any]) -> Any:
        meters = [_meter(name) for name in names]
        keys = [f"{_PREFIX}layout", _BUDGETS, *(key for meter in meters for key in meter.keys)]
        text = json.dumps({**step, "meters": [meter.about for meter in meters]})
        async with asyncio.timeout(TIMEOUT):
            try:
                answer = json.loads(await self._script(keys, [text]))
            except AuthenticationError as error:
                raise StoreUnavailable("the password is missing or wrong") from error
            except ResponseError:  # such as READONLY or MASTERDOWN
                await self._disconnect()
                raise
        if "layout" in answer:
            raise unknown_layout(answer["layout"], LAYOUT)
        return answer

    async def _disconnect(self) -> None:
        """The server may have been demoted, and a new connection may lead to its successor."""
        if isinstance(self._client, Redis):  # a cluster's client finds the new primary itself
            await self._client.connection_pool.disconnect(inuse_connections=False)
            if self._client.connection:  # that of a `single_connection_client`
                await self._client.connection.disconnect()

    async def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        await self._run((), {"page": True})  # which refuses an unknown layout
        prefix = name_prefix(budget)
        digests = [_digest(prefix)]
        if budget is None:
            digests = [digest async for page in self._members(_BUDGETS) for digest in page]
        for index in (*map(_index, digests), _VERSION_1_INDEX):
            async for members in self._members(index):
                names = [name for name in members if name.startswith(prefix) and _is_meter(name)]
                while names:
                    states = (await self._run(names[:PAGE], {"page": True}))["states"]
                    yield [_state(n, s) for n, s in zip(names, states, strict=False) if s]
                    del names[: len(states)]

    async def _members(self, index: str) -> AsyncIterator[list[str]]:
        """An index, a page at a time. One that was overwritten is empty until the next step."""
        cursor = 0
        page: Any
        while True:
            try:
                async with asyncio.timeout(TIMEOUT):
                    cursor, page = await self._client.zscan(index, cursor, count=PAGE)
            except ResponseError as error:
                if "WRONGTYPE" in str(error):
                    return
                raise
            yield [m if isinstance(m, str) else m.decode(errors="replace") for m, _ in page]
            if not cursor:
                return

    async def step(
        self, changes: Sequence[tuple[str, Change]], takes: Sequence[Take], reads: Sequence[str]
    ) -> Outcome:
        meters: dict[str, int] = {}  # each is sent once, and then named by its number
        routes: dict[tuple[Route, bool], int] = {}

        def meter(name: str) -> int:
            return meters.setdefault(name, len(meters) + 1)

        step: dict[str, Any] = {
            "changes": [(meter(name), type(change).__name__, *change) for name, change in changes],
            "takes": [
                (
                    id,
                    routes.setdefault((t.route, pinned), len(routes) + 1),
                    t.taken,
                    t.headroom,
                    waited,
                    t.insists,
                )
                for id, t, waited, pinned in takes
            ],
            "routes": [
                [
                    {
                        "meter": meter(need.name),
                        "unit": need.unit + 1,
                        "limit": need.limit,
                        "assumed": need.assumed,
                        "probe": need.probe,
                        "headroom": need.headroom,
                        "ttl": entry.ttl,
                        "pinned": int(entry.pinned),
                        "open": int(entry.open),
                    }
                    for need in route.needs
                    for entry in [self._store.entry("", need, 0, pinned=pinned)]
                ]
                for route, pinned in routes
            ],
            "reads": [meter(name) for name in reads],
        }
        answer = await self._run(meters, step)
        now = float(answer["now"])
        verdicts = [
            Refusal(v[0], v[1], *map(_number, v[2:]))
            if isinstance(v, list)
            else None
            if v is False
            else v * now
            for v in answer["verdicts"]
        ]
        states = [_state(name, state) for name, state in zip(reads, answer["states"], strict=True)]
        births = dict(zip(meters, answer["births"], strict=True))
        return Outcome(now, answer["born"], births, verdicts, states)
