"""No waiting call is starved, deadlocked, or granted twice."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from support import admit, now, start, used, virtual

from aiosluice import Limiter, Rate, Slots, WaitTooLong
from aiosluice.stores.redis import RedisStore
from aiosluice.stores.sqlite import SQLiteStore


async def test_a_grant_that_another_thread_takes_up_at_once_is_not_given_back():
    limiter, loop = Limiter(Slots(1)), asyncio.get_running_loop()
    holding, may_leave, entered = asyncio.Event(), threading.Event(), threading.Event()
    send = loop.call_soon_threadsafe

    def send_and_lose_the_race(*arguments, **options):
        handle = send(*arguments, **options)
        entered.wait(5)
        return handle

    async def hold():
        async with limiter:
            send(holding.set)
            may_leave.wait(5)

    other = asyncio.create_task(asyncio.to_thread(asyncio.run, hold()))
    await holding.wait()
    loop.call_soon_threadsafe = send_and_lose_the_race
    loop.call_soon(may_leave.set)
    async with limiter:
        entered.set()
        await other
        assert await used(limiter, "requests") == 1
    assert await used(limiter, "requests") == 0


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
    await start(admit(limiter, hold=30, cost={"a": 1, "c": 1}))
    earlier = admit(limiter, cost={"a": 10, "c": 1})
    later = admit(limiter, cost={"a": 10, "b": 10})
    in_turn = (5, "b"), (11, "a"), (16, "b"), (22, "a")
    fillers = [at(time, admit(limiter, cost={unit: 1})) for time, unit in in_turn]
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
