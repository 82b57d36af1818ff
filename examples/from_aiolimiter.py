"""Moving over from aiolimiter: the same calls to the same server, gated in three ways.

`AsyncLimiter(20, 60)` is a leaky bucket: 20 calls pass at once and the bucket refills meanwhile, so
a server that counts a sliding window sees up to 40 in the first minute.
"""

import asyncio

from aiohttp import ClientSession
from aiolimiter import AsyncLimiter

from aiosluice import Limiter, Provider, Rate, Session
from aiosluice.testing import BackResto

MINUTE = 1  # seconds
MARGIN = 0.5  # for a request's way to the server: the default is too fine for so short a minute
LIMIT, CALLS = 20, 35


async def gated(url: str, limiter: AsyncLimiter | Limiter) -> None:
    async def fetch() -> None:
        async with limiter, http.get("/v1/restaurants") as response:  # the same line for both
            await response.read()

    async with ClientSession(url) as http:
        await asyncio.gather(*(fetch() for _ in range(CALLS)))


async def before(url: str) -> None:
    await gated(url, AsyncLimiter(LIMIT, MINUTE))


async def with_limiter(url: str) -> None:
    """The smallest change: swap the limiter."""
    await gated(url, Limiter(Rate(LIMIT, per=MINUTE), margin=MARGIN))


async def with_session(url: str) -> None:
    """A session also sees the replies: it needs no margin here, obeys Retry-After and retries."""

    async def fetch() -> None:
        async with api.get("/v1/restaurants") as response:
            await response.read()

    async with Session(Provider("acme", Rate(LIMIT, per=MINUTE)), url) as api:
        await asyncio.gather(*(fetch() for _ in range(CALLS)))


async def main() -> None:
    async def trial(name: str, way) -> str:
        async with BackResto(requests=LIMIT, per=MINUTE) as server:
            await way(server.url)
        return f"{name}: {server.statuses[200]} of {CALLS} answered, {server.statuses[429]} refused"

    ways = {"aiolimiter": before, "Limiter": with_limiter, "Session": with_session}
    print(*await asyncio.gather(*(trial(name, way) for name, way in ways.items())), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
