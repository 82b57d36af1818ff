"""No waiting call is starved, deadlocked, or granted twice."""

import asyncio
import threading

from support import used

from aiosluice import Limiter, Slots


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
