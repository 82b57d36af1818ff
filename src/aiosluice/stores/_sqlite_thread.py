"""A thread that runs functions in order.

A `ThreadPoolExecutor` would refuse work once the main thread has ended, though others may go on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from .._core.runtime import fulfil

T = TypeVar("T")
_Work = tuple[Callable[[], Any], Future[Any]]


class WorkerThread:
    """It is a daemon, so that a loop which was never shut down does not keep the process alive."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._end = weakref.finalize(self, self._queue.put, None)
        self._end.atexit = False  # an exit handler may still have settlements to hand in
        Thread(target=_serve, args=(self._queue,), name=name, daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if not self._end.alive:
            raise RuntimeError("the connection has been closed")
        future: Future[T] = Future()
        self._queue.put((function, future))
        return future

    def stop(self) -> None:
        """End the thread once it has done what was submitted."""
        self._end()


def _serve(queue: SimpleQueue[_Work | None]) -> None:
    while work := queue.get():
        fulfil(*work)
        del work  # which may be all that keeps the `WorkerThread` from being collected
