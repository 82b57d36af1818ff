"""Samsa jobs that report their end to a webhook, which frees each slot without a poll.

For the real service, drop the simulator and `per`, and give your own URLs and key.
"""

import asyncio
import secrets

from aiohttp import web

from aiosluice import Session, providers
from aiosluice.testing import Samsa

MINUTE = 1  # seconds
API = web.AppKey("api", Session)
# Whoever can call the hook can end a job, so its path is a secret. Check a signature, if any.
HOOK = f"/hooks/{secrets.token_urlsafe()}"


async def job_ended(request: web.Request) -> web.Response:
    document = await request.json()
    await request.app[API].job_ended(document["id"], document)  # twice, or early, does no harm
    return web.Response(status=204)


async def render(api: Session, prompt: str, webhook_url: str) -> dict:
    spec = {"prompt": prompt, "webhook_url": webhook_url}
    # With webhook=True, polls are only a slow safety net for a webhook that gets lost.
    job = await api.submit("/v1/jobs", json=spec, poll="/v1/jobs/{id}", webhook=True)
    return await job.result()


async def main() -> None:
    async with (
        Samsa(per=MINUTE) as server,
        Session(providers.samsa(per=MINUTE), server.url, api_key="demo") as api,
    ):
        app = web.Application()
        app[API] = api
        app.router.add_post(HOOK, job_ended)
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://127.0.0.1:{runner.addresses[0][1]}{HOOK}"
            documents = await asyncio.gather(*(render(api, f"Take {n}", url) for n in range(12)))
        finally:
            await runner.cleanup()

    completed = sum(document["status"] == "completed" for document in documents)
    print(f"{completed} jobs completed, at most {server.peak_jobs} at once")
    print(f"Polls: {sum(call.method == 'GET' for call in server.log)}")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
