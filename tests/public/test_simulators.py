"""The simulators, through a plain aiohttp client and in virtual time."""

import asyncio
import json
from email.utils import parsedate_to_datetime
from statistics import median

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from aioresponses import aioresponses

from aiosluice import MemoryStore, Session, providers
from aiosluice.testing import BackResto, MockResponse, Samsa, Userbot, UserbotPlatform

pytestmark = pytest.mark.looptime

CHAT = "/v1/chat/completions"


@pytest.fixture
async def send():
    """Make one call, a POST if it has a body, and give the reply with its body as `.data`."""

    async def send(server, path="/", body=None, key="k"):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
        async with (
            aiohttp.ClientSession(server.url, headers=headers) as http,
            http.request(method, path, json=body) as response,
        ):
            text = await response.text()
            response.data = json.loads(text) if "json" in response.content_type else text
            return response

    return send


def chat(prompt="x" * 40, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}


def reset_in(response):
    date = parsedate_to_datetime(response.headers["Date"]).timestamp()
    return int(response.headers["X-RateLimit-Reset"]) - date


async def test_userbot_reserves_on_arrival_and_corrects_at_the_end(send):
    async with Userbot(tokens=1000, answer=lambda _: 20, generation=lambda _: 5) as server:
        first = asyncio.create_task(send(server, CHAT, chat(max_tokens=990)))
        await asyncio.sleep(4)
        assert server.log[0].tokens == 1000
        refused = await send(server, CHAT, chat(max_tokens=1))
        usage = (await first).data["usage"]
        await send(server, CHAT, chat(max_tokens=961))
        await send(server, CHAT, chat(max_tokens=960))
    assert refused.data == {"message": "Rate limit for public API exceeded"}
    assert not [name for name in refused.headers if name.lower().startswith(("x-", "retry"))]
    assert usage == {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 30}
    assert [(c.status, c.tokens) for c in server.log] == [(200, 30), (429, 0), (429, 0), (200, 30)]
    assert server.statuses == {200: 2, 429: 2}


@pytest.mark.parametrize(
    ("fields", "reserved"),
    [
        ({}, 16_394),
        ({"max_tokens": None}, 16_394),
        ({"max_completion_tokens": 50}, 60),
        ({"max_output_tokens": 50}, 60),
        ({"max_tokens": 50, "n": 3}, 160),
        ({"max_tokens": 50, "tools": [{"name": "tool"}]}, 64),
    ],
)
async def test_userbot_reservation(send, fields, reserved):
    for tokens, status in (reserved, 200), (reserved - 1, 429):
        async with Userbot(tokens=tokens) as server:
            assert (await send(server, CHAT, chat(**fields))).status == status


async def test_userbot_window_slides_per_model_over_all_keys(send):
    steps = [(0, "m", 200), (30, "m", 200), (29, "m", 429), (0, "other", 200)]
    steps += [(1, "m", 200), (29, "m", 429), (1, "m", 200)]
    async with Userbot(requests=2, generation=lambda _: 0) as server:
        for key, (wait, model, status) in enumerate(steps):
            await asyncio.sleep(wait)
            assert (await send(server, CHAT, chat(model=model), key)).status == status


async def test_a_correction_after_the_window_gives_nothing_back(send):
    async with Userbot(tokens=1000, generation=lambda _: 90) as server:
        slow = asyncio.create_task(send(server, CHAT, chat(max_tokens=990)))
        await asyncio.sleep(70)
        server.spend(tokens=1000, model="m")
        await slow
        assert (await send(server, CHAT, chat(max_tokens=1))).status == 429


async def test_default_answers_follow_the_prompt_and_the_seed(send):
    async def lengths(seed, count):
        async with Userbot(seed=seed, generation=lambda _: 0) as server:
            replies = [await send(server, CHAT, chat(str(n))) for n in range(count)]
        return [reply.data["usage"]["completion_tokens"] for reply in replies]

    sample = await lengths(1, 100)
    assert 80 < median(sample) < 120
    assert max(sample) > 300
    assert sample[:5] == await lengths(1, 5) != await lengths(2, 5)


@pytest.mark.parametrize("include_usage", [True, False])
async def test_streams_report_usage_only_when_asked(send, include_usage):
    body = chat(max_tokens=7, stream=True, stream_options={"include_usage": include_usage})
    async with Userbot(answer=lambda _: 50) as server:
        *events, done, _ = (await send(server, CHAT, body)).data.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert done == "data: [DONE]"
    assert "".join(choice["delta"]["content"] for choice in choices) == "bla " * 7
    assert choices[-1]["finish_reason"] == "length"
    assert [c["usage"]["total_tokens"] for c in chunks if c.get("usage")] == [17] * include_usage


async def test_an_abandoned_stream_is_paid_for_in_full(caplog):
    async with Userbot(answer=lambda _: 50) as server, aiohttp.ClientSession() as http:
        (await http.post(server.url + CHAT, json=chat(stream=True))).close()
        await asyncio.sleep(10)
    assert [(call.status, call.tokens) for call in server.log] == [(200, 60)]
    assert not caplog.records


@pytest.mark.looptime(False)
async def test_the_openai_sdk_reads_userbot():
    from openai import AsyncOpenAI

    async with (
        Userbot(answer=lambda _: 2, generation=lambda _: 0) as server,
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k") as sdk,
    ):
        whole = await sdk.chat.completions.create(**chat(n=2))
        stream = await sdk.chat.completions.create(**chat(stream=True))
        text = "".join([chunk.choices[0].delta.content async for chunk in stream])
        vectors = await sdk.embeddings.create(model="e", input=["a" * 8, "b" * 9])
    assert [choice.message.content for choice in whole.choices] == [text, text] == ["bla bla "] * 2
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("stop", 14)
    assert (len(vectors.data), vectors.usage.total_tokens) == (2, 5)


async def test_userbot_refuses_bad_requests_without_charge(send):
    image = {"type": "image_url", "image_url": {"url": "A" * 1000}}
    cases = [
        (CHAT, chat(tools=[{}] * 129), 400),
        (CHAT, chat(max_tokens=-1), 400),
        (CHAT, chat(n="2"), 400),
        (CHAT, chat(messages=[1]), 400),
        (CHAT, chat(model=None), 400),
        (CHAT, [], 400),
        (CHAT, chat(padding="x" * 30_000_000), 413),
        ("/v1/embeddings", {"model": "m", "input": None}, 400),
        ("/nowhere", chat(), 404),
        (CHAT, chat([image, {"type": "text", "text": "abcd"}], tools=[{}] * 128), 200),
    ]
    async with Userbot(requests=1, answer=lambda _: 0, generation=lambda _: 0) as server:
        for path, body, status in cases:
            assert (await send(server, path, body)).status == status
    assert server.log[-1].tokens == 65


async def test_platform_resets_all_at_once(send):
    seen = []
    async with UserbotPlatform(requests=2) as server:
        for wait in 0, 45, 5, 10, 0:
            await asyncio.sleep(wait)
            reply = await send(server)
            left, retry = reply.headers["x-ratelimit-remaining"], reply.headers.get("Retry-After")
            seen.append((reply.status, left, reset_in(reply), retry))
        assert (await send(server, "/any", {}, key="other")).status == 200
    assert reply.headers["x-ratelimit-limit"] == "2"
    assert seen == [
        (200, "1", 60, None),
        (200, "0", 15, None),
        (429, "0", 10, "10"),
        (200, "1", 60, None),
        (200, "0", 60, None),
    ]


async def test_samsa_holds_slots_over_all_keys_until_jobs_end(send):
    async def status(job):
        return (await send(server, f"/v1/jobs/{job.data['id']}")).data["status"]

    async with Samsa(jobs=2, duration=lambda spec: spec["seconds"]) as server:
        good = await send(server, "/v1/jobs", {"seconds": 10})
        bad = await send(server, "/v1/jobs", {"seconds": 20, "fail": True})
        assert (good.status, good.data) == (202, {"id": "job_1", "status": "pending"})
        assert await status(good) == "pending"
        await asyncio.sleep(9)
        full = await send(server, "/v1/jobs", {"seconds": 1}, key="other")
        assert (full.status, full.headers["Retry-After"]) == (429, "5")
        assert full.data["error"]["code"] == "too_many_active_jobs"
        await asyncio.sleep(1)
        assert (await send(server, "/v1/jobs", {"seconds": 1})).status == 202
        assert [await status(good), await status(bad)] == ["completed", "processing"]
        await asyncio.sleep(10)
        assert await status(bad) == "failed"
        assert (await send(server, "/v1/jobs/job_9")).status == 404
    assert server.peak_jobs == 2


async def test_samsa_counts_polls_as_requests(send):
    async with Samsa(requests=3) as server:
        await send(server, "/v1/jobs", {})
        await asyncio.sleep(48)
        assert (await send(server, "/v1/jobs/job_1")).headers["X-RateLimit-Remaining"] == "1"
        await send(server, "/v1/models")
        refused = await send(server, "/v1/jobs/job_1")
        assert (refused.headers["Retry-After"], reset_in(refused)) == ("12", 12)
        assert refused.data["error"]["code"] == "rate_limited"
        await asyncio.sleep(12)
        assert [(await send(server)).status for _ in range(2)] == [200, 429]


async def test_samsa_posts_the_final_document_to_a_webhook(send):
    received = asyncio.Queue()

    async def hook(request):
        received.put_nowait((asyncio.get_running_loop().time(), await request.json()))
        return web.Response()

    app = web.Application()
    app.router.add_post("/", hook)
    async with TestServer(app) as listener, Samsa(duration=lambda _: 30) as server:
        spec = {"webhook_url": str(listener.make_url("/"))}
        await send(server, "/v1/jobs", spec)
        at, document = await received.get()
        for url in "/no-host", 7:
            assert (await send(server, "/v1/jobs", {"webhook_url": url})).status == 400
    assert document == {"id": "job_1", "status": "completed", "result": spec}
    assert at - server.log[0].at == pytest.approx(30, abs=0.01)


async def test_backresto_pages(send):
    async with BackResto(records=150) as server:
        first = (await send(server, "/records?limit=100")).data
        last = (await send(server, f"/records?limit=100&cursor={first['next']}")).data
        for query in "limit=101", "limit=0", "limit=many", "cursor=-1":
            assert (await send(server, f"/records?{query}")).status == 400
    assert [record["id"] for record in first["data"] + last["data"]] == list(range(150))
    assert last["next"] is None


async def test_backresto_charges_for_refusals(send):
    async with BackResto(requests=2) as server:
        seen = []
        for wait in 0, 10, 10, 40, 20:
            await asyncio.sleep(wait)
            reply = await send(server)
            seen.append((reply.status, reply.headers.get("Retry-After")))
        refused = await send(server)
    assert seen == [(200, None), (200, None), (429, "50"), (429, "20"), (200, None)]
    assert refused.content_type == "application/problem+json"
    assert refused.data["type"].endswith("/rate-limit-exceeded")


async def test_scripted_replies_come_first_and_are_free(send):
    async with BackResto(requests=1) as server:
        server.script(503, "down", times=2)
        server.script(429, {"code": "budget"}, {"Retry-After": "3"})
        replies = [await send(server) for _ in range(4)]
    assert [call.status for call in server.log] == [503, 503, 429, 200]
    assert (replies[0].data, replies[2].data) == ("down", {"code": "budget"})
    assert replies[2].headers["Retry-After"] == "3"


async def test_spending_on_one_key_or_on_all(send):
    async with Samsa(requests=10) as server:
        server.spend(3, key="a")
        server.spend(2)
        left = [(await send(server, key=key)).headers["X-RateLimit-Remaining"] for key in "ab"]
    assert left == ["4", "7"]
    assert [call.key for call in server.log] == ["a", "b"]


async def test_a_request_counts_after_the_inbound_delay(send):
    now = asyncio.get_running_loop().time
    async with UserbotPlatform(latency=2) as server:
        began = now()
        await send(server)
        assert (server.log[0].at - began, now() - began) == pytest.approx((2, 4))


async def test_leaving_ends_work_in_progress(send):
    before = asyncio.all_tasks()
    async with Userbot(generation=lambda _: 1000) as server:
        call = asyncio.create_task(send(server, CHAT, chat()))
        await asyncio.sleep(1)
    with pytest.raises(aiohttp.ServerDisconnectedError):
        await call
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(
    "option", [{"requests": 0}, {"tokens": -1}, {"per": float("nan")}, {"latency": (2, 1)}]
)
def test_bad_options_fail_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Userbot(**option)


async def test_a_session_retries_and_settles_under_aioresponses():
    now, origin = asyncio.get_running_loop().time, "http://127.0.0.1"
    payload = {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}
    with aioresponses() as mock:
        mock.post(origin + CHAT, payload=payload, repeat=2, response_class=MockResponse)
        mock.post(origin + CHAT, status=503, response_class=MockResponse)
        mock.post(origin + CHAT, payload=payload, response_class=MockResponse)
        async with Session(providers.userbot(tokens=1000), origin, store=MemoryStore()) as api:
            # The second fits at once only if the first gave back what it did not use.
            for _ in range(2):
                async with api.post(CHAT, json=chat(max_tokens=900), max_wait=0) as response:
                    assert await response.json() == payload
            began = now()
            response = await api.post(CHAT, json=chat(max_tokens=10))
            assert json.loads(await response.content.read()) == payload
            assert now() - began >= 1
