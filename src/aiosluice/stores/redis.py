"""Budgets in Redis, for many machines. The decision itself is `step.lua`."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from importlib.resources import files
from math import inf
from typing import Any

try:
    from redis.asyncio import Redis, RedisCluster
    from redis.exceptions import AuthenticationError
except ImportError as error:
    raise ImportError("a Redis store needs the `redis` extra of aiosluice") from error

from ..errors import StoreUnavailable
from .protocol import (
    Change,
    Link,
    MeterState,
    Outcome,
    Refusal,
    Route,
    SharedStore,
    Take,
    unknown_layout,
)

LAYOUT = 1
TIMEOUT = 2.0  # for one round trip
_PREFIX = "{aiosluice}:"  # the hash tag puts every key in one slot of a cluster
_SCRIPT = files(__package__).joinpath("step.lua").read_text(encoding="utf-8")


@lru_cache(4096)
def _meter(name: str) -> tuple[str, str, float]:
    key = _PREFIX + hashlib.sha256(name.encode()).hexdigest()[:32]
    return f"{key}:entries", f"{key}:expiry", json.loads(name)[2]


def _number(value: float) -> float:
    return inf if value >= 1e299 else value  # the script's JSON has no infinity


class RedisStore(SharedStore):
    """`server` is a URL, or an asyncio client of the caller's, which is left open."""

    def __init__(self, server: str | Redis, *, lease: float = 15, patience: float = 5) -> None:
        super().__init__(lease, patience)
        self._server = server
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
        if isinstance(self._server, str):
            async with aclosing(Redis.from_url(self._server)) as client:
                yield _Link(self, client)
        else:
            yield _Link(self, self._server)


class _Link:
    def __init__(self, store: RedisStore, client: Redis) -> None:
        self._store, self._client = store, client
        self._script = client.register_script(_SCRIPT)  # loaded again if the server lost it

    async def names(self) -> list[str]:
        async with asyncio.timeout(TIMEOUT):
            names: Any = await self._client.zrange(f"{_PREFIX}meters", 0, -1)
        return [name if isinstance(name, str) else name.decode() for name in names]

    async def step(
        self, changes: Sequence[tuple[str, Change]], takes: Sequence[Take], reads: Sequence[str]
    ) -> Outcome:
        meters: dict[str, int] = {}  # each is sent once, and then named by its number
        routes: dict[Route, int] = {}

        def meter(name: str) -> int:
            return meters.setdefault(name, len(meters) + 1)

        step: dict[str, Any] = {
            "changes": [(meter(name), type(change).__name__, *change) for name, change in changes],
            "takes": [
                (
                    id,
                    routes.setdefault(t.route, len(routes) + 1),
                    t.taken,
                    t.headroom,
                    waited,
                    t.insists,
                )
                for id, t, waited in takes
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
                        "ttl": self._store.ttl(need),
                        "pinned": int(not need.span),
                        "open": int(need.refundable),
                    }
                    for need in route.needs
                ]
                for route in routes
            ],
            "reads": [meter(name) for name in reads],
        }
        step["meters"] = [(name, _meter(name)[2]) for name in meters]
        keys = [f"{_PREFIX}layout", f"{_PREFIX}meters"]
        keys += [key for name in meters for key in _meter(name)[:2]]
        try:
            async with asyncio.timeout(TIMEOUT):
                answer = json.loads(await self._script(keys, [json.dumps(step)]))
        except AuthenticationError as error:
            raise StoreUnavailable("the password is missing or wrong") from error
        if "layout" in answer:
            raise unknown_layout(answer["layout"], LAYOUT)
        now = float(answer["now"])
        verdicts = [
            Refusal(v[0], v[1], *map(_number, v[2:]))
            if isinstance(v, list)
            else None
            if v is False
            else v * now
            for v in answer["verdicts"]
        ]
        states = [
            MeterState(name, *map(_number, state[:-1]))._replace(notes=dict(state[-1]))  # type: ignore[arg-type]
            for name, state in zip(reads, answer["states"], strict=True)
        ]
        return Outcome(float(answer["born"]), verdicts, states)
