"""Anthropic."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from ._base import Auth, Provider, Tokens, published
from ._caching import PromptBlock
from ._endpoints import field_at, model_calls_only
from ._hidden import ErrorsIn200
from ._openai import judge_as_sdk
from ._replies import Reply, Verdict
from ._usage import Usage

_SPENT = (
    "contract_spend_limit_reached",
    "enforced_spend_limit_reached",
    "linked_organization_spend_limit_reached",
)
# Only its message tells these from any other bad request.
_SPENT_400 = re.compile(r"credit balance is too low|reached your specified (\w+ )?API usage limits")


def _judge(reply: Reply) -> Verdict:
    if field_at(reply.error, "details.error_code") in _SPENT:
        return "spent"
    if reply.status == 402 and reply.error.get("type") == "billing_error":
        return "spent"
    if reply.status == 400 and _SPENT_400.search(reply.message):
        return "spent"
    return judge_as_sdk(reply)


def _reserve(prompt: int, ceiling: int) -> Mapping[str, float]:
    # Output counts as it is produced. One token makes a call wait while that window is full.
    return {"tokens": prompt, "output_tokens": min(1, ceiling)}


def _charges_cache_reads(model: str | None) -> bool:
    return "3-5-haiku" in (model or "")


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value] if value else []


def _lifetime(part: Any) -> float:
    control = part.get("cache_control") if isinstance(part, dict) else None
    return 0 if not isinstance(control, dict) else 3600 if control.get("ttl") == "1h" else 300


def _content(part: Any) -> Any:
    """A block without its mark, which moves from turn to turn. Text is the same in either form."""
    if not isinstance(part, dict):
        return part
    if part.get("type") == "text":
        return part.get("text")
    return {name: value for name, value in part.items() if name != "cache_control"}


def _blocks(body: Mapping[str, Any], model: str | None) -> list[PromptBlock]:
    parts = [*_listed(body.get("tools")), *_listed(body.get("system"))]
    for message in _listed(body.get("messages")):
        parts += _listed(message.get("content") if isinstance(message, dict) else None)
    lifetimes = [*map(_lifetime, parts)]
    if parts and (whole := _lifetime(body)):  # A mark on the body stands for one on its last block.
        lifetimes[-1] = whole
    if not any(lifetimes) or _charges_cache_reads(model):
        return []
    return [*map(PromptBlock, map(_content, parts), lifetimes)]


def _settle(usage: Usage, model: str | None) -> Mapping[str, float]:
    free = 0 if _charges_cache_reads(model) else usage.cached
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
        base_url="https://api.anthropic.com",
        auth=auth,
        tokens=Tokens(
            tokenizer=tokenizer,
            reserve=_reserve,
            settle=_settle,
            endpoint=model_calls_only,
            cache=_blocks,
        ),
        window=per,
        resend=True,
        judge=_judge,
        errors_in_200=ErrorsIn200(),
    )
