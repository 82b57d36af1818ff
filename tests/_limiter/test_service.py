"""Headroom, shedding load, status and events."""

import asyncio
import dataclasses
import gc
import logging

import pytest
from support import CHAT, KEY, about, admit, ask, call, chat, now, session, start, used, virtual

from aiosluice import Limiter, QuotaExhausted, Rate, Slots, WaitTooLong, providers
from aiosluice.testing import Userbot

pytestmark = virtual


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(
    ("limit", "headroom", "runs"),
    [
        (Rate(10), 0.2, 8),
        (Rate(10), 0, 10),
        (Rate(15), 0.2, 12),
        (Slots(5), 0.2, 4),
        (Slots(1), 0.2, 1),
    ],
)
async def test_background_calls_leave_headroom(limit, headroom, runs):
    limiter = Limiter(limit, headroom=headroom)
    backlog = [await start(admit(limiter, hold=99, background=True)) for _ in range(20)]
    assert await used(limiter, "requests") == runs
    await cancel(backlog)


async def test_foreground_calls_pass_background_ones():
    limiter = Limiter(Slots(1))
    await start(admit(limiter, hold=1))
    background = await start(admit(limiter, hold=1, background=True))
    assert (await admit(limiter, hold=1), await background) == (about(1), about(2))


async def test_headroom_widens_for_large_foreground_calls_and_narrows_again():
    limiter = Limiter(Rate(1000, unit="tokens"))
    await admit(limiter, tokens=400, used=0)
    backlog = [await start(admit(limiter, tokens=100, background=True)) for _ in range(60)]
    assert await used(limiter) == 600
    await asyncio.sleep(185)
    assert await used(limiter) == 800
    await cancel(backlog)


async def test_a_huge_foreground_call_does_not_remove_the_usual_headroom():
    limiter = Limiter(Rate(1000, unit="tokens"))
    await admit(limiter, tokens=900, used=0)
    backlog = [await start(admit(limiter, tokens=200, background=True)) for _ in range(9)]
    assert await used(limiter) == 800
    await cancel(backlog)


async def test_a_background_call_larger_than_its_share_still_runs():
    assert await admit(Limiter(Rate(100, unit="tokens")), tokens=95, background=True) == 0


@pytest.mark.parametrize("fields", [{"max_tokens": 1024}, {}])
async def test_live_calls_do_not_wait_behind_a_backfill(fields):
    events = []
    async with (
        Userbot(latency=0.03) as server,
        session(providers.userbot(), server, on_event=events.append) as api,
    ):
        await ask(api, **fields)

        async def backfill(worker):
            for i in range(10**6):
                await call(
                    api,
                    "POST",
                    CHAT,
                    json=chat(f"{worker} {i}" * 60, max_tokens=300),
                    background=True,
                )

        backlog, waits = [await start(backfill(i)) for i in range(60)], []
        for _ in range(30):
            await asyncio.sleep(5)
            began = now()
            await call(
                api,
                "POST",
                CHAT,
                json=chat(**fields),
                in_flight=lambda _, t=began: waits.append(now() - t),
            )
        await cancel(backlog)
    assert sorted(waits)[28] < 0.05
    assert server.statuses[429] == 0
    assert sum(c.tokens for c in server.log) > 100_000


async def test_max_wait_fails_at_once_when_the_wait_is_certain():
    limiter = Limiter(Rate(2), margin=0)
    backlog = [await start(admit(limiter)) for _ in range(6)]
    with pytest.raises(TimeoutError, match="2 requests per 60 s") as caught:
        await admit(limiter, max_wait=179)
    assert (now(), caught.value.retry_after, caught.value.sent) == (0, about(180), False)
    assert await admit(limiter, max_wait=181) == about(180)
    await cancel(backlog)


async def test_max_wait_is_waited_out_while_a_refund_may_come():
    limiter = Limiter(Rate(1000, unit="tokens"))
    await start(admit(limiter, hold=3, used=900, tokens=900))
    with pytest.raises(WaitTooLong):
        await admit(limiter, tokens=500, max_wait=2)
    assert now() == about(2)
    with pytest.raises(WaitTooLong):  # and turned away as soon as none can
        await admit(limiter, tokens=500, max_wait=20)
    assert now() == about(3)


async def test_a_call_turned_away_does_not_take_smaller_ones_with_it():
    limiter = Limiter(Rate(1000, unit="tokens"))
    await start(admit(limiter, hold=1, tokens=600))
    large, small = [await start(admit(limiter, tokens=n, max_wait=9)) for n in (900, 100)]
    assert await small == about(1)
    assert isinstance(large.exception(), WaitTooLong)


async def test_max_queue_turns_away_the_overflow_only():
    limiter = Limiter(Slots(1), max_queue=2)
    for _ in range(2):
        results = await asyncio.gather(
            *(admit(limiter, hold=1) for _ in range(5)), return_exceptions=True
        )
        assert [isinstance(result, WaitTooLong) for result in results] == [0, 0, 0, 1, 1]
    assert "max_queue=2" in str(results[-1])
    assert results[-1].retry_after > 0


async def test_max_wait_covers_all_attempts():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        server.script(503, times=9)
        with pytest.raises(WaitTooLong) as caught:
            await call(api, "POST", CHAT, json=chat(max_tokens=5), max_wait=5)
    assert (len(server.log), caught.value.sent) == (3, True)
    assert now() < 5


async def test_status_says_who_waits_and_why():
    limiter = Limiter(Rate(500), Rate(1000, unit="tokens"), name="chat", margin=0)
    whose = {"key": KEY, "model": "m\x1b[2J"}
    await admit(limiter, tokens=900, used=200, **whose)
    calls = [await start(admit(limiter, hold=99, tokens=n, **whose)) for n in (700, 300, 300)]
    await asyncio.sleep(10)
    status = await limiter.status()
    row = next(limit for limit in status.limits if limit.unit == "tokens")
    assert (row.used, row.reserved, row.settled, row.limit) == (900, 700, 200, 1000)
    assert (row.waiting, row.wait, row.cause) == (2, about(50), "count")
    assert (
        "900 of 1,000 tokens per 60 s (700 reserved, 200 settled); 2 waiting on our count"
        in str(status)
    )
    assert KEY not in f"{status} {status!r} {limiter!r}"
    assert "\x1b" not in str(status)
    with pytest.raises(dataclasses.FrozenInstanceError):
        row.used = 0
    await cancel(calls)


async def test_status_names_the_servers_order():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        server.script(429, headers={"Retry-After": "30"})
        task = await start(ask(api, max_tokens=5))
        await asyncio.sleep(10)
        assert "1 waiting on the server's order, about 20 s" in str(await api.status())
        await task


@pytest.mark.parametrize(
    ("limit", "hold", "lines"), [(Rate(1), 0, 1), (Slots(1), 30, 1), (Slots(1), 0.1, 0)]
)
async def test_a_long_wait_logs_one_line(caplog, limit, hold, lines):
    limiter = Limiter(limit)
    with caplog.at_level(logging.INFO, "aiosluice"):
        await asyncio.gather(*(admit(limiter, hold=hold) for _ in range(20)))
    assert len(caplog.records) == lines


async def test_events_follow_a_call_and_cannot_break_it():
    events = []

    def hook(event):
        events.append(event)
        raise RuntimeError("a broken hook")

    async with (
        Userbot(answer=lambda _: 7) as server,
        session(providers.userbot(), server, on_event=hook) as api,
    ):
        server.script(429)
        await ask(api, "four", max_tokens=50)
        server.script(402)
        with pytest.raises(QuotaExhausted):
            await ask(api, max_tokens=50)
    kinds = "admitted throttled settled retried admitted settled admitted settled gave_up"
    assert [event.kind for event in events] == kinds.split()
    assert (events[1].status, events[4].seconds) == (429, about(1.15, 0.16))
    assert (events[5].amounts, events[5].model) == ({"requests": 1, "tokens": 8}, "m")
    assert KEY not in repr(events)


async def test_status_lets_other_tasks_run_and_its_rows_are_plain_records():
    async def count_turns():
        while True:
            turns.append(await asyncio.sleep(0))

    limiter, turns = Limiter(Rate(9), Slots(1, scope=("key",))), []
    for key in range(6000):
        await admit(limiter, key=str(key))
    task = await start(count_turns())
    status = await limiter.status()
    task.cancel()
    order = [(row.scope, row.unit, row.per) for row in status.limits]
    assert (len(order), order == sorted(order), len(turns) > 60) == (12_000, True, True)
    assert dataclasses.asdict(status)["limits"][1]["used"] == 1
    assert not gc.is_tracked(status.limits[0])
