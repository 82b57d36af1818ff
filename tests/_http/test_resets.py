"""A reset that is rounded to whole seconds costs almost nothing, and draws no refusal."""

import asyncio
import random
from email.utils import formatdate
from math import ceil

import pytest
from support import call, now, reply, serve, session, virtual

from aiosluice import Provider

pytestmark = virtual

EPOCH = 2_000_000_000.37  # the server's clock when ours shows 0
LIMIT = 20


class Window:
    """A server's limit. `kind` says how it counts, and `form` how it writes the reset."""

    def __init__(self, kind, form, per=5, latency=(0.01, 0.04)):
        self.kind, self.form, self.per, self.latency = kind, form, per, latency
        self.counted, self.accepted, self.refused = [], [], 0
        self._random = random.Random(1)

    def ends(self):
        if self.kind == "aligned":
            return (self.counted[0] // self.per + 1) * self.per
        return self.counted[-1 if self.kind == "sliding, until empty" else 0] + self.per

    def count(self, at):
        if self.kind.startswith("sliding"):
            self.counted = [then for then in self.counted if then + self.per > at]
        elif self.counted and self.ends() <= at:
            self.counted = []
        fits = len(self.counted) < LIMIT
        self.counted += [at] * fits
        return fits

    async def answer(self, request, n):
        await asyncio.sleep(self._random.uniform(*self.latency))
        fits = self.count(at := EPOCH + now())
        self.accepted += [now()] * fits
        self.refused += not fits
        response = reply(
            200 if fits else 429,
            Date=formatdate(int(at), usegmt=True),
            x_ratelimit_limit=LIMIT,
            x_ratelimit_remaining=LIMIT - len(self.counted),
            x_ratelimit_reset=ceil(self.ends() - (at if self.form == "delay" else 0)),
        )
        await asyncio.sleep(self._random.uniform(*self.latency))
        return response

    async def share_used(self, callers, windows=12, **options):
        """The share of the limit that a backlog gets, once the first two windows have passed."""

        async def caller():
            while len(self.accepted) <= (windows + 2) * LIMIT:
                await call(api)

        provider = Provider("acme", **options)
        async with serve(self.answer) as server, session(provider, server) as api:
            await asyncio.gather(*(caller() for _ in range(callers)))
        return (
            windows * self.per / (self.accepted[(windows + 2) * LIMIT] - self.accepted[2 * LIMIT])
        )


@pytest.mark.parametrize("form", ["delay", "epoch"])
@pytest.mark.parametrize("kind", ["fixed", "aligned", "sliding", "sliding, until empty"])
async def test_a_backlog_loses_little_more_than_a_round_trip_each_window(kind, form):
    window = Window(kind, form)
    assert (await window.share_used(30) > 0.97, window.refused) == (True, 0)


@pytest.mark.parametrize("form", ["delay", "epoch"])
@pytest.mark.parametrize("kind", ["fixed", "sliding"])
@pytest.mark.parametrize(("callers", "latency"), [(3, (0.01, 0.04)), (1, (0.05, 0.12))])
async def test_calls_may_be_spread_over_the_window(kind, form, callers, latency):
    window = Window(kind, form, latency=latency)
    assert (await window.share_used(callers) > 0.96, window.refused) == (True, 0)


@pytest.mark.parametrize("form", ["delay", "epoch"])
@pytest.mark.parametrize("per", [2, 4.5, 6, 7])
async def test_a_period_that_is_not_round_is_not_cut_short(per, form):
    window = Window("fixed", form, per)
    await window.share_used(30, windows=4)
    assert window.refused == 0


async def test_a_period_that_was_told_needs_no_learning():
    window = Window("fixed", "epoch", per=7)
    assert (await window.share_used(30, window=7) > 0.98, window.refused) == (True, 0)


async def test_a_wrong_guess_at_the_period_costs_one_refusal():
    window = Window("aligned", "epoch", per=6)  # it reads the same as 5 s that were rounded up
    assert (await window.share_used(30) > 0.95, window.refused <= 1) == (True, True)
