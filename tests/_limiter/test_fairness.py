"""No waiting call is starved, deadlocked, or granted twice."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from support import (
    admit,
    call,
    counting_our_function_calls,
    now,
    reply,
    serve,
    session,
    start,
    virtual,
)

from aiosluice import Limiter, Provider, Rate, Slots, WaitTooLong
from aiosluice._limiter import schedulers
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore


@asynccontextmanager
async def running(*coroutines):
    tasks = [await start(coroutine) for coroutine in coroutines]
    try:
        yield tasks
    finally:
        [task.cancel() for task in tasks]
        await asyncio.gather(*tasks, return_exceptions=True)


async def keep_busy(limiter, hold, after=0, **cost):
    """One call after another, with the next always in line already."""

    async def repeat():
        while True:
            await admit(limiter, hold=hold, **cost)

    await asyncio.sleep(after)
    await asyncio.gather(repeat(), repeat())


async def at(time, coroutine):
    await asyncio.sleep(time - now())
    return await coroutine


@virtual
async def test_room_kept_for_a_later_call_is_the_earlier_ones_to_take():
    limiter = Limiter(*(Rate(10, 10, unit, default=0) for unit in "ab"), Slots(1, "c"), margin=0)
    await start(admit(limiter, hold=25, cost={"c": 1}))
    earlier = admit(limiter, cost={"a": 10, "c": 1})
    later = at(1, admit(limiter, cost={"a": 10, "b": 10}))
    in_turn = (0, "b", 99), (5, "a", 99), (12, "b", 0), (20, "a", 0)
    fillers = [at(time, admit(limiter, hold, cost={unit: 1})) for time, unit, hold in in_turn]
    async with running(earlier, later, *fillers) as (earlier, later, *_):
        await asyncio.wait_for(asyncio.gather(earlier, later), 1000)
        assert earlier.result() < later.result()


def slots_and(other, scale=1):
    """Two limits, of which a call may need either or both."""
    second = {
        "slots": Slots(1, "b"),
        "window": Rate(1, 10 * scale, "b", default=0),
        "bucket": Rate(1, 10 * scale, "b", default=0, burst=1),
    }
    return Slots(1, "a"), second[other]


@virtual
@pytest.mark.parametrize("other", ["slots", "window", "bucket"])
@pytest.mark.parametrize("hold", [0.7, 7, 700])
async def test_a_call_does_not_starve_between_a_slot_and_another_limit(other, hold):
    limiter = Limiter(*slots_and(other))
    async with running(
        keep_busy(limiter, hold, cost={"a": 1}),
        keep_busy(limiter, hold if other == "slots" else 0, after=0.3, cost={"b": 1}),
    ):
        await asyncio.sleep(1)
        await admit(limiter, cost={"a": 1, "b": 1}, max_wait=20 * (hold + 10))


@pytest.mark.parametrize("other", ["slots", "window"])
async def test_nor_does_it_starve_in_any_store(worker, other):
    limiter = Limiter(*slots_and(other, scale=0.01), store=worker(), name="budget")
    async with running(
        keep_busy(limiter, 0.5, cost={"a": 1}),
        keep_busy(limiter, 0.5 if other == "slots" else 0, after=0.25, cost={"b": 1}),
    ):
        await asyncio.sleep(0.3)
        await admit(limiter, cost={"a": 1, "b": 1}, max_wait=20)
    await limiter.aclose()


@virtual
@pytest.mark.parametrize("other", ["slots", "window"])
async def test_room_is_not_kept_for_ever_from_a_call_that_must_free_the_slot(other):
    limiter = Limiter(*slots_and(other))

    async def nested():
        while True:
            async with limiter.reserve(cost={"a": 1}):
                await asyncio.sleep(25)
                await admit(limiter, cost={"b": 1})

    async with running(nested(), nested(), keep_busy(limiter, 7, cost={"b": 1})):
        await asyncio.sleep(1)
        await admit(limiter, cost={"a": 1, "b": 1}, max_wait=1000)


@virtual
async def test_no_room_is_kept_for_a_call_whose_slot_has_never_been_free():
    limiter = Limiter(*slots_and("window"), margin=0)
    holder = admit(limiter, hold=1000, cost={"a": 1})
    async with running(holder, admit(limiter, cost={"a": 1, "b": 1})):
        for _ in range(20):
            async with limiter.reserve(cost={"b": 1}, max_wait=0):
                pass
            await asyncio.sleep(11)


async def test_room_stays_kept_in_a_shared_store_while_many_scopes_wait(store_url):
    limits = Rate(1, scope=("key",)), Slots(2, "a")
    crowded = Limiter(*limits, store=store_url, name="budget")
    other = Limiter(*limits, store=another(store_url), name="budget")
    keys = [str(n) for n in range(1500)]
    await asyncio.gather(*(admit(crowded, key=key) for key in keys))
    async with other.reserve(requests=0, cost={"a": 1}):
        waiting = [admit(crowded, key=key) for key in keys]
        async with running(*waiting, admit(crowded, requests=0, cost={"a": 2})):
            while await fits(other, requests=0, cost={"a": 1}):
                await asyncio.sleep(0.05)
            for _ in range(40):
                assert not await fits(other, requests=0, cost={"a": 1})
                await asyncio.sleep(0.05)
    await crowded.aclose(), await other.aclose()


def another(url):
    """The store as another process would have it."""
    return RedisStore(url) if url.startswith("redis") else SQLiteStore(url.split("///")[1])


async def fits(limiter, **cost):
    try:
        await admit(limiter, max_wait=0, **cost)
    except WaitTooLong:
        return False
    return True


async def test_a_turn_that_a_shared_store_denied_goes_to_the_next_call(store_url, monkeypatch):
    monkeypatch.setattr(schedulers, "POLL", 9999)
    limit = Rate(1, per=9999, scope=("key",))
    unpaced = Limiter(limit, store=store_url, name="budget")
    paced = Limiter(limit, store=store_url, name="budget", pace=0.001)
    await admit(unpaced, key="spent")
    spent, fresh = (asyncio.create_task(admit(paced, key=key)) for key in ("spent", "fresh"))
    await asyncio.wait_for(fresh, 10)
    spent.cancel()
    await paced.aclose()


async def test_room_freed_while_an_offer_is_on_its_way_is_noticed(relay, monkeypatch):
    monkeypatch.setattr(schedulers, "POLL", 9999)
    limiter, denied = Limiter(Slots(1), store=relay.url, name="budget"), asyncio.Event()

    def hold_up_denials(reply):
        if b"cause" not in reply:
            return 0
        denied.set()
        return 0.05

    relay.delay = hold_up_denials
    async with limiter:
        waiting = await start(admit(limiter))
        await denied.wait()
    await asyncio.wait_for(waiting, 10)
    await limiter.aclose()


@virtual
@pytest.mark.parametrize("max_wait", [None, 10**6])
async def test_the_work_of_a_pause_does_not_grow_with_the_calls_that_wait(max_wait):
    async def function_calls(waiting):
        spent = {"X_RateLimit_Remaining": 0, "Retry_After": 1, "X_RateLimit_Reset": 1}
        async with (
            serve(lambda *_: reply(**spent)) as server,
            session(Provider("acme", Rate(10**6)), server) as api,
        ):
            await call(api)
            async with running(*(call(api, max_wait=max_wait) for _ in range(waiting))):
                with counting_our_function_calls() as counted:
                    await asyncio.sleep(20)
        return counted.calls / len(server.seen)

    assert await function_calls(1000) < 1.3 * await function_calls(100)


@virtual
async def test_a_pause_turns_away_at_once_the_waiting_calls_that_it_outlasts():
    async def handler(request, n):
        await asyncio.sleep(1)
        return reply(429, Retry_After=50) if n == 0 else reply()

    async with serve(handler) as server, session(Provider("acme", Slots(1)), server) as api:
        waits = None, None, 100, 20, 70, 30
        async with running(*(call(api, max_wait=wait) for wait in waits)) as calls:
            await asyncio.sleep(2)
            failed = [each.done() and type(each.exception()) is WaitTooLong for each in calls]
    assert failed == [wait in (20, 30) for wait in waits]
