"""What the waiting line is made of.

Calls that need the same meters form a *lane*, served in order. A lane whose first call was refused
is parked in the *queue* of the meter that refused it. It holds back exactly the later lanes that
need that meter, and nothing is done for a queue until its time is due or its meter frees up.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable
from math import inf
from typing import TYPE_CHECKING

from .stores.protocol import Need, Refusal, Ticket

if TYPE_CHECKING:
    from .budget import Budget

NEW, WAITING, OFFERED, GRANTED, GONE = range(5)


class Waiter(Ticket):
    """A ticket in line. `order` is 0 for a new call; a retry brings its old one."""

    __slots__ = (
        "budget",
        "future",
        "judged",
        "lane",
        "max_wait",
        "order",
        "place",
        "retry",
        "since",
        "state",
        "timer",
    )

    budget: Budget
    max_wait: float | None
    order: int
    retry: bool
    future: asyncio.Future[None]
    lane: Lane
    place: int  # how many joined the lane before it
    since: float
    state: int
    judged: bool  # has been found unable to go at once, and allowed to wait
    timer: asyncio.TimerHandle | None

    def outlook(self, now: float) -> tuple[float, float]:
        """Its least wait, and its likely one."""
        queue = self.lane.blocker
        if queue is None:
            return 0, inf
        return queue.outlook(max(0, self.place - self.lane.left), self.taken[queue.need.unit], now)

    def reprice(self) -> None:
        """A last chance to change `taken`, just before each offer."""

    def abandon(self) -> None:
        """Give back a grant that nobody is left to use."""
        raise NotImplementedError


class Lane:
    def __init__(self, key: tuple[tuple[Hashable, float], ...]) -> None:
        self.key = key  # each meter needed and its limit, then a blank if in the background
        self.waiters: deque[Waiter] = deque()  # in order; those that left are dropped lazily
        self.joined = self.left = 0
        self.order = 0  # of its first waiter when it was last placed
        self.queue: Queue | None = None
        self.origin: Queue | None = None  # the queue it was woken from
        self.blocker: Queue | None = None  # the queue it was last parked in
        self.ordered = -inf  # the end of the latest pause that its waiters were judged against
        self.refused: Waiter | None = None
        self.refusers: list[Need] = []  # the windows that have refused it, in turn
        self.logged = False


class Queue:
    __slots__ = ("amount", "asked_at", "due", "lanes", "need", "refusal")

    need: Need
    refusal: Refusal
    amount: float  # of the refused call
    asked_at: float

    def __init__(self) -> None:
        self.lanes: list[Lane] = []  # in order
        self.due: float | None = None  # None while it is being woken, lane by lane

    def outlook(self, ahead: int, amount: float, now: float) -> tuple[float, float]:
        """The least wait, and the likely one, for a call behind `ahead` others of its size."""
        refusal, need, passed = self.refusal, self.need, now - self.asked_at
        known = need.per or refusal.cause == "server"
        sure, likely = (
            max(0, refusal.sure - passed),
            max(0, refusal.wait - passed) if known else inf,
        )
        if refusal.cause == "count" and need.per and not need.refundable:
            sure += need.per * (ahead * min(1, amount) // refusal.limit)
        return sure, max(sure, likely + need.per * (ahead * amount // refusal.limit))
