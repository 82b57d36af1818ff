"""A session made outside any event loop serves one after another, or several at once."""

import asyncio
import gc
import warnings
from asyncio import to_thread

import pytest
from aiohttp import web
from support import CHAT, KEY, chat, reply, serve, session, streamer, until, used

from aiosluice import Cache, Provider, Rate, Session, Slots, SluiceError, WaitTooLong, providers
from aiosluice.testing import Samsa, Userbot


def run(coroutine):
    """A whole `asyncio.run`, beside the test's own loop, which has the server."""
    return to_thread(asyncio.run, coroutine)


@pytest.mark.parametrize("closing", ["never", "async with", "aclose"])
async def test_successive_runs_share_the_budget_and_leave_nothing_open(worker, closing, caplog):
    async def main(text):
        if closing == "async with":
            await api.__aenter__()
        await api.fetch(CHAT, json=chat(text, max_tokens=5), max_wait=20)
        await api.embed(text, model="m", max_wait=20)
        if closing != "never":
            await api.aclose()

    gc.collect()
    async with Userbot(generation=lambda _: 0) as server:
        api = session(providers.userbot(requests=6), server, store=worker(), cache=Cache())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResourceWarning)
            for text in "abc":
                await run(main(text))
            assert await run(used(api, "tokens")) == sum(call.tokens for call in server.log)
            with pytest.raises(WaitTooLong):
                await run(main("d"))
            api = None
            gc.collect()
    assert (server.statuses, caught, "Unclosed" in caplog.text) == ({200: 6}, [], False)


async def test_a_reply_left_unread_by_one_run_holds_no_slot_in_the_next(worker):
    kept = []

    async def main():
        kept.append(await api.get("/", max_wait=5))

    async with serve(streamer([b"a", b"b"], pause=99)) as server:
        api = session(Provider("acme", Slots(1)), server, store=worker())
        await run(main())
        await run(main())
    assert [response.status for response in kept] == [200, 200]


async def test_cookies_pass_from_run_to_run():
    def handler(request, n):
        response = web.json_response(dict(request.cookies))
        response.set_cookie("visit", str(n))
        return response

    async with serve(handler) as server:
        url = server.url.replace("127.0.0.1", "localhost")  # a jar takes none from an address
        api = Session(Provider("acme", Rate(10)), url, cookies={"mine": "x"})
        await run(api.fetch("/"))
        assert await run(api.fetch("/")) == {"mine": "x", "visit": "0"}


async def test_a_job_outlives_its_run_and_the_next_attaches_to_it(worker):
    async def finish():
        with pytest.raises(SluiceError, match="attach"):
            await job.result()
        return await (await api.attach(job.id, poll="/v1/jobs/{id}")).result()

    async with Samsa(per=1, duration=lambda spec: 0.5) as server:
        api = Session(providers.samsa(per=1), server.url, api_key=KEY, store=worker())
        job = await run(api.submit("/v1/jobs", poll="/v1/jobs/{id}", json={}))
        assert (await run(finish()))["status"] == "completed"


async def test_closing_on_one_loop_leaves_the_calls_of_another_alone():
    async def main():
        async with api:
            pass
        with pytest.raises(RuntimeError, match="closed"):
            await api.fetch("/")

    async def in_line():
        return (await api.status()).waiting

    async with (
        serve(lambda request, n: reply(200, n + 1)) as server,
        session(Provider("acme", Rate(1)), server) as api,
    ):
        await api.fetch("/")
        second = asyncio.create_task(api.fetch("/"))
        await until(in_line)
        await run(main())
        api.set_limits(provider=Provider("acme", Rate(2)))
        assert await second == 2
