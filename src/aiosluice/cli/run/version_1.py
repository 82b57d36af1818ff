"""Taking over an output and a journal that release 0.1.0 wrote.

Its journal has `run (fingerprint, last)` and `sent (row)`. The fingerprint is one digest of all the
calls, so only the input that produced it can tell which call each line answers.
"""

import hashlib
from typing import Any

from .files import Files
from .inputs import Calls
from .journal import Journal
from .messages import CannotStart
from .recipe import Draft, Recipe, compact, is_openai_row

_CEILINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Upgrade:
    """Builds each row's call as version 1 did, until the digest of those so far is the old one."""

    def __init__(self, journal: Journal, files: Files, recipe: Recipe) -> None:
        self._journal, self._files, self._recipe = journal, files, recipe
        self._fingerprint, self._last = journal.db.execute("SELECT * FROM run").fetchone()
        self._digest, self._seen = hashlib.sha256(), 0
        self._rows = 0  # that the old input had

    def see(self, draft: Draft, value: Any) -> None:
        """`value` is the JSON row that the draft came from, or None for a table's row."""
        if self._rows:
            return
        self._seen += 1
        body = draft.body
        if value is not None and not is_openai_row(value):
            body = {name: field for name, field in value.items() if name != "custom_id"}
        custom_id = f"row-{self._seen}" if draft.custom_id is None else str(draft.custom_id)
        data = None if body is None else compact(self._filled(dict(body), draft.url)).encode()
        self._digest.update(ascii((custom_id, draft.method, draft.url, data)).encode())
        if self._digest.hexdigest()[:16] == self._fingerprint:
            self._rows = self._seen

    def _filled(self, body: dict[str, Any], url: str) -> dict[str, Any]:
        recipe = self._recipe
        if recipe.model:
            body.setdefault("model", recipe.model)
        if recipe.max_tokens and all(body.get(field) is None for field in _CEILINGS):
            field = "max_completion_tokens" if recipe.preset == "openai" else "max_tokens"
            body["max_output_tokens" if url.endswith("/responses") else field] = recipe.max_tokens
        return body

    def finish(self, calls: Calls) -> None:
        """Change the journal in one transaction. The lines stay as they are."""
        files, db, run = self._files, self._journal.db, self._fingerprint
        if not self._rows or self._recipe.system is not None or self._recipe.settings:
            raise CannotStart(
                f"{files.output} is from release 0.1.0, and the input or options have changed.",
                "Run the earlier command on the earlier input once, adding --limit 0 to send "
                "nothing. After that, changes cost only the rows that they touch.",
                "Or choose another --output, and pay for every row again.",
            )
        if files.table and files.output.exists():  # Version 1 wrote JSON Lines under any name.
            if files.record.exists():
                raise CannotStart(
                    f"{files.record} is in the way of {files.output}'s answers. Move it."
                )
            files.output.rename(files.record)
        sent = bytearray(self._rows + 1)
        for (row,) in db.execute("SELECT row FROM sent"):
            sent[row] = True
        with self._journal.transaction():
            self._journal.lay_out(run, self._last)
            db.executemany(
                "INSERT INTO version_1 VALUES (?, ?, ?, ?)",
                ((c.row, run, c.digest, c.max_tokens) for c in calls if c.row <= self._rows),
            )
            db.executemany(
                "INSERT INTO sent VALUES (?, ?, ?, NULL)",
                (
                    (call.row, f"aiosluice-v1-{run}-{call.row}", call.custom_id)
                    for call in calls
                    if call.row <= self._rows and sent[call.row]
                ),
            )
