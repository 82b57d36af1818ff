"""Render 30 Samsa jobs, five at a time, with a progress bar. Needs the `cli` extra, for rich.

For the real service, drop the simulator and `per`, and give your own URL and key.
"""

import asyncio
from functools import partial

from aiosluice import Session, bulk, providers
from aiosluice.testing import Samsa

MINUTE = 0.6  # seconds


async def render(api: Session, spec: dict) -> dict:
    job = await api.submit("/v1/jobs", json=spec, poll="/v1/jobs/{id}")  # waits for a slot
    return await job.result()  # the session plans the polls


async def main() -> None:
    specs = [{"prompt": f"A lighthouse, take {n}"} for n in range(30)]
    rendered = 0
    async with (
        Samsa(per=MINUTE) as server,
        Session(providers.samsa(per=MINUTE), server.url, api_key="demo") as api,
        bulk(partial(render, api), specs, progress=True) as outcomes,
    ):
        async for outcome in outcomes:
            if outcome.error:  # such as JobFailed, which stops no other job
                print(f"{outcome.item['prompt']}: {outcome.error}")
            else:
                rendered += 1

    print(f"{rendered} jobs rendered, at most {server.peak_jobs} at once")
    print(f"Polls: {sum(call.method == 'GET' for call in server.log)}")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
