"""Embedding many texts: the time and tokens at Userbot's limits, then CPU time and memory."""

import asyncio
import json
import os
import random
import tempfile
import tracemalloc
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import looptime
from aiohttp import web

from aiosluice import Cache, MemoryStore, Session, providers
from aiosluice.testing import Userbot

from .common import PLENTY, best, child, installed, scaled, table, timed
from .load import Lost
from .texts import ENGLISH

PATH = "/v1/embeddings"
TEXTS, WIDTH = 20_000, 1536
ATTEMPTS = 5  # as Userbot advises
WORDS = ENGLISH.split()


def corpus(count, seed):
    pick = random.Random(seed)
    return [f"{n} {' '.join(pick.choices(WORDS, k=pick.randint(4, 26)))}" for n in range(count)]


def each(embed, texts):
    return asyncio.gather(*map(embed, texts), return_exceptions=True)


async def post(http, texts):
    """Bare aiohttp, which retries a 429 as Userbot advises."""
    for attempt in range(ATTEMPTS):
        async with http.post(PATH, json={"model": "e", "input": texts}) as response:
            if response.ok:
                return [item["embedding"] for item in (await response.json())["data"]]
        await asyncio.sleep(2**attempt + random.uniform(0, 0.3))
    raise Lost


# Each client gives a function from texts to their vectors, with an error for each one lost.


@asynccontextmanager
async def ours(url, how="each", limit=None, **options):
    provider = providers.userbot(limit, limit)
    async with Session(provider, url, api_key="key", store=MemoryStore(), **options) as api:
        embed = partial(api.embed, model="e")

        async def alone(text):
            return (await api.fetch(PATH, json={"model": "e", "input": text}))["data"][0]

        yield {"each": partial(each, embed), "list": embed, "alone": partial(each, alone)}[how]


@asynccontextmanager
async def bare(url, size):
    async def embed(texts):
        lists = (post(http, texts[at : at + size]) for at in range(0, len(texts), size))
        return [vector for vectors in await asyncio.gather(*lists) for vector in vectors]

    async with aiohttp.ClientSession(url) as http:
        yield embed


@asynccontextmanager
async def with_batched(url):
    import batched

    async with aiohttp.ClientSession(url) as http:

        @batched.aio.dynamically
        async def embed(texts):
            return await post(http, texts)

        yield partial(each, embed)


@asynccontextmanager
async def with_langchain(url, **options):
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    import httpx2
    from langchain_openai import OpenAIEmbeddings

    async def embed(texts):
        try:
            return await client.aembed_documents(texts)
        except Exception as error:
            return [error] * len(texts)

    async with httpx2.AsyncClient(trust_env=False) as http:
        client = OpenAIEmbeddings(
            model="e",
            base_url=f"{url}/v1",
            api_key="key",
            check_embedding_ctx_length=False,  # which would download a tokenizer
            http_async_client=http,
            **options,
        )
        yield embed


async def at_the_limits(client, runs, options):
    """A row for each run of texts, an idle minute apart, against one simulator."""
    rows, clock = [], asyncio.get_running_loop().time
    async with Userbot(latency=(0.5 * options.latency, 1.5 * options.latency)) as server:
        for texts in runs:
            server.log.clear()
            async with client(server.url) as embed:
                began = clock()
                vectors = await embed(texts)
                seconds = clock() - began
            lost = sum(isinstance(vector, Exception) for vector in vectors)
            refused = sum(call.status == 429 for call in server.log)
            tokens = sum(call.tokens for call in server.log)
            rows.append([f"{n:,.0f}" for n in (seconds, len(server.log), tokens, refused, lost)])
            await asyncio.sleep(60)
    return rows


def quota(options, peers):
    texts = corpus(scaled(TEXTS, options), options.seed)
    edited = [f"{text}!" if n % 100 == 0 else text for n, text in enumerate(texts)]
    tokens = sum(-(-len(text) // 4) for text in texts)
    yield (
        f"{len(texts):,} texts have {tokens:,} tokens, so the last cannot leave before "
        f"{(tokens - 1) // 60_000 * 60} s."
    )

    def measure(client, *runs):
        loop = partial(looptime.new_event_loop, noop_cycles=6, _enabled=True)
        with asyncio.Runner(loop_factory=loop) as runner:
            return runner.run(at_the_limits(client, runs or [texts], options))[-1]

    clients = {
        "aiosluice, one `embed` a text": ours,
        "aiosluice, one list": partial(ours, how="list"),
        "aiosluice, one request a text": partial(ours, how="alone"),
        **peers,
    }
    if installed("langchain-openai"):
        clients["LangChain, `max_retries=20`"] = partial(with_langchain, max_retries=20)
    rows = [(name, *measure(client)) for name, client in clients.items()]
    with tempfile.TemporaryDirectory() as folder:
        cached = partial(ours, cache=Cache(f"sqlite:///{folder}/vectors.db"))
        rows.append(("aiosluice, cached, after 1% changed", *measure(cached, texts, edited)))
    yield table(("Client", "Seconds", "Requests", "Tokens", "429s", "Texts lost"), rows)


def serve(pipe, width):
    """Every text gets the same vector, as floats whatever was asked for."""
    pick = random.Random(0)
    vector = json.dumps([round(pick.gauss(0, 0.03), 9) for _ in range(width)])

    async def handle(request):
        texts = (await request.json())["input"]
        data = ",".join(f'{{"index":{n},"embedding":{vector}}}' for n in range(len(texts)))
        tokens = sum(map(len, texts)) // 4
        usage = json.dumps({"prompt_tokens": tokens, "total_tokens": tokens})
        return web.json_response(text=f'{{"data":[{data}],"usage":{usage}}}')

    async def forever():
        app = web.Application(client_max_size=2**26)
        app.router.add_post(PATH, handle)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        pipe.send(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await asyncio.Event().wait()

    asyncio.run(forever())


def cpu(options, peers):
    texts = corpus(scaled(4000, options), options.seed)

    async def measure(client):
        async with client(url) as embed:
            await embed(["warm"])
            return await timed(embed(texts), len(texts))

    clients = {
        "aiohttp, `response.json()`, lists of 100": partial(bare, size=100),
        "aiohttp, `response.json()`, one request a text": partial(bare, size=1),
        "aiosluice, one `embed` a text": partial(ours, limit=PLENTY),
        "aiosluice, one list": partial(ours, how="list", limit=PLENTY),
        **peers,
    }
    with child(serve, WIDTH) as pipe:
        url = pipe.recv()
        costs = best({name: partial(measure, c) for name, c in clients.items()}, options.rounds)
    first = next(iter(costs.values())).cpu
    rows = [(name, f"{c.cpu * 1e6:,.0f}", f"{c.cpu / first:.0%}") for name, c in costs.items()]
    return table((f"{len(texts):,} vectors of {WIDTH:,}", "CPU µs a vector", "Of bare"), rows)


def memory(options):
    async def measure(how, count):
        texts = corpus(count, options.seed)
        async with ours(url, how, PLENTY) as embed:
            tracemalloc.start()
            vectors = await embed(texts)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return f"{peak / len(vectors):,.0f}"

    with child(serve, 16) as pipe:
        url = pipe.recv()
        rows = [
            (f"{count:,}", *(asyncio.run(measure(how, count)) for how in ("list", "each")))
            for count in (scaled(TEXTS, options), scaled(10 * TEXTS, options))
        ]
    return table(("Vectors of 16", "Peak bytes a text, one list", "One `embed` a text"), rows)


def run(options):
    peers = {}
    for package, name, client in [
        ("langchain-openai", "LangChain `OpenAIEmbeddings`", with_langchain),
        ("batched", "`batched`", with_batched),
    ]:
        if installed(package):
            peers[name] = client
        else:
            yield f"{package} is left out: it is not installed."
    yield from quota(options, peers)
    yield cpu(options, peers)
    yield memory(options)
