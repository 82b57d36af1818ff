"""What tenants wait beside a flood, what share each gets, and what that costs."""

import asyncio
import random
import statistics
from collections import Counter
from functools import partial

from aiosluice import Limiter, MemoryStore, Rate, Session, providers
from aiosluice.testing import Userbot

from .common import CHAT, PLENTY, best, chat, installed, scaled, table, timed
from .cpu import ManualLoop
from .load import keep_busy, network, pace
from .quota import in_virtual_time

OTHERS = {  # mean seconds between their calls, characters in a prompt, max_tokens
    "Short questions every 3 s": (3, 200, 200),
    "Calls like the flood's every 10 s": (10, 1200, 1000),
}
SIZES = {  # weight, characters in a prompt, max_tokens
    "Short prompts": (2, 400, 200),
    "Long prompts": (1, 16_000, 200),
    "Short prompts, high `max_tokens`": (1, 400, 4000),
}


def userbot(options, server, **more):
    provider = providers.userbot(options.requests, options.tokens, options.per)
    return Session(provider, server.url, store=MemoryStore(), **more)


def simulator(options):
    return Userbot(options.requests, options.tokens, seed=options.seed, **network(options))


async def flood(options, others, named, lead, workers=None):
    """The flood's seconds, the others' waits, and the 429s. The others begin `lead` s earlier.

    The flood queues all its calls at once, unless it has only so many `workers`.
    """
    loop, waits, calls, draw = asyncio.get_running_loop(), [], [], random.Random(options.seed)
    gap, chars, ceiling = others

    def ask(tenant, body, **more):
        return api.fetch(CHAT, json=body, tenant=tenant if named else None, **more)

    async def now_and_then():
        while True:
            note = partial(lambda began, _: waits.append(loop.time() - began), loop.time())
            body = chat(chars, -len(calls), max_tokens=ceiling)
            calls.append(loop.create_task(ask(f"t{draw.randrange(5)}", body, in_flight=note)))
            await asyncio.sleep(draw.expovariate(1 / gap) * pace(options))

    async with simulator(options) as server, userbot(options, server) as api:
        if lead:
            arrivals = loop.create_task(now_and_then())
        else:
            arrivals = loop.create_task(after(15 * pace(options), now_and_then))
        await asyncio.sleep(lead * pace(options))
        began, count = loop.time(), scaled(1400, options)
        bodies = (
            chat(options.prompt_chars, n, max_tokens=options.max_tokens) for n in range(count)
        )

        async def worker():
            for body in bodies:
                await ask("flood", body)

        await asyncio.gather(*(worker() for _ in range(workers or count)))
        seconds = loop.time() - began
        arrivals.cancel()
        await asyncio.gather(*calls)
    return seconds, sorted(waits) or [0], server.statuses[429]


async def after(seconds, work):
    await asyncio.sleep(seconds)
    await work()


async def shares(options):
    """Each tenant's tokens in ten windows."""
    tokens = Counter()

    async def call(tenant, number):
        _, chars, ceiling = SIZES[tenant]
        reply = await api.fetch(CHAT, json=chat(chars, number, max_tokens=ceiling), tenant=tenant)
        tokens[tenant] += reply["usage"]["total_tokens"]
        return 0

    weights = {tenant: weight for tenant, (weight, _, _) in SIZES.items()}
    async with simulator(options) as server, userbot(options, server, weights=weights) as api:
        seconds = 10 * options.per
        work = (keep_busy(partial(call, tenant), options.callers, seconds) for tenant in SIZES)
        await asyncio.gather(*work)
    total = max(1, tokens.total())
    return [
        (tenant, f"{weight / sum(weights.values()):.1%}", f"{tokens[tenant] / total:.1%}")
        for tenant, weight in weights.items()
    ]


async def hurry(work):
    """Run these coroutines, and move the manual clock on a second at each turn of the loop."""
    loop, everyone = asyncio.get_running_loop(), asyncio.gather(*work)
    while not everyone.done():
        await asyncio.sleep(0)
        loop.now += 1


async def drain(tenants, calls):
    """Queue every call behind a full window, then let a twentieth through each window."""
    limiter = Limiter(Rate(max(1, calls // 20)), Rate(PLENTY, unit="tokens"))

    async def call(tenant):
        async with limiter.reserve(tokens=1000, tenant=tenant) as permit:
            permit.settle(tokens=400)

    names = (f"t{number % tenants}" if tenants else None for number in range(calls))
    return await timed(hurry(map(call, names)), calls)


async def take_turns(tenants, calls):
    """Each tenant always has one call waiting, and five go through each second."""
    turns = iter(range(calls))
    limiter = Limiter(Rate(5, per=1), Rate(PLENTY, unit="tokens"), margin=0)

    async def caller(tenant):
        for _ in turns:
            async with limiter.reserve(tokens=1000, tenant=tenant) as permit:
                permit.settle(tokens=400)

    names = [f"t{number}" for number in range(tenants)] or [None] * 10
    return await timed(hurry(map(caller, names)), calls)


def run(options):
    if not installed("looptime"):
        yield "This section is left out: looptime is not installed."
        return
    rows = []
    for name, others in OTHERS.items():
        plain = None
        for manner, *how in [
            ("No tenants", False, 30),
            ("Tenants", True, 30),
            ("Tenants; the flood has 20 workers", True, 30, 20),
            ("Tenants; the others begin 15 s after the flood", True, 0),
        ]:
            seconds, waits, refused = in_virtual_time(flood(options, others, *how))
            plain = plain or seconds
            spread = statistics.median(waits), waits[int(0.95 * len(waits))]
            took = f"{seconds:.0f} s ({seconds / plain - 1:+.1%})"
            rows.append((name, manner, *(f"{wait:.2f} s" for wait in spread), took, refused))
    yield table(("The others", "Calls", "Their median wait", "p95", "The flood took", "429s"), rows)

    header = "Tenant", "Share of the weights", "Share of the tokens"
    yield table(header, in_virtual_time(shares(options)))

    calls, crowd = scaled(20_000, options), scaled(10_000, options)
    counts, kinds = (0, 10, 1000, crowd), (drain, take_turns)
    contenders = {(n, kind): partial(kind, n, calls) for n in counts for kind in kinds}
    costs = best(contenders, min(options.rounds, 3), ManualLoop)
    rows = [(f"{n:,}" if n else "None", *(costs[n, kind].micros for kind in kinds)) for n in counts]
    yield table(("Waiting tenants", "CPU µs a call, all queued at once", "One call each"), rows)
