"""What the sections share. Each has a `run(options)`, which yields pieces of Markdown."""

import asyncio
import gc
import logging
import multiprocessing
import time
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

PEERS = ("aiolimiter", "pyrate-limiter", "limits", "token-throttle")
PLENTY = 10**12  # a limit that is never reached
CHAT = "/v1/chat/completions"

if "forkserver" in multiprocessing.get_all_start_methods():  # so that dozens start quickly
    CONTEXT = multiprocessing.get_context("forkserver")
    CONTEXT.set_forkserver_preload(["aiosluice.testing"])
else:
    CONTEXT = multiprocessing.get_context("spawn")

logging.getLogger("aiosluice").setLevel(logging.ERROR)  # long waits are the point here


def installed(package):
    return find_spec(package.replace("-", "_")) is not None


def scaled(count, options):
    return max(1, round(count * options.scale))


def chat(chars, number=0, **fields):
    prompt = f"{number} " + "lorem ipsum " * (chars // 12 + 1)
    return {"model": "m", "messages": [{"role": "user", "content": prompt[:chars]}], **fields}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class Cost(NamedTuple):
    """Seconds a call."""

    cpu: float
    wall: float

    @property
    def micros(self):
        return f"{self.cpu * 1e6:,.2f}"

    @property
    def rate(self):
        return f"{1 / self.wall:,.0f}"


async def timed(work, calls):
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    await work
    return Cost((time.process_time() - cpu) / calls, (time.perf_counter() - wall) / calls)


async def timed_together(call, calls, callers):
    """Time `calls` of `call`, shared among `callers`, once each has warmed its connection."""

    async def caller(turns):
        for _ in turns:
            await call()

    async def everyone(count):
        turns = iter(range(count))
        await asyncio.gather(*(caller(turns) for _ in range(callers)))

    await everyone(callers)
    return await timed(everyone(calls), calls)


def best(contenders, rounds, loop_factory=None):
    """Each contender's lowest `Cost`. They take turns, so that a busy spell hits them all."""
    costs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            with asyncio.Runner(loop_factory=loop_factory) as runner:
                costs[name].append(runner.run(contender()))
    return {name: Cost(*map(min, zip(*each, strict=True))) for name, each in costs.items()}


@contextmanager
def child(target, *arguments):
    """Run `target(pipe, *arguments)` in another process, and give our end of the pipe."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=target, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()  # so that reading from a child that has died fails, and does not hang
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()
