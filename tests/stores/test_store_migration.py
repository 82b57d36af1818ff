"""Stores of layout version 1 open whole. Each holds two calls, as that version wrote."""

import asyncio
import hashlib
import json
import sqlite3
import struct
import time
from contextlib import closing

import pytest
import redis
from click.testing import CliRunner
from support import admit, used

from aiosluice import Limiter, Rate, WaitTooLong
from aiosluice.cli import cli

NAME = '["n", "requests", 60.0, {"key": null, "model": null}]'
TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE aiosluice_layout (version INT, born REAL);
CREATE TABLE aiosluice_meters (name TEXT PRIMARY KEY, state TEXT, expires REAL) WITHOUT ROWID;
CREATE TABLE aiosluice_entries (meter TEXT, id TEXT, amount REAL, pinned INT, open INT, note TEXT,
    expires REAL, PRIMARY KEY (meter, id)) WITHOUT ROWID;
CREATE INDEX aiosluice_idle ON aiosluice_meters (expires);
CREATE INDEX aiosluice_expiry ON aiosluice_entries (meter, expires);
"""


def write_sqlite(path, expires):
    state = {"advice": None, "used": 2.0, "pinned": 0, "open": 0, "peak": 0.0, "peak_until": 0.0}
    state |= {"limit": 3.0, "claim": ["", 0, 0, 0], "expires": expires}
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(TABLES)
        db.execute("INSERT INTO aiosluice_layout VALUES (1, ?)", (expires - 99,))
        meter = NAME, json.dumps(state), expires
        db.execute("INSERT INTO aiosluice_meters VALUES (?, ?, ?)", meter)
        entries = [(NAME, id, expires) for id in "ab"]
        db.executemany("INSERT INTO aiosluice_entries VALUES (?, ?, 1, 0, 0, '', ?)", entries)


def write_redis(client, expires):
    key = "{aiosluice}:" + hashlib.sha256(NAME.encode()).hexdigest()[:32]
    sums = b"\x87\xaapeak_until\x00\xa6pinned\x00\xa4peak\x00\xa5limit\x03\xa4used\x02\xa4open\x00"
    sums += b"\xa7expires\xcb" + struct.pack(">d", expires)
    client.hset("{aiosluice}:layout", mapping={"version": 1, "born": expires - 99})
    client.hset(f"{key}:entries", mapping={"": sums, **dict.fromkeys("ab", b"\x94\x01\0\0\xa0")})
    client.zadd(f"{key}:expiry", dict.fromkeys("ab", expires))
    client.zadd("{aiosluice}:meters", {NAME: expires})


def version(url):
    if url.startswith("redis"):
        return int(redis.Redis.from_url(url).hget("{aiosluice}:layout", "version"))
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return db.execute("SELECT version FROM aiosluice_layout").fetchone()[0]


async def test_version_1_is_read_as_it_is_and_upgraded_by_the_first_call(store_url):
    if store_url.startswith("redis"):
        write_redis(redis.Redis.from_url(store_url), time.time() + 40)
    else:
        write_sqlite(store_url.removeprefix("sqlite:///"), time.time() + 40)
    limiter = Limiter(Rate(3), store=store_url, name="n")
    assert await used(limiter, "requests") == 2
    shown = await asyncio.to_thread(CliRunner().invoke, cli, ["status", "--store", store_url])
    assert "2 of 3 requests per 60 s" in shown.output
    assert version(store_url) == 1

    await admit(limiter, key="another")
    assert (version(store_url), await used(limiter, "requests")) == (2, 3)
    await admit(limiter, max_wait=0)
    with pytest.raises(WaitTooLong) as caught:
        await admit(limiter, max_wait=0)
    assert 10 < caught.value.retry_after <= 40
    assert await used(limiter, "requests") == 4
    await limiter.aclose()
