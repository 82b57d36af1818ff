"""`aiosluice demo`: one workload against the Userbot simulator, without the gate and with it."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
import click
from rich.console import Console
from rich.progress import BarColumn, Progress
from rich.table import Table

from .. import MemoryStore, RetriesExhausted, Session, providers
from ..testing import Userbot

MINUTE = 1.5
CALLS = 500
WORKERS = 30
# The workload is a little over this many minutes of quota, so neither run is short of work.
MINUTES = 3
# The window shrinks with the minute, but a busy machine's stalls do not.
MARGIN = 0.25
PATH = "/v1/chat/completions"

Body = dict[str, Any]
Send = Callable[[Body], Awaitable[bool]]


@dataclass
class Run:
    """One pass over the workload, against a server of its own."""

    name: str
    server: Userbot
    done: int = 0
    lost: int = 0

    def __str__(self) -> str:
        return f"{self.done} done, {self.lost} lost, {self.server.statuses[429]:,} x 429"

    @property
    def share(self) -> float:
        log = self.server.log
        used = sum(call.tokens for call in log if call.at < log[0].at + MINUTES * MINUTE)
        return used / (MINUTES * self.server.tokens)


@click.command()
def demo() -> None:
    """Compare plain retries with the gate, on a simulator. Needs no key and no network."""
    console = Console(highlight=False)
    console.print(
        f"{CALLS} chat calls from {WORKERS} workers to a local simulator of Userbot, which allows\n"
        f"500 requests and 60,000 tokens a minute. Here a minute lasts {MINUTE} s.\n"
    )
    table = Table("", "calls done", "lost", "429s", "share of quota", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for run in asyncio.run(compare(console)):
        counts = run.done, run.lost, run.server.statuses[429]
        table.add_row(run.name, *(f"{count:,}" for count in counts), f"{run.share:.0%}")
    console.print()
    console.print(table)
    console.print(
        "\nPlain retries: Userbot's advice of 5 attempts, 1, 2, 4 and 8 s apart, to scale.\n"
        f"aiosluice: with a safety margin of {MARGIN} s, wide enough for a busy machine.\n"
        f"Share of quota: tokens that the server counted in a run's first {MINUTES} minutes, over\n"
        "those it allows. A run that gives up on its calls leaves the rest unused.",
        style="dim",
    )


async def compare(console: Console) -> list[Run]:
    async with Userbot(per=MINUTE) as server, aiohttp.ClientSession(server.url) as http:
        plain = Run("plain retries", server)
        await work(plain, partial(with_retries, http), console)
    provider = providers.userbot(per=MINUTE)
    async with (
        Userbot(per=MINUTE) as server,
        Session(provider, server.url, store=MemoryStore(), margin=MARGIN) as api,
    ):
        gated = Run("aiosluice", server)
        await work(gated, partial(through_gate, api), console)
    return [plain, gated]


async def with_retries(http: aiohttp.ClientSession, body: Body) -> bool:
    for wait in 0, 1, 2, 4, 8:
        if wait:
            await asyncio.sleep((wait + random.uniform(0, 0.5)) * MINUTE / 60)
        async with http.post(PATH, json=body) as response:
            await response.read()
            if response.status != 429:
                return response.ok
    return False


async def through_gate(api: Session, body: Body) -> bool:
    try:
        async with api.post(PATH, json=body) as response:
            await response.read()
            return response.ok
    except RetriesExhausted:
        return False


def workload() -> Iterator[Body]:
    sizes = random.Random(0)
    for number in range(CALLS):
        prompt = f"Summarise ticket {number}: " + "The printer is on fire. " * sizes.randint(20, 80)
        yield {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": 300}


async def work(run: Run, send: Send, console: Console) -> None:
    bodies = workload()
    refresh = 0.1 if console.is_interactive else MINUTE

    async def worker() -> None:
        for body in bodies:
            if await send(body):
                run.done += 1
            else:
                run.lost += 1

    with display(run, console) as show:
        async with asyncio.TaskGroup() as group:
            busy = {group.create_task(worker()) for _ in range(WORKERS)}
            while busy:
                _, busy = await asyncio.wait(busy, timeout=refresh)
                show()


@contextmanager
def display(run: Run, console: Console) -> Iterator[Callable[[], None]]:
    """Give a function that shows how a run stands: as a bar on a terminal, elsewhere as a line."""
    if not console.is_interactive:
        yield lambda: console.print(f"{run.name}: {run}")
        return
    columns = f"{run.name:13}", BarColumn(25), "{task.description}"
    with Progress(*columns, console=console, auto_refresh=False) as bar:
        task = bar.add_task(str(run), total=CALLS)
        yield lambda: bar.update(
            task, description=str(run), completed=run.done + run.lost, refresh=True
        )
