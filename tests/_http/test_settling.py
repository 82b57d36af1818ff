"""What a call is charged once its reply has come."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from support import (
    CHAT,
    EVENTS,
    STREAM,
    USAGE,
    about,
    ask,
    call,
    chat,
    now,
    reply,
    serve,
    session,
    streamer,
    used,
    virtual,
)

from aiosluice import Provider, Slots, providers
from aiosluice.testing import Userbot


@virtual
class TestSettling:
    @pytest.mark.parametrize("how", ["json", "read", "content", "unread"])
    @pytest.mark.parametrize("size", [10, 300_000])
    async def test_the_caller_reads_what_was_sent(self, how, size):
        body = {"usage": USAGE, "text": "x" * size}
        async with (
            serve(lambda *_: reply(200, body)) as server,
            session(providers.userbot(), server) as api,
        ):
            response = await api.post(CHAT, json=chat(max_tokens=500))
            assert type(response) is aiohttp.ClientResponse
            if how == "json":
                assert await response.json() == body
            elif how != "unread":
                assert (
                    json.loads(await (response if how == "read" else response.content).read())
                    == body
                )
            await asyncio.sleep(1)
            assert await used(api) == 42

    @pytest.mark.parametrize("encode", [str.encode, str, lambda text: bytearray(text.encode())])
    async def test_json_given_as_bytes(self, encode):
        async with serve(lambda *_: reply()) as server, session(providers.userbot(), server) as api:
            await call(api, "POST", CHAT, data=encode(json.dumps(chat(max_tokens=500))))
            assert await used(api) == about(510, 10)  # no usage, so the reservation stands
            assert "model=m" in str(await api.status())

    async def test_a_stream_is_not_delayed_and_is_charged_its_usage(self):
        chunks = [EVENTS[i : i + 50] for i in range(0, len(EVENTS), 50)]
        async with serve(streamer(chunks)) as server, session(providers.userbot(), server) as api:
            async with api.post(CHAT, json=chat(max_tokens=500, **STREAM)) as response:
                got = [(now(), chunk) async for chunk in response.content.iter_any()]
            assert got == [(about(i), chunk) for i, chunk in enumerate(chunks)]
            assert await used(api) == 42

    async def test_leaving_at_the_last_event_still_settles(self):
        async with (
            serve(streamer([EVENTS], 99)) as server,
            session(providers.userbot(), server) as api,
        ):
            async with api.post(CHAT, json=chat(max_tokens=500, **STREAM)) as response:
                await response.content.readuntil(b"[DONE]")
            assert await used(api) == 42

    async def test_a_cut_stream_keeps_its_reservation(self):
        running = b'data: {"choices":[{}],"usage":{"prompt_tokens":1,"total_tokens":2}}\n\n'
        async with (
            serve(streamer([running], cut=True)) as server,
            session(providers.userbot(), server) as api,
        ):
            with pytest.raises(aiohttp.ClientPayloadError):
                await call(api, "POST", CHAT, json=chat(max_tokens=500, **STREAM))
            assert (await used(api), len(server.seen)) == (about(510, 10), 1)

    async def test_missing_usage_and_max_tokens_are_each_logged_once(self, caplog):
        async with Userbot() as server, session(providers.userbot(), server) as api:
            for _ in range(2):
                await call(api, "POST", CHAT, json=chat(stream=True))
            assert await used(api) > 2 * 16_384
        assert ["16,384" in caplog.messages[0], "include_usage" in caplog.messages[1]] == [1, 1]
        assert len(caplog.messages) == 2

    async def test_the_warning_on_max_tokens_fits_a_provider_with_no_token_limit(self, caplog):
        provider = Provider("acme", tokens=providers.Tokens(ceiling=4096))
        async with serve(lambda *_: reply()) as server, session(provider, server) as api:
            await ask(api)
        assert caplog.messages == [
            "A call to acme sets no max_tokens, so it reserves 4,096 tokens. Set max_tokens."
        ]

    @pytest.mark.parametrize(("release", "took"), [(True, 0), (False, 20 * 9)])
    async def test_abandoned_streams_give_their_slot_back(self, release, took):
        async with (
            serve(streamer([b"a\n"] * 9)) as server,
            session(Provider("acme", Slots(1)), server) as api,
        ):
            for _ in range(21):
                response = await api.get("/")
                await response.content.readline()
                assert await used(api, "requests") == 1
                if release:  # otherwise it is in use until the server has finished
                    response.release()
        assert now() == about(took)

    async def test_a_large_download_is_not_buffered(self):
        sent = []

        async def handler(request, n):
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(2000):
                await response.write(bytes(65_536))
                sent.append(1)

        async with serve(handler) as server, session(providers.userbot(), server) as api:
            async with api.post(CHAT, json=chat(max_tokens=5)):
                await asyncio.sleep(5)
                assert len(sent) < 500

    @pytest.mark.parametrize("chars_per_token", [1.5, 4])
    async def test_usage_calibrates_the_estimate(self, chars_per_token):
        async with (
            Userbot(chars_per_token=chars_per_token) as server,
            session(providers.userbot(), server) as api,
        ):
            for calls, most in (1, 1.6), (20, 1.2):
                for _ in range(calls):
                    await ask(api, "a" * 3000, max_tokens=5)
                estimate = api.quote("POST", CHAT, json=chat("b" * 9000)).prompt
                assert 1 <= estimate / (9000 / chars_per_token) <= most
            assert api.quote("POST", CHAT, json=chat("漢" * 1000)).prompt >= 1500

    @pytest.mark.parametrize("first", [True, False])
    async def test_usage_inside_the_answer_is_not_the_calls(self, first):
        fields = [("usage", USAGE), ("content", [{"input": {"usage": {"total_tokens": 900}}}])]
        body = dict(fields if first else reversed(fields))
        async with (
            serve(lambda *_: reply(200, body)) as server,
            session(providers.userbot(), server) as api,
        ):
            await ask(api, max_tokens=500)
            assert await used(api) == 42

    @pytest.mark.parametrize(
        ("reports", "least", "most"),
        [
            ([20_000], 1, 30),
            ([2000] * 2, 2000, 3000),
            ([2000, 50_000], 2000, 3000),
            ([2000] * 30, 2000, 2300),
            ([30_000, 30_000, 9], 9, 40),
            ([2**32 - 1] * 3, 1, 30),
        ],
    )
    async def test_tokens_that_the_server_adds_are_expected_only_if_they_recur(
        self, reports, least, most
    ):
        async with (
            serve(lambda _, n: reply(200, {"usage": {"prompt_tokens": reports[n]}})) as server,
            session(providers.userbot(), server) as api,
        ):
            for _ in reports:
                await ask(api, max_tokens=5)
            assert least <= api.quote("POST", CHAT, json=chat()).prompt <= most

    @pytest.mark.parametrize(("restamp", "left"), [(False, 0), (True, 12)])
    async def test_where_a_generation_calls_window_begins(self, restamp, left):
        async with (
            Userbot(generation=lambda _: 20, answer=lambda _: 10) as server,
            session(providers.userbot(restamp=restamp), server) as api,
        ):
            await ask(api, max_tokens=50)
            await asyncio.sleep(41)
            assert await used(api) == left
