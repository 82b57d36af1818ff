"""How much work each limiter gets out of one quota, against the simulators, in real time."""

import asyncio
import itertools
import math
import random
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import aiohttp

from aiosluice import MemoryStore, Provider, Session, providers
from aiosluice.testing import BackResto, Samsa, Userbot

from . import peers
from .common import CHAT, PEERS, chat, child, installed, scaled, table
from .load import Lost, default_retry, document, keep_busy, network, pace

FITTED = "aiosluice, fit_max_tokens"
GUESSING = "aiolimiter, charged the mean"
DEFAULT_MAX_TOKENS, MEAN_ANSWER = 16_384, 128


class Result(NamedTuple):
    work: str
    client: str
    done: int
    share: float
    refused: int
    lost: int


class Peer:
    """aiohttp behind another limiter, retrying 429s as the vendor advises."""

    def __init__(self, http, gate, attempts, options):
        self.http, self.gate, self.attempts, self.pace = http, gate, attempts, pace(options)

    async def send(self, method, path, tokens=0, **arguments):
        for attempt in itertools.count(1):
            async with (
                self.gate(tokens) as settle,
                self.http.request(method, path, **arguments) as response,
            ):
                if response.ok:
                    reply = await response.json()
                    settle(reply["usage"]["total_tokens"] if tokens else 0)
                    return reply
            if response.status != 429 or attempt == self.attempts:
                break
            if "Retry-After" in response.headers:
                await asyncio.sleep(float(response.headers["Retry-After"]))
            else:
                await asyncio.sleep((2 ** (attempt - 1) + random.uniform(0, 0.3)) * self.pace)
        raise Lost


@asynccontextmanager
async def connect(client, server, provider, options, attempts, **limits):
    if client.startswith("aiosluice"):
        retry = default_retry(options)
        async with Session(provider, server.url, store=MemoryStore(), retry=retry) as api:
            yield api
    else:
        async with (
            aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http,
            peers.open_gate(client.partition(",")[0], options.per, **limits) as gate,
        ):
            yield Peer(http, gate, attempts, options)


def backlog(call, options, windows=None):
    return keep_busy(call, options.callers, options.per * (windows or options.windows))


async def ask(api, options, max_tokens, number, guessing=False):
    body = chat(options.prompt_chars, number, **({"max_tokens": max_tokens} if max_tokens else {}))
    if isinstance(api, Peer):  # which is told the prompt's exact count: aiosluice has to learn it
        ceiling = max_tokens or DEFAULT_MAX_TOKENS
        answer = min(ceiling, MEAN_ANSWER) if guessing else ceiling
        tokens = math.ceil(options.prompt_chars / 4) + answer
        if tokens > options.tokens:
            raise Lost
        reply = await api.send("POST", CHAT, tokens, json=body)
    else:
        reply = await document(api.post(CHAT, json=body))
    if not max_tokens and reply["choices"][0]["finish_reason"] == "length":
        raise Lost
    return reply["usage"]["total_tokens"]


def chat_share(tally, options):
    """Of whichever limit is nearer to full, a window's worth being 1."""
    return max(tally["used"] / options.tokens, tally["done"] / options.requests)


async def chats(max_tokens, client, options):
    limits = {"requests": options.requests, "tokens": options.tokens}
    provider = providers.userbot(**limits, per=options.per, fit_max_tokens=client == FITTED)
    async with (
        Userbot(**limits, **network(options)) as server,
        connect(client, server, provider, options, attempts=5, **limits) as api,
    ):
        call = partial(ask, api, options, max_tokens, guessing=client == GUESSING)
        tally = await backlog(call, options)
    return server, tally, chat_share(tally, options)


async def jobs(client, options):
    async def call(number):
        spec = {"seconds": random.Random(number).uniform(15, 25) * pace(options)}
        if isinstance(api, Peer):
            async with slots:
                job = await api.send("POST", "/v1/jobs", json=spec)
                while job["status"] != "completed":
                    await asyncio.sleep(poll_every)
                    job = await api.send("GET", f"/v1/jobs/{job['id']}")
        else:
            await (await api.submit("/v1/jobs", json=spec, poll="/v1/jobs/{id}")).result()
        return spec["seconds"]

    provider = providers.samsa(per=options.per)
    async with (
        Samsa(duration=lambda spec: spec["seconds"], **network(options)) as server,
        connect(client, server, provider, options, attempts=6, requests=server.requests) as api,
    ):
        slots = asyncio.Semaphore(server.jobs)
        poll_every = options.per * server.jobs / server.requests
        tally = await backlog(call, options)
    return server, tally, tally["used"] / (server.jobs * options.per)


async def pages(client, options):
    async def call(number):
        path = f"/v1/restaurants/{number}/collections?limit=100"
        await (api.send("GET", path) if isinstance(api, Peer) else document(api.get(path)))
        return 1

    provider = providers.backresto(per=options.per)
    async with (
        BackResto(**network(options)) as server,
        connect(client, server, provider, options, attempts=None, requests=server.requests) as api,
    ):
        tally = await backlog(call, options)
    return server, tally, tally["used"] / server.requests


def match(pipe, name, work, client, options):
    pipe.send("ready")
    pipe.recv()
    server, tally, share = asyncio.run(work(client, options))
    share /= options.windows
    pipe.send(Result(name, client, tally["done"], share, server.statuses[429], tally["lost"]))


def race(options):
    """A process for each pairing, so that no client's work holds up another's event loop."""
    others = list(filter(installed, PEERS))
    capped, uncapped = partial(chats, options.max_tokens), partial(chats, None)
    works = [
        (f"Chat, max_tokens={options.max_tokens}", capped, ["aiosluice", *others, GUESSING]),
        ("Chat, no max_tokens", uncapped, [FITTED, "aiosluice", *others, GUESSING]),
        ("Samsa jobs", jobs, ["aiosluice", *others]),
        ("BackResto pages", pages, ["aiosluice", *others]),
    ]
    with ExitStack() as stack:
        pipes = [
            stack.enter_context(child(match, name, work, client, options))
            for name, work, clients in works
            for client in clients
        ]
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send("go")
            time.sleep(options.per / 100)  # keeps the bursts out of each other's way
        return [pipe.recv() for pipe in pipes]


async def crowded(told, windows, options):
    """Beside a program that steadily spends half of both limits. We are `told` this share."""

    async def neighbour():
        for tick in itertools.count():
            due = [n * (tick + 1) // 120 - n * tick // 120 for n in limits]
            server.spend(*due)
            await asyncio.sleep(options.per / 60)

    limits = options.requests, options.tokens
    provider = providers.userbot(*(math.ceil(n * told) for n in limits), options.per)
    async with (
        Userbot(*limits, **network(options)) as server,
        connect("aiosluice", server, provider, options, attempts=None) as api,
    ):
        spending = asyncio.create_task(neighbour())
        await asyncio.sleep(options.per)
        tally = await backlog(partial(ask, api, options, options.max_tokens), options, windows)
        spending.cancel()
    refused = f"{server.statuses[429]:,} of {server.statuses.total():,}"
    return tally["done"], f"{2 * chat_share(tally, options) / windows:.0%}", refused, tally["lost"]


async def untold(max_tokens, seed, options):
    """The share of ten windows, the 429s and the lost calls, with a provider that knows nothing."""
    random.seed(seed)
    async with (
        Userbot(options.requests, options.tokens, seed=seed, **network(options)) as server,
        Session(Provider("api"), server.url, store=MemoryStore()) as api,
    ):
        tally = await backlog(partial(ask, api, options, max_tokens), options, 10)
    return chat_share(tally, options) / 10, server.statuses[429], tally["lost"]


def untold_row(max_tokens, options):
    seeds = range(scaled(12, options))
    runs = [in_virtual_time(untold(max_tokens, seed, options)) for seed in seeds]
    shares, refused, lost = zip(*runs, strict=True)
    spread = f"{min(shares):.0%} to {max(shares):.0%}"
    return f"`max_tokens={max_tokens}`", f"{median(shares):.0%}", spread, max(refused), sum(lost)


def in_virtual_time(work):
    import looptime

    with asyncio.Runner(loop_factory=looptime.new_event_loop) as runner:
        return runner.run(work)


def run(options):
    results = race(options)
    yield (
        f"{options.windows} windows of {options.per} s, {options.callers} callers, about "
        f"{options.latency * pace(options) * 1000:.3g} ms each way. Chat: {options.requests:,} "
        f"requests and {options.tokens:,} tokens a window, prompts of {options.prompt_chars:,} "
        "characters."
    )
    if options.write and installed("matplotlib"):
        from .chart import draw

        draw(results, path := options.page.with_suffix(".svg"))
        yield f"![Calls done by each limiter, from the tables below]({path.name})"
    elif options.write:
        yield "The chart is left out: matplotlib is not installed."
    for work, group in itertools.groupby(results, lambda result: result.work):
        rows = [(r.client, r.done, f"{r.share:.0%}", r.refused, r.lost) for r in group]
        yield table((work, "Calls done", "Share of quota", "429s", "Lost"), rows)

    if not installed("looptime"):
        yield "The runs in virtual time are left out: looptime is not installed."
        return
    rows = [untold_row(int(options.max_tokens * times), options) for times in (0.3, 1, 2)]
    yield table(('`Provider("api")`', "Median share", "Range", "Most 429s", "Lost"), rows)

    windows = 10 * options.windows
    rows = [
        (name, *in_virtual_time(crowded(told, windows, options)))
        for name, told in [("aiosluice, not told", 1), ("aiosluice, given half the limits", 0.5)]
    ]
    title = f"Another program takes half, {windows} windows"
    yield table((title, "Calls done", "Use of what is left", "Sends refused", "Lost"), rows)
