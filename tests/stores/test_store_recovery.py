"""Shared stores that lose data, change hands, answer late or see the clock step."""

import asyncio
import os
import shutil
import sqlite3
import sys
import time
from contextlib import aclosing, closing
from itertools import combinations

import pytest
import redis.asyncio
from support import admit, busiest, now, session, start, used

from aiosluice import Limiter, Rate, Slots, StoreUnavailable, WaitTooLong, providers
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore
from aiosluice.testing import Samsa

KINDS = "layout", "budgets", "meters", "entries", "expiry"  # how our Redis keys end
SUBSETS = [kinds for size in range(1, 6) for kinds in combinations(KINDS, size)]


def keys(client, *kinds):
    return [key for kind in kinds for key in client.keys(f"*:{kind}")]


async def is_full(limiter):
    try:
        await admit(limiter, max_wait=0)
    except WaitTooLong:
        return True
    return False


async def test_any_subset_of_the_keys_may_be_evicted(redis_server):
    client = redis_server.client()
    for kinds in SUBSETS:
        client.flushall()
        store = RedisStore(redis_server.url)
        window = Limiter(Rate(2, per=0.05), store=store, name="window")
        slots = Limiter(Slots(1), store=store, name="slots")
        async with slots:
            await asyncio.gather(admit(window), admit(window))
            client.delete(*keys(client, *kinds))
            assert await is_full(slots), kinds
            assert await used(slots, "requests") == 1, kinds
            await asyncio.gather(*(admit(window, max_wait=5) for _ in range(3)))
        await admit(slots, max_wait=5)
        await slots.aclose()


@pytest.mark.parametrize("kinds", [["entries"], ["expiry"], ["entries", "expiry"], KINDS])
async def test_an_evicted_job_slot_is_written_again(redis_server, kinds):
    client, provider = redis_server.client(), providers.samsa(jobs=1)
    async with (
        Samsa(jobs=1, duration=lambda _: 600) as server,
        session(provider, server, store=RedisStore(redis_server.url)) as holder,
        session(provider, server, store=RedisStore(redis_server.url)) as other,
    ):
        await holder.submit("/v1/jobs", json={}, poll="/v1/jobs/{id}")
        await holder.status()
        client.delete(*keys(client, *kinds))
        for api in holder, other:
            with pytest.raises(WaitTooLong):
                await api.submit("/v1/jobs", json={}, poll="/v1/jobs/{id}", max_wait=0)
            await api.status()


async def test_an_idle_holder_writes_its_evicted_slot_again(redis_server):
    client = redis_server.client()
    holder = Limiter(Slots(1), store=RedisStore(redis_server.url, lease=1), name="n")
    other = Limiter(Slots(1), store=RedisStore(redis_server.url), name="n")
    async with holder, aclosing(other), asyncio.timeout(20):
        client.delete(*keys(client, "entries"))
        while not await used(other, "requests"):
            await asyncio.sleep(0.05)
    await holder.aclose()


def spoil_entries(client, key):
    client.hset(key, mapping={field: b"\xc1" for field in client.hkeys(key) if field})


DAMAGE = {
    **{f"a string for {k}": (k, lambda client, key: client.set(key, "junk")) for k in KINDS},
    "unreadable sums": ("entries", lambda client, key: client.hset(key, "", b"\xc1")),
    "sums of another shape": ("entries", lambda client, key: client.hset(key, "", b"\x90")),
    "unreadable entries": ("entries", spoil_entries),
    "a stray entry": ("entries", lambda client, key: client.hset(key, "stray", "junk")),
    "a stray expiry": ("expiry", lambda client, key: client.zadd(key, {"stray": 1})),
    "a stray name": ("meters", lambda client, key: client.zadd(key, {'["bad", junk': "inf"})),
    "a stray budget": ("budgets", lambda client, key: client.zadd(key, {b"\xff": "inf"})),
    "junk for a version": ("layout", lambda client, key: client.hset(key, "version", "junk")),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_key_stops_neither_its_count_nor_another(redis_server, damage):
    client, (kind, spoil) = redis_server.client(), DAMAGE[damage]
    bad = Limiter(Rate(3, per=0.3), Slots(9), store=redis_server.url, name="bad")
    good = Limiter(Rate(3), store=redis_server.url, name="good")
    async with bad:
        await admit(bad)
        await bad.status()
        for key in keys(client, kind):
            spoil(client, key)
        await bad.status()
        await asyncio.gather(*(admit(limiter, max_wait=5) for limiter in [bad, good] * 3))
        assert await is_full(good)
        assert [row.used for row in (await bad.status()).limits if not row.per] == [1]
    await bad.aclose()


async def test_patience_ends_when_only_empty_steps_succeed(redis_server):
    limiter = Limiter(Rate(9), store=RedisStore(redis_server.url, patience=0.5), name="n")
    await admit(limiter)
    # The user keeps the keys that every step needs, and loses those of the counts.
    only = ["resetkeys", "~{aiosluice}:layout", "~{aiosluice}:budgets"]
    redis_server.client().execute_command("ACL", "SETUSER", "default", *only)
    with pytest.raises(StoreUnavailable):
        await asyncio.wait_for(admit(limiter), 20)
    await limiter.aclose()


async def test_patience_ends_when_empty_steps_are_prompt_and_all_others_too_late(relay):
    relay.delay = lambda reply: 0.3 * (b'"decisions":[' in reply)
    limiter = Limiter(Slots(1), store=RedisStore(relay.url, lease=0.2, patience=1), name="n")
    with pytest.raises(StoreUnavailable, match="lease"):
        await asyncio.wait_for(admit(limiter), 20)
    await limiter.aclose()


@pytest.mark.parametrize("given", ["url", "client", "single connection"])
async def test_a_failover_is_followed(redis_server, start_redis, relay, given):
    successor = start_redis()
    client = redis.asyncio.Redis(
        host="127.0.0.1", port=relay.port, single_connection_client=given == "single connection"
    )
    await asyncio.gather(*(client.ping() for _ in range(80)))  # fills its pool
    limiter = Limiter(Slots(2), store=relay.url if given == "url" else client, name="n")
    async with aclosing(client), aclosing(limiter), limiter:
        redis_server.client().replicaof("127.0.0.1", successor.port)
        relay.target = successor.port
        async with limiter:
            assert await is_full(limiter)


@pytest.mark.parametrize("delay", [0.2, 0.7])
@pytest.mark.parametrize("always", [False, True])
async def test_a_late_reply_from_redis_admits_no_more(redis_server, relay, delay, always):
    slow, quick = (
        Limiter(Rate(5, per=0.4), store=RedisStore(url), name="n", margin=0.1)
        for url in (relay.url, redis_server.url)
    )
    await slow.status()
    delays = [delay] * (99 if always else 1)
    relay.delay = lambda reply: delays.pop() if delays and b"decisions" in reply else 0
    late = await start(asyncio.gather(*(admit(slow) for _ in range(5))))
    await asyncio.sleep(0.1)
    times = await asyncio.gather(*(admit(quick) for _ in range(10)))
    assert busiest(times + await late, 0.35) == 5
    delays.clear()
    await asyncio.gather(slow.aclose(), quick.aclose())


@pytest.mark.parametrize(("turns", "stall"), [(2, 0.25), (2, 0.6), (3, 0.25), (3, 0.6)])
async def test_a_reply_that_waits_for_a_blocked_loop_admits_no_more(store_url, turns, stall):
    limiter = Limiter(Rate(5, per=0.4), store=store_url, name="n", margin=0.1)
    await admit(limiter, key="connects")
    calls = asyncio.gather(*(admit(limiter) for _ in range(10)))
    for _ in range(turns):  # after some number of turns of the loop, the step is with the store
        await asyncio.sleep(0)
    time.sleep(stall)
    assert busiest(await calls, 0.35) == 5
    await limiter.aclose()


def test_a_window_runs_while_its_loop_is_stopped(store_url):
    limiter = Limiter(Rate(1, per=0.2), store=store_url, name="n", margin=0)
    with asyncio.Runner() as runner:
        for _ in range(2):
            runner.run(admit(limiter, max_wait=0))
            time.sleep(0.6)
        runner.run(limiter.aclose())


OTHER_PROCESS = """
import asyncio, sys
from aiosluice import Limiter, Rate

async def main():
    limiter = Limiter(Rate(100, per=600), store=sys.argv[1], name="n")
    print("started", flush=True)
    for _ in range(7):
        async with limiter.reserve(key="after"):
            pass
    print("done", flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


@pytest.mark.parametrize("first", ["the old process", "a new process"])
@pytest.mark.parametrize("parts", [["", "-wal", "-shm"], [""], ["-wal"], ["-shm"]], ids=str)
async def test_processes_meet_again_after_a_deletion(tmp_path, parts, first):
    path = tmp_path / "b.db"
    url = f"sqlite:///{path}"
    limiter = Limiter(Rate(100, per=600), store=url, name="n")
    slots = Limiter(Slots(1), store=url, name="slots")
    async with slots:
        for part in parts:
            os.unlink(f"{path}{part}")
        if first == "the old process":
            await admit(limiter, key="after")
        other = await asyncio.create_subprocess_exec(
            sys.executable, "-c", OTHER_PROCESS, url, stdin=-1, stdout=-1
        )
        try:
            await other.stdout.readline()
            if first == "a new process":
                await asyncio.sleep(0.2)
                await admit(limiter, key="after")
            assert await other.stdout.readline() == b"done\n"
            assert await used(limiter, "requests") == 8
            assert await is_full(slots)
        finally:
            await other.communicate(b"")
    await limiter.aclose()
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_file_put_in_its_place_is_used(tmp_path):
    path, backup = tmp_path / "b.db", tmp_path / "backup.db"
    limiter = Limiter(Rate(100), Slots(1), store=SQLiteStore(path), name="n")
    await admit(limiter)
    await limiter.aclose()
    shutil.copy(path, backup)
    await asyncio.gather(*(admit(limiter) for _ in range(5)))
    async with limiter:
        backup.replace(path)
        assert await is_full(limiter)
        assert [row.used for row in (await limiter.status()).limits] == [1, 1]
    await limiter.aclose()


@pytest.mark.parametrize("step", [-3600, 3600])
async def test_a_step_of_the_clock_neither_freezes_nor_frees_a_budget(tmp_path, monkeypatch, step):
    short, long = (
        Limiter(Rate(1, per), store=SQLiteStore(tmp_path / "b.db"), name="n") for per in (0.3, 60)
    )
    began = now()
    await asyncio.gather(admit(short), admit(long))
    await asyncio.gather(short.aclose(), long.aclose())
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + step)
    assert await is_full(long)
    assert await admit(short, max_wait=5) - began >= 0.3
    await asyncio.gather(short.aclose(), long.aclose())


@pytest.mark.parametrize("sign", ["boot = 'another', uptime = 0", "uptime = uptime + 1e6"])
@pytest.mark.parametrize(("down", "full"), [(5, True), (90, False), (-3600, True)])
async def test_across_a_reboot_the_wall_clock_counts(tmp_path, sign, down, full):
    limiter = Limiter(Rate(1), store=SQLiteStore(tmp_path / "b.db"), name="n")
    await admit(limiter)
    await limiter.aclose()
    with closing(sqlite3.connect(tmp_path / "b.db")) as db, db:
        db.execute(f"UPDATE aiosluice_clock SET {sign}, wall = wall - ?", (down,))
    if full:
        with pytest.raises(WaitTooLong) as caught:
            await admit(limiter, max_wait=0)
        assert caught.value.retry_after < 61
    else:
        await admit(limiter, max_wait=0)
    await limiter.aclose()
