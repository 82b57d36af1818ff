"""Finds the earliest waiting call that nothing holds back, without looking at those held back.

The queues form a tree. Each stands for one quota, and a call waits at the end of a path made of all
its quotas, with the most widely shared first:

    root ─ 100 requests a second in all ─ 20 slots in all ┬ 60 a minute for key A: calls 1, 4
                                                          └ 60 a minute for key B: calls 2, 3

Blocking a quota takes its whole branch out of the running, and unblocking puts it back. That is one
step for each queue of the quota, however many keys wait below. Where scopes nest, as here, a quota
has one queue. Where they cross, as with one limit for each key and one for each model, it may have
one under each quota that it crosses. The cost then grows like the square root of the number of
scopes that wait.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from .._core.quota import Denied, MeterId, Quota
from .waiter import Block, Lane, Waiter

# An order is a sum. Each of these outweighs any sum of those before it.
_RANK, STEP, LAST, _BACKGROUND = 1 << 48, 1 << 112, 1 << 400, 1 << 401
_serial = count().__next__


class HeldBack(NamedTuple):
    """The calls that one meter holds back."""

    waiting: int
    wait: float  # about how long the last of them has left
    denied: Denied


class _Queue:
    """The waiters and the further queues that need one quota, by order.

    Invariant: if any waiter below is ready to be offered, this queue is a member of its parent at
    an order no later than that waiter's, or else its quota is blocked.
    """

    __slots__ = (
        "children",
        "deadlines",
        "heap",
        "lanes",
        "listed_at",
        "members",
        "parent",
        "quota",
        "timed",
    )

    quota: Quota  # the root has neither of these
    parent: _Queue

    def __init__(self) -> None:
        self.members: dict[int, Waiter | _Queue] = {}
        self.heap: list[int] = []  # the members' orders; others are dropped when they come up
        self.listed_at: int | None = None  # its order among its parent's members
        self.children: dict[Hashable, _Queue] = {}  # by the key of their quota
        self.lanes = 0  # that end here or below; the queue is removed with the last
        # A heap of the deadline and arrival of each waiter here or below that has one. Those that
        # have left linger in it.
        self.deadlines: list[tuple[float, int]] = []
        self.timed = 0  # how many of them have not left

    def add(self, order: int, member: Waiter | _Queue) -> None:
        if len(self.heap) > 2 * len(self.members) + 64:
            self.heap[:] = sorted(self.members)
        self.members[order] = member
        heappush(self.heap, order)

    def least(self) -> int:
        """The least order of its members, or 0 if it has none."""
        heap = self.heap
        while heap and heap[0] not in self.members:
            heappop(heap)
        return heap[0] if heap else 0

    def list_at(self, order: int | None) -> None:
        if self.listed_at is not None:
            del self.parent.members[self.listed_at]
        self.listed_at = order
        if order is not None:
            self.parent.add(order, self)


class Queues:
    def __init__(self) -> None:
        self.blocks: dict[Hashable, Block] = {}  # by the key of their quota
        self.due: list[tuple[float, int, Block]] = []  # a heap; lifted blocks linger in it
        self._root = _Queue()
        self.may_be_ready: Collection[int] = self._root.members  # if empty, `first` gives None
        self._lanes: dict[Hashable, Lane] = {}
        self._by_meter: dict[Hashable, set[_Queue]] = {}
        self._timed: dict[int, Waiter] = {}  # those with a deadline, by arrival

    def add(self, waiter: Waiter, offset: int = 0) -> None:
        """Waiters go by offset, a multiple of `STEP`, then by rank, then in the order added."""
        background = waiter.reservation.headroom is not None
        arrival = waiter.rank * _RANK + _serial() + (_BACKGROUND if background else 0)
        waiter.arrival, waiter.order = arrival, arrival + offset if offset else arrival
        keys = waiter.keys()
        lane = self._lanes.get((keys, background))
        if lane is None:
            lane = self._lanes[keys, background] = Lane(keys, background)
            lane.queue = self._grow(waiter.quotas())
        if lane.joined and arrival < lane.last.arrival:  # it returns to an earlier place
            waiter.place = lane.left
        else:
            waiter.place, lane.last = lane.joined, waiter
        waiter.lane, lane.joined = lane, lane.joined + 1
        if waiter.deadline < inf:
            self._add_deadline(waiter)
        self.show(waiter)

    def remove(self, waiter: Waiter) -> None:
        lane = waiter.lane
        lane.queue.members.pop(waiter.order, None)
        if waiter.block:
            self.lift(waiter.block)
        if self._timed.pop(waiter.arrival, None):
            for queue in self._path(lane):
                queue.timed -= 1
        lane.left += 1
        if lane.left == lane.joined:
            del self._lanes[lane.keys, lane.background]
            self._prune(lane.queue)

    def hide(self, waiter: Waiter) -> None:
        """Keep `first` from giving this waiter until it is shown again."""
        waiter.lane.queue.members.pop(waiter.order, None)

    def show(self, waiter: Waiter) -> None:
        queue = waiter.lane.queue
        queue.add(waiter.order, waiter)
        self._enter(queue, waiter.order)

    def move(self, waiter: Waiter, offset: int) -> None:
        """Give a waiter another offset. Its block goes with it."""
        is_shown = waiter.lane.queue.members.pop(waiter.order, None)
        waiter.order = waiter.arrival + offset
        if (block := waiter.block) and self.holds(block):
            self._unblock(block.denied.quota)  # for those that it has moved behind
            block.order, self.blocks[block.denied.quota.key] = waiter.order, block
        if is_shown:
            self.show(waiter)

    def earliest(self, quota: Quota) -> Waiter | None:
        """The first waiter for a quota that only one lane needs, blocked or not."""
        for queue in self._by_meter.get(quota.meter, ()):
            while queue.children:
                [queue] = queue.children.values()
            if isinstance(member := queue.members.get(queue.least()), Waiter):
                return member
        return None

    def backlogs(self, budget: str, now: float) -> dict[MeterId, HeldBack]:
        found: dict[MeterId, HeldBack] = {}
        for lane in list(self._lanes.values()):
            block = self.block_on(lane.last) or lane.block
            if block and lane.last.reservation.quotas.budget == budget:
                waiting, wait, _ = found.get(block.denied.quota.id, (0, 0.0, None))
                waiting += lane.joined - lane.left
                wait = max(wait, block.wait_for(lane.last, now)[1])
                found[block.denied.quota.id] = HeldBack(waiting, wait, block.denied)
        return found

    def first(self) -> Waiter | None:
        """The earliest waiter that no block holds back."""
        return self._first(self._root)

    def block(self, waiter: Waiter, denied: Denied, now: float) -> Block | None:
        """Hold back this waiter and all later ones for the quota. None if they are held already."""
        key = denied.quota.key
        if key in self.blocks and self.blocks[key].order < waiter.order:
            return None
        waiter.block = self.blocks[key] = Block(denied, waiter.order, now)
        return waiter.block

    def holds(self, block: Block) -> bool:
        """False once a block has been lifted, or replaced by an earlier waiter's."""
        return self.blocks.get(block.denied.quota.key) is block

    def lift(self, block: Block) -> None:
        if self.holds(block):
            self._unblock(block.denied.quota)

    def lift_at(self, time: float, block: Block) -> None:
        due = self.due
        if len(due) > 2 * len(self.blocks) + 64:
            due[:] = [entry for entry in due if self.holds(entry[2])]
            heapify(due)
        heappush(due, (time, _serial(), block))  # the number keeps blocks from being compared

    def lift_due(self, now: float) -> None:
        while self.due and self.due[0][0] <= now:
            self.lift(heappop(self.due)[2])

    def _unblock(self, quota: Quota) -> None:
        del self.blocks[quota.key]
        for queue in self._by_meter.get(quota.meter, ()):
            if order := queue.least():
                self._enter(queue, order)

    def unblock_meters(self, quotas: Iterable[Quota]) -> None:
        """Unblock the meters of these quotas, under whatever limit they were blocked."""
        for quota in quotas:
            for queue in self._by_meter.get(quota.meter, ()):
                if queue.quota.key in self.blocks:
                    self._unblock(queue.quota)

    def block_on(self, waiter: Waiter) -> Block | None:
        """Of the blocks that hold a waiter back, the one that is sure to last longest."""
        found = None
        for key in waiter.lane.keys:
            block = self.blocks.get(key)
            if block and block.order <= waiter.order and (not found or block.ends > found.ends):
                found = block
        return found

    def needing(self, quota: Quota) -> list[Waiter]:
        """Every waiter for this quota, except those that are hidden."""
        below = self._queues_of(quota)
        for queue in below:  # which grows as it is read
            below += queue.children.values()
        return [m for queue in below for m in queue.members.values() if isinstance(m, Waiter)]

    def due_before(self, quota: Quota, time: float) -> list[Waiter]:
        """Those of `needing` whose deadline is before this time. The rest are not looked at."""
        found: list[Waiter] = []
        for queue in self._queues_of(quota):
            heap, due = queue.deadlines, []
            while heap and heap[0][0] < time:
                if waiter := self._timed.get(heappop(heap)[1]):
                    due.append(waiter)
            for waiter in due:
                heappush(heap, (waiter.deadline, waiter.arrival))
            found += [waiter for waiter in due if waiter.order in waiter.lane.queue.members]
        return found

    def _queues_of(self, quota: Quota) -> list[_Queue]:
        return [q for q in self._by_meter.get(quota.meter, ()) if q.quota.key == quota.key]

    def _path(self, lane: Lane) -> Iterator[_Queue]:
        queue = lane.queue
        while queue is not self._root:
            yield queue
            queue = queue.parent

    def _add_deadline(self, waiter: Waiter) -> None:
        self._timed[waiter.arrival] = waiter
        entry = waiter.deadline, waiter.arrival
        for queue in self._path(waiter.lane):
            if len(queue.deadlines) > 2 * queue.timed + 64:
                queue.deadlines = [kept for kept in queue.deadlines if kept[1] in self._timed]
                heapify(queue.deadlines)
            heappush(queue.deadlines, entry)
            queue.timed += 1

    def _first(self, queue: _Queue) -> Waiter | None:
        heap, members = queue.heap, queue.members
        while members:
            member = members.get(order := heap[0])
            if member is None:
                heappop(heap)
                continue
            if isinstance(member, Waiter):
                return member
            block = self.blocks.get(member.quota.key)
            first = None if block and block.order <= order else self._first(member)
            if first is None or (block and block.order <= first.order):
                member.list_at(None)
            elif first.order == order or len(members) == 1:
                return first
            else:  # its earliest waiter has gone, so another member may be earlier now
                member.list_at(first.order)
        return None

    def _enter(self, queue: _Queue, order: int) -> None:
        """Restore the invariant up to the root, for a waiter of this order in this queue."""
        while queue is not self._root:
            if queue.listed_at is None or order < queue.listed_at:
                block = self.blocks.get(queue.quota.key)
                if block and block.order <= order:
                    return
                queue.list_at(order)
            queue = queue.parent

    def _grow(self, quotas: Iterable[Quota]) -> _Queue:
        """The queue at the end of a new lane's path. Their order affects speed only."""
        queue = self._root
        for quota in sorted(quotas, key=self._sharing, reverse=True):
            child = queue.children.get(quota.key)
            if child is None:
                child = queue.children[quota.key] = _Queue()
                child.quota, child.parent = quota, queue
                self._by_meter.setdefault(quota.meter, set()).add(child)
            child.lanes += 1
            queue = child
        return queue

    def _sharing(self, quota: Quota) -> tuple[int, int]:
        lanes = sum(queue.lanes for queue in self._by_meter.get(quota.meter, ()))
        return lanes, -len(quota.id.scope)

    def _prune(self, queue: _Queue) -> None:
        while queue is not self._root:
            queue.lanes -= 1
            if not queue.lanes:
                quota = queue.quota
                queue.list_at(None)
                del queue.parent.children[quota.key]
                self._by_meter[quota.meter].remove(queue)
                if not self._by_meter[quota.meter]:
                    del self._by_meter[quota.meter]
            queue = queue.parent
