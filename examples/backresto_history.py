"""Walk the history of several restaurants at once, in full pages.

A page costs one request whatever its size, so asking for the largest makes the quota go furthest.
BackResto does not publish its paging: `cursor`, `data` and `next` are the simulator's names.
For the real service, drop the simulator and `per`, and give your own URL and key.
"""

import asyncio
from collections.abc import AsyncIterator

from aiosluice import Session, providers
from aiosluice.testing import BackResto

MINUTE = 1  # seconds
PAGE = 100  # the most that BackResto allows


async def history(api: Session, restaurant: int) -> AsyncIterator[dict]:
    path = f"/v1/restaurants/{restaurant}/collections/temperatures/records"
    params = {"limit": PAGE}
    while True:
        async with api.get(path, params=params, raise_for_status=True) as response:
            page = await response.json()
        for record in page["data"]:
            yield record
        if not page["next"]:
            return
        params["cursor"] = page["next"]


async def export(api: Session, restaurant: int) -> int:
    return len([record async for record in history(api, restaurant)])


async def main() -> None:
    async with (
        BackResto(per=MINUTE, records=5000) as server,
        Session(providers.backresto(per=MINUTE), server.url, api_key="demo") as api,
    ):
        counts = await asyncio.gather(*(export(api, restaurant) for restaurant in range(8)))

    print(f"{sum(counts):,} records in {len(server.log)} requests, at 300 a minute")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
