"""`aiosluice simulate`: serve one of the simulators until interrupted."""

import asyncio
import inspect
import os
import signal
from contextlib import AsyncExitStack, suppress
from typing import Any

import click

from ..testing import BackResto, Samsa, Simulator, Userbot, UserbotPlatform

SIMULATORS: dict[str, type[Simulator]] = {
    "userbot": Userbot,
    "userbot-platform": UserbotPlatform,
    "samsa": Samsa,
    "backresto": BackResto,
}


@click.command()
@click.argument("name", type=click.Choice(list(SIMULATORS)))
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 for any."
)
@click.option("--per", type=float, default=60, show_default=True, help="Seconds in a window.")
@click.option("--requests", type=int, help="Requests in a window.")
@click.option("--tokens", type=int, help="Tokens in a window (userbot).")
@click.option("--jobs", type=int, help="Jobs active at once (samsa).")
@click.option("--latency", type=float, default=0, help="Seconds of delay each way.")
def simulate(name: str, port: int, latency: float, **limits: Any) -> None:
    """Serve a simulator of a service on 127.0.0.1.

    Prints its URL, and a tally of replies when stopped with Ctrl-C. Limits default to the
    vendor's published ones, and any API key is accepted.
    """
    limits = {option: value for option, value in limits.items() if value is not None}
    for option in limits:
        if option not in inspect.signature(SIMULATORS[name]).parameters:
            raise click.UsageError(f"--{option} does not apply to {name}: it has no such limit.")
    try:
        server = SIMULATORS[name](port=port, latency=latency, **limits)
    except ValueError as error:
        raise click.UsageError(f"--{error}.") from error
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(server, port))
    counts = "".join(f", {n:,} x {status}" for status, n in sorted(server.statuses.items()))
    click.echo(f"Replies: {server.statuses.total():,} in all{counts}")


async def serve(server: Simulator, port: int) -> None:
    stop = asyncio.Event()
    with suppress(NotImplementedError):  # On Windows, Ctrl-C comes as KeyboardInterrupt.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(server)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise click.ClickException(
                f"Cannot listen on port {port}: {reason}. Choose another --port, or 0 for any."
            ) from error
        click.echo(server.url)
        await stop.wait()
