"""What only shared stores have: processes, leases, outages and a stored layout."""

import asyncio
import sqlite3
import sys
import time
from contextlib import closing, suppress

import pytest
import redis.asyncio
from click.testing import CliRunner
from support import KEY, admit, ask, now, session, start, used

from aiosluice import Limiter, Rate, Retry, Slots, StoreUnavailable, WaitTooLong, providers
from aiosluice.cli import cli
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore
from aiosluice.testing import Samsa, Userbot

HOLDER = """
import asyncio, sys
from aiosluice import Limiter, Slots
from aiosluice.stores import open_store

async def main():
    store = open_store(sys.argv[1])
    store.lease = 0.9
    async with Limiter(Slots(1), store=store, name="n"):
        print("holding", flush=True)
        await asyncio.sleep(60)

asyncio.run(main())
"""


async def test_a_slot_is_held_while_its_worker_lives_and_comes_back_when_it_is_killed(store_url):
    limiter = Limiter(Slots(1), store=store_url, name="n")
    holder = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOLDER, store_url, stdout=-1
    )
    try:
        assert await holder.stdout.readline() == b"holding\n"
        with pytest.raises(WaitTooLong):
            await admit(limiter, max_wait=1.5)
    finally:
        holder.kill()
        await holder.wait()
    assert await admit(limiter, max_wait=10)
    await limiter.aclose()


def test_one_limiter_serves_successive_loops_and_hands_in_its_settlements(store_url):
    limiter = Limiter(Rate(1000, unit="tokens"), Slots(1), store=store_url, name="n")
    for _ in range(3):
        asyncio.run(admit(limiter, tokens=900, used=10, max_wait=0, key=KEY))
    output = CliRunner().invoke(cli, ["status", "--store", store_url]).output
    assert "30 of 1,000 tokens per 60 s" in output
    assert KEY not in output


@pytest.mark.parametrize(
    "url", ["sqlite:///no/such.db", "nonsense", "redis://:secret@127.0.0.1:x/0"]
)
def test_status_names_a_bad_store(url):
    result = CliRunner().invoke(cli, ["status", "--store", url])
    assert (result.exit_code, result.output.startswith("Error: "), "secret" in result.output) == (
        1,
        True,
        False,
    )


async def test_redis_keys_expire_share_a_tag_and_hold_no_secret(redis_server):
    client = redis.asyncio.Redis(host="127.0.0.1", port=redis_server.port, decode_responses=True)
    limiter = Limiter(Rate(10**9, unit="tokens"), store=client, name="a}b{c")
    await asyncio.gather(*(admit(limiter, tokens=10**6, used=5, key=KEY) for _ in range(200)))
    await limiter.aclose()
    steps = (await client.info("commandstats"))["cmdstat_evalsha"]["calls"]
    assert steps < 10, "calls that wait together travel together"
    keys = await client.keys()
    assert {key.partition("}")[0] for key in keys} == {"{aiosluice"}
    assert all([0 < await client.ttl(key) < 200 for key in keys])
    assert [await client.zcard(key) for key in keys if key.endswith("expiry")] == [200]
    (index,) = await client.keys("*:meters")
    assert KEY not in str([keys, await client.zrange(index, 0, -1)])
    await client.aclose()


async def test_an_unknown_layout_is_refused_by_name(store_url):
    limiter = Limiter(Rate(9), store=store_url, name="n")
    await admit(limiter, key=KEY)
    await limiter.aclose()
    if store_url.startswith("redis"):
        redis.Redis.from_url(store_url).hset("{aiosluice}:layout", "version", 99)
    else:
        with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as db, db:
            assert KEY not in "".join(db.iterdump())
            db.execute("UPDATE aiosluice_layout SET version = 99")
    with pytest.raises(StoreUnavailable, match=r"layout version '?99"):
        await asyncio.wait_for(admit(limiter), 4)
    await limiter.aclose()


async def test_the_password_is_in_no_message(start_redis):
    server = start_redis("--requirepass", "right")
    store = RedisStore(f"redis://:hunter2@127.0.0.1:{server.port}/0")
    with pytest.raises(StoreUnavailable, match="password") as caught:
        await admit(Limiter(Rate(1), store=store, name="n"))
    assert "hunter2" not in f"{caught.value!r} {caught.value.__cause__!r} {store!r}"
    assert await admit(Limiter(Rate(1), store=f"redis://:right@127.0.0.1:{server.port}", name="n"))


async def test_while_redis_is_down_nothing_is_admitted_and_then_it_recovers(redis_server):
    limiter = Limiter(
        Rate(100, unit="tokens"),
        Slots(2),
        store=RedisStore(redis_server.url, patience=0.3),
        name="n",
    )
    async with limiter.reserve(tokens=1):
        async with limiter.reserve(tokens=50) as permit:
            redis_server.stop()
            permit.settle(tokens=5)  # an answered call is not failed
        with pytest.raises(StoreUnavailable, match="Not sent"):
            await admit(limiter, tokens=1)
        redis_server.start()
        await admit(limiter, tokens=1)
        await asyncio.sleep(0.1)
        assert await used(limiter, "requests") == 1, "a slot that is still held is written again"
    await limiter.aclose()


async def test_no_call_is_lost_when_redis_restarts_mid_run(redis_server):
    options = {"store": redis_server.url, "retry": Retry(backoff=0.02)}
    async with (
        Userbot(20, per=1.5) as server,
        session(providers.userbot(20, per=1.5), server, **options) as api,
    ):
        calls = asyncio.gather(*(ask(api, max_tokens=5) for _ in range(21)))
        while server.statuses[200] < 20:
            await asyncio.sleep(0.01)
        redis_server.stop()
        redis_server.start()
        assert all("usage" in answer for answer in await calls)
    assert server.statuses[200] == 21


async def test_a_lost_reply_leaks_no_slot(redis_server):
    lose = []

    async def relay(client_in, client_out):
        server_in, server_out = await asyncio.open_connection("127.0.0.1", redis_server.port)

        async def pipe(source, sink):
            with suppress(ConnectionError), closing(sink):
                while data := await source.read(65_536):
                    if b"decisions" in data and sink is client_out and lose:
                        lose.clear()
                        break
                    sink.write(data)

        await asyncio.gather(pipe(client_in, server_out), pipe(server_in, client_out))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        retrying = redis.asyncio.Redis(host="127.0.0.1", port=port)  # sends again by itself
        for name, store in [("url", f"redis://127.0.0.1:{port}"), ("client", retrying)]:
            limiter = Limiter(Slots(1), Rate(9), store=store, name=name)
            lose.append(True)
            await admit(limiter, max_wait=8)
            assert (lose, sorted(row.used for row in (await limiter.status()).limits)) == (
                [],
                [0, 1],
            )
            await limiter.aclose()
        await retrying.aclose()


async def test_a_locked_sqlite_file_delays_calls_but_not_the_loop(tmp_path):
    limiter = Limiter(Rate(9), store=SQLiteStore(tmp_path / "b.db"), name="n")
    await admit(limiter)
    with closing(sqlite3.connect(tmp_path / "b.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiter, until, ticks = await start(admit(limiter)), now() + 1.3, 0
        while now() < until:
            await asyncio.sleep(0.01)
            ticks += 1
        assert (waiter.done(), ticks > 10) == (False, True)
    assert await waiter
    await limiter.aclose()


async def test_sqlite_forgets_idle_scopes(tmp_path):
    limiter = Limiter(Rate(1, per=0.05), store=SQLiteStore(tmp_path / "b.db", lease=0.4), name="n")
    await asyncio.gather(*(admit(limiter, key=str(key)) for key in range(50)))
    await limiter.aclose()
    time.sleep(0.6)
    await admit(limiter)
    await limiter.aclose()
    with closing(sqlite3.connect(tmp_path / "b.db")) as db:
        counts = [
            db.execute(f"SELECT count(*) FROM aiosluice_{table}").fetchone()
            for table in ("meters", "entries")
        ]
    assert counts == [(1,), (1,)]


async def test_slots_and_jobs_still_held_count_after_redis_loses_its_data(redis_server):
    limiter = Limiter(Slots(1), store=redis_server.url, name="n")
    async with (
        Samsa(jobs=1) as server,
        session(providers.samsa(jobs=1), server, store=redis_server.url) as api,
        limiter,
    ):
        await api.submit("/v1/jobs", json={}, poll="/v1/jobs/{id}")
        await api.status()
        redis_server.client().flushall()
        with pytest.raises(WaitTooLong):
            await admit(limiter, max_wait=0)
        with pytest.raises(WaitTooLong):
            await api.submit("/v1/jobs", json={}, poll="/v1/jobs/{id}", max_wait=0)
    assert server.statuses == {202: 1}


async def test_calls_that_fail_during_an_outage_leave_nothing_behind(redis_server):
    store = RedisStore(redis_server.url)
    limiter = Limiter(Rate(9), store=store, name="n")
    redis_server.stop()
    for _ in range(4):
        calls = (admit(limiter, max_wait=0, key=str(key)) for key in range(300))
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {StoreUnavailable}
    await limiter.aclose()
    redis_server.start()
    await admit(limiter, key="0")
    await limiter.aclose()
    assert await used(limiter, "requests") == 1
    assert redis_server.client().info("commandstats")["cmdstat_hget"]["calls"] < 1500


async def test_a_relative_sqlite_url_follows_the_working_directory(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        limiter = Limiter(Rate(1), store="sqlite:///budgets.db", name="n")
        await admit(limiter, max_wait=0)
        await limiter.aclose()
        assert (tmp_path / name / "budgets.db").exists()
