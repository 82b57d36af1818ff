"""An aiohttp.web service that streams chat replies while a backfill uses the rest of the quota.

The backfill leaves headroom, so visitors pass it. When they outgrow the quota too, they get 503.
For the real service, drop the simulator, `per` and `margin`, and give your own URL and key.
"""

import asyncio
import math
from functools import partial

from aiohttp import ClientSession, web

from aiosluice import Session, WaitTooLong, bulk, providers
from aiosluice.testing import Userbot

MINUTE = 2  # seconds
MARGIN = 0.25  # for a request's way to the server: the default is too fine for so short a minute
PATIENCE = 0.2  # seconds that a visitor may wait in line
CHAT = "/v1/chat/completions"
API = web.AppKey("api", Session)


def question(text: str) -> dict:
    return {"model": "small", "messages": [{"role": "user", "content": text}], "max_tokens": 200}


async def chat(request: web.Request) -> web.StreamResponse:
    # Without include_usage a stream reports no usage, and its whole reservation stands.
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    body = question(await request.text()) | streamed
    try:
        upstream = await request.app[API].post(CHAT, json=body, max_wait=PATIENCE)
    except WaitTooLong as error:
        headers = {"Retry-After": str(math.ceil(error.retry_after))}
        raise web.HTTPServiceUnavailable(headers=headers) from None
    async with upstream:
        if not upstream.ok:
            raise web.HTTPBadGateway
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
    return response


async def classify(api: Session, text: str) -> dict:
    body = question(f"Classify: {text}")
    async with api.post(CHAT, json=body, background=True, raise_for_status=True) as response:
        return await response.json()


async def backfill(api: Session) -> int:
    async with bulk(partial(classify, api), (f"Ticket {n}" for n in range(50))) as outcomes:
        return len([outcome.result() async for outcome in outcomes])


async def visit(url: str, visitors: int) -> None:
    """Play the browsers."""

    async def one() -> str:
        async with http.post(url, data="Are you open on Sunday?") as response:
            if response.status == 503:
                return f"got 503 with Retry-After: {response.headers['Retry-After']}"
            return "streamed a whole reply" if "[DONE]" in await response.text() else "failed"

    async with ClientSession() as http:
        results = await asyncio.gather(*(one() for _ in range(visitors)))
    for result in sorted(set(results), reverse=True):
        print(f"  {results.count(result)} of {visitors} visitors {result}")


async def main() -> None:
    provider = providers.userbot(requests=50, per=MINUTE)
    async with (
        Userbot(requests=50, per=MINUTE) as server,
        Session(provider, server.url, api_key="demo", margin=MARGIN) as api,
    ):
        app = web.Application()
        app[API] = api
        app.router.add_post("/chat", chat)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/chat"
            async with asyncio.TaskGroup() as group:
                tickets = group.create_task(backfill(api))
                await asyncio.sleep(MINUTE / 10)
                print(await api.status())
                print("While the backfill waits:")
                await visit(url, 5)
                print("In a rush:")
                await visit(url, 60)
        finally:
            await runner.cleanup()

    print(f"The backfill classified {tickets.result()} tickets")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
