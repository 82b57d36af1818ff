"""The order of a run's steps."""

import asyncio
import json
import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import click

from ... import Session, providers
from .display import summarize, watch
from .embedding import Embedding, is_for_embeddings
from .export import Export, check_fits
from .files import Files
from .flights import Flights, note_event
from .forecast import forecast
from .groups import Grouping, RowGroup, grouped
from .inputs import Calls
from .journal import Journal
from .lines import SAVED, TODO
from .messages import CannotStart, printable, say
from .options import Options
from .packing import Packing
from .recipe import Recipe, RowCall
from .results import Results
from .resume import Resumption
from .sender import RowSender
from .service import open_session
from .table import Table
from .version_1 import Upgrade


async def run_all(given: Options, key: str) -> bool:
    """True if every row that was asked for is saved."""
    events = Counter[str]()
    # asyncio's handler acts only at an await, and checking a large input has none.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    async with open_session(given, key, partial(note_event, events)) as api:
        with ExitStack() as stack:
            run = _Run(given, api, events, stack)
            if given.dry_run or given.output is None:
                run.forecast()
                return True
            return await run.send(run.resume(Files(given.output), key))


class _Run:
    def __init__(
        self, given: Options, api: Session, events: Counter[str], stack: ExitStack
    ) -> None:
        self._given, self._api, self._events, self._stack = given, api, events, stack
        table = None
        if given.prompt is not None:
            table = Table(
                given.prompt, given.id_column, given.header_line, given.skip_empty, given.sheet
            )
        self._recipe = Recipe(
            base_url=str(api.base_url),
            path=given.path,
            model=given.model,
            max_tokens=given.max_tokens,
            rules=api.provider.tokens or providers.Tokens(),
            table=table,
            preset=given.provider,
            system=given.system,
            settings=given.settings,
            is_job=given.poll is not None,
        )
        self._groupings: list[Grouping] = []

    def _read(self, keep_cells: bool = False, upgrade: Upgrade | None = None) -> None:
        given, recipe, table = self._given, self._recipe, self._recipe.table
        if upgrade and table:  # Version 1 sent rows of totals.
            recipe = replace(recipe, table=replace(table, skip_totals=False))
        calls = Calls(recipe, self._api.quote, keep_cells, upgrade.see if upgrade else None)
        self._calls = self._stack.enter_context(closing(calls))
        calls.read(given.source, given.encoding)
        self._last_row = given.last_row(calls.count)
        if given.pack > 1:
            packing = Packing(given.pack, *table.frame) if table else Packing(given.pack)
            if not any(c.body and packing.kind(c.url, json.loads(c.body)) for c in calls):
                raise CannotStart(
                    "--pack needs calls that end in a user's text, and ask for one answer "
                    "with no tools, schema or stop sequence."
                )
            self._groupings.append(packing)
        if not given.poll and any(map(is_for_embeddings, calls.urls())):
            self._groupings.append(Embedding(self._api.provider))

    def _groups(self, calls: Iterable[RowCall]) -> Iterator[RowGroup]:
        return grouped(calls, self._groupings, self._api.quote)

    def forecast(self) -> None:
        self._read()
        groups = self._groups(islice(self._calls, self._last_row))
        forecast(self._api, groups, self._given.concurrency, self._given.poll is not None)

    def resume(self, files: Files, key: str) -> Results:
        given = self._given
        files.check(given.source)
        # No file is made for an input that is refused.
        journal = self._stack.enter_context(Journal.open(files)) if files.journal.exists() else None
        upgrade = None
        if journal and journal.version == 1 and (files.output.exists() or files.record.exists()):
            upgrade = Upgrade(journal, files, self._recipe)
        self._read(files.table is not None, upgrade)
        if files.table:
            check_fits(files.table, self._calls)
        journal = journal or self._stack.enter_context(Journal.open(files))
        if upgrade:
            upgrade.finish(self._calls)
        elif not (journal.version and files.record.exists()):
            with journal.transaction():
                journal.lay_out()
            files.record.touch()
        jobs = self._api.provider.jobs if given.poll else None
        results = Results(files, journal, self._calls.count, key)
        Resumption(results, self._calls, given, jobs).fill()
        return results

    async def send(self, results: Results) -> bool:
        given, api, events, table = self._given, self._api, self._events, results.files.table
        export = Export(table, self._calls, results, given.encoding) if table else None
        flights = Flights(results, events)
        with results.writing():
            display = asyncio.create_task(watch(api, results, events, self._last_row))
            async with export.kept_fresh() if export and results.counts[TODO] else nullcontext():
                await RowSender(api, flights, given).send_all(self._left(results))
            display.cancel()
            await asyncio.wait([display])
            results.leave_jobs()
        try:
            notes = export.write() if export else []
        except OSError as error:
            raise click.ClickException(
                printable(
                    f"Cannot write {table}: {error}. The answers are safe in "
                    f"{results.files.record.name}: run the same command again to write the table."
                )
            ) from error
        finally:
            summarize(results, events, flights.stopped, self._last_row)
        for note in notes:
            say(note)
        return results.states.count(SAVED, 1, self._last_row + 1) == self._last_row

    def _left(self, results: Results) -> Iterator[RowGroup]:
        """Jobs that are running come first, so that their slots are counted."""
        running = {row: RowGroup([job.call]) for row, job in results.jobs.items()}
        calls = islice(self._calls, self._last_row if results.counts[TODO] else 0)
        left = (c for c in calls if results.states[c.row] == TODO and c.row not in running)
        return chain(running.values(), self._groups(left))
