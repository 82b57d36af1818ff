"""Telling a job from an answer."""

from typing import Any

from ..._jobs.job import field, is_one_of
from ...providers import Jobs, Provider
from .replies import RawReply

# Any other status ends a job, and a file of unfinished documents is of no use. So `run` adds the
# usual words for an active job to the preset's. An order or a payment may have the second kind too.
ONLY_OF_JOBS = ("queued", "in_queue", "starting", "running", "in_progress")
ACTIVE = (
    *ONLY_OF_JOBS,
    *("pending", "processing", "waiting", "submitted", "accepted"),
    *("validating", "started", "finalizing"),
)


def job_slots(provider: Provider) -> float | None:
    return next((limit.limit for limit in provider.limits if limit.unit == "jobs"), None)


def active_job(document: Any, rules: Jobs) -> str | None:
    """The id of the job that a document shows to be active."""
    status = field(document, rules.status_field)
    is_active = status and is_one_of(status, rules.active)
    return field(document, rules.id_field) if is_active else None


def plain_job(reply: RawReply, provider: Provider) -> str | None:
    """The id of the job that a reply to a POST has plainly only begun."""
    rules = provider.jobs
    if job_id := active_job(reply.document, rules):
        only_of_jobs = is_one_of(field(reply.document, rules.status_field) or "", ONLY_OF_JOBS)
        if reply.status == 202 or job_slots(provider) is not None or only_of_jobs:
            return job_id
    return None
