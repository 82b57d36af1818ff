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

from ... import Session, SluiceError, Status
from .lines import REFUSED, RUNNING, SAVED, TODO, UNKNOWN
from .messages import duration, say
from .results import Results

REDRAW, PLAIN_LINE = 0.25, 10  # seconds between them
ADVICE = {
    TODO: "not sent. Run the same command again to send them.",
    REFUSED: "refused. Run the same command again to retry them:",
    RUNNING: "started as jobs and not seen to end. Run again with --poll to follow them.",
    UNKNOWN: "of unknown outcome, perhaps billed. --resend-unknown sends them again:",
}


class _Terminal(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, and lose the answers in flight


async def watch(api: Session, results: Results, events: Counter[str], total: int) -> None:
    """Show progress until cancelled: redrawn on a terminal, and as plain lines elsewhere."""
    terminal = _Terminal(stderr=True)
    beyond = results.states.count(TODO, total + 1)  # the rows that --limit leaves out
    started, at_start = time.monotonic(), results.counts[TODO] - beyond

    async def lines() -> list[str]:
        status = Status("", ())
        with suppress(SluiceError):  # If the store is down, the calls report it.
            status = await api.status()
        left, elapsed = results.counts[TODO] - beyond, time.monotonic() - started
        # A window's calls leave in a burst at its start, so one that is full counts whole.
        per = max((limit.per for limit in status.limits if limit.waiting), default=0)
        span = math.ceil(elapsed / per) * per if per else elapsed
        eta = duration(span * left / (at_start - left)) if left < at_start else "unknown"
        failed = results.counts[REFUSED] + results.counts[UNKNOWN]
        rows = f"{total - left:,} of {total:,} rows, {failed:,} failed"
        limits = map(str.strip, str(status).splitlines()[1:])
        return [f"{rows}, {events['throttled']:,} x 429, time left {eta}", *limits]

    while not terminal.is_interactive:
        await asyncio.sleep(PLAIN_LINE)
        say(" | ".join(await lines()))
    with suppress(OSError), Live(console=terminal, auto_refresh=False, transient=True) as live:
        while True:
            bar = ProgressBar(total, total - results.counts[TODO] + beyond, width=60)
            live.update(Group(bar, Text("\n" + "\n".join(await lines()))), refresh=True)
            await asyncio.sleep(REDRAW)


def summarize(results: Results, events: Counter[str], stopped: str | None, last_row: int) -> None:
    if stopped:
        say(f"Stopped: {results.redactor.text(stopped)}")
    say(
        f"{results.counts[SAVED]:,} of {sum(results.counts):,} rows saved in {results.files.output}"
    )
    say(f"This run: {events['admitted']:,} requests, {events['throttled']:,} x 429")
    if events["asked again"]:
        say(
            f"{events['asked again']:,} rows got no answer in their group and were asked again, "
            f"{events['asked alone']:,} of them alone."
        )
    if results.cut:
        say(
            f"{results.cut:,} cut short (finish_reason = length): they reached max_tokens. "
            "Raise it to ask only these again."
        )
    if beyond := results.states.count(TODO, last_row + 1):
        say(f"{beyond:,} left out by --limit. Run the command without it to send them.")
    for state, advice in ADVICE.items():
        count, named = results.counts[state], results.named.get(state, [])
        count -= beyond if state == TODO else 0
        if count:
            say(f"{count:,} {advice}")
        for name in named:
            say(f"  {name}")
        if named and count > len(named):
            say(f'  and {count - len(named):,} more, whose lines in the output have an "error"')
