"""The OpenAI SDK behind the gate. Needs openai and the `httpx2` extra.

The simulator speaks OpenAI's shapes but counts as Userbot does, hence the preset here. For OpenAI
itself, use `Transport(providers.openai())`, which learns your limits from the replies' headers.
`AsyncAnthropic` takes `Transport(providers.anthropic())` in the same way.
"""

import asyncio

import httpx2
from openai import AsyncOpenAI

from aiosluice import providers
from aiosluice.httpx2 import Transport
from aiosluice.testing import Userbot

MINUTE = 1  # seconds
MARGIN = 0.25  # for a request's way to the server: the default is too fine for so short a minute


async def ask(client: AsyncOpenAI, text: str) -> str:
    reply = await client.chat.completions.create(
        model="small", messages=[{"role": "user", "content": text}], max_completion_tokens=200
    )
    return reply.choices[0].message.content or ""


async def ask_streaming(client: AsyncOpenAI, text: str) -> str:
    async with await client.chat.completions.create(
        model="small",
        messages=[{"role": "user", "content": text}],
        max_completion_tokens=200,
        stream=True,
        stream_options={"include_usage": True},  # so that the unused tokens are given back
    ) as stream:
        return "".join([c.choices[0].delta.content or "" async for c in stream if c.choices])


async def main() -> None:
    transport = Transport(providers.userbot(requests=20, per=MINUTE), margin=MARGIN)
    async with (
        Userbot(requests=20, per=MINUTE) as server,
        AsyncOpenAI(
            base_url=f"{server.url}/v1",
            api_key="demo",
            http_client=httpx2.AsyncClient(transport=transport),
            max_retries=0,  # the transport retries
        ) as client,
    ):
        answers = await asyncio.gather(*(ask(client, f"Question {n}") for n in range(30)))
        streamed = await ask_streaming(client, "And one more")
        print(await transport.status())

    print(f"{len(answers)} answers at 20 a minute, and a stream of {len(streamed.split())} words")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
