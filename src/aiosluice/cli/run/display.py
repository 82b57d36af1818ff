"""What a run shows while it works, and when it ends."""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ...errors import SluiceError
from ...session import Session
from ...status import LimitStatus
from .messages import duration, printable, say
from .results import REFUSED, SAVED, TODO, UNKNOWN, Results

REDRAW, PLAIN_LINE = 0.25, 10  # seconds between them


class _Terminal(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, and lose the answers in flight


async def watch(api: Session, results: Results, events: Counter[str]) -> None:
    """Show progress until cancelled: redrawn on a terminal, and as plain lines elsewhere."""
    terminal = _Terminal(stderr=True)
    started, at_start, total = time.monotonic(), results.counts[TODO], sum(results.counts)

    async def lines() -> list[str]:
        limits: tuple[LimitStatus, ...] = ()
        with suppress(SluiceError):  # If the store is down, the calls report it.
            limits = (await api.status()).limits
        left, elapsed = results.counts[TODO], time.monotonic() - started
        # A window's calls leave in a burst at its start, so one that is full counts whole.
        per = max((limit.per for limit in limits if limit.waiting), default=0)
        span = math.ceil(elapsed / per) * per if per else elapsed
        eta = duration(span * left / (at_start - left)) if left < at_start else "unknown"
        failed = results.counts[REFUSED] + results.counts[UNKNOWN]
        rows = (
            f"{total - left:,} of {total:,} rows, {failed:,} failed, {events['throttled']:,} x 429"
        )
        return [f"{rows}, time left {eta}", *(printable(str(limit)) for limit in limits[:12])]

    while not terminal.is_interactive:
        await asyncio.sleep(PLAIN_LINE)
        say(" | ".join(await lines()))
    with suppress(OSError), Live(console=terminal, auto_refresh=False, transient=True) as live:
        while True:
            bar = ProgressBar(total, total - results.counts[TODO], width=60)
            live.update(Group(bar, Text("\n" + "\n".join(await lines()))), refresh=True)
            await asyncio.sleep(REDRAW)


def summarize(results: Results, events: Counter[str], stopped: str | None) -> None:
    todo, saved, refused, unknown = (results.counts[s] for s in (TODO, SAVED, REFUSED, UNKNOWN))
    if stopped:
        say(f"Stopped: {results.hide_key(stopped)}")
    say(f"{saved:,} of {sum(results.counts):,} rows saved in {results.path}")
    say(f"This run: {events['admitted']:,} requests, {events['throttled']:,} x 429")
    if results.cut:
        say(f"{results.cut:,} cut short (finish_reason = length): they reached max_tokens.")
    if todo:
        say(f"{todo:,} not sent. Run the same command again to send them.")
    for state, count, advice in (
        (REFUSED, refused, "refused. Run the same command again to retry them:"),
        (
            UNKNOWN,
            unknown,
            "of unknown outcome, perhaps billed. --resend-unknown sends them again:",
        ),
    ):
        if count:
            say(f"{count:,} {advice}")
        for name in results.named[state]:
            say(f"  {name}")
        if more := count - len(results.named[state]):
            say(f'  and {more:,} more, whose lines in the output have an "error"')
