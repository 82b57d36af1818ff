"""Write the samples in this folder. Every duration is centuries long, so that none expires."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import redis
from aiohttp import web
from aiohttp.test_utils import RawTestServer, unused_port

from aiosluice import Limiter, Provider, Rate, RetriesExhausted, Retry, Session, Slots
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore

HERE = Path(__file__).parent
AGES = 10**10  # seconds
ONCE = Retry(attempts=1, backoff=AGES, jitter=0)  # The back-off is the length of the pause.


async def answer(request):
    match request.path:
        case "/announce":
            figures = {"limit": 80, "remaining": 3, "reset": f"{AGES}s"}
            headers = {f"x-ratelimit-{name}-requests": str(n) for name, n in figures.items()}
            return web.Response(headers=headers)
        case "/pause":
            return web.Response(status=429)
        case "/refuse":
            return web.Response(status=429, headers={"Retry-After": "0.001"})
    return web.json_response({"id": "held", "state": "rendering"})


async def fill(store, copy):
    """Put one of everything in the store, and call `copy` while a permit is still open."""
    async with RawTestServer(answer) as server:

        def session(provider):
            # A budget is named after its origin. With the server as a proxy, no port is in it.
            options = {"api_key": "sample-key", "account": "acme", "retry": ONCE}
            proxy = server.make_url("")
            return Session(provider, "http://api.test", store=store, proxy=proxy, **options)

        async with session(Provider("announced", Rate(100, AGES), window=AGES)) as api:
            await api.get("/announce")
        async with session(Provider("paused", Rate(100, AGES))) as api:
            with suppress(RetriesExhausted):
                await api.get("/pause")
        async with session(Provider("shrunk", Rate(10, AGES), shrinks=True)) as api:
            with suppress(RetriesExhausted):
                for path in [*["/"] * 6, "/refuse"]:
                    await api.get(path)
        async with session(Provider("jobs", Slots(1, "jobs"))) as api:
            rules = {"status_field": "state", "active": ["rendering"], "deadline": AGES}
            await api.submit("/renders", poll="/renders/{id}?key=sample-key", lapse=AGES, **rules)

    widened = Limiter(Rate(1000, AGES, "tokens"), store=store, name="widened")
    async with widened.reserve(tokens=400) as permit:
        permit.settle(tokens=100)
    limits = Rate(5, AGES), Rate(1000, AGES, "tokens"), Slots(1)
    counts = Limiter(*limits, store=store, name="counts")
    scope = {"key": "sample-key", "model": "m", "account": "acme"}
    async with counts.reserve(tokens=100, **scope) as permit:
        permit.settle(tokens=30)
    async with counts.reserve(tokens=50, **scope):
        await counts.status()  # This hands in the settlements.
        copy()
    await counts.aclose()


async def write_sqlite(folder):
    def copy():
        with closing(sqlite3.connect(folder / "store.db")) as db:
            db.execute("VACUUM INTO ?", (str(HERE / "store.sqlite"),))

    await fill(SQLiteStore(folder / "store.db", lease=AGES), copy)


async def write_redis(folder):
    """The keys are written as JSON, because DUMP's format depends on the server's version."""

    def copy():
        keys = {}
        for key in sorted(client.keys()):
            keys[key.decode()] = saved = {"expires": client.expiretime(key)}
            if client.type(key) == b"hash":
                saved["hash"] = {k.decode(): v.hex() for k, v in client.hgetall(key).items()}
            else:
                members = client.zrange(key, 0, -1, withscores=True)
                saved["zset"] = {member.decode(): score for member, score in members}
        (HERE / "redis.json").write_text(json.dumps(keys, indent=1) + "\n")

    port = unused_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    client = redis.Redis("127.0.0.1", port)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            await fill(RedisStore(f"redis://127.0.0.1:{port}", lease=AGES), copy)
        finally:
            server.kill()


async def write_run():
    """Kill a run at its fifth row, which is then in the journal and not in the output."""
    statuses = {"saved": 200, "nan": 200, "refused": 400, "unknown": 504}

    async def answer(request):
        name = (await request.json())["name"]
        if name == "killed":
            process.kill()
            await process.wait()
        body = {"name": name, "score": float("nan") if name == "nan" else 1}
        return web.json_response(body, status=statuses.get(name, 200))

    rows = [{"custom_id": name, "name": name} for name in [*statuses, "killed", "unsent"]]
    (HERE / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    async with RawTestServer(answer) as server:
        command = ["-m", "aiosluice", "run", "in.jsonl", "-o", "out.jsonl", "--path", "/echo"]
        command += ["--base-url", str(server.make_url("")), "--concurrency", "1"]
        process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=HERE)
        await process.wait()


if __name__ == "__main__":
    for old in [*HERE.glob("out.jsonl*"), *HERE.glob("store.sqlite")]:
        old.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(write_sqlite(Path(scratch)))
        asyncio.run(write_redis(Path(scratch)))
    asyncio.run(write_run())
