"""A failure inside a 200, through a session, a plain httpx2 client and the real SDKs."""

import asyncio
import gzip
import json
import ssl
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import anthropic
import httpx2
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support import CHAT, EVENTS, USAGE, about, chat, now, serve, session, streamer, used, virtual

from aiosluice import MemoryStore, Provider, QuotaExhausted, RetriesExhausted, Slots, providers
from aiosluice.httpx2 import Transport
from aiosluice.providers._hidden import Opening

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates for each test is slow
ANSWER = json.dumps({"choices": [{"message": {"content": "Hi"}}], "usage": USAGE}).encode()
COMMENT = b": OPENROUTER PROCESSING\n\n"
GEMINI = "/v1beta/models/m:streamGenerateContent"


def failure(code, **beside):
    return json.dumps({"error": {"code": code, "message": "no"}, **beside}).encode()


def event(kind=None, **data):
    data = json.dumps({"type": kind, **data} if kind else data)
    return (f"event: {kind}\n" * bool(kind) + f"data: {data}\n\n").encode()


OVERLOADED = event("error", error={"type": "overloaded_error", "message": "Overloaded"})
START = event("message_start", message={"usage": {"input_tokens": 3, "output_tokens": 1}})
BUSY = event(error={"code": 429}, choices=[{"delta": {"content": ""}, "finish_reason": "error"}])


def in_turn(*scripts, pause=0.1):
    """Each script is the chunks of one reply. The last is repeated."""
    return lambda request, n: streamer(scripts[min(n, len(scripts) - 1)], pause)(request, n)


def transport_for(provider):
    inner = httpx2.AsyncHTTPTransport(verify=TLS)
    return Transport(provider, store=MemoryStore(), transport=inner)


@pytest.fixture(params=["session", "httpx2"])
def connect(request):
    """Gives a function that POSTs and reads the body, and what counts the calls."""

    @asynccontextmanager
    async def with_session(provider, server):
        async def post(body, path=CHAT):
            async with api.post(path, json=body) as response:
                return await response.read()

        async with session(provider, server) as api:
            yield post, api

    @asynccontextmanager
    async def with_transport(provider, server):
        async def post(body, path=CHAT):
            return (await http.post(server.url + path, json=body)).content

        transport = transport_for(provider)
        async with httpx2.AsyncClient(transport=transport, timeout=None) as http:
            yield post, transport

    return with_session if request.param == "session" else with_transport


@virtual
@pytest.mark.parametrize(
    ("name", "path", "stream", "chunks"),
    [
        ("openrouter", CHAT, False, [failure(429)]),
        ("openrouter", CHAT, False, [b"\n   \n", b"\n   \n", failure(502)[:9], failure(502)[9:]]),
        ("openrouter", CHAT, True, [COMMENT, COMMENT, BUSY[:20], BUSY[20:]]),
        ("openrouter", CHAT, True, [failure(503)]),
        ("anthropic", "/v1/messages", True, [event("ping"), OVERLOADED]),
        ("anthropic", "/v1/messages", True, [OVERLOADED.replace(b"\n", b"\r\n")]),
        ("openai", "/v1/responses", True, [event("error", code="rate_limit_exceeded")]),
        ("azure_openai", CHAT, True, [event("error", error={"type": "too_many_requests"})]),
        ("groq", CHAT, True, [event(error={"type": "server_error"}).rstrip()]),
        ("gemini", GEMINI, False, [b"[", failure(503), b"]"]),
        ("github", "/graphql", False, [b'{"errors": [{"type": "RATE_LIMITED"}]}']),
    ],
)
async def test_it_is_sent_again_and_the_caller_sees_only_the_answer(
    connect, name, path, stream, chunks
):
    async with serve(in_turn(chunks, [COMMENT, EVENTS[:30], EVENTS[30:]])) as server:
        async with connect(getattr(providers, name)(), server) as (post, _):
            assert await post(chat(stream=stream), path) == COMMENT + EVENTS
    assert len(server.seen) == 2


@virtual
@pytest.mark.parametrize(
    ("provider", "path", "stream", "chunks"),
    [
        (providers.openrouter(), CHAT, False, [b" ", failure(400)]),
        (providers.openrouter(), CHAT, False, [failure("unheard_of")]),
        (providers.openrouter(), CHAT, False, [failure(502, choices=[{"text": "Half an"}])]),
        (providers.openrouter(), CHAT, False, [b'{"error": null, "a": "', b"x" * 200_000, b'"}']),
        (providers.openrouter(), CHAT, False, []),
        (providers.openrouter(), CHAT, True, [COMMENT * 4000, BUSY]),
        (providers.openrouter(), CHAT, True, [event(choices=[]) + BUSY]),
        (providers.openrouter(), "/v1/keys", False, [failure(429)]),
        (replace(providers.openrouter(), resend=False), CHAT, True, [failure(502), b"\n"]),
        (providers.github(), "/graphql", False, [b'{"data":[1],"errors":[{"type":"RATE_LIMIT"}]}']),
        (providers.openai(), CHAT, False, [failure(429)]),
        (providers.userbot(), CHAT, True, [BUSY]),
    ],
)
async def test_anything_else_is_handed_over_unchanged(connect, provider, path, stream, chunks):
    async with serve(in_turn(chunks)) as server, connect(provider, server) as (post, _):
        assert await post(chat(stream=stream), path) == b"".join(chunks)
    assert len(server.seen) == 1


@virtual
@pytest.mark.parametrize(("code", "raised"), [(402, QuotaExhausted), (502, RetriesExhausted)])
async def test_the_error_has_the_status_that_it_stands_for(connect, code, raised):
    async with serve(in_turn([COMMENT, event(error={"code": code})])) as server:
        async with connect(providers.openrouter(), server) as (post, _):
            with pytest.raises(raised) as caught:
                await post(chat(stream=True))
    assert caught.value.status == json.loads(caught.value.body)["error"]["code"] == code


@virtual
@pytest.mark.parametrize("stream", [False, True])
async def test_a_compressed_failure_is_found_and_only_the_answer_is_charged(connect, stream):
    def handler(request, n):
        body = [[failure(429), ANSWER], [BUSY, EVENTS]][stream][n]
        headers = {"Content-Encoding": "gzip", "Retry-After": "20"}
        return web.Response(body=gzip.compress(body), headers=headers)

    async with serve(handler) as server:
        async with connect(providers.openrouter(tokens=9000), server) as (post, counter):
            assert await post(chat(stream=stream, max_tokens=500)) == [ANSWER, EVENTS][stream]
            assert await used(counter) == USAGE["total_tokens"]
    assert server.seen[1].at - server.seen[0].at == about(20, 0.1)


@virtual
async def test_a_stream_that_fails_later_keeps_its_reservation(connect, caplog):
    async with serve(in_turn([START, OVERLOADED])) as server:
        async with connect(providers.anthropic(tokens=9000), server) as (post, counter):
            assert await post(chat("word " * 200, stream=True)) == START + OVERLOADED
            assert await used(counter) > 200
    assert len(server.seen) == 1
    assert "without usage" not in caplog.text


@virtual
async def test_a_failed_stream_that_stays_open_is_closed(connect):
    ended = []

    async def handler(request, n):
        try:
            return await streamer([[BUSY], [EVENTS]][n], [1000, 0][n])(request, n)
        finally:
            ended.append(n)

    async with serve(handler) as server, connect(providers.openrouter(), server) as (post, _):
        began = now()
        assert await post(chat(stream=True)) == EVENTS
        assert now() - began < 3
        assert ended == [0, 1]


@virtual
async def test_a_cut_before_the_first_event_is_the_clients_own_error(connect):
    async with serve(streamer([COMMENT], cut=True)) as server:
        async with connect(providers.openrouter(), server) as (post, _):
            with pytest.raises((aiohttp.ClientPayloadError, httpx2.RemoteProtocolError)):
                await post(chat(stream=True))
    assert len(server.seen) == 1


@virtual
async def test_cancelling_before_the_first_event_frees_the_slot(connect):
    provider = replace(providers.openrouter(), limits=(Slots(1),))
    async with serve(in_turn([COMMENT] * 100, [EVENTS], pause=1)) as server:
        async with connect(provider, server) as (post, _):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(post(chat(stream=True)), 5)
            assert await asyncio.wait_for(post(chat(stream=True)), 5) == EVENTS


@virtual
async def test_a_timeout_covers_the_wait_for_the_first_event():
    async with serve(streamer([COMMENT] * 100)) as server:
        async with session(providers.openrouter(), server) as api:
            began, timeout = now(), aiohttp.ClientTimeout(5)
            with pytest.raises(TimeoutError):
                await (await api.post(CHAT, json=chat(stream=True), timeout=timeout)).read()
            assert now() - began < 7


@virtual
@pytest.mark.parametrize(("path", "first"), [(CHAT, START), (GEMINI, b'[{"candidates": []}')])
async def test_a_stream_is_handed_over_at_its_first_event(path, first):
    provider = providers.gemini() if path == GEMINI else providers.anthropic()
    async with serve(streamer([first, b"more"], 100)) as server, session(provider, server) as api:
        began = now()
        async with api.post(path, json=chat(stream=True)) as response:
            assert await response.content.readany() == first
            assert now() - began < 0.1


@virtual
async def test_a_provider_of_ones_own(connect):
    rules = providers.ErrorsIn200("/send", lambda body: body["why"], marker=b'"why"')
    async with serve(in_turn([b'{"why": 429}'], [b"{}"])) as server:
        async with connect(Provider("acme", errors_in_200=rules), server) as (post, _):
            assert await post({}, "/send") == b"{}"


@virtual
async def test_a_fitted_call_is_examined_too(connect):
    rules = providers.ErrorsIn200(CHAT)
    provider = replace(providers.userbot(fit_max_tokens=True), errors_in_200=rules)
    async with serve(in_turn([failure(503)], [ANSWER])) as server:
        async with connect(provider, server) as (post, counter):
            assert await post(chat()) == ANSWER
            assert await used(counter, "requests") == 2


@asynccontextmanager
async def sdk(kind, provider, server):
    async with httpx2.AsyncClient(transport=transport_for(provider)) as http:
        yield kind(base_url=server.url, api_key="key", http_client=http, timeout=None)


@virtual
async def test_openais_sdk_gets_the_answer_after_a_failure():
    async with serve(in_turn([COMMENT, BUSY], [EVENTS])) as server:
        async with sdk(openai.AsyncOpenAI, providers.openrouter(), server) as client:
            stream = await client.chat.completions.create(**chat(), stream=True)
            assert [chunk async for chunk in stream][-1].usage.total_tokens == 42


@virtual
async def test_openais_sdk_raises_its_error_for_that_status():
    async with serve(in_turn([failure(402)])) as server:
        async with sdk(openai.AsyncOpenAI, providers.openrouter(), server) as client:
            with pytest.raises(openai.APIStatusError) as caught:
                await client.chat.completions.create(**chat())
    assert (caught.value.status_code, caught.value.body["message"]) == (402, "no")
    assert len(server.seen) == 1


@virtual
@pytest.mark.parametrize(
    ("scripts", "status", "sends"),
    [([[OVERLOADED]], 529, 5), ([[OVERLOADED], [START, OVERLOADED]], 200, 2)],
)
async def test_anthropics_sdk_is_retried_only_before_the_first_event(scripts, status, sends):
    async with serve(in_turn(*scripts)) as server:
        async with sdk(anthropic.AsyncAnthropic, providers.anthropic(), server) as client:
            with pytest.raises(anthropic.APIStatusError, match="Overloaded") as caught:
                async for _ in await client.messages.create(**chat(max_tokens=9), stream=True):
                    pass
    assert (caught.value.status_code, len(server.seen)) == (status, sends)


PIECES = [b"data:", b"\n", b"\r", b" ", b"[", b"{", b"\xff", b":", failure(429), BUSY, START]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4)).map(b"".join), st.booleans())
def test_any_body_is_decided_by_its_end(body, streams):
    opening = Opening(providers.ErrorsIn200(), streams)
    assert any(opening.examine(body[:n], n == len(body)) for n in range(len(body) + 1))
    assert opening.failure is None or opening.failure.status == 429
