"""How large a group of texts should be, given the state of its meters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from .._core.meter import MeterState, effective_limit
from .._core.quota import Quota

# A larger group would widen the headroom that background calls leave, and if the server counted it
# higher than we do, might never be accepted.
LARGEST_SHARE = 0.2  # of a limit
# A group waits for at least this much, so that each small refund does not become a request.
# What is left over in a window is lost, while a bucket loses nothing until it is full.
WINDOW_SHARE, BUCKET_SHARE = 0.002, 0.25
# Short replies take less time and memory to read, so groups are longer than `USUAL_TEXTS` only if
# the limit on requests would otherwise let fewer texts through than a process can read.
USUAL_TEXTS, TEXTS_A_SECOND = 400, 10_000


class Room(NamedTuple):
    texts: int
    tokens: float


def room_to_offer(
    meters: Sequence[tuple[Quota, MeterState]],
    rates: Mapping[str, float],
    headroom: float,
    max_wait: float,
) -> Room:
    """The room that there is, or else the least that is worth waiting for.

    It is only a size to offer: the store decides whether that fits. `rates` are what one token of
    a prompt takes of each unit.
    """
    paces = (_limit(q, state) / q.per for q, state in meters if q.per and q.id.unit == "requests")
    pace, tokens = min(filter(None, paces), default=inf), inf
    for quota, state in meters:
        if rate := rates.get(quota.id.unit):
            size = quota.burst or _limit(quota, state)
            least = _worth_waiting_for(quota, _limit(quota, state), pace)
            most = min(size * (1 - headroom), max(size * LARGEST_SHARE, 2 * least))
            least = min(least, _sure_to_come(quota, max_wait))
            tokens = min(tokens, min(most, max(least, _room(size, state, headroom))) / rate)
    return Room(max(USUAL_TEXTS, int(TEXTS_A_SECOND / pace)), tokens)


def _worth_waiting_for(quota: Quota, limit: float, pace: float) -> float:
    """`pace` is the requests allowed a second. Each must carry its share of the tokens."""
    if not quota.per or limit == inf:
        return 0
    return max(quota.burst * BUCKET_SHARE or limit * WINDOW_SHARE, limit / (pace * quota.per))


def _sure_to_come(quota: Quota, max_wait: float) -> float:
    """The most that a group can hold out for, without putting its `max_wait` at risk."""
    if quota.burst and quota.per:
        return quota.limit / quota.per * max_wait / 2
    return inf if max_wait > 2 * (quota.per or 0) else 0


def _limit(quota: Quota, state: MeterState) -> float:
    limit = effective_limit(quota.limit, quota.assumed, state.learned.announced)
    return min(limit, state.learned.allowed)


def _room(size: float, state: MeterState, headroom: float) -> float:
    learned, spare = state.learned, headroom * size if size < inf else 0
    room = size - state.used
    if state.now < learned.probe_at:
        room = min(room, learned.cap - (state.pinned if learned.window else state.used))
    return room - spare
