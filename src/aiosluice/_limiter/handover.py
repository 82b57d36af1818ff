"""Takes a grant to a waiter on another event loop, which may have stopped.

A sync call in a notebook stops the notebook's loop, for one. Its waiters must neither hold up other
callers nor collect grants to leave with in a burst. So:

- A grant's windows do not begin until its loop picks it up.
- While a loop is late with that, its other waiters are passed over.
- Once its patience has run out, the grants that it has are taken back.

Those left without a grant return to their old places when the loop runs again.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from weakref import WeakKeyDictionary

from .waiter import Waiter

LATE = 0.05  # seconds
MOST_PATIENCE = 5.0  # between these two, a loop is given twice as long as it took the last time


@dataclass(slots=True)
class _Pickup:
    """What waits for one loop to run. None of these waiters is in line."""

    since: float
    due: float
    calls: dict[Waiter, Sequence[Waiter]] = field(default_factory=dict)  # each with its candidates
    granted: list[Waiter] = field(default_factory=list)  # some may have left since


class Handovers:
    """A part of the scheduler, under its lock. `on_run` is called on a loop that must `pick_up`."""

    def __init__(self, on_run: Callable[[AbstractEventLoop], None]) -> None:
        self.pending: dict[AbstractEventLoop, _Pickup] = {}  # others only ask whether it is empty
        self.due = inf  # when a grant is next `overdue`
        self._on_run = on_run
        self._patience: WeakKeyDictionary[AbstractEventLoop, float] = WeakKeyDictionary()

    def send(self, waiter: Waiter, candidates: Sequence[Waiter], now: float) -> bool:
        """Leave a waiter for its loop, with its grant if it has one. False if that has closed."""
        loop = waiter.future.get_loop()
        if loop not in self.pending:
            try:
                loop.call_soon_threadsafe(self._on_run, loop)
            except RuntimeError:
                return False
            self.pending[loop] = _Pickup(now, now + self._patience.get(loop, LATE))
        pickup = self.pending[loop]
        pickup.calls[waiter] = candidates
        if waiter.granted:
            pickup.granted.append(waiter)
            self.due = min(self.due, pickup.due)
        return True

    def forget(self, waiter: Waiter) -> None:
        if pickup := self.pending.get(waiter.future.get_loop()):
            pickup.calls.pop(waiter, None)

    def pick_up(self, loop: AbstractEventLoop, now: float) -> dict[Waiter, Sequence[Waiter]]:
        if not (pickup := self.pending.pop(loop, None)):  # it was left before a fork
            return {}
        self._patience[loop] = min(max(LATE, 2 * (now - pickup.since)), MOST_PATIENCE)
        self._update()
        return pickup.calls

    def is_late(self, waiter: Waiter, now: float) -> bool:
        """Whether a waiter's loop is."""
        pickup = self.pending.get(waiter.future.get_loop())
        return pickup is not None and now >= pickup.since + LATE

    def overdue(self, now: float) -> list[Waiter]:
        """Those whose grants must be taken back. Each is given once."""
        found: list[Waiter] = []
        for pickup in self.pending.values():
            if now >= pickup.due:
                found, pickup.granted = found + pickup.granted, []
        self._update()
        return found

    def _update(self) -> None:
        kept = ((loop, p) for loop, p in self.pending.items() if p.granted or not loop.is_closed())
        self.pending = dict(kept)
        self.due = min((p.due for p in self.pending.values() if p.granted), default=inf)
