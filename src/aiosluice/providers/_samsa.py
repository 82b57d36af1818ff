"""Samsa."""

from __future__ import annotations

from typing import Unpack

from .._core.limits import Slots
from ._base import Auth, JobOptions, Jobs, Provider, Retry, published
from ._replies import Reply, Verdict, judge


def _judge(reply: Reply) -> Verdict:
    crowded = reply.status == 429 and reply.error.get("code") == "too_many_active_jobs"
    return "crowded" if crowded else judge(reply)


def samsa(
    requests: float | None = None,
    jobs: float | None = None,
    per: float = 60,
    *,
    auth: Auth = Auth(),
    **job_options: Unpack[JobOptions],
) -> Provider:
    """60 requests a minute for each key, polls included, and 5 active jobs an organisation.

    `job_options` are the fields of `Jobs`.
    """
    return Provider(
        "samsa",
        published(requests, 60, per, "requests", "key"),
        Slots(5 if jobs is None else jobs, "jobs"),
        auth=auth,
        jobs=Jobs(**job_options),
        retry=Retry(),  # as the vendor advises
        window=per,
        judge=_judge,
    )
