"""What the user gave on the command line. `run`'s help says what each means."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    # The files
    source: Path
    output: Path | None
    encoding: str
    # The service
    base_url: str | None
    provider: str | None
    requests: int | None
    tokens: int | None
    per: float | None
    store: str | None
    auth_header: str | None
    # Each call
    path: str | None
    model: str | None
    max_tokens: int | None
    fit_max_tokens: bool
    system: str | None
    settings: Sequence[tuple[str, Any]]
    # A table
    prompt: str | None
    sheet: str | None
    id_column: str | None
    header_line: int | None
    skip_empty: bool
    # Jobs
    poll: str | None
    no_poll: bool
    jobs: int | None
    id_field: str | None
    status_field: str | None
    active: Sequence[str]
    # What is sent, and how
    limit: int | None
    resend_unknown: bool
    ask_again: bool
    dry_run: bool
    pack: int
    concurrency: int
    timeout: float | None
    background: bool

    def last_row(self, rows: int) -> int:
        """The last of so many rows that may be sent."""
        return rows if self.limit is None else min(self.limit, rows)
