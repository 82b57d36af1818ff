"""One table of a meter's rules, run through all three stores, which must agree.

A case is a provider and a list of steps. A step makes calls through a session to a server that
answers as the step says, gives a meter an update, or checks what `status()` shows.
"""

import asyncio
from math import inf
from types import SimpleNamespace

import pytest
from support import KEY, admit, now, reply, serve, session, virtual

from aiosluice import (
    Limiter,
    NeverFits,
    Provider,
    Rate,
    RetriesExhausted,
    Retry,
    Slots,
    WaitTooLong,
)
from aiosluice._core.feedback import Counted, Pause, Remaining, Restrict, Resume, Spent
from aiosluice._core.limits import Scope

SENT, WAITS, NEVER = "sent", "waits", "never"
HOURS = 36_000  # a period over which a bucket refills next to nothing while a test runs


def acme(*limits, **options):
    """A provider that tries no call twice, and whose headers describe a window of a minute."""
    return Provider("acme", *limits, retry=Retry(attempts=1), window=60, **options)


def points(limit, per=60):
    return Rate(limit, per, "points")


def bucket(burst):
    return Rate(10, HOURS, "points", burst=burst)


def says(remaining, limit=None, reset=60):
    stated = {} if limit is None else {"x_ratelimit_limit": limit}
    return {"x_ratelimit_remaining": remaining, "x_ratelimit_reset": reset, **stated}


def refuses(seconds):
    return {"status": 429, "retry_after_ms": round(seconds * 1000)}


def calls(*outcomes, cost=None, answer=None, background=False, max_wait=0):
    async def step(scene):
        scene.answer = answer or {}
        options = {"cost": cost and {"points": cost}, "background": background}
        seen = []
        for _ in outcomes:
            before = len(scene.server.seen)
            try:
                async with scene.api.get("/x", max_wait=max_wait, **options) as response:
                    await response.read()
                seen.append(SENT)
            except NeverFits:
                seen.append(NEVER)
            except (WaitTooLong, RetriesExhausted):
                seen.append(SENT if len(scene.server.seen) > before else WAITS)
        assert seen == list(outcomes)

    return step


async def row_of(scene, unit):
    (row,) = [row for row in (await scene.api.status()).limits if row.unit == unit]
    return row


def shows(unit="requests", **fields):
    async def step(scene):
        row = await row_of(scene, unit)
        assert {field: getattr(row, field) for field in fields} == fields

    return step


def hears(update, unit="requests", kind="server"):
    """Give one meter an update, as a reply or the learner would."""

    async def step(scene):
        (origin,) = scene.api._client.origins.values()
        (quota,) = [
            quota
            for quota in origin.limiter.quotas(Scope(KEY)).all
            if (quota.id.unit, quota.id.kind) == (unit, kind)
        ]
        origin.limiter._scheduler().counts.update(quota, update)

    return step


def uses_about(unit, amount):
    async def step(scene):
        assert (await row_of(scene, unit)).used == pytest.approx(amount, abs=0.1)

    return step


CASES = {
    "a window admits exactly its limit": (
        acme(Rate(3)),
        [calls(SENT, SENT, SENT, WAITS), shows(used=3, limit=3)],
    ),
    "room comes back after a window": (
        acme(Rate(1, per=0.2)),
        [calls(SENT, SENT, SENT, max_wait=10)],
    ),
    "a slot comes back when its call ends": (acme(Slots(1)), [calls(SENT, SENT, max_wait=10)]),
    "a call takes all of its limits or none": (
        acme(Rate(5), points(10)),
        [calls(SENT, WAITS, cost=6), shows(used=1), calls(SENT, cost=4), shows("points", used=10)],
    ),
    "fractions add up to the limit": (
        acme(points(0.3)),
        [calls(SENT, SENT, SENT, WAITS, cost=0.1)],
    ),
    "the server cannot raise the user's limit": (
        acme(Rate(3)),
        [calls(SENT, SENT, SENT, WAITS, answer=says(99, limit=100)), shows(limit=3)],
    ),
    "the server lowers the user's limit": (
        acme(Rate(9)),
        [calls(SENT, SENT, WAITS, answer=says(99, limit=2)), shows(limit=2)],
    ),
    "the server's limit replaces a guess": (
        acme(Rate(2, assumed=True)),
        [calls(SENT, SENT, SENT, SENT, WAITS, answer=says(99, limit=4)), shows(limit=4)],
    ),
    "a reply without a limit keeps the one that was announced": (
        acme(Rate(9)),
        [calls(SENT, answer=says(99, limit=3)), calls(SENT, SENT, WAITS, answer=says(99))],
    ),
    "what remains caps the count": (
        acme(Rate(9)),
        [calls(SENT, answer=says(2)), shows(allowed=3), calls(SENT, SENT, WAITS)],
    ),
    "a newer reply lifts the cap": (
        acme(Rate(9)),
        [calls(SENT, answer=says(1)), calls(SENT, answer=says(2)), calls(SENT, SENT, WAITS)],
    ),
    "a late reply with more remaining frees only what its call was counted twice for": (
        acme(Rate(9)),
        [
            calls(SENT, answer=says(1)),
            hears(Remaining(0, 5, 60, 0, unpinned=1), kind="count"),
            shows(allowed=3),
            hears(Remaining(0, 5, 60, 0), kind="count"),
            shows(allowed=3),
        ],
    ),
    "a late reply with the same remaining moves the reset": (
        acme(Rate(9)),
        [
            calls(SENT, answer=says(1, reset=0.001)),
            hears(Remaining(0, 1, 60, 0), kind="count"),
            calls(SENT, WAITS, max_wait=2),
        ],
    ),
    "after the reset one call passes the cap": (
        acme(Rate(9)),
        [calls(SENT, answer=says(0, reset=0.2)), calls(SENT, WAITS, answer=says(0), max_wait=10)],
    ),
    "a pause holds back a call that fits": (
        acme(Rate(9)),
        [calls(SENT, answer=refuses(30)), calls(WAITS, max_wait=10)],
    ),
    "a pause ends": (
        acme(Rate(9)),
        [calls(SENT, answer=refuses(0.2)), calls(SENT, SENT, SENT, max_wait=10)],
    ),
    "a pause alone holds back a call, with no cap beside it": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Pause(30)),
            hears(Remaining(mark=inf, remaining=5, reset=60, limit=0)),
            calls(WAITS, max_wait=10),
        ],
    ),
    "a restriction holds a window under its limit until it is lifted": (
        acme(points(100)),
        [
            calls(SENT, cost=40),
            hears(Restrict(allowed=50), "points", "count"),
            shows("points", allowed=50),
            calls(SENT, WAITS, cost=10),
            hears(Restrict(), "points", "count"),
            shows("points", allowed=inf),
            calls(SENT, WAITS, cost=50),
        ],
    ),
    "a learned window counts what the server has accepted": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Restrict(allowed=3, window=60)),
            hears(Spent(1, 1)),
            hears(Spent(1, 0)),
            hears(Spent(1, 1, age=61)),
            calls(SENT, SENT, WAITS),
            shows("allowance", learned="3 requests per 60 s"),
        ],
    ),
    "a learned window takes in calls from before it was learned": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Restrict(allowed=3, window=60)),
            hears(Counted(2, age=10)),
            hears(Counted(2, age=61)),
            calls(SENT, WAITS),
        ],
    ),
    "resuming leaves a pause in force": (
        acme(Rate(9)),
        [calls(SENT), hears(Pause(30)), hears(Resume()), calls(WAITS, max_wait=10)],
    ),
    "a learned window has room again": (
        acme(Rate(9)),
        [calls(SENT), hears(Restrict(1, window=0.2)), calls(SENT, SENT, SENT, max_wait=10)],
    ),
    "a learned pace spaces calls until it is lifted": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Restrict(pace=0.01)),
            calls(WAITS),
            shows("allowance", rate=0.01),
            hears(Restrict()),
            calls(SENT, SENT),
        ],
    ),
    "a learned pace gives back a turn that was not used": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Restrict(pace=0.01)),
            hears(Spent(1, 0)),
            calls(SENT, WAITS),
        ],
    ),
    "a learned cap on calls in flight holds": (
        acme(Rate(9)),
        [
            calls(SENT),
            hears(Restrict(in_flight=1)),
            calls(SENT, SENT),
            hears(Restrict(in_flight=0)),
            calls(WAITS),
        ],
    ),
    "a bucket admits exactly its burst": (
        acme(Rate(9, HOURS, burst=3)),
        [calls(SENT, SENT, SENT, WAITS), shows(limit=9, burst=True), uses_about("requests", 3)],
    ),
    "a bucket refills": (acme(Rate(600, burst=1)), [calls(SENT, SENT, SENT, max_wait=10)]),
    "a bucket has no window": (acme(Rate(1, HOURS, burst=2)), [calls(SENT, SENT, WAITS)]),
    "a call over the burst never fits": (
        acme(bucket(10)),
        [calls(NEVER, cost=11), calls(SENT, cost=10)],
    ),
    "fractions add up to the burst": (
        acme(bucket(0.3)),
        [calls(SENT, SENT, SENT, WAITS, cost=0.1)],
    ),
    "a call that a bucket denies takes nothing of a window": (
        acme(Rate(5), bucket(10)),
        [calls(SENT, WAITS, cost=6), shows(used=1), calls(SENT, cost=4)],
    ),
    "a call that a window denies takes nothing of a bucket": (
        acme(Rate(1), bucket(10)),
        [calls(SENT, WAITS, cost=3), uses_about("points", 3)],
    ),
    "a bucket takes back what was not used, but never holds more than its burst": (
        acme(bucket(10)),
        [
            calls(SENT, cost=10),
            hears(Spent(10, 6), "points", "bucket"),
            calls(SENT, WAITS, cost=4),
            hears(Spent(50, 0), "points", "bucket"),
            calls(SENT, SENT, WAITS, cost=5),
        ],
    ),
    "a bucket is charged past its burst": (
        acme(bucket(10)),
        [calls(SENT, cost=1), hears(Spent(1, 25), "points", "bucket"), uses_about("points", 25)],
    ),
    "the server's limit is not taken for a bucket's": (
        acme(Rate(9, burst=3)),
        [calls(SENT, answer=says(1, limit=5)), shows(limit=9), calls(SENT, WAITS, answer=says(0))],
    ),
    "the background leaves headroom in a bucket": (
        acme(Rate(9, HOURS, burst=5)),
        [calls(SENT, SENT, SENT, SENT, WAITS, background=True), calls(SENT, WAITS)],
    ),
    "the background may use a burst of one": (
        acme(Rate(9, HOURS, burst=1)),
        [calls(SENT, WAITS, background=True)],
    ),
    "the background leaves headroom": (
        acme(Rate(5)),
        [calls(SENT, SENT, SENT, SENT, WAITS, background=True), calls(SENT, WAITS)],
    ),
    "a background call too large for its share may use the whole limit": (
        acme(points(100)),
        [calls(SENT, cost=90, background=True)],
    ),
    "a large foreground call widens the headroom": (
        acme(points(100)),
        [calls(SENT, cost=40), calls(SENT, SENT, WAITS, cost=10, background=True)],
    ),
    "a large background call does not widen the headroom": (
        acme(points(100)),
        [calls(SENT, SENT, cost=40, background=True)],
    ),
    "a call over the limit never fits": (acme(points(10)), [calls(NEVER, cost=11)]),
}


@pytest.mark.parametrize("case", CASES)
async def test_rule(worker, case):
    provider, steps = CASES[case]
    scene = SimpleNamespace()
    async with (
        serve(lambda request, n: reply(**scene.answer)) as scene.server,
        session(provider, scene.server, store=worker()) as scene.api,
    ):
        for step in steps:
            await step(scene)


async def test_widened_headroom_outlasts_idleness_and_ends_after_three_windows(worker):
    limiter = Limiter(points(100, per=1), store=worker(), name="n", margin=0.3)
    began = now()
    await admit(limiter, cost={"points": 40})
    await asyncio.sleep(2.4)
    await admit(limiter, cost={"points": 1}, key="another")  # so that the store tidies up
    both = [admit(limiter, cost={"points": 35}, background=True, max_wait=20) for _ in range(2)]
    assert max(await asyncio.gather(*both)) - began >= 3
    await asyncio.sleep(1.4)
    for _ in range(2):
        await admit(limiter, cost={"points": 35}, background=True, max_wait=0)
    await limiter.aclose()


@virtual
async def test_widened_headroom_outlasts_the_memory_stores_sweep_of_idle_scopes():
    limiter = Limiter(points(100))
    began = now()
    await admit(limiter, cost={"points": 40})
    await asyncio.sleep(150)
    both = [admit(limiter, cost={"points": 35}, background=True) for _ in range(2)]
    assert [round(at - began) for at in await asyncio.gather(*both)] == [150, 180]
