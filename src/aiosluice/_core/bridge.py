"""Runs the asyncio core for callers that block.

All of them share one event loop, which has a daemon thread for timers and background tasks. That
thread holds the loop's lock except while it sleeps. A caller takes the lock and steps its own
coroutine, as a task would, so a call that need not wait never changes threads. It lets go of the
lock whenever the coroutine awaits a future, or asks for `blocking` work such as a sync send.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from selectors import DefaultSelector, SelectorKey
from threading import Lock, RLock, Thread, current_thread
from typing import Any, TypeVar

from .ctrl_c import CtrlC
from .runtime import fork_aware, fulfil, running_loop

T = TypeVar("T")

LOOK_FOR_SIGNALS = 0.25  # seconds; not every platform interrupts a wait for a lock
LOCK_PATIENCE = 0.5  # seconds; see `run_cleanup`
LAST_WAIT = 5.0  # seconds for which closing or exiting waits for a shared store


class _Selector(DefaultSelector):
    """Lets other threads use the loop while its own thread sleeps."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = RLock()
        self.asleep = False  # and nobody has woken it yet

    def select(self, timeout: float | None = None) -> list[tuple[SelectorKey, int]]:
        self.asleep = True
        self.lock.release()
        try:
            return super().select(timeout)
        finally:
            self.lock.acquire()
            self.asleep = False


class _Loop(asyncio.SelectorEventLoop):
    """A loop that belongs to whichever thread holds `lock`."""

    def __init__(self) -> None:
        self._sleep = _Selector()
        super().__init__(self._sleep)
        self.set_debug(False)  # which would refuse every thread but one
        self.lock = self._sleep.lock
        self.thread = Thread(target=self._serve, name="aiosluice", daemon=True)

    def _serve(self) -> None:
        with self.lock:
            while True:
                with suppress(KeyboardInterrupt, SystemExit):  # a task's; its caller gets it too
                    self.run_forever()

    def call_soon(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self._wake()
        return super().call_soon(*arguments, **options)

    def call_at(self, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._wake()
        return super().call_at(*arguments, **options)

    def _wake(self) -> None:
        if self._sleep.asleep:
            self._sleep.asleep = False
            self.call_soon_threadsafe(_nothing)

    def run_in_executor(self, executor: Any, work: Any, *arguments: Any) -> Any:  # type: ignore[override]
        """The default executor refuses work once the main thread has ended, though others go on."""
        return asyncio.wrap_future(_in_new_thread(partial(work, *arguments)), loop=self)

    def step(
        self, resume: Callable[[Any], Any], value: object, awaited: list[asyncio.Future[Any]]
    ) -> Callable[[], object]:
        """Resume a coroutine. Gives what its caller must then do, without the lock.

        `awaited` holds the future that the coroutine is suspended on, if any.
        """
        outer = running_loop()  # a notebook's, say
        try:
            asyncio._set_running_loop(self)
            with self.lock:
                if awaited:
                    awaited.pop().cancel()  # it is done, unless the wait was interrupted
                asked = resume(value)
                if asyncio.isfuture(asked):
                    asked._asyncio_future_blocking = False  # as a task does
                    awaited.append(asked)
                if outer is self:
                    return _refuse_to_wait
                if not awaited:
                    return asked or _nothing
                (done := Lock()).acquire()
                asked.add_done_callback(lambda _: done.release())
                return partial(_wait_for, done)
        finally:
            asyncio._set_running_loop(outer)


def _nothing() -> None:
    pass


def _wait_for(done: Lock) -> None:
    while not done.acquire(timeout=LOOK_FOR_SIGNALS):
        pass


def _refuse_to_wait() -> None:
    raise RuntimeError("a hook of one blocking call cannot block on another: use a thread")


def _in_new_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    Thread(target=fulfil, args=(work, future), name="aiosluice-work", daemon=True).start()
    return future


class _Home:
    """Keeps the loop, which starts at the first blocking call of each process."""

    def __init__(self) -> None:
        self.loop: _Loop | None = None
        self._starting = Lock()
        # If a parent's loop were collected, it would empty a selector that the parent still uses.
        self._inherited: list[_Loop | None] = []
        fork_aware.add(self)
        atexit.register(self._at_exit)  # now, so that it runs after the program's own handlers

    def after_fork(self) -> None:
        self._inherited.append(self.loop)
        self.loop, self._starting = None, Lock()

    def start(self) -> _Loop:
        with self._starting:
            if self.loop is None:
                (loop := _Loop()).thread.start()
                self.loop = loop
                processes = sys.modules.get("multiprocessing")
                if processes and processes.parent_process():  # such a child may skip `atexit`
                    from multiprocessing.util import Finalize

                    Finalize(None, self._at_exit, exitpriority=0)
            return self.loop

    def _at_exit(self) -> None:
        run_last(_end_tasks())


async def _end_tasks() -> None:
    """As at the end of `asyncio.run`. A batcher then hands its store the last settlements."""
    await asyncio.sleep(0)  # a task that is cancelled before its first step does nothing at all
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


_home = _Home()
_inside_a_loop = contextvars.ContextVar("aiosluice_inside_a_loop", default=False)


def stops_a_loop() -> bool:
    """Whether this is a blocking call that was made from inside an event loop."""
    return _inside_a_loop.get()


def is_running() -> bool:
    """Whether the running loop is the one of blocking callers."""
    return isinstance(running_loop(), _Loop)


def loop() -> asyncio.AbstractEventLoop:
    """The loop of blocking callers. Once started, it runs until the process ends."""
    return _home.loop or _home.start()


def loop_if_started() -> asyncio.AbstractEventLoop | None:
    return _home.loop


def run(work: Coroutine[Any, Any, T]) -> T:
    """Block until `work` is done. It sees the caller's context variables, but has no task.

    Whatever interrupts the caller, such as Ctrl-C, is raised inside `work` so that it can clean up.
    """
    if sys.is_finalizing():  # the loop's thread has been stopped, maybe with the lock held
        work.close()
        raise RuntimeError("aiosluice cannot make a blocking call while Python shuts down")
    loop = _home.loop or _home.start()
    if running_loop() is None:
        return _drive(loop, work)
    token = _inside_a_loop.set(True)
    try:
        return _drive(loop, work)
    finally:
        _inside_a_loop.reset(token)


def _drive(loop: _Loop, work: Coroutine[Any, Any, T]) -> T:
    resume: Callable[[Any], Any] = work.send
    value: object = None
    awaited: list[asyncio.Future[Any]] = []
    with CtrlC() as ctrl_c:
        while True:
            try:
                value, resume = ctrl_c.allowing(loop.step(resume, value, awaited)), work.send
            except BaseException as error:
                if work.cr_suspended:  # type: ignore[attr-defined]
                    value, resume = error, work.throw
                elif isinstance(error, StopIteration):
                    result: T = error.value
                    return result
                else:
                    value = None  # or the error and this frame would keep each other alive
                    work.close()
                    raise


def run_cleanup(work: Coroutine[Any, Any, None]) -> None:
    """As `run`, for `work` that never waits and that a finalizer may ask for.

    The collector may have interrupted code that holds a lock which the loop needs. So if the loop
    cannot be had soon, `work` is left for its thread to do.
    """
    loop = _home.loop
    if loop is None or sys.is_finalizing():
        work.close()
        return
    with CtrlC():
        if is_running() or not loop.lock.acquire(timeout=LOCK_PATIENCE):
            asyncio.run_coroutine_threadsafe(work, loop)
            return
        try:
            _drive(loop, work)
        finally:
            loop.lock.release()


def run_without_loop(work: Coroutine[Any, Any, None]) -> None:
    """As `run_cleanup`, for `work` that needs no loop and so waits for no lock of one.

    It is not shown this thread's own loop either, which has been stopped by a blocking caller.
    """
    outer = running_loop()
    with closing(work), CtrlC():
        try:
            asyncio._set_running_loop(None)
            if not sys.is_finalizing():
                next(work.__await__(), None)
        finally:
            asyncio._set_running_loop(outer)


def run_last(work: Coroutine[Any, Any, None]) -> None:
    """As `run_cleanup`, for `work` that may wait. After a few seconds the caller goes on."""
    loop = _home.loop
    if loop is None or sys.is_finalizing():
        work.close()
    else:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(work, loop).result(0 if is_running() else LAST_WAIT)


@types.coroutine
def blocking(
    work: Callable[[], T], discard: Callable[[T], object] | None = None
) -> Generator[Any, Any, T]:
    """Await this, in a coroutine given to `run` or a task that it starts, to call `work`.

    It is called on the caller's own thread, or for a task on a new one. A task can be cancelled
    meanwhile, and then `discard` gets the result.
    """
    if not (_home.loop and current_thread() is _home.loop.thread):
        result: T = yield work
        return result
    future = _in_new_thread(partial(contextvars.copy_context().run, work))
    try:
        return (yield from asyncio.wrap_future(future).__await__())
    except asyncio.CancelledError:
        if discard:
            future.add_done_callback(
                lambda done: done.cancelled() or done.exception() or discard(done.result())
            )
        raise
