"""`Rate(..., burst=n)`: a limit that refills evenly. Its rules are in `_core/test_meters.py`."""

import asyncio
from itertools import pairwise
from math import inf, nan

import pytest
from support import about, admit, ask, call, now, reply, serve, session, start, used, virtual

from aiosluice import Limiter, NeverFits, Provider, Rate, WaitTooLong, providers
from aiosluice._limiter.alarm import Alarm
from aiosluice.stores._turns import Turns
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore

HOURS = 36_000


def tokens(burst=1000):
    """It refills 100 tokens a second."""
    return Limiter(Rate(6000, unit="tokens", burst=burst), margin=0)


async def backlog(limiter, calls, **cost):
    return await asyncio.gather(*(admit(limiter, **cost) for _ in range(calls)))


@pytest.mark.parametrize(
    ("burst", "error"),
    [(bad, ValueError) for bad in (0, -1, inf, nan)] + [(bad, TypeError) for bad in ("5", True)],
)
def test_a_bad_burst_is_named(burst, error):
    with pytest.raises(error, match="burst"):
        Rate(600, burst=burst)


def test_an_unknown_limit_cannot_refill():
    with pytest.raises(ValueError, match="limit"):
        Rate(inf, burst=1, assumed=True)


@virtual
async def test_a_burst_goes_at_once_and_the_rest_evenly_and_idleness_saves_no_more():
    limiter = Limiter(Rate(600, burst=20))
    for _ in range(2):
        began = now()
        times = [at - began for at in await backlog(limiter, 100)]
        assert times == [0] * 20 + [about(0.06 + turn / 10, 1e-4) for turn in range(1, 81)]
        await asyncio.sleep(100)


@virtual
async def test_a_burst_of_one_leaves_a_margin_in_every_gap():
    times = await backlog(Limiter(Rate(600, burst=1)), 50)
    assert [b - a for a, b in pairwise(times)] == [about(0.103, 1e-4)] * 49


@pytest.fixture
def late_timers(monkeypatch):
    """Every other timer rings 1.5 ms late, and the rest 0.5 ms."""
    move, lateness = Alarm._move, iter([0.0015, 0.0005] * 10_000)
    monkeypatch.setattr(Alarm, "_move", lambda alarm, at: move(alarm, at + next(lateness)))


@virtual
@pytest.mark.parametrize(("rate", "burst"), [(10, 1), (200, 1), (1000, 1), (5000, 1), (5000, 3)])
async def test_late_timers_do_not_lower_the_rate(late_timers, rate, burst):
    times = await backlog(Limiter(Rate(rate, per=1, burst=burst)), 500)
    assert 0.96 < (500 - burst) / (times[-1] - times[0]) / rate <= 1


@virtual
@pytest.mark.parametrize("rate", [10, 50, 100])
async def test_a_late_call_does_not_crowd_the_next_where_timers_can_space_them(late_timers, rate):
    times = await backlog(Limiter(Rate(rate, per=1, burst=1)), 50)
    assert min(b - a for a, b in pairwise(times)) > 1 / rate


@virtual
async def test_a_fast_bucket_that_was_idle_admits_only_its_burst():
    limiter = Limiter(Rate(5000, per=1, burst=2))
    for _ in range(2):
        began = now()
        assert (await backlog(limiter, 10)).count(began) == 2
        await asyncio.sleep(0.1)


@virtual
async def test_a_window_holds_beside_a_bucket():
    times = await backlog(Limiter(Rate(60, burst=2), Rate(4), margin=0), 7)
    assert times == [about(at) for at in (0, 0, 1, 2, 60, 60, 61)]


@virtual
async def test_each_key_has_a_bucket_and_it_outlasts_the_sweep_of_idle_scopes():
    limiter = Limiter(Rate(1, per=500, burst=1), margin=0)
    assert [await admit(limiter, key=key) for key in "ab"] == [0, 0]
    await asyncio.sleep(400)
    assert await admit(limiter, key="a") == about(500)


@virtual
async def test_a_refund_wakes_a_waiter_and_an_excess_is_charged():
    limiter = tokens()
    first = await start(admit(limiter, tokens=1000, hold=1, used=200))
    assert await admit(limiter, tokens=900, used=1400) == about(1)
    assert await admit(limiter, tokens=100) == about(7)
    await first


@virtual
async def test_the_last_settlement_stands():
    limiter = tokens()
    async with limiter.reserve(tokens=500) as permit:
        for amount in (900, 100, 700, 700):
            permit.settle(tokens=amount)
            assert await used(limiter) == amount


@virtual
async def test_small_calls_do_not_pass_a_large_one():
    limiter = tokens()
    times = await asyncio.gather(*(admit(limiter, tokens=n) for n in (600, 1000, 100)))
    assert times == [0, about(6), about(7)]


@virtual
async def test_a_cancelled_waiter_leaves_its_turn_to_the_next():
    limiter = Limiter(Rate(60, burst=1), margin=0)
    calls = [await start(admit(limiter)) for _ in range(3)]
    await asyncio.sleep(0.5)
    calls[1].cancel()
    assert await calls[2] == about(1)


@virtual
async def test_the_background_yields_its_turns_and_gets_the_whole_rate_when_alone():
    limiter = Limiter(Rate(60, burst=5), margin=0)
    background = await start(backlog(limiter, 10, background=True))
    await asyncio.sleep(2.5)
    assert await backlog(limiter, 2) == [2.5, about(3)]
    assert (await background)[-1] == about(8)


@virtual
async def test_a_wait_that_is_sure_to_be_too_long_fails_at_once():
    limiter = Limiter(Rate(60, burst=1), margin=0)
    queued = await start(backlog(limiter, 10))
    await asyncio.sleep(0.5)
    with pytest.raises(WaitTooLong) as caught:
        await admit(limiter, max_wait=5)
    assert (now(), caught.value.retry_after) == (0.5, about(9.5))
    await queued


@virtual
async def test_status_shows_what_has_yet_to_refill_and_who_waits():
    limiter = Limiter(Rate(60, burst=5), margin=0)
    assert "60 requests per 60 s, 5 at once" in repr(limiter)
    assert "60 requests per 60 s, 0 yet to refill" in str(await limiter.status())
    queued = await start(backlog(limiter, 15))
    await asyncio.sleep(0.25)
    assert "4.75 yet to refill; 10 waiting on our count, about 10 s" in str(await limiter.status())
    await queued


@virtual
async def test_a_session_settles_a_bucket_of_tokens():
    rate, usage = Rate(6000, unit="tokens", burst=1000), {"usage": {"total_tokens": 40}}
    async with (
        serve(lambda *_: reply(200, usage)) as server,
        session(Provider("acme", rate, tokens=providers.Tokens()), server) as api,
    ):
        await ask(api, max_tokens=900)
        assert await used(api) == 40
        with pytest.raises(NeverFits, match="allows 1,000 at a time"):
            await ask(api, max_tokens=2000)


async def arrivals(way, thinking):
    """When 100 calls with `burst=1` reach a server. Both delays go by the call's number."""
    times = []

    async def handler(request, n):
        await asyncio.sleep(way(n))
        times.append(now())
        await asyncio.sleep(thinking(n))
        return reply()

    provider = Provider("acme", Rate(600, burst=1))
    async with serve(handler) as server, session(provider, server) as api:
        await asyncio.gather(*(call(api) for _ in range(100)))
    return [b - a for a, b in pairwise(times)]


@virtual
async def test_a_call_that_was_delayed_on_its_way_puts_off_the_next():
    gaps = await arrivals(lambda n: 0.001 if n % 20 else 0.02, lambda n: 0.002)
    assert (min(gaps) > 0.1, sum(gaps) / len(gaps) < 0.105) == (True, True)


@virtual
@pytest.mark.parametrize("longest", [0.045, 3])
async def test_replies_that_often_vary_do_not_lower_the_rate(longest):
    gaps = await arrivals(lambda n: 0, lambda n: longest * (n % 7) / 6)
    assert sum(gaps) / len(gaps) < 0.104


@pytest.mark.parametrize(
    ("rate", "taken", "due", "goes"),
    [
        (Rate(600, burst=1), 0, 0.103, 0.103),
        (Rate(600, burst=1), 0.02, 0.103, 0.12),
        (Rate(600, burst=1), 0.1, 0.103, 0.153),
        (Rate(600, burst=2), 0.02, 0.103, 0.103),
        (Rate(1000, per=1, burst=1), 0.001, 0.001, 0.001),
    ],
)
@virtual
async def test_a_booked_turn_keeps_its_distance_from_one_taken_late(rate, taken, due, goes):
    limiter, granted, began = Limiter(rate), asyncio.Queue(), now()
    turns = Turns(asyncio.get_running_loop())
    await asyncio.sleep(taken)
    for delay in (-taken, due - taken):
        turns.book(limiter.reserve()._reservation, delay, lambda: granted.put_nowait(now() - began))
    assert [await granted.get(), await granted.get()] == pytest.approx([taken, goes], abs=1e-5)


# Shared stores keep their own clock, so these run in real time.


def apart(url):
    """The store as another process would have it."""
    if url.startswith("redis"):
        return RedisStore(url)
    return SQLiteStore(url.removeprefix("sqlite:///"))


async def test_processes_share_a_bucket_and_its_settlements(worker):
    rate = Rate(100, HOURS, "tokens", burst=1000)
    a, b = (Limiter(rate, store=worker(), name="n") for _ in range(2))
    await admit(a, tokens=900, used=300)
    await a.aclose()
    await admit(b, tokens=700, max_wait=0)
    with pytest.raises(WaitTooLong):
        await admit(a, tokens=10, max_wait=0)
    assert await used(a) == about(1000, within=1)
    await asyncio.gather(a.aclose(), b.aclose())


async def test_cancellation_leaks_no_turn(worker):
    limiter = Limiter(Rate(1, HOURS, burst=100), store=worker(), name="n")
    entered = []

    async def enter():
        async with limiter:
            entered.append(now())

    for spins in range(25):
        tasks = [asyncio.create_task(enter()) for _ in range(3)]
        for _ in range(spins):
            await asyncio.sleep(0 if spins < 15 else 0.0005)
        [task.cancel() for task in tasks]
        await asyncio.gather(*tasks, return_exceptions=True)
    await enter()  # after any step that was under way
    assert await used(limiter, "requests") == about(len(entered), within=0.1)
    await limiter.aclose()


async def test_a_large_call_does_not_starve_behind_another_processs_small_ones(store_url):
    rate = Rate(5000, 1, "tokens", burst=500)
    a, b = Limiter(rate, store=store_url, name="n"), Limiter(rate, store=apart(store_url), name="n")
    await admit(a, tokens=500)
    small = [await start(admit(a, tokens=20)) for _ in range(3000)]
    await admit(b, tokens=500)
    assert not small[-1].done()
    [task.cancel() for task in small]
    await asyncio.gather(a.aclose(), b.aclose())


async def test_one_round_trip_to_a_distant_store_books_several_turns(relay):
    steps = []
    relay.delay = lambda reply: steps.append(reply) or 0.05
    limiter = Limiter(Rate(200, per=1, burst=1), store=relay.url, name="n")
    await backlog(limiter, 200)
    assert len(steps) < 100
    await limiter.aclose()


async def test_a_distant_process_does_not_book_every_turn(relay, redis_server):
    relay.delay = lambda reply: 0.1
    rate = Rate(50, per=1, burst=1)
    far, near = (Limiter(rate, store=url, name="n") for url in (relay.url, redis_server.url))
    booked = [await start(admit(far)) for _ in range(1000)]
    await booked[20]
    await backlog(near, 3)
    assert not booked[-1].done()
    [task.cancel() for task in booked]
    await asyncio.gather(far.aclose(), near.aclose())
