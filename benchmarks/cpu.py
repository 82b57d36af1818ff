"""What the bare limiter costs, in CPU time and memory."""

import asyncio
import gc
import time
import tracemalloc
from collections import defaultdict, deque
from contextlib import aclosing
from functools import partial

from aiolimiter import AsyncLimiter

from aiosluice import Limiter, Rate, Slots

from . import peers
from .common import PLENTY, best, installed, scaled, table, timed

STACK = "two aiolimiters and a semaphore"


class ManualLoop(asyncio.SelectorEventLoop):
    """Its clock moves only when `now` is changed."""

    now = 0.0

    def time(self):
        return self.now


async def warm_then_time(work, calls, warm=10):
    await work(warm)
    return await timed(work(calls), calls)


async def enter(make, calls):
    limiter = make()

    async def work(count):
        for _ in range(count):
            async with limiter:
                pass

    return await warm_then_time(work, calls)


async def enter_pyrate(calls):
    async def work(count):
        for _ in range(count):
            await limiter.try_acquire_async("api")

    with peers.pyrate_limiter(PLENTY, 60) as limiter:
        return await warm_then_time(work, calls)


async def enter_limits(calls):
    window, item = peers.moving_window(PLENTY, 60)

    async def work(count):
        for _ in range(count):
            await window.hit(item, "api")

    return await warm_then_time(work, calls)


def three_limits():
    return Limiter(Rate(PLENTY), Rate(PLENTY, unit="tokens"), Slots(100, scope=("key", "model")))


def turns(keys, count):
    return ([f"key-{number}" for number in range(keys)] * (count // keys + 1))[:count]


async def settle_ours(calls, keys=1):
    limiter, names = three_limits(), turns(keys, max(calls, keys))

    async def work(count):
        for key in names[:count]:
            async with limiter.reserve(tokens=1000, key=key, model="m") as permit:
                permit.settle(tokens=400)

    return await warm_then_time(work, calls, keys)


async def settle_stack(calls):
    names = turns(1, calls)
    stacks = defaultdict(
        lambda: (AsyncLimiter(PLENTY), AsyncLimiter(PLENTY), asyncio.Semaphore(100))
    )

    async def work(count):
        for key in names[:count]:
            requests, tokens, slots = stacks[key, "m"]
            async with slots:
                await requests.acquire()
                await tokens.acquire(1000)

    return await warm_then_time(work, calls)


async def settle_token_throttle(calls):
    async def work(count):
        for _ in range(count):
            async with limiter.reserve({"requests": 1, "tokens": 1000}, model="m") as handle:
                handle.set_actual_usage({"requests": 1, "tokens": 400})

    async with aclosing(peers.token_throttle_limiter(60, requests=10**9, tokens=PLENTY)) as limiter:
        return await warm_then_time(work, calls)


class BareFutures:
    """The least that a queue can do: park on a future, and wake a batch each window."""

    def __init__(self, limit):
        self.loop, self.limit, self.room = asyncio.get_running_loop(), limit, limit
        self.line = deque()
        self.loop.call_later(60, self.wake)

    def wake(self):
        for _ in range(min(self.limit, len(self.line))):
            self.line.popleft().set_result(None)
        self.loop.call_later(60, self.wake)

    async def __aenter__(self):
        self.room -= 1
        if self.room < 0:
            self.line.append(turn := self.loop.create_future())
            await turn

    async def __aexit__(self, *error):
        pass


async def drain(make, waiters, limit):
    """Queue every waiter behind a full window, then let `limit` through each window."""
    loop, limiter, passed = asyncio.get_running_loop(), make(limit), 0
    batch_done = asyncio.Event()
    for _ in range(limit):
        async with limiter:
            pass

    async def waiter():
        nonlocal passed
        async with limiter:
            passed += 1
        if passed % limit == 0:
            batch_done.set()

    async def work():
        tasks = [loop.create_task(waiter()) for _ in range(waiters)]
        await asyncio.sleep(0)
        assert passed == 0
        while passed < len(tasks):
            loop.now += 62
            await batch_done.wait()
            batch_done.clear()

    return await timed(work(), waiters)


async def memory(calls, keys):
    """Bytes held once `calls` are spread over one window, and after some idle minutes."""
    loop, limiter, names = asyncio.get_running_loop(), three_limits(), turns(keys, calls)

    async def use(names):
        for key in names:
            loop.now += 59 / calls
            async with limiter.reserve(tokens=1000, key=key, model="m") as permit:
                permit.settle(tokens=400)

    async def idle():
        for _ in range(300):
            loop.now += 1
            await asyncio.sleep(0)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    await use(["warm"])
    await idle()
    tracemalloc.start()
    try:
        baseline = held()
        await use(names)
        full = held() - baseline
        await idle()
        return full, held() - baseline
    finally:
        tracemalloc.stop()


async def status_of(keys):
    """The CPU seconds of `status()`: in all, and the most between two turns of another task."""
    limiter, longest = three_limits(), 0
    for key in range(keys):
        async with limiter.reserve(tokens=1000, key=str(key), model="m"):
            pass
    gc.collect()
    began, reading = time.process_time(), asyncio.ensure_future(limiter.status())
    while not reading.done():
        before = time.process_time()
        await asyncio.sleep(0)
        longest = max(longest, time.process_time() - before)
    return time.process_time() - began, longest


def compare(title, costs):
    ours = costs["aiosluice"].cpu
    rows = [(name, cost.micros, f"{ours / cost.cpu:.3g}") for name, cost in costs.items()]
    return table((title, "CPU µs a call", "aiosluice ÷ this"), rows)


def run(options):
    calls, rounds = scaled(20_000, options), options.rounds

    contenders = {
        "aiosluice": partial(enter, lambda: Limiter(Rate(PLENTY)), calls),
        "aiolimiter": partial(enter, lambda: AsyncLimiter(PLENTY), calls),
    }
    # These two keep an entry a call, and `limits` slows as they pile up: spare them that.
    for name, contender in ("pyrate-limiter", enter_pyrate), ("limits", enter_limits):
        if installed(name):
            contenders[name] = partial(contender, scaled(2000, options))
    yield compare("`async with limiter:`", best(contenders, rounds))

    contenders = {"aiosluice": partial(settle_ours, calls), STACK: partial(settle_stack, calls)}
    if installed("token-throttle"):
        contenders["token-throttle"] = partial(settle_token_throttle, scaled(300, options))
    yield compare("Reserve and settle", best(contenders, rounds))

    limit = scaled(500, options)
    few, many = 40 * limit, 400 * limit
    queues = {"aiosluice": lambda limit: Limiter(Rate(limit)), "bare futures": BareFutures}
    contenders = {
        (name, count): partial(drain, make, count, limit)
        for count in (few, many)
        for name, make in queues.items()
    }
    contenders["aiolimiter", few] = partial(drain, AsyncLimiter, few, limit)
    costs = best(contenders, min(rounds, 3), ManualLoop)
    rows = []
    for name, count, base in [
        ("aiosluice", few, "aiolimiter"),
        ("aiosluice", many, "aiosluice"),
        ("aiolimiter", few, "aiolimiter"),
        ("bare futures", few, "aiolimiter"),
        ("bare futures", many, "bare futures"),
    ]:
        cost = costs[name, count]
        ratio = f"{cost.cpu / costs[base, few].cpu:.2f} of {base} at {few:,}"
        rows.append((name, f"{count:,}", cost.micros, ratio))
    yield table(("Draining a queue", "Waiters", "CPU µs each", "Ratio"), rows)

    crowd = scaled(10_000, options)
    costs = best({n: partial(settle_ours, 2 * calls, n) for n in (1, 100, crowd)}, rounds)
    rows = [
        (f"{keys:,}", cost.micros, f"{cost.cpu / costs[1].cpu:.2f}") for keys, cost in costs.items()
    ]
    yield table(("Active keys", "CPU µs a call", "Ratio to one key"), rows)

    rows = []
    for count, keys in (500, 1), (5 * crowd, 1), (5 * crowd, 100), (crowd, crowd):
        with asyncio.Runner(loop_factory=ManualLoop) as runner:
            full, idle = runner.run(memory(count, keys))
        rows.append((f"{count:,}", f"{keys:,}", f"{full / count:,.0f}", f"{idle:,}"))
    yield table(("Calls in the window", "Keys", "Bytes a call", "Bytes once idle"), rows)

    rows = []
    for keys in crowd // 10, 10 * crowd:
        whole, longest = asyncio.run(status_of(keys))
        rows.append((f"{keys:,}", f"{whole * 1e3:,.0f}", f"{longest * 1e3:.0f}"))
    yield table(("Keys in `status()`", "CPU ms in all", "Longest hold on the loop, ms"), rows)
