"""Nothing is held for ever: not by an unread reply, a silent server or too many sockets."""

import asyncio
import gc
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from support import CHAT, about, call, chat, now, reply, serve, session, used, virtual

from aiosluice import MemoryStore, Provider, Rate, Slots, providers

LARGE = bytes(20_000_000)
TWO_AT_ONCE = Provider("acme", Slots(2))


def large(*_):
    return web.Response(body=LARGE)


@virtual
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("limits", [None, {}, {"limit": 2, "limit_per_host": 2}])
async def test_an_unread_reply_frees_its_slot_when_it_is_collected(limits):
    options = {} if limits is None else {"connector": aiohttp.TCPConnector(**limits)}
    async with serve(large) as server, session(TWO_AT_ONCE, server, **options) as api:
        responses = [await api.get("/") for _ in range(2)]
        await asyncio.sleep(1)
        gc.collect()
        assert await used(api, "requests") == 2
        del responses
        gc.collect()
        assert await call(api, max_wait=1) == 200
        assert await used(api, "requests") == 0


@virtual
async def test_a_reply_is_not_collected_while_its_content_is_being_read():
    async with serve(large) as server, session(TWO_AT_ONCE, server) as api:
        chunks = (await api.get("/")).content.iter_any()
        await asyncio.sleep(1)
        gc.collect()
        assert await used(api, "requests") == 1
        assert sum([len(chunk) async for chunk in chunks]) == len(LARGE)
        assert await used(api, "requests") == 0


@virtual
@pytest.mark.parametrize("own_client", [False, True])
async def test_an_unread_reply_frees_its_slot_when_its_session_closes(own_client):
    store = MemoryStore()
    async with serve(large) as server, aiohttp.ClientSession() as http:
        async with session(
            TWO_AT_ONCE, server, store=store, http=http if own_client else None
        ) as api:
            response = await api.get("/")
        assert await used(session(TWO_AT_ONCE, server, store=store), "requests") == 0
        if own_client:
            assert await response.read() == LARGE
        response.release()


@virtual
@pytest.mark.parametrize("chunks", [None, 0, 3])
async def test_a_generation_call_ends_after_half_an_hour_of_silence(chunks):
    async def handler(request, n):
        if chunks is not None:
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(chunks):
                await asyncio.sleep(1500)
                await response.write(b"data: {}\n\n")
        await asyncio.sleep(10**6)

    async with serve(handler) as server, session(providers.openai(), server) as api:
        with pytest.raises(TimeoutError):
            await call(api, "POST", CHAT, json=chat(max_tokens=5))
    assert (now(), len(server.seen)) == (about(1800 + 1500 * (chunks or 0), 12), 1)


@virtual
async def test_a_generation_call_ends_if_the_server_never_reads_it():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        server = SimpleNamespace(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        async with session(providers.openai(), server) as api:
            with pytest.raises(TimeoutError):
                await call(api, "POST", CHAT, json=chat("a" * 20_000_000, max_tokens=5))
    assert now() == about(1800, 12)


@virtual
@pytest.mark.parametrize("data", [b"{}", None])
@pytest.mark.parametrize("expect", [{"expect100": True}, {"headers": {"expect": "100-continue"}}])
async def test_a_generation_call_ends_if_the_server_never_says_to_continue(expect, data):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        server = SimpleNamespace(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        async with session(providers.openai(), server) as api, asyncio.timeout(9999):
            with pytest.raises(aiohttp.SocketTimeoutError):
                await call(api, "POST", CHAT, data=data, **expect)
    assert now() == about(1800, 12)


@virtual
async def test_once_told_to_continue_a_call_is_limited_only_by_silence():
    async def handler(request, n):
        await asyncio.sleep(1805)
        return reply()

    async with serve(handler) as server, session(providers.openai(), server) as api:
        assert await call(api, "POST", CHAT, json=chat(), expect100=True) == 200


@pytest.fixture
def few_files(monkeypatch):
    """Calls share 16 connections, and there are 4 in reserve."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))


@virtual
async def test_callers_that_hold_a_response_can_still_call_other_origins(few_files):
    provider = Provider("acme", Rate(10**6))

    def too_large_to_buffer(*_):
        return web.Response(body=bytes(1_000_000))

    async def nested(first, *rest):
        async with first.get("/", max_wait=500) as response:
            if rest:
                await nested(*rest)
            await response.read()

    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(serve(too_large_to_buffer)) for _ in range(3)]
        apis = [
            await stack.enter_async_context(session(provider, each, read_bufsize=1024))
            for each in servers
        ]
        await asyncio.gather(*(nested(*apis) for _ in range(40)))


@virtual
async def test_a_slow_origin_leaves_connections_for_another(few_files):
    async def slowly(request, n):
        await asyncio.sleep(100)
        return reply()

    provider = Provider("acme", Rate(10**6))
    async with (
        serve(slowly) as slow,
        serve(lambda *_: reply()) as quick,
        session(provider, slow) as api,
    ):
        backlog = asyncio.gather(*(call(api) for _ in range(40)))
        await asyncio.sleep(1)
        await asyncio.gather(*(call(api, path=quick.url, max_wait=0.5) for _ in range(10)))
        assert len(slow.seen) == 16
        await backlog


FEW_FILES = """
import asyncio, resource, sys
from aiosluice import MemoryStore, Provider, Rate, Session

async def main():
    provider = Provider("acme", Rate(10**6))
    a, b = (Session(provider, sys.argv[1], store=MemoryStore()) for _ in "ab")

    async def one(api):
        async with api.post("/") as response:
            await response.read()
        open(sys.executable, "rb").close()

    async with a, b:
        calls = asyncio.gather(*(one(api) for _ in range(200) for api in (a, b)))
        await asyncio.sleep(0)
        print((await a.status()).waiting + (await b.status()).waiting)
        await calls

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no such limit")
async def test_calls_beyond_half_the_open_file_limit_wait_in_line():
    async def handler(request, n):
        await asyncio.sleep(0.02)
        return reply()

    async with serve(handler) as server:
        command = [sys.executable, "-c", FEW_FILES, server.url]
        run = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (run.stderr, run.stdout, len(server.seen)) == ("", f"{400 - 64}\n", 400)
