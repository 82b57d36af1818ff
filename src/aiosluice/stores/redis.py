"""Budgets in Redis, for many machines. The decision itself is `step.lua`."""

from __future__ import annotations

import asyncio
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

from .._core import bridge, feedback
from .._core.errors import StoreUnavailable
from .._core.meter import Learned, MeterState
from .._core.quota import Denied, MeterId, Quota, Quotas, Seen
from . import _layout as layout
from ._base import PAGE, Connection, Entry, Granted, SharedStore, StepResult, Take

__all__ = ["RedisStore"]

TIMEOUT = 2.0  # for one round trip

# The script's function for each kind of change.
_CHANGES = {
    Entry: "put",
    feedback.Remaining: "remaining",
    feedback.Answered: "answered",
    feedback.Pause: "pause",
    feedback.Resume: "resume",
    feedback.Counted: "counted",
    feedback.Spent: "spent",
    feedback.Restrict: "restrict",
}


def _lua(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{_lua(key)}] = {_lua(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


_SCRIPT = f"local VERSION, STORED = {layout.VERSION}, {_lua(layout.REDIS_NAMES)} "
_SCRIPT += files(__package__).joinpath("step.lua").read_text(encoding="utf-8")


class _Meter(NamedTuple):
    id: MeterId
    about: dict[str, Any]  # for the script
    keys: tuple[str, str, str]


@lru_cache(4096)
def _meter(name: str) -> _Meter:
    id = layout.meter_id(name)
    budget = layout.redis_budget(id.budget)
    about = {"name": name, "per": id.per or False, "budget": budget, "kind": id.kind}
    return _Meter(id, about, (*layout.redis_meter(name), layout.redis_index(budget)))


def _is_meter(name: str) -> bool:
    try:
        return bool(_meter(name))
    except (ValueError, TypeError):
        return False


def _state(name: str, fields: dict[str, Any]) -> MeterState:
    notes, learned = dict(fields.pop("notes")), Learned(**_numbers(fields.pop("learned")))
    return MeterState(_meter(name).id, notes=notes, learned=learned, **_numbers(fields))


def _numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """The script has a very large number in place of infinity."""
    return {name: inf if isinstance(v, float) and v >= 1e299 else v for name, v in fields.items()}


def _decision(take: Take, answer: Any, now: float) -> Granted | Denied | None:
    if not answer:
        return None
    if isinstance(answer, list):
        marked, delay, *seen = answer
        return Granted(now if marked else 0, delay, Seen(*seen))
    quotas = take.reservation.quotas.all
    answer["short"] = tuple([quotas[position] for position in answer["short"]])
    return Denied(quotas[answer.pop("position")], **_numbers(answer))


async def _close(client: Redis) -> None:
    try:
        await client.aclose()
    except asyncio.CancelledError:  # the loop is ending, and would leave the socket open
        await client.aclose()
        raise


class RedisStore(SharedStore):
    """Budgets that many machines share.

    Args:
        server: A URL, or a `redis.asyncio` client of the caller's, which is left open.
        lease: Seconds after which a dead worker's slots come back.
        patience: Seconds for which calls wait while the server is down.
    """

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
    async def connect(self) -> AsyncIterator[Connection]:
        client, pid = self._new_client(), os.getpid()
        if client is None:
            assert not isinstance(self._server, str)
            yield _Connection(self, self._server)
            return
        try:
            yield _Connection(self, client)
        finally:
            if pid == os.getpid():  # a forked child leaves its parent's connection alone
                await _close(client)

    def _new_client(self) -> Redis | None:
        """None if the caller's client will do.

        Its sockets are the parent's after a fork, and never those of the blocking callers' loop.
        """
        if isinstance(self._server, str):
            client: Redis = Redis.from_url(self._server)
            return client
        pool: Any = getattr(self._server, "connection_pool", None)
        usable = self._pid == os.getpid() and not bridge.is_running()
        if usable or type(pool) not in (ConnectionPool, BlockingConnectionPool):
            return None
        return Redis.from_pool(
            ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs)
        )


class _Connection:
    def __init__(self, store: RedisStore, client: Redis) -> None:
        self._store, self._client = store, client
        self._script = client.register_script(_SCRIPT)  # loaded again if the server lost it

    async def _run(self, names: Iterable[str], step: dict[str, Any]) -> Any:
        meters = [_meter(name) for name in names]
        keys = [
            layout.REDIS_LAYOUT,
            layout.REDIS_BUDGETS,
            *(key for meter in meters for key in meter.keys),
        ]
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
            raise layout.unknown_version(answer["layout"])
        return answer

    async def _disconnect(self) -> None:
        """The server may have been demoted, and a new connection may lead to its successor."""
        if isinstance(self._client, Redis):  # a cluster's client finds the new primary itself
            await self._client.connection_pool.disconnect(inuse_connections=False)
            if self._client.connection:  # that of a `single_connection_client`
                await self._client.connection.disconnect()

    async def pages(self, budget: str | None) -> AsyncIterator[list[MeterState]]:
        await self._run((), {"page": True})  # which refuses an unknown layout
        prefix = layout.name_prefix(budget)
        if budget is None:
            digests = [one async for page in self._members(layout.REDIS_BUDGETS) for one in page]
        else:
            digests = [layout.redis_budget(budget)]
        for index in (*map(layout.redis_index, digests), layout.REDIS_VERSION_1_INDEX):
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
        self,
        changes: Sequence[tuple[str, Entry | feedback.Update]],
        takes: Sequence[Take],
        reads: Sequence[str],
    ) -> StepResult:
        # Each meter and each set of quotas is sent once, and then named by its number.
        meters: dict[str, int] = {}
        quota_sets: dict[tuple[Quotas, bool], int] = {}

        def meter(name: str) -> int:
            return meters.setdefault(name, len(meters) + 1)

        step: dict[str, Any] = {
            "changes": [(_CHANGES[type(change)], meter(name), *change) for name, change in changes],
            "takes": [
                (
                    quota_sets.setdefault((wanted.quotas, pinned), len(quota_sets) + 1),
                    id,
                    wanted.reserved,
                    False if wanted.headroom is None else wanted.headroom,
                    waited,
                    [quota in claims for quota in wanted.quotas.all] if claims else (),
                    claim_for,
                    lead,
                )
                for id, wanted, waited, claims, claim_for, pinned, lead in takes
            ],
            "quotas": [
                {
                    "all": [self._quota(quota, meter(quota.meter), pinned) for quota in quotas.all],
                    "server": meter(quotas.server.meter) if quotas.server else 0,
                    "server_tokens": meter(tokens.meter) if (tokens := quotas.server_tokens) else 0,
                }
                for quotas, pinned in quota_sets
            ],
            "reads": [meter(name) for name in reads],
        }
        answer = await self._run(meters, step)
        now = float(answer["now"])
        decisions = [_decision(*pair, now) for pair in zip(takes, answer["decisions"], strict=True)]
        states = [_state(*pair) for pair in zip(reads, answer["states"], strict=True)]
        generations = dict(zip(meters, answer["births"], strict=True))
        return StepResult(now, answer["born"], generations, decisions, states)

    def _quota(self, quota: Quota, meter: int, pinned: bool) -> dict[str, Any]:
        entry = self._store.entry("", quota, 0, pinned=pinned)
        return {
            "meter": meter,
            "index": quota.index + 1,
            "limit": quota.limit,
            "assumed": quota.assumed,
            "probe": quota.probe,
            "burst": quota.burst,
            "margin": quota.margin,
            "headroom": quota.headroom,
            "ttl": entry.ttl,
            "pinned": int(entry.pinned),
            "open": int(entry.open),
        }
