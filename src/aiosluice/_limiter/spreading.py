"""Keeps a flood from taking a whole window at once, while other tenants are making a few calls.

Being first in line does not help a call if the window is full for the next 50 seconds. So a flood
gets the last part of a window only as time passes: it leaves what the others could need until its
own calls begin to expire. What they do not take is the flood's a moment later, so little is lost.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .._core.meter import EPSILON
from .._core.quota import Quota

CELLS = 60  # to a window
REMEMBERED = 8  # light tenants
LIGHT_FOR = 2  # windows for which a tenant is expected to call again
LARGEST_SPARE = 0.02  # of the limit: the most that stands idle, so that one light call fits at once
# A flood might never go if it were held for a call of over this part of the limit, or for light
# tenants that take as much.
TOO_MUCH = 0.5


@dataclass(slots=True)
class Cell:
    expires: float
    amount: float = 0


class WindowUse:
    """What this process has granted of one window to tenants, and which of them had no backlog."""

    def __init__(self, quota: Quota) -> None:
        assert quota.per
        self._span, self._grain = quota.per + quota.margin, quota.per / CELLS
        self._cells: deque[Cell] = deque()  # the newest first
        self._light_cells: deque[Cell] = deque()  # the part that went to light tenants
        self._light: dict[str | None, tuple[float, float]] = {}  # the time and size of a last call

    def add(self, amount: float, now: float) -> Cell:
        return self._add(self._cells, amount, now)

    def add_light(self, amount: float, now: float) -> Cell:
        """The call that was just added is a light tenant's, and others are waiting."""
        return self._add(self._light_cells, amount, now)

    def note_light(self, tenant: str | None, amount: float, now: float) -> None:
        self._light.pop(tenant, None)
        self._light[tenant] = now, amount
        if len(self._light) > REMEMBERED:
            del self._light[next(iter(self._light))]

    def _add(self, cells: deque[Cell], amount: float, now: float) -> Cell:
        if not cells or now + self._span > cells[0].expires + self._grain:
            while cells and cells[-1].expires <= now:
                cells.pop()
            cells.appendleft(Cell(now + self._span))
        cells[0].amount += amount
        return cells[0]

    def wait(
        self,
        amount: float,
        limit: float,
        headroom: float,
        floods: Callable[[str | None], bool],
        now: float,
    ) -> float:
        """For how long a flood's call is held, before it is looked at again. 0 if it may go."""
        since = now - LIGHT_FOR * self._span
        sizes = [
            size for name, (at, size) in self._light.items() if at > since and not floods(name)
        ]
        if not (sizes and headroom) or amount > TOO_MUCH * limit:
            return 0
        spare = min(sizes[-1], LARGEST_SPARE * limit // 1)
        rate = headroom * limit / self._span  # at which the others may need room
        over, wait = amount + spare - limit, 0.0
        for cell in self._cells:  # until each expires, the window holds it and all newer ones
            over, left = over + cell.amount, cell.expires - now
            if left > 0 and over + rate * left > EPSILON:
                wait = max(wait, min(left, left + over / rate))
        if wait and sum(c.amount for c in self._light_cells if c.expires > now) > TOO_MUCH * limit:
            return 0
        return min(wait, self._grain)
