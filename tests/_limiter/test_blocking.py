"""`with limiter`, `with limiter.reserve(...)` and `@limiter` on plain functions."""

import asyncio
import functools
import inspect
import threading
import time
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio
from support import admit, start, used, waiting

from aiosluice import Limiter, NeverFits, Rate, Slots, WaitTooLong, call_options


def now_used(limiter, unit="requests"):
    return asyncio.run(used(limiter, unit))


def test_a_permit_is_reserved_and_settled():
    limiter = Limiter(Rate(1000, unit="tokens"))
    with limiter.reserve(tokens=900) as permit:
        assert now_used(limiter, "tokens") == 900
        permit.settle(tokens=200)
    assert now_used(limiter, "tokens") == 200
    with pytest.raises(RuntimeError, match="serves one call"), permit:
        pass
    with pytest.raises(NeverFits), limiter.reserve(tokens=1001):
        pass
    with pytest.raises(WaitTooLong), limiter.reserve(tokens=900, max_wait=1):
        pass
    with pytest.raises(ValueError, match="give tokens="), limiter:
        pass


def test_threads_never_hold_more_than_the_slots(worker):
    limiter, inside, crowds = Limiter(Slots(3), store=worker(), name="n"), set(), []

    @limiter
    def work(number):
        inside.add(number)
        time.sleep(0.002)
        crowds.append(len(inside))
        inside.remove(number)
        return number

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(work, range(100))) == list(range(100))
    assert max(crowds) <= 3


@pytest.mark.parametrize("limit", [Rate(1, per=0.05), Rate(20, per=1, burst=1)], ids=str)
async def test_it_waits_inside_a_running_loop_and_leaves_that_loop_as_it_was(worker, limit):
    limiter, loop = Limiter(limit, store=worker(), name="n", pace=100), asyncio.get_running_loop()
    await admit(limiter)
    for _ in range(3):
        with limiter:
            assert asyncio.get_running_loop() is loop
    await limiter.aclose()


@pytest.mark.parametrize("turns", range(4))
async def test_what_a_task_gave_back_is_free_though_its_loop_is_then_blocked(worker, turns):
    limiter = Limiter(Slots(1), Rate(1000, unit="tokens"), store=worker(lease=600), name="n")
    await admit(limiter, tokens=900, used=1)
    for _ in range(turns):  # the settlement is further on its way after each
        await asyncio.sleep(0)
    with limiter.reserve(tokens=900, max_wait=30):
        pass
    await limiter.aclose()
    assert await used(limiter) == 901


async def test_status_shows_a_threads_wait_and_its_last_settlement(worker):
    limiter = Limiter(Slots(1), Rate(1000, unit="tokens", default=100), store=worker(), name="n")

    def call():
        with limiter as permit:
            permit.settle(tokens=1)
        return now_used(limiter, "tokens")

    async with limiter:
        tokens = await start(to_thread(call))
        await waiting(limiter, 1)
    assert await tokens == 101
    await limiter.aclose()


async def test_a_redis_client_of_the_users_serves_threads_and_tasks(redis_server):
    async with redis.asyncio.Redis.from_url(redis_server.url) as client:
        limiter = Limiter(Rate(100), store=client, name="n")
        for _ in range(3):
            await admit(limiter)
            await to_thread(limiter(int))
        assert await used(limiter, "requests") == 6
        await limiter.aclose()


def test_call_options_reach_every_form():
    limiter = Limiter(Rate(1, scope=("tenant",)))
    with call_options(tenant="a", max_wait=0):
        with limiter:
            pass
        for enter in (limiter.__enter__, limiter.reserve().__enter__, limiter(int)):
            with pytest.raises(WaitTooLong):
                enter()
        with call_options(tenant="b"):
            assert limiter(int)("7") == 7


def test_each_block_gives_back_its_own_slot_whichever_thread_ends_it():
    limiter = Limiter(Slots(1, scope=("tenant",)))

    def holding(tenant):
        with call_options(tenant=tenant), limiter:
            yield

    def held():
        rows = asyncio.run(limiter.status()).limits
        return {row.scope.removeprefix("tenant=") for row in rows if row.used}

    with ThreadPoolExecutor(1) as other:
        other.submit(next, theirs := holding("theirs")).result()
    with pytest.raises(ZeroDivisionError), call_options(tenant="outer"), limiter:
        with call_options(tenant="inner"), limiter:
            assert held() == {"theirs", "outer", "inner"}
        assert held() == {"theirs", "outer"}
        raise ZeroDivisionError
    assert held() == {"theirs"}
    theirs.close()
    assert held() == set()


def test_the_decorator_keeps_a_functions_kind_and_refuses_a_generator():
    limiter = Limiter(Rate(10))

    class Service:
        @limiter
        def double(self, number):
            """Twice as much."""
            return 2 * number

        async def __call__(self):
            pass

    def numbers():
        yield 1

    assert (Service().double(number=2), Service.double.__doc__) == (4, "Twice as much.")
    assert now_used(limiter) == 1
    assert inspect.iscoroutinefunction(limiter(Service()))
    with pytest.raises(TypeError, match="generator"):
        limiter(numbers)


@pytest.mark.parametrize("kind", ["lambda", "wrapper", "future"])
async def test_a_plain_function_that_gives_an_awaitable_is_gated_while_that_runs(kind):
    limiter = Limiter(Slots(1), Rate(4))

    async def slots():
        await asyncio.sleep(0)
        return [row.used for row in (await limiter.status()).limits if not row.per]

    function = {
        "lambda": lambda: slots(),
        "wrapper": functools.wraps(slots)(lambda: slots()),
        "future": lambda: asyncio.ensure_future(slots()),
    }[kind]
    gated = limiter(function)
    with call_options(max_wait=30):
        assert await asyncio.gather(*(gated() for _ in range(4))) == [[1]] * 4
    assert await used(limiter, "requests") == 4


def test_a_sync_wrapper_of_a_coroutine_function_runs():
    async def seven():
        return 7

    limiter = Limiter(Rate(10))
    assert limiter(functools.wraps(seven)(lambda: asyncio.run(seven())))() == 7
    assert now_used(limiter) == 1


def test_a_hook_that_would_wait_fails_and_hangs_nothing(caplog):
    full, threads = Limiter(Slots(1)), []

    def hook(event):
        threads.append(threading.current_thread())
        with full:
            pass

    with full, Limiter(Rate(10), on_event=hook):
        assert "cannot block on another" in caplog.text
    assert (threads, asyncio.run(full.status()).waiting) == ([threading.current_thread()], 0)
