"""`@limiter`, for coroutine functions and plain ones."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol

from .._core.runtime import running_loop


class _Permit(AbstractContextManager[Any, None], AbstractAsyncContextManager[Any, None], Protocol):
    def settle(self, *, cost: Mapping[str, float]) -> None: ...


def gated(
    function: Callable[..., Any], reserve: Callable[[], _Permit], nothing: Mapping[str, float]
) -> Callable[..., Any]:
    """`nothing` is the cost of a call that was not made."""
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if is_generator or not callable(function):
        raise TypeError(
            f"@limiter decorates a plain or coroutine function, not {function!r}. "
            "In a generator, use a `with` or `async with` block."
        )

    async def in_turn(work: Awaitable[Any]) -> Any:
        async with reserve():
            return await work

    @functools.wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        async with reserve():
            return await function(*args, **kwargs)

    if _is_async(function):
        return awaiting

    # A lambda or another decorator's wrapper may look plain, and yet hand back a coroutine. The
    # work is then in the coroutine, and blocking would stop the loop that must run it.
    wraps_async, gave_awaitable = _is_async(inspect.unwrap(function)), False

    @functools.wraps(function)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        nonlocal gave_awaitable
        if gave_awaitable or (wraps_async and running_loop()):
            return awaiting(*args, **kwargs)
        with reserve() as permit:
            result = function(*args, **kwargs)
            if not inspect.isawaitable(result):
                return result
            gave_awaitable = True
            permit.settle(cost=nothing)
        return in_turn(result)

    return blocking


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
