"""OpenAI."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf

from ._base import Auth, Provider, Tokens, published
from ._endpoints import model_calls_only
from ._hidden import ErrorsIn200
from ._replies import OVERLOADED, Reply, Verdict, judge, may_have_run

# The newer models refuse `max_tokens`, so it does not come first.
NEWER_CEILINGS_FIRST = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_SPENT = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "billing_not_active",
)


def judge_as_sdk(reply: Reply) -> Verdict:
    """What the official SDKs of OpenAI, Anthropic and Groq send again."""
    advice = reply.headers.get("x-should-retry")
    if advice == "false":
        return "answer"
    if reply.status == 429:
        return judge(reply)
    if may_have_run(reply.status) and reply.status != OVERLOADED:
        return "failed"  # which the presets send again, as they set `resend`
    again = advice == "true" or reply.status in (408, 409) or reply.status >= 500
    return "unavailable" if again else "answer"


def judge_openai(reply: Reply) -> Verdict:
    if reply.status == 429:
        if reply.error.get("code") in _SPENT or reply.error.get("type") in _SPENT:
            return "spent"
        if reply.message.startswith("Request too large"):
            return "oversized"
    return judge_as_sdk(reply)


def _larger(prompt: int, ceiling: int) -> Mapping[str, float]:
    return {"tokens": max(prompt, ceiling)}


def openai(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    auth: Auth = Auth(),
    tokenizer: Callable[[str], int] | None = None,
) -> Provider:
    """Charges the larger of the prompt and `max_tokens`, and documents no refund.

    Limits that are left out are learned from the headers. `tokenizer` counts a text's tokens.
    """
    return Provider(
        "openai",
        published(requests, inf, per, "requests", "account", "model"),
        published(tokens, inf, per, "tokens", "account", "model"),
        base_url="https://api.openai.com",
        auth=auth,
        tokens=Tokens(
            refund=False,
            tokenizer=tokenizer,
            reserve=_larger,
            endpoint=model_calls_only,
            ceiling_fields=NEWER_CEILINGS_FIRST,
        ),
        window=per,
        max_inputs=2048,
        max_input_tokens=300_000,
        refusals_count=True,
        resend=True,
        judge=judge_openai,
        errors_in_200=ErrorsIn200(),
    )
