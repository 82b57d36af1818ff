"""What the gate adds to an HTTP call, against a server that does next to nothing."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp

from aiosluice import MemoryStore, Session, providers
from aiosluice.testing import Userbot

from .common import CHAT, PLENTY, best, chat, child, installed, scaled, table, timed, timed_together

CALLERS = 32
SIGNED = {"Authorization": "Bearer key"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def replies():
    """A whole answer, and the same as a stream of 20 pieces."""
    head = {"id": "chatcmpl-1", "created": 0, "model": "m"}
    usage = {"prompt_tokens": 250, "completion_tokens": 100, "total_tokens": 350}
    message = {"role": "assistant", "content": "bla " * 100}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    body = json.dumps({**head, "choices": [choice], "usage": usage})
    piece = {"index": 0, "delta": {"content": "bla " * 5}, "finish_reason": None}
    events = [json.dumps({**head, "choices": [piece], "usage": None})] * 20
    events += [json.dumps({**head, "choices": [], "usage": usage}), "[DONE]"]
    chunks = "".join(f"{len(event) + 8:x}\r\ndata: {event}\n\n\r\n" for event in events)
    start = "HTTP/1.1 200 OK\r\nContent-Type: "
    whole = f"{start}application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    stream = f"{start}text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n"
    return whole.encode(), stream.encode()


class Lean(asyncio.Protocol):
    """Just enough HTTP for the clients below, so that the server is not what is measured."""

    WHOLE, STREAM = replies()
    HEAD = re.compile(rb"content-length: (\d+).*?\r\n\r\n", re.IGNORECASE | re.DOTALL)

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        head = self.HEAD.search(self.buffer)
        if head and len(self.buffer) >= head.end() + int(head[1]):
            self.transport.write(self.STREAM if b'"stream"' in self.buffer[-100:] else self.WHOLE)
            self.buffer = bytearray()


def serve(pipe):
    async def forever():
        server = await asyncio.get_running_loop().create_server(Lean, "127.0.0.1", 0)
        pipe.send(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await server.serve_forever()

    asyncio.run(forever())


def unlimited():
    return providers.userbot(requests=PLENTY, tokens=PLENTY)


async def through_aiohttp(gated, url, body, calls):
    async def call():
        async with client.post(CHAT, json=body) as response:
            assert response.status == 200
            if "stream" in body:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        json.loads(line[6:])
            else:
                await response.json()

    if gated:
        client = Session(unlimited(), url, api_key="key", store=MemoryStore())
    else:
        client = aiohttp.ClientSession(url, headers=SIGNED)
    async with client:
        return await timed_together(call, calls, min(CALLERS, calls))


async def fetching(gated, url, body, calls):
    if not gated:
        return await through_aiohttp(gated, url, body, calls)
    async with Session(unlimited(), url, api_key="key", store=MemoryStore()) as api:
        return await timed_together(partial(api.fetch, CHAT, json=body), calls, min(CALLERS, calls))


async def beside_simulator(gated, url, body, calls):
    async with Userbot(PLENTY, PLENTY, answer=lambda _: 100, generation=lambda _: 0) as server:
        return await through_aiohttp(gated, server.url, body, calls)


def httpx2_client(gated, url, *, sync=False, same_pool=False):
    import httpx2

    from aiosluice.httpx2 import Transport

    # httpx2's default keeps too few connections alive for 32 callers.
    limits = httpx2.Limits(max_keepalive_connections=100)
    transport = (httpx2.HTTPTransport if sync else httpx2.AsyncHTTPTransport)(limits=limits)
    if gated:
        through = transport if same_pool else None
        transport = Transport(unlimited(), store=MemoryStore(), transport=through)
    kind = httpx2.Client if sync else httpx2.AsyncClient
    return kind(base_url=url, headers=SIGNED, transport=transport)


async def through_httpx2(gated, url, body, calls, same_pool=False):
    async def call():
        (await client.post(CHAT, json=body)).raise_for_status().json()

    async with httpx2_client(gated, url, same_pool=same_pool) as client:
        return await timed_together(call, calls, min(CALLERS, calls))


async def through_sync_httpx2(gated, url, body, calls, callers=CALLERS):
    def caller(turns):
        for _ in turns:
            client.post(CHAT, json=body).raise_for_status().json()

    def everyone(count):
        list(threads.map(caller, [iter(range(count))] * callers))

    with httpx2_client(gated, url, sync=True) as client, ThreadPoolExecutor(callers) as threads:
        everyone(2 * callers)
        return await timed(asyncio.to_thread(everyone, calls), calls)


def run(options):
    def pair(client, calls, chars=1000, **fields):
        body, calls = chat(chars, max_tokens=200, **fields), scaled(calls, options)
        contenders = {gated: partial(client, gated, url, body, calls) for gated in (False, True)}
        return best(contenders, options.rounds).values()

    with child(serve) as pipe:
        url = pipe.recv()
        pairs = {
            "`Session`, chat": pair(through_aiohttp, 4000),
            "`Session.fetch`, chat": pair(fetching, 4000),
            "`Session`, streamed chat": pair(through_aiohttp, 2000, **STREAMED),
        }
        pairs["`Session`, chat, simulator on the same loop"] = pair(beside_simulator, 2000)
        if installed("httpx2"):
            for name, client in {
                "async": through_httpx2,
                "async, with `transport=`": partial(through_httpx2, same_pool=True),
                "sync": through_sync_httpx2,
                "sync, one caller": partial(through_sync_httpx2, callers=1),
            }.items():
                pairs[f"httpx2 `Transport`, {name}"] = pair(client, 1000)
        else:
            yield "httpx2 is left out: it is not installed."
        rows = []
        for name, (bare, ours) in pairs.items():
            share, added = f"{bare.wall / ours.wall:.0%}", f"{(ours.cpu - bare.cpu) * 1e6:.0f}"
            rows.append((name, bare.rate, ours.rate, added, share))
        header = ("Bare calls/s", "Gated calls/s", "CPU µs added", "Share of bare")
        yield table((f"{CALLERS} callers", *header), rows)

        rows = []
        for name, kilobytes, calls in ("1 kB", 1, 2000), ("100 kB", 100, 500), ("1 MB", 1000, 64):
            bare, ours = pair(through_aiohttp, calls, 1000 * kilobytes)
            each = f"{ours.cpu * 1e6 / kilobytes:.1f}"
            rows.append((name, bare.micros, ours.micros, each))
        yield table(("Prompt", "Bare CPU µs", "Gated CPU µs", "Gated µs a kB"), rows)
