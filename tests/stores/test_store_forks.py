"""A forked child shares its parent's budget in a shared store, and none of its parent's calls."""

import asyncio
import multiprocessing
import os
import threading
import time
from contextlib import contextmanager

import pytest
import redis.asyncio
from support import admit, start, used

from aiosluice import Limiter, Rate, Slots, WaitTooLong

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@contextmanager
def child(main):
    """Runs a coroutine function in a forked process, which must end well."""
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(main()))
    process.start()
    try:
        yield process
        process.join(20)
        assert process.exitcode == 0
    finally:
        process.kill()
        process.join()


async def test_a_child_keeps_sharing_after_its_parent_disconnects(store_url):
    limiter = Limiter(Rate(100), store=store_url, name="n")
    meet = multiprocessing.get_context("fork").Barrier(2, timeout=20)

    async def main():
        await admit(limiter)
        meet.wait()
        meet.wait()
        await admit(limiter)
        assert await used(limiter, "requests") == 4

    await admit(limiter)
    with child(main):
        meet.wait()
        await limiter.aclose()
        await admit(limiter)
        meet.wait()
    assert await used(limiter, "requests") == 4
    await limiter.aclose()


async def test_a_child_does_not_release_its_parents_slot(store_url):
    limiter = Limiter(Slots(1), store=store_url, name="n")

    async def main():
        await permit.__aexit__(None, None, None)
        with pytest.raises(WaitTooLong):
            await admit(limiter, max_wait=0.1)

    async with limiter.reserve() as permit:
        with child(main):
            pass
        assert await used(limiter, "requests") == 1
    await limiter.aclose()


def test_a_child_that_runs_its_parents_loop_does_not_renew_its_slot(worker):
    limiter = Limiter(Slots(1), store=worker(lease=0.5), name="n")
    with asyncio.Runner() as runner:
        permit = runner.run(limiter.reserve().__aenter__())

        def main():
            runner.run(admit(limiter, max_wait=10))
            return asyncio.sleep(0)

        with child(main):  # meanwhile the parent's loop stands still, so its lease ends
            pass
        runner.run(permit.__aexit__(None, None, None))


async def test_a_child_does_not_use_the_sockets_of_its_parents_client(redis_server):
    client = redis.asyncio.Redis(host="127.0.0.1", port=redis_server.port)
    limiter = Limiter(Rate(100), store=client, name="n")
    await admit(limiter)
    connection = await client.client_id()
    with child(lambda: admit(limiter, max_wait=0)):
        pass
    assert await client.client_id() == connection
    assert await used(limiter, "requests") == 2
    await limiter.aclose()
    await client.aclose()


async def test_in_memory_a_child_inherits_what_was_spent_and_no_running_call():
    limiter = Limiter(Slots(1), Rate(3), max_queue=1)

    async def main():
        await permit.__aexit__(None, None, None)
        async with limiter.reserve(max_wait=0):
            status = await limiter.status()
            assert ([row.used for row in status.limits], status.waiting) == ([1, 2], 0)

    async with limiter.reserve() as permit:
        waiter = await start(admit(limiter))
        with child(main):
            pass
    await waiter


def test_a_fork_while_other_threads_are_busy_hangs_no_child(worker):
    limiter = Limiter(Rate(10**9, unit="tokens"), Slots(1000), store=worker(), name="n")
    stop = threading.Event()

    async def churn():
        while not stop.is_set():
            await asyncio.gather(*(admit(limiter, tokens=9, used=1) for _ in range(300)))
            await asyncio.sleep(0.002)

    threads = [threading.Thread(target=lambda: asyncio.run(churn())) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(6):
            time.sleep(0.01)
            with child(lambda: admit(limiter, tokens=1, max_wait=10)):
                pass
    finally:
        stop.set()
        for thread in threads:
            thread.join()
