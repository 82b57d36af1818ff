"""`aiosluice demo`: one workload against the Userbot simulator, without the gate and with it."""

import click


@click.command()
def demo() -> None:
    """Compare plain retries with the gate, offline."""
