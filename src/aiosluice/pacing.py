"""Optional pacing, for servers that enforce a minute's limit second by second."""

from __future__ import annotations

import asyncio
import threading

from aiolimiter import AsyncLimiter

from .limits import check_number

Pace = float | AsyncLimiter


class Pacer:
    """Spaces calls evenly at `pace` a second on each event loop, or by the user's own bucket."""

    def __init__(self, pace: Pace) -> None:
        if not isinstance(pace, AsyncLimiter):
            check_number("pace", pace, zero=False)
        self._pace = pace
        self._local = threading.local()

    def _bucket(self) -> AsyncLimiter:
        if isinstance(self._pace, AsyncLimiter):
            return self._pace
        local, loop = self._local, asyncio.get_running_loop()
        if getattr(local, "loop", None) is not loop:
            local.loop, local.bucket = loop, AsyncLimiter(1, 1 / self._pace)
        bucket: AsyncLimiter = local.bucket
        return bucket

    async def wait(self, max_wait: float | None) -> bool:
        """False if the call's turn did not come in time."""
        try:
            async with asyncio.timeout(max_wait):
                await self._bucket().acquire()
        except TimeoutError:
            return False
        return True

    @property
    def interval(self) -> float:
        bucket = self._bucket()
        return bucket.time_period / bucket.max_rate
