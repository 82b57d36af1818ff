"""Making room for another spender, at a server whose only sign of one is a 429."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from .._core.errors import StoreUnavailable
from .._core.meter import effective_limit
from .._limiter import Grant
from .streaks import FailureStreak

BELOW = 0.98
STEEPEST = 0.4
SLIGHT = 0.1


async def shrink(grant: Grant, charged: Sequence[float], streak: FailureStreak) -> None:
    quotas = grant.quotas.windows
    with suppress(StoreUnavailable):
        levels = []
        for quota, state in zip(quotas, await grant.read(quotas), strict=True):
            limit = effective_limit(quota.limit, quota.assumed, state.announced)
            others = state.used - charged[quota.unit] * streak.pauses
            if others >= SLIGHT * limit:
                level = (others + grant.reserved[quota.unit] / 2) / limit
                levels.append((level, quota, state.share))
        if levels:
            level, quota, share = max(levels, key=lambda item: item[0])
            streak.least_share = streak.least_share or STEEPEST * share
            grant.shrink(quota, max(BELOW * level, streak.least_share))
