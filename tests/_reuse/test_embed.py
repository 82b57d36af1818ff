"""Grouping: what is sent, when, and who gets which vector."""

import asyncio
import json
import pickle
import random

import pytest
from aiohttp import web
from support import (
    KEY,
    about,
    counting_our_function_calls,
    measuring_memory,
    now,
    reply,
    serve,
    session,
    start,
    used,
    virtual,
)

from aiosluice import (
    EmbeddingFailed,
    NeverFits,
    Provider,
    QuotaExhausted,
    Rate,
    RequestFailed,
    Slots,
    WaitTooLong,
    providers,
)
from aiosluice.testing import Userbot

PLENTY = 10**9


def texts(count, seed=0):
    pick = random.Random(seed)
    words = ["parcel", "late", "the", "warranty", "harbour", "a", "breakfast", "of", "rice"]
    return [f"{n} {' '.join(pick.choices(words, k=pick.randint(3, 25)))}" for n in range(count)]


def each(api, wanted, **options):
    calls = (api.embed(text, model="e", **options) for text in wanted)
    return asyncio.gather(*calls, return_exceptions=True)


def inputs(server):
    return [json.loads(request.body)["input"] for request in server.seen]


def lengths(server, change=lambda data: data):
    """Answers the last request with each text's length as its vector."""
    data = [{"index": i, "embedding": [len(text)]} for i, text in enumerate(inputs(server)[-1])]
    return reply(body={"data": change(data)})


@virtual
async def test_a_lone_text_leaves_at_once_and_lists_keep_their_order():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        began = now()
        assert await api.embed("one", model="e") == server.vector("one")
        assert server.log[0].at == about(began)
        vectors = await api.embed(iter(["b", "a", "b"]), model="e", body={"dimensions": 7})
        assert await api.embed([], model="e") == []
        assert (await api.status()).merges == 1
    assert vectors == [server.vector(text, 7) for text in "bab"]
    assert vectors[0] is not vectors[2]
    assert server.embedded == [["one"], ["b", "a"]]


@virtual
@pytest.mark.parametrize("as_list", [False, True])
async def test_a_backlog_takes_little_more_than_the_token_limit_allows(as_list):
    wanted = texts(8000)
    async with Userbot(latency=0.05) as server, session(providers.userbot(), server) as api:
        began = now()
        vectors = await (api.embed(wanted, model="e") if as_list else each(api, wanted))
        took = now() - began
    assert vectors == list(map(server.vector, wanted))
    least = sum(call.tokens for call in server.log) // 60_000 * 60
    assert 120 <= least <= took <= 1.03 * least
    assert set(server.statuses) == {200}
    assert len(server.log) < 100


@virtual
async def test_a_group_fills_while_it_waits():
    limits = {"requests": 1}
    async with Userbot(**limits) as server, session(providers.userbot(**limits), server) as api:
        await api.embed("first", model="e")
        calls = []
        for text in "abcab":
            calls.append(await start(api.embed(text, model="e")))
            await asyncio.sleep(5)
        vectors = await asyncio.gather(*calls)
    assert server.embedded == [["first"], ["a", "b", "c"]]
    assert vectors[0] == vectors[3] and vectors[0] is not vectors[3]


async def test_groups_are_sized_to_the_room_in_every_store(worker):
    limits, wanted = {"tokens": 10_000, "per": 0.5}, texts(1200)
    async with (
        Userbot(**limits) as server,
        session(providers.userbot(**limits), server, store=worker()) as api,
    ):
        assert await each(api, wanted) == list(map(server.vector, wanted))
    assert set(server.statuses) == {200}
    assert len(server.log) < 150


@virtual
@pytest.mark.parametrize(
    "other",
    [
        {"api_key": "other"},
        {"account": "other"},
        {"tenant": "other"},
        {"background": True},
        {"body": {"dimensions": 2}},
        {"headers": {"X-Project": "other"}},
        {"params": {"version": 2}},
    ],
)
async def test_only_calls_with_the_same_options_travel_together(other):
    async with Userbot() as server, session(providers.userbot(), server) as api:
        await asyncio.gather(each(api, "ab"), each(api, "bc", **other))
    assert sorted(server.embedded) == [["a", "b"], ["b", "c"]]


@virtual
@pytest.mark.parametrize("cap", ["max_inputs", "max_input_tokens", "max_body"])
async def test_groups_keep_to_the_vendors_caps_and_fly_together(cap):
    most = {"max_inputs": 50, "max_input_tokens": 1000, "max_body": 5000}[cap]
    wanted = [f"{text} è" for text in texts(500)]
    async with Userbot() as server, session(providers.userbot(**{cap: most}), server) as api:
        assert await api.embed(wanted, model="e") == list(map(server.vector, wanted))
    sizes = {
        "max_inputs": map(len, server.embedded),
        "max_input_tokens": (call.tokens for call in server.log),
        "max_body": (len(json.dumps({"model": "e", "input": sent})) for sent in server.embedded),
    }
    assert most / 3 < max(sizes[cap]) <= most
    assert server.log[3].at == about(server.log[0].at)


@virtual
async def test_scarce_requests_carry_as_much_as_the_vendor_allows():
    provider = providers.openai(requests=3)
    async with Userbot(3, PLENTY) as server, session(provider, server) as api:
        await api.embed(texts(5000), model="e", max_wait=10)
    assert sorted(map(len, server.embedded)) == [904, 2048, 2048]


@virtual
@pytest.mark.parametrize("max_wait", [None, 100])
async def test_a_limit_that_refills_evenly_is_not_spent_text_by_text(max_wait):
    limit = Rate(50_000, unit="tokens", burst=5000)
    provider = Provider("acme", limit, tokens=providers.Tokens())
    async with Userbot() as server, session(provider, server) as api:
        began = now()
        await api.embed(texts(3000), model="e", max_wait=max_wait)
        assert now() - began < sum(call.tokens for call in server.log) / 50_000 * 60
    assert len(server.log) < 80


@virtual
async def test_a_cap_that_was_not_declared_is_learned():
    wanted = texts(8000)
    async with Userbot(max_inputs=100) as server, session(providers.userbot(), server) as api:
        assert await api.embed(wanted, model="e") == list(map(server.vector, wanted))
    assert server.statuses[400] < server.statuses[200] / 2


@virtual
async def test_background_groups_leave_the_headroom():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        backfill = await start(api.embed(texts(4000), model="e", background=True))
        await asyncio.sleep(30)
        assert 47_000 < sum(call.tokens for call in server.log) <= 48_000
        await api.embed("urgent", model="e", max_wait=0)
        await backfill


@virtual
async def test_a_provider_that_reads_no_bodies_is_told_the_tokens():
    provider = Provider("acme", Rate(1000, unit="tokens"))
    async with Userbot(tokens=1000) as server, session(provider, server) as api:
        with pytest.raises(ValueError, match="give tokens="):
            await api.embed(["a"], model="e")
        await api.embed([f"{n:040}" for n in range(300)], model="e", tokens=3000)
    assert set(server.statuses) == {200}
    assert len(server.log) < 30


@virtual
async def test_a_cost_that_grows_with_the_list_splits_it():
    limit = Rate(20, unit="texts")
    provider = Provider("acme", limit, cost=lambda request: {"texts": len(request.body["input"])})
    async with Userbot() as server, session(provider, server) as api:
        assert await api.embed(texts(50), model="e") == list(map(server.vector, texts(50)))


@virtual
async def test_base64_is_decoded():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        vector = await api.embed("a", model="e", body={"encoding_format": "base64"})
    assert vector == server.vector("a")


async def test_vectors_are_matched_by_index_also_after_a_redirect():
    def handler(request, n):
        if n == 0:
            return web.Response(status=307, headers={"Location": "/v2/embeddings"})
        return lengths(server, lambda data: data[::-1])

    async with serve(handler) as server, session(providers.openai(), server) as api:
        vectors = await api.embed(["a", "bb", "ccc"], model="e", tenant="acme")
    assert vectors == [[1], [2], [3]]
    assert not any("acme" in f"{seen.headers} {seen.body}" for seen in server.seen)


@pytest.mark.parametrize("width", [1, 2000, 4000, 200_000])
@pytest.mark.parametrize("order", [1, -1])
async def test_usage_is_settled_from_before_or_after_the_vectors(width, order):
    usage = {"prompt_tokens": 77, "total_tokens": 77}
    fields = [("usage", usage), ("data", [{"embedding": [0.5] * width}])]
    async with (
        serve(lambda request, n: reply(body=dict(fields[::order]))) as server,
        session(providers.userbot(), server) as api,
    ):
        await api.embed("word " * 100, model="e")
        assert await used(api) == 77


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda data: data[1:], "1 vectors for 2 texts"),
        (lambda data: [*data, data[0]], "3 vectors for 2 texts"),
        (lambda data: [data[0], data[0]], "indexes"),
        (lambda data: [{**item, "index": item["index"] + 1} for item in data], "indexes"),
        (lambda data: [{"embedding": [1]}] * 2, "indexes"),
        (lambda data: [data[0], {"index": 1, "embedding": [None]}], "not a list of embeddings"),
        (lambda data: [data[0], {"index": 1, "embedding": [1, 2]}], "different lengths"),
        (lambda data: None, "not a list of embeddings"),
    ],
)
async def test_a_wrong_reply_is_an_error_for_all(change, said):
    async with (
        serve(lambda request, n: lengths(server, change)) as server,
        session(providers.userbot(), server) as api,
    ):
        errors = await each(api, "ab")
    assert all(isinstance(error, RequestFailed) and said in str(error) for error in errors)
    assert len(server.seen) == 1


@virtual
@pytest.mark.parametrize("bad", [[0], [77], [0, 64, 127], range(0, 128, 2), range(100)])
async def test_bad_texts_fail_alone_and_the_list_keeps_the_rest(bad):
    wanted = [f"BAD {n}" if n in bad else text for n, text in enumerate(texts(128))]
    async with (
        Userbot(refuses=lambda text: "BAD" in text) as server,
        session(providers.userbot(), server) as api,
    ):
        with pytest.raises(EmbeddingFailed, match=f"{len(bad)} of 128 texts") as caught:
            await api.embed(wanted, model="e")
    error = pickle.loads(pickle.dumps(caught.value))
    assert list(error.errors) == list(bad)
    assert (error.status, error.sent, error.errors[bad[0]].status) == (400, True, 400)
    assert error.vectors == [None if "BAD" in text else server.vector(text) for text in wanted]
    assert sum(map(len, server.embedded)) == 128 - len(bad)
    assert len(server.log) <= 16 * len(bad)


@virtual
async def test_a_text_too_large_for_the_limit_fails_alone_and_unsent():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        first, huge, last = await each(api, ["a", "word " * 200_000, "b"])
    assert isinstance(huge, NeverFits) and not huge.sent
    assert [first, last] == [server.vector("a"), server.vector("b")]


@virtual
@pytest.mark.parametrize(
    ("status", "body", "kind", "most"),
    [
        (401, {"message": f"Wrong key {KEY}"}, RequestFailed, 6),
        (402, {"message": "No credit"}, QuotaExhausted, 6),
        (400, {"error": {"message": "Too wide", "param": "dimensions"}}, RequestFailed, 6),
        (400, {"message": "No such model"}, RequestFailed, 50),
    ],
)
async def test_a_fault_that_is_not_in_the_texts_ends_the_call_early(status, body, kind, most):
    async with Userbot() as server, session(providers.userbot(), server) as api:
        server.script(status, body, times=10_000)
        with pytest.raises(EmbeddingFailed) as caught:
            await api.embed(texts(20_000), model="e")
    assert {type(error) for error in caught.value.errors.values()} == {kind}
    assert KEY not in f"{caught.value} {caught.value.body}"
    assert len(server.log) <= most + 2


@virtual
async def test_a_refused_group_is_sent_again():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        server.script(429)
        server.script(503)
        assert await each(api, "abc") == list(map(server.vector, "abc"))
    assert server.embedded == [["a", "b", "c"]]


@virtual
async def test_a_cancelled_caller_spares_the_rest_and_its_text_is_not_sent():
    limits = {"requests": 1}
    async with Userbot(**limits) as server, session(providers.userbot(**limits), server) as api:
        await api.embed("first", model="e")
        calls = [await start(api.embed(text, model="e")) for text in "abbcd"]
        await asyncio.sleep(1)
        calls[0].cancel()
        calls[1].cancel()
        while len(server.embedded) < 2:
            await asyncio.sleep(0.05)
        calls[3].cancel()  # its group is on the wire
        assert [await calls[2], await calls[4]] == [server.vector("b"), server.vector("d")]

        alone = await start(api.embed("e", model="e"))
        await asyncio.sleep(1)
        alone.cancel()
        await asyncio.sleep(1)
        assert (await api.status()).waiting == 0
        await asyncio.sleep(120)
    assert server.embedded == [["first"], ["b", "c", "d"]]


@virtual
async def test_max_wait_counts_from_each_callers_own_call():
    limits = {"requests": 1}
    async with Userbot(**limits) as server, session(providers.userbot(**limits), server) as api:
        await api.embed("first", model="e")
        errors = await each(api, texts(50), max_wait=30)
        assert all(isinstance(error, WaitTooLong) and not error.sent for error in errors)
        await asyncio.sleep(40)
        assert await each(api, "ab", max_wait=30) == list(map(server.vector, "ab"))


async def test_shedding_a_crowd_takes_little_work_for_each_caller():
    async with Userbot() as server, session(providers.userbot(requests=1), server) as api:
        await api.embed("first", model="e")
        with counting_our_function_calls() as counted:
            errors = await each(api, texts(2000), max_wait=30)
    assert all(isinstance(error, WaitTooLong) for error in errors)
    assert counted.calls < 60 * 2000


@virtual
async def test_a_later_caller_outwaits_an_earlier_one_for_the_same_text():
    provider, slow = Provider("acme", Slots(1)), {"generation": lambda tokens: 10}
    async with Userbot(**slow) as server, session(provider, server) as api:
        first = await start(api.embed("first", model="e"))
        await asyncio.sleep(1)
        early = await start(api.embed("a", model="e", max_wait=6))
        await asyncio.sleep(4)
        assert await api.embed("a", model="e", max_wait=6) == server.vector("a")
        assert isinstance(early.exception(), WaitTooLong)
        await first


@virtual
async def test_closing_the_session_ends_the_calls_and_leaves_no_task():
    async with Userbot(requests=1) as server:
        async with session(providers.userbot(requests=1), server) as api:
            await api.embed("first", model="e")
            before = asyncio.all_tasks()
            waiting = await start(each(api, "ab"))
            await asyncio.sleep(1)
        assert [str(error) for error in await waiting] == ["Session is closed"] * 2
        assert asyncio.all_tasks() <= before
        with pytest.raises(RuntimeError, match="closed"):
            await api.embed("c", model="e")


@pytest.mark.parametrize(
    ("given", "options", "said"),
    [
        (["a", None], {}, r"texts\[1\] must be a str"),
        (b"a", {}, "texts must be"),
        ("a", {"model": ""}, "model must be"),
        ("a", {"body": {"input": "b"}}, "may not set"),
        ("a", {"dimensions": 3}, "unexpected keyword argument 'dimensions'"),
        ("a", {"tenant": 3}, "tenant must be text"),
        ("a", {"cache": "yes"}, "True or False"),
    ],
)
async def test_bad_arguments_are_named(given, options, said):
    async with Userbot() as server, session(providers.userbot(), server) as api:
        with pytest.raises((TypeError, ValueError), match=said):
            await api.embed(given, **{"model": "e", **options})
    assert not server.log


async def test_nothing_is_kept_of_finished_calls():
    limits = {"requests": PLENTY, "tokens": PLENTY}
    async with (
        Userbot(**limits, generation=lambda tokens: 0) as server,
        session(providers.userbot(**limits), server) as api,
    ):
        await each(api, texts(100))
        with measuring_memory() as held:
            await each(api, texts(5000, seed=1), max_wait=60)
            server.embedded.clear()
            await asyncio.sleep(0.01)
            assert held() < 1_500_000
