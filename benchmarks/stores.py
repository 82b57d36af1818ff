"""One budget over many processes, and what a call costs on SQLite and on Redis."""

import asyncio
import math
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from uuid import uuid4

from aiosluice import Limiter, Rate, Session, providers
from aiosluice.testing import Userbot

from . import peers
from .common import CHAT, PLENTY, best, chat, child, installed, scaled, table, timed_together
from .load import default_retry, document, keep_busy, network

ANSWER, MAX_TOKENS = 100, 110  # so close that the quota, not the reservations, is the ceiling
HOUR = 3600  # a window from which nothing expires while it is timed
LIMITS = "`limits` moving window, Redis"


@contextmanager
def redis_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("ready to accept connections" in line.lower() for line in server.stdout):
                raise RuntimeError("redis-server did not start")
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.terminate()


def worker(pipe, url, store, callers, options):
    async def work():
        async def call(number):
            body = chat(options.prompt_chars, number, max_tokens=MAX_TOKENS)
            return (await document(api.post(CHAT, json=body)))["usage"]["total_tokens"]

        provider = providers.userbot(options.requests, options.tokens, options.per)
        async with Session(provider, url, store=store, retry=default_retry(options)) as api:
            pipe.send("ready")
            end = pipe.recv()
            return await keep_busy(call, callers, end - time.monotonic())

    pipe.send(asyncio.run(work()))


async def share_a_quota(stores, processes, options):
    """A simulator and `processes` workers for each store, side by side."""

    async def hear(pipes):
        return await asyncio.to_thread(lambda: [pipe.recv() for pipe in pipes])

    async def team(name, store):
        limits, callers = (options.requests, options.tokens), math.ceil(options.callers / processes)
        async with Userbot(*limits, answer=lambda prompt: ANSWER, **network(options)) as server:
            with ExitStack() as stack:
                start = partial(child, worker, server.url, store, callers, options)
                pipes = [stack.enter_context(start()) for _ in range(processes)]
                await hear(pipes)
                turn = await all_ready.wait()
                await asyncio.sleep(turn * options.per / 4)  # keeps the teams' bursts apart
                end = time.monotonic() + options.per * options.windows
                for pipe in pipes:
                    pipe.send(end)
                lost = sum(tally["lost"] for tally in await hear(pipes))
        used = [call.tokens for call in server.log if call.status == 200 and call.at < end]
        share = max(len(used) / options.requests, sum(used) / options.tokens) / options.windows
        return name, processes, f"{share:.1%}", server.statuses[429], lost

    all_ready = asyncio.Barrier(len(stores))
    return await asyncio.gather(*(team(name, fresh()) for name, fresh in stores.items()))


async def reserve_and_settle(store, name, calls, callers):
    async def call():
        async with limiter.reserve(tokens=1000, key="key", model="m") as permit:
            permit.settle(tokens=400)

    limits = Rate(PLENTY, HOUR), Rate(PLENTY, HOUR, "tokens")
    async with aclosing(Limiter(*limits, store=store, name=name)) as limiter:
        return await timed_together(call, calls, callers)


async def hit(url, calls, callers):
    from limits.aio.storage import RedisStorage
    from redis.asyncio import ConnectionPool

    async def call():
        assert await window.hit(item, name)

    async with aclosing(ConnectionPool.from_url(url)) as pool:
        storage = RedisStorage(f"async+{url}", implementation="redispy", connection_pool=pool)
        (window, item), name = peers.moving_window(10**9, HOUR, storage), uuid4().hex
        return await timed_together(call, calls, callers)


def speed(stores, options):
    calls, entries, callers = scaled(5000, options), scaled(100_000, options), options.callers

    def on_empty(fresh):
        return reserve_and_settle(fresh(), uuid4().hex, calls, callers)

    contenders = {name: partial(on_empty, fresh) for name, fresh in stores.items()}
    if "Redis" in stores and installed("limits"):
        contenders[LIMITS] = partial(hit, stores["Redis"](), calls, callers)
    for name, fresh in stores.items():
        on_full = partial(reserve_and_settle, fresh(), "full")
        asyncio.run(on_full(entries, callers))
        contenders[name, "full"] = partial(on_full, calls, callers)
    costs = best(contenders, options.rounds)

    peer, rows = costs.get(LIMITS), []
    for name in stores:
        ratio = f"{peer.wall / costs[name].wall:.2f}" if peer else ""
        rows.append((f"aiosluice, {name}", costs[name].rate, ratio))
    rows += [(LIMITS, peer.rate, "1.00")] if peer else []
    yield table((f"{callers} callers", "Calls/s", "Ratio to `limits`"), rows)

    rows = []
    for name in stores:
        empty, full = costs[name].wall * 1e6, costs[name, "full"].wall * 1e6
        rows.append((name, f"{empty:.0f}", f"{full:.0f}", f"{full / empty:.2f}"))
    header = ("µs a call, empty window", f"With {entries:,} entries", "Ratio")
    yield table(("Store", *header), rows)


def run(options):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stores = {"SQLite": lambda: f"sqlite:///{folder}/{uuid4().hex}.db"}
        if shutil.which("redis-server") and installed("redis"):
            url = stack.enter_context(redis_server(folder))
            stores["Redis"] = lambda: url
        else:
            yield "Redis is left out: it needs `redis-server` on the PATH, and the `redis` extra."
        yield (
            f"{options.windows} windows of {options.per} s, with {options.requests:,} requests and "
            f"{options.tokens:,} tokens each; prompts of {options.prompt_chars:,} characters."
        )
        rows = []
        for processes in options.processes:
            rows += asyncio.run(share_a_quota(stores, processes, options))
        yield table(("Store", "Processes", "Share of quota", "429s", "Lost"), rows)
        yield from speed(stores, options)
