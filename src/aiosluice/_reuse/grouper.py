"""The `embed` calls that may travel together: from the cache, through the queue, to the server."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any

from .._core.errors import NeverFits, RequestFailed, WaitTooLong
from .._core.runtime import clock, spawn
from .._http import CallOptions, Origin
from .._http.origin import closed
from .._limiter.messages import too_long
from .backlog import Backlog, TextGroup, Unwanted
from .cache import Entries
from .faults import SAMPLES, fault_of, same_refusal, samples
from .gateway import Whole
from .keys import key_of
from .order import Order
from .tally import note_saved
from .vectors import Vector, pack, read_vectors, unpack

# These bound the memory that replies take. They are ours, and no vendor's.
MOST_IN_GROUP = 2048
MOST_IN_FLIGHT = 4 * MOST_IN_GROUP
LOOKUP = 500  # texts in one question to the cache
TOGETHER = 0.01  # callers whose deadlines are within this share of `max_wait` are shed as one
LEAST_LEARNED = 16  # a refusal of a smaller group is not put down to its size
DOUBTFUL = 32  # refusals in a row after which a text that was accepted is tried again

Send = Callable[[CallOptions, dict[str, Any]], Awaitable[Whole]]


class Grouper:
    """One group at a time waits for admission. When it is sealed, the next begins to wait.

    Args:
        fields: Those of the body, apart from the texts.
        cache: Its entries, and the digest of all that a vector depends on but its text.
        on_idle: Called when it has nothing left to do.
    """

    def __init__(
        self,
        origin: Origin,
        send: Send,
        fields: dict[str, Any],
        options: CallOptions,
        cache: tuple[Entries, bytes] | None,
        on_idle: Callable[[], object],
    ) -> None:
        self._origin, self._send, self._fields, self._options = origin, send, fields, options
        self._cache, self._on_idle = cache, on_idle
        self._backlog = Backlog()
        self._most = max(1, int(min(MOST_IN_GROUP, origin.provider.max_inputs)))
        self._unchecked: list[str] = []  # yet to be looked up
        self._flying = 0  # texts in sealed groups
        self._sampling = 0  # refused groups that are being sampled
        self._may_form = asyncio.Event()  # no group is being sampled, and few enough texts fly
        self._good: str | None = None  # a text that was accepted, so the options were good
        self._refusals = 0  # since a text was last accepted, or `_good` was tried again
        self._good_is_refused = False
        self._trying_good = asyncio.Lock()
        self._condemned = 0  # groups whose samples were all refused alike
        self._tasks: set[asyncio.Task[None]] = set()
        self._lookup: asyncio.Task[None] | None = None
        self._filling: asyncio.Task[None] | None = None  # that of the group that is not sealed

    async def embed(self, texts: Sequence[str], tokens: float | None) -> Order:
        """Wait until each text has a vector or an error."""
        max_wait = self._options.max_wait
        order = Order(texts, inf if max_wait is None else clock() + max_wait)
        new = self._backlog.add(order, tokens)
        if len(new) < len(texts):
            note_saved(self._origin, "merged", self._fields["model"], len(texts) - len(new))
        if self._cache:
            self._unchecked += new
            self._lookup = self._lookup or self._start(self._look_up(*self._cache))
        else:
            self._queue(new)
        try:
            await order.done
        finally:
            self._backlog.remove(order)
            if order.left and self._filling and not self._backlog.queued:
                self._filling.cancel()
                self._filling = None
        return order

    def close(self) -> list[asyncio.Task[None]]:
        """Fail every call. Gives the tasks that have yet to end."""
        self._backlog.fail(self._backlog.wanted, closed())
        for task in self._tasks:
            task.cancel()
        return list(self._tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := spawn(work))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not self._tasks:
            # Nothing is left, unless the tasks were cancelled from outside, as when a loop ends.
            self._backlog.fail(self._backlog.wanted, RuntimeError("embed's task was cancelled"))
            self._on_idle()

    async def _look_up(self, entries: Entries, digest: bytes) -> None:
        while self._unchecked:
            unchecked, self._unchecked = self._unchecked, []
            missed: list[str] = []
            for start in range(0, len(unchecked), LOOKUP):
                texts = unchecked[start : start + LOOKUP]
                found = await entries.get([key_of(digest, text) for text in texts])
                for text, value in zip(texts, found, strict=True):
                    if value:
                        self._backlog.deliver(text, unpack(value))
                    else:
                        missed.append(text)
                hits = len(found) - found.count(None)
                note_saved(self._origin, "hit", self._fields["model"], hits)
                await asyncio.sleep(0)  # a cache in memory never lets other tasks run
            self._queue(self._backlog.still_wanted(missed))
        self._lookup = None

    def _queue(self, texts: Sequence[str] = ()) -> None:
        queued = self._backlog.queued
        for text in texts:
            queued[text] = None
        if self._sampling or self._flying >= MOST_IN_FLIGHT:
            self._may_form.clear()
        else:
            self._may_form.set()
        if queued and not self._filling:
            self._filling = self._start(self._carry_group())

    async def _carry_group(self) -> None:
        """Wait in line with the front of the queue, and see the texts that go to their end."""
        backlog, flown = self._backlog, 0

        def sealed() -> None:
            nonlocal flown
            flown = len(group.texts)
            self._flying, self._filling = self._flying + flown, None
            self._queue()

        group = TextGroup(backlog, self._fields, self._most, sealed)
        try:
            error = await self._ask(group)
            if error and group.is_sealed:
                await self._recover(group, error)
            elif isinstance(error, NeverFits):
                with suppress(Unwanted):
                    group.seal(group.priced)
                    await self._halve(group, error)
            elif error:
                backlog.fail_queued(error)
        finally:
            self._flying -= flown
            if self._filling is asyncio.current_task():
                self._filling = None
        self._queue()

    async def _ask(self, group: TextGroup) -> Exception | None:
        """Send a group and hand out its vectors, or else give its error.

        Callers whose `max_wait` runs out are failed here, and the group goes on for the others.
        """
        while group.candidates():
            deadline = group.deadline()
            try:
                if not group.is_sealed:
                    await self._wait_to_form(deadline)
                vectors = await self._vectors(group, deadline)
            except Unwanted:
                break
            except WaitTooLong as error:
                back_off = error.retry_after if error.sent else 0
                slack = TOGETHER * (self._options.max_wait or 0)
                group.expire(max(deadline + slack, clock() + back_off), error)
                await asyncio.sleep(back_off if group.texts else 0)
            except Exception as error:
                self._refusals += isinstance(error, RequestFailed)
                return error
            else:
                await self._hand_out(group, vectors)
                break
        return None

    async def _wait_to_form(self, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline if deadline < inf else None):
                while not self._may_form.is_set():
                    await self._may_form.wait()
        except TimeoutError:
            why = f"{self._flying:,} earlier texts have yet to get their vectors"
            raise too_long(why, inf, self._options.max_wait) from None

    async def _vectors(self, group: TextGroup, deadline: float) -> list[Vector]:
        if not (first := group.candidates()[:1]):
            raise Unwanted
        options = replace(self._options_until(deadline), group=group, tokens=group.tokens(first))
        reply = await self._send(options, group.document(first))
        return read_vectors(reply, len(group.texts), self._origin.provider.name)

    def _options_until(self, deadline: float) -> CallOptions:
        if deadline == inf:
            return self._options
        return replace(self._options, max_wait=max(0, deadline - clock()))

    async def _hand_out(self, group: TextGroup, vectors: list[Vector]) -> None:
        self._good, self._refusals, self._good_is_refused = min(group.texts, key=len), 0, False
        pairs = list(zip(group.texts, vectors, strict=True))
        if self._cache:  # first, as the program may end as soon as it has its vectors
            entries, digest = self._cache
            await entries.put({key_of(digest, text): pack(vector) for text, vector in pairs})
        for text, vector in pairs:
            self._backlog.deliver(text, vector)

    async def _recover(self, group: TextGroup, error: Exception) -> None:
        """Find the texts that a refusal was for, unless a few by themselves all get the same."""
        refused = isinstance(error, RequestFailed) and fault_of(error) == "texts"
        if self._good is not None or not refused or len(group.texts) <= SAMPLES:
            await self._halve(group, error)
            return
        tried, refusal = set(), None
        self._sampling += 1
        self._queue()
        for text in samples(group.texts):
            tried.add(text)
            if refusal := await self._ask(alone := group.part([text])):
                self._backlog.fail(alone.texts, refusal)
            if not (refusal and same_refusal(refusal, error)):
                break
        self._sampling -= 1
        rest = group.part([text for text in group.texts if text not in tried])
        alike = refusal and same_refusal(refusal, error) and len(tried) == SAMPLES
        if alike and self._good is None:
            self._backlog.fail(rest.texts, error)
            self._condemned += 1
            if self._condemned > 1:  # one group could be one caller's run of bad texts
                self._backlog.fail_queued(error)
            return
        self._queue()
        if refusal or len(rest.texts) < 2:  # what is left may well be good
            await self._retry(rest)
        else:
            await self._halve(rest, error)

    async def _retry(self, group: TextGroup) -> bool:
        """True if it was accepted whole."""
        count = len(group.texts)
        if error := await self._ask(group):
            await self._halve(group, error)
        return not error and len(group.texts) == count

    async def _halve(self, group: TextGroup, error: Exception) -> None:
        texts, fault = group.texts, fault_of(error)
        if fault == "texts" and len(texts) > 1 and await self._refuses_any_text(group):
            fault = "caller"
        if fault != "texts" or len(texts) < 2:
            self._backlog.fail(texts, error)
            if fault == "caller":
                self._backlog.fail_queued(error)
            return
        half = (len(texts) + 1) // 2
        parts = group.part(texts[:half]), group.part(texts[half:])
        accepted = await asyncio.gather(*(self._retry(part) for part in parts))
        if all(accepted) and half >= LEAST_LEARNED:  # no text was bad, so there were too many
            self._most = min(self._most, half)

    async def _refuses_any_text(self, group: TextGroup) -> bool:
        """Whether the server has begun to, as when a key expires. Halving would send each alone."""
        async with self._trying_good:
            if self._refusals >= DOUBTFUL and self._good is not None:
                self._refusals = 0
                tokens = None if self._options.tokens is None else len(self._good)
                options = replace(self._options_until(group.deadline()), tokens=tokens)
                with suppress(Exception):  # which tells nothing
                    reply = await self._send(options, {**self._fields, "input": [self._good]})
                    self._good_is_refused = 400 <= reply.status < 500
        return self._good_is_refused
