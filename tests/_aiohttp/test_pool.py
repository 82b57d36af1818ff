"""A pool sends each call to the first target that can take it."""

import asyncio
import io
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
from support import (
    CHAT,
    about,
    call,
    chat,
    hang_up,
    now,
    reply,
    run_virtual,
    serve,
    session,
    start,
    virtual,
)

from aiosluice import (
    MemoryStore,
    NeverFits,
    Pool,
    Provider,
    QuotaExhausted,
    Rate,
    RequestFailed,
    RetriesExhausted,
    Retry,
    Session,
    Slots,
    SluiceError,
    Target,
    WaitTooLong,
    call_options,
    providers,
)
from aiosluice.testing import Userbot

BODY = chat("lorem " * 200, max_tokens=500)


def fine(request, n):
    return reply()


def acme(*limits, **options):
    return Provider("acme", *limits or [Rate(1000)], retry=Retry(), **options)


@pytest.fixture(params=["one store", "a store each"])
def store(request):
    one = MemoryStore()
    return MemoryStore if request.param == "a store each" else lambda: one


@asynccontextmanager
async def servers(*pairs, store=None, **options):
    """Gives a session for each (handler, provider), then each one's server."""
    one = MemoryStore()
    async with AsyncExitStack() as stack:
        sessions, started = [], []
        for number, (handler, provider) in enumerate(pairs):
            started.append(server := await stack.enter_async_context(serve(handler)))
            own = {"api_key": f"key-{number}", "store": store() if store else one, **options}
            sessions.append(await stack.enter_async_context(session(provider, server, **own)))
        yield *sessions, *started


@virtual
async def test_a_call_goes_to_the_first_target_with_room_or_the_first_to_have_some(store):
    pairs = (fine, acme(Rate(2, per=60))), (fine, acme(Rate(1, per=10)))
    async with servers(*pairs, store=store, margin=0) as (a, b, first, second):
        pool = Pool(a, b)
        await asyncio.gather(*(call(pool) for _ in range(5)))
    assert [each.at for each in first.seen] == [about(0)] * 2
    assert [each.at for each in second.seen] == [about(0), about(10), about(20)]
    assert {each.headers["Authorization"] for each in second.seen} == {"Bearer key-1"}


async def test_pools_count_in_any_store(worker):
    async with serve(fine) as server, session(acme(Rate(3)), server, store=worker()) as api:
        pool = Pool(Target(api, api_key="x"), Target(api, api_key="y"))
        calls = (call(pool, max_wait=5, tenant=f"t{n % 2}") for n in range(8))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert Counter(map(type, outcomes)) == {int: 6, WaitTooLong: 2}
        assert [row.used for row in (await pool.status()).limits] == [3, 3]
    assert Counter(each.headers["Authorization"][-1] for each in server.seen) == {"x": 3, "y": 3}


async def test_targets_on_different_shared_stores_send_a_call_once(store_url):
    stores = iter([store_url, MemoryStore()]).__next__
    async with servers((fine, acme(Rate(4))), (fine, acme(Rate(4))), store=stores) as (a, b, *both):
        pool = Pool(a, b)
        assert await asyncio.gather(*(call(pool) for _ in range(8))) == [200] * 8
        assert [row.used for row in (await pool.status()).limits] == [4, 4]
    assert [len(server.seen) for server in both] == [4, 4]


@virtual
async def test_the_model_is_written_in_and_the_caller_sees_who_answered():
    async with Userbot(requests=2) as server, session(providers.userbot(2), server) as api:
        pool, told = Pool(Target(api, model="small"), Target(api, model="large")), []
        async with pool.post(CHAT, json=BODY) as response:
            assert pool.target_of(response) is pool.targets[0]
        await pool.fetch(CHAT, data=json.dumps(BODY))
        answer = await pool.fetch(CHAT, json=BODY, on_target=told.append)
        assert (answer["model"], told) == ("large", [pool.targets[1]])
        status = await pool.status()
    assert [each.model for each in server.log] == ["small", "small", "large"]
    assert BODY["model"] == "m"
    assert [each.answered for each in status.targets] == [2, 1]
    assert "model=large: 1 answered" in str(status) and "very-secret" not in f"{status!r}{pool!r}"


@virtual
@pytest.mark.parametrize(
    ("provider", "path", "sent"),
    [
        (providers.gemini(), "/v1/models/old:generateContent", "/v1/models/n%3Fw:generateContent"),
        (
            providers.azure_openai(),
            "/deployments/old/completions",
            "/deployments/n%3Fw/completions",
        ),
        (acme(), "/run/{model}", "/run/n%3Fw"),
    ],
)
async def test_a_model_that_the_path_names_is_written_there(provider, path, sent):
    async with servers((fine, provider)) as (api, server):
        await Pool(Target(api, model="n?w")).fetch(path, json={"contents": []})
    assert (server.seen[0].path, json.loads(server.seen[0].body)) == (sent, {"contents": []})


@virtual
async def test_a_reserve_is_used_once_a_call_has_waited(store):
    async def slow(request, n):
        await asyncio.sleep(8 if n else 3)
        return reply()

    async with servers((slow, acme(Slots(1))), (fine, acme()), store=store) as (a, b, *both):
        pool = Pool(a, Target(b, after=5))
        await asyncio.gather(*(call(pool) for _ in range(3)))
    assert [[round(each.at) for each in server.seen] for server in both] == [[0, 3], [5]]


@virtual
@pytest.mark.parametrize(("per", "max_wait", "kept"), [(60, None, 0), (60, 1, 0), (4, None, 1)])
async def test_a_reserve_is_used_at_once_if_the_wait_is_sure_to_be_long(per, max_wait, kept):
    async with servers((fine, acme(Rate(1, per))), (fine, acme())) as (a, b, _, reserve):
        pool = Pool(a, Target(b, after=5))
        await call(pool), await call(pool, max_wait=max_wait)
    assert [each.at for each in reserve.seen] == ([] if kept else [about(0)])


@virtual
async def test_a_short_max_wait_does_not_open_the_reserve():
    async with servers((fine, acme(Rate(1, 3))), (fine, acme())) as (a, b, _, reserve):
        pool = Pool(a, Target(b, after=5))
        await call(pool)
        with pytest.raises(WaitTooLong, match="kept in reserve for 5 s"):
            await call(pool, max_wait=1)
    assert not reserve.seen


@virtual
@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("status", [429, 503, 402])
async def test_a_target_in_trouble_is_passed_over_and_tried_again(store, status, after):
    def troubled(request, n):
        return reply(status if now() < 100 else 200)

    pairs = (troubled, providers.userbot()), (fine, providers.userbot())
    async with servers(*pairs, store=store) as (a, b, first, second):
        pool, calls = Pool(a, Target(b, after=after)), []
        for _ in range(200):
            calls.append(await start(call(pool, "POST", CHAT, json=chat(max_tokens=5))))
            await asyncio.sleep(1)
        assert await asyncio.gather(*calls) == [200] * 200
    assert sum(each.at < 100 for each in first.seen) < 30
    assert max(each.at for each in second.seen) < 145


@virtual
async def test_calls_that_wait_do_not_each_try_a_spent_target():
    pairs = (
        (lambda *_: reply(402), providers.userbot(1, per=1)),
        (fine, providers.userbot(1, per=1)),
    )
    async with servers(*pairs) as (a, b, spent, _):
        pool = Pool(a, b)
        assert await asyncio.gather(*(call(pool) for _ in range(50))) == [200] * 50
        assert "passed over" in str(await pool.status())
    assert len(spent.seen) == 2


@virtual
async def test_calls_keep_their_places_and_deadlines_while_a_spent_target_is_probed():
    pairs = (lambda *_: reply(402), providers.userbot(1)), (fine, acme(Rate(1, per=10)))
    async with servers(*pairs, margin=0) as (a, b, _, server):
        pool = Pool(a, b)
        await asyncio.gather(*(call(pool, path=f"/{n}", max_wait=105) for n in range(10)))
    assert sorted(each.path for each in server.seen) == [f"/{n}" for n in range(10)]


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_faults_ends_repeats_no_work_and_leaves_nothing_behind(seed):
    draw, carried_out = random.Random(seed), Counter()

    async def erratic(request, n):
        manner = draw.choice([200] * 8 + [402, 413, 429, 500, 503, "hang up", "stall"])
        carried_out[request.path] += manner in (200, 500, "hang up", "stall")
        await asyncio.sleep(20 if manner == "stall" else draw.random())
        return reply(manner) if isinstance(manner, int) else hang_up(request)

    def judge(reply):
        return "spent" if reply.status == 402 else providers.judge(reply)

    async def main():
        pairs = [(erratic, acme(Rate(n, per=5), Slots(2), judge=judge)) for n in (2, 5, 9)]
        async with servers(*pairs, store=MemoryStore if seed % 2 else None) as made:
            pool = Pool(*(Target(api, after=draw.choice([0, 0, 3])) for api in made[:3]))
            calls, timeout = [], aiohttp.ClientTimeout(total=5)
            for number in range(70):
                options = {"tenant": draw.choice("ab"), "max_wait": draw.choice([None, None, 4])}
                work = call(pool, "POST", f"/{number}", timeout=timeout, **options)
                calls.append(await start(work))
                await asyncio.sleep(draw.choice([0, 0, 0.2, 2]))
                if draw.random() < 0.1:
                    draw.choice(calls).cancel()
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(100)
            status = await pool.status()
        expected = int, SluiceError, TimeoutError, aiohttp.ClientError, asyncio.CancelledError
        assert all(isinstance(outcome, expected) for outcome in outcomes)
        assert not status.waiting and not any(row.used or row.waiting for row in status.limits)

    run_virtual(main())
    assert max(carried_out.values()) == 1


@virtual
async def test_a_target_that_cannot_be_reached_is_passed_over():
    async with serve(fine) as gone:
        pass
    async with servers((fine, acme())) as (b, server), session(acme(), gone) as a:
        assert await call(Pool(a, b), "POST", data=io.BytesIO(b"whole")) == 200
    assert (server.seen[0].body, now()) == (b"whole", about(0))


@virtual
async def test_a_target_that_keeps_timing_out_is_passed_over():
    async with servers((lambda *_: asyncio.sleep(99), acme()), (fine, acme())) as (a, b, _, other):
        pool, timeout = Pool(a, b), aiohttp.ClientTimeout(total=1)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await call(pool, "POST", timeout=timeout)
        assert not other.seen
        assert await call(pool, "POST", timeout=timeout) == 200


@virtual
@pytest.mark.parametrize(
    ("provider", "headers", "error"),
    [
        (acme(), {}, aiohttp.ClientConnectionError),
        (acme(), {"Idempotency-Key": "1"}, RetriesExhausted),
        (acme(resend=True), {}, RetriesExhausted),
    ],
)
async def test_an_unknown_outcome_is_never_repeated_elsewhere(provider, headers, error):
    pairs = (lambda request, n: hang_up(request), provider), (fine, provider)
    async with servers(*pairs) as (a, b, _, other):
        with pytest.raises(error):
            await call(Pool(a, b), "POST", json={}, headers=headers)
    assert not other.seen


@virtual
async def test_a_failed_read_goes_elsewhere_and_a_failed_write_is_returned():
    async with servers((lambda *_: reply(500), acme()), (fine, acme())) as (a, b, _, other):
        pool = Pool(a, b)
        assert await call(pool) == 200
        with pytest.raises(RequestFailed, match="acme answered 500"):
            await pool.fetch("/x", json={})
    assert [each.method for each in other.seen] == ["GET"]


@virtual
async def test_a_stream_that_was_read_is_not_sent_again_empty():
    async def chunks():
        yield b"once"

    async with servers((lambda *_: reply(429), acme()), (fine, acme())) as (a, b, _, other):
        with pytest.raises(RetriesExhausted, match="cannot be read twice"):
            await call(Pool(a, b), "POST", data=chunks())
    assert not other.seen


@virtual
async def test_a_call_too_large_for_one_target_goes_to_one_that_it_fits():
    limits = {"max_body": 100}, {"tokens": 600}, {"tokens": 5000}
    async with servers(*[(fine, providers.userbot(**each)) for each in limits]) as made:
        pool = Pool(*made[:2], Target(made[2], after=60))
        await pool.fetch(CHAT, json={**BODY, "max_tokens": 900})
        with pytest.raises(NeverFits) as caught:
            await pool.fetch(CHAT, json={**BODY, "max_tokens": 9000})
    assert ([len(server.seen) for server in made[3:]], now()) == ([0, 0, 1], about(0))
    assert (caught.value.limit, caught.value.sent, len(caught.value.targets)) == (5000, False, 3)


@virtual
@pytest.mark.parametrize(
    ("status", "error", "moves"),
    [
        (413, {}, True),
        (400, {"code": "context_length_exceeded"}, True),
        (400, {"message": "prompt is too long: 250000 tokens > 200000 maximum"}, True),
        (400, {"message": "temperature is too high"}, False),
    ],
)
async def test_a_call_that_a_server_finds_too_large_goes_to_another(status, error, moves):
    pairs = (lambda *_: reply(status, {"error": error}), acme(Slots(1))), (fine, acme(Rate(1)))
    async with servers(*pairs) as (a, b, *_):
        assert await call(Pool(a, b), "POST", json={}) == (200 if moves else status)
        assert await call(Pool(a, a), "POST", json={}) == status
        if moves:
            with pytest.raises(WaitTooLong, match=f"acme answered {status}") as caught:
                await call(Pool(a, b), "POST", json={}, max_wait=1)
            assert [each.sent for each in caught.value.targets.values()] == [True, False]


@virtual
async def test_an_error_names_what_each_target_said():
    def spent(request, n):
        return reply(402, {"message": "no credit for key-0"})

    pairs = (
        (spent, providers.userbot()),
        (lambda *_: reply(503, {"m": "down"}), providers.userbot()),
    )
    async with servers(*pairs) as (a, b, first, second):
        with pytest.raises(RetriesExhausted) as caught:
            await call(Pool(a, b))
        alone = Pool(a)
        for _ in range(2):
            with pytest.raises(QuotaExhausted, match="no credit"):
                await call(alone)
    _, one, two = str(caught.value).splitlines()
    assert first.url in one and "no credit for <key>" in one
    assert second.url in two and "down" in two and two.endswith("The request was sent.")
    assert (len(first.seen), len(second.seen), caught.value.status) == (2, 5, 503)


@virtual
async def test_targets_that_share_a_budget_are_not_counted_twice():
    async with Userbot(requests=4) as server, session(providers.userbot(4), server) as api:
        pool = Pool(Target(api, api_key="x"), Target(api, api_key="y"))
        calls = [await start(pool.fetch(CHAT, json=BODY, max_wait=70)) for _ in range(8)]
        await asyncio.sleep(10)
        status = await pool.status()
        await asyncio.gather(*calls)
    assert (status.waiting, status.limits[0].limit, status.limits[0].used) == (4, 4, 4)
    assert len(status.limits) == 2 and server.statuses == {200: 8}


@virtual
async def test_max_queue_counts_a_call_once():
    async with servers((fine, acme(Rate(1))), max_queue=3) as (api, _):
        pool = Pool(Target(api, model="x"), Target(api, model="y"))
        outcomes = await asyncio.gather(*(call(pool) for _ in range(7)), return_exceptions=True)
    assert list(map(type, outcomes)) == [int] * 5 + [WaitTooLong] * 2


@virtual
async def test_tenants_share_a_pool(store):
    pairs = [(fine, acme(Rate(2, per=10)))] * 2
    async with servers(*pairs, store=store, margin=0) as (a, b, *_):
        pool = Pool(a, b)
        flood = asyncio.gather(*(call(pool, tenant="flood") for _ in range(40)))
        await asyncio.sleep(1)
        with call_options(tenant="other"):
            await call(pool)
        assert now() == about(10)
        await flood


@virtual
async def test_a_cancelled_call_leaves_nothing_behind(store):
    async with servers(*[(fine, acme(Rate(1)))] * 2, store=store) as (a, b, *both):
        pool = Pool(a, b)
        await call(pool), await call(pool)
        (await start(call(pool))).cancel()
        await asyncio.sleep(70)
        status = await pool.status()
    assert not status.waiting and not any(row.used or row.waiting for row in status.limits)
    assert [len(server.seen) for server in both] == [1, 1]


@virtual
async def test_closing_every_session_ends_the_calls_that_wait(store):
    async with servers(*[(fine, acme(Rate(1)))] * 2, store=store) as (a, b, *_):
        pool = Pool(a, b)
        await a.aclose()
        await call(pool)
        waiting = await start(call(pool))
        await b.aclose()
        with pytest.raises(RuntimeError, match="closed"):
            await waiting


@virtual
async def test_redirects_and_raise_for_status_work_as_on_a_session():
    def moved(request, n):
        return reply(404) if n else reply(307, location="/there")

    async with servers((moved, acme())) as (api, server):
        with pytest.raises(aiohttp.ClientResponseError, match="404"):
            await Pool(api).post("/here", json={}, raise_for_status=True)
    assert [each.path for each in server.seen] == ["/here", "/there"]


@virtual
async def test_vectors_of_different_models_do_not_mix():
    body = {"model": "e", "input": "text"}
    async with Userbot() as server, session(providers.userbot(), server) as api:
        with pytest.raises(ValueError, match="do not mix"):
            await Pool(api, Target(api, model="other")).fetch("/v1/embeddings", json=body)
        assert not server.log
        assert await Pool(api, Target(api, model="e")).fetch("/v1/embeddings", json=body)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("http://127.0.0.1/x", {}, "must be relative"),
        ("/x", {"api_key": "k"}, "no api_key"),
        ("/x", {"headers": {"authorization": "k"}}, "no Authorization header"),
        ("/x", {"data": {"form": "field"}}, "only into a JSON object"),
        ("/x", {"max_wiat": 1}, "max_wiat"),
    ],
)
async def test_what_is_meant_for_one_server_is_refused(url, options, words):
    async with servers((fine, acme())) as (api, server):
        with pytest.raises((TypeError, ValueError), match=words):
            await Pool(Target(api, model="m")).post(url, **options)
    assert not server.seen


def test_mistakes_in_making_a_pool_are_named():
    api = Session(acme(), "http://127.0.0.1")
    for mistake, words in [
        (Pool, "at least one"),
        (lambda: Pool([api]), "needs a Session, not list"),
        (lambda: Target(api, after=-1), "after"),
        (lambda: Target(api, model=""), "model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()


@virtual
async def test_a_body_is_written_once_for_each_model_however_many_keys_there_are():
    def dumps(value):
        written.append(value["model"])
        return json.dumps(value)

    written, each_key = [], acme(Rate(1, scope=("key", "model")))
    async with servers((fine, each_key), json_serialize=dumps) as (api, server):
        pool = Pool(*(Target(api, model=m, api_key=key) for m in "ab" for key in "xyz"))
        await asyncio.gather(*(pool.fetch(CHAT, json=BODY) for _ in range(6)))
    sent = Counter(json.loads(seen.body)["model"] for seen in server.seen)
    assert (Counter(written), sent) == ({"a": 6, "b": 6}, {"a": 3, "b": 3})
