"""The cache: what is kept, for whom, and what its faults cost."""

import asyncio
import socket
import sqlite3
import struct
import time
import zlib
from contextlib import closing

import httpx2
import openai
import pytest
import redis
from aiohttp import web
from support import CHAT, KEY, chat, reply, serve, session, start, used, virtual

from aiosluice import Cache, MemoryStore, RequestFailed, Session, providers
from aiosluice.httpx2 import Transport
from aiosluice.testing import Userbot

ASK = chat(max_tokens=50)


def numbered(request, n):
    return reply(body={"n": n})


def quick():
    return Userbot(generation=lambda tokens: 0)


@pytest.fixture(params=["memory", "sqlite", "redis"])
def reopen(request, tmp_path):
    """Each call gives the cache as another process would have it. Memory has only one."""
    if request.param == "memory":
        cache = Cache()
        return lambda: cache
    if request.param == "sqlite":
        return lambda: Cache(f"sqlite:///{tmp_path}/answers.db")
    url = request.getfixturevalue("redis_server").url
    return lambda: Cache(url)


async def test_a_second_run_pays_only_for_what_changed(reopen):
    first = [f"text {n} \ud800'%s" for n in range(1200)]
    second = [f"new {n}" if n % 100 == 0 else text for n, text in enumerate(first)]
    events = []
    async with quick() as server:
        async with session(providers.userbot(), server, cache=reopen()) as api:
            await api.embed(first, model="e")
            answer = await api.fetch(CHAT, json=ASK)
        server.embedded.clear()
        options = {"cache": reopen(), "on_event": events.append}
        async with session(providers.userbot(), server, **options) as api:
            vectors = await asyncio.gather(*(api.embed(text, model="e") for text in second))
            assert await api.fetch(CHAT, json=dict(reversed(ASK.items()))) == answer
            status = await api.status()
            assert await used(api, "requests") == 1
    assert vectors == list(map(server.vector, second))
    assert server.embedded == [second[::100]]
    assert status.hits == sum(event.kind == "hit" for event in events) == 1189
    assert "1,189 cache hits" in str(status)


@virtual
async def test_a_hit_waits_in_no_line_and_expires():
    async with (
        Userbot(requests=1) as server,
        session(providers.userbot(requests=1), server, cache=Cache(ttl=30)) as api,
    ):
        vector, answer = await asyncio.gather(api.embed("a", model="e"), api.fetch(CHAT, json=ASK))
        waiting = await start(api.embed("b", model="e"))
        async with asyncio.timeout(1):
            assert await api.embed("a", model="e") == vector
            assert await api.fetch(CHAT, json=ASK, max_wait=0) == answer
        await waiting
        await api.embed("a", model="e")
    assert server.embedded == [["a"], ["b"], ["a"]]


async def test_a_shared_cache_expires_by_the_readers_ttl_too(store_url):
    async with serve(numbered) as server:
        for n, ttl in [(0, None), (0, 60), (1, 0.01)]:
            async with session(providers.userbot(), server, cache=Cache(store_url, ttl)) as api:
                assert await api.fetch(CHAT, json=ASK) == {"n": n}
            await asyncio.sleep(0.02)


@virtual
async def test_identical_calls_are_sent_once_and_share_nothing():
    events = []
    options = {"cache": Cache(), "on_event": events.append}
    async with Userbot() as server, session(providers.userbot(), server, **options) as api:
        body = chat(max_tokens=50)
        calls = [await start(api.fetch(CHAT, json=body)) for _ in range(4)]
        body["messages"].clear()
        await asyncio.sleep(0.1)
        calls[0].cancel()
        one, two, three = await asyncio.gather(*calls[1:])
        one["choices"].clear()
        assert two == three == await api.fetch(CHAT, json=ASK) != one
        (await api.embed("a", model="e")).clear()
        assert await api.embed("a", model="e") == server.vector("a")
        assert (await api.status()).merges == sum(e.kind == "merged" for e in events) == 3
    assert len(server.log) == 2


@virtual
async def test_a_call_that_nobody_wants_any_more_is_not_sent():
    provider = providers.userbot(requests=1)
    async with Userbot() as server, session(provider, server, cache=Cache()) as api:
        await api.fetch(CHAT, json=chat("first", max_tokens=5))
        calls = [await start(api.fetch(CHAT, json=ASK)) for _ in range(2)]
        await asyncio.sleep(1)
        for call in calls:
            call.cancel()
        await asyncio.sleep(120)
    assert len(server.log) == 1


async def test_without_the_cache_every_call_is_sent():
    async with serve(numbered) as server:
        async with session(providers.userbot(), server) as api:
            await asyncio.gather(api.fetch(CHAT, json=ASK), api.fetch(CHAT, json=ASK))
        async with session(providers.userbot(), server, cache=Cache()) as api:
            answers = [await api.fetch(CHAT, json=ASK, cache=on) for on in (False, True) * 2]
    assert [answer["n"] for answer in answers] == [2, 3, 4, 3]


@pytest.mark.parametrize(
    ("of_session", "of_call"),
    [
        ({}, {"api_key": "other"}),
        ({}, {"account": "other"}),
        ({}, {"tenant": "other"}),
        ({}, {"headers": {"Authorization": "Bearer other"}}),
        ({}, {"headers": {"OpenAI-Project": "other"}}),
        ({}, {"params": {"version": 2}}),
        ({"api_key": "other"}, {}),
        ({"headers": {"X-User": "other"}}, {}),
        ({"cookies": {"user": "other"}}, {}),
    ],
)
async def test_nobody_receives_anothers_answer(of_session, of_call):
    cache = Cache()
    async with quick() as server:
        for ours, theirs in [({}, {}), (of_session, of_call)] * 2:
            async with session(providers.userbot(), server, cache=cache, **ours) as api:
                await api.fetch(CHAT, json=ASK, **theirs)
                await api.embed("a", model="e", **theirs)
    assert len(server.log) == 4


async def test_the_origin_the_path_and_the_whole_body_tell_answers_apart():
    cache = Cache()
    schemas = [{"response_format": dict.fromkeys(order)} for order in ("ab", "ba")]
    bodies = [ASK, {**ASK, "seed": 1}, {**ASK, "seed": True}, *({**ASK, **s} for s in schemas)]
    async with serve(numbered) as one, serve(numbered) as two:
        for server in one, two:
            async with session(providers.userbot(), server, cache=cache) as api:
                for path in CHAT, "/v2/chat/completions":
                    for body in bodies * 2:
                        await api.fetch(path, json=body)
    assert len(one.seen) == len(two.seen) == 10


@pytest.mark.parametrize(
    ("path", "options", "answer"),
    [
        (CHAT, {}, {"a": 1}),
        ("/v1/jobs", {"json": ASK}, {"a": 1}),
        ("/v1/batches", {"json": ASK}, {"a": 1}),
        ("/v1/threads/1/messages", {"json": {"content": "a"}}, {"a": 1}),
        ("/v1/responses", {"json": {**ASK, "background": True}}, {"a": 1}),
        ("/v1/responses", {"json": {**ASK, "conversation": "c"}}, {"a": 1}),
        (CHAT, {"data": {"model": "m"}}, {"a": 1}),
        (CHAT, {"json": ASK, "cookies": {"user": "a"}}, {"a": 1}),
        (CHAT, {"json": ASK}, {"error": {"message": "no"}}),
        (CHAT, {"json": ASK}, {"status": "in_progress"}),
        (CHAT, {"json": ASK}, {"choices": [{"finish_reason": "error"}]}),
    ],
)
async def test_only_finished_model_answers_are_kept(path, options, answer):
    async with (
        serve(lambda request, n: reply(body=answer)) as server,
        session(providers.userbot(), server, cache=Cache()) as api,
    ):
        for _ in range(2):
            assert await api.fetch(path, **options) == answer
    assert len(server.seen) == 2


async def test_a_failure_reaches_all_who_wait_and_is_not_kept():
    async with quick() as server, session(providers.userbot(), server, cache=Cache()) as api:
        server.script(400)
        calls = [api.fetch(CHAT, json=ASK) for _ in range(3)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [RequestFailed] * 3
        assert await api.fetch(CHAT, json=ASK)
    assert [call.status for call in server.log] == [400, 200]


async def test_memory_is_bounded_and_keeps_what_was_used_last():
    cache = Cache(max_bytes=4000)
    async with quick() as server, session(providers.userbot(), server, cache=cache) as api:
        await api.embed("huge", model="e", body={"dimensions": 1000})
        for n in range(100):
            await api.embed(["kept", str(n)], model="e")
        await api.embed(["kept", "0", "99"], model="e")
    assert server.embedded[-1] == ["0"]


async def round_trip(server, cache):
    """How many requests one answer and one vector took."""
    before = len(server.log)
    async with session(providers.userbot(), server, cache=cache) as api:
        assert (await api.fetch(CHAT, json=ASK))["choices"]
        assert await api.embed("a private text", model="e") == server.vector("a private text")
    return len(server.log) - before


async def test_a_file_is_private_and_a_corrupt_entry_is_a_miss(tmp_path):
    file = tmp_path / "answers.db"
    cache = Cache(f"sqlite:///{file}")
    async with quick() as server:
        assert await round_trip(server, cache) == 2
        stored = b"".join(part.read_bytes() for part in tmp_path.iterdir())
        assert KEY.encode() not in stored and b"a private text" not in stored
        assert file.stat().st_mode & 0o077 == 0
        for change in "substr(entry, 1, length(entry) - 8)", "'text'", "NULL", "x''":
            with closing(sqlite3.connect(file)) as db, db:
                db.execute(f"UPDATE aiosluice_cache_v1 SET entry = {change}")
            assert [await round_trip(server, cache) for _ in range(2)] == [2, 0]


async def test_the_stored_format_is_version_1(redis_server):
    """The port is a part of every key, so the layout is checked and not a sample."""
    async with quick() as server:
        async with session(providers.userbot(), server, cache=Cache(redis_server.url, 60)) as api:
            await api.embed("a", model="e")
    with redis.Redis.from_url(redis_server.url) as client:
        [name] = client.keys()
        entry, ttl = client.get(name), client.ttl(name)
    key = bytes.fromhex(name.decode().removeprefix("aiosluice:cache:v1:"))
    checksum, written, *vector = struct.unpack("<Id4d", entry)
    assert checksum == zlib.crc32(key + entry[4:])
    assert written <= time.time() and 0 < ttl <= 60
    assert vector == server.vector("a")


async def test_one_file_can_hold_the_cache_and_the_budgets(tmp_path):
    url = f"sqlite:///{tmp_path}/both.db"
    async with quick() as server:
        await round_trip(server, Cache(url))
        async with session(providers.userbot(), server, cache=Cache(url), store=url) as api:
            await api.embed(["a private text", "b"], model="e")
    assert server.embedded[-1] == ["b"]


@pytest.mark.parametrize("name", ["junk.db", "missing/answers.db"])
async def test_a_file_that_cannot_be_used_costs_only_hits(name, tmp_path, caplog):
    (tmp_path / "junk.db").write_bytes(b"not a database" * 100)
    async with quick() as server:
        assert await round_trip(server, Cache(f"sqlite:///{tmp_path}/{name}")) == 2
    assert caplog.text.count("The cache cannot be") == 1
    assert (tmp_path / "junk.db").read_bytes() == b"not a database" * 100


async def test_redis_that_is_full_or_down_costs_only_hits(redis_server, caplog):
    cache = Cache(redis_server.url)
    async with quick() as server:
        with redis_server.client() as client:
            client.config_set("maxmemory", 1)
        assert [await round_trip(server, cache) for _ in range(2)] == [2, 2]
        assert "maxmemory" in caplog.text and "bla" not in caplog.text
        redis_server.stop()
        assert await round_trip(server, cache) == 2
        redis_server.start()
        while await round_trip(server, cache):  # until the hits are back
            await asyncio.sleep(0.05)


async def test_redis_that_never_answers_is_not_asked_by_every_call():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache = Cache(f"redis://127.0.0.1:{silent.getsockname()[1]}")
        async with quick() as server:
            assert [await round_trip(server, cache) for _ in range(5)] == [2] * 5
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            for _ in range(5):
                silent.accept()[0].close()


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Cache("answers.db"), "must begin with sqlite:///"),
        (lambda: Cache("sqlite:///:memory:"), "needs a file"),
        (lambda: Cache(60), "must be a URL"),
        (lambda: Cache(ttl=0), "ttl"),
        (lambda: Cache("sqlite:///a.db", max_bytes=1), "only a cache in memory"),
        (lambda: Session(providers.openai(), cache=True), "must be a Cache"),
    ],
)
def test_bad_arguments_are_named(make, said):
    with pytest.raises((TypeError, ValueError), match=said):
        make()


def sdk_for(server, cache, key=KEY, **options):
    transport = Transport(providers.userbot(), store=MemoryStore(), cache=cache, **options)
    http = httpx2.AsyncClient(transport=transport)
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=http)


async def test_the_sdk_gets_whole_replies_from_the_cache(reopen):
    async with quick() as server:
        async with sdk_for(server, reopen()) as sdk:
            answers = await asyncio.gather(*(sdk.chat.completions.create(**ASK) for _ in range(5)))
            vectors = await sdk.embeddings.create(model="e", input=["a", "b"])
        async with sdk_for(server, reopen()) as sdk:
            raw = await sdk.chat.completions.with_raw_response.create(**ASK)
            assert answers == [raw.parse()] * 5
            assert raw.headers["x-aiosluice-cache"] == "hit"
            assert await sdk.embeddings.create(model="e", input=["a", "b"]) == vectors
            assert len(server.log) == 2

            await sdk.chat.completions.create(**ASK, extra_headers={"Cache-Control": "no-store"})
            for _ in range(2):
                assert [
                    part async for part in await sdk.chat.completions.create(**ASK, stream=True)
                ]
        for other in {"key": "other"}, {"tenant": "other"}:
            async with sdk_for(server, reopen(), **other) as sdk:
                await sdk.chat.completions.create(**ASK)
    assert len(server.log) == 7


@pytest.mark.parametrize(
    ("status", "kind"), [(400, openai.BadRequestError), (402, openai.APIError)]
)
async def test_merged_sdk_calls_each_get_the_sdks_error(status, kind):
    async with Userbot(latency=0.2) as server, sdk_for(server, Cache()) as sdk:
        server.script(status, {"message": "no"})
        calls = [sdk.chat.completions.create(**ASK) for _ in range(3)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, kind) and error.status_code == status for error in errors)
    assert len(server.log) == 1


async def test_the_transport_keeps_a_compressed_body_and_no_cookie():
    def handler(request, n):
        response = web.json_response({"n": n}, headers={"Set-Cookie": f"__cf_bm={n}"})
        response.enable_compression(web.ContentCoding.gzip)
        return response

    transport = Transport(providers.userbot(), store=MemoryStore(), cache=Cache())
    async with serve(handler) as server, httpx2.AsyncClient(transport=transport) as client:
        first, second = [await client.post(server.url + CHAT, json=ASK) for _ in range(2)]
    assert first.json() == second.json() == {"n": 0}
    assert "set-cookie" in first.headers and "set-cookie" not in second.headers
