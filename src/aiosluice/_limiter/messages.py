"""The scheduler's reasons, in words."""

from __future__ import annotations

from math import inf

from .._core.errors import NeverFits, WaitTooLong
from .._core.quota import Denied, Quota
from .._core.text import describe, figure
from .waiter import LONGEST_PAUSE


def explain(denied: Denied | None) -> str:
    if denied is None:
        return "the store has not answered"
    budget = denied.quota.id.budget
    if denied.cause == "learned":
        return f"{budget} is held to what the server has been seen to allow"
    if denied.cause == "server":
        return f"{budget} is held back: the server refused, failed or said to wait"
    return f"{budget} is at its limit of {_describe(denied.quota, denied.limit)}"


def never_fits(quota: Quota, amount: float, limit: float) -> NeverFits:
    allows = f"{figure(limit)} at once{_whose(quota)}" if quota.burst else _describe(quota, limit)
    return NeverFits(
        f"needs {figure(amount)} {quota.id.unit} but {quota.id.budget} allows "
        f"{allows}. Make the call smaller.",
        unit=quota.id.unit,
        needed=amount,
        limit=limit,
    )


def too_long(
    why: str, wait: float, max_wait: float | None, *, max_queue: int | None = None
) -> WaitTooLong:
    """`why` says what the call would wait for. `max_queue` is given if that was the bound."""
    if max_queue is not None:
        bound = f"max_queue={max_queue} calls wait already"
    elif max_wait is None:
        bound = f"a wait over {LONGEST_PAUSE:.0f} s needs a max_wait that allows it"
    else:
        bound = f"max_wait leaves {figure(max_wait)} s"
    retry_after = wait if 0 < wait < inf else 1.0  # nobody knows when a slot will be freed
    message = f"{why}, and {bound}. Try again in about {figure(round(retry_after, 1))} s."
    return WaitTooLong(message, retry_after=retry_after)


def stopped_loop(why: str) -> WaitTooLong:
    return WaitTooLong(
        f"{why}, and this sync call has stopped an event loop, whose own calls cannot end "
        "meanwhile. Make it through asyncio.to_thread, or give a max_wait to wait longer.",
        retry_after=1.0,
    )


def _describe(quota: Quota, limit: float) -> str:
    return describe(limit, quota.id.unit, quota.per) + _whose(quota)


def _whose(quota: Quota) -> str:
    return " for each tenant" if quota.id.is_cap else ""
