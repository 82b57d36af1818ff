"""What the `on_event` hook is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["admitted", "settled", "throttled", "retried", "gave_up", "hit", "merged"]


@dataclass(frozen=True, slots=True)
class Event:
    """One step in a call's life.

    `amounts` is what was reserved (admitted) or finally counted (settled). `seconds` is the time
    spent in line (admitted), or the wait that follows (throttled, retried).

    There is a "hit" for each reply or vector that came from a cache, and a "merged" for each call
    or text that was not sent because the same one was under way.
    """

    kind: Kind
    budget: str
    model: str | None = None
    amounts: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0
    status: int | None = None
    error: str | None = None  # the name of its class


Hook = Callable[[Event], object]
