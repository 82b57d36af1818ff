"""One suite for all three stores, in real time, as shared stores keep their own clock."""

import asyncio

import pytest
from support import KEY, admit, ask, busiest, call, now, reply, serve, session, start, used

from aiosluice import Limiter, NeverFits, Provider, Rate, Slots, WaitTooLong, providers
from aiosluice.testing import Samsa, Userbot, UserbotPlatform

POLL = "/v1/jobs/{id}"


@pytest.fixture
async def pair(worker):
    """Two limiters on one budget, as two processes would have them."""
    made = []

    def make(*limits, name="budget", **options):
        made.extend(Limiter(*limits, store=worker(), name=name, **options) for _ in range(2))
        return made[-2:]

    yield make
    for limiter in made:
        await limiter.aclose()


async def fits(limiter, **cost):
    try:
        await admit(limiter, max_wait=0, **cost)
    except WaitTooLong:
        return False
    return True


async def test_a_window_is_shared_and_exact(pair):
    a, b = pair(Rate(10, per=0.4))
    began = now()
    await asyncio.gather(*(admit(limiter) for limiter in (a, b) for _ in range(15)))
    assert now() - began >= 0.8


async def test_a_burst_takes_exactly_the_limit_in_order(pair):
    a, b = pair(Rate(300))
    assert await asyncio.gather(*(fits(a) for _ in range(400))) == [True] * 300 + [False] * 100
    with pytest.raises(WaitTooLong) as caught:
        await admit(b, max_wait=30)
    assert 50 < caught.value.retry_after <= 60.6


async def test_all_or_nothing(pair):
    a, b = pair(Rate(5), Rate(100, unit="tokens"), Slots(5))
    assert [await fits(a, tokens=n) for n in (60, 60, 40)] == [True, False, True]
    await a.aclose()
    assert sorted(row.used for row in (await b.status()).limits) == [0, 2, 100]
    with pytest.raises(NeverFits):
        await admit(b, tokens=101)


async def test_settlements_are_shared(pair):
    a, b = pair(Rate(1000, unit="tokens"))
    async with a.reserve(tokens=900) as permit:
        waiter = await start(admit(b, tokens=800, max_wait=20))
        await asyncio.sleep(0.1)
        assert not waiter.done()
        permit.settle(tokens=100)
        await waiter
        await b.aclose()
        permit.settle(tokens=700)
        (row,) = (await a.status()).limits
        assert (row.used, row.settled >= 1400 or row.reserved == 900) == (1500, True)


async def test_slots_are_shared_and_cancellation_leaks_none(pair):
    a, b = pair(Slots(2), Rate(1000))
    for spins in range(25):
        tasks = [asyncio.create_task(admit(limiter, hold=9)) for limiter in (a, b, a, b)]
        for _ in range(spins):
            await asyncio.sleep(0 if spins < 15 else 0.0005)
        [task.cancel() for task in tasks]
        await asyncio.gather(*tasks, return_exceptions=True)
    async with a.reserve(max_wait=5), b.reserve(max_wait=5):
        assert not await fits(a)


async def test_a_blocked_key_holds_up_no_other(pair):
    a, _ = pair(Rate(1))
    await admit(a, key="x")
    parked = [await start(admit(a, key="x")) for _ in range(300)]
    await asyncio.wait_for(admit(a, key="y"), 10)
    assert (await a.status()).waiting == 300
    [task.cancel() for task in parked]


async def test_a_large_call_does_not_starve_behind_another_processs_small_ones(pair):
    a, b = pair(Rate(100, per=0.4, unit="tokens"))

    async def trickle():
        while True:
            await admit(a, tokens=4)
            await asyncio.sleep(0.01)

    task = await start(trickle())
    await asyncio.sleep(0.4)
    assert await asyncio.wait_for(admit(b, tokens=90), 10)
    task.cancel()


async def test_headroom_holds_in_every_process(pair):
    a, b = pair(Rate(1000, unit="tokens"))
    assert sum([await fits(b, tokens=100, background=True, key="k") for _ in range(10)]) == 8
    await admit(a, tokens=450, used=0)
    await a.aclose()
    assert sum([await fits(b, tokens=100, background=True) for _ in range(10)]) == 5


async def test_names_cannot_collide(pair):
    names = [
        ("a:b", "c"),
        ("a", "b:c"),
        ("a", '{b}"'),
        ("a", "'; --"),
        ("a", ""),
        ("a", None),
        ("a", "null"),
        ("a", "\ud800\0"),
    ]
    for name, model in names:
        limiter, _ = pair(Rate(1), name=name)
        assert [await fits(limiter, model=model) for _ in range(2)] == [True, False]


async def test_a_pause_is_shared(worker):
    provider = Provider("acme", Rate(100))
    async with (
        serve(lambda _, n: reply() if n else reply(429, Retry_After=0.5)) as server,
        session(provider, server, store=worker()) as a,
        session(provider, server, store=worker()) as b,
    ):
        with pytest.raises(WaitTooLong):
            await call(a, max_wait=0)
        await asyncio.gather(*(call(b) for _ in range(5)))
    assert server.seen[1].at - server.seen[0].at >= 0.5


async def test_learned_limits_are_shared(worker):
    provider = providers.samsa(per=30)
    async with Samsa(9, per=30) as server:
        server.spend(requests=3)
        for _ in range(6):
            async with session(provider, server, store=worker()) as api:
                await call(api)
        async with session(provider, server, store=worker()) as api:
            with pytest.raises(WaitTooLong, match="server"):
                await call(api, max_wait=5)
            assert "6 of 9 requests per 30 s; the server leaves us 6" in str(await api.status())


async def test_one_call_goes_to_look_for_all_processes(worker):
    provider = providers.userbot_platform()
    async with (
        UserbotPlatform(12, per=1, latency=(0, 0.02)) as server,
        session(provider, server, store=worker()) as a,
        session(provider, server, store=worker()) as b,
    ):
        await asyncio.gather(*(call(api) for api in (a, b) for _ in range(10)))
    assert server.statuses == {200: 20}


async def test_a_429_shrinks_everyones_share(worker):
    provider = providers.userbot(tokens=1000)
    async with Userbot(answer=lambda _: 400, generation=lambda _: 0) as server:
        async with session(provider, server, store=worker()) as api:
            await ask(api, max_tokens=400)
            server.script(429)
            with pytest.raises(WaitTooLong):
                await call(
                    api,
                    "POST",
                    "/v1/chat/completions",
                    json={"model": "m", "max_tokens": 200},
                    max_wait=0,
                )
        async with session(provider, server, store=worker()) as api:
            (row,) = [row for row in (await api.status()).limits if row.unit == "tokens"]
    assert (row.used, row.allowed) == (402, 492)


async def test_userbot_from_two_processes(worker):
    provider = providers.userbot(tokens=6000, per=0.6)
    async with (
        Userbot(tokens=6000, per=0.6) as server,
        session(provider, server, store=worker(), margin=0.3) as a,
        session(provider, server, store=worker(), margin=0.3) as b,
    ):
        await asyncio.gather(
            *(ask(api, f"{i} " * 100, max_tokens=300) for api in (a, b) for i in range(25))
        )
    assert server.statuses == {200: 50}
    assert busiest([c.at for c in server.log], 0.6) > 15


async def test_job_slots_are_shared_and_a_webhook_may_land_anywhere(worker):
    provider = providers.samsa(jobs=1, webhook=True)
    async with (
        Samsa(jobs=1, duration=lambda _: 0.1) as server,
        session(provider, server, store=worker()) as a,
    ):
        job = await a.submit("/v1/jobs", json={}, poll=POLL)
        async with session(provider, server, store=worker()) as b:
            with pytest.raises(WaitTooLong):
                await b.submit("/v1/jobs", json={}, poll=POLL, max_wait=0.15)
            await b.job_ended(job.id)
            assert await used(b, "jobs") == 0
        assert (await asyncio.wait_for(job.result(), 10))["status"] == "completed"


async def test_a_jobs_slot_outlasts_its_worker_and_is_taken_over(worker):
    provider = providers.samsa(jobs=1)
    async with Samsa(jobs=1, duration=lambda _: 0.2) as server:
        for _ in range(2):
            async with session(provider, server, store=worker(lease=0.2)) as api:
                await asyncio.wait_for(api.submit("/v1/jobs", json={}, poll=POLL), 10)
            await asyncio.sleep(0.3)
    assert [c.method for c in server.log] == ["POST", "GET", "POST"]
    assert server.log[1].key == KEY


async def test_any_text_can_be_a_job_id(worker):
    async with Samsa() as server, session(providers.samsa(), server, store=worker()) as api:
        await api.job_ended("\ud800\0:{}")
        assert await call(api, max_wait=3) == 200


async def test_a_thousand_blocked_keys_do_not_crowd_out_a_free_one(pair):
    limiter, _ = pair(Rate(1, per=600))
    await asyncio.gather(*(admit(limiter, key=str(key)) for key in range(1500)))
    parked = [asyncio.create_task(admit(limiter, key=str(key))) for key in range(1500)]
    await asyncio.sleep(0.3)
    assert await asyncio.wait_for(admit(limiter, key="free"), 10)
    [task.cancel() for task in parked]
