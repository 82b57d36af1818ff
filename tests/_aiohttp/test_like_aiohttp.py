"""What works on a bare aiohttp session works on ours."""

import asyncio
import inspect
import io

import aiohttp
import pytest
from support import call, now, reply, serve, session, used, virtual
from yarl import URL

from aiosluice import Provider, Rate, Retry, providers
from aiosluice._aiohttp.options import HttpOptions, RequestOptions

ACME = Provider("acme", Rate(100), retry=Retry(backoff=0))
BINARY = bytes(range(256))


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        (lambda: {"data": BINARY}, BINARY),
        (lambda: {"data": io.BytesIO(BINARY)}, BINARY),
        (lambda: {"json": {"a": "é"}}, b'{"a": "\\u00e9"}'),
    ],
)
async def test_a_middleware_can_read_the_body(body, sent):
    async def sign(request, handler):
        read.append((await request.body.as_bytes(), request.body.size))
        return await handler(request)

    read = []
    async with serve(lambda *_: reply()) as server, session(ACME, server) as api:
        await call(api, "POST", middlewares=[sign], **body())
    assert (read, server.seen[0].body) == ([(sent, len(sent))], sent)


@pytest.mark.parametrize("first", [reply(503), reply(307, Location="/next")], ids=["retry", "hop"])
async def test_an_upload_tracker_follows_every_attempt(first):
    tracker = aiohttp.UploadTracker()
    async with serve(lambda _, n: reply() if n else first) as server, session(ACME, server) as api:
        assert await call(api, "POST", data=BINARY, upload_tracker=tracker) == 200
        await tracker.upload_complete
        assert (tracker.attempts, tracker.bytes_written) == (2, 256)
        with pytest.raises(RuntimeError, match="already bound"):
            await call(api, "POST", data=BINARY, upload_tracker=tracker)


async def test_a_urls_credentials_follow_redirects_within_its_origin_only():
    def handler(request, n):
        return reply(302, Location=["/relative", f"{server.url}/absolute", other.url][n])

    async with serve(lambda *_: reply()) as other, serve(handler) as server:
        async with session(ACME, server, api_key=None) as api:
            await call(api, path=URL(server.url).with_user("me").with_password("p@ss:é"))
    expected = aiohttp.BasicAuth("me", "p@ss:é").encode()
    assert [seen.headers.get("Authorization") for seen in server.seen] == [expected] * 3
    assert "Authorization" not in other.seen[0].headers


@virtual
@pytest.mark.parametrize("redirected", [False, True])
async def test_another_origin_is_held_only_to_what_it_says(redirected):
    def downloads(request, n):
        return reply(x_ratelimit_remaining=19 - n % 20, x_ratelimit_reset=5)

    async with (
        serve(downloads) as other,
        serve(lambda *_: reply(302, Location=f"{other.url}/?limit=500")) as server,
        session(providers.backresto(100 if redirected else 2), server) as api,
    ):
        path = "/asset" if redirected else f"{other.url}/?limit=500"
        assert await asyncio.gather(*(call(api, path=path) for _ in range(30))) == [200] * 30
        assert await used(api, "requests") == 30 * redirected
    assert 5 <= now() < 6


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (HttpOptions, aiohttp.ClientSession.__init__),
        (RequestOptions, aiohttp.ClientSession._request),
    ],
)
def test_every_keyword_of_aiohttps_is_taken(ours, theirs):
    parameters = inspect.signature(theirs).parameters.values()
    assert {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} <= ours.__optional_keys__
