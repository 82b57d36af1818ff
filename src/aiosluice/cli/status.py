"""`aiosluice status`: the budgets in a shared store."""

from __future__ import annotations

import asyncio

import click

from .._limiter import survey
from ..errors import StoreUnavailable
from ..stores import SharedStore, open_store
from ..stores.sqlite import SQLiteStore


@click.command()
@click.option(
    "--store", "url", required=True, envvar="AIOSLUICE_STORE", help="sqlite:///FILE or redis://HOST"
)
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
def status(url: str, watch: bool) -> None:
    """Show each budget in a shared store, and how much of it is used."""
    try:
        store = open_store(url)
        assert isinstance(store, SharedStore)
        if isinstance(store, SQLiteStore) and not store.path.is_file():
            raise ValueError(f"there is no file {store.path}")
        asyncio.run(_show(store, watch))
    except (ValueError, ImportError, StoreUnavailable) as error:
        raise click.ClickException(error.args[0]) from None
    except KeyboardInterrupt:
        pass


async def _show(store: SharedStore, watch: bool) -> None:
    while True:
        text = "\n".join(map(str, await survey(store))) or "No budget is in use."
        if not watch:
            return click.echo(text)
        click.clear()
        click.echo(f"{text}\n")
        await asyncio.sleep(1)
