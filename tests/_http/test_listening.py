"""What the server's headers do to the gate."""

import asyncio
from collections import Counter

import pytest
from support import CHAT, about, ask, call, chat, hang_up, now, reply, serve, session, used, virtual

from aiosluice import NeverFits, Provider, Rate, WaitTooLong, providers
from aiosluice.testing import BackResto, Samsa, UserbotPlatform

pytestmark = virtual


def budget(remaining, reset, limit=100):
    return reply(x_ratelimit_limit=limit, x_ratelimit_remaining=remaining, x_ratelimit_reset=reset)


async def many(api, count, **options):
    assert set(await asyncio.gather(*(call(api, **options) for _ in range(count)))) == {200}


def by_window(server, per=60):
    return list(Counter(int(c.at // per) for c in server.log if c.status == 200).values())


@pytest.mark.parametrize("per", [10, 60, 600])
@pytest.mark.parametrize("latency", [0, (0.01, 0.4)])
async def test_an_unpublished_limit_is_learned_whatever_its_period(per, latency):
    async with (
        UserbotPlatform(50, per, latency=latency) as server,
        session(providers.userbot_platform(), server) as api,
    ):
        await many(api, 150)
    assert (server.statuses, by_window(server, per)) == ({200: 150}, [50, 50, 50])


async def test_a_sliding_limit_is_learned_from_headers_alone():
    async with Samsa(latency=(0.01, 0.2)) as server, session(Provider("acme"), server) as api:
        await many(api, 180)
    assert server.statuses == {200: 180}
    assert now() < 130


async def test_backresto_is_filled_by_our_count_alone():
    async with (
        BackResto(latency=(0.01, 2)) as server,
        session(providers.backresto(), server) as api,
    ):
        with pytest.raises(NeverFits, match="limit=100"):
            await api.get("/v1/records", params={"limit": 101})
        await many(api, 700, params={"limit": 100})
    assert (server.statuses, by_window(server)) == ({200: 700}, [300, 300, 100])


@pytest.mark.parametrize(
    ("first", "done_by"),
    [
        (lambda _: reply(), 0.6),
        (lambda _: reply(404), 1.6),
        (lambda _: reply(500), 1.6),
        (hang_up, 1.6),
        (None, 2.6),
    ],
)
async def test_whatever_comes_of_the_first_call_the_rest_follow_by_doubling(first, done_by):
    async def handler(request, n):
        await asyncio.sleep(0.1 if n or first else 200)
        return first(request) if first and not n else reply()

    async with serve(handler) as server, session(Provider("acme"), server) as api:
        await asyncio.gather(*(call(api, "POST") for _ in range(30)), return_exceptions=True)
    assert server.seen[1].at >= 0.1
    waves = list(Counter(round(seen.at, 2) for seen in server.seen).values())
    assert [size for size in waves if size > 1][:3] == [2, 4, 8]
    assert (len(server.seen), server.seen[-1].at <= done_by) == (30, True)


@pytest.mark.parametrize("simulator", [Samsa, UserbotPlatform])
async def test_remaining_makes_room_for_another_spender_until_it_stops(simulator):
    provider = providers.samsa() if simulator is Samsa else providers.userbot_platform()
    async with simulator(60, latency=(0.01, 0.2)) as server, session(provider, server) as api:
        server.spend(requests=45)
        await call(api)
        await many(api, 74)
    assert (server.statuses, by_window(server)) == ({200: 75}, [15, 60])


async def test_a_late_reply_does_not_undo_a_newer_one():
    async def handler(request, n):
        await asyncio.sleep(2 if n == 0 else 1)
        return budget([50, 0, 99][min(n, 2)], 30)

    async with serve(handler) as server, session(Provider("acme", Rate(100)), server) as api:
        await many(api, 2)
        await many(api, 5)
    assert [seen.at for seen in server.seen[2:]] == [about(t) for t in (31, 32, 32, 32, 32)]


@pytest.mark.parametrize(
    ("ours", "theirs", "sent"), [(None, 90, 90), (None, 20, 20), (30, 90, 30), (30, 20, 20)]
)
async def test_an_announced_limit_replaces_a_default_but_never_raises_the_users(ours, theirs, sent):
    async with Samsa(theirs) as server, session(providers.samsa(requests=ours), server) as api:
        await call(api)
        await many(api, 100)
    assert (server.statuses[429], by_window(server)[0]) == (0, sent)


async def test_a_limit_announced_for_another_period_is_not_taken_for_ours():
    async with (
        UserbotPlatform(5, per=1) as server,
        session(Provider("acme", Rate(300)), server) as api,
    ):
        for _ in range(50):
            await call(api)
    assert server.statuses == {200: 50}
    assert now() < 20


async def test_a_reset_hours_away_is_an_error():
    async with (
        serve(lambda *_: budget(0, 7200)) as server,
        session(Provider("acme"), server) as api,
    ):
        results = await asyncio.gather(*(call(api) for _ in range(3)), return_exceptions=True)
    assert [type(result) for result in results] == [int, WaitTooLong, WaitTooLong]
    assert (now(), results[1].retry_after) == (0, 7200)


async def test_a_403_with_nothing_remaining_waits_for_the_reset():
    def handler(request, n):
        return reply() if n else reply(403, x_ratelimit_remaining=0, x_ratelimit_reset=40)

    async with serve(handler) as server, session(Provider("acme"), server) as api:
        assert (await call(api), now()) == (200, about(40))


def openai_reply(status=200, remaining=1000, reset="0s"):
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}}
    return reply(
        status,
        usage,
        x_ratelimit_limit_requests=500,
        x_ratelimit_remaining_requests=499,
        x_ratelimit_reset_requests="120ms",
        x_ratelimit_limit_tokens=1000,
        x_ratelimit_remaining_tokens=remaining,
        x_ratelimit_reset_tokens=reset,
    )


async def test_openais_limits_are_learned_and_nothing_is_refunded():
    async def handler(request, n):
        await asyncio.sleep(5 if n else 0.5)
        return openai_reply()

    async with serve(handler) as server, session(providers.openai(), server) as api:
        await asyncio.gather(*(ask(api, max_tokens=250) for _ in range(5)))
        assert [seen.at for seen in server.seen] == [about(t) for t in (0, 0.5, 0.5, 0.5, 60.6)]
        with pytest.raises(NeverFits, match="Set max_tokens to 1,000 or less"):
            await ask(api, max_tokens=1001)
        assert await call(api, "POST", CHAT, json=chat("漢" * 1000, max_tokens=1)) == 200


async def test_openais_reset_is_no_retry_delay():
    async with (
        serve(lambda _, n: openai_reply() if n else openai_reply(429, 0, "6m0s")) as server,
        session(providers.openai(), server) as api,
    ):
        await ask(api, max_tokens=5)
    assert now() < 3  # the call's own share has refilled by then


async def test_anthropic_is_charged_for_uncached_input_and_real_output():
    usage = {
        "input_tokens": 10,
        "cache_creation_input_tokens": 5,
        "cache_read_input_tokens": 900,
        "output_tokens": 70,
    }
    provider = providers.anthropic(50, 1000, output_tokens=100)
    async with (
        serve(lambda *_: reply(200, {"usage": usage})) as server,
        session(provider, server) as api,
    ):
        await call(api, "POST", "/v1/messages", json=chat(max_tokens=64_000))
        assert (await used(api), await used(api, "output_tokens")) == (15, 70)
    assert "x-api-key" in server.seen[0].headers


async def test_a_provider_can_price_its_own_units():
    provider = Provider(
        "acme",
        Rate(10, unit="points"),
        cost=lambda request: {"points": 1 if request.method == "GET" else 5},
    )
    assert "Rate(limit=10" in repr(provider)
    async with serve(lambda *_: reply()) as server, session(provider, server) as api:
        await call(api), await call(api, "POST"), await call(api, cost={"points": 3})
        assert await used(api, "points") == 9
