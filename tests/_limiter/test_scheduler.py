"""What the scheduler offers the floors above it: several candidates, and any order of ranks."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import about, now, run_virtual, start, virtual

from aiosluice import MemoryStore, NeverFits, Rate, Slots, WaitTooLong
from aiosluice._core.limits import Scope
from aiosluice._limiter import (
    Candidate,
    Grant,
    LimiterOptions,
    Server,
    ServerLimiter,
    first_to_fit,
    next_rank,
)


def limiter(store, name, *limits):
    return ServerLimiter(limits, store, name, Server(), LimiterOptions(headroom=0, margin=0))


async def acquire(*limiters, requests=1, rank=None, max_wait=None, key=None):
    rank = rank or next_rank()
    candidates = [
        Candidate(one, one.demand(Scope(key), [requests], None, None), rank) for one in limiters
    ]
    outcomes = await first_to_fit(candidates, max_wait, None, retry=False)
    for outcome in outcomes:
        if isinstance(outcome, Grant):
            return outcome
    raise outcomes[-1]


async def winner(*limiters, **options):
    grant = await acquire(*limiters, **options)
    grant.close()
    return grant.quotas.budget


async def test_a_call_takes_only_the_first_of_its_candidates_that_fits(worker):
    store = worker()
    a, b = limiter(store, "a", Rate(2)), limiter(store, "b", Rate(3))
    assert await asyncio.gather(*(winner(a, b) for _ in range(5))) == list("aabbb")
    with pytest.raises(WaitTooLong):
        await winner(a, b, max_wait=1)
    assert [(await each.status()).limits[0].used for each in (a, b)] == [2, 3]
    await a.aclose()


@virtual
async def test_a_waiting_call_takes_whichever_candidate_frees_first():
    store = MemoryStore()
    a, b = limiter(store, "a", Rate(1, per=60)), limiter(store, "b", Rate(1, per=10))
    await winner(a), await winner(b)
    assert (await winner(a, b, max_wait=15), now()) == ("b", about(10))
    cancelled = await start(winner(a, b))
    cancelled.cancel()
    assert (await winner(a, b), now()) == ("b", about(20))
    assert (await a.status()).waiting == 0


@virtual
async def test_a_call_too_large_for_one_candidate_goes_to_another():
    store = MemoryStore()
    small, large = limiter(store, "small", Rate(2)), limiter(store, "large", Rate(9))
    assert await winner(small, large, requests=5) == "large"
    with pytest.raises(NeverFits):
        await winner(small, large, requests=10)


@given(st.permutations(range(1, 13)), st.lists(st.sampled_from("xyz"), min_size=12, max_size=12))
def test_calls_go_by_rank_whatever_their_arrival_and_key(ranks, keys):
    async def main():
        gate, served = limiter(MemoryStore(), "a", Rate(99), Slots(1)), []

        async def one(rank, key):
            await winner(gate, rank=rank, key=key)
            served.append(rank)

        holder = await acquire(gate)
        calls = [await start(one(*pair)) for pair in zip(ranks, keys, strict=True)]
        holder.close()
        await asyncio.gather(*calls)
        return served

    assert run_virtual(main()) == sorted(ranks)
