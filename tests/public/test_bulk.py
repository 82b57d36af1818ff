"""bulk(): what it takes, what it gives, and what it leaves behind."""

import asyncio
import itertools
import sys

import anyio
import pytest

from aiosluice.bulk import Outcome, bulk
from aiosluice.errors import QuotaExhausted

pytestmark = pytest.mark.looptime


async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds * 10


async def trickle(items):
    for item in items:
        await asyncio.sleep(0.01)
        yield item


async def collect(*args, **options):
    async with bulk(*args, **options) as outcomes:
        return [outcome async for outcome in outcomes]


@pytest.fixture
def no_task_left():
    """Give a check that only the tasks alive at its first call are alive at its second."""
    seen = []

    def check():
        seen.append(asyncio.all_tasks())
        assert seen[-1] == seen[0]

    return check


@pytest.mark.parametrize("source", [list, iter, trickle])
async def test_outcomes_come_as_they_finish_or_in_order(source):
    first, second, third = Outcome(0, 3, 30), Outcome(1, 1, 10), Outcome(2, 2, 20)
    assert await collect(nap, source([3, 1, 2])) == [second, third, first]
    assert await collect(nap, source([3, 1, 2]), ordered=True) == [first, second, third]
    assert await collect(nap, source([])) == []


async def test_one_failure_does_not_stop_the_rest():
    async def invert(number):
        if number == 2:
            gone = asyncio.get_running_loop().create_future()
            gone.cancel()
            await gone
        return 1 / number

    zero, one, two, four = await collect(invert, [0, 1, 2, 4], concurrency=1)
    assert (one.result(), four.value, four.error) == (1, 0.25, None)
    assert isinstance(two.error, asyncio.CancelledError)
    with pytest.raises(ZeroDivisionError):
        zero.result()


@pytest.mark.parametrize("ordered", [False, True])
async def test_an_endless_source_is_read_only_as_outcomes_are(ordered):
    source = itertools.count()
    async with bulk(nap, source, concurrency=5, ordered=ordered) as outcomes:
        await anext(outcomes)
        await asyncio.sleep(1000)
    assert next(source) == 6


@pytest.mark.parametrize(("options", "seconds"), [({}, 60), ({"concurrency": 100}, 300)])
async def test_the_default_concurrency_fills_500_slow_calls_a_minute(options, seconds):
    start = asyncio.get_running_loop().time()
    assert len(await collect(nap, [60] * 500, **options)) == 500
    assert asyncio.get_running_loop().time() - start == pytest.approx(seconds)


async def test_a_spent_quota_stops_the_taking_and_running_calls_finish():
    async def spend(number):
        if number == 2:
            raise QuotaExhausted("No credit.")
        return await nap(1)

    source = itertools.count()
    outcomes = await collect(spend, source, concurrency=4, ordered=True)
    assert [outcome.value for outcome in outcomes] == [10, 10, None, 10]
    assert isinstance(outcomes[2].error, QuotaExhausted)
    assert next(source) == 4


async def test_a_spent_quota_ends_the_wait_for_an_idle_source():
    async def idle():
        yield 1
        await asyncio.Event().wait()

    async def spend(number):
        raise QuotaExhausted("No credit.")

    assert [outcome.item for outcome in await collect(spend, idle())] == [1]


async def test_the_sources_error_follows_the_outcomes_of_what_it_gave():
    def broken():
        yield from (1, 2)
        raise OSError("unreadable")

    values = []
    with pytest.raises(OSError, match="unreadable"):
        async with bulk(nap, broken()) as outcomes:
            async for outcome in outcomes:
                values.append(outcome.value)
    assert values == [10, 20]


async def test_break_leaves_no_task(no_task_left):
    no_task_left()
    async with bulk(nap, itertools.count(1)) as outcomes:
        async for outcome in outcomes:
            assert outcome.value == 10
            break
    no_task_left()


async def test_the_callers_error_comes_out_as_it_is(no_task_left):
    no_task_left()
    with pytest.raises(KeyError):
        async with bulk(nap, itertools.count(1)):
            await asyncio.sleep(2)
            raise KeyError
    no_task_left()


@pytest.mark.parametrize("deadline", [asyncio.timeout, anyio.fail_after])
async def test_cancellation_leaves_no_task(deadline, no_task_left):
    no_task_left()
    with pytest.raises(TimeoutError):
        if deadline is asyncio.timeout:
            async with deadline(2.5):
                await collect(nap, itertools.count(1))
        else:
            with deadline(2.5):
                await collect(nap, itertools.count(1))
    no_task_left()


async def test_progress_goes_to_stderr(capsys):
    await collect(nap, [1, 2, 3], progress=True)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert printed.out == ""


async def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ValueError, match="at least 1, not 0"):
        await collect(nap, [1], concurrency=0)
    with pytest.raises(TypeError, match="not iterable"):
        await collect(nap, 7)
    monkeypatch.setitem(sys.modules, "rich.console", None)
    with pytest.raises(ImportError, match="`cli` extra"):
        await collect(nap, [1], progress=True)
