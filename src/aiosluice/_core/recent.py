"""A table that cannot grow without bound."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MOST = 1024


class Recent(dict[K, V]):
    """A dict whose `add` drops the oldest key when it is full."""

    def add(self, key: K, value: V) -> V:
        if len(self) >= MOST:
            self.pop(next(iter(self)), None)
        return self.setdefault(key, value)
