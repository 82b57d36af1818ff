"""Small tools that the tests share."""

import asyncio
import gc
import json
import sys
import tracemalloc
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import looptime
import pytest
from aiohttp import web

from aiosluice import MemoryStore, Session

CHAT = "/v1/chat/completions"
KEY = "sk-very-secret-key"

USAGE = {"prompt_tokens": 10, "completion_tokens": 32, "total_tokens": 42}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EVENTS = (
    b'data: {"choices":[{"delta":{"content":"\\"usage\\": {\\"total_tokens\\": 999}"}}],'
    b'"usage":null}\r\n\r\n'
    b'data: {"choices":[],"usage":' + json.dumps(USAGE).encode() + b"}\n\ndata: [DONE]\n\n"
)

virtual = pytest.mark.looptime(noop_cycles=6)


def now():
    return asyncio.get_running_loop().time()


def about(seconds, within=0.01):
    return pytest.approx(seconds, abs=within)


def run_virtual(coroutine):
    with asyncio.Runner(
        loop_factory=lambda: looptime.new_event_loop(noop_cycles=3, _enabled=True)
    ) as runner:
        return runner.run(coroutine)


def chat(text="hello", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def session(provider, server, **options):
    return Session(provider, server.url, **{"api_key": KEY, "store": MemoryStore(), **options})


async def admit(limiter, hold=0, used=None, **cost):
    """When the call was admitted."""
    async with limiter.reserve(**cost) as permit:
        at = now()
        if hold:
            await asyncio.sleep(hold)
        if used is not None:
            permit.settle(tokens=used)
    return at


async def start(coroutine):
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)
    return task


async def until(condition):
    """Wait in real time for an async function to give true. The test's timeout ends a vain wait."""
    while not await condition():
        await asyncio.sleep(0.005)


async def waiting(gate, calls):
    async def reached():
        return (await gate.status()).waiting == calls

    await until(reached)


async def call(api, method="GET", path="/x", **options):
    async with api.request(method, path, **options) as response:
        await response.read()
        return response.status


async def ask(api, text="hello", **fields):
    async with api.post(CHAT, json=chat(text, **fields)) as response:
        return await response.json()


async def used(gate, unit="tokens"):
    return sum(limit.used for limit in (await gate.status()).limits if limit.unit == unit)


async def slots(gate):
    return sum(limit.used for limit in (await gate.status()).limits if not limit.per)


def busiest(times, per):
    """The most of these instants that any window holds."""
    times = sorted(times)
    return max(sum(t <= u < t + per - 1e-6 for u in times) for t in times)


@contextmanager
def counting_our_function_calls():
    """A measure of work that does not depend on the machine."""
    counted = SimpleNamespace(calls=0)

    def count(frame, event, _):
        counted.calls += event == "call" and frame.f_globals["__name__"].startswith("aiosluice")

    sys.setprofile(count)
    try:
        yield counted
    finally:
        sys.setprofile(None)


@contextmanager
def measuring_memory():
    """Gives a function that tells how many of the bytes allocated since are still held."""
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    finally:
        tracemalloc.stop()


@asynccontextmanager
async def serve(handler):
    """A loopback server. `handler(request, n)` answers the nth request; `seen` records them."""
    server = SimpleNamespace(seen=[])

    async def handle(request):
        record = SimpleNamespace(at=now(), method=request.method, path=request.raw_path)
        record.headers, record.body = request.headers, await request.read()
        server.seen.append(record)
        response = handler(request, len(server.seen) - 1)
        return await response if asyncio.iscoroutine(response) else response

    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await runner.cleanup()


def reply(status=200, body=None, **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return web.json_response({} if body is None else body, status=status, headers=headers)


def hang_up(request):
    request.transport.abort()
    return web.Response()


def streamer(chunks, pause=1, cut=False):
    async def handler(request, n):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(pause)
        return hang_up(request) if cut else response

    return handler
