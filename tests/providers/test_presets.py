"""What each vendor's preset counts. A vendor's own URL is only compared, and never called."""

import asyncio
import json
from collections import Counter

import httpx2
import openai
import pytest
from support import (
    CHAT,
    KEY,
    USAGE,
    busiest,
    call,
    chat,
    now,
    reply,
    serve,
    session,
    streamer,
    used,
    virtual,
)

from aiosluice import MemoryStore, Session, WaitTooLong, providers
from aiosluice.httpx2 import Transport

DEPLOYMENT = "/openai/deployments/%s/chat/completions"


def quote(provider, path, body, method="POST"):
    return Session(provider, "http://127.0.0.1", store=MemoryStore()).quote(method, path, json=body)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("openai", "https://api.openai.com"),
        ("anthropic", "https://api.anthropic.com"),
        ("gemini", "https://generativelanguage.googleapis.com"),
        ("groq", "https://api.groq.com/openai"),
        ("openrouter", "https://openrouter.ai/api"),
        ("github", "https://api.github.com"),
    ],
)
def test_a_published_base_url_is_the_default(name, url):
    provider = getattr(providers, name)()
    assert str(Session(provider, store=MemoryStore()).base_url) == url
    assert Session(provider, "http://127.0.0.1", store=MemoryStore()).base_url.host == "127.0.0.1"
    with pytest.raises(ValueError, match="base_url"):
        Session(provider, "")


@pytest.mark.parametrize(
    "name", ["azure_openai", "userbot", "userbot_platform", "samsa", "backresto"]
)
def test_no_base_url_is_made_up(name):
    with pytest.raises(TypeError, match=f"base_url must be given, as {name} has none"):
        Session(getattr(providers, name)())


@pytest.mark.parametrize(
    ("path", "fields", "model", "ceiling"),
    [
        (DEPLOYMENT % "blue", {}, "blue", 100),
        (DEPLOYMENT % "files", {"best_of": 3, "n": 2}, "files", 300),
        ("/openai/deployments/small/embeddings", {}, "small", 0),
        ("/openai/v1/chat/completions", {}, "m", 100),
    ],
)
def test_azure_charges_a_deployment_the_prompt_and_the_ceiling(path, fields, model, ceiling):
    quoted = quote(providers.azure_openai(), path, chat(max_tokens=100, **fields))
    assert (quoted.model, quoted.amounts["tokens"]) == (model, quoted.prompt + ceiling)


@virtual
@pytest.mark.parametrize(
    ("requests", "interval", "most"), [(600, 1, 10), (600, 10, 100), (30, 1, 1)]
)
async def test_azures_requests_are_spread_over_the_minute(requests, interval, most):
    provider = providers.azure_openai(requests, interval=interval)
    async with serve(lambda *_: reply()) as server, session(provider, server) as api:
        began = now()
        calls = (call(api, "POST", DEPLOYMENT % "a", json=chat()) for _ in range(3 * most + 1))
        await asyncio.gather(*calls)
        assert now() - began < 1.1 * 3 * most * 60 / requests
    assert busiest([seen.at for seen in server.seen], interval) == most


@virtual
async def test_azures_sdk_is_counted_by_deployment_with_no_refund():
    transport = Transport(providers.azure_openai(tokens=9000), store=MemoryStore())
    async with serve(lambda *_: reply(body={"usage": USAGE})) as server:
        async with httpx2.AsyncClient(transport=transport) as http:
            options = {"api_key": KEY, "api_version": "2024-10-21", "timeout": None}
            client = openai.AsyncAzureOpenAI(azure_endpoint=server.url, http_client=http, **options)
            await client.chat.completions.create(**chat(max_tokens=500))
            assert 500 < await used(transport) < 520
            assert "model=m" in str(await transport.status())
    assert server.seen[0].path.startswith(DEPLOYMENT % "m")


@virtual
async def test_groqs_request_headers_are_about_the_day():
    headers = {"x_ratelimit_limit_tokens": 18_000, "x_ratelimit_remaining_tokens": 17_997}
    headers |= {"x_ratelimit_limit_requests": 14_400, "x_ratelimit_remaining_requests": 14_400}
    headers |= {"x_ratelimit_reset_requests": "0s", "x_ratelimit_reset_tokens": "10ms"}
    async with serve(lambda *_: reply(**headers)) as server:
        async with session(providers.groq(), server) as api:
            await call(api, "POST", CHAT, json=chat())
            limits = {(row.unit, row.per): row.limit for row in (await api.status()).limits}
    assert limits["tokens", 60] == 18_000
    assert limits["requests", 60] == float("inf")


@virtual
async def test_groqs_daily_limits_may_be_given():
    async with serve(lambda *_: reply()) as server:
        async with session(providers.groq(30, daily_requests=1), server) as api:
            await call(api, "POST", CHAT, json=chat())
            with pytest.raises(WaitTooLong):
                await call(api, "POST", CHAT, json=chat(), max_wait=3600)


@virtual
@pytest.mark.parametrize("form", ['{"usage": %s}', 'data: {"x_groq": {"usage": %s}}\n\n'])
@pytest.mark.parametrize(("cached", "charged"), [(8, 34), (None, 42), (99, 42)])
async def test_groqs_cached_tokens_are_free(form, cached, charged):
    usage = json.dumps({**USAGE, "prompt_tokens_details": {"cached_tokens": cached}})
    async with serve(streamer([(form % usage).encode()])) as server:
        async with session(providers.groq(tokens=9000), server) as api:
            await call(api, "POST", CHAT, json=chat(max_tokens=500))
            assert await used(api) == charged


@virtual
async def test_geminis_interactions_are_charged_their_input():
    usage = {"total_input_tokens": 7, "total_output_tokens": 90, "total_tokens": 97}
    async with serve(lambda *_: reply(body={"usage": usage})) as server:
        async with session(providers.gemini(10, 1000), server) as api:
            await call(api, "POST", "/v1beta/interactions", json={"model": "m", "input": "Hi"})
            assert (await used(api), await used(api, "requests")) == (7, 1)


@virtual
async def test_openrouters_limit_covers_all_keys_and_models_but_a_pause_only_one_model():
    def handler(request, n):
        return reply(429, retry_after=30) if n == 0 else reply()

    async with serve(handler) as server, session(providers.openrouter(3), server) as api:
        paused = asyncio.create_task(call(api, "POST", CHAT, json=chat()))
        await asyncio.sleep(1)
        await call(api, "POST", CHAT, json=chat(model="other"), api_key="second", max_wait=0)
        await paused
        with pytest.raises(WaitTooLong):
            await call(api, "POST", CHAT, json=chat(model="third"), api_key="third", max_wait=0)


def budget(resource, remaining, limit, reset):
    figures = {"resource": resource, "remaining": remaining, "limit": limit, "reset": reset}
    return {f"x_ratelimit_{name}": value for name, value in figures.items()}


@virtual
async def test_github_is_sent_100_at_once():
    counts = Counter()

    async def handler(request, n):
        counts["now"] += 1
        counts["most"] = max(counts["most"], counts["now"])
        await asyncio.sleep(0.5)
        counts["now"] -= 1
        return reply(**budget("core", 4999 - n, 5000, 3000))

    async with serve(handler) as server, session(providers.github(), server) as api:
        await asyncio.gather(*(call(api, path="/repos/a/b") for _ in range(250)))
    assert counts["most"] == 100


@virtual
async def test_a_spent_github_resource_holds_back_no_other():
    def handler(request, n):
        search = request.path.startswith("/search")
        return reply(**(budget("search", 0, 30, 50) if search else budget("core", 99, 5000, 3000)))

    async with serve(handler) as server, session(providers.github(), server) as api:
        await call(api, path="/search/code")
        assert await call(api, path="/repos/a/b", max_wait=0) == 200
        with pytest.raises(WaitTooLong):
            await call(api, path="/search/code?page=2", max_wait=10)


@pytest.mark.parametrize(("method", "points"), [("GET", 1), ("PATCH", 5)])
def test_githubs_points(method, points):
    assert quote(providers.github(points=900), "/user", None, method).amounts["points"] == points
