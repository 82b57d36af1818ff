import asyncio
import io
import pickle
import socket
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import aiohttp
import pytest
from support import (
    CHAT,
    KEY,
    about,
    ask,
    busiest,
    call,
    chat,
    hang_up,
    now,
    reply,
    serve,
    session,
    start,
    used,
    virtual,
)

from aiosluice import (
    NeverFits,
    Provider,
    QuotaExhausted,
    Rate,
    RetriesExhausted,
    Retry,
    Slots,
    WaitTooLong,
    providers,
)
from aiosluice.testing import Userbot

pytestmark = virtual

ACME = Provider("acme", Rate(100))


def first(response, times=1):
    return lambda request, n: response(request) if n < times else reply()


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_userbots_retry_rule(status):
    body = {"message": f"no, {KEY}"}
    async with (
        serve(lambda *_: reply(status, body, x_request_id="r1")) as server,
        session(providers.userbot(), server) as api,
    ):
        with pytest.raises(RetriesExhausted) as caught:
            await ask(api, max_tokens=10)
    gaps = [b.at - a.at for a, b in pairwise(server.seen)]
    assert gaps == [about(wait + 0.15, 0.151) for wait in (1, 2, 4, 8)]
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.attempts, error.request_id, error.sent) == (status, 5, "r1", True)
    assert error.count["500 requests per 60 s"] == 5
    assert error.body == '{"message": "no, <key>"}'
    assert KEY not in f"{error} {error!r}"


def nested(**error):
    return {"error": error}


@pytest.mark.parametrize(
    ("provider", "status", "body", "outcome"),
    [
        (providers.userbot(), 429, {"code": "budget"}, QuotaExhausted),
        (providers.userbot(), 429, nested(code="budget"), QuotaExhausted),
        (providers.userbot(budget_codes=("budget",)), 429, {"code": "slow"}, 200),
        (providers.userbot(), 402, {}, QuotaExhausted),
        *(
            (providers.userbot(), status, {}, status)
            for status in (400, 401, 403, 404, 451, 502, 504)
        ),
        (providers.userbot(), 429, ["not", "an object"], 200),
        (providers.samsa(), 429, nested(code="rate_limited"), 200),
        (providers.samsa(), 429, nested(code="too_many_active_jobs"), 200),
        (providers.samsa(), 500, {}, 500),
        (providers.openai(), 429, nested(code="rate_limit_exceeded"), 200),
        (providers.openai(), 429, nested(type="insufficient_quota", code=None), QuotaExhausted),
        (providers.openai(), 429, nested(code="billing_not_active"), QuotaExhausted),
        (providers.openai(), 429, nested(message="Request too large for m"), NeverFits),
        (providers.openai(), 502, {}, 200),
        (providers.anthropic(), 529, {}, 200),
        (providers.anthropic(), 429, nested(details={"error_code": "ramp_limit_exceeded"}), 200),
        (
            providers.anthropic(),
            429,
            nested(details={"error_code": "enforced_spend_limit_reached"}),
            QuotaExhausted,
        ),
        (
            ACME,
            403,
            {"type": "https://iana.org/assignments/http-problem-types#quota-exceeded"},
            200,
        ),
        (ACME, 403, {"type": 7}, 403),
    ],
)
async def test_what_each_provider_makes_of_a_refusal(provider, status, body, outcome):
    async with (
        serve(first(lambda _: reply(status, body))) as server,
        session(provider, server) as api,
    ):
        try:
            async with api.post(CHAT, json=chat(max_tokens=5)) as response:
                assert response.status == outcome
                assert await response.content.read() != b""
        except (QuotaExhausted, NeverFits) as error:
            assert (type(error), error.sent) == (outcome, True)
    assert len(server.seen) == (2 if outcome == 200 else 1)


@pytest.mark.parametrize(
    "fault",
    [hang_up, lambda _: reply(500), *(lambda _, s=s: reply(s) for s in (504, 507, 522, 599))],
)
@pytest.mark.parametrize(
    ("provider", "method", "headers", "sends"),
    [
        (ACME, "POST", {}, 1),
        (ACME, "PATCH", {}, 1),
        (ACME, "POST", {"Idempotency-Key": "1"}, 3),
        (replace(ACME, resend=True), "POST", {}, 3),
        (ACME, "PUT", {}, 3),
    ],
)
async def test_a_request_that_may_have_acted_is_repeated_only_if_safe(
    fault, provider, method, headers, sends
):
    async with serve(first(fault, 2)) as server, session(provider, server) as api:
        (outcome,) = await asyncio.gather(
            call(api, method, headers=headers), return_exceptions=True
        )
        assert len(server.seen) == await used(api, "requests") == sends
    assert (outcome == 200) == (sends == 3)
    assert isinstance(outcome, int | aiohttp.ClientConnectionError)


async def test_a_refused_connection_spends_nothing_and_was_not_sent():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        server = SimpleNamespace(url=f"http://127.0.0.1:{unlistening.getsockname()[1]}")
        async with session(ACME, server, retry=Retry(attempts=2, backoff=5, jitter=0)) as api:
            with pytest.raises(RetriesExhausted) as caught:
                await api.post("/")
            assert (caught.value.sent, caught.value.status, await used(api, "requests")) == (
                False,
                None,
                0,
            )
    assert now() == about(5)
    assert isinstance(caught.value.__cause__, aiohttp.ClientConnectorError)


async def test_the_callers_timeout_is_not_retried():
    async with serve(lambda *_: asyncio.sleep(9)) as server, session(ACME, server) as api:
        with pytest.raises(TimeoutError):
            await api.get("/", timeout=aiohttp.ClientTimeout(total=1))
    assert len(server.seen) == 1


@pytest.mark.looptime(False)  # files are read on a thread
@pytest.mark.parametrize("kind", ["bytes", "text", "buffer", "file", "fields", "form"])
async def test_bodies_are_replayed_whole(kind, tmp_path):
    content = b"0123456789" * 50_000
    (tmp_path / "f").write_bytes(content)
    with open(tmp_path / "f", "rb") as file:
        data = {
            "bytes": content,
            "text": content.decode(),
            "buffer": io.BytesIO(content),
            "file": file,
            "fields": {"a": content.decode()},
            "form": aiohttp.FormData({"name": "x", "upload": file}),
        }[kind]
        async with (
            serve(first(lambda _: reply(503), 2)) as server,
            session(ACME, server, retry=Retry(backoff=0)) as api,
        ):
            assert await call(api, "POST", data=data) == 200
    assert len({(seen.body, seen.headers["Content-Type"]) for seen in server.seen}) == 1
    assert (len(server.seen), content in server.seen[0].body) == (3, True)


@pytest.mark.parametrize("in_form", [False, True])
async def test_a_body_that_cannot_be_replayed_is_never_sent_cut(in_form):
    async def stream():
        yield b"once"

    data = stream()
    if in_form:
        data = aiohttp.FormData()
        data.add_field("f", stream(), filename="f")
    async with serve(lambda *_: reply(429)) as server, session(ACME, server) as api:
        with pytest.raises(RetriesExhausted, match="cannot be read twice"):
            await api.post("/", data=data)
    assert [b"once" in seen.body for seen in server.seen] == [True]


async def test_retries_stay_inside_the_window():
    async with (
        serve(lambda _, n: reply(200 if n % 2 else 503)) as server,
        session(Provider("acme", Rate(5, per=10)), server, retry=Retry(attempts=20)) as api,
    ):
        assert set(await asyncio.gather(*(call(api) for _ in range(20)))) == {200}
    assert (len(server.seen), busiest([seen.at for seen in server.seen], 10)) == (40, 5)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_retry_keeps_its_place(status):
    async with (
        serve(first(lambda _: reply(status))) as server,
        session(Provider("acme", Rate(1, per=10)), server) as api,
    ):
        await asyncio.gather(*(call(api, path=f"/{i}") for i in range(3)))
    assert [seen.path for seen in server.seen] == ["/0", "/0", "/1", "/2"]


async def test_one_429_pauses_its_budget_only_and_calls_resume_gently():
    async def handler(request, n):
        await asyncio.sleep(0.1)
        return reply() if n else reply(429, Retry_After=2)

    async with serve(handler) as server, session(ACME, server) as api:
        refused = await start(call(api))
        await asyncio.sleep(0.2)
        await asyncio.gather(refused, call(api, api_key="other"), *(call(api) for _ in range(14)))
    times = [round(seen.at, 1) for seen in server.seen]
    assert times == [0, 0.2, 2.1, 2.2, 2.3, 2.3, *[2.4] * 4, *[2.5] * 7]


async def test_a_pause_of_hours_is_an_error_unless_max_wait_allows_it():
    provider = Provider("acme", Rate(100), Slots(1))
    async with (
        serve(first(lambda _: reply(429, Retry_After=86_400))) as server,
        session(provider, server) as api,
    ):
        calls = [call(api), call(api, max_wait=90_000), call(api), call(api, max_wait=60)]
        refused, patient, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert (patient, now()) == (200, about(86_400))
    for error in (refused, *others):
        assert isinstance(error, WaitTooLong)
        assert (error.retry_after, error.sent) == (about(86_400), error is refused)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("provider", [providers.userbot(), Provider("acme", Rate(500), Slots(10))])
async def test_queued_calls_do_not_each_burn_their_attempts_on_one_outage(status, provider):
    async def handler(request, n):
        await asyncio.sleep(0.05)
        return reply(status if now() < 120 else 200)

    async with serve(handler) as server, session(provider, server) as api:
        results = await asyncio.gather(
            *(call(api, "POST", CHAT, json=chat(max_tokens=5)) for _ in range(100))
        )
    assert set(results) == {200}
    assert sum(seen.at < 120 for seen in server.seen) <= 120


async def test_an_outage_that_does_not_end_turns_the_line_away():
    async with (
        serve(lambda *_: reply(503)) as server,
        session(Provider("acme", Slots(10)), server) as api,
    ):
        results = await asyncio.gather(*(call(api) for _ in range(500)), return_exceptions=True)
    assert {type(result) for result in results} == {WaitTooLong, RetriesExhausted}
    assert (900 < now() < 1000, len(server.seen) < 130) == (True, True)


async def test_one_failing_call_does_not_pause_the_rest():
    async with (
        serve(lambda request, _: reply(500 if request.path == "/bad" else 200)) as server,
        session(ACME, server) as api,
    ):
        bad = await start(call(api, path="/bad"))
        await asyncio.sleep(10)
        assert await call(api, max_wait=0) == 200
        with pytest.raises(RetriesExhausted):
            await bad


@pytest.mark.parametrize("head_start", [0, 60])
async def test_another_program_takes_half_of_userbots_budget(head_start):
    async def rival():
        while True:
            server.spend(requests=4, tokens=500)
            await asyncio.sleep(1)

    async def caller(name):
        for i in range(10**6):
            await ask(api, f"{name} {i} " + "word " * 100, max_tokens=400)

    async with Userbot(latency=(0.01, 0.08)) as server, session(providers.userbot(), server) as api:
        tasks = [await start(rival())]
        await asyncio.sleep(head_start)
        tasks += [await start(caller(name)) for name in range(100)]
        await asyncio.sleep(600)
        assert not any(task.done() for task in tasks), "a call was lost"
        assert sum(c.tokens for c in server.log) >= 0.8 * 300_000
        assert server.statuses[429] < 0.05 * len(server.log)

        tasks[0].cancel()
        await asyncio.sleep(300)
        assert sum(c.tokens for c in server.log if c.at > now() - 60) > 0.85 * 60_000
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize("headers", [{"Retry_After": 0}, {"retry_after_ms": 0}])
async def test_a_wait_of_zero_is_no_advice(headers):
    async with serve(lambda *_: reply(429, **headers)) as server, session(ACME, server) as api:
        with pytest.raises(RetriesExhausted):
            await call(api)
    assert now() >= 15


@pytest.mark.parametrize(
    ("asked", "gaps"),
    [(0.005, [0.005, 1, 2, 4]), (10, [10, 20, 30, 40]), (100, [100, 200, 300, 400])],
)
async def test_a_wait_that_proves_too_short_grows(asked, gaps):
    async with (
        serve(first(lambda _: reply(429, Retry_After=asked), 4)) as server,
        session(ACME, server, retry=Retry(jitter=0)) as api,
    ):
        assert await call(api) == 200
    assert [b.at - a.at for a, b in pairwise(server.seen)] == [about(gap) for gap in gaps]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("closed_at", [0.5, 1.5], ids=["in flight", "waiting"])
async def test_a_closed_session_sends_no_retry(status, closed_at):
    async def handler(request, n):
        await asyncio.sleep(1)
        return reply(status)

    async with serve(handler) as server, aiohttp.ClientSession() as http:
        async with session(ACME, server, http=http) as api:
            pending = await start(call(api))
            await asyncio.sleep(closed_at)
        with pytest.raises(RuntimeError, match="closed"):
            await pending
        assert now() <= 1.5
        await asyncio.sleep(60)
    assert len(server.seen) == 1
