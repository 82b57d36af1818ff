"""Use of the limit against nginx, HAProxy and plain windows, none of which says what remains."""

import asyncio
import random
import time
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from aiohttp import ClientSession
from aiolimiter import AsyncLimiter

from aiosluice import MemoryStore, Provider, Rate, Session

from . import servers
from .common import child, installed, table
from .load import Lost, keep_busy

ATTEMPTS = 5  # for the peers
SLACK = 1.03  # how much the tuned aiolimiter widens the gap between calls
STAGGER = 0.3  # seconds between the clients of one process, to keep their first bursts apart


class Case(NamedTuple):
    title: str
    server: str  # a function of `servers`
    limit: int
    per: float
    burst: int = 0

    def start(self):
        burst = [self.burst] if self.burst else []
        return getattr(servers, self.server)(self.limit, self.per, *burst)


CASES = (
    Case("nginx, `600r/m`", "nginx", 600, 60),
    Case("nginx, `600r/m`, `burst=20 nodelay`, status 429", "nginx", 600, 60, burst=20),
    Case("HAProxy, `http_req_rate(5s)` over 50", "haproxy", 50, 5),
    Case("Fixed window, 50 in 5 s, no headers", "fixed_window", 50, 5),
    Case("Sliding window, 50 in 5 s, `Retry-After`", "sliding_window", 50, 5),
    Case("nginx, `180r/m`", "nginx", 180, 60),
    Case("HAProxy, `http_req_rate(10s)` over 200", "haproxy", 200, 10),
    Case("Fixed window, 25 in 1 s, no headers", "fixed_window", 25, 1),
)


@asynccontextmanager
async def ours(url, *limits):
    async def call(number):
        async with api.get("/") as response:
            await response.read()
        if not response.ok:
            raise Lost
        return 1

    async with Session(Provider("api", *limits), url, store=MemoryStore()) as api:
        yield call


@asynccontextmanager
async def peer(url, acquire, report=lambda refused: None):
    async def call(number):
        for attempt in range(ATTEMPTS):
            await acquire()
            async with http.get("/") as response:
                await response.read()
            report(not response.ok)
            if response.ok:
                return 1
            if attempt < ATTEMPTS - 1:
                asked = float(response.headers.get("Retry-After", 0))
                await asyncio.sleep(asked or random.random() * 2**attempt)
        raise Lost

    async with ClientSession(url) as http:
        yield call


def adaptive(url):
    """The limiter that botocore makes for a client in its adaptive retry mode."""
    from botocore.hooks import HierarchicalEmitter
    from botocore.retries.adaptive import register_retry_handler

    client = SimpleNamespace(meta=SimpleNamespace(events=HierarchicalEmitter()))
    limiter, turn = register_retry_handler(client), asyncio.Lock()

    async def acquire():
        async with turn:  # it blocks a thread, and one is enough
            await asyncio.to_thread(limiter.on_sending_request, None)

    def report(refused):
        parsed = {"Error": {"Code": "Throttling"}} if refused else {}
        limiter.on_receiving_response(
            response=(None, parsed),
            attempts=1,
            operation=None,
            caught_exception=None,
            request_dict={"context": {}},
        )

    return peer(url, acquire, report)


def tuned(url, case):
    """Set up by someone who knows how the server counts."""
    gap = case.per / case.limit
    size, period = (case.burst, case.burst * gap) if case.burst else (1, gap * SLACK)
    return peer(url, AsyncLimiter(size, period).acquire)


def clients(case):
    """By column: what opens the client on a URL, or None where it does not apply."""
    told = partial(Rate, case.limit, case.per)
    evenly = told(burst=case.burst or 1)
    columns = {
        "Told": lambda url: ours(url, told()),
        "Untold": ours,
        "Told, with `burst=`": (lambda url: ours(url, evenly)) if case.server == "nginx" else None,
        "botocore, untold": adaptive,
        "aiolimiter, tuned": partial(tuned, case=case),
    }
    if not installed("botocore"):
        del columns["botocore, untold"]
    return columns


async def cell(case, client, delay, options):
    if client is None:
        return ""
    async with case.start() as server, client(server.url) as call:
        await asyncio.sleep(delay)
        began, seconds = time.time(), options.seconds
        tally = await keep_busy(call, options.callers, seconds)
        answers = [answer for answer in server.answers() if answer.at < began + seconds]
    share = sum(answer.status == 200 for answer in answers) / (case.limit * seconds / case.per)
    late = [answer.status != 200 for answer in answers if answer.at >= began + seconds / 2]
    return f"{share:.0%} / {sum(late) / max(1, len(late)):.1%} / {tally['lost']}"


def row(pipe, case, options):
    async def side_by_side():
        columns = enumerate(clients(case).values())
        return await asyncio.gather(*(cell(case, c, 1 + n * STAGGER, options) for n, c in columns))

    pipe.send(asyncio.run(side_by_side()))


def run(options):
    missing = [program for program in ("nginx", "haproxy") if not servers.find(program)]
    for name in missing + ([] if installed("botocore") else ["botocore"]):
        yield f"{name} is left out: it is not installed."
    yield (
        f"{options.callers} callers for {options.seconds} s. Each cell gives the share of the "
        "limit done / the share of sends refused in the second half / calls lost."
    )
    cases = [case for case in CASES if case.server not in missing]
    with ExitStack() as stack:
        pipes = [stack.enter_context(child(row, case, options)) for case in cases]
        rows = [(case.title, *pipe.recv()) for case, pipe in zip(cases, pipes, strict=True)]
    yield table(("Server", *clients(cases[0])), rows)
