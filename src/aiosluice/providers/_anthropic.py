"""Anthropic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf

from ._base import Auth, Provider, Reply, Tokens, Verdict, published
from ._openai import judge_as_sdk
from ._usage import Usage

_SPENT = ("enforced_spend_limit_reached", "contract_spend_limit_reached")


def _judge(reply: Reply) -> Verdict:
    details = reply.error.get("details")
    if reply.status == 429 and isinstance(details, dict) and details.get("error_code") in _SPENT:
        return "spent"
    return judge_as_sdk(reply)


def _reserve(prompt: int, ceiling: int) -> Mapping[str, float]:
    # Output counts as it is produced. One token makes a call wait while that window is full.
    return {"tokens": prompt, "output_tokens": min(1, ceiling)}


def _settle(usage: Usage, model: str | None) -> Mapping[str, float]:
    free = 0 if "3-5-haiku" in (model or "") else usage.cached
    return {"tokens": usage.prompt - free, "output_tokens": usage.completion}


def anthropic(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    output_tokens: float | None = None,
    auth: Auth = Auth("x-api-key", ""),
    tokenizer: Callable[[str], int] | None = None,
) -> Provider:
    """`tokens` are input tokens, cache reads aside. `max_tokens` is not charged.

    Limits that are left out are learned from the headers. `tokenizer` counts a text's tokens.
    """
    return Provider(
        "anthropic",
        published(requests, inf, per, "requests", "account", "model"),
        published(tokens, inf, per, "tokens", "account", "model"),
        published(output_tokens, inf, per, "output_tokens", "account", "model"),
        auth=auth,
        tokens=Tokens(tokenizer=tokenizer, reserve=_reserve, settle=_settle),
        window=per,
        resend=True,
        judge=_judge,
    )
