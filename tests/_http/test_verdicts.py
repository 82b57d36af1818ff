"""Waits, spent credit and sizes, wherever a refusal gives them."""

import json
from itertools import pairwise
from math import inf, nan

import pytest
from aiohttp import web
from support import CHAT, about, call, chat, reply, serve, session, virtual

from aiosluice import NeverFits, Provider, QuotaExhausted, providers
from aiosluice.providers import Ruling

pytestmark = virtual

RPC = "type.googleapis.com/google.rpc."


def rpc(delay=None, quota=None):
    details = [{"@type": f"{RPC}RetryInfo", "retryDelay": delay}]
    details += [{"@type": f"{RPC}QuotaFailure", "violations": [{"quotaId": quota}]}]
    return {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": details}}


def error(message="", **fields):
    return {"error": {"message": message, **fields}}


def chat_path(provider):
    return "/v1beta/models/m:generateContent" if provider.name == "gemini" else CHAT


async def gaps(provider, status=429, body=None, refusals=1, path=None, **headers):
    """The seconds between the sends of one call that is refused and then answered."""

    def handler(request, n):
        return reply(status, body, **headers) if n < refusals else reply()

    async with serve(handler) as server, session(provider, server) as api:
        assert (
            await call(api, "POST", path or chat_path(provider), json=chat(max_tokens=500)) == 200
        )
    times = [seen.at for seen in server.seen]
    return [later - earlier for earlier, later in pairwise(times)]


async def outcome(provider, status, body, method="POST", **headers):
    """The status or the error of a call that must be sent only once."""
    async with serve(lambda *_: reply(status, body, **headers)) as server:
        async with session(provider, server) as api:
            try:
                result = await call(api, method, CHAT, json=chat(max_tokens=500))
            except (QuotaExhausted, NeverFits) as raised:
                result = raised
    assert len(server.seen) == 1
    return result


@pytest.mark.parametrize("provider", [Provider("acme"), providers.gemini(), providers.openai()])
@pytest.mark.parametrize(
    ("body", "headers", "wait"),
    [
        (rpc("36.43s"), {}, 36.43),
        (rpc("36s", "RequestsPerMinute"), {}, 37),
        ([rpc("50.0s")], {}, 50),
        (rpc("20.0s"), {"retry_after": 30}, 30),
        (rpc("40.0s"), {"retry_after": 30}, 40),
    ],
)
async def test_a_wait_in_the_body(provider, body, headers, wait):
    assert await gaps(provider, body=body, **headers) == [about(wait, 0.1)]


@pytest.mark.parametrize(
    "body",
    [
        *map(rpc, [None, 36, "-5s", "nans", "1e9s", "9" * 400 + "s", {"seconds": []}]),
        {"error": {"details": [None, 3, {"@type": f"{RPC}QuotaFailure", "violations": 1}]}},
        {"error": {"details": "RetryInfo"}},
        [[]],
    ],
)
async def test_junk_in_the_body_is_no_wait(body):
    assert (await gaps(providers.gemini(), body=body))[0] < 3


def tokens(remaining, reset, limit=1000):
    names = (f"x_ratelimit_{part}_tokens" for part in ("remaining", "reset", "limit"))
    return dict(zip(names, (remaining, reset, limit), strict=True))


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"x_ratelimit_reset": 45}, 45),
        ({"ratelimit_reset": 45}, 45),
        ({"x_ratelimit_reset_after": 44.5}, 44.5),
        ({"x_ratelimit_reset_requests": "1s", "x_ratelimit_reset_tokens": "1m5s"}, 65),
        ({"x_ratelimit_reset": 1_800_000_045, "date": "Fri, 15 Jan 2027 08:00:00 GMT"}, 45),
        ({"x_ratelimit_remaining_tokens": 0, "x_ratelimit_reset_tokens": "45s"}, 45),
        ({"anthropic_ratelimit_tokens_remaining": 0, "anthropic_ratelimit_tokens_reset": 45}, 45),
        ({"x_ratelimit_reset": 45, "retry_after": 5}, 5),
        (tokens(100, "45"), 45),  # too few for the call, in a window
        (tokens(0, "60s"), 30),  # until half of the limit has refilled
    ],
)
async def test_a_wait_in_a_reset_header(headers, wait):
    assert await gaps(providers.openai(), **headers) == [about(wait, 0.1)]


@pytest.mark.parametrize(
    "headers",
    [
        {"x_ratelimit_remaining": 4000, "x_ratelimit_reset": 3000},
        {"x_ratelimit_reset": 45, "age": 10},
        {"x_ratelimit_reset": "soon"},
        tokens(900, "6s"),
        tokens(-1, 0, -1),
    ],
)
async def test_a_reset_that_explains_no_refusal_is_no_wait(headers):
    assert (await gaps(providers.openai(), **headers))[0] < 3


async def test_a_limit_that_has_not_refilled_is_given_its_whole_reset():
    first, second = await gaps(providers.openai(), refusals=2, **tokens(0, "50s", 100_000))
    assert first == about(1, 0.1)
    assert 50 <= second < 53


@pytest.mark.parametrize(
    ("ruling", "least", "most"),
    [
        (Ruling("throttled", 40), 40, 40.1),
        (("unavailable", 40), 40, 40.1),
        ("throttled", 0, 3),
        *[(Ruling("throttled", junk), 0, 3) for junk in (None, nan, inf, -1, "40")],
    ],
)
async def test_a_judge_may_give_a_wait(ruling, least, most):
    [gap] = await gaps(Provider("acme", judge=lambda _: ruling), 420)
    assert least <= gap <= most


async def test_a_call_that_spends_no_limit_waits_too():
    path = "/v1/messages/count_tokens"
    assert await gaps(providers.anthropic(), path=path, retry_after=20) == [about(20, 0.1)]


async def test_a_judge_that_gives_no_verdict_is_named():
    with pytest.raises(ValueError, match="the judge of acme must return"):
        await gaps(Provider("acme", judge=lambda _: "retry"))


async def test_githubs_secondary_limit_is_given_a_minute_and_then_ever_longer():
    body = {"message": "You have exceeded a secondary rate limit. Please wait a few minutes."}
    headers = {"x_ratelimit_remaining": 4000, "x_ratelimit_reset": 3000}
    first, second, third = await gaps(providers.github(), 403, body, refusals=3, **headers)
    assert first == about(60, 0.1)
    assert second >= 120
    assert third >= 240


@pytest.mark.parametrize(
    ("provider", "status", "body", "headers", "wait"),
    [
        (providers.github(), 403, {"message": "secondary rate limit"}, {"retry_after": 7}, 7),
        (providers.github(), 403, {}, {"x_ratelimit_remaining": 0, "x_ratelimit_reset": 9}, 9),
        (providers.github(), 429, {}, {}, 60),
        (providers.openrouter(), 402, error(code=402), {"retry_after": 7}, 7),
        (providers.groq(), 429, error("on tokens per day (TPD)"), {"retry_after": 400}, 400),
        (providers.groq(), 498, error(code="capacity_exceeded"), {}, 1.15),
        (providers.azure_openai(), 429, {}, {"retry_after_ms": 0, "retry_after": 4}, 4),
    ],
)
async def test_temporary_refusals(provider, status, body, headers, wait):
    assert await gaps(provider, status, body, **headers) == [about(wait, 0.2)]


@pytest.mark.parametrize(
    ("provider", "status", "body"),
    [
        (providers.anthropic(), 400, error("Your credit balance is too low to access the API.")),
        (providers.anthropic(), 400, error("You have reached your specified API usage limits.")),
        (providers.anthropic(), 402, error(type="billing_error")),
        (providers.anthropic(), 429, error(details={"error_code": "enforced_spend_limit_reached"})),
        (providers.gemini(), 429, rpc("36s", "GenerateRequestsPerDayPerProjectPerModel")),
        (providers.gemini(), 429, [rpc("36s", "GenerateRequestsPerDayPerProjectPerModel")]),
        (providers.groq(), 400, error(code="blocked_api_access")),
        (providers.groq(), 429, error("Rate limit reached on tokens per day (TPD): Limit 9")),
        (providers.openrouter(), 402, error("Insufficient credits", code=402)),
        (providers.openrouter(), 429, error("Rate limit exceeded: free-models-per-day")),
        (providers.azure_openai(), 429, error(code="insufficient_quota")),
    ],
)
async def test_spent_credit(provider, status, body):
    raised = await outcome(provider, status, body)
    assert (type(raised), raised.status) == (QuotaExhausted, status)
    assert ("daily quota" in str(raised)) == ("day" in json.dumps(body).lower())


@pytest.mark.parametrize(
    ("provider", "status", "body"),
    [
        (Provider("acme"), 402, {"type": "https://example.com/problems/quota-exceeded"}),
        (Provider("acme"), 507, {"type": "/problems#quota-exceeded"}),
        (Provider("acme"), 507, {"type": "/problems/storage-quota-exceeded"}),
        (providers.anthropic(), 400, error("max_tokens: must be greater than 0")),
        (providers.github(), 403, {"message": "Resource not accessible by integration"}),
        (providers.groq(), 413, error("Request Entity Too Large")),
    ],
)
async def test_refusals_that_are_the_callers_to_read(provider, status, body):
    assert await outcome(provider, status, body, method="GET") == status


@pytest.mark.parametrize(
    ("provider", "status", "said", "headers", "sizes"),
    [
        (providers.openai(), 429, ": Limit 30000, Requested 35364.", {}, (30_000, 35_364)),
        (providers.groq(), 413, ": Limit 6000, Requested 9000, please", {}, (6000, 9000)),
        (providers.openai(), 429, "", tokens(400, "0s", 400), (400, 500)),
        (providers.openai(tokens=9000), 429, "", {}, (9000, 500)),
        (providers.openai(), 429, "", {}, (inf, 500)),
    ],
)
async def test_a_call_too_large_is_told_the_limit(provider, status, said, headers, sizes):
    raised = await outcome(provider, status, error(f"Request too large{said}"), **headers)
    assert (type(raised), raised.limit, raised.needed) == (NeverFits, *sizes)


async def test_a_limit_announced_earlier_is_told_too():
    replies = [reply(**tokens(8900, "1s", 9000)), reply(429, error("Request too large"))]
    async with serve(lambda _, n: replies[n]) as server, session(providers.openai(), server) as api:
        await call(api, "POST", CHAT, json=chat())
        with pytest.raises(NeverFits, match="the limit is 9,000 tokens"):
            await call(api, "POST", CHAT, json=chat())


@pytest.mark.parametrize(
    "name", ["openai", "anthropic", "azure_openai", "gemini", "groq", "openrouter", "backresto"]
)
async def test_refusals_with_no_wait_are_outlasted_for_a_window(name):
    def handler(request, n):
        return web.Response(status=429 if server.seen[n].at - server.seen[0].at < 55 else 200)

    async with serve(handler) as server, session(getattr(providers, name)(), server) as api:
        assert await call(api, "POST", chat_path(api.provider), json=chat()) == 200
