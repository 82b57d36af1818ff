"""`aiosluice run`: its options, and the order of its steps."""

import asyncio
import gc
import inspect
import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp
import click
from click import option

from ... import Rate, Session, SluiceError, providers
from ...bulk import CONCURRENCY
from .display import summarize, watch
from .forecast import forecast
from .inputs import Calls, Recipe
from .messages import Refusal, printable, say
from .results import SAVED, Results
from .sender import RowSender, note_event
from .table import Table

PRESETS = (
    *("userbot", "userbot-platform", "samsa", "backresto"),
    *("openai", "azure-openai", "anthropic", "gemini", "groq", "openrouter", "github"),
)
COUNT, SECONDS = click.IntRange(1), click.FloatRange(0, min_open=True)
FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="INPUT", type=FILE)
@option("-o", "--output", type=FILE, help="JSON Lines file for the results.")
@option("--base-url", metavar="URL", help="The only place the key goes.  [default: the preset's]")
@option("--provider", type=click.Choice(PRESETS), help="Or give limits, or let headers tell them.")
@option("--requests", type=COUNT, help="Requests in a window.")
@option("--tokens", type=COUNT, help="Tokens in a window.")
@option("--per", type=SECONDS, help="Seconds in a window.  [default: 60, or the preset's]")
@option("--path", help="For rows with no url.  [default for CSV: the chat path]")
@option("--model", help="For rows that set none.")
@option("--max-tokens", type=COUNT, help="For rows that set none.")
@option("--fit-max-tokens", is_flag=True, help="Learn max_tokens from the answers (userbot).")
@option("--prompt", help="Read INPUT as CSV, and send this with each {column} filled in.")
@option("--id-column", help="CSV column of unique ids.  [default: custom_id, or else row-N]")
@option("--header-line", type=COUNT, help="Line of the CSV header.  [default: found by the names]")
@option("--skip-empty", is_flag=True, help="Leave out CSV rows with nothing for the prompt.")
@option("--encoding", default="utf-8", show_default=True, help="Of INPUT.")
@option("--concurrency", type=COUNT, default=CONCURRENCY, show_default=True, help="Rows at once.")
@option("--timeout", type=SECONDS, help="Seconds for one attempt, not counting its wait in line.")
@option("--store", metavar="URL", help="Share the budget: sqlite:///FILE or redis://HOST.")
@option("--background", is_flag=True, help="Leave headroom for the store's other users.")
@option("--auth-header", metavar="NAME", help="Send the bare key in this header.")
@option("--resend-unknown", is_flag=True, help="Also send rows that may have been billed already.")
@option("--dry-run", is_flag=True, help="Check INPUT and forecast the run; send nothing.")
def run(**options: Any) -> None:
    """Send a file of calls within the limits, and save each answer.

    INPUT is JSON Lines (OpenAI's batch format, or bare bodies with --path) or CSV (with --prompt).
    The key comes from AIOSLUICE_API_KEY. Run the same command again to resume.

    Exit status: 0 when every row is saved, 1 while any is not, 2 if the run could not start.
    """
    given = SimpleNamespace(**options)
    if given.output is None and not given.dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    key = os.environ.get("AIOSLUICE_API_KEY", "").strip()
    gc.set_threshold(50_000)  # By default it rescans the calls in flight over and over.
    try:
        finished = asyncio.run(_run(given, key))
    except (OSError, sqlite3.Error, SluiceError) as error:
        raise click.ClickException(printable(str(error))) from error
    raise SystemExit(0 if finished else 1)


async def _run(given: SimpleNamespace, key: str) -> bool:
    events = Counter[str]()
    hook = partial(note_event, events)
    # asyncio's handler acts only at an await, and checking a large input has none.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings: dict[str, Any] = {"api_key": key or None, "store": given.store, "on_event": hook}
    if given.timeout:
        settings["timeout"] = aiohttp.ClientTimeout(given.timeout)
    if given.provider == "anthropic":
        settings["headers"] = {"anthropic-version": "2023-06-01"}
    try:
        provider = _provider(given)
        api = Session(provider, _base_url(given, provider), **settings)
    except (ValueError, ImportError) as error:
        raise Refusal(str(error)) from error
    async with api:
        recipe = _recipe(given, api)
        with closing(Calls(given.source, given.encoding, recipe, api.quote)) as calls:
            if given.dry_run:
                forecast(api, calls, given.concurrency)
                return True
            with Results.open(given.output, calls, key, given.resend_unknown) as results:
                sender = RowSender(api, results, events, given.background)
                display = asyncio.create_task(watch(api, results, events))
                await sender.send_all(calls, given.concurrency)
                display.cancel()
                await asyncio.wait([display])
                summarize(results, events, sender.stopped)
                return results.counts[SAVED] == calls.count


def _provider(given: SimpleNamespace) -> providers.Provider:
    names = "requests", "tokens", "per", "fit_max_tokens"
    settings = {name: value for name in names if (value := getattr(given, name))}
    make = getattr(providers, given.provider.replace("-", "_")) if given.provider else _any_api
    for name in settings.keys() - inspect.signature(make).parameters.keys():
        where = f"--provider {given.provider}" if given.provider else "an API with no --provider"
        raise Refusal(f"--{name.replace('_', '-')} does not apply to {where}.")
    provider: providers.Provider = make(**settings)
    auth = providers.Auth(given.auth_header, "") if given.auth_header else provider.auth
    # Whether a call that may have been billed is sent again is for the user to say.
    return replace(provider, auth=auth, resend=False)


def _base_url(given: SimpleNamespace, provider: providers.Provider) -> str:
    if given.base_url is not None:
        return str(given.base_url)
    if provider.base_url is None:
        why = f" The preset {given.provider} has none of its own." if given.provider else ""
        raise click.UsageError(f"Missing option '--base-url'.{why}")
    say(f"Base URL: {provider.base_url}")
    return provider.base_url


def _any_api(requests: int = 0, tokens: int = 0, per: float = 60) -> providers.Provider:
    limits = [Rate(n, per, unit) for unit, n in (("requests", requests), ("tokens", tokens)) if n]
    return providers.Provider("api", *limits, tokens=providers.Tokens() if tokens else None)


def _recipe(given: SimpleNamespace, api: Session) -> Recipe:
    table = None
    if given.prompt is not None:
        table = Table(given.prompt, given.id_column, given.header_line, given.skip_empty)
    rules = api.provider.tokens or providers.Tokens()
    base_url = str(api.base_url)
    return Recipe(base_url, given.path, given.model, given.max_tokens, rules, table, given.provider)
