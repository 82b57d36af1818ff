"""A reply that reports a failure, and what it means at most HTTP APIs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ._headers import Headers

Verdict = Literal[
    "answer",  # hand it to the caller
    "throttled",  # refused for its rate: pause the budget, then send again
    "crowded",  # refused for want of a job slot: pause submits, then send again
    "unavailable",  # not acted on: send again
    "failed",  # may have been acted on: send again only if that is safe
    "spent",  # out of credit: QuotaExhausted
    "oversized",  # larger than the whole budget: NeverFits
]

OVERLOADED = 529  # at the vendors that use it, it means that no work was done
_RATE_PROBLEMS = ("rate-limit-exceeded", "quota-exceeded", "abnormal-usage-detected")
_DELAY = re.compile(r"([0-9]{1,7})(\.[0-9]{1,9})?s")
_SIZES = re.compile(r"Limit:? ([1-9][0-9]{0,14}), Requested:? ([0-9]{1,15})")
_TOO_LONG = re.compile(
    "context_length_exceeded|maximum context length|prompt is too long"
    "|exceeds the maximum number of tokens"
)


class Ruling(NamedTuple):
    """A verdict with the seconds to wait before the next attempt, which a `judge` may return.

    With `doubles`, the wait is doubled for each earlier failure of the same call.
    """

    verdict: Verdict
    wait: float | None = None
    doubles: bool = False


class Reply(NamedTuple):
    """A reply with a status of 400 or more, or a failure inside a 200 that stands for one."""

    status: int
    headers: Headers
    body: Mapping[str, Any]  # empty unless it is a JSON object, or an array that begins with one

    @property
    def error(self) -> Mapping[str, Any]:
        """The body's `error` object, or else the body."""
        error = self.body.get("error")
        return error if isinstance(error, dict) else self.body

    @property
    def message(self) -> str:
        """The error's `message`, or an empty string."""
        message = self.error.get("message")
        return message if isinstance(message, str) else ""

    @property
    def problem(self) -> str:
        """The last word of an RFC 9457 problem type, which may be a relative URI."""
        kind = self.body.get("type")
        return (
            kind.rstrip("/").replace("#", "/").rpartition("/")[2] if isinstance(kind, str) else ""
        )


def judge(reply: Reply) -> Verdict:
    """What a reply means at most HTTP APIs."""
    if reply.status in (402, 507) and reply.problem.endswith("quota-exceeded"):
        return "answer"  # a quota of money or of storage, which no wait restores
    if reply.status == 429 and _names_daily_quota(reply):
        return "spent"
    if reply.status == 429 or (reply.status != 401 and reply.problem in _RATE_PROBLEMS):
        return "throttled"
    if reply.status == 403 and (
        "retry-after" in reply.headers or reply.headers.get("x-ratelimit-remaining") == "0"
    ):
        return "throttled"
    if reply.status in (408, 503):
        return "unavailable"
    return "failed" if may_have_run(reply.status) else "answer"


def may_have_taken_effect(status: int) -> bool:
    """A 307 or a 308 asks for the request to be made elsewhere, and a 4xx refuses it."""
    return status < 307 or may_have_run(status)


def may_have_run(status: int) -> bool:
    """Three of the 5xx statuses say that no work was done. Any other may come after the work."""
    return status >= 500 and status not in (501, 503, 505)


def objects_in(value: Any) -> list[dict[str, Any]]:
    """The objects of a JSON array. Any other value has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def retry_delay(reply: Reply) -> float | None:
    """The wait in a `google.rpc.RetryInfo`. Whole seconds may be rounded down, so get one more."""
    for detail in _details(reply, "google.rpc.RetryInfo"):
        if delay := _DELAY.fullmatch(str(detail.get("retryDelay"))):
            return int(delay[1]) + float(delay[2] or 1)
    return None


def stated_sizes(reply: Reply) -> tuple[float, float] | None:
    """The limit and the call's size, as OpenAI and Groq word them when a call is too large."""
    sizes = _SIZES.search(reply.message)
    return (float(sizes[1]), float(sizes[2])) if sizes else None


def is_too_large(reply: Reply) -> bool:
    """Whether the request is over the server's size, or over its model's context window."""
    said = f"{reply.error.get('code')} {reply.message}"
    return reply.status == 413 or (reply.status == 400 and bool(_TOO_LONG.search(said)))


def _names_daily_quota(reply: Reply) -> bool:
    return any(
        "PerDay" in str(violation.get("quotaId"))
        for detail in _details(reply, "google.rpc.QuotaFailure")
        for violation in objects_in(detail.get("violations"))
    )


def _details(reply: Reply, kind: str) -> list[dict[str, Any]]:
    details = objects_in(reply.error.get("details"))
    return [detail for detail in details if str(detail.get("@type")).endswith(kind)]
