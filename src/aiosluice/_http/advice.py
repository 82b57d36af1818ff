"""What users are told about a call's price, in the terms of its own provider and path."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

from .._core.errors import NeverFits
from .._core.limits import Limit, largest_call
from .._core.text import describe, figure
from ..providers import Endpoint, Provider
from ..providers._endpoints import CEILINGS, field_at


def body_too_large(provider: Provider, size: int) -> NeverFits:
    return NeverFits(
        f"has a body of {size:,} bytes but {provider.name} allows "
        f"{figure(provider.max_body)}. Send less at a time.",
        unit="bytes",
        needed=size,
        limit=provider.max_body,
    )


def too_many_tokens(
    provider: Provider,
    own: Sequence[Limit],
    most: float,
    *,
    prompt: int,
    ceiling: int,
    choices: int,
    field: str,
    by_default: bool,
    fitted: bool,
) -> NeverFits:
    """`ceiling` is that of all the choices together, and `field` is where a call sets it."""
    assert provider.tokens
    needed = provider.tokens.reserve(prompt, ceiling).get("tokens", 0)
    ours = [limit for limit in own if limit.unit == "tokens" and largest_call(limit) == most]
    limits = ours or (limit for limit in provider.limits if limit.unit == "tokens")
    lowest = min(limits, key=largest_call, default=None)
    who = "your own limit" if ours else provider.name
    whom = " for each tenant" if lowest and "tenant" in lowest.scope else ""
    per = lowest.per if lowest and not lowest.burst else None
    added = needed == prompt + ceiling
    parts = f"({prompt:,} prompt {'+' if added else 'or'} {ceiling:,}"
    parts += f" default {field}) " if by_default else f" {field}) "
    if not provider.tokens.reserve(0, ceiling).get("tokens"):
        parts = ""
    room = int((most - prompt if added else most) // choices)
    shorten = prompt >= most or room < 1 or fitted
    return NeverFits(
        f"needs {figure(needed)} tokens {parts}but {who} "
        f"allows {describe(most, 'tokens', per).replace(' tokens', '')}{whom}. "
        + ("Shorten the prompt." if shorten else f"Set {field} to {room:,} or less."),
        unit="tokens",
        needed=needed,
        limit=most,
    )


def no_ceiling(
    provider: Provider, field: str, body: dict[str, Any], most: float, can_fit: bool
) -> str:
    rules = provider.tokens
    assert rules
    text = f"A call to {provider.name} sets no {field}, so it reserves "
    text += f"{figure(rules.ceiling)} tokens"
    if most < inf:
        text += f" and at most {figure(most // rules.ceiling)} such calls run at once"
    text += f". Set {field}"
    for other in CEILINGS:
        if other not in rules.ceiling_fields and body.get(other) is not None:
            return (
                f"{text}. {provider.name} is not known to read {other}; if it does, give the "
                f"provider ceiling_fields={(*rules.ceiling_fields, other)!r}."
            )
    return f"{text}, or use {rules.fit_option}." if can_fit and rules.fit_option else f"{text}."


def no_usage(provider: Provider, endpoint: Endpoint, body: dict[str, Any]) -> str:
    text = f"A stream from {provider.name} ended without usage, so its whole reservation stands."
    if endpoint.usage_option and not field_at(body, "stream_options.include_usage"):
        return f"{text} Ask for it with {endpoint.usage_option}."
    return text
