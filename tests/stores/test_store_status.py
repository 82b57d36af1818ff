"""Reading a store costs what it shows, writes nothing, and lets calls be admitted meanwhile."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from support import admit, start, used

from aiosluice import Limiter, Rate, StoreUnavailable
from aiosluice.cli import cli
from aiosluice.stores.redis import RedisStore


async def fill(store, keys, name="tenants"):
    limiter = Limiter(Rate(5, per=600), store=store, name=name)
    await asyncio.gather(*(admit(limiter, key=str(key)) for key in range(keys)))
    return limiter


async def command_line(url):
    result = await asyncio.to_thread(CliRunner().invoke, cli, ["status", "--store", url])
    return result.output


async def test_every_count_of_the_budget_is_shown_once_and_no_other(worker):
    store = worker()
    sizes = {"a": 450, "a b": 1, 'a",': 2, "\ud800": 3}
    limiters = [await fill(store, keys, name) for name, keys in sizes.items()]
    assert [await used(limiter, "requests") for limiter in limiters] == [450, 1, 2, 3]
    await limiters[0].aclose()


async def test_a_call_is_admitted_while_a_large_budget_is_read(worker):
    limiter = await fill(worker(), 3000)
    status = await start(limiter.status())
    await admit(limiter, key="0")
    assert not status.done()
    assert len((await status).limits) == 3000
    await limiter.aclose()


async def test_what_has_expired_is_not_shown(worker):
    limiter = Limiter(Rate(99, per=1), store=worker(), name="n", margin=0)
    for calls in 3, 1:
        await asyncio.gather(*(admit(limiter) for _ in range(calls)))
        await asyncio.sleep(0.55)
    assert await used(limiter, "requests") <= 1
    await limiter.aclose()


async def test_redis_reads_only_the_budget_in_pages_and_writes_nothing(redis_server):
    client = redis_server.client()
    large = await fill(redis_server.url, 1000)
    small = await fill(redis_server.url, 1, "small")
    writes = client.info("persistence")["rdb_changes_since_last_save"]

    client.config_resetstat()
    await small.status()
    assert client.info("stats")["total_commands_processed"] < 40

    client.config_resetstat()
    await large.status()
    assert client.info("commandstats")["cmdstat_evalsha"]["calls"] >= 5
    assert "and 980 more" in await command_line(redis_server.url)
    assert client.info("persistence")["rdb_changes_since_last_save"] == writes
    await small.aclose()


async def test_sqlite_is_read_while_another_process_holds_the_write_lock(tmp_path):
    url = f"sqlite:///{tmp_path}/b.db"
    limiter = await fill(url, 300)
    with closing(sqlite3.connect(tmp_path / "b.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await used(limiter, "requests") == 300
        assert "and 280 more" in await command_line(url)
    await limiter.aclose()


async def test_status_gives_up_on_a_store_that_is_down(redis_server):
    limiter = await fill(RedisStore(redis_server.url, patience=0.3), 1)
    redis_server.stop()
    with pytest.raises(StoreUnavailable):
        await asyncio.wait_for(limiter.status(), 20)
    await limiter.aclose()
