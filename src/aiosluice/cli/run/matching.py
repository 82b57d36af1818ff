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


_SERVES = f"""(l.reach = {WHOLE} OR l.reach = c.max_tokens
    OR (c.max_tokens > 0 AND l.reach > c.max_tokens))"""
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

    def match(self) -> None:
        # An answer that came back from the earlier ones is in both files, and counts once.
        self._db.executescript(f"""
            INSERT OR IGNORE INTO matches
            SELECT c.row, l.rowid FROM lines l CROSS JOIN calls c USING (custom_id, digest)
            WHERE NOT l.is_earlier AND l.state != {REFUSED} AND {_SERVES};

            CREATE TABLE spare AS
            SELECT l.rowid AS line, digest, reach, row_number() OVER (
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
            ) c CROSS JOIN spare l USING (digest, place) WHERE {_SERVES}""")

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

    def count_paid(self) -> int:
        return self._count(f"lines WHERE NOT is_earlier AND state != {REFUSED}")

    def count_unmatched(self) -> tuple[int, int]:
        """The record's paid lines that have no row, and how many of those are merely cut short."""
        lines = f"lines l WHERE NOT is_earlier AND {_UNMATCHED}"
        asked = "SELECT digest FROM calls WHERE row NOT IN (SELECT row FROM matches)"
        return self._count(lines), self._count(f"{lines} AND is_cut AND digest IN ({asked})")

    def count_new_rows(self) -> int:
        return self._count("calls") - self._count("matches")

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])
