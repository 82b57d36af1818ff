"""Groq."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from .._core.feedback import Reading
from .._core.limits import Rate
from .._limiter import LONGEST_PAUSE
from ._base import Auth, Provider, Tokens, published
from ._endpoints import field_at, model_calls_only, whole_number
from ._headers import Headers, number, read_budget
from ._hidden import ErrorsIn200
from ._openai import NEWER_CEILINGS_FIRST, judge_as_sdk
from ._replies import Reply, Verdict
from ._usage import Usage

_DAY = 86_400
_NO_FLEX_CAPACITY = 498


def _judge(reply: Reply) -> Verdict:
    if reply.error.get("code") == "blocked_api_access":
        return "spent"
    if reply.status in (413, 429) and reply.message.startswith("Request too large"):
        return "oversized"
    # A daily limit comes back little by little, so a short wait for it is worth making.
    wait = number(reply.headers.get("retry-after")) or inf
    if reply.status == 429 and " per day " in reply.message and wait > LONGEST_PAUSE:
        return "spent"
    return "unavailable" if reply.status == _NO_FLEX_CAPACITY else judge_as_sdk(reply)


def _readings(headers: Headers, wall: float) -> list[Reading]:
    """The request headers have OpenAI's names, but are always about the day."""
    readings = read_budget(headers, wall)
    return [r._replace(window=_DAY) if r.unit == "requests" else r for r in readings]


def _translate_usage(report: Mapping[str, Any]) -> Mapping[str, Any]:
    prompt = whole_number(report.get("prompt_tokens"))
    cached = whole_number(field_at(report, "prompt_tokens_details.cached_tokens"))
    if not (prompt and cached and cached <= prompt):
        return report
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": report.get("completion_tokens"),
    }


def _settle(usage: Usage, model: str | None) -> Mapping[str, float]:
    return {"tokens": max(0, usage.total - usage.cached)}


def groq(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    daily_requests: float | None = None,
    daily_tokens: float | None = None,
    default_max_tokens: int = 0,
    refund: bool = True,
    auth: Auth = Auth(),
    tokenizer: Callable[[str], int] | None = None,
) -> Provider:
    """Limits are for each organisation and model. Cached tokens are free.

    Args:
        requests, tokens, per: The limits for a minute. Headers tell only that of tokens.
        daily_requests, daily_tokens: The limits for a day. Headers tell only that of requests.
        default_max_tokens: Reserved for the answer of a call that sets no ceiling.
        refund: What was reserved and not used is given back.
        auth: Where the key goes.
        tokenizer: Counts a text's tokens, in place of the estimate.
    """
    scope, daily = ("account", "model"), {"requests": daily_requests, "tokens": daily_tokens}
    return Provider(
        "groq",
        published(requests, inf, per, "requests", *scope),
        published(tokens, inf, per, "tokens", *scope),
        *(Rate(limit, _DAY, unit, scope) for unit, limit in daily.items() if limit is not None),
        base_url="https://api.groq.com/openai",
        auth=auth,
        tokens=Tokens(
            default_max_tokens,
            refund=refund,
            tokenizer=tokenizer,
            settle=_settle,
            endpoint=model_calls_only,
            ceiling_fields=NEWER_CEILINGS_FIRST,
            usage_fields=("usage", "x_groq.usage"),
            translate_usage=_translate_usage,
        ),
        window=per,
        resend=True,
        judge=_judge,
        readings=_readings,
        errors_in_200=ErrorsIn200(),
    )
