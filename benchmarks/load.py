"""An endless backlog of calls, for the sections that measure use of a quota."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

from aiosluice import SluiceError, providers


class Lost(Exception):
    """A call that ended without a whole answer."""


def pace(options):
    """Durations are given for a minute of 60 s, and shrink with the window."""
    return options.per / 60


def network(options):
    """A simulator's window and latency."""
    mean = options.latency * pace(options)
    return {"per": options.per, "latency": (0.5 * mean, 1.5 * mean)}


def default_retry(options):
    retry, scale = providers.Retry(), pace(options)
    return providers.Retry(backoff=retry.backoff * scale, longest=retry.longest * scale)


async def keep_busy(call, callers, seconds):
    """Count the calls `done` and `lost` in `seconds`, and sum what they say they `used`."""
    tally, numbers = Counter(), itertools.count()

    async def caller():
        for number in numbers:
            try:
                tally.update(done=1, used=await call(number))
            except (Lost, SluiceError):
                tally.update(lost=1)
                await asyncio.sleep(seconds / 1000)  # it may have failed without ever waiting

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            for _ in range(callers):
                group.create_task(caller())
    return tally


async def document(request):
    async with request as response:
        if not response.ok:
            raise Lost
        return await response.json()
