"""A remote job, and what its documents say."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from yarl import URL

from .._core.errors import JobFailed, SluiceError
from ..providers import Jobs
from ..providers._endpoints import field_at


def field(document: Any, path: str) -> str | None:
    """A field as text, or None unless it is a name or a whole number."""
    value = field_at(document, path)
    return str(value) if isinstance(value, str | int) and value != "" else None


def poll_url(template: str, job_id: str) -> URL:
    escaped = (
        quote(job_id, safe="", errors="replace")
        if job_id.strip(".")
        else job_id.replace(".", "%2E")
    )
    parts = (quote(part, safe="/:?&=%@+,;[]") for part in template.split("{id}"))
    return URL(escaped.join(parts), encoded=True)


def is_one_of(status: str, statuses: Iterable[str | int]) -> bool:
    """In any letter case."""
    return status.casefold() in [str(each).casefold() for each in statuses]


class Job:
    """A remote job, from `Session.submit` or `Session.attach`.

    Its session follows it, and frees its slot, whether or not anyone awaits the result. `id` is the
    server's name for it, and `document` is the latest that was seen.
    """

    def __init__(self, id: str, rules: Jobs) -> None:
        self.id = id
        self.document: Any = None
        self._rules = rules
        self._over = asyncio.Event()
        self._error: SluiceError | None = None

    @property
    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._over.is_set()

    async def result(self) -> Any:
        """The final document, or `JobFailed`. Cancelling this ends the wait, not the job."""
        await self._over.wait()
        if self._error:
            raise self._error
        return self.document

    def _see(self, document: Any) -> bool:
        """Take in a document, which may end the job. False if it has no status."""
        status = field(document, self._rules.status_field)
        if status is None or self.done:
            return status is not None
        self.document = document
        if is_one_of(status, self._rules.failed):
            self._fail(f"ended as {status!r}. See the error's `document`.")
        elif not is_one_of(status, self._rules.active):
            self._over.set()
        return True

    def _fail(self, reason: str, status: int | None = None) -> None:
        facts = {"job_id": self.id, "document": self.document, "status": status}
        self._stop(JobFailed(f"Job {self.id!r} {reason}", sent=True, **facts))

    def _stop(self, error: SluiceError) -> None:
        if not self.done:
            self._error = error
            self._over.set()

    def __repr__(self) -> str:
        return f"<Job {self.id!r} {'done' if self.done else 'running'}>"
