"""Against nginx and HAProxy, in real time. A busy machine may slow these, so none checks speed."""

import asyncio
import os

import pytest
from support import call, session

from aiosluice import Provider, Rate
from benchmarks import servers

CALLS, CALLERS = 60, 20


def need(program):
    if not servers.find(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


async def refusals(server, *limits, stores=None):
    """Make the calls, shared among a session on each store, and check that none is lost."""
    turns = iter(range(CALLS))

    async def caller(api):
        return [await call(api) for _ in turns]

    async def team(**options):
        async with session(Provider("api", *limits), server, **options) as api:
            return await asyncio.gather(*(caller(api) for _ in range(CALLERS)))

    teams = await asyncio.gather(*([team(store=s) for s in stores] if stores else [team()]))
    assert [status for each in teams for statuses in each for status in statuses] == [200] * CALLS
    return sum(answer.status != 200 for answer in server.answers())


@pytest.mark.parametrize("limits", [[Rate(1200)], []], ids=["told", "untold"])
async def test_nginxs_even_pace_is_learned_from_its_503s(limits):
    need("nginx")
    async with servers.nginx(1200, 60) as server:
        assert 0 < await refusals(server, *limits) < CALLS


async def test_calls_are_spaced_for_nginx_with_a_burst_of_one():
    need("nginx")
    async with servers.nginx(1200, 60) as server:
        assert (
            await refusals(server, Rate(1200, burst=1)) < CALLS / 3
        )  # a late call crowds the next


async def test_two_processes_share_nginxs_burst(worker):
    need("nginx")
    async with servers.nginx(1200, 60, burst=20) as server:
        assert await refusals(server, Rate(1200, burst=20), stores=[worker(), worker()]) <= 5


@pytest.mark.parametrize("limits", [[Rate(20, per=1)], []], ids=["told", "untold"])
async def test_haproxy_counts_refusals_and_still_no_call_is_lost(limits):
    need("haproxy")
    async with servers.haproxy(20, 1) as server:
        assert await refusals(server, *limits) < CALLS
