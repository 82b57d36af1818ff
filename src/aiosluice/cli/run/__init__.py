"""`aiosluice run`: its options."""

import asyncio
import gc
import json
import os
import sqlite3
from pathlib import Path
from typing import Any

import click
from click import option

from ... import SluiceError
from ...bulk import CONCURRENCY
from .messages import printable
from .options import Options
from .recipe import compact
from .steps import run_all

PRESETS = (
    *("userbot", "userbot-platform", "samsa", "backresto"),
    *("openai", "azure-openai", "anthropic", "gemini", "groq", "openrouter", "github"),
)
COUNT, SECONDS = click.IntRange(1), click.FloatRange(0, min_open=True)
FILE = click.Path(dir_okay=False, path_type=Path)


def _settings(context: click.Context, _: object, given: tuple[str, ...]) -> list[tuple[str, Any]]:
    settings = []
    for setting in given:
        name, equals, text = setting.partition("=")
        if not (equals and all(name.strip().split("."))):
            raise click.BadParameter(f"{printable(setting)} is not NAME=VALUE.")
        try:
            compact(value := json.loads(text))
        except (ValueError, RecursionError) as error:
            raise click.BadParameter(
                f"the value in {printable(setting)} is not JSON. Write 0.5, true or [1, 2], "
                f"and text in quotes, as in --set '{printable(name)}=\"low\"'."
            ) from error
        settings.append((name.strip(), value))
    return settings


@click.command()
@click.argument("source", metavar="INPUT", type=FILE)
@option("-o", "--output", type=FILE, help="A table (.xlsx, .csv, .tsv), or else JSON Lines.")
@option("--base-url", metavar="URL", help="The only place the key goes.  [default: the preset's]")
@option("--provider", type=click.Choice(PRESETS), help="Or give limits, or let headers tell them.")
@option("--requests", type=COUNT, help="Requests in a window.")
@option("--tokens", type=COUNT, help="Tokens in a window.")
@option("--per", type=SECONDS, help="Seconds in a window.  [default: 60, or the preset's]")
@option("--path", help="For rows with no url.  [default for a table: the chat path]")
@option("--model", help="For rows that set none.")
@option("--max-tokens", type=COUNT, help="For rows that set none.")
@option("--fit-max-tokens", is_flag=True, help="Learn max_tokens from the answers (userbot).")
@option("--system", metavar="TEXT", help="Instructions for every call.")
@option(
    "--set",
    "settings",
    metavar="NAME=JSON",
    multiple=True,
    callback=_settings,
    help="A field for every call, as in temperature=0. Repeatable.",
)
@option(
    "--pack", type=COUNT, default=1, metavar="N", help="Ask N rows in a call. May change answers."
)
@option("--limit", type=click.IntRange(0), metavar="N", help="Send only the first N rows.")
@option("--prompt", help="Read INPUT as a table, and send this with each {column} filled in.")
@option("--sheet", metavar="NAME", help="Of a workbook.  [default: the one with the columns]")
@option("--id-column", help="Column of unique ids.  [default: custom_id, or else row-N]")
@option("--header-line", type=COUNT, help="Line of the header.  [default: found by the names]")
@option("--skip-empty", is_flag=True, help="Leave out rows with nothing for the prompt.")
@option("--encoding", default="utf-8", show_default=True, help="Of INPUT.")
@option("--poll", metavar="PATH", help="Each row is a job, followed here, as in '/v1/jobs/{id}'.")
@option("--no-poll", is_flag=True, help="Save a reply even if it is a job that has only begun.")
@option("--jobs", type=COUNT, help="Jobs at once.  [default: the preset's, or --concurrency]")
@option("--id-field", metavar="NAME", help="Of a job's document.  [default: id]")
@option("--status-field", metavar="NAME", help="Of a job's document.  [default: status]")
@option("--active", metavar="STATUS", multiple=True, help="Another status of an unfinished job.")
@option("--concurrency", type=COUNT, default=CONCURRENCY, show_default=True, help="Calls at once.")
@option("--timeout", type=SECONDS, help="Seconds for one attempt, not counting its wait in line.")
@option("--store", metavar="URL", help="Share the budget: sqlite:///FILE or redis://HOST.")
@option("--background", is_flag=True, help="Leave headroom for the store's other users.")
@option("--auth-header", metavar="NAME", help="Send the bare key in this header.")
@option("--resend-unknown", is_flag=True, help="Also send rows that may have been billed already.")
@option("--ask-again", is_flag=True, help="Accept a change that asks many saved rows again.")
@option("--dry-run", is_flag=True, help="Check INPUT and forecast the run; send nothing.")
def run(**options: Any) -> None:
    """Send a file of calls within the limits, and save each answer.

    INPUT is a table (.xlsx or CSV, with --prompt), or JSON Lines or a JSON array (OpenAI's or
    Anthropic's batch rows, or bare bodies with --path). The key comes from AIOSLUICE_API_KEY.
    Run the command again to resume: only new and changed rows are sent.

    Exit status: 0 when every row is saved, 1 while any is not, 2 if the run could not start.
    """
    given = Options(**options)
    if given.output is None and not given.dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    if given.poll is not None and (given.no_poll or given.pack > 1):
        raise click.UsageError("--poll cannot be used with --no-poll or --pack.")
    if given.jobs and given.poll is None:
        raise click.UsageError("--jobs needs --poll.")
    key = os.environ.get("AIOSLUICE_API_KEY", "").strip()
    gc.set_threshold(50_000)  # By default it rescans the calls in flight over and over.
    try:
        finished = asyncio.run(run_all(given, key))
    except (OSError, sqlite3.Error, SluiceError) as error:
        raise click.ClickException(printable(str(error))) from error
    raise SystemExit(0 if finished else 1)
