"""Headers that tell only part of the truth."""

import asyncio
from collections import Counter

import pytest
from support import CHAT, about, ask, call, chat, now, reply, serve, session, virtual

from aiosluice import NeverFits, Provider, Rate, WaitTooLong, providers

pytestmark = virtual

DAY = 86_400


class Sliding:
    """Allows `limit` calls in any `per` seconds. `headers` gives them from what remains."""

    def __init__(self, limit, per, headers, latency=0.5):
        self.limit, self.per, self.headers, self.latency = limit, per, headers, latency
        self.accepted, self.refused = [], 0

    async def answer(self, request, n):
        left = self.limit - sum(at > now() - self.per for at in self.accepted)
        if not left:
            self.refused += 1
            return reply(429, retry_after=self.per)
        self.accepted.append(now())
        await asyncio.sleep(self.latency)
        return reply(**self.headers(left - 1, n))


class Refilling:
    """A limit that refills evenly, told as OpenAI tells it. Each call takes `cost`."""

    def __init__(self, limit, per, unit="requests", left=None, cost=1):
        self.limit, self.rate, self.unit, self.cost = limit, limit / per, unit, cost
        self.left, self.at, self.refused = limit if left is None else left, 0, 0

    async def answer(self, request, n):
        self.left, self.at = min(self.limit, self.left + (now() - self.at) * self.rate), now()
        fits = self.left >= self.cost - 1e-6
        self.left -= self.cost * fits
        self.refused += not fits
        figures = {
            "limit": self.limit,
            "remaining": int(self.left),
            "reset": f"{(self.limit - self.left) / self.rate:.3f}s",
        }
        headers = {f"x_ratelimit_{name}_{self.unit}": value for name, value in figures.items()}
        await asyncio.sleep(0.1)
        return reply(200 if fits else 429, **headers)


async def work(api, calls, callers):
    """Chat calls, since the presets count no others."""
    turns = iter(range(calls))

    async def caller():
        for _ in turns:
            assert await call(api, "POST", CHAT, json=chat(max_tokens=1)) == 200

    await asyncio.gather(*(caller() for _ in range(callers)))


async def limit_of(api, unit):
    return next(row.limit for row in (await api.status()).limits if row.unit == unit)


# A reset that has to be guessed


@pytest.mark.parametrize("callers", [1, 120])
@pytest.mark.parametrize("stated", [{}, {"x_ratelimit_limit": 20}], ids=["no limit", "limit"])
@pytest.mark.parametrize("rate", [Rate(20, per=10), Rate(25, per=10)], ids=["right", "high"])
async def test_the_users_window_stands_in_for_a_missing_reset(rate, stated, callers):
    limit = Sliding(20, 10, lambda left, n: {"x_ratelimit_remaining": left, **stated})
    async with serve(limit.answer) as server, session(Provider("acme", rate), server) as api:
        await call(api)
        await work(api, 119, callers)
    assert (limit.refused, now() < 65) == (0, True)


async def test_the_period_of_a_bucket_stands_in_for_a_missing_reset():
    async with (
        serve(lambda *_: reply(x_ratelimit_remaining=0)) as server,
        session(Provider("acme", Rate(20, per=10, burst=5)), server) as api,
    ):
        await work(api, 2, 1)
    assert now() == about(10)


async def test_a_spent_day_with_no_reset_is_probed_long_before_a_day_has_passed():
    async with (
        serve(lambda *_: reply(x_ratelimit_remaining_requests_day=0)) as server,
        session(Provider("acme"), server) as api,
    ):
        await work(api, 2, 1)
    assert now() == about(900)


async def test_one_reply_without_headers_does_not_release_the_queue():
    def headers(left, n):
        return {"x_ratelimit_remaining": left, "x_ratelimit_reset": 10} if n else {}

    limit = Sliding(10, 10, headers, latency=0.1)
    async with serve(limit.answer) as server, session(Provider("acme"), server) as api:
        await work(api, 60, 60)
    assert limit.refused == 0


# Periods


@pytest.mark.parametrize(
    ("limit", "per", "ours", "taken"),
    [
        (10_000, 60, 60, True),
        (3, 60, 60, True),
        (500, 30, 30, True),
        (500, 2, 2, True),
        (10_000, DAY, 60, False),
        (200, DAY, 60, False),
        (100, 600, 60, False),
    ],
)
async def test_a_refilling_limit_is_taken_only_for_its_own_period(limit, per, ours, taken):
    async with (
        serve(Refilling(limit, per).answer) as server,
        session(providers.openai(per=ours), server) as api,
    ):
        await work(api, 3, 1)
        assert (await limit_of(api, "requests") == limit) == taken


@pytest.mark.parametrize("provider", [providers.openai(), Provider("acme")], ids=["preset", "bare"])
async def test_a_spent_daily_limit_lets_calls_go_as_it_refills(provider):
    limit = Refilling(1000, DAY, left=3)
    async with serve(limit.answer) as server, session(provider, server) as api:
        await work(api, 6, 6)
    assert (limit.refused, now()) == (0, about(3 * 86.4, within=2))


async def test_the_tighter_of_two_named_periods_holds():
    def handler(request, n):
        return reply(
            x_ratelimit_remaining_requests_minute=29,
            x_ratelimit_limit_requests_minute=30,
            x_ratelimit_remaining_requests_day=0,
            x_ratelimit_limit_requests_day=9,
            x_ratelimit_reset_requests_day=5000,
        )

    async with serve(handler) as server, session(Provider("acme", Rate(50)), server) as api:
        await call(api)
        assert await limit_of(api, "requests") == 30
        with pytest.raises(WaitTooLong) as caught:
            await call(api)
    assert caught.value.retry_after == about(5000)


async def test_once_the_request_limit_is_stated_calls_need_not_double():
    async with (
        serve(Refilling(500, 60).answer) as server,
        session(providers.openai(), server) as api,
    ):
        await work(api, 100, 100)
    assert now() == about(0.2)


# Tokens

COUNTS_TOKENS = providers.Tokens(refund=False, reserve=lambda prompt, ceiling: {"tokens": ceiling})


@pytest.mark.parametrize("limits", [[], [Rate(10**6, unit="tokens")]], ids=["no rate", "rate"])
async def test_token_headers_hold_without_a_window(limits):
    limit = Refilling(1000, 60, "tokens", cost=250)
    provider = Provider("acme", *limits, tokens=COUNTS_TOKENS)
    async with serve(limit.answer) as server, session(provider, server) as api:
        await ask(api, max_tokens=250)
        await asyncio.gather(*(ask(api, max_tokens=250) for _ in range(11)))
        with pytest.raises(NeverFits, match="1,000"):
            await ask(api, max_tokens=1001)
    assert (limit.refused, now() < 125) == (0, True)


async def test_a_days_tokens_do_not_come_back_with_the_minute():
    headers = {"x_ratelimit_remaining_tokens_day": 0, "x_ratelimit_reset_tokens_day": 5000}
    provider = Provider("acme", Rate(1000, unit="tokens"), tokens=COUNTS_TOKENS)
    async with serve(lambda *_: reply(**headers)) as server, session(provider, server) as api:
        await ask(api, max_tokens=250)
        await asyncio.sleep(70)
        with pytest.raises(WaitTooLong):
            await ask(api, max_tokens=250)


async def test_status_tells_an_allowance_of_tokens_from_one_of_requests():
    async with (
        serve(Refilling(1000, 60, "tokens", cost=250).answer) as server,
        session(Provider("acme", tokens=COUNTS_TOKENS), server) as api,
    ):
        await ask(api, max_tokens=250)
        assert "0 tokens awaiting a reply; the server leaves us 750" in str(await api.status())


# Named buckets


class Buckets:
    """Each bucket has a fixed window of a minute. `bucket_of` gives a path's name and counter."""

    def __init__(self, limits, bucket_of, header="x_ratelimit_resource"):
        self.limits, self.bucket_of, self.header = limits, bucket_of, header
        self.counts, self.refused = Counter(), 0

    async def answer(self, request, n):
        name, *owner = self.bucket_of(request.path)
        counter = name, *owner, now() // 60
        self.counts[counter] += 1
        left = self.limits[name] - self.counts[counter]
        self.refused += left < 0
        response = reply(
            429 if left < 0 else 200,
            x_ratelimit_limit=self.limits[name],
            x_ratelimit_remaining=max(0, left),
            x_ratelimit_reset=f"{60.001 - now() % 60:.3f}",
            **{self.header: name},
        )
        await asyncio.sleep(0.1)
        return response


def github(core=5000):
    return Buckets({"search": 5, "core": core}, lambda p: ["search" if "search" in p else "core"])


async def get_all(api, paths):
    assert set(await asyncio.gather(*(call(api, path=path) for path in paths))) == {200}
    return now()


@pytest.mark.parametrize("mount", ["", "/api/v3", "/gateway"])
@pytest.mark.parametrize("limits", [[], [Rate(1000)]], ids=["untold", "told"])
async def test_a_spent_bucket_holds_back_no_other_route_known_or_new(mount, limits):
    buckets = github()
    async with serve(buckets.answer) as server, session(Provider("acme", *limits), server) as api:
        await call(api, path=f"{mount}/search/code")
        searches = asyncio.ensure_future(get_all(api, [f"{mount}/search/code"] * 12))
        await asyncio.sleep(1)
        assert await get_all(api, [f"{mount}/repos/r{n}" for n in range(40)]) < 3
        assert "bucket=search: 0 requests awaiting a reply" in str(await api.status())
        assert await searches == about(120, within=1)
    assert buckets.refused == 0


async def test_a_new_route_is_approached_with_care_however_much_room_others_have():
    buckets = github()
    async with serve(buckets.answer) as server, session(Provider("acme"), server) as api:
        await get_all(api, ["/repos/a"] * 100)
        await get_all(api, ["/search/code"] * 12)
    assert buckets.refused == 0


async def test_a_backlog_for_several_routes_sorts_itself_into_buckets():
    buckets = github()
    async with serve(buckets.answer) as server, session(Provider("acme"), server) as api:
        ends = await asyncio.gather(get_all(api, ["/search/code"] * 12), get_all(api, ["/a"] * 50))
    assert (ends[1] < 2, buckets.refused) == (True, 0)


async def test_routes_that_differ_in_a_name_are_held_to_the_bucket_of_their_siblings():
    buckets = github(core=10)
    async with serve(buckets.answer) as server, session(Provider("acme"), server) as api:
        await get_all(api, [f"/repos/r{n}/issues" for n in range(25)])
    assert (buckets.refused, now()) == (0, about(120, within=1))


async def test_a_refusal_in_one_bucket_pauses_no_other():
    buckets = github()
    buckets.counts["search", 0] = 5
    async with serve(buckets.answer) as server, session(Provider("acme"), server) as api:
        search = asyncio.ensure_future(get_all(api, ["/search/code"]))
        await asyncio.sleep(1)
        assert await get_all(api, ["/repos/a"] * 5) < 2
        assert await search == about(60, within=1)
    assert buckets.refused == 1


@pytest.mark.parametrize(("kind", "ends"), [("channels", 0), ("guilds", 0), ("users", 60)])
async def test_discord_counts_a_bucket_apart_only_for_channels_guilds_and_webhooks(kind, ends):
    def bucket_of(path):
        return "abcd", None if kind == "users" else path

    buckets = Buckets({"abcd": 5}, bucket_of, "x_ratelimit_bucket")
    async with serve(buckets.answer) as server, session(Provider("acme"), server) as api:
        await get_all(api, [f"/api/v10/{kind}/{10**17 + n % 2}/messages" for n in range(10)])
    assert (buckets.refused, now()) == (0, about(ends, within=1.5))


async def test_no_part_of_a_path_shows_in_status():
    async with serve(github().answer) as server, session(Provider("acme"), server) as api:
        await call(api)
        calls = asyncio.ensure_future(get_all(api, ["/bot-secret/send"] * 3))
        await asyncio.sleep(0.05)
        shown = str(await api.status())
        await calls
    assert ("2 waiting" in shown, "secret" in shown) == (True, False)
