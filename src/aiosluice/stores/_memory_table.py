"""One budget's meters in memory."""

from __future__ import annotations

from weakref import WeakValueDictionary

from .._core.quota import MeterId
from ._memory_meter import MemoryMeter


class MeterTable:
    """A meter lives while it is in use, or while a quota refers to it. It is in one dict only."""

    def __init__(self) -> None:
        self.in_use: dict[MeterId, MemoryMeter] = {}
        self._idle: WeakValueDictionary[MeterId, MemoryMeter] = WeakValueDictionary()
        self._most = 0  # meters since it was last copied

    def __len__(self) -> int:
        return len(self.in_use) + len(self._idle)

    def get(self, id: MeterId) -> MemoryMeter | None:
        return self.in_use.get(id) or self._idle.get(id)

    def meters(self) -> list[MemoryMeter]:
        return [*self.in_use.values(), *self._idle.values()]

    def keep(self, meter: MemoryMeter) -> bool:
        """True if it was not in use. One that a fork has replaced stays out."""
        if meter.id in self.in_use or self._idle.get(meter.id, meter) is not meter:
            return False
        self._idle.pop(meter.id, None)
        self.in_use[meter.id] = meter
        self._most = max(self._most, len(self.in_use))
        return True

    def let_go(self, meter: MemoryMeter) -> None:
        self._idle[meter.id] = self.in_use.pop(meter.id)

    def shrink(self) -> None:
        """A dict keeps its size when its keys are deleted, so copy one that has lost most."""
        if len(self) > self._most // 4:
            return
        self._most = len(self)
        self.in_use, self._idle = dict(self.in_use.items()), WeakValueDictionary(self._idle)
