"""The other limiters, each set up as its documentation advises.

All give `async with gate(tokens) as settle`, which waits for one request and that many tokens.
Only token-throttle can take back unused tokens: for the others, `settle` does nothing.
"""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager


def no_refund(tokens):
    pass


def token_throttle_limiter(per, **limits):
    import token_throttle as tt

    quotas = [tt.Quota(metric=unit, limit=n, per_seconds=per) for unit, n in limits.items()]
    config = tt.PerModelConfig(quotas=tt.UsageQuotas(quotas))
    return tt.RateLimiter(config, backend=tt.MemoryBackendBuilder())


def pyrate_limiter(limit, per):
    from pyrate_limiter import Duration, Limiter, Rate

    return Limiter(Rate(limit, Duration.SECOND * per))


def moving_window(limit, per, storage=None):
    from limits import RateLimitItemPerSecond
    from limits.aio.storage import MemoryStorage
    from limits.aio.strategies import MovingWindowRateLimiter

    return MovingWindowRateLimiter(storage or MemoryStorage()), RateLimitItemPerSecond(limit, per)


def acquirer(name, limit, per, stack):
    """A function that waits for an amount under one limit."""
    if name == "aiolimiter":
        from aiolimiter import AsyncLimiter

        return AsyncLimiter(limit, per).acquire

    if name == "pyrate-limiter":
        limiter = stack.enter_context(pyrate_limiter(limit, per))
        return lambda amount: limiter.try_acquire_async("api", weight=amount)

    window, item = moving_window(limit, per)

    async def acquire(amount):  # `limits` never waits, but says when to come back
        while not await window.hit(item, "api", cost=amount):
            stats = await window.get_window_stats(item, "api")
            await asyncio.sleep(max(stats.reset_time - time.time(), 0.001))

    return acquire


@asynccontextmanager
async def open_gate(name, per, **limits):
    """`limits` are `requests`, and `tokens` if the service counts them."""

    def usage(tokens):
        return {"requests": 1, "tokens": tokens} if "tokens" in limits else {"requests": 1}

    @asynccontextmanager
    async def refunding(tokens=0):
        async with limiter.reserve(usage(tokens), model="m") as handle:
            handle.set_actual_usage(usage(0))  # a refused call, unless it is settled
            yield lambda used: handle.set_actual_usage(usage(used))

    @asynccontextmanager
    async def plain(tokens=0):
        # The long wait, for tokens, comes first, so that a request is counted as it leaves.
        for unit, amount in reversed(usage(tokens).items()):
            await acquire[unit](amount)
        yield no_refund

    async with AsyncExitStack() as stack:
        if name == "token-throttle":
            limiter = token_throttle_limiter(per, **limits)
            stack.push_async_callback(limiter.aclose)
            yield refunding
        else:
            acquire = {unit: acquirer(name, n, per, stack) for unit, n in limits.items()}
            yield plain
