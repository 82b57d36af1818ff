"""A shared store's batcher, when the event loop that it runs on stops, closes or gets company."""

import asyncio
import time
from asyncio import to_thread

import pytest
from support import admit, slots, start, until, used

from aiosluice import Limiter, Rate, Slots

pytestmark = pytest.mark.parametrize("worker", ["sqlite", "redis"], indirect=True)


async def turn(times):
    for _ in range(times):
        await asyncio.sleep(0)


async def test_a_slot_is_renewed_when_a_second_loop_has_come_and_gone(worker):
    limiter = Limiter(Slots(1), store=worker(lease=0.6), name="n")
    async with limiter:
        await to_thread(asyncio.run, limiter.status())
        await asyncio.sleep(1)
        assert await slots(Limiter(Slots(1), store=worker(), name="n")) == 1


def test_the_slot_of_a_closed_loop_lapses(worker):
    limiter, loop = Limiter(Slots(1), store=worker(lease=0.3), name="n"), asyncio.new_event_loop()
    with limiter:  # the batcher stays on the loop of blocking callers for a while
        pass
    loop.run_until_complete(limiter.__aenter__())
    loop.close()
    with limiter.reserve(max_wait=30):
        assert asyncio.run(slots(limiter)) == 1


@pytest.mark.parametrize("fate", ["ended", "stopped"])
def test_a_turn_that_was_booked_on_a_loop_holds_no_slot_without_it(worker, monkeypatch, fate):
    monkeypatch.setattr("aiosluice.stores._takes.LEAST_LEAD", 100)
    limiter = Limiter(Slots(5), Rate(1, per=50, burst=1), store=worker(), name="n")

    async def is_booked():
        return await slots(limiter) == 1

    async def book():
        await admit(limiter)
        task = await start(admit(limiter))
        await until(is_booked)
        return task

    async def is_free():
        return await slots(limiter) == 0

    with asyncio.Runner() as runner:
        task = runner.run(book())
        if fate == "stopped":
            monkeypatch.setattr("aiosluice.stores._takes.LEAST_LEAD", 0.02)
            asyncio.run(until(is_free))
        assert not task.done()
    assert asyncio.run(slots(limiter)) == 0


@pytest.mark.parametrize("turns", [2, 3])
async def test_a_take_under_way_on_a_blocked_loop_holds_up_no_sync_call(worker, turns):
    limiter = Limiter(Slots(1), store=worker(lease=600), name="n")
    await admit(limiter)
    await limiter.status()
    task = asyncio.create_task(admit(limiter))
    await turn(turns)
    with limiter.reserve(max_wait=30):
        assert not task.done()
    await task
    assert await slots(limiter) == 0


@pytest.mark.parametrize("turns", range(3, 9))
async def test_a_removal_that_is_sent_twice_frees_no_slot_that_is_held(worker, turns):
    shared = worker()
    limiter = Limiter(Slots(1), Rate(100, per=1), margin=0.01, store=shared, name="n")
    await admit(limiter)
    await limiter.status()

    async def call():
        async with limiter:
            await limiter.status()
            return await slots(Limiter(Slots(1), store=worker(), name="n"))

    task = asyncio.create_task(call())
    for times in (4, turns):  # the first reply is late, so the next step undoes its take
        await turn(times)
        time.sleep(0.02)
    with Limiter(Rate(1), store=shared, name="other"):
        pass
    assert await task == 1


async def test_a_reply_that_a_blocked_loop_missed_fails_nobody(worker):
    shared = worker(lease=0.3, patience=0)
    full, free = (Limiter(Slots(1), store=shared, name=name) for name in "ab")
    async with full:
        await full.status()
        task = asyncio.create_task(admit(free))
        await turn(3)
        thread = asyncio.get_running_loop().run_in_executor(None, full(int), "7")
        time.sleep(0.4)
        await task
    assert await thread == 7
    assert await used(free, "requests") == 0
