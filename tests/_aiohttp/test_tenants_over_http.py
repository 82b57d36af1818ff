"""Tenants, a user's own limits and `call_options`, through sessions and the transport."""

import asyncio
from dataclasses import replace

import httpx2
import openai
import pytest
from support import CHAT, about, ask, call, chat, now, reply, serve, session, start, used, virtual

from aiosluice import (
    MemoryStore,
    NeverFits,
    Provider,
    Rate,
    Session,
    Slots,
    WaitTooLong,
    call_options,
    providers,
)
from aiosluice.httpx2 import Transport
from aiosluice.testing import Samsa, Userbot

pytestmark = virtual
BODY = chat("lorem " * 200, max_tokens=500)
EACH = Rate(1000, scope=("tenant",))


async def by_tenant(gate):
    rows = (await gate.status()).limits
    return {r.scope.removeprefix("tenant="): r.used for r in rows if r.scope.startswith("tenant=")}


async def test_others_hardly_wait_beside_a_flood():
    waits = []
    async with Userbot() as server, session(providers.userbot(), server) as api:
        await api.fetch(CHAT, json=BODY, tenant="t0")
        flood = asyncio.gather(*(api.fetch(CHAT, json=BODY, tenant="flood") for _ in range(600)))
        for number in range(20):
            await asyncio.sleep(9)
            began = now()
            await api.fetch(
                CHAT, json=BODY, tenant=f"t{number % 3}", in_flight=lambda _: waits.append(now())
            )
            waits[-1] -= began
        await flood
    assert sorted(waits)[10] < 0.5 and sorted(waits)[18] < 5
    assert set(server.statuses) == {200}


async def test_others_hardly_wait_beside_a_long_embed():
    waits = []
    async with (
        Userbot(tokens=6000) as server,
        session(providers.userbot(tokens=6000), server) as api,
    ):
        await api.embed("first", model="e", tenant="other")
        texts = [f"text {number} " * 10 for number in range(1500)]
        flood = await start(api.embed(texts, model="e", tenant="flood"))
        await asyncio.sleep(65)
        for number in range(20):
            await asyncio.sleep(7)
            began = now()
            await api.embed(f"question {number}", model="e", tenant="other")
            waits.append(now() - began)
        assert not flood.done() and len(await flood) == 1500
    assert max(waits) < 1


async def test_a_tenant_at_its_cap_does_not_hold_up_the_polls_that_free_job_slots():
    async def job(tenant):
        await (await api.submit("/v1/jobs", json={}, poll="/v1/jobs/{id}", tenant=tenant)).result()

    cap = Rate(1, per=3600, scope=("tenant",))
    async with Samsa() as server, session(providers.samsa(), server, limits=[cap]) as api:
        await asyncio.gather(*(job(f"t{number}") for number in range(10)))
        assert await by_tenant(api) == {f"t{number}": 1 for number in range(10)}
    assert now() < 70


async def test_the_tenants_name_is_never_sent():
    async with serve(lambda request, n: reply()) as server:
        async with session(providers.userbot(), server, limits=[EACH]) as api:
            await api.fetch(CHAT, json=BODY, tenant="acme")
            assert await by_tenant(api) == {"acme": 1}
    assert "acme" not in repr(server.seen)


async def test_a_cap_in_dollars_is_settled_from_usage():
    def settle(usage, model):
        return {"tokens": usage.total, "dollars": usage.total / 1000}

    userbot = providers.userbot()
    priced = replace(userbot, tokens=replace(userbot.tokens, settle=settle))
    cap = Rate(1, per=86_400, unit="dollars", scope=("tenant",), default=0.5)
    async with (
        Userbot(answer=lambda _: 100) as server,
        session(priced, server, limits=[cap]) as api,
    ):
        for _ in range(2):
            await api.fetch(CHAT, json=BODY, tenant="a")
        with pytest.raises(WaitTooLong, match="1 dollars per 86,400 s for each tenant"):
            await api.fetch(CHAT, json=BODY, tenant="a", max_wait=60)
        await api.fetch(CHAT, json=BODY, tenant="b")
        assert await by_tenant(api) == pytest.approx({"a": 0.8, "b": 0.4})


async def test_a_call_over_its_tenants_cap_never_fits():
    cap = Rate(600, per=3600, unit="tokens", scope=("tenant",))
    async with Userbot() as server, session(providers.userbot(), server, limits=[cap]) as api:
        with pytest.raises(
            NeverFits, match="your own limit allows 600 per 3,600 s for each tenant"
        ):
            await api.fetch(CHAT, json=chat(max_tokens=900), tenant="a")
    assert not server.log


async def test_what_the_server_says_is_not_taken_for_a_tenants_cap():
    def nothing_remains(request, n):
        return reply(x_ratelimit_limit=1000, x_ratelimit_remaining=0, x_ratelimit_reset=30)

    async with serve(nothing_remains) as server:
        async with session(Provider("acme"), server, limits=[EACH]) as api:
            await call(api, tenant="a")
            await call(api, tenant="b")
    assert server.seen[1].at >= 29


async def test_call_options_come_between_a_calls_keywords_and_its_sessions():
    async with Userbot() as server, session(providers.userbot(), server, limits=[EACH]) as api:
        with call_options(tenant="a", max_wait=5):
            pending = api.post(CHAT, json=BODY)
            await api.fetch(CHAT, json=BODY)
            await api.embed("text", model="e")
            await api.fetch(CHAT, json=BODY, tenant="b")
        async with pending:
            await ask(api, max_tokens=9)
        assert await by_tenant(api) == {"a": 3, "b": 1}


async def test_call_options_reach_through_the_openai_sdk():
    cap = Rate(2, scope=("tenant",))
    transport = Transport(providers.userbot(), store=MemoryStore(), limits=[cap], tenant="house")
    async with Userbot() as server, httpx2.AsyncClient(transport=transport) as http:
        sdk = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k", http_client=http)
        with call_options(tenant="a", max_wait=1):
            await asyncio.gather(*(sdk.chat.completions.create(**BODY) for _ in range(2)))
            with pytest.raises(WaitTooLong):
                await sdk.chat.completions.create(**BODY)
            transport.set_limits(replace(cap, limit=3))
            await sdk.chat.completions.create(**BODY)
        await sdk.chat.completions.create(**BODY)
        assert await by_tenant(transport) == {"a": 3, "house": 1}


async def test_a_sessions_waiting_calls_follow_new_limits():
    async with serve(lambda request, n: reply()) as server:
        cap = Rate(3, scope=("tenant",))
        async with session(Provider("acme", Rate(1)), server, limits=[cap]) as api:
            calls = [await start(call(api, tenant="a")) for _ in range(5)]
            await asyncio.sleep(5)
            api.set_limits(provider=Provider("acme", Rate(9)))
            await asyncio.sleep(5)
            api.set_limits()
            await asyncio.gather(*calls)
            assert api.provider.limits == (Rate(9),) and await used(api, "requests") == 5
    assert [each.at for each in server.seen] == [about(at) for at in (0, 5, 5, 10, 10)]


def test_mistakes_are_named():
    url = "http://127.0.0.1"
    with pytest.raises(TypeError, match="must be a list"):
        Session(providers.userbot(), url, limits=EACH)
    with pytest.raises(ValueError, match="job slots"):
        Session(providers.samsa(), url, limits=[Slots(1, "jobs", ("tenant",))])
    with pytest.raises(ValueError, match="another userbot"):
        Session(providers.userbot(), url).set_limits(provider=providers.openai())
