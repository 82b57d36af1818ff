"""What the gate learns from refusals, against models of real limiters."""

import asyncio
import random

import pytest
from limiters import Bucket, Concurrent, Fixed, Flaky, Load, Sliding, Weighted
from support import CHAT, about, ask, call, chat, now, reply, serve, session, start, virtual

from aiosluice import Provider, Rate, RetriesExhausted, SluiceError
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
    assert (now() > 60, paths.count("/bad") < 30, paths.count("/x") > 9 * now()) == (True,) * 3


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
    [(lambda: Bucket(40, 1), "requests a second"), (lambda: Sliding(20, 1), "requests per 1 s")],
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
