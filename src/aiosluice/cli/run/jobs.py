"""Telling a job from an answer."""

from typing import Any

from ..._jobs.job import field
from ...providers import Jobs, Provider

# Any other status ends a job, and a file of unfinished documents is of no use. So `run` adds the
# usual words for an active job to the preset's.
ACTIVE = (
    *("pending", "processing", "queued", "in_queue", "waiting", "submitted", "accepted"),
    *("validating", "starting", "started", "running", "in_progress", "finalizing"),
)


def job_slots(provider: Provider) -> float | None:
    return next((limit.limit for limit in provider.limits if limit.unit == "jobs"), None)


def active_job(document: Any, rules: Jobs) -> str | None:
    """The id of the job that a document shows to be active."""
    status = field(document, rules.status_field)
    is_active = status and status.casefold() in (str(word).casefold() for word in rules.active)
    return field(document, rules.id_field) if is_active else None
