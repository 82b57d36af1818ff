"""Threads and event loops that wait in one line, though any of those loops may stop."""

import asyncio
import threading
import time
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import admit, busiest, start, used, waiting

from aiosluice import Limiter, Rate, Slots, WaitTooLong, call_options
from aiosluice._limiter import handover, shedding


@contextmanager
def stopped_loop_with(*coroutines):
    """A loop with these tasks, which runs only when its runner is asked to."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        tasks = [loop.create_task(coroutine) for coroutine in coroutines]
        yield runner, tasks


async def finish(tasks):
    return await asyncio.gather(*tasks)


async def test_threads_tasks_and_other_loops_wait_in_one_line(worker, monkeypatch):
    monkeypatch.setattr(handover, "LATE", 60)  # however busy the machine is
    limiter, order, calls = Limiter(Slots(1), store=worker(), name="n"), [], []

    @limiter
    async def note(number):
        order.append(number)

    ways = [
        note,
        lambda number: to_thread(limiter(order.append), number),
        lambda number: to_thread(asyncio.run, note(number)),
    ]
    async with limiter:
        for number in range(6):
            calls.append(await start(ways[number % 3](number)))
            await waiting(limiter, number + 1)
    await asyncio.gather(*calls)
    assert order == list(range(6))
    assert await used(limiter, "requests") == 0


async def test_tenants_take_turns_whether_they_block_or_await(worker, monkeypatch):
    monkeypatch.setattr(handover, "LATE", 60)
    limiter, order = Limiter(Slots(1), store=worker(), name="n"), []

    @limiter
    async def note():
        order.append("tasks")

    async with limiter:
        with call_options(tenant="tasks"):
            calls = [await start(note()) for _ in range(20)]
        with call_options(tenant="threads"):
            calls += [await start(to_thread(limiter(order.append), "threads")) for _ in range(3)]
        await waiting(limiter, 23)
    await asyncio.gather(*calls)
    assert order[:8].count("threads") == 3


@pytest.mark.parametrize("in_a_pool", [False, True])
@pytest.mark.parametrize("tenant", [None, "a"])
async def test_the_waiters_of_a_blocked_loop_hold_up_no_sync_call(worker, in_a_pool, tenant):
    limiter, order = Limiter(Slots(1), store=worker(lease=600), name="n", max_queue=9), []

    def blocking(letter):
        with limiter.reserve(tenant=tenant, max_wait=5):
            order.append(letter)

    @limiter
    async def note(number):
        order.append(number)

    with call_options(tenant=tenant, max_wait=30), ThreadPoolExecutor(1) as pool:
        with limiter:
            tasks = [await start(note(number)) for number in range(3)]
            await waiting(limiter, 3)
        if in_a_pool:
            list(pool.map(blocking, "abc"))
        else:
            list(map(blocking, "abc"))
        await finish(tasks)
    assert order == ["a", "b", "c", 0, 1, 2]
    assert await used(limiter, "requests") == 0


def test_the_waiters_of_a_stopped_loop_do_not_leave_in_a_burst(worker):
    limiter, times = Limiter(Rate(2, per=0.2), margin=0.1, store=worker(), name="n"), []
    blocking = limiter(lambda: times.append(time.monotonic()))
    blocking(), blocking()
    with stopped_loop_with(*(admit(limiter) for _ in range(4))) as (runner, tasks):
        runner.run(asyncio.sleep(0))
        for _ in range(4):
            blocking()
        times += runner.run(finish(tasks))
    assert (len(times), busiest(times, 0.2)) == (10, 2)


def test_a_window_begins_when_the_other_loop_picks_up_its_grant(worker, monkeypatch):
    monkeypatch.setattr(handover, "LATE", 60)
    limiter = Limiter(Slots(1), Rate(2, per=0.5), margin=0, store=worker(), name="n")
    with stopped_loop_with(admit(limiter)) as (runner, [task]):
        with limiter:
            runner.run(waiting(limiter, 1))
        time.sleep(0.3)
        picked_up = runner.run(finish([task]))[0]
        runner.run(admit(limiter))
        assert runner.run(admit(limiter)) >= picked_up + 0.45


@pytest.mark.parametrize("fate", ["cancelled", "closed"])
def test_a_grant_that_is_never_picked_up_is_free_again(worker, fate):
    limiter = Limiter(Slots(1), Rate(100, unit="tokens", default=1), store=worker(), name="n")
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    with limiter:
        task = loop.create_task(admit(limiter, tokens=50))
        loop.run_until_complete(waiting(limiter, 1))
    if fate == "cancelled":
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
    loop.close()
    with limiter.reserve(tokens=99, max_wait=30):
        pass
    status = asyncio.run(limiter.status())
    assert (status.waiting, sorted(row.used for row in status.limits)) == (0, [0, 100])


async def test_a_loop_that_is_always_slow_still_gets_its_turn(worker):
    limiter = Limiter(Slots(1), store=worker(), name="n")
    await to_thread(limiter(int))
    task = await start(admit(limiter))
    for _ in range(40):
        if not task.done():
            time.sleep(2 * handover.LATE)
            await asyncio.sleep(0)
    assert task.done()


async def test_a_loop_that_is_blocked_twice_does_not_leave_in_a_burst(worker):
    limiter, times = Limiter(Rate(2, per=0.1), margin=0.05, store=worker(), name="n"), []
    blocking = limiter(lambda: times.append(time.monotonic()))
    tasks = [await start(admit(limiter)) for _ in range(10)]
    for _ in range(2):  # the first time earns it more patience
        thread = threading.Thread(target=blocking)
        thread.start()
        time.sleep(0.5)
        await asyncio.sleep(0.01)
    times += await finish(tasks)
    await to_thread(thread.join)
    assert busiest(times, 0.1) == 2


def test_a_permit_is_left_at_once_though_another_blocking_call_is_busy():
    limiter, entered, left = Limiter(Slots(1)), threading.Event(), threading.Event()
    busy = Limiter(Rate(1), on_event=lambda _: (entered.set(), left.wait(30)))
    with ThreadPoolExecutor(1) as pool:
        with limiter:
            pool.submit(busy(int))
            entered.wait(30)
        held = asyncio.run(used(limiter, "requests"))
        left.set()
    assert held == 0


async def test_a_sync_call_does_not_wait_for_ever_for_the_loop_that_it_stops(worker, monkeypatch):
    monkeypatch.setattr(shedding, "STUCK_AFTER", 0.1)
    limiter = Limiter(Slots(1), store=worker(), name="n")
    async with limiter:
        with pytest.raises(WaitTooLong, match=r"at a time.*asyncio\.to_thread"), limiter:
            pass
        with pytest.raises(WaitTooLong, match=r"max_wait leaves 0\.2"), call_options(max_wait=0.2):
            limiter(int)()
    windowed = Limiter(Rate(1, per=0.3), store=worker(), name="w")
    assert [windowed(int)(), windowed(int)()] == [0, 0]
