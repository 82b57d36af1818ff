"""Many calls: map a coroutine function over items of any number, a bounded few at a time."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
)
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .errors import QuotaExhausted

T = TypeVar("T")
R = TypeVar("R")

# Fills 500 requests a minute even when each answer takes the whole minute.
CONCURRENCY = 500


@dataclass(frozen=True, slots=True)
class Outcome(Generic[T, R]):
    """What became of the item at position `index`: a `value`, or else an `error`."""

    index: int
    item: T
    value: R | None = None
    error: BaseException | None = None

    def result(self) -> R:
        """Return the value, or raise the error."""
        if self.error is not None:
            raise self.error
        return cast(R, self.value)


@asynccontextmanager
async def bulk(
    function: Callable[[T], Awaitable[R]],
    items: Iterable[T] | AsyncIterable[T],
    *,
    concurrency: int = CONCURRENCY,
    ordered: bool = False,
    progress: bool = False,
) -> AsyncIterator[AsyncIterator[Outcome[T, R]]]:
    """Call `function` on each item, and give the outcomes as they finish, or `ordered` as `items`.

    At most `concurrency` items have been taken and not yet given back, so a slow reader slows the
    calls. After a `QuotaExhausted` no more are taken. If `items` itself raises, the error follows
    the outcomes of the items already taken. Leaving the block cancels the calls still running.
    """
    if concurrency < 1:
        raise ValueError(f"concurrency must be at least 1, not {concurrency}")
    source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
    room = asyncio.Semaphore(concurrency)
    finished: asyncio.Queue[Outcome[T, R] | None] = asyncio.Queue()  # None marks the end
    taking = anyio.CancelScope()
    source_error: BaseException | None = None

    async def call(index: int, item: T) -> None:
        try:
            finished.put_nowait(Outcome(index, item, await function(item)))
        except (Exception, asyncio.CancelledError) as error:
            # Awaiting something that another task cancelled is one item's failure, not our end.
            await checkpoint_if_cancelled()
            if isinstance(error, QuotaExhausted):
                taking.cancel()
            finished.put_nowait(Outcome(index, item, error=error))

    async def feed() -> None:
        nonlocal source_error
        async with anyio.create_task_group() as calls:
            with taking:
                try:
                    index = 0
                    while await room.acquire() and not taking.cancel_called:
                        item = next(source) if isinstance(source, Iterator) else await anext(source)
                        calls.start_soon(call, index, item)
                        index += 1
                except (StopIteration, StopAsyncIteration):
                    pass
                except (Exception, asyncio.CancelledError) as error:
                    await checkpoint_if_cancelled()
                    source_error = error
        finished.put_nowait(None)

    async def outcomes() -> AsyncGenerator[Outcome[T, R], None]:
        early: dict[int, Outcome[T, R]] = {}
        given = 0
        while (outcome := await finished.get()) is not None:
            early[outcome.index if ordered else given] = outcome
            while given in early:
                room.release()
                advance()
                yield early.pop(given)
                given += 1
        if source_error is not None:
            raise source_error

    # Raised inside the task group, the caller's own error would come out in an ExceptionGroup.
    callers_error: BaseException | None = None
    with _progress_bar(items, progress) as advance:
        async with anyio.create_task_group() as everything:
            everything.start_soon(feed)
            reader = outcomes()
            try:
                yield reader
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                callers_error = error
            finally:
                everything.cancel_scope.cancel()
                await reader.aclose()
    if callers_error is not None:
        raise callers_error


@contextmanager
def _progress_bar(items: object, wanted: bool) -> Iterator[Callable[[], None]]:
    """Give the function to call for each outcome."""
    if not wanted:
        yield lambda: None
        return
    try:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress
    except ImportError as error:
        raise ImportError("progress=True needs the `cli` extra of aiosluice") from error
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=operator.length_hint(items) or None)
        yield lambda: bar.advance(task)
