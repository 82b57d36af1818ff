"""Many chat calls through one Session, which keeps them within the request and token limits.

For the real service, drop the simulator, `per` and `margin`, and give your own URL and key.
"""

import asyncio

from aiosluice import Session, providers
from aiosluice.testing import Userbot

MINUTE = 1  # seconds
MARGIN = 0.25  # for a request's way to the server: the default is too fine for so short a minute
REVIEW = "The pasta was excellent, but we waited an hour for it. " * 40


async def summarize(api: Session, review: str) -> int:
    body = {
        "model": "small",
        "messages": [{"role": "user", "content": f"Summarize: {review}"}],
        "max_tokens": 300,  # without it, each call would reserve 16,384 tokens
    }
    async with api.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        reply = await response.json()
    return reply["usage"]["total_tokens"]


async def main() -> None:
    async with (
        Userbot(per=MINUTE) as server,
        Session(providers.userbot(per=MINUTE), server.url, api_key="demo", margin=MARGIN) as api,
        asyncio.TaskGroup() as group,
    ):
        calls = [group.create_task(summarize(api, f"{n}. {REVIEW}")) for n in range(150)]
        await asyncio.sleep(MINUTE / 2)
        print(await api.status())  # why are the rest waiting?

    tokens = sum(call.result() for call in calls)
    print(f"{len(calls)} answers used {tokens:,} tokens, at 60,000 a minute")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
