"""What the floors above need of the process: its clock, background tasks and news of a fork."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from time import monotonic
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")

log = logging.getLogger("aiosluice")
running_loop = asyncio._get_running_loop  # gives None outside a loop


def clock() -> float:
    """The running loop's time, which tests may make virtual."""
    loop = running_loop()
    return loop.time() if loop else monotonic()


def spawn(work: Coroutine[Any, Any, T], *, inherit_context: bool = False) -> asyncio.Task[T]:
    """Start a task on the loop's next turn.

    The loop's task factory is bypassed, since an eager one would run `work` before its caller has
    recorded the task or let go of a lock.
    """
    return asyncio.Task(work, context=None if inherit_context else contextvars.Context())


def fulfil(work: Callable[[], T], future: Future[T]) -> None:
    """Give a future the result or the error of `work`, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def drop_closed_loops(by_loop: dict[asyncio.AbstractEventLoop, T]) -> None:
    """Other threads may change the dict meanwhile."""
    for loop in list(by_loop):
        if loop.is_closed():
            by_loop.pop(loop, None)


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in a forked child, where the parent's threads, loops and calls do not go on."""


fork_aware: WeakSet[ForkAware] = WeakSet()
_forks = 0


def forks() -> int:
    """How many forks have led to this process."""
    return _forks


def _after_fork() -> None:
    global _forks
    _forks += 1
    for member in list(fork_aware):
        member.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
