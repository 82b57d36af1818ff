"""Counting what was not sent."""

from __future__ import annotations

from typing import Literal

from .._http import Origin


def note_saved(origin: Origin, kind: Literal["hit", "merged"], model: str, count: int = 1) -> None:
    if kind == "hit":
        origin.history.hits += count
    else:
        origin.history.merges += count
    for _ in range(count if origin.limiter.has_hook else 0):
        origin.limiter.emit(kind, model)
