"""Pricing, settling and sending through a session."""

import asyncio
import base64
import json
import random
from contextlib import suppress
from itertools import pairwise

import aiohttp
import anyio
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CHAT,
    KEY,
    about,
    ask,
    busiest,
    call,
    chat,
    hang_up,
    now,
    reply,
    serve,
    session,
    start,
    used,
    virtual,
)

from aiosluice import MemoryStore, NeverFits, Provider, Rate, Session, Slots, providers
from aiosluice.providers._usage import Usage, UsageReader
from aiosluice.testing import Userbot

USAGE = {"prompt_tokens": 10, "completion_tokens": 32, "total_tokens": 42}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EVENTS = (
    b'data: {"choices":[{"delta":{"content":"\\"usage\\": {\\"total_tokens\\": 999}"}}],'
    b'"usage":null}\r\n\r\n'
    b'data: {"choices":[],"usage":' + json.dumps(USAGE).encode() + b"}\n\ndata: [DONE]\n\n"
)


def quote(body, path=CHAT, **options):
    api = Session(providers.userbot(**options), "http://127.0.0.1", store=MemoryStore())
    return api.quote("POST", path, json=body)


def streamer(chunks, pause=1, cut=False):
    async def handler(request, n):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(pause)
        return hang_up(request) if cut else response

    return handler


class TestPricing:
    @pytest.mark.parametrize(
        ("path", "body", "ceiling"),
        [
            (CHAT, chat(), 16_384),
            (CHAT, chat(max_tokens=None), 16_384),
            (CHAT, chat(max_tokens="many"), 16_384),
            (CHAT, chat(max_tokens=100), 100),
            (CHAT, chat(max_completion_tokens=100, n=3), 300),
            ("/v1/responses", {"model": "m", "input": "hi", "max_output_tokens": 70}, 70),
            ("/v1/responses", {"model": "m", "input": "hi"}, 16_384),
            ("/v1/embeddings", {"model": "m", "input": ["hi", "there"]}, 0),
            ("/v1/messages/count_tokens", chat(), 0),
        ],
    )
    def test_ceiling(self, path, body, ceiling):
        found = quote(body, path)
        assert (found.model, found.ceiling) == ("m", ceiling)
        assert found.amounts == {"requests": 1, "tokens": found.prompt + ceiling}

    @pytest.mark.parametrize(
        ("char", "tokens"), [("a", 500), ("я", 1000), ("漢", 1500), ("\ud800", 500)]
    )
    def test_the_first_guess_by_script(self, char, tokens):
        assert quote(chat(char * 1000)).prompt == about(tokens, 10)

    def test_tools_count_and_attachments_are_not_text(self):
        tool = {"type": "function", "function": {"name": "f", "description": "d" * 2000}}
        assert quote(chat(tools=[tool])).prompt == about(1040, 20)
        data = base64.b64encode(random.Random(0).randbytes(10**6)).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
            {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
            {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}},
        ]
        assert quote(chat(parts), attachment_tokens=100).prompt == about(300, 30)

    def test_a_tokenizer_replaces_the_guess(self):
        assert quote(chat("word " * 500), tokenizer=lambda text: len(text.split())).prompt == about(
            500, 5
        )

    def test_a_pessimistic_guess_alone_is_no_refusal(self):
        assert quote(chat("a" * 200_000, max_tokens=100)).amounts["tokens"] == 60_000

    def test_never_fits_says_what_to_do(self):
        with pytest.raises(NeverFits) as caught:
            quote(chat(), tokenizer=lambda _: 53_616)
        assert str(caught.value) == (
            "needs 70,000 tokens (53,616 prompt + 16,384 default max_tokens) but userbot allows "
            "60,000 per 60 s. Set max_tokens to 6,384 or less. Not sent."
        )

    @given(
        st.recursive(
            st.none() | st.floats() | st.text(),
            lambda v: (
                st.lists(v)
                | st.dictionaries(
                    st.sampled_from(
                        ["type", "data", "n", "max_tokens", "model", "tools", "messages"]
                    ),
                    v,
                )
            ),
        )
    )
    def test_any_json_body_has_a_price(self, body):
        with suppress(NeverFits):
            assert 0 <= quote(body).amounts["tokens"] <= 60_000


@given(st.lists(st.integers(0, len(EVENTS)), max_size=8), st.integers(0, 70_000))
def test_usage_is_found_however_the_chunks_fall(cuts, padding):
    reader, edges = UsageReader(), [0, *sorted(cuts), len(EVENTS)]
    reader.feed(b":" * max(padding, 65_536 - padding % 300) + b"\n")
    for begin, end in pairwise(edges):
        reader.feed(EVENTS[begin:end])
    assert reader.result(False) == (Usage(10, 32, 42), True)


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
            await ask(api, "a" * 3000, max_tokens=5)
            estimate = api.quote("POST", CHAT, json=chat("b" * 9000)).prompt
            assert 9000 / chars_per_token <= estimate <= 1.1 * 9000 / chars_per_token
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

    @pytest.mark.parametrize(("reports", "estimate"), [([20_000], 30), ([2000, 2000], 2000)])
    async def test_tokens_that_the_server_adds_are_expected_only_if_they_recur(
        self, reports, estimate
    ):
        async with (
            serve(lambda _, n: reply(200, {"usage": {"prompt_tokens": reports[n]}})) as server,
            session(providers.userbot(), server) as api,
        ):
            for _ in reports:
                await ask(api, max_tokens=5)
            assert api.quote("POST", CHAT, json=chat()).prompt == about(estimate, 15)

    @pytest.mark.parametrize(("restamp", "left"), [(False, 0), (True, 12)])
    async def test_where_a_generation_calls_window_begins(self, restamp, left):
        async with (
            Userbot(generation=lambda _: 20, answer=lambda _: 10) as server,
            session(providers.userbot(restamp=restamp), server) as api,
        ):
            await ask(api, max_tokens=50)
            await asyncio.sleep(41)
            assert await used(api) == left


@virtual
class TestSending:
    @pytest.mark.parametrize("fields", [{"max_tokens": 1024}, {"max_tokens": 1024, **STREAM}, {}])
    async def test_many_callers_fill_the_quota_with_no_429(self, fields):
        async with (
            Userbot(latency=(0.01, 0.3)) as server,
            session(providers.userbot(), server) as api,
        ):
            bodies = (
                chat(f"{i} " + "word " * 200, **fields) for i in range(400 if fields else 150)
            )
            await asyncio.gather(*(call(api, "POST", CHAT, json=body) for body in bodies))
        assert set(server.statuses) == {200}
        first = sum(c.tokens for c in server.log if c.at < 60)
        assert first > (0.95 * 60_000 if fields else 20_000)

    @pytest.mark.parametrize(
        "body", [chat("a", tools=[{}] * 129), chat([{"type": "image", "data": "a" * 30_000_001}])]
    )
    async def test_what_the_server_would_refuse_spends_nothing(self, body):
        async with Userbot() as server, session(providers.userbot(), server) as api:
            with pytest.raises(NeverFits, match=r"128|30,000,000"):
                await api.post(CHAT, json=body)
            assert (server.log, await used(api, "requests")) == ([], 0)

    async def test_a_request_keeps_its_place_until_a_window_after_its_reply(self):
        async def slow(request, n):
            await asyncio.sleep(7)
            return reply()

        async with serve(slow) as server, session(Provider("acme", Rate(1)), server) as api:
            await asyncio.gather(call(api), call(api))
        assert server.seen[1].at == about(67)

    async def test_queue_time_is_not_http_time(self):
        async with (
            serve(lambda *_: reply()) as server,
            session(Provider("acme", Rate(1, per=5)), server) as api,
        ):
            timeout = aiohttp.ClientTimeout(total=0.3)
            assert [await call(api, timeout=timeout) for _ in range(2)] == [200, 200]
        assert now() >= 5

    async def test_long_answers_outlast_the_default_timeout_and_leave_together(self):
        async with (
            Userbot(generation=lambda _: 400) as server,
            session(providers.userbot(), server) as api,
        ):
            await asyncio.gather(*(ask(api, max_tokens=5) for _ in range(150)))
        assert (server.statuses[200], server.log[-1].at) == (150, about(0))

    async def test_sessions_share_a_budget_and_hold_it_against_their_own_limits(self):
        async with serve(lambda *_: reply()) as server:
            for limit in (2, 3, 3, 3):
                async with Session(
                    Provider(f"shared {id(server)}", Rate(limit)), server.url
                ) as api:
                    await call(api)
        assert [seen.at for seen in server.seen] == [0, 0, 0, about(60)]

    async def test_userbot_keys_share_a_budget_but_accounts_and_models_do_not(self):
        async with (
            serve(lambda *_: reply()) as server,
            session(providers.userbot(requests=1), server) as api,
        ):
            for model, whose in [
                ("a", {}),
                ("b", {}),
                ("a", {"account": "x"}),
                ("a", {"api_key": "k2"}),
            ]:
                await call(api, "POST", CHAT, json=chat(model=model, max_tokens=1), **whose)
        assert [seen.at for seen in server.seen] == [0, 0, 0, about(60.6)]
        assert server.seen[-1].headers["Authorization"] == "Bearer k2"

    async def test_the_callers_client_keeps_its_settings_and_stays_open(self):
        async def sign(request, handler):
            request.headers["X-Signed"] = "yes"
            return await handler(request)

        async with (
            serve(lambda _, n: reply([503, 404][n])) as server,
            aiohttp.ClientSession(middlewares=[sign], raise_for_status=True) as http,
        ):
            async with Session(
                Provider("acme"), f"{server.url}/api/?v=1", api_key=KEY, http=http
            ) as api:
                with pytest.raises(aiohttp.ClientResponseError, match="404") as caught:
                    await api.get("/a b", params={"q": "x&y"})
            assert not http.closed
        assert (server.seen[1].path, server.seen[1].headers["X-Signed"]) == (
            "/api/a%20b?v=1&q=x%26y",
            "yes",
        )
        assert KEY not in f"{caught.value!r} {api!r}"

    async def test_redirect_hops_pass_the_gate(self):
        def handler(request, n):
            return reply() if n == 2 else reply([307, 303][n], Location=f"/{n}")

        async with serve(handler) as server, session(Provider("acme", Rate(2)), server) as api:
            response = await api.post("/start", data=b"body")
        hops = [(seen.method, seen.body, seen.at) for seen in server.seen]
        assert hops == [("POST", b"body", 0), ("POST", b"body", 0), ("GET", b"", about(60))]
        assert [hop.status for hop in response.history] == [307, 303]

    @pytest.mark.parametrize("auth", [providers.Auth(), providers.Auth("X-Token", "")])
    @pytest.mark.parametrize("in_defaults", [False, True])
    async def test_the_key_never_goes_to_another_origin(self, auth, in_defaults):
        options = (
            {"api_key": None, "headers": {auth.header: auth.prefix + KEY}} if in_defaults else {}
        )
        async with (
            serve(lambda *_: reply()) as other,
            serve(lambda *_: reply(302, Location=other.url)) as server,
            session(Provider("acme", auth=auth), server, **options) as api,
        ):
            assert [await call(api), await call(api, path=other.url)] == [200, 200]
        assert server.seen[0].headers[auth.header] == auth.prefix + KEY
        assert [KEY in str(seen.headers) for seen in other.seen] == [False, False]

    async def test_another_origins_credentials_follow_it_but_do_not_come_to_ours(self):
        async with (
            serve(lambda *_: reply()) as server,
            serve(lambda _, n: reply(302, Location=server.url if n else "/next")) as other,
            session(Provider("acme"), server) as api,
        ):
            await call(api, path=other.url, headers={"Authorization": "theirs"})
        assert [seen.headers.get("Authorization") for seen in other.seen + server.seen] == [
            "theirs",
            "theirs",
            None,
        ]

    async def test_the_clients_basic_auth_stays_with_our_origin(self, recwarn):
        async with (
            serve(lambda *_: reply()) as other,
            serve(lambda *_: reply(302, Location=other.url)) as server,
            session(
                Provider("acme"), server, api_key=None, auth=aiohttp.BasicAuth("u", "p")
            ) as api,
        ):
            await call(api), await call(api, path=other.url)
        assert ["Authorization" in seen.headers for seen in server.seen + other.seen] == [
            True,
            False,
            False,
        ]

    async def test_a_large_error_body_comes_at_once_and_whole(self):
        async with (
            serve(lambda *_: reply(404, "x" * 2_000_000)) as server,
            session(Provider("acme"), server) as api,
        ):
            async with api.get("/") as response:
                assert (len(await response.json()), now()) == (2_000_000, 0)

    async def test_closing_turns_away_its_own_waiters_only(self):
        store, provider = MemoryStore(), Provider("acme", Rate(1))
        async with (
            serve(lambda *_: reply()) as server,
            session(provider, server, store=store) as stays,
        ):
            async with session(provider, server, store=store) as api:
                await call(api)
                closed, kept = await start(call(api)), await start(call(stays))
            with pytest.raises(RuntimeError, match="closed"):
                await closed
            assert (now(), await kept, now()) == (0, 200, about(60))

    async def test_mistakes_cost_nothing(self):
        async def check(response):
            raise LookupError

        async with (
            serve(streamer([b"a"] * 9)) as server,
            session(Provider("acme", Slots(1)), server) as api,
        ):
            with pytest.raises(TypeError, match="max_wiat"):
                await api.get("/", max_wiat=1)
            with pytest.raises(LookupError):
                await api.get("/", raise_for_status=check)
            assert (len(server.seen), await used(api, "requests")) == (1, 0)

    async def test_a_redirect_loop_ends(self):
        async with (
            serve(lambda *_: reply(302, Location="/")) as server,
            session(Provider("acme"), server) as api,
        ):
            with pytest.raises(aiohttp.TooManyRedirects):
                await call(api)
        assert len(server.seen) == 10

    async def test_aiohttps_silent_resend_is_counted(self):
        async with (
            serve(lambda request, n: reply() if n else hang_up(request)) as server,
            session(Provider("acme", Rate(10)), server) as api,
        ):
            await call(api)
            assert (len(server.seen), await used(api, "requests"), now()) == (2, 2, 0)

    @pytest.mark.parametrize("seed", range(3))
    async def test_cancelling_at_any_moment_leaks_nothing(self, seed):
        provider = Provider("acme", Rate(20, per=5), Slots(3))
        draw = random.Random(seed)

        async def flaky(request, n):
            await asyncio.sleep(draw.random())
            return (
                reply(draw.choice([429, 503]))
                if n % 7 == 0
                else await streamer([b"a"] * 3, 0.2)(request, n)
            )

        async def impatient():
            with anyio.move_on_after(draw.uniform(0, 30)):
                await call(api)

        async with serve(flaky) as server, session(provider, server) as api:
            await asyncio.gather(*(impatient() for _ in range(100)), return_exceptions=True)
            await asyncio.sleep(6)
            assert [row for row in (await api.status()).limits if row.used or row.waiting] == []
            assert busiest([seen.at for seen in server.seen], 5) <= 20

    async def test_a_failing_in_flight_hook_sends_and_spends_nothing(self):
        async with (
            serve(lambda *_: reply()) as server,
            session(Provider("acme", Rate(1), Slots(1)), server) as api,
        ):
            with pytest.raises(ZeroDivisionError):
                await call(api, in_flight=lambda _: 1 / 0)
            assert await (await start(call(api, max_wait=0))) == 200
        assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"base_url": "example"}, "base_url"),
        ({"api_key": "key\n"}, "api_key"),
        ({"apikey": "k"}, "apikey"),
        ({"retry": 3}, "retry"),
        ({"provider": providers.userbot}, "provider"),
    ],
)
def test_bad_session_arguments_fail_by_name(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        Session(**{"provider": providers.userbot(), "base_url": "http://127.0.0.1", **options})
