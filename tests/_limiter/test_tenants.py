"""Waiting tenants share the scarce limit by their weights, and limits change while calls wait."""

import asyncio
import itertools
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    about,
    admit,
    busiest,
    counting_our_function_calls,
    measuring_memory,
    now,
    run_virtual,
    start,
    used,
    virtual,
)

from aiosluice import Limiter, NeverFits, Rate, Slots, WaitTooLong, call_options

TOKENS = Rate(10_000, unit="tokens")


async def order_served(limiter, calls):
    """Queue (tenant, options) pairs behind a held slot, and give their numbers as served."""
    served = []

    async def one(number, tenant, options):
        async with limiter.reserve(tenant=tenant, **options):
            served.append(number)

    async with limiter.reserve():
        tasks = [await start(one(number, *call)) for number, call in enumerate(calls)]
        while (await limiter.status()).waiting < len(calls):
            await asyncio.sleep(0.01)
    await asyncio.gather(*tasks)
    return served


async def shares(limiter, seconds, callers=30, **tenants):
    """Each tenant's callers make calls of (reserved, used) tokens. Gives its part of the use."""
    spent = Counter()

    async def caller(tenant, reserved, really):
        while True:
            await admit(limiter, 0.5, really, tokens=reserved, tenant=tenant)
            spent[tenant] += really

    tasks = [await start(caller(t, *sizes)) for _ in range(callers) for t, sizes in tenants.items()]
    await asyncio.sleep(59)
    spent.clear()  # the first to call took the first window, as nobody else was waiting
    await asyncio.sleep(seconds)
    for task in tasks:
        task.cancel()
    return {tenant: amount / spent.total() for tenant, amount in spent.items()}, spent.total()


async def test_tenants_take_turns_by_weight_and_keep_their_own_order(worker):
    limiter = Limiter(Slots(1), store=worker(), name="b", weights={"gold": 2})
    served = await order_served(limiter, [("flood", {})] * 30 + [("gold", {})] * 30)
    assert sum(number >= 30 for number in served[:30]) == about(20, within=1)
    assert [n for n in served if n < 30] == list(range(30))
    assert [n for n in served if n >= 30] == list(range(30, 60))
    await limiter.aclose()


async def test_a_window_that_opens_at_once_is_shared_too(worker):
    limiter = Limiter(Rate(30, per=1.5), store=worker(), name="b", weights={"gold": 2})
    served = []

    async def one(tenant):
        async with limiter.reserve(tenant=tenant):
            served.append(tenant)

    async with limiter.reserve(requests=30):
        await asyncio.gather(*map(one, ["flood"] * 30 + ["gold"] * 30))
    assert served[:30].count("gold") == about(20, within=1)
    await limiter.aclose()


@virtual
async def test_a_tenants_calls_keep_their_order_across_models():
    calls = [("a", {"model": model}) for model in "xxxyxzyx"] + [("b", {})] * 8
    served = await order_served(Limiter(Slots(1)), calls)
    assert [n for n in served if n < 8] == list(range(8))
    assert served.index(8) <= 1


@virtual
async def test_calls_that_name_no_tenant_are_one_more_tenant():
    served = await order_served(Limiter(Slots(1)), [(None, {})] * 50 + [("late", {})])
    assert served.index(50) <= 1


@virtual
async def test_background_calls_yield_to_every_tenant():
    calls = [("a", {"background": True})] * 3 + [("b", {})] * 3
    assert await order_served(Limiter(Slots(1), headroom=0), calls) == [3, 4, 5, 0, 1, 2]


@virtual
@pytest.mark.parametrize("more", [(), (Rate(1000),), (Slots(5),)])
async def test_shares_are_of_what_was_really_used(more):
    limiter = Limiter(TOKENS, *more, weights={"small": 2})
    parts, total = await shares(limiter, 600, small=(50, 50), large=(900, 900), vague=(2000, 100))
    assert parts == pytest.approx({"small": 0.5, "large": 0.25, "vague": 0.25}, abs=0.02)
    assert total > 80_000


@virtual
async def test_a_tenant_that_calls_one_at_a_time_gets_no_more_than_its_share():
    limiter, served = Limiter(Rate(100), weights={"flood": 9}), []

    async def one_at_a_time():
        while True:
            served.append(await admit(limiter, 0.1, tenant="steady"))

    flood = asyncio.gather(*(admit(limiter, tenant="flood") for _ in range(2000)))
    steady = await start(one_at_a_time())
    await flood
    steady.cancel()
    assert len(served) / (len(served) + 1900) == pytest.approx(0.1, abs=0.02)


@virtual
async def test_requests_are_shared_where_they_are_the_scarce_limit():
    parts, _ = await shares(Limiter(Rate(20), TOKENS), 600, small=(10, 10), large=(90, 90))
    assert parts["large"] == pytest.approx(0.9, abs=0.02)


@virtual
async def test_use_of_one_model_does_not_count_against_a_tenant_on_another():
    limiter, turns = Limiter(Rate(10, per=1), margin=0), []

    async def one(tenant, model):
        await admit(limiter, tenant=tenant, model=model)
        turns.append((tenant, model))

    calls = [("a", "x")] * 300 + [("a", "y"), ("b", "y")] * 100
    await asyncio.gather(*itertools.starmap(one, calls))
    assert [t for t, model in turns if model == "y"][:100].count("a") == about(50, within=1)


@virtual
async def test_an_idle_tenant_banks_no_credit():
    limiter = Limiter(Rate(10, per=1), margin=0)
    await admit(limiter, tenant="idle")
    flood = [await start(admit(limiter, tenant="flood")) for _ in range(600)]
    await asyncio.sleep(30.5)
    await asyncio.gather(*(admit(limiter, tenant="idle") for _ in range(100)))
    assert now() == about(50.5, within=1.5)
    await asyncio.gather(*flood)


@virtual
async def test_a_lone_tenant_gets_the_whole_quota():
    limiter = Limiter(Rate(100), margin=0, weights={"other": 9})
    times = await asyncio.gather(*(admit(limiter, tenant="a") for _ in range(300)))
    assert Counter(map(round, times)) == {0: 100, 60: 100, 120: 100}


@virtual
async def test_a_flood_leaves_room_for_tenants_that_call_now_and_then():
    limiter, waits = Limiter(Rate(100), margin=0), []
    await admit(limiter, tenant="t0")
    flood = asyncio.gather(*(admit(limiter, tenant="flood") for _ in range(1000)))
    await asyncio.sleep(120)
    for number in range(40):
        await asyncio.sleep(11)
        waits.append(-now() + await admit(limiter, tenant=f"t{number % 4}"))
    assert sorted(waits)[37] < 1
    assert max(await flood) < 661
    assert busiest(await flood, 60) <= 100


@virtual
@pytest.mark.parametrize(("workers", "size"), [(1, 700), (3, 300), (20, 50)])
async def test_a_flood_from_a_few_workers_leaves_room_too(workers, size):
    limiter, waits, served = Limiter(TOKENS, margin=0), [], []

    async def worker():
        while now() < 600:
            served.append(await admit(limiter, 0.5, tokens=size, tenant="flood"))

    await admit(limiter, tokens=40, tenant="t0")
    flood = asyncio.gather(*(worker() for _ in range(workers)))
    await asyncio.sleep(65)
    for number in range(70):
        await asyncio.sleep(7)
        waits.append(-now() + await admit(limiter, tokens=40, tenant=f"t{number % 4}"))
    await flood
    assert max(waits) < 1
    assert size * sum(at < 600 for at in served) > 90_000


@virtual
async def test_room_is_not_kept_in_a_window_that_has_never_been_full():
    limiter = Limiter(Rate(100))
    for tenant in ["other"] + ["busy"] * 99:
        await admit(limiter, tenant=tenant)
    assert now() == 0


@virtual
async def test_a_tenant_with_few_small_calls_at_a_time_gets_its_share():
    parts, total = await shares(Limiter(TOKENS), 600, 3, small=(30, 30), large=(800, 800))
    assert parts["small"] == pytest.approx(0.5, abs=0.04)
    assert total > 93_000


@virtual
async def test_an_absurd_settlement_holds_up_only_one_window():
    limiter = Limiter(TOKENS, margin=0)
    await admit(limiter, tokens=10_000)
    calls = [admit(limiter, 0, 1e305, tokens=6000, tenant="a")]
    calls += [admit(limiter, tokens=6000, tenant=tenant) for tenant in "ab"]
    assert await asyncio.gather(*calls) == [about(60), about(180), about(120)]


@virtual
async def test_an_endless_supply_of_new_tenants_does_not_starve_a_flood():
    limiter = Limiter(Rate(10, per=1), margin=0)
    flood = asyncio.gather(*(admit(limiter, tenant="flood") for _ in range(30)))
    others = []
    while not flood.done() and now() < 100:
        others.append(await start(admit(limiter, tenant=f"t{len(others)}")))
        await asyncio.sleep(0.1)
    assert flood.done()
    await asyncio.gather(*others)


async def test_a_tenant_is_capped_inside_the_quota(worker):
    limiter = Limiter(Rate(5), Rate(2, scope=("tenant",)), store=worker(), name="b")
    for tenant in "a", "a", "b", "b", 'c"\n':
        await admit(limiter, tenant=tenant, max_wait=1)
    with pytest.raises(WaitTooLong, match="limit of 5 requests"):
        await admit(limiter, tenant="d", max_wait=1)
    rows = {row.scope: row.used for row in (await limiter.status()).limits if row.used}
    assert rows == {"": 5, "tenant=a": 2, "tenant=b": 2, 'tenant=c"\n': 1}
    await limiter.aclose()


@virtual
async def test_a_capped_tenant_holds_up_nobody_and_is_owed_nothing():
    limiter = Limiter(Rate(10, per=1), Rate(200, per=100, scope=("tenant",)), margin=0)
    await asyncio.gather(*(admit(limiter, tenant="capped") for _ in range(200)))
    capped = asyncio.gather(*(admit(limiter, tenant="capped") for _ in range(50)))
    times = await asyncio.gather(*(admit(limiter, tenant=f"t{n % 5}") for n in range(1000)))
    assert max(times) < 126
    assert max(await capped) > 120  # it has a sixth of the quota from 100 s on, and not all


@virtual
async def test_max_queue_sheds_the_tenant_that_floods():
    limiter = Limiter(Rate(1, per=10), max_queue=6, margin=0)
    flood = [await start(admit(limiter, tenant="flood")) for _ in range(10)]
    others = [await start(admit(limiter, tenant=tenant)) for tenant in "aab"]
    outcomes = await asyncio.gather(*flood, return_exceptions=True)
    assert [isinstance(each, WaitTooLong) for each in outcomes] == [False] * 4 + [True] * 6
    assert "max_queue=6" in str(outcomes[4])
    assert max(await asyncio.gather(*others)) <= 50.1


@virtual
async def test_max_wait_is_judged_by_the_tenants_own_place():
    limiter = Limiter(Rate(2, per=10), margin=0)
    flood = asyncio.gather(*(admit(limiter, tenant="flood") for _ in range(100)))
    await asyncio.sleep(1)
    assert await admit(limiter, tenant="other", max_wait=15) == about(10)
    with pytest.raises(WaitTooLong):
        await admit(limiter, tenant="flood", max_wait=15)
    await flood


@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, "a", "b", "c"]),
            st.sampled_from("xy"),
            st.integers(0, 100),
            st.sampled_from(["stay", "stay", "stay", "cancel", "hurry", "background", "change"]),
            st.sampled_from([0, 0, 0, 0.3, 4]),
        ),
        max_size=60,
    )
)
def test_any_mix_of_calls_ends_and_keeps_within_the_limits(calls):
    def limits(slots):
        cap = Rate(150, per=7, unit="tokens", scope=("tenant",))
        return Rate(4, per=2), Rate(200, per=5, unit="tokens", scope=()), cap, Slots(slots)

    async def main():
        limiter, tasks = Limiter(*limits(3), margin=0, max_queue=20, weights={"a": 3}), []
        for tenant, model, tokens, manner, gap in calls:
            options = {"hurry": {"max_wait": 3}, "background": {"background": True}}.get(manner, {})
            work = admit(
                limiter, 1, tokens // 2, tokens=tokens, tenant=tenant, model=model, **options
            )
            tasks.append(await start(work))
            await asyncio.sleep(gap)
            if manner == "cancel":
                tasks[len(tasks) // 2].cancel()
            elif manner == "change":
                limiter.set_limits(*limits(1 + tokens % 3))
        async with asyncio.timeout(1000):
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(o, float | WaitTooLong | asyncio.CancelledError) for o in outcomes)
        times = [
            o for o, c in zip(outcomes, calls, strict=True) if type(o) is float and c[1] == "x"
        ]
        assert not times or busiest(times, 2) <= 4
        await asyncio.sleep(8)
        assert not any(row.used or row.waiting for row in (await limiter.status()).limits)

    run_virtual(main())


@pytest.mark.parametrize("whose", [lambda n: {"tenant": f"t{n}"}, lambda n: {"key": f"k{n}"}])
def test_the_work_for_a_call_does_not_grow_with_the_tenants_or_keys_that_wait(whose):
    async def work(count):
        limiter = Limiter(Rate(50, per=1, scope=()), Rate(9, scope=("tenant", "key")), Slots(20))
        with counting_our_function_calls() as counted, call_options(tenant="one"):
            await asyncio.gather(
                *(admit(limiter, 0.01, **whose(n % count)) for n in range(2 * count))
            )
        return counted.calls / count

    assert run_virtual(work(2000)) < 1.3 * run_virtual(work(200))


@virtual
async def test_idle_tenants_cost_nothing():
    limiter = Limiter(Rate(500, per=1), Rate(9, per=1, scope=("tenant",)))

    async def crowd(prefix):
        await asyncio.gather(*(admit(limiter, tenant=f"{prefix}{n}") for n in range(3000)))
        await asyncio.sleep(100)

    await crowd("warm")
    with measuring_memory() as held:
        await crowd("first")
        before = held()  # tables have grown, and asyncio's too
        await crowd("second")
        assert held() - before < 3000 * 100


@virtual
async def test_call_options_reach_every_way_of_entering_a_limiter():
    limiter = Limiter(Rate(3, scope=("tenant",)))
    decorated = limiter(asyncio.sleep)
    with call_options(tenant="outer", max_wait=0), call_options(tenant="a"):
        async with limiter:
            await decorated(0)
            await asyncio.create_task(admit(limiter))
        with pytest.raises(WaitTooLong):
            await admit(limiter)
        await admit(limiter, tenant="b")
    await admit(limiter)
    rows = {row.scope: row.used for row in (await limiter.status()).limits}
    assert rows == {"tenant=a": 3, "tenant=b": 1, "": 1}


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: Limiter(Rate(1), weights={"a": 0}), ValueError, "weight of 'a'"),
        (lambda: Limiter(Rate(1), weights=[2]), TypeError, "weights must map"),
        (lambda: Limiter(Rate(1), weights={1: 2}), TypeError, "must be text"),
        (lambda: Limiter(Rate(1)).reserve(tenant=7), TypeError, "tenant must be text"),
        (lambda: call_options(tenant=7), TypeError, "tenant must be text"),
        (lambda: call_options(max_wait=-1), ValueError, "max_wait"),
        (lambda: call_options(cost={"dollars": "1"}), TypeError, "dollars must be a number"),
        (lambda: call_options(tenant="a")(admit), TypeError, "not callable"),
        (lambda: Limiter(Rate(1), weights={"a": 1e-300}), ValueError, "from 1e-9"),
        (lambda: Limiter(Rate(1)).set_limits(), ValueError, "at least one"),
        (lambda: Limiter(Rate(1)).set_limits([Rate(2)]), TypeError, "not list"),
        (lambda: Limiter(Rate(1)).set_limits(TOKENS), ValueError, "does not count 'tokens'"),
        (lambda: Limiter(Rate(1)).set_limits(Slots(1)), ValueError, "has no Slots"),
    ],
)
def test_mistakes_are_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()


@pytest.mark.parametrize("tenant", [None, "a"])
async def test_waiting_calls_follow_a_raised_limit_in_their_order(worker, tenant):
    limiter = Limiter(Rate(2), store=worker(), name="b")
    tasks = [await start(admit(limiter, tenant=tenant)) for _ in range(8)]
    await asyncio.gather(*tasks[:2])
    limiter.set_limits(Rate(5))
    await asyncio.gather(*tasks[:5])
    assert await used(limiter, "requests") == 5
    assert not any(task.done() for task in tasks[5:])
    limiter.set_limits(Rate(8))
    await asyncio.gather(*tasks)
    await limiter.aclose()


@virtual
async def test_waiting_calls_follow_a_lowered_limit_or_fail_if_they_no_longer_fit():
    limiter = Limiter(TOKENS, margin=0)
    await admit(limiter, tokens=10_000)
    large, *small = [await start(admit(limiter, tokens=n)) for n in (5000, 600, 600)]
    made_before = limiter.reserve(tokens=2000)
    limiter.set_limits(Rate(1000, unit="tokens"))
    with pytest.raises(NeverFits):
        await large
    with pytest.raises(NeverFits):
        await made_before.__aenter__()
    assert await asyncio.gather(*small) == [about(60), about(120)]


async def test_limits_may_be_changed_from_another_thread(worker):
    limiter = Limiter(Slots(1), store=worker(), name="b")
    async with limiter:
        second = await start(admit(limiter))
        thread = threading.Thread(target=limiter.set_limits, args=[Slots(2)])
        thread.start()
        assert await second
    thread.join()
    await limiter.aclose()


async def test_a_call_that_blocks_the_loop_goes_ahead_of_other_tenants_on_it():
    limiter = Limiter(Slots(1))
    async with limiter:
        first = await start(limiter.reserve(tenant="a").__aenter__())
        other = await start(admit(limiter, tenant="b"))
    held = await first  # "a" has had its turn, so "b" is next
    release = threading.Timer(0.05, held.__exit__, [None] * 3)
    release.start()
    with limiter.reserve(tenant="a", max_wait=5):
        assert not other.done()
    await other
    release.join()
