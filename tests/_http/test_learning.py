"""What the gate learns from refusals, against models of real limiters."""

import asyncio
import random
import time

import pytest
from limiters import Bucket, Concurrent, Fixed, Flaky, Load, Sliding, Weighted
from support import CHAT, about, ask, call, chat, now, reply, serve, session, start, virtual

from aiosluice import MemoryStore, Provider, Rate, RetriesExhausted, Retry, SluiceError
from aiosluice.providers import Tokens
from aiosluice.testing import Userbot

pytestmark = virtual

MODELS = {
    "nginx": lambda: Bucket(600, 60, status=503),
    "slow nginx": lambda: Bucket(120, 60, status=503),
    "nginx with a burst": lambda: Bucket(600, 60, burst=20),
    "bucket with Retry-After": lambda: Bucket(600, 60, retry_after=True, burst=20),
    "haproxy": lambda: Weighted(50, 5),
    "haproxy, 3 s": lambda: Weighted(30, 3),
    "fixed": lambda: Fixed(50, 5),
    "fixed, begun earlier": lambda: Fixed(50, 5, offset=2.3),
    "sliding with Retry-After": lambda: Sliding(50, 5, retry_after=True),
    "sliding, 8 s": lambda: Sliding(64, 8),
}
SOME = ["nginx", "nginx with a burst", "haproxy", "fixed", "sliding with Retry-After"]


def provider(model, told):
    return Provider("api", Rate(model.limit, model.per)) if told else Provider("api")


async def learned(gate):
    return [limit.learned for limit in (await gate.status()).limits if limit.learned]


@pytest.mark.parametrize(("told", "least"), [(True, 0.9), (False, 0.85)], ids=["told", "untold"])
@pytest.mark.parametrize("name", MODELS)
async def test_most_of_the_limit_is_used_and_few_sends_are_refused(name, told, least):
    load = Load(MODELS[name]())
    await load.keep_busy(load.client(provider(load.model, told)), 60)
    assert load.lost == 0
    assert load.share() >= least
    assert load.refused_share(since=30) <= 0.03


@pytest.mark.parametrize("name", SOME)
async def test_one_caller_learns_it_too(name):
    load = Load(MODELS[name](), way=0.02)
    await load.keep_busy(load.client(Provider("api")), 60, callers=1)
    assert (load.lost, load.share() >= 0.85, load.refused_share(30) <= 0.03) == (0, True, True)


@pytest.mark.parametrize("name", ["fixed", "sliding with Retry-After"])
async def test_a_right_count_draws_no_refusal(name):
    load = Load(MODELS[name]())
    await load.keep_busy(load.client(provider(load.model, told=True)), 30)
    assert (len(load.accepted), load.refused, await learned(load.transport)) == (300, [], [])


async def test_a_learned_window_is_shown_and_its_burst_is_used():
    load = Load(Sliding(50, 5))
    client = load.client(Provider("api"))
    await load.keep_busy(client, 22)
    assert await learned(load.transport) == ["50 requests per 5 s"]
    await asyncio.sleep(10)
    began, refused = now(), len(load.refused)
    await asyncio.gather(*(client.get("/") for _ in range(45)))
    assert (now() - began < 0.1, len(load.refused)) == (True, refused)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_cap_on_calls_in_flight(status):
    load = Load(Concurrent(5, 0.5, status), service=0.5)
    await load.keep_busy(load.client(Provider("api")), 60)
    assert (load.lost, load.share() >= 0.9, load.refused_share(30) <= 0.03) == (0, True, True)
    assert await learned(load.transport) in (["5 requests at a time"], ["6 requests at a time"])


@pytest.mark.parametrize("factor", [0.4, 3])
@pytest.mark.parametrize("name", ["nginx", "haproxy", "fixed"])
async def test_it_follows_a_limit_that_changes(name, factor):
    load = Load(MODELS[name]())
    client = load.client(Provider("api"))
    await load.keep_busy(client, 30)
    load.model.limit *= factor
    await load.keep_busy(client, 90)
    assert (load.lost, load.share(90) >= 0.9, load.refused_share(90) <= 0.03) == (0, True, True)


@pytest.mark.parametrize("told", [True, False])
async def test_another_program_spends_half(told):
    async def rival():
        while True:
            load.model.wait(1)
            await asyncio.sleep(0.203)

    load = Load(MODELS["nginx with a burst"]())
    task = await start(rival())
    await load.keep_busy(load.client(provider(load.model, told)), 90)
    task.cancel()
    assert (load.lost, load.share(30) >= 0.45, load.refused_share(45) <= 0.03) == (0, True, True)


@pytest.mark.parametrize("told", [True, False])
async def test_tokens_that_are_limited_by_the_second(told):
    def send(client):
        size = round(100 * sizes.lognormvariate(0, 0.7)) + 5
        return client.post(CHAT, params={"size": size}, json=chat("abc " * size, max_tokens=1))

    sizes, load = random.Random(2), Load(Bucket(2000, 1, burst=2000), service=0.3)
    limits = [Rate(120_000, unit="tokens")] if told else []
    client = load.client(Provider("api", *limits, tokens=Tokens()))
    await load.keep_busy(client, 60, send=send)
    assert (load.lost, load.share() >= 0.9, load.refused_share(30) <= 0.03) == (0, True, True)
    assert [text.endswith("tokens a second") for text in await learned(load.transport)] == [True]


async def test_userbot_is_learned_in_tokens_with_no_configuration():
    async def caller(name):
        for i in range(10**6):
            await ask(api, f"{name} {i} " + "word " * 240, max_tokens=1000)

    random.seed(0)
    async with Userbot(latency=(0.01, 0.08)) as server, session(Provider("api"), server) as api:
        tasks = [await start(caller(name)) for name in range(50)]
        await asyncio.sleep(600)
        assert not any(task.done() for task in tasks), "a call was lost"
        for task in tasks:
            task.cancel()
    assert sum(c.tokens for c in server.log) >= 0.92 * 600_000
    assert server.statuses[429] < 100


@pytest.mark.parametrize("status", [429, 503])
async def test_refusals_that_come_at_any_pace_do_not_slow_calls_to_a_crawl(status):
    load = Load(Flaky(1, 1, status, share=0.15), way=0.025)
    await load.keep_busy(load.client(Provider("api")), 40, callers=10)
    assert (load.lost, sum(at > 30 for at, _ in load.accepted) > 150) == (0, True)


@pytest.mark.parametrize("seconds", [1, 10, 120])
async def test_an_outage_teaches_no_limit(seconds):
    load, loop = Load(Flaky(1, 1, 503), way=0.1), asyncio.get_running_loop()
    loop.call_at(10, setattr, load.model, "share", 1)
    loop.call_at(10 + seconds, setattr, load.model, "share", 0)
    await load.keep_busy(load.client(Provider("api")), 10 + seconds + 30, callers=5)
    assert sum(at > now() - 10 for at, _ in load.accepted) == about(250, 10)


def refuse_all(model, seconds, wait=1):
    usual, until = model.wait, now() + seconds
    model.wait = lambda size: wait if now() < until else usual(size)


async def seconds_for(client, calls):
    began = now()
    await asyncio.gather(*(client.get("/") for _ in range(calls)))
    return now() - began


@pytest.mark.parametrize("seconds", [10, 60])
async def test_one_spell_of_429s_does_not_undo_a_proven_pace(seconds):
    load = Load(Bucket(600, 60), way=0.1)
    client = load.client(Provider("api"))
    await load.keep_busy(client, 20)
    refuse_all(load.model, seconds)
    await load.keep_busy(client, seconds + 50)
    assert (load.lost, load.share(now() - 20) >= 0.9) == (0, True)


async def test_a_long_window_behind_a_pace_is_used_whole():
    load, window = Load(Bucket(600, 60)), Sliding(300, 60)
    by_pace = load.model.wait
    load.model.wait = lambda size: by_pace(size) or window.wait(size)
    await load.keep_busy(load.client(Provider("api")), 300)
    assert (load.lost, len(load.accepted) > 1450, load.refused_share(0) < 0.08) == (0, True, True)


@pytest.mark.parametrize("name", ["fixed", "haproxy"])
async def test_a_spell_that_passed_for_a_long_window_is_found_out(name):
    load = Load(MODELS[name]())
    usual = load.model.wait
    load.model.wait = lambda size: 1 if len(load.accepted) >= 50 and now() < 29 else usual(size)
    client = load.client(Provider("api"))
    await load.keep_busy(client, 32)
    assert [text.endswith("per 30 s") for text in await learned(load.transport)] == [True]
    await load.keep_busy(client, 60)
    assert (load.lost, load.share(now() - 30) >= 0.9) == (0, True)


class Fleet(MemoryStore):
    """The clients that are made under each `process` remember calls apart, as processes do."""

    process = 0

    def in_process(self, name, make):
        return super().in_process((name, self.process), make)


async def test_a_process_learns_from_a_burst_that_another_made():
    load, store = Load(MODELS["haproxy"]()), Fleet()
    await seconds_for(load.client(Provider("api"), store), 50)
    store.process += 1
    await load.keep_busy(load.client(Provider("api"), store), 40)
    assert (load.lost, load.share() >= 0.8, len(load.refused) < 70) == (0, True, True)


async def test_a_process_does_not_lengthen_its_pauses_while_another_gets_through():
    async with serve(lambda _, n: reply(429 if n % 2 else 200)) as server:
        store, provider = Fleet(), Provider("api", retry=Retry(attempts=1))
        async with session(provider, server, store=store) as lucky:
            store.process += 1
            async with session(provider, server, store=store) as unlucky:
                for _ in range(6):
                    await call(lucky)
                    with pytest.raises(RetriesExhausted):
                        await call(unlucky)
    assert now() < 15


async def test_idle_time_is_not_taken_for_a_time_of_refusal():
    load = Load(MODELS["nginx with a burst"]())
    client = load.client(Provider("api"))
    await load.keep_busy(client, 0.3)
    await asyncio.sleep(600)
    assert load.refused and await seconds_for(client, 100) < 12


async def test_light_traffic_is_not_taken_for_the_limit():
    load = Load(Flaky(1, 1, retry_after=True), way=0.05)
    client = load.client(Provider("api"))
    for n in range(10):
        refuse_all(load.model, n == 9, wait=30)
        await client.get("/")
        await asyncio.sleep(120)
    assert load.refused and await seconds_for(client, 200) < 20


async def test_a_cap_that_is_lifted_is_left_within_a_few_round_trips_of_testing_it():
    load = Load(Concurrent(5, 30), service=30)
    asyncio.get_running_loop().call_at(900, setattr, load.model, "limit", 50)
    await load.keep_busy(load.client(Provider("api")), 2400)
    assert load.share(2100) >= 0.9


@pytest.mark.looptime(False)
def test_a_lesson_grows_though_each_call_has_a_loop_of_its_own(monkeypatch):
    monkeypatch.setattr("aiosluice._limiter.learner.OVERDUE", 0)
    monkeypatch.setattr("limiters.now", time.monotonic)
    load = Load(Bucket(100, 1))
    client = load.client(Provider("api"))
    asyncio.run(load.keep_busy(client, 0.5, callers=5))
    assert asyncio.run(learned(load.transport))
    load.model.wait = lambda size: 0
    while asyncio.run(learned(load.transport)):  # the test's timeout ends a vain wait
        asyncio.run(client.get("/"))


@pytest.mark.parametrize("callers", [1, 25])
@pytest.mark.parametrize(
    ("model", "least"),
    [(lambda: Flaky(1, 1, share=1), 0), (lambda: Fixed(10, 10), 0.9), (lambda: Bucket(1, 1), 0.8)],
    ids=["always", "window", "bucket"],
)
async def test_a_route_with_a_limit_of_its_own_does_not_slow_the_others(model, least, callers):
    free, search = Load(Flaky(1, 1), way=0.1), Load(model(), way=0.1)
    answer = free.answer
    free.answer = lambda request: (search.answer if "search" in request.url.path else answer)(
        request
    )
    client = free.client(Provider("api"))
    await asyncio.gather(
        free.keep_busy(client, 60, callers=2),
        search.keep_busy(client, 60, callers, lambda client: client.get("/search")),
    )
    assert sum(at > 40 for at, _ in free.accepted) == about(200, 5)
    assert (free.lost, search.lost, search.share() >= least) == (0, 0, True)


@pytest.mark.parametrize("name", SOME)
async def test_routes_that_share_a_limit_are_learned_together(name):
    load, paths = Load(MODELS[name]()), random.Random(0)
    client = load.client(Provider("api"))
    await load.keep_busy(client, 60, send=lambda client: client.get(paths.choice(["/a", "/b"])))
    assert (load.lost, load.share() >= 0.85, load.refused_share(30) <= 0.03) == (0, True, True)
    assert len(await learned(load.transport)) == 1


@pytest.mark.parametrize("status", [429, 503])
async def test_a_stray_refusal_does_not_pace_a_declared_limit(status):
    async with (
        serve(lambda _, n: reply(status if n == 5 else 200)) as server,
        session(Provider("api", Rate(100)), server) as api,
    ):
        for _ in range(50):
            await call(api)
        assert (now() < 1.5, await learned(api)) == (True, [])


async def test_a_call_that_alone_is_refused_outlasts_a_window_and_holds_nobody_up():
    async def others():
        while True:
            await call(api)
            await asyncio.sleep(0.1)

    async with (
        serve(lambda request, _: reply(429 if request.path == "/bad" else 200)) as server,
        session(Provider("api"), server) as api,
    ):
        task = await start(others())
        await asyncio.sleep(1)
        with pytest.raises(RetriesExhausted):
            await call(api, path="/bad")
        task.cancel()
    paths = [seen.path for seen in server.seen]
    assert (now() > 60, paths.count("/bad") < 45, paths.count("/x") > 9 * now()) == (True,) * 3


async def test_a_call_that_was_admitted_before_a_pause_does_not_lengthen_it():
    def handler(request, n):
        return reply() if n < 20 or now() >= 5 else reply(429, Retry_After=5)

    async with serve(handler) as server, session(Provider("api"), server) as api:
        results = await asyncio.gather(*(call(api) for _ in range(40)), return_exceptions=True)
    assert not any(isinstance(result, SluiceError) for result in results)
    assert min(seen.at for seen in server.seen if seen.at > 1) == about(5)


@pytest.mark.looptime(False)
@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: Bucket(40, 1), "requests a second"),
        # Without the header, a stall of 60 ms could make the probe miss the window's end.
        (lambda: Sliding(20, 1, retry_after=True), "requests per 1 s"),
    ],
    ids=["pace", "window"],
)
async def test_a_lesson_reaches_other_processes(worker, model, words):
    load = Load(model())
    await load.keep_busy(load.client(Provider("api"), worker()), 3.5, callers=10)
    second = load.client(Provider("api"), worker())
    await second.get("/")
    assert [words in text for text in await learned(load.transport)] == [True]
    accepted, refused = len(load.accepted), len(load.refused)
    await load.keep_busy(second, 1.5, callers=30)
    assert (load.lost, len(load.accepted) > accepted, len(load.refused) - refused < 15) == (
        0,
        True,
        True,
    )
