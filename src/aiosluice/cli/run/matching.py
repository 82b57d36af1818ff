"""Which stored line belongs to which row of today's input.

A line belongs to a row that makes the same call. Rows with equal calls each have a line of their
own: first the one with their id, and then any that is left. The work is done in the temporary
database that holds the calls, so that memory stays flat.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .lines import REFUSED

WHOLE = 10**16  # the reach of a line that a higher ceiling would not improve


class Stored(NamedTuple):
    """A line of the record, or of the file of earlier answers."""

    is_earlier: bool
    offset: int
    id: str
    digest: str
    reach: int  # WHOLE, or the ceiling that cut the answer or may have; 0 if it had none
    is_cut: bool
    state: int
    custom_id: str
    metadata: str | None
    job_id: str | None


class Match(NamedTuple):
    row: int
    is_earlier: bool
    offset: int
    id: str
    is_cut: bool
    state: int
    job_id: str | None
    is_relabelled: bool  # the row now has another id or tag


class Changes(NamedTuple):
    """What today's input does to the record's lines."""

    paid: int  # all that were not refused
    cut: int  # of those, cut short by a lower ceiling than their row now has
    outdated: int  # of the others, those whose call no row makes
    asked_again: int  # of the outdated, those whose row was changed and not removed


_UNMATCHED = f"l.state != {REFUSED} AND l.rowid NOT IN (SELECT line FROM matches)"


class Matching:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.executescript("""
            CREATE TABLE lines (
                is_earlier, offset, id TEXT, digest TEXT, reach INTEGER, is_cut, state,
                custom_id TEXT, metadata TEXT, job_id);
            CREATE TABLE matches (row INTEGER PRIMARY KEY, line INTEGER UNIQUE)""")

    def add(self, lines: Iterable[Stored]) -> None:
        self._db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", lines)

    def match(self, last_row: int) -> None:
        """A row after `last_row` will not be asked in this run, so it keeps a cut answer."""
        serves = f"""(l.reach = {WHOLE} OR l.reach = c.max_tokens
            OR (c.max_tokens > 0 AND l.reach > c.max_tokens)
            OR (l.is_cut AND c.row > {last_row}))"""
        # An answer that came back from the earlier ones is in both files, and counts once.
        self._db.executescript(f"""
            INSERT OR IGNORE INTO matches
            SELECT c.row, l.rowid FROM lines l CROSS JOIN calls c USING (custom_id, digest)
            WHERE NOT l.is_earlier AND l.state != {REFUSED} AND {serves};

            CREATE TABLE spare AS
            SELECT l.rowid AS line, digest, reach, is_cut, row_number() OVER (
                PARTITION BY digest
                ORDER BY reach DESC, state, is_earlier, length(custom_id), custom_id
            ) AS place
            FROM lines l WHERE {_UNMATCHED}
                AND NOT (is_earlier AND id IN (SELECT id FROM lines WHERE NOT is_earlier));
            CREATE INDEX spare_by_place ON spare (digest, place);

            INSERT INTO matches
            SELECT c.row, l.line FROM (
                SELECT row, digest, max_tokens, row_number() OVER (
                    PARTITION BY digest ORDER BY max_tokens > 0, max_tokens DESC, row
                ) AS place
                FROM calls
                WHERE row NOT IN (SELECT row FROM matches) AND digest IN (SELECT digest FROM spare)
            ) c CROSS JOIN spare l USING (digest, place) WHERE {serves}""")

    def matches(self) -> Iterator[Match]:
        """In the order of the lines."""
        return map(
            Match._make,
            self._db.execute("""
                SELECT c.row, is_earlier, offset, id, is_cut, state, job_id,
                    c.custom_id != l.custom_id OR c.metadata IS NOT l.metadata
                FROM lines l CROSS JOIN matches m ON m.line = l.rowid CROSS JOIN calls c USING (row)
                ORDER BY l.rowid"""),
        )

    def displaced(self) -> Iterator[int]:
        """The offsets of the record's paid lines that have no row, and no copy kept aside."""
        query = f"""SELECT offset FROM lines l WHERE NOT is_earlier AND {_UNMATCHED}
            AND id NOT IN (SELECT id FROM lines WHERE is_earlier)"""
        return (offset for (offset,) in self._db.execute(query))

    def count_lines(self) -> int:
        return self._count("lines WHERE NOT is_earlier")

    def changes(self) -> Changes:
        """An edited row is known by its id. If ids are only places, any new row may be one."""
        paid = self._count(f"lines WHERE NOT is_earlier AND state != {REFUSED}")
        lines = f"lines l WHERE NOT is_earlier AND {_UNMATCHED}"
        new_rows = "calls WHERE row NOT IN (SELECT row FROM matches)"
        if not (unmatched := self._count(lines)):
            return Changes(paid, cut=0, outdated=0, asked_again=0)
        is_cut = f"is_cut AND digest IN (SELECT digest FROM {new_rows})"
        cut = self._count(f"{lines} AND {is_cut}")
        edited = outdated = unmatched - cut
        if unmatched < paid:  # Otherwise the ids may have changed with everything else.
            edited = self._count(f"""{lines} AND NOT ({is_cut}) AND (
                custom_id GLOB 'row-[1-9]*' OR custom_id IN (SELECT custom_id FROM {new_rows}))""")
        return Changes(paid, cut, outdated, min(edited, self._count(new_rows) - cut))

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])
