"""The clock of a SQLite store, which a step of the wall clock does not move.

The store's time starts at the wall clock's, and then advances with the machine's uptime, which all
its processes read alike. Only across a reboot does the wall clock say how much time has passed.
"""

from __future__ import annotations

import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Instant(NamedTuple):
    """One moment on the store's clock and on the machine's."""

    now: float
    wall: float
    uptime: float
    boot: str  # uptimes can be compared only if this is equal


def instant_after(last: Instant | None) -> Instant:
    wall, uptime, boot = time.time(), _uptime(), _boot()
    if last is None:
        now = wall
    elif boot == last.boot and uptime >= last.uptime:
        now = last.now + (uptime - last.uptime)
    else:
        now = last.now + max(0, wall - last.wall)
    return Instant(now, wall, uptime, boot)


def _uptime() -> float:
    """Where it can, this counts the time for which the machine was suspended."""
    clock = getattr(time, "CLOCK_BOOTTIME", None)
    return time.monotonic() if clock is None else time.clock_gettime(clock)


@cache
def _boot() -> str:
    """Linux names each boot, and may shift a container's uptime. Elsewhere this is empty."""
    words = []
    for path in "/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets":
        with suppress(OSError):
            words += Path(path).read_text().split()
    return " ".join(words)
