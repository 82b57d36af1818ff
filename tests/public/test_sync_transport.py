"""Both transports under sync clients, alone and beside async ones. The servers run on the test's
loop, so blocking calls go to a thread."""

import asyncio
import gc
import gzip
import json
import threading
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import anthropic
import httpx
import httpx2
import openai
import pytest
from aiohttp import web
from support import (
    CHAT,
    EVENTS,
    STREAM,
    USAGE,
    chat,
    hang_up,
    reply,
    serve,
    slots,
    streamer,
    until,
    used,
    waiting,
)

import aiosluice.httpx
import aiosluice.httpx2
from aiosluice import (
    Cache,
    MemoryStore,
    NeverFits,
    Provider,
    QuotaExhausted,
    Rate,
    Retry,
    Slots,
    WaitTooLong,
    call_options,
    providers,
)
from aiosluice.testing import Userbot

ANSWER = {"choices": [{"message": {"content": "Salve"}}], "usage": USAGE}
ASKED = chat(max_tokens=500)
ONE_SLOT = replace(providers.userbot(), limits=(*providers.userbot().limits, Slots(1)))


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def lib(request):
    return request.param


@pytest.fixture
def gate(lib):
    def gate(provider=ONE_SLOT, **options):
        options = {"store": MemoryStore(), "retry": Retry(backoff=0.01), **options}
        return import_module(f"aiosluice.{lib.__name__}").Transport(provider, **options)

    return gate


def answers(request, n):
    return reply(200, ANSWER)


async def test_threads_and_tasks_share_a_budget_and_draw_no_429(lib, gate, worker):
    transport = gate(providers.userbot(requests=8, per=0.5), store=worker(), margin=0.25)
    async with (
        Userbot(requests=8, per=0.5) as server,
        lib.AsyncClient(transport=transport, base_url=server.url) as async_client,
    ):
        with lib.Client(transport=transport, base_url=server.url) as client:
            await asyncio.gather(
                *(to_thread(client.post, CHAT, json=ASKED) for _ in range(10)),
                *(async_client.post(CHAT, json=ASKED) for _ in range(10)),
            )
    assert server.statuses == {200: 20}


async def test_a_reply_settles_before_the_call_returns(lib, gate):
    with lib.Client(transport=(transport := gate())) as client:
        async with serve(answers) as server:
            response = await to_thread(client.post, server.url + CHAT, json=ASKED)
        assert (response.json(), await used(transport), await slots(transport)) == (ANSWER, 42, 0)


@pytest.mark.parametrize("zipped", [False, True])
async def test_a_stream_arrives_piece_by_piece_and_then_settles(lib, gate, zipped):
    go_on, data = asyncio.Event(), gzip.compress(EVENTS, 0) if zipped else EVENTS

    async def handler(request, n):
        response = web.StreamResponse(headers={"Content-Encoding": "gzip"} if zipped else {})
        await response.prepare(request)
        await response.write(data[:120])
        await go_on.wait()
        await response.write(data[120:])
        return response

    with lib.Client(transport=(transport := gate())) as client:
        async with serve(handler) as server:
            request = client.build_request("POST", server.url + CHAT, json={**ASKED, **STREAM})
            pieces = (await to_thread(client.send, request, stream=True)).iter_bytes()
            first = await to_thread(next, pieces)
            assert (await used(transport) > 500, await slots(transport)) == (True, 1)
            go_on.set()
            assert first + await to_thread(b"".join, pieces) == EVENTS
        assert (await used(transport), await slots(transport)) == (42, 0)


@pytest.mark.parametrize("how", ["closed", "dropped unread", "dropped half read", "cut"])
async def test_a_stream_that_ends_early_frees_its_slot(lib, gate, how):
    def read():
        request = client.build_request("POST", server.url + CHAT, json={**ASKED, **STREAM})
        response = client.send(request, stream=True)
        if how == "cut":
            with pytest.raises(lib.TransportError):
                response.read()
        elif how != "dropped unread":
            next(response.iter_bytes())
        if how in ("closed", "cut"):
            response.close()

    async def freed():
        gc.collect()
        return await slots(transport) == 0

    with lib.Client(transport=(transport := gate())) as client:
        async with serve(streamer([EVENTS[:99]], 0.01 if how == "cut" else 99, True)) as server:
            await to_thread(read)
            await until(freed)
        assert await used(transport) > 500


async def test_retries_send_the_same_body_and_the_last_refusal_is_our_error(lib, gate):
    script = [lambda _: reply(503), hang_up, lambda _: reply(200, ANSWER), lambda _: reply(402)]
    with lib.Client(transport=gate(), headers={"Idempotency-Key": "1"}) as client:
        async with serve(lambda request, n: script[n](request)) as server:
            assert (await to_thread(client.post, server.url + CHAT, json=ASKED)).json() == ANSWER
            with pytest.raises(QuotaExhausted):
                await to_thread(client.post, server.url + CHAT, json=ASKED)
    assert [json.loads(seen.body) for seen in server.seen] == [ASKED] * 4


async def test_a_request_is_sent_on_the_callers_thread_and_an_interrupt_frees_its_slot(lib, gate):
    threads = []

    def interrupted(request):
        threads.append(threading.current_thread())
        raise KeyboardInterrupt

    transport = gate(transport=lib.MockTransport(interrupted))
    with lib.Client(transport=transport) as client:
        with pytest.raises(KeyboardInterrupt):
            client.post(f"http://127.0.0.1{CHAT}", json=ASKED)
        assert (threads, await slots(transport)) == ([threading.current_thread()], 0)


def test_call_options_reach_a_sync_client(lib, gate):
    mock = lib.MockTransport(lambda request: lib.Response(200, json={}))
    with lib.Client(transport=gate(Provider("acme", Rate(1)), transport=mock)) as client:
        assert client.get("http://127.0.0.1/").json() == {}
        with call_options(max_wait=1), pytest.raises(WaitTooLong):
            client.get("http://127.0.0.1/")


@pytest.mark.parametrize("cached", [False, True])
async def test_a_sync_call_in_a_coroutine_passes_the_tasks_that_it_stops(cached):
    sent, url = [], f"http://127.0.0.1{CHAT}"

    async def make_room_for_one():
        await waiting(transport, 2)
        transport.set_limits(provider=providers.userbot(requests=2))

    def send(request):
        sent.append(json.loads(request.content)["messages"][0]["content"])
        return httpx2.Response(200, json={})

    transport = aiosluice.httpx2.Transport(
        providers.userbot(requests=1),
        store=MemoryStore(),
        cache=Cache() if cached else None,
        transport=httpx2.MockTransport(send),
    )
    async with httpx2.AsyncClient(transport=transport) as async_client:
        await async_client.post(url, json=chat("first", max_tokens=5))
        task = asyncio.ensure_future(async_client.post(url, json=chat("task", max_tokens=5)))
        await waiting(transport, 1)
        with httpx2.Client(transport=transport) as client, ThreadPoolExecutor(1) as other:
            other.submit(asyncio.run, make_room_for_one())
            client.post(url, json=chat("sync", max_tokens=5))
        task.cancel()
    assert sent == ["first", "sync"]


@pytest.mark.parametrize("where", ["memory", "sqlite"])
async def test_the_cache_merges_threads_and_serves_both_kinds_of_client(lib, gate, where, tmp_path):
    cache = Cache(f"sqlite:///{tmp_path}/answers.db" if where == "sqlite" else None)
    transport = gate(cache=cache)

    def ask(_):
        return client.post(server.url + CHAT, json=ASKED).json()

    async with serve(answers) as server, lib.AsyncClient(transport=transport) as async_client:
        with lib.Client(transport=transport) as client, ThreadPoolExecutor(6) as threads:
            assert await to_thread(list, threads.map(ask, range(12))) == [ANSWER] * 12
        response = await async_client.post(server.url + CHAT, json=ASKED)
    assert (response.json(), response.headers["x-aiosluice-cache"]) == (ANSWER, "hit")
    assert (len(server.seen), await used(transport)) == (1, 42)


@pytest.mark.parametrize("closed", ["sync", "async"])
async def test_closing_one_kind_of_client_leaves_the_other_kind_waiting(lib, gate, closed):
    transport = gate(Provider("acme", Rate(1)))
    client, async_client = lib.Client(transport=transport), lib.AsyncClient(transport=transport)
    async with serve(answers) as server:
        await to_thread(client.get, server.url)
        calls = {
            "sync": asyncio.ensure_future(to_thread(client.get, server.url)),
            "async": asyncio.ensure_future(async_client.get(server.url)),
        }
        await waiting(transport, 2)
        await (to_thread(client.close) if closed == "sync" else async_client.aclose())
        with pytest.raises(RuntimeError, match="closed"):
            await calls.pop(closed)
        transport.set_limits(provider=Provider("acme", Rate(2)))
        assert (await calls.popitem()[1]).json() == ANSWER
        client.close()
        await async_client.aclose()


async def test_each_worker_may_have_a_client_of_its_own(lib, gate):
    def work(_):
        with lib.Client(transport=transport) as client:
            return client.post(server.url + CHAT, json=ASKED).status_code

    transport = gate()
    async with serve(answers) as server:
        with ThreadPoolExecutor(6) as threads:
            assert await to_thread(list, threads.map(work, range(24))) == [200] * 24


async def test_calls_in_turn_share_a_connection_and_each_loop_has_its_own(lib, gate):
    def port(request, n):
        return reply(200, request.transport.get_extra_info("peername")[1])

    async def async_ports():
        return {(await async_client.get(server.url)).json() for _ in range(3)}

    def ports():
        with lib.Client(transport=transport) as client:
            first = {client.get(server.url).json() for _ in range(3)}
        return [first, asyncio.run(async_ports()), asyncio.run(async_ports())]

    async_client = lib.AsyncClient(transport=(transport := gate(Provider("acme", Rate(99)))))
    async with serve(port) as server:
        assert [len(seen) for seen in await to_thread(ports)] == [1, 1, 1]


async def test_a_burst_leaves_a_bounded_number_of_connections_open(lib, gate):
    everyone, connections = asyncio.Barrier(130), set()

    async def together(request, n):
        connections.add(request.transport)
        await everyone.wait()
        return reply()

    async def bounded():
        return sum(not connection.is_closing() for connection in connections) == 100

    transport = gate(Provider("acme", Rate(1000)))
    async with (
        serve(together) as server,
        lib.AsyncClient(transport=transport, timeout=60) as client,
    ):
        await asyncio.gather(*(client.get(server.url) for _ in range(130)))
        await until(bounded)
    assert len(connections) == 130


@pytest.mark.parametrize("sdk", [openai, anthropic])
async def test_a_sync_sdk_gets_its_own_errors_and_does_not_multiply_attempts(sdk):
    provider = getattr(providers, sdk.__name__)(100, 10_000)
    retry = Retry(attempts=2, backoff=0.01)
    http = httpx2.Client(transport=aiosluice.httpx2.Transport(provider, retry=retry))
    async with serve(lambda request, n: hang_up(request) if n else reply(400)) as server:
        options = {"api_key": "key", "base_url": server.url, "http_client": http, "max_retries": 1}
        with (openai.OpenAI if sdk is openai else anthropic.Anthropic)(**options) as client:
            create = (client.chat.completions if sdk is openai else client.messages).create
            with pytest.raises(sdk.BadRequestError):
                await to_thread(create, **ASKED)
            with pytest.raises(NeverFits):
                await to_thread(create, **chat("word " * 99_000, max_tokens=5))
            with pytest.raises(sdk.APIConnectionError):
                await to_thread(create, **ASKED)
    assert len(server.seen) == 3


async def test_the_wrong_transport_names_the_right_one(lib, gate):
    other = httpx if lib is httpx2 else httpx2
    advice = rf"use aiosluice\.{other.__name__}\.Transport"
    with other.Client(transport=gate()) as client, pytest.raises(TypeError, match=advice):
        client.get("http://127.0.0.1/")
    async with other.AsyncClient(transport=gate()) as client:
        with pytest.raises(TypeError, match=advice):
            await client.get("http://127.0.0.1/")
    with pytest.raises(TypeError, match=f"transport must be one of {lib.__name__}"):
        gate(transport=other.MockTransport(print))


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_the_wrong_transport_is_named_through_an_sdk(sdk):
    http = httpx2.Client(transport=aiosluice.httpx.Transport(ONE_SLOT))
    kind = openai.OpenAI if sdk is openai else anthropic.Anthropic
    with kind(api_key="key", base_url="http://127.0.0.1", http_client=http) as client:
        with pytest.raises(TypeError, match=r"use aiosluice\.httpx2\.Transport"):
            client.models.list()


async def test_a_given_transport_is_never_gone_round(lib, gate):
    async with serve(answers) as server:
        with lib.Client(transport=(lone := gate(transport=lib.AsyncHTTPTransport()))) as client:
            with pytest.raises(TypeError, match=r"transport=\(sync_transport, async_transport\)"):
                await to_thread(client.get, server.url)
            assert (server.seen, await used(lone, "requests")) == ([], 0)
        pair = gate(transport=(lib.HTTPTransport(), lib.AsyncHTTPTransport()))
        async with lib.AsyncClient(transport=pair) as async_client:
            await async_client.get(server.url)
        with lib.Client(transport=pair) as client:
            await to_thread(client.get, server.url)
    assert len(server.seen) == 2
