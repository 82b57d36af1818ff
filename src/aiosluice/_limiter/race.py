"""One call that waits for any of several demands, of any limiters, and takes the first to fit."""

from __future__ import annotations

from asyncio import Future, get_running_loop
from collections.abc import Sequence
from typing import NamedTuple

from .._core.quota import Reservation
from .grant import Grant
from .scheduler import Scheduler
from .server import Demand, ServerLimiter
from .waiter import Waiter


class Candidate(NamedTuple):
    limiter: ServerLimiter
    demand: Demand
    rank: int


async def first_to_fit(
    candidates: Sequence[Candidate], max_wait: float | None, timeout: float | None, *, retry: bool
) -> list[Grant | Exception | None]:
    """For each candidate: its grant, why it was turned away, or None if it was still waiting.

    At most one has a grant. If none has, all were turned away or `timeout` has passed. Candidates
    on one store are decided as one. Of those on several, a second grant is given back.
    """
    loop, outcomes = get_running_loop(), list[Grant | Exception | None]([None] * len(candidates))
    if grant := candidates[0].limiter.take_now(candidates[0].demand):
        return [grant, *outcomes[1:]]
    over: Future[None] = loop.create_future()
    waiters: list[Waiter] = []
    by_scheduler: dict[Scheduler, list[Waiter]] = {}

    def end() -> None:
        if not over.done():
            over.set_result(None)

    def decided(_: object) -> None:
        if any(map(_has_grant, waiters)) or all(w.future.done() for w in waiters):
            end()

    timer = None if timeout is None else loop.call_later(timeout, end)
    try:
        for limiter, demand, rank in candidates:
            waiter = limiter.waiter(demand, rank, max_wait, retry)
            waiter.future.add_done_callback(decided)
            waiter.candidates = by_scheduler.setdefault(limiter.scheduler(), [])
            waiter.candidates.append(waiter)
            waiters.append(waiter)
        for scheduler, together in by_scheduler.items():
            if not any(map(_has_grant, waiters)):
                scheduler.join(together[0])
        await over
        for place, waiter in enumerate(waiters):
            if waiter.future.done() and not (grant and _has_grant(waiter)):
                try:
                    grant = outcomes[place] = candidates[place].limiter.grant_of(waiter)
                except Exception as error:
                    outcomes[place] = error
        return outcomes
    finally:
        if timer:
            timer.cancel()
        for candidate, waiter, outcome in zip(candidates, waiters, outcomes, strict=False):
            candidate.limiter.end_wait(waiter, has_grant=isinstance(outcome, Grant))


def _has_grant(waiter: Waiter) -> bool:
    future = waiter.future
    return future.done() and not future.exception() and isinstance(future.result(), Reservation)
