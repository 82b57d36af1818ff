"""Sending through a session."""

import asyncio
import random

import aiohttp
import anyio
import pytest
from support import (
    CHAT,
    KEY,
    STREAM,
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
    streamer,
    used,
    virtual,
)

from aiosluice import MemoryStore, NeverFits, Provider, Rate, Session, Slots, providers
from aiosluice.testing import Userbot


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
