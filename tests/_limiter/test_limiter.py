import asyncio
import gc
import math
import pickle
import threading
import time
import weakref
from contextlib import suppress

import anyio
import pytest
from aiolimiter import AsyncLimiter
from support import (
    about,
    admit,
    busiest,
    counting_our_function_calls,
    measuring_memory,
    now,
    start,
    used,
    virtual,
)

import aiosluice
from aiosluice import Limiter, MemoryStore, NeverFits, Rate, Slots, WaitTooLong


def tokens(limit=1000, **options):
    return Limiter(Rate(limit, unit="tokens"), margin=0, **options)


@virtual
class TestWindows:
    async def test_a_burst_at_the_start_never_overfills_a_window(self):
        limiter = Limiter(Rate(10, per=60))
        times = await asyncio.gather(*(admit(limiter) for _ in range(30)))
        assert times == [about(at) for at in (0, 60.6, 121.2) for _ in range(10)]

    @pytest.mark.parametrize(
        ("per", "margin", "second"), [(10, None, 10.1), (86_400, None, 86_401), (10, 3, 13)]
    )
    async def test_margin(self, per, margin, second):
        limiter = Limiter(Rate(1, per=per), margin=margin)
        assert [await admit(limiter), await admit(limiter)] == [0, about(second)]

    async def test_the_window_slides(self):
        limiter, times = Limiter(Rate(2, per=10), margin=0), []
        for pause in (0, 7, 0, 0, 0):
            await asyncio.sleep(pause)
            times.append(await admit(limiter))
        assert times == [about(t) for t in (0, 7, 10, 17, 20)]

    async def test_a_minute_and_a_day_at_once(self):
        limiter = Limiter(Rate(2, per=60), Rate(3, per=86_400), margin=0)
        assert [await admit(limiter) for _ in range(4)] == [0, 0, about(60), about(86_400)]

    async def test_limits_that_differ_only_in_size_count_a_call_once(self):
        limiter = Limiter(Rate(9), Rate(2), margin=0)
        assert [await admit(limiter) for _ in range(3)] == [0, 0, about(60)]

    @pytest.mark.parametrize(
        ("scope", "other", "shared"),
        [
            (("key", "model"), {"key": "b"}, False),
            (("key", "model"), {"model": "b"}, False),
            (("key", "model"), {"account": "b"}, True),
            (("account",), {"account": "b"}, False),
            ("key", {"model": "b"}, True),
            ((), {"key": "b", "model": "b", "account": "b"}, True),
        ],
    )
    async def test_scopes(self, scope, other, shared):
        limiter = Limiter(Rate(1, scope=scope), margin=0)
        await admit(limiter)
        assert await admit(limiter, **other) == about(60 if shared else 0)

    async def test_fractions_fill_a_window_exactly(self):
        limiter = Limiter(Rate(1, unit="dollars"), margin=0)
        times = [await admit(limiter, cost={"dollars": 0.1}) for _ in range(11)]
        assert times == [0] * 10 + [about(60)]

    async def test_context_manager_and_decorator_pay_the_default(self):
        limiter = Limiter(Rate(100, unit="tokens", default=40), Slots(1), margin=0)

        @limiter
        async def double(x):
            """Doc."""
            return 2 * x

        async with limiter as permit:
            permit.settle(tokens=30)
        assert (await double(2), double.__doc__) == (4, "Doc.")
        assert (await used(limiter), await used(limiter, "requests")) == (70, 0)

    @pytest.mark.parametrize("pace", [lambda: 2, lambda: AsyncLimiter(1, 0.5)])
    async def test_pace_spaces_calls(self, pace):
        limiter = Limiter(Rate(100), pace=pace())
        times = await asyncio.gather(*(admit(limiter) for _ in range(4)))
        assert sorted(times) == [about(t) for t in (0, 0.5, 1, 1.5)]
        with pytest.raises(WaitTooLong):
            await admit(limiter, max_wait=0)


@virtual
class TestSettling:
    async def test_a_refund_wakes_a_waiter_at_once(self):
        limiter = tokens()
        await start(admit(limiter, hold=5, used=100, tokens=900))
        assert await admit(limiter, tokens=800) == about(5)

    async def test_usage_above_the_reservation_is_charged(self):
        limiter = tokens()
        await admit(limiter, tokens=100, used=1500)
        assert await used(limiter) == 1500
        assert await admit(limiter, tokens=1) == about(60)

    async def test_the_last_settlement_stands(self):
        limiter = tokens()
        async with limiter.reserve(tokens=100) as permit:
            for amount in (900, 50, 300, 0):
                permit.settle(tokens=amount)
                assert await used(limiter) == amount

    async def test_a_refund_after_the_window_frees_nothing_of_others(self):
        limiter = tokens()
        async with limiter.reserve(tokens=900) as late:
            await admit(limiter, tokens=1000)
            late.settle(tokens=0)
        assert await used(limiter) == 1000

    async def test_a_failed_call_keeps_its_reservation_but_not_its_slot(self):
        limiter = Limiter(Rate(1000, unit="tokens"), Slots(1))
        with pytest.raises(ZeroDivisionError):
            async with limiter.reserve(tokens=700):
                raise ZeroDivisionError
        assert (await used(limiter), await used(limiter, "requests")) == (700, 0)


@virtual
class TestFairness:
    async def test_a_large_call_passes_within_one_window(self):
        limiter = tokens()

        async def trickle():
            while True:
                await admit(limiter, tokens=10)
                await asyncio.sleep(0.5)

        task = await start(trickle())
        await asyncio.sleep(100)
        assert await admit(limiter, tokens=800) <= 160
        task.cancel()

    async def test_a_large_call_does_not_starve_between_two_windows_that_fill_in_turn(self):
        limiter = Limiter(*(Rate(100, unit="tokens", scope=scope) for scope in ("key", "model")))

        async def trickle(**whose):
            while True:
                await admit(limiter, tokens=5, **whose)
                await asyncio.sleep(3)

        tasks = [
            await start(trickle(key="k", model="other")),
            await start(trickle(key="other", model="m")),
        ]
        await asyncio.sleep(100)
        assert await asyncio.wait_for(admit(limiter, tokens=80, key="k", model="m"), 300)
        await asyncio.sleep(130)
        assert await used(limiter) >= 4 * 90
        [task.cancel() for task in tasks]

    async def test_a_backlog_under_a_lower_limit_holds_up_no_call_under_a_higher(self):
        store = MemoryStore()
        low, high = (Limiter(Rate(limit), store=store, margin=0) for limit in (2, 100))
        backlog = [await start(admit(low)) for _ in range(4)]
        assert await admit(high) == 0
        assert await asyncio.gather(*backlog) == [0, 0, about(60), about(60)]

    async def test_a_waiter_on_one_key_does_not_block_another(self):
        limiter = Limiter(Rate(1), Slots(1))
        await admit(limiter, key="a")
        parked = await start(admit(limiter, key="a"))
        assert await admit(limiter, key="b") == 0  # so the waiter holds no slot either
        assert await parked == about(60.6)

    async def test_a_call_passes_those_blocked_on_a_limit_it_does_not_need(self):
        limiter = Limiter(Rate(100), Slots(1, unit="jobs"))
        await start(admit(limiter, hold=50, cost={"jobs": 1}))
        submit = await start(admit(limiter, cost={"jobs": 1}))
        assert (await admit(limiter), await submit) == (0, about(50))

    async def test_keys_take_a_shared_slot_in_order_of_arrival(self):
        limiter = Limiter(Rate(100), Slots(1))
        calls = [admit(limiter, hold=1, key=key) for key in "abacbbca"]
        assert await asyncio.gather(*calls) == [about(t) for t in range(8)]

    async def test_a_large_call_on_one_key_is_not_starved_by_another_keys_small_ones(self):
        limiter = Limiter(Rate(1000), Rate(1000, unit="tokens", scope=()), margin=0)

        async def trickle():
            while True:
                await admit(limiter, tokens=10, key="small")
                await asyncio.sleep(0.5)

        task = await start(trickle())
        await asyncio.sleep(100)
        assert await admit(limiter, tokens=800, key="large", max_wait=300) <= 160
        task.cancel()

    @pytest.mark.parametrize(
        ("shared", "own"),
        [((), "key"), ("account", "model"), ("key", "model"), ("model", "account")],
    )
    async def test_the_work_of_a_call_does_not_grow_with_the_scopes_that_wait(self, shared, own):
        async def function_calls_each(scopes):
            limits = Rate(60, scope=own), Rate(100, per=1, scope=shared), Slots(20, scope=shared)
            limiter = Limiter(*limits)
            calls = (admit(limiter, hold=0.01, **{own: str(n)}) for n in range(scopes))
            with counting_our_function_calls() as counted:
                await asyncio.gather(*calls)
            return counted.calls / scopes

        assert await function_calls_each(2000) < 1.3 * await function_calls_each(200)


@virtual
class TestCancellation:
    async def test_the_next_in_line_goes_when_the_first_is_cancelled(self):
        limiter = tokens()
        await admit(limiter, tokens=500)
        large, small = [await start(admit(limiter, tokens=n)) for n in (900, 100)]
        await asyncio.sleep(3)
        large.cancel()
        assert await small == about(3)

    async def test_a_grant_that_meets_a_cancellation_is_given_back(self):
        limiter = Limiter(Rate(10), Slots(1))
        async with limiter:
            waiter = await start(admit(limiter))
        waiter.cancel()  # granted, but not yet resumed
        await asyncio.gather(waiter, return_exceptions=True)
        assert sorted(limit.used for limit in (await limiter.status()).limits) == [0, 1]

    async def test_anyio_cancel_scopes(self):
        limiter = Limiter(Slots(1))
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(admit, limiter, 100)
            await asyncio.sleep(1)
            group.cancel_scope.cancel()
        assert await admit(limiter, max_wait=0) == about(1)

    async def test_waiters_that_left_are_not_kept_behind_one_that_stays(self):
        limiter = Limiter(Slots(1))
        async with limiter:
            first = await start(admit(limiter))
            with measuring_memory() as held:
                for key in range(2000):
                    with suppress(WaitTooLong):
                        await admit(limiter, max_wait=0.01, background=key % 2)
                assert held() < 20_000
        await first


@virtual
class TestWhosePermit:
    async def test_each_task_closes_its_own_permit(self):
        limiter = Limiter(Rate(1000, unit="tokens", default=400), margin=0)

        async def work(seconds, settled):
            async with limiter as permit:
                await asyncio.sleep(seconds)
                permit.settle(tokens=settled)

        await asyncio.gather(work(1, 10), work(2, 20))
        (row,) = (await limiter.status()).limits
        assert (row.used, row.reserved) == (30, 0)

    async def test_a_block_that_ends_in_another_task_frees_one_slot(self):
        limiter = Limiter(Slots(2))

        async def stream():
            async with limiter:
                yield

        abandoned = stream()
        await asyncio.create_task(anext(abandoned))
        holder = await start(admit(limiter, hold=5))
        await asyncio.create_task(abandoned.aclose())
        assert await used(limiter, "requests") == 1
        await holder
        assert await used(limiter, "requests") == 0

    async def test_a_permit_shows_only_settle(self):
        assert [name for name in dir(Limiter(Rate(1)).reserve()) if name[0] != "_"] == ["settle"]


@virtual
@pytest.mark.parametrize("pace", [lambda: 2, lambda: AsyncLimiter(1, 0.5)])
class TestPace:
    async def test_paced_calls_wait_in_line_and_count_towards_max_queue(self, pace):
        limiter = Limiter(Rate(100), pace=pace(), max_queue=3)
        calls = [await start(admit(limiter)) for _ in range(5)]
        assert (await limiter.status()).waiting == 3
        *times, overflow = await asyncio.gather(*calls, return_exceptions=True)
        assert times == [about(t, 0.02) for t in (0, 0.5, 1, 1.5)]
        assert "max_queue=3" in str(overflow)

    async def test_calls_that_waited_for_a_window_are_still_spaced(self, pace):
        limiter = Limiter(Rate(4, per=10, unit="tokens"), pace=pace(), margin=0)
        await admit(limiter, tokens=4)
        times = await asyncio.gather(*(admit(limiter, tokens=1) for _ in range(3)))
        assert times == [about(t, 0.02) for t in (10, 10.5, 11)]


class TestLoops:
    def test_each_thread_closes_its_own_permit_on_a_shared_store(self, store_url):
        limiter, both_inside = Limiter(Slots(2), store=store_url, name="n"), threading.Event()
        first_inside, held = threading.Event(), []

        async def leaves_first():
            async with limiter:
                first_inside.set()
                await asyncio.to_thread(both_inside.wait, 20)
            await limiter.aclose()

        async def stays():
            async with limiter:
                both_inside.set()
                await asyncio.to_thread(thread.join)
                held.append(await used(limiter, "requests"))
            held.append(await used(limiter, "requests"))
            await limiter.aclose()

        thread = threading.Thread(target=asyncio.run, args=(leaves_first(),))
        thread.start()
        first_inside.wait(20)
        asyncio.run(stays())
        assert held == [1, 0]

    def test_successive_loops_share_the_count(self):
        limiter = Limiter(Rate(2, per=0.15))

        async def contend():
            return await asyncio.gather(*(admit(limiter) for _ in range(3)))

        assert busiest(asyncio.run(contend()) + asyncio.run(contend()), 0.1) == 2

    def test_a_waiter_on_a_closed_loop_blocks_nobody(self):
        limiter = Limiter(Rate(1, per=0.1))
        dead = asyncio.new_event_loop()
        dead.set_exception_handler(lambda *_: None)
        dead.run_until_complete(admit(limiter))
        dead.run_until_complete(start(admit(limiter)))
        dead.close()
        assert asyncio.run(asyncio.wait_for(admit(limiter), 5))

    def test_threads_share_windows_and_slots(self):
        limiter, inside, peaks = Limiter(Rate(100, per=0.2), Slots(3)), [], []

        async def one():
            async with limiter:
                inside.append(1)
                peaks.append(len(inside))
                await asyncio.sleep(0.001)
                inside.pop()

        async def many():
            await asyncio.wait_for(asyncio.gather(*(one() for _ in range(100))), 30)

        began = time.monotonic()
        threads = [threading.Thread(target=asyncio.run, args=(many(),)) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert (len(peaks), max(peaks)) == (400, 3)
        assert time.monotonic() - began >= 0.6


@virtual
async def test_idle_scopes_are_forgotten_and_live_ones_stay():
    limiter = Limiter(Rate(1, per=60))
    with measuring_memory() as held:
        for key in range(2000):
            await admit(limiter, key=str(key))
        busy = held()
        await asyncio.sleep(100)
        await admit(limiter, key="live")
        await asyncio.sleep(45)
        assert held() < busy / 10
    assert len((await limiter.status()).limits) == 1
    assert await admit(limiter, key="live") == about(160.6)


@virtual
async def test_a_dropped_limiter_is_freed_before_its_window_ends():
    store = MemoryStore()
    await admit(Limiter(Rate(1, per=86_400), store=store))
    reference = weakref.ref(store)
    del store
    gc.collect()
    assert reference() is None


@virtual
async def test_an_oversized_call_fails_at_once_even_behind_others():
    limiter = tokens()
    await admit(limiter, tokens=1000)
    waiter = await start(admit(limiter, tokens=10))
    with pytest.raises(NeverFits, match=r"needs 1,001 tokens .* 1,000 tokens per 60 s.*Not sent"):
        await admit(limiter, tokens=1001)
    assert (now(), await waiter) == (0, about(60))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Rate(-1), "limit"),
        (lambda: Rate(0), "limit"),
        (lambda: Rate(math.nan), "limit"),
        (lambda: Rate(math.inf), "limit"),
        (lambda: Rate("5"), "limit"),
        (lambda: Rate(1, per=0), "per"),
        (lambda: Rate(1, scope=("user",)), "scope"),
        (lambda: Rate(1, default=-1), "default"),
        (lambda: Slots(1, unit=""), "unit"),
        (lambda: Limiter(), "limits"),
        (lambda: Limiter(5), "limits"),
        (lambda: Limiter(Rate(1), headroom=1), "headroom"),
        (lambda: Limiter(Rate(1), margin=-1), "margin"),
        (lambda: Limiter(Rate(1), pace=0), "pace"),
        (lambda: Limiter(Rate(1), store="postgres://x"), "store"),
        (lambda: Limiter(Rate(1), store="sqlite:///x.db"), "name"),
        (lambda: tokens().reserve(), "tokens"),
        (lambda: tokens().__aenter__(), "tokens"),
        (lambda: tokens().reserve(tokens=-1), "tokens"),
        (lambda: tokens().reserve(tokens=math.nan), "tokens"),
        (lambda: tokens().reserve(tokens=1, requests=2), "requests"),
        (lambda: tokens().reserve(tokens=1, cost={"tokns": 1}), "tokns"),
        (lambda: tokens().reserve(tokens=1, max_wait=-1), "max_wait"),
        (lambda: Limiter(Rate(1)).reserve(tokens=1), "tokens"),
    ],
)
def test_bad_arguments_fail_by_name(make, named):
    with pytest.raises((ValueError, TypeError), match=named):
        make()


@pytest.mark.parametrize(
    "name",
    [
        "NeverFits",
        "WaitTooLong",
        "QuotaExhausted",
        "RetriesExhausted",
        "StoreUnavailable",
        "JobFailed",
    ],
)
def test_errors_survive_pickling(name):
    error = getattr(aiosluice, name)("Too much.", sent=True, retry_after=3)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.sent, copy.retry_after) == (type(error), True, 3)
    assert str(copy) == "Too much. The request was sent."
    assert isinstance(copy, aiosluice.SluiceError)


@virtual
@pytest.mark.parametrize("sizes", [(1, 3, 1), (3, 1, 1), (1, 1, 3)])
async def test_calls_wait_behind_each_other_only_under_the_same_limit_on_a_meter(sizes):
    store = MemoryStore()
    limiters = [Limiter(Rate(size, unit="tokens"), store=store, margin=0) for size in sizes]
    small, twin, large = sorted(limiters, key=repr)
    await admit(small, tokens=0.5)
    calls = admit(small, tokens=1), admit(twin, tokens=0.5), admit(large, tokens=0.5)
    assert await asyncio.gather(*calls) == [about(60), about(120), about(0)]
