"""How many tokens a group of texts should have, given the state of its meters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf

from .._core.meter import MeterState, effective_limit
from .._core.quota import Quota

# A larger group would widen the headroom that background calls leave, and if the server counted it
# higher than we do, might never be accepted.
LARGEST_SHARE = 0.2  # of a limit
# A group waits for at least this much, so that each small refund does not become a request.
SMALLEST_SHARE = 0.002


def tokens_to_offer(
    meters: Sequence[tuple[Quota, MeterState]],
    rates: Mapping[str, float],
    headroom: float,
    *,
    patient: bool,
) -> float:
    """The room that there is, or else the least that is worth waiting for.

    It is only a size to offer: the store decides whether that fits.

    Args:
        rates: What one token of a prompt takes of each unit.
        patient: The group may wait for more room than its first text needs.
    """
    # If requests are scarce, each must carry its share of the tokens.
    paces = (_limit(q, state) / q.per for q, state in meters if q.per and q.id.unit == "requests")
    pace, tokens = min(paces, default=inf), inf
    for quota, state in meters:
        if rate := rates.get(quota.id.unit):
            size = quota.burst or _limit(quota, state)
            share = max(SMALLEST_SHARE, 1 / (pace * quota.per) if quota.per else 0)
            most = size * min(1 - headroom, max(LARGEST_SHARE, 2 * share))
            least = size * share if patient and size < inf else 0
            tokens = min(tokens, min(most, max(least, _room(size, state, headroom))) / rate)
    return tokens


def _limit(quota: Quota, state: MeterState) -> float:
    limit = effective_limit(quota.limit, quota.assumed, state.learned.announced)
    return min(limit, state.learned.allowed)


def _room(size: float, state: MeterState, headroom: float) -> float:
    learned, spare = state.learned, headroom * size if size < inf else 0
    room = size - state.used
    if state.now < learned.probe_at:
        room = min(room, learned.cap - (state.pinned if learned.window else state.used))
    return room - spare
